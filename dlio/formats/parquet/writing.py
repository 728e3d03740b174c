"""Generates Parquet with plain values and no dictionary, nulls or statistics, so that all files share one layout."""

from typing import Any

from dlio.errors import UsageError
from dlio.formats.limits import MOST_SMALL_PARQUET_CHUNKS, SMALL_CHUNK_BYTES
from dlio.formats.recipe import Column
from dlio.formats.tables.leaves import arrow
from dlio.formats.tables.writing import TableWriter
from dlio.units import format_bytes


class ParquetWriter(TableWriter):
    """Writes Parquet files with pyarrow, one row group at a time."""

    title = "Parquet"

    def stored_bytes(self, column: Column) -> float:
        """Estimate the bytes that one row of a column takes in the file.

        Parquet has no integers under 32 bits. It adds a length to each string, and a few bytes of levels to each list.
        """
        if column.dtype == "binary":
            return column.size
        if column.dtype == "string":
            return column.size + 4
        value_bytes = {"bool": 1 / 8, "float16": 2}.get(column.dtype, max(4, column.element.itemsize))
        level_bytes = min(column.size / 8, 5) if column.size > 1 else 0
        return column.size * value_bytes + level_bytes

    def check_limits(self) -> None:
        super().check_limits()
        group_bytes = self.samples_per_chunk * self.recipe.record_length_bytes
        if self.chunk_count() > MOST_SMALL_PARQUET_CHUNKS and group_bytes < SMALL_CHUNK_BYTES * len(self.columns):
            raise UsageError(
                f"a file would have {self.chunk_count():,} column chunks, beyond the limit of "
                f"{MOST_SMALL_PARQUET_CHUNKS:,} under {format_bytes(SMALL_CHUNK_BYTES)}. "
                "Raise dataset.parquet.row_group_size."
            )

    def open(self, out: Any, schema: Any) -> Any:
        recipe = self.recipe
        return arrow().parquet.ParquetWriter(
            out,
            schema,
            use_dictionary=False,
            write_statistics=False,
            compression=recipe.compression,
            compression_level=max(1, recipe.compression_level) if recipe.compression in ("gzip", "zstd") else None,
            data_page_version="1.0",
        )
