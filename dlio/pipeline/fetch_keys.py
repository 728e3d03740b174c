"""Fetches every key of a window's samples, and lays their tables side by side."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dlio._native.columns import Ints
from dlio._native.group_spans import GroupWindow, SpanPlanner
from dlio.pipeline.batch import SampleTable
from dlio.pipeline.decoding import JobDecoder, OnDamage
from dlio.pipeline.delivery import delivers_views
from dlio.pipeline.epoch_context import EpochContext
from dlio.pipeline.fetch import Fetcher, StartedWindow, WindowPlan
from dlio.pipeline.group_loading import GroupLoader, span_planner
from dlio.pipeline.range_reader import RangeReader
from dlio.pipeline.window_order import WindowOrder

if TYPE_CHECKING:
    from dlio.pipeline.collective_rounds import CollectiveReader

_NO_FILES = np.empty(0, np.int64)
_NO_IDS = np.empty(0, np.int64)
_NO_BYTES = np.empty(0, np.uint8)


class _Views(NamedTuple):
    """What fetches a key whose samples are views of their groups."""

    planner: SpanPlanner
    loader: GroupLoader


class _Key(NamedTuple):
    fetcher: Fetcher | _Views
    range_reader: RangeReader
    shares_pieces: bool = False  # with the first key


class KeysPlan(NamedTuple):
    """A window that is planned, and whose jobs `start` begins."""

    samples: int
    held_bytes: int
    start: Callable[[], StartedWindow]


class KeysFetcher:
    """A fetcher for each key. Most datasets are read with one."""

    def __init__(
        self,
        context: EpochContext,
        range_reader: RangeReader,
        rounds: "CollectiveReader | None",
        on_damage: OnDamage | None,
    ) -> None:
        serials = itertools.count(1)

        def fetcher_of(own: EpochContext, reader: RangeReader, *, is_first_key: bool) -> Fetcher | _Views:
            if delivers_views(own.index, own.settings, in_rounds=bool(rounds), is_first_key=is_first_key):
                loader = GroupLoader(own, for_views=True)
                is_only_key = not context.index.fields
                planner = span_planner(own, loader, reader.engine.threads, on_damage, serials, is_only_key=is_only_key)
                return _Views(planner, loader)
            decoder = JobDecoder(own, on_damage, is_first_key=is_first_key)
            return Fetcher(own, reader, rounds if is_first_key else None, decoder, serials)

        self._keys = [_Key(fetcher_of(context, range_reader, is_first_key=True), range_reader)]
        for field in context.index.fields:
            own = replace(context, index=field.index, damaged_groups=None if context.damaged_groups is None else {})
            reader = range_reader.for_another_key(own)
            self._keys.append(_Key(fetcher_of(own, reader, is_first_key=False), reader, field.shares_pieces))
        self._has_views = any(isinstance(key.fetcher, _Views) for key in self._keys)
        self._has_ranges = any(isinstance(key.fetcher, Fetcher) for key in self._keys)

    def plan_next(self, order: WindowOrder) -> KeysPlan:
        if self._has_views:
            runs = order.take_runs()
            samples = runs.samples
            ids = runs.ids() if self._has_ranges else _NO_IDS
            ended_files = np.array(runs.ended_files, np.int64)
        else:
            ids, ended_files = order.take()
            samples = len(ids)
        plans: list[WindowPlan | GroupWindow] = []
        for fetcher, _, shares_pieces in self._keys:
            if isinstance(fetcher, _Views):
                plans.append(fetcher.planner.plan(runs.runs, runs.progressions))
            elif shares_pieces:
                assert isinstance(plans[0], WindowPlan)
                plans.append(fetcher.plan_within(plans[0]))
            else:
                plans.append(fetcher.plan(ids))
        return KeysPlan(samples, sum(plan.held_bytes for plan in plans), partial(self._start, plans, ended_files))

    def _start(self, plans: list[WindowPlan | GroupWindow], ended_files: Ints) -> StartedWindow:
        first = _start_key(self._keys[0], plans[0], ended_files, None)
        if len(plans) == 1:
            return first
        windows = [first]
        for key, plan in zip(self._keys[1:], plans[1:], strict=True):
            windows.append(_start_key(key, plan, _NO_FILES, first if key.shares_pieces else None))
        finishes = [window.finish for window in windows]

        def finish() -> SampleTable:
            parts = [finish_one() for finish_one in finishes]
            buffers = {serial: buffer for part in parts for serial, buffer in part.buffers.items()}
            return SampleTable(np.hstack([part.table for part in parts]), buffers)

        return StartedWindow([job for window in windows for job in window.jobs], finish, first.raw)


def _start_key(
    key: _Key, plan: WindowPlan | GroupWindow, ended_files: Ints, lead: StartedWindow | None
) -> StartedWindow:
    """Start one key's jobs. The window's `finish` closes `ended_files`, whose last samples are in it."""
    if isinstance(key.fetcher, Fetcher):
        assert isinstance(plan, WindowPlan)
        return key.fetcher.start(plan, ended_files, lead)
    assert isinstance(plan, GroupWindow)

    def finish() -> SampleTable:
        if len(ended_files):
            key.range_reader.engine.close_files(ended_files)
        return SampleTable(*plan.finish()[:2])

    return StartedWindow([key.fetcher.loader.start(job, key.range_reader) for job in plan.jobs], finish, _NO_BYTES)
