"""Finds the checkpoints among a job's writes."""

from dataclasses import astuple, dataclass, fields

import numpy as np

from dlio._native.columns import Ints
from dlio.study.job_imitation.amounts import NO_SIZES
from dlio.study.job_imitation.scanning import Mask, calls, ranks_of_threads
from dlio.traces.checkpoint_files import are_checkpoints, checkpoint_files
from dlio.traces.model import JobTrace, Op, Role


@dataclass(slots=True)
class _Piece:
    """What one rank wrote to one file from an open on."""

    start_ns: int
    end_ns: int
    bytes: int
    rank: int
    syncs: int = 0


def _table(pieces: list[_Piece]) -> np.ndarray:
    return np.array(list(map(astuple, pieces)), [(field.name, np.int64) for field in fields(_Piece)])


@dataclass
class Checkpoints:
    start_ns: Ints  # of each
    end_ns: Ints
    bytes: Ints
    writers: int  # the ranks that take part in one
    are_synced: bool
    transfer_bytes: int | None


def _written_files(trace: JobTrace, dataset: Mask, began_ns: int) -> Mask:
    """Return the files that may belong to checkpoints. Those were written after the training began."""
    written = np.zeros(len(trace.files), np.int64)
    writes = np.zeros(len(trace.files), np.int64)
    candidates = (trace.files.role == Role.DATA) & ~dataset
    if trace.totals is not None:
        rows = trace.totals[candidates[trace.totals["file"]] & (trace.totals["last_write_ns"] >= began_ns)]
        np.add.at(written, rows["file"], rows["bytes_written"])
        np.add.at(writes, rows["file"], rows["writes"])
    else:
        for events in calls(trace, candidates, Op.WRITE):
            events = events[events.start_ns >= began_ns]
            np.add.at(written, events.file, events.result.astype(np.int64))
            np.add.at(writes, events.file, 1)
    return checkpoint_files(trace.files.paths, written, writes)


def _pieces_of_events(trace: JobTrace, files: Mask, began_ns: int) -> tuple[np.ndarray, int | None]:
    """Return the pieces, and the size of the write that moved the median byte."""
    ranks = ranks_of_threads(trace)
    pieces: list[_Piece] = []
    current: dict[tuple[int, int], _Piece] = {}
    sizes = NO_SIZES
    for events in calls(trace, files, Op.OPEN, Op.WRITE, Op.SYNC, Op.DATASYNC):
        events = events[events.start_ns >= began_ns]
        sizes = sizes.adding(events.result[events.op == Op.WRITE])
        columns = (events.op, ranks[events.thread], events.file, events.start_ns, events.duration_ns, events.result)
        for op, rank, file, start_ns, duration_ns, result in zip(*(one.tolist() for one in columns), strict=True):
            if op == Op.OPEN:
                current.pop((rank, file), None)
            elif op == Op.WRITE or (rank, file) in current:
                if (rank, file) not in current:
                    current[rank, file] = _Piece(start_ns, start_ns, 0, rank)
                    pieces.append(current[rank, file])
                piece = current[rank, file]
                piece.end_ns = start_ns + duration_ns
                if op == Op.WRITE:
                    piece.bytes += result
                else:
                    piece.syncs += 1
    return _table(pieces), sizes.bulk if len(sizes.sizes) else None


def _pieces_of_totals(trace: JobTrace, files: Mask) -> np.ndarray:
    """A file that was written several times over is taken to be written at even distances."""
    assert trace.totals is not None
    ranks = ranks_of_threads(trace)
    pieces = []
    for row in trace.totals[files[trace.totals["file"]] & (trace.totals["bytes_written"] > 0)]:
        writers = np.unique(ranks) if row["thread"] < 0 else [ranks[row["thread"]]]
        times = max(1, min(round(row["bytes_written"] / max(row["write_extent"], 1)), row["opens"], 10_000))
        for start_ns in np.linspace(row["first_write_ns"], row["last_write_ns"], times).astype(np.int64):
            end_ns = start_ns + row["writing_ns"] // times // len(writers)
            size = row["bytes_written"] // times // len(writers)
            pieces += [_Piece(start_ns, end_ns, size, rank, row["syncs"]) for rank in writers]
    return _table(pieces)


def find_checkpoints(trace: JobTrace, dataset: Mask, began_ns: int, progress_ns: Ints) -> Checkpoints | None:
    """`progress_ns` has times at which the training went on. Pieces with none between them are one checkpoint."""
    files = _written_files(trace, dataset, began_ns)
    if trace.totals is None:
        pieces, transfer_bytes = _pieces_of_events(trace, files, began_ns)
    else:
        pieces = _pieces_of_totals(trace, files)
        transfer_bytes = None
    pieces = np.sort(pieces[pieces["bytes"] > 0], order="start_ns")
    if not len(pieces):
        return None
    ended = np.maximum.accumulate(pieces["end_ns"])
    gaps = pieces["start_ns"][1:] - ended[:-1]
    progress = np.searchsorted(progress_ns, pieces["start_ns"][1:]) - np.searchsorted(progress_ns, ended[:-1])
    # Ranks lag a little, and a loader fills its queue meanwhile, so a far shorter gap than the longest does not count.
    longest = max(gaps.max(initial=0), (pieces["start_ns"][0] - began_ns) // 4)
    firsts = np.flatnonzero(np.append(True, (progress > 0) & (gaps > longest / 20)))
    sizes = np.add.reduceat(pieces["bytes"], firsts)
    kept = are_checkpoints(sizes)
    return Checkpoints(
        start_ns=pieces["start_ns"][firsts][kept],
        end_ns=np.maximum.reduceat(pieces["end_ns"], firsts)[kept],
        bytes=sizes[kept],
        writers=max(len(np.unique(ranks)) for ranks in np.split(pieces["rank"], firsts[1:])),
        are_synced=bool(pieces["bytes"][pieces["syncs"] > 0].sum() > pieces["bytes"].sum() / 2),
        transfer_bytes=transfer_bytes,
    )
