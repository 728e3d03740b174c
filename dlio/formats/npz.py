"""NumPy's NPZ: a zip archive of arrays, stored or deflated, with samples on the first axis."""

import functools
import io
import math
import threading
import tokenize
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from dlio._native import checksum
from dlio._native.columns import FILE, LEAD, LENGTH, OFFSET, ROW, Ints
from dlio._native.paths import Paths
from dlio.cluster import Cluster
from dlio.errors import DlioError, UsageError, damaged
from dlio.formats import codecs, zips
from dlio.formats.base import BLOCK_BYTES, Format, Index, Job, Layout, Writer, choose_key
from dlio.formats.recipe import Recipe
from dlio.storage.sink import Sink
from dlio.storage.source import Source
from dlio.workload import Workload

_LARGEST_HEADER_BYTES = 1 << 20


class _Array(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    header_bytes: int
    stream: codecs.Stream
    header_crc: int


class _StoredMember(NamedTuple):
    header_offset: int
    header_bytes: int
    crc: int  # -1 where the zip header has it, which lets one layout stand for files with different bytes


def _read_array_header(source: Source, info: zipfile.ZipInfo) -> _Array:
    stream, header_crc = zips.open_member(source, info)
    data, base = (source, stream.start) if stream.codec == "stored" else (codecs.Inflated(source, stream), 0)
    head = data.read_at(base, 12).tobytes()
    try:
        text = io.BytesIO(head)
        major, _ = npy.read_magic(text)
        length = int.from_bytes(text.read(2 if major == 1 else 4), "little") + text.tell()
        text = io.BytesIO(data.read_at(base, min(length, _LARGEST_HEADER_BYTES)).tobytes()[8:])
        read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, fortran, dtype = read(text, max_header_size=_LARGEST_HEADER_BYTES)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError):
        raise damaged(source.path, stream.start, f"{info.filename} does not begin as a NumPy array does") from None
    return _Array(shape, fortran, dtype, length, stream, header_crc)


def _scan(source: Source, workload: Workload, recipe: Recipe | None) -> Layout:
    members = {name.removesuffix(".npy"): info for name, info in zips.read_directory(source).items()}
    key = choose_key(source.path, list(members), workload.dataset.key)
    info, what = members[key], f"the array {key} in {source.path}"
    array = _read_array_header(source, info)
    if array.dtype.hasobject:
        raise UsageError(f"{what} holds pickled Python objects, which dlio never loads. Save it as numbers.")
    if array.fortran and sum(length > 1 for length in array.shape) > 1:
        raise UsageError(f"{what} is in Fortran order, so its samples are not contiguous. Save it in C order.")
    if key == "x" and "y" in members and len(array.shape) > 2:
        labels = _read_array_header(source, members["y"]).shape
        if labels == array.shape[-1:] != array.shape[:1]:
            raise UsageError(f"{what} has its samples on the last axis. Save it with the samples first.")
    count, *shape = array.shape or (1,)
    size = math.prod(shape) * array.dtype.itemsize
    stream = array.stream
    stored = stream.codec == "stored"
    if min(array.shape, default=0) < 0 or array.header_bytes + count * size != (
        info.compress_size if stored else info.file_size
    ):
        raise damaged(source.path, stream.start, f"the size of {info.filename} does not fit its shape {array.shape}")
    if not size and count:
        raise UsageError(f"{what} has the shape {array.shape}, so its samples are empty.")
    layout = Layout(count, array.header_bytes, size, record_bytes=size, dtype=array.dtype, shape=tuple(shape))
    if stored:
        layout.start += stream.start
        crc = -1 if array.header_crc == info.CRC else info.CRC
        layout.detail = _StoredMember(info.header_offset, stream.start - info.header_offset, crc)
    else:
        layout.stream, layout.repeats = stream, False
    return layout


