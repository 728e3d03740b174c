"""Finds the weights of a model that keeps them in a second file, as those of Caffe, Caffe2 and MXNet do."""

import os
import re

from dlio.errors import UsageError
from dlio.units import named

# For each kind of model: what ends its file's name, and what ends the name of its weights after the same stem.
ENDINGS = {
    "prototxt": (r"\.prototxt", r"\.caffemodel"),
    "mxnet_symbol": (r"(-symbol)?\.json", r"(-\d+)?\.params"),
    "caffe2_net": (r"predict_net\.pb", r"init_net\.pb"),
}
_EXAMPLES = {"prototxt": "NAME.caffemodel", "mxnet_symbol": "NAME-0000.params", "caffe2_net": "init_net.pb"}


def weights_of(path: str, kind: str, stated: str | None) -> str:
    """Return the `stated` file, or else the one with the model's stem, or else the only one in its folder."""
    if stated:
        if not os.path.isfile(os.path.expanduser(stated)):
            raise UsageError(f"model.weights is {stated}, which is not a file.")
        return os.path.expanduser(stated)
    folder, name = os.path.split(path)
    model_ending, ending = ENDINGS[kind]
    stem = re.sub(f"(?i){model_ending}$", "", name)
    beside = sorted(other for other in os.listdir(folder or ".") if re.search(f"(?i){ending}$", other))
    found = [other for other in beside if re.fullmatch(f"{re.escape(stem)}(?i:{ending})", other)] or beside
    if len(found) == 1:
        return os.path.join(folder, found[0])
    doubt = f"may be any of {named(found)}" if found else f"are not beside it, as {_EXAMPLES[kind]}"
    raise UsageError(f"the weights of {path} {doubt}. Set model.weights, or --weights in `dlio validate`.")
