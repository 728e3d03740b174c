"""A whole run: the checks, generation, discovery, training and the result."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from pathlib import Path

from dlio.atomic import write_atomically
from dlio.checkpoint import Checkpointer, check_place, check_room
from dlio.cluster import Cluster
from dlio.cluster.alone import LastWords
from dlio.dataset.discovery import Dataset, discover
from dlio.dataset.generation import Generated, generated, writer_for
from dlio.dataset.order import Keys, Share, dealt, delivered, steps_for
from dlio.dataset.resolving import check_comparable, resolve_recipe
from dlio.errors import DlioError, UsageError
from dlio.formats.recipe import Recipe
from dlio.frameworks.feed import FrameworkFeed
from dlio.frameworks.keys import check_keys, check_packages, key_warnings
from dlio.metrics.progress import Progress, log
from dlio.metrics.result import Document, Facts, build_bare_document, build_document
from dlio.metrics.tally import RankTally, peak_rss_bytes
from dlio.metrics.trace import Trace
from dlio.metrics.verdict import Means
from dlio.pipeline.feed import Feed, check_means
from dlio.runner import Runner
from dlio.storage.folders import check_writable, file_system_type, make_folder
from dlio.units import format_seconds
from dlio.workload import Workload
from dlio.workload.effects import idle_without_training, without_reading
from dlio.workload.keys.checkpoint import runs_alone
from dlio.workload.schema import completed


class Job:
    """One run of a workload, on every rank. After `execute`, even if that raises, `document` may hold a result."""

    def __init__(self, workload: Workload, cluster: Cluster, progress: Progress, warnings: Sequence[str] = ()) -> None:
        self._workload, self._cluster, self._progress = workload, cluster, progress
        self._facts = Facts(workload, cluster.hosts, datetime.now(UTC).isoformat(timespec="seconds"))
        self._facts.warnings += warnings
        self._tally = RankTally()
        self.document: Document | None = None
        self.written: Path | None = None

    def _check_before_work(self) -> None:
        workload, cluster, workflow = self._workload, self._cluster, self._workload.workflow
        if not workflow.generate_data and not workflow.train and not runs_alone(workload):
            raise UsageError("there is nothing to do: workflow.generate_data and workflow.train are both false.")
        cluster.first(lambda: check_writable(workload.output.folder, "output.folder"))
        if not workflow.train:
            if workflow.generate_data:
                self._facts.workload, warnings = _resolved_for_generating(workload)
                self._facts.warnings += warnings
            self._facts.warnings += idle_without_training(workload)
            if runs_alone(workload):
                check_place(workload, cluster)
                self._facts.warnings += check_room(workload, cluster, 0)
                cluster.sync()
            return
        if workload.reader.use_framework_loader:
            check_keys(workload)
        check_means(workload, cluster.hosts)
        where = f"on rank {cluster.rank} ({cluster.hosts[cluster.rank]}), " if cluster.rank else ""
        if workflow.checkpoint:
            check_place(workload, cluster)
        if workflow.profiling:
            check_writable(workload.profiling.logdir, f"{where}profiling.logdir")
        if workflow.generate_data:
            recipe = writer_for(Recipe.of(workload)).recipe
            files, reads = recipe.num_files_train, workload.reader.data_loader != "synthetic"
            resolved, _ = resolve_recipe(
                workload if reads else without_reading(workload)[0], recipe, cluster.size, files
            )
            check_comparable(resolved, recipe)
            if workload.reader.use_framework_loader:
                check_keys(resolved)
                check_packages(resolved)
            sizes = delivered(resolved, dealt(resolved, files, recipe.num_samples_per_file, cluster.size))
            self._check_steps(steps_for(workload, int(sizes.max())))
        cluster.sync()

    def _check_steps(self, steps: int) -> list[str]:
        """Refuse a run whose epochs of so many steps cannot work. Return warnings."""
        workload = self._workload
        if not steps:
            raise UsageError(
                "reader.drop_last leaves nothing: a rank has less than one step's samples. "
                "Use a smaller batch or more samples."
            )
        return check_room(workload, self._cluster, steps) if workload.workflow.checkpoint else []

    def _note(self, dataset: Dataset) -> None:
        facts, index, workload = self._facts, dataset.index, dataset.workload
        file_system = None if workload.reader.data_loader == "synthetic" else file_system_type(index.paths[0])
        size, facts.own_bytes = int(index.file_bytes.sum()), index.own_bytes()
        sizes = Share(index, workload, Keys.of(workload, 0, 0), 0, self._cluster.size).sizes
        facts.workload = workload
        facts.dataset = {"files": len(index.paths), "samples": index.samples, "bytes": size, "file_system": file_system}
        facts.index = {"seconds": dataset.index_seconds, "bytes_read": dataset.index_bytes_read}
        facts.warnings += dataset.warnings + self._check_steps(steps_for(workload, int(sizes.max())))
        log.debug("Indexed %d samples in %s.", index.samples, format_seconds(dataset.index_seconds or 0))

    def _feed(self, dataset: Dataset, stack: ExitStack) -> Feed | FrameworkFeed:
        facts, reader = self._facts, self._workload.reader
        if reader.use_framework_loader:
            facts.warnings += key_warnings(dataset.workload)
            return FrameworkFeed(dataset, self._cluster)
        feed = stack.enter_context(closing(Feed(dataset, self._cluster)))
        facts.means = Means(feed.sizing.decode_threads, feed.sizing.cramped)
        facts.groups, facts.readers, facts.shares_a_file = feed.groups, feed.readers, feed.shares_a_file
        if feed.shares_a_file and reader.read_threads > 1:
            facts.warnings.append(
                "reader.read_threads only decode: MPI-IO reads a shared file with one collective call at a time."
            )
        if feed.groups:
            facts.workload = completed(facts.workload, {"reader.collective_groups": len(feed.groups)})
        return feed

    def _checkpointer(self, stack: ExitStack) -> Checkpointer:
        return stack.enter_context(closing(Checkpointer(self._workload, self._cluster, self._tally, self._progress)))

    def _work(self) -> None:
        workload, cluster, facts = self._workload, self._cluster, self._facts
        workflow, keep = workload.workflow, workload.dataset.keep_files or not workload.workflow.train
        self._check_before_work()
        with ExitStack() as stack:
            made = trace = None
            if workflow.generate_data:
                made = stack.enter_context(generated(workload, cluster, self._progress, keep=keep))
                facts.generated = made._asdict()
            if not workflow.train:
                if runs_alone(workload):
                    self._checkpointer(stack).finish()
                return
            if not keep and (made is None or made.reused):
                facts.warnings.append("The dataset is kept: dataset.keep_files=false removes only what a run makes.")
            dataset = discover(workload, cluster, self._progress)
            self._note(dataset)
            if workflow.profiling:
                stamp = cluster.first(lambda: datetime.now().strftime("%Y%m%d-%H%M%S-%f"))
                path = Path(workload.profiling.logdir, stamp, f"trace-rank{cluster.rank}.json")
                trace = stack.enter_context(closing(Trace(path, cluster.rank)))
            feed = self._feed(dataset, stack)
            facts.random_seed = feed.random_seed
            checkpointer = self._checkpointer(stack) if workflow.checkpoint else None
            Runner(dataset, cluster, self._tally, self._progress, trace, checkpointer).train(feed)
            if checkpointer:
                checkpointer.finish()

    def _write(self) -> None:
        if self._cluster.rank == 0:
            folder = Path(self._workload.output.folder)
            make_folder(folder)
            write_atomically(folder / "result.json", json.dumps(self.document, indent=2) + "\n", keep_earlier=True)
            self.written = folder / "result.json"

    def _report(self, error: BaseException | None) -> None:
        self._tally.peak_rss_bytes = peak_rss_bytes()
        with self._cluster.together():
            tallies = self._cluster.gather(self._tally)
            self.document = self._cluster.first(lambda: build_document(self._facts, tallies, error))
            self._write()

    def execute(self, last_words: LastWords | None = None) -> Document:
        """Do the run and write its result, which a failure or an interrupt leaves too, unless the workload is wrong.

        With `last_words`, a failure that leaves a rank stuck ends the processes, once they are said.
        """

        def give_up(error: BaseException) -> None:
            assert last_words
            self.document = build_bare_document(self._facts, error)
            with suppress(DlioError):
                self._write()
            last_words(error)

        try:
            with self._cluster.guarded(self._workload.storage.stall_timeout, last_words and give_up):
                self._work()
        except UsageError:
            raise
        except BaseException as error:
            with suppress(DlioError):  # the first failure is the one to tell
                self._report(error)
            raise
        self._report(None)
        assert self.document is not None
        return self.document


def _resolved_for_generating(workload: Workload) -> tuple[Workload, list[str]]:
    recipe = writer_for(Recipe.of(workload)).recipe
    workload = completed(workload, {"workflow.train": False, "reader.collective_groups": None})
    return resolve_recipe(workload, recipe, 1, recipe.num_files_train)


def generate(
    workload: Workload, cluster: Cluster, progress: Progress, last_words: LastWords | None = None
) -> tuple[Generated, list[str]]:
    """Generate a workload's dataset and keep it. Return what was made, and warnings."""
    with cluster.guarded(workload.storage.stall_timeout, last_words):
        _, warnings = _resolved_for_generating(workload)
        with generated(workload, cluster, progress, keep=True) as made:
            return made, warnings
