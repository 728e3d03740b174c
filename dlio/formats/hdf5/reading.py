"""Reads HDF5. h5py holds one lock for the whole process, so it only locates the bytes and the engine reads them."""

import importlib
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py._objects import phil
from isal import igzip_lib
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dlio._native import chunks as kernel
from dlio._native.columns import FILE, LENGTH, OFFSET, ROW, SAMPLE, SKIPPED, Bytes, Ints, table
from dlio._native.paths import Paths
from dlio.errors import DlioError, UsageError, damaged
from dlio.formats.base import DecodeTask, FileLayout, Index, Layouts, differs
from dlio.formats.choosing import USUAL_KEYS, ArraySize, choose_array
from dlio.formats.codecs import INFLATE_ERROR
from dlio.formats.format import Description
from dlio.formats.limits import check_expansion
from dlio.formats.recipe import Recipe
from dlio.storage.metered_file import MeteredFile
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.loader_settings import LoaderSettings

_ROWS_AT_ONCE = 64
_MOST_GRIDS = 512  # a grid takes 1.4 kB; if the files have more geometries than this, each task builds its own


class _Storage(NamedTuple):
    """How a dataset is stored. A contiguous one is a single chunk."""

    key: str
    chunk: tuple[int, ...]
    filters: tuple[int, ...]
    chunks: Ints | None  # (offset, size, filters skipped) in C order of the grid; None where only h5py can read it
    contiguous: bool = False
    # The names of the datasets, if a sample is spread over several. `chunk` then has an axis for them.
    parts: tuple[str, ...] = ()


@contextmanager
def _opened(source: MeteredFile) -> Iterator[Any]:
    try:
        # `phil` is h5py's global lock, which not all of its low-level calls take themselves.
        with phil, h5py.File(source, "r") as file:
            yield file
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError, MemoryError) as error:
        offset = source.size if "truncated file" in str(error) else min(source.tell(), source.size)
        raise damaged(source.path, offset, f"HDF5 says: {error}") from None


def _names(file: Any) -> list[str]:
    names: list[str] = []
    file.visititems(lambda name, item: names.append(str(name)) if isinstance(item, h5py.Dataset) else None)
    return names


def _dataset(file: Any, path: str, wanted: str | None) -> Any:
    """Return the dataset that holds the samples."""
    for name in USUAL_KEYS if wanted is None else (wanted,):
        if name in file and not isinstance(file.get(name, getlink=True), h5py.ExternalLink):
            found = file.get(name)
            if isinstance(found, h5py.Dataset):
                return found
    names = _names(file)
    # If no dataset can be read, return any, so that the error names the filter and does not ask for a key.
    if names and all(_missing_filter(file[name], path) for name in names):
        return file[names[0]]
    sizes = {name: ArraySize((*(file[name].shape or ()), 1)[0], file[name].nbytes) for name in names}
    return file[choose_array(path, sizes, wanted)]


def _missing_filter(dataset: Any, path: str) -> UsageError | None:
    """Return the error for a filter that the dataset needs and that is not installed, or None."""
    properties = dataset.id.get_create_plist()
    for number, *_, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            with suppress(ImportError):
                importlib.import_module("hdf5plugin")  # importing it registers its filters
        if not h5py.h5z.filter_avail(number):
            return UsageError(
                f"{path} needs HDF5 filter {number} ({name.decode(errors='replace')}), which is not installed. "
                "Run `pip install hdf5plugin`, or set HDF5_PLUGIN_PATH to it."
            )
    return None


def _check_closed(file: Any, source: MeteredFile) -> None:
    """Refuse a file that is open for writing. HDF5 checks this when it opens a path, but not a file object."""
    version, _, _, flags = source.read_at(file.userblock_size + 8, 4).tolist()
    if version >= 3 and flags & 0b101:
        raise DlioError(
            f"{source.path} is open for writing, or its writer left it so. Close it, or run `h5clear -s` on it."
        )


def _bytes_of(value: Any) -> bytes:
    """Return a sample's bytes: an array's, a string's, or those of a row of strings end to end."""
    if isinstance(value, bytes):
        return value
    return b"".join(map(_bytes_of, value.flat)) if value.dtype.hasobject else bytes(value.tobytes())


def _rows(dataset: Any, first: int, end: int) -> Any:
    return dataset[first:end] if dataset.shape else np.array(dataset[...])[None]


