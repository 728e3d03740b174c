"""A whole search: the checks, generation, the trials, and the answer in `capacity.json`."""

from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from dlio.cluster import Cluster
from dlio.cluster.single_process import FatalHandler
from dlio.dataset.generation import generated
from dlio.errors import UsageError
from dlio.meters.progress import Progress
from dlio.phases.dataset_lease import discover_and_hold
from dlio.phases.failures import run_and_report
from dlio.phases.locations import used_mounts, with_endpoints
from dlio.results.models.capacity import CapacityResult, Settings, TrialResult, Tuning
from dlio.results.output import logging_to_file
from dlio.results.system import describe_system
from dlio.runner import Runner
from dlio.study.capacity.conclusion import conclude
from dlio.study.capacity.output import write_capacity
from dlio.study.capacity.search import search
from dlio.study.capacity.trials import TrialRunner
from dlio.study.capacity.tuning import PREFETCH, THREADS, TRANSFER, tune
from dlio.workload import Workload
from dlio.workload.keys import changed, value_of, with_defaults
from dlio.workload.keys.real_model import is_real

_NOT_IN_TRIALS = (
    "workflow.train",
    "workflow.evaluation",
    "workflow.checkpoint",
    "workflow.profiling",
    "train.epochs",
    "train.duration",
    "train.between_epochs",
    "train.total_training_steps",
    "train.seed_change_epoch",
    "reader.read_type",
    "metric.size_rule",
    "monitor.frequency",
    "monitor.prometheus_port",
    "phases",
)
_SET_BY_TRIALS = (*_NOT_IN_TRIALS, "train.accelerators_per_rank", "reader.drop_last")


def _check_answerable(workload: Workload) -> None:
    if workload.workflow.replay:
        raise UsageError(
            "capacity has no accelerators to add to a replay. Use `dlio sweep` with replay.speed as a variable, or "
            "make a workload with `dlio imitate`."
        )
    if workload.workflow.model_load and not workload.workflow.train:
        raise UsageError(
            "capacity has no target to search for in the loading of a model. "
            "To see how its time grows with the ranks, use `dlio sweep` with launch.ranks as a variable."
        )
    if is_real(workload):
        raise UsageError(
            "capacity emulates its accelerators, and train.compute is model. "
            "`dlio calibrate` times that step, and writes a workload that emulates it."
        )
    if not workload.train.computation_time:
        raise UsageError(
            "train.computation_time is 0, and no storage can keep up with a step that takes no time. "
            "Set it to the seconds of a step, or name a preset from `dlio workloads`."
        )
    if workload.reader.data_loader == "synthetic":
        raise UsageError("reader.data_loader=synthetic reads nothing, so there is no storage to test. Leave it unset.")


def _tunable(workload: Workload) -> Settings:
    """Return the workload's values of those keys that tuning tries and that have an effect."""
    reader = workload.reader
    keys = [THREADS]
    if not reader.use_framework_loader or workload.dataset.format == "tfrecord":
        keys.append(TRANSFER)
    if workload.train.overlap and not reader.queue_bytes:
        keys.append(PREFETCH)
    return {key: value_of(workload, key) for key in keys}


class CapacitySearch:
    """One search, on every rank. After `execute`, even if that raises, it may have a `result`."""

    def __init__(self, workload: Workload, cluster: Cluster, progress: Progress, *, tunes: bool) -> None:
        self._workload = workload
        self._cluster = cluster
        self._progress = progress
        self._tunes = tunes
        self._so_far = CapacityResult(
            started=datetime.now(UTC).isoformat(timespec="seconds"), ranks=cluster.size, hosts=len(set(cluster.hosts))
        )
        self._trials: list[TrialResult] = []
        self._tuned: Settings | None = None
        self.result: CapacityResult | None = None
        self.written: Path | None = None

    def _check(self) -> None:
        workload = self._workload
        _check_answerable(workload)
        if unused := changed(workload, *_NOT_IN_TRIALS):
            self._so_far.warnings.append(
                f"Trials only read and step, at their own length, so these have no effect: {', '.join(unused)}."
            )
        Runner(with_defaults(workload, *_SET_BY_TRIALS), self._cluster, self._progress).check()
        self._progress.warn(self._so_far.warnings)

    def _generate(self, stack: ExitStack) -> None:
        workload = self._workload
        warn = self._so_far.warnings.append
        keep = workload.dataset.keep_files
        made_here = False
        if workload.workflow.generate_data:
            making = generated(workload.loader_settings, self._cluster, self._progress, keep=keep, warn=warn)
            made_here = not stack.enter_context(making).reused
        if not keep and not made_here:
            warn("The dataset is kept: dataset.keep_files=false removes only what a search makes.")

    def _open_trials(self, stack: ExitStack) -> TrialRunner:
        asked = self._workload
        dataset = discover_and_hold(with_defaults(asked, "workflow.train"), self._cluster, stack, self._progress)
        self._workload = dataset.workload
        self._so_far.warnings += dataset.warnings
        self._progress.warn(self._so_far.warnings)
        dataset = replace(dataset, workload=with_defaults(dataset.workload, *_SET_BY_TRIALS), warnings=[])
        self._so_far.system = describe_system(self._cluster, *used_mounts(dataset.workload))
        file_per_thread = dataset.workload.reader.access == "stream" and not asked.reader.interleave_files
        return TrialRunner(dataset, self._cluster, self._progress, file_per_thread=file_per_thread)

    def _search(self, runner: TrialRunner) -> None:
        self._trials = runner.results
        fed, unfed = search(runner.attempt, self._workload.train.accelerators_per_rank, runner.ceiling.per_rank)
        self._so_far.warnings += runner.warnings
        conclude(self._so_far, runner.result_of(fed), runner.result_of(unfed), runner.ceiling)
        if self._tunes and (start := fed or unfed):
            self._tuned = tune(runner.attempt, start, _tunable(self._workload))

    def _work(self) -> None:
        self._check()
        output = self._workload.output
        with ExitStack() as stack:
            if output.log_file and self._cluster.rank == 0:
                stack.enter_context(logging_to_file(output))
            self._generate(stack)
            self._search(self._open_trials(stack))

    def _report(self, error: BaseException | None) -> None:
        result = self._so_far
        result.end_with(error)
        result.trials = [trial for trial in self._trials if not trial.settings]
        if self._tunes:
            result.tuning = Tuning(settings=self._tuned, trials=[trial for trial in self._trials if trial.settings])
        result.workload = with_endpoints(self._workload).to_json()
        self.result = result
        if self._cluster.rank == 0:
            self.written = write_capacity(self._workload.output.folder, result)

    def execute(self, on_fatal: FatalHandler | None = None) -> CapacityResult:
        """Search and write the result. A failure or an interrupt leaves the trials so far."""
        run_and_report(self._workload, self._cluster, self._work, self._report, self._report, on_fatal, {})
        assert self.result
        return self.result
