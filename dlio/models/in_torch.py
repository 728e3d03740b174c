"""Builds a graph as a PyTorch module."""

import operator
from collections import Counter
from typing import Any, assert_never

import numpy as np

from dlio.extras import need
from dlio.models import layers
from dlio.models.graph import Arrays, Graph, Node

# These layers do not need their output for the backward pass, so the next layer may overwrite it in place.
_OVERWRITABLE = (layers.Convolution, layers.BatchNorm, layers.Add)


def build(graph: Graph, seed: int) -> Any:
    """Return a torch.fx.GraphModule on the CPU, whose forward is one line of Python for each layer."""
    torch = need("torch", "a model in PyTorch")
    builder = _Builder(torch, graph)
    for name, node, weights in graph.with_weights(seed):
        builder.values[node] = builder.add(name, node, weights)
    builder.code.output(builder.values[graph.nodes[-1]])
    return torch.fx.GraphModule(builder.root, builder.code, "Network")


class _Builder:
    """Collects the layers in `root`, and the calls to them in the fx graph `code`."""

    def __init__(self, torch: Any, graph: Graph) -> None:
        self._torch = torch
        self._uses = Counter(source for node in graph.nodes for source in node.inputs)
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
        in_place = self._uses[source] == 1 and isinstance(source.layer, _OVERWRITABLE)
        empty = {"device": "meta"}  # skips PyTorch's own initialisation, which would also advance its generator

        match layer:
            case layers.Convolution(kernel, stride, padding, depthwise):
                options = {"groups": channels if depthwise else 1, "bias": "bias" in weights, **empty}
                module = getattr(nn, f"Conv{axes}d")(channels, node.shape[0], kernel, stride, padding, **options)
            case layers.Upsampling(factor):
                module = getattr(nn, f"ConvTranspose{axes}d")(channels, node.shape[0], factor, factor, **empty)
            case layers.Dense():
                x = code.call_function(torch.flatten, (x, 1)) if axes and not source.sequence else x
                module = nn.Linear(*reversed(weights["weight"].shape), **empty)
            case layers.Pooling(kind, kernel, stride, padding):
                if kind == "max":
                    module = getattr(nn, f"MaxPool{axes}d")(kernel, stride, padding)
                else:
                    module = getattr(nn, f"AvgPool{axes}d")(kernel, stride, padding, count_include_pad=False)
            case layers.Mean():
                return code.call_function(torch.mean, (x, 1 if source.sequence else tuple(range(2, 2 + axes))))
            case layers.BatchNorm():
                module = getattr(nn, f"BatchNorm{axes or 1}d")(channels, layers.EPSILON, 1 - layers.MOMENTUM, **empty)
                module.num_batches_tracked = torch.tensor(0)
            case layers.InstanceNorm():
                module = getattr(nn, f"InstanceNorm{axes}d")(channels, layers.EPSILON, affine=True, **empty)
            case layers.LayerNorm():
                module = nn.LayerNorm(node.shape[1], layers.EPSILON, **empty)
            case layers.ResponseNorm(size, alpha, beta, k):
                module = nn.LocalResponseNorm(size, alpha, beta, k)
            case layers.Activation(function):
                module = {
                    "relu": lambda: nn.ReLU(in_place),
                    "relu6": lambda: nn.ReLU6(in_place),
                    "leaky_relu": lambda: nn.LeakyReLU(layers.LEAK, in_place),
                    "tanh": nn.Tanh,
                }[function]()
            case layers.Dropout(rate):
                module = nn.Dropout(rate)
            case layers.Scale(factor):
                return code.call_function(operator.mul, (x, factor))
            case layers.Add():
                return code.call_method("add_", inputs) if in_place else code.call_function(operator.add, inputs)
            case layers.Concatenation():
                return code.call_function(torch.cat, (inputs, 1))
            case layers.ToSequence():
                channels_last = code.call_function(torch.permute, (x, (0, *range(2, 2 + axes), 1)))
                return code.call_function(torch.flatten, (channels_last, 2))
            case layers.Positions():
                self.root.register_parameter(name, nn.Parameter(torch.tensor(weights["weight"])))
                return code.call_function(operator.add, (x, code.get_attr(name)))
            case layers.Recurrence(units):
                options = {"nonlinearity": "relu", "batch_first": True, "bidirectional": True, **empty}
                module = self._adopt(name, nn.RNN(source.shape[1], units, **options), _rnn_state(weights))
                # Keras has one bias for each direction. PyTorch's second stays zero, so that both train the same.
                module.bias_hh_l0.requires_grad = False
                module.bias_hh_l0_reverse.requires_grad = False
                return code.call_function(operator.getitem, (code.call_module(name, (x,)), 0))
            case layers.Attention(heads):
                module = nn.MultiheadAttention(node.shape[1], heads, batch_first=True, **empty)
                roles = ("in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias")
                self._adopt(name, module, dict(zip(roles, weights.values(), strict=True)))
                pair = code.call_module(name, (x, x, x), {"need_weights": False})
                return code.call_function(operator.getitem, (pair, 0))
            case layers.Input():
                raise ValueError("a graph has one input")
            case _:
                assert_never(layer)
        self._adopt(name, module, weights)
        return code.call_module(name, (x,))

    def _adopt(self, name: str, module: Any, weights: Arrays) -> Any:
        # Copy the arrays, because PyTorch's kernels are faster with its own alignment than with NumPy's.
        module.load_state_dict({role: self._torch.tensor(array) for role, array in weights.items()}, assign=True)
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
    return {f"{role}_{way}": half for role, both in roles.items() for way, half in zip(ways, both, strict=True)}
