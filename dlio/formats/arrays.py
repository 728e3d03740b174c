"""Code that NPY and NPZ share: parsing an array's header, finding its sample axis, and reading scattered arrays."""

import functools
import io
import math
import os
import re
import threading
import tokenize
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from dlio._native.checksum import crc32
from dlio._native.columns import Bytes, Ints
from dlio._native.paths import Paths
from dlio.errors import UsageError, damaged
from dlio.formats import codecs
from dlio.formats.base import BLOCK_BYTES, FileLayout, Index, Layouts
from dlio.formats.limits import LARGEST_HEADER_BYTES, LARGEST_SCATTERED_BYTES, check_expansion
from dlio.formats.recipe import Recipe
from dlio.formats.sample_axis import as_one_sample
from dlio.storage.metered_file import MeteredFile
from dlio.units import format_bytes
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.loader_settings import LoaderSettings

MAGIC = b"\x93NUMPY"
_DLIO_NAME = re.compile(r"_\d+_of_\d+\.np[yz]$")
_PYTHON_2_LONG = re.compile(rb"(?<=[(, ])(\d+)L(?=[,)])")
_DEFAULT_CACHE_BYTES = 1 << 30  # for arrays that were loaded whole and still have unread samples


class Array(NamedTuple):
    """A NumPy array in a file: what its header says, and the range of the file that holds it."""

    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    header_bytes: int
    stream: codecs.CompressedRange
    axis: int | None = 0  # the axis that counts the samples, or None if the array is one sample
    has_row_labels: bool = False

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(source: MeteredFile, stream: codecs.CompressedRange, name: str) -> Array:
    """Parse the header at the start of `stream`. Error messages call the array `name`."""
    if stream.codec == "stored":
        data: MeteredFile | codecs.Inflated = source
        base = stream.start
    else:
        data = codecs.Inflated(source, stream)
        base = 0
    head = data.read_at(base, 12).tobytes()
    prefix_bytes = 10 if head[6:7] == b"\1" else 12
    length = int.from_bytes(head[8:prefix_bytes], "little")
    if not head.startswith(MAGIC) or head[6:8] not in (b"\1\0", b"\2\0", b"\3\0"):
        raise damaged(source.path, stream.start, f"{name} does not begin as a NumPy array does")
    if length > LARGEST_HEADER_BYTES:
        raise damaged(source.path, stream.start, f"the header of {name} exceeds {format_bytes(LARGEST_HEADER_BYTES)}")
    text = _PYTHON_2_LONG.sub(rb"\1", data.read_at(base, prefix_bytes + length).tobytes()[prefix_bytes:])
    try:
        # NumPy has no public reader for version 3, which differs from version 2 only in being UTF-8.
        if head[6] == 3:
            text = text.decode().encode("ascii", "backslashreplace")
        header = io.BytesIO(len(text).to_bytes(4, "little") + text)
        shape, fortran, dtype = npy.read_array_header_2_0(header, max_header_size=len(text))
    except (ValueError, SyntaxError, TypeError, IndexError, RecursionError, MemoryError, tokenize.TokenError):
        raise damaged(source.path, stream.start, f"the header of {name} is not that of a NumPy array") from None
    if min(shape, default=0) < 0 or len(shape) > 32 or dtype.subdtype:
        raise damaged(source.path, stream.start, f"{name} cannot have the shape {shape} and the type {dtype}")
    return Array(tuple(map(int, shape)), fortran, dtype, prefix_bytes + length, stream)


@functools.lru_cache(64)
def header_of(shape: tuple[int, ...], dtype: np.dtype[Any], *, fortran: bool = False) -> bytes:
    out = io.BytesIO()
    npy.write_array_header_1_0(out, {"descr": dtype.str, "fortran_order": fortran, "shape": shape})
    return out.getvalue()


def generated_header(recipe: Recipe, file: int) -> bytes:
    shape = (recipe.num_samples_per_file, *recipe.shape_in(file))
    return header_of(shape, recipe.dtype, fortran=recipe.fortran_order)


