"""Generates Arrow IPC in its file form, which is also Feather version 2."""

from typing import Any

from dlio.formats.recipe import Column, Recipe
from dlio.formats.tables.leaves import arrow
from dlio.formats.tables.writing import TableWriter


class ArrowWriter(TableWriter):
    """Writes Arrow files with pyarrow, one record batch at a time."""

    title = "Arrow"

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        if recipe.compression == "none":  # Shuffled access then reads each row from its own ranges.
            self.stream_compressed = False
            self.samples_per_chunk = 1

    def stored_bytes(self, column: Column) -> float:
        """A bool takes one bit, and each string and each list of them has an offset."""
        offsets = 1 + column.pieces if column.dtype == "string" else 0
        return column.size / 8 if column.dtype == "bool" else column.row_bytes + 4 * offsets

    def open(self, out: Any, schema: Any) -> Any:
        pa = arrow()
        name = self.recipe.compression
        level = max(1, self.recipe.compression_level) if name == "zstd" else None
        codec = None if name == "none" else pa.Codec(name, level)
        return pa.ipc.new_file(out, schema, options=pa.ipc.IpcWriteOptions(compression=codec, use_threads=False))
