"""What a rank counts of its checkpoints, and their section of the result."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import add, sub
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from dlio._native.histogram import Histogram
from dlio._native.steps import StepLoop
from dlio.meters.network import NetworkCount, restored_from
from dlio.meters.writes import WriteStats
from dlio.results.outages import describe_outages, outages_of
from dlio.units import format_bytes, plural
from dlio.workload import Workload

if TYPE_CHECKING:
    from dlio.meters.stats import RankStats

_MOST_CACHED_PERCENT = 5
_FEWEST_STEPS = 10  # on each side of a comparison


class TransferStats(NamedTuple):
    """One rank's part in one write or restore."""

    name: str
    bytes: int
    seconds: float
    cached_bytes: float | None = None  # as the restore began
    device_bytes_read: int | None = None
    network: NetworkCount | None = None


class StepTotals(NamedTuple):
    """Sums over some of a rank's steps."""

    steps: float = 0
    samples: float = 0
    seconds: float = 0
    stall_seconds: float = 0
    later_seconds: float = 0
    later_compute_seconds: float = 0

    @classmethod
    def of(cls, epochs: Iterable[StepLoop]) -> "StepTotals":
        rows = ((epoch.step_seconds.count, *(getattr(epoch, name) for name in cls._fields[1:])) for epoch in epochs)
        return cls(*map(sum, zip(*rows, strict=True)))

    def plus(self, other: "StepTotals") -> "StepTotals":
        return StepTotals(*map(add, self, other))

    def minus(self, other: "StepTotals") -> "StepTotals":
        return StepTotals(*map(sub, self, other))


@dataclass
class CheckpointStats:
    bytes_per_checkpoint: int | None = None  # of all ranks
    whole_ranks: int | None = None
    writes: list[TransferStats] = field(default_factory=list)
    reads: list[TransferStats] = field(default_factory=list)
    write_requests: WriteStats = field(default_factory=WriteStats)
    read_requests: Histogram = field(default_factory=Histogram)
    folder: str | None = None
    file_system: str | None = None
    durable: bool | None = None
    drain_seconds: float | None = None
    overlapped: StepTotals = field(default_factory=StepTotals)  # while a write was under way
    removed: int = 0
    remove_seconds: float = 0
    retries: int = 0
    silences: list[tuple[float, float]] = field(default_factory=list)  # of the folder's file system, in Unix time
    warnings: list[str] = field(default_factory=list)


def _entry(ranks: Sequence[TransferStats]) -> dict[str, Any]:
    size = sum(rank.bytes for rank in ranks)
    seconds = max(rank.seconds for rank in ranks)
    return {"name": ranks[0].name, "bytes": size, "seconds": seconds, "bytes_per_second": _ratio(size, seconds)}


def _ratio(amount: float | None, whole: float | None) -> float | None:
    return amount / whole if amount is not None and whole else None


def _cache(parts: Sequence[TransferStats]) -> dict[str, Any]:
    cached = [part.cached_bytes for part in parts]
    device = [part.device_bytes_read for part in parts]
    known = None if None in cached else 100 * sum(filter(None, cached))
    percent = _ratio(known, sum(part.bytes for part in parts))
    counted = sum(filter(None, device))  # the kernel counts nothing for a network's file systems or an object store
    local = {"cached_percent": percent, "device_bytes_read": counted if counted or percent == 100 else None}
    counts = [part.network for part in parts if part.network]
    return {"network_bytes_read": None} | local | restored_from(counts, sum(part.bytes for part in parts))


def _steps(ranks: Sequence[StepTotals]) -> dict[str, Any]:
    total = StepTotals(*map(sum, zip(*ranks, strict=True)))
    if not total.steps:
        total = StepTotals()  # and not what rounding leaves of a difference
    later = total.later_seconds if total.later_seconds > 1e-9 else None
    return {
        "steps": round(total.steps / len(ranks)),
        "seconds": total.seconds / len(ranks),
        "samples_per_second": _ratio(total.samples * len(ranks), total.seconds),
        "stall_seconds_per_step": _ratio(total.stall_seconds, total.steps),
        "au_percent": _ratio(100 * total.later_compute_seconds, later),
    }


def _blocked_seconds(stats: "RankStats") -> float:
    return sum(epoch.checkpoint_seconds for epoch in stats.epochs)


