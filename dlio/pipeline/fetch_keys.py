"""Fetches every key of a window's samples, and lays their tables side by side."""

import itertools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dlio._native.columns import Ints
from dlio.pipeline.batch import SampleTable
from dlio.pipeline.decoding import JobDecoder, OnDamage
from dlio.pipeline.delivery import delivers_views
from dlio.pipeline.epoch_context import EpochContext
from dlio.pipeline.fetch import Fetcher, StartedWindow, WindowPlan
from dlio.pipeline.fetch_groups import GroupFetcher
from dlio.pipeline.range_reader import RangeReader

if TYPE_CHECKING:
    from dlio.pipeline.collective_rounds import CollectiveReader

_NO_FILES = np.empty(0, np.int64)


class KeysFetcher:
    """A `Fetcher` for each key. Most datasets are read with one."""

    def __init__(
        self,
        context: EpochContext,
        range_reader: RangeReader,
        rounds: "CollectiveReader | None",
        on_damage: OnDamage | None,
    ) -> None:
        serials = itertools.count(1)

        def fetcher_of(own: EpochContext, reader: RangeReader, *, is_first_key: bool) -> Any:
            if delivers_views(own.index, own.settings, in_rounds=bool(rounds), is_first_key=is_first_key):
                return GroupFetcher(own, reader, on_damage, serials, is_only_key=not context.index.fields)
            decoder = JobDecoder(own, on_damage, is_first_key=is_first_key)
            return Fetcher(own, reader, rounds if is_first_key else None, decoder, serials)

        self._first: Fetcher = fetcher_of(context, range_reader, is_first_key=True)
        self._others: list[tuple[Fetcher, bool]] = []
        for field in context.index.fields:
            own = replace(context, index=field.index, damaged_groups=None if context.damaged_groups is None else {})
            fetcher = fetcher_of(own, range_reader.for_another_key(own), is_first_key=False)
            self._others.append((fetcher, field.shares_pieces))

    def plan(self, ids: Ints) -> list[WindowPlan]:
        first = self._first.plan(ids)
        return [
            first,
            *(fetcher.plan_within(first) if shares else fetcher.plan(ids) for fetcher, shares in self._others),
        ]

    def start(self, plans: list[WindowPlan], ended_files: Ints) -> StartedWindow:
        first = self._first.start(plans[0], ended_files)
        if not self._others:
            return first
        windows = [first]
        for (fetcher, shares), plan in zip(self._others, plans[1:], strict=True):
            windows.append(fetcher.start(plan, _NO_FILES, first if shares else None))
        finishes = [window.finish for window in windows]

        def finish() -> SampleTable:
            parts = [finish_one() for finish_one in finishes]
            buffers = {serial: buffer for part in parts for serial, buffer in part.buffers.items()}
            return SampleTable(np.hstack([part.table for part in parts]), buffers)

        return StartedWindow([job for window in windows for job in window.jobs], finish, first.raw)
