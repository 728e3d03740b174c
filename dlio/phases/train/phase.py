"""The phase that trains, and evaluates after epochs."""

from collections.abc import Sequence
from contextlib import closing
from itertools import accumulate
from typing import TYPE_CHECKING

from dlio.meters.stats import RankStats, peak_rss_bytes
from dlio.phases.base import Phase, RunContext
from dlio.phases.checkpoint.phase import CheckpointPhase
from dlio.phases.dataset_lease import discover_and_hold
from dlio.phases.discovery import IndexedDataset
from dlio.phases.long_progress import progress_of_rounds
from dlio.phases.train.checks import check_counts, check_dataset_to_come, check_reading
from dlio.phases.train.epoch_runner import EpochRunner
from dlio.phases.train.loop import Loop
from dlio.results.io import collective_section
from dlio.results.mlperf import size_rule, too_small
from dlio.results.models.io import Mpiio
from dlio.results.models.run import Evaluation, EvaluationEpoch, RunResult, SizeRule
from dlio.results.models.steps import Train
from dlio.results.ranks import find_straggler, rank_figures
from dlio.results.system import each_host
from dlio.results.timeline import timeline_section
from dlio.results.verdict.evidence import Evidence, ReaderLimits
from dlio.results.verdict.judge import judge
from dlio.results.warnings import measured_warnings
from dlio.workload.evaluation import evaluated_epochs, evaluating, for_evaluation, of_evaluation
from dlio.workload.keys.profiling import wants
from dlio.workload.keys.real_model import is_real

if TYPE_CHECKING:
    from dlio.compute.profiler import StepProfiler
    from dlio.compute.real import ModelSession


