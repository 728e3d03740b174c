"""Tables of runs: the list, and a pivot over any keys."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from statistics import fmean

from rich.cells import cell_len

from dlio.documents import Model, means
from dlio.errors import UsageError
from dlio.report.differing_keys import DifferingKeys
from dlio.report.formatting import FIGURES, digits, durability, figure_of, printable, spell, title
from dlio.report.record import DURABLE, LABELS, RunRecord, Value, number
from dlio.units import named, natural, plural


class Table(Model):
    """A pivot table of one figure."""

    title: str = means("The figure, and its unit.")
    row_keys: list[str] = means("The keys that tell the rows apart.")
    column_key: str = means("The key that tells the columns apart.")
    columns: list[Value] = means("Its value in each column.")
    rows: list[list[Value]] = means("The values of `row_keys` in each row.")
    values: list[list[float | None]] = means("The mean over the repeats in each cell.")
    counts: list[list[int]] = means("The number of those repeats.")


def value_order(value: Value) -> tuple[bool, object]:
    """Return a sort key that puts numbers before text."""
    return (True, natural(spell(value))) if number(value) is None else (False, value)


def pivot(
    records: Sequence[RunRecord], row_keys: list[str], column_key: str, values: Sequence[str], ignored: Collection[str]
) -> tuple[list[Table], list[str]]:
    """Return a table for each of the figures `values`, and warnings. Unlike runs get rows of their own."""
    good = [record for record in records if record.status == "ok" and any(key in record.figures for key in values)]
    if not good:
        raise UsageError(f"no run that ended well has {' or '.join(values)}. Without a table, the report lists them.")
    factors = DifferingKeys(good, ignored)
    warnings = []
    if len(good) < len(records):
        left = plural(len(records) - len(good), "run")
        warnings.append(f"The tables leave out {left} that did not end well or did not measure this.")
    row_keys = [key for key in row_keys if set(factors.column(key)) != {None}]
    row_keys += factors.separating_keys([*row_keys, column_key])
    if others := factors.confounding_keys(row_keys, column_key):
        unknown = " (a run whose workload is unknown)" if "path" in others else ""
        warnings.append(f"Along a row, not only {column_key} changes but also {named(others)}{unknown}.")
    cells = defaultdict[tuple[tuple[Value, ...], Value], list[RunRecord]](list)
    for record in good:
        cells[tuple(map(record.flat.get, row_keys)), record.flat.get(column_key)].append(record)
    rows = sorted({row for row, _ in cells}, key=lambda row: list(map(value_order, row)))
    columns = sorted({column for _, column in cells}, key=value_order)
    tables = []
    for key in values:
        figure = figure_of(key)
        found = [
            [
                [record.figures[key] for record in cells.get((row, column), ()) if key in record.figures]
                for column in columns
            ]
            for row in rows
        ]
        table = Table(
            title=figure.heading + durability(key, good),
            row_keys=row_keys,
            column_key=column_key,
            columns=columns,
            rows=list(map(list, rows)),
            values=[[fmean(cell) * figure.scale if cell else None for cell in row] for row in found],
            counts=[list(map(len, row)) for row in found],
        )
        tables.append(table)
    return tables, warnings


def list_keys(records: Sequence[RunRecord], ignored: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the settings that tell these runs apart, and the main figures that they have."""
    # A failed run lacks settings, which is no difference.
    good = [record for record in records if record.status == "ok"]
    everything = DifferingKeys(records, ignored)
    factors = DifferingKeys(good, ignored) if good[1:] else everything
    needed = {*factors.separating_keys(everything.varied), *everything.varied} - {"path"}
    keys = [key for key in everything.differing if key in needed or key.startswith(LABELS)]
    if any(record.labels.get(DURABLE) is False for record in records):
        keys.append(DURABLE)
    figures = [key for key in FIGURES if any(key in record.figures for record in records)]
    if not any(record.figures.get("train.checkpoint_seconds") for record in records):
        figures = [key for key in figures if key != "train.goodput_percent"]  # Without checkpoints it is close to AU.
    return keys, figures


def grid(rows: list[list[str]], right: Collection[int]) -> list[str]:
    """Return the rows as aligned lines. The columns with the indexes `right` are aligned to the right."""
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
    parts = [_table_text(table, marked=uneven) for table in tables]
    if most > 1:
        parts.append("(n): the mean of n repeats" if uneven else f"Each figure is from the mean of {most} repeats.")
    return "\n\n".join(parts)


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
    last = []
    if any("verdict.bound" in record.labels for record in records):
        last.append("verdict.bound")
    if any(record.status != "ok" for record in records):
        last.append("status")
    last.append("path")
    rows = [list(map(title, [*keys, *figures, *last]))]
    for record in records:
        measured = (digits(figure_of(key).of(record)) for key in figures)
        cells = [spell(record.flat.get(key)) for key in (*keys, *last)]
        rows.append([*cells[: len(keys)], *measured, *cells[len(keys) :]])
    return "\n".join(grid(rows, range(len(keys), len(keys) + len(figures))))
