"""A whole run: its phases in order, and then its result.

This module is not called `run`, since importing it would then replace the public function `dlio.run`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlio.cluster import Cluster
from dlio.cluster.single_process import FatalHandler
from dlio.errors import UsageError
from dlio.meters.progress import Progress
from dlio.phases.base import Phase, RunContext
from dlio.phases.checkpoint.phase import CheckpointPhase
from dlio.phases.discovery import IndexedDataset
from dlio.phases.failures import run_and_report
from dlio.phases.generate import GeneratePhase
from dlio.phases.locations import store_rules, used_mounts, watching_data, with_endpoints
from dlio.phases.own_rates import OwnRates
from dlio.phases.plugin import plugin_phases
from dlio.phases.timer import Cues, Timer
from dlio.phases.train.phase import TrainPhase
from dlio.results.models.generate import Generate
from dlio.results.models.run import GenerateResult, RunResult
from dlio.results.models.system import HostMonitor
from dlio.results.output import Companions, logging_to_file, write_result
from dlio.results.system import describe_system
from dlio.storage.file_system.folders import check_writable
from dlio.workload import Workload
from dlio.workload.keys import completed
from dlio.workload.keys.profiling import disks, monitor_seconds
from dlio.workload.keys.real_model import has_worker, is_real
from dlio.workload.keys.run import following_keys
from dlio.workload.unused_keys import unused_in_any_run, unused_without_training

if TYPE_CHECKING:
    from dlio.meters.history import History


def phases_of(run: RunContext) -> list[Phase[Any]]:
    """Return every kind of work that a run may do, in order."""
    checkpoints = CheckpointPhase(run)
    phases: list[Phase[Any]] = [GeneratePhase(run), TrainPhase(run, checkpoints), checkpoints]
    if run.workload.workflow.model_load:
        from dlio.phases.model_load.phase import ModelLoadPhase

        phases.append(ModelLoadPhase(run))
    if run.workload.workflow.kv_cache:
        from dlio.phases.kv_cache.phase import KvCachePhase

        phases.append(KvCachePhase(run))
    if run.workload.workflow.replay:
        from dlio.phases.replay.phase import ReplayPhase

        phases.append(ReplayPhase(run))
    return phases + plugin_phases(run)


class Runner:
    """One run of a workload, on every rank. After `execute`, even if that raises, it may have a `result`."""

    def __init__(
        self,
        workload: Workload,
        cluster: Cluster,
        progress: Progress,
        warnings: Sequence[str] = (),
        companions: Companions | None = None,
        cues: Cues | None = None,
    ) -> None:
        """With `cues`, another process starts and stops the measured work, and it is for that to keep the result."""
        if is_real(workload):
            from dlio.phases.train.real_step import resolve_step

            workload = resolve_step(workload)
        self._run = RunContext(workload, cluster, progress)
        self._run.warnings += warnings
        self._phases = phases_of(self._run)
        self._companions = companions
        self._started = datetime.now(UTC).isoformat(timespec="seconds")
        self._cues = cues
        self._history: History | None = None
        self._monitored: HostMonitor | None = None
        self.result: RunResult | None = None
        self.written: Path | None = None

    @property
    def workload(self) -> Workload:
        """The workload, with all that the run has found so far filled in."""
        return self._run.resolved

    def _work(self) -> None:
        run = self._run
        run.system = describe_system(run.cluster, *used_mounts(run.workload))
        self.check()
        run.progress.warn(run.warnings)
        phases = [phase for phase in self._phases if phase.wanted]
        with run.stack:
            if run.workload.output.log_file and run.cluster.rank == 0:
                run.stack.enter_context(logging_to_file(run.workload.output))
            if monitor_seconds(run.workload):
                run.stack.enter_context(self._monitoring())
            self._set_timer()
            for phase in phases:
                phase.prepare()
            for phase in phases:
                phase.work()
                run.timer.end_phase()
            if self._cues and run.cluster.rank == 0:
                self._cues.note_end()

    def _set_timer(self) -> None:
        """Have the live figures begin with the measured work."""
        run = self._run
        train = run.workload.train
        run.timer = Timer(run.cluster, train.duration, train.between_epochs)
        run.timer.cues = self._cues
        if following_keys(run.workload):
            from dlio.meters.history import History
            from dlio.phases.following import following

            self._history = History()
            run.stack.enter_context(following(run, self._history))
        else:
            rates = OwnRates(run.tally, run.cluster.size)
            run.timer.on_start.append(rates.start)
            run.progress.show_rates(rates.describe)

    def _gathered(self, error: BaseException | None) -> RunResult:
        cluster = self._run.cluster
        own = (self._monitored, *(phase.stats() for phase in self._phases))
        everyones = cluster.gather_to_first(own)

        def combined() -> RunResult:
            monitors, *stats = zip(*everyones, strict=True)
            result = self._result(error, stats)
            result.monitor = list(filter(None, monitors)) or None
            return result

        result = cluster.first(combined)
        profilers = self._run.profilers
        if self._run.workload.workflow.profiling and all(cluster.gather(bool(profilers))) and profilers:
            profilers.finish(result)
        return result

    def _result(self, error: BaseException | None, stats: Sequence[Sequence[Any] | None]) -> RunResult:
        """`stats` holds, for each phase, what the ranks counted."""
        run = self._run
        result = RunResult(
            started=self._started,
            workload=with_endpoints(run.resolved).to_json(),
            ranks=run.cluster.size,
            hosts=len(set(run.cluster.hosts)),
            accelerators=run.cluster.size * run.workload.train.accelerators_per_rank,
            system=run.system,
            profile=run.profilers.section if run.profilers else None,
            warnings=list(run.warnings),
        )
        result.end_with(error)
        # The last phase reports first, so that the verdict on the training can weigh what the checkpoints cost.
        for phase, ranks in reversed(list(zip(self._phases, stats, strict=True))):
            phase.report(result, ranks)
        if self._history and run.timer.is_set:
            from dlio.results.steady import steady_section, steady_warnings

            result.steady = steady_section(self._history.until(run.timer.first_phase_seconds), run.cluster.size)
            result.warnings += [] if error else steady_warnings(result.steady)
        return result

    def check(self) -> None:
        """Refuse what cannot work, before anything is written. Every rank calls this."""
        run = self._run
        workload = run.workload
        cluster = run.cluster
        phases = [phase for phase in self._phases if phase.wanted]
        if not phases:
            raise UsageError("there is nothing to do: workflow.generate_data and workflow.train are both false.")
        cluster.first(lambda: check_writable(workload.output.folder, "output.folder"))
        if live := workload.output.live_path:
            from dlio.meters.live_file import check_replaceable

            cluster.first(lambda: check_replaceable(live))
        run.warnings += unused_in_any_run(workload)
        if workload.workflow.profiling:
            where = f"on rank {cluster.rank} ({cluster.hosts[cluster.rank]}), " if cluster.rank else ""
            check_writable(workload.profiling.logdir, f"{where}profiling.logdir")
        if not workload.workflow.train:
            run.warnings += unused_without_training(workload, store_rules(workload))
        for phase in phases:
            phase.check()
        cluster.sync()

    @contextmanager
    def _monitoring(self) -> Iterator[None]:
        from dlio.meters.monitor import Monitor
        from dlio.results.monitor import host_monitor

        workload = self._run.workload
        cluster = self._run.cluster
        with_workers = workload.reader.use_framework_loader or has_worker(workload)
        monitor = Monitor(cluster, monitor_seconds(workload), disks(workload), with_workers=with_workers)
        try:
            yield
        finally:
            monitor.close()
            self._monitored = host_monitor(monitor, cluster.hosts[cluster.rank])

    def _write(self) -> None:
        if self._run.cluster.rank == 0 and self.result and not self._cues:
            self.written = write_result(self._run.workload.output, self.result, self._companions)

    def _report(self, error: BaseException | None) -> None:
        with self._run.cluster.together():
            self.result = self._gathered(error)
            self._write()

    def _report_alone(self, error: BaseException) -> None:
        self.result = self._result(error, [None] * len(self._phases))
        self.result.warnings.append("A rank is stuck, so the ranks' figures could not be gathered.")
        self._write()

    def execute(self, on_fatal: FatalHandler | None = None) -> RunResult:
        """Do the run and write its result."""
        run = self._run
        folders = {key: path for phase in self._phases for key, path in phase.other_folders().items()}
        run_and_report(run.workload, run.cluster, self._work, self._report, self._report_alone, on_fatal, folders)
        assert self.result
        return self.result

    def measure(self, found: IndexedDataset) -> RunResult:
        """Only train, on a dataset that is indexed already, and write no result. The caller guards the cluster."""
        run = self._run
        training = TrainPhase(run, CheckpointPhase(run), found)
        self._phases = [training]
        with run.stack:
            follow_trial(run)
            training.work()
        return self._gathered(None)


def follow_trial(run: RunContext) -> None:
    """Give one trial of a search a live file of its own, if `output.live` asks for one. Every rank calls this."""
    if run.workload.output.live:
        from dlio.meters.history import History
        from dlio.phases.following import following

        run.stack.enter_context(following(run, History()))


def generate(
    workload: Workload, cluster: Cluster, progress: Progress, on_fatal: FatalHandler | None = None
) -> GenerateResult:
    """Only generate a workload's dataset, or the model of one that only loads. Keep it, and write no result."""
    workflow = workload.workflow
    if workflow.kv_cache and not (workflow.train or workflow.model_load):
        raise UsageError("a KV cache has nothing to generate: its run writes the blocks. Use `dlio run`.")
    if workflow.replay and not (workflow.train or workflow.model_load):
        raise UsageError("a replay has nothing to generate: each run makes its own files. Use `dlio replay`.")
    only_loads = workflow.model_load and not workflow.train
    keys = {
        "workflow.train": False,
        "workflow.generate_data": not only_loads,
        "workflow.model_load": only_loads,
        "workflow.kv_cache": False,
        "workflow.replay": False,
    }
    run = RunContext(completed(workload, keys), cluster, progress)
    run.warnings += workload.dialect_warnings
    watching = watching_data(workload, cluster, "model_load.folder" if only_loads else "dataset.data_folder")
    section: Generate | None
    with cluster.guarded(workload.storage.stall_timeout, on_fatal), watching:
        with run.stack:
            if only_loads:
                from dlio.phases.model_load.phase import ModelLoadPhase

                section = ModelLoadPhase(run).only_generate()
            else:
                phase = GeneratePhase(run)
                phase.check()
                phase.work()
                section = phase.section
        profile = run.profilers.finish_trace(run.warnings) if run.profilers else None
    return GenerateResult(generate=section, profile=profile, warnings=run.warnings)
