"""Turns the ids of one window into requests, and those into jobs for the reader threads."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dlio._native.buffers import Pool
from dlio._native.columns import AT, BUFFER, LENGTH, Ints
from dlio._native.ranges import to_jobs, to_requests
from dlio.errors import DamageError
from dlio.formats.base import Index, Job
from dlio.pipeline.batch import Samples
from dlio.pipeline.sizing import SAMPLE_OVERHEAD_BYTES, Sizing
from dlio.pipeline.solid import SolidReader
from dlio.storage.engine import Engine
from dlio.storage.workers import Workers
from dlio.workload import Workload

_WIDEST_GAP_BYTES = 8 << 10  # `stream` reads on through what lies between samples, such as a node of HDF5's index


class Plan(NamedTuple):
    """A window's tables, in the order of reading. `order` gives each row's place in the window, if that differs."""

    samples: Ints
    order: Ints | None
    pieces: Ints
    requests: Ints
    raw_bytes: int
    out_bytes: int

    @property
    def held_bytes(self) -> int:
        return self.raw_bytes + self.out_bytes + SAMPLE_OVERHEAD_BYTES * len(self.samples)


class Fetcher:
    """Lives for one epoch, on the event loop's thread."""

    def __init__(
        self, index: Index, workload: Workload, sizing: Sizing, engine: Engine, pool: Pool, *, in_order: bool
    ) -> None:
        reader = workload.reader
        self._index, self._engine, self._pool, self._serial = index, engine, pool, 0
        self._decoders = Workers(reader.computation_threads, "dlio-decode") if reader.computation_threads else None
        self.run = self._decoders.run if self._decoders else engine.run  # where decoding and preprocessing happen
        self.decode_seconds = 0.0
        self._tasks: set[asyncio.Task[None]] = set()
        self._jobs = max(reader.read_threads, reader.computation_threads or 1)
        self._sorts = reader.access == "stream" or index.solid
        self._longest, self._gap = (sizing.longest_request, _WIDEST_GAP_BYTES) if self._sorts else (0, -1)
        self._file_bytes = None if index.solid else index.file_bytes
        self._solid = SolidReader(index, engine, self._timed_run, reader.transfer_size, in_order=in_order)

    def plan(self, ids: Ints) -> Plan:
        index = self._index
        order = np.argsort(ids, kind="stable") if self._sorts and len(ids) > 1 else None
        samples = index.find(ids if order is None else ids[order])
        pieces, out_bytes = index.locate(samples), 0
        requests, raw_bytes = to_requests(samples, pieces, index.counts, self._file_bytes, self._longest, self._gap)
        if index.copies:  # the copies lie in the order of delivery, so that a batch of them is one array
            lengths = _in_window_order(samples[:, LENGTH], order)
            ends = np.cumsum(lengths)
            samples[:, AT], out_bytes = (ends - lengths if order is None else (ends - lengths)[order]), int(ends[-1])
        return Plan(samples, order, pieces, requests, raw_bytes, out_bytes)

    def start(self, plan: Plan) -> tuple[list[asyncio.Future[None]], Callable[[], Samples]]:
        """Start a window's jobs. Return them, and a function that gives its samples once they are done."""
        samples, order, pieces, requests, raw_bytes, out_bytes = plan
        raw = self._pool.take(raw_bytes)
        out = self._pool.take(out_bytes) if self._index.copies else raw
        samples[:, BUFFER] = serial = self._serial = self._serial + 1
        cuts = to_jobs(pieces, requests, len(samples), self._jobs)
        jobs = []
        for (request, piece, sample), (request_end, piece_end, sample_end) in pairwise(cuts):
            job = Job(samples[sample:sample_end], pieces[piece:piece_end], raw, out, self._engine.source)
            jobs.append(self._start_job(requests[request:request_end], job))
        return jobs, lambda: Samples(_in_window_order(samples, order), {serial: out})

    def _start_job(self, requests: Ints, job: Job) -> asyncio.Future[None]:
        decode = partial(self._decode, job)
        if not self._index.solid and not self._decoders:
            return self._engine.read(requests, job.raw, partial(self._timed, decode))  # while it is in the CPU's cache
        reading = self._solid.read(requests, job.raw) if self._index.solid else self._engine.read(requests, job.raw)

        async def read_then_decode() -> None:
            await reading
            await self._timed_run(decode)

        task = asyncio.create_task(read_then_decode())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _decode(self, job: Job) -> None:
        try:
            self._index.decode(job)
        except DamageError as damage:
            raise self._index.blame(job, damage) from None

    def _timed(self, work: Callable[[], None]) -> None:
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
        self.decode_seconds += seconds

    def _timed_run(self, work: Callable[[], None]) -> asyncio.Future[None]:
        return self.run(partial(self._timed, work))

    async def close(self) -> None:
        await asyncio.sleep(0)  # a task that is cancelled before it begins would leave its read unawaited
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._decoders:
            self._decoders.close()


def _in_window_order(rows: Ints, order: Ints | None) -> Ints:
    if order is None:
        return rows
    placed = np.empty_like(rows)
    placed[order] = rows
    return placed
