"""Collective reads: one rank, the aggregator, reads for its group and sends each member the bytes of its window.

A member sends a header (rows, bytes) and then its table of requests. A header of no rows says that it has finished. The
aggregator answers with a header of 0 and then the bytes, laid out as the member's buffer is, so that they arrive in
place. If the read failed, the header is instead the length of an error message, which follows.
"""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from dlio._native import coalesce
from dlio._native.buffers import Pool
from dlio._native.columns import AT, FILE, LENGTH, Bytes, Ints, table
from dlio.errors import DlioError, PeerRankError
from dlio.futures import settle
from dlio.pipeline.collective_rounds import CollectiveReader, WindowRequest
from dlio.pipeline.range_reader import RangeReader
from dlio.pipeline.sizing import ROUNDS_AT_ONCE
from dlio.workload.loader_settings import LoaderSettings

_REQUEST_TAG = 1
_ANSWER_TAG = 2
_ENDED = -1  # A row with this LENGTH is no request, but names a file that its sender has finished with.
_LONGEST_READ_BYTES = 4 << 20
# A local SSD's cost of a request and its rate. They are assumed where the workload does not slow the storage.
_REQUEST_SECONDS = 32e-6
_BYTES_PER_SECOND = 1 << 30


def widest_gap(settings: LoaderSettings) -> int:
    """Return the gap that takes as long to read as one more request would."""
    storage = settings.storage
    if settings.reader.collective_gap_bytes is not None:
        return settings.reader.collective_gap_bytes
    rate = min(storage.bandwidth_limit or _BYTES_PER_SECOND, _BYTES_PER_SECOND)
    return int((_REQUEST_SECONDS + (storage.added_latency or 0)) * rate)


def _message(requests: Ints, ended_files: Ints) -> Ints:
    ended = table(len(ended_files))
    ended[:, FILE] = ended_files
    ended[:, LENGTH] = _ENDED
    return np.concatenate((requests, ended))


class AggregatorClient(CollectiveReader):
    """A member of a group, which has its windows read by the group's aggregator."""

    def __init__(self, communicator: Any, range_reader: RangeReader, aggregator: int) -> None:
        super().__init__(communicator, range_reader)
        self._aggregator = aggregator
        self._sends: list[asyncio.Future[None]] = []

    def _send(self, data: Ints) -> None:
        self._sends = [send for send in self._sends if not send.done()]
        self._sends.append(self._transport.send(data, self._aggregator, _REQUEST_TAG))

    def fetch(self, requests: Ints, ended_files: Ints, buffer: Bytes) -> asyncio.Future[None]:
        message = _message(requests, ended_files)
        self._send(np.array([len(message), len(buffer)]))
        self._send(message)
        return super().fetch(requests, ended_files, buffer)

    def _finish(self) -> None:
        self._send(np.zeros(2, np.int64))
        super()._finish()

    async def _run_protocol(self) -> None:
        header = np.zeros(1, np.int64)
        while window := await self._own_windows.get():
            await self._transport.receive(header, self._aggregator, _ANSWER_TAG)
            body = np.empty(header[0], np.uint8) if header[0] else window.buffer
            await self._transport.receive(body, self._aggregator, _ANSWER_TAG, urgent=True)
            failure = PeerRankError(f"rank {self._aggregator}: {body.tobytes().decode()}") if header[0] else None
            settle(window.arrival, failure)
            del window, body
        await asyncio.gather(*self._sends)


class _MemberWindow(NamedTuple):
    """One rank's requests in a round, and the size of its buffer. `own` is set if that rank is the aggregator."""

    rank: int
    rows: Ints
    size: int
    own: WindowRequest | None


class _Round(NamedTuple):
    """A window of each member, the bytes for each, and the reads that fill those."""

    windows: list[_MemberWindow]
    data: list[Bytes]
    reading: asyncio.Future[Any]


