"""Which chunks of a generated array are stored, in what order, and with what values. HDF5 and Zarr share this."""

import math
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from dlio._native.columns import Bytes
from dlio.formats.recipe import Recipe


class GeneratedChunks:
    """The chunks of one file's array of `shape`.

    A *place* counts through the grid in C order, and a *number* through the chunks that are stored.
    """

    def __init__(self, recipe: Recipe, file: int, shape: tuple[int, ...], chunk: tuple[int, ...]) -> None:
        self._recipe = recipe
        self._file = file
        self._shape = shape
        self._chunk = chunk
        self.grid = [-(-length // step) for length, step in zip(shape, chunk, strict=True)]
        self.tiles = math.prod(self.grid[1:])  # in a layer, which is the chunks that one sample crosses
        self.count = max(1, round(math.prod(self.grid) * (1 - recipe.absent_chunks)))
        self.stored_layers = -(-self.count // self.tiles)

    def place(self, number: int) -> int:
        """Whole layers are absent, at even distances."""
        layer, tile = divmod(number, self.tiles)
        return layer * self.grid[0] // self.stored_layers * self.tiles + tile

    def numbers_in(self, layers: range) -> range:
        """Return the stored chunks of some layers."""
        first, end = (-(-layer * self.stored_layers // self.grid[0]) for layer in (layers.start, layers.stop))
        return range(min(first * self.tiles, self.count), min(end * self.tiles, self.count))

    def in_stored_order(self, numbers: range) -> Iterator[int]:
        """Yield some chunks as they lie in their file. `dataset.chunk_run_length` puts their runs in reverse."""
        length = self._recipe.chunk_run_length or math.inf
        before = self._file * self.count
        for _, run in groupby(reversed(numbers), lambda number: (before + number) // length):
            yield from reversed(list(run))

    def corner(self, number: int) -> tuple[int, ...]:
        return tuple(np.multiply(np.unravel_index(self.place(number), self.grid), self._chunk).tolist())

    def values(self, number: int, start: int = 0) -> Bytes:
        """Return what a chunk has within the array's edges, with a last axis for the bytes of a value.

        The array holds the bytes of each sample from `start` on.
        """
        recipe = self._recipe
        shape = self._shape
        item_bytes = recipe.dtype.itemsize
        limits = zip(self.corner(number), self._chunk, shape, strict=True)
        spans = [slice(at, min(at + step, length)) for at, step, length in limits]
        values = np.empty((*(span.stop - span.start for span in spans), item_bytes), np.uint8)
        # A sample is generated as far as the chunk reaches on its first axis, and then cut on the others.
        slab = np.empty((values.shape[1], *shape[2:], item_bytes), np.uint8)
        content = recipe.content
        size = recipe.size_in(self._file)
        for sample, row in enumerate(values, self._file * shape[0] + spans[0].start):
            content.fill(slab.reshape(-1), sample, start + spans[1].start * slab[0].size, size)
            row[...] = slab[(slice(None), *spans[2:])]
        return values
