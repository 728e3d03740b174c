"""The result: the tallies of all ranks as the document that `result.json` holds."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from dlio._native.histogram import Histogram
from dlio.metrics.tally import EpochTally, RankTally, Sharing
from dlio.metrics.verdict import MOST_HIDDEN, judge
from dlio.workload import Workload

SCHEMA = 1

_IN_MEMORY = ("tmpfs", "ramfs")
# Reads from these reach the kernel's count of bytes from block devices. On others it would give a false "all cached".
_COUNTED = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "vfat", "exfat", "ntfs3", *_IN_MEMORY)

Document = dict[str, Any]


class Result:
    """What a run measured."""

    def __init__(self, document: Document) -> None:
        self._document = document

    def to_dict(self) -> Document:
        """Return what `result.json` holds."""
        return copy.deepcopy(self._document)

    def __repr__(self) -> str:
        train = self._document["train"]
        return f"<dlio.Result {self._document['status']}: {train['samples']} samples, AU {train['au_percent']}>"


@dataclass
class Facts:
    """What is known of a run apart from the tallies. It is filled in as the run goes, so a failure keeps it."""

    workload: Workload
    hosts: Sequence[str]  # of each rank
    started: str
    generated: Document | None = None
    dataset: Document | None = None
    index: Document = field(default_factory=lambda: {"seconds": None, "bytes_read": None})
    random_seed: int | None = None
    cramped: bool = False
    groups: list[list[int]] = field(default_factory=list)
    readers: list[list[int]] = field(default_factory=list)
    shares_a_file: bool = False
    warnings: list[str] = field(default_factory=list)


def _spread(histograms: Iterable[Histogram]) -> Document:
    merged = Histogram()
    for histogram in histograms:
        merged.merge(histogram)
    if not merged.count:
        return dict.fromkeys(("mean", "p50", "p99", "max"))
    mean, most = merged.total_ns / merged.count / 1e9, merged.most_ns / 1e9
    return {"mean": mean, "p50": merged.quantile(0.5), "p99": merged.quantile(0.99), "max": most}


def _train(epochs: Sequence[Sequence[EpochTally]]) -> Document:
    """`epochs` holds, for each epoch, the tallies of the ranks."""
    everything = [tally for epoch in epochs for tally in epoch]
    ranks = list(zip(*epochs, strict=True))

    def mean_over_ranks(name: str) -> float | None:
        return sum(getattr(tally, name) for tally in everything) / len(ranks) if ranks else None

    samples = sum(tally.samples for tally in everything)
    seconds = sum(max(tally.seconds for tally in epoch) for epoch in epochs)
    later = [(sum(t.later_compute_seconds for t in rank), sum(t.later_seconds for t in rank)) for rank in ranks]
    utilisations = [100 * compute / elapsed for compute, elapsed in later if elapsed]
    return {
        "samples": samples,
        "samples_dropped": sum(epoch[0].samples_dropped for epoch in epochs),
        "sample_bytes": sum(tally.reading.sample_bytes for tally in everything),
        "steps": sum(max(tally.step_seconds.count for tally in epoch) for epoch in epochs),
        "empty_steps": sum(tally.empty_steps for tally in everything),
        "seconds": seconds or None,
        "samples_per_second": samples / seconds if samples and seconds else None,
        "compute_seconds": mean_over_ranks("compute_seconds"),
        "stall_seconds": mean_over_ranks("stall_seconds"),
        "first_stall_seconds": mean_over_ranks("first_stall_seconds"),
        "sync_seconds": mean_over_ranks("sync_seconds"),
        "au_percent": fmean(utilisations) if utilisations else None,
        "step_seconds": _spread(tally.step_seconds for tally in everything),
    }


def _io(epochs: Sequence[Sequence[EpochTally]], seconds: float | None, file_system: str | None) -> Document:
    tallies, in_memory = [tally for epoch in epochs for tally in epoch], file_system in _IN_MEMORY
    readings = [tally.reading for tally in tallies]
    bytes_read = sum(reading.bytes_read for reading in readings)
    counted = [tally.device_bytes_read for tally in tallies if tally.device_bytes_read is not None]
    device = sum(counted) if tallies and len(counted) == len(tallies) and file_system in _COUNTED else None
    cached = max(0.0, 100 * (1 - device / bytes_read)) if bytes_read and device is not None else None
    return {
        "bytes_read": bytes_read,
        "bytes_per_second": bytes_read / seconds if seconds else None,
        "reads": sum(reading.reads.count for reading in readings),
        "opens": sum(reading.opens for reading in readings),
        "device_bytes_read": device,
        "cached_percent": 100.0 if in_memory and bytes_read else cached,
        "read_seconds": _spread(reading.reads for reading in readings),
        "active_seconds": sum(max(tally.reading.active_seconds for tally in epoch) for epoch in epochs),
        "decode_seconds": sum(reading.decode_seconds for reading in readings),
        "preprocess_seconds": sum(reading.preprocess_seconds for reading in readings),
        "queue_peak_bytes": max((reading.queue_peak_bytes for reading in readings), default=None),
    }


def _collective(facts: Facts, tallies: Sequence[RankTally]) -> Document | None:
    if not facts.groups:
        return None
    readings = [[epoch.reading for epoch in tally.epochs] for tally in tallies]
    # A rank that is a group by itself makes its requests as they are.
    shared = [[one.sharing or Sharing(one.reads.count, one.reads.count) for one in rank] for rank in readings]
    everything = [sharing for rank in shared for sharing in rank]
    return {
        "groups": facts.groups,
        "readers": facts.readers,
        "bytes_read": sum(one.bytes_read for rank in readings for one in rank),
        "bytes_sent": sum(sharing.bytes_sent for sharing in everything),
        "send_seconds": sum(sharing.send_seconds for sharing in everything),
        "requests_before_merging": sum(sharing.requests_before for sharing in everything),
        "requests_after_merging": sum(sharing.requests_after for sharing in everything),
    }


def _mpiio(facts: Facts, tallies: Sequence[RankTally]) -> Document | None:
    if facts.workload.storage.engine != "mpiio":
        return None
    reported = (epoch.reading.hints for tally in tallies for epoch in tally.epochs)
    return {"collective": facts.shares_a_file, "hints": next((hints for hints in reported if hints is not None), None)}


def _warnings(facts: Facts, tallies: Sequence[RankTally], train: Document, io: Document) -> list[str]:
    workload, warnings = facts.workload, list(facts.warnings)
    if not train["samples"]:
        return warnings
    if failures := sum(tally.eviction_failures for tally in tallies):
        warnings.append(f"Eviction from the page cache failed for {failures} files.")
    if (io["cached_percent"] or 0) >= 50 and not (workload.storage.added_latency or workload.storage.bandwidth_limit):
        warnings.append(
            f"{io['cached_percent']:.0f}% of the bytes came from this host's memory, and not from storage, "
            "so the figures do not describe a storage device."
        )
    mpiio = _mpiio(facts, tallies)
    for name, value in workload.storage.mpiio_hints.items() if mpiio else ():
        hints = (mpiio and mpiio["hints"]) or {}
        if hints.get(name) != value:
            outcome = f"uses {hints[name]}" if name in hints else "does not report it as in effect"
            warnings.append(f"The MPI-IO hint {name} is {value}, but the MPI library {outcome}.")
    if (
        workload.train.computation_time
        and train["au_percent"]
        and train["first_stall_seconds"] > MOST_HIDDEN * train["seconds"]
    ):
        warnings.append(
            f"Waiting for the first batch of each epoch took {train['first_stall_seconds'] / train['seconds']:.0%} of "
            "the run, and AU leaves that out. Use more samples or a smaller shuffle buffer."
        )
    if train["empty_steps"] > 0.05 * train["steps"] * len(tallies):
        warnings.append(
            f"The ranks' shares are uneven: {train['empty_steps']} of their {train['steps'] * len(tallies)} steps "
            "had no batch, and AU leaves those out. "
            "Use a number of files that the ranks divide, or reader.file_access=shared."
        )
    if train["samples_dropped"]:
        cause = "reader.drop_last" if workload.reader.drop_last else "train.total_training_steps"
        warnings.append(f"{train['samples_dropped']} samples were not read, because of {cause}.")
    return warnings


def build_document(facts: Facts, tallies: Sequence[RankTally], error: BaseException | None) -> Document:
    """Merge the tallies, which are in the order of the ranks."""
    epochs = list(zip(*(tally.epochs for tally in tallies), strict=False))
    train: Document = _train(epochs) | {"epochs": [_train([epoch]) for epoch in epochs]}
    io = _io(epochs, train["seconds"], facts.dataset["file_system"] if facts.dataset else None)
    checkpointed = any(tally.checkpointing.count for tally in tallies)
    interrupted = isinstance(error, KeyboardInterrupt)
    document: Document = {
        "schema": SCHEMA,
        "status": "ok" if error is None else "interrupted" if interrupted else "failed",
        "error": None if error is None else "interrupted" if interrupted else str(error) or type(error).__name__,
        "started": facts.started,
        "workload": facts.workload.model_dump(mode="json"),
        "random_seed": facts.random_seed,
        "ranks": len(tallies),
        "hosts": len(set(facts.hosts)),
        "accelerators": len(tallies) * facts.workload.train.accelerators_per_rank,
        "generate": facts.generated,
        "dataset": facts.dataset,
        "index": facts.index,
        "train": train,
        "io": io,
        "collective": _collective(facts, tallies),
        "mpiio": _mpiio(facts, tallies),
        "checkpoint": {
            "count": min(tally.checkpointing.count for tally in tallies),
            "bytes_written": sum(tally.checkpointing.bytes_written for tally in tallies),
            "write_seconds": max(tally.checkpointing.write_seconds for tally in tallies) if checkpointed else None,
            "bytes_read": 0,
            "read_seconds": None,
        },
        "per_rank": [
            {
                "rank": rank,
                "host": host,
                "samples": sum(epoch.samples for epoch in tally.epochs),
                "bytes_read": sum(epoch.reading.bytes_read for epoch in tally.epochs),
                "cpu_seconds": sum(epoch.cpu_seconds for epoch in tally.epochs) if tally.epochs else None,
                "peak_rss_bytes": tally.peak_rss_bytes,
            }
            for rank, (host, tally) in enumerate(zip(facts.hosts, tallies, strict=True))
        ],
        "warnings": _warnings(facts, tallies, train, io),
    }
    document["verdict"] = judge(facts.workload, document, cramped=facts.cramped)
    return document


def build_bare_document(facts: Facts, error: BaseException) -> Document:
    """Return the result of a run whose ranks' tallies cannot be gathered."""
    document = build_document(facts, [RankTally() for _ in facts.hosts], error)
    document["warnings"].append("A rank is stuck, so the ranks' figures could not be gathered.")
    return document | dict.fromkeys(("train", "io", "collective", "mpiio", "checkpoint", "per_rank"))
