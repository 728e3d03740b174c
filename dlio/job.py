"""A whole run: generation, discovery, training and the result."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from dlio.checks import check_before_work, check_steps, resolved_for_generating
from dlio.cluster import Cluster
from dlio.cluster.alone import LastWords
from dlio.compute import make_step
from dlio.dataset.discovery import Dataset
from dlio.dataset.generation import generated
from dlio.dataset.holding import discover_and_hold
from dlio.dataset.order import Keys, Share
from dlio.errors import DlioError, UsageError
from dlio.frameworks.keys import key_warnings
from dlio.metrics.binding import binding_warnings
from dlio.metrics.mlperf import size_rule, too_small
from dlio.metrics.output import logging_to_file, write_result
from dlio.metrics.progress import Progress, log
from dlio.metrics.result import Document, Facts, build_bare_document, build_document
from dlio.metrics.system import each_host, system_of
from dlio.metrics.tally import RankTally, peak_rss_bytes
from dlio.metrics.timeline import Sampler
from dlio.metrics.verdict_data import ReaderLimits
from dlio.pipeline.feed import Feed
from dlio.runner import Phase, Runner
from dlio.storage.folders import file_system_type
from dlio.storage.mount_watch import watching_mounts
from dlio.storage.store import with_endpoints
from dlio.units import format_seconds
from dlio.workload import Workload
from dlio.workload.keys.checkpoint import runs_alone
from dlio.workload.keys.network import is_real
from dlio.workload.keys.profiling import monitor_seconds, wants
from dlio.workload.phases import datasets_of, evaluated_epochs, evaluating, for_evaluation, of_evaluation
from dlio.workload.schema import completed

# These, like a format, are imported only by a run that uses them, since start-up is timed too.
if TYPE_CHECKING:
    from dlio.checkpoint.checkpointer import Checkpointer
    from dlio.compute.real import Model
    from dlio.frameworks.feed import FrameworkFeed
    from dlio.metrics.profilers.session import Profilers
    from dlio.metrics.profilers.trace import Trace


class Job:
    """One run of a workload, on every rank. After `execute`, even if that raises, `document` may hold a result."""

    def __init__(self, workload: Workload, cluster: Cluster, progress: Progress, warnings: Sequence[str] = ()) -> None:
        self._workload = workload
        self._cluster = cluster
        self._progress = progress
        self._facts = Facts(workload, cluster.hosts, datetime.now(UTC).isoformat(timespec="seconds"))
        self._facts.warnings += warnings
        self._tally = RankTally()
        self._evaluation_tally = RankTally()
        self._model: Model | None = None
        self._profilers: Profilers | None = None
        self.document: Document | None = None
        self.written: Path | None = None

    def _note(self, dataset: Dataset, facts: Facts) -> None:
        index = dataset.index
        workload = dataset.workload
        file_system = None if workload.reader.data_loader == "synthetic" else file_system_type(index.paths[0])
        size = int(index.file_bytes.sum())
        facts.own_bytes = index.own_bytes()
        sizes = Share(index, workload, Keys.of(workload, 0, 0), 0, self._cluster.size).sizes
        facts.workload = workload
        facts.dataset = {"files": len(index.paths), "samples": index.samples, "bytes": size, "file_system": file_system}
        facts.index = {"seconds": dataset.index_seconds, "bytes_read": dataset.index_bytes_read}
        facts.index["retries"] = dataset.index_retries
        facts.warnings += dataset.warnings + check_steps(workload, self._cluster, sizes)
        log.debug("Indexed %d samples in %s.", index.samples, format_seconds(dataset.index_seconds or 0))

    def _feed(self, dataset: Dataset, facts: Facts, stack: ExitStack) -> "Feed | FrameworkFeed":
        reader = self._workload.reader
        facts.warnings += binding_warnings(self._workload, self._cluster)
        if reader.use_framework_loader:
            from dlio.frameworks.feed import FrameworkFeed

            facts.warnings += key_warnings(dataset.workload)
            return FrameworkFeed(dataset, self._cluster)
        feed = stack.enter_context(closing(Feed(dataset, self._cluster)))
        facts.reader_limits = ReaderLimits(feed.sizing.decode_threads, feed.sizing.cramped)
        facts.groups = feed.groups
        facts.readers = feed.readers
        facts.shares_a_file = feed.shares_a_file
        if feed.shares_a_file and reader.read_threads > 1:
            facts.warnings.append(
                "reader.read_threads only decode: MPI-IO reads a shared file with one collective call at a time."
            )
        if feed.groups:
            facts.workload = completed(facts.workload, {"reader.collective_groups": len(feed.groups)})
        return feed

    def _phase(self, dataset: Dataset, facts: Facts, tally: RankTally, stack: ExitStack) -> Phase:
        self._note(dataset, facts)
        feed = self._feed(dataset, facts, stack)
        facts.random_seed = feed.random_seed
        real = self._model.step_for(dataset.workload) if self._model else None
        step = real or make_step(dataset.workload, self._cluster.rank, self._cluster.check)
        return Phase(dataset, feed, step, tally.epochs, real)

    def _profile(self, stack: ExitStack) -> "Trace | None":
        if not self._workload.workflow.profiling:
            return None
        from dlio.metrics.profilers.session import Profilers

        self._profilers = Profilers(self._workload, self._cluster)
        self._facts.profile = self._profilers.section
        return stack.enter_context(closing(self._profilers.trace))

    def _checkpointer(self, trace: "Trace | None", stack: ExitStack) -> "Checkpointer":
        from dlio.checkpoint.checkpointer import Checkpointer

        checkpointer = Checkpointer(self._workload, self._cluster, self._tally, self._progress, trace)
        return stack.enter_context(closing(checkpointer))

    def _train(self, dataset: Dataset, stack: ExitStack) -> None:
        workload = self._workload
        cluster = self._cluster
        facts = self._facts
        training = self._phase(dataset, facts, self._tally, stack)
        evaluation = None
        if workload.metric.size_rule:
            index = training.dataset.index
            memory = sum(host["memory_bytes"] for host in each_host(facts.system))
            facts.size_rule = size_rule(facts.workload, cluster.size, memory, index.samples, len(index.paths))
            facts.warnings += too_small(facts.size_rule, index.samples)
        if evaluated_epochs(workload):
            own = Facts(for_evaluation(workload), facts.hosts, facts.started)
            with evaluating():
                valid = discover_and_hold(own.workload, cluster, stack, self._progress)
                evaluation = self._phase(valid, own, self._evaluation_tally, stack)
            facts.evaluation = own
            facts.warnings = facts.warnings + of_evaluation(own.warnings, facts.warnings)
        trace = self._profile(stack)
        checkpointer = self._checkpointer(trace, stack) if workload.workflow.checkpoint else None
        if profilers := self._profilers:
            evaluation_files = len(evaluation.dataset.index.paths) if evaluation else 0
            facts.warnings += profilers.watch_reads(dataset.workload, dataset.index.paths, evaluation_files)
            if training.real and wants(workload, "tensorboard"):
                training = training._replace(profiler=training.real.profiler(profilers.folder, facts.warnings))
        self._progress.warn(facts.warnings)
        Runner(cluster, self._progress, Sampler(self._tally.timeline), trace, checkpointer).run(training, evaluation)
        if checkpointer:
            checkpointer.finish()
        if self._model:
            self._model.finish()

    def _work(self) -> None:
        if is_real(self._workload):
            from dlio.compute.choosing import resolve_step

            self._workload = resolve_step(self._workload)
            self._facts.workload = self._workload
        workload = self._workload
        cluster = self._cluster
        facts = self._facts
        workflow = workload.workflow
        keep = workload.dataset.keep_files or not workload.workflow.train
        facts.system = system_of(workload, cluster)
        facts.workload, warnings = check_before_work(workload, cluster)
        facts.warnings += warnings
        self._progress.warn(facts.warnings)
        with ExitStack() as stack:
            if workload.output.log_file and cluster.rank == 0:
                stack.enter_context(logging_to_file(workload))
            if monitor_seconds(workload):
                from dlio.metrics.monitor import monitoring

                stack.enter_context(monitoring(workload, cluster, self._tally))
            if is_real(workload):  # before the dataset, which may take hours, since a GPU may be missing
                from dlio.compute.real import Model

                self._model = stack.enter_context(closing(Model(workload, cluster)))
                self._tally.model = self._model.tally
            if workflow.generate_data:
                facts.generated = _generate_all(
                    workload, cluster, self._progress, stack, lambda text: facts.warnings.append(text), keep=keep
                )
            if not keep and (not facts.generated or facts.generated["reused"]):
                facts.warnings.append("The dataset is kept: dataset.keep_files=false removes only what a run makes.")
            if workflow.train:
                self._train(discover_and_hold(workload, cluster, stack, self._progress), stack)
            elif runs_alone(workload):
                self._checkpointer(self._profile(stack), stack).finish()

    def _write(self) -> None:
        if self._cluster.rank == 0 and self.document:
            self.written = write_result(self._workload, self.document, self._cluster.hosts[0])

    def _gathered(self, error: BaseException | None) -> Document:
        self._tally.peak_rss_bytes = peak_rss_bytes()
        self._tally.checkpointing.silences = [
            (start, end) for key, start, end in self._cluster.watchdog.silences if key == "checkpoint.checkpoint_folder"
        ]
        self._facts.workload = with_endpoints(self._facts.workload)
        tallies, evaluations = zip(*self._cluster.gather((self._tally, self._evaluation_tally)), strict=True)
        document = self._cluster.first(lambda: build_document(self._facts, tallies, evaluations, error))
        if self._workload.workflow.profiling and all(self._cluster.gather(bool(self._profilers))) and self._profilers:
            self._profilers.finish(document)
        return document

    def _report(self, error: BaseException | None) -> None:
        with self._cluster.together():
            self.document = self._gathered(error)
            self._write()

    def _report_alone(self, error: BaseException) -> None:
        self._facts.workload = with_endpoints(self._facts.workload)
        self.document = build_bare_document(self._facts, error)
        self._write()

    def measure(self, dataset: Dataset) -> Document:
        """Only train, on a dataset that is indexed already, and write no result. The caller guards the cluster."""
        with ExitStack() as stack:
            self._train(dataset, stack)
        return self._gathered(None)

    def execute(self, last_words: LastWords | None = None) -> Document:
        """Do the run and write its result."""
        run_and_report(self._workload, self._cluster, self._work, self._report, self._report_alone, last_words)
        assert self.document is not None
        return self.document


def run_and_report(
    workload: Workload,
    cluster: Cluster,
    work: Callable[[], None],
    report: Callable[[BaseException | None], None],
    report_alone: Callable[[BaseException], None],
    last_words: LastWords | None,
) -> None:
    """Work and report. A failure or an interrupt is reported too, unless the workload is wrong.

    With `last_words`, a failure that leaves a rank stuck is reported alone, and ends the processes once they are said.
    """

    def give_up(error: BaseException) -> None:
        assert last_words
        with suppress(DlioError):
            report_alone(error)
        last_words(error)

    with watching_mounts(workload, cluster, ends_process=bool(last_words)):
        try:
            with cluster.guarded(workload.storage.stall_timeout, last_words and give_up):
                work()
        except UsageError:
            raise
        except BaseException as error:
            with suppress(DlioError):  # the first failure is the one to tell
                report(error)
            raise
        report(None)


def _generate_all(
    workload: Workload,
    cluster: Cluster,
    progress: Progress,
    stack: ExitStack,
    warn: Callable[[str], None],
    *,
    keep: bool,
) -> Document:
    """Return what was made to train on, and under `valid` what was made to evaluate on."""
    made = [
        stack.enter_context(generated(each, cluster, progress, keep=keep, warn=warn)) for each in datasets_of(workload)
    ]
    return made[0]._asdict() | {"valid": made[1]._asdict() if made[1:] else None}


def generate(
    workload: Workload, cluster: Cluster, progress: Progress, last_words: LastWords | None = None
) -> tuple[Document, list[str]]:
    """Generate a workload's dataset and keep it. Return what was made, and warnings."""
    watching = watching_mounts(workload, cluster, only_data=True)
    with cluster.guarded(workload.storage.stall_timeout, last_words), watching, ExitStack() as stack:
        _, warnings = resolved_for_generating(workload)
        return _generate_all(workload, cluster, progress, stack, warnings.append, keep=True), warnings
