"""Builds a graph as a Keras model. Its channels come last, the only layout that TensorFlow has on the CPU."""

from __future__ import annotations

import functools
import math
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from dlio.errors import UsageError
from dlio.extras import need
from dlio.models import layers
from dlio.models.graph import Arrays, Graph, Node
from dlio.models.layers import Shape

if TYPE_CHECKING:
    from numpy.typing import NDArray

_NEEDED_FOR = "a model in TensorFlow"
_CHANNELS_LAST = {"data_format": "channels_last"}  # overrides ~/.keras/keras.json
_ZERO_KERNEL = {"kernel_initializer": "zeros"}  # quicker than random weights that are about to be replaced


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
    need("tensorflow", _NEEDED_FOR)
    keras = need("keras", _NEEDED_FOR)
    if keras.backend.backend() != "tensorflow":
        raise UsageError(f"Keras is set to run on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")
    values = {graph.nodes[0]: keras.Input(native_shape(graph), name="input")}
    for name, node, weights in graph.with_weights(seed):
        values[node] = _apply(keras, name, node, weights, [values[source] for source in node.inputs])
    # Keras recurses once for each layer, and resnet269 alone takes 900 of Python's 1,000 frames.
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + len(graph.nodes))
    try:
        return keras.Model(values[graph.nodes[0]], values[graph.nodes[-1]])
    finally:
        sys.setrecursionlimit(limit)


