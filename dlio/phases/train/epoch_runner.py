"""The epochs over one split of a dataset. A run has one of these to train, and one with other settings to evaluate."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import astuple
from functools import partial
from typing import TYPE_CHECKING

from dlio.cluster import Cluster
from dlio.compute import Step
from dlio.compute.emulated import emulated_step
from dlio.dataset.order import Sampler, ShuffleSeeds
from dlio.errors import DlioError
from dlio.meters.binding import binding_warnings
from dlio.meters.folding import fold
from dlio.meters.progress import log
from dlio.meters.stats import EpochStats, JointStats, RankStats
from dlio.meters.tally import Totals
from dlio.phases.base import RunContext
from dlio.phases.discovery import IndexedDataset
from dlio.phases.locations import data_backend
from dlio.phases.pause import Pause
from dlio.phases.train.checks import steps_of_epoch
from dlio.phases.train.loop import EpochOptions, Loop
from dlio.pipeline.frameworks.checks import key_warnings
from dlio.pipeline.pipeline import Pipeline
from dlio.pipeline.read_ahead import loader_queue_steps
from dlio.pipeline.source import BatchSource
from dlio.results.io import io_section
from dlio.results.models.io import DatasetSize, Indexing, Io, PassedOver
from dlio.results.outages import find_outages
from dlio.results.steps import StepFigures, add_skipped_files, step_figures
from dlio.results.time_breakdown import RankTimes, TimeBreakdown
from dlio.units import format_seconds
from dlio.workload import Workload
from dlio.workload.keys import completed

if TYPE_CHECKING:
    from dlio.compute.profiler import StepProfiler
    from dlio.compute.real import ModelSession, RealStep
    from dlio.pipeline.frameworks.pipeline import FrameworkPipeline

_ARRIVAL_SECONDS = 0.02  # The progress of a framework's loader is noted so often.


def _refuse_all_skipped(stats: EpochStats, cluster: Cluster) -> None:
    """Raise if no rank took a sample in an epoch, because all were damaged. Every rank calls this."""
    if not cluster.sync(stats.samples) and (reasons := stats.reading.skipped.first):
        raise DlioError(f"every sample is damaged. The first: {next(iter(reasons.values()))}")


def _totals(source: BatchSource, epochs: list[EpochStats], place: int) -> Totals:
    """Return an epoch's running totals. The loop adds its counts to `epochs`, at that place, as it begins."""
    totals = source.requests_so_far()
    for stats in epochs[place:]:
        clock_seconds = stats.seconds + stats.off_clock_loading_seconds
        totals += Totals.of(samples=stats.samples, clock_seconds=clock_seconds, compute_seconds=stats.compute_seconds)
    return totals


