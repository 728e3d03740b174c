"""A report's files: CSV that a spreadsheet takes as data, and writing that replaces only an unchanged report."""

import csv
import io
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from dlio.atomic import set_aside
from dlio.errors import UsageError, failed
from dlio.report.checksums import has_checksum, is_unchanged, write_with_checksum
from dlio.report.formatting import printable, spell
from dlio.report.record import RunRecord, Value
from dlio.report.tables import Table

# How each kind of report begins.
_BEGINNINGS = {
    "CSV": (b"dlio_run,", b"dlio_table,"),
    "HTML": (b'<!DOCTYPE html>\n<html lang="en" data-dlio-report=',),
}
# A spreadsheet that splits at semicolons starts a cell after each.
_FORMULA = re.compile(r"""(?:^|(?<=;))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")


def check_target(name: str, kind: str) -> Path:
    """Return where to write, unless something other than a report of that kind is there."""
    if name in ("", "-", "/dev/stdout"):
        raise UsageError(f"--{kind.lower()} takes the name of a file, not {name!r}. For a pipe, use --json.")
    path = Path(os.path.realpath(name))
    try:
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(100)
            is_report = head.startswith(_BEGINNINGS[kind])
            if not head or (is_report and (is_unchanged(path) or not has_checksum(path))):
                return path
            if is_report:
                raise UsageError(f"{name} has been changed since dlio wrote it. Name another file, or remove it.")
    except OSError as error:
        raise failed("read", name, error) from None
    if os.path.lexists(path) or os.path.exists(name):
        raise UsageError(f"{name} exists, and is no {kind} report of dlio's. Name another file, or remove it.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"cannot write {name}: its folder is missing or read-only.")
    return path


def save(name: str, kind: str, text: str) -> list[str]:
    """Return a warning if a report was moved out of the way. Without a checksum, it may have been edited."""
    path = check_target(name, kind)
    data = text.encode(errors="backslashreplace")  # a file's name need not be UTF-8
    warnings = []
    if path.is_file() and not has_checksum(path) and path.read_bytes() not in (b"", data):
        warnings.append(f"dlio cannot tell whether {name} was edited, so that is kept as {set_aside(path, path)}.")
    write_with_checksum(path, data.decode())
    return warnings


def _cell(value: Value) -> Value:
    """Put a quote before text that a spreadsheet would run as a formula."""
    return _FORMULA.sub("'", printable(spell(value))) if isinstance(value, str | bool) else value


def _csv(rows: Iterable[Sequence[Value]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def runs_csv(records: Sequence[RunRecord], first: Sequence[str]) -> str:
    """Return a row for each run, and a column for each key."""
    keys = dict.fromkeys(["path", "status", *first, *sorted({key for record in records for key in record.flat})])
    rows = ([place, *map(record.flat.get, keys)] for place, record in enumerate(records, 1))
    return _csv([["dlio_run", *keys], *rows])


def tables_csv(tables: Sequence[Table]) -> str:
    """Return the tables, which have the same rows and columns, one below another."""
    first = tables[0]
    heading = ["dlio_table", *first.row_keys, *(f"{first.column_key}={spell(value)}" for value in first.columns)]
    rows = (
        [table.title, *row, *values] for table in tables for row, values in zip(table.rows, table.values, strict=True)
    )
    return _csv([heading, *rows])
