"""What a runtime's file says of itself."""

from typing import NamedTuple

from dlio.models import ir, onnx_graphs
from dlio.models.sources import Source


class Facts(NamedTuple):
    precision: str = "float32"
    batch: int | None = None  # None if that axis is free


def facts_of(source: Source) -> Facts:
    """Return the defaults for any source but ONNX and IR."""
    if source.kind == "onnx":
        model = onnx_graphs.read(source, weights=False)
        return Facts(onnx_graphs.precision_of(model), onnx_graphs.fixed_batch(source, model))
    if source.kind == "ir":
        model = ir.read(source)
        return Facts(ir.precision_of(model), ir.fixed_batch(source, model))
    return Facts()
