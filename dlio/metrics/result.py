"""The result: the tallies of all ranks as the document that `result.json` holds."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from dlio._native.histogram import Histogram
from dlio.metrics.tally import EpochTally, RankTally
from dlio.metrics.verdict import judge
from dlio.workload import Workload

SCHEMA = 1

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
        "sync_seconds": mean_over_ranks("sync_seconds"),
        "au_percent": fmean(utilisations) if utilisations else None,
        "step_seconds": _spread(tally.step_seconds for tally in everything),
    }


def _io(tallies: Sequence[EpochTally], seconds: float | None, in_memory: bool) -> Document:
    readings = [tally.reading for tally in tallies]
    bytes_read = sum(reading.bytes_read for reading in readings)
    counted = [tally.device_bytes_read for tally in tallies if tally.device_bytes_read is not None]
    device = sum(counted) if tallies and len(counted) == len(tallies) else None
    cached = max(0.0, 100 * (1 - device / bytes_read)) if bytes_read and device is not None else None
    return {
        "bytes_read": bytes_read,
        "bytes_per_second": bytes_read / seconds if seconds else None,
        "reads": sum(reading.reads.count for reading in readings),
        "opens": sum(reading.opens for reading in readings),
        "device_bytes_read": device,
        "cached_percent": 100.0 if in_memory and bytes_read else cached,
        "read_seconds": _spread(reading.reads for reading in readings),
        "decode_seconds": sum(reading.decode_seconds for reading in readings),
        "preprocess_seconds": sum(reading.preprocess_seconds for reading in readings),
        "queue_peak_bytes": max((reading.queue_peak_bytes for reading in readings), default=None),
    }


def _warnings(facts: Facts, tallies: Sequence[RankTally], train: Document, io: Document) -> list[str]:
    workload, warnings = facts.workload, list(facts.warnings)
    if failures := sum(tally.eviction_failures for tally in tallies):
        warnings.append(f"Eviction from the page cache failed for {failures} files.")
    if (io["cached_percent"] or 0) >= 50 and not (workload.storage.added_latency or workload.storage.bandwidth_limit):
        warnings.append(
            f"{io['cached_percent']:.0f}% of the bytes came from this host's memory, and not from storage, "
            "so the figures do not describe a storage device."
        )
    if train["samples_dropped"]:
        cause = "reader.drop_last" if workload.reader.drop_last else "train.total_training_steps"
        warnings.append(f"{train['samples_dropped']} samples were not read, because of {cause}.")
    return warnings


def build_document(facts: Facts, tallies: Sequence[RankTally], error: BaseException | None) -> Document:
    """Merge the tallies, which are in the order of the ranks."""
    epochs = list(zip(*(tally.epochs for tally in tallies), strict=False))
    train: Document = _train(epochs) | {"epochs": [_train([epoch]) for epoch in epochs]}
    in_memory = bool(facts.dataset and facts.dataset["file_system"] in ("tmpfs", "ramfs"))
    io = _io([tally for epoch in epochs for tally in epoch], train["seconds"], in_memory)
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
        "accelerators": len(tallies),
        "generate": facts.generated,
        "dataset": facts.dataset,
        "index": facts.index,
        "train": train,
        "io": io,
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
