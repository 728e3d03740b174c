"""What bound a run, in plain words, from the figures in its result."""

from typing import Any, NamedTuple

from dlio.metrics.straggler import BRIEF_SECONDS, straggling
from dlio.units import format_bytes, format_seconds, plural
from dlio.workload import Workload
from dlio.workload.keys.network import takes_time

# AU leaves out each epoch's first step. Where waiting for that takes more of the run than this, AU hides the storage.
MOST_HIDDEN = 0.25
_WORTH_TELLING = 0.02  # from there on, AU and the share of waiting visibly add up to more than the whole
SATURATED = 0.85  # of a host's cores
MOST_AMPLIFICATION = 1.5

Document = dict[str, Any]


class Means(NamedTuple):
    """What a rank had to work with."""

    decode_threads: int = 1
    cramped: bool = False  # the queue's bound left some readers idle


def judge(workload: Workload, result: Document, means: Means) -> dict[str, str | None]:
    train = result["train"]
    if result["status"] != "ok" or not train["samples"]:
        return {"bound": None, "text": None}
    bound, text = (
        _compute(workload, result)
        or _spinning(workload, result)
        or _sync(result)
        or _framework(workload, result)
        or _data(workload, result, means)
    )
    if (times := result["io"]["read_amplification"] or 0) >= 2 * MOST_AMPLIFICATION and bound in ("storage", "client"):
        text += (
            f" {times:.1f} times the samples' bytes were read: smaller chunks or reader.access=stream may save that."
        )
    if retries := result["io"].get("retries"):
        text += f" {plural(retries, 'request')} failed and had to be made again, and the times include that."
    if means.cramped and bound in ("storage", "client"):
        text += " The queue's bound in bytes left some readers idle: raise reader.queue_bytes."
    if not workload.train.overlap and takes_time(workload) and bound in ("storage", "client"):
        text += " With train.overlap=false, all reading is waited for."
    if train["seconds"] < BRIEF_SECONDS:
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
    if result["io"]["reads"] == 0:
        return "compute", f"Nothing was read, and {computed}. That is the most that a run with these steps can reach."
    if workload.reader.read_type == "memory" and workload.train.epochs > 1:
        return (
            "compute",
            f"Only the first epoch read, and {computed}. To test the storage, use reader.read_type=on_demand.",
        )
    if (cached := result["io"]["cached_percent"] or 0) >= 50 and not slowed_by(workload, result):
        advice = _past_the_cache(workload, result["io"])
        return "compute", f"Reading kept up: {computed}. But {cached:.0f}% of the data came from memory. {advice}"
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
            "Check train.computation_time_stdev, and that no host has more ranks than cores."
        )
    else:
        advice = (
            f"Synchronising took {format_seconds(train['sync_seconds'] / train['steps'])} a step. "
            "Try larger batches with longer steps, or fewer ranks with train.accelerators_per_rank."
        )
    return "sync", f"{waited}, and for their own data for {train['stall_seconds'] / seconds:.0%}. {advice}"


def _cores_in_use(workload: Workload, result: Document, *, but_spinning: bool) -> tuple[float, str]:
    """Return the largest share of a host's cores that was in use, and that host."""
    used: dict[str, float] = {}
    room: dict[str, float] = {}
    for rank in result["per_rank"]:
        host, spinning = rank["host"], rank["compute_seconds"] * (but_spinning and workload.train.compute == "busy")
        used[host] = used.get(host, 0) + rank["cpu_seconds"] - spinning
        room[host] = room.get(host, rank["host_cores"] * result["train"]["seconds"]) - spinning
    return max((min(used[host] / room[host], 1) if room[host] > 0 else 1, host) for host in used)


def _spinning(workload: Workload, result: Document) -> tuple[str, str] | None:
    full, host = _cores_in_use(workload, result, but_spinning=False)
    ranks = [rank for rank in result["per_rank"] if rank["host"] == host]
    busy = workload.train.compute == "busy" and workload.train.computation_time
    if not busy or len(ranks) < ranks[0]["host_cores"] or full < SATURATED or slowed_by(workload, result):
        return None
    return "client", (
        f"The steps of {plural(len(ranks), 'rank')} spin on the {plural(ranks[0]['host_cores'], 'core')} of {host}, "
        f"which were {full:.0%} busy, so reading has no core of its own. Use fewer ranks or train.compute=sleep."
    )


def slowed_by(workload: Workload, result: Document) -> str | None:
    """Return the key that slows the storage on purpose, if one accounts for half of the reading or more."""
    io, storage = result["io"], workload.storage
    if not io["reading_seconds"] or not io["active_seconds"]:
        return None
    most = max(rank["bytes_read"] for rank in result["per_rank"])
    latency = (storage.added_latency or 0) / io["read_seconds"]["mean"]
    link = (
        most / storage.bandwidth_limit / min(io["active_seconds"], io["reading_seconds"])
        if storage.bandwidth_limit
        else 0
    )
    return (
        None
        if latency + link < 0.5
        else "storage.bandwidth_limit"
        if link > min(latency, 0.8)
        else "storage.added_latency"
    )


def _past_the_cache(workload: Workload, io: Document) -> str:
    if io["cached_from"] == "file system":
        return "To test a storage device, put the dataset on one."
    if workload.reader.odirect:
        return "This file system caches even direct reads."
    if workload.reader.use_framework_loader:
        evicts = workload.reader.cache == "evict"
        return "To test the storage, " + ("let nothing else hold the files." if evicts else "use reader.cache=evict.")
    evicting = "" if workload.reader.cache == "evict" else "reader.cache=evict or "
    return f"To test the storage, use {evicting}reader.odirect=true."


