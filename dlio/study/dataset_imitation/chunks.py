"""Imitates HDF5 whose files differ in their chunks, by giving each shape the same share of the samples.

In order, a chunk is read once. Shuffled, it is read for each of its samples. No single shape gives both figures.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Ints
from dlio.dataset.writing import writer_for
from dlio.formats.base import Index
from dlio.formats.recipe import Recipe
from dlio.study.dataset_imitation.counts import Requests

_MOST_SHAPES = 100  # in dataset.chunk_dims_by_file


class _Arrays(NamedTuple):
    """Some kinds of array, and what an epoch reads of them. The last axis counts the kinds."""

    copies: NDArray[Any]
    rows: NDArray[Any]
    depth: NDArray[Any]  # the samples that are read together
    tiles: NDArray[Any]  # the chunks across a sample
    weight: NDArray[Any]  # the stored bytes of a sample, in any unit

    def requests_in_order(self) -> Any:
        return (self.copies * self.tiles * -(-self.rows // self.depth)).sum(-1)

    def _shuffled_reads(self) -> tuple[Any, Any]:
        """Return how often a layer of chunks is read for a sample, and a sample's bytes for all that share them."""
        samples = (self.copies * self.rows).sum(-1, keepdims=True)
        layers, rest = np.divmod(self.rows, self.depth)
        # A sample needs no request if the one before it lies in the same chunks.
        in_whole = layers * self.depth * (1 - (self.depth - 1) / samples)
        in_rest = rest * (1 - (rest - 1) / samples)
        return self.copies * (in_whole + in_rest), self.copies * (in_whole * self.depth + in_rest * rest)

    def shuffled_requests(self) -> Any:
        return (self._shuffled_reads()[0] * self.tiles).sum(-1)

    def shuffled_amplification(self) -> Any:
        return (self._shuffled_reads()[1] * self.weight).sum(-1) / (self.copies * self.rows * self.weight).sum(-1)


def rereading(recipe: Recipe) -> tuple[float, float]:
    """Return how many times the bytes, and the requests, of an epoch in order a shuffled one has of generated HDF5."""
    if recipe.compression == "none":
        return 1, 1
    shapes = np.array(writer_for(recipe).chunk_shapes())
    tiles = (-(-np.array(recipe.shape_in(0)) // shapes[:, 1:])).prod(1)
    copies = np.full(len(shapes), recipe.num_files_train / len(shapes))
    arrays = _Arrays(copies, np.array(recipe.num_samples_per_file), shapes[:, 0], tiles, np.ones(1))
    return float(arrays.shuffled_amplification()), float(arrays.shuffled_requests() / arrays.requests_in_order())


class ChunkMix:
    """The shapes of the chunks of one key, whose samples all have the shape `sample`."""

    def __init__(self, index: Index, sample: tuple[int, ...]) -> None:
        from dlio.formats.hdf5.chunked import geometries_of  # It imports h5py.

        copies = Counter[tuple[tuple[int, ...], int]]()
        stored_bytes = Counter[tuple[tuple[int, ...], int]]()
        for layout in (layout for layout in index.layouts if layout.count):
            for geometry, count in geometries_of(layout):
                depth = geometry.chunk[0] if geometry.filters else 1
                kind = (depth, *map(min, geometry.chunk[1:] or (1,), sample or (1,))), count
                copies[kind] += 1
                stored_bytes[kind] += count * layout.stride
        chunks = Counter[tuple[int, ...]]()
        for (chunk, count), files in copies.items():
            chunks[chunk] += count * files
        self.shapes = sorted(chunks)
        self._sample = sample or (1,)
        self._share_ends = np.cumsum([chunks[chunk] for chunk in self.shapes]) / index.samples
        self._original = _Arrays(
            np.array(list(copies.values())),
            np.array([count for _, count in copies]),
            np.array([chunk[0] for chunk, _ in copies]),
            np.array([self._tiles(chunk) for chunk, _ in copies]),
            np.array([stored_bytes[kind] / kind[1] / files for kind, files in copies.items()]),
        )

    def _tiles(self, chunk: tuple[int, ...]) -> int:
        return math.prod(-(-length // step) for length, step in zip(self._sample, chunk[1:], strict=True))

    def _entry_ends(self, files: Ints) -> Ints:
        """Return where each shape's entries end in the list for so many files."""
        ends: Ints = np.rint(self._share_ends * np.minimum(files, _MOST_SHAPES)[:, None]).astype(np.int64)
        return ends

    def _imitated(self, files: Ints, rows: Ints) -> _Arrays:
        ends = self._entry_ends(files)
        copies = np.diff(-(-ends * files[:, None] // ends[:, -1:]), prepend=0)
        used = np.flatnonzero(copies.any(0))
        depth = np.minimum([self.shapes[at][0] for at in used], rows[:, None])
        tiles = np.array([self._tiles(self.shapes[at]) for at in used])
        return _Arrays(copies[:, used], rows[:, None], depth, tiles, np.ones(1))

    def _figure(self, figure: Callable[[_Arrays], Any]) -> Requests:
        return Requests(float(figure(self._original)), lambda files, rows: figure(self._imitated(files, rows)))

    def in_order(self) -> Requests:
        return self._figure(_Arrays.requests_in_order)

    def shuffled(self) -> tuple[Requests, Requests]:
        """Return the requests of a shuffled epoch, and its bytes in those of one in order."""
        return self._figure(_Arrays.shuffled_requests), self._figure(_Arrays.shuffled_amplification)

    def by_file(self, files: int) -> list[list[int]]:
        """Return `dataset.chunk_dims_by_file` for so many files."""
        entries = np.diff(self._entry_ends(np.array([files]))[0], prepend=0)
        entries //= np.gcd.reduce(entries)
        return [list(shape) for shape, count in zip(self.shapes, entries, strict=True) for _ in range(count)]
