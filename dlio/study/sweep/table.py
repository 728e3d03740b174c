"""Where a sweep's table goes. It never takes the place of a file that the user wrote or changed."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count, takewhile
from pathlib import Path
from typing import Any

from dlio.atomic import create
from dlio.errors import UsageError
from dlio.redaction import redact
from dlio.report.checksums import has_checksum, is_unchanged, write_with_checksum
from dlio.study.launch.url_files import is_url, read_bytes, shown, write_text
from dlio.study.sweep import dli
from dlio.study.sweep.config import Sweep
from dlio.study.sweep.folder import keep_and_write, read_json

Document = dict[str, Any]


def _with_results(folder: Path, runs: list[Document]) -> list[tuple[Document, Document]]:
    return [(run, read_json(folder / "runs" / run["id"] / "result.json")) for run in runs]


def recognise_table(sweep: Sweep) -> None:
    """Give a table without a checksum one, if it is just what the folder's runs give. Call this before they change."""
    folder = Path(sweep.output)
    path = folder / "table.csv"
    if path.is_file() and not path.is_symlink() and not has_checksum(path):
        index = read_json(folder / "sweep.json")
        runs = list(takewhile(bool, (read_json(folder / "runs" / name / "run.json") for name in index.get("runs", ()))))
        for variables in (sweep.variables, index.get("variables", ())) if runs else ():
            text = dli.table(_with_results(folder, runs), variables)
            if path.read_bytes() == text.encode():
                write_with_checksum(path, text)


def _numbered(path: Path) -> Iterator[Path]:
    return chain([path], (path.with_name(f"{path.name}.{number}") for number in count(1)))


def _upload(url: str, text: str, own: Path, warnings: list[str]) -> None:
    """A server may allow no renaming, so what is in the way there is kept here."""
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


def write_table(sweep: Sweep, runs: list[Document], warnings: list[str]) -> str | None:
    """Write DLI's table, if it was asked for or the runs are DLI's tests, and return where."""
    if not sweep.table and not any("dli.framework" in run["parameters"] for run in runs):
        return None
    usual = Path(sweep.output, "table.csv")
    text = dli.table(redact(_with_results(usual.parent, runs)), sweep.variables)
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
