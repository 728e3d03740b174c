"""Describes samples that come from several datasets, or from another file, as runs.

A run is some consecutive samples that are rows of one dataset, or one sample that is a whole dataset. So a series has
a run for each member, and a virtual dataset one for each mapping. A layout's `Storage` then has three more arrays:

- `runs` has a row for each run, with the columns below.
- `geometries` has a row for each way in which samples are cut into chunks; see `Geometry`.
- `addresses` is the JSON of the datasets' files and names, which only h5py needs. As bytes it is never decoded unasked.
"""

import json
import math
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from dlio._native.columns import Ints
from dlio.formats.base import FileLayout
from dlio.formats.hdf5.opening import Address, OpenFiles
from dlio.formats.hdf5.storage import Storage, storage_of

FIRST = 0  # the run's first sample
SOURCE = 1  # its file: 0 for the layout's own, and then its `linked_files`
DATASET = 2  # its place in `addresses`
START = 3  # the row of the dataset at which it starts, or WHOLE
STEP = 4  # the rows from one sample to the next
CHUNKS = 5  # where the dataset's chunks start in `Storage.chunks`
GEOMETRY = 6
WHOLE = -1


class Geometry(NamedTuple):
    """The shape of a sample, that of a chunk with the samples' axis first, the filters, and `Storage.fill`."""

    shape: tuple[int, ...]
    chunk: tuple[int, ...]
    item_bytes: int
    filters: tuple[int, ...]
    fill: tuple[int, ...] = ()

    def numbers(self) -> list[int]:
        counts = (len(self.shape), len(self.filters), len(self.fill))
        return [*counts, self.item_bytes, *self.shape, *self.chunk, *self.filters, *self.fill]

    @classmethod
    def of(cls, row: Ints) -> "Geometry":
        """The inverse of `numbers`. The row may be padded."""
        axes, filter_count, fill_bytes, item_bytes, *numbers = row.tolist()
        rest = iter(numbers)
        shape, chunk, filters, fill = (tuple(islice(rest, n)) for n in (axes, axes + 1, filter_count, fill_bytes))
        return cls(shape, chunk, item_bytes, filters, fill)

    @property
    def sample_bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    def figures(self, *, streams: bool) -> tuple[int, int, int, int]:
        """Return a chunk's samples, a sample's chunks, its bytes in each, and whether chunks are read whole.

        Filtered chunks must be. If a rank `streams`, so are those in which one sample's parts would lie far apart.
        """
        depth, *tile = self.chunk
        tiles = math.prod(-(-length // step) for length, step in zip(self.shape, tile, strict=True))
        return depth, tiles, math.prod(tile) * self.item_bytes, bool(self.filters) or (streams and tiles > 1)


class _Dataset(NamedTuple):
    number: int
    storage: Storage
    shape: tuple[int, ...]
    item_bytes: int
    first_chunk: int


class RunBuilder:
    """Collects the runs of one file, in the order of its samples."""

    def __init__(self, files: OpenFiles, path: str) -> None:
        self.count = 0
        self.obstacle = ""  # why only h5py can read the samples, where that is so
        self._files = files
        self._sources = {path: 0}
        self._datasets: dict[Address, _Dataset] = {}
        self._geometries: dict[Geometry, int] = {}
        self._runs: list[tuple[int, ...]] = []
        self._chunk_count = 0
        self._stored_bytes = 0.0

    def note_file(self, path: str) -> int:
        """Make a file one of the layout's, and return its number."""
        return self._sources.setdefault(path, len(self._sources))

    def note_dataset(self, address: Address) -> _Dataset:
        if address not in self._datasets:
            dataset = self._files[address]
            storage, obstacle = storage_of(dataset, self._files.sources[address.path])
            self.obstacle = self.obstacle or obstacle
            self.note_file(address.path)
            shape = (0,) if dataset.shape is None else dataset.shape
            found = _Dataset(len(self._datasets), storage, shape, dataset.dtype.itemsize, self._chunk_count)
            self._datasets[address] = found
            self._chunk_count += 0 if storage.chunks is None else len(storage.chunks)
        return self._datasets[address]

    def add(self, address: Address, rows: range | None) -> None:
        """Add these rows of a dataset as the next samples, or with None the whole of it as one."""
        number, storage, shape, item_bytes, first_chunk = self.note_dataset(address)
        chunk = storage.chunk or shape
        if rows is None:
            geometry = Geometry(shape, (1, *chunk), item_bytes, storage.filters, storage.fill)
        else:
            geometry = Geometry(shape[1:], chunk, item_bytes, storage.filters, storage.fill)
        place = (WHOLE, 0) if rows is None else (rows.start, rows.step)
        geometry_number = self._geometries.setdefault(geometry, len(self._geometries))
        self._runs.append((self.count, self.note_file(address.path), number, *place, first_chunk, geometry_number))
        self.count += 1 if rows is None else len(rows)
        if storage.chunks is not None:
            self._stored_bytes += int(storage.chunks[:, 1].sum()) * (1 if rows is None else len(rows) / shape[0])

    def add_virtual(self, address: Address, count: int, shape: tuple[int, ...], obstacle: str) -> None:
        """Make a virtual dataset that is not runs of its sources the only run. Its sources must have been noted."""
        self.obstacle = obstacle
        storage = Storage(address.name, (), (), None)
        item_bytes = self._files[address].dtype.itemsize
        number = len(self._datasets)
        self._datasets[address] = _Dataset(number, storage, shape, item_bytes, 0)
        self._geometries = {Geometry(shape, (1, *shape), item_bytes, ()): 0}
        self._runs = [(0, self.note_file(address.path), number, 0, 1, 0, 0)]
        self.count = count

    def layout(self, key: str, dtype: np.dtype[Any], more: Any = None) -> FileLayout:
        """Return the layout of the runs. `more` is stored for h5py, beside the addresses."""
        runs = np.array(self._runs, np.int64)
        numbers = [geometry.numbers() for geometry in self._geometries]
        width = max(map(len, numbers))
        stored = [dataset.storage for dataset in self._datasets.values()]
        addresses = [(self._sources[path], name) for path, name in self._datasets]
        storage = Storage(
            key,
            (),
            (),
            None if self.obstacle else np.concatenate([one.chunks for one in stored if one.chunks is not None]),
            contiguous=all(one.contiguous for one in stored),
            runs=runs,
            geometries=np.array([row + [0] * (width - len(row)) for row in numbers], np.int64),
            addresses=np.frombuffer(json.dumps([addresses, more]).encode(), np.uint8),
        )
        layout = FileLayout(self.count, dtype=dtype.base, repeats=False, detail=storage)
        layout.linked_files = tuple(self._sources)[1:]
        sizes = np.array([geometry.sample_bytes for geometry in self._geometries])[runs[:, GEOMETRY]]
        counts = np.diff(runs[:, FIRST], append=self.count)
        layout.record_bytes = int(sizes @ counts) / self.count
        layout.decoded_bytes = round(layout.record_bytes)
        layout.stride = math.ceil(self._stored_bytes / self.count)
        if sizes.min() != sizes.max():
            layout.bounds = np.concatenate([[0], np.cumsum(np.repeat(sizes, counts))])
        shapes = {geometry.shape for geometry in self._geometries}
        layout.shape = (*shapes.pop(), *dtype.shape) if len(shapes) == 1 else (-1,)
        return layout

    def sources(self) -> dict[Address, int]:
        """Return the place of each dataset in `addresses`."""
        return {address: dataset.number for address, dataset in self._datasets.items()}


def addresses_of(layout: FileLayout, path: str) -> tuple[list[Address], Any]:
    """Return the datasets of the runs of the file at `path`, and what more was stored for h5py."""
    places = (path, *layout.linked_files)
    datasets, more = json.loads(layout.detail.addresses.tobytes())
    return [Address(places[source], name) for source, name in datasets], more


def run_of(storage: Storage, row: int) -> Ints:
    """Return the run that holds a sample."""
    assert storage.runs is not None
    run: Ints = storage.runs[np.searchsorted(storage.runs[:, FIRST], row, "right") - 1]
    return run


def shape_in(layout: FileLayout, row: int) -> tuple[int, ...]:
    """Return the shape of one sample."""
    storage = layout.detail
    if layout.shape != (-1,) or storage.runs is None or storage.ragged:
        return layout.shape
    return Geometry.of(storage.geometries[run_of(storage, row)[GEOMETRY]]).shape
