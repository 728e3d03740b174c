"""The requests that each kind of loader makes. All of them go through an engine, which meters them."""

import asyncio
import mmap
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from dlio._native import coalesce
from dlio._native.buffers import Pool
from dlio._native.columns import AT, FILE, FLAGS, LENGTH, OFFSET, ONCE, PADDED, Bytes, Ints
from dlio._native.meter import Meter
from dlio._native.paths import ListedPaths
from dlio.errors import DlioError
from dlio.formats.safetensors import Tensor, read_tensors
from dlio.phases.model_load.destination import Destination
from dlio.phases.model_load.discovery import StoredModel
from dlio.phases.model_load.jobs import Job, jobs_of
from dlio.phases.model_load.settings import prefetch_options, read_options
from dlio.phases.model_load.slices import Partition
from dlio.storage.backend import Backend
from dlio.storage.engines.pread import Engine
from dlio.storage.metered_file import MeteredFile
from dlio.storage.objects.files import ObjectFile
from dlio.workload import Workload
from dlio.workload.keys.model_load import ModelLoadKeys

_JOB_BYTES = 2 << 20
_SPARE_LANES = 2  # Their jobs wait in the engine's queue, so that no reader waits for the event loop.
_LONGEST_STRETCH_BYTES = 128 << 20

# Brings a job's bytes into a buffer, and then calls what delivers them.
Fill = Callable[[Job, Bytes, Callable[[], None]], Awaitable[None]]


