"""Builds a graph as a PyTorch module."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from dlio.extras import need
from dlio.models import layers
from dlio.models.graph import Arrays, Graph, Node


def build(graph: Graph, seed: int) -> Any:
    """Return a torch.fx.GraphModule on the CPU, whose forward is one line of Python for each layer."""
    torch = need("torch", "a model in PyTorch")
    need("torch.fx", "a model in PyTorch")  # which an older PyTorch does not import by itself
    builder = _Builder(torch, graph)
    for name, node, weights in graph.with_weights(seed):
        builder.values[node] = builder.add(name, node, weights)
    builder.code.output(builder.values[graph.nodes[-1]])
    return torch.fx.GraphModule(builder.root, builder.code, "Network")


class _Builder:
    """Collects the layers in `root`, and the calls to them in the fx graph `code`."""

    def __init__(self, torch: Any, graph: Graph) -> None:
        self._torch = torch
        self._overwritable = graph.overwritable()
        self.root = torch.nn.Module()
        self.code = torch.fx.Graph()
        self.values = {graph.nodes[0]: self.code.placeholder("inputs")}

    def add(self, name: str, node: Node, weights: Arrays) -> Any:
        """Append a node's code, and return its value."""
        torch = self._torch
        nn = self._torch.nn
        code = self.code
        layer = node.layer
        inputs = tuple(self.values[source] for source in node.inputs)
        source = node.inputs[0]
        x = inputs[0]
        axes = len(source.shape) - 1
        channels = source.shape[0]
        in_place = source in self._overwritable
        empty = {"device": "meta"}  # skips PyTorch's own initialisation, which would also advance its generator

        if isinstance(layer, layers.Convolution):
            options = {"groups": channels if layer.depthwise else 1, "bias": "bias" in weights, **empty}
            window = (layer.kernel, layer.stride, layer.padding)
            module = getattr(nn, f"Conv{axes}d")(channels, node.shape[0], *window, **options)
        elif isinstance(layer, layers.Upsampling):
            module = getattr(nn, f"ConvTranspose{axes}d")(channels, node.shape[0], layer.factor, layer.factor, **empty)
        elif isinstance(layer, layers.Dense):
            x = code.call_function(torch.flatten, (x, 1)) if axes and not source.sequence else x
            module = nn.Linear(*reversed(weights["weight"].shape), **empty)
        elif isinstance(layer, layers.Pooling):
            window = (layer.kernel, layer.stride, layer.padding)
            if layer.kind == "max":
                module = getattr(nn, f"MaxPool{axes}d")(*window)
            else:
                module = getattr(nn, f"AvgPool{axes}d")(*window, count_include_pad=False)
        elif isinstance(layer, layers.Mean):
            return code.call_function(torch.mean, (x, 1 if source.sequence else tuple(range(2, 2 + axes))))
        elif isinstance(layer, layers.BatchNorm):
            module = getattr(nn, f"BatchNorm{axes or 1}d")(channels, layers.EPSILON, 1 - layers.MOMENTUM, **empty)
            module.num_batches_tracked = torch.tensor(0)
        elif isinstance(layer, layers.InstanceNorm):
            module = getattr(nn, f"InstanceNorm{axes}d")(channels, layers.EPSILON, affine=True, **empty)
        elif isinstance(layer, layers.LayerNorm):
            module = nn.LayerNorm(node.shape[1], layers.EPSILON, **empty)
        elif isinstance(layer, layers.ResponseNorm):
            module = nn.LocalResponseNorm(layer.size, layer.alpha, layer.beta, layer.k)
        elif isinstance(layer, layers.Activation):
            module = {
                "relu": lambda: nn.ReLU(in_place),
                "relu6": lambda: nn.ReLU6(in_place),
                "leaky_relu": lambda: nn.LeakyReLU(layers.LEAK, in_place),
                "tanh": nn.Tanh,
            }[layer.function]()
        elif isinstance(layer, layers.Dropout):
            module = nn.Dropout(layer.rate)
        elif isinstance(layer, layers.Scale):
            return code.call_function(operator.mul, (x, layer.factor))
        elif isinstance(layer, layers.Add):
            return code.call_method("add_", inputs) if in_place else code.call_function(operator.add, inputs)
        elif isinstance(layer, layers.Concatenation):
            return code.call_function(torch.cat, (inputs, 1))
        elif isinstance(layer, layers.ToSequence):
            channels_last = code.call_function(torch.permute, (x, (0, *range(2, 2 + axes), 1)))
            return code.call_function(torch.flatten, (channels_last, 2))
        elif isinstance(layer, layers.Positions):
            self.root.register_parameter(name, nn.Parameter(torch.tensor(weights["weight"])))
            return code.call_function(operator.add, (x, code.get_attr(name)))
        elif isinstance(layer, layers.Recurrence):
            options = {"nonlinearity": "relu", "batch_first": True, "bidirectional": True, **empty}
            module = self._adopt(name, nn.RNN(source.shape[1], layer.units, **options), _rnn_state(weights))
            # Keras has one bias for each direction. PyTorch's second stays zero, so that both train the same.
            module.bias_hh_l0.requires_grad = False
            module.bias_hh_l0_reverse.requires_grad = False
            return code.call_function(operator.getitem, (code.call_module(name, (x,)), 0))
        elif isinstance(layer, layers.Attention):
            module = nn.MultiheadAttention(node.shape[1], layer.heads, batch_first=True, **empty)
            roles = ("in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias")
            self._adopt(name, module, dict(zip(roles, weights.values())))
            pair = code.call_module(name, (x, x, x), {"need_weights": False})
            return code.call_function(operator.getitem, (pair, 0))
        else:
            raise ValueError(f"there is no builder for the layer {type(layer).__name__}")
        self._adopt(name, module, weights)
        return code.call_module(name, (x,))

    def _adopt(self, name: str, module: Any, weights: Arrays) -> Any:
        # Copy the arrays, because PyTorch's kernels are faster with its own alignment than with NumPy's.
        for role, array in weights.items():
            path, _, attribute = role.rpartition(".")
            owner = module.get_submodule(path)
            value = self._torch.tensor(array)
            is_parameter = isinstance(getattr(owner, attribute), self._torch.nn.Parameter)
            setattr(owner, attribute, self._torch.nn.Parameter(value) if is_parameter else value)
        self.root.add_module(name, module)
        return module


def _rnn_state(weights: Arrays) -> Arrays:
    roles = {
        "weight_ih": weights["weight"],
        "weight_hh": weights["state_weight"],
        "bias_ih": weights["bias"],
        "bias_hh": np.zeros_like(weights["bias"]),
    }
    ways = ("l0", "l0_reverse")
    return {f"{role}_{way}": half for role, both in roles.items() for way, half in zip(ways, both)}
