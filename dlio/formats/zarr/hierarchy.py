"""Finds the arrays among the files of stores, and chooses those that hold the samples."""

import math
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dlio.errors import UsageError, damaged
from dlio.formats.base import FileLayout
from dlio.formats.choosing import ArraySize, ask_for_key, choose_array, is_label
from dlio.formats.format import StoreFiles
from dlio.formats.split_names import is_split_name
from dlio.formats.zarr.metadata import Document, UnsupportedError, lengths, load, parsing, type_of
from dlio.storage.metered_file import MeteredFile
from dlio.units import format_bytes
from dlio.workload.keys.dataset import DatasetKeys

WHOLE_STORES = "Set dataset.data_folder to whole Zarr stores, and leave dataset.num_files_train unset."
_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs")
_LARGEST_METADATA_BYTES = 64 << 20
_NAMING_COORDINATES = ("coordinates", "bounds", "grid_mapping")  # attributes, by the CF conventions that xarray keeps
_DIGITS = re.compile(r"\d+")


@dataclass
class Node:
    """An array in a store."""

    folder: str
    file: int  # the number of its file of metadata
    document: Document
    shape: tuple[int, ...]
    name: str = ""  # its path from the root of its store, or the name of a store that is only this array
    root: str | None = None  # the folder of its topmost group
    is_coordinate: bool = False
    files: "array[int]" = field(default_factory=lambda: array("q"))  # all others below its folder
    stored_bytes: int = 0
    dtype: np.dtype[Any] | None = None  # None: of values that vary in size

    @property
    def size(self) -> ArraySize:
        size = self.stored_bytes if self.dtype is None else math.prod(self.shape) * self.dtype.itemsize
        return ArraySize((*self.shape, 1)[0], size)

    @property
    def series(self) -> str:
        """A name that it shares with its like in numbered stores or groups, with `#` for each number."""
        if self.root is None:
            return _DIGITS.sub("#", self.name)
        groups, slash, own = self.name.rpartition("/")
        return _DIGITS.sub("#", groups) + slash + own


def _read_whole(source: MeteredFile) -> FileLayout:
    if source.size > _LARGEST_METADATA_BYTES:
        raise damaged(source.path, 0, f"Zarr's metadata may have up to {format_bytes(_LARGEST_METADATA_BYTES)}")
    return FileLayout(0, detail=source.read())


def _upwards(folder: str) -> Iterator[str]:
    """Yield a folder and all that are above it."""
    yield folder
    while folder:
        folder = folder.rpartition("/")[0]  # Each chunk may have a folder, and os.path.dirname is far slower.
        yield folder


def _nodes(files: StoreFiles, described: list[int]) -> dict[str, Node]:
    """Return the arrays by their folders, from the files of metadata."""
    nodes: dict[str, Node] = {}
    groups = set()
    coordinates = set()
    for file, found in zip(described, files.scan(np.array(described), _read_whole), strict=True):
        folder, name = os.path.split(files.paths[file])
        with parsing(files.paths[file]):
            document = load(found.detail)
            is_version_3 = name == "zarr.json"
            if name == ".zgroup" or (is_version_3 and document["node_type"] == "group"):
                groups.add(folder)
            elif is_version_3 or (name == ".zarray" and folder not in nodes):
                nodes[folder] = Node(folder, file, document, lengths(document["shape"], 0))
            attributes = document if name == ".zattrs" else document.get("attributes") or {}
            if [os.path.basename(folder)] in (document.get("dimension_names"), attributes.get("_ARRAY_DIMENSIONS")):
                coordinates.add(folder)
            for value in map(attributes.get, _NAMING_COORDINATES):
                for other in value.split() if isinstance(value, str) else ():
                    coordinates |= {os.path.join(folder, other), os.path.join(os.path.dirname(folder), other)}
    for folder, node in nodes.items():
        node.root = next((above for above in reversed(list(_upwards(folder))[1:]) if above in groups), None)
        if node.root is None:
            node.name = os.path.basename(folder).removesuffix(".zarr")
        else:
            node.name = folder.removeprefix(node.root).lstrip("/")
        node.is_coordinate = folder in coordinates
    return nodes