def _span_bytes(keys: ModelLoadKeys) -> int:
    """Return how much of a file one job covers, which is a whole number of requests."""
    request = keys.transfer_size if keys.pattern == "parallel" and keys.transfer_size else _JOB_BYTES
    if keys.odirect and request > mmap.PAGESIZE:
        request -= request % mmap.PAGESIZE
    return request * max(1, min(_JOB_BYTES // request, 1024))


def staging(workload: Workload) -> tuple[int, int]:
    """Return how many staging buffers a rank has, and their size. Reads that cross gaps land in a second half."""
    keys = workload.model_load
    crosses_gaps = keys.pattern == "parallel" and keys.gap_bytes and workload.model.parallelism.tensor > 1
    return read_options(workload).threads + _SPARE_LANES, _span_bytes(keys) * (2 if crosses_gaps else 1)


def host_memory_bytes(workload: Workload, model: StoredModel) -> int:
    """Return what one rank's buffers take."""
    keys = workload.model_load
    lanes, buffer_bytes = staging(workload)
    largest = max(model.sizes)
    prefetching = min(keys.read_threads or 0, len(model.sizes)) * min(keys.transfer_size or 0, largest)
    return lanes * buffer_bytes + {"eager": largest, "prefetch": prefetching}.get(keys.pattern, 0)


async def _all(works: Iterable[Awaitable[None]]) -> None:
    """Wait for all, or for the first failure, after which none goes on."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class Pattern(ABC):
    """One load by one rank. It is made, run and closed on one event loop."""

    def __init__(
        self,
        workload: Workload,
        backend: Backend,
        model: StoredModel,
        partition: Partition,
        destination: Destination,
        rank: int,
        neighbours: list[int],
    ) -> None:
        self._workload = workload
        self._backend = backend
        self._model = model
        self._partition = partition
        self._destination = destination
        self._rank = rank
        self._neighbours = neighbours
        self._span = _span_bytes(workload.model_load)
        self._lanes = range(len(destination.buffers))
        self._position = 0
        self.delivered_bytes = 0
        self.paths = ListedPaths(model.paths)
        self.engines: list[Engine] = []  # The first reads the weights, and any other prefetches.

    async def open(self) -> None:
        """Start the threads, off the clock. No file is opened for reading yet."""
        options = read_options(self._workload)
        block = self._backend.direct_block(self._model.paths[0], options)
        self.engines.append(self._backend.read_engine(self.paths, options, block))

    @abstractmethod
    async def run(self) -> None:
        """Bring all of this rank's weights to their destination."""

    def stop(self) -> None:
        """Cut the reads short. Any thread may call this."""
        for engine in self.engines:
            engine.stop()

    async def close(self) -> None:
        for engine in self.engines:
            await engine.close()

    def _parse_header(self, file: int, source: Callable[[], MeteredFile]) -> None:
        """Every loader reads and parses each header on every rank, so that is on the clock."""
        if read_tensors(source()) != self._model.headers[file]:
            raise DlioError(f"{self.paths[file]} has changed since the run began, or differs between the hosts.")

    def _read_header(self, file: int) -> Awaitable[None]:
        engine = self.engines[0]
        return engine.run(partial(self._parse_header, file, partial(engine.source, file, self._model.sizes[file])))

    def _jobs(self, file: int, order: Callable[[tuple[str, Tensor]], int | str]) -> Iterator[Job]:
        ranges = self._partition.ranges(file, sorted(self._model.headers[file].items(), key=order), self._rank)
        jobs = jobs_of(ranges, self._span, self._position)
        self._position += int(ranges[:, LENGTH].sum())
        return jobs

    def _jobs_by_name(self, file: int) -> Iterator[Job]:
        return self._jobs(file, lambda item: item[0])

    async def _serve(self, lane: int, jobs: Iterable[Job], fill: Fill) -> None:
        """Take jobs one after another through one lane's buffer."""
        buffer = self._destination.buffers[lane]
        for job in jobs:
            await fill(job, buffer, partial(self._destination.deliver, lane, job.size, job.position))
            self.delivered_bytes += job.size

    async def _work_through(self, jobs: Iterator[Job], fill: Fill) -> None:
        """Have all lanes take jobs, which begin in their order."""
        await _all(self._serve(lane, jobs, fill) for lane in self._lanes)


class Parallel(Pattern):
    """Ranged reads, many at once and across files, as Run:ai's Model Streamer and fastsafetensors make.

    Through the page cache, each lane has its own descriptors and takes long stretches, since the kernel and a network
    file system read ahead for each descriptor. With one for all lanes, GlusterFS fetched the model three times.
    """

    @property
    def _reads_ahead(self) -> bool:
        """Whether the reads pass through the page cache. Those of an object store do not."""
        return not self._workload.model_load.odirect and not self._backend.same_on_every_host

    async def open(self) -> None:
        if self._reads_ahead:  # An engine has one descriptor for each path, so each lane gets its own copy of them.
            self.paths = ListedPaths(self._model.paths * len(self._lanes))
        await super().open()

    def _read(self, job: Job, buffer: Bytes, deliver: Callable[[], None]) -> Awaitable[None]:
        crosses_gaps = len(buffer) > self._span
        reads = coalesce.merge(job.ranges, (self._workload.model_load.gap_bytes or 0) * crosses_gaps, self._span)
        moves = coalesce.stage(job.ranges, reads, 0, len(reads), self._span)

        def pack_and_deliver() -> None:
            coalesce.move(buffer, buffer, moves)
            deliver()

        return self.engines[0].read(reads, buffer, pack_and_deliver)

    async def _serve_stretches(self, lane: int, jobs: Iterator[Job], count: int) -> None:
        """Take `count` jobs at a time, with one file open."""
        engine = self.engines[0]
        held = None

        async def read(job: Job, buffer: Bytes, deliver: Callable[[], None]) -> None:
            nonlocal held
            job.ranges[:, FILE] += lane * len(self._model.paths)
            if held is not None and held != job.ranges[0, FILE]:
                await engine.run(partial(engine.close_files, np.array([held])))
            held = job.ranges[0, FILE]
            await self._read(job, buffer, deliver)

        while stretch := list(islice(jobs, count)):
            await self._serve(lane, stretch, read)

    async def run(self) -> None:
        files = range(len(self._model.paths))
        await _all(map(self._read_header, files))
        jobs = (job for file in files for job in self._jobs(file, lambda item: item[1].start))
        if not self._reads_ahead:
            await self._work_through(jobs, self._read)
            return
        # Stretches are of one length, such that all lanes take the same number and end together.
        stage_bytes = sum(self._model.sizes) // self._workload.model.parallelism.pipeline
        rounds = -(-stage_bytes // (len(self._lanes) * _LONGEST_STRETCH_BYTES))
        count = -(-stage_bytes // (rounds * len(self._lanes) * self._span))
        await _all(self._serve_stretches(lane, jobs, count) for lane in self._lanes)


class Mapped(Pattern):
    """vLLM's default: one thread maps a file at a time, and copies its slices in the order of their names."""

    async def run(self) -> None:
        engine = self.engines[0]
        for file in range(len(self.paths)):
            await self._read_header(file)
            await self._work_through(self._jobs_by_name(file), lambda job, *rest: engine.read(job.ranges, *rest))
            await engine.run(partial(engine.close_files, np.array([file])))


class Prefetched(Mapped):
    """The same, while the ranks of a host divide the files and read them into the page cache, a file to a thread."""

    _is_loaded = False

    async def open(self) -> None:
        await super().open()
        self.engines.append(self._backend.read_engine(self.paths, prefetch_options(self._workload), 0))

    def _prefetch(self, file: int) -> None:
        engine = self.engines[1]
        size = self._model.sizes[file]
        buffer = Pool().take(min(size, self._workload.model_load.transfer_size or size))
        try:
            for offset in range(0, size, len(buffer)):
                engine.read_here(_request(file, offset, min(len(buffer), size - offset)), buffer)
        except DlioError:
            if not self._is_loaded:
                raise

    async def run(self) -> None:
        engine = self.engines[1]
        files = range(self._neighbours.index(self._rank), len(self.paths), len(self._neighbours))
        prefetches = [engine.run(partial(self._prefetch, file)) for file in files]
        try:
            await super().run()
        finally:  # No loader waits for its prefetch, so what is left of that is no part of the load.
            self._is_loaded = True
            engine.stop()
            ended = [prefetch for prefetch in prefetches if not prefetch.cancel()]
            failures = [prefetch.exception() for prefetch in ended]
        if failure := next(filter(None, failures), None):
            raise failure


def _request(file: int, offset: int, length: int) -> Ints:
    return np.array([[file, 0, length, offset, 0, 0]], np.int64)


class Eager(Pattern):
    """vLLM's `eager`: every rank reads each file whole into new memory, with one request, and then takes its slices."""

    async def _load_file(self, file: int) -> None:
        engine = self.engines[0]
        size = self._model.sizes[file]
        content = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
        request = _request(file, 0, size)
        request[0, FLAGS] = ONCE | PADDED
        await engine.read(request, content)

        def fetch(offset: int, out: Bytes) -> None:
            out[:] = content[offset : offset + len(out)]

        def copy(job: Job, buffer: Bytes, deliver: Callable[[], None]) -> None:
            coalesce.move(content, buffer, job.ranges.take([OFFSET, AT, LENGTH], axis=1))
            deliver()

        self._parse_header(file, lambda: ObjectFile(fetch, Meter(), file, self.paths[file], size))
        await self._work_through(self._jobs_by_name(file), lambda *job: engine.run(partial(copy, *job)))

    async def run(self) -> None:
        for file in range(len(self.paths)):
            await self._load_file(file)


PATTERNS: dict[str, type[Pattern]] = {"parallel": Parallel, "mmap": Mapped, "eager": Eager, "prefetch": Prefetched}
