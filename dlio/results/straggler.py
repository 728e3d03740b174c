"""The rank that the others wait for."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from dlio.units import format_seconds

BRIEF_SECONDS = 0.1  # a scheduler's hiccup is a large part of anything shorter

_CAUSES = {
    "share": "it was dealt more samples. Even out the files, or use reader.file_access=shared",
    "data": "its data came more slowly. Look at that host's path to the storage, and at the files that it read",
    "compute": "its steps took longer. Look for other work on that host, or more ranks than cores",
}


def _own_seconds(rank: dict[str, Any]) -> float:
    return float(rank["compute_seconds"] + rank["late_seconds"] + rank["stall_seconds"])


def find_straggler(ranks: Sequence[dict[str, Any]], seconds: float | None) -> dict[str, Any] | None:
    """Return the rank that the others waited for through a fifth of the run or more, if there is one."""
    working = [rank for rank in ranks if rank["samples"]]
    if len(working) < 2 or not seconds:
        return None
    slowest = max(working, key=_own_seconds)

    def excess(name: str) -> float:
        return float(slowest[name] - median(rank[name] for rank in working if rank is not slowest))

    in_steps = excess("compute_seconds") + excess("late_seconds")
    behind = in_steps + excess("stall_seconds")
    if behind < max(seconds / 5, BRIEF_SECONDS):
        return None
    if excess("samples") / slowest["samples"] * _own_seconds(slowest) > behind / 2:
        cause = "share"
    elif in_steps > behind / 2:
        cause = "compute"
    elif excess("active_seconds") > max(behind / 2, slowest["active_seconds"] / 5):
        cause = "data"
    else:  # of ranks that read equally fast, the one that is a little behind does all the stalling
        return None
    return {"rank": slowest["rank"], "host": slowest["host"], "cause": cause, "seconds": behind}


def straggling(result: Mapping[str, Any]) -> str:
    rank, host, cause, seconds = result["straggler"].values()
    return f"Rank {rank}, on {host}, straggled for {format_seconds(seconds)}: {_CAUSES[cause]}."
