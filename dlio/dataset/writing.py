"""One rank's part in writing a dataset's files."""

import functools
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice

import numpy as np

from dlio._native.paths import Paths
from dlio.cluster import Cluster
from dlio.dataset.written_sizes import WrittenSizes
from dlio.formats import format_named
from dlio.formats.recipe import Recipe
from dlio.formats.writer import Writer
from dlio.meters.progress import Progress
from dlio.resources import usable_cores
from dlio.storage.catalog import FILES_AT_ONCE
from dlio.storage.engines.writing import Target, WriteEngine, Wrote
from dlio.storage.sink import MemorySink, Sink
from dlio.threads import ThreadPool
from dlio.workload.loader_settings import LoaderSettings

_SMALLEST_PART_BYTES = 4 << 20
_MOST_THREADS = 64
_MOST_SHARES = 1024  # of one store's files
_SMALL_FILE_BYTES = 128 << 10
_SMALL_FILES_AT_ONCE = 64


def writer_for(recipe: Recipe) -> Writer:
    """Return the writer of a recipe, or refuse a recipe that its format cannot hold."""
    form = format_named(recipe.format)
    form.check_compression(recipe.compression)
    writer = form.writer(recipe)
    for extra in writer.extras.values():
        form.check_compression(extra.recipe.compression)
    return writer


def expected_bytes(writer: Writer) -> int:
    """Return about how much space a dataset takes."""
    recipe = writer.recipe
    mean: float = recipe.record_length_bytes
    if recipe.record_length_bytes_stdev:  # a few draws can lie far from their mean
        draws = recipe.samples if recipe.draws_each_sample else recipe.num_files_train
        mean = float(recipe.sizes(np.arange(min(draws, 256 * FILES_AT_ONCE))).mean())
    if recipe.compression != "none" and recipe.compression_level:
        mean = min(mean, 1.1 * mean / recipe.compress_ratio)
    return round(recipe.num_files_train * writer.file_bytes(mean)) + sum(map(expected_bytes, writer.extras.values()))


