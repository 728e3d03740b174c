"""The indexes that read HDF5 natively: of one chunked dataset a file, and of runs."""

import functools
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dlio._native import chunks as kernel
from dlio._native.columns import FILE, LENGTH, OFFSET, ROW, SAMPLE, SKIPPED, Ints, table
from dlio._native.paths import Paths
from dlio.errors import REMAKE_IT, DlioError
from dlio.formats.base import DecodeTask, FileLayout, Index, Layouts, differs
from dlio.formats.hdf5 import runs
from dlio.formats.hdf5.filters import grid_of
from dlio.formats.hdf5.runs import Geometry
from dlio.formats.pairing import SeriesMember
from dlio.formats.recipe import Recipe
from dlio.workload.loader_settings import LoaderSettings

_MOST_GRIDS = 512  # a grid takes 1.4 kB; if the files have more geometries than this, each task builds its own

# The columns of `RunIndex`'s table. The last four are `Geometry.figures`.
_FILE, _START, _STEP, _CHUNKS, _GEOMETRY, _SAMPLE_BYTES, _DEPTH, _TILES, _TILE_BYTES, _READ_WHOLE, _WIDTH = range(11)
_GEOMETRY_BITS = 32  # A geometry is known by its layout's number and, in these low bits, its own.


def keeps_layers(settings: LoaderSettings) -> bool:
    """Return whether a rank reads for itself and wants a file's samples in their order, so that it can keep chunks."""
    reader = settings.reader
    reads_together = reader.file_access == "collective" or settings.storage.engine == "mpiio"
    return not (reader.is_scattered or reads_together or reader.use_framework_loader)


class Hdf5Index(Index):
    """A base for indexes whose samples are not one range of the file.

    A wrong byte is named by its place in the sample.
    """

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self.streams = keeps_layers(settings) and settings.reader.asked_access == "stream"
        in_runs = any(layout.count and layout.detail.runs is not None for layout in layouts.kinds)
        self.shapes_vary = in_runs and any(layout.count and layout.shape == (-1,) for layout in layouts)
        linked = {path for layout in layouts for path in layout.linked_files} if in_runs else set()
        self.linked_numbers = {path: file for file, path in enumerate(paths if linked else ()) if path in linked}

    def files_of(self, file: int) -> list[int]:
        """Return the number of a file, and those of its linked files."""
        return [file, *(self.linked_numbers[path] for path in self.layout(file).linked_files)]

    def series(self) -> Iterator[tuple[str, list[SeriesMember]]]:
        for file, layout in enumerate(self.layouts):
            if layout.count and layout.detail.is_series and layout.detail.runs is not None:
                addresses, _ = runs.addresses_of(layout, "")
                own = layout.detail.runs
                names = ("".join(addresses[number]) for number in own[:, runs.DATASET].tolist())
                counts = np.diff(own[:, runs.FIRST], append=layout.count).tolist()
                yield self.paths[file], list(map(SeriesMember, names, counts))

    def shape_of(self, file: int, row: int) -> tuple[int, ...]:
        return runs.shape_in(self.layout(file), row)

    def decode_generated(self, job: DecodeTask, recipe: Recipe) -> None:
        self.decode(job)
        if found := recipe.content.compare(job.out, job.samples):
            row, within, *values = found
            raise DlioError(
                f"{self.paths[job.samples[row, FILE]]} is corrupt: byte {within} of its sample {job.samples[row, ROW]} "
                f"{differs(*values)}. {REMAKE_IT}"
            )


