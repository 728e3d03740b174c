"""What bound a run, in plain words, from the figures in its result."""

from typing import Any

from dlio.units import format_bytes, format_seconds
from dlio.workload import Workload

# AU leaves out each epoch's first step. Where waiting for that takes more of the run than this, AU hides the storage.
MOST_HIDDEN = 0.25


def judge(workload: Workload, result: dict[str, Any], *, cramped: bool) -> dict[str, str | None]:
    train = result["train"]
    if result["status"] != "ok" or not train["samples"]:
        return {"bound": None, "text": None}
    bound, text = _bound(workload, result)
    if cramped and bound in ("storage", "client"):
        text += " The queue's bound in bytes left some readers idle: raise reader.queue_bytes."
    if not workload.train.overlap and workload.train.computation_time and bound in ("storage", "client"):
        text += " With train.overlap=false, all reading is waited for."
    return {"bound": bound, "text": text}


def _bound(workload: Workload, result: dict[str, Any]) -> tuple[str, str]:
    train, io, storage = result["train"], result["io"], workload.storage
    seconds, stall, sync = train["seconds"], train["stall_seconds"], train["sync_seconds"]
    busy = train["au_percent"]
    if busy is None or train["first_stall_seconds"] > MOST_HIDDEN * seconds:
        busy = 100 * train["compute_seconds"] / seconds
    if busy >= 100 * workload.metric.au:
        when = "the steps in which they had a batch" if train["empty_steps"] else "the time"
        return "compute", f"The storage kept up: the accelerators computed for {busy:.1f}% of {when}."
    if sync > stall:
        return "sync", (
            f"Ranks waited for each other for {sync / seconds:.0%} of the time, and for data for "
            f"{stall / seconds:.0%}. Look for uneven shares, a slow host, or more ranks than cores."
        )
    waited = f"Steps waited for data for {stall / seconds:.0%} of the time"
    reading, active = (io["read_seconds"]["mean"] or 0) * io["reads"], io["active_seconds"]
    working = io["decode_seconds"] + io["preprocess_seconds"]
    if working > reading:
        return "client", (
            f"{waited}, and threads spent {format_seconds(working)} decoding and preprocessing against "
            f"{format_seconds(reading)} reading. Try more threads, if there are cores for them."
        )
    if min(reading, active) < stall / 2:
        return "client", (
            f"{waited}, but reads were under way for only {min(reading, active) / seconds:.0%} of it. "
            "The rest is this client's own work for each step and batch, which a longer step or a larger batch hides."
        )
    rate = f"{format_bytes(io['bytes_read'] / active)}/s while it was being read"
    if storage.added_latency or storage.bandwidth_limit:
        return "storage", f"{waited}. The storage, slowed on purpose, gave {rate}."
    if (io["cached_percent"] or 0) >= 90:
        return "client", f"{waited}, though the data came from memory, at {rate}. This host's CPU is the limit."
    return "storage", (
        f"{waited}. The storage gave {rate}, and took {format_seconds(io['read_seconds']['mean'])} a request. "
        "Try more reader.read_threads; if the rate stays the same, that is the storage's limit."
    )