def _variable_length_layout(dataset: Any, count: int, what: str, source: MeteredFile) -> FileLayout:
    """Return the layout of variable-length strings or arrays. Their lengths are found by reading them all."""
    element = h5py.check_vlen_dtype(dataset.dtype)
    dtype = np.dtype(np.uint8 if element in (str, bytes) else element or object)
    if dtype.hasobject:
        raise UsageError(f"{what} holds references, or variable-length values within others, which dlio does not read.")
    bounds = [0]
    for first in range(0, count, _ROWS_AT_ONCE):
        for row in _rows(dataset, first, first + _ROWS_AT_ONCE):
            bounds.append(bounds[-1] + len(_bytes_of(row)))
        check_expansion(source.path, bounds[-1] + 32 * len(bounds), source.size)
    layout = FileLayout(count, bounds=np.array(bounds), record_bytes=bounds[-1] / count, dtype=dtype, repeats=False)
    layout.detail = _Storage(dataset.name, (1,), (), None)
    layout.notes = _h5py_warning("values of variable length")
    return layout


def _h5py_warning(obstacle: str) -> tuple[str]:
    return (
        f"The HDF5 data has {obstacle}, so h5py reads it, with blocking calls on one thread at a time. "
        "The figures may show h5py's limit and not the storage's.",
    )


