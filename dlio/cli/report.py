"""`dlio report`."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

from dlio.cli.arguments import Parser
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.compat.dlbs.reports import REPORTS, dlbs_report
from dlio.compat.records import RECORD_TRANSLATOR
from dlio.documents import Model, means
from dlio.errors import UsageError
from dlio.meters.progress import log
from dlio.report.discovery import read_all
from dlio.report.formatting import FIGURES, digits, durability, matches, printable, spell
from dlio.report.key_lookup import full_key
from dlio.report.record import THROUGHPUT, RunRecord, Value
from dlio.report.saving import check_target, runs_csv, save, tables_csv
from dlio.report.tables import Table, list_keys, list_text, pivot, tables_text
from dlio.units import named, plural


class Report(Model):
    """What `dlio report --json` prints."""

    schema: int = means("The version of this format.", default=1)
    runs: list[dict[str, Value]] = means("Every key of every run.")
    tables: list[Table] = means("With `--report` or `--pivot`.")
    warnings: list[str] = means("Files that could not be read, runs that were left out, and the like.")


def _options(words: Sequence[str], terminal: Terminal) -> argparse.Namespace:
    parser = Parser("dlio report", "List runs, or make tables or a page of them.", terminal, keys=False)
    add = parser.add_argument
    add(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a result, a recorded job, a sweep, a capacity.json, a DLIO summary, a DLBS log, a DLI table or a folder",
    )
    table = parser.add_mutually_exclusive_group().add_argument
    table("--report", choices=REPORTS, help="DLBS's tables: by batch size, or of weak or strong scaling")
    table("--pivot", nargs=2, metavar=("ROWS", "COLUMNS"), help="a table over two keys; ROWS may be KEY,KEY")
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    add("--value", metavar="KEY", help=f"a figure for --pivot (default: {THROUGHPUT})", **repeatable)
    add("--where", metavar="KEY=VALUE", help="keep only such runs; a key given twice keeps either value", **repeatable)
    add("--ignore", metavar="KEY", help="take runs that differ only in this as repeats", **repeatable)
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


def _select(records: list[RunRecord], conditions: Sequence[str]) -> list[RunRecord]:
    wanted: dict[str, list[str]] = {}
    for condition in conditions:
        name, equals, text = condition.partition("=")
        if not equals:
            raise UsageError(f"--where takes KEY=VALUE, not {printable(condition)}.")
        wanted.setdefault(full_key(name, records), []).append(text)
    for key, texts in wanted.items():
        values = [record.flat.get(key) for record in records]
        kept = [any(matches(text, value) for text in texts) for value in values]
        if not any(kept):
            found = named(sorted(set(map(spell, values))))
            raise UsageError(printable(f"no run is left with {key}={' or '.join(texts)}. They have {found}."))
        records = [record for record, keep in zip(records, kept, strict=True) if keep]
    return records


def _report(options: argparse.Namespace, terminal: Terminal) -> None:
    for name, kind in ((options.csv, "CSV"), (options.html, "HTML")):
        if name is not None:
            check_target(name, kind)
    found = read_all(options.paths, RECORD_TRANSLATOR, searches=options.html is not None)
    read = [*found.records, *(search.record for search in found.searches)]
    selected = set(map(id, _select(read, options.where)))
    records = [record for record in found.records if id(record) in selected]
    searches = [search for search in found.searches if id(search.record) in selected]
    left_out = {printable(text) for record in read if id(record) not in selected for text in record.warnings}
    left_out -= {printable(text) for record in records for text in record.warnings}
    warnings = [text for text in found.warnings if text not in left_out]
    if not records and (options.report or options.pivot or options.csv):
        raise UsageError("tables and --csv take runs, and there are only answers of `dlio capacity`. Give only --html.")
    ignored = [full_key(name, read) for name in options.ignore]
    tables: list[Table] = []
    notes: list[str] = []
    if options.report:
        tables, notes = dlbs_report(records, options.report, ignored)
    elif options.pivot:
        *rows, column = (full_key(name, read) for name in (*options.pivot[0].split(","), options.pivot[1]))
        if column in rows:
            raise UsageError(printable(f"--pivot has {column} as both its rows and its columns. Name two keys."))
        measured = (key for key in FIGURES if any(key in record.figures for record in records))
        values = [full_key(name, records, figure=True) for name in options.value] or [next(measured, THROUGHPUT)]
        tables, notes = pivot(records, rows, column, values, ignored)
    if options.csv:
        first = [key for part in list_keys(records, ignored) for key in part]
        notes += save(options.csv, "CSV", tables_csv(tables) if tables else runs_csv(records, first))
        log.info("Wrote %s.", printable(options.csv))
    if options.html:
        from dlio.report.page import page

        notes += save(options.html, "HTML", page(records, warnings, ignored, searches))
        counts = [plural(len(some), noun) for some, noun in ((searches, "capacity answer"), (records, "run")) if some]
        log.info("Wrote %s, a page of %s.", printable(options.html), " and ".join(counts))

    def describe(_: Report) -> str:
        if tables:
            return tables_text(tables)
        if options.csv or options.html:
            return ""
        return list_text(records, ignored) if records[1:] else _one_run(records[0])

    runs = [record.flat for record in records]
    all_warnings = [*warnings, *map(printable, notes)]
    terminal.answer(Report(runs=runs, tables=tables, warnings=all_warnings), describe)


def _one_run(record: RunRecord) -> str:
    rows = [("Run", record.path), ("Status", record.status)]
    rows += [
        (figure.title + durability(key, [record]), f"{digits(figure.of(record))} {figure.unit}")
        for key, figure in FIGURES.items()
        if key in record.figures
    ]
    texts = {"Error": "error", "Verdict": "verdict.text"}
    rows += [(name, spell(record.labels[key])) for name, key in texts.items() if key in record.labels]
    rows += [("Warning", text) for text in record.measured_warnings]
    return columns([(name, printable(text)) for name, text in rows])
