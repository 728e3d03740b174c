"""Turns an epoch's batches into tensors on the device, on a thread of its own, while the step before runs."""

import threading
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from dlio._native.columns import Bytes
from dlio.meters.tally import Totals
from dlio.meters.timeline import ReadProgress
from dlio.pipeline.batch import Batch
from dlio.pipeline.frameworks.epoch import FrameworkBatch
from dlio.pipeline.source import BatchSource, Call
from dlio.threads import start_thread

_AHEAD = 2  # batches on the device, beside the step's own
_CHECK_SECONDS = 0.05


class Staged:
    """A batch as tensors on the device."""

    __slots__ = ("_count", "last", "samples", "tensors")

    def __init__(self, tensors: Any, samples: int, last: bool) -> None:
        self.tensors = tensors
        self.samples = samples
        self.last = last  # the last of its epoch
        self._count = samples  # as the native loop calls it


def fill(rows: Bytes, batch: Batch | FrameworkBatch) -> None:
    """Cut or repeat the bytes of each sample to fill its row."""
    if isinstance(batch, Batch):
        batch._resize_into(rows)
        return
    data = batch.data.numpy()
    # A DataLoader joins samples of unlike sizes end to end, and only their count is known.
    for row, sample in zip(rows, data if len(data) == len(rows) else np.array_split(data, len(rows)), strict=True):
        row[:] = np.resize(np.frombuffer(sample if isinstance(sample, bytes) else sample.tobytes(), np.uint8), len(row))


class StagedEpoch(BatchSource):
    """Another source's batches, on the device. Without `ahead`, a batch is staged when the step asks for it."""

    def __init__(self, epoch: BatchSource, stage: Callable[[Batch | FrameworkBatch], Any], *, ahead: bool) -> None:
        self._epoch = epoch
        self._stage = stage
        self._left = epoch.batches
        self.batches = epoch.batches
        self.steps = epoch.steps
        self.samples = epoch.samples
        self.shows_requests = epoch.shows_requests
        self.reading = epoch.reading
        self.samples_dropped = epoch.samples_dropped
        self.prefetched = list[Staged]()
        self._ready: SimpleQueue[Staged | BaseException | None] = SimpleQueue()
        self._room = threading.Semaphore(_AHEAD)
        self._closing = False
        self._ahead = ahead
        self._thread: threading.Thread | None = None

    @property
    def failure(self) -> BaseException | None:
        return self._epoch.failure

    def probe(self) -> Iterator[Call]:
        return self._epoch.probe()

    def progress(self) -> ReadProgress:
        read = self._epoch.progress()
        return read._replace(ready_batches=read.ready_batches + self._ready.qsize())

    def requests_so_far(self) -> Totals:
        return self._epoch.requests_so_far()

    def cut_short(self, samples_taken: int) -> None:
        self._epoch.cut_short(samples_taken)

    def start(self) -> None:
        self._epoch.start()
        if self._ahead:
            self._thread = start_thread("stage", self._run)

    def _next(self, check: Callable[[], None]) -> Staged | None:
        if (batch := self._epoch.take(check)) is None:
            self._left = 0  # An epoch ends early if damaged samples were skipped.
            return None
        self._left -= 1
        is_last = self._left <= self.batches - self._epoch.batches_kept
        return Staged(self._stage(batch), batch._count, is_last)

    def _check_closing(self) -> None:
        if self._closing:
            raise InterruptedError

    def _run(self) -> None:
        try:
            while self._left and self._room.acquire():
                self._check_closing()
                self._ready.put(self._next(self._check_closing))
            self._ready.put(None)
        except BaseException as error:
            self._ready.put(error)

    def take(self, check: Callable[[], None] = lambda: None) -> Staged | None:
        while self._thread:
            try:
                entry = self._ready.get(timeout=_CHECK_SECONDS)
            except Empty:
                check()
                continue
            if isinstance(entry, BaseException):
                raise entry
            if entry is None:
                self._ready.put(None)  # for any later call
                break
            self._room.release()
            return entry
        return self._next(check)

    def close(self, *, abort: bool = False) -> None:
        self._closing = True
        self._room.release()
        if self._thread and self._thread.is_alive():
            self._thread.join()
        self._epoch.close(abort=abort)


class SyntheticEpoch(StagedEpoch):
    """Its batches are on the device already, so the native loop is given many at a time."""

    def __init__(self, epoch: BatchSource, of_size: Callable[[int], Any]) -> None:
        super().__init__(epoch, lambda batch: of_size(batch._count), ahead=False)

    def take(self, check: Callable[[], None] = lambda: None) -> Staged | None:
        self._epoch.prefetched.clear()
        staged = self._next(check)
        # These batches are all full, and the last of the epoch is never among them.
        count = len(self._epoch.prefetched)
        if staged:
            self.prefetched += [staged] * count
            self._left -= count
        return staged

    def close(self, *, abort: bool = False) -> None:
        del self._epoch.prefetched[len(self.prefetched) :]
        super().close(abort=abort)
