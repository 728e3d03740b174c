"""The `dataset.parquet` keys, which also apply to Arrow."""

from collections import Counter
from typing import Annotated, Any, Literal

from dlio.workload.section import REQUIRED, Section, declare
from dlio.workload.validation import After, Before
from dlio.workload.values import Count, Whole, Word

ColumnType = Literal[
    "float32", "float16", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "bool", "string", "binary", "list",
]  # fmt: skip


class Column(Section):
    """An entry of `dataset.parquet.columns`.

    With `at`, it stands for a column at each of those positions in the file, named `<name>_<position>`.
    """

    name: str = declare(REQUIRED, min_length=1)
    dtype: Annotated[ColumnType, Word] = "float32"
    size: Count = 1
    random: float = declare(1.0, ge=0, le=1)
    pieces: Whole = declare(0, le=10**6)
    empty: float = declare(0.0, ge=0, lt=1)
    read: bool = True
    at: tuple[Whole, ...] = ()


def expand_columns(entries: tuple[Column, ...]) -> list[Column]:
    """Return an entry for each column, in the file's order. Those without `at` take the places that are left."""
    total = sum(len(entry.at) or 1 for entry in entries)
    placed = {place: entry for entry in entries for place in entry.at}
    others = [entry for entry in reversed(entries) if not entry.at]
    digits = len(str(total - 1))
    if len(placed) + len(others) < total or max(placed, default=-1) >= total:
        raise ValueError(f"should have places in `at` that differ, and are under its count of columns, {total}")
    return [
        placed[place].replaced(name=f"{placed[place].name}_{place:0{digits}}") if place in placed else others.pop()
        for place in range(total)
    ]


def _named(entry: Any) -> Any:
    return {"name": entry} if isinstance(entry, str) else entry


def _distinct(columns: tuple[Column, ...]) -> tuple[Column, ...]:
    for name, times in Counter(column.name for column in expand_columns(columns)).items():
        if times > 1:
            raise ValueError(f"should name the column {name} only once")
    if columns and not any(column.read for column in columns):
        raise ValueError("should have a column that is read")
    return columns


class Parquet(Section):
    """The `dataset.parquet` section."""

    columns: Annotated[tuple[Annotated[Column, Before(_named)], ...], After(_distinct)] = declare(
        (),
        "Entries of `{name, dtype, size, random, pieces, empty, read, at}`, or names. Only those with `read: true`, "
        "the default, are read. `random`, `pieces` and `empty` [shape generated ones](formats.md#parquet-and-arrow). "
        "Unset: all are read, and one is generated.",
    )
    row_group_size: Count | None = declare(
        None, "Rows in a generated row group or record batch. Unset: 1,024, or what fits 32 MiB."
    )
    read_mode: Annotated[Literal["row_group", "default"], Word] = declare("row_group", "Only `row_group` has effect.")
    generation_batch_size: Whole = declare(0, "No effect: a row group is generated at a time.")
    partition_by: str | None = declare(None, "No effect: generated files are not partitioned.")
