"""Fetches samples that are stored in groups and wanted in their order. Each sample is a view of a decoded group.

The first window that needs a group starts its job, and later ones start none. So the queue's depth is also how far
ahead the groups are read.
"""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import FILE, ROW, WIDTH, Bytes, Ints
from dlio._native.row_views import ViewTable, find_runs
from dlio._native.rows import Rows, interleaved
from dlio.errors import DlioError
from dlio.formats.base import GroupedFile, GroupedIndex
from dlio.pipeline.batch import SampleTable
from dlio.pipeline.decoding import OnDamage
from dlio.pipeline.epoch_context import EpochContext
from dlio.pipeline.fetch import StartedWindow
from dlio.pipeline.group_loading import GroupLoader
from dlio.pipeline.range_reader import RangeReader
from dlio.pipeline.sizing import files_in_turn

_TABLE_ROW_BYTES = 8 * WIDTH
_NO_BYTES = np.empty(0, np.uint8)

_Part = tuple[Rows, int, int, int, int]  # as `point_at_rows` takes it


class _OpenFile(NamedTuple):
    number: int
    groups: GroupedFile
    first_id: int
    end_id: int


@dataclass
class _Span:
    """Neighbouring groups of a file, which one job reads and decodes."""

    file: _OpenFile
    groups: range
    first_id: int
    end_id: int
    bytes_a_row: float
    parts: list[_Part] = field(default_factory=list)
    damage: DlioError | None = None


class GroupPlan(NamedTuple):
    """A window's ids, as runs of consecutive ones."""

    ids: Ints
    run_numbers: NDArray[np.int32]  # of each id
    id_runs: list[list[int]]  # the first id and the end of each run
    runs: list[list[_Span]]  # the spans that hold each run
    new_spans: list[_Span]  # those that no earlier window needed
    held_bytes: int


class GroupFetcher:
    """Plans windows and starts their jobs, for one key and one epoch, on the event loop's thread."""

    def __init__(
        self,
        context: EpochContext,
        range_reader: RangeReader,
        on_damage: OnDamage | None,
        serials: Iterator[int],
        *,
        is_only_key: bool,
    ) -> None:
        reader = context.settings.reader
        assert isinstance(context.index, GroupedIndex)
        self._index = context.index
        self._engine = range_reader.engine
        self._loader = GroupLoader(context, range_reader, for_views=True)
        self._on_damage = on_damage
        self._goes_to_queue = is_only_key and self._loader.passes_through and not on_damage
        self._serials = serials
        self._open_files = files_in_turn(context.settings)
        self._jobs_a_window = max(self._engine.threads, reader.computation_threads or 1, reader.read_threads)
        self._latest: dict[int, _Span] = {}  # the last span of each open file, by the id that is wanted next

    def plan(self, ids: Ints) -> GroupPlan:
        """Call this for each window, in their order."""
        id_runs, run_numbers = find_runs(ids, self._open_files)
        span_rows = -(-len(ids) // self._jobs_a_window)
        runs = []
        new_spans = []
        held_bytes = float(len(ids) * _TABLE_ROW_BYTES)
        for next_id, end_id in id_runs:
            run = []
            span = self._latest.pop(next_id, None)
            while next_id < end_id:
                if not span or next_id == span.end_id:
                    file = span.file if span and next_id < span.file.end_id else self._open(next_id)
                    span = self._span(file, next_id, end_id, span_rows)
                    new_spans.append(span)
                run.append(span)
                taken = min(end_id, span.end_id) - next_id
                held_bytes += taken * span.bytes_a_row
                next_id += taken
            if span and end_id < span.file.end_id:
                self._latest[end_id] = span
            runs.append(run)
        return GroupPlan(ids, run_numbers, id_runs, runs, new_spans, int(held_bytes))

    def _open(self, sample_id: int) -> _OpenFile:
        number, row = self._index.find(np.array([sample_id]))[0, [FILE, ROW]].tolist()
        groups = self._index.groups_of(number)
        return _OpenFile(number, groups, sample_id - row, sample_id - row + int(groups.first_rows[-1]))

    def _span(self, file: _OpenFile, first_id: int, end_id: int, rows: int) -> _Span:
        """Return the first groups of a file that hold a run of ids: about so many `rows`, or one to skip if damaged."""
        first_rows = file.groups.first_rows
        bounds = file.groups.bounds
        end = int(first_rows.searchsorted(first_id - file.first_id, "right"))
        first = end - 1
        rows -= int(first_rows[end] - first_rows[first]) // 2  # This rounds to the nearest count of groups.
        if rows > 0 and not self._loader.skips_damage:
            end = int(first_rows.searchsorted(min(first_id + rows, end_id, file.end_id) - file.first_id))
        first_row = int(first_rows[first])
        end_row = int(first_rows[end])
        bytes_a_row = int(bounds[end] - bounds[first]) / (end_row - first_row)
        return _Span(file, range(first, end), file.first_id + first_row, file.first_id + end_row, bytes_a_row)

    def start(self, plan: GroupPlan, ended_files: Ints, lead: None = None) -> StartedWindow:
        """Start a window's jobs. Its `finish` closes `ended_files`, whose last samples are in it."""
        jobs = [job for span in plan.new_spans if (job := self._load(span))]

        def finish() -> SampleTable:
            if len(ended_files):
                self._engine.close_files(ended_files)
            return self._samples(plan)

        return StartedWindow(jobs, finish, _NO_BYTES)

    def _load(self, span: _Span) -> asyncio.Future[None] | None:
        file = span.file

        def keep(found: list[Rows] | DlioError) -> None:
            if isinstance(found, DlioError):
                span.damage = found
                found = [_empty_rows(span.end_id - span.first_id)]
            first_id = span.first_id
            for rows in found:
                span.parts.append((rows, first_id, file.number, file.first_id, next(self._serials)))
                first_id += rows.count

        if damage := file.groups.known_damage.get(span.groups.start):
            keep(damage)
            return None
        return self._loader.load(file.groups, span.groups, keep)

    def _samples(self, plan: GroupPlan) -> SampleTable:
        ids = plan.ids
        runs = [[part for span in run for part in span.parts] for run in plan.runs]
        samples = ViewTable(ids, plan.run_numbers, runs, plan.id_runs)
        if self._on_damage:
            for span in (span for run in plan.runs for span in run):
                if span.damage:
                    self._on_damage(ids[(span.first_id <= ids) & (ids < span.end_id)], span.damage)
        buffers: dict[int, Bytes] = {part[-1]: part[0].data for run in runs for part in run}
        # On its way straight to the queue, a table is only measured and sliced.
        return SampleTable(cast(Ints, samples) if self._goes_to_queue else samples[:], buffers)


def _empty_rows(count: int) -> Rows:
    rows = interleaved(count, [], 0, 1, lambda _: _NO_BYTES)
    assert rows
    return rows
