"""All ranks read one file with MPI-IO's collective call, a round at a time."""

import asyncio
import threading
from functools import partial
from typing import Any

import numpy as np

from dlio._native import coalesce
from dlio._native.buffers import Pool
from dlio._native.columns import AT, LENGTH, OFFSET, Ints
from dlio.cluster.mpi_file import LARGEST_READ_BYTES
from dlio.errors import DlioError, PeerRankError, UsageError
from dlio.futures import settle
from dlio.pipeline.collective_rounds import CollectiveReader, WindowRequest
from dlio.pipeline.range_reader import RangeReader
from dlio.storage.engines.mpiio import MpiioEngine
from dlio.workload.loader_settings import LoaderSettings

# MPI-IO libraries hold one lock for the process through a collective call, so two threads' calls would deadlock.
_free = threading.Event()
_free.set()
_ENDING_SECONDS = 3


def wait_until_free() -> None:
    """Refuse to begin while another epoch of this process reads a shared file."""
    if not _free.wait(_ENDING_SECONDS):
        raise UsageError(
            "only one Loader at a time can read a shared file with storage.engine=mpiio. "
            "Close the other one first, or use another engine."
        )


def _calls(reads: Ints, most_bytes: int) -> list[tuple[Ints, Ints, int]]:
    """Cut ascending reads that lie end to end in a buffer into (offsets, lengths, at) of at most `most_bytes`."""
    total = int(reads[-1, AT] + reads[-1, LENGTH])
    starts = np.union1d(reads[:, AT], np.arange(0, total, most_bytes))
    owners = reads[np.searchsorted(reads[:, AT], starts, "right") - 1]
    offsets = owners[:, OFFSET] + starts - owners[:, AT]
    lengths = np.diff(starts, append=total)
    cuts = np.flatnonzero(starts % most_bytes == 0)[1:]
    return list(zip(np.split(offsets, cuts), np.split(lengths, cuts), range(0, total, most_bytes), strict=True))


class SharedFile(CollectiveReader):
    """This rank's part in reading the shared file.

    Before each round the ranks agree on how many calls it takes, so that a rank with fewer, or none, joins them all.
    """

    def __init__(self, communicator: Any, range_reader: RangeReader, settings: LoaderSettings, pool: Pool) -> None:
        super().__init__(communicator, range_reader)
        assert isinstance(range_reader.engine, MpiioEngine)
        self._engine = range_reader.engine
        self._communicator = communicator
        self._pool = pool
        self._most_bytes = min(settings.reader.transfer_size or LARGEST_READ_BYTES, LARGEST_READ_BYTES)
        self._failure: DlioError | None = None
        _free.clear()

    async def leave(self, abort: asyncio.Future[None]) -> None:
        try:
            await super().leave(abort)
        finally:
            _free.set()

    async def _run_protocol(self) -> None:
        window = await self._own_windows.get()
        while await self._round(window):
            window = window and await self._own_windows.get()
        await self._engine.run(self._engine.close_shared)
        while window:
            settle(
                window.arrival,
                self._failure or PeerRankError("another rank failed or left the shared file early; see its message."),
            )
            window = await self._own_windows.get()

    async def _round(self, window: WindowRequest | None) -> bool:
        """Take part in one round. Return False if there is none, because all ranks have finished or one failed."""
        calls = []
        staged = np.empty(0, np.uint8)
        moves = np.empty((0, 3), np.int64)
        if window:
            wanted = window.requests.copy()
            reads = coalesce.merge(wanted, 0, self._most_bytes)  # An MPI file view must ascend and not overlap.
            reads[:, AT] = -1
            moves = coalesce.stage(wanted, reads, 0, len(reads), 0)
            calls = _calls(reads, self._most_bytes)
            staged = self._pool.take(int(reads[:, LENGTH].sum()))
        agreed = np.array([len(calls), self._aborted or self._failure is not None], np.int64)
        await self._transport.maximum(agreed)
        most_calls, any_failed = agreed
        if any_failed or not most_calls:
            return False
        nothing = np.empty(0, np.int64)
        for offsets, lengths, at in calls + [(nothing, nothing, 0)] * (most_calls - len(calls)):
            read = partial(
                self._engine.read_shared, self._communicator, offsets, lengths, staged[at : at + lengths.sum()]
            )
            try:
                await self._engine.run(read)
            except DlioError as error:
                self._failure = self._failure or error
        if window:
            if not self._failure:
                await self._engine.run(partial(coalesce.move, staged, window.buffer, moves))
            settle(window.arrival, self._failure)
        return True
