"""A whole run: generation, discovery, training and the result."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from dlio.cluster import Cluster
from dlio.cluster.single_process import FatalHandler
from dlio.compute import make_step
from dlio.dataset.generation import Generated, generated
from dlio.dataset.order import Sampler, ShuffleSeeds
from dlio.errors import DlioError, UsageError
from dlio.meters.progress import Progress, log
from dlio.meters.stats import RankStats, peak_rss_bytes
from dlio.meters.system import describe_system, each_host
from dlio.meters.timeline import TimelineRecorder
from dlio.phases.discovery import Discovered
from dlio.phases.holding import discover_and_hold
from dlio.phases.loop import Phase, Runner
from dlio.phases.places import data_backend, described_folders, watching_all, watching_data, with_endpoints
from dlio.phases.preflight import check_before_work, check_steps, resolved_for_generating
from dlio.pipeline.frameworks.unsupported import key_warnings
from dlio.pipeline.pipeline import Pipeline
from dlio.results.binding import binding_warnings
from dlio.results.builder import Document, RunInfo, build_bare_document, build_document
from dlio.results.mlperf import size_rule, too_small
from dlio.results.output import logging_to_file, write_result
from dlio.results.verdict_io import ReaderLimits
from dlio.units import format_seconds
from dlio.workload import Workload
from dlio.workload.evaluation import datasets_of, evaluated_epochs, evaluating, for_evaluation, of_evaluation
from dlio.workload.keys import completed
from dlio.workload.keys.checkpoint import runs_alone
from dlio.workload.keys.profiling import monitor_seconds, wants
from dlio.workload.keys.real_model import is_real

# These, like a format, are imported only by a run that uses them, since start-up is timed too.
if TYPE_CHECKING:
    from dlio.compute.real import ModelSession
    from dlio.meters.trace import Trace
    from dlio.phases.checkpoint.checkpointer import Checkpointer
    from dlio.phases.profiling import Profilers
    from dlio.pipeline.frameworks.pipeline import FrameworkPipeline


class Job:
    """One run of a workload, on every rank. After `execute`, even if that raises, `document` may hold a result."""

    def __init__(self, workload: Workload, cluster: Cluster, progress: Progress, warnings: Sequence[str] = ()) -> None:
        self._workload = workload
        self._cluster = cluster
        self._progress = progress
        self._info = RunInfo(workload, cluster.hosts, datetime.now(UTC).isoformat(timespec="seconds"))
        self._info.warnings += warnings
        self._stats = RankStats()
        self._evaluation_stats = RankStats()
        self._model: ModelSession | None = None
        self._profilers: Profilers | None = None
        self.document: Document | None = None
        self.written: Path | None = None

    def _note(self, dataset: Discovered, info: RunInfo) -> None:
        index = dataset.index
        workload = dataset.workload
        file_system = (
            None if workload.reader.data_loader == "synthetic" else data_backend(workload).kind(index.paths[0])
        )
        size = int(index.file_bytes.sum())
        info.own_bytes = index.own_bytes()
        sizes = Sampler(
            index, workload.loader_settings, ShuffleSeeds.of(workload.loader_settings, 0, 0), 0, self._cluster.size
        ).sizes
        info.workload = workload
        info.dataset = {"files": len(index.paths), "samples": index.samples, "bytes": size, "file_system": file_system}
        info.index = {"seconds": dataset.index_seconds, "bytes_read": dataset.index_bytes_read}
        info.index["retries"] = dataset.index_retries
        info.warnings += dataset.warnings + check_steps(workload, self._cluster, sizes)
        log.debug("Indexed %d samples in %s.", index.samples, format_seconds(dataset.index_seconds or 0))

    def _pipeline(self, dataset: Discovered, info: RunInfo, stack: ExitStack) -> "Pipeline | FrameworkPipeline":
        reader = self._workload.reader
        info.warnings += binding_warnings(self._workload, self._cluster)
        if reader.use_framework_loader:
            from dlio.pipeline.frameworks.pipeline import FrameworkPipeline

            info.warnings += key_warnings(dataset.workload.loader_settings)
            return FrameworkPipeline(dataset.dataset, self._cluster)
        pipeline = stack.enter_context(closing(Pipeline(dataset.dataset, self._cluster)))
        info.reader_limits = ReaderLimits(pipeline.sizing.decode_threads, pipeline.sizing.cramped)
        info.groups = pipeline.groups
        info.readers = pipeline.readers
        info.shares_a_file = pipeline.shares_a_file
        if pipeline.shares_a_file and reader.read_threads > 1:
            info.warnings.append(
                "reader.read_threads only decode: MPI-IO reads a shared file with one collective call at a time."
            )
        if pipeline.groups:
            info.workload = completed(info.workload, {"reader.collective_groups": len(pipeline.groups)})
        return pipeline

    def _phase(self, dataset: Discovered, info: RunInfo, stats: RankStats, stack: ExitStack) -> Phase:
        self._note(dataset, info)
        pipeline = self._pipeline(dataset, info, stack)
        info.random_seed = pipeline.random_seed
        real = self._model.step_for(dataset.workload) if self._model else None
        step = real or make_step(dataset.workload.loader_settings, self._cluster.rank, self._cluster.check)
        return Phase(dataset, pipeline, step, stats.epochs, real)

    def _profile(self, stack: ExitStack) -> "Trace | None":
        if not self._workload.workflow.profiling:
            return None
        from dlio.phases.profiling import Profilers

        self._profilers = Profilers(self._workload, self._cluster)
        self._info.profile = self._profilers.section
        return stack.enter_context(closing(self._profilers.trace))

    def _checkpointer(self, trace: "Trace | None", stack: ExitStack) -> "Checkpointer":
        from dlio.phases.checkpoint.checkpointer import Checkpointer

        checkpointer = Checkpointer(self._workload, self._cluster, self._stats, self._progress, trace)
        return stack.enter_context(closing(checkpointer))

    def _train(self, dataset: Discovered, stack: ExitStack) -> None:
        workload = self._workload
        cluster = self._cluster
        info = self._info
        training = self._phase(dataset, info, self._stats, stack)
        evaluation = None
        if workload.metric.size_rule:
            index = training.dataset.index
            memory = sum(host["memory_bytes"] for host in each_host(info.system))
            info.size_rule = size_rule(info.workload, cluster.size, memory, index.samples, len(index.paths))
            info.warnings += too_small(info.size_rule, index.samples)
        if evaluated_epochs(workload):
            own = RunInfo(for_evaluation(workload), info.hosts, info.started)
            with evaluating():
                valid = discover_and_hold(own.workload, cluster, stack, self._progress)
                evaluation = self._phase(valid, own, self._evaluation_stats, stack)
            info.evaluation = own
            info.warnings = info.warnings + of_evaluation(own.warnings, info.warnings)
        trace = self._profile(stack)
        checkpointer = self._checkpointer(trace, stack) if workload.workflow.checkpoint else None
        if profilers := self._profilers:
            evaluation_files = len(evaluation.dataset.index.paths) if evaluation else 0
            info.warnings += profilers.watch_reads(dataset.workload, dataset.index.paths, evaluation_files)
            if training.real and wants(workload, "tensorboard"):
                training = training._replace(profiler=training.real.profiler(profilers.folder, info.warnings))
        self._progress.warn(info.warnings)
        Runner(cluster, self._progress, TimelineRecorder(self._stats.timeline), trace, checkpointer).run(
            training, evaluation
        )
        if checkpointer:
            checkpointer.finish()
        if self._model:
            self._model.finish()

    def _work(self) -> None:
        if is_real(self._workload):
            from dlio.compute.selection import resolve_step

            self._workload = resolve_step(self._workload)
            self._info.workload = self._workload
        workload = self._workload
        cluster = self._cluster
        info = self._info
        workflow = workload.workflow
        keep = workload.dataset.keep_files or not workload.workflow.train
        info.system = describe_system(cluster, *described_folders(workload))
        info.workload, warnings = check_before_work(workload, cluster)
        info.warnings += warnings
        self._progress.warn(info.warnings)
        with ExitStack() as stack:
            if workload.output.log_file and cluster.rank == 0:
                stack.enter_context(logging_to_file(workload))
            if monitor_seconds(workload):
                from dlio.meters.monitor import monitoring

                stack.enter_context(monitoring(workload, cluster, self._stats))
            if is_real(workload):  # before the dataset, which may take hours, since a GPU may be missing
                from dlio.compute.real import ModelSession

                self._model = stack.enter_context(closing(ModelSession(workload, cluster)))
                self._stats.model = self._model.stats
            if workflow.generate_data:
                info.generated = _generate_all(
                    workload, cluster, self._progress, stack, lambda text: info.warnings.append(text), keep=keep
                )
            if not keep and (not info.generated or info.generated["reused"]):
                info.warnings.append("The dataset is kept: dataset.keep_files=false removes only what a run makes.")
            if workflow.train:
                self._train(discover_and_hold(workload, cluster, stack, self._progress), stack)
            elif runs_alone(workload):
                self._checkpointer(self._profile(stack), stack).finish()

    def _write(self) -> None:
        if self._cluster.rank == 0 and self.document:
            self.written = write_result(self._workload, self.document, self._cluster.hosts[0])

    def _gathered(self, error: BaseException | None) -> Document:
        self._stats.peak_rss_bytes = peak_rss_bytes()
        self._stats.checkpointing.silences = [
            (start, end) for key, start, end in self._cluster.watchdog.silences if key == "checkpoint.checkpoint_folder"
        ]
        self._info.workload = with_endpoints(self._info.workload)
        all_stats, evaluations = zip(*self._cluster.gather((self._stats, self._evaluation_stats)), strict=True)
        document = self._cluster.first(lambda: build_document(self._info, all_stats, evaluations, error))
        if self._workload.workflow.profiling and all(self._cluster.gather(bool(self._profilers))) and self._profilers:
            self._profilers.finish(document)
        return document

    def _report(self, error: BaseException | None) -> None:
        with self._cluster.together():
            self.document = self._gathered(error)
            self._write()

    def _report_alone(self, error: BaseException) -> None:
        self._info.workload = with_endpoints(self._info.workload)
        self.document = build_bare_document(self._info, error)
        self._write()

    def measure(self, dataset: Discovered) -> Document:
        """Only train, on a dataset that is indexed already, and write no result. The caller guards the cluster."""
        with ExitStack() as stack:
            self._train(dataset, stack)
        return self._gathered(None)

    def execute(self, on_fatal: FatalHandler | None = None) -> Document:
        """Do the run and write its result."""
        run_and_report(self._workload, self._cluster, self._work, self._report, self._report_alone, on_fatal)
        assert self.document is not None
        return self.document


def run_and_report(
    workload: Workload,
    cluster: Cluster,
    work: Callable[[], None],
    report: Callable[[BaseException | None], None],
    report_alone: Callable[[BaseException], None],
    on_fatal: FatalHandler | None,
) -> None:
    """Work and report. A failure or an interrupt is reported too, unless the workload is wrong.

    With `on_fatal`, a failure that leaves a rank stuck is reported alone, and ends the processes once they are said.
    """

    def give_up(error: BaseException) -> None:
        assert on_fatal
        with suppress(DlioError):
            report_alone(error)
        on_fatal(error)

    with watching_all(workload, cluster, ends_process=bool(on_fatal)):
        try:
            with cluster.guarded(workload.storage.stall_timeout, on_fatal and give_up):
                work()
        except UsageError:
            raise
        except BaseException as error:
            with suppress(DlioError):  # the first failure is the one to tell
                report(error)
            raise
        report(None)


def _plain(made: Generated) -> Document:
    return {key: value for key, value in made._asdict().items() if key != "writes"}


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
        stack.enter_context(generated(each.loader_settings, cluster, progress, keep=keep, warn=warn))
        for each in datasets_of(workload)
    ]
    return _plain(made[0]) | {"valid": _plain(made[1]) if made[1:] else None}


def generate(
    workload: Workload, cluster: Cluster, progress: Progress, on_fatal: FatalHandler | None = None
) -> tuple[Document, list[str]]:
    """Generate a workload's dataset and keep it. Return what was made, and warnings."""
    watching = watching_data(workload, cluster)
    with cluster.guarded(workload.storage.stall_timeout, on_fatal), watching, ExitStack() as stack:
        _, warnings = resolved_for_generating(workload)
        return _generate_all(workload, cluster, progress, stack, warnings.append, keep=True), warnings
