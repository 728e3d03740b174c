"""Writes a dataset, with every rank and thread."""

import functools
import operator
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dlio.cluster import Cluster
from dlio.dataset.listing import anchored
from dlio.dataset.manifest import FILES_AT_ONCE, MARKER, Manifest, check_files, paths_of
from dlio.dataset.site import Site, flush
from dlio.dataset.temporary import RemovalNotice
from dlio.dataset.written_sizes import WrittenSizes
from dlio.errors import DlioError, failed
from dlio.formats import format_named
from dlio.formats.base import Writer
from dlio.formats.recipe import Recipe
from dlio.meters.progress import Progress, log
from dlio.resources import usable_cores
from dlio.storage.sink import MemorySink, Sink
from dlio.storage.store import Store, open_bucket, open_store
from dlio.threads import in_threads
from dlio.units import format_bytes, format_seconds, plural
from dlio.workload import Workload
from dlio.workload.keys.storage import on_s3

if TYPE_CHECKING:
    from dlio.dataset.object_site import ObjectSite

_SMALLEST_PART_BYTES = 4 << 20
_MOST_THREADS = 64
_SMALL_FILE_BYTES = 128 << 10
_SMALL_FILES_AT_ONCE = 64


class Generated(NamedTuple):
    """`seconds` is None where a whole dataset was reused."""

    folder: str
    files: int
    samples: int
    bytes: int
    reused: bool
    seconds: float | None
    retries: int = 0


def writer_for(recipe: Recipe) -> Writer:
    """Return the writer of a recipe, or refuse a recipe that its format cannot hold."""
    form = format_named(recipe.format)
    form.check_compression(recipe.compression)
    return form.writer(recipe)


def expected_bytes(writer: Writer) -> int:
    """Return about how much space a dataset takes."""
    recipe = writer.recipe
    mean: float = recipe.record_length_bytes
    if recipe.record_length_bytes_stdev:  # a few draws can lie far from their mean
        draws = recipe.samples if recipe.draws_each_sample else recipe.num_files_train
        mean = float(recipe.sizes(np.arange(min(draws, 256 * FILES_AT_ONCE))).mean())
    if recipe.compression != "none" and recipe.compression_level:
        mean = min(mean, 1.1 * mean / recipe.compress_ratio)
    return round(recipe.num_files_train * writer.file_bytes(mean))


def _threads(workload: Workload, cluster: Cluster) -> int:
    return max(min(usable_cores(len(cluster.neighbours)), _MOST_THREADS), workload.reader.read_threads)


