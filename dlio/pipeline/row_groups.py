"""Reads from files that store their samples in groups, whose requests are ranges of the decoded data."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from dlio._native.columns import AT, FILE, FLAGS, LENGTH, OFFSET, PADDED, Bytes, Ints
from dlio._native.parquet import Rows
from dlio.errors import REMAKE_IT, DamagedError, DlioError
from dlio.formats.base import GroupedIndex

if TYPE_CHECKING:
    from dlio.pipeline.epoch_context import EpochContext
    from dlio.pipeline.range_reader import RangeReader

_KEPT_BYTES = 1 << 30
_JOB_BYTES = 16 << 20  # A larger group is read by several threads.

_Ranges = tuple[Ints, Ints, Ints]  # Starts and ends in a group's decoded data, and places in a buffer.


@dataclass
class _Group:
    """A row group that is being read, or has been decoded into `rows`."""

    size: int
    unused_bytes: int  # No request has asked for these yet.
    loading: asyncio.Future[None] | None = None
    rows: Rows | None = None
    is_damaged: bool = False


class GroupReader:
    """Reads and decodes a group for its first sample, and keeps it until its last, while there is room.

    It lives for one epoch, on the event loop's thread.
    """

    def __init__(self, index: GroupedIndex, context: "EpochContext", range_reader: "RangeReader") -> None:
        reader = context.settings.reader
        self._index = index
        self._range_reader = range_reader
        self._pool = context.job_pool
        self._block = context.block
        self._damaged = context.damaged_groups
        self._kept: dict[tuple[int, int], _Group] = {}  # The least recently used comes first.
        self._held_bytes = 0
        self._most_bytes = reader.queue_bytes or _KEPT_BYTES
        self._fewest_kept = 2 * max(reader.read_threads, reader.interleave_files or 1)
        transfer = reader.transfer_size or _JOB_BYTES
        self._job_bytes = max(1, _JOB_BYTES // transfer) * transfer

    async def read(self, requests: Ints, buffer: Bytes) -> None:
        """Fill `buffer` from `requests`, which ascend in a file."""
        put_off: list[Callable[[], None]] = []
        for of_file in np.split(requests, np.flatnonzero(np.diff(requests[:, FILE])) + 1):
            file = int(of_file[0, FILE])
            starts = of_file[:, OFFSET]
            places = of_file[:, AT]
            ends = starts + of_file[:, LENGTH]
            bounds = self._index.group_bounds(file)
            first = np.searchsorted(bounds, starts[0], "right") - 1
            end = np.searchsorted(bounds, ends[-1])
            lows = np.searchsorted(ends, bounds[first:end], "right")
            highs = np.searchsorted(starts, bounds[first + 1 : end + 1])
            for step in np.flatnonzero(highs > lows).tolist():
                number = int(first) + step
                inside = slice(lows[step], highs[step])
                low, high = bounds[number : number + 2].tolist()
                begins = np.maximum(starts[inside], low)
                stops = np.minimum(ends[inside], high)
                if wanted := int((stops - begins).sum()):
                    ranges = begins - low, stops - low, places[inside] + begins - starts[inside]
                    group = self._take(file, number, high - low, wanted)
                    await self._serve(file, number, group, partial(self._copy, file, group, ranges, buffer), put_off)
        await self._run_all(put_off)

    async def _serve(
        self, file: int, number: int, group: _Group, copy: Callable[[], None], put_off: list[Callable[[], None]]
    ) -> None:
        """Copy from a group as it is loaded. Copies from kept groups are `put_off`, to share one hop to a thread."""
        if group.loading is None:
            group.loading = self._range_reader.spawn(self._load(file, number, group, copy))
            # Copies that waited longer would keep alive the groups that have had to make room.
            await asyncio.gather(group.loading, self._run_all(put_off))
        else:
            await group.loading
            put_off.append(copy)

    async def _run_all(self, copies: list[Callable[[], None]]) -> None:
        def run() -> None:
            while copies:
                copies.pop()()

        if copies:
            await self._range_reader.decode(run)

    def _take(self, file: int, number: int, size: int, wanted: int) -> _Group:
        group = self._kept.pop((file, number), None)
        if group is None:
            group = _Group(size, size)
            self._held_bytes += size
        group.unused_bytes -= wanted
        if group.unused_bytes > 0:
            self._kept[file, number] = group
        else:
            self._held_bytes -= size
        while self._held_bytes > self._most_bytes and len(self._kept) > self._fewest_kept:
            self._held_bytes -= self._kept.pop(next(iter(self._kept))).size
        return group

    async def _load(self, file: int, number: int, group: _Group, then: Callable[[], None]) -> None:
        requests = self._index.group_requests(file, number)
        block = self._block
        raw = self._pool.take(_pad(requests, block) if block else int(requests[:, LENGTH].sum()), block)

        def decode() -> None:
            try:
                group.rows = self._index.decode_group(file, number, requests, raw)
            except DamagedError as error:
                if self._damaged is None:
                    raise
                group.is_damaged = True
                start, end = self._index.group_bounds(file)[number : number + 2].tolist()
                self._damaged.setdefault(file, {})[start, end] = error
            then()

        if len(raw) <= self._job_bytes:
            await self._range_reader.read_stored(requests, raw, decode)
        else:
            await asyncio.gather(*(self._range_reader.engine.read(job, raw) for job in _cut(requests, self._job_bytes)))
            await self._range_reader.decode(decode)

    def _copy(self, file: int, group: _Group, ranges: _Ranges, buffer: Bytes) -> None:
        if group.is_damaged:
            return
        assert group.rows
        if group.rows.size != group.size or not group.rows.copy(*ranges, buffer):
            raise DlioError(
                f"{self._index.paths[file]} is corrupt or has changed: its rows are not of their indexed sizes. "
                f"{REMAKE_IT}"
            )

    def close(self) -> None:
        self._kept.clear()


def _pad(requests: Ints, block: int) -> int:
    """Give each request room for its whole blocks, so that O_DIRECT reads them in place. Return the bytes of all."""
    leads = requests[:, OFFSET] % block
    rooms = (leads + requests[:, LENGTH] + block - 1) & -block
    requests[:, AT] = np.cumsum(rooms) - rooms + leads
    requests[:, FLAGS] = PADDED
    return int(rooms.sum())


def _cut(requests: Ints, most: int) -> list[Ints]:
    """Return tables of about `most` bytes each, with longer requests cut to that."""
    counts = np.maximum(1, -(-requests[:, LENGTH] // most))
    parts = np.repeat(requests, counts, axis=0)
    within = most * (np.arange(len(parts)) - np.repeat(np.cumsum(counts) - counts, counts))
    parts[:, AT] += within
    parts[:, OFFSET] += within
    parts[:, LENGTH] = np.minimum(parts[:, LENGTH] - within, most)
    return np.split(parts, np.flatnonzero(np.diff(parts[:, AT] // most)) + 1)
