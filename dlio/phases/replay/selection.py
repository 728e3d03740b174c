"""Takes from a trace the calls that can be repeated, and fills in what it does not say of them."""

import errno
import os
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio.phases.replay.names import ROOT, Names, relative_path
from dlio.traces.building import LARGEST_TRANSFER
from dlio.traces.model import UNKNOWN, Events, JobTrace, Op

_MOST_OFFSET = 1 << 60
_MOST_NS = 1 << 55  # over a year
_BY_NAME = (Op.OPEN, Op.STAT, Op.LIST, Op.MKDIR, Op.RMDIR, Op.RENAME, Op.UNLINK)
# ENOTEMPTY is not among them, since the entries that caused it may be in no event, and the call would then succeed.
_ABOUT_NAMES = (errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR)
_KEPT_FLAGS = (
    os.O_ACCMODE | os.O_CREAT | os.O_EXCL | os.O_TRUNC | os.O_APPEND | os.O_DIRECT | os.O_SYNC | os.O_DSYNC
) | (os.O_DIRECTORY | os.O_TMPFILE | os.O_PATH | os.O_NONBLOCK)


class Selection(NamedTuple):
    events: Events  # the calls on data, with their times from the first one's start
    numbers: NDArray[np.int32]  # for each of the trace's files, its place among the names, or -1
    left_out: int  # calls on data that cannot be repeated


def _repeatable(events: Events, files: int) -> NDArray[np.bool_]:
    """A call that failed is repeated if the files' names decided that, and not if a permission or the storage did."""
    failed_by_name = events.are(*_BY_NAME) & np.isin(-events.result, _ABOUT_NAMES)
    failed_by_name &= ~events.are(Op.RENAME, Op.RMDIR) | (events.result == -errno.ENOENT)
    is_sound = (events.offset >= UNKNOWN) & (events.offset < _MOST_OFFSET) & (events.requested < _MOST_OFFSET)
    is_sound &= (np.abs(events.start_ns) < _MOST_NS) & (events.duration_ns < _MOST_NS)
    is_sound &= ~events.are(Op.RENAME, Op.TRUNCATE) | (events.offset >= 0)
    is_sound &= ~events.are(Op.RENAME) | (events.offset < files)
    is_sound &= ~events.are(Op.ALLOCATE, Op.MMAP) | (events.requested > 0)
    repeatable: NDArray[np.bool_] = is_sound & ((events.result >= 0) | failed_by_name | events.are(Op.STAT))
    return repeatable


def _renumber_files(events: Events, trace: JobTrace, names: Names) -> NDArray[np.int32]:
    """Number the events' files as `names` does. Return the new number of each of the trace's files, or -1."""
    renames = events.are(Op.RENAME)
    is_used = np.zeros(len(trace.files), np.bool_)
    is_used[events.file] = True
    is_used[events.offset[renames]] = True
    numbers = np.full(len(trace.files), -1, np.int32)
    paths = trace.files.paths
    numbers[is_used] = [names.add(relative_path(paths[file])) for file in np.flatnonzero(is_used).tolist()]
    events.file = numbers[events.file]
    events.offset[renames] = numbers[events.offset[renames]]
    return numbers


def _complete(events: Events, paths: int, *, odirect: bool) -> None:
    requested = events.requested
    is_written = np.zeros(paths, np.bool_)
    is_written[events.file[events.are(Op.WRITE, Op.ALLOCATE)]] = True
    opens = events.are(Op.OPEN)
    without_flags = opens & (requested < 0)
    requested[without_flags] = np.where(is_written[events.file[without_flags]], os.O_RDWR | os.O_CREAT, os.O_RDONLY)
    requested[opens] &= _KEPT_FLAGS if odirect else _KEPT_FLAGS & ~os.O_DIRECT
    np.maximum(requested, 0, out=requested)
    np.maximum(events.duration_ns, 0, out=events.duration_ns)
    moves = events.are(Op.READ, Op.WRITE)
    events.result[moves] = np.minimum(events.result[moves], LARGEST_TRANSFER)
    requested[moves] = np.clip(requested[moves], events.result[moves], LARGEST_TRANSFER)
    writes = events.are(Op.WRITE)
    requested[writes] = events.result[writes]  # What a short write left out, the job wrote with its next call.


def select_events(trace: JobTrace, names: Names, *, odirect: bool) -> Selection:
    on_data = trace.on_data() & (trace.events.op <= Op.ADVISE)
    events = trace.events[on_data & _repeatable(trace.events, len(trace.files))]
    numbers = _renumber_files(events, trace, names)
    removes_root = events.are(Op.RENAME, Op.RMDIR, Op.UNLINK) & (events.file == ROOT)
    removes_root |= events.are(Op.RENAME) & (events.offset == ROOT)
    if removes_root.any():
        events = events[~removes_root]
    if len(events):
        if (np.diff(events.start_ns) < 0).any():
            events.sort()
        events.start_ns -= events.start_ns[0]
        _complete(events, len(names), odirect=odirect)
    return Selection(events, numbers, int(on_data.sum()) - len(events))
