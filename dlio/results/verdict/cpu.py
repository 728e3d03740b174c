"""The evidence that the client's cores were the limit."""

from dlio.meters.contention import SATURATED
from dlio.results.models.run import Rank
from dlio.results.ranks import BRIEF_SECONDS
from dlio.results.verdict.evidence import Evidence
from dlio.results.verdict.throttling import slowed_by
from dlio.units import format_seconds


def _cores(rank: Rank) -> str:
    return "1 core" if rank.host_cores == 1 else f"{rank.host_cores:g} cores"


def spun_seconds(run: Evidence, rank: Rank) -> float:
    return (rank.compute_seconds or 0) if run.settings.train.compute == "busy" else 0


def own_use(run: Evidence, *, but_spinning: bool) -> tuple[float, str]:
    """Return the largest share of a host's cores that its ranks used, and that host."""
    used: dict[str, float] = {}
    room: dict[str, float] = {}
    for rank in run.ranks:
        host = rank.host
        spun = spun_seconds(run, rank) if but_spinning else 0
        used[host] = used.get(host, 0) + (rank.cpu_seconds or 0) - spun
        room[host] = room.get(host, rank.host_cores * run.time.seconds) - spun
    return max((min(used[host] / room[host], 1) if room[host] > 0 else 1, host) for host in used)


def crowding(run: Evidence, rank: Rank | None = None) -> str | None:
    """Say so if the cores of `rank`, or of any rank, were full."""
    rank = rank or max(run.ranks, key=lambda rank: rank.cores_busy_percent or 0)
    busy = rank.cores_busy_percent or 0
    if busy < 100 * SATURATED or run.time.seconds < BRIEF_SECONDS:
        return None
    return (
        f"The {_cores(rank)} that the ranks may use on {rank.host} {'was' if rank.host_cores == 1 else 'were'} "
        f"{busy:.0f}% busy, other processes included. Use an idle host, or more cores."
    )


def spinning(run: Evidence) -> str | None:
    full, host = own_use(run, but_spinning=False)
    ranks = [rank for rank in run.ranks if rank.host == host]
    spins = run.settings.train.compute == "busy" and run.settings.train.computation_time
    if not spins or len(ranks) < ranks[0].host_cores or full < SATURATED or slowed_by(run):
        return None
    return (
        f"Steps spin on the {_cores(ranks[0])} of {host}, and the ranks there used {full:.0%} of that, "
        "so reading has no core of its own. Use fewer ranks or train.compute=sleep."
    )


def late_steps(run: Evidence) -> str | None:
    """One rank's late step holds up all the others, so the latest rank counts."""
    latest = max(run.ranks, key=lambda rank: rank.late_seconds or 0)
    if (latest.late_seconds or 0) <= max(2 * run.idle.data_seconds, run.idle.rank_seconds / 2):
        return None
    cause = crowding(run, latest) or (
        f"On {latest.host} they waited for a core or for the loader's threads, or the process was suspended. "
        "Try a longer step with a larger batch, or more cores."
    )
    return f"Steps ended late, which took {run.share('late_seconds')} of the time. {cause}"


def starved_readers(run: Evidence) -> str | None:
    """A reader that waits for a core looks like a slow read. The kernel knows better, where dlio has the threads."""
    frozen = max(run.ranks, key=lambda rank: rank.suspended_seconds)
    if frozen.suspended_seconds > run.idle.data_seconds / 2:
        return f"The process on {frozen.host} did not run for {format_seconds(frozen.suspended_seconds)}."
    if any(rank.core_wait_seconds is None for rank in run.ranks):
        return crowding(run)
    rank = max(run.ranks, key=lambda rank: rank.core_wait_seconds or 0)
    waited = rank.core_wait_seconds or 0
    crowded = crowding(run, rank)
    if run.time.seconds < BRIEF_SECONDS or waited <= run.idle.data_seconds / (4 if crowded else 2):
        return None
    cause = crowded or f"The ranks on {rank.host} may use {_cores(rank)}: give them more, or an idle host."
    return f"A reader waited for a core for {format_seconds(waited)}. {cause}"
