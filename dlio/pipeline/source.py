"""The one interface between the loop and whatever gives it batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from dlio.meters.stats import PipelineStats
from dlio.meters.tally import Totals
from dlio.meters.timeline import ReadProgress

# A call that has not returned: its seconds so far, and what gives words for it.
Call = tuple[float, Callable[[], str]]


class BatchSource(ABC):
    """One rank's batches of one epoch: from dlio's reader pool, a framework's loader, or anyone's iterable.

    A batch is anything with a `_count` of its samples.
    """

    batches: int  # that this rank will get
    steps: int  # of the rank that has the most
    samples: int  # in this rank's batches
    samples_dropped: int  # by all ranks
    reading: PipelineStats  # It is complete once the source is closed.
    prefetched: list[Any]  # Ready batches, the next one last. The loop pops them itself, which saves it a call.
    shows_requests = True  # False for someone else's loader, of which only the batches' arrivals can be seen.

    @property
    def failure(self) -> BaseException | None:
        """What has ended the reading, though queued batches may still hide it from `take`."""
        return None

    @property
    def batches_kept(self) -> int:
        """The number of batches, less those that the damaged samples so far would have filled."""
        return self.batches

    @abstractmethod
    def start(self) -> None:
        """Begin to read. The epoch's clock is running by now."""

    @abstractmethod
    def take(self, check: Callable[[], None] = ...) -> Any:
        """Return the next batch, or None after the last. A long wait calls `check` now and then, which may raise."""

    @abstractmethod
    def probe(self) -> Iterator[Call]:
        """Yield the calls under way, or raise any `failure`. Any thread may call this."""

    def progress(self) -> ReadProgress:
        """Return how far the reading is. Any thread may call this."""
        return ReadProgress()

    def requests_so_far(self) -> Totals:
        """Return the running totals of its requests, if it shows them. Any thread may call this."""
        return Totals()

    def cut_short(self, samples_taken: int) -> None:
        """Be told that no more batches will be taken, because the run's time is up."""
        return

    @abstractmethod
    def close(self, *, abort: bool = False) -> None:
        """Stop reading. A rank that reads for others first serves them to their end, unless it is to `abort`."""


class ForeignSource(BatchSource):
    """Someone else's loader, which shows neither its reads nor its queue. The wait for a batch is its one call."""

    shows_requests = False
    asked_at = 0.0  # when the wait that is under way began, or 0

    def start(self) -> None:
        """Starting the workers is part of the wait for the first batch, as it is in training."""

    def next_of(self, batches: Iterator[Any], end: object) -> Any:
        """Return the next item of an iterator, or `end`."""
        self.asked_at = perf_counter()
        try:
            return next(batches, end)
        finally:
            self.asked_at = 0.0

    def probe(self) -> Iterator[Call]:
        if asked_at := self.asked_at:
            yield perf_counter() - asked_at, lambda: "waiting for the framework's loader"
