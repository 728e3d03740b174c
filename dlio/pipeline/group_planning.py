"""Plans windows of samples that are stored in groups and wanted in their order. Each is a view of a decoded group.

The first window that needs a group has its job, and later ones have none. So the queue's depth is also how far ahead
the groups are read.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from dlio._native.columns import WIDTH, Bytes, Ints
from dlio._native.row_views import ViewTable
from dlio._native.rows import Rows, interleaved
from dlio.errors import DlioError
from dlio.formats.base import GroupedIndex
from dlio.pipeline.decoding import OnDamage
from dlio.pipeline.epoch_context import EpochContext
from dlio.pipeline.group_loading import GroupJob, GroupLoader
from dlio.pipeline.window_order import WindowRuns

_TABLE_ROW_BYTES = 8 * WIDTH
_NO_BYTES = np.empty(0, np.uint8)

_Part = tuple[Rows, int, int, int, int]  # as a `ViewTable` takes it


class _OpenFile:
    def __init__(self, index: GroupedIndex, number: int) -> None:
        self.number = number
        self.groups = index.groups_of(number)
        self.first_id: int = index.first_ids(np.array([number])).item()
        # A memoryview gives plain integers, which cost far less than NumPy's.
        self.first_ids = (self.groups.first_rows + self.first_id).data  # of each group, followed by the end
        self.bounds = self.groups.bounds.data


class _Span:
    """Neighbouring groups of a file, which one job reads and decodes."""

    def __init__(self, file: _OpenFile, first: int, end: int) -> None:
        self.file = file
        self.groups = range(first, end)
        self.first_id = file.first_ids[first]
        self.end_id = file.first_ids[end]
        self.bytes_a_row = (file.bounds[end] - file.bounds[first]) / (self.end_id - self.first_id)
        self.parts: list[_Part] = []
        self.damage: DlioError | None = None


class GroupWindow(NamedTuple):
    """Once its `jobs` and all earlier ones are done, `finish` returns its table, its buffers and its samples' bytes."""

    held_bytes: int
    batches: int
    jobs: list[GroupJob]
    finish: Callable[[], tuple[Ints, dict[int, Bytes], int]]


class GroupPlanner:
    """Plans the windows of one key in one epoch, on the event loop's thread."""

    def __init__(
        self, context: EpochContext, threads: int, on_damage: OnDamage | None, serials: Iterator[int], *, is_alone: bool
    ) -> None:
        """It `is_alone` if a sample has no other key."""
        reader = context.settings.reader
        assert isinstance(context.index, GroupedIndex)
        self._index = context.index
        self.loader = GroupLoader(context, for_views=True)
        self._on_damage = on_damage
        self._goes_to_queue = is_alone and self.loader.passes_through and not on_damage
        self._serials = serials
        self._batch_size = reader.batch_size
        self._jobs_a_window = max(threads, reader.computation_threads or 1, reader.read_threads)
        self._latest: dict[int, _Span] = {}  # the last span of each open file, by the id that is wanted next

    def plan(self, window: WindowRuns) -> GroupWindow:
        """Call this for each window, in their order."""
        span_rows = -(-window.samples // self._jobs_a_window)
        spans_by_run = []
        jobs = []
        held_bytes = float(window.samples * _TABLE_ROW_BYTES)
        for number, next_id, end_id in window.runs:
            spans = []
            span = self._latest.pop(next_id, None)
            while next_id < end_id:
                if not span or next_id == span.end_id:
                    span = self._span(span.file if span else _OpenFile(self._index, number), next_id, end_id, span_rows)
                    if damage := span.file.groups.known_damage.get(span.groups.start):
                        self._keep(span, damage)
                    else:
                        jobs.append(self.loader.job(span.file.groups, span.groups, partial(self._keep, span)))
                spans.append(span)
                taken = min(end_id, span.end_id) - next_id
                held_bytes += taken * span.bytes_a_row
                next_id += taken
            if span and end_id < span.file.first_ids[-1]:
                self._latest[end_id] = span
            spans_by_run.append(spans)
        batches = -(-window.samples // self._batch_size)
        return GroupWindow(int(held_bytes), batches, jobs, partial(self._samples, window, spans_by_run))

    def _span(self, file: _OpenFile, first_id: int, end_id: int, rows: int) -> _Span:
        """Return the first groups of a file that hold a run of ids: about so many `rows`, or one to skip if damaged."""
        first_ids = file.first_ids
        end = bisect_right(first_ids, first_id)
        first = end - 1
        rows -= (first_ids[end] - first_ids[first]) // 2  # This rounds to the nearest count of groups.
        if rows > 0 and not self.loader.skips_damage:
            end = bisect_left(first_ids, min(first_id + rows, end_id))
        return _Span(file, first, end)

    def _keep(self, span: _Span, found: list[Rows] | DlioError) -> None:
        if isinstance(found, DlioError):
            span.damage = found
            found = [_empty_rows(span.end_id - span.first_id)]
        first_id = span.first_id
        for rows in found:
            span.parts.append((rows, first_id, span.file.number, span.file.first_id, next(self._serials)))
            first_id += rows.count

    def _samples(self, window: WindowRuns, spans_by_run: list[list[_Span]]) -> tuple[Ints, dict[int, Bytes], int]:
        parts = [[part for span in spans for part in span.parts] for spans in spans_by_run]
        samples = ViewTable(window.runs, window.progressions, parts)
        if self._on_damage:
            for (_, first_id, end_id), spans in zip(window.runs, spans_by_run, strict=True):
                for span in spans:
                    if span.damage:
                        self._on_damage(np.arange(max(first_id, span.first_id), min(end_id, span.end_id)), span.damage)
        # On its way straight to the queue, a table is only measured and sliced.
        return cast(Ints, samples) if self._goes_to_queue else samples[:], samples.buffers, samples.sample_bytes


def _empty_rows(count: int) -> Rows:
    rows = interleaved(count, [], 0, 1, lambda _: _NO_BYTES)
    assert rows
    return rows
