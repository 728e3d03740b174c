"""Runs trials on a dataset that is indexed once, and keeps what each measured."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, Self

from dlio.cluster import Cluster
from dlio.meters.progress import Progress, log
from dlio.phases.discovery import IndexedDataset
from dlio.pipeline.sizing import memory_share
from dlio.results.models.capacity import Settings, TrialResult
from dlio.results.models.io import Io
from dlio.results.models.run import RunResult, Verdict
from dlio.results.models.steps import Train
from dlio.results.outages import describe_outages
from dlio.results.verdict.evidence import MOSTLY_PERCENT
from dlio.results.verdict.throttling import throttling_key
from dlio.runner import Runner
from dlio.study.capacity.planning import TrialPlan, TrialPlanner
from dlio.study.capacity.search import Trial
from dlio.study.capacity.tuning import THREADS
from dlio.units import plural
from dlio.workload import Workload
from dlio.workload.keys import completed

_BUSY_SHARE = 0.9  # Readers that nothing holds back are active for this share of the time or more.


def au_text(percent: float) -> str:
    """Round down, so that a trial that just missed 90% does not show it."""
    return f"{int(10 * percent) / 10}%"


def as_overrides(settings: Settings) -> str:
    """Write settings as they would be typed."""
    return " ".join(f"{key}={'null' if value is None else value}" for key, value in settings.items())


class _TrialProgress(Progress):
    """Shows a trial's epochs as one task."""

    def __init__(self, show: Callable[[int], None]) -> None:
        self._show = show
        self._steps_before = 0

    def tell(self, text: str) -> None:
        """A trial gets one line, and not one for each epoch."""

    @contextmanager
    def task(self, title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        yield lambda done: self._show(self._steps_before + done)
        self._steps_before += total


def _with_one_order(workload: Workload, cluster: Cluster) -> Workload:
    """Trials read on through one order, so a `random` shuffle is drawn once for all of them."""
    drawn = {
        f"reader.{key}": "seed"
        for key in ("file_shuffle", "sample_shuffle")
        if getattr(workload.reader, key) == "random"
    }
    seed = cluster.first(lambda: int.from_bytes(os.urandom(4))) if drawn else workload.train.seed
    return completed(workload, drawn | {"train.seed": seed, "train.seed_change_epoch": False})


class _Measured(NamedTuple):
    """A trial's run, with those of its optional parts that a trial always has."""

    run: RunResult
    train: Train
    io: Io
    seconds: float
    compute_seconds: float
    au: float  # sustained, from 0 to 1

    @classmethod
    def of(cls, run: RunResult) -> Self:
        train = run.train
        assert train
        assert train.seconds
        assert train.compute_seconds
        assert train.sustained_au_percent is not None
        assert run.io
        return cls(run, train, run.io, train.seconds, train.compute_seconds, train.sustained_au_percent / 100)


def _verdict(plan: TrialPlan, trial: Trial, measured: _Measured) -> Verdict:
    if trial.fed:
        return Verdict(bound="compute")
    readers_idled = (measured.io.active_seconds or 0) < _BUSY_SHARE * measured.seconds
    if plan.queue_limits_readers and measured.run.verdict.bound == "storage" and readers_idled:
        text = "The queue's bound in bytes held the readers back. Raise reader.queue_bytes, or use more hosts."
        return Verdict(bound="client", text=text)
    return measured.run.verdict


class TrialRunner:
    """Every rank makes one, and asks it for the same trials.

    With `file_per_thread`, a trial that changes the number of threads also changes how many files are open.
    """

    def __init__(self, dataset: IndexedDataset, cluster: Cluster, progress: Progress, *, file_per_thread: bool) -> None:
        self._dataset = dataset
        self._cluster = cluster
        self._progress = progress
        self._file_per_thread = file_per_thread
        self._workload = _with_one_order(dataset.workload, cluster)
        memory_bytes = min(cluster.gather(memory_share(len(cluster.neighbours))))
        self._planner = TrialPlanner(dataset.index, self._workload, cluster.size, memory_bytes)
        self._trials: list[Trial] = []
        self.ceiling = self._planner.ceiling()
        self.results: list[TrialResult] = []
        self.warnings: list[str] = []

    def result_of(self, trial: Trial | None) -> TrialResult | None:
        return self.results[self._trials.index(trial)] if trial else None

    def attempt(self, per_rank: int, settings: Settings, *, long: bool) -> Trial:
        """Run a trial with `settings` in place of the workload's, and keep its result."""
        # Against a target of 100%, the verdict always says where the rest of the time went.
        workload = completed(self._workload, {**settings, "train.accelerators_per_rank": per_rank, "metric.au": 1.0})
        if self._file_per_thread and THREADS in settings:
            workload = completed(workload, {"reader.interleave_files": settings[THREADS]})
        title = self._title(per_rank, settings, long=long)
        for is_repeat in (False, True):  # An outage says nothing of the storage's speed, unless it comes again.
            plan = self._planner.plan(workload, long=long)
            measured = _Measured.of(self._measure(plan.workload, title))
            trial = self._judge(plan, measured, long=long)
            if trial.fed or is_repeat or not measured.train.outages:
                break
            self.warnings.append(f"{title} was taken again. {describe_outages(measured.train.outages)}")
        self._trials.append(trial)
        self.results.append(self._result(plan, measured, trial, settings))
        if self._cluster.rank == 0:
            log.info("%s: AU %s.", title, au_text(100 * trial.au))
        return trial

    def _title(self, per_rank: int, settings: Settings, *, long: bool) -> str:
        parts = [f"Trial {len(self.results) + 1}", plural(per_rank * self._cluster.size, "accelerator")]
        if long:
            parts.append("long")
        if settings:
            parts.append(as_overrides(settings))
        return ", ".join(parts)

    def _measure(self, workload: Workload, title: str) -> RunResult:
        steps = workload.train.epochs * (workload.train.total_training_steps or 0)
        with self._progress.task(title, steps, "steps") as show:
            runner = Runner(workload, self._cluster, _TrialProgress(show))
            return runner.measure(replace(self._dataset, workload=workload))

    def _judge(self, plan: TrialPlan, measured: _Measured, *, long: bool) -> Trial:
        target = self._workload.metric.au
        per_rank = plan.workload.train.accelerators_per_rank
        au = measured.au
        fed = au >= target
        if not plan.workload.train.overlap:
            estimate = per_rank * (1 / target - 1) / max(1 / au - 1, 1e-6)
        elif fed and measured.io.active_seconds and measured.train.loading_seconds:
            # Only dlio's own pool tells how much faster it could have gone.
            estimate = per_rank * max(au, measured.compute_seconds / measured.train.loading_seconds) / target
        else:
            estimate = per_rank * au / target
        return Trial(per_rank, long, fed, au, estimate)

    def _bytes_per_sample(self, plan: TrialPlan, io: Io) -> float:
        if not io.bytes_read:  # A framework's loader does not count its reads.
            return self._dataset.index.own_bytes_of_all_keys()
        return io.bytes_read / (plan.samples_read * plan.workload.train.epochs * self._cluster.size)

    def _result(self, plan: TrialPlan, measured: _Measured, trial: Trial, settings: Settings) -> TrialResult:
        run = measured.run
        train = measured.train
        io = measured.io
        # The steps' times are taken as they were drawn, since their mean may differ from train.computation_time.
        needed = train.samples * self._bytes_per_sample(plan, io) / measured.compute_seconds
        verdict = _verdict(plan, trial, measured)
        memory_percent = (io.cached_percent or 0) + (io.unwritten_percent or 0)
        return TrialResult(
            accelerators=run.accelerators,
            long=trial.long,
            fed=trial.fed,
            au_percent=100 * trial.au,
            needed_bytes_per_second=needed,
            reached_bytes_per_second=needed * trial.au,
            bound=verdict.bound,
            text=verdict.text,
            samples=train.samples,
            steps=train.steps,
            seconds=measured.seconds,
            epochs=plan.workload.train.epochs,
            queue_samples=plan.queue_samples * self._cluster.size,
            fresh=plan.fresh,
            cached_percent=io.cached_percent,
            from_memory=memory_percent >= MOSTLY_PERCENT
            and not throttling_key(plan.workload.storage, io, run.per_rank or ()),
            warnings=[text for text in run.warnings if "dropped, because of" not in text],
            settings=settings,
        )
