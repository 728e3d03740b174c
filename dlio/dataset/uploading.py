"""One rank's part in writing a dataset to an object store."""

import os
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np

from dlio._native.columns import Ints
from dlio.cluster import Cluster
from dlio.dataset.manifest import paths_of
from dlio.errors import DlioError, failed
from dlio.formats import format_named
from dlio.formats.base import BLOCK_BYTES, Writer
from dlio.meters.progress import Progress
from dlio.storage.s3.bucket import Bucket
from dlio.storage.s3.upload import PART_BYTES, RewoundError
from dlio.storage.sink import Sink
from dlio.threads import in_threads

_SMALL_OBJECT_THREADS = 16  # each spends most of its time waiting for an answer


class Uploading:
    """An object has one writer. `size` is about that of the whole dataset."""

    def __init__(self, bucket: Bucket, folder: str, writer: Writer, size: int, threads: int, cluster: Cluster) -> None:
        self._bucket = bucket
        self._writer = writer
        self._cluster = cluster
        self._bytes = size
        self._paths = paths_of(folder, writer.recipe)
        self._each = size // len(self._paths)
        self._threads = max(threads, _SMALL_OBJECT_THREADS * (self._each <= PART_BYTES // 4))
        # HDF5 goes back all over a chunked file. Any other writer that does is found out by its first file.
        self._spools = writer.recipe.enable_chunking and self._each > 2 * (bucket.options.part_bytes or PART_BYTES)
        self._written = 0
        self._lock = threading.Lock()
        self._sizes = np.zeros(len(self._paths), np.int64)  # of this rank's objects

    def _wrote(self, progress: Callable[[], None], counts: bool, length: int) -> None:
        progress()
        if self._bucket.stopped.is_set():
            raise DlioError("writing was stopped")
        with self._lock:
            self._written += length * counts

    def _spooled(self, path: str, fill: Callable[[Sink], None], progress: Callable[[], None]) -> int:
        """Put the object together in a temporary file, which has no name once it is open."""
        try:
            with tempfile.TemporaryDirectory(prefix="dlio-") as folder:
                spool = Sink(os.path.join(folder, os.path.basename(path)), partial(self._wrote, progress, False))
        except OSError as error:
            raise failed("create", f"a temporary file for {path}", error) from None
        with spool:
            fill(spool)
            size = spool.seek(0, os.SEEK_END)
            block = np.empty(BLOCK_BYTES, np.uint8)
            spool.seek(0)
            with self._bucket.writing(path, size, partial(self._wrote, progress, True)) as sink:
                while length := spool.readinto(block):
                    sink.write(block[:length])
        return size

    def _upload(self, path: str, fill: Callable[[Sink], None]) -> int:
        """Return the object's size."""
        with self._cluster.watchdog.doing(f"writing {path}") as progress:
            if not self._spools:
                try:
                    with self._bucket.writing(path, self._each, partial(self._wrote, progress, True)) as sink:
                        fill(sink)
                        return sink.seek(0, os.SEEK_END)
                except RewoundError:
                    self._spools = True
            return self._spooled(path, fill, progress)

    def _write_file(self, pool: ThreadPoolExecutor | None, file: int) -> None:
        writer = self._writer
        rows = range(self._writer.recipe.num_samples_per_file)
        self._sizes[file] = self._upload(
            self._paths[file], lambda sink: writer.finish(sink, file, writer.write(sink, file, rows, pool))
        )
        for suffix in format_named(writer.recipe.format).companions:
            self._upload(self._paths[file] + suffix, partial(writer.write_companion, file=file, suffix=suffix))

    def write(self, progress: Progress) -> Ints:
        """Return the sizes of all ranks' objects."""
        cluster = self._cluster
        files = len(self._paths)
        mine = range(cluster.rank, files, cluster.size)
        with ExitStack() as stack:
            show = stack.enter_context(progress.task("Generating", self._bytes, "bytes"))
            pool = stack.enter_context(ThreadPoolExecutor(self._threads)) if len(mine) < self._threads else None

            def tick() -> None:
                show(self._written * files // len(mine))  # the other ranks are taken to keep pace
                cluster.check()

            in_threads(partial(self._write_file, pool), mine, min(self._threads, len(mine)), tick, self._bucket.stop)
        cluster.reduce(self._sizes, "SUM")
        return self._sizes
