"""Collective reads: one rank reads for its group, and sends each member the bytes of its window.

A member sends a head (rows, bytes) and then its table of requests; a head of no rows is its goodbye. The reader answers
with a head of 0 and then the bytes, laid out as the member's buffer is, so that they arrive in place. If the read
failed, the head is the length of the message that follows instead.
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

_ASK = 1
_ANSWER = 2
_ENDED = -1  # as a LENGTH: the row names a file that its sender has finished with
_LONGEST_READ_BYTES = 4 << 20
# What a request costs, and the rate that a gap is read at, where the workload does not slow the storage: a local SSD's.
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
    """A rank that is read for."""

    def __init__(self, communicator: Any, range_reader: RangeReader, reader: int) -> None:
        super().__init__(communicator, range_reader)
        self._reader = reader
        self._sends: list[asyncio.Future[None]] = []

    def _send(self, data: Ints) -> None:
        self._sends = [send for send in self._sends if not send.done()]
        self._sends.append(self._links.send(data, self._reader, _ASK))

    def fetch(self, requests: Ints, ended_files: Ints, buffer: Bytes) -> asyncio.Future[None]:
        message = _message(requests, ended_files)
        self._send(np.array([len(message), len(buffer)]))
        self._send(message)
        return super().fetch(requests, ended_files, buffer)

    def _finish(self) -> None:
        self._send(np.zeros(2, np.int64))
        super()._finish()

    async def _take_part(self) -> None:
        head = np.zeros(1, np.int64)
        while ask := await self._asks.get():
            await self._links.receive(head, self._reader, _ANSWER)
            body = np.empty(head[0], np.uint8) if head[0] else ask.buffer
            await self._links.receive(body, self._reader, _ANSWER, hurry=True)
            failure = PeerRankError(f"rank {self._reader}: {body.tobytes().decode()}") if head[0] else None
            settle(ask.arrival, failure)
            del ask, body
        await asyncio.gather(*self._sends)


class _Part(NamedTuple):
    """What one rank wants of a round. `own` is set for the reader itself."""

    rank: int
    rows: Ints
    size: int
    own: WindowRequest | None


class _Round(NamedTuple):
    parts: list[_Part]
    data: list[Bytes]  # for each part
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
        self._tracks = settings.reader.read_threads
        self._rounds: asyncio.Queue[_Round | None] = asyncio.Queue()
        self._room = asyncio.Semaphore(ROUNDS_AT_ONCE)
        self._in_use: list[Ints] = []  # the files of each round that is under way
        self._ended = np.empty(0, np.int64)

    async def _take_part(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._start_rounds())
            tasks.create_task(self._answer_rounds())

    async def _part_of(self, rank: int) -> _Part | None:
        if rank == self._rank:
            ask = await self._asks.get()
            return ask and _Part(rank, _message(ask.requests, ask.ended_files), len(ask.buffer), ask)
        head = np.zeros(2, np.int64)
        await self._links.receive(head, rank, _ASK)
        if not head[0]:
            return None
        rows = table(head[0])
        await self._links.receive(rows, rank, _ASK, hurry=True)
        return _Part(rank, rows, int(head[1]), None)

    async def _start_rounds(self) -> None:
        ranks = list(self._group)
        while parts := [part for part in await asyncio.gather(*map(self._part_of, ranks)) if part]:
            ranks = [part.rank for part in parts]
            await self._room.acquire()
            try:
                self._rounds.put_nowait(self._start(parts))
            except MemoryError as error:  # the members must still be answered
                failed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
                failed.set_exception(DlioError(f"out of memory ({error}). Use more groups or smaller batches."))
                self._rounds.put_nowait(_Round(parts, [np.empty(0, np.uint8)] * len(parts), failed))
            del parts
        self._rounds.put_nowait(None)

    def _start(self, parts: list[_Part]) -> _Round:
        *starts, size = np.cumsum([0, *(part.size for part in parts)]).tolist()
        tables = [part.rows[part.rows[:, LENGTH] != _ENDED] for part in parts]
        for requests, start in zip(tables, starts, strict=True):
            requests[:, AT] += start
        wanted = np.concatenate(tables)
        self.stats.requests_before += len(wanted)
        if self._stream_compressed:  # each rank's ranges continue its own inflaters, so there is nothing to merge
            arena = self._pool.take(size)
            self.stats.requests_after += len(wanted)
            jobs = [
                self._range_reader.read(requests, arena, part.rank)
                for requests, part in zip(tables, parts, strict=True)
            ]
        else:
            arena, jobs = self._read_merged(wanted, size)
        self._in_use.append(np.unique(wanted[:, FILE]))
        data = [arena[start : start + part.size] for part, start in zip(parts, starts, strict=True)]
        return _Round(parts, data, asyncio.gather(*jobs))

    def _read_merged(self, wanted: Ints, size: int) -> tuple[Bytes, list[asyncio.Future[None]]]:
        """Reads that serve one place go straight there. Each lane has room after the parts for the others."""
        reads = coalesce.merge(wanted, self._gap, _LONGEST_READ_BYTES)
        self.stats.requests_after += len(reads)
        ends = np.cumsum(reads[:, LENGTH])
        job_bytes = min(-(-int(ends[-1]) // self._tracks), _LONGEST_READ_BYTES)
        cuts = [0, *(np.flatnonzero(np.diff((ends - 1) // job_bytes)) + 1).tolist(), len(reads)]
        room = int(np.add.reduceat(reads[:, LENGTH] * (reads[:, AT] < 0), cuts[:-1]).max())
        tracks = min(self._tracks, len(cuts) - 1)
        arena = self._pool.take(size + tracks * room)
        jobs = pairwise(cuts)

        async def track(at: int) -> None:
            for first, end in jobs:
                moves = coalesce.stage(wanted, reads, first, end, at)
                await self._range_reader.read(reads[first:end], arena)
                if len(moves):
                    await self._range_reader.engine.run(partial(coalesce.move, arena, arena, moves))

        return arena, [self._range_reader.spawn(track(size + number * room)) for number in range(tracks)]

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
            await asyncio.gather(*map(partial(self._answer, failure), current.parts, current.data))
            self.stats.send_seconds += time.perf_counter() - start
            del current
            self._room.release()

    def _close_ended(self, done: _Round) -> None:
        """Close the files that a rank has finished with, once no round is reading them for another."""
        del self._in_use[0]
        ended = np.concatenate([self._ended, *(part.rows[part.rows[:, LENGTH] == _ENDED, FILE] for part in done.parts)])
        if len(ended):
            busy = np.isin(ended, np.concatenate([ended[:0], *self._in_use]))
            self._range_reader.engine.close_files(ended[~busy])
            self._ended = ended[busy]

    async def _answer(self, failure: BaseException | None, part: _Part, data: Bytes) -> None:
        if part.own:
            if not failure:
                await self._range_reader.engine.run(
                    partial(coalesce.move, data, part.own.buffer, np.array([[0, 0, part.size]]))
                )
            settle(part.own.arrival, failure)
            return
        text = np.frombuffer((str(failure) or repr(failure)).encode(errors="replace") if failure else b"", np.uint8)
        await asyncio.gather(
            self._links.send(np.array([len(text)]), part.rank, _ANSWER),
            self._links.send(text if failure else data, part.rank, _ANSWER, hurry=True),
        )
        self.stats.bytes_sent += 0 if failure else part.size
