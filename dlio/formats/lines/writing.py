"""Generated files hold lines of random letters and digits, each inside a frame that the format gives."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dlio._native.columns import Bytes, Ints
from dlio._native.lines import LineEncoder
from dlio.errors import UsageError
from dlio.formats import codecs
from dlio.formats.base import BLOCK_BYTES, FileLayout
from dlio.formats.lines.scanning import LARGEST_LINE_BYTES, LineFile, stream_of
from dlio.formats.recipe import Recipe
from dlio.formats.writer import Writer
from dlio.storage.metered_file import MeteredFile
from dlio.storage.sink import Sink
from dlio.units import format_bytes

COMPRESSIONS = ("gzip", "bz2", "xz", "zstd")
_OWN_RATIO = 8 / 6  # One of 64 letters holds 6 bits, so any text of them compresses this much.


class LineStyle(NamedTuple):
    """How a format's generated files are named, and what surrounds the letters of each line."""

    suffix: str
    before: bytes = b""
    after: bytes = b"\n"

    def encoder(self, recipe: Recipe) -> LineEncoder:
        content = replace(recipe, compress_ratio=max(1.0, recipe.compress_ratio / _OWN_RATIO)).content
        return LineEncoder(content, self.before, self.after)

    def strides(self, recipe: Recipe, files: Ints) -> Ints:
        """Return the bytes that a line takes in each file, with its end. A line has at least one letter."""
        return np.clip(recipe.sizes(files) + 1, len(self.before) + 1 + len(self.after), LARGEST_LINE_BYTES)

    def stride_in(self, recipe: Recipe, file: int) -> int:
        return int(self.strides(recipe, np.array([file]))[0])

    def layout(self, source: MeteredFile, recipe: Recipe) -> FileLayout:
        """Return the layout of a generated file."""
        stride = self.stride_in(recipe, source.file)
        layout = FileLayout(recipe.num_samples_per_file, 0, stride, record_bytes=stride - 1, detail=LineFile())
        if recipe.compression != "none":
            layout.stream = stream_of(source)
        return layout


class LineWriter(Writer):
    """Writes lines that have exactly `record_length_bytes` before their ends."""

    def __init__(self, style: LineStyle, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.suffix = style.suffix + codecs.SUFFIXES[recipe.compression]
        self._style = style
        if recipe.dtype != np.uint8 or len(recipe.record_dims) > 1:
            raise UsageError(
                f"a generated {recipe.format} sample is a line of text, which has no type or shape. "
                "Leave dataset.record_element_type and dataset.record_dims unset."
            )
        if recipe.record_length_bytes >= LARGEST_LINE_BYTES:
            raise UsageError(
                f"a line holds less than {format_bytes(LARGEST_LINE_BYTES)}. Lower dataset.record_length_bytes."
            )

    def file_bytes(self, record_bytes: float) -> float:
        shrinks = self.stream_compressed and self.recipe.compression_level > 0
        return self.recipe.num_samples_per_file * (record_bytes + 1) / (_OWN_RATIO if shrinks else 1)

    def blocks(self, file: int, rows: range) -> Iterator[Bytes]:
        encoder = self._style.encoder(self.recipe)
        stride = self._style.stride_in(self.recipe, file)
        first = file * self.recipe.num_samples_per_file + rows.start
        total = len(rows) * stride
        scratch = np.empty(min(total, BLOCK_BYTES), np.uint8)
        for done in range(0, total, BLOCK_BYTES):
            block = scratch[: total - done]
            encoder.fill(block, first, done, stride)
            yield block

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        recipe = self.recipe
        if self.stream_compressed:
            codecs.write_compressed(sink, self.blocks(file, rows), recipe.compression, recipe.compression_level, pool)
            return 0
        sink.seek(rows.start * self._style.stride_in(recipe, file))
        for block in self.blocks(file, rows):
            sink.write(block)
        return 0