def sample_axis(
    path: str, shape: tuple[int, ...], labels: int | None, keys: DatasetKeys, generated: bool
) -> int | None:
    """Return the axis that counts an array's samples, or None if it is one sample.

    That is the first axis, except in DLIO's files, which hold (height, width, samples). They are recognised by their
    names, or by `labels`, the length of the NPZ's array of labels.
    """
    stated = keys.sample_axis
    count = labels or keys.num_samples_per_file
    if stated == "file":
        return None
    if stated is not None:
        if not -len(shape) <= stated < len(shape) and stated:
            raise UsageError(f"dataset.sample_axis is {stated}, but the array in {path} has the shape {shape}.")
        return stated % max(len(shape), 1)
    named_by_dlio = bool(_DLIO_NAME.search(os.path.basename(path)))
    if generated or len(shape) != 3 or not (named_by_dlio or labels):
        return 0
    # A count that fits neither axis is wrong. Ignore it, so that the error about it reports the right count.
    if not labels and count not in (shape[0], shape[2]):
        count = None
    fits_first = count == shape[0] if count else shape[1] == shape[2]
    fits_last = count == shape[2] if count else shape[0] == shape[1]
    if fits_last and not fits_first and (named_by_dlio or shape[0] == shape[1]):
        return 2
    if (count and not fits_last) or (fits_first and not (fits_last and named_by_dlio)):
        return 0
    raise UsageError(
        f"the array in {path} has the shape {shape}, so its samples may lie on the first axis or, as DLIO writes them, "
        "on the last axis. Set dataset.sample_axis to 0 or -1."
    )


def layout_of(source: MeteredFile, array: Array, what: str, stated_bytes: int) -> FileLayout:
    """Return the layout of an array. `stated_bytes` is the size of its header and data, according to its container."""
    if array.dtype.hasobject:
        raise UsageError(f"{what} holds pickled Python objects, which dlio never loads. Save it as numbers.")
    if array.header_bytes + array.data_bytes != stated_bytes:
        offset = min(array.stream.start + stated_bytes, source.size)
        raise damaged(source.path, offset, f"its {stated_bytes} bytes do not fit an array of {array.shape}")
    check_expansion(source.path, stated_bytes, source.size)
    shape = [1, *array.shape] if array.axis is None else list(array.shape or (1,))
    count = shape.pop(array.axis or 0)
    size = math.prod(shape) * array.dtype.itemsize
    if not count:
        return FileLayout(0)
    if not size:
        raise UsageError(f"{what} has the shape {array.shape}, so its samples are empty.")
    layout = FileLayout(count, array.header_bytes, size, record_bytes=size, dtype=array.dtype, shape=tuple(shape))
    long_axes = [axis for axis, length in enumerate(array.shape) if length > 1]
    layout.scattered = (array.fortran and len(long_axes) > 1) or (count > 1 and long_axes[0] != array.axis)
    layout.last_axis = 0 < (array.axis or 0) == len(shape)
    if layout.scattered and array.data_bytes > LARGEST_SCATTERED_BYTES:
        raise UsageError(
            f"the samples of {what} are not contiguous, so it must be loaded whole, and it exceeds "
            f"{format_bytes(LARGEST_SCATTERED_BYTES)}. Save it in C order with the samples first, or in several files."
        )
    if array.stream.codec == "stored":
        layout.start += array.stream.start
    else:
        layout.stream = array.stream
    layout.repeats = layout.stream is None and not layout.scattered
    layout.detail = array
    return layout


def describe_array(array: Array) -> str:
    order = "Fortran" if array.fortran else "C"
    samples = f", with the samples on axis {array.axis}" if array.axis else ""
    return f"an array of {list(array.shape)} in {order} order{samples}"


