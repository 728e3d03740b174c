"""Parses the metadata of an array, of either version, into one form."""

import base64
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from dlio.errors import UsageError, damaged

Document = dict[str, Any]

_MOST_AXES = 31
_LARGEST_ITEM_BYTES = 1 << 24
_NUMBERS = {"bool", "complex64", "complex128", "float16", "float32", "float64"}
_NUMBERS |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_SIZED_TYPES = {"fixed_length_utf32": ("<U", 4), "null_terminated_bytes": ("S", 1), "raw_bytes": ("V", 1)}
_TIMES = {"numpy.datetime64": "<M8", "numpy.timedelta64": "<m8"}
_NUMCODECS = "numcodecs."  # begins the names that version 3 gives to the codecs of version 2


class UnsupportedError(Exception):
    """Sound metadata asks for something that dlio does not read. The message says what."""


class Sharding(NamedTuple):
    """How chunks are packed into shards. A shard's index has an offset and a length for each of its chunks."""

    shape: tuple[int, ...]
    index_first: bool
    index_type: str
    checksum: bool


class Encoding(NamedTuple):
    """How the values of one chunk are stored."""

    chunk: tuple[int, ...]
    dtype: np.dtype[Any]
    order: tuple[int, ...]  # the chunk's axes as they are stored, the slowest first
    codecs: tuple[str, ...]  # each one's configuration for numcodecs, in JSON, in the order of encoding

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk) * self.dtype.itemsize


