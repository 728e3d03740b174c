"""Cuts an epoch's sample order into windows. `stages.py` explains these terms."""

from typing import NamedTuple

import numpy as np

from dlio._native.columns import Ints
from dlio._native.order import Interleaver
from dlio.pipeline.epoch_context import EpochContext
from dlio.pipeline.sizing import files_in_turn

# Reading a window should take long beside the cost of scheduling it, and less than a wait that a user would notice.
WINDOW_SECONDS = 0.005
_LONGEST_WINDOW_SECONDS = 0.04  # Windows grow to this as an epoch goes on, and waiting for one matters less.
_NO_FILES = np.empty(0, np.int64)
_NO_ENDED_FILES = np.empty((0, 2), np.int64)


class WindowRuns(NamedTuple):
    """A window whose samples are in the order of their files, as `Interleaver.take_runs` describes it."""

    runs: list[list[int]]
    progressions: list[tuple[int, int, int, int, int]]
    ended_files: list[int]
    samples: int

    def ids(self) -> Ints:
        ids = np.empty(self.samples, np.int64)
        for _, first_id, count, place, step in self.progressions:
            ids[place : place + count * step : step] = np.arange(first_id, first_id + count)
        return ids


class WindowOrder:
    """The ids of one epoch's windows, from the first to the last."""

    def __init__(self, context: EpochContext) -> None:
        index = context.index
        settings = context.settings
        reader = settings.reader
        sampler = context.sampler
        self._sampler = sampler
        self._batch_size = reader.batch_size
        self.most_batches = context.sizing.window_batches
        stream = reader.access == "stream"
        # Unshuffled `indexed` order is that of one file at a time, which lets compressed files be read only once.
        compressed = any(part.stream_compressed for part in index.key_indexes())
        self.is_in_order = stream or (compressed and sampler.shuffle_key is None)
        self._open_files = files_in_turn(settings)
        self._interleaver = Interleaver(sampler.runs(), self._open_files) if self.is_in_order else None
        self.position = 0
        self.samples = sampler.size  # that are read
        self.shuffle_size = 0
        if stream and sampler.shuffle_key is not None and sampler.size:
            self.shuffle_size = min(reader.shuffle_size, sampler.dealt)
            # An epoch that is cut short still fills the shuffle buffer, as the start of a whole one would.
            self.samples = min(sampler.size + reader.shuffle_size, sampler.dealt)
        # Where the size of a window has no bearing on the requests, it adapts to the storage's speed, and slow
        # storage delivers batch by batch. Elsewhere it is fixed, so that timing never changes the I/O.
        grouped = any(part.stream_compressed or part.samples_per_chunk > 1 for part in index.key_indexes())
        reopens = any(part.by_library for part in index.key_indexes())  # A library reads metadata for each job.
        any_size = not context.join and (index.count_each == 1 or not (stream or grouped or reopens))
        self.adapts = any_size and settings.train.overlap
        self._first_window = context.first_window
        step_batches = self._first_window.batches if self.adapts else settings.train.accelerators_per_rank
        self._batches = step_batches if any_size else self.most_batches

    @property
    def is_done(self) -> bool:
        return self.position == self.samples

    @property
    def window_samples(self) -> int:
        return self._batches * self._batch_size

    def _next_count(self) -> int:
        """The shuffle buffer keeps the first samples, so a window must end where it lets out whole batches."""
        count = self.window_samples - (self.position - self.shuffle_size) % self._batch_size
        return min(count, self.samples - self.position)

    def take(self) -> tuple[Ints, Ints]:
        """Return the ids of the next window, and the files whose last sample is among them."""
        start = self.position
        self.position += self._next_count()
        if self._interleaver:
            return self._interleaver.take(self.position - start)
        return self._sampler.ids(start, self.position), _NO_FILES

    def take_runs(self) -> WindowRuns:
        """Return the next window of an epoch that `is_in_order`."""
        assert self._interleaver
        count = self._next_count()
        self.position += count
        return WindowRuns(*self._interleaver.take_runs(count), count)

    def take_several(self, most: int) -> tuple[Ints, Ints, Ints | None, Ints]:
        """Return the `bounds` of up to so many windows, and their ids, `places` and `ended` for `PlannedWindows`."""
        start = self.position
        first = self._next_count()
        count = min(first + (most - 1) * self.window_samples, self.samples - start)
        self.position += count
        bounds = np.array([0, *range(first, count, self.window_samples), count])
        if not self._interleaver:
            return bounds, self._sampler.ids(start, self.position), None, _NO_ENDED_FILES
        ids, places, ended = self._interleaver.take_windows(bounds)
        return bounds, ids, places if self._open_files > 1 else None, ended

    def keep_within(self, samples: int) -> None:
        """Let windows that adapt grow no further than so many samples, or one batch."""
        self.most_batches = max(1, min(self.most_batches, samples // self._batch_size))

    def adapt(self, batches: int, seconds: float, active_seconds: float) -> None:
        """Size the next windows, since the latest `batches` took `seconds` of the epoch's `active_seconds` so far."""
        if self.adapts:
            wanted_seconds = min(max(active_seconds / 16, WINDOW_SECONDS), _LONGEST_WINDOW_SECONDS)
            batches_per_second = batches / max(seconds, 1e-6)
            self._batches = max(1, int(min(batches_per_second * wanted_seconds, 4 * batches, self.most_batches)))
            self._first_window.batches = max(1, int(min(batches_per_second * WINDOW_SECONDS, self._batches)))