def _apply(keras: Any, name: str, node: Node, weights: Arrays, inputs: list[Any]) -> Any:
    """Apply the Keras layer for a node to `inputs`, give it the node's weights, and return its output."""
    keras_layers = keras.layers
    layer = node.layer
    source = node.inputs[0]
    x = inputs[0]
    axes = len(source.shape) - 1
    arrays = list(weights.values())  # already in Keras's order, but most kernels need their axes moved

    if isinstance(layer, layers.Convolution):
        x, padding = _padded(keras, x, node, layer)
        options = {
            "strides": layer.stride,
            "padding": padding,
            "use_bias": "bias" in weights,
            "name": name,
            **_CHANNELS_LAST,
        }
        if layer.depthwise:
            native = getattr(keras_layers, f"DepthwiseConv{axes}D")(
                layer.kernel, depthwise_initializer="zeros", **options
            )
        else:
            native = getattr(keras_layers, f"Conv{axes}D")(node.shape[0], layer.kernel, **options, **_ZERO_KERNEL)
        arrays[0] = np.moveaxis(arrays[0], (0, 1), (-2, -1) if layer.depthwise else (-1, -2))
    elif isinstance(layer, layers.Upsampling):
        native = getattr(keras_layers, f"Conv{axes}DTranspose")(
            node.shape[0], layer.factor, layer.factor, name=name, **_CHANNELS_LAST, **_ZERO_KERNEL
        )
        arrays[0] = np.moveaxis(arrays[0], (0, 1), (-1, -2))
    elif isinstance(layer, layers.Dense):
        units = node.shape[-1]
        if axes and not source.sequence:  # reordering the weights once spares a transposition in every step
            x = keras_layers.Flatten(**_CHANNELS_LAST)(x)
            arrays[0] = arrays[0].reshape(units, source.shape[0], -1).swapaxes(1, 2).reshape(units, -1)
        native = keras_layers.Dense(units, name=name, **_ZERO_KERNEL)
        arrays[0] = arrays[0].T
    elif isinstance(layer, layers.Pooling):
        x, padding = _padded(keras, x, node, layer)
        native = getattr(keras_layers, f"{layer.kind.title()}Pooling{axes}D")(
            layer.kernel, layer.stride, padding, name=name, **_CHANNELS_LAST
        )
    elif isinstance(layer, layers.Mean):
        native = getattr(keras_layers, f"GlobalAveragePooling{axes}D")(name=name, **_CHANNELS_LAST)
    elif isinstance(layer, layers.BatchNorm):
        native = keras_layers.BatchNormalization(momentum=layers.MOMENTUM, epsilon=layers.EPSILON, name=name)
    elif isinstance(layer, layers.InstanceNorm):
        native = keras_layers.GroupNormalization(groups=source.shape[0], epsilon=layers.EPSILON, name=name)
    elif isinstance(layer, layers.LayerNorm):
        native = keras_layers.LayerNormalization(epsilon=layers.EPSILON, name=name)
    elif isinstance(layer, layers.ResponseNorm):
        native = _response_norm(keras)(layer.size // 2, layer.k, layer.alpha / layer.size, layer.beta, name=name)
    elif isinstance(layer, layers.Activation):
        if layer.function == "leaky_relu":
            native = keras_layers.LeakyReLU(layers.LEAK, name=name)
        else:
            native = keras_layers.Activation(layer.function, name=name)
    elif isinstance(layer, layers.Dropout):
        native = keras_layers.Dropout(layer.rate, name=name)
    elif isinstance(layer, layers.Scale):
        return x * layer.factor
    elif isinstance(layer, layers.Add):
        return keras_layers.Add(name=name)(inputs)
    elif isinstance(layer, layers.Concatenation):
        return keras_layers.Concatenate(name=name)(inputs)
    elif isinstance(layer, layers.ToSequence):
        native = keras_layers.Reshape(node.shape, name=name)
    elif isinstance(layer, layers.Positions):
        native = _positions(keras)(name=name)
    elif isinstance(layer, layers.Recurrence):
        one_way = keras_layers.SimpleRNN(
            layer.units, "relu", return_sequences=True, recurrent_initializer="zeros", **_ZERO_KERNEL
        )
        native = keras_layers.Bidirectional(one_way, name=name)
        arrays = [both[way].T for way in (0, 1) for both in arrays]
    elif isinstance(layer, layers.Attention):
        native = keras_layers.MultiHeadAttention(layer.heads, node.shape[1] // layer.heads, name=name, **_ZERO_KERNEL)
        output = native(x, x)
        native.set_weights(_attention_weights(weights, layer.heads))
        return output
    else:
        raise ValueError(f"there is no builder for the layer {type(layer).__name__}")
    output = native(x)
    if arrays:
        native.set_weights(arrays)
    return output


def _padded(keras: Any, x: Any, node: Node, window: layers.Convolution | layers.Pooling) -> tuple[Any, str]:
    """Return an input and a padding mode which together put the windows where the graph has them."""
    if not any(window.padding):
        return x, "valid"
    # With a stride, Keras's "same" may pad less before an axis than after it. Use it only where it pads as we do.
    axes = zip(node.inputs[0].shape[1:], node.shape[1:], window.kernel, window.stride, window.padding)
    if all(
        windows == math.ceil(length / step) and pad == max((windows - 1) * step + size - length, 0) // 2
        for length, windows, size, step, pad in axes
    ):
        return x, "same"
    sides = tuple((pad, pad) for pad in window.padding)
    if isinstance(window, layers.Pooling):  # this is max pooling: a padded average has no stride, so "same" fits it
        pad = keras.ops.pad if hasattr(keras, "ops") else need("tensorflow", _NEEDED_FOR).pad  # Keras 2 has no ops
        return pad(x, ((0, 0), *sides, (0, 0)), constant_values=-math.inf), "valid"
    zeros = getattr(keras.layers, f"ZeroPadding{len(sides)}D")
    return zeros(sides if len(sides) > 1 else sides[0], **_CHANNELS_LAST)(x), "valid"


def _attention_weights(weights: Arrays, heads: int) -> list[NDArray[np.float32]]:
    width = len(weights["out_bias"])
    arrays = []
    for kernel, bias in zip(np.split(weights["in_weight"], 3), np.split(weights["in_bias"], 3)):
        arrays += [kernel.T.reshape(width, heads, -1), bias.reshape(heads, -1)]
    return [*arrays, weights["out_weight"].T.reshape(heads, -1, width), weights["out_bias"]]


@functools.lru_cache(maxsize=None)
def _response_norm(keras: Any) -> Any:
    tf = need("tensorflow", _NEEDED_FOR)

    class ResponseNorm(keras.layers.Layer):  # type: ignore[misc]
        def __init__(self, radius: int, k: float, alpha: float, beta: float, **options: Any) -> None:
            super().__init__(**options)
            self._constants = (radius, k, alpha, beta)

        def call(self, x: Any) -> Any:
            # TensorFlow has this kernel only in float32 on a GPU, and nowhere in bfloat16.
            return tf.cast(tf.nn.local_response_normalization(tf.cast(x, tf.float32), *self._constants), x.dtype)

    return keras.saving.register_keras_serializable("dlio")(ResponseNorm)


@functools.lru_cache(maxsize=None)
def _positions(keras: Any) -> Any:
    class Positions(keras.layers.Layer):  # type: ignore[misc]
        def build(self, shape: Shape) -> None:
            self._vectors = self.add_weight(shape=shape[1:], initializer="zeros", name="vectors")

        def call(self, x: Any) -> Any:
            return x + self._vectors

    return keras.saving.register_keras_serializable("dlio")(Positions)
