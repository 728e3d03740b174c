"""`dlio record`. It starts no MPI and leaves the streams as they are, because both are the job's."""

import argparse
import errno
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from dlio.errors import DlioError, UsageError, exit_status, failed
from dlio.importing import collector_paused
from dlio.redaction import redact_text
from dlio.traces.recording.guardian import guarded
from dlio.traces.recording.parts import Claim, Parts
from dlio.traces.recording.recorder import claim_for, run_recorded
from dlio.traces.recording.supervisor import CannotStartError, end_like
from dlio.units import format_bytes, plural

# As a shell has them.
_CANNOT_RUN = 126
_NOT_FOUND = 127


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `dlio record --help`.")


def _options(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        "dlio record",
        "dlio record --output FILE [--anonymous] [--log-level LEVEL] -- COMMAND ...",
        "Run a command unchanged, and record its file calls and its batches. Under mpiexec, all ranks share one FILE.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="FILE", help="the trace, which must not exist yet")
    add("--anonymous", action="store_true", help="replace the names of files, folders, hosts and programs")
    levels = ("debug", "info", "warning", "error")
    add("--log-level", type=str.lower, choices=levels, default="info", help="what to write on stderr (default: info)")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the job, with its arguments")
    options = parser.parse_args(words)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("name the command to record, after --")
    if options.output in ("", "-"):
        parser.error("--output takes the name of a file")
    return options


def _tell(text: str) -> None:
    with suppress(OSError):
        if sys.stderr:
            os.write(2, os.fsencode(redact_text(f"dlio: {text}\n")))


def _packing() -> ModuleType:
    """Load NumPy only once the job has started. Its threads would also take the signals that are the job's."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with collector_paused():
        return importlib.import_module("dlio.traces.recording.packing")


def _pack(parts: Parts, options: argparse.Namespace) -> None:
    account = _packing().pack(parts)
    if options.log_level in ("debug", "info"):
        read = f"{format_bytes(account.data_bytes_read)} of data from {plural(account.data_files_read, 'file')}"
        _tell(f"Wrote {options.output} ({format_bytes(parts.output.stat().st_size)}). The job read {read}.")
        if not account.blind_spots():
            _tell(account.counts())
        if not (account.data_files_read or account.blind_spots() or account.lost_events or account.lost_logs):
            _tell("Reads from an object store, or in a container that a daemon starts, cannot be seen.")
    if options.log_level != "error":
        for note in account.notes():
            _tell(f"warning: {note}")


def _run(parts: Parts, claim: Claim, options: argparse.Namespace, before_packing: Callable[[], None]) -> int:
    """Return the status to end with, or minus a signal."""
    try:
        ending = run_recorded(options.command, parts, claim.rank, meanwhile=lambda: claim.ranks == 1 and _packing())
    except DlioError:
        parts.withdraw(claim.rank)
        raise
    except CannotStartError as error:
        _tell(f"error: {failed('run', options.command[0], error)}")
        parts.withdraw(claim.rank)
        return _NOT_FOUND if error.errno == errno.ENOENT else _CANNOT_RUN
    try:
        if parts.end(ending, claim.ranks):
            before_packing()
            _pack(parts, options)
    except (DlioError, OSError, MemoryError, ImportError) as error:
        fate = "stays in" if parts.folder.is_dir() else "was removed by something else, with"
        _tell(f"error: {str(error).rstrip('.') or 'out of memory'}. What was recorded {fate} {parts.folder}.")
        return ending.status or 1
    return ending.status


def _record(options: argparse.Namespace) -> int:
    parts = Parts(Path(options.output))
    claim = claim_for(options.command, is_anonymous=options.anonymous)
    parts.claim(claim)
    with guarded(parts, claim) if options.anonymous else nullcontext(lambda: None) as before_packing:
        status = _run(parts, claim, options, before_packing)
    return end_like(status)


def main(words: Sequence[str]) -> int:
    """Return the job's exit status, or end by the signal that ended it."""
    try:
        return _record(_options(words))
    except (DlioError, OSError) as error:
        _tell(f"error: {error}")
        return exit_status(error)
