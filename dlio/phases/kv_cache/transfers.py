"""Moves blocks to and from the storage, through the engines that datasets and checkpoints use."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from dlio._native.blocks import BlockPaths
from dlio._native.buffers import Pool
from dlio._native.columns import ONCE, PADDED, Bytes, Ints
from dlio.cluster import Cluster
from dlio.errors import DamagedError, DlioError, UsageError, without_remedy
from dlio.meters.kv_cache import KvStats
from dlio.meters.stats import merge
from dlio.phases.kv_cache.folder import BlockFolder
from dlio.storage.engines.pread import calls_under_way
from dlio.storage.engines.writing import BlockJob
from dlio.storage.options import ReadOptions, WriteOptions
from dlio.threads import ThreadPool

if TYPE_CHECKING:
    from dlio.meters.trace import Trace

MOST_BLOCKS_A_JOB = 64
_MOST_JOBS_WAITING = 8  # beyond those in flight, so that a reader thread finds its next job without the event loop
_SPANS_UNWRITTEN = 65536  # the most that a trace holds before it looks up their paths
PAGE_BYTES = 4096


@dataclass(frozen=True)
class TransferOptions:
    """How blocks move."""

    reading: ReadOptions
    writing: WriteOptions
    write_threads: int
    piece_bytes: int  # No request is larger, and smaller blocks are gathered into jobs of up to this size.
    as_blocks: bool  # Whether files lie in subfolders and are renamed into place, or are flat and written in place.
    direct_block: int = 0

    @property
    def read_jobs(self) -> int:
        return self.reading.threads + min(self.reading.threads, _MOST_JOBS_WAITING)

    @property
    def buffer_bytes(self) -> int:
        return (self.read_jobs + self.write_threads) * self.piece_bytes

    def new_buffers(self) -> list[Bytes]:
        """Return the buffers of all jobs. Their pages are there already, as those of a server's pinned memory are."""
        with closing(Pool()) as pool:
            buffers = [pool.take(self.piece_bytes, PAGE_BYTES) for _ in range(self.read_jobs + self.write_threads)]
        for buffer in buffers:
            buffer[::PAGE_BYTES] = 0
        return buffers


