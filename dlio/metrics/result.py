"""The result: the tallies of all ranks as the document that `result.json` holds."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from dlio.metrics.cautions import cautions
from dlio.metrics.checkpoints import checkpoint_section
from dlio.metrics.model import model_section
from dlio.metrics.straggler import find_straggler
from dlio.metrics.tally import EpochTally, RankTally, Sharing, merge, spread
from dlio.metrics.timeline import timeline_section
from dlio.metrics.traffic import io_section
from dlio.metrics.verdict import Means, judge
from dlio.workload import Workload
from dlio.workload.phases import evaluated_epochs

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
class Facts:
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
    means: Means = field(default_factory=Means)
    groups: list[list[int]] = field(default_factory=list)
    readers: list[list[int]] = field(default_factory=list)
    shares_a_file: bool = False
    size_rule: Document | None = None
    profile: Document | None = None
    evaluation: "Facts | None" = None
    warnings: list[str] = field(default_factory=list)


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
        "longest_stall_seconds": mean_over_ranks("longest_stall_seconds"),
        "sync_seconds": mean_over_ranks("sync_seconds"),
        "au_percent": fmean(utilisations) if utilisations else None,
        "step_seconds": spread(tally.step_seconds for tally in everything),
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


def _per_rank(hosts: Sequence[str], tallies: Sequence[RankTally]) -> list[Document]:
    cores: dict[str, frozenset[int]] = {}
    for host, tally in zip(hosts, tallies, strict=True):
        cores[host] = cores.get(host, frozenset()) | tally.cores
    times = ("compute_seconds", "stall_seconds", "sync_seconds", "cpu_seconds")
    return [
        {
            "rank": rank,
            "host": host,
            "host_cores": len(cores[host]),
            "samples": sum(epoch.samples for epoch in tally.epochs),
            "bytes_read": sum(epoch.reading.bytes_read for epoch in tally.epochs),
            **{name: sum(getattr(epoch, name) for epoch in tally.epochs) if tally.epochs else None for name in times},
            "active_seconds": sum(epoch.reading.active_seconds for epoch in tally.epochs),
            "peak_rss_bytes": tally.peak_rss_bytes,
        }
        for rank, (host, tally) in enumerate(zip(hosts, tallies, strict=True))
    ]


def _phase(facts: Facts, tallies: Sequence[RankTally]) -> tuple[Document, Document]:
    """Return the figures of the steps, and those of the reading."""
    epochs = list(zip(*(tally.epochs for tally in tallies), strict=False))
    train: Document = _train(epochs) | {"epochs": [_train([epoch]) for epoch in epochs]}
    train["step_histogram"] = merge(tally.step_seconds for epoch in epochs for tally in epoch).bins()
    file_system = facts.dataset["file_system"] if facts.dataset else None
    reader = facts.workload.reader
    counted = not reader.use_framework_loader
    io = io_section(epochs, train["seconds"], file_system, facts.own_bytes, direct=reader.odirect, counted=counted)
    return train, io


def _evaluation(workload: Workload, facts: Facts, tallies: Sequence[RankTally]) -> Document:
    steps, io = _phase(facts, tallies)
    for epoch, number in zip(steps["epochs"], evaluated_epochs(workload), strict=False):
        epoch["after_epoch"] = number + 1
    return steps | {"dataset": facts.dataset, "index": facts.index, "io": io}


def outcome(error: BaseException | None) -> Document:
    """Return the `status` and the `error` of work that ended so."""
    if error is None:
        return {"status": "ok", "error": None}
    if isinstance(error, KeyboardInterrupt):
        return {"status": "interrupted", "error": "interrupted"}
    return {"status": "failed", "error": str(error) or type(error).__name__}


def build_document(
    facts: Facts, tallies: Sequence[RankTally], evaluations: Sequence[RankTally], error: BaseException | None
) -> Document:
    """Merge the tallies of training and of evaluating, which are in the order of the ranks."""
    train, io = _phase(facts, tallies)
    per_rank = _per_rank(facts.hosts, tallies)
    checkpoint, notes = checkpoint_section(facts.workload, tallies)
    model, of_the_model = model_section(facts.workload, [tally.model for tally in tallies], train)
    document: Document = {
        "schema": SCHEMA,
        **outcome(error),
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
        "timeline": timeline_section([tally.timeline for tally in tallies], counted=io["bytes_read"] is not None),
        "model": model,
        "evaluation": facts.evaluation and _evaluation(facts.workload, facts.evaluation, evaluations),
        "size_rule": facts.size_rule,
        "collective": _collective(facts, tallies),
        "mpiio": _mpiio(facts, tallies),
        "checkpoint": checkpoint,
        "system": facts.system,
        "monitor": [tally.monitor for tally in tallies if tally.monitor] or None,
        "profile": facts.profile,
        "per_rank": per_rank,
        "straggler": find_straggler(per_rank, train["seconds"]),
    }
    for rank in per_rank if facts.workload.reader.use_framework_loader else ():
        rank.update(bytes_read=None, active_seconds=None)
    cachings = [tally.reading.caching for rank in tallies for tally in rank.epochs]
    document["warnings"] = [*facts.warnings, *notes, *of_the_model, *cautions(facts.workload, document, cachings)]
    document["verdict"] = judge(facts.workload, document, facts.means)
    return document


def build_bare_document(facts: Facts, error: BaseException) -> Document:
    """Return the result of a run whose ranks' tallies cannot be gathered."""
    empty = [RankTally() for _ in facts.hosts]
    document = build_document(facts, empty, empty, error)
    document["warnings"].append("A rank is stuck, so the ranks' figures could not be gathered.")
    return document | dict.fromkeys(("train", "io", "evaluation", "collective", "mpiio", "checkpoint", "per_rank"))
