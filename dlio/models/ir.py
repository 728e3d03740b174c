"""Models as OpenVINO holds them."""

import math
import os
from functools import cache
from typing import Any

from dlio.errors import DlioError, UsageError, gist
from dlio.extras import need
from dlio.models import onnx_graphs
from dlio.models.framework_loader import one_input
from dlio.models.sources import ModelSource

_KINDS = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}


class TiedBatchError(UsageError):
    """A graph cannot take another size of batch."""


@cache
def shared_core() -> Any:
    """Return the process's one Core, which is never freed.

    Each one's CPU plug-in puts in a stack for signals, and puts the one before back as it is freed. Two that are freed
    out of turn leave a stack that is gone, and the next signal, such as a child's end, then crashes the process.
    """
    return need("openvino", "OpenVINO").Core()


def type_name(element_type: Any) -> str:
    short: str = element_type.get_type_name()
    kind = short.rstrip("0123456789")
    return _KINDS.get(kind, kind) + short.removeprefix(kind)


def read(source: ModelSource, onnx_model: Any = None) -> Any:
    """Return an openvino.Model from the source's file, or from an onnx.ModelProto that stands for it."""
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
    return onnx_graphs.fitted(source, _axes(one_input(source, model.inputs)), stated)


def reshaped(source: ModelSource, model: Any, batch: int | None, shape: tuple[int, ...]) -> Any:
    """Return a copy that takes such batches. With no `batch`, that axis stays as it is."""
    before = fixed_batch(source, model)
    copy = model.clone()
    tied = TiedBatchError(
        f"{source.name} takes only batches of {before}, a size that its graph holds. Ask for that size."
    )
    changes = batch is not None and before not in (None, batch)
    try:
        copy.reshape([batch or before or -1, *shape])
    except RuntimeError as error:
        if changes:
            raise tied from None
        raise UsageError(f"{source.name} does not take samples of {list(shape)}: {gist(error)}.") from None
    # A graph that holds the old size may still take the new one, and run its samples together as one.
    pairs = zip(model.outputs, copy.outputs, strict=True)
    if changes and any(_first_axis(old) == before and _first_axis(new) not in (None, batch) for old, new in pairs):
        raise tied
    return copy