def _waited(train: Document) -> str:
    text = f"Steps waited for data for {train['longest_stall_seconds'] / train['seconds']:.0%} of the time"
    first = train["first_stall_seconds"] / train["seconds"]
    if train["au_percent"] and first >= _WORTH_TELLING:
        text += f" ({first:.0%} for an epoch's first batch, which AU leaves out)"
    return text


def _framework(workload: Workload, result: Document) -> tuple[str, str] | None:
    """A framework's loader shows no timings, so its CPU time has to tell computing from waiting."""
    if not workload.reader.use_framework_loader:
        return None
    train, reader, ranks = result["train"], workload.reader, result["per_rank"]
    name, seconds = "tf.data" if reader.access == "stream" else "the DataLoader", train["seconds"]
    waited = _waited(train)
    spinning = workload.train.compute == "busy"
    cores = max(rank["cpu_seconds"] - spinning * rank["compute_seconds"] for rank in ranks) / seconds
    lanes = reader.read_threads * workload.train.accelerators_per_rank
    if reader.access == "stream" and workload.dataset.format != "tfrecord":
        lanes = 1  # the generators share one interpreter
    compare = "Compare with reader.use_framework_loader=false, which times each request."
    used = f"{name} used {cores:.1f} cores for {plural(lanes, 'reader')}"
    if cores >= lanes / 2 or _cores_in_use(workload, result, but_spinning=True)[0] >= SATURATED:
        return "client", f"{waited}, and {used}, so its own work is the limit. {compare}"
    if reader.preprocess_time * train["samples"] / len(ranks) / (reader.computation_threads or lanes) > seconds / 2:
        return "client", f"{waited}, mostly for reader.preprocess_time. Try more threads."
    if (result["io"]["cached_percent"] or 0) >= 90:
        return "client", f"{waited}, though the data came from memory. {_past_the_cache(workload, result['io'])}"
    return "storage", f"{waited}, and {used}, so they mostly waited: for the storage, or to start. {compare}"


def _data(workload: Workload, result: Document, means: Means) -> tuple[str, str]:
    train, io, reader = result["train"], result["io"], workload.reader
    seconds, stall, active = train["seconds"], train["stall_seconds"], io["active_seconds"]
    waited = _waited(train)
    reading, working = io["reading_seconds"] + io["opening_seconds"], io["decode_seconds"] + io["preprocess_seconds"]
    in_step = result["mpiio"] and result["mpiio"]["collective"]  # one call at a time, whatever the threads
    lanes = 1 if in_step else reader.read_threads * workload.train.accelerators_per_rank
    more = "more ranks, or other storage.mpiio_hints" if in_step else "more reader.read_threads"
    reading_ranks = max(1, len(result["collective"]["groups"]) if result["collective"] else result["ranks"])
    a_decoder, a_reader = working / means.decode_threads / result["ranks"], reading / lanes / reading_ranks
    if a_decoder > a_reader and working > stall / 4:
        key = "reader.computation_threads" if reader.computation_threads else "reader.read_threads"
        needs_cores = ", if there are cores for them" if io["decode_seconds"] > io["preprocess_seconds"] else ""
        return "client", (
            f"{waited}. A thread spent {format_seconds(a_decoder)} decoding and preprocessing, against "
            f"{format_seconds(a_reader)} reading. Try more {key}{needs_cores}."
        )
    if min(reading, active) <= stall / 2:
        idle = (
            f"reads were under way for only {min(reading, active) / seconds:.0%} of it"
            if reading
            else "nothing was read"
        )
        return "client", (
            f"{waited}, but {idle}. "
            "The limit is this client's own work for each step and batch, which a longer step or a larger batch hides."
        )
    in_turn = not reader.computation_threads and workload.storage.engine != "io_uring" and not result["collective"]
    rate = f"{format_bytes(io['bytes_read'] / active * (1 + in_turn * working / reading))}/s"
    full, host = _cores_in_use(workload, result, but_spinning=True)
    if full >= SATURATED and seconds >= BRIEF_SECONDS:
        return "client", (
            f"{waited}, and the ranks on {host} used {full:.0%} of their cores. "
            "This client's CPU is the limit: use more cores or hosts, or larger requests."
        )
    if key_of_limit := slowed_by(workload, result):
        remedy = "Raise that limit" if key_of_limit == "storage.bandwidth_limit" else f"Try {more}"
        return "storage", f"{waited}. The storage, slowed by {key_of_limit}, gave {rate} while it was read. {remedy}."
    if (io["cached_percent"] or 0) >= 90:
        return "client", (
            f"{waited}, though the data came from memory, at {rate}. This client's CPU is the limit: try {more}. "
            + _past_the_cache(workload, io)
        )
    took = f"{format_seconds(io['read_seconds']['mean'])} a request"
    if io["opening_seconds"] > io["reading_seconds"]:
        return "storage", (
            f"{waited}. The storage took {format_seconds(io['open_seconds']['mean'])} to open a file, against {took}, "
            f"so its metadata is the limit. Try fewer and larger files, or {more}."
        )
    return "storage", (
        f"{waited}. The storage gave {rate} while it was read, and took {took}. "
        f"Try {more}; if the rate stays the same, that is the storage's limit."
    )
