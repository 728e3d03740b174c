"""Writes a store of version 3 for each file of a recipe: one array, or a group of several."""

import gzip
import itertools
import json
import math
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import zstandard

from dlio._native.columns import Bytes
from dlio.errors import UsageError
from dlio.formats.limits import LARGEST_WRITTEN_WHOLE_BYTES, MOST_FILES
from dlio.formats.recipe import Recipe
from dlio.formats.writer import Writer
from dlio.storage.sink import Sink
from dlio.units import format_bytes

_METADATA = "zarr.json"
_USUAL_CHUNK_BYTES = 4 << 20


class StoreWriter(Writer):
    """A file is a store's zarr.json, and its companions are the chunks."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.suffix += f"/{_METADATA}"
        if recipe.dtype.kind not in "biufc" or not recipe.dtype.isnative or recipe.dtype.char in "gG":
            raise UsageError(f"dlio writes no Zarr of {recipe.dtype}. Set dataset.record_element_type to a number's.")
        if len(recipe.chunk_dims) > len(self._shape(0)):
            raise UsageError(f"dataset.chunk_dims has more axes than an array of {list(self._shape(0))}. Correct it.")
        self.splits = False
        self.samples_per_chunk = self._chunk(0)[0]
        self.stream_compressed = self.samples_per_chunk > 1 or recipe.absent_chunks > 0

    def _shape(self, file: int) -> tuple[int, ...]:
        return self.recipe.num_samples_per_file, *self.recipe.shape_in(file)

    def _chunk(self, file: int) -> tuple[int, ...]:
        """Return `dataset.chunk_dims`, or else as much of the last axes as fits the chunk size."""
        recipe = self.recipe
        shape = self._shape(file)
        if recipe.chunk_dims:
            return ((1,) * len(shape) + recipe.chunk_dims)[-len(shape) :]
        room = (recipe.chunk_size or min(recipe.size_in(file), _USUAL_CHUNK_BYTES)) // recipe.dtype.itemsize
        chunk = []
        for length in reversed(shape):
            parts = -(-length // max(1, room))
            chunk.append(-(-length // parts))  # Even parts, since a chunk at an edge is stored whole.
            room //= length
        return tuple(reversed(chunk))

    def _grid(self, file: int) -> list[int]:
        return [-(-length // step) for length, step in zip(self._shape(file), self._chunk(file), strict=True)]

    def check_limits(self) -> None:
        if self.companion_bytes(0) > LARGEST_WRITTEN_WHOLE_BYTES:
            raise UsageError(f"a chunk exceeds {format_bytes(LARGEST_WRITTEN_WHOLE_BYTES)}. Lower dataset.chunk_dims.")
        if self.recipe.num_files_train * self.companion_count(0) > MOST_FILES:
            raise UsageError(f"the chunks would be over {MOST_FILES:,} files. Raise dataset.chunk_dims.")

    def file_bytes(self, record_bytes: float) -> float:
        return self.companion_count(0) * self.companion_bytes(0) * record_bytes / self.recipe.size_in(0) + 512

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        recipe = self.recipe
        codecs = [{"name": "bytes", "configuration": {"endian": "little"}}]
        if recipe.compression != "none":
            checksum = {"checksum": False} if recipe.compression == "zstd" else {}
            codecs.append(
                {"name": recipe.compression, "configuration": {"level": recipe.compression_level, **checksum}}
            )
        document = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self._shape(file),
            "data_type": recipe.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self._chunk(file)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": {"b": False, "c": [0, 0]}.get(recipe.dtype.kind, 0),
            "codecs": codecs,
        }
        sink.write(json.dumps(document).encode())
        return 0

    def companions(self, path: str, file: int) -> Iterator[str]:
        start = path.removesuffix(_METADATA) + "c."
        places: Iterator[tuple[Any, ...]] = itertools.product(*map(range, self._grid(file)))
        if self.recipe.absent_chunks:
            numbers = (self._place_of(file, number) for number in range(self.companion_count(file)))
            places = (np.unravel_index(number, self._grid(file)) for number in numbers)
        return (start + ".".join(map(str, place)) for place in places)

    def companion_count(self, file: int) -> int:
        return max(1, round(math.prod(self._grid(file)) * (1 - self.recipe.absent_chunks)))

    def _place_of(self, file: int, number: int) -> int:
        """Return a stored chunk's number in the grid. Whole layers are absent, at even distances."""
        layers, *across = self._grid(file)
        tiles = math.prod(across)
        layer, tile = divmod(number, tiles)
        stored_layers = -(-self.companion_count(file) // tiles)
        return layer * layers // stored_layers * tiles + tile

    def companion_bytes(self, file: int) -> int:
        return math.prod(self._chunk(file)) * self.recipe.dtype.itemsize

    def _values(self, file: int, number: int) -> Bytes:
        """Return a chunk, with a last axis for the bytes of a value. Beyond the array's edge it is zeros."""
        recipe = self.recipe
        shape = self._shape(file)
        chunk = self._chunk(file)
        item_bytes = recipe.dtype.itemsize
        corner = np.multiply(np.unravel_index(number, self._grid(file)), chunk).tolist()
        spans = [slice(at, min(at + step, length)) for at, step, length in zip(corner, chunk, shape, strict=True)]
        inside = tuple(slice(span.stop - span.start) for span in spans[1:])
        values = np.zeros((*chunk, item_bytes), np.uint8)
        # A sample is generated as far as the chunk reaches on its first axis, and then cut on the others.
        slab = np.empty((inside[0].stop, *shape[2:], item_bytes), np.uint8)
        content = recipe.content
        size = recipe.size_in(file)
        for row, sample in enumerate(range(file * shape[0] + spans[0].start, file * shape[0] + spans[0].stop)):
            content.fill(slab.reshape(-1), sample, spans[1].start * slab[0].size, size)
            values[row][inside] = slab[(slice(None), *spans[2:])]
        return values

    def write_companion(self, sink: Sink, file: int, number: int) -> None:
        data = self._values(file, self._place_of(file, number)).reshape(-1).data
        level = self.recipe.compression_level
        if self.recipe.compression == "zstd":
            sink.write(zstandard.ZstdCompressor(level).compress(data))
        elif self.recipe.compression == "gzip":
            sink.write(gzip.compress(data, level, mtime=0))
        else:
            sink.write(data)


class GroupWriter(Writer):
    """Writes a store of several arrays. A file is its group's zarr.json, and each array has a folder beside that."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._records: StoreWriter = StoreWriter(replace(recipe, extra_arrays=()))
        self._arrays = {"records": self._records} | {name: extra._records for name, extra in self.extras.items()}
        self.suffix = self._records.suffix
        self.samples_per_chunk = self._records.samples_per_chunk
        self.stream_compressed = self._records.stream_compressed

    def check_limits(self) -> None:
        self._records.check_limits()

    def file_bytes(self, record_bytes: float) -> float:
        return self._records.file_bytes(record_bytes)

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        sink.write(json.dumps({"zarr_format": 3, "node_type": "group"}).encode())
        return 0

    def subfolders(self, path: str) -> list[str]:
        return [path.removesuffix(_METADATA) + name for name in self._arrays]

    def companions(self, path: str, file: int) -> Iterator[str]:
        for folder, array in zip(self.subfolders(path), self._arrays.values(), strict=True):
            yield f"{folder}/{_METADATA}"
            yield from array.companions(f"{folder}/{_METADATA}", file)

    def companion_count(self, file: int) -> int:
        return sum(1 + array.companion_count(file) for array in self._arrays.values())

    def companion_bytes(self, file: int) -> int:
        return max(array.companion_bytes(file) for array in self._arrays.values())

    def write_companion(self, sink: Sink, file: int, number: int) -> None:
        for array in self._arrays.values():
            chunks = array.companion_count(file)
            if number == 0:
                array.write(sink, file, range(self.recipe.num_samples_per_file), None)
            elif 0 < number <= chunks:
                array.write_companion(sink, file, number - 1)
            number -= 1 + chunks


def make_writer(recipe: Recipe) -> Writer:
    return GroupWriter(recipe) if recipe.extra_arrays else StoreWriter(recipe)
