"""Prepares the ONNX model that ONNX Runtime, OpenVINO or TensorRT will run."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from dlio.compute.options import ExecutorOptions
from dlio.errors import UsageError
from dlio.models import in_onnx, onnx_graphs
from dlio.models.precisions import in_precision, random_batches

_CALIBRATION_SAMPLES = 8  # few suffice, since a step's speed does not depend on the quantisation scales


class OnnxModelFile(NamedTuple):
    """An ONNX model, and what a runtime needs to know about it."""

    model: Any  # an onnx.ModelProto
    parameters: int | None
    input_shape: tuple[int, ...]
    is_the_file: bool  # whether the file is usable unchanged; the runtime then reads it and any external weights


def check_quantised(options: ExecutorOptions, stored: str) -> None:
    if stored == "int8" != options.keys.precision:
        raise UsageError(f"{options.source.name} is quantised. Set model.precision=int8.")


def as_onnx(options: ExecutorOptions, precision: str | None, *, symmetric: bool = False) -> OnnxModelFile:
    """Return the model of `options`, converted to `precision` if that is given and the model is in float32."""
    source = options.source
    parameters: int | None
    if source.kind == "builtin":
        graph = source.graph()
        model = in_onnx.build(graph, options.seed, None)
        parameters = graph.parameters
    else:
        model = onnx_graphs.read(source, weights=False)
        parameters = onnx_graphs.parameters_of(model)
    shape = onnx_graphs.input_shape(source, model, options.keys.input_shape)
    stored = onnx_graphs.precision_of(model)
    check_quantised(options, stored)
    if precision is None or precision in (stored, "float32"):
        return OnnxModelFile(model, parameters, shape, source.kind == "onnx")
    if source.kind == "onnx":
        model = onnx_graphs.read(source)
    calibration = random_batches(shape, _CALIBRATION_SAMPLES, 1, options.seed)
    return OnnxModelFile(
        in_precision(source, model, precision, calibration, symmetric=symmetric), parameters, shape, False
    )


def padded_size(sizes: Iterable[int], samples: int) -> int:
    """Return the smallest of the compiled batch `sizes` that holds `samples`, or `samples` if none does."""
    return min((size for size in sizes if size >= samples), default=samples)
