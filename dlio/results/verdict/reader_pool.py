"""Whose doing it was that steps waited for dlio's reader pool: the storage's or the client's."""

from dlio.meters.contention import SATURATED
from dlio.results.models.io import Io
from dlio.results.models.run import Bound
from dlio.results.ranks import BRIEF_SECONDS
from dlio.results.verdict.cpu import own_use, starved_readers
from dlio.results.verdict.evidence import NEARLY_ALL_PERCENT, Evidence
from dlio.results.verdict.throttling import limit_binds, slowed_by
from dlio.results.verdict.wording import holes, past_the_cache, waited
from dlio.units import format_bytes, format_seconds
from dlio.workload.values import MOST_THREADS_AN_ACCELERATOR


def _in_step(run: Evidence) -> bool:
    """Return whether ranks make one collective call at a time, whatever their threads."""
    return bool(run.mpiio and run.mpiio.collective)


def _call_seconds(io: Io) -> float:
    return (io.reading_seconds or 0) + (io.opening_seconds or 0)


def _own_work(run: Evidence) -> str | None:
    """Finish the sentence on the wait, if decoding, scheduling or the ranks' use of their cores explains it."""
    io = run.io
    reader = run.settings.reader
    reading = _call_seconds(io)
    active = io.active_seconds or 0
    decoding = io.decode_seconds or 0
    preprocessing = io.preprocess_seconds or 0
    working = decoding + preprocessing
    readers = 1 if _in_step(run) else run.readers_a_rank
    reading_ranks = max(1, len(run.collective.groups) if run.collective else len(run.ranks))
    a_decoder = working / run.limits.decode_threads / len(run.ranks)
    a_reader = reading / readers / reading_ranks
    under_way = min(reading / reading_ranks, active)
    reads_alone_fit = under_way < run.time.compute_seconds and a_decoder > a_reader / 3
    if (a_decoder > a_reader or reads_alone_fit) and working > run.time.stall_seconds / 4:
        key = "reader.computation_threads" if reader.computation_threads else "reader.read_threads"
        needs_cores = ", if there are cores for them" if decoding > preprocessing else ""
        return (
            f". A thread spent {format_seconds(a_decoder)} decoding and preprocessing, against "
            f"{format_seconds(a_reader)} reading. Try more {key}{needs_cores}."
        )
    if min(reading, active) <= run.time.stall_seconds / 2:
        idle = f"reads were under way for only {format_seconds(under_way)}" if reading else "nothing was read"
        return (
            f", but {idle}. "
            "The limit is this client's own work for each step and batch, which a longer step or a larger batch hides."
        )
    full, host = own_use(run, but_spinning=True)
    if full >= SATURATED and run.time.seconds >= BRIEF_SECONDS:
        return (
            f", and the ranks on {host} used {full:.0%} of their cores. "
            "This client's CPU is the limit: use more cores or hosts, or larger requests."
        )
    return None


def _more_readers(run: Evidence) -> str:
    if _in_step(run):
        return "more ranks, or other storage.mpiio_hints"
    has_most_threads = run.settings.reader.read_threads == MOST_THREADS_AN_ACCELERATOR
    return "more ranks" if has_most_threads else "more reader.read_threads"


def blame_reader_pool(run: Evidence) -> tuple[Bound, str]:
    """Judge from the times of the requests and of the decoding."""
    io = run.io
    wait = waited(run)
    if not slowed_by(run) and (sparse := holes(io)):
        return "client", f"{wait}, though {sparse}"
    if not limit_binds(run):
        if own_work := _own_work(run):
            return "client", wait + own_work
        if starved := starved_readers(run):
            return "client", f"{wait}. {starved}"
    more = _more_readers(run)
    reading_seconds = min(io.active_seconds or 0, _call_seconds(io))
    rate = f"{format_bytes((io.bytes_read or 0) / reading_seconds)}/s"
    if key := slowed_by(run):
        remedy = "Raise that limit" if key == "storage.bandwidth_limit" else f"Try {more}"
        return "storage", f"{wait}. The storage, slowed by {key}, gave {rate} while it was read. {remedy}."
    if (io.cached_percent or 0) >= NEARLY_ALL_PERCENT:
        return "client", (
            f"{wait}, though the data came from memory, at {rate}. This client's CPU is the limit: try {more}. "
            + past_the_cache(run)
        )
    typical = "p50" if run.train.outages else "mean"  # The few calls that an outage held would decide the mean.
    open_seconds = getattr(io.open_seconds, typical) or 0
    read_seconds = getattr(io.read_seconds, typical)
    took = f"{format_seconds(read_seconds)} a request"
    if open_seconds * (io.opens or 0) > read_seconds * (io.reads or 0):
        return "storage", (
            f"{wait}. The storage took {format_seconds(open_seconds)} to open a file, against {took}, "
            f"so its metadata is the limit. Try fewer and larger files, or {more}."
        )
    return "storage", (
        f"{wait}. The storage gave {rate} while it was read, and took {took}. "
        f"Try {more}; if the rate stays the same, that is the storage's limit."
    )
