"""A network as a graph of layers. Its shapes and weights are computed without any framework."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Union

import numpy as np

from dlio.models import layers
from dlio.models.layers import Shape

if TYPE_CHECKING:
    from typing import Literal, TypeAlias

    from numpy.typing import NDArray

    Loss = Literal["classes", "regression", "ctc"]

Arrays: TypeAlias = "dict[str, NDArray[np.float32]]"
Size = Union[int, Shape]  # a single number applies to every spatial axis

_serials = itertools.count()


def size_of(shape: Sequence[int]) -> int:
    """Return the count of values in an array of that shape. Python 3.6 has no `math.prod`."""
    return int(np.prod(shape, dtype=np.int64))


class Weight(NamedTuple):
    """An array in PyTorch's layout, drawn uniformly from `centre` ± `spread`.

    No weight starts as a constant, so a runtime that drops one or mixes two up gives other outputs.
    """

    shape: Shape
    centre: float = 0.0
    spread: float = 0.02
    trainable: bool = True

    def draw(self, random: np.random.Generator) -> NDArray[np.float32]:
        values = random.random(self.shape, np.float32)
        values *= 2 * self.spread
        values += self.centre - self.spread
        return values


def _kernel(shape: Shape, fan_in: int, gain: float) -> Weight:
    """Return weights that multiply their input's mean square by `gain`. A gain of 2 makes up for a ReLU."""
    return Weight(shape, spread=math.sqrt(3 * gain / fan_in))


def _affine(channels: int, gain: float = 1.0) -> dict[str, Weight]:
    scale = math.sqrt(gain)
    return {"weight": Weight((channels,), scale, scale / 10), "bias": Weight((channels,), spread=scale / 50)}


