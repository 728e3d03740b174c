"""Finds the files of a model and reads their headers, off the clock. Nothing here writes."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from dlio._native.meter import Meter
from dlio._native.paths import ListedPaths
from dlio.documents import Json
from dlio.encoding import decode_text
from dlio.errors import REMAKE_IT, DamagedError, DlioError, UsageError
from dlio.formats.safetensors import Tensor, parse_header, read_tensors
from dlio.phases.model_load.architecture import CONFIG, INDEX, MARK, GeneratedModel
from dlio.storage.backend import Backend
from dlio.units import named, natural, plural

SUFFIX = ".safetensors"
_INDEX_SUFFIX = ".safetensors.index.json"
_LARGEST_JSON_BYTES = 100_000_000  # as for a header
_SHARD_NAME = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.safetensors)")
_LFS_POINTER = b"version https://git-lfs"


@dataclass
class StoredModel:
    """A model's files, in the order in which loaders take them."""

    paths: list[str]
    sizes: list[int]
    headers: list[dict[str, Tensor]]
    kv_heads: int | None = None
    generated: bool = False
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def planned(cls, model: GeneratedModel, folder: str) -> "StoredModel":
        """Return what `find_model` will find once the model has been generated."""
        return cls(
            paths=[os.path.join(folder, shard.name) for shard in model.shards],
            sizes=[shard.size for shard in model.shards],
            headers=[parse_header(shard.header[8:], shard.size) for shard in model.shards],
            kv_heads=model.recipe["num_kv_heads"],
            generated=True,
        )

    @property
    def tensors(self) -> int:
        return sum(map(len, self.headers))

    @property
    def tensor_bytes(self) -> int:
        return sum(tensor.end - tensor.start for header in self.headers for tensor in header.values())


def _damaged(path: str, reason: str) -> DlioError:
    return DamagedError(f"{path} is damaged{reason}. {REMAKE_IT}")


def read_json(backend: Backend, path: str) -> Json | None:
    """Return the object in a JSON file, or None if there is no such file."""
    if (backend.size(path) or 0) > _LARGEST_JSON_BYTES:
        raise _damaged(path, f": it has over {_LARGEST_JSON_BYTES:,} bytes")
    if (data := backend.get(path)) is None:
        return None
    try:
        document = json.loads(decode_text(data))
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        raise _damaged(path, f" at line {error.lineno}, column {error.colno}: it is not JSON ({reason})") from None
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise _damaged(path, " at line 1: it is not a JSON object")
    return document


def mark_of(document: Json | None) -> Json | None:
    """Return what dlio noted in an index or a `config.json`, if dlio wrote it."""
    metadata = (document or {}).get("metadata")
    mark = metadata.get(MARK) if isinstance(metadata, dict) else None
    return mark if isinstance(mark, dict) else None


def is_one_file(backend: Backend, place: str) -> bool:
    """Return whether a place names one safetensors file, or the index of several."""
    return place.endswith((SUFFIX, _INDEX_SUFFIX)) and not backend.is_folder(place)


def names_in(backend: Backend, folder: str) -> list[str]:
    """Return the files directly in a folder, but for hidden ones."""
    names = (os.path.basename(path) for path in backend.paths_below(folder, lambda _inner: False))
    return sorted((name for name in names if not name.startswith(".")), key=natural)


def _weight_map(index: Json, path: str) -> dict[str, str]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise _damaged(path, " at weight_map: it should map each tensor to its file")
    for tensor, name in weight_map.items():
        is_name = isinstance(name, str) and name.isprintable() and not {"", ".."} & set(name.split("/"))
        if not is_name:
            raise _damaged(path, f" at weight_map[{tensor!a}]: it should name a file in the same folder")
    return weight_map


def _check_no_shard_is_missing(folder: str, names: list[str]) -> None:
    """With no index, only the names can show that a download was cut short."""
    present = set(names)
    series = {
        (match[1], len(match[2]), match[3], int(match[4])) for match in map(_SHARD_NAME.fullmatch, names) if match
    }
    for start, digits, end, count in sorted(series):
        # Most models count from 1. Of those that count from 0, some end with the number after "of", and some before.
        first = 0 if f"{start}{0:0{digits}}{end}" in present else 1
        for number in range(first, first + count):
            if (name := f"{start}{number:0{digits}}{end}") not in present:
                raise DlioError(f"{os.path.join(folder, name)} is missing, though other shards are there. {REMAKE_IT}")