def _geometry(layout: FileLayout) -> Geometry:
    """Return the geometry of a layout that has no runs."""
    if not layout.count:
        return Geometry((), (1,), 1, ())
    parts = len(layout.detail.parts)
    chunk = layout.detail.chunk
    shape = (parts, layout.shape[0] // parts, *layout.shape[1:])[: len(chunk) - 1] if parts else layout.shape
    return Geometry(shape, chunk, layout.dtype.itemsize, layout.detail.filters, layout.detail.fill)


def _flat_figures(geometries: Iterable[Geometry], *, streams: bool) -> NDArray[Any]:
    figures = np.fromiter(chain.from_iterable(geometry.figures(streams=streams) for geometry in geometries), np.int64)
    return figures.astype(np.int32) if figures.max() < 2**31 else figures


def _pieces(words: Ints, files: Ints, rows: Ints, first_chunks: Ints, figures: Ints, *, shared: bool) -> Ints:
    """Return a piece for each chunk that a sample crosses: all of it, or just the sample's part.

    For each sample there is its file, its row in its dataset, the place in `words` of that dataset's chunks, and its
    `Geometry.figures`, which are overwritten. `shared` says that some whole chunks hold several samples.
    """
    depth, tiles, tile_bytes, read_whole = figures.T
    layer, within = np.divmod(rows, depth)
    first = first_chunks + 3 * layer * tiles
    if shared:
        # Neighbours in the same whole chunks need them only once, so all but the first get no pieces.
        alike = (first[1:] == first[:-1]) & (files[1:] == files[:-1])
        tiles[1:][(read_whole[1:] != 0) & alike] = 0
    owners = np.repeat(np.arange(len(rows)), tiles)
    places = (first + 3 * (tiles - np.cumsum(tiles)))[owners] + 3 * np.arange(len(owners))
    chunks = sliding_window_view(words, 3)[places]
    pieces = table(len(owners))
    pieces[:, FILE] = files[owners]
    pieces[:, SAMPLE] = owners
    pieces[:, SKIPPED] = chunks[:, 2]
    is_whole = (read_whole[owners] != 0) | (chunks[:, 1] == 0)
    pieces[:, OFFSET] = chunks[:, 0] + np.where(is_whole, 0, (within * tile_bytes)[owners])
    pieces[:, LENGTH] = np.where(is_whole, chunks[:, 1], tile_bytes[owners])
    return pieces


class ChunkIndex(Hdf5Index):
    """The index of files that each hold one chunked dataset."""

    copies = True
    one_range = False
    has_gaps = True

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        numbers: dict[Geometry, int] = {}
        for geometry in map(_geometry, layouts):
            if numbers.setdefault(geometry, len(numbers)) == _MOST_GRIDS:
                numbers.clear()
                break
        self._grids = [grid_of(*geometry) for geometry in numbers]
        if numbers:
            self._grid_numbers = self.column(lambda layout: numbers[_geometry(layout)])
        figures = layouts.derived(lambda: _flat_figures(numbers or map(_geometry, layouts), streams=self.streams))
        self._figures = figures.reshape(-1, 4)
        self.samples_per_chunk = int(self._figures[:, 0].max(where=self._figures[:, 3] != 0, initial=1))
        self._sample_bytes = self.column("decoded_bytes")
        self._first_chunks = self.column("detail.chunks")

    def locate(self, samples: Ints) -> Ints:
        files = samples[:, FILE]
        samples[:, LENGTH] = self._sample_bytes[files]
        figures = self._figures[self._grid_numbers[files] if self._grids else files].astype(np.int64)
        shared = self.samples_per_chunk > 1
        return _pieces(self.layouts.words, files, samples[:, ROW], self._first_chunks[files], figures, shared=shared)

    def decode(self, job: DecodeTask) -> None:
        if grids := self._grids:
            numbers = self._grid_numbers[job.samples[:, FILE]]
        else:
            files, numbers = np.unique(job.samples[:, FILE], return_inverse=True)
            grids = [grid_of(*_geometry(self.layout(file))) for file in files.tolist()]
        kernel.assemble(job.raw, job.pieces, job.samples, job.out, grids, numbers)


def runs_of(layout: FileLayout) -> Ints:
    """Return a layout's runs. The rows of its own dataset are a single one."""
    if layout.detail.runs is not None:
        found: Ints = layout.detail.runs
        return found
    single = np.zeros((1, runs.GEOMETRY + 1), np.int64)
    single[0, runs.STEP] = 1
    return single


def geometry_at(layout: FileLayout, number: int) -> Geometry:
    """Return the geometry that a run of the layout names by its number."""
    return _geometry(layout) if layout.detail.runs is None else Geometry.of(layout.detail.geometries[number])


def geometries_of(layout: FileLayout) -> list[tuple[Geometry, int]]:
    """Return each geometry of a layout, with its count of samples."""
    own = runs_of(layout)
    counts = np.bincount(own[:, runs.GEOMETRY], np.diff(own[:, runs.FIRST], append=layout.count))
    return [(geometry_at(layout, number), int(count)) for number, count in enumerate(counts) if count]


class RunIndex(Hdf5Index):
    """The index of files of which some have runs. It has one table of the runs of all, in the order of the ids."""

    one_range = False
    has_gaps = True

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self.copies = not all(layout.detail.contiguous for layout in layouts.kinds if layout.count)
        first_chunks = self.column("detail.chunks")
        files = np.flatnonzero(self.counts)

        def first_ids() -> Ints:
            firsts = zip(files.tolist(), self.first_ids(files), strict=True)
            return np.concatenate([first + runs_of(self.layout(file))[:, runs.FIRST] for file, first in firsts])

        def rows() -> Ints:
            return np.concatenate([self._rows(file, first_chunks[file]) for file in files.tolist()]).reshape(-1)

        self._run_ids = layouts.derived(first_ids)
        self._runs = layouts.derived(rows).reshape(-1, _WIDTH)
        self.samples_per_chunk = int(self._runs[:, _DEPTH].max(where=self._runs[:, _READ_WHOLE] != 0, initial=1))
        self._grid = functools.lru_cache(_MOST_GRIDS)(functools.partial(_grid, layouts))

    def _rows(self, file: int, first_chunks: int) -> Ints:
        layout = self.layout(file)
        own = runs_of(layout)
        geometries = [geometry_at(layout, number) for number in range(own[:, runs.GEOMETRY].max() + 1)]
        figures = np.array(
            [(geometry.sample_bytes, *geometry.figures(streams=self.streams)) for geometry in geometries], np.int64
        )
        rows = np.empty((len(own), _WIDTH), np.int64)
        rows[:, _FILE] = np.array(self.files_of(file))[own[:, runs.SOURCE]]
        rows[:, _START] = own[:, runs.START].clip(0)
        rows[:, _STEP] = own[:, runs.STEP]
        rows[:, _CHUNKS] = first_chunks + 3 * own[:, runs.CHUNKS]
        rows[:, _GEOMETRY] = (file << _GEOMETRY_BITS) + own[:, runs.GEOMETRY]
        rows[:, _SAMPLE_BYTES:] = figures[own[:, runs.GEOMETRY]]
        return rows

    def own_bytes(self) -> float:
        return self.total(lambda layout: layout.count * layout.stride) / self.samples

    def stored_bytes(self) -> float:
        return super().stored_bytes() if self.count_each == 1 else self.own_bytes()

    def _found(self, samples: Ints) -> tuple[Ints, Ints]:
        """Return the run of each sample, and its row in that run's dataset."""
        ids = self.first_ids(samples[:, FILE]) + samples[:, ROW]
        numbers = np.searchsorted(self._run_ids, ids, "right") - 1
        found = self._runs[numbers]
        return found, found[:, _START] + (ids - self._run_ids[numbers]) * found[:, _STEP]

    def locate(self, samples: Ints) -> Ints:
        found, rows = self._found(samples)
        samples[:, LENGTH] = found[:, _SAMPLE_BYTES]
        shared = self.samples_per_chunk > 1
        return _pieces(self.layouts.words, found[:, _FILE], rows, found[:, _CHUNKS], found[:, _DEPTH:], shared=shared)

    def decode(self, job: DecodeTask) -> None:
        if not self.copies:
            super().decode(job)
            return
        found, rows = self._found(job.samples)
        geometries, numbers = np.unique(found[:, _GEOMETRY], return_inverse=True)
        samples = job.samples.copy()
        samples[:, ROW] = rows
        grids = list(map(self._grid, geometries.tolist()))
        kernel.assemble(job.raw, job.pieces, samples, job.out, grids, numbers)


def _grid(layouts: Layouts, geometry: int) -> kernel.ChunkGrid:
    file, number = divmod(geometry, 1 << _GEOMETRY_BITS)
    return grid_of(*geometry_at(layouts[file], number))
