"""The result's figures for each rank, and the rank that the others wait for."""

from collections.abc import Callable, Sequence
from statistics import median
from typing import Literal

from dlio.meters.contention import busy_percent
from dlio.meters.stats import RankStats
from dlio.results.models.run import Rank, Straggler
from dlio.units import format_seconds

BRIEF_SECONDS = 0.1  # A scheduler's hiccup is a large part of anything shorter.

_CAUSES = {
    "share": "it was dealt more samples. Even out the files, or use reader.file_access=shared",
    "data": "its data came more slowly. Look at that host's path to the storage, and at the files that it read",
    "compute": "its steps took longer. Look for other work on that host, or more ranks than cores",
}


def _rank(number: int, host: str, host_cores: int, stats: RankStats, *, counted: bool) -> Rank:
    epochs = stats.epochs
    readings = [epoch.reading for epoch in epochs]
    waits = [reading.core_wait_seconds for reading in readings if reading.core_wait_seconds is not None]
    return Rank(
        rank=number,
        host=host,
        host_cores=min(host_cores, stats.core_quota),
        samples=sum(epoch.samples for epoch in epochs),
        bytes_read=sum(reading.bytes_read for reading in readings) if counted else None,
        compute_seconds=sum(epoch.compute_seconds for epoch in epochs) if epochs else None,
        late_seconds=sum(epoch.late_seconds for epoch in epochs) if epochs else None,
        stall_seconds=sum(epoch.stall_seconds for epoch in epochs) if epochs else None,
        sync_seconds=sum(epoch.sync_seconds for epoch in epochs) if epochs else None,
        cpu_seconds=sum(epoch.cpu_seconds for epoch in epochs) if epochs else None,
        active_seconds=sum(reading.active_seconds for reading in readings) if counted else None,
        core_wait_seconds=sum(waits) if waits else None,
        suspended_seconds=stats.timeline.suspended_seconds,
        cores_busy_percent=busy_percent([epoch.core_use for epoch in epochs]),
        peak_rss_bytes=stats.peak_rss_bytes,
    )


def rank_figures(hosts: Sequence[str], ranks: Sequence[RankStats], *, counted: bool) -> list[Rank]:
    """`hosts` has each rank's. The reads of someone else's loader are not `counted`."""
    cores: dict[str, frozenset[int]] = {}
    for host, stats in zip(hosts, ranks, strict=True):
        cores[host] = cores.get(host, frozenset()) | stats.cores
    return [_rank(number, host, len(cores[host]), ranks[number], counted=counted) for number, host in enumerate(hosts)]


def _own_seconds(rank: Rank) -> float:
    return (rank.compute_seconds or 0) + (rank.late_seconds or 0) + (rank.stall_seconds or 0)


def find_straggler(ranks: Sequence[Rank], seconds: float | None) -> Straggler | None:
    """Return the rank that the others waited for through a fifth of the run or more, if there is one."""
    working = [rank for rank in ranks if rank.samples]
    if len(working) < 2 or not seconds:
        return None
    slowest = max(working, key=_own_seconds)

    def excess(figure: Callable[[Rank], float | None]) -> float:
        return (figure(slowest) or 0) - median(figure(rank) or 0 for rank in working if rank is not slowest)

    in_steps = excess(lambda rank: rank.compute_seconds) + excess(lambda rank: rank.late_seconds)
    behind = in_steps + excess(lambda rank: rank.stall_seconds)
    if behind < max(seconds / 5, BRIEF_SECONDS):
        return None
    cause: Literal["data", "compute", "share"]
    if excess(lambda rank: rank.samples) / slowest.samples * _own_seconds(slowest) > behind / 2:
        cause = "share"
    elif in_steps > behind / 2:
        cause = "compute"
    elif excess(lambda rank: rank.active_seconds) > max(behind / 2, (slowest.active_seconds or 0) / 5):
        cause = "data"
    else:  # Of ranks that read equally fast, the one that is a little behind does all the stalling.
        return None
    return Straggler(rank=slowest.rank, host=slowest.host, cause=cause, seconds=behind)


def describe_straggler(straggler: Straggler) -> str:
    behind = format_seconds(straggler.seconds)
    return f"Rank {straggler.rank}, on {straggler.host}, straggled for {behind}: {_CAUSES[straggler.cause]}."