class Node:
    """A layer's output for one sample: (channels, *space), or (time, features) if it is a `sequence`.

    Each method puts another layer after this one.
    """

    def __init__(
        self,
        layer: layers.Layer,
        inputs: tuple[Node, ...],
        shape: Shape,
        sequence: bool = False,
        weights: Mapping[str, Weight] | None = None,
    ) -> None:
        self.layer = layer
        self.inputs = inputs
        self.shape = shape
        self.sequence = sequence
        self.weights = weights or {}
        self.serial = next(_serials)

    def _then(self, layer: layers.Layer, shape: Shape | None = None, **weights: Weight) -> Node:
        return Node(layer, (self,), shape or self.shape, self.sequence, weights)

    def _each_axis(self, size: Size) -> Shape:
        return (size,) * (len(self.shape) - 1) if isinstance(size, int) else size

    def _windows(
        self, kernel: Size, stride: Size, same: bool | tuple[bool, ...]
    ) -> tuple[tuple[Shape, Shape, Shape], Shape]:
        """Return the kernel, stride and padding of each axis, and the spatial shape of the output."""
        kernel = self._each_axis(kernel)
        stride = self._each_axis(stride)
        padding = tuple((size - 1) // 2 if pads else 0 for size, pads in zip(kernel, self._each_axis(same)))
        axes = zip(self.shape[1:], kernel, stride, padding)
        space = tuple((length + 2 * pad - size) // step + 1 for length, size, step, pad in axes)
        if self.sequence or min(space, default=0) < 1:
            raise ValueError(f"a window of {kernel} does not fit {self.shape}")
        return (kernel, stride, padding), space

    def conv(
        self,
        channels: int,
        kernel: Size,
        stride: Size = 1,
        *,
        same: bool | tuple[bool, ...] = True,
        bias: bool = True,
        gain: float = 2.0,
    ) -> Node:
        """Convolve. An axis that is `same` is padded by half the kernel, so that only the stride shortens it."""
        window, space = self._windows(kernel, stride, same)
        shape = (channels, self.shape[0], *window[0])
        weights = {"weight": _kernel(shape, size_of(shape[1:]), gain)}
        if bias:
            weights["bias"] = Weight(shape[:1])
        return self._then(layers.Convolution(*window, depthwise=False), (channels, *space), **weights)

    def depthwise(self, kernel: Size, stride: Size = 1) -> Node:
        window, space = self._windows(kernel, stride, same=True)
        weight = _kernel((self.shape[0], 1, *window[0]), size_of(window[0]), 2.0)
        return self._then(layers.Convolution(*window, depthwise=True), (self.shape[0], *space), weight=weight)

    def upsample(self, channels: int, factor: Size) -> Node:
        factor = self._each_axis(factor)
        space = (length * times for length, times in zip(self.shape[1:], factor))
        weight = _kernel((self.shape[0], channels, *factor), self.shape[0], 1.0)
        return self._then(layers.Upsampling(factor), (channels, *space), weight=weight, bias=Weight((channels,)))

    def dense(self, units: int, *, gain: float = 2.0) -> Node:
        fan_in = self.shape[1] if self.sequence else size_of(self.shape)
        shape = (self.shape[0], units) if self.sequence else (units,)
        return self._then(layers.Dense(), shape, weight=_kernel((units, fan_in), fan_in, gain), bias=Weight((units,)))

    def logits(self, classes: int) -> Node:
        """Add a dense layer with small weights, so that the first loss is near that of a random guess."""
        return self.dense(classes, gain=0.1)

    def max_pool(self, kernel: Size, stride: Size | None = None, *, same: bool = False) -> Node:
        window, space = self._windows(kernel, stride or kernel, same)
        return self._then(layers.Pooling("max", *window), (self.shape[0], *space))

    def average_pool(self, kernel: Size, *, same: bool = False) -> Node:
        """Average over tiles that do not overlap or, with `same`, over a window around every point."""
        window, space = self._windows(kernel, 1 if same else kernel, same)
        return self._then(layers.Pooling("average", *window), (self.shape[0], *space))

    def mean(self) -> Node:
        return Node(layers.Mean(), (self,), (self.shape[1 if self.sequence else 0],))

    def batch_norm(self, *, gain: float = 1.0) -> Node:
        channels = self.shape[0]
        statistics = {
            "running_mean": Weight((channels,), trainable=False),
            "running_var": Weight((channels,), 1.0, 0.1, trainable=False),
        }
        return self._then(layers.BatchNorm(), self.shape, **_affine(channels, gain), **statistics)

    def instance_norm(self) -> Node:
        return self._then(layers.InstanceNorm(), self.shape, **_affine(self.shape[0]))

    def layer_norm(self) -> Node:
        return self._then(layers.LayerNorm(), self.shape, **_affine(self.shape[1]))

    def response_norm(self) -> Node:
        return self._then(layers.ResponseNorm())

    def activation(self, function: layers.Function) -> Node:
        return self._then(layers.Activation(function))

    def relu(self) -> Node:
        return self.activation("relu")

    def dropout(self, rate: float) -> Node:
        return self._then(layers.Dropout(rate))

    def scale(self, factor: float) -> Node:
        return self._then(layers.Scale(factor))

    def __add__(self, other: Node) -> Node:
        if other.shape != self.shape:
            raise ValueError(f"cannot add shapes {self.shape} and {other.shape}")
        return Node(layers.Add(), (self, other), self.shape, self.sequence)

    def steps(self) -> Node:
        """Turn (channels, time, ...) into a sequence of (time, features)."""
        channels, time, *rest = self.shape
        return Node(layers.ToSequence(), (self,), (time, channels * size_of(rest)), sequence=True)

    def positions(self) -> Node:
        return self._then(layers.Positions(), weight=Weight(self.shape, spread=0.1))

    def recurrence(self, units: int) -> Node:
        time, features = self.shape
        # For an input of mean square m, the state's variance v settles where v = 1.5 m + 0.5 v / 2, at v = 2 m. ReLU
        # halves that, so the output has the input's mean square.
        return self._then(
            layers.Recurrence(units),
            (time, 2 * units),
            weight=_kernel((2, units, features), features, 1.5),
            state_weight=_kernel((2, units, units), units, 0.5),
            bias=Weight((2, units)),
        )

    def attention(self, heads: int) -> Node:
        width = self.shape[1]
        if width % heads:
            raise ValueError(f"{heads} heads do not divide {width} features")
        return self._then(
            layers.Attention(heads),
            in_weight=_kernel((3 * width, width), width, 1.0),
            in_bias=Weight((3 * width,)),
            out_weight=_kernel((width, width), width, 1.0),
            out_bias=Weight((width,)),
        )


def sample(*shape: int) -> Node:
    """Return the input that a network starts from."""
    return Node(layers.Input(), (), shape)


def concatenate(*nodes: Node) -> Node:
    if len({node.shape[1:] for node in nodes}) != 1:
        raise ValueError(f"cannot concatenate shapes {[node.shape for node in nodes]}")
    return Node(layers.Concatenation(), nodes, (sum(node.shape[0] for node in nodes), *nodes[0].shape[1:]))


class Graph:
    """The nodes that `output` depends on, each after its inputs.

    For the `loss` "classes" the output is logits of shape (classes, *space). For "ctc" it is logits of shape
    (time, classes), where class 0 is the blank.
    """

    def __init__(self, output: Node, loss: Loss = "classes") -> None:
        if output.sequence != (loss == "ctc"):
            raise ValueError("an output is a sequence if, and only if, its loss is ctc")
        found = {output}
        waiting = [output]
        while waiting:
            new = set(waiting.pop().inputs) - found
            found |= new
            waiting += new
        self.nodes = sorted(found, key=lambda node: node.serial)
        self.loss = loss
        self.input_shape = self.nodes[0].shape
        self.output_shape = output.shape
        weights = (weight for node in self.nodes for weight in node.weights.values())
        self.parameters = sum(size_of(weight.shape) for weight in weights if weight.trainable)

    def overwritable(self) -> set[Node]:
        """Return the nodes whose value the next layer may overwrite in place.

        Only one layer takes them, and their own layer does not need its output for the backward pass.
        """
        uses = Counter(source for node in self.nodes for source in node.inputs)
        kinds = (layers.Convolution, layers.BatchNorm, layers.Add)
        return {node for node, count in uses.items() if count == 1 and isinstance(node.layer, kinds)}

    def with_weights(self, seed: int) -> Iterator[tuple[str, Node, Arrays]]:
        """Yield each node after the input, with a unique name and its weights. Weights are drawn as they are needed."""
        random = np.random.default_rng(seed)
        for index, node in enumerate(self.nodes[1:], 1):
            name = f"{type(node.layer).__name__.lower()}_{index}"
            yield name, node, {role: weight.draw(random) for role, weight in node.weights.items()}
