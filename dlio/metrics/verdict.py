"""What bound a run, in plain words, from the figures in its result."""

from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

from dlio.units import format_bytes, format_seconds, plural
from dlio.workload import Workload

# AU leaves out each epoch's first step. Where waiting for that takes more of the run than this, AU hides the storage.
MOST_HIDDEN = 0.25
_SATURATED = 0.85  # of a host's cores
_BRIEF_SECONDS = 0.1  # a scheduler's hiccup is a large part of anything shorter

Document = dict[str, Any]


class Means(NamedTuple):
    """What a rank had to work with."""

    decode_threads: int = 1
    cramped: bool = False  # the queue's bound left some readers idle


def find_straggler(ranks: Sequence[Document], seconds: float | None) -> Document | None:
    """Return the rank that the others waited for through a fifth of the run or more, if there is one."""
    working = [rank for rank in ranks if rank["samples"]]
    if len(working) < 2 or not seconds:
        return None
    slowest = max(working, key=lambda rank: rank["compute_seconds"] + rank["stall_seconds"])

    def excess(name: str) -> float:
        return float(slowest[name] - median(rank[name] for rank in working if rank is not slowest))

    behind, own = (
        excess("compute_seconds") + excess("stall_seconds"),
        slowest["compute_seconds"] + slowest["stall_seconds"],
    )
    if behind < max(seconds / 5, _BRIEF_SECONDS):
        return None
    if excess("samples") / slowest["samples"] > 0.5 * behind / own:
        cause = "share"
    else:
        cause = "data" if excess("stall_seconds") > excess("compute_seconds") else "compute"
    return {"rank": slowest["rank"], "host": slowest["host"], "cause": cause, "seconds": behind}


def straggling(result: Document) -> str:
    straggler = result["straggler"]
    cause = {
        "share": "it was dealt more samples. Even out the files, or use reader.file_access=shared",
        "data": "its data came more slowly. Look at that host's path to the storage, and at the files that it read",
        "compute": "its steps took longer. Look for other work on that host, or more ranks than cores",
    }[straggler["cause"]]
    share = straggler["seconds"] / result["train"]["seconds"]
    return f"Rank {straggler['rank']}, on {straggler['host']}, straggled for {share:.0%} of the run: {cause}."


def judge(workload: Workload, result: Document, means: Means) -> dict[str, str | None]:
    train = result["train"]
    if result["status"] != "ok" or not train["samples"]:
        return {"bound": None, "text": None}
    bound, text = _compute(workload, result) or _sync(result) or _data(workload, result, means)
    if means.cramped and bound in ("storage", "client"):
        text += " The queue's bound in bytes left some readers idle: raise reader.queue_bytes."
    if not workload.train.overlap and workload.train.computation_time and bound in ("storage", "client"):
        text += " With train.overlap=false, all reading is waited for."
    if train["seconds"] < _BRIEF_SECONDS:
        text += f" A run of {format_seconds(train['seconds'])} is too short to rely on: use more samples."
    return {"bound": bound, "text": text}


def _compute(workload: Workload, result: Document) -> tuple[str, str] | None:
    train, wanted = result["train"], workload.metric.au
    busy, seconds = train["au_percent"], train["seconds"]
    idle_ranks = train["empty_steps"] > (1 - wanted) * train["steps"] * result["ranks"]
    if busy is None or idle_ranks or train["first_stall_seconds"] > MOST_HIDDEN * seconds:
        busy = 100 * train["compute_seconds"] / seconds
    if busy < 100 * wanted:
        return None
    when = "the steps in which they had a batch" if train["empty_steps"] and not idle_ranks else "the time"
    computed = f"the accelerators computed for {busy:.1f}% of {when}"
    if not result["io"]["reads"]:
        return "compute", f"Nothing was read, and {computed}. That is the most that a run with these steps can reach."
    if (result["io"]["cached_percent"] or 0) >= 50:
        return "compute", f"Reading kept up: {computed}. The data came from memory; evict it to test the storage."
    return "compute", f"The storage kept up: {computed}. To find its limit, add accelerators or shorten the step."


