"""A script: all that a replay does, worked out from a trace before any file is made."""

import errno
import os
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Bytes, Ints
from dlio._native.replay_order import Ordering
from dlio.errors import UsageError
from dlio.phases.replay.lanes import deal_lanes, process_tree
from dlio.phases.replay.names import ROOT, Names
from dlio.phases.replay.selection import select_events
from dlio.results.models.replay import RecordedJob
from dlio.traces.model import Events, JobTrace, Lack, Op
from dlio.units import format_bytes, plural

# The columns of the handles, as in `replay_ops.pxd`.
OPENER = 0
LAST_USE = 1
FLAGS = 3
EVICTS = 4  # a bit of the marks there

_CHANGING = (Op.MKDIR, Op.RMDIR, Op.RENAME, Op.UNLINK, Op.TRUNCATE)
_LARGEST_FILE_BYTES = 1 << 60


@dataclass
class InitialFiles:
    """What was there before the job began. The first three columns have a row for each of the script's paths."""

    is_folder: NDArray[np.bool_]
    sizes: Ints  # -1 where there is no file
    is_opened: NDArray[np.bool_]  # A file that is never opened needs only its size, and no bytes.
    unnamed: dict[int, int]  # for a folder that is listed, how many of its entries no event names

    @property
    def count(self) -> int:
        """The number of files."""
        return int((self.sizes >= 0).sum()) + sum(self.unnamed.values())

    @property
    def bytes(self) -> int:
        """The bytes that have to be written."""
        return int(self.sizes[self.is_opened & (self.sizes > 0)].sum(dtype=np.float64))