class TrainPhase(Phase[RankStats]):
    """Finds the dataset, unless it is given one that is `found` already, and takes the epochs."""

    def __init__(self, run: RunContext, checkpoints: CheckpointPhase, found: IndexedDataset | None = None) -> None:
        super().__init__(run)
        self._checkpoints = checkpoints
        self._found = found
        self._model: ModelSession | None = None
        self._training = EpochRunner(run, run.workload, run.stats.epochs)
        self._evaluation: EpochRunner | None = None
        self._size_rule: SizeRule | None = None

    @property
    def wanted(self) -> bool:
        return self.run.workload.workflow.train

    def check(self) -> None:
        workload = self.run.workload
        cluster = self.run.cluster
        check_counts(workload)
        check_reading(workload, cluster.hosts)
        if workload.workflow.generate_data:
            self._checkpoints.expected_steps = check_dataset_to_come(workload, cluster)
            if evaluated_epochs(workload):
                with evaluating():
                    check_dataset_to_come(for_evaluation(workload), cluster)

    def prepare(self) -> None:
        run = self.run
        if is_real(run.workload):
            from dlio.compute.real import ModelSession
            from dlio.phases.train.real_step import executor_options

            self._model = run.stack.enter_context(closing(ModelSession(executor_options(run.workload, run.cluster))))
            run.stats.model = self._model.stats
            run.warnings += self._model.executor.warnings

    def _discover(self, training: EpochRunner) -> IndexedDataset:
        return discover_and_hold(training.workload, self.run.cluster, self.run.stack, self.run.progress)

    def _open_training(self) -> None:
        run = self.run
        training = self._training
        try:
            training.open(self._found or self._discover(training), self._model)
        finally:
            run.resolved = training.workload
            run.warnings += training.warnings
        if run.workload.metric.size_rule:
            index = training.index
            memory = sum(host.memory_bytes for host in each_host(run.system))
            self._size_rule = size_rule(
                training.workload.loader_settings, run.cluster.size, memory, index.samples, len(index.paths)
            )
            run.warnings += too_small(self._size_rule, index.samples)

    def _open_evaluation(self) -> None:
        run = self.run
        evaluation = EpochRunner(run, for_evaluation(run.workload), run.stats.evaluations)
        with evaluating():
            evaluation.open(self._discover(evaluation), self._model)
        self._evaluation = evaluation
        run.warnings += of_evaluation(evaluation.warnings, run.warnings)

    def _start_profilers(self) -> "StepProfiler | None":
        """Return the step under its framework's own profiler, if that is asked for."""
        run = self.run
        training = self._training
        if not run.profilers:
            return None
        evaluation_files = len(self._evaluation.index.paths) if self._evaluation else 0
        run.warnings += run.profilers.watch_reads(training.workload, training.index.paths, evaluation_files)
        if training.real_step and wants(run.workload, "tensorboard"):
            return training.real_step.profiler(run.profilers.folder, run.workload.profiling.steps, run.warnings)
        return None

    def work(self) -> None:
        run = self.run
        evaluated = evaluated_epochs(run.workload)
        self._open_training()
        if evaluated:
            self._open_evaluation()
        self._checkpoints.begin_training(self._training.steps)
        loop = Loop(run.cluster, run.progress, run.stats.timeline, run.trace())
        profiler = self._start_profilers()
        run.progress.warn(run.warnings)
        epochs = run.workload.train.epochs
        # What a checkpoint wrote in the background during the command would be written for free.
        before_command = self._checkpoints.wait_for_background if run.timer.has_command else None
        with progress_of_rounds(run.progress, run.timer, "Training", epochs, "epochs") as loop.progress:
            for number in run.timer.rounds(epochs, before_command):
                stats = self._training.epoch(loop, self._checkpoints.pauses, None if number else profiler)
                if self._evaluation and number in evaluated and not stats.is_cut_short:
                    self._evaluation.epoch(loop)
        if self._model:
            self._model.finish()

    def stats(self) -> RankStats:
        self.run.stats.peak_rss_bytes = peak_rss_bytes()
        return self.run.stats

    def _evaluation_section(self, ranks: Sequence[RankStats]) -> Evaluation | None:
        evaluation = self._evaluation
        if not evaluation:
            return None
        steps, io = evaluation.figures(ranks)
        evaluated = evaluated_epochs(self.run.workload)
        counted = zip(steps.train.epochs, accumulate(epoch.merged for epoch in steps.train.epochs), strict=True)
        epochs = [epoch.extended(EvaluationEpoch, after_epoch=evaluated[count - 1] + 1) for epoch, count in counted]
        return steps.train.extended(
            Evaluation, epochs=epochs, dataset=evaluation.size, index=evaluation.indexing, io=io
        )

    def _report_real_step(self, result: RunResult, ranks: Sequence[RankStats], train: Train) -> None:
        models = [rank.model for rank in ranks if rank.model]
        if len(models) == len(ranks):
            from dlio.results.real_step import real_step_section, real_step_warnings

            workload = self._training.workload
            result.model = real_step_section(
                workload.model, workload.framework, workload.loader_settings, models, train
            )
            result.warnings += real_step_warnings(result.model, models[0], train)

    def _report_ways_of_reading(self, result: RunResult, ranks: Sequence[RankStats]) -> None:
        pipeline = self._training.own_pipeline
        epochs = [epoch for rank in ranks for epoch in rank.epochs]
        if pipeline and pipeline.groups:
            result.collective = collective_section(pipeline.groups, pipeline.readers, epochs)
        if self._training.workload.storage.engine == "mpiio":
            hints = next((epoch.reading.hints for epoch in epochs if epoch.reading.hints is not None), None)
            result.mpiio = Mpiio(collective=bool(pipeline and pipeline.shares_a_file), hints=hints)

    def report(self, result: RunResult, ranks: Sequence[RankStats] | None) -> None:
        training = self._training
        workload = training.workload
        result.dataset = training.size
        result.index = training.indexing
        result.random_seed = training.random_seed
        result.size_rule = self._size_rule
        if ranks is None:
            return
        counted = not workload.reader.use_framework_loader
        steps, result.io = training.figures(ranks)
        result.train = steps.train
        result.evaluation = self._evaluation_section(ranks)
        result.timeline = timeline_section([rank.timeline for rank in ranks], counted=counted)
        result.per_rank = rank_figures(self.run.cluster.hosts, ranks, counted=counted)
        result.straggler = find_straggler(result.per_rank, steps.train.seconds)
        self._report_real_step(result, ranks, steps.train)
        self._report_ways_of_reading(result, ranks)
        if not steps.train.samples:
            return
        sizing = training.own_pipeline.sizing if training.own_pipeline else None
        evidence = Evidence(
            settings=workload.loader_settings,
            metric=workload.metric,
            train=steps.train,
            time=steps.time,
            io=result.io,
            ranks=result.per_rank,
            straggler=result.straggler,
            checkpoint=result.checkpoint,
            evaluation=result.evaluation,
            collective=result.collective,
            mpiio=result.mpiio,
            limits=ReaderLimits(sizing.decode_threads, sizing.queue_limits_readers) if sizing else ReaderLimits(),
        )
        residencies = [epoch.reading.residency for rank in ranks for epoch in rank.epochs]
        result.warnings += measured_warnings(evidence, residencies, ended_well=result.status == "ok")
        if result.status == "ok":
            verdict = judge(evidence)
            verdict.add(result.verdict)  # Later phases have reported already.
            result.verdict = verdict