def whole(layout: FileLayout) -> FileLayout:
    """Return the layout in which an array of rows is one sample. Its `detail` is the `Array`."""
    return replace(as_one_sample(layout), detail=layout.detail._replace(axis=None)) if layout.count else layout


@dataclass
class _CacheEntry:
    """An array that is loaded whole. The first thread that takes `lock` fills in `rows`."""

    unread_samples: int
    rows: NDArray[Any] | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class ScatteredIndex(Index):
    """The index of arrays whose samples are not contiguous: in Fortran order, or with the samples on a later axis.

    An array is loaded whole for its first sample, and cached until its last sample is read or the cache is full.
    """

    by_library = True

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        unwrapped = layouts.mapped(lambda layout: replace(layout, start=0, stream=None), ("count", "stride"))
        super().__init__(paths, file_bytes, unwrapped, settings)
        self._loaded: dict[int, _CacheEntry] = {}  # the least recently used first
        self._cached_bytes = 0
        self._lock = threading.Lock()
        self._cache_limit_bytes = settings.reader.queue_bytes or _DEFAULT_CACHE_BYTES
        self._min_cached_arrays = 2 * max(settings.reader.read_threads, settings.reader.interleave_files or 1)

    def own_bytes(self) -> float:
        return int(self.file_bytes.sum()) / self.samples

    def begin_epoch(self) -> None:
        self._loaded = {}
        self._cached_bytes = 0

    def _load(self, source: MeteredFile, array: Array) -> NDArray[Any]:
        stream = array.stream
        size = array.header_bytes + array.data_bytes
        if stream.codec == "stored":
            data = source.read_at(stream.start, size)
            if self.verify and stream.crc is not None and crc32(data) != stream.crc:
                raise damaged(source.path, stream.start, "the zip member there fails its CRC-32 checksum")
        else:
            inflated = codecs.Inflated(source, stream)
            data = np.empty(size, np.uint8)
            for at in range(0, size + 1, BLOCK_BYTES):  # asking for one byte more makes the inflater reach the checksum
                block = inflated.read_at(at, BLOCK_BYTES)
                if len(block) != len(data[at : at + BLOCK_BYTES]):
                    raise damaged(source.path, at, "the array there is not of its stated size", decompressed=True)
                data[at : at + len(block)] = block
        # View the items as opaque bytes, because NumPy copies a record field by field and would skip its padding.
        items = data[array.header_bytes :].view((np.void, array.dtype.itemsize))
        items = items.reshape(array.shape or 1, order="F" if array.fortran else "C")
        return items[None] if array.axis is None else np.moveaxis(items, array.axis, 0)

    def _entry(self, file: int, count: int) -> _CacheEntry:
        """Return the cache entry of a file, count `count` of its samples as read, and evict what no longer fits."""
        with self._lock:
            entry = self._loaded.pop(file, None)
            if entry is None:
                entry = _CacheEntry(self.layout(file).count)
                self._cached_bytes += self.layout(file).stored_bytes
            entry.unread_samples -= count
            if entry.unread_samples > 0:
                self._loaded[file] = entry
            else:
                self._cached_bytes -= self.layout(file).stored_bytes
            while self._cached_bytes > self._cache_limit_bytes and len(self._loaded) > self._min_cached_arrays:
                del self._loaded[oldest := next(iter(self._loaded))]
                self._cached_bytes -= self.layout(oldest).stored_bytes
            return entry

    def read_by_library(self, requests: Ints, buffer: Bytes, source: Callable[[int, int], MeteredFile]) -> None:
        for file, at, length, offset, *_ in requests.tolist():
            layout = self.layout(file)
            entry = self._entry(file, length // layout.stride)
            with entry.lock:
                if entry.rows is None:
                    entry.rows = self._load(source(file, int(self.file_bytes[file])), layout.detail)
            rows = entry.rows[offset // layout.stride : (offset + length) // layout.stride]
            buffer[at : at + length].view(rows.dtype).reshape(rows.shape)[...] = rows
