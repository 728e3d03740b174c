"""Tables of runs: the list, a pivot over any keys, and DLBS's three reports."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from rich.cells import cell_len

from dlio.errors import UsageError
from dlio.report.factors import Factors
from dlio.report.formatting import FIGURES, digits, durability, figure_of, printable, spell, title
from dlio.report.record import DURABLE, THROUGHPUT, RunRecord, Value, number
from dlio.units import named, natural, plural

# The keys of the rows, and that of the columns.
REPORTS = {
    "regular": (["model.name", "device_type"], "reader.batch_size"),
    "weak": (["model.name", "reader.batch_size"], "accelerators"),
    "strong": (["model.name", "effective_batch"], "accelerators"),
}


@dataclass(frozen=True)
class Table:
    title: str
    row_keys: list[str]
    column_key: str
    columns: list[Value]
    rows: list[list[Value]]
    values: list[list[float | None]]
    counts: list[list[int]]  # of the repeats in each cell


def _order(value: Value) -> tuple[bool, object]:
    return (True, natural(spell(value))) if number(value) is None else (False, value)


def pivot(
    records: Sequence[RunRecord], row_keys: list[str], column_key: str, values: Sequence[str], ignored: Collection[str]
) -> tuple[list[Table], list[str]]:
    """Return a table for each of the figures `values`, and warnings. Unlike runs get rows of their own."""
    good = [one for one in records if one.status == "ok" and any(key in one.figures for key in values)]
    if not good:
        raise UsageError(f"no run that ended well has {' or '.join(values)}. Without a table, the report lists them.")
    factors = Factors(good, ignored)
    warnings = []
    if len(good) < len(records):
        left = plural(len(records) - len(good), "run")
        warnings.append(f"The tables leave out {left} that did not end well or did not measure this.")
    row_keys = [key for key in row_keys if set(factors.column(key)) != {None}]
    row_keys += factors.beyond([*row_keys, column_key])
    if others := factors.alongside(row_keys, column_key):
        unknown = " (a run whose workload is unknown)" * ("path" in others)
        warnings.append(f"Along a row, not only {column_key} changes but also {named(others)}{unknown}.")
    cells = defaultdict[tuple[tuple[Value, ...], Value], list[RunRecord]](list)
    for record in good:
        cells[tuple(map(record.flat.get, row_keys)), record.flat.get(column_key)].append(record)
    rows = sorted({row for row, _ in cells}, key=lambda row: list(map(_order, row)))
    columns = sorted({column for _, column in cells}, key=_order)
    tables = []
    for key, heading, scale in ((one.key, one.heading, one.scale) for one in map(figure_of, values)):
        found = [
            [[one.figures[key] for one in cells.get((row, column), ()) if key in one.figures] for column in columns]
            for row in rows
        ]
        means = [[fmean(cell) * scale if cell else None for cell in row] for row in found]
        counts = [list(map(len, row)) for row in found]
        tables.append(
            Table(heading + durability(key, good), row_keys, column_key, columns, list(map(list, rows)), means, counts)
        )
    return tables, warnings


def dlbs_report(records: Sequence[RunRecord], name: str, ignored: Collection[str]) -> tuple[list[Table], list[str]]:
    (times, rates), warnings = pivot(records, *REPORTS[name], ["batch_seconds", THROUGHPUT], ignored)
    tables = [replace(times, title="Batch time (milliseconds)"), replace(rates, title="Throughput (samples a second)")]
    if name == "regular":
        return tables, warnings
    # Throughput is the effective batch over its time, so this is t1 / tN when weak, and t1 / (N tN) when strong.
    sizes = [number(count) for count in rates.columns]
    speedups = [[rate / row[0] if rate and row[0] else None for rate in row] for row in rates.values]
    efficiencies = [
        [
            100 * gain * sizes[0] / size if gain and size and sizes[0] else None
            for gain, size in zip(row, sizes, strict=True)
        ]
        for row in speedups
    ]
    base = f"against {spell(rates.columns[0])} accelerator{'s' * (sizes[0] != 1)}"
    tables.append(replace(rates, title=f"Speedup, {base}", values=speedups))
    return [*tables, replace(rates, title=f"Efficiency (%), {base}", values=efficiencies)], warnings


def list_keys(records: Sequence[RunRecord], ignored: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the settings that tell these runs apart, and the main figures that they have."""
    # A failed run lacks settings, which is no difference.
    good = [record for record in records if record.status == "ok"]
    everything = Factors(records, ignored)
    factors = Factors(good, ignored) if good[1:] else everything
    needed = {*factors.beyond(everything.varied), *everything.varied} - {"path"}
    keys = [key for key in everything.differing if key in needed]
    keys += [DURABLE] * any(record.labels.get(DURABLE) is False for record in records)
    figures = [key for key in FIGURES if any(key in record.figures for record in records)]
    if not any(record.figures.get("train.checkpoint_seconds") for record in records):
        figures = [key for key in figures if key != "train.goodput_percent"]  # it would say little that AU does not
    return keys, figures


def grid(rows: list[list[str]], right: Collection[int]) -> list[str]:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(place: int, text: str) -> str:
        room = " " * (widths[place] - cell_len(text))
        return room + text if place in right else text + room

    return ["  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in rows]


def tables_text(tables: Sequence[Table]) -> str:
    counts = {count for table in tables for row in table.counts for count in row if count}
    uneven = len(counts) > 1
    most = max(counts)
    note = "(n): the mean of n repeats" if uneven else f"Each figure is from the mean of {most} repeats."
    return "\n\n".join([*(_table_text(table, marked=uneven) for table in tables), *[note] * (most > 1)])


def _table_text(table: Table, *, marked: bool) -> str:
    count = len(table.row_keys)
    rows = [[*map(title, table.row_keys), *map(spell, table.columns)]]
    for row, values, counts in zip(table.rows, table.values, table.counts, strict=True):
        if set(values) == {None}:
            continue
        marks = (f" ({n})" if marked and value is not None else "" for value, n in zip(values, counts, strict=True))
        rows.append([*map(spell, row), *(digits(value) + mark for value, mark in zip(values, marks, strict=True))])
    indent = max(map(cell_len, grid([[*row[:count], "|"] for row in rows], ()))) - 1
    lines = [" " * indent + printable(title(table.column_key)), *grid(rows, range(count, len(rows[0])))]
    return "\n".join([printable(table.title), *(f"  {line}" for line in lines)])


def list_text(records: Sequence[RunRecord], ignored: Collection[str]) -> str:
    keys, figures = list_keys(records, ignored)
    last = ["verdict.bound"] * any("verdict.bound" in record.labels for record in records)
    last += ["status"] * any(record.status != "ok" for record in records) + ["path"]
    rows = [list(map(title, [*keys, *figures, *last]))]
    for record in records:
        measured = (digits(figure_of(key).of(record)) for key in figures)
        cells = [spell(record.flat.get(key)) for key in (*keys, *last)]
        rows.append([*cells[: len(keys)], *measured, *cells[len(keys) :]])
    return "\n".join(grid(rows, range(len(keys), len(keys) + len(figures))))
