"""The verdicts that blame the client's cores."""

from collections.abc import Mapping
from typing import Any

from dlio.meters.contention import SATURATED
from dlio.results.stall_breakdown import StallBreakdown
from dlio.results.straggler import BRIEF_SECONDS
from dlio.results.throttling import slowed_by
from dlio.results.time_breakdown import share
from dlio.units import format_seconds
from dlio.workload import Workload

Document = Mapping[str, Any]


def _cores(rank: Document) -> str:
    return f"{rank['host_cores']:g} core{'s' * (rank['host_cores'] != 1)}"


def _spun_seconds(workload: Workload, rank: Document) -> float:
    return float(rank["compute_seconds"]) if workload.train.compute == "busy" else 0


def own_use(workload: Workload, result: Document, *, but_spinning: bool) -> tuple[float, str]:
    """Return the largest share of a host's cores that its ranks used, and that host."""
    used: dict[str, float] = {}
    room: dict[str, float] = {}
    for rank in result["per_rank"]:
        host = rank["host"]
        spun = _spun_seconds(workload, rank) if but_spinning else 0
        used[host] = used.get(host, 0) + rank["cpu_seconds"] - spun
        room[host] = room.get(host, rank["host_cores"] * result["train"]["seconds"]) - spun
    return max((min(used[host] / room[host], 1) if room[host] > 0 else 1, host) for host in used)


def crowding(result: Document, rank: Document | None = None) -> str | None:
    """Say so if the cores of `rank`, or of any rank, were full."""
    rank = rank or max(result["per_rank"], key=lambda rank: rank["cores_busy_percent"] or 0)
    busy = rank["cores_busy_percent"] or 0
    if busy < 100 * SATURATED or result["train"]["seconds"] < BRIEF_SECONDS:
        return None
    return (
        f"The {_cores(rank)} that the ranks may use on {rank['host']} {'was' if rank['host_cores'] == 1 else 'were'} "
        f"{busy:.0f}% busy, other processes included. Use an idle host, or more cores."
    )


def spinning(workload: Workload, result: Document) -> str | None:
    full, host = own_use(workload, result, but_spinning=False)
    ranks = [rank for rank in result["per_rank"] if rank["host"] == host]
    spins = workload.train.compute == "busy" and workload.train.computation_time
    if not spins or len(ranks) < ranks[0]["host_cores"] or full < SATURATED or slowed_by(workload, result):
        return None
    return (
        f"Steps spin on the {_cores(ranks[0])} of {host}, and the ranks there used {full:.0%} of that, "
        "so reading has no core of its own. Use fewer ranks or train.compute=sleep."
    )


def late_steps(result: Document, losses: StallBreakdown) -> str | None:
    """One rank's late step holds up all the others, so the latest rank counts."""
    latest = max(result["per_rank"], key=lambda rank: rank["late_seconds"])
    if latest["late_seconds"] <= max(2 * losses.data_seconds, losses.rank_seconds / 2):
        return None
    cause = crowding(result, latest) or (
        f"On {latest['host']} they waited for a core or for the readers' threads, or the process was suspended. "
        "Try a longer step with a larger batch, or more cores."
    )
    return f"Steps ended late, which took {share(result['train'], 'late_seconds')} of the time. {cause}"


def starved_readers(result: Document, losses: StallBreakdown) -> str | None:
    """A reader that waits for a core looks like a slow read. The kernel knows better, where dlio has the threads."""
    frozen = max(result["per_rank"], key=lambda rank: rank["suspended_seconds"])
    if frozen["suspended_seconds"] > losses.data_seconds / 2:
        return f"The process on {frozen['host']} did not run for {format_seconds(frozen['suspended_seconds'])}."
    if any(rank["core_wait_seconds"] is None for rank in result["per_rank"]):
        return crowding(result)
    rank = max(result["per_rank"], key=lambda rank: rank["core_wait_seconds"])
    crowded = crowding(result, rank)
    if result["train"]["seconds"] < BRIEF_SECONDS or rank["core_wait_seconds"] <= losses.data_seconds / (
        4 if crowded else 2
    ):
        return None
    cause = crowded or f"The ranks on {rank['host']} may use {_cores(rank)}: give them more, or an idle host."
    return f"A reader waited for a core for {format_seconds(rank['core_wait_seconds'])}. {cause}"
