"""The `dataset.parquet` keys."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from dlio.workload.keys import Section, declare
from dlio.workload.values import Count, Whole, Word

_MOST_COLUMNS = 10_000

ColumnType = Literal[
    "float32", "float16", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "bool", "string", "binary", "list",
]  # fmt: skip


class Column(Section):
    """With a `count`, it stands for so many columns, named `<name>_0`, `<name>_1` and so on."""

    name: str = Field(min_length=1)
    dtype: Annotated[ColumnType, Word] = "float32"
    size: Count = 1
    read: bool = True
    count: Annotated[Count, Field(le=_MOST_COLUMNS)] = 1

    def names(self) -> list[str]:
        return [self.name] if self.count == 1 else [f"{self.name}_{number}" for number in range(self.count)]


def _named(entry: Any) -> Any:
    return {"name": entry} if isinstance(entry, str) else entry


def _distinct(columns: tuple[Column, ...]) -> tuple[Column, ...]:
    if sum(column.count for column in columns) > _MOST_COLUMNS:
        raise ValueError(f"should have at most {_MOST_COLUMNS:,} columns")
    for name, times in Counter(name for column in columns for name in column.names()).items():
        if times > 1:
            raise ValueError(f"should name the column {name} only once")
    if columns and not any(column.read for column in columns):
        raise ValueError("should have a column that is read")
    return columns


class Parquet(Section):
    columns: Annotated[tuple[Annotated[Column, BeforeValidator(_named)], ...], AfterValidator(_distinct)] = declare(
        (),
        "Entries of `{name, dtype, size, read, count}`, or names. Only those with `read: true`, the default, are read. "
        "Unset: all are read, and one is generated.",
    )
    row_group_size: Count | None = declare(None, "Rows in a generated row group. Unset: 1,024, or what fits 32 MiB.")
    read_mode: Annotated[Literal["row_group", "default"], Word] = declare("row_group", "Only `row_group` has effect.")
    generation_batch_size: Whole = declare(0, "No effect: a row group is generated at a time.")
    partition_by: str | None = declare(None, "No effect: generated files are not partitioned.")
