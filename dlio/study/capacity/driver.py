"""A whole search: the checks, generation, the trials, and the answer in `capacity.json`."""

from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from dlio.atomic import write_results
from dlio.cluster import Cluster
from dlio.cluster.single_process import FatalHandler
from dlio.dataset.generation import generated
from dlio.errors import UsageError
from dlio.meters.progress import Progress
from dlio.phases.holding import discover_and_hold
from dlio.phases.places import with_endpoints
from dlio.phases.train.checks import check_before_work
from dlio.results.builder import outcome
from dlio.results.output import logging_to_file
from dlio.runner import run_and_report
from dlio.storage.file_system.folders import make_folder
from dlio.study.capacity.conclusion import UNANSWERED, conclude
from dlio.study.capacity.search import PREFETCH, THREADS, TRANSFER, Settings, search, tune
from dlio.study.capacity.trials import Document, Trials
from dlio.workload import Workload
from dlio.workload.keys import changed, value_of, with_defaults
from dlio.workload.keys.real_model import is_real

SCHEMA = 1

_NOT_IN_TRIALS = (
    "workflow.train",
    "workflow.evaluation",
    "workflow.checkpoint",
    "workflow.profiling",
    "train.epochs",
    "train.total_training_steps",
    "train.seed_change_epoch",
    "reader.read_type",
    "metric.size_rule",
    "monitor.frequency",
)


def _check_answerable(workload: Workload) -> None:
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
    keys += [TRANSFER] * (not reader.use_framework_loader or workload.dataset.format == "tfrecord")
    keys += [PREFETCH] * (workload.train.overlap and not reader.queue_bytes)
    return {key: value_of(workload, key) for key in keys}


class Search:
    """One search, on every rank. After `execute`, even if that raises, `document` may hold what was found."""

    def __init__(self, workload: Workload, cluster: Cluster, progress: Progress, *, tunes: bool) -> None:
        self._workload = workload
        self._cluster = cluster
        self._progress = progress
        self._tunes = tunes
        self._started = datetime.now(UTC).isoformat(timespec="seconds")
        self._answer = UNANSWERED
        self._warnings = list[str]()
        self._records = list[Document]()
        self._tuned: Settings | None = None
        self.document: Document | None = None
        self.written: Path | None = None

    def _prepare(self, stack: ExitStack) -> Trials:
        asked = self._workload
        cluster = self._cluster
        progress = self._progress
        _check_answerable(asked)
        if idle := changed(asked, *_NOT_IN_TRIALS):
            self._warnings.append(
                f"Trials only read and step, at their own length, so these have no effect: {', '.join(idle)}."
            )
        resting = (*_NOT_IN_TRIALS, "train.accelerators_per_rank", "reader.drop_last")
        check_before_work(with_defaults(asked, *resting), cluster)
        progress.warn(self._warnings)
        if asked.output.log_file and cluster.rank == 0:
            stack.enter_context(logging_to_file(asked))
        keep = asked.dataset.keep_files
        making = generated(asked.loader_settings, cluster, progress, keep=keep, warn=self._warnings.append)
        made = asked.workflow.generate_data and stack.enter_context(making)
        if not keep and (not made or made.reused):
            self._warnings.append("The dataset is kept: dataset.keep_files=false removes only what a search makes.")
        dataset = discover_and_hold(with_defaults(asked, "workflow.train"), cluster, stack, progress)
        self._workload = dataset.workload
        self._warnings += dataset.warnings
        progress.warn(self._warnings)
        dataset = replace(dataset, workload=with_defaults(dataset.workload, *resting), warnings=[])
        interleaves = dataset.workload.reader.access == "stream" and not asked.reader.interleave_files
        return Trials(dataset, cluster, progress, interleaves=interleaves)

    def _work(self, stack: ExitStack) -> None:
        trials = self._prepare(stack)
        self._records = trials.records
        fed, unfed = search(trials.attempt, self._workload.train.accelerators_per_rank, trials.ceiling.each)
        best, beyond = (trials.record_of(trial) if trial else None for trial in (fed, unfed))
        self._answer, warnings = conclude(best, beyond, trials.ceiling, self._cluster.size)
        self._warnings += trials.warnings + warnings
        if self._tunes and (start := fed or unfed):
            self._tuned = tune(trials.attempt, start, _tunable(self._workload))

    def _report(self, error: BaseException | None) -> None:
        cluster = self._cluster
        workload = self._workload
        tuning = [record for record in self._records if record["settings"]]
        self.document = {
            "schema": SCHEMA,
            **outcome(error),
            "started": self._started,
            "ranks": cluster.size,
            "hosts": len(set(cluster.hosts)),
            **self._answer,
            "trials": [record for record in self._records if not record["settings"]],
            "tuning": {"settings": self._tuned, "trials": tuning} if self._tunes else None,
            "warnings": self._warnings,
            "workload": with_endpoints(workload).model_dump(mode="json"),
        }
        if cluster.rank == 0:
            make_folder(workload.output.folder)
            path = Path(workload.output.folder, "capacity.json")
            write_results(path.parent, {"capacity": self.document})
            self.written = path

    def execute(self, on_fatal: FatalHandler | None = None) -> Document:
        """Search and write the result. A failure or an interrupt leaves the trials so far."""

        def work() -> None:
            with ExitStack() as stack:
                self._work(stack)

        run_and_report(self._workload, self._cluster, work, self._report, self._report, on_fatal)
        assert self.document is not None
        return self.document
