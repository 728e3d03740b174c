"""Reads the precision and batch size that an ONNX or OpenVINO IR file was stored with."""

from typing import NamedTuple

from dlio.models import ir, onnx_graphs
from dlio.models.sources import ModelSource


class ModelMetadata(NamedTuple):
    """The precision and batch size of a stored model."""

    precision: str = "float32"
    batch: int | None = None  # None if that axis is free


def metadata_of(source: ModelSource) -> ModelMetadata:
    """Return the metadata of an ONNX or IR file, and the defaults for any other source."""
    if source.kind == "onnx":
        model = onnx_graphs.read(source, weights=False)
        return ModelMetadata(onnx_graphs.precision_of(model), onnx_graphs.fixed_batch(source, model))
    if source.kind == "ir":
        model = ir.read(source)
        return ModelMetadata(ir.precision_of(model), ir.fixed_batch(source, model))
    return ModelMetadata()