class _Writing:
    """This rank's part of the work. Where files are few and their layout allows, each is written in several parts."""

    def __init__(self, folder: Path, writer: Writer, workload: Workload, cluster: Cluster) -> None:
        self._writer = writer
        self._cluster = cluster
        self._paths = paths_of(folder, writer.recipe)
        self._threads = _threads(workload, cluster)
        self._bytes = expected_bytes(writer)
        files = len(self._paths)
        wanted = -(-2 * sum(cluster.gather(self._threads)) // files) if writer.splits else 1
        self._parts = max(
            1, min(wanted, writer.recipe.num_samples_per_file, self._bytes // files // _SMALLEST_PART_BYTES)
        )
        self._terms: list[tuple[int, int]] = []
        self.sizes = WrittenSizes()
        self._written = 0
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._drafting = threading.Lock()
        self._companions = format_named(writer.recipe.format).companions

    def _wrote(self, progress: Callable[[], None], length: int) -> None:
        progress()
        if self._stopped.is_set():
            raise DlioError("writing was stopped")
        with self._lock:
            self._written += length

    def _write_part(self, pool: ThreadPoolExecutor | None, number: int) -> None:
        (file, part) = divmod(number, self._parts)
        count = self._writer.recipe.num_samples_per_file
        rows = range(count * part // self._parts, count * (part + 1) // self._parts)
        with (
            self._cluster.watchdog.doing(f"writing {self._paths[file]}") as progress,
            Sink(self._paths[file], functools.partial(self._wrote, progress), existing=self._parts > 1) as sink,
        ):
            term = self._writer.write(sink, file, rows, pool)
            if self._parts > 1:
                self._terms.append((file, term))
            else:
                self._finish(sink, file, term)

    def _finish(self, sink: Sink, file: int, terms: int) -> None:
        self._writer.finish(sink, file, terms)
        self.sizes.note(range(file, file + 1), [sink.seek(0, os.SEEK_END)])
        for suffix in self._companions:
            with Sink(self._paths[file] + suffix) as beside:
                self._writer.write_companion(beside, file, suffix)

    def _write_small(self, files: range) -> None:
        """Threads that each make many short calls would spend their time handing over the GIL, so one drafts."""
        writer = self._writer
        rows = range(self._writer.recipe.num_samples_per_file)
        drafts = []
        with self._drafting:
            for file in files:
                draft = MemorySink()
                writer.finish(draft, file, writer.write(draft, file, rows, None))
                drafts.append(draft.data)
            data = b"".join(drafts)
            bounds = np.cumsum([0, *map(len, drafts)])
        with self._cluster.watchdog.doing(f"writing {self._paths[files[0]]} and the files after it") as progress:
            try:
                self._paths.create(np.array(files), data, bounds)
            except OSError as error:
                raise failed("write", error.filename, error) from None
            self._wrote(progress, len(data))
        self.sizes.note(files, list(map(len, drafts)))

    def _create_files(self) -> None:
        for path in self._paths:
            Sink(path).close()

    def _finish_files(self, terms: list[tuple[int, int]]) -> None:
        for file, path in enumerate(self._paths):
            with Sink(path, existing=True) as sink:
                self._finish(sink, file, functools.reduce(operator.xor, (t for f, t in terms if f == file)))

    def write(self, progress: Progress) -> None:
        cluster = self._cluster
        everyones = len(self._paths) * self._parts
        mine = range(cluster.rank, everyones, cluster.size)
        if self._parts > 1:
            cluster.first(self._create_files)
        with ExitStack() as stack:
            show = stack.enter_context(progress.task("Generating", self._bytes, "bytes"))
            pool = stack.enter_context(ThreadPoolExecutor(self._threads)) if len(mine) < self._threads else None

            def tick() -> None:
                show(self._written * everyones // len(mine))  # the other ranks are taken to keep pace
                cluster.check()

            threads = min(self._threads, len(mine))
            many = _SMALL_FILES_AT_ONCE
            if (
                self._writer.splits
                and not self._companions
                and self._bytes <= _SMALL_FILE_BYTES * len(self._paths)
                and len(mine) >= many * threads
            ):
                runs = (mine[first : first + many] for first in range(0, len(mine), many))
                in_threads(self._write_small, runs, threads, tick, self._stopped.set)
            else:
                in_threads(functools.partial(self._write_part, pool), mine, threads, tick, self._stopped.set)
        if self._parts > 1:
            terms = [term for rank_terms in cluster.gather(self._terms) for term in rank_terms]
            cluster.first(lambda: self._finish_files(terms))


def _write_files(
    site: Site, place: str, writer: Writer, workload: Workload, cluster: Cluster, progress: Progress
) -> Manifest:
    folder = Path(place)
    if not os.path.exists(folder / MARKER[writer.recipe.split]):
        raise DlioError(
            f"{folder} on {cluster.hosts[cluster.rank]} is not the folder that rank 0 sees. "
            "Generate on a file system that all hosts share, or on each host by itself."
        )
    writing = _Writing(folder, writer, workload, cluster)
    writing.write(progress)
    if cluster.rank == cluster.neighbours[0]:
        flush(folder)
    file_bytes = writing.sizes.of_all_ranks(writer.recipe.num_files_train, cluster)
    return cluster.first(lambda: site.finish(file_bytes))


def _write_objects(
    site: "ObjectSite", place: str, writer: Writer, workload: Workload, cluster: Cluster, progress: Progress
) -> tuple[Manifest, int]:
    """Return the manifest, and this rank's retries."""
    from dlio.dataset.uploading import Uploading

    with closing(open_bucket(place, workload)) as bucket:  # its own, since a failure stops it
        if cluster.rank and not bucket.entry(f"{place}/{MARKER[writer.recipe.split]}"):
            raise DlioError(
                f"{place} on {cluster.hosts[cluster.rank]} is not the one that rank 0 sees. "
                "Give every rank the same endpoint, with storage.storage_options.endpoint_url."
            )
        uploading = Uploading(bucket, place, writer, expected_bytes(writer), _threads(workload, cluster), cluster)
        sizes = uploading.write(progress)
    return cluster.first(lambda: site.finish(sizes)), bucket.retries


def _site(folder: str, recipe: Recipe, workload: Workload, stack: ExitStack) -> "tuple[Site | ObjectSite, Store]":
    if not on_s3(folder):
        return Site(Path(folder), recipe), open_store(folder, workload)
    from dlio.dataset.object_site import ObjectSite

    bucket = stack.enter_context(closing(open_bucket(folder, workload)))
    return ObjectSite(bucket, folder, recipe), bucket


def _tell(made: Generated, recipe: Recipe) -> None:
    what = (
        f"{plural(made.files, f'{recipe.format} file')}, {plural(made.samples, 'sample')}, {format_bytes(made.bytes)}"
    )
    what += " to evaluate on" * (recipe.split == "valid")
    if made.seconds is None:
        log.info("Reusing the dataset in %s, which is whole and matches: %s.", made.folder, what)
    else:
        retried = f", with {plural(made.retries, 'request')} made again" * bool(made.retries)
        log.info("Generated %s in %s, in %s%s.", what, made.folder, format_seconds(made.seconds), retried)


@contextmanager
def generated(
    workload: Workload, cluster: Cluster, progress: Progress, *, keep: bool, warn: Callable[[str], None] = log.warning
) -> Iterator[Generated]:
    """Make the workload's dataset, or reuse a whole one.

    Unless `keep`, what was made is removed on the way out. If another run needs it by then, it stays, and `warn` is
    told so on rank 0.
    """
    folder = anchored(workload, cluster).dataset.data_folder
    recipe = Recipe.of(workload)
    folder = folder if on_s3(folder) else str(Path(folder))
    writer = writer_for(recipe)
    start = time.perf_counter()
    files = recipe.num_files_train
    with ExitStack() as stack:
        site, store = _site(folder, recipe, workload, stack)
        stack.callback(site.release)
        notice = RemovalNotice(store, folder, recipe.split)

        def claim() -> Manifest | None:
            if whole := site.claim(expected_bytes(writer)):
                notice.hold(stack)
                try:
                    if keep:
                        notice.keep()
                except DlioError as error:
                    warn(f"The run that made the dataset in {folder} will remove it, since this one {error}")
                return whole
            notice.withdraw()  # that of a run which was killed
            if not keep:
                notice.post()
            return None

        def remove() -> None:
            if keep or not site.ours:
                return
            if reader := notice.withdraw():
                warn(f"The dataset in {folder} is kept, despite dataset.keep_files=false: {reader}.")
            else:
                site.remove()

        try:
            with cluster.together():  # so that no rank is still at work when the files are removed
                manifest = cluster.first(claim)
                reused = manifest is not None
                retries = 0
                if manifest:
                    check_files(folder, manifest, files, cluster, store)
                elif isinstance(site, Site):
                    manifest = _write_files(site, folder, writer, workload, cluster, progress)
                else:
                    manifest, retries = _write_objects(site, folder, writer, workload, cluster, progress)
                size = int(manifest.sizes(files).sum())
                seconds = None if reused else time.perf_counter() - start
                retries = sum(cluster.gather(retries + store.retries))
                made = Generated(folder, files, recipe.samples, size, reused, seconds, retries)
                if cluster.rank == 0:
                    _tell(made, recipe)
                yield made
        except BaseException:
            try:
                remove()
            except DlioError as error:  # the ranks have agreed on the first failure
                log.warning("%s", error)
            raise
        remove()
