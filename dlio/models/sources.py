"""What kind of model `model.name` names, and which frameworks can run it."""

import difflib
import os
import re
from typing import NamedTuple

from dlio.errors import UsageError
from dlio.models import weight_files, zoo
from dlio.models.graph import Graph

# The frameworks that can run each kind of model, with the default first. A runtime can run the other kinds once `dlio
# convert` has converted them.
FRAMEWORKS = {
    "builtin": ("pytorch", "tensorflow", "onnxruntime", "openvino", "tensorrt", "mxnet", "caffe", "caffe2"),
    "function": ("pytorch", "tensorflow"),
    "torchvision": ("pytorch",),
    "keras": ("tensorflow",),
    "gluon": ("mxnet",),
    "onnx": ("onnxruntime", "openvino", "tensorrt"),
    "engine": ("tensorrt",),
    "prototxt": ("caffe",),
    "caffe2_net": ("caffe2",),
    "mxnet_symbol": ("mxnet",),
    "ir": ("openvino",),
    "keras_file": ("tensorflow",),
    "saved_model": ("tensorflow",),
    "exported": ("pytorch",),
    "torchscript": ("pytorch",),
}
# The kinds that can be written as ONNX.
CONVERTIBLE = tuple(kind for kind, names in FRAMEWORKS.items() if names[0] in ("pytorch", "tensorflow", "onnxruntime"))
_SUFFIXES = {
    ".onnx": "onnx",
    ".xml": "ir",
    ".keras": "keras_file",
    ".h5": "keras_file",
    ".pt2": "exported",
    ".pt": "torchscript",
    ".pth": "torchscript",
    ".engine": "engine",
    ".plan": "engine",
    ".prototxt": "prototxt",
    "predict_net.pb": "caffe2_net",
    ".json": "mxnet_symbol",
}
# The ending of a file of weights, and that of the file that defines its network.
_DEFINITIONS = {".caffemodel": ".prototxt", ".params": "-symbol.json", "init_net.pb": "predict_net.pb"}
_ONLY_INFER = ("onnx", "ir", "saved_model", "exported", "engine", "gluon", *weight_files.ENDINGS)


class ModelSource(NamedTuple):
    """Where a model comes from. `kind` is a key of `FRAMEWORKS`."""

    name: str  # as the user wrote it
    kind: str
    target: str  # a path, or what follows `torchvision:`, `keras:` or `gluon:`; else the name
    weights: str | None = None  # the second file, of a model that has two

    @property
    def frameworks(self) -> tuple[str, ...]:
        return FRAMEWORKS[self.kind]

    def graph(self) -> Graph:
        """Return the layers of a built-in network."""
        return zoo.graph_named(self.target)

    @property
    def trains(self) -> bool:
        return self.kind not in _ONLY_INFER


def _stored(name: str, weights: str | None) -> ModelSource | None:
    path = os.path.expanduser(name)
    folder = os.path.dirname(path) or "." if os.path.basename(path) == "saved_model.pb" else path
    if os.path.isfile(os.path.join(folder, "saved_model.pb")):
        return ModelSource(name, "saved_model", folder)
    if os.path.isfile(os.path.join(path, "predict_net.pb")):
        path = os.path.join(path, "predict_net.pb")
    kind = next((kind for suffix, kind in _SUFFIXES.items() if path.lower().endswith(suffix)), None)
    if kind and os.path.isfile(path):
        second = weight_files.weights_of(path, kind, weights) if kind in weight_files.ENDINGS else None
        return ModelSource(name, kind, path, second)
    if os.path.isfile(path) and (ending := next(filter(path.endswith, _DEFINITIONS), None)):
        raise UsageError(f"{name} holds only weights. Name the network's {_DEFINITIONS[ending]} file as the model.")
    if os.path.exists(path):
        raise UsageError(
            f"{name} is not a model that dlio knows. It takes a folder with saved_model.pb, "
            f"and files that end in {', '.join(_SUFFIXES)}."
        )
    if kind or "/" in name:
        raise UsageError(f"the model {name} does not exist.")
    return None


def source_of(name: str | None, weights: str | None = None) -> ModelSource:
    """Find out what a name stands for, without loading a framework. `weights` is for a model of two files."""
    if not name:
        raise UsageError("a real step needs model.name. `dlio models` lists the built-in networks.")
    if name in zoo.names():
        return ModelSource(name, "builtin", name)
    library, _, rest = name.partition(":")
    if library in ("torchvision", "keras", "gluon") and rest:
        return ModelSource(name, library, rest)
    if re.fullmatch(r"[^\W\d][\w.]*:[^\W\d]\w*", name):
        return ModelSource(name, "function", name)
    if source := _stored(name, weights):
        return source
    nearest = "".join(f" The nearest is {match}." for match in difflib.get_close_matches(name.lower(), zoo.names(), 1))
    raise UsageError(f"there is no model {name}.{nearest} `dlio models` lists the built-in networks.")
