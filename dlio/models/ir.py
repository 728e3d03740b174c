"""Reads, inspects and reshapes OpenVINO models."""

import math
import os
from functools import cache
from typing import Any

from dlio.errors import DlioError, UsageError, gist
from dlio.extras import need
from dlio.models import onnx_graphs
from dlio.models.loading import one_input
from dlio.models.sources import ModelSource

_KINDS = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}


class FixedBatchError(UsageError):
    """The model's batch size is built into its graph, and cannot be changed."""


@cache
def shared_core() -> Any:
    """Return the process's one Core, which is never freed.

    A Core's CPU plug-in installs a signal stack, and restores the previous one when it is freed. If two Cores are freed
    out of order, a freed stack is restored, and the next signal, such as SIGCHLD, crashes the process.
    """
    return need("openvino", "OpenVINO").Core()


def type_name(element_type: Any) -> str:
    short: str = element_type.get_type_name()
    kind = short.rstrip("0123456789")
    return _KINDS.get(kind, kind) + short.removeprefix(kind)


def read(source: ModelSource, onnx_model: Any = None) -> Any:
    """Return an openvino.Model, from `onnx_model` if that is given and else from the source's file."""
    if onnx_model is not None:
        return shared_core().read_model(onnx_model.SerializeToString())
    try:
        return shared_core().read_model(source.target)
    except RuntimeError as error:
        weights = f"{os.path.splitext(source.target)[0]}.bin"
        if source.kind == "ir" and not os.path.exists(weights):
            raise DlioError(
                f"OpenVINO cannot read {source.name}, and {weights}, for its weights, is missing."
            ) from None
        raise DlioError(f"OpenVINO cannot read {source.name}: {gist(error)}.") from None


def _weights(model: Any) -> dict[str, int]:
    """Return how many values of each floating-point type the model holds."""
    counts: dict[str, int] = {}
    for node in model.get_ops():
        if node.get_type_name() == "Constant" and node.get_element_type().is_real() and len(node.shape):
            kind = type_name(node.get_element_type())
            counts[kind] = counts.get(kind, 0) + math.prod(node.shape)
    return counts


def precision_of(model: Any) -> str:
    if any(node.get_type_name() == "FakeQuantize" for node in model.get_ops()):
        return "int8"
    counts = _weights(model)
    return max(counts, key=counts.__getitem__, default="float32")


def parameters_of(model: Any) -> int | None:
    return None if precision_of(model) == "int8" else sum(_weights(model).values())


def _axes(port: Any) -> list[int | None] | None:
    shape = port.get_partial_shape()
    return [axis.get_length() if axis.is_static else None for axis in shape] if shape.rank.is_static else None


def _first_axis(port: Any) -> int | None:
    return (_axes(port) or [None])[0]


def fixed_batch(source: ModelSource, model: Any) -> int | None:
    return _first_axis(one_input(source, model.inputs))


def input_shape(source: ModelSource, model: Any, stated: tuple[int, ...]) -> tuple[int, ...]:
    return onnx_graphs.resolve_shape(source, _axes(one_input(source, model.inputs)), stated)


def reshaped(source: ModelSource, model: Any, batch: int | None, shape: tuple[int, ...]) -> Any:
    """Return a copy that takes batches of `batch` samples of `shape`. With no `batch`, that axis stays as it is."""
    before = fixed_batch(source, model)
    copy = model.clone()
    fixed_error = FixedBatchError(
        f"{source.name} takes only batches of {before}, a size that its graph holds. Ask for that size."
    )
    changes = batch is not None and before not in (None, batch)
    try:
        copy.reshape([batch or before or -1, *shape])
    except RuntimeError as error:
        if changes:
            raise fixed_error from None
        raise UsageError(f"{source.name} does not take samples of {list(shape)}: {gist(error)}.") from None
    # A graph with the old size built in may accept the new one and mix its samples. Its outputs then keep the old size.
    pairs = zip(model.outputs, copy.outputs, strict=True)
    if changes and any(_first_axis(old) == before and _first_axis(new) not in (None, batch) for old, new in pairs):
        raise fixed_error
    return copy
