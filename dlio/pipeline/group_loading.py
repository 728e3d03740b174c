"""The jobs that read and decode row groups."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dlio._native.buffers import Pool
from dlio._native.columns import AT, FLAGS, LENGTH, OFFSET, PADDED, Bytes, Ints
from dlio._native.group_spans import SpanPlanner
from dlio._native.rows import Rows
from dlio.errors import DamagedError
from dlio.formats.base import GroupedFile, GroupTask
from dlio.pipeline.decoding import OnDamage
from dlio.workload.keys.reader import ReaderKeys

if TYPE_CHECKING:
    from dlio.pipeline.epoch_context import EpochContext
    from dlio.pipeline.range_reader import RangeReader

LARGEST_JOB_BYTES = 16 << 20  # A larger group is read by several threads.


class _RowUse:
    """Notes whether anyone has looked at the rows of an epoch.

    An emulated step does not, and so the readers stop at decoded columns, as pyarrow does. From the first look on they
    also make the rows, which would otherwise be the work of the thread that looks.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.has_looked = False

    def take(self, size: int) -> Bytes:
        self.has_looked = True
        return self._pool.take(size)


class GroupJob(NamedTuple):
    """Requests, the size of their buffer, and what decodes that once they have been read."""

    requests: Ints
    size: int
    decode: Callable[[Bytes], None]


def largest_job_bytes(reader: ReaderKeys) -> int:
    transfer = reader.transfer_size or LARGEST_JOB_BYTES
    return max(1, LARGEST_JOB_BYTES // transfer) * transfer


class GroupLoader:
    """Makes the jobs that read and decode groups, on the event loop's thread."""

    def __init__(self, context: "EpochContext", *, for_views: bool) -> None:
        self._pool = context.pool if for_views else context.job_pool
        # A shuffle buffer moves rows, and `read_type=memory` keeps them for long.
        self.passes_through = context.sampler.shuffle_key is None and not context.keep
        self._row_use = _RowUse(context.pool) if for_views and self.passes_through else None
        self._block = context.block
        self.skips_damage = context.damaged_groups is not None
        self.job_bytes = largest_job_bytes(context.settings.reader)

    def job(self, file: GroupedFile, groups: range, then: Callable[[list[Rows] | DamagedError], None]) -> GroupJob:
        """The thread that decodes the groups gives their rows to `then`, or their damage if that is to be skipped."""
        requests = file.requests(groups)
        size = _pad(requests, self._block) if self._block else _end_of(requests)

        def decode(raw: Bytes) -> None:
            take_later = self._row_use.take if self._row_use and not self._row_use.has_looked else None
            try:
                parts = file.decode(GroupTask(groups, requests, raw, self._pool.take, take_later))
            except DamagedError as error:
                if not self.skips_damage:
                    raise
                then(DamagedError(*error.args))  # The traceback would keep the buffers.
            else:
                then(parts)

        return GroupJob(requests if size <= self.job_bytes else _cut(requests, self.job_bytes), size, decode)

    def start(self, job: GroupJob, range_reader: "RangeReader") -> asyncio.Future[None]:
        """Run a job outside the native pool. Several threads read a large one."""
        requests, size, decode = job
        take = partial(self._pool.take, size, self._block)
        if size <= self.job_bytes:
            return range_reader.read_into_new(requests, take, decode)
        raw = take()
        tables = np.split(requests, np.flatnonzero(np.diff(requests[:, AT] // self.job_bytes)) + 1)
        reads = [range_reader.engine.read(table, raw) for table in tables]
        return range_reader.decode_after(asyncio.gather(*reads), partial(decode, raw))


def span_planner(
    context: "EpochContext",
    loader: GroupLoader,
    threads: int,
    on_damage: OnDamage | None,
    serials: Iterator[int],
    *,
    is_only_key: bool,
) -> SpanPlanner:
    """Return the planner of one key's windows, where its samples are views of their groups."""
    reader = context.settings.reader
    return SpanPlanner(
        context.index,
        loader.job,
        on_damage,
        serials,
        jobs_a_window=max(threads, reader.computation_threads or 1, reader.read_threads),
        # On its way straight to the queue, a table is only measured and sliced.
        lazy=is_only_key and loader.passes_through and not on_damage,
    )


def _end_of(requests: Ints) -> int:
    """Return the size of the buffer in which requests lie end to end."""
    return requests.item(-1, AT) + requests.item(-1, LENGTH) if len(requests) else 0


def _pad(requests: Ints, block: int) -> int:
    """Give each request room for its whole blocks, so that O_DIRECT reads them in place. Return the bytes of all."""
    leads = requests[:, OFFSET] % block
    rooms = (leads + requests[:, LENGTH] + block - 1) & -block
    requests[:, AT] = np.cumsum(rooms) - rooms + leads
    requests[:, FLAGS] |= PADDED
    return int(rooms.sum())


def _cut(requests: Ints, most: int) -> Ints:
    """Return the requests, with those of over `most` bytes cut to that."""
    counts = np.maximum(1, -(-requests[:, LENGTH] // most))
    parts = np.repeat(requests, counts, axis=0)
    within = most * (np.arange(len(parts)) - np.repeat(np.cumsum(counts) - counts, counts))
    parts[:, AT] += within
    parts[:, OFFSET] += within
    parts[:, LENGTH] = np.minimum(parts[:, LENGTH] - within, most)
    return parts
