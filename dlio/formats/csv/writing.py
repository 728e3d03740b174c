"""Generated CSV files hold rows of numbers, with no header."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor

import numpy as np

from dlio._native import csv_content
from dlio._native.columns import Bytes
from dlio.formats import codecs, zips
from dlio.formats.base import BLOCK_BYTES
from dlio.formats.recipe import Recipe
from dlio.formats.writer import Writer
from dlio.storage.sink import Sink

SHORTEST_ROW_BYTES = 4
_SUFFIXES = {"none": "", "gzip": ".gz", "bz2": ".bz2", "zip": ".zip", "xz": ".xz"}


class CsvWriter(Writer):
    """Writes rows of random decimal numbers, each row of an exact length in bytes."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.suffix += _SUFFIXES[recipe.compression]

    def file_bytes(self, record_bytes: float) -> float:
        shrinks = self.recipe.compression != "none" and self.recipe.compression_level > 0
        return self.recipe.num_samples_per_file * record_bytes * (0.5 if shrinks else 1)

    def _row_bytes(self, file: int) -> int:
        return max(self.recipe.size_in(file), SHORTEST_ROW_BYTES)

    def blocks(self, file: int, rows: range) -> Iterator[Bytes]:
        scratch = np.empty(BLOCK_BYTES, np.uint8)
        base = file * self.recipe.num_samples_per_file
        row = base + rows.start
        column = 0
        key = self.recipe.key
        row_bytes = self._row_bytes(file)
        while row < base + rows.stop:
            length, row, column = csv_content.generate(scratch, key, row, column, base + rows.stop, row_bytes)
            yield scratch[:length]

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        blocks = self.blocks(file, rows)
        compression = self.recipe.compression
        level = self.recipe.compression_level
        if compression == "zip":
            name = os.path.basename(sink.path).removesuffix(".zip")
            zips.write_directory(sink, [zips.write_deflated(sink, name, 0, blocks, level, pool)])
        elif compression != "none":
            codecs.write_compressed(sink, blocks, compression, level, pool)
        else:
            sink.seek(rows.start * self._row_bytes(file))
            for block in blocks:
                sink.write(block)
        return 0