class Array(NamedTuple):
    """An array. The file of a chunk or a shard is named by `key_prefix` and its position, joined by `separator`."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: bytes
    encoding: Encoding
    sharding: Sharding | None
    key_prefix: str
    separator: str

    def grid(self, cell: tuple[int, ...]) -> tuple[int, ...]:
        """Return how many chunks or shards of the shape `cell` lie along each axis."""
        return tuple(-(-length // step) for length, step in zip(self.shape, cell, strict=True))


@contextmanager
def parsing(path: str) -> Iterator[None]:
    """Turn whatever goes wrong with a file of metadata into an error that names it."""
    try:
        yield
    except UnsupportedError as error:
        raise UsageError(f"{path} has {error}, which dlio does not read. Pick another with dataset.key.") from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        reason = f"it is not Zarr's metadata ({type(error).__name__}: {str(error)[:200]})"
        raise damaged(path, getattr(error, "pos", 0), reason) from None


def load(text: bytes) -> Document:
    document = json.loads(text)
    if not isinstance(document, dict):
        raise TypeError("it holds no JSON object")
    return document


def lengths(values: Any, least: int, axes: int | None = None) -> tuple[int, ...]:
    """Return a shape, once it is known to be one."""
    valid = isinstance(values, list) and all(type(value) is int and least <= value < 2**62 for value in values)
    if not valid or len(values) > _MOST_AXES or axes not in (None, len(values)):
        raise ValueError(f"{values} is no shape for it")
    return tuple(values)


def _named(value: Any) -> tuple[str, Document]:
    return (value, {}) if isinstance(value, str) else (value["name"], value.get("configuration", {}))


def _type_in_version_2(stated: Any) -> np.dtype[Any]:
    if isinstance(stated, str):
        if "," in stated or "(" in stated:
            raise ValueError(f"{stated} is no type")
        return np.dtype(stated)
    return np.dtype([(name, _type_in_version_2(kind), *map(tuple, shape)) for name, kind, *shape in stated])


def _type_in_version_3(stated: Any) -> np.dtype[Any]:
    name, options = _named(stated)
    if name in _NUMBERS:
        return np.dtype(name)
    if name in _SIZED_TYPES:
        code, width = _SIZED_TYPES[name]
        return np.dtype(f"{code}{options['length_bytes'] // width}")
    if name in _TIMES:
        unit = "" if options["unit"] == "generic" else f"[{options['scale_factor']}{options['unit']}]"
        return np.dtype(_TIMES[name] + unit)
    if name in ("structured", "struct"):
        fields = ((one["name"], one["data_type"]) if isinstance(one, dict) else one for one in options["fields"])
        return np.dtype([(field, _type_in_version_3(kind)) for field, kind in fields])
    raise UnsupportedError(f"an array of the type {name}")


def type_of(document: Document) -> np.dtype[Any]:
    dtype = _type_in_version_2(document["dtype"]) if "dtype" in document else _type_in_version_3(document["data_type"])
    if dtype.hasobject or dtype.kind == "T":
        raise UnsupportedError("an array of Python objects or of strings of varying length")
    if dtype.subdtype or not 0 < dtype.itemsize <= _LARGEST_ITEM_BYTES:
        raise ValueError(f"{dtype} is no type for it")
    return dtype


def _float(value: Any, width: int) -> float:
    if isinstance(value, str) and value.startswith("0x"):
        return float(np.frombuffer(int(value, 16).to_bytes(width), f">f{width}")[0])
    return float(value)


def _fill(value: Any, dtype: np.dtype[Any]) -> bytes:
    if value is None or (dtype.kind in "SVU" and value == 0):
        return bytes(dtype.itemsize)
    if dtype.kind in "SV" and isinstance(value, str):
        return base64.b64decode(value).ljust(dtype.itemsize, b"\0")[: dtype.itemsize]
    if dtype.names:
        return b"".join(_fill(value[name], dtype[name]) for name in dtype.names)
    if dtype.kind == "f":
        value = _float(value, dtype.itemsize)
    elif dtype.kind == "c" and isinstance(value, list):
        value = complex(*(_float(part, dtype.itemsize // 2) for part in value))
    with np.errstate(over="ignore"):
        return np.array(value, dtype).reshape(()).tobytes()


def _separator(value: Any) -> str:
    if value not in (".", "/"):
        raise ValueError(f"{value} is no separator")
    return str(value)


def _version_2(document: Document, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    axes = tuple(range(len(shape)))
    order = {"C": axes, "F": axes[::-1]}[document["order"]]
    codecs = [*(document.get("filters") or ()), *filter(None, [document["compressor"]])]
    encoding = Encoding(lengths(document["chunks"], 1, len(shape)), dtype, order, tuple(map(json.dumps, codecs)))
    separator = _separator(document.get("dimension_separator") or ".")
    return Array(shape, dtype, _fill(document["fill_value"], dtype), encoding, None, "", separator)


def _encoding(codecs: list[Any], chunk: tuple[int, ...], dtype: np.dtype[Any]) -> Encoding:
    order = tuple(range(len(chunk)))
    configs: list[Document] = []
    stored = None  # known from the codec `bytes` on, which follows those that work on arrays
    for name, options in map(_named, codecs):
        if name == "transpose" and not configs:
            if sorted(options["order"]) != sorted(order):
                raise ValueError(f"{options['order']} is no order of its axes")
            order = tuple(order[axis] for axis in options["order"])
        elif name == "bytes" and not (configs and options.get("endian") == "big"):
            stored = dtype.newbyteorder(">") if options.get("endian") == "big" else dtype
        else:
            bare = name.removeprefix(_NUMCODECS)
            defaults = {"dtype": dtype.str} if bare in ("delta", "fixedscaleoffset", "quantize") else {}
            defaults |= {"decode_dtype": dtype.str} if bare == "astype" else {}
            configs.append(defaults | options | {"id": bare})
    if stored is None:
        raise UnsupportedError(f"an array with the codecs {', '.join(name for name, _ in map(_named, codecs))}")
    return Encoding(chunk, stored, order, tuple(map(json.dumps, configs)))


def _sharding(options: Document, shard: tuple[int, ...], chunk: tuple[int, ...]) -> Sharding:
    if any(length % step for length, step in zip(shard, chunk, strict=True)):
        raise ValueError(f"chunks of {chunk} do not fill a shard of {shard}")
    codecs = dict(map(_named, options["index_codecs"]))
    if list(codecs) not in (["bytes"], ["bytes", "crc32c"]):
        raise UnsupportedError(f"an array whose shards' indexes have the codecs {', '.join(codecs)}")
    index_type = ">i8" if codecs["bytes"].get("endian") == "big" else "<i8"
    return Sharding(shard, options.get("index_location") == "start", index_type, "crc32c" in codecs)


def _version_3(document: Document, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    grid, grid_options = _named(document["chunk_grid"])
    naming, naming_options = _named(document["chunk_key_encoding"])
    if grid != "regular" or naming not in ("default", "v2"):
        raise UnsupportedError(f"an array with a {grid} grid of chunks and {naming} keys")
    if document.get("storage_transformers"):
        raise UnsupportedError("an array with a storage transformer")
    chunk = lengths(grid_options["chunk_shape"], 1, len(shape))
    codecs = document["codecs"]
    sharding = None
    first, options = _named(codecs[0])
    if first == "sharding_indexed" and len(codecs) == 1:
        shard = chunk
        chunk = lengths(options["chunk_shape"], 1, len(shape))
        sharding = _sharding(options, shard, chunk)
        codecs = options["codecs"]
    separator = _separator(naming_options.get("separator", "/" if naming == "default" else "."))
    prefix = f"c{separator}" if naming == "default" else ""
    fill = _fill(document["fill_value"], dtype)
    return Array(shape, dtype, fill, _encoding(codecs, chunk, dtype), sharding, prefix, separator)


def array_of(document: Document) -> Array:
    """Return what the .zarray or zarr.json of an array says. Call it within `parsing`."""
    parse = {2: _version_2, 3: _version_3}[document["zarr_format"]]
    return parse(document, lengths(document["shape"], 0), type_of(document))
