"""Whose doing it was that steps waited for data: the storage's or the client's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dlio.meters.contention import SATURATED
from dlio.results.outages import describe_outages
from dlio.results.stall_breakdown import StallBreakdown
from dlio.results.straggler import BRIEF_SECONDS
from dlio.results.throttling import least_seconds, slowed_by
from dlio.results.time_breakdown import share
from dlio.results.verdict_cpu import own_use, starved_readers
from dlio.units import format_bytes, format_seconds, plural
from dlio.workload import Workload

Document = Mapping[str, Any]

_WORTH_TELLING = 0.02  # from there on, AU and the share of waiting visibly add up to more than the whole
_BINDING = 0.75  # of the steps' time, for a limit that is set on purpose


class ReaderLimits(NamedTuple):
    """What a rank had to work with."""

    decode_threads: int = 1
    cramped: bool = False  # the queue's bound left some readers idle


def limit_binds(workload: Workload, result: Document, losses: StallBreakdown) -> bool:
    """Return whether slowing on purpose explains most of the loss, so that a better client would gain little."""
    least = least_seconds(workload, result)
    explained = least - losses.compute_seconds
    binds = least >= _BINDING * losses.step_seconds and explained > losses.in_steps_seconds / 2
    return binds and bool(slowed_by(workload, result))


def past_the_cache(workload: Workload, io: Document) -> str:
    if io["cached_from"] == "file system":
        return "To test a storage device, put the dataset on one."
    if workload.reader.odirect:
        return "This file system caches even direct reads."
    if workload.reader.use_framework_loader:
        evicts = workload.reader.cache == "evict"
        return "To test the storage, " + ("let nothing else hold the files." if evicts else "use reader.cache=evict.")
    evicting = "" if workload.reader.cache == "evict" else "reader.cache=evict or "
    return f"To test the storage, use {evicting}reader.odirect=true."


def holes(io: Document) -> str | None:
    """Say so if the kernel made up most of the bytes, which is neither a cache's doing nor the storage's."""
    if (io["unwritten_percent"] or 0) < 50:
        return None
    return (
        f"{io['unwritten_percent']:.0f}% of the bytes are holes in sparse files, which no storage has to fetch. "
        "To test the storage, write real data to them."
    )


def _waited(result: Document) -> str:
    train = result["train"]
    text = f"Steps waited for data for {share(train, 'stall_seconds')} of the time"
    if train["au_percent"] and train["first_stall_seconds"] >= _WORTH_TELLING * train["seconds"]:
        text += f" ({share(train, 'first_stall_seconds')} for an epoch's first batch, which AU leaves out)"
    if result["ranks"] > 1:
        text += f" and for other ranks for {share(train, 'sync_seconds')}"
    return text


def outage(result: Document, losses: StallBreakdown) -> str | None:
    """Name the outages if they explain most of the wait for data, and that is the largest loss."""
    outages = result["train"]["outages"]
    if losses.data_seconds < max(losses.late_seconds, losses.rank_seconds):
        return None
    if not outages or sum(one["seconds"] for one in outages) <= losses.data_seconds / 2:
        return None
    return f"{_waited(result)}. {describe_outages(outages)} Look at the servers and the network, and run again."


def _of_a_framework(workload: Workload, result: Document, losses: StallBreakdown) -> tuple[str, str]:
    """A framework's loader shows no timings, so its CPU time has to tell computing from waiting."""
    train = result["train"]
    reader = workload.reader
    ranks = result["per_rank"]
    seconds = train["seconds"]
    waited = _waited(result)
    spinning = workload.train.compute == "busy"
    cores = max(rank["cpu_seconds"] - spinning * rank["compute_seconds"] for rank in ranks) / seconds
    tracks = reader.read_threads * workload.train.accelerators_per_rank
    if reader.access == "stream" and workload.dataset.format != "tfrecord":
        tracks = 1  # the generators share one interpreter
    compare = "Compare with reader.use_framework_loader=false, which times each request."
    name = "tf.data" if reader.access == "stream" else "the DataLoader"
    used = f"{name} used {cores:.1f} cores for {plural(tracks, 'reader')}"
    if cores >= tracks / 2 or own_use(workload, result, but_spinning=True)[0] >= SATURATED:
        return "client", f"{waited}, and {used}, so its own work is the limit. {compare}"
    if reader.preprocess_time * train["samples"] / len(ranks) / (reader.computation_threads or tracks) > seconds / 2:
        return "client", f"{waited}, mostly for reader.preprocess_time. Try more threads."
    if (result["io"]["cached_percent"] or 0) >= 90:
        return "client", f"{waited}, though the data came from memory. {past_the_cache(workload, result['io'])}"
    if cause := holes(result["io"]) or starved_readers(result, losses):
        return "client", f"{waited}. {cause}"
    return "storage", f"{waited}, and {used}, so they mostly waited: for the storage, or to start. {compare}"