def _chunk_table(dataset: Any) -> Ints | None:
    """Return (offset, size, filters skipped) for every chunk, or None if some chunks were never written."""
    grid = [-(-length // chunk) for length, chunk in zip(dataset.shape, dataset.chunks, strict=True)]
    if dataset.id.get_num_chunks() != math.prod(grid):
        return None
    rows = np.empty((math.prod(grid), 3 + len(grid)), np.int64)
    places = iter(range(len(rows)))

    def note(info: Any) -> None:
        rows[next(places)] = (info.byte_offset, info.size, info.filter_mask, *info.chunk_offset)

    dataset.id.chunk_iter(note)
    found = np.zeros((len(rows), 3), np.int64)
    found[np.ravel_multi_index(tuple((rows[:, 3:] // dataset.chunks).T), grid)] = rows[:, :3]
    return found


def _storage(dataset: Any, path: str) -> tuple[_Storage, str]:
    """Return how a dataset is stored, and why only h5py can read it, where that is so."""
    properties = dataset.id.get_create_plist()
    filters = tuple(properties.get_filter(i)[0] for i in range(properties.get_nfilters()))
    storage = _Storage(dataset.name, dataset.chunks or dataset.shape or (1,), filters, None)
    if missing := _missing_filter(dataset, path):
        raise missing
    if not set(filters) <= set(kernel.FILTERS):
        return storage, "a filter other than gzip, lzf and shuffle"
    if dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype, logical=True) or dataset.dtype.subdtype:
        return storage, "a type that must be converted"
    if dataset.chunks is None:
        offset = dataset.id.get_offset()
        if offset is None or not dataset.id.get_storage_size():
            return storage, "compact or unwritten data"
        return storage._replace(chunks=np.array([[offset, dataset.nbytes, 0]]), contiguous=True), ""
    if dataset.file.userblock_size:  # HDF5's versions disagree on whether a chunk's offset includes it
        return storage, "chunks behind a user block"
    found = _chunk_table(dataset)
    return storage._replace(chunks=found), "unwritten chunks" if found is None else ""


def _parts(file: Any, path: str, count: int) -> list[Any]:
    """Return the datasets that each hold a part of every sample."""
    parts = [file.get(f"records_{number}") for number in range(count)]
    for number, part in enumerate(parts):
        if not isinstance(part, h5py.Dataset):
            raise UsageError(f"dataset.num_dset_per_record is {count}, but {path} has no records_{number}. Correct it.")
        if (part.shape, part.dtype) != (parts[0].shape, parts[0].dtype) or not part.shape or part.dtype.hasobject:
            raise UsageError(
                f"records_0 and records_{number} in {path} are not arrays of one shape and type. "
                "Read one of them, with dataset.key."
            )
    return parts


def _joined_storage(parts: list[Any], path: str) -> tuple[_Storage, str]:
    """As `_storage`, for samples that are spread over several datasets.

    The datasets are described as a single one with an extra axis after that of the samples.
    """
    stored, obstacles = zip(*(_storage(part, path) for part in parts), strict=True)
    depth, *tile = stored[0].chunk
    names = tuple(part.name for part in parts)
    storage = _Storage(names[0], (depth, 1, *tile), stored[0].filters, None, parts=names)
    if any(obstacles) or len({(part.chunk, part.filters) for part in stored}) > 1:
        return storage, max(obstacles) or "datasets that are stored differently"
    layers = -(-len(parts[0]) // depth)
    return storage._replace(
        chunks=np.stack([part.chunks.reshape(layers, -1, 3) for part in stored], 1).reshape(-1, 3)
    ), ""


def scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    with _opened(source) as file:
        _check_closed(file, source)
        key = keys.first_key
        several = (recipe or keys).num_dset_per_record
        parts = _parts(file, source.path, several) if several > 1 and not key else [_dataset(file, source.path, key)]
        dataset = parts[0]
        what = f"the dataset {dataset.name} in {source.path}"
        if any(part.is_virtual or part.external for part in parts):
            raise UsageError(f"{what} lies in other files. Name those files, or copy the data with h5repack.")
        if keys.sample_axis:
            raise UsageError("HDF5 samples lie on the first axis. Leave dataset.sample_axis unset.")
        count, *shape = (0,) if dataset.shape is None else dataset.shape or (1,)
        size = len(parts) * math.prod(shape) * dataset.dtype.itemsize
        if not count:
            return FileLayout(0)
        if not size:
            raise UsageError(f"{what} has the shape {dataset.shape}, so its samples are empty.")
        check_expansion(
            source.path, max(count * size, math.prod(dataset.chunks or ()) * dataset.dtype.itemsize), source.size
        )
        if dataset.dtype.hasobject:
            return _variable_length_layout(dataset, count, what, source)
        storage, obstacle = _joined_storage(parts, source.path) if parts[1:] else _storage(dataset, source.path)
        if parts[1:]:
            shape = [len(parts) * math.prod(shape[:1]), *shape[1:]]
        layout = FileLayout(count, 0, size, record_bytes=size, decoded_bytes=size, detail=storage)
        layout.holds = (f"the dataset {dataset.name}",)
        layout.dtype = dataset.dtype.base
        layout.shape = (*shape, *dataset.dtype.shape)
        if not key and dataset.name == "/records_0" and f"records_{len(parts)}" in file:
            layout.notes = (f"records_{len(parts)} is not read. dataset.num_dset_per_record says how many are.",)
    layout.repeats = not storage.filters
    if storage.chunks is None:
        layout.notes += _h5py_warning(obstacle)
        return layout
    offsets, sizes, _ = storage.chunks.T
    if offsets.min() <= 0 or sizes.min() <= 0 or (offsets + sizes).max() > source.size:
        raise damaged(source.path, source.size, f"it ends before the data of {storage.key} does")
    layout.start = int(offsets[0])
    layout.stride = -(-int(sizes.sum()) // count)
    return layout


def _inflate(data: memoryview, size: int) -> bytes:
    inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
    try:
        chunk = inflater.decompress(data, size + 1)
    except INFLATE_ERROR:
        return b""
    return chunk if inflater.eof else b""


class _ScatteredIndex(Index):
    """A base for indexes whose samples are not one range of the file.

    A wrong byte is named by its place in the sample.
    """

    def decode_generated(self, job: DecodeTask, recipe: Recipe) -> None:
        self.decode(job)
        if found := recipe.content.compare(job.out, job.samples):
            row, within, *values = found
            raise DlioError(
                f"{self.paths[job.samples[row, FILE]]} is corrupt: byte {within} of its sample {job.samples[row, ROW]} "
                f"{differs(*values)}. Restore the file or make it again."
            )


def _geometry(layout: FileLayout) -> tuple[tuple[int, ...], tuple[int, ...], int, tuple[int, ...]]:
    """Return the arguments of a layout's `ChunkGrid`."""
    if not layout.count:
        return (), (1,), 1, ()
    parts = len(layout.detail.parts)
    chunk = layout.detail.chunk
    shape = (parts, layout.shape[0] // parts, *layout.shape[1:])[: len(chunk) - 1] if parts else layout.shape
    return shape, chunk, layout.dtype.itemsize, layout.detail.filters


def _grid_figures(grids: Iterable[kernel.ChunkGrid]) -> NDArray[Any]:
    """Return the depth, tiles, tile bytes and filtered flag of each grid, in one flat array."""
    figures = np.fromiter(
        chain.from_iterable((grid.depth, grid.tiles, grid.tile_bytes, grid.filtered) for grid in grids), np.int64
    )
    return figures.astype(np.int32) if figures.max() < 2**31 else figures


class _ChunkIndex(_ScatteredIndex):
    """The index of chunked datasets. A sample has one piece for each chunk that it crosses.

    The piece is the whole chunk if that is filtered, and otherwise only the sample's part of it.
    """

    copies = True
    one_range = False

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        numbers: dict[Any, int] = {}
        for geometry in map(_geometry, layouts):
            if numbers.setdefault(geometry, len(numbers)) == _MOST_GRIDS:
                numbers.clear()
                break
        self._grids = [kernel.ChunkGrid(*geometry) for geometry in numbers]
        if numbers:
            self._grid_numbers = self.column(lambda layout: numbers[_geometry(layout)])
        grids = self._grids or (kernel.ChunkGrid(*_geometry(layout)) for layout in layouts)
        self._grid_figures = layouts.derived(lambda: _grid_figures(grids)).reshape(-1, 4)
        self.samples_per_chunk = int(self._grid_figures[:, 0].max(where=self._grid_figures[:, 3] != 0, initial=1))
        self._sample_bytes = self.column("decoded_bytes")
        # Indexing this by a chunk's place in `words` gives its (offset, size, filters skipped).
        self._chunks = sliding_window_view(layouts.words, 3)
        self._first_chunks = self.column("detail.chunks")

    def locate(self, samples: Ints) -> Ints:
        files = samples[:, FILE]
        samples[:, LENGTH] = self._sample_bytes[files]
        numbers = self._grid_numbers[files] if self._grids else files
        depth, tiles, tile_bytes, filtered = self._grid_figures[numbers].astype(np.int64).T
        layer, within = np.divmod(samples[:, ROW], depth)
        first = self._first_chunks[files] + 3 * layer * tiles
        if self.samples_per_chunk > 1:
            # Neighbours in the same filtered chunks need them only once, so all but the first get no pieces.
            tiles[1:][(filtered[1:] != 0) & (first[1:] == first[:-1]) & (files[1:] == files[:-1])] = 0
        owners = np.repeat(np.arange(len(samples)), tiles)
        chunks = self._chunks[(first + 3 * (tiles - np.cumsum(tiles)))[owners] + 3 * np.arange(len(owners))]
        pieces = table(len(owners))
        pieces[:, FILE] = files[owners]
        pieces[:, SAMPLE] = owners
        pieces[:, SKIPPED] = chunks[:, 2]
        pieces[:, OFFSET] = chunks[:, 0] + (within * tile_bytes * (1 - filtered))[owners]
        pieces[:, LENGTH] = np.where(filtered[owners], chunks[:, 1], tile_bytes[owners])
        return pieces

    def decode(self, job: DecodeTask) -> None:
        if grids := self._grids:
            numbers = self._grid_numbers[job.samples[:, FILE]]
        else:
            files, numbers = np.unique(job.samples[:, FILE], return_inverse=True)
            grids = [kernel.ChunkGrid(*_geometry(self.layout(file))) for file in files.tolist()]
        kernel.assemble(job.raw, job.pieces, job.samples, job.out, grids, numbers, _inflate)


class _Parts:
    """Several datasets, to be sliced as one."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts
        self.shape = parts[0].shape
        self.nbytes = len(parts) * parts[0].nbytes

    def __getitem__(self, rows: Any) -> Any:
        return np.stack([part[rows] for part in self._parts], 1)


def samples_in(file: Any, layout: FileLayout) -> Any:
    """Return an object that can be sliced to get the samples of an open h5py file."""
    return _Parts([file[name] for name in layout.detail.parts]) if layout.detail.parts else file[layout.detail.key]


class _H5pyIndex(_ScatteredIndex):
    """The index of data that only h5py can read. h5py then does the reading too."""

    by_library = True

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        end_to_end = layouts.mapped(
            lambda layout: replace(layout, start=0, stride=layout.decoded_bytes), ("count", "bounds")
        )
        super().__init__(paths, file_bytes, end_to_end, settings)

    def read_by_library(self, requests: Ints, buffer: Bytes, source: Callable[[int, int], MeteredFile]) -> None:
        for number in np.unique(requests[:, FILE]).tolist():
            layout = self.layout(number)
            with _opened(source(number, int(self.file_bytes[number]))) as file:
                dataset = samples_in(file, layout)
                for _, at, length, offset, *_ in requests[requests[:, FILE] == number].tolist():
                    ends = np.array([offset, offset + length])
                    first, end = (
                        ends // layout.stride if layout.bounds is None else np.searchsorted(layout.bounds, ends)
                    )
                    if length:
                        buffer[at : at + length] = np.frombuffer(_bytes_of(_rows(dataset, first, end)), np.uint8)


def describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    with _opened(source) as file:
        dataset = file[layout.detail.key]
        filters = [name for name in ("shuffle", "fletcher32") if getattr(dataset, name)]
        words = f"in chunks of {list(dataset.chunks)}" if dataset.chunks else "contiguous"
        words = ", ".join((f"a dataset of {list(dataset.shape)}", words, *filters))
        compression = dataset.compression or ("other" if set(layout.detail.filters) - {2, 3} else "none")
        parts = {"num_dset_per_record": len(layout.detail.parts)} if layout.detail.parts else {}
        if parts:
            words += f", and {len(layout.detail.parts) - 1} more like it"
        return Description(
            words, compression, dataset.name.strip("/"), tuple(_names(file)), dataset.chunks or (), parts
        )


def make_index(paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> Index:
    stored = [layout.detail for layout in layouts.kinds if layout.count]
    if any(storage.chunks is None for storage in stored):
        return _H5pyIndex(paths, file_bytes, layouts, settings)
    if all(storage.contiguous for storage in stored):
        return Index(paths, file_bytes, layouts, settings)
    return _ChunkIndex(paths, file_bytes, layouts, settings)