def find_arrays(files: StoreFiles, place: str) -> list[Node]:
    """Return the arrays, in the order of the files."""
    described = []
    by_folder: dict[str, array[int]] = defaultdict(lambda: array("q"))
    for file, path in enumerate(files.paths):
        folder, _, name = path.rpartition("/")
        if name in _METADATA:
            described.append(file)
        else:
            by_folder[folder].append(file)
    nodes = _nodes(files, described) if described else {}
    if not nodes:
        raise UsageError(f"{place} holds no Zarr array. {WHOLE_STORES}")
    for folder, numbers in by_folder.items():
        if owner := next((nodes[above] for above in _upwards(folder) if above in nodes), None):
            owner.files += numbers
        elif any(_DIGITS.fullmatch(re.split("[/.]", files.paths[file])[-1]) for file in numbers):
            raise UsageError(f"{folder} holds chunks, and their zarr.json or .zarray is missing. {WHOLE_STORES}")
    for node in nodes.values():
        node.stored_bytes = int(files.sizes[np.frombuffer(node.files, np.int64)].sum())
        with parsing(files.paths[node.file]), suppress(UnsupportedError):  # That matters only if it is chosen.
            node.dtype = type_of(node.document)
    return list(nodes.values())


def _by_series(nodes: list[Node]) -> dict[str, list[Node]]:
    """Group the arrays. One that is alone in its series keeps its own name."""
    series = defaultdict(list)
    for node in nodes:
        series[node.series].append(node)
    return {name if len(like) > 1 else like[0].name: like for name, like in series.items()}


def _sizes(series: dict[str, list[Node]]) -> dict[str, ArraySize]:
    return {
        name: ArraySize(sum(node.size.rows for node in like), sum(node.size.bytes for node in like))
        for name, like in series.items()
    }


def names_of(nodes: list[Node]) -> tuple[str, ...]:
    """Return the values that dataset.key may have."""
    return tuple(_by_series(nodes))


def _named(nodes: list[Node], key: str, place: str) -> list[Node]:
    """Return the arrays of a name or a series, or else those that are called `key` in any group."""
    if exact := [node for node in nodes if key in (node.name, node.series, _DIGITS.sub("#", node.name))]:
        return exact
    inner = [node for node in nodes if node.name.endswith(f"/{key}")]
    if any(is_split_name(group) for node in inner for group in node.name.split("/")[:-1]):
        raise ask_for_key(place, f"{key} in groups that are named as splits", _sizes(_by_series(inner)))
    if inner:
        return inner
    raise ask_for_key(place, f"nothing named {key}", _sizes(_by_series(nodes)))


def _are_one_dataset(nodes: list[Node]) -> bool:
    """Return whether these are stores of one array each, whose samples are alike."""
    return len({(node.shape[1:], node.dtype) for node in nodes}) == 1 and all(node.root is None for node in nodes)


def choose_arrays(nodes: list[Node], keys: DatasetKeys, place: str) -> list[Node]:
    """Return the arrays that hold the samples."""
    data = [node for node in nodes if not node.is_coordinate] or nodes
    if keys.first_key is not None:
        chosen = _named(nodes, keys.first_key.strip("/"), place)
    elif keys.sample_axis == "file":
        largest = max((node.size for node in data), key=lambda size: size.bytes)
        whole = {node.folder: ArraySize(1, node.size.bytes) for node in data}
        return [node for node in data if not is_label(node.name, whole[node.folder], largest._replace(rows=1))] or data
    elif _are_one_dataset(data):
        return data
    else:
        series = _by_series(data)
        chosen = series[choose_array(place, _sizes(series), None)]
    roots = {node.root for node in chosen}
    for root in () if None in roots else sorted({node.root for node in nodes if node.root is not None} - roots)[:1]:
        others = _by_series([node for node in nodes if node.root == root])
        raise ask_for_key(str(root), f"no array {chosen[0].name}, as other stores do", _sizes(others))
    return chosen
