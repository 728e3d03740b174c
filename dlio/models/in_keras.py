"""A graph as a Keras model, with its channels last: the only layout that TensorFlow has on the CPU."""

import functools
import math
import sys
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from dlio.errors import UsageError
from dlio.extras import need
from dlio.models import layers
from dlio.models.graph import Arrays, Graph, Node
from dlio.models.layers import Shape

_REASON = "a model in TensorFlow"
_LAST = {"data_format": "channels_last"}  # whatever ~/.keras/keras.json says
_EMPTY = {"kernel_initializer": "zeros"}  # quicker than random weights that are about to be replaced


def native_shape(graph: Graph) -> Shape:
    """Return the shape of one sample as the Keras model takes it."""
    return (*graph.input_shape[1:], graph.input_shape[0])


def to_native(graph: Graph, inputs: NDArray[Any]) -> NDArray[Any]:
    """Return a batch of the graph's inputs in the Keras model's layout."""
    return np.ascontiguousarray(np.moveaxis(inputs, -len(graph.input_shape), -1))


def from_native(graph: Graph, outputs: NDArray[Any]) -> NDArray[Any]:
    """Return a batch of the Keras model's outputs in the graph's layout."""
    return outputs if graph.loss == "ctc" else np.ascontiguousarray(np.moveaxis(outputs, -1, 1))


def build(graph: Graph, seed: int) -> Any:
    """Return a functional keras.Model, under the dtype policy and the tf.distribute scope that are in force."""
    need("tensorflow", _REASON)
    keras = need("keras", _REASON)
    if keras.backend.backend() != "tensorflow":
        raise UsageError(f"Keras is set to run on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")
    values = {graph.nodes[0]: keras.Input(native_shape(graph), name="input")}
    for name, node, weights in graph.with_weights(seed):
        values[node] = _apply(keras, name, node, weights, [values[source] for source in node.inputs])
    # Keras walks the graph with a call for each layer, and resnet269 alone takes 900 of Python's 1000.
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + len(graph.nodes))
    try:
        return keras.Model(values[graph.nodes[0]], values[graph.nodes[-1]])
    finally:
        sys.setrecursionlimit(limit)


