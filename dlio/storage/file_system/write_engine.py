"""The engine that writes to a file system, with `pwrite`."""

import os
from collections.abc import Callable
from contextlib import closing
from time import perf_counter

import numpy as np

from dlio._native.columns import FILE, LENGTH, OFFSET, Ints
from dlio._native.page_cache import sync_file_system
from dlio._native.paths import Paths
from dlio.errors import failed
from dlio.storage.engines.writing import BlockJob, Target, WriteEngine, Wrote
from dlio.storage.file_system.sink import DirectSink, FileSink
from dlio.storage.sink import Sink


class FileWriteEngine(WriteEngine):
    """Writes through a descriptor for each writer, so that threads and ranks can share a file."""

    shares_files = True

    def _open(self, target: Target, size: int, wrote: Wrote, *, existing: bool) -> FileSink:
        kind = DirectSink if self.options.direct else FileSink
        return kind(self, target, size, wrote, existing=existing)

    def write_file(
        self, target: Target, size: int, fill: Callable[[Sink], None], wrote: Wrote, *, goes_back: bool = False
    ) -> int:
        with self._open(target, size, wrote, existing=False) as sink:
            fill(sink)
            size = sink.finish()
            if self.options.fsync:
                sink.fsync()
        return size

    def write_part(self, target: Target, size: int, fill: Callable[[Sink], None], wrote: Wrote) -> int:
        with self._open(target, size, wrote, existing=True) as sink:
            fill(sink)
            return sink.finish()

    def write_small_files(self, paths: Paths, files: Ints, data: bytes, bounds: Ints, wrote: Wrote) -> None:
        """Make all of the files in one native call, unless a bandwidth limit has to hold each one back."""
        if self.options.bandwidth_limit:
            super().write_small_files(paths, files, data, bounds, wrote)
            return
        try:
            times = paths.create(files, data, bounds) / 1e9
        except OSError as error:
            raise failed("write", error.filename, error) from None
        if self.is_traced:
            sizes = np.diff(bounds).tolist()
            for file, size, (began, opened, closed) in zip(files.tolist(), sizes, times.tolist(), strict=True):
                target = Target(paths, file)
                self.count_open(target, began, opened)
                self.count_write(target, opened, 0, size, closed)
        else:  # The loop above holds the GIL for microseconds a file, which the other writers would wait for.
            for seconds in (times[:, 2] - times[:, 1]).tolist():
                self.stats.requests.add(seconds)
            self.count(bytes_written=len(data), opens=len(files))
        self.check()
        wrote(len(data))

    def _count_pieces(self, paths: Paths, pieces: Ints, times: Ints) -> None:
        for piece, (opening, began, ended, synced) in zip(pieces.tolist(), (times / 1e9).tolist(), strict=True):
            target = Target(paths, piece[FILE])
            if opening:
                self.count_open(target, opening, began)
            self.count_write(target, began, piece[OFFSET], piece[LENGTH], ended)
            if synced:
                self.count_fsync(target, ended, synced)

    def write_blocks(self, job: BlockJob, wrote: Wrote) -> int:
        """Make one native call for each table of pieces."""
        from dlio._native.blocks import BlockWriter

        options = self.options
        writer = BlockWriter(
            job.paths, job.direct_block, renames=job.renames, syncs=options.fsync, evicts=options.drop_behind
        )
        with closing(writer):
            for pieces in job.tables:
                self.check()
                try:
                    times = writer.write(pieces, job.buffer)
                except OSError as error:
                    raise failed("write", error.filename, error) from None
                self._count_pieces(job.paths, pieces, times)
                wrote(int(pieces[:, LENGTH].sum()))
        return writer.metadata_calls

    def flush(self, folder: str) -> None:
        began = perf_counter()
        try:
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                sync_file_system(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise failed("write", folder, error) from None
        self.count_fsync(Target.of(folder), began)