def _in_step(result: Document) -> bool:
    """Return whether ranks make one collective call at a time, whatever their threads."""
    return bool(result["mpiio"] and result["mpiio"]["collective"])


def _own_work(workload: Workload, result: Document, limits: ReaderLimits) -> str | None:
    """Finish the sentence on the wait, if decoding, scheduling or the ranks' use of their cores explains it."""
    train = result["train"]
    io = result["io"]
    reader = workload.reader
    reading = io["reading_seconds"] + io["opening_seconds"]
    working = io["decode_seconds"] + io["preprocess_seconds"]
    tracks = 1 if _in_step(result) else reader.read_threads * workload.train.accelerators_per_rank
    reading_ranks = max(1, len(result["collective"]["groups"]) if result["collective"] else result["ranks"])
    a_decoder = working / limits.decode_threads / result["ranks"]
    a_reader = reading / tracks / reading_ranks
    under_way = min(reading / reading_ranks, io["active_seconds"])
    reads_alone_fit = under_way < train["compute_seconds"] and a_decoder > a_reader / 3
    if (a_decoder > a_reader or reads_alone_fit) and working > train["stall_seconds"] / 4:
        key = "reader.computation_threads" if reader.computation_threads else "reader.read_threads"
        needs_cores = ", if there are cores for them" if io["decode_seconds"] > io["preprocess_seconds"] else ""
        return (
            f". A thread spent {format_seconds(a_decoder)} decoding and preprocessing, against "
            f"{format_seconds(a_reader)} reading. Try more {key}{needs_cores}."
        )
    if min(reading, io["active_seconds"]) <= train["stall_seconds"] / 2:
        idle = f"reads were under way for only {format_seconds(under_way)}" if reading else "nothing was read"
        return (
            f", but {idle}. "
            "The limit is this client's own work for each step and batch, which a longer step or a larger batch hides."
        )
    full, host = own_use(workload, result, but_spinning=True)
    if full >= SATURATED and train["seconds"] >= BRIEF_SECONDS:
        return (
            f", and the ranks on {host} used {full:.0%} of their cores. "
            "This client's CPU is the limit: use more cores or hosts, or larger requests."
        )
    return None


def waited_for_data(
    workload: Workload, result: Document, losses: StallBreakdown, limits: ReaderLimits
) -> tuple[str, str]:
    if workload.reader.use_framework_loader:
        return _of_a_framework(workload, result, losses)
    io = result["io"]
    waited = _waited(result)
    if not slowed_by(workload, result) and (sparse := holes(io)):
        return "client", f"{waited}, though {sparse}"
    if not limit_binds(workload, result, losses):
        if own_work := _own_work(workload, result, limits):
            return "client", waited + own_work
        if starved := starved_readers(result, losses):
            return "client", f"{waited}. {starved}"
    more = "more ranks, or other storage.mpiio_hints" if _in_step(result) else "more reader.read_threads"
    reading_seconds = min(io["active_seconds"], io["reading_seconds"] + io["opening_seconds"])
    rate = f"{format_bytes(io['bytes_read'] / reading_seconds)}/s"
    if key := slowed_by(workload, result):
        remedy = "Raise that limit" if key == "storage.bandwidth_limit" else f"Try {more}"
        return "storage", f"{waited}. The storage, slowed by {key}, gave {rate} while it was read. {remedy}."
    if (io["cached_percent"] or 0) >= 90:
        return "client", (
            f"{waited}, though the data came from memory, at {rate}. This client's CPU is the limit: try {more}. "
            + past_the_cache(workload, io)
        )
    typical = "p50" if result["train"]["outages"] else "mean"  # the few calls that an outage held would decide the mean
    open_seconds = io["open_seconds"][typical] or 0
    read_seconds = io["read_seconds"][typical]
    took = f"{format_seconds(read_seconds)} a request"
    if open_seconds * io["opens"] > read_seconds * io["reads"]:
        return "storage", (
            f"{waited}. The storage took {format_seconds(open_seconds)} to open a file, against {took}, "
            f"so its metadata is the limit. Try fewer and larger files, or {more}."
        )
    return "storage", (
        f"{waited}. The storage gave {rate} while it was read, and took {took}. "
        f"Try {more}; if the rate stays the same, that is the storage's limit."
    )