class BlockTransfers:
    """An event loop makes one, calls it, and closes it. Every byte that is read is verified."""

    def __init__(
        self,
        folder: BlockFolder,
        options: TransferOptions,
        buffers: list[Bytes],
        cluster: Cluster,
        trace: "Trace | None",
    ) -> None:
        self._folder = folder
        self._options = options
        self._cluster = cluster
        self._trace = trace
        # An engine knows a file by a number, which a block has only while it is in transit. The numbers are reused in
        # turn, and so only after a trace has written the paths that they stood for.
        in_transit = (options.read_jobs + options.write_threads) * MOST_BLOCKS_A_JOB
        self._free_numbers = deque(range(2 * in_transit + _SPANS_UNWRITTEN if trace else in_transit))
        self._paths = BlockPaths(folder.path, folder.key, len(self._free_numbers), subfolders=options.as_blocks)
        self._read_turns = asyncio.Semaphore(options.read_jobs)
        self._read_buffers = buffers[: options.read_jobs]
        self._write_buffers = buffers[options.read_jobs :]
        self._lock = threading.Lock()
        self._blocks_written = 0
        self._blocks_removed = 0
        self._metadata_calls = 0
        self.reader = folder.backend.read_engine(self._paths, options.reading, options.direct_block)
        self.writer = folder.backend.write_engine(options.writing, trace)
        self._write_threads = ThreadPool(options.write_threads, "write")
        if options.writing.drop_behind:
            self.reader.evict_at_open(2**62)  # files of any size
        if trace:
            self.reader.trace_to(trace)

    def _numbers_for(self, hashes: list[int], size: int) -> list[int]:
        files = [self._free_numbers.popleft() for _ in hashes]
        self._paths.assign(files, hashes, size)
        return files

    def _padded(self, size: int) -> int:
        return size + -size % (self._options.direct_block or 1)

    def _jobs(self, hashes: list[int], size: int, threads: int) -> Iterator[list[int]]:
        """Gather small blocks into jobs, but never so many that a thread would have none."""
        fitting = self._options.piece_bytes // self._padded(size)
        each = max(1, min(fitting, -(-len(hashes) // threads), MOST_BLOCKS_A_JOB))
        return (hashes[start : start + each] for start in range(0, len(hashes), each))

    def _tables(self, files: list[int], size: int) -> Iterator[Ints]:
        """Yield a job's tables of requests: one with all its small blocks, or one for each piece of a large block."""
        piece_bytes = self._options.piece_bytes
        flags = PADDED | ONCE if size <= piece_bytes else PADDED
        stride = self._padded(size)
        for offset in range(0, size, piece_bytes):
            length = min(piece_bytes, size - offset)
            yield np.array([(file, place * stride, length, offset, 0, flags) for place, file in enumerate(files)])

    def _arrived(self, requests: Ints, buffer: Bytes, size: int, copies: Mapping[int, Bytes]) -> None:
        """Verify a table of reads, on a reader thread."""
        self._paths.verify(requests, buffer)
        for file, at, length, offset, _, flags in requests.tolist():
            if copies and (copy := copies.get(self._paths.hash_of(file))) is not None:
                copy[offset : offset + length] = buffer[at : at + length]
            if offset + length == size and not flags & ONCE:
                self.reader.close_files(np.array([file]))

    async def _read_job(self, hashes: list[int], size: int, copies: Mapping[int, Bytes]) -> None:
        # After a failure nothing is given back, since a thread may still be using it.
        async with self._read_turns:
            buffer = self._read_buffers.pop()
            files = self._numbers_for(hashes, size)
            self.reader.evict_again(files)
            for requests in self._tables(files, size):
                await self.reader.read(requests, buffer, partial(self._arrived, requests, buffer, size, copies))
            self._free_numbers += files
            self._read_buffers.append(buffer)

    async def read(self, hashes: list[int], size: int, copies: Mapping[int, Bytes]) -> None:
        """Read and verify blocks of one size. Those that have an array in `copies` are also copied there."""
        jobs = self._jobs(hashes, size, self._options.reading.threads)
        try:
            await asyncio.gather(*(self._read_job(job, size, copies) for job in jobs))
        except UsageError:
            raise
        except DlioError as error:  # An engine's own advice is for a dataset's files.
            kind = DamagedError if isinstance(error, DamagedError) else DlioError
            advice = "Check the storage, and that nothing else writes to the folder."
            raise kind(f"{without_remedy(error)} {advice}") from None

    def _write_job(self, hashes: list[int], size: int) -> None:
        options = self._options
        buffer = self._write_buffers.pop()
        files = self._numbers_for(hashes, size)
        tables = self._tables(files, size)
        job = BlockJob(self._paths, files, size, tables, buffer, options.direct_block, options.as_blocks)
        with self._cluster.watchdog.doing(f"writing {self._paths[files[0]]}") as progress:
            metadata_calls = self.writer.write_blocks(job, lambda _: progress())
        self._free_numbers += files
        self._write_buffers.append(buffer)
        with self._lock:
            self._blocks_written += len(files)
            self._metadata_calls += metadata_calls

    async def write(self, hashes: list[int], size: int) -> None:
        """Write new blocks of one size."""
        jobs = self._jobs(hashes, size, self._options.write_threads)
        await asyncio.gather(*(self._write_threads.run(partial(self._write_job, job, size)) for job in jobs))

    def _remove_job(self, hashes: list[int]) -> None:
        paths = list(map(self._paths.path_of, hashes))
        began = perf_counter()
        with self._cluster.watchdog.doing(f"removing {paths[0]}"):
            self._folder.backend.delete(paths)
        if self._trace:
            self._trace.span("remove", began, perf_counter())
        with self._lock:
            self._blocks_removed += len(paths)

    async def remove(self, hashes: list[int], usual_size: int) -> None:
        jobs = self._jobs(hashes, usual_size, self._options.write_threads)
        await asyncio.gather(*(self._write_threads.run(partial(self._remove_job, job)) for job in jobs))

    def reads_under_way(self) -> Iterator[tuple[float, Callable[[], str]]]:
        """Yield what the watchdog wants to know."""
        return calls_under_way(self._paths, self.reader.waiting())

    def metadata_calls(self) -> int:
        """Any thread may call this."""
        return self.reader.metadata_calls() + self._metadata_calls + self._blocks_removed

    def count_into(self, stats: KvStats) -> None:
        """Bring the counts of what has moved up to date."""
        meters = list(self.reader.meters)
        stats.bytes_read = sum(meter.bytes_read for meter in meters)
        stats.bytes_written = self.writer.stats.bytes_written
        stats.blocks_written = self._blocks_written
        stats.blocks_evicted = self._blocks_removed
        stats.opens = sum(meter.opens.count for meter in meters) + self.writer.stats.opens
        stats.metadata_calls = self.metadata_calls()

    async def close(self, stats: KvStats) -> None:
        """Cut short what is under way, wait for the threads, and complete the counts."""
        self.reader.stop()
        self.writer.stop()
        try:
            await self.reader.close()
            while not self._write_threads.close():  # An fsync of gigabytes cannot be cut short.
                self._cluster.check()
        finally:
            self.writer.close()
            self.count_into(stats)
            stats.reads = merge(meter.reads for meter in self.reader.meters)
            stats.writing = self.writer.stats
            stats.retries = self.reader.retries + self.writer.retries