class Aggregator(CollectiveReader):
    """The rank that reads for `group`, itself included."""

    def __init__(
        self,
        communicator: Any,
        range_reader: RangeReader,
        rank: int,
        group: Sequence[int],
        settings: LoaderSettings,
        pool: Pool,
        stream_compressed: bool,
    ) -> None:
        super().__init__(communicator, range_reader)
        self._rank = rank
        self._group = group
        self._pool = pool
        self._stream_compressed = stream_compressed
        self._gap = widest_gap(settings)
        self._threads = settings.reader.read_threads
        self._rounds: asyncio.Queue[_Round | None] = asyncio.Queue()
        self._free_rounds = asyncio.Semaphore(ROUNDS_AT_ONCE)
        self._files_in_use: list[Ints] = []  # One array for each round that is under way.
        self._ended_files = np.empty(0, np.int64)

    async def _run_protocol(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._start_rounds())
            tasks.create_task(self._answer_rounds())

    async def _next_window(self, rank: int) -> _MemberWindow | None:
        if rank == self._rank:
            own = await self._own_windows.get()
            return own and _MemberWindow(rank, _message(own.requests, own.ended_files), len(own.buffer), own)
        header = np.zeros(2, np.int64)
        await self._transport.receive(header, rank, _REQUEST_TAG)
        if not header[0]:
            return None
        rows = table(header[0])
        await self._transport.receive(rows, rank, _REQUEST_TAG, urgent=True)
        return _MemberWindow(rank, rows, int(header[1]), None)

    async def _start_rounds(self) -> None:
        ranks = list(self._group)
        while windows := [window for window in await asyncio.gather(*map(self._next_window, ranks)) if window]:
            ranks = [window.rank for window in windows]
            await self._free_rounds.acquire()
            try:
                self._rounds.put_nowait(self._start_round(windows))
            except MemoryError as error:  # The members must still get an answer.
                failed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
                failed.set_exception(DlioError(f"out of memory ({error}). Use more groups or smaller batches."))
                self._rounds.put_nowait(_Round(windows, [np.empty(0, np.uint8)] * len(windows), failed))
            del windows
        self._rounds.put_nowait(None)

    def _start_round(self, windows: list[_MemberWindow]) -> _Round:
        *starts, size = np.cumsum([0, *(window.size for window in windows)]).tolist()
        tables = [window.rows[window.rows[:, LENGTH] != _ENDED] for window in windows]
        for requests, start in zip(tables, starts, strict=True):
            requests[:, AT] += start
        wanted = np.concatenate(tables)
        self.stats.requests_before += len(wanted)
        if self._stream_compressed:  # Each rank's ranges continue its own inflaters, so nothing can be merged.
            buffer = self._pool.take(size)
            self.stats.requests_after += len(wanted)
            jobs = [
                self._range_reader.read(requests, buffer, window.rank)
                for requests, window in zip(tables, windows, strict=True)
            ]
        else:
            buffer, jobs = self._read_merged(wanted, size)
        self._files_in_use.append(np.unique(wanted[:, FILE]))
        data = [buffer[start : start + window.size] for window, start in zip(windows, starts, strict=True)]
        return _Round(windows, data, asyncio.gather(*jobs))

    def _read_merged(self, wanted: Ints, size: int) -> tuple[Bytes, list[asyncio.Future[None]]]:
        """Start the merged reads, with a task for each thread. Return the buffer, which begins with the windows' bytes.

        A read that serves one place goes straight there. Any other goes to its task's staging area, after the first
        `size` bytes, and is copied from there.
        """
        reads = coalesce.merge(wanted, self._gap, _LONGEST_READ_BYTES)
        self.stats.requests_after += len(reads)
        ends = np.cumsum(reads[:, LENGTH])
        job_bytes = min(-(-int(ends[-1]) // self._threads), _LONGEST_READ_BYTES)
        cuts = [0, *(np.flatnonzero(np.diff((ends - 1) // job_bytes)) + 1).tolist(), len(reads)]
        staging_bytes = int(np.add.reduceat(reads[:, LENGTH] * (reads[:, AT] < 0), cuts[:-1]).max())
        tasks = min(self._threads, len(cuts) - 1)
        buffer = self._pool.take(size + tasks * staging_bytes)
        jobs = pairwise(cuts)

        async def read_jobs(at: int) -> None:
            for first, end in jobs:
                moves = coalesce.stage(wanted, reads, first, end, at)
                await self._range_reader.read(reads[first:end], buffer)
                if len(moves):
                    await self._range_reader.engine.run(partial(coalesce.move, buffer, buffer, moves))

        return buffer, [self._range_reader.spawn(read_jobs(size + number * staging_bytes)) for number in range(tasks)]

    async def _answer_rounds(self) -> None:
        failure: BaseException | None = None
        while current := await self._rounds.get():
            if not failure and not self._aborted:
                await asyncio.wait((current.reading,))
            if self._aborted:
                failure = failure or PeerRankError("it stopped reading for its group.")
            failure = failure or current.reading.exception()
            if not failure:
                self._close_ended(current)
            start = time.perf_counter()
            await asyncio.gather(*map(partial(self._answer, failure), current.windows, current.data))
            self.stats.send_seconds += time.perf_counter() - start
            del current
            self._free_rounds.release()

    def _close_ended(self, done: _Round) -> None:
        """Close the files that a rank has finished with, once no round is reading them for another."""
        del self._files_in_use[0]
        ended = np.concatenate(
            [self._ended_files, *(window.rows[window.rows[:, LENGTH] == _ENDED, FILE] for window in done.windows)]
        )
        if len(ended):
            busy = np.isin(ended, np.concatenate([ended[:0], *self._files_in_use]))
            self._range_reader.engine.close_files(ended[~busy])
            self._ended_files = ended[busy]

    async def _answer(self, failure: BaseException | None, window: _MemberWindow, data: Bytes) -> None:
        if window.own:
            if not failure:
                await self._range_reader.engine.run(
                    partial(coalesce.move, data, window.own.buffer, np.array([[0, 0, window.size]]))
                )
            settle(window.own.arrival, failure)
            return
        message = (str(failure) or repr(failure)) if failure else ""
        text = np.frombuffer(message.encode(errors="replace"), np.uint8)
        await asyncio.gather(
            self._transport.send(np.array([len(text)]), window.rank, _ANSWER_TAG),
            self._transport.send(text if failure else data, window.rank, _ANSWER_TAG, urgent=True),
        )
        if not failure:
            self.stats.bytes_sent += window.size
