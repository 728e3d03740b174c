"""Chooses what holds the samples of an HDF5 file: one dataset, a series of them, or DLIO's `records_0` and so on."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import h5py

from dlio.errors import AmbiguousArrayError, UsageError
from dlio.formats.choosing import ArraySize, ask_for_key, choose_array, is_label_name
from dlio.formats.hdf5.contents import Array, array_at, list_arrays
from dlio.formats.hdf5.opening import Address, OpenFiles
from dlio.formats.hdf5.series import find_series, matching, natural_order
from dlio.formats.hdf5.storage import check_filters


class Choice(NamedTuple):
    """The chosen arrays, in the order of their samples, and all that were seen."""

    key: str
    arrays: list[Array]
    seen: dict[str, Array]
    is_series: bool = False  # whether each array is a sample, or with dataset.sample_axis=0 a run of them
    are_parts: bool = False  # whether each array holds a part of every sample


class AbsentKeyError(AmbiguousArrayError):
    """A file has nothing of the name that `dataset.key` gives."""


def _size(arrays: list[Array]) -> ArraySize:
    rows = len(arrays) if arrays[1:] else (*arrays[0].shape, 1)[0]
    return ArraySize(rows, sum(array.bytes for array in arrays))


def _candidates(seen: dict[str, Array]) -> dict[str, list[Array]]:
    """Return the arrays that may be the data, with each series under its pattern."""
    data = [name for name, array in seen.items() if not array.is_coordinate]
    if data and len(data) < len(seen):  # NetCDF's variables are never samples, however they are named.
        return {name: [seen[name]] for name in data}
    candidates = {}
    for pattern, names in find_series(data or seen).items():
        if names[1:] and not ("*" in pattern.split("/")[-1] and _are_columns(names, seen)):
            candidates[pattern] = [seen[name] for name in natural_order(names)]
        else:
            candidates |= {name: [seen[name]] for name in names}
    return candidates


def _are_columns(names: list[str], seen: dict[str, Array]) -> bool:
    """Return whether datasets of one group are fields of the same samples, as `camera_0` to `camera_3` may be."""
    shape = seen[names[0]].shape
    if not shape or any(seen[name].shape[:1] != shape[:1] for name in names):
        return False
    if len(shape) == 1 and not all(any(map(str.isdigit, name.split("/")[-1])) for name in names):
        return True
    labels = [name for name in seen.keys() - set(names) if seen[name].shape == shape[:1] and is_label_name(name)]
    return shape[0] != len(names) and len(labels) == 1


def _parts(path: str, seen: dict[str, Array], stated: int) -> list[Array]:
    """Return the datasets that each hold a part of every sample: all of them, unless more than one are stated."""
    names = itertools.takewhile(seen.__contains__, map("records_{}".format, itertools.count()))
    parts = [seen[name] for name in names]
    if stated > 1:
        if len(parts) < stated:
            raise UsageError(
                f"dataset.num_dset_per_record is {stated}, but {path} has no records_{len(parts)}. Correct it."
            )
        parts = parts[:stated]
    for number, part in enumerate(parts if parts[1:] else []):
        if (part.shape, part.dtype) != (parts[0].shape, parts[0].dtype) or not part.shape or part.dtype.hasobject:
            raise UsageError(
                f"records_0 and records_{number} in {path} are not arrays of one shape and type. "
                "Read one of them, with dataset.key."
            )
    return parts


def _named(files: OpenFiles, path: str, key: str) -> Choice:
    """Return the dataset `key`, or else those whose names end so."""
    address = files.resolved(Address(path, key))
    if address and isinstance(dataset := files[address], h5py.Dataset):
        array = array_at(address, dataset)
        return Choice(key.strip("/"), [array], list_arrays(files, path, follows_links=False))
    seen = list_arrays(files, path)
    candidates = _candidates(seen)
    if len(series := candidates.get(key.strip("/"), [])) > 1:
        return Choice(key.strip("/"), series, seen, is_series=True)
    names = natural_order(matching(seen, key))
    if not names:
        sizes = {name: _size(arrays) for name, arrays in candidates.items()}
        error = ask_for_key(path, f"nothing named {key} that is one array or one series", sizes)
        raise AbsentKeyError(str(error), error.choices)
    # A lone array is one of a series only if its group is numbered, or the key says so.
    is_series = len(names) > 1 or "*" in key or any(map(str.isdigit, names[0].removesuffix(key.strip("/"))))
    return Choice(key.strip("/"), [seen[name] for name in names], seen, is_series)


def choose(files: OpenFiles, path: str, key: str | None, parts_stated: int) -> Choice:
    if key is not None:
        return _named(files, path, key)
    seen = list_arrays(files, path)
    parts = _parts(path, seen, parts_stated)
    if parts_stated > 1:
        return Choice("records_0", parts, seen, are_parts=True)
    addresses = {part.address for part in parts}
    candidates = _candidates({name: array for name, array in seen.items() if array.address not in addresses})
    sizes = {name: _size(arrays) for name, arrays in candidates.items()}
    if parts:
        sizes["records_0"] = ArraySize(_size(parts[:1]).rows, _size(parts).bytes)
    try:
        key = choose_array(path, sizes, None)
    except AmbiguousArrayError:
        # If no dataset can be read, a key would not help.
        for error in _filter_errors(files, seen.values()):
            raise error from None
        raise
    if parts and key == "records_0":
        return Choice(key, parts, seen, are_parts=len(parts) > 1)
    return Choice(key, candidates[key], seen, is_series=len(candidates[key]) > 1)


def _filter_errors(files: OpenFiles, arrays: Iterable[Array]) -> list[UsageError]:
    """Return an error for each array if all of them need filters that are not installed, and otherwise none."""
    errors = []
    for array in arrays:
        try:
            check_filters(files[array.address], array.address.path)
        except UsageError as error:
            errors.append(error)
        else:
            return []
    return errors


def keys_of(choice: Choice) -> tuple[str, ...]:
    """Return the values that `dataset.key` may take for a file, with a series as one."""
    coordinates = [name for name, array in choice.seen.items() if array.is_coordinate]
    names = choice.seen if choice.are_parts else [*_candidates(choice.seen), *coordinates]
    return tuple(sorted({*names, *([] if choice.is_series else [choice.key])}))