def _apply(keras: Any, name: str, node: Node, weights: Arrays, inputs: list[Any]) -> Any:
    kinds = keras.layers
    layer = node.layer
    source = node.inputs[0]
    x = inputs[0]
    axes = len(source.shape) - 1
    arrays = list(weights.values())  # in Keras's order; most kernels need another layout

    match layer:
        case layers.Convolution(kernel, stride, _, depthwise):
            x, padding = _padded(keras, x, node, layer)
            options = {"strides": stride, "padding": padding, "use_bias": "bias" in weights, "name": name, **_LAST}
            if depthwise:
                native = getattr(kinds, f"DepthwiseConv{axes}D")(kernel, depthwise_initializer="zeros", **options)
            else:
                native = getattr(kinds, f"Conv{axes}D")(node.shape[0], kernel, **options, **_EMPTY)
            arrays[0] = np.moveaxis(arrays[0], (0, 1), (-2, -1) if depthwise else (-1, -2))
        case layers.Upsampling(factor):
            native = getattr(kinds, f"Conv{axes}DTranspose")(
                node.shape[0], factor, factor, name=name, **_LAST, **_EMPTY
            )
            arrays[0] = np.moveaxis(arrays[0], (0, 1), (-1, -2))
        case layers.Dense():
            units = node.shape[-1]
            if axes and not source.sequence:  # reordering the weights once spares a transposition in every step
                x = kinds.Flatten(**_LAST)(x)
                arrays[0] = arrays[0].reshape(units, source.shape[0], -1).swapaxes(1, 2).reshape(units, -1)
            native = kinds.Dense(units, name=name, **_EMPTY)
            arrays[0] = arrays[0].T
        case layers.Pooling(kind, kernel, stride):
            x, padding = _padded(keras, x, node, layer)
            native = getattr(kinds, f"{kind.title()}Pooling{axes}D")(kernel, stride, padding, name=name, **_LAST)
        case layers.Mean():
            native = getattr(kinds, f"GlobalAveragePooling{axes}D")(name=name, **_LAST)
        case layers.BatchNorm():
            native = kinds.BatchNormalization(momentum=layers.MOMENTUM, epsilon=layers.EPSILON, name=name)
        case layers.InstanceNorm():
            native = kinds.GroupNormalization(groups=source.shape[0], epsilon=layers.EPSILON, name=name)
        case layers.LayerNorm():
            native = kinds.LayerNormalization(epsilon=layers.EPSILON, name=name)
        case layers.ResponseNorm(size, alpha, beta, k):
            native = _response_norm(keras)(size // 2, k, alpha / size, beta, name=name)
        case layers.Activation(function):
            if function == "leaky_relu":
                native = kinds.LeakyReLU(layers.LEAK, name=name)
            else:
                native = kinds.Activation(function, name=name)
        case layers.Dropout(rate):
            native = kinds.Dropout(rate, name=name)
        case layers.Scale(factor):
            return x * factor
        case layers.Add():
            return kinds.Add(name=name)(inputs)
        case layers.Concatenation():
            return kinds.Concatenate(name=name)(inputs)
        case layers.ToSequence():
            native = kinds.Reshape(node.shape, name=name)
        case layers.Positions():
            native = _positions(keras)(name=name)
        case layers.Recurrence(units):
            one_way = kinds.SimpleRNN(units, "relu", return_sequences=True, recurrent_initializer="zeros", **_EMPTY)
            native = kinds.Bidirectional(one_way, name=name)
            arrays = [both[way].T for way in (0, 1) for both in arrays]
        case layers.Attention(heads):
            native = kinds.MultiHeadAttention(heads, node.shape[1] // heads, name=name, **_EMPTY)
            output = native(x, x)
            native.set_weights(_attention_weights(weights, heads))
            return output
        case layers.Input():
            raise ValueError("a graph has one input")
        case _:
            assert_never(layer)
    output = native(x)
    if arrays:
        native.set_weights(arrays)
    return output


def _padded(keras: Any, x: Any, node: Node, window: layers.Convolution | layers.Pooling) -> tuple[Any, str]:
    """Return an input and a padding mode which together put the windows where the graph has them."""
    if not any(window.padding):
        return x, "valid"
    # With a stride, "same" may pad less before an axis than after it.
    axes = zip(node.inputs[0].shape[1:], node.shape[1:], window.kernel, window.stride, window.padding, strict=True)
    if all(
        windows == math.ceil(length / step) and pad == max((windows - 1) * step + size - length, 0) // 2
        for length, windows, size, step, pad in axes
    ):
        return x, "same"
    sides = tuple((pad, pad) for pad in window.padding)
    if isinstance(window, layers.Pooling):  # a maximum, since a padded average has no stride
        return keras.ops.pad(x, ((0, 0), *sides, (0, 0)), constant_values=-math.inf), "valid"
    zeros = getattr(keras.layers, f"ZeroPadding{len(sides)}D")
    return zeros(sides if len(sides) > 1 else sides[0], **_LAST)(x), "valid"


def _attention_weights(weights: Arrays, heads: int) -> list[NDArray[np.float32]]:
    width = len(weights["out_bias"])
    arrays = []
    for kernel, bias in zip(np.split(weights["in_weight"], 3), np.split(weights["in_bias"], 3), strict=True):
        arrays += [kernel.T.reshape(width, heads, -1), bias.reshape(heads, -1)]
    return [*arrays, weights["out_weight"].T.reshape(heads, -1, width), weights["out_bias"]]


@functools.cache
def _response_norm(keras: Any) -> Any:
    tf = need("tensorflow", _REASON)

    class ResponseNorm(keras.layers.Layer):  # type: ignore[misc]
        def __init__(self, radius: int, k: float, alpha: float, beta: float, **options: Any) -> None:
            super().__init__(**options)
            self._constants = (radius, k, alpha, beta)

        def call(self, x: Any) -> Any:
            # TensorFlow has this kernel only in float32 on a GPU, and nowhere in bfloat16.
            return tf.cast(tf.nn.local_response_normalization(tf.cast(x, tf.float32), *self._constants), x.dtype)

    return keras.saving.register_keras_serializable("dlio")(ResponseNorm)


@functools.cache
def _positions(keras: Any) -> Any:
    class Positions(keras.layers.Layer):  # type: ignore[misc]
        def build(self, shape: Shape) -> None:
            self._vectors = self.add_weight(shape=shape[1:], initializer="zeros", name="vectors")

        def call(self, x: Any) -> Any:
            return x + self._vectors

    return keras.saving.register_keras_serializable("dlio")(Positions)
