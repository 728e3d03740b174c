"""Runs trials on a dataset that is indexed once, and keeps what each measured."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import psutil

from dlio.cluster import Cluster
from dlio.dataset.discovery import Dataset
from dlio.job import Job
from dlio.metrics.progress import Progress, log
from dlio.metrics.straggler import BRIEF_SECONDS
from dlio.metrics.verdict import SATURATED, slowed_by
from dlio.pipeline.sizing import memory_share
from dlio.study.capacity.planning import Plan, Planner
from dlio.study.capacity.search import THREADS, Settings, Trial
from dlio.units import plural
from dlio.workload import Workload
from dlio.workload.schema import completed
from dlio.workload.times import Timing

Document = dict[str, Any]

_LATE = 1.01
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
        self._show, self._before = show, 0

    @contextmanager
    def task(self, title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        yield lambda done: self._show(self._before + done)
        self._before += total


def _is_not_news(record: logging.LogRecord) -> bool:
    return record.levelno != logging.INFO


def _core_seconds() -> tuple[float, float]:
    """Return the time that this host's cores have spent on any process or on other guests, and idle."""
    times = psutil.cpu_times()
    idle = times.idle + times.iowait
    return sum(times) - times.guest - times.guest_nice - idle, idle  # `user` and `nice` include those two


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

    def __init__(self, dataset: Dataset, cluster: Cluster, progress: Progress, *, interleaves: bool) -> None:
        self._dataset, self._cluster, self._progress, self._interleaves = dataset, cluster, progress, interleaves
        self._workload = _unshuffled_between_trials(dataset.workload, cluster)
        memory = min(cluster.gather(memory_share(len(cluster.neighbours))))
        self._planner = Planner(dataset.index, self._workload, cluster.size, memory)
        self.ceiling = self._planner.ceiling()
        self.records: list[Document] = []
        self._trials: list[Trial] = []

    def record_of(self, trial: Trial) -> Document:
        return self.records[self._trials.index(trial)]

    def attempt(self, each: int, settings: Settings, *, long: bool) -> Trial:
        # Against a target of 100%, the verdict always says where the rest of the time went.
        keys = settings | {"train.accelerators_per_rank": each, "metric.au": 1.0}
        if self._interleaves and THREADS in settings:
            keys["reader.interleave_files"] = settings[THREADS]
        plan = self._planner.plan(completed(self._workload, keys), long=long)
        title = f"Trial {len(self.records) + 1}, {plural(each * self._cluster.size, 'accelerator')}" + ", long" * long
        title += f", {overrides(settings)}" * bool(settings)
        before = _core_seconds()
        result = self._measure(plan.workload, title)
        busy, idle = (now - then for now, then in zip(_core_seconds(), before, strict=True))
        load = max(self._cluster.gather(busy / (busy + idle) if busy > 0 else 0))
        trial = self._judge(plan, result, long=long)
        self._trials.append(trial)
        self.records.append(self._record(plan, result, trial, load) | {"settings": settings})
        if self._cluster.rank == 0:
            log.info("%s: AU %s.", title, au_text(100 * trial.au))
        return trial

    def _measure(self, workload: Workload, title: str) -> Document:
        steps = workload.train.epochs * (workload.train.total_training_steps or 0)
        with self._progress.task(title, steps, "steps") as show:
            log.addFilter(_is_not_news)  # such as a line for each epoch
            try:
                return Job(workload, self._cluster, _OneBar(show)).measure(replace(self._dataset, workload=workload))
            finally:
                log.removeFilter(_is_not_news)

    def _samples_read(self, plan: Plan) -> int:
        return plan.samples_read * plan.workload.train.epochs * self._cluster.size

    def _judge(self, plan: Plan, result: Document, *, long: bool) -> Trial:
        train, target, each = result["train"], self._workload.metric.au, plan.workload.train.accelerators_per_rank
        au = pace = train["au_percent"] / 100
        timing, computed = Timing.of(plan.workload, "train.computation_time"), train["compute_seconds"]
        asked = computed if timing.varies else timing.mean * train["steps"]
        if active := result["io"]["active_seconds"]:  # a framework's loader does not tell
            pace = asked / active * self._samples_read(plan) / train["samples"]
        # Reading ahead of a short epoch raises AU, and so do steps that a busy host ends late. Neither speeds reading.
        if plan.whole or computed > _LATE * asked:
            au = min(au, pace)
        if plan.workload.train.overlap:
            estimate = each * (max(au, pace) if au >= target else au) / target
        else:
            estimate = each * (1 / target - 1) / max(1 / au - 1, 1e-6)
        return Trial(each, long, au >= target, au, estimate)

    def _record(self, plan: Plan, result: Document, trial: Trial, load: float) -> Document:
        """`load` is the share of its cores that the busiest host used."""
        workload, train, io, verdict = plan.workload, result["train"], result["io"], result["verdict"]
        sample_bytes = (
            io["bytes_read"] / self._samples_read(plan) if io["bytes_read"] else self._dataset.index.own_bytes()
        )
        needed = result["accelerators"] * workload.reader.batch_size * sample_bytes / workload.train.computation_time
        if trial.fed:
            verdict = {"bound": "compute", "text": None}
        elif plan.cramped and verdict["bound"] == "storage" and io["active_seconds"] < _BUSY * train["seconds"]:
            text = "The queue's bound in bytes held the readers back. Raise reader.queue_bytes, or use more hosts."
            verdict = {"bound": "client", "text": text}
        elif load >= SATURATED and verdict["bound"] in ("storage", "sync") and train["seconds"] >= BRIEF_SECONDS:
            # A run's verdict knows only its own CPU time, and a reader that waits for a core looks like a slow read.
            text = f"A host's cores were {load:.0%} busy, other processes included. Search again on idle hosts."
            if verdict["bound"] == "storage" and not slowed_by(workload, result):
                verdict = {"bound": "client", "text": text}
            else:
                verdict = verdict | {"text": f"{verdict['text']} {text}"}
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
            "from_memory": (io["cached_percent"] or 0) >= 50 and not slowed_by(workload, result),
            "warnings": [text for text in result["warnings"] if "dropped, because of" not in text],
        }