@dataclass
class Script:
    """The kernel's `Stage` reads the columns. `replay_ops.pxd` says what handles, marks and arrivals are."""

    kind: str  # of the trace
    events: Events  # Their files are places in `paths`.
    paths: list[str]  # Relative. The last ones are where the arrivals lie until they are needed.
    lane: NDArray[np.int32]
    lane_ranks: Ints  # counted from 0 over the trace's ranks that have events
    handle_of: NDArray[np.int32]
    handles: Ints
    first_wait: Ints
    waits: Ints
    marks: Bytes
    arrivals: Ints
    has_durations: bool
    cached_percent: float | None  # of the job's own reads
    initial: InitialFiles
    peak_written_bytes: int  # the most that the job's own writes take at one time
    warnings: list[str]

    @property
    def ranks(self) -> int:
        return int(self.lane_ranks.max()) + 1

    def describe(self) -> RecordedJob:
        events = self.events
        return RecordedJob(
            kind=self.kind,
            ranks=self.ranks,
            threads=int(np.count_nonzero(np.bincount(events.thread))),
            lanes=len(self.lane_ranks),
            calls=len(events),
            seconds=int((events.start_ns + events.duration_ns).max()) / 1e9,
            call_seconds=float(events.duration_ns.sum(dtype=np.float64)) / 1e9 if self.has_durations else None,
            bytes_read=int(events.result[events.are(Op.READ)].sum(dtype=np.int64)),
            bytes_written=int(events.result[events.are(Op.WRITE)].sum(dtype=np.int64)),
            cached_percent=self.cached_percent,
            files=self.initial.count,
            file_bytes=self.initial.bytes,
        )

    def waits_across(self, ranks: int) -> bool:
        """Return whether a lane waits for one of another process, if so many share the lanes."""
        owners = self.lane_ranks % ranks
        waiting = np.repeat(self.lane, np.diff(self.first_wait))
        return bool((owners[waiting] != owners[self.lane[(self.waits - 1) // 2]]).any())


def _changed_names(events: Events, paths: int) -> Bytes:
    creates = events.are(Op.OPEN) & (events.requested & (os.O_CREAT | os.O_TRUNC) != 0)
    is_changed = np.zeros(paths, np.uint8)
    is_changed[events.file[creates | events.are(*_CHANGING, Op.WRITE, Op.ALLOCATE)]] = True
    is_changed[events.offset[events.are(Op.RENAME)]] = True
    return is_changed


def _number_renames(events: Events, names: Names) -> tuple[Ints, Ints]:
    renames = events.are(Op.RENAME) & (events.result >= 0)
    pairs = np.stack([events.file[renames], events.offset[renames]], axis=1)
    distinct, numbers = np.unique(pairs, axis=0, return_inverse=True)
    events.requested[renames] = numbers.ravel()
    return names.moves_of(distinct.tolist())


def _unnamed_entries(events: Events, parents: NDArray[np.int32], is_folder: NDArray[np.bool_]) -> dict[int, int]:
    """A listing costs by its entries, so a folder gets empty files in place of those that the job only saw listed."""
    lists = events.are(Op.LIST)
    listed = np.zeros(len(parents), np.int64)
    np.maximum.at(listed, events.file[lists], events.result[lists])
    listed[events.file[events.are(Op.RMDIR)]] = 0
    missing = listed - 2 - np.bincount(parents[1:], minlength=len(parents))  # A listing has `.` and `..` too.
    return {folder: int(missing[folder]) for folder in np.flatnonzero(is_folder & (missing > 0)).tolist()}


def _excuse_lookups(events: Events, is_always_there: NDArray[np.bool_]) -> None:
    """Keep the lanes from comparing a failed stat of what the trace also finds, such as a link that leads nowhere."""
    events.result[events.are(Op.STAT) & (events.result < 0) & is_always_there[events.file]] = -errno.EINVAL


def _warnings(trace: JobTrace, events: Events, left_out: int, added_opens: int) -> list[str]:
    warnings = list(trace.notes)
    if trace.is_cut and not warnings:
        warnings.append("The trace ends before the job did, and is replayed as far as it goes.")
    if left_out:
        warnings.append(
            f"The replay leaves out {plural(left_out, 'call')} that failed for a cause that it cannot bring about, "
            "such as a permission, or that the trace describes only in part."
        )
    if added_opens:
        warnings.append(f"The replay adds {plural(added_opens, 'open')} for calls whose own is not in the trace.")
    if mapped := int(events.requested[events.are(Op.MMAP)].sum(dtype=np.float64)):
        warnings.append(
            f"The job mapped {format_bytes(mapped)} of data. What it read or wrote through those maps is in no trace, "
            "and is not replayed."
        )
    if Lack.OFFSETS in trace.lacks:
        warnings.append("The trace has no offsets, so each open file is read or written from front to back.")
    if Lack.THREADS in trace.lacks:
        warnings.append("The trace does not tell a process's threads apart, so their calls are made one at a time.")
    return warnings


def _largest_sizes(trace: JobTrace, names: Names, numbers: NDArray[np.int32]) -> Ints:
    sizes = np.full(len(names), -1)
    used = numbers >= 0
    np.maximum.at(sizes, numbers[used], np.minimum(trace.files.size[used], _LARGEST_FILE_BYTES))
    return sizes


def script_of(trace: JobTrace, *, odirect: bool = True) -> Script:
    """Return the script of a trace, or refuse a trace with nothing to replay."""
    if Lack.REQUESTS in trace.lacks:
        raise UsageError(
            "the trace has totals and no single requests, so it cannot be replayed. Record it with Darshan's DXT or "
            "with `dlio record`, or use `dlio imitate`."
        )
    names = Names()
    events, numbers, left_out = select_events(trace, names, odirect=odirect)
    if not len(events):
        raise UsageError(" ".join(["the trace has no calls on data, so there is nothing to replay.", *trace.notes]))
    move_bounds, moves = _number_renames(events, names)
    lane, lane_ranks = deal_lanes(events, trace.threads)
    parents = np.array(names.parents, np.int32)
    is_changed = _changed_names(events, len(names))
    try:
        ordering = Ordering(events, lane, *process_tree(trace.threads), parents, is_changed, move_bounds, moves)
    except OverflowError:
        raise UsageError("the trace's calls depend on each other in too many ways. Record a part of it.") from None
    handle_of, first_wait, waits, marks = ordering.links()
    arrivals = ordering.arrival_table()
    handles = ordering.handle_table()
    is_folder, sizes, is_opened = ordering.initial_files(_largest_sizes(trace, names, numbers))
    is_folder[ROOT] = True
    sizes[ROOT] = -1
    _excuse_lookups(events, (is_folder | (sizes >= 0))[: len(names)] & (is_changed == 0))
    return Script(
        kind=trace.kind,
        events=events,
        paths=names.paths + [f"dlio-arrival-{number}" for number in range(len(arrivals))],
        lane=lane,
        lane_ranks=np.unique(lane_ranks, return_inverse=True)[1],
        handle_of=handle_of,
        handles=handles,
        first_wait=first_wait,
        waits=waits,
        marks=marks,
        arrivals=arrivals,
        has_durations=Lack.DURATIONS not in trace.lacks,
        cached_percent=trace.account.cached_percent if trace.account else None,
        initial=InitialFiles(is_folder, sizes, is_opened, _unnamed_entries(events, parents, is_folder[: len(names)])),
        peak_written_bytes=ordering.peak_written_bytes,
        warnings=_warnings(trace, events, left_out, int((events.op[handles[:, OPENER]] != Op.OPEN).sum())),
    )
