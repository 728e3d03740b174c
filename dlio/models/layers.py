"""The kinds of layer. Every framework's builder implements each of them, with the same arithmetic."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Tuple, Union

if TYPE_CHECKING:
    from typing import Literal

    Function = Literal["relu", "relu6", "leaky_relu", "tanh"]

Shape = Tuple[int, ...]

EPSILON = 1e-5  # of the batch, instance and layer norms
MOMENTUM = 0.9  # the fraction of a batch norm's running statistics that a step keeps
LEAK = 0.3  # the slope of a leaky ReLU below zero


class Input:
    """The network's input: one sample."""


class Convolution(NamedTuple):
    """A convolution with `padding` zeros on both sides of each axis. If `depthwise`, each channel has one filter."""

    kernel: Shape
    stride: Shape
    padding: Shape
    depthwise: bool


class Upsampling(NamedTuple):
    """A transposed convolution whose kernel and stride are both `factor`."""

    factor: Shape


class Dense:
    """A fully connected layer, applied to each step of a sequence or to any other input flattened channels first."""


class Pooling(NamedTuple):
    """Max or average pooling. The padding counts towards neither."""

    kind: Literal["max", "average"]
    kernel: Shape
    stride: Shape
    padding: Shape


class Mean:
    """The mean over all spatial axes, or over a sequence's time."""


class BatchNorm:
    """Normalises over the batch and space in training, and with the stored statistics in inference."""


class InstanceNorm:
    """Normalises each channel of each sample over space."""


class LayerNorm:
    """Normalises each step of a sequence over its features."""


class ResponseNorm(NamedTuple):
    """Local response normalisation: x / (k + alpha * the mean of x^2 over `size` neighbouring channels) ^ beta."""

    size: int = 5
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 2.0


class Activation(NamedTuple):
    """An activation function, applied to each element."""

    function: Function


class Dropout(NamedTuple):
    """Zeroes the fraction `rate` of the values, in training only."""

    rate: float


class Scale(NamedTuple):
    """Multiplies by a constant."""

    factor: float


class Add:
    """The sum of two inputs of one shape."""


class Concatenation:
    """Joins its inputs along the channels."""


class ToSequence:
    """Turns (channels, time, ...) into the sequence (time, features), in which the channel varies fastest."""


class Positions:
    """Adds a learned vector to each step of a sequence."""


class Recurrence(NamedTuple):
    """A bidirectional ReLU RNN with one bias for each direction. The forward half of the features comes first."""

    units: int


class Attention(NamedTuple):
    """Self-attention with no mask. Its input projections are stacked as query, key, value."""

    heads: int


Layer = Union[
    Input,
    Convolution,
    Upsampling,
    Dense,
    Pooling,
    Mean,
    BatchNorm,
    InstanceNorm,
    LayerNorm,
    ResponseNorm,
    Activation,
    Dropout,
    Scale,
    Add,
    Concatenation,
    ToSequence,
    Positions,
    Recurrence,
    Attention,
]