def _read_headers(backend: Backend, paths: list[str], sizes: list[int], alive: Callable[[], None]) -> StoredModel:
    opener = backend.file_opener(ListedPaths(paths), None)
    headers = []
    try:
        for file, size in enumerate(sizes):
            with opener.open(file, size, Meter(), alive) as source:
                if size < 1024 and source.read_at(0, len(_LFS_POINTER)).tobytes() == _LFS_POINTER:
                    raise DamagedError(f"{source.path} is a Git LFS pointer, and holds no tensors. Run `git lfs pull`.")
                headers.append(read_tensors(source))
            opener.close_files(np.array([file]))
    finally:
        opener.close()
    return StoredModel(paths, sizes, headers)


def _open_files(backend: Backend, paths: list[str], named_by: str, alive: Callable[[], None]) -> StoredModel:
    sizes = []
    for path in paths:
        if (size := backend.size(path)) is None:
            raise DlioError(f"{path} is missing, though {named_by} names it. {REMAKE_IT}")
        sizes.append(size)
        alive()
    return _read_headers(backend, paths, sizes, alive)


def _indexed(
    backend: Backend, folder: str, index_name: str, present: list[str], alive: Callable[[], None]
) -> StoredModel:
    path = os.path.join(folder, index_name)
    index = read_json(backend, path) or {}
    weight_map = _weight_map(index, path)
    names = sorted(set(weight_map.values()), key=natural)
    model = _open_files(backend, [os.path.join(folder, name) for name in names], path, alive)
    headers = dict(zip(names, model.headers, strict=True))
    for tensor, name in weight_map.items():
        if tensor not in headers[name]:
            raise _damaged(path, f" at weight_map[{tensor!a}]: {name} has no such tensor")
    model.generated = mark_of(index) is not None
    if others := [name for name in present if name not in headers]:
        model.warnings.append(f"{index_name} does not name {named(others)}, which a loader therefore leaves out.")
    return model


def _unindexed(backend: Backend, folder: str, names: list[str], alive: Callable[[], None]) -> StoredModel:
    _check_no_shard_is_missing(folder, names)
    model = _open_files(backend, [os.path.join(folder, name) for name in names], "the folder's listing", alive)
    if repeats := model.tensors - len({name for header in model.headers for name in header}):
        model.warnings.append(
            f"{folder} has no index, so all of {named(names)} are loaded, though {plural(repeats, 'tensor')} in them "
            "repeat another's name. To load one file, name it in model_load.folder."
        )
    return model


def _kv_heads(backend: Backend, folder: str) -> int | None:
    config = read_json(backend, os.path.join(folder, CONFIG)) or {}
    language = config.get("text_config")  # A model of several parts nests the keys of each.
    heads = (language if isinstance(language, dict) else config).get("num_key_value_heads")
    return heads if type(heads) is int and heads > 0 else None


def find_model(backend: Backend, place: str, alive: Callable[[], None], *, with_config: bool) -> StoredModel:
    """Return the model in a folder, in one file, or in an index's files. `alive` is called as the work goes on."""
    if is_one_file(backend, place):
        folder = os.path.dirname(place)
        if place.endswith(SUFFIX):
            model = _open_files(backend, [place], "model_load.folder", alive)
        else:
            model = _indexed(backend, folder, os.path.basename(place), [], alive)
    else:
        folder = place
        names = names_in(backend, folder)
        files = [name for name in names if name.endswith(SUFFIX)]
        indexes = [INDEX] if INDEX in names else [name for name in names if name.endswith(_INDEX_SUFFIX)]
        if len(indexes) > 1:
            raise UsageError(f"{folder} holds several models: {named(indexes)}. Give each a folder of its own.")
        if indexes:
            model = _indexed(backend, folder, indexes[0], files, alive)
        else:
            model = _unindexed(backend, folder, files, alive)
    if not model.tensor_bytes:
        raise UsageError(f"{place} holds no weights. Set model_load.folder to a model's folder.")
    model.kv_heads = _kv_heads(backend, folder) if with_config else None
    return model


def holds_a_model(names: list[str]) -> bool:
    return any(name.endswith((SUFFIX, _INDEX_SUFFIX)) for name in names)
