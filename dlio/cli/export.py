"""`dlio export`."""

import argparse
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from dlio.cli.arguments import Parser
from dlio.cli.terminal import Terminal
from dlio.documents import Model, means
from dlio.errors import UsageError, failed
from dlio.meters.progress import log
from dlio.traces.anonymous import anonymised
from dlio.traces.exports.fio import Iolog
from dlio.traces.exports.perfetto import perfetto_lines
from dlio.traces.model import UNKNOWN, JobTrace
from dlio.traces.opening import open_trace
from dlio.traces.stored import Tables, write_trace
from dlio.units import format_bytes, plural

_MOST_UNASKED_BYTES = 1 << 30


class Export(Model):
    """What `dlio export --json` prints."""

    schema: int = means("The version of this format.", default=1)
    files: list[str] = means("What was written.", factory=list)
    stand_in_folder: str | None = means("The folder of the files that were made for fio.", default=None)
    fio_command: str | None = means("The command that runs the iolog.", default=None)
    warnings: list[str] = means("What the trace lacks.", factory=list)


def _options(words: Sequence[str], terminal: Terminal) -> argparse.Namespace:
    parser = Parser("dlio export", "Write a job's trace for Perfetto or fio, or as one file.", terminal, keys=False)
    add = parser.add_argument
    add("traces", nargs="+", metavar="TRACE", help="a trace of any kind that `dlio imitate` reads")
    add("--perfetto", metavar="FILE", help="write JSON that Perfetto opens")
    add("--all-files", action="store_true", help="show imports and system files in Perfetto too")
    add("--fio", metavar="FILE", help="write an iolog that `fio --read_iolog` runs")
    add("--folder", metavar="DIR", help="make all of the iolog's files below this folder, and use none of the job's")
    add("-o", "--output", metavar="FILE", help="write a recording again as one file, such as an unfinished one")
    add("--anonymous", action="store_true", help="replace the names of a recording, as `dlio record` would have")
    options = parser.parse_intermixed_args(words)
    targets = [name for name in (options.perfetto, options.fio, options.output) if name is not None]
    if not targets:
        parser.error("say what to write: --perfetto, --fio or --output")
    if options.all_files and options.perfetto is None:
        parser.error("--all-files needs --perfetto")
    if options.folder is not None and options.fio is None:
        parser.error("--folder needs --fio")
    if len(set(map(os.path.realpath, targets))) < len(targets):
        parser.error("two of the options name the same file")
    return options


@contextmanager
def _new_file(name: str) -> Iterator[BinaryIO]:
    """Create a file, and leave none if it cannot be finished."""
    try:
        with open(name, "xb") as out:
            try:
                yield out
                out.flush()
            except BaseException:
                os.unlink(name)
                raise
    except OSError as error:
        raise failed("write", name, error) from None


def _write_text(out: BinaryIO, pieces: Iterable[str]) -> None:
    out.writelines(map(os.fsencode, pieces))


def _export_iolog(trace: JobTrace, options: argparse.Namespace, terminal: Terminal, export: Export) -> None:
    is_anonymous = bool(trace.account and trace.account.is_anonymous)
    iolog = Iolog(trace, keeps_paths=options.folder is None and not is_anonymous)
    if options.folder is None and iolog.stand_in_bytes > _MOST_UNASKED_BYTES:
        size = format_bytes(iolog.stand_in_bytes)
        raise UsageError(f"fio needs {size} of files that are not here. Say where to make them, with --folder.")
    with _new_file(options.fio) as out:
        if iolog.stand_ins:
            place = os.path.abspath(os.path.dirname(options.fio) if options.folder is None else options.folder)
            os.makedirs(place, exist_ok=True)
            export.stand_in_folder = tempfile.mkdtemp(prefix="dlio-fio-", dir=place)
            try:
                with terminal.task("Making files for fio", max(1, iolog.stand_in_bytes), "bytes") as show:
                    iolog.make_stand_ins(Path(export.stand_in_folder), show, names_folder=not is_anonymous)
            except BaseException:
                shutil.rmtree(export.stand_in_folder)
                raise
            log.info("Made %s for fio in %s.", plural(len(iolog.stand_ins), "file"), export.stand_in_folder)
        _write_text(out, iolog.lines())
    if is_anonymous:
        words = ["env", "-C", str(export.stand_in_folder), "fio", "--name=job"]
        export.fio_command = shlex.join([*words, f"--read_iolog={os.path.abspath(options.fio)}"])
    else:
        export.fio_command = shlex.join(["fio", "--name=job", f"--read_iolog={options.fio}"])


def _export(options: argparse.Namespace, terminal: Terminal) -> Export:
    targets = [name for name in (options.output, options.perfetto, options.fio) if name is not None]
    for name in filter(os.path.lexists, targets):
        raise UsageError(f"{name} exists. Name another file, or remove it.")
    trace = open_trace(options.traces)
    export = Export(files=targets, warnings=trace.notes)
    if options.anonymous or options.output is not None:
        if not trace.account:
            raise UsageError("--anonymous and --output take only what `dlio record` wrote.")
        tables = Tables(trace.files, trace.threads, trace.account)
        trace.files, trace.threads, trace.account = tables = anonymised(tables) if options.anonymous else tables
        if options.output is not None:
            with _new_file(options.output) as out:
                write_trace(out, tables, len(trace.events), [trace.events])
    if options.perfetto is not None:
        events = trace.events if options.all_files else trace.events[trace.on_data() | (trace.events.file == UNKNOWN)]
        with _new_file(options.perfetto) as out:
            _write_text(out, perfetto_lines(trace, events))
    if options.fio is not None:
        _export_iolog(trace, options, terminal, export)
    return export


def _describe(export: Export) -> str:
    lines = [f"Wrote {name}." for name in export.files]
    return "\n".join([*lines, f"To run it: {export.fio_command}"] if export.fio_command else lines)


def main(words: Sequence[str], terminal: Terminal) -> None:
    options = _options(words, terminal)
    log.setLevel((options.log_level or "info").upper())
    with terminal.cluster.together():
        export = terminal.cluster.first(lambda: _export(options, terminal))
    terminal.answer(export, _describe)
