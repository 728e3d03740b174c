"""Generated HDF5 files hold `records`, or `records_0` and so on, and a label of 0 for each sample in `labels`."""

import functools
import io
import itertools
import math
import operator
import zlib
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any

import h5py
import numpy as np
from h5py._objects import phil
from numpy.typing import NDArray

from dlio.errors import UsageError
from dlio.formats.base import BLOCK_BYTES
from dlio.formats.codecs import in_order
from dlio.formats.generated_chunks import GeneratedChunks
from dlio.formats.limits import LARGEST_WRITTEN_WHOLE_BYTES, MOST_SMALL_HDF5_CHUNKS, SMALL_CHUNK_BYTES
from dlio.formats.recipe import Recipe
from dlio.formats.writer import Writer
from dlio.storage.sink import Sink
from dlio.units import format_bytes

_PAGE_BYTES = 4096
_USUAL_CHUNK_BYTES = 4 << 20
_LARGEST_CHUNK_BYTES = 2**31
_CHUNKS_AT_ONCE = 4096  # HDF5 takes some kB for each chunk that one write touches
_SIZES_AT_ONCE = 1 << 16

_Slab = tuple[tuple[int, ...], NDArray[Any]]  # a corner in the dataset, and the values from there


def _box(corner: tuple[int, ...], shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(at, at + length) for at, length in zip(corner, shape, strict=True))


