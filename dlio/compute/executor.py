"""The interface through which a framework or an inference runtime runs a real network."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from dlio.errors import DlioError, UsageError, gist

if TYPE_CHECKING:
    from typing import TypeAlias

    from numpy.typing import NDArray

    from dlio._native.columns import Bytes
    from dlio.compute.options import ExecutorOptions

Floats: TypeAlias = "NDArray[np.float32]"
Mark: TypeAlias = "Callable[[int], AbstractContextManager[Any]]"  # tells a profiler where the step of that number lies

BFLOAT16_FROM = (8, 0)  # the first CUDA compute capability that has it
MIDDLE_BYTE = 128  # a byte b becomes the input (b - 128) / 128
_NO_MEMORY = ("out of memory", "allocate memory", "failed to allocate", "bad_alloc", "bad allocation", "oom when")
# TensorFlow puts a traceback before an error's cause, and Keras puts a layer's arguments after it.
_TRACEBACK = re.compile(r"\A.*File \"[^\n]*, line \d+.*?\n\s*(?=\w+(?:Error|Exception): )", re.DOTALL)
_TRAILER = re.compile(r"\s*(?:Arguments received by |\[\[\{\{node ).*", re.DOTALL)
_NO_KERNEL = re.compile(  # a missing kernel, as TensorFlow's graphs, eager TensorFlow and PyTorch report it
    r"registered to support Op '(\w+)'|All kernels registered for op (\w+)|\"(\w+)\" not implemented for '"
)


class Executor(ABC):
    """Runs one network on one device. All ranks must create theirs together."""

    version: str
    parameters: int | None  # the count of trainable values; for a stored graph, of all its weights
    input_shape: tuple[int, ...]  # of one sample, in the layout that `outputs` takes
    fixed_batch: int | None = None  # set if a stored graph takes only this batch size
    device_name: str | None = None  # such as the GPU's model, or the runtime's provider
    build: str | None = None  # which fork it is and what it was compiled for, where the version does not say
    python: str | None = None  # of a worker
    warnings: tuple[str, ...] = ()  # for the result
    knows_precision = True  # false if the model computes as it was built to, whatever `model.precision` says
    has_profiler = False
    took_threads = True  # false if the framework had already started, and could not take `options.threads`

    def prepare(self, batch: int) -> None:  # noqa: B027
        """Get ready to infer full batches of this size. It is called before the timing starts."""

    def host_buffer(self, samples: int, sample_bytes: int) -> Bytes:
        """Return memory of that shape for `stage`, pinned where that speeds up the copy."""
        return np.empty((samples, sample_bytes), np.uint8)

    @abstractmethod
    def stage(self, data: Bytes) -> Any:
        """Turn bytes into a batch on the device. `data` has a row for each sample, and a byte for each input value.

        Another thread calls this while a step runs, and may overwrite `data` afterwards. A batch may be used many
        times.
        """

    @abstractmethod
    def infer(self, staged: Any) -> None:
        """Run the network forward, and wait for the device."""

    @abstractmethod
    def outputs(self, inputs: Floats) -> list[Floats]:
        """Return the network's outputs for a batch, in inference mode."""

    def profiled(self, folder: str) -> AbstractContextManager[Mark]:
        """Record the steps of a block with the framework's own profiler, if it `has_profiler`."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Release what would outlive the object, such as a process group."""


class Trainer(Executor):
    """An executor that can train as well as infer."""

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
    """An executor that can keep several inferences in flight."""

    @abstractmethod
    def submit(self, staged: Any, done: Callable[[float], None]) -> None:
        """Start an inference as soon as fewer than `model.requests` are in flight.

        When it ends, `done` is called with its seconds, from any thread.
        """

    @abstractmethod
    def drain(self) -> None:
        """Wait for all that are in flight, and raise if one failed."""


def as_inputs(data: Bytes) -> Floats:
    inputs = data.astype(np.float32)
    inputs -= MIDDLE_BYTE
    inputs *= 1 / MIDDLE_BYTE
    return inputs


def padded(data: Bytes, batch: int | None) -> Bytes:
    """Pad an epoch's short last batch by repeating its samples, for a network with a fixed batch size."""
    return np.resize(data, (batch, data.shape[1])) if batch and len(data) < batch else data


def probe_batch(options: ExecutorOptions, input_shape: tuple[int, ...], fixed_batch: int | None) -> Floats:
    """Return a random batch, for finding out what a user's network returns."""
    shape = (fixed_batch or options.batch_size, *input_shape)
    return as_inputs(np.random.default_rng(0).integers(0, 256, shape, np.uint8))


def main_output(floats: Sequence[Any]) -> Any:
    """Return the output to compute the loss from: the first that is not a scalar, which may be the network's loss."""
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
    """Return a DlioError that gives the cause of a framework's error, with a remedy where one is known."""
    what = f"{doing} {options.source.name} in {options.framework} on {options.device}"
    if isinstance(error, MemoryError) or any(words in str(error).lower() for words in _NO_MEMORY):
        return DlioError(
            f"out of memory while {what}, with batches of {options.batch_size}. "
            "Lower reader.batch_size, or use a smaller model or precision."
        )
    missing = _NO_KERNEL.search(str(error))
    if missing and options.keys.precision != "float32":
        return UsageError(
            f"{options.framework} has no {missing[missing.lastindex or 0]} in {options.keys.precision} "
            f"on {options.device}, which {options.source.name} needs. Choose another model.precision or framework."
        )
    if "more than 1 value per channel" in str(error):
        remedy = "Raise reader.batch_size" if options.batch_size == 1 else "Set reader.drop_last=true"
        return DlioError(f"{what} failed: its batch norm cannot train on a batch of one sample. {remedy}.")
    cause = _TRAILER.sub("", _TRACEBACK.sub("", str(error)))
    return DlioError(f"{what} failed: {gist(Exception(cause) if cause else error)}.")
