"""The result: the tallies of all ranks as the document that `result.json` holds."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dlio.meters.checkpoints import checkpoint_section
from dlio.meters.contention import busy_percent
from dlio.meters.model import model_section
from dlio.meters.stats import AggregatorStats, EpochStats, RankStats, merge, spread
from dlio.meters.timeline import Timeline, timeline_section
from dlio.results.io import io_section
from dlio.results.outages import find_outages
from dlio.results.straggler import find_straggler
from dlio.results.time_breakdown import TimeBreakdown, utilisation_of
from dlio.results.verdict import judge
from dlio.results.verdict_io import ReaderLimits
from dlio.results.warnings import measured_warnings
from dlio.workload import Workload
from dlio.workload.evaluation import evaluated_epochs

SCHEMA = 1

Document = dict[str, Any]


class Result:
    """What a run, or `stress`, measured."""

    def __init__(self, document: Document) -> None:
        self._document = document

    def to_dict(self) -> Document:
        """Return what `result.json` holds; from `stress`, the fields that apply."""
        return copy.deepcopy(self._document)

    def __repr__(self) -> str:
        train = self._document["train"]
        return f"<dlio.Result {self._document['status']}: {train['samples']} samples, AU {train['au_percent']}>"


@dataclass
class RunInfo:
    """What is known of a run apart from the tallies. It is filled in as the run goes, so a failure keeps it."""

    workload: Workload
    hosts: Sequence[str]  # of each rank
    started: str
    system: list[Document] = field(default_factory=list)
    generated: Document | None = None
    dataset: Document | None = None
    index: Document = field(default_factory=lambda: {"seconds": None, "bytes_read": None})
    random_seed: int | None = None
    own_bytes: float = 0  # that the mean sample takes on the storage
    reader_limits: ReaderLimits = field(default_factory=ReaderLimits)
    groups: list[list[int]] = field(default_factory=list)
    readers: list[list[int]] = field(default_factory=list)
    shares_a_file: bool = False
    size_rule: Document | None = None
    profile: Document | None = None
    evaluation: "RunInfo | None" = None
    warnings: list[str] = field(default_factory=list)


def _train(epochs: Sequence[Sequence[EpochStats]], breakdown: TimeBreakdown) -> Document:
    """`epochs` holds, for each epoch, the tallies of the ranks."""
    everything = [stats for epoch in epochs for stats in epoch]
    samples = sum(stats.samples for stats in everything)
    return {
        "samples": samples,
        "samples_dropped": sum(epoch[0].samples_dropped for epoch in epochs),
        "sample_bytes": sum(stats.reading.sample_bytes for stats in everything),
        "steps": sum(max(stats.step_seconds.count for stats in epoch) for epoch in epochs),
        "empty_steps": sum(stats.empty_steps for stats in everything),
        "samples_per_second": breakdown.rate(samples) or None,
        **breakdown.figures(utilisation_of(epochs)),
        "step_seconds": spread(stats.step_seconds for stats in everything),
    }


def _collective(info: RunInfo, all_stats: Sequence[RankStats]) -> Document | None:
    if not info.groups:
        return None
    readings = [[epoch.reading for epoch in stats.epochs] for stats in all_stats]
    # A rank that is a group by itself makes its requests as they are.
    shared = [[one.sharing or AggregatorStats(one.reads.count, one.reads.count) for one in rank] for rank in readings]
    everything = [sharing for rank in shared for sharing in rank]
    return {
        "groups": info.groups,
        "readers": info.readers,
        "bytes_read": sum(one.bytes_read for rank in readings for one in rank),
        "bytes_sent": sum(sharing.bytes_sent for sharing in everything),
        "send_seconds": sum(sharing.send_seconds for sharing in everything),
        "requests_before_merging": sum(sharing.requests_before for sharing in everything),
        "requests_after_merging": sum(sharing.requests_after for sharing in everything),
    }


def _mpiio(info: RunInfo, all_stats: Sequence[RankStats]) -> Document | None:
    if info.workload.storage.engine != "mpiio":
        return None
    reported = (epoch.reading.hints for stats in all_stats for epoch in stats.epochs)
    return {"collective": info.shares_a_file, "hints": next((hints for hints in reported if hints is not None), None)}


def _of_a_rank(stats: RankStats) -> Document:
    epochs = stats.epochs
    times = ("compute_seconds", "late_seconds", "stall_seconds", "sync_seconds", "cpu_seconds")
    waits = [epoch.reading.core_wait_seconds for epoch in epochs if epoch.reading.core_wait_seconds is not None]
    return {
        "samples": sum(epoch.samples for epoch in epochs),
        "bytes_read": sum(epoch.reading.bytes_read for epoch in epochs),
        **{name: sum(getattr(epoch, name) for epoch in epochs) if epochs else None for name in times},
        "active_seconds": sum(epoch.reading.active_seconds for epoch in epochs),
        "core_wait_seconds": sum(waits) if waits else None,
        "suspended_seconds": stats.timeline.suspended_seconds,
        "cores_busy_percent": busy_percent([epoch.core_use for epoch in epochs]),
        "peak_rss_bytes": stats.peak_rss_bytes,
    }


def _per_rank(hosts: Sequence[str], all_stats: Sequence[RankStats]) -> list[Document]:
    cores: dict[str, frozenset[int]] = {}
    for host, stats in zip(hosts, all_stats, strict=True):
        cores[host] = cores.get(host, frozenset()) | stats.cores
    return [
        {"rank": rank, "host": host, "host_cores": min(len(cores[host]), stats.core_quota), **_of_a_rank(stats)}
        for rank, (host, stats) in enumerate(zip(hosts, all_stats, strict=True))
    ]


def _phase(info: RunInfo, all_stats: Sequence[RankStats], timelines: Sequence[Timeline]) -> tuple[Document, Document]:
    """Return the figures of the steps, and those of the reading."""
    workload = info.workload
    counted = not workload.reader.use_framework_loader
    epochs = list(zip(*(stats.epochs for stats in all_stats), strict=False))
    breakdowns = [TimeBreakdown.of_epoch(epoch, overlap=workload.train.overlap or not counted) for epoch in epochs]
    if breakdowns:
        breakdowns[-1] = breakdowns[-1].with_drain(max(stats.checkpointing.drain_seconds or 0 for stats in all_stats))
    whole = TimeBreakdown.total(breakdowns)
    train: Document = _train(epochs, whole) | {"epochs": []}
    for epoch, breakdown in zip(epochs, breakdowns, strict=True):
        rate = breakdown.rate(sum(stats.reading.bytes_read for stats in epoch)) if counted else None
        train["epochs"].append(_train([epoch], breakdown) | {"bytes_per_second": rate})
    train["step_histogram"] = merge(stats.step_seconds for epoch in epochs for stats in epoch).bins()
    file_system = info.dataset["file_system"] if info.dataset else None
    direct = workload.reader.odirect
    io = io_section(epochs, whole.moving_seconds, file_system, info.own_bytes, direct=direct, counted=counted)
    train["outages"] = find_outages(timelines, workload.dataset.split, io, train)
    return train, io


def _evaluation(
    workload: Workload, info: RunInfo, all_stats: Sequence[RankStats], timelines: Sequence[Timeline]
) -> Document:
    steps, io = _phase(info, all_stats, timelines)
    for epoch, number in zip(steps["epochs"], evaluated_epochs(workload), strict=False):
        epoch["after_epoch"] = number + 1
    return steps | {"dataset": info.dataset, "index": info.index, "io": io}


def outcome(error: BaseException | None) -> Document:
    """Return the `status` and the `error` of work that ended so."""
    if error is None:
        return {"status": "ok", "error": None}
    if isinstance(error, KeyboardInterrupt):
        return {"status": "interrupted", "error": "interrupted"}
    return {"status": "failed", "error": str(error) or type(error).__name__}


def build_document(
    info: RunInfo, all_stats: Sequence[RankStats], evaluations: Sequence[RankStats], error: BaseException | None
) -> Document:
    """Merge the tallies of training and of evaluating, which are in the order of the ranks."""
    timelines = [stats.timeline for stats in all_stats]
    train, io = _phase(info, all_stats, timelines)
    per_rank = _per_rank(info.hosts, all_stats)
    checkpoint, notes = checkpoint_section(info.workload, all_stats)
    model, of_the_model = model_section(info.workload, [stats.model for stats in all_stats], train)
    document: Document = {
        "schema": SCHEMA,
        **outcome(error),
        "started": info.started,
        "workload": info.workload.model_dump(mode="json"),
        "random_seed": info.random_seed,
        "ranks": len(all_stats),
        "hosts": len(set(info.hosts)),
        "accelerators": len(all_stats) * info.workload.train.accelerators_per_rank,
        "generate": info.generated,
        "dataset": info.dataset,
        "index": info.index,
        "train": train,
        "io": io,
        "timeline": timeline_section(timelines, counted=io["bytes_read"] is not None),
        "model": model,
        "evaluation": info.evaluation and _evaluation(info.workload, info.evaluation, evaluations, timelines),
        "size_rule": info.size_rule,
        "collective": _collective(info, all_stats),
        "mpiio": _mpiio(info, all_stats),
        "checkpoint": checkpoint,
        "system": info.system,
        "monitor": [stats.monitor for stats in all_stats if stats.monitor] or None,
        "profile": info.profile,
        "per_rank": per_rank,
        "straggler": find_straggler(per_rank, train["seconds"]),
    }
    for rank in per_rank if info.workload.reader.use_framework_loader else ():
        rank.update(bytes_read=None, active_seconds=None)
    residencies = [stats.reading.residency for rank in all_stats for stats in rank.epochs]
    document["warnings"] = [
        *info.warnings,
        *notes,
        *of_the_model,
        *measured_warnings(info.workload, document, residencies),
    ]
    document["verdict"] = judge(info.workload, document, info.reader_limits)
    return document


def build_bare_document(info: RunInfo, error: BaseException) -> Document:
    """Return the result of a run whose ranks' tallies cannot be gathered."""
    empty = [RankStats() for _ in info.hosts]
    document = build_document(info, empty, empty, error)
    document["warnings"].append("A rank is stuck, so the ranks' figures could not be gathered.")
    return document | dict.fromkeys(("train", "io", "evaluation", "collective", "mpiio", "checkpoint", "per_rank"))
