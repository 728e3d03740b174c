"""Writes a store of version 3 for each file of a recipe: one array, or a group of several."""

import gzip
import itertools
import json
import math
import operator
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import zstandard

from dlio._native.checksum import crc32c
from dlio.errors import UsageError
from dlio.formats.generated_chunks import GeneratedChunks
from dlio.formats.limits import LARGEST_WRITTEN_WHOLE_BYTES, MOST_FILES
from dlio.formats.recipe import Recipe
from dlio.formats.writer import Writer
from dlio.storage.sink import Sink
from dlio.units import format_bytes

_METADATA = "zarr.json"
_USUAL_CHUNK_BYTES = 4 << 20
_MOST_CHUNKS_A_SHARD = 1 << 22


class StoreWriter(Writer):
    """A file is a store's zarr.json, and its companions are the chunks, or the shards that hold them."""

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
        if recipe.shard_samples % self.samples_per_chunk:
            raise UsageError(
                f"dataset.shard_samples is {recipe.shard_samples}, and a chunk has {self.samples_per_chunk} samples. "
                "Make it a multiple of that."
            )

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

    def _chunks(self, file: int) -> GeneratedChunks:
        return GeneratedChunks(self.recipe, file, self._shape(file), self._chunk(file))

    def chunk_shapes(self) -> list[tuple[int, ...]]:
        return [self._chunk(0)]

    def check_limits(self) -> None:
        if self._chunk_bytes(0) > LARGEST_WRITTEN_WHOLE_BYTES:
            raise UsageError(f"a chunk exceeds {format_bytes(LARGEST_WRITTEN_WHOLE_BYTES)}. Lower dataset.chunk_dims.")
        if self.recipe.num_files_train * self.companion_count(0) > MOST_FILES:
            raise UsageError(f"the chunks would be over {MOST_FILES:,} files. Raise dataset.chunk_dims.")
        if self._shard_layers(0) * self._chunks(0).tiles > _MOST_CHUNKS_A_SHARD:
            raise UsageError(f"a shard would have over {_MOST_CHUNKS_A_SHARD:,} chunks. Lower dataset.shard_samples.")

    def file_bytes(self, record_bytes: float) -> float:
        return self.companion_count(0) * self.companion_bytes(0) * record_bytes / self.recipe.size_in(0) + 512

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        recipe = self.recipe
        plain = {"name": "bytes", "configuration": {"endian": "little"}}
        codecs: list[dict[str, Any]] = [plain]
        if recipe.compression != "none":
            checksum = {"checksum": False} if recipe.compression == "zstd" else {}
            codecs.append(
                {"name": recipe.compression, "configuration": {"level": recipe.compression_level, **checksum}}
            )
        cell = self._chunk(file)
        if recipe.shard_samples:
            sharding = {"chunk_shape": cell, "codecs": codecs, "index_codecs": [plain, {"name": "crc32c"}]}
            codecs = [{"name": "sharding_indexed", "configuration": sharding | {"index_location": "end"}}]
            cell = (recipe.shard_samples, *map(operator.mul, self._chunks(file).grid[1:], cell[1:]))
        document = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self._shape(file),
            "data_type": recipe.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": cell}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": {"b": False, "c": [0, 0]}.get(recipe.dtype.kind, 0),
            "codecs": codecs,
        }
        sink.write(json.dumps(document).encode())
        return 0

    def _shard_layers(self, file: int) -> int:
        return self.recipe.shard_samples // self._chunk(file)[0]

    def _stored_shards(self, file: int) -> int:
        chunks = self._chunks(file)
        last_layer = chunks.place(chunks.count - 1) // chunks.tiles
        return min(chunks.stored_layers, last_layer // self._shard_layers(file) + 1)

    def _shard_of(self, file: int, number: int) -> int:
        """Return the place of a stored shard. Where absent layers are many, each stored one has a shard to itself."""
        chunks = self._chunks(file)
        layers = self._shard_layers(file)
        is_sparse = chunks.grid[0] > layers * chunks.stored_layers
        return chunks.place(number * chunks.tiles) // chunks.tiles // layers if is_sparse else number

    def companions(self, path: str, file: int) -> Iterator[str]:
        start = path.removesuffix(_METADATA) + "c."
        chunks = self._chunks(file)
        numbers = range(self.companion_count(file))
        places: Iterator[tuple[Any, ...]] = itertools.product(*map(range, chunks.grid))
        if self.recipe.shard_samples:
            places = ((self._shard_of(file, number), *(0 for _ in chunks.grid[1:])) for number in numbers)
        elif self.recipe.absent_chunks:
            places = (np.unravel_index(chunks.place(number), chunks.grid) for number in numbers)
        return (start + ".".join(map(str, place)) for place in places)

    def companion_count(self, file: int) -> int:
        return self._stored_shards(file) if self.recipe.shard_samples else self._chunks(file).count

    def _chunk_bytes(self, file: int) -> int:
        return math.prod(self._chunk(file)) * self.recipe.dtype.itemsize

    def companion_bytes(self, file: int) -> int:
        return self._chunk_bytes(file) * self._chunks(file).count // self.companion_count(file)

    def _encoded(self, file: int, chunks: GeneratedChunks, number: int) -> bytes | memoryview:
        """Return a chunk as it is stored. Beyond the array's edge it is zeros."""
        values = chunks.values(number)
        lacking = np.subtract((*self._chunk(file), self.recipe.dtype.itemsize), values.shape)
        data = (np.pad(values, [(0, more) for more in lacking]) if lacking.any() else values).reshape(-1).data
        level = self.recipe.compression_level
        if self.recipe.compression == "zstd":
            return zstandard.ZstdCompressor(level).compress(data)
        return gzip.compress(data, level, mtime=0) if self.recipe.compression == "gzip" else data

    def _write_shard(self, sink: Sink, file: int, shard: int) -> None:
        """Write the chunks, and then their offsets and lengths. Both are -1 for an absent one."""
        chunks = self._chunks(file)
        layers = self._shard_layers(file)
        entries = np.full((layers * chunks.tiles, 2), -1, "<i8")
        offset = 0
        for number in chunks.in_stored_order(chunks.numbers_in(range(shard * layers, (shard + 1) * layers))):
            data = self._encoded(file, chunks, number)
            sink.write(data)
            entries[chunks.place(number) % len(entries)] = offset, len(data)
            offset += len(data)
        index = entries.tobytes()
        sink.write(index + crc32c(index).to_bytes(4, "little"))

    def write_companion(self, sink: Sink, file: int, number: int) -> None:
        if self.recipe.shard_samples:
            self._write_shard(sink, file, self._shard_of(file, number))
        else:
            sink.write(self._encoded(file, self._chunks(file), number))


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
