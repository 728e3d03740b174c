"""NumPy's NPZ: a zip archive of arrays, stored or deflated."""

import threading
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from dlio._native import checksum
from dlio._native.columns import FILE, LEAD, LENGTH, OFFSET, ROW, Bytes, Ints
from dlio._native.containers import ZipChecker
from dlio._native.decoding import PieceDecoder
from dlio._native.paths import Paths
from dlio.cluster import Cluster
from dlio.errors import DlioError, damaged
from dlio.formats import arrays, zips
from dlio.formats.base import BLOCK_BYTES, DecodeTask, FileLayout, Index, Layouts
from dlio.formats.choosing import ArraySize, choose_array
from dlio.formats.format import Description, Format
from dlio.formats.recipe import Recipe
from dlio.formats.sample_axis import as_one_sample, has_row_labels, with_judged_axis
from dlio.formats.writer import Writer
from dlio.storage.metered_file import MeteredFile
from dlio.storage.sink import Sink
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.loader_settings import LoaderSettings

_MOST_LABELS = 8
_STORED_COLUMNS = ("detail.stored.lead", "detail.stored.header_bytes", "detail.stored.crc")


class _StoredMember(NamedTuple):
    """What is needed to check the CRC-32 of a zip member that is not compressed."""

    lead: int  # the bytes from the member's zip header to its first sample
    header_bytes: int  # the size of the zip header
    # -1 if the zip header holds the CRC. Files with different bytes can then share one layout.
    crc: int


class _Detail(NamedTuple):
    """The `detail` of an NPZ file's layout. `stored` is None for a compressed member."""

    array: arrays.Array
    stored: _StoredMember | None


def _members(source: MeteredFile) -> dict[str, zipfile.ZipInfo]:
    members = zips.read_directory(source)
    return {name.removesuffix(".npy"): info for name, info in members.items() if name.endswith(".npy")} or members


def _headers(source: MeteredFile, members: dict[str, zipfile.ZipInfo], wanted: str | None) -> dict[str, arrays.Array]:
    """Return the headers of the arrays. If `wanted` is among them, only it and a few others are read, as labels."""
    names = list(members)
    if wanted in members:
        by_size = sorted(members, key=lambda name: members[name].file_size)
        names = list(dict.fromkeys((wanted, *by_size[:_MOST_LABELS])))
    return {
        name: arrays.read_header(source, zips.open_member(source, members[name])[0], members[name].filename)
        for name in names
    }


def _scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    members = _members(source)
    headers = _headers(source, members, keys.first_key)
    sizes = {name: ArraySize((*array.shape, 1)[0], array.data_bytes) for name, array in headers.items()}
    key = choose_array(source.path, sizes, keys.first_key)
    info = members[key]
    stream, header_crc = zips.open_member(source, info)
    array = headers[key]
    labels = None
    if key == "x" and "y" in headers and len(headers["y"].shape) == 1 and len(array.shape) == 3 and not recipe:
        labels = headers["y"].shape[0]
        # A single label belongs to the whole array, unless an axis of the array has that length too.
        labels = None if labels == 1 and 1 not in array.shape else labels
    axis = arrays.sample_axis(source.path, array.shape, labels, keys, bool(recipe))
    labelled = has_row_labels(array.shape, [other.shape for other in headers.values()])
    array = array._replace(axis=axis, has_row_labels=labelled or bool(axis))
    size = info.compress_size if stream.codec == "stored" else info.file_size
    layout = arrays.layout_of(source, array, f"the array {key} in {source.path}", size)
    layout.key = key
    if layout.count != 1 or layout.stream or layout.scattered:  # Otherwise the file is read whole.
        layout.passed_over_bytes = sum(other.compress_size for other in members.values() if other is not info)
    layout.holds = (f"the array {key}",)
    crc = -1 if header_crc == info.CRC else info.CRC
    stored = _StoredMember(layout.start - info.header_offset, stream.start - info.header_offset, crc)
    layout.detail = _Detail(array, stored if stream.codec == "stored" and layout.count else None)
    return layout


def _whole(layout: FileLayout) -> FileLayout:
    detail = layout.detail._replace(array=layout.detail.array._replace(axis=None))
    return replace(as_one_sample(layout), detail=detail)


