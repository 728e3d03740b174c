"""Chooses how Arrow files are read: each row from its own ranges, or by groups of record batches."""

from collections.abc import Iterator

import numpy as np

from dlio._native.coalesce import move
from dlio._native.columns import AT, FILE, LENGTH, OFFSET, ROW, SAMPLE, Ints, table
from dlio._native.paths import Paths
from dlio.formats.arrow.groups import BatchGroups
from dlio.formats.base import DecodeTask, Index, Layouts
from dlio.formats.recipe import Recipe
from dlio.formats.tables.generated import compare_generated
from dlio.formats.tables.reading import TableIndex
from dlio.formats.tables.unifying import unified
from dlio.workload.loader_settings import LoaderSettings

# A row of several columns takes a request for each. Shuffled access pays that if the mean one has this many bytes.
_SMALLEST_REQUEST_BYTES = 64
# Decoding a batch costs about as much as reading this many rows, each with its own requests.
_FEWEST_BATCH_ROWS = 16

_Widths = tuple[int | None, ...]  # the bytes that each leaf has in a row, or None where that varies


class _RangeIndex(Index):
    """A row of one leaf is one range of its file, and is delivered where it is read."""

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self.read_share = self.total(lambda layout: layout.stored_bytes) / max(1, int(file_bytes.sum()))
        self._batch_ids = layouts.derived(lambda: np.concatenate(list(self._first_ids_of_batches())))
        shifts = layouts.derived(lambda: np.concatenate([one.detail.ranges.shifts for one in layouts if one.count]))
        self._shifts = shifts.reshape(len(self._batch_ids), -1)

    def _first_ids_of_batches(self) -> Iterator[Ints]:
        first_id = 0
        for layout in self.layouts:
            if layout.count:
                yield first_id + layout.detail.ranges.first_rows
            first_id += layout.count

    def _shifts_of(self, samples: Ints) -> Ints:
        """Return the shift of each leaf, in the batch of each sample. One layout may stand for all files."""
        ids = self.first_ids(samples[:, FILE] % len(self.layouts)) + samples[:, ROW]
        shifts: Ints = self._shifts[np.searchsorted(self._batch_ids, ids, "right") - 1]
        return shifts

    def locate(self, samples: Ints) -> Ints:
        pieces = super().locate(samples)
        pieces[:, OFFSET] += self._shifts_of(samples)[:, 0]
        return pieces

    def decode_generated(self, job: DecodeTask, recipe: Recipe) -> None:
        self.decode(job)
        compare_generated(self, job, recipe)


class _ColumnRangesIndex(_RangeIndex):
    """A row of several leaves has a range for each, and these are moved end to end."""

    def __init__(
        self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings, widths: _Widths
    ) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        # Where each range is a request of its own, those of a row follow each other in the buffer, and can stay there.
        self.copies = not settings.reader.is_scattered or bool((self.counts == 1).any())
        self._widths = np.array([width or 0 for width in widths], np.int64)
        self._varying = np.flatnonzero([width is None for width in widths])
        self._first_leaf_bounds = self.column("detail.ranges.bounds", -1)

    def decoded_bytes(self) -> float:
        return self.own_bytes() if self.copies else 0

    def locate(self, samples: Ints) -> Ints:
        files = samples[:, FILE, None]
        rows = samples[:, ROW, None]
        offsets = rows * self._widths
        lengths = np.tile(self._widths, (len(samples), 1))
        places = self._first_leaf_bounds[files] + np.arange(len(self._varying)) * (self.counts[files] + 1) + rows
        offsets[:, self._varying] = self.layouts.words[places]
        lengths[:, self._varying] = self.layouts.words[places + 1] - self.layouts.words[places]
        samples[:, LENGTH] = lengths.sum(axis=1)
        pieces = table(lengths.size)
        pieces[:, FILE] = np.repeat(files, len(self._widths))
        pieces[:, SAMPLE] = np.repeat(np.arange(len(samples)), len(self._widths))
        pieces[:, OFFSET] = (offsets + self._shifts_of(samples)).ravel()
        pieces[:, LENGTH] = lengths.ravel()
        return pieces

    def decode(self, job: DecodeTask) -> None:
        lengths = job.pieces[:, LENGTH].reshape(len(job.samples), -1)
        if not self.copies:
            job.samples[:, AT] = job.pieces[:: len(self._widths), AT]
        targets = job.samples[:, AT, None] + np.cumsum(lengths, axis=1) - lengths
        move(job.raw, job.out, np.column_stack((job.pieces[:, AT], targets.ravel(), lengths.ravel())))


def index_of(paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> Index:
    layouts = unified(paths, file_bytes, layouts)
    kinds: set[_Widths] = set()
    rows = batches = row_bytes = 0
    for layout in (layout for layout in layouts if layout.count):
        groups = layout.detail
        if not isinstance(groups, BatchGroups) or not groups.ranges:
            return TableIndex(paths, file_bytes, layouts, settings)
        kinds.add(tuple(leaf.row_bytes for leaf in groups.leaves))
        rows += layout.count
        batches += groups.batch_count
        row_bytes += layout.stored_bytes
    if set(map(len, kinds)) == {1}:
        return _RangeIndex(paths, file_bytes, layouts, settings)
    if len(kinds) == 1:
        (widths,) = kinds
        large = row_bytes >= rows * len(widths) * _SMALLEST_REQUEST_BYTES
        if (large and settings.reader.is_scattered) or rows < batches * _FEWEST_BATCH_ROWS:
            return _ColumnRangesIndex(paths, file_bytes, layouts, settings, widths)
    return TableIndex(paths, file_bytes, layouts, settings)
