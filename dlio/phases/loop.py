"""The loop."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from dlio.cluster import Cluster
from dlio.compute import Step
from dlio.errors import PeerRankError
from dlio.meters.contention import CoreUse
from dlio.meters.network import counting_network, sends_between_hosts
from dlio.meters.progress import Progress, log
from dlio.meters.stats import EpochStats, cpu_seconds, device_bytes_read
from dlio.meters.timeline import TimelineRecorder
from dlio.phases.checkpoint.schedule import due_steps
from dlio.phases.discovery import Discovered
from dlio.pipeline.epoch import Epoch
from dlio.pipeline.pipeline import Pipeline
from dlio.pipeline.read_ahead import loader_queue_steps
from dlio.units import format_seconds
from dlio.workload import Workload
from dlio.workload.evaluation import evaluated_epochs

if TYPE_CHECKING:
    from dlio.compute.profiler import StepProfiler
    from dlio.compute.real import RealStep
    from dlio.compute.staging import StagedEpoch
    from dlio.meters.trace import Trace
    from dlio.phases.checkpoint.checkpointer import Checkpointer
    from dlio.pipeline.frameworks.epoch import FrameworkEpoch
    from dlio.pipeline.frameworks.pipeline import FrameworkPipeline

_STRETCH_SECONDS = 0.1
_ARRIVAL_SECONDS = 0.02  # between two notes of a framework's loader's progress

AnyEpoch: TypeAlias = "Epoch | FrameworkEpoch | StagedEpoch"


class Phase(NamedTuple):
    """Training or evaluation: where its batches come from, its step, and its epochs so far."""

    dataset: Discovered
    pipeline: "Pipeline | FrameworkPipeline"
    step: Step
    all_stats: list[EpochStats]
    real: "RealStep | None" = None  # the step again, if it is one
    profiler: "StepProfiler | None" = None  # and again, as the first epoch takes it


class Runner:
    """Trains on one rank, and counts into the phases' tallies, which a failure leaves as they stood."""

    def __init__(
        self,
        cluster: Cluster,
        progress: Progress,
        sampler: TimelineRecorder,
        trace: "Trace | None",
        checkpointer: "Checkpointer | None",
    ) -> None:
        self._cluster = cluster
        self._progress = progress
        self._trace = trace
        self._checkpointer = checkpointer
        self._sampler = sampler

    def _span(self, name: str, start: float) -> float:
        """End a span now, and return that time."""
        end = perf_counter()
        self._sampler.span(name, start, end)
        if self._trace:
            self._trace.span(name, start, end)
        return end

    def _pause(self, name: str, work: Callable[[], None], stats: EpochStats, workload: Workload) -> float:
        """Do `work` off the clock, and return how long it took. The readers go on, as a real loader's would."""
        began = stats.began
        loaded = stats.reading.loading.seconds_at(began)
        cpu = cpu_seconds()
        work()
        self._cluster.sync()
        stats.cpu_seconds -= cpu_seconds() - cpu
        stats.began = self._span(name, began)
        seconds = stats.began - began
        if stats.arrivals:
            loading = stats.arrivals.refill_seconds(
                seconds, stats.step_seconds.count, loader_queue_steps(workload.loader_settings)
            )
        else:
            loading = stats.reading.loading.seconds_at(stats.began) - loaded
        stats.off_clock_loading_seconds += loading
        return seconds

    def _steps(self, phase: Phase, number: int, epoch: AnyEpoch, stats: EpochStats) -> None:
        """Take the steps in stretches, which end at each checkpoint and often enough to notice a failure."""
        workload = phase.dataset.workload
        profiler = None if number else phase.profiler
        step = profiler or phase.step
        profiled = min(profiler.steps, epoch.steps) if profiler else None
        cluster = self._cluster
        trace = self._trace
        accelerators = workload.train.accelerators_per_rank
        trains = workload.dataset.split == "train"
        metric = workload.metric
        sync = cluster.sync if trains and cluster.size > 1 else None  # an evaluation has no gradients to reduce
        stats.count_only(metric.exclude_start_steps, -(-epoch.batches // accelerators) - metric.exclude_end_steps)
        traced = trace.steps if trace else None
        reduces = bool(phase.real and phase.real.reduces)
        stretch = partial(stats.run, epoch, accelerators, step, cluster.check, sync, reduces, perf_counter, traced)
        checkpoints = iter(due_steps(workload, number, epoch.steps) if trains else ())
        count = 0
        due = next(checkpoints, None)
        stretch_seconds = _ARRIVAL_SECONDS if stats.arrivals else _STRETCH_SECONDS
        with self._progress.task(_title(workload, number), epoch.steps, "steps") as show, ExitStack() as stack:
            begin = stack.enter_context(self._sampler.following(stats, epoch, workload, show))
            if profiler:
                stack.enter_context(closing(profiler)).start()
            ready = perf_counter()
            cluster.sync()
            stats.began = perf_counter()
            if trace:
                trace.span("sync", ready, stats.began)
            begin()
            stack.callback(self._span, "epoch" if trains else "evaluation", stats.began)
            epoch.start()
            while count < epoch.steps:
                cluster.check()
                count += stretch(min(due or epoch.steps, profiled or epoch.steps) - count, stretch_seconds)
                stats.note_arrival()
                if count == profiled and profiler:
                    self._pause("profiler", profiler.close, stats, workload)
                    profiled = None
                if count == due and self._checkpointer:
                    write = partial(self._checkpointer.write, number, count)
                    stats.checkpoint_seconds += self._pause("checkpoint", write, stats, workload)
                    due = next(checkpoints, None)
        epoch.take(cluster.check)  # there is no batch left, but there may be an error

    def _measure(self, phase: Phase, number: int, epoch: AnyEpoch) -> EpochStats:
        foreign_loader = phase.dataset.workload.reader.use_framework_loader
        stats = EpochStats(epoch.reading, epoch.samples_dropped, foreign_loader=foreign_loader)
        phase.all_stats.append(stats)
        core_use = CoreUse.now()
        device = device_bytes_read()
        cpu = cpu_seconds()
        ranks_talk = sends_between_hosts(phase.dataset.workload, self._cluster)
        counting = counting_network(epoch.reading.residency.remote, self._cluster, ranks_talk=ranks_talk)
        try:
            with counting as stats.network, self._cluster.watchdog.watching(epoch.probe):
                self._steps(phase, number, epoch, stats)
                epoch.close()  # one that was cut short is still reading ahead
        except BaseException as error:
            own = epoch.failure  # other ranks may have failed because of it, and told this one first
            self._cluster.fail(error)  # before closing, which may wait for ranks that do not know yet
            epoch.close(abort=True)
            if own and own is not error and not isinstance(own, PeerRankError):
                raise own from None
            raise
        finally:
            stats.cpu_seconds += cpu_seconds() - cpu
            stats.core_use = CoreUse.now().since(core_use)
            after = device_bytes_read()
            stats.device_bytes_read = None if device is None or after is None else after - device
        return stats

    def _epoch(self, phase: Phase) -> None:
        number = len(phase.all_stats)
        if self._trace:
            self._trace.align()  # the clocks of hosts drift apart
        with ExitStack() as stack:
            read = stack.enter_context(closing(phase.pipeline.epoch(number, self._trace)))
            epoch = stack.enter_context(closing(phase.real.staged(read))) if phase.real else read
            stats = self._measure(phase, number, epoch)
        phase.dataset.index.end_epoch(self._cluster)
        title = _title(phase.dataset.workload, number)
        if self._cluster.rank == 0:
            self._progress.tell(f"{title} took {format_seconds(stats.seconds)}.")
        log.debug("%s: %d samples, %d reads.", title, stats.samples, stats.reading.reads.count)

    def run(self, training: Phase, evaluation: Phase | None) -> None:
        workload = training.dataset.workload
        for number in range(workload.train.epochs):
            self._epoch(training)
            if evaluation and number in evaluated_epochs(workload):
                self._epoch(evaluation)


def _title(workload: Workload, number: int) -> str:
    return f"{'Epoch' if workload.dataset.split == 'train' else 'Evaluation'} {number + 1}/{workload.train.epochs}"
