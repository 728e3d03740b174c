"""Makes the layout of an HDF5 file."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import h5py
import numpy as np

from dlio.errors import UsageError
from dlio.formats.base import FileLayout
from dlio.formats.hdf5.choice import AbsentKeyError, Choice, choose
from dlio.formats.hdf5.contents import Array, bytes_of
from dlio.formats.hdf5.filters import need_library
from dlio.formats.hdf5.opening import OpenFiles, opened
from dlio.formats.hdf5.runs import Geometry, RunBuilder, addresses_of
from dlio.formats.hdf5.storage import Storage, h5py_warning, joined_storage, storage_of
from dlio.formats.hdf5.virtual import Mapping, mappings_of
from dlio.formats.limits import check_expansion
from dlio.formats.recipe import Recipe
from dlio.formats.sample_axis import as_one_sample, has_row_labels
from dlio.storage.metered_file import MeteredFile
from dlio.workload.keys.dataset import DatasetKeys

_ROWS_AT_ONCE = 64
_SAMPLE_DIMENSION = re.compile(r"time|sample|record|frame|batch|example|event|^obs|^n$", re.IGNORECASE)


class AbsentKey(NamedTuple):
    """The `detail` of a file that lacks `dataset.key`. That is an error unless the file is a source of another."""

    message: str
    choices: list[str]


def whole(layout: FileLayout) -> FileLayout:
    """Return the layout in which a dataset of rows, in the file itself, is one sample."""
    return replace(as_one_sample(layout), detail=layout.detail.taken_whole()) if layout.count else layout


def _what(array: Array) -> str:
    return f"the dataset {array.address.name} in {array.address.path}"


def _ragged_type(array: Array) -> np.dtype[Any]:
    element = h5py.check_vlen_dtype(array.dtype)
    dtype: np.dtype[Any] = np.dtype(np.uint8 if element in (str, bytes) else element or object)
    if dtype.hasobject:
        raise UsageError(
            f"{_what(array)} holds references, or variable-length values within others, which dlio does not read."
        )
    return dtype


def _measure(layout: FileLayout, files: OpenFiles, arrays: Iterable[Array], *, by_rows: bool) -> None:
    """Give a layout the bounds of samples of variable length, which are found by reading them all."""
    bounds = [0]
    file_bytes = sum(source.size for source in files.sources.values())
    for array in arrays:
        layout.dtype = _ragged_type(array)
        dataset = files[array.address]
        in_rows = by_rows and bool(array.shape)
        for first in range(0, array.shape[0] if in_rows else 1, _ROWS_AT_ONCE):
            for value in dataset[first : first + _ROWS_AT_ONCE] if in_rows else [dataset[...]]:
                bounds.append(bounds[-1] + len(bytes_of(value)))
            check_expansion(array.address.path, bounds[-1] + 32 * len(bounds), file_bytes)
    layout.bounds = np.array(bounds)
    layout.record_bytes = bounds[-1] / layout.count
    layout.decoded_bytes = 0
    layout.shape = (-1,)
    layout.repeats = False
    layout.detail = layout.detail._replace(ragged=True)


def _own_layout(files: OpenFiles, choice: Choice) -> FileLayout:
    """Return the layout of the rows of one dataset in the file itself, or of DLIO's parts."""
    array = choice.arrays[0]
    source = files.sources[array.address.path]
    parts = [files[part.address] for part in choice.arrays]
    count, *shape = array.shape or (1,)
    size = len(parts) * math.prod(shape) * array.dtype.itemsize
    storage, obstacle = joined_storage(parts, source) if choice.are_parts else storage_of(parts[0], source)
    if choice.are_parts:
        shape = [len(parts) * math.prod(shape[:1]), *shape[1:]]
    if not array.shape:
        storage = storage.taken_whole()
    layout = FileLayout(count, 0, size, record_bytes=size, decoded_bytes=size, detail=storage)
    layout.dtype = array.dtype.base
    layout.shape = (*shape, *array.dtype.shape)
    layout.repeats = not storage.filters
    if choice.are_parts and f"records_{len(parts)}" in choice.seen:
        layout.notes = (f"records_{len(parts)} is not read. dataset.num_dset_per_record says how many are.",)
    if storage.chunks is None:
        layout.notes += h5py_warning(obstacle)
    else:
        layout.start = int(storage.chunks[0, 0])
        layout.stride = -(-int(storage.chunks[:, 1].sum()) // count)
    if array.dtype.hasobject:
        _measure(layout, files, [array], by_rows=True)
    return layout


def _finished(builder: RunBuilder, key: str, dtype: np.dtype[Any], more: Any = None) -> FileLayout:
    layout = builder.layout(key, dtype, more)
    layout.notes = h5py_warning(builder.obstacle) if builder.obstacle else ()
    return layout


def _series_layout(files: OpenFiles, path: str, choice: Choice, *, by_rows: bool) -> FileLayout:
    """Return the layout of arrays that are each a sample, or whose rows are. They may lie in other files."""
    first = choice.arrays[0]
    # Strings of a fixed length, such as encoded images, each have a type of their own.
    are_strings = all(array.dtype.kind in "SV" and not array.dtype.names for array in choice.arrays)
    one_type = all(array.dtype == first.dtype for array in choice.arrays)
    builder = RunBuilder(files, path)
    for array in choice.arrays:
        if array.dtype != first.dtype and not are_strings:
            raise UsageError(
                f"{_what(array)} has the type {array.dtype}, and {first.address.name} has {first.dtype}. "
                "Set dataset.key to a pattern, such as scan_*/image, that takes arrays of one type."
            )
        if not (by_rows and array.shape):
            builder.add(array.address, None)
        elif array.shape[0]:
            builder.add(array.address, range(array.shape[0]))
    if not builder.count:
        return FileLayout(0)
    layout = _finished(builder, choice.key, first.dtype)
    if first.dtype.hasobject:
        _measure(layout, files, choice.arrays, by_rows=by_rows)
    elif not one_type:
        layout.dtype = np.dtype(np.uint8)
        layout.shape = (-1,)
        layout.detail = layout.detail._replace(ragged=True)
    return layout


def _rows_taken(mapping: Mapping, shape: tuple[int, ...], source_shape: tuple[int, ...]) -> range | None:
    """Return the source's rows that a mapping takes whole, which may be none, or None if the source is one row."""
    rows, *rest = mapping.target
    if rows.step != 1 or rest != list(map(range, shape[1:])):
        return range(0)
    if source_shape == shape[1:] and mapping.origin == tuple(map(range, source_shape)):
        return None
    return mapping.origin[0] if source_shape[1:] == shape[1:] and list(mapping.origin[1:]) == rest else range(0)


def _in_runs(mappings: list[Mapping]) -> list[Mapping]:
    """Return the mappings in the order of their rows, with one for each row where the sources take turns."""
    runs = []
    for mapping in mappings:
        (rows, *rest), source, origin = mapping
        if rows.step == 1 or not origin or len(origin[0]) != len(rows):
            runs.append(mapping)
            continue
        for at in range(len(rows)):
            runs.append(Mapping((range(rows[at], rows[at] + 1), *rest), source, (origin[0][at : at + 1], *origin[1:])))
    return sorted(runs, key=lambda mapping: mapping.target[0].start)


def _virtual_layout(files: OpenFiles, path: str, choice: Choice, *, by_rows: bool) -> FileLayout:
    """Return the layout of a virtual dataset: as runs of its sources if it is that, and else for h5py to copy."""
    array = choice.arrays[0]
    if array.dtype.hasobject or not array.shape:
        raise UsageError(f"{_what(array)} is virtual, and has no axis or values of variable length. Name its sources.")
    mappings = mappings_of(files, array.address)
    if not mappings:
        raise UsageError(f"{_what(array)} is virtual and has no sources, so it holds no data.")
    builder = RunBuilder(files, path)
    builder.note_file(array.address.path)
    shapes = {mapping.source: builder.note_dataset(mapping.source).shape for mapping in mappings}
    file_bytes = sum(source.size for source in files.sources.values())
    check_expansion(path, array.bytes + 64 * sum(len(mapping.target[0]) for mapping in mappings), file_bytes)
    in_runs = by_rows and all(files[source].dtype == array.dtype for source in shapes)
    for mapping in _in_runs(mappings) if in_runs else ():
        rows = _rows_taken(mapping, array.shape, shapes[mapping.source])
        in_runs = in_runs and rows != range(0) and mapping.target[0].start == builder.count
        if in_runs:
            builder.add(mapping.source, rows)
    if in_runs and builder.count == array.shape[0]:
        return _finished(builder, choice.key, array.dtype)
    count, *shape = array.shape if by_rows else (1, *array.shape)
    builder.add_virtual(array.address, count, tuple(shape), "virtual samples that are not whole rows of one source")
    numbers = builder.sources()
    boxes = [
        (numbers[source], *([(axis.start, axis.stop, axis.step) for axis in box] for box in (target, origin)))
        for target, source, origin in mappings
    ]
    return _finished(builder, choice.key, array.dtype, boxes)


def _marks_rows(files: OpenFiles, choice: Choice) -> bool:
    """Return whether the file shows that the rows are samples: by labels, a growing axis, or that axis's name."""
    array = choice.arrays[0]
    if has_row_labels(array.shape, [other.shape for other in choice.seen.values() if not other.is_coordinate]):
        return True
    dataset = files[array.address]
    if not array.shape or array.dtype.hasobject or choice.are_parts or dataset.is_virtual:
        return True
    if dataset.maxshape[0] is None:
        return True
    # The scale is found by its length, since HDF5 searches the whole file for the name of an attached one.
    scales = [name for name, other in choice.seen.items() if other.is_coordinate and other.shape == array.shape[:1]]
    return any(_SAMPLE_DIMENSION.search(name.rpartition("/")[2]) for name in scales)


def _layout(files: OpenFiles, path: str, choice: Choice, axis: int | str | None) -> FileLayout:
    array = choice.arrays[0]
    linked = any(one.address.path != path for one in choice.arrays)
    if choice.is_series:
        if axis == "file" and not linked and choice.arrays[1:]:
            raise UsageError(f"{path} has an array for each sample, {choice.key}. Leave dataset.sample_axis unset.")
        if axis is None and linked and len(array.shape) > 1 and "*" in choice.key.split("/")[-1]:
            raise UsageError(
                f"{path} links to arrays in other files, {choice.key}, the first of the shape {array.shape}. Set "
                "dataset.sample_axis to file if each is one sample, or to 0 if their first axes count samples."
            )
        return _series_layout(files, path, choice, by_rows=axis == 0)
    if array.shape[:1] == (0,):
        return FileLayout(0)
    if 0 in array.shape:
        raise UsageError(f"{_what(array)} has the shape {array.shape}, so its samples are empty.")
    if choice.are_parts and (linked or axis == "file"):
        raise UsageError(f"{path} has samples in several parts. Read one of them, with dataset.key.")
    if not choice.are_parts and files[array.address].is_virtual:
        return _virtual_layout(files, path, choice, by_rows=axis != "file")
    if linked:
        return _series_layout(files, path, choice, by_rows=axis != "file")
    layout = _own_layout(files, choice)
    return whole(layout) if axis == "file" and array.shape else layout


def _passed_over_bytes(path: str, choice: Choice, layout: FileLayout) -> int:
    if layout.count == 1 and layout.detail.chunks is not None and not layout.linked_files:  # It is read whole.
        return 0
    read = {array.address for array in choice.arrays}
    if layout.count and layout.detail.runs is not None:
        read.update(addresses_of(layout, path)[0])
    others = {array.address: array for array in choice.seen.values() if array.address not in read}
    return sum(array.stored_bytes for address, array in others.items() if address.path == path)


def _filter_notes(storage: Storage) -> tuple[str, ...]:
    others = () if storage.geometries is None else (Geometry.of(row).filters for row in storage.geometries)
    if storage.chunks is None or not any(map(need_library, (storage.filters, *others))):
        return ()
    return (
        "The HDF5 data has a filter other than gzip, lzf, shuffle and fletcher32, so h5py decodes it, on one thread "
        "at a time. The figures may show h5py's limit and not the storage's.",
    )


def _time_notes(choice: Choice) -> tuple[str, ...]:
    """Warn where NetCDF's time is an axis of the samples, and not the one that counts them."""
    lengths = [one.shape for name, one in choice.seen.items() if one.is_coordinate and name.lower() == "time"]
    shape = choice.arrays[0].shape
    if not lengths or lengths[0] == shape[:1] or not set(lengths[0]) & set(shape[1:]):
        return ()
    return (f"Time is not the first axis of {choice.key}, so a sample is a slice of another axis, with all times.",)


def _unwritten_notes(storage: Storage) -> tuple[str, ...]:
    if storage.chunks is None or storage.chunks[:, 1].all():
        return ()
    return ("Some chunks of the HDF5 data were never written. They give the fill value, and cost no request.",)


def scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    if keys.sample_axis not in (None, 0, "file"):
        raise UsageError("HDF5 samples lie on the first axis. Set dataset.sample_axis to 0 or file.")
    with opened(source) as files:
        try:
            choice = choose(files, source.path, keys.first_key, (recipe or keys).num_dset_per_record)
        except AbsentKeyError as error:
            return FileLayout(0, detail=AbsentKey(str(error), list(error.choices)))
        layout = _layout(files, source.path, choice, keys.sample_axis)
        if layout.count:
            labelled = choice.is_series or _marks_rows(files, choice)
            layout.detail = layout.detail._replace(has_row_labels=labelled, is_series=choice.is_series)
            layout.notes += _filter_notes(layout.detail) + _unwritten_notes(layout.detail)
            layout.notes += _time_notes(choice) if keys.sample_axis is None else ()
            layout.holds = (f"the dataset {choice.key}",) if not choice.is_series else ("",)
    if recipe and (recipe.chunk_dims_by_file or recipe.chunk_run_length):
        layout.repeats = False
    layout.key = choice.key
    layout.passed_over_bytes = _passed_over_bytes(source.path, choice, layout)
    return layout
