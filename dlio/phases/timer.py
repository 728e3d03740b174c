"""How long a run goes on, and what it does between its epochs."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from dlio.cluster import Cluster
from dlio.meters.folding import MOST_LISTED


class Cues(Protocol):
    """Another process that starts and stops this run, as `dlio mix` does. Only rank 0 hears from it."""

    def wait_for_start(self) -> None:
        """Say that the run is ready, and wait for the word to start."""

    def is_told_to_stop(self) -> bool:
        """Any thread may call this."""

    def note_end(self) -> None:
        """Say that the measured work has ended."""


class Timer:
    """The clock of `train.duration`. It runs from the start of the measured work, but not during `between_epochs`."""

    def __init__(self, cluster: Cluster, seconds: float | None = None, between_epochs: str | None = None) -> None:
        self.seconds = seconds
        self.cues: Cues | None = None
        self.on_start: list[Callable[[float], None]] = []  # Each is told the time, by time.perf_counter.
        self.is_told_to_stop: Callable[[], bool] | None = None  # If it is set, it decides in place of the clock.
        self.has_command = bool(between_epochs)
        self._cluster = cluster
        self._between_epochs = between_epochs
        self.rounds_done = 0
        self.first_phase_seconds: float | None = None  # how long the first phase that started it took
        self._began: float | None = None
        self._paused_seconds = 0.0

    @property
    def is_set(self) -> bool:
        """Whether the run lasts for a time, and not for a number of epochs."""
        return self.seconds is not None

    def is_long(self, count: int) -> bool:
        """Return whether a run that would otherwise have so many epochs or checkpoints has too many to list."""
        return self.is_set or count > MOST_LISTED

    def start(self) -> None:
        """Call this on every rank, just before measured work. Only a phase's first call does anything."""
        if self._began is not None:
            return
        is_first = self.first_phase_seconds is None
        if is_first and self.cues and self._cluster.rank == 0:
            self.cues.wait_for_start()
        self._cluster.sync()
        self._began = time.perf_counter()
        for listener in self.on_start if is_first else ():
            listener(self._began)

    def end_phase(self) -> None:
        """Stop the clock, so that a further phase has the whole duration too."""
        if self._began is not None and self.first_phase_seconds is None:
            self.first_phase_seconds = time.perf_counter() - self._began
        self._began = None
        self._paused_seconds = 0.0

    @property
    def elapsed_seconds(self) -> float:
        return 0.0 if self._began is None else time.perf_counter() - self._began - self._paused_seconds

    @property
    def seconds_left(self) -> float:
        """The time until `is_up`, as far as that is known."""
        if self.is_told_to_stop:
            return 0 if self.is_told_to_stop() else math.inf
        return math.inf if self.seconds is None else self.seconds - self.elapsed_seconds

    @property
    def is_up(self) -> bool:
        """Whether this rank knows that it is time to stop. Any thread may ask."""
        return self.seconds_left <= 0

    def is_up_for_all(self) -> bool:
        """Return whether any rank knows that it is time to stop. Every rank calls this."""
        return self.is_set and bool(self._cluster.sync(self.is_up))

    def rounds(self, count: int, pause: Callable[[], None] | None = None) -> Iterator[int]:
        """Number the epochs, checkpoints or loads from 0: `count` of them, or as many as begin before the time is up.

        Between two of them it calls `pause`, and runs `train.between_epochs`. Every rank takes the same rounds.
        """
        self.rounds_done = 0
        while True:
            yield self.rounds_done
            self.rounds_done += 1
            if self.is_up_for_all() if self.is_set else self.rounds_done >= count:
                return
            if pause:
                pause()
                if self.is_up_for_all():
                    return
            self._run_command()

    def _run_command(self) -> None:
        """Run `train.between_epochs`, if it is set, while the other ranks wait. Every rank calls this."""
        if not (command := self._between_epochs):
            return
        from dlio.phases.between_epochs import run_command

        cluster = self._cluster
        cluster.sync()
        began = time.perf_counter()
        cluster.first(lambda: run_command(command, self.rounds_done, cluster))
        self._paused_seconds += time.perf_counter() - began
