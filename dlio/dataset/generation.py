"""Makes a dataset or reuses a whole one, and removes it afterwards if that is asked for."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, NamedTuple

from dlio.cluster import Cluster
from dlio.dataset.generation_folder import GenerationFolder
from dlio.dataset.manifest import Manifest, check_files, paths_of
from dlio.dataset.sharing import shared_place
from dlio.dataset.stores import generated_files
from dlio.dataset.temporary import TemporaryMarker
from dlio.dataset.writing import DatasetWriter, StoresWriter, expected_bytes, writer_for
from dlio.errors import DlioError
from dlio.formats import format_named
from dlio.formats.recipe import Recipe
from dlio.formats.writer import Writer
from dlio.meters.progress import Progress, log
from dlio.meters.writes import WriteStats
from dlio.storage import open_backend
from dlio.storage.backend import Backend
from dlio.storage.options import WriteOptions
from dlio.units import format_bytes, format_seconds, plural
from dlio.workload.loader_settings import LoaderSettings

if TYPE_CHECKING:
    from dlio.meters.trace import Trace


class Generated(NamedTuple):
    """What was made or reused. `seconds` is None where a whole dataset was reused."""

    folder: str
    files: int
    samples: int
    bytes: int
    reused: bool
    seconds: float | None
    retries: int
    writes: list[WriteStats]  # of each rank


def _log_outcome(made: Generated, recipe: Recipe) -> None:
    what = (
        f"{plural(made.files, f'{recipe.format} file')}, {plural(made.samples, 'sample')}, {format_bytes(made.bytes)}"
    )
    if recipe.split == "valid":
        what += " to evaluate on"
    if made.seconds is None:
        log.info("Reusing the dataset in %s, which is whole and matches: %s.", made.folder, what)
    else:
        retried = f", with {plural(made.retries, 'request')} made again" if made.retries else ""
        log.info("Generated %s in %s, in %s%s.", what, made.folder, format_seconds(made.seconds), retried)


class _Generation:
    """The making of one split. Every rank has one, and rank 0's holds the folder."""

    def __init__(
        self, backend: Backend, writer: Writer, cluster: Cluster, *, keep: bool, warn: Callable[[str], None]
    ) -> None:
        self._backend = backend
        self._writer = writer
        self._cluster = cluster
        self._keep = keep
        self._warn = warn
        self.folder = GenerationFolder(backend, writer.recipe)
        self._notice = TemporaryMarker(backend, backend.place, writer.recipe.split)
        self.writes = WriteStats()
        self.write_retries = 0

    def claim(self, stack: ExitStack) -> Manifest | None:
        """Return the manifest of a dataset to reuse, which is then held until the stack closes."""
        notice = self._notice
        manifest = self.folder.claim(expected_bytes(self._writer))
        if not manifest:
            notice.withdraw()  # A run that was killed may have left one.
            if not self._keep:
                notice.post()
            return None
        notice.hold(stack)
        try:
            if self._keep:
                notice.keep()
        except DlioError as error:
            self._warn(f"The run that made the dataset in {self._backend.place} will remove it, since this one {error}")
        return manifest

    def write(self, settings: LoaderSettings, progress: Progress, trace: "Trace | None") -> Manifest:
        """Write the files, wait until they are durable, and write the manifest. Every rank calls this."""
        backend = self._backend
        cluster = self._cluster
        if cluster.rank and not self.folder.is_marked_here():
            raise DlioError(
                f"{backend.place} on {cluster.hosts[cluster.rank]} is not the folder that rank 0 sees. "
                f"{backend.sharing_advice}"
            )
        paths = paths_of(backend, self._writer.recipe)
        writer_class = StoresWriter if format_named(self._writer.recipe.format).arrange else DatasetWriter
        options = WriteOptions(bandwidth_limit=settings.storage.write_bandwidth_limit or 0)
        with closing(backend.write_engine(options, trace)) as engine:
            writer = writer_class(paths, self._writer, engine, settings, cluster)
            writer.write(progress)
            cluster.sync()  # A host's flush has to follow the writes of all its ranks.
            if cluster.is_host_leader:
                engine.flush(backend.place)
        self.writes = engine.stats
        self.write_retries = engine.retries
        file_bytes = writer.file_bytes()
        return cluster.first(lambda: self.folder.finish(file_bytes))

    def remove_unless_kept(self) -> None:
        if self._keep or not self.folder.ours:
            return
        if reader := self._notice.withdraw():
            self._warn(f"The dataset in {self._backend.place} is kept, despite dataset.keep_files=false: {reader}.")
        else:
            self.folder.remove()


@contextmanager
def generated(
    settings: LoaderSettings,
    cluster: Cluster,
    progress: Progress,
    *,
    keep: bool,
    warn: Callable[[str], None] = log.warning,
    trace: "Trace | None" = None,
) -> Iterator[Generated]:
    """Make a dataset, or reuse a whole one. Every rank calls this.

    Unless `keep`, what was made is removed on the way out. If another run needs it by then, it stays, and `warn` is
    told so on rank 0.
    """
    recipe = Recipe.of(settings.dataset, settings.train.seed)
    writer = writer_for(recipe)
    files = recipe.num_files_train
    place = shared_place(settings, cluster)
    place = open_backend(place, settings.storage).normalised(place)
    start = time.perf_counter()
    with ExitStack() as stack:
        backend = stack.enter_context(closing(open_backend(place, settings.storage)))
        generation = _Generation(backend, writer, cluster, keep=keep, warn=warn)
        stack.callback(generation.folder.release)
        try:
            with cluster.together():  # No rank may still be at work when the files are removed.
                manifest = cluster.first(lambda: generation.claim(stack))
                reused = manifest is not None
                if manifest and format_named(recipe.format).arrange:
                    generated_files(backend, manifest, files, cluster)
                elif manifest:
                    check_files(backend, manifest, files, cluster)
                else:
                    manifest = generation.write(settings, progress, trace)
                size = int(manifest.sizes(files).sum())
                seconds = None if reused else time.perf_counter() - start
                retries = sum(cluster.gather(generation.write_retries + backend.retries))
                writes = cluster.gather(generation.writes)
                made = Generated(place, files, recipe.samples, size, reused, seconds, retries, writes)
                if cluster.rank == 0:
                    _log_outcome(made, recipe)
                yield made
        except BaseException:
            try:
                generation.remove_unless_kept()
            except DlioError as error:  # The ranks have agreed on the first failure, which is the one to raise.
                log.warning("%s", error)
            raise
        generation.remove_unless_kept()
