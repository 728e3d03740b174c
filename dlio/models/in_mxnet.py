"""Builds a graph as an MXNet symbol."""

from __future__ import annotations

from typing import Any

import numpy as np

from dlio.extras import need
from dlio.models import layers
from dlio.models.graph import Arrays, Graph, Node

INPUT = "data"


def build(graph: Graph, seed: int) -> tuple[Any, Arrays]:
    """Return the symbol of the output, and the value of each of its variables but `INPUT`."""
    builder = _Builder(need("mxnet", "a model in MXNet").sym)
    values = {graph.nodes[0]: builder.sym.var(INPUT)}
    for name, node, weights in graph.with_weights(seed):
        values[node] = builder.add(name, node, weights, [values[source] for source in node.inputs])
    return values[graph.nodes[-1]], builder.arrays


class _Builder:
    """Applies operators, and collects the values of their variables in `arrays`."""

    def __init__(self, sym: Any) -> None:
        self.sym = sym
        self.arrays: Arrays = {}

    def _variables(self, name: str, weights: Arrays) -> list[Any]:
        self.arrays.update({f"{name}_{role}": array for role, array in weights.items()})
        return [self.sym.var(f"{name}_{role}", shape=array.shape) for role, array in weights.items()]

    def add(self, name: str, node: Node, weights: Arrays, inputs: list[Any]) -> Any:
        """Return the symbol of a node's value."""
        sym = self.sym
        layer = node.layer
        source = node.inputs[0]
        x = inputs[0]
        space = tuple(range(2, 1 + len(source.shape)))
        variables = self._variables(name, weights)

        if isinstance(layer, layers.Convolution):
            window = {"kernel": layer.kernel, "stride": layer.stride, "pad": layer.padding}
            options = {"num_group": source.shape[0] if layer.depthwise else 1, "no_bias": "bias" not in weights}
            return sym.Convolution(x, *variables, num_filter=node.shape[0], name=name, **window, **options)
        if isinstance(layer, layers.Upsampling):
            window = {"kernel": layer.factor, "stride": layer.factor}
            return sym.Deconvolution(x, *variables, num_filter=node.shape[0], no_bias=False, name=name, **window)
        if isinstance(layer, layers.Dense):
            return sym.FullyConnected(x, *variables, num_hidden=node.shape[-1], flatten=not source.sequence, name=name)
        if isinstance(layer, layers.Pooling):
            window = {"kernel": layer.kernel, "stride": layer.stride, "pad": layer.padding}
            kind = "max" if layer.kind == "max" else "avg"
            return sym.Pooling(x, pool_type=kind, count_include_pad=False, name=name, **window)
        if isinstance(layer, layers.Mean):
            if source.sequence:
                return sym.mean(x, axis=1)
            return sym.flatten(sym.Pooling(x, global_pool=True, pool_type="avg", kernel=source.shape[1:], name=name))
        if isinstance(layer, layers.BatchNorm):
            return sym.BatchNorm(
                x, *variables, eps=layers.EPSILON, momentum=layers.MOMENTUM, fix_gamma=False, name=name
            )
        if isinstance(layer, layers.InstanceNorm):
            # MXNet's InstanceNorm is the same arithmetic, but its sums over a volume of 128^3 are off by 3e-3.
            return sym.GroupNorm(x, *variables, num_groups=source.shape[0], eps=layers.EPSILON, name=name)
        if isinstance(layer, layers.LayerNorm):
            return sym.LayerNorm(x, *variables, eps=layers.EPSILON, name=name)
        if isinstance(layer, layers.ResponseNorm):
            return sym.LRN(x, nsize=layer.size, alpha=layer.alpha, beta=layer.beta, knorm=layer.k, name=name)
        if isinstance(layer, layers.Activation):
            if layer.function == "relu6":
                return sym.clip(x, 0, 6)
            if layer.function == "leaky_relu":
                return sym.LeakyReLU(x, slope=layers.LEAK, name=name)
            return sym.Activation(x, act_type=layer.function, name=name)
        if isinstance(layer, layers.Dropout):
            return sym.Dropout(x, p=layer.rate, name=name)
        if isinstance(layer, layers.Scale):
            return x * layer.factor
        if isinstance(layer, layers.Add):
            return x + inputs[1]
        if isinstance(layer, layers.Concatenation):
            return sym.concat(*inputs, dim=1)
        if isinstance(layer, layers.ToSequence):
            return sym.reshape(sym.transpose(x, (0, *space, 1)), (0, *node.shape))
        if isinstance(layer, layers.Positions):
            return sym.broadcast_add(x, sym.expand_dims(variables[0], 0))
        if isinstance(layer, layers.Recurrence):
            return self._recurrence(x, layer.units, *variables)
        if isinstance(layer, layers.Attention):
            return self._attention(x, layer.heads, node.shape[1], variables)
        raise ValueError(f"there is no builder for the layer {type(layer).__name__}")

    def _recurrence(self, x: Any, units: int, weight: Any, state_weight: Any, bias: Any) -> Any:
        """MXNet takes all weights as one vector. It has a second bias for each direction, which stays zero."""
        sym = self.sym
        kernels = sym.concat(sym.flatten(weight), sym.flatten(state_weight), dim=1)
        biases = sym.concat(bias, sym.zeros_like(bias), dim=1)
        vector = sym.concat(sym.reshape(kernels, -1), sym.reshape(biases, -1), dim=0)
        options = {"state_size": units, "num_layers": 1, "bidirectional": True, "mode": "rnn_relu"}
        return sym.swapaxes(sym.RNN(sym.swapaxes(x, 0, 1), vector, sym.zeros((2, 0, units)), **options), 0, 1)

    def _attention(self, x: Any, heads: int, width: int, variables: list[Any]) -> Any:
        sym = self.sym
        stacked = sym.FullyConnected(x, *variables[:2], num_hidden=3 * width, flatten=False)
        # In a shape, 0 keeps an axis, -2 keeps the rest, -3 joins two and -4 splits one.
        query, key, value = (
            sym.reshape(sym.swapaxes(sym.reshape(part, (0, 0, heads, -1)), 1, 2), (-3, -2))
            for part in sym.split(stacked, 3, axis=2)
        )
        scores = sym.batch_dot(query, key, transpose_b=True) / float(np.sqrt(width // heads))
        by_head = sym.reshape(sym.batch_dot(sym.softmax(scores), value), (-4, -1, heads, -2))
        mixed = sym.reshape(sym.swapaxes(by_head, 1, 2), (0, 0, -1))
        return sym.FullyConnected(mixed, *variables[2:], num_hidden=width, flatten=False)
