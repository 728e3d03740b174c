"""Runs trials on a dataset that is indexed once, and keeps what each measured."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from dlio.cluster import Cluster
from dlio.meters.progress import Progress, log
from dlio.phases.discovery import Discovered
from dlio.pipeline.sizing import memory_share
from dlio.results.outages import describe_outages
from dlio.results.throttling import slowed_by
from dlio.runner import Job
from dlio.study.capacity.planning import Planner, TrialPlan
from dlio.study.capacity.search import THREADS, Settings, Trial
from dlio.units import plural
from dlio.workload import Workload
from dlio.workload.keys import completed

Document = dict[str, Any]

_BUSY = 0.9  # of the time, for readers that nothing holds back


def au_text(percent: float) -> str:
    """Round down, so that a trial that just missed 90% does not show it."""
    return f"{int(10 * percent) / 10}%"


def overrides(settings: Settings) -> str:
    """Write settings as they would be typed."""
    return " ".join(f"{key}={'null' if value is None else value}" for key, value in settings.items())


class _OneBar(Progress):
    """Shows a trial's epochs as one task."""

    def __init__(self, show: Callable[[int], None]) -> None:
        self._show = show
        self._before = 0

    def tell(self, text: str) -> None:
        """A trial gets one line, and not one for each epoch."""

    @contextmanager
    def task(self, title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        yield lambda done: self._show(self._before + done)
        self._before += total


def _unshuffled_between_trials(workload: Workload, cluster: Cluster) -> Workload:
    """Trials read on through one order, so a `random` shuffle is drawn once for all of them."""
    drawn = {
        f"reader.{key}": "seed"
        for key in ("file_shuffle", "sample_shuffle")
        if getattr(workload.reader, key) == "random"
    }
    seed = cluster.first(lambda: int.from_bytes(os.urandom(4))) if drawn else workload.train.seed
    return completed(workload, drawn | {"train.seed": seed, "train.seed_change_epoch": False})


class Trials:
    """Every rank makes one, and asks it for the same trials. With `interleaves`, each thread has its own file."""

    def __init__(self, dataset: Discovered, cluster: Cluster, progress: Progress, *, interleaves: bool) -> None:
        self._dataset = dataset
        self._cluster = cluster
        self._progress = progress
        self._interleaves = interleaves
        self._workload = _unshuffled_between_trials(dataset.workload, cluster)
        memory = min(cluster.gather(memory_share(len(cluster.neighbours))))
        self._planner = Planner(dataset.index, self._workload, cluster.size, memory)
        self.ceiling = self._planner.ceiling()
        self.records: list[Document] = []
        self.warnings: list[str] = []
        self._trials: list[Trial] = []

    def record_of(self, trial: Trial) -> Document:
        return self.records[self._trials.index(trial)]

    def attempt(self, each: int, settings: Settings, *, long: bool) -> Trial:
        # Against a target of 100%, the verdict always says where the rest of the time went.
        keys = settings | {"train.accelerators_per_rank": each, "metric.au": 1.0}
        if self._interleaves and THREADS in settings:
            keys["reader.interleave_files"] = settings[THREADS]
        title = f"Trial {len(self.records) + 1}, {plural(each * self._cluster.size, 'accelerator')}" + ", long" * long
        title += f", {overrides(settings)}" * bool(settings)
        for last_try in (False, True):  # an outage says nothing of the storage's pace, unless it comes again
            plan = self._planner.plan(completed(self._workload, keys), long=long)
            result = self._measure(plan.workload, title)
            trial = self._judge(plan, result, long=long)
            if trial.fed or last_try or not result["train"]["outages"]:
                break
            self.warnings.append(f"{title} was taken again. {describe_outages(result['train']['outages'])}")
        self._trials.append(trial)
        self.records.append(self._record(plan, result, trial) | {"settings": settings})
        if self._cluster.rank == 0:
            log.info("%s: AU %s.", title, au_text(100 * trial.au))
        return trial

    def _measure(self, workload: Workload, title: str) -> Document:
        steps = workload.train.epochs * (workload.train.total_training_steps or 0)
        with self._progress.task(title, steps, "steps") as show:
            return Job(workload, self._cluster, _OneBar(show)).measure(replace(self._dataset, workload=workload))

    def _samples_read(self, plan: TrialPlan) -> int:
        return plan.samples_read * plan.workload.train.epochs * self._cluster.size

    def _judge(self, plan: TrialPlan, result: Document, *, long: bool) -> Trial:
        train = result["train"]
        target = self._workload.metric.au
        each = plan.workload.train.accelerators_per_rank
        au = train["sustained_au_percent"] / 100
        headroom = au
        if result["io"]["active_seconds"]:  # a framework's loader does not tell how much faster it could go
            headroom = train["compute_seconds"] / train["loading_seconds"]
        if plan.workload.train.overlap:
            estimate = each * (max(au, headroom) if au >= target else au) / target
        else:
            estimate = each * (1 / target - 1) / max(1 / au - 1, 1e-6)
        return Trial(each, long, au >= target, au, estimate)

    def _record(self, plan: TrialPlan, result: Document, trial: Trial) -> Document:
        workload = plan.workload
        train = result["train"]
        io = result["io"]
        verdict = result["verdict"]
        sample_bytes = (
            io["bytes_read"] / self._samples_read(plan) if io["bytes_read"] else self._dataset.index.own_bytes()
        )
        needed = train["samples"] * sample_bytes / train["compute_seconds"]  # by the steps' times as they were drawn
        if trial.fed:
            verdict = {"bound": "compute", "text": None}
        elif plan.cramped and verdict["bound"] == "storage" and io["active_seconds"] < _BUSY * train["seconds"]:
            text = "The queue's bound in bytes held the readers back. Raise reader.queue_bytes, or use more hosts."
            verdict = {"bound": "client", "text": text}
        return {
            "accelerators": result["accelerators"],
            "long": trial.long,
            "fed": trial.fed,
            "au_percent": 100 * trial.au,
            "needed_bytes_per_second": needed,
            "reached_bytes_per_second": needed * trial.au,
            **verdict,
            **{name: train[name] for name in ("samples", "steps", "seconds")},
            "epochs": workload.train.epochs,
            "queue_samples": plan.queue_samples * self._cluster.size,
            "fresh": plan.fresh,
            "cached_percent": io["cached_percent"],
            "from_memory": (io["cached_percent"] or 0) + (io["unwritten_percent"] or 0) >= 50
            and not slowed_by(workload, result),
            "warnings": [text for text in result["warnings"] if "dropped, because of" not in text],
        }
