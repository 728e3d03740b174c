"""Converts a model from any source to ONNX, with its framework's own exporter."""

import os
import tempfile
from typing import Any

from dlio.errors import UsageError
from dlio.extras import need
from dlio.models import in_onnx, onnx_graphs
from dlio.models.loading import FrameworkModel, for_tensorflow, for_torch
from dlio.models.precisions import silenced
from dlio.models.sources import ModelSource

_TORCH_OPSET = 18  # the oldest that its exporter writes
_EXAMPLE_BATCH = 2  # a tracer would treat a batch axis of 1 as a constant


def _batch(source: ModelSource, loaded: FrameworkModel, batch: int | None) -> int | None:
    if batch and loaded.fixed_batch not in (None, batch):
        raise UsageError(f"{source.name} takes only batches of {loaded.fixed_batch}. Ask for that size.")
    return batch or loaded.fixed_batch


def _from_torch(source: ModelSource, loaded: FrameworkModel, batch: int | None) -> Any:
    torch = need("torch", source.name)
    network = loaded.network
    options: dict[str, Any]
    example = (torch.zeros((batch or _EXAMPLE_BATCH, *loaded.input_shape), dtype=getattr(torch, loaded.dtype)),)
    if source.kind != "exported":
        network.float().eval()
    if source.kind == "torchscript":  # only PyTorch's older exporter takes TorchScript
        with tempfile.TemporaryDirectory(prefix="dlio-export-") as folder:
            path = os.path.join(folder, "model.onnx")
            axes = None if batch else {"input": {0: "batch"}}
            options = {"input_names": ["input"], "dynamic_axes": axes, "opset_version": in_onnx.OPSET}
            torch.onnx.export(network, example, path, dynamo=False, **options)
            return need("onnx", source.name).load(path)
    need("onnxscript", "converting a PyTorch model")
    shapes = None if batch else ({0: torch.export.Dim.AUTO},)
    options = {"input_names": ["input"], "dynamic_shapes": shapes, "opset_version": _TORCH_OPSET}
    return torch.onnx.export(network, example, dynamo=True, verbose=False, **options).model_proto


def _from_tensorflow(source: ModelSource, loaded: FrameworkModel, batch: int | None) -> Any:
    tf = need("tensorflow", source.name)
    converter = need("tf2onnx", "converting a TensorFlow model").convert
    network = loaded.network
    mode = {} if source.kind == "saved_model" else {"training": False}
    signature = [tf.TensorSpec((batch, *loaded.input_shape), loaded.dtype, "input")]
    forward = tf.function(lambda x: tf.nest.flatten(network(x, **mode)), input_signature=signature, autograph=False)
    return converter.from_function(forward, signature, opset=in_onnx.OPSET)[0]


def exported(source: ModelSource, framework: str, seed: int, stated_shape: tuple[int, ...], batch: int | None) -> Any:
    """Return an onnx.ModelProto. With no `batch`, that axis is free wherever the source lets it be."""
    if source.kind in ("builtin", "onnx"):
        built = source.kind == "builtin"
        model = in_onnx.build(source.graph(), seed, batch) if built else onnx_graphs.read(source)
        onnx_graphs.reshape(source, model, batch, onnx_graphs.input_shape(source, model, stated_shape))
        return model
    load = for_torch if framework == "pytorch" else for_tensorflow
    export = _from_torch if framework == "pytorch" else _from_tensorflow
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    with silenced():
        loaded = load(source, seed, stated_shape)
        onnx_graphs.checked_type(source, loaded.dtype)
        onnx_graphs.resolve_shape(source, [None, *loaded.input_shape], stated_shape)
        return export(source, loaded, _batch(source, loaded, batch))
