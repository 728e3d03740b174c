"""`dlio report`."""

import argparse
import difflib
import os
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

from dlio.cli.arguments import Parser
from dlio.cli.layout import columns
from dlio.cli.terminal import Terminal
from dlio.errors import UsageError
from dlio.metrics.progress import log
from dlio.report.record import THROUGHPUT, Record
from dlio.report.records import read_records
from dlio.report.saving import check_target, runs_csv, save, tables_csv
from dlio.report.tables import REPORTS, Table, dlbs_report, list_keys, list_text, named, pivot, tables_text
from dlio.report.words import FIGURES, digits, means, printable, spell
from dlio.units import plural


def _options(words: Sequence[str], terminal: Terminal) -> argparse.Namespace:
    parser = Parser("dlio report", "List runs, or make tables or a page of them.", terminal, keys=False)
    add = parser.add_argument
    add(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a result, a sweep, a DLIO summary, a DLBS log, a DLI table or a folder",
    )
    table = parser.add_mutually_exclusive_group().add_argument
    table("--report", choices=REPORTS, help="DLBS's tables: by batch size, or of weak or strong scaling")
    table("--pivot", nargs=2, metavar=("ROWS", "COLUMNS"), help="a table over two keys; ROWS may be KEY,KEY")
    many: dict[str, Any] = {"action": "append", "default": []}
    add("--value", metavar="KEY", help=f"a figure for --pivot (default: {THROUGHPUT})", **many)
    add("--where", metavar="KEY=VALUE", help="keep only such runs; a key given twice keeps either value", **many)
    add("--ignore", metavar="KEY", help="take runs that differ only in this as repeats", **many)
    add("--csv", metavar="FILE", help="write the tables, or else every key of every run")
    add("--html", metavar="FILE", help="write one page that works offline")
    options = parser.parse_intermixed_args(words)
    if options.value and not options.pivot:
        parser.error("--value needs --pivot")
    if options.csv and options.html and os.path.realpath(options.csv) == os.path.realpath(options.html):
        parser.error("--csv and --html name the same file")
    return options


def main(words: Sequence[str], terminal: Terminal) -> None:
    options = _options(words, terminal)
    log.setLevel((options.log_level or "info").upper())
    with terminal.cluster.together():
        terminal.cluster.first(lambda: _report(options, terminal))


def full_key(name: str, keys: Collection[str]) -> str:
    """A key may be given by its end, as in `read_threads`."""
    matches = [name] if name in keys else sorted(key for key in keys if key.endswith(f".{name}"))
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise UsageError(printable(f"{name} could be {named(matches)}. Give one of them."))
    nearest = "".join(f"The nearest is {key}. " for key in difflib.get_close_matches(name, keys, 1))
    raise UsageError(printable(f"no run has a value for {name}. {nearest}--json shows every key."))


def _select(records: list[Record], conditions: Sequence[str], keys: Collection[str]) -> list[Record]:
    wanted: dict[str, list[str]] = {}
    for condition in conditions:
        name, equals, text = condition.partition("=")
        if not equals:
            raise UsageError(f"--where takes KEY=VALUE, not {printable(condition)}.")
        wanted.setdefault(full_key(name, keys), []).append(text)
    for key, texts in wanted.items():
        values = [record.flat.get(key) for record in records]
        kept = [any(means(text, value) for text in texts) for value in values]
        if not any(kept):
            found = named(sorted(set(map(spell, values))))
            raise UsageError(printable(f"no run is left with {key}={' or '.join(texts)}. They have {found}."))
        records = [record for record, keep in zip(records, kept, strict=True) if keep]
    return records


def _report(options: argparse.Namespace, terminal: Terminal) -> None:
    for name, kind in ((options.csv, "CSV"), (options.html, "HTML")):
        if name is not None:
            check_target(name, kind)
    records, warnings = read_records(options.paths)
    keys = {key for record in records for key in record.flat}
    records, ignored = _select(records, options.where, keys), [full_key(name, keys) for name in options.ignore]
    tables: list[Table] = []
    notes: list[str] = []
    if options.report:
        tables, notes = dlbs_report(records, options.report, ignored)
    elif options.pivot:
        rows, figures = options.pivot[0].split(","), {key for record in records for key in record.figures}
        values = [full_key(name, figures) for name in options.value] or [
            next((key for key in FIGURES if key in figures), THROUGHPUT)
        ]
        tables, notes = pivot(
            records, [full_key(row, keys) for row in rows], full_key(options.pivot[1], keys), values, ignored
        )
    if options.csv:
        first = [key for part in list_keys(records, ignored) for key in part]
        save(options.csv, "CSV", tables_csv(tables) if tables else runs_csv(records, first))
        log.info("Wrote %s.", printable(options.csv))
    if options.html:
        from dlio.report.page import page

        save(options.html, "HTML", page(records, warnings, ignored))
        log.info("Wrote %s, a page of %s.", printable(options.html), plural(len(records), "run"))

    def describe(_document: object) -> str:
        if tables:
            return tables_text(tables)
        if options.csv or options.html:
            return ""
        return list_text(records, ignored) if records[1:] else _one_run(records[0])

    runs, said = [record.flat for record in records], [*warnings, *map(printable, notes)]
    terminal.answer({"schema": 1, "runs": runs, "tables": list(map(asdict, tables)), "warnings": said}, describe)


def _one_run(record: Record) -> str:
    rows = [("Run", record.path), ("Status", record.status)]
    rows += [
        (one.title, f"{digits(one.of(record))} {one.unit}") for key, one in FIGURES.items() if key in record.figures
    ]
    texts = {"Error": "error", "Verdict": "verdict.text"}
    rows += [(name, spell(record.labels[key])) for name, key in texts.items() if key in record.labels]
    rows += [("Warning", text) for text in record.cautions]
    return columns([(name, printable(text)) for name, text in rows])
