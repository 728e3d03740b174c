"""Whose doing it was that the steps of a recorded job waited. Its readers' calls and their CPU time tell."""

from dlio.results.models.io import Io
from dlio.results.models.run import Bound, Verdict
from dlio.results.verdict.evidence import MOSTLY_PERCENT, NEARLY_ALL_PERCENT, Evidence, JobWaits
from dlio.results.verdict.wording import waited
from dlio.units import format_bytes, format_rate, format_seconds, plural

_MOSTLY = 0.5
# The page cache is well within these, even on a busy host.
_MEMORY_CALL_SECONDS = 100e-6
_MEMORY_BYTES_PER_SECOND = 300e6


def from_memory(io: Io) -> str:
    """Return a sentence to add if the storage had little to do."""
    if (io.cached_percent or 0) < MOSTLY_PERCENT:
        return ""
    return f" But {io.cached_percent:.0f}% of the data came from memory, so this says little of the storage."


def _usual_read(io: Io) -> str:
    if not io.reads or not io.bytes_read or not io.reading_seconds:
        return ""
    rate = format_rate(io.bytes_read / io.reading_seconds)
    return f" A read took {format_seconds(io.reading_seconds / io.reads)} on average, at {rate}."


def _is_copying_memory(io: Io) -> bool:
    """No device is read under a file system that is a preloaded library either, so the calls must also be quick."""
    calls = (io.reads or 0) + (io.opens or 0)
    most_seconds = calls * _MEMORY_CALL_SECONDS + (io.bytes_read or 0) / _MEMORY_BYTES_PER_SECOND
    is_quick = (io.reading_seconds or 0) + (io.opening_seconds or 0) <= most_seconds
    return is_quick and (io.cached_percent or 0) >= NEARLY_ALL_PERCENT


def blame_recorded_job(run: Evidence, waits: JobWaits) -> tuple[Bound, str]:
    """Judge the loader of a job whose steps waited."""
    wait = waited(run)
    readers = f"the loader's {plural(waits.readers, 'reader')}" if waits.readers else "the loader"
    in_calls = waits.in_reads + waits.in_metadata
    calls = f"{in_calls:.0%} of that in calls on files"
    more = "more workers" if waits.has_workers else "workers that run ahead of the steps"
    if in_calls >= _MOSTLY:
        if _is_copying_memory(run.io):
            return "client", f"{wait}, and {readers} spent {calls}, though the data came from memory. Try {more}."
        if waits.in_metadata > waits.in_reads:
            return "storage", (
                f"{wait}, and {readers} spent {calls}, most of it to open and look up files. "
                f"Try fewer and larger files, keeping files open, or {more}."
            )
        return "storage", (
            f"{wait}, and {readers} spent {calls}.{_usual_read(run.io)} Try {more}, larger reads or faster storage."
        )
    if waits.on_cpu < _MOSTLY and waits.is_partly_unseen:
        return "storage", (
            f"{wait}, and {readers} used a core for only {waits.on_cpu:.0%} of that. The job also reads in a way that "
            f"cannot be seen, so it most likely waited for those reads. Try {more}, or faster storage."
        )
    if run.time.first_stall_seconds > run.time.stall_seconds * _MOSTLY:
        persisting = "workers that persist from epoch to epoch, " if waits.restarts_workers else "a longer job, "
        return "client", (
            f"{wait}, mostly while the loader started, and {readers} spent only {calls}. "
            f"Try {persisting}a smaller shuffle buffer, or longer epochs."
        )
    if waits.on_cpu >= _MOSTLY:
        return "client", (
            f"{wait}, and {readers} spent only {calls}. It had or wanted a core for {waits.on_cpu:.0%}. "
            f"Try {more}, if there are idle cores for them, or do less for each sample."
        )
    return "client", (
        f"{wait}, and {readers} spent only {calls} and {waits.on_cpu:.0%} on a core. So the loader waited for "
        f"something else, such as a lock, a sleep or a network service, which an object store is too. Try {more}."
    )


def judge_job_without_steps(io: Io, seconds: float, bytes_written: int) -> Verdict:
    """Say what the calls alone tell of a job whose batches were not seen."""
    active = min(1, (io.active_seconds or 0) / seconds) if seconds else 0
    text = (
        "No batches of a DataLoader or of tf.data were seen, so waits cannot be told from steps. A call on a file of "
        f"data was under way for {active:.0%} of the job's {format_seconds(seconds)}.{_usual_read(io)}"
    )
    written = f" The job also wrote {format_bytes(bytes_written)}." if bytes_written else ""
    return Verdict(text=text + from_memory(io) + written)
