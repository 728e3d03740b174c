"""Reads from files that store their samples in groups, whose requests are ranges of the decoded data."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dlio._native.columns import AT, FILE, LENGTH, OFFSET, Bytes, Ints
from dlio._native.rows import Rows, copy_ranges
from dlio.errors import REMAKE_IT, DamagedError, DlioError
from dlio.formats.base import GroupedFile, GroupedIndex
from dlio.pipeline.group_loading import GroupLoader

if TYPE_CHECKING:
    from dlio.pipeline.epoch_context import EpochContext
    from dlio.pipeline.range_reader import RangeReader

_KEPT_BYTES = 1 << 30


@dataclass
class _Group:
    """A row group that is being read, or has been decoded into `rows`. A damaged one never has any."""

    size: int
    unused_bytes: int  # No request has asked for these yet.
    loading: asyncio.Future[None] | None = None
    rows: Rows | None = None


class _Copies(NamedTuple):
    """What to copy from some groups of a file, as `copy_ranges` takes it."""

    file: int
    groups: list[tuple[Rows, int, int]]
    ranges: Ints


def _cut_at(bounds: Ints, requests: Ints) -> tuple[Ints, Ints]:
    """Cut requests at the bounds of groups. Return each part's group, and its start and end there with its place."""
    starts = requests[:, OFFSET]
    ends = starts + requests[:, LENGTH]
    firsts = bounds.searchsorted(starts, "right") - 1
    counts = (bounds.searchsorted(ends) - firsts) * (ends > starts)
    owners = np.arange(len(requests)).repeat(counts)
    groups = np.arange(len(owners)) + (firsts + counts - counts.cumsum())[owners]
    lows = bounds[groups]
    begins = np.maximum(starts[owners], lows)
    stops = np.minimum(ends[owners], bounds[groups + 1])
    return groups, np.column_stack((begins - lows, stops - lows, begins + (requests[:, AT] - starts)[owners]))


def _by_group(groups: Ints, ranges: Ints) -> Iterator[tuple[int, int, int, int]]:
    """Yield each group, the bytes that are wanted of it, and the first and the end of its ranges."""
    firsts = np.flatnonzero(np.diff(groups, prepend=-1))
    wanted = np.add.reduceat(ranges[:, 1] - ranges[:, 0], firsts).tolist()
    cuts = pairwise((*firsts.tolist(), len(groups)))
    for group, size, (first, end) in zip(groups[firsts].tolist(), wanted, cuts, strict=True):
        if size:
            yield group, size, first, end


class GroupReader:
    """Reads and decodes a group for its first sample, and keeps it until its last, while there is room.

    It lives for one epoch, on the event loop's thread.
    """

    def __init__(self, index: GroupedIndex, context: "EpochContext", range_reader: "RangeReader") -> None:
        reader = context.settings.reader
        self._index = index
        self._range_reader = range_reader
        self._loader = GroupLoader(context, for_views=False)
        self._damaged = context.damaged_groups
        self._kept: dict[tuple[int, int], _Group] = {}  # The least recently used comes first.
        self._held_bytes = 0
        self._most_bytes = reader.queue_bytes or _KEPT_BYTES
        self._fewest_kept = 2 * max(reader.read_threads, reader.interleave_files or 1)

    async def read(self, requests: Ints, buffer: Bytes, then: Callable[[], None] | None = None) -> None:
        """Fill `buffer` from `requests`, which ascend in a file. Then call `then` on a thread that decodes.

        The thread that loads a group also copies from it. Copies from kept groups are put off, to share one hop.
        """
        put_off: list[_Copies] = []
        loads: list[asyncio.Future[None]] = []
        for of_file in np.split(requests, np.flatnonzero(np.diff(requests[:, FILE])) + 1):
            number = int(of_file[0, FILE])
            file = self._index.groups_of(number)
            groups, ranges = _cut_at(file.bounds, of_file)
            for place, wanted, first, end in _by_group(groups, ranges):
                if place in file.known_damage:
                    continue
                group = self._take(number, file, place, wanted)
                if group.loading is None:
                    keep = partial(self._keep_and_copy, number, file, place, group, ranges[first:end], buffer)
                    job = self._loader.job(file, range(place, place + 1), keep)
                    group.loading = self._loader.start(job, self._range_reader)
                    loads.append(group.loading)
                    # Copies that waited longer would keep alive the groups that have had to make room.
                    await self._copy_all(put_off, buffer)
                    is_small = group.size <= self._loader.job_bytes
                    while len(loads) > is_small:  # A thread finds the next small group waiting.
                        await loads.pop(0)
                    continue
                if not group.rows:
                    await group.loading
                if group.rows:
                    if not put_off or put_off[-1].ranges is not ranges:
                        put_off.append(_Copies(number, [], ranges))
                    put_off[-1].groups.append((group.rows, first, end))
        for load in loads:
            await load
        await self._copy_all(put_off, buffer, then)

    def _take(self, number: int, file: GroupedFile, place: int, wanted: int) -> _Group:
        group = self._kept.pop((number, place), None)
        if group is None:
            size = int(file.bounds[place + 1] - file.bounds[place])
            group = _Group(size, size)
            self._held_bytes += size
        group.unused_bytes -= wanted
        if group.unused_bytes > 0:
            self._kept[number, place] = group
        else:
            self._held_bytes -= group.size
        while self._held_bytes > self._most_bytes and len(self._kept) > self._fewest_kept:
            self._held_bytes -= self._kept.pop(next(iter(self._kept))).size
        return group

    def _keep_and_copy(
        self,
        number: int,
        file: GroupedFile,
        place: int,
        group: _Group,
        ranges: Ints,
        buffer: Bytes,
        found: list[Rows] | DamagedError,
    ) -> None:
        if isinstance(found, DamagedError):
            assert self._damaged is not None
            start, end = file.bounds[place : place + 2].tolist()
            self._damaged.setdefault(number, {})[start, end] = found
        else:
            group.rows = found[0]
            self._copy(_Copies(number, [(found[0], 0, len(ranges))], ranges), buffer)

    async def _copy_all(self, put_off: list[_Copies], buffer: Bytes, then: Callable[[], None] | None = None) -> None:
        def run() -> None:
            while put_off:
                self._copy(put_off.pop(), buffer)
            if then:
                then()

        if put_off or then:
            await self._range_reader.decode(run)

    def _copy(self, copies: _Copies, buffer: Bytes) -> None:
        if not copy_ranges(copies.groups, copies.ranges, buffer):
            raise DlioError(
                f"{self._index.paths[copies.file]} is corrupt or has changed: its rows are not of their indexed sizes. "
                f"{REMAKE_IT}"
            )

    def close(self) -> None:
        self._kept.clear()
