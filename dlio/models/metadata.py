"""What a runtime's file says of itself."""

from typing import NamedTuple

from dlio.models import ir, onnx_graphs
from dlio.models.sources import ModelSource


class ModelMetadata(NamedTuple):
    precision: str = "float32"
    batch: int | None = None  # None if that axis is free


def metadata_of(source: ModelSource) -> ModelMetadata:
    """Return the defaults for any source but ONNX and IR."""
    if source.kind == "onnx":
        model = onnx_graphs.read(source, weights=False)
        return ModelMetadata(onnx_graphs.precision_of(model), onnx_graphs.fixed_batch(source, model))
    if source.kind == "ir":
        model = ir.read(source)
        return ModelMetadata(ir.precision_of(model), ir.fixed_batch(source, model))
    return ModelMetadata()
