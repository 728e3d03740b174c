"""Refuses a replay that cannot work, before any file is made."""

import resource

import numpy as np

from dlio._native.columns import Ints
from dlio.errors import UsageError
from dlio.phases.replay.script import LAST_USE, OPENER, Script, script_of
from dlio.resources import available_memory_bytes
from dlio.storage import open_backend
from dlio.traces.model import Op
from dlio.traces.opening import open_trace
from dlio.units import format_bytes, plural
from dlio.workload import Workload
from dlio.workload.keys.storage import scheme_of

_MOST_LANES = 4096  # of one process
_OWN_DESCRIPTORS = 64


def load_script(workload: Workload) -> Script:
    """Check the keys, and read the trace."""
    keys = workload.replay
    if not keys.input_files():
        raise UsageError("workflow.replay is true, but replay.trace names no trace. `dlio record` makes one.")
    if scheme_of(keys.folder):
        raise UsageError(f"replay.folder is {keys.folder}, but a trace's calls need a file system. Name a folder.")
    if workload.train.duration and not workload.workflow.train:
        raise UsageError("a replay takes as long as its trace does. Leave train.duration unset, or set replay.speed.")
    return script_of(open_trace(keys.input_files()), odirect=keys.odirect)


def check_ranks(script: Script, ranks: int) -> None:
    if ranks > script.ranks:
        raise UsageError(
            f"the trace has {plural(script.ranks, 'rank')} with calls on data, which cannot be dealt to {ranks:,}. "
            "Launch as many ranks as it has, or fewer."
        )
    if (lanes := int(np.bincount(script.lane_ranks % ranks).max())) > _MOST_LANES:
        raise UsageError(f"one rank would run {lanes:,} threads, and the limit is {_MOST_LANES:,}. Launch more ranks.")


def check_folder(workload: Workload, script: Script) -> None:
    """Refuse a folder that cannot take the files, and what the job then writes."""
    folder = workload.replay.folder
    backend = open_backend(folder, workload.storage)
    backend.check_writable(folder, "replay.folder")
    initial = script.initial
    files = initial.count + int(initial.is_folder.sum())
    backend.check_space(folder, "the replay", initial.bytes + script.peak_written_bytes, files)


def largest_by_lane(script: Script, sizes: Ints) -> Ints:
    """Return each lane's largest size among its reads and writes. `sizes` is a column of the events."""
    moves = script.events.are(Op.READ, Op.WRITE)
    largest = np.zeros(len(script.lane_ranks), np.int64)
    np.maximum.at(largest, script.lane[moves], sizes[moves].astype(np.int64))
    return largest


def buffer_bytes(script: Script, ranks: int) -> Ints:
    """Return the memory that each rank's buffers take."""
    filled = largest_by_lane(script, script.events.result.astype(np.int64))
    return np.bincount(script.lane_ranks % ranks, filled, ranks).astype(np.int64)


def check_memory(script: Script, ranks: int, on_this_host: list[int]) -> None:
    needed = int(buffer_bytes(script, ranks)[on_this_host].sum())
    if needed > (available := available_memory_bytes()):
        raise UsageError(
            f"the threads' largest requests take {format_bytes(needed)} of memory together, and this host has "
            f"{format_bytes(available)} free. Launch the ranks on more hosts."
        )


def allow_open_files(script: Script, rank: int, ranks: int) -> None:
    """Raise the limit on open files, since one process of ours holds those of many of the job's."""
    handles = script.handles[script.lane_ranks[script.lane[script.handles[:, OPENER]]] % ranks == rank]
    closed_before = np.searchsorted(np.sort(handles[:, LAST_USE]), handles[:, OPENER])
    needed = int((np.arange(1, len(handles) + 1) - closed_before).max(initial=0)) + _OWN_DESCRIPTORS
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if needed > hard:
        raise UsageError(
            f"the replay needs about {needed:,} files open at once, and `ulimit -Hn` is {hard:,}. "
            "Raise it, or launch more ranks."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