class DatasetWriter:
    """Writes one rank's share of a dataset.

    Files are dealt to the ranks in turn. Where they are few, and the format and the store allow it, so are their parts.
    """

    def __init__(
        self, paths: Paths, writer: Writer, engine: WriteEngine, settings: LoaderSettings, cluster: Cluster
    ) -> None:
        self._paths = paths
        self._writer = writer
        self._engine = engine
        self._cluster = cluster
        self._rows = writer.recipe.num_samples_per_file
        self._bytes = expected_bytes(writer)
        self._file_bytes = self._bytes // len(paths)
        cores = min(usable_cores(len(cluster.neighbours)), _MOST_THREADS)
        usual = engine.threads_for(self._file_bytes, max(cores, settings.reader.read_threads))
        self._threads = settings.dataset.generation_threads or usual
        self._parts = 1  # of each file
        if writer.splits and engine.shares_files:
            wanted = -(-2 * sum(cluster.gather(self._threads)) // len(paths))
            self._parts = max(1, min(wanted, self._rows, self._file_bytes // _SMALLEST_PART_BYTES))
        self._terms: list[tuple[int, int]] = []  # a file and a checksum term, for each part that this rank wrote
        self._written = 0
        self._lock = threading.Lock()
        self._assembling = threading.Lock()
        self._sizes = WrittenSizes()

    @contextmanager
    def _watched(self, what: str) -> Iterator[Wrote]:
        with self._cluster.watchdog.doing(f"writing {what}") as progress:

            def wrote(length: int) -> None:
                progress()
                with self._lock:
                    self._written += length

            yield wrote

    def _complete_file(self, file: int, size: int, wrote: Wrote) -> None:
        """Note a file's size for the manifest, and write the files that its format keeps beside it."""
        self._sizes.note(range(file, file + 1), [size])
        for number, path in enumerate(self._writer.companions(self._paths[file], file)):
            self._write_companion(file, number, path, wrote)

    def _write_companion(self, file: int, number: int, path: str, wrote: Wrote) -> int:
        fill = partial(self._writer.write_companion, file=file, number=number)
        return self._engine.write_file(Target.of(path), self._writer.companion_bytes(file), fill, wrote)

    def _write_whole(self, compressors: ThreadPool | None, file: int) -> None:
        writer = self._writer

        def fill(sink: Sink) -> None:
            writer.finish(sink, file, writer.write(sink, file, range(self._rows), compressors))

        target = Target(self._paths, file)
        with self._watched(target.path) as wrote:
            # HDF5 returns to all parts of a chunked file, and a zip archive to the header of each member.
            goes_back = writer.recipe.enable_chunking or bool(writer.extras)
            size = self._engine.write_file(target, self._file_bytes, fill, wrote, goes_back=goes_back)
            self._complete_file(file, size, wrote)

    def _write_part(self, compressors: ThreadPool | None, number: int) -> None:
        file, part = divmod(number, self._parts)
        rows = range(self._rows * part // self._parts, self._rows * (part + 1) // self._parts)

        def fill(sink: Sink) -> None:
            self._terms.append((file, self._writer.write(sink, file, rows, compressors)))

        with self._watched(self._paths[file]) as wrote:
            self._engine.write_part(Target(self._paths, file), self._file_bytes, fill, wrote)

    def _create_empty_files(self) -> None:
        for file, path in enumerate(self._paths):
            with self._watched(path) as wrote:
                self._engine.write_file(Target(self._paths, file), 0, lambda _sink: None, wrote)

    def _join_parts(self, terms: list[tuple[int, int]]) -> None:
        """Write each file's header or index, which needs the checksums of all of its parts."""
        for file, path in enumerate(self._paths):
            whole = functools.reduce(operator.xor, (term for owner, term in terms if owner == file))
            fill = partial(self._writer.finish, file=file, terms=whole)
            with self._watched(path) as wrote:
                size = self._engine.write_part(Target(self._paths, file), 0, fill, wrote)
                self._complete_file(file, size, wrote)

    def _write_small(self, files: range) -> None:
        """Put small files together in memory, and write them in one call.

        That takes many short calls into the format. Threads take turns at it, or they would spend their time handing
        over the GIL.
        """
        writer = self._writer
        contents = []
        with self._assembling:
            for file in files:
                sink = MemorySink()
                writer.finish(sink, file, writer.write(sink, file, range(self._rows), None))
                contents.append(sink.data)
            data = b"".join(contents)
            bounds = np.cumsum([0, *map(len, contents)])
        with self._watched(f"{self._paths[files[0]]} and the files after it") as wrote:
            self._engine.write_small_files(self._paths, np.array(files), data, bounds, wrote)
        self._sizes.note(files, list(map(len, contents)))

    def _write_own(self, mine: range, tick: Callable[[], None]) -> None:
        threads = min(self._threads, len(mine))
        alone = not self._writer.companion_count(0)
        small = self._writer.splits and alone and self._file_bytes <= _SMALL_FILE_BYTES
        with ExitStack() as stack:
            has_idle_threads = threads < self._threads and not self._writer.splits
            compressors = stack.enter_context(ThreadPool(self._threads, "compress")) if has_idle_threads else None
            pool = stack.enter_context(ThreadPool(threads, "write"))
            if small and len(mine) >= _SMALL_FILES_AT_ONCE * threads:
                starts = range(0, len(mine), _SMALL_FILES_AT_ONCE)
                runs = (mine[start : start + _SMALL_FILES_AT_ONCE] for start in starts)
                pool.for_each(self._write_small, runs, tick, self._engine.stop)
            else:
                work = self._write_part if self._parts > 1 else self._write_whole
                pool.for_each(partial(work, compressors), mine, tick, self._engine.stop)

    def write(self, progress: Progress) -> None:
        """Every rank calls this."""
        cluster = self._cluster
        jobs = len(self._paths) * self._parts
        mine = range(cluster.rank, jobs, cluster.size)
        if self._parts > 1:
            cluster.first(self._create_empty_files)
        with progress.task("Generating", self._bytes, "bytes") as show:

            def tick() -> None:
                show(self._written * jobs // len(mine))  # The other ranks are taken to be as far as this one.
                cluster.check()

            self._write_own(mine, tick)
        if self._parts > 1:
            terms = [term for rank_terms in cluster.gather(self._terms) for term in rank_terms]
            cluster.first(lambda: self._join_parts(terms))

    def file_bytes(self) -> int | list[int]:
        """Return the size of each file that was written, or one number if all have it. Every rank calls this."""
        return self._sizes.of_all_ranks(len(self._paths), self._cluster)


class StoresWriter(DatasetWriter):
    """Writes one rank's share of stores, whose data is in their companions. Where stores are few, all share those."""

    def __init__(
        self, paths: Paths, writer: Writer, engine: WriteEngine, settings: LoaderSettings, cluster: Cluster
    ) -> None:
        super().__init__(paths, writer, engine, settings, cluster)
        self._shares = min(-(-2 * max(cluster.gather(self._threads)) * cluster.size // len(paths)), _MOST_SHARES)
        self._store_bytes = np.zeros(len(paths), np.int64)

    def _write_share(self, job: int) -> None:
        store, share = divmod(job, self._shares)
        path = self._paths[store]
        size = 0
        with self._watched(path) as wrote:
            for number, companion in islice(enumerate(self._writer.companions(path, store)), share, None, self._shares):
                size += self._write_companion(store, number, companion, wrote)
            if not share:

                def fill(sink: Sink) -> None:
                    self._writer.write(sink, store, range(self._rows), None)

                size += self._engine.write_file(Target(self._paths, store), 0, fill, wrote)
        with self._lock:
            self._store_bytes[store] += size

    def write(self, progress: Progress) -> None:
        cluster = self._cluster
        mine = range(cluster.rank, len(self._paths) * self._shares, cluster.size)
        with progress.task("Generating", self._bytes, "bytes") as show, ThreadPool(self._threads, "write") as pool:

            def tick() -> None:
                show(self._written * cluster.size)
                cluster.check()

            pool.for_each(self._write_share, mine, tick, self._engine.stop)

    def file_bytes(self) -> int | list[int]:
        sizes: list[int] = np.sum(self._cluster.gather(self._store_bytes), axis=0).tolist()
        return sizes[0] if len(set(sizes)) == 1 else sizes
