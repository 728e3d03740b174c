"""Where a sweep's table goes. It never takes the place of a file that the user wrote or changed."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from dlio.atomic import create
from dlio.errors import UsageError
from dlio.report.checksums import has_checksum, is_unchanged, write_with_checksum
from dlio.results.loading import redacted
from dlio.results.models.run import RunResult
from dlio.study.launch.url_files import is_url, read_bytes, shown, write_text
from dlio.study.sweep.config import Sweep
from dlio.study.sweep.documents import StoredRun, SweepIndex
from dlio.study.sweep.folder import keep_and_write, read_result, read_run, read_stored
from dlio.study.sweep.translators import TableFormat


def _with_results(folder: Path, runs: Sequence[StoredRun]) -> list[tuple[StoredRun, RunResult | None]]:
    return [(run, read_result(folder / "runs" / run.id)) for run in runs]


def recognise_table(sweep: Sweep, table_format: TableFormat) -> None:
    """Add the checksum that a table of dlio 0.1.0 lacks, if the table is exactly what the folder's runs give.

    Call this before the runs change.
    """
    folder = Path(sweep.output)
    path = folder / "table.csv"
    if not path.is_file() or path.is_symlink() or has_checksum(path):
        return
    if not (index := read_stored(folder / "sweep.json", SweepIndex)):
        return
    runs = []
    for name in index.runs:
        if not (run := read_run(folder / "runs" / name)):
            break
        runs.append(run)
    for variables in (sweep.variables, index.variables) if runs else ():
        text = table_format.text(_with_results(folder, runs), variables)
        if path.read_bytes() == text.encode():
            write_with_checksum(path, text)


def _numbered(path: Path) -> Iterator[Path]:
    return chain([path], (path.with_name(f"{path.name}.{number}") for number in count(1)))


def _upload(url: str, text: str, own: Path, warnings: list[str]) -> None:
    """Upload the table. A different file at the URL is first saved locally, since a server may not allow renaming."""
    theirs = None
    with suppress(UsageError):  # there is none, or the server takes uploads only
        theirs = read_bytes(url)
    if theirs and theirs != text.encode() and not (own.is_file() and theirs == own.read_bytes()):
        (own.parent / "earlier").mkdir(exist_ok=True)
        names = _numbered(own.parent / "earlier" / f"{posixpath.basename(url)}.kept")
        kept = next(path for path in names if not os.path.lexists(path))
        create(kept, theirs)
        warnings.append(f"What {shown(url)} held before is kept as {kept}.")
    write_text(url, text)


def write_table(sweep: Sweep, runs: Sequence[StoredRun], table_format: TableFormat, warnings: list[str]) -> str | None:
    """Write the table, if it was asked for or these runs always get one, and return where."""
    if not sweep.table and not table_format.is_expected(runs):
        return None
    usual = Path(sweep.output, "table.csv")
    masked = [
        (run.redacted(), redacted(result) if result else None) for run, result in _with_results(usual.parent, runs)
    ]
    text = table_format.text(masked, sweep.variables)
    own = next(path for path in _numbered(usual) if not os.path.lexists(path) or is_unchanged(path))
    if own != usual:
        warnings.append(f"{usual} is not as dlio wrote it, and is left alone. The sweep's table is {own}.")
    is_copied = sweep.table and os.path.realpath(os.path.expanduser(sweep.table)) != os.path.realpath(usual)
    try:
        if sweep.table and is_url(sweep.table):
            _upload(sweep.table, text, own, warnings)
        elif sweep.table and is_copied and (kept := keep_and_write(Path(sweep.table).expanduser(), text)):
            warnings.append(f"What {sweep.table} held before is kept as {kept}.")
    finally:
        write_with_checksum(own, text)
    return shown(sweep.table if sweep.table and is_copied else own)