def _reserve(file: Any, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    """Make a contiguous dataset without writing its data, and return its offset."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    properties.set_obj_track_times(False)
    space = h5py.h5s.create_simple(shape)
    return int(h5py.h5d.create(file.id, name.encode(), h5py.h5t.py_create(dtype), space, properties).get_offset())


def _names(parts: int) -> list[str]:
    return ["records"] if parts == 1 else [f"records_{number}" for number in range(parts)]


def _part_shape(recipe: Recipe, sample: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of what each dataset holds of a sample."""
    return (max(1, sample[0] // recipe.num_dset_per_record), *sample[1:])


class _Skeleton(io.RawIOBase):
    """Captures the metadata that HDF5 writes around contiguous datasets, so that many files can reuse it."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], parts: int) -> None:
        self.writes: dict[int, bytes] = {}
        self.size = 0
        self._position = 0
        # Align samples whose size is a multiple of a page. Otherwise reading each would touch one page more.
        in_pages = shape[0] > 1 and math.prod(shape[1:]) * dtype.itemsize % _PAGE_BYTES == 0
        alignment = {"alignment_threshold": 2 * _PAGE_BYTES, "alignment_interval": _PAGE_BYTES} if in_pages else {}
        with phil, h5py.File(self, "w", **alignment) as file:
            _reserve(file, "labels", shape[:1], np.dtype(np.int64))
            self.data_offsets = [_reserve(file, name, shape, dtype) for name in _names(parts)]

    def write(self, data: Any) -> int:
        self.writes.pop(self._position, None)
        written = bytes(data)
        self.writes[self._position] = written
        self._position += len(written)
        self.size = max(self.size, self._position)
        return len(written)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = size or 0
        return self.size


_skeleton = functools.lru_cache(64)(_Skeleton)


class _ContiguousWriter(Writer):
    """Writes contiguous datasets straight to the sink, and then the metadata that a `_Skeleton` captured."""

    def _skeleton(self, file: int) -> _Skeleton:
        recipe = self.recipe
        shape = (recipe.num_samples_per_file, *_part_shape(recipe, recipe.shape_in(file)))
        return _skeleton(shape, recipe.dtype, recipe.num_dset_per_record)

    def _part_blocks(self, file: int, rows: range, start: int, length: int) -> Iterator[NDArray[np.uint8]]:
        """Yield `length` bytes from `start` of each sample."""
        recipe = self.recipe
        size = self.recipe.size_in(file)
        first = file * recipe.num_samples_per_file
        step = max(1, BLOCK_BYTES // length)
        for row, at in itertools.product(range(rows.start, rows.stop, step), range(0, length, BLOCK_BYTES)):
            block = np.empty((min(step, rows.stop - row), min(length - at, BLOCK_BYTES)), np.uint8)
            for sample, part in enumerate(block, first + row):
                recipe.content.fill(part, sample, start + at, size)
            yield block

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        offsets = self._skeleton(file).data_offsets
        length = self.recipe.size_in(file) // len(offsets)
        for number, offset in enumerate(offsets):
            sink.seek(offset + rows.start * length)
            blocks = self._part_blocks(file, rows, number * length, length) if offsets[1:] else self.blocks(file, rows)
            for block in blocks:
                sink.write(block)
        return 0

    def finish(self, sink: Sink, file: int, terms: int) -> None:
        skeleton = self._skeleton(file)
        for offset, data in skeleton.writes.items():
            sink.write_at(offset, data)
        sink.truncate(skeleton.size)


class _DeferringSink:
    """A sink that holds its errors back until `check`, because HDF5 cannot close a file after a failed write."""

    def __init__(self, sink: Sink) -> None:
        self.read = sink.read
        self.readinto = sink.readinto
        self.seek = sink.seek
        self.tell = sink.tell
        self.flush = sink.flush
        self.write = functools.partial(self._call, sink.write)
        self.truncate = functools.partial(self._call, sink.truncate)
        self._error: BaseException | None = None

    def _call(self, method: Any, argument: Any) -> None:
        try:
            method(argument)
        except BaseException as error:
            self._error = self._error or error

    def check(self) -> None:
        if self._error:
            raise self._error


def _largest_sample_file(recipe: Recipe) -> int:
    """Return the number of the file whose samples are the largest."""
    widest = 0
    for first in range(0, recipe.num_files_train if recipe.record_length_bytes_stdev else 0, _SIZES_AT_ONCE):
        files = np.arange(first, min(first + _SIZES_AT_ONCE, recipe.num_files_train))
        widest = max(widest, first + int(recipe.sizes(files).argmax()), key=recipe.size_in)
    return widest


def _grid(shape: tuple[int, ...], chunk: tuple[int, ...]) -> list[int]:
    """Return how many chunks lie along each axis."""
    return [-(-length // step) for length, step in zip(shape, chunk, strict=True)]


def _split_slabs(slabs: Iterator[_Slab], chunk: tuple[int, ...]) -> Iterator[_Slab]:
    """Cut the slabs that have too many chunks to write at once."""
    for corner, values in slabs:
        grid = _grid(values.shape, chunk)
        step = [length * max(1, _CHUNKS_AT_ONCE // math.prod(grid[axis + 1 :])) for axis, length in enumerate(chunk)]
        for place in itertools.product(*map(range, itertools.repeat(0), values.shape, step)):
            yield tuple(map(operator.add, corner, place)), values[_box(place, tuple(step))]


class _LibraryWriter(Writer):
    """Writes through h5py: chunked datasets, compressed or not, and all datasets of a file with extra ones."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.splits = False
        self.stream_compressed = False
        self._is_arranged = bool(recipe.absent_chunks or recipe.chunk_run_length)
        axes = len(recipe.shape_in(0))
        self._all_dims = recipe.chunk_dims_by_file or (recipe.chunk_dims,)
        for dims in self._all_dims:
            if dims and len(dims) not in (axes, axes + 1):
                key = "a shape in dataset.chunk_dims_by_file" if recipe.chunk_dims_by_file else "dataset.chunk_dims"
                raise UsageError(
                    f"{key} has {len(dims)} axes, and a sample has {axes}. "
                    "Give one number for each axis of dataset.record_dims, and if you like one for the samples first."
                )
        limits = [limit or math.inf for limit in recipe.max_shape]
        widest = _largest_sample_file(recipe) if limits else 0
        largest = _part_shape(recipe, recipe.shape_in(widest))
        if limits and (len(limits) != axes or any(map(operator.lt, limits, largest))):
            raise UsageError(
                f"dataset.max_shape is {list(recipe.max_shape)}, and must hold samples of {list(largest)}. "
                "Give one number, or null, for each of their axes."
            )
        chunks = self.chunk_shapes()
        if max(map(math.prod, chunks)) * recipe.dtype.itemsize > _LARGEST_CHUNK_BYTES:
            raise UsageError("a chunk would exceed 2 GiB. Lower dataset.chunk_size or dataset.chunk_dims.")
        if recipe.compression != "none":
            self.samples_per_chunk = max(chunk[0] for chunk in chunks)

    def chunk_shapes(self) -> list[tuple[int, ...]]:
        return [self._chunk(self.recipe.shape_in(0), dims) for dims in self._all_dims]

    def check_limits(self) -> None:
        for dims in self._all_dims:
            self._check_chunks(dims)

    def _check_chunks(self, dims: tuple[int, ...]) -> None:
        recipe = self.recipe
        sample = recipe.record_dims or (recipe.record_length_bytes // recipe.dtype.itemsize,)
        shape = (recipe.num_samples_per_file, *_part_shape(recipe, sample))
        chunk = self._chunk(sample, dims)
        chunk_bytes = math.prod(chunk) * recipe.dtype.itemsize
        count = recipe.num_dset_per_record * math.prod(_grid(shape, chunk))
        if chunk_bytes < SMALL_CHUNK_BYTES and count > max(MOST_SMALL_HDF5_CHUNKS, recipe.num_samples_per_file):
            raise UsageError(
                f"a file would have {count:,} chunks of {format_bytes(chunk_bytes)}, beyond the limit of "
                f"{MOST_SMALL_HDF5_CHUNKS:,} under {format_bytes(SMALL_CHUNK_BYTES)}. "
                "Raise dataset.chunk_size or dataset.chunk_dims."
            )
        if math.prod((*chunk[:2], *shape[2:])) * recipe.dtype.itemsize > LARGEST_WRITTEN_WHOLE_BYTES:
            raise UsageError(
                f"a row of chunks across a sample would exceed {format_bytes(LARGEST_WRITTEN_WHOLE_BYTES)}. "
                "Put the longest axis of dataset.record_dims first, or lower dataset.chunk_dims."
            )

    def file_bytes(self, record_bytes: float) -> float:
        return sum(self._file_bytes(record_bytes, dims) for dims in self._all_dims) / len(self._all_dims)

    def _file_bytes(self, record_bytes: float, dims: tuple[int, ...]) -> float:
        recipe = self.recipe
        shape = recipe.record_dims or (max(1, round(record_bytes) // recipe.dtype.itemsize),)
        chunk = self._chunk(shape, dims)
        whole = (recipe.num_samples_per_file, *_part_shape(recipe, shape))
        chunks = recipe.num_dset_per_record * GeneratedChunks(recipe, 0, whole, chunk).count
        if recipe.compression != "none":
            return super().file_bytes(record_bytes * (1 - recipe.absent_chunks)) + 64 * chunks
        return super().file_bytes(0) + chunks * (math.prod(chunk) * recipe.dtype.itemsize + 48)

    def _chunk(self, sample: tuple[int, ...], dims: tuple[int, ...]) -> tuple[int, ...]:
        """Return a chunk's shape: `dims`, or else as much of the last axes as fits the chunk size."""
        recipe = self.recipe
        sample = _part_shape(self.recipe, sample)
        shape = (recipe.num_samples_per_file, *sample)
        if dims:
            return tuple(map(min, (1, *dims)[-len(shape) :], shape))
        size = recipe.chunk_size or min(math.prod(sample) * recipe.dtype.itemsize, _USUAL_CHUNK_BYTES)
        room = size // recipe.dtype.itemsize
        chunk = []
        for length in reversed(shape):
            chunk.append(max(1, min(length, room)))
            room //= length
        return tuple(reversed(chunk))

    def _slabs(self, file: int, number: int, shape: tuple[int, ...], chunk: tuple[int, ...]) -> Iterator[_Slab]:
        """Yield a dataset in slabs of whole chunks, of about a block where the chunks allow."""
        recipe = self.recipe
        whole = recipe.size_in(file)
        first_id = file * recipe.num_samples_per_file
        size = whole // recipe.num_dset_per_record
        row_bytes = size // shape[1]
        depth = chunk[0] * max(1, BLOCK_BYTES // (chunk[0] * size))
        height = chunk[1] * max(1, BLOCK_BYTES // (depth * chunk[1] * row_bytes))
        height = shape[1] if depth > chunk[0] else height
        for sample, row in itertools.product(range(0, shape[0], depth), range(0, shape[1], height)):
            slab = np.empty((min(depth, shape[0] - sample), min(height, shape[1] - row), *shape[2:]), recipe.dtype)
            parts = slab.reshape(1 if height >= shape[1] and size == whole else len(slab), -1).view(np.uint8)
            for i, part in enumerate(parts):
                recipe.content.fill(part, first_id + sample + i, number * size + row * row_bytes, whole)
            yield (sample, row, *(0 for _ in shape[2:])), slab

    def _single_chunks(self, file: int, number: int, shape: tuple[int, ...], chunk: tuple[int, ...]) -> Iterator[_Slab]:
        """Yield the chunks that a dataset stores, in the order in which they are to lie."""
        recipe = self.recipe
        chunks = GeneratedChunks(recipe, file, shape, chunk)
        start = number * recipe.size_in(file) // recipe.num_dset_per_record
        for stored in chunks.in_stored_order(range(chunks.count)):
            yield chunks.corner(stored), chunks.values(stored, start).view(recipe.dtype)[..., 0]

    def _deflate(self, chunk: tuple[int, ...], slab: _Slab) -> list[tuple[tuple[int, ...], bytes]]:
        corner, values = slab
        values = np.pad(values, [(0, -length % step) for length, step in zip(values.shape, chunk, strict=True)])
        deflated = []
        for place in itertools.product(*map(range, itertools.repeat(0), values.shape, chunk)):
            data = zlib.compress(values[_box(place, chunk)].tobytes(), self.recipe.compression_level)
            deflated.append((tuple(map(operator.add, corner, place)), data))
        return deflated

    def _fill(self, records: Any, slabs: Iterator[_Slab], deferring: _DeferringSink, pool: Executor | None) -> None:
        if self.recipe.compression == "gzip":  # compress outside h5py's lock, so that threads can work in parallel
            for deflated in in_order(functools.partial(self._deflate, records.chunks), slabs, pool):
                with phil:  # write_direct_chunk does not take h5py's lock itself, and HDF5 is not thread-safe
                    for corner, data in deflated:
                        records.id.write_direct_chunk(corner, data)
                deferring.check()
        else:
            for corner, values in slabs:
                records[_box(corner, values.shape)] = values
                deferring.check()

    def _write_datasets(
        self, out: Any, names: list[str], file: int, deferring: _DeferringSink, pool: Executor | None
    ) -> None:
        recipe = self.recipe
        shape = (recipe.num_samples_per_file, *_part_shape(recipe, recipe.shape_in(file)))
        chunk = self._chunk(recipe.shape_in(file), recipe.chunk_dims_in(file))
        options = {
            "chunks": chunk if recipe.enable_chunking else None,
            "compression": {"gzip": recipe.compression_level, "lzf": "lzf", "none": None}[recipe.compression],
            "maxshape": (shape[0], *recipe.max_shape) if recipe.max_shape else None,
        }
        for number, name in enumerate(names):
            records = out.create_dataset(name, shape, recipe.dtype, track_times=False, **options)
            slabs = (self._single_chunks if self._is_arranged else self._slabs)(file, number, shape, chunk)
            self._fill(records, _split_slabs(slabs, chunk), deferring, pool)

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        deferring = _DeferringSink(sink)
        # HDF5's cache would choose the order in which the chunks are stored.
        is_arranged = any(writer._is_arranged for writer in (self, *self.extras.values()))
        with h5py.File(deferring, "w", rdcc_nbytes=0 if is_arranged else None) as out:
            with phil:
                _reserve(out, "labels", (len(rows),), np.dtype(np.int64))
            self._write_datasets(out, _names(self.recipe.num_dset_per_record), file, deferring, pool)
            for name, extra in self.extras.items():
                extra._write_datasets(out, [name], file, deferring, pool)
        deferring.check()
        return 0


def make_writer(recipe: Recipe) -> Writer:
    length = recipe.record_dims[0] if recipe.record_dims else recipe.record_length_bytes // recipe.dtype.itemsize
    if length % recipe.num_dset_per_record:
        raise UsageError(
            f"dataset.num_dset_per_record is {recipe.num_dset_per_record}, which does not divide the {length} elements "
            "of a sample's first axis. Change it, or dataset.record_dims."
        )
    return _LibraryWriter(recipe) if recipe.enable_chunking or recipe.extra_arrays else _ContiguousWriter(recipe)