def _index(paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> Index:
    layouts = with_judged_axis(
        paths, layouts, settings.dataset, lambda layout: layout.detail.array.has_row_labels, _whole, _STORED_COLUMNS
    )
    if any(layout.scattered for layout in layouts.kinds):
        bare = layouts.mapped(lambda layout: replace(layout, detail=layout.detail.array), ("count", "stride"))
        return arrays.ScatteredIndex(paths, file_bytes, bare, settings)
    return _Index(paths, file_bytes, layouts, settings)


def _describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    array = layout.detail.array
    names = tuple(_members(source))
    compression = "none" if array.stream.codec == "stored" else "zip"
    return Description(arrays.describe_array(array), compression, layout.key, names)


class _Index(Index):
    """The index of NPZ files. It checks a stored member's CRC-32 although the samples arrive in any order.

    A CRC is linear, so each sample contributes a term to its file's XOR sum. The sum is zero once all samples of a
    sound file have been read.
    """

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self._leads = self.column("detail.stored.lead")
        self._header_bytes = self.column("detail.stored.header_bytes")
        self._crcs = self.column("detail.stored.crc")
        self._lock = threading.Lock()
        files = len(paths) if self.verify and self.count_each != 1 else 0
        counter = np.min_scalar_type(self.count_each or self.counts.max())
        self._sums = np.zeros(files, np.uint32)
        self._seen = np.zeros(files, counter)

    def begin_epoch(self) -> None:
        self._sums[:] = 0
        self._seen[:] = 0

    def locate(self, samples: Ints) -> Ints:
        pieces = super().locate(samples)
        # A file's first sample is read with the headers before it, which hold the CRC and count towards it.
        leads = self._leads[samples[:, FILE]] * (samples[:, ROW] == 0)
        pieces[:, LEAD] = leads
        pieces[:, OFFSET] -= leads
        pieces[:, LENGTH] += leads
        return pieces

    def native_decoder(self) -> PieceDecoder | None:
        if not self.verify:
            return self.piece_decoder
        return ZipChecker(self._header_bytes, self._crcs) if self.count_each == 1 else None

    def decode(self, job: DecodeTask) -> None:
        super().decode(job)
        samples = job.samples
        pieces = job.pieces
        if self.stream_compressed:  # the inflater checks deflated members, which leaves only the stored ones
            stored = self._header_bytes[samples[:, FILE]] != 0
            samples = samples[stored]
            pieces = pieces[stored]
        if not self.verify or not len(samples):
            return
        files = samples[:, FILE]
        terms = np.empty(len(samples), np.uint32)
        checksum.member_terms(job.raw, samples, pieces, self.counts, self._header_bytes, self._crcs, terms)
        if self.count_each != 1:
            with self._lock:
                np.bitwise_xor.at(self._sums, files, terms)
                np.add.at(self._seen, files, self._seen.dtype.type(1))
                of_files = self._sums[files] * (self._seen[files] == self.counts[files])
            terms = np.where(self.counts[files] == 1, terms, of_files)  # A lone sample's check can be repeated.
        if terms.any():
            raise self._mismatch(int(files[terms != 0][0]))

    def end_epoch(self, cluster: Cluster) -> None:
        if cluster.size > 1 and len(self._sums):
            cluster.reduce(self._sums, "BXOR")
            cluster.reduce(self._seen, "SUM")
            for file in np.flatnonzero((self._sums != 0) & (self._seen == self.counts) & (self.counts > 1)):
                raise self._mismatch(int(file))

    def _mismatch(self, file: int) -> DlioError:
        layout = self.layout(file)
        reason = f"the {layout.stored_bytes} bytes of samples from there fail their CRC-32 checksum"
        return damaged(self.paths[file], layout.start, reason)


class _Writer(Writer):
    """Writes the samples as `x`, and a label of 0 for each as `y`."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._labels_header = arrays.header_of((recipe.num_samples_per_file,), np.dtype("<i8"))
        self._labels_bytes = 8 * recipe.num_samples_per_file

    def _labels(self) -> Iterator[bytes]:
        yield self._labels_header
        for done in range(0, self._labels_bytes, BLOCK_BYTES):
            yield bytes(min(BLOCK_BYTES, self._labels_bytes - done))

    def _write_member(
        self, sink: Sink, name: str, offset: int, blocks: Iterable[Bytes | bytes], pool: Executor | None
    ) -> zips.Member:
        if self.recipe.compression == "none":
            return zips.write_stored(sink, f"{name}.npy", offset, blocks)
        return zips.write_deflated(sink, f"{name}.npy", offset, blocks, self.recipe.compression_level, pool)

    def _array(self, file: int, rows: range) -> Iterator[Bytes | bytes]:
        return chain([arrays.generated_header(self.recipe, file)], self.blocks(file, rows))

    def _write_whole(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> None:
        members = [self._write_member(sink, "x", 0, self._array(file, rows), pool)]
        members.append(self._write_member(sink, "y", members[-1].end, self._labels(), pool))
        for name, extra in self.extras.items():
            members.append(extra._write_member(sink, name, members[-1].end, extra._array(file, rows), pool))
        zips.write_directory(sink, members)

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        if not self.splits:
            self._write_whole(sink, file, rows, pool)
            return 0
        header = arrays.generated_header(self.recipe, file)
        size = self.recipe.size_in(file)
        crc = 0
        sink.seek(zips.Member("x.npy", 0).start + len(header) + rows.start * size)
        for block in self.blocks(file, rows):
            crc = checksum.crc32(block, crc)
            sink.write(block)
        return checksum.crc32_term(crc, (self.recipe.num_samples_per_file - rows.stop) * size)

    def finish(self, sink: Sink, file: int, terms: int) -> None:
        if not self.splits:
            return
        header = arrays.generated_header(self.recipe, file)
        data_bytes = self.recipe.num_samples_per_file * self.recipe.size_in(file)
        crc = terms ^ checksum.crc32_term(checksum.crc32(header), data_bytes)
        samples = zips.Member("x.npy", 0, len(header) + data_bytes, crc)
        crc = checksum.crc32_of_zeros(checksum.crc32(self._labels_header), self._labels_bytes)
        labels = zips.Member("y.npy", samples.end, len(self._labels_header) + self._labels_bytes, crc)
        sink.write_at(samples.start, header)
        sink.write_at(labels.start, self._labels_header)  # the labels are never written, and so read as zeros
        zips.write_directory(sink, [samples, labels])


FORMAT = Format("NPZ", "indexed", ("zip",), _scan, _index, _Writer, _describe)