def _sync(result: Document) -> tuple[str, str] | None:
    """A rank that waits for another one's data waits for data, so only the rest counts as waiting for ranks."""
    train, straggler = result["train"], result["straggler"]
    seconds, for_data = train["seconds"], train["longest_stall_seconds"]
    waited = f"Ranks waited for each other for {train['sync_seconds'] / seconds:.0%} of the time"
    if result["ranks"] == 1:
        return None
    if straggler and straggler["cause"] == "data" and straggler["seconds"] > for_data / 2:
        return "sync", f"{waited}. {straggling(result)}"
    if train["stall_seconds"] + train["sync_seconds"] - for_data <= for_data:
        return None
    if straggler:
        return "sync", f"{waited}. {straggling(result)}"
    steps = train["step_seconds"]
    if train["empty_steps"] > 0.05 * train["steps"] * result["ranks"]:
        advice = f"{plural(train['empty_steps'], 'step')} had no batch: deal the ranks equal shares."
    elif steps["p99"] > 1.1 * steps["p50"]:
        advice = (
            f"Each step lasts as long as the slowest rank's, and steps vary: the median is "
            f"{format_seconds(steps['p50'])} and the 99th percentile {format_seconds(steps['p99'])}. "
            "Look at train.computation_time_stdev, and for more ranks than cores."
        )
    else:
        advice = (
            f"Synchronising took {format_seconds(train['sync_seconds'] / train['steps'])} a step. "
            "Try larger batches with longer steps, or fewer ranks with train.accelerators_per_rank."
        )
    return "sync", f"{waited}, and for data for {for_data / seconds:.0%}. {advice}"


def _fullest_host(workload: Workload, result: Document) -> tuple[float, str]:
    """Return the largest share of a host's cores that was in use, apart from steps that spin, and that host."""
    used: dict[str, float] = {}
    room: dict[str, float] = {}
    for rank in result["per_rank"]:
        host, spinning = rank["host"], rank["compute_seconds"] * (workload.train.compute == "busy")
        used[host] = used.get(host, 0) + rank["cpu_seconds"] - spinning
        room[host] = room.get(host, rank["host_cores"] * result["train"]["seconds"]) - spinning
    return max((used[host] / room[host] if room[host] > 0 else 1, host) for host in used)


def _data(workload: Workload, result: Document, means: Means) -> tuple[str, str]:
    train, io, storage, reader = result["train"], result["io"], workload.storage, workload.reader
    seconds, stall, active = train["seconds"], train["stall_seconds"], io["active_seconds"]
    waited = f"Steps waited for data for {train['longest_stall_seconds'] / seconds:.0%} of the time"
    reading, working = io["reading_seconds"] + io["opening_seconds"], io["decode_seconds"] + io["preprocess_seconds"]
    in_step = result["mpiio"] and result["mpiio"]["collective"]  # one call at a time, whatever the threads
    lanes = 1 if in_step else reader.read_threads * workload.train.accelerators_per_rank
    more = "more ranks, or other storage.mpiio_hints" if in_step else "more reader.read_threads"
    if working / means.decode_threads > reading / lanes:
        return "client", (
            f"{waited}, and threads spent {format_seconds(working)} decoding and preprocessing against "
            f"{format_seconds(reading)} reading. Try more threads, if there are cores for them."
        )
    if min(reading, active) <= stall / 2:
        return "client", (
            f"{waited}, but reads were under way for only {min(reading, active) / seconds:.0%} of it. "
            "The rest is this client's own work for each step and batch, which a longer step or a larger batch hides."
        )
    rate = f"{format_bytes(io['bytes_read'] / active)}/s while it was being read"
    full, host = _fullest_host(workload, result)
    if full >= _SATURATED and seconds >= _BRIEF_SECONDS:
        return "client", (
            f"{waited}, and the ranks on {host} used {min(full, 1):.0%} of their cores, reading {rate}. "
            "This client's CPU is the limit: use more cores or hosts, or larger requests."
        )
    if storage.added_latency or storage.bandwidth_limit:
        remedy = "Raise storage.bandwidth_limit" if storage.bandwidth_limit else f"Try {more}"
        return "storage", f"{waited}. The storage, slowed on purpose, gave {rate}. {remedy}."
    if (io["cached_percent"] or 0) >= 90:
        return "client", (
            f"{waited}, though the data came from memory, at {rate}. This client's CPU is the limit: "
            f"try {more}. To test the storage, use reader.cache=evict or reader.odirect=true."
        )
    took = f"{format_seconds(io['read_seconds']['mean'])} a request"
    if io["opening_seconds"] > io["reading_seconds"]:
        return "storage", (
            f"{waited}. The storage took {format_seconds(io['open_seconds']['mean'])} to open a file, against {took}, "
            f"so its metadata is the limit. Try fewer and larger files, or {more}."
        )
    return "storage", (
        f"{waited}. The storage gave {rate}, and took {took}. "
        f"Try {more}; if the rate stays the same, that is the storage's limit."
    )
