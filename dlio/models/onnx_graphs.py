"""Reads ONNX models, inspects their inputs and weights, and sets their batch axis."""

import math
from collections.abc import Iterator
from typing import Any

from dlio.errors import DlioError, UsageError, failed, gist
from dlio.extras import need
from dlio.models.loading import one_input, sample_shape
from dlio.models.sources import ModelSource

# Operators that do a network's arithmetic. Those that only handle shapes may run anywhere, in any type.
HEAVY = ("Conv", "Gemm", "MatMul", "RNN", "GRU", "LSTM", "Attention", "Einsum")
_INTEGER = ("QLinear", "QGemm", "QAttention", "ConvInteger", "MatMulInteger", "DynamicQuantize")
_FLOATS = {1: "float32", 10: "float16", 11: "float64", 16: "bfloat16"}  # TensorProto's numbers


def read(source: ModelSource, *, weights: bool = True) -> Any:
    """Return a file's onnx.ModelProto. Without `weights`, tensors that are stored in other files are not loaded."""
    onnx = need("onnx", source.name)
    try:
        model = onnx.load(source.target, "protobuf", load_external_data=weights)
    except OSError as error:
        raise failed("read", source.name, error) from None
    except Exception as error:
        raise DlioError(f"{source.name} is not a whole ONNX model: {gist(error)}. Write it again.") from None
    if not model.graph.output:
        raise DlioError(f"{source.name} is not a whole ONNX model: it has no outputs. Write it again.")
    return model


def graphs(graph: Any) -> Iterator[Any]:
    """Yield a graph, and the bodies of its loops and branches."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def operators(model: Any) -> set[str]:
    return {node.op_type for graph in graphs(model.graph) for node in graph.node}


def computes_in_integers(model: Any) -> bool:
    return any(name.startswith(_INTEGER) for name in operators(model))


def _weights(model: Any) -> dict[str, int]:
    """Return how many values of each floating type the model holds."""
    counts: dict[str, int] = {}
    for graph in graphs(model.graph):
        constants = (attribute.t for node in graph.node if node.op_type == "Constant" for attribute in node.attribute)
        for tensor in (*graph.initializer, *constants):
            if (kind := _FLOATS.get(tensor.data_type)) and tensor.dims:
                counts[kind] = counts.get(kind, 0) + math.prod(tensor.dims)
    return counts


def weights_precision(model: Any) -> str:
    counts = _weights(model)
    return max(counts, key=counts.__getitem__, default="float32")


def precision_of(model: Any) -> str:
    """Return the precision that a model computes in. It is int8 only if activations are quantised, not just weights."""
    return "int8" if "QuantizeLinear" in operators(model) or computes_in_integers(model) else weights_precision(model)


def parameters_of(model: Any) -> int | None:
    """Return the count of weights, or None for a quantised model, whose scales cannot be told from its weights."""
    quantised = precision_of(model) == "int8" or "DequantizeLinear" in operators(model)
    return None if quantised else sum(_weights(model).values())


def input_of(source: ModelSource, model: Any) -> Any:
    weights = {tensor.name for tensor in model.graph.initializer}  # old files list their weights as inputs too
    return one_input(source, [value for value in model.graph.input if value.name not in weights])


def checked_type(source: ModelSource, name: str) -> str:
    if name not in ("float32", "float16", "float64"):
        raise UsageError(f"{source.name} takes {name}, and dlio gives a model floats. Wrap it in one that casts.")
    return name


def input_type(source: ModelSource, model: Any) -> str:
    number = input_of(source, model).type.tensor_type.elem_type
    return checked_type(
        source, _FLOATS.get(number) or need("onnx", source.name).TensorProto.DataType.Name(number).lower()
    )


def _axes(value: Any) -> list[int | None] | None:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim]


def first_axis(value: Any) -> int | None:
    return (_axes(value) or [None])[0]


def fixed_batch(source: ModelSource, model: Any) -> int | None:
    return first_axis(input_of(source, model))


def resolve_shape(source: ModelSource, axes: list[int | None] | None, stated: tuple[int, ...]) -> tuple[int, ...]:
    """Return a sample's shape. `axes` are the model's input axes, and the user's `stated` shape fills in free ones."""
    shape = sample_shape(source, axes, stated)
    if axes is None or not stated:
        return shape
    sample_axes = axes[1:]
    if len(sample_axes) != len(stated) or any(
        fixed not in (None, size) for fixed, size in zip(sample_axes, stated, strict=True)
    ):
        accepted = ", ".join(str(size or "any") for size in sample_axes)
        raise UsageError(f"{source.name} takes samples of [{accepted}], and the input shape is {list(stated)}.")
    return shape


def input_shape(source: ModelSource, model: Any, stated: tuple[int, ...]) -> tuple[int, ...]:
    return resolve_shape(source, _axes(input_of(source, model)), stated)


def reshape(source: ModelSource, model: Any, batch: int | None, shape: tuple[int, ...]) -> None:
    """Declare the input's axes. With no `batch`, that axis stays as it is."""
    value = input_of(source, model)
    before = fixed_batch(source, model)
    axes = value.type.tensor_type.shape.dim
    while len(axes) <= len(shape):
        axes.add()
    for axis, size in zip(axes, (batch, *shape), strict=True):
        if size:
            axis.dim_value = size
    if batch and before not in (None, batch):
        del model.graph.value_info[:]
        for output in model.graph.output:
            if first_axis(output) == before:
                output.type.tensor_type.shape.dim[0].dim_value = batch


def with_byte_input(source: ModelSource, model: Any, middle: int) -> Any:
    """Return a copy of a model that takes bytes, and turns a byte b into the input (b - middle) / middle."""
    onnx = need("onnx", source.name)
    input_type(source, model)
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    value = input_of(source, copy)
    tensor_type = value.type.tensor_type
    make_node = onnx.helper.make_node

    def constant(name: str, number: float) -> Any:
        return make_node(
            "Constant", [], [name], value=onnx.helper.make_tensor(name, onnx.TensorProto.FLOAT, [], [number])
        )

    nodes = [
        make_node(
            "Cast", ["dlio/bytes"], ["dlio/floats"], to=onnx.TensorProto.FLOAT
        ),  # all that TensorRT does to bytes
        constant("dlio/middle", middle),
        make_node("Sub", ["dlio/floats", "dlio/middle"], ["dlio/centred"]),
        constant("dlio/scale", 1 / middle),
        make_node("Mul", ["dlio/centred", "dlio/scale"], ["dlio/scaled"]),
        make_node("Cast", ["dlio/scaled"], [value.name], to=tensor_type.elem_type),
    ]
    for index, node in enumerate(nodes):
        copy.graph.node.insert(index, node)
    value.name = "dlio/bytes"
    tensor_type.elem_type = onnx.TensorProto.UINT8
    return copy
