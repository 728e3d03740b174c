"""Finds a rank's epochs and steps among the spans that a job gave DFTracer, as DLIO and `dftracer.python.ai` do."""

from array import array
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from dlio.traces.model import UNKNOWN, Events, Op

# A job may mark the same thing in several ways. Of each list, the first that it uses counts.
_STEPS = ("ai_framework:compute", "compute:compute", "dataloader:fetch.block", "data_loader:yield")
_SAMPLES = ("data_loader:__getitem__", "data:item", "reader:get_sample")
_EPOCHS = ("dlio_benchmark:_train", "pipeline:epoch.block", "pipeline:epoch")
_EVALUATIONS = ("dlio_benchmark:_eval", "pipeline:evaluate")
_MARKS = frozenset((*_STEPS, *_SAMPLES, *_EPOCHS, *_EVALUATIONS))


def mark_of(category: str, name: str) -> str | None:
    """Return what a span stands for in the loop, if anything. A name may begin with that of a class."""
    return next(
        (mark for mark in (f"{category}:{name}", f"{category}:{name.rpartition('.')[2]}") if mark in _MARKS), None
    )


class LoopSpans:
    """The marked spans of a process, or of a whole rank."""

    def __init__(self) -> None:
        self._spans: dict[str, array[int]] = defaultdict(lambda: array("q"))

    def add(self, mark: str, start_ns: int, duration_ns: int, thread: int) -> None:
        self._spans[mark].extend(array("q", (start_ns, duration_ns, thread)))

    def absorb(self, other: "LoopSpans") -> None:
        for mark, values in other._spans.items():
            self._spans[mark].extend(values)
        other._spans.clear()

    def _table(self, marks: tuple[str, ...]) -> NDArray[np.int64]:
        """Return rows of a start, a duration and a thread, in order."""
        values = next((self._spans[mark] for mark in marks if mark in self._spans), array("q"))
        table = np.frombuffer(values, np.int64).reshape(-1, 3)
        return table[np.argsort(table[:, 0], kind="stable")]

    def events(self) -> list[Events]:
        """Return the loop's events. Training is loader 0, and evaluation loader 1."""
        starts, durations, threads = self._table(_STEPS).T
        if not len(starts):
            return []
        epochs = self._table(_EPOCHS)[:, 0]
        evaluations = self._table(_EVALUATIONS)[:, 0]
        beginnings = np.concatenate([epochs if len(epochs) else starts[:1], evaluations])
        order = np.argsort(beginnings, kind="stable")
        beginnings = beginnings[order]
        loaders = (order >= len(beginnings) - len(evaluations)).astype(np.int64)

        def passes_of(times: NDArray[np.int64]) -> NDArray[np.int64]:
            return (np.searchsorted(beginnings, times, "right") - 1).clip(0)

        passes = passes_of(starts)
        samples = np.bincount(passes_of(self._table(_SAMPLES)[:, 0]), minlength=len(beginnings))
        batches = _batches(passes, samples, loaders)
        asked = np.minimum(np.maximum(np.append(0, (starts + durations)[:-1]), beginnings[passes]), starts)
        shared = {"thread": threads[0], "file": UNKNOWN}
        of_steps = shared | {"offset": loaders[passes], "requested": batches}
        return [
            Events.of(len(beginnings), start_ns=beginnings, op=Op.EPOCH, offset=loaders, **shared),
            Events.of(len(starts), start_ns=asked, duration_ns=starts - asked, op=Op.WAIT, **of_steps),
            Events.of(len(starts), start_ns=starts, duration_ns=durations, op=Op.STEP, **of_steps),
        ]


def _batches(passes: NDArray[np.int64], samples: NDArray[np.int64], loaders: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return each step's samples. `passes` has each step's pass, and the others have a value for each pass."""
    steps = np.bincount(passes, minlength=len(samples))
    sizes = np.floor(np.bincount(loaders, samples) / np.bincount(loaders, steps).clip(1) + 0.5).astype(np.int64)[
        loaders
    ]
    batches: NDArray[np.int64] = np.where(sizes, sizes, UNKNOWN)[passes]
    rest = samples - (steps - 1) * sizes
    is_short = (steps > 0) & (rest > 0) & (rest < sizes)
    batches[np.cumsum(steps)[is_short] - 1] = rest[is_short]
    return batches
