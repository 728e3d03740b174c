"""The kinds of layer. Every builder makes each of them, with the same arithmetic."""

from dataclasses import dataclass
from typing import Literal

Shape = tuple[int, ...]
Function = Literal["relu", "relu6", "leaky_relu", "tanh"]

EPSILON = 1e-5  # of the batch, instance and layer norms
MOMENTUM = 0.9  # the share of a batch norm's statistics that a step keeps
LEAK = 0.3


@dataclass(frozen=True)
class Input:
    """One sample."""


@dataclass(frozen=True)
class Convolution:
    """`padding` is zeros on both sides of each axis. A depthwise one has a filter for each channel."""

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
    """Takes each step of a sequence alone, and anything else whole, flattened with its channels first."""


@dataclass(frozen=True)
class Pooling:
    """The padding counts in neither a maximum nor an average."""

    kind: Literal["max", "average"]
    kernel: Shape
    stride: Shape
    padding: Shape


@dataclass(frozen=True)
class Mean:
    """Over all of space, or over a sequence's time."""


@dataclass(frozen=True)
class BatchNorm:
    """Over the batch and space in training, and by its stored statistics in inference."""


@dataclass(frozen=True)
class InstanceNorm:
    """Over one sample's space."""


@dataclass(frozen=True)
class LayerNorm:
    """Over the features of one step of a sequence."""


@dataclass(frozen=True)
class ResponseNorm:
    """x / (k + alpha * the mean of x^2 over `size` neighbouring channels) ^ beta"""

    size: int = 5
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 2.0


@dataclass(frozen=True)
class Activation:
    function: Function


@dataclass(frozen=True)
class Dropout:
    rate: float


@dataclass(frozen=True)
class Scale:
    factor: float


@dataclass(frozen=True)
class Add:
    """Of two inputs of one shape."""


@dataclass(frozen=True)
class Concatenation:
    """Along the channels."""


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
