"""The kinds of layer. Every framework's builder implements each of them, with the same arithmetic."""

from dataclasses import dataclass
from typing import Literal

Shape = tuple[int, ...]
Function = Literal["relu", "relu6", "leaky_relu", "tanh"]

EPSILON = 1e-5  # of the batch, instance and layer norms
MOMENTUM = 0.9  # the fraction of a batch norm's running statistics that a step keeps
LEAK = 0.3  # the slope of a leaky ReLU below zero


@dataclass(frozen=True)
class Input:
    """The network's input: one sample."""


@dataclass(frozen=True)
class Convolution:
    """A convolution with `padding` zeros on both sides of each axis. If `depthwise`, each channel has one filter."""

    kernel: Shape
    stride: Shape
    padding: Shape
    depthwise: bool


@dataclass(frozen=True)
class Upsampling:
    """A transposed convolution whose kernel and stride are both `factor`."""

    factor: Shape


@dataclass(frozen=True)
class Dense:
    """A fully connected layer, applied to each step of a sequence or to any other input flattened channels first."""


@dataclass(frozen=True)
class Pooling:
    """Max or average pooling. The padding counts towards neither."""

    kind: Literal["max", "average"]
    kernel: Shape
    stride: Shape
    padding: Shape


@dataclass(frozen=True)
class Mean:
    """The mean over all spatial axes, or over a sequence's time."""


@dataclass(frozen=True)
class BatchNorm:
    """Normalises over the batch and space in training, and with the stored statistics in inference."""


@dataclass(frozen=True)
class InstanceNorm:
    """Normalises each channel of each sample over space."""


@dataclass(frozen=True)
class LayerNorm:
    """Normalises each step of a sequence over its features."""


@dataclass(frozen=True)
class ResponseNorm:
    """Local response normalisation: x / (k + alpha * the mean of x^2 over `size` neighbouring channels) ^ beta."""

    size: int = 5
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 2.0


@dataclass(frozen=True)
class Activation:
    """An activation function, applied to each element."""

    function: Function


@dataclass(frozen=True)
class Dropout:
    """Zeroes the fraction `rate` of the values, in training only."""

    rate: float


@dataclass(frozen=True)
class Scale:
    """Multiplies by a constant."""

    factor: float


@dataclass(frozen=True)
class Add:
    """The sum of two inputs of one shape."""


@dataclass(frozen=True)
class Concatenation:
    """Joins its inputs along the channels."""


@dataclass(frozen=True)
class ToSequence:
    """Turns (channels, time, ...) into the sequence (time, features), in which the channel varies fastest."""


@dataclass(frozen=True)
class Positions:
    """Adds a learned vector to each step of a sequence."""


@dataclass(frozen=True)
class Recurrence:
    """A bidirectional ReLU RNN with one bias for each direction. The forward half of the features comes first."""

    units: int


@dataclass(frozen=True)
class Attention:
    """Self-attention with no mask. Its input projections are stacked as query, key, value."""

    heads: int


Layer = (
    Input
    | Convolution
    | Upsampling
    | Dense
    | Pooling
    | Mean
    | BatchNorm
    | InstanceNorm
    | LayerNorm
    | ResponseNorm
    | Activation
    | Dropout
    | Scale
    | Add
    | Concatenation
    | ToSequence
    | Positions
    | Recurrence
    | Attention
)