def _overlap(all_stats: Sequence["RankStats"]) -> dict[str, Any]:
    during = _steps([stats.checkpointing.overlapped for stats in all_stats])
    between = _steps([StepTotals.of(stats.epochs).minus(stats.checkpointing.overlapped) for stats in all_stats])
    share = _ratio(during["samples_per_second"], between["samples_per_second"])
    drains = [stats.checkpointing.drain_seconds for stats in all_stats]
    return {
        "during_writes": during,
        "between_writes": between,
        "slowdown_percent": None if share is None else 100 * (1 - share),
        "drain_seconds": None if None in drains else max(filter(None, drains), default=0.0),
    }


def _cautions(workload: Workload, section: dict[str, Any]) -> list[str]:
    warnings = []
    cached = section["cached_percent"]
    overlap = section["asynchronous"]
    if cached is not None and cached > _MOST_CACHED_PERCENT:
        why = "checkpoint.cache is keep" if workload.checkpoint.cache == "keep" else "they could not be evicted"
        warnings.append(f"{cached:.0f}% of the restored bytes were in memory, as {why}: the rate is not the storage's.")
    if overlap and min(overlap[side]["steps"] for side in ("during_writes", "between_writes")) < _FEWEST_STEPS:
        warnings.append(
            f"{overlap['during_writes']['steps']} steps ran during checkpoint writes and "
            f"{overlap['between_writes']['steps']} between them: too few to tell what the writes cost the readers."
        )
    if section["durable"] is False:
        why = f"{describe_place(section)} is memory" if workload.checkpoint.fsync else "checkpoint.fsync is false"
        warnings.append(f"The checkpoints are not durable, as {why}: their rate is not that of a storage device.")
    if section["outages"]:
        warnings.append(describe_outages(section["outages"], f"the file system of {section['folder']}"))
    if section["retries"]:
        warnings.append(f"The checkpoints' times include {plural(section['retries'], 'request')} made again.")
    return warnings


def describe_place(section: Mapping[str, Any]) -> str:
    return f"{section['folder']} ({section['file_system'] or 'unknown file system'})"


def describe_writes(section: Mapping[str, Any]) -> str:
    rate = f"{format_bytes(section['write_bytes_per_second'] or 0)}/s{'' if section['durable'] else ', not durable'}"
    return f"They went to {describe_place(section)} at {rate}."


def checkpoint_section(workload: Workload, all_stats: Sequence["RankStats"]) -> tuple[dict[str, Any], list[str]]:
    """Return the section, and warnings. Only what every rank finished counts."""
    ranks = [stats.checkpointing for stats in all_stats]
    restores = list(zip(*(rank.reads for rank in ranks), strict=False))
    writes = [_entry(parts) for parts in zip(*(rank.writes for rank in ranks), strict=False)]
    reads = [_entry(parts) | _cache(parts) for parts in restores]
    written, read = (sum(entry["bytes"] for entry in entries) for entries in (writes, reads))
    writing, reading = (sum(entry["seconds"] for entry in entries) or None for entries in (writes, reads))
    in_training = bool(writes) and workload.workflow.train
    whole_ranks = ranks[0].whole_ranks
    silences = [silence for rank in ranks for silence in rank.silences]
    section = {
        "folder": ranks[0].folder,
        "file_system": ranks[0].file_system,
        "durable": all(rank.durable for rank in ranks) if writes else None,
        "count": len(writes),
        "bytes_per_checkpoint": ranks[0].bytes_per_checkpoint,
        "whole_ranks": whole_ranks,
        "subset": whole_ranks is not None and whole_ranks > len(ranks),
        "bytes_written": written,
        "write_seconds": writing,
        "write_bytes_per_second": _ratio(written, writing),
        "read_count": len(reads),
        "bytes_read": read,
        "read_seconds": reading,
        "read_bytes_per_second": _ratio(read, reading),
        **_cache([part for parts in restores for part in parts]),
        "blocked_seconds": fmean(_blocked_seconds(stats) for stats in all_stats) if in_training else None,
        "asynchronous": _overlap(all_stats) if in_training and workload.checkpoint.asynchronous else None,
        "removed": max(rank.removed for rank in ranks),
        "remove_seconds": max(rank.remove_seconds for rank in ranks) if writes else None,
        "retries": sum(rank.retries for rank in ranks),
        "outages": outages_of(silences, all_stats[0].timeline.unix_seconds) if writes or reads else [],
        "writes": writes,
        "reads": reads,
    }
    said = dict.fromkeys(warning for rank in ranks for warning in rank.warnings)
    return section, [*said, *_cautions(workload, section)]