class _Index(Index):
    """A stored member has one CRC-32. Each sample adds its term to its file's sum, which must end at zero."""

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Sequence[Layout], workload: Workload) -> None:
        super().__init__(paths, file_bytes, layouts, workload)
        self._stored = self.column(lambda x: x.detail is not None)
        self._leads = self.column(lambda x: x.start - x.detail.header_offset if x.detail else 0)
        self._header_bytes = self.column(lambda x: x.detail.header_bytes if x.detail else 0)
        self._crcs = self.column(lambda x: x.detail.crc if x.detail else 0)
        self._lock = threading.Lock()
        files = len(paths) if self.verify and self.count_each != 1 else 0
        counter = np.min_scalar_type(max(layout.count for layout in layouts))
        self._sums, self._seen = np.zeros(files, np.uint32), np.zeros(files, counter)

    def begin_epoch(self) -> None:
        self._sums[:] = self._seen[:] = 0

    def locate(self, samples: Ints) -> Ints:
        pieces = super().locate(samples)
        pieces[:, LEAD] = leads = self._leads[samples[:, FILE]] * (samples[:, ROW] == 0)
        pieces[:, OFFSET] -= leads
        pieces[:, LENGTH] += leads
        return pieces

    def decode(self, job: Job) -> None:
        super().decode(job)
        samples, pieces = job.samples, job.pieces
        if self.solid:  # an inflater checks the deflated members
            stored = self._stored[samples[:, FILE]] != 0
            samples, pieces = samples[stored], pieces[stored]
        if not self.verify or not len(samples):
            return
        files, terms = samples[:, FILE], np.empty(len(samples), np.uint32)
        checksum.member_terms(job.raw, samples, pieces, self.counts, self._header_bytes, self._crcs, terms)
        if self.count_each != 1:
            with self._lock:
                np.bitwise_xor.at(self._sums, files, terms)
                np.add.at(self._seen, files, self._seen.dtype.type(1))
                terms = self._sums[files] * (self._seen[files] == self.counts[files])
        if terms.any():
            raise self._mismatch(int(files[terms != 0][0]))

    def end_epoch(self, cluster: Cluster) -> None:
        if cluster.size > 1 and len(self._sums):
            cluster.reduce(self._sums, "BXOR")
            cluster.reduce(self._seen, "SUM")
            for file in np.flatnonzero((self._sums != 0) & (self._seen == self.counts)):
                raise self._mismatch(int(file))

    def _mismatch(self, file: int) -> DlioError:
        layout = self.layout(file)
        reason = f"the {layout.stored_bytes} bytes of samples from there fail their CRC-32 checksum"
        return damaged(self.paths[file], layout.start, reason)


@functools.lru_cache(64)
def _array_header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    out = io.BytesIO()
    npy.write_array_header_1_0(out, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return out.getvalue()


class _Writer(Writer):
    """Writes the samples as `x`, and a label of 0 for each as `y`."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._labels_header = _array_header((recipe.num_samples_per_file,), np.dtype("<i8"))
        self._labels_bytes = 8 * recipe.num_samples_per_file

    def _header(self, file: int) -> bytes:
        return _array_header((self.recipe.num_samples_per_file, *self.recipe.shape_in(file)), self.recipe.dtype)

    def _labels(self) -> Iterator[bytes]:
        yield self._labels_header
        for done in range(0, self._labels_bytes, BLOCK_BYTES):
            yield bytes(min(BLOCK_BYTES, self._labels_bytes - done))

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        header, size, crc = self._header(file), self.recipe.size_in(file), 0
        if not self.splits:
            level = self.recipe.compression_level
            x = zips.write_deflated(sink, "x.npy", 0, chain([header], self.blocks(file, rows)), level, pool)
            zips.write_directory(sink, [x, zips.write_deflated(sink, "y.npy", x.end, self._labels(), level, pool)])
            return 0
        sink.seek(zips.Member("x.npy", 0).start + len(header) + rows.start * size)
        for block in self.blocks(file, rows):
            crc = checksum.crc32(block, crc)
            sink.write(block)
        return checksum.crc32_term(crc, (self.recipe.num_samples_per_file - rows.stop) * size)

    def finish(self, sink: Sink, file: int, terms: int) -> None:
        if not self.splits:
            return
        header, data_bytes = self._header(file), self.recipe.num_samples_per_file * self.recipe.size_in(file)
        crc = terms ^ checksum.crc32_term(checksum.crc32(header), data_bytes)
        x = zips.Member("x.npy", 0, len(header) + data_bytes, crc)
        crc = checksum.crc32_of_zeros(checksum.crc32(self._labels_header), self._labels_bytes)
        y = zips.Member("y.npy", x.end, len(self._labels_header) + self._labels_bytes, crc)
        sink.write_at(x.start, header)
        sink.write_at(y.start, self._labels_header)  # the labels are never written, and so read as zeros
        zips.write_directory(sink, [x, y])


FORMAT = Format("NPZ", "indexed", ("zip",), _scan, _Index, _Writer)