class EpochRunner:
    """Every rank makes one. What it learns is kept as it goes, so that the result of a failed run has that too."""

    def __init__(self, run: RunContext, workload: Workload, epochs: list[EpochStats]) -> None:
        self._run = run
        self.workload = workload
        self.epochs = epochs
        self.warnings: list[str] = []
        self.size: DatasetSize | None = None
        self.indexing = Indexing()
        self.steps = 0  # of an epoch
        self.random_seed: int | None = None
        self.own_pipeline: Pipeline | None = None  # None if a framework's loader reads
        self.real_step: RealStep | None = None
        self._taken = 0  # epochs
        self._skipped_files: list[str] = []
        self._sample_bytes = 0.0  # that the mean sample takes on the storage

    def open(self, found: IndexedDataset, model: "ModelSession | None") -> None:
        """Get ready to take steps on a dataset."""
        cluster = self._run.cluster
        self.index = found.index
        self._note_dataset(found)
        settings = found.workload.loader_settings
        sizes = Sampler(found.index, settings, ShuffleSeeds.of(settings, 0, 0), 0, cluster.size).sizes
        self.steps = steps_of_epoch(settings, sizes)
        self.warnings += binding_warnings(settings, cluster)
        self._pipeline = self._open_pipeline(found)
        self.random_seed = self._pipeline.random_seed
        self.real_step = model.step_for(settings) if model else None
        self._step: Step = self.real_step or emulated_step(settings, cluster.rank, cluster.check)

    def _note_dataset(self, found: IndexedDataset) -> None:
        index = found.index
        reads = found.workload.reader.data_loader != "synthetic"
        file_system = data_backend(found.workload).kind(index.paths[0]) if reads else None
        self.workload = found.workload
        self.size = DatasetSize(
            files=len(index.paths),
            samples=index.samples,
            bytes=int(index.file_bytes.sum()),
            file_system=file_system,
            passed_over=PassedOver(**found.account.passed_over._asdict()),
        )
        self.indexing = Indexing(
            seconds=found.index_seconds, bytes_read=found.index_bytes_read, retries=found.index_retries
        )
        self._sample_bytes = index.own_bytes_of_all_keys()
        self._skipped_files = index.skipped_files()
        self.warnings += found.warnings
        log.debug("Indexed %d samples in %s.", index.samples, format_seconds(found.index_seconds or 0))

    def _open_pipeline(self, found: IndexedDataset) -> "Pipeline | FrameworkPipeline":
        reader = self.workload.reader
        if reader.use_framework_loader:
            from dlio.pipeline.frameworks.pipeline import FrameworkPipeline

            self.warnings += key_warnings(self.workload.loader_settings)
            return FrameworkPipeline(found.dataset, self._run.cluster)
        pipeline = self._run.stack.enter_context(closing(Pipeline(found.dataset, self._run.cluster)))
        self.own_pipeline = pipeline
        if pipeline.shares_a_file and reader.read_threads > 1:
            self.warnings.append(
                "reader.read_threads only decode: MPI-IO reads a shared file with one collective call at a time."
            )
        if pipeline.groups:
            self.workload = completed(self.workload, {"reader.collective_groups": len(pipeline.groups)})
        return pipeline

    def _options(self, number: int) -> EpochOptions:
        workload = self.workload
        split = workload.dataset.role
        sends = workload.reader.file_access == "collective" or workload.storage.engine == "mpiio" or self.real_step
        timer = self._run.timer
        of_all = "" if timer.is_set else f"/{workload.train.epochs}"
        return EpochOptions(
            title=f"{'Epoch' if split == 'train' else 'Evaluation'} {number + 1}{of_all}",
            timer=timer if timer.is_set and split == "train" else None,
            split=split,
            accelerators=workload.train.accelerators_per_rank,
            exclude_start_steps=workload.metric.exclude_start_steps,
            exclude_end_steps=workload.metric.exclude_end_steps,
            reduces=bool(self.real_step and self.real_step.reduces),
            ranks_talk=bool(sends) and len(set(self._run.cluster.hosts)) > 1,
            loader_queue_steps=loader_queue_steps(workload.loader_settings),
            stretch_seconds=EpochOptions.stretch_seconds if self.own_pipeline else _ARRIVAL_SECONDS,
        )

    def epoch(
        self,
        loop: Loop,
        pauses_for: Callable[[int, int], Iterable[Pause]] | None = None,
        profiler: "StepProfiler | None" = None,
    ) -> EpochStats:
        """Take the next epoch. `pauses_for` is given its number and its steps. A `profiler` records its first steps."""
        run = self._run
        number = self._taken
        self._taken += 1
        options = self._options(number)
        trace = run.trace()
        if trace:
            trace.align()  # The clocks of hosts drift apart.
        with ExitStack() as stack:
            source: BatchSource = stack.enter_context(closing(self._pipeline.epoch(number, trace)))
            if self.real_step:
                source = stack.enter_context(closing(self.real_step.staged(source)))
            pauses = pauses_for(number, source.steps) if pauses_for else ()
            if profiler:
                stack.enter_context(closing(profiler)).start()
                end = Pause(min(profiler.steps, source.steps), "profiler", profiler.close)
                pauses = heapq.merge([end], pauses, key=lambda pause: pause.step)
            run.timer.start()
            probe = partial(_totals, source, self.epochs, len(self.epochs))
            with run.tally.counting(probe, beside=options.split != "train"):
                stats = loop.run(source, profiler or self._step, pauses, options, self.epochs)
        if self.workload.reader.on_error == "skip":
            _refuse_all_skipped(stats, run.cluster)
        for index in self.index.key_indexes():
            index.end_epoch(run.cluster)
        if run.cluster.rank == 0:
            loop.progress.tell(f"{options.title} took {format_seconds(stats.seconds)}.")
        log.debug("%s: %d samples, %d reads.", options.title, stats.samples, stats.reading.reads.count)
        if run.timer.is_long(self.workload.train.epochs) and not stats.is_cut_short:
            self._fold(stats)
        return stats

    def _fold(self, stats: EpochStats) -> None:
        """Work out with the other ranks what needs them all, and merge the epoch with earlier ones if that is due."""
        from dlio.meters.merging import merged_epochs

        own = (RankTimes.of(stats), stats.step_seconds.count, stats.reading.active_seconds)
        times, steps, active_seconds = zip(*self._run.cluster.gather(own), strict=True)
        overlap = self.workload.train.overlap or self.workload.reader.use_framework_loader
        account = TimeBreakdown.of_epoch(times, overlap=overlap)
        stats.joint = JointStats(astuple(account), max(steps), max(active_seconds))
        fold(self.epochs, merged_epochs)

    def figures(self, ranks: Sequence[RankStats]) -> tuple[StepFigures, Io]:
        """Return the figures of the steps and of the reading, over the epochs that every rank began."""
        workload = self.workload
        split = workload.dataset.role
        counted = not workload.reader.use_framework_loader
        epochs = list(zip(*(rank.epochs if split == "train" else rank.evaluations for rank in ranks), strict=False))
        drain = max(rank.checkpointing.drain_seconds or 0 for rank in ranks) if split == "train" else 0
        steps = step_figures(epochs, overlap=workload.train.overlap, counted=counted, drain_seconds=drain)
        add_skipped_files(steps.train, self._skipped_files)
        file_system = self.size.file_system if self.size else None
        io = io_section(
            epochs,
            steps.time.moving_seconds,
            file_system,
            self._sample_bytes,
            direct=workload.reader.odirect,
            counted=counted,
        )
        steps.train.outages = find_outages([rank.timeline for rank in ranks], split, io, steps.train)
        return steps, io
