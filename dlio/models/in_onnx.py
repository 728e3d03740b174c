"""Builds a graph as an ONNX model for inference, without any framework."""

from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

import dlio
from dlio.extras import need
from dlio.models import layers
from dlio.models.graph import Arrays, Graph, Node

OPSET = 17
_IR_VERSION = 8  # the version that goes with OPSET; a runtime refuses a file with a newer one than it knows


def build(graph: Graph, seed: int, batch: int | None) -> Any:
    """Return an onnx.ModelProto from `input` to `output`. With no `batch`, that axis is free."""
    onnx = need("onnx", "a model in ONNX")
    helper = onnx.helper
    ends = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch" if batch is None else batch, *shape])]
        for name, shape in (("input", graph.input_shape), ("output", graph.output_shape))
    )
    model = helper.make_model(
        helper.make_graph([], "network", *ends),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="dlio",
        producer_version=dlio.__version__,
    )
    writer = _Writer(onnx, model.graph)
    values = {graph.nodes[0]: "input"}
    for _, node, weights in graph.with_weights(seed):
        values[node] = writer.add(node, weights, [values[source] for source in node.inputs])
    model.graph.node[-1].output[0] = "output"
    return model


class _Writer:
    """Appends operators and their constants to an onnx.GraphProto."""

    def __init__(self, onnx: Any, graph: Any) -> None:
        self._onnx = onnx
        self._graph = graph

    def _op(self, kind: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        """Append an operator, whose inputs are values by name or constants, and return its output's name."""
        name = f"{kind}_{len(self._graph.node)}"
        names = []
        for index, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{name}.{index}")
            if not isinstance(value, str):
                self._graph.initializer.append(self._onnx.numpy_helper.from_array(value, names[-1]))
        self._graph.node.append(self._onnx.helper.make_node(kind, names, [name], name, **attributes))
        return name

    def _reshape(self, x: str, *shape: int) -> str:
        return self._op("Reshape", x, np.array([0, *shape], np.int64))

    def _dense_by_step(self, x: str, weight: NDArray[np.float32], bias: NDArray[np.float32]) -> str:
        return self._op("Add", self._op("MatMul", x, weight.T), bias)

    def add(self, node: Node, weights: Arrays, inputs: list[str]) -> str:
        """Append a node's operators, and return the name of its value."""
        op = self._op
        layer = node.layer
        source = node.inputs[0]
        x = inputs[0]
        arrays = weights.values()
        axes = len(source.shape) - 1

        match layer:
            case layers.Convolution(kernel, stride, padding, depthwise):
                groups = source.shape[0] if depthwise else 1
                return op("Conv", x, *arrays, kernel_shape=kernel, strides=stride, pads=padding * 2, group=groups)
            case layers.Upsampling(factor):
                return op("ConvTranspose", x, *arrays, kernel_shape=factor, strides=factor)
            case layers.Dense():
                if source.sequence:
                    return self._dense_by_step(x, *arrays)
                return op("Gemm", op("Flatten", x) if axes else x, *arrays, transB=1)
            case layers.Pooling(kind, kernel, stride, padding):
                return op(f"{kind.title()}Pool", x, kernel_shape=kernel, strides=stride, pads=padding * 2)
            case layers.Mean():
                if source.sequence:
                    return op("ReduceMean", x, axes=[1], keepdims=0)
                return op("Flatten", op("GlobalAveragePool", x))
            case layers.BatchNorm():
                return op("BatchNormalization", x, *arrays, epsilon=layers.EPSILON)
            case layers.InstanceNorm():
                return op("InstanceNormalization", x, *arrays, epsilon=layers.EPSILON)
            case layers.LayerNorm():
                return op("LayerNormalization", x, *arrays, epsilon=layers.EPSILON)
            case layers.ResponseNorm(size, alpha, beta, k):
                return op("LRN", x, size=size, alpha=alpha, beta=beta, bias=k)
            case layers.Activation(function):
                if function == "relu6":
                    return op("Clip", x, np.array(0, np.float32), np.array(6, np.float32))
                return op("LeakyRelu", x, alpha=layers.LEAK) if function == "leaky_relu" else op(function.title(), x)
            case layers.Dropout():
                return x
            case layers.Scale(factor):
                return op("Mul", x, np.array(factor, np.float32))
            case layers.Add():
                return op("Add", *inputs)
            case layers.Concatenation():
                return op("Concat", *inputs, axis=1)
            case layers.ToSequence():
                return self._reshape(op("Transpose", x, perm=[0, *range(2, 2 + axes), 1]), *node.shape)
            case layers.Positions():
                return op("Add", x, *arrays)
            case layers.Recurrence(units):
                weight, state_weight, bias = arrays
                biases = np.concatenate([bias, np.zeros_like(bias)], axis=1)  # ONNX has a second bias, for the state
                options = {"hidden_size": units, "direction": "bidirectional", "activations": ["Relu", "Relu"]}
                states = op("RNN", op("Transpose", x, perm=[1, 0, 2]), weight, state_weight, biases, **options)
                return self._reshape(op("Transpose", states, perm=[2, 0, 1, 3]), *node.shape)
            case layers.Attention(heads):
                return self._attention(x, weights, heads, *node.shape)
            case layers.Input():
                raise ValueError("a graph has one input")
            case _:
                assert_never(layer)

    def _attention(self, x: str, weights: Arrays, heads: int, time: int, width: int) -> str:
        op = self._op
        by_head = [0, 2, 1, 3]
        transposed = [0, 2, 3, 1]
        kernels = np.split(weights["in_weight"], 3)
        biases = np.split(weights["in_bias"], 3)
        query, key, value = (
            op(
                "Transpose",
                self._reshape(self._dense_by_step(x, kernel, bias), time, heads, width // heads),
                perm=order,
            )
            for kernel, bias, order in zip(kernels, biases, (by_head, transposed, by_head), strict=True)
        )
        scores = op("Mul", op("MatMul", query, key), np.array((width // heads) ** -0.5, np.float32))
        mixed = op("Transpose", op("MatMul", op("Softmax", scores, axis=-1), value), perm=by_head)
        return self._dense_by_step(self._reshape(mixed, time, width), weights["out_weight"], weights["out_bias"])
