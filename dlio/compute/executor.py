"""What a framework or a runtime provides, to put a real network in the loop."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Bytes
from dlio.cluster import Cluster
from dlio.errors import DlioError, UsageError, gist
from dlio.models.sources import ModelSource
from dlio.workload.keys.real_model import RealModelKeys

Floats: TypeAlias = NDArray[np.float32]

MIDDLE_BYTE = 128  # a byte b becomes the input (b - 128) / 128
_NO_MEMORY = ("out of memory", "allocate memory", "failed to allocate", "bad_alloc", "bad allocation", "oom when")
# TensorFlow puts a traceback before the cause, and Keras a layer's arguments after it.
_TRACEBACK = re.compile(r"\A.*File \"[^\n]*, line \d+.*?\n\s*(?=\w+(?:Error|Exception): )", re.DOTALL)
_AFTERWORD = re.compile(r"\s*(?:Arguments received by |\[\[\{\{node ).*", re.DOTALL)
_NO_KERNEL = re.compile(  # TensorFlow's words in a graph and outside one, and PyTorch's
    r"registered to support Op '(\w+)'|All kernels registered for op (\w+)|\"(\w+)\" not implemented for '"
)


@dataclass(frozen=True)
class ExecutorOptions:
    """A network, and how one rank runs it."""

    source: ModelSource
    framework: str
    keys: RealModelKeys
    batch_size: int
    device: str = "cpu"  # this rank's, with a number if it is a GPU
    trains: bool = False
    seed: int = 0  # of the weights
    threads: int | None = None
    pins: bool = True
    cluster: Cluster = field(default_factory=Cluster)


class Executor(ABC):
    """One network on one device. Every rank makes one at the same time."""

    version: str
    parameters: int | None  # trainable; of a stored graph, the values of its weights
    input_shape: tuple[int, ...]  # one sample's, as `outputs` takes it
    fixed_batch: int | None = None  # the one size of batch that a stored graph takes
    device_name: str | None = None  # such as the GPU's model, or the runtime's provider
    took_threads = True  # false where it was too late for the setup's count

    def prepare(self, batch: int) -> None:  # noqa: B027
        """Get ready, off the clock, for full batches of this size."""

    def host_buffer(self, samples: int, sample_bytes: int) -> Bytes:
        """Return memory of that shape for `stage`, pinned where that speeds up the copy."""
        return np.empty((samples, sample_bytes), np.uint8)

    @abstractmethod
    def stage(self, data: Bytes) -> Any:
        """Return a batch on the device, from a row of bytes for each sample with one byte for each input value.

        Another thread calls this while a step runs, and may then overwrite `data`. A batch may be used many times.
        """

    @abstractmethod
    def infer(self, staged: Any) -> None:
        """Run the network forward, and wait for the device."""

    @abstractmethod
    def outputs(self, inputs: Floats) -> list[Floats]:
        """Return the network's outputs for a batch, in inference mode."""

    def close(self) -> None:  # noqa: B027
        """Give back what outlives the object, such as a process group."""


class Trainer(Executor):
    @abstractmethod
    def train(self, staged: Any, weight: float = 1) -> float:
        """Take a step with the other ranks, wait for the device and return the loss. `weight` scales the gradients."""

    @abstractmethod
    def rehearse(self, staged: Any) -> None:
        """Run the kernels of a step on this rank alone, and leave the weights as they are."""

    @abstractmethod
    def weights(self) -> Iterator[NDArray[Any]]:
        """Yield the trainable values."""


class Runtime(Executor):
    @abstractmethod
    def submit(self, staged: Any, done: Callable[[float], None]) -> None:
        """Start an inference once fewer than `model.requests` are in flight. Any thread gives `done` its seconds."""

    @abstractmethod
    def drain(self) -> None:
        """Wait for all that are in flight, and raise if one failed."""


def as_inputs(data: Bytes) -> Floats:
    inputs = data.astype(np.float32)
    inputs -= MIDDLE_BYTE
    inputs *= 1 / MIDDLE_BYTE
    return inputs


def padded(data: Bytes, batch: int | None) -> Bytes:
    """Fill up an epoch's last batch, for a network that takes batches of one size."""
    return np.resize(data, (batch, data.shape[1])) if batch and len(data) < batch else data


def probe(options: ExecutorOptions, input_shape: tuple[int, ...], fixed_batch: int | None) -> Floats:
    """Return a batch with which to find out what a user's network gives."""
    shape = (fixed_batch or options.batch_size, *input_shape)
    return as_inputs(np.random.default_rng(0).integers(0, 256, shape, np.uint8))


def head(floats: Sequence[Any]) -> Any:
    """Return the output that the loss is taken of. A network may put a loss of its own, a scalar, before it."""
    return next((output for output in floats if len(output.shape)), floats[0] if floats else None)


@contextmanager
def explained(options: ExecutorOptions, doing: str) -> Iterator[None]:
    """Turn whatever a framework raises into one message."""
    try:
        yield
    except DlioError:
        raise
    except Exception as error:
        raise explanation(options, doing, error) from error


def explanation(options: ExecutorOptions, doing: str, error: Exception) -> DlioError:
    what = f"{doing} {options.source.name} in {options.framework} on {options.device}"
    if isinstance(error, MemoryError) or any(words in str(error).lower() for words in _NO_MEMORY):
        return DlioError(
            f"out of memory while {what}, with batches of {options.batch_size}. "
            "Lower reader.batch_size, or use a smaller model or precision."
        )
    if (missing := _NO_KERNEL.search(str(error))) and options.keys.precision != "float32":
        return UsageError(
            f"{options.framework} has no {missing[missing.lastindex or 0]} in {options.keys.precision} "
            f"on {options.device}, which {options.source.name} needs. Choose another model.precision or framework."
        )
    if "more than 1 value per channel" in str(error):
        remedy = "Raise reader.batch_size" if options.batch_size == 1 else "Set reader.drop_last=true"
        return DlioError(f"{what} failed: its batch norm cannot train on a batch of one sample. {remedy}.")
    cause = _AFTERWORD.sub("", _TRACEBACK.sub("", str(error)))
    return DlioError(f"{what} failed: {gist(Exception(cause) if cause else error)}.")
