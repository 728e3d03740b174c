"""The loop: wait for batches, take a step, and account for the time. Training, evaluation and `stress` all use it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

from dlio.cluster import Cluster
from dlio.compute import Step
from dlio.errors import PeerRankError
from dlio.meters.contention import CoreUse
from dlio.meters.network import counting_network
from dlio.meters.progress import Progress
from dlio.meters.stats import EpochStats, cpu_seconds, device_bytes_read
from dlio.meters.timeline import RankTimeline, TimelineRecorder
from dlio.phases.pause import Pause
from dlio.phases.timer import Timer
from dlio.pipeline.source import BatchSource

if TYPE_CHECKING:
    from dlio.meters.trace import Trace

_TIME_IS_UP = 1e9  # No wait for data takes so many seconds.
_SHORTEST_STRETCH_SECONDS = 1e-6


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EpochOptions:
    """How the steps of one epoch are taken and counted."""

    title: str = ""
    split: str = "train"
    accelerators: int = 1  # Each takes a batch in every step.
    exclude_start_steps: int = 1
    exclude_end_steps: int = 0
    reduces: bool = False  # whether the step waits for the other ranks itself, to reduce gradients
    ranks_talk: bool = False  # whether samples or gradients cross the network, where they would pass for reads
    loader_queue_steps: int = 0  # that someone else's loader reads ahead
    stretch_seconds: float = 0.1  # The native loop returns so often, to notice a failure and to note arrivals.
    timer: Timer | None = None  # It cuts the epoch short when its time is up.


class Loop:
    """One rank's loop. Its counts stay as they stood when a failure ends it."""

    def __init__(self, cluster: Cluster, progress: Progress, timeline: RankTimeline, trace: "Trace | None") -> None:
        self._cluster = cluster
        self.progress = progress
        self._recorder = TimelineRecorder(timeline)
        self._trace = trace

    def run(
        self, source: BatchSource, step: Step, pauses: Iterable[Pause], options: EpochOptions, epochs: list[EpochStats]
    ) -> EpochStats:
        """Take an epoch's steps, and add its counts to `epochs`. The `pauses` come in the order of their steps."""
        cluster = self._cluster
        syncs = options.split == "train" and cluster.size > 1  # An evaluation has no gradients to reduce.
        timer = options.timer
        taken = 0
        with self.epoch(source, options, epochs) as stats:
            sync = partial(_sync_or_stop, cluster, timer, stats) if timer else cluster.sync
            take_steps = partial(
                stats.run,
                source,
                options.accelerators,
                step,
                cluster.check,
                sync if syncs else None,
                options.reduces,
                perf_counter,
                self._trace.steps if self._trace else None,
            )
            pending = iter(pauses)
            pause = next(pending, None)
            while taken < source.steps and not stats.stopped:
                cluster.check()
                stretch = options.stretch_seconds
                if timer:
                    stretch = min(stretch, max(timer.seconds_left, _SHORTEST_STRETCH_SECONDS))
                taken += take_steps((pause.step if pause else source.steps) - taken, stretch)
                stats.note_arrival()
                while pause and pause.step == taken:
                    self._pause(pause, stats, options)
                    pause = next(pending, None)
                if timer and not syncs:
                    stats.stopped = timer.is_up
            if taken < source.steps:
                stats.is_cut_short = True
                source.cut_short(stats.samples)
        return stats

    def _pause(self, pause: Pause, stats: EpochStats, options: EpochOptions) -> None:
        began = stats.began
        loaded = stats.reading.loading.seconds_at(began)
        cpu = cpu_seconds()
        pause.work()
        self._cluster.sync()
        stats.cpu_seconds -= cpu_seconds() - cpu
        stats.began = self._span(pause.name, began)
        seconds = stats.began - began
        if pause.name == "checkpoint":
            stats.checkpoint_seconds += seconds
        if stats.arrivals:
            loading = stats.arrivals.refill_seconds(seconds, stats.step_seconds.count, options.loader_queue_steps)
        else:
            loading = stats.reading.loading.seconds_at(stats.began) - loaded
        stats.off_clock_loading_seconds += loading

    def _span(self, name: str, start: float) -> float:
        """End a span now, and return that time."""
        end = perf_counter()
        self._recorder.span(name, start, end)
        if self._trace:
            self._trace.span(name, start, end)
        return end

    def _end(self, stats: EpochStats, name: str, start: float) -> None:
        stats.end_seconds = self._recorder.on_timeline(self._span(name, start))

    @contextmanager
    def epoch(self, source: BatchSource, options: EpochOptions, epochs: list[EpochStats]) -> Iterator[EpochStats]:
        """Start an epoch's clock and its source on all ranks at once, and close the source when the block ends."""
        cluster = self._cluster
        stats = EpochStats(source.reading, source.samples_dropped, foreign_loader=not source.shows_requests)
        own_steps = -(-source.batches // options.accelerators)
        stats.count_only(options.exclude_start_steps, own_steps - options.exclude_end_steps)
        epochs.append(stats)
        counting = counting_network(source.reading.residency.remote, cluster, ranks_talk=options.ranks_talk)
        with _host_counters(stats):
            try:
                with counting as stats.network, cluster.watchdog.watching(source.probe):
                    with self._on_the_clock(source, stats, options):
                        yield stats
                    if not stats.is_cut_short:
                        source.take(cluster.check)  # There is no batch left, but there may be an error.
                    source.close()  # One that was cut short is still reading ahead.
                    if stats.is_cut_short:  # The bytes of the reads that were under way count, so their time must.
                        stats.off_clock_loading_seconds += max(0, source.progress().read_at - stats.began)
            except BaseException as error:
                own = source.failure  # Other ranks may have failed because of it, and told this one first.
                cluster.fail(error)  # Closing may wait for ranks that do not know yet.
                source.close(abort=True)
                if own and own is not error and not isinstance(own, PeerRankError):
                    raise own from None
                raise

    @contextmanager
    def _on_the_clock(self, source: BatchSource, stats: EpochStats, options: EpochOptions) -> Iterator[None]:
        with self.progress.task(options.title, source.steps, "steps") as show, ExitStack() as stack:
            following = self._recorder.following(
                stats, source, options.split, show, foreign_loader=not source.shows_requests
            )
            begin_timeline = stack.enter_context(following)
            ready = perf_counter()
            self._cluster.sync()
            stats.began = perf_counter()
            if self._trace:
                self._trace.span("sync", ready, stats.began)
            begin_timeline()
            stack.callback(self._end, stats, "epoch" if options.split == "train" else "evaluation", stats.began)
            source.start()
            yield


def _sync_or_stop(cluster: Cluster, timer: Timer, stats: EpochStats, stall_seconds: float) -> float:
    """Sync after a step. A rank whose time is up says so in the same message, so that all stop at this step."""
    longest = cluster.sync(_TIME_IS_UP if timer.is_up else stall_seconds)
    stats.stopped = longest == _TIME_IS_UP
    return stall_seconds if stats.stopped else longest


@contextmanager
def _host_counters(stats: EpochStats) -> Iterator[None]:
    """Add what the kernel counts of this process, and of its cores, during the block."""
    core_use = CoreUse.now()
    device = device_bytes_read()
    cpu = cpu_seconds()
    try:
        yield
    finally:
        stats.cpu_seconds += cpu_seconds() - cpu
        stats.core_use = CoreUse.now().since(core_use)
        after = device_bytes_read()
        stats.device_bytes_read = None if device is None or after is None else after - device
