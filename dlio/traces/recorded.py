"""Reads what `dlio record` left: a whole trace, one that is cut, or the parts of one that was never packed."""

from collections.abc import Sequence
from pathlib import Path

from dlio.errors import UsageError, failed
from dlio.traces.model import Events, JobTrace, Lack
from dlio.traces.recording.assembly import Assembly
from dlio.traces.recording.packing import tables_of
from dlio.traces.recording.parts import Parts
from dlio.traces.stored import FIRST_LINE, read_trace
from dlio.units import format_seconds, plural


def recognises(path: Path, head: bytes) -> bool:
    return bool(FIRST_LINE.match(head))


def read(paths: Sequence[Path]) -> JobTrace:
    path, *others = paths
    if others:
        raise UsageError(f"{path} and {others[0]} are two recordings, and each holds a whole job. Name one.")
    if not path.is_file():  # Its first bytes have been taken from it already.
        raise UsageError(f"{path} is not a plain file. Save it as one.")
    parts = Parts(path)
    stopped = None
    try:
        if parts.is_unfinished():
            assembly = Assembly(parts)
            tables = tables_of(assembly)
            events = Events.joined(list(assembly.blocks()))
        else:
            tables, events, stopped = read_trace(path)
    except OSError as error:
        raise failed("read", error.filename or path, error) from None
    account = tables.account
    notes = account.notes()
    if stopped is not None:
        account.was_cut_in_storage = True
        reach = format_seconds(events.start_ns[-1] / 1e9 if len(events) else 0)
        notes.append(
            f"{path} is cut or damaged at offset {stopped}. It is used as far as it goes: "
            f"{plural(len(events), 'event')}, in the job's first {reach}."
        )
    lacks = frozenset(() if account.has_batches else (Lack.BATCHES,))
    return JobTrace("dlio", events, tables.files, tables.threads, lacks, account.is_cut, notes, account=account)
