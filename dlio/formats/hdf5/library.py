"""Reads with h5py what cannot be read natively."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dlio._native.columns import FILE, Bytes, Ints
from dlio._native.paths import Paths
from dlio.formats.base import FileLayout, Layouts
from dlio.formats.hdf5 import runs
from dlio.formats.hdf5.chunked import Hdf5Index
from dlio.formats.hdf5.contents import bytes_of
from dlio.formats.hdf5.opening import Address, OpenFiles, opened
from dlio.formats.hdf5.virtual import Mapping, copied_rows
from dlio.storage.metered_file import MeteredFile
from dlio.workload.loader_settings import LoaderSettings

_MOST_DECODED = 16


class _Parts:
    """Several datasets, to be sliced as one."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts
        self.shape = parts[0].shape
        self.nbytes = len(parts) * parts[0].nbytes

    def __getitem__(self, rows: Any) -> Any:
        return np.stack([part[rows] for part in self._parts], 1)


def samples_in(file: Any, layout: FileLayout) -> Any:
    """Return an object that can be sliced to get the samples of an open h5py file, which must not be a series."""
    return _Parts([file[name] for name in layout.detail.parts]) if layout.detail.parts else file[layout.detail.key]


def _addresses(layouts: Layouts, paths: Paths, file: int) -> tuple[list[Address], list[Mapping]]:
    """Return the datasets of a file's runs and, if it is a virtual dataset for h5py to copy, its mappings."""
    addresses, boxes = runs.addresses_of(layouts[file], paths[file])
    mappings = [
        Mapping(tuple(range(*axis) for axis in target), addresses[number], tuple(range(*axis) for axis in origin))
        for number, target, origin in boxes or ()
    ]
    return addresses, mappings


class H5pyIndex(Hdf5Index):
    """The index of data that only h5py can read. h5py then does the reading too."""

    by_library = True

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        end_to_end = layouts.mapped(
            lambda layout: replace(layout, start=0, stride=round(layout.record_bytes)), ("count", "bounds")
        )
        super().__init__(paths, file_bytes, end_to_end, settings)
        self._addresses = functools.lru_cache(_MOST_DECODED)(functools.partial(_addresses, layouts, paths))

    def _values(self, files: OpenFiles, file: int, rows: range, held: dict[int, Any]) -> Iterator[Any]:
        """Yield arrays that together are these samples of a file.

        `held` keeps the file's dataset open between calls, since HDF5 drops its cached chunks when it closes.
        """
        layout = self.layout(file)
        storage = layout.detail
        if storage.runs is None:
            if file not in held:
                held[file] = samples_in(files.root(self.paths[file]), layout)
            dataset = held[file]
            yield dataset[...] if storage.whole else dataset[rows.start : rows.stop]
            return
        addresses, mappings = self._addresses(file)
        if mappings:
            address = addresses[-1]
            shape = files[address].shape
            yield copied_rows(files, address, mappings, range(shape[0]) if shape == layout.shape else rows)
            return
        for row in rows:
            run = runs.run_of(storage, row)
            dataset = files[addresses[run[runs.DATASET]]]
            at = run[runs.START] + (row - run[runs.FIRST]) * run[runs.STEP]
            if dataset.size:
                yield dataset[...] if run[runs.START] == runs.WHOLE else dataset[at : at + 1]

    def read_by_library(self, requests: Ints, buffer: Bytes, source: Callable[[int, int], MeteredFile]) -> None:
        def metered(file: int) -> MeteredFile:
            return source(file, int(self.file_bytes[file]))

        for file in np.unique(requests[:, FILE]).tolist():
            layout = self.layout(file)
            with opened(metered(file), lambda path: metered(self.linked_numbers[path])) as files:
                held: dict[int, Any] = {}
                for _, at, length, offset, *_ in requests[requests[:, FILE] == file].tolist():
                    if not length:
                        continue
                    ends = np.array([offset, offset + length])
                    rows = ends // layout.stride if layout.bounds is None else np.searchsorted(layout.bounds, ends)
                    data = b"".join(map(bytes_of, self._values(files, file, range(*rows), held)))
                    buffer[at : at + length] = np.frombuffer(data, np.uint8)
