"""Plans several windows at a time for the native pool: of samples that are ranges of files, or views of row groups."""

import itertools
from functools import partial

import numpy as np

from dlio._native.columns import AT, LENGTH, Bytes, Ints
from dlio._native.plans import Plan
from dlio._native.windows import PlannedWindows
from dlio.formats.base import DecodeTask
from dlio.pipeline.decoding import JobDecoder, JobOutput, OnDamage
from dlio.pipeline.epoch_context import EpochContext
from dlio.pipeline.requests import request_rules
from dlio.pipeline.sizing import SAMPLE_OVERHEAD_BYTES
from dlio.pipeline.window_order import WindowOrder

# A plan costs the same few calls whatever its size. It is bounded by the memory of its tables, and by how late the
# windows then follow a change in the storage's speed.
_PLANNED_SAMPLES = 8192
_PLANNED_GROUP_JOBS = 64
_PLANNED_WINDOWS = 64
_FIRST_PLANNED_WINDOWS = 4  # Few, so that reading starts early.


def _decode(
    context: EpochContext,
    decoder: JobDecoder,
    samples: Ints,
    pieces: Ints,
    raw: Bytes,
    buffer: Bytes,
    places: Ints | range,
) -> None:
    """Decode a job into its window's buffer, on a reader's thread."""
    if not decoder.resized_bytes:
        decoder.decode(DecodeTask(samples, pieces, raw, buffer), None)
        return
    out = raw
    if context.index.copies:
        ends = np.cumsum(samples[:, LENGTH])
        samples[:, AT] = ends - samples[:, LENGTH]
        out = context.job_pool.take(int(ends[-1]))
    rows = np.arange(places.start, places.stop) if isinstance(places, range) else places
    decoder.decode(DecodeTask(samples, pieces, raw, out), JobOutput({}, 0, rows, buffer))


class RangePlans:
    """Plans for samples that are each read from their own ranges."""

    def __init__(self, context: EpochContext, order: WindowOrder, threads: int, on_damage: OnDamage | None) -> None:
        self._context = context
        self._order = order
        self._threads = threads
        self._rules = request_rules(context, context.block, threads)
        self._decoder = JobDecoder(context, on_damage, is_first_key=True)
        self.native_decoder = self._decoder.native_decoder()
        self._planned_windows = 0

    def _windows_at_once(self) -> int:
        if self._context.index.samples_per_chunk > 1:  # Samples share pieces, which must not cross windows.
            return 1
        samples = self._order.window_samples
        for_every_thread = -(-self._threads // samples)
        wanted = min(_FIRST_PLANNED_WINDOWS + self._planned_windows, _PLANNED_WINDOWS, _PLANNED_SAMPLES // samples)
        return max(wanted, for_every_thread)

    def next_plan(self) -> Plan:
        context = self._context
        index = context.index
        bounds, ids, places, ended = self._order.take_several(self._windows_at_once())
        samples = index.find(ids)
        plan = PlannedWindows(
            self._rules,
            samples,
            index.locate(samples),
            bounds,
            places,
            ended,
            decode=partial(_decode, context, self._decoder),
            pool=context.pool,
            job_pool=context.job_pool,
            copies=index.copies,
            resized_bytes=self._decoder.resized_bytes,
            batch_size=context.settings.reader.batch_size,
            most_batches=self._order.most_batches,
            overhead_bytes=SAMPLE_OVERHEAD_BYTES,
            first_serial=1 + self._planned_windows,
        )
        self._planned_windows += plan.window_count
        return plan


class GroupPlans:
    """Plans for samples that are views of row groups."""

    native_decoder = None

    def __init__(self, context: EpochContext, order: WindowOrder, threads: int, on_damage: OnDamage | None) -> None:
        # Most runs do not need these, and the start-up is measured.
        from dlio._native.group_windows import PlannedGroups
        from dlio.pipeline.group_loading import GroupLoader, span_planner

        self._order = order
        loader = GroupLoader(context, for_views=True)
        self._planner = span_planner(context, loader, threads, on_damage, itertools.count(1), is_only_key=True)
        self._as_plan = partial(
            PlannedGroups, pool=context.pool, block=context.block, batch_size=context.settings.reader.batch_size
        )
        self._most_jobs = max(_PLANNED_GROUP_JOBS, threads)

    def next_plan(self) -> Plan:
        windows = []
        ended = []
        jobs = 0
        # These windows have a fixed size and no tables, so nothing is lost by planning far ahead.
        for number in range(_PLANNED_WINDOWS if self._order.position else _FIRST_PLANNED_WINDOWS):
            runs = self._order.take_runs()
            windows.append(self._planner.plan(runs.runs, runs.progressions))
            ended += [(number, file) for file in runs.ended_files]
            jobs += len(windows[-1].jobs)
            if self._order.is_done or jobs >= self._most_jobs:
                break
        return self._as_plan(windows, np.array(ended, np.int64).reshape(-1, 2))
