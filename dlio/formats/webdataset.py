"""WebDataset: tar files in which the neighbouring members `NAME.*` are one sample.

All of a sample's members are read with their headers, as WebDataset's own loaders do. One member is delivered.
"""

import re
import tarfile
from collections.abc import Iterator
from concurrent.futures import Executor
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np

from dlio._native.columns import AT, FILE, LEAD, LENGTH, ROW, Bytes, Ints
from dlio._native.containers import check_tar_headers
from dlio._native.paths import Paths
from dlio.errors import AmbiguousArrayError, DlioError, UsageError, damaged
from dlio.formats import codecs
from dlio.formats.base import BLOCK_BYTES, DecodeTask, FileLayout, Index, Layouts
from dlio.formats.choosing import USUAL_KEYS
from dlio.formats.format import Description, Format
from dlio.formats.recipe import Recipe
from dlio.formats.writer import Writer
from dlio.storage.metered_file import MeteredFile
from dlio.storage.sink import Sink
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.loader_settings import LoaderSettings

_BLOCK = tarfile.BLOCKSIZE
_DATA = "bin"
_LABEL = "cls"
_USUAL = (*USUAL_KEYS, "jpg", "jpeg", "png", "webp", "npy", _DATA, "flac", "wav", "mp4")
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_METADATA = re.compile(r"__[^/]*__($|/)")
_AHEAD_BYTES = 8 << 10  # read ahead this far, which covers a header and the small members after it
_LARGEST_HEADER_BYTES = 1 << 20
_DIGITS = 16  # in the name of a generated member


class _Member(NamedTuple):
    """A regular file in a tar archive."""

    sample: str
    extension: str
    start: int  # the offset of its headers
    data: int  # the offset of its data
    size: int


class _DeliveredMember(NamedTuple):
    """The member of each sample that is delivered. It is the `detail` of a file's layout.

    `leads` says how far into each sample the member's data lies. It and `sizes` have one entry if all are equal.
    """

    key: str
    keys: tuple[str, ...]
    leads: Ints
    sizes: Ints


def _padded(size: int) -> int:
    return size + -size % _BLOCK


class _ForwardReader:
    """A buffered file object for tarfile. It only moves forward, because compressed data cannot be read backwards."""

    def __init__(self, source: MeteredFile, stream: codecs.CompressedRange | None) -> None:
        self.data = codecs.Inflated(source, stream) if stream else source
        self._position = 0
        self._buffered_at = 0
        self._buffered = b""

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int) -> None:
        self._position = offset

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LARGEST_HEADER_BYTES or self._position < self._buffered_at:
            raise tarfile.ReadError("a header has an impossible size")
        if self._position + size > self._buffered_at + len(self._buffered):
            self._buffered_at = self._position
            self._buffered = self.data.read_at(self._position, size + _AHEAD_BYTES).tobytes()
        data = self._buffered[self._position - self._buffered_at : self._position - self._buffered_at + size]
        self._position += len(data)
        return data


def _members(source: MeteredFile, stream: codecs.CompressedRange | None) -> Iterator[_Member]:
    file: Any = _ForwardReader(source, stream)
    at = 0
    try:
        archive: Any = tarfile.TarFile(fileobj=file, encoding="utf-8")
        while member := archive.next():
            archive.members.clear()  # tarfile would otherwise keep every member in memory
            at = archive.offset
            if member.issparse() or member.size < 0:
                raise UsageError(f"{source.path} holds {member.name} as a sparse file. Pack it without --sparse.")
            if member.isreg() and not _METADATA.match(member.name) and (name := _NAME.fullmatch(member.name)):
                yield _Member(name[1], name[2].lower(), member.offset, member.offset_data, member.size)
        file.seek(at)  # tarfile treats a broken header as the end, so check for the real end marker
        if file.read(_BLOCK) != bytes(_BLOCK):
            raise tarfile.ReadError("there is neither a sound header nor the mark of the end")
    except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
        offset = min(at, file.data.size)
        raise damaged(source.path, offset, f"as a tar file: {error}", decompressed=bool(stream)) from None


def _choose_extension(path: str, names: tuple[str, ...], wanted: str | None) -> str:
    for name in _USUAL if wanted is None else (wanted.lstrip(".").lower(),):
        if name in names:
            return name
    if wanted is None and len(names) == 1:
        return names[0]
    problem = "several members" if wanted is None else f"no member .{wanted}"
    raise AmbiguousArrayError(
        f"the samples of {path} have {problem}. Set dataset.key to one of: {', '.join(names[:20])}.", names
    )


def _collapsed(values: Ints) -> Ints:
    """Return a copy of the values, or only the first if all are equal."""
    return values[:1].copy() if values.min() == values.max() else values.copy()


def _stride(size: int) -> int:
    return _padded(size) + 3 * _BLOCK


def _scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    head = source.read_at(0, _BLOCK).tobytes()
    key = keys.first_key
    stream = None if head[257:262] == b"ustar" else codecs.sniff(head)
    if recipe and key in (None, _DATA):
        size = recipe.size_in(source.file)
        layout = FileLayout(recipe.num_samples_per_file, 0, _stride(size), record_bytes=size, stream=stream)
        layout.dtype = recipe.dtype
        layout.shape = recipe.record_dims or (-1,)
        layout.detail = _DeliveredMember(_DATA, (_DATA, _LABEL), np.array([_BLOCK]), np.array([size]))
        return layout
    rows: dict[str, list[tuple[int, int, int]]] = {}  # by extension
    samples = 0
    end = 0
    for _, members in groupby(_members(source, stream), lambda member: member.sample):
        first = next(members)
        seen = set[str]()
        for member in chain((first,), members):
            if member.extension in seen:
                raise DlioError(f"{source.path} holds {member.sample}.{member.extension} twice. Pack it again.")
            seen.add(member.extension)
            rows.setdefault(member.extension, []).append((first.start, member.data - first.start, member.size))
        samples += 1
        end = member.data + _padded(member.size)
    if not rows:
        return FileLayout(0)
    key = _choose_extension(source.path, tuple(rows), key)
    starts, leads, sizes = np.array(rows[key], np.int64).T
    layout = FileLayout(0, record_bytes=float(sizes.mean()), stream=stream, holds=(f"its samples in .{key}",))
    layout.place(np.append(starts, end))
    layout.detail = _DeliveredMember(key, tuple(rows), _collapsed(leads), _collapsed(sizes))
    if samples > layout.count:
        layout.notes = (f"Some samples of the tar files have no member .{key}, and are left out.",)
    return layout


def _describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    codec = layout.stream.codec if layout.stream else "none"
    return Description("tar members; a sample is those of one name", codec, layout.detail.key, layout.detail.keys)


class _Index(Index):
    """The index of tar files. A piece covers all members of a sample, and decoding points at the delivered one."""

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self._leads = self._joined("leads")
        self._sizes = self._joined("sizes")

    def _joined(self, name: str) -> tuple[Ints, Ints, Ints]:
        """Return how to look up an array of the layouts' `detail`, as (values, each file's start, each file's step).

        The step is 0 for a file whose samples share one value.
        """
        steps = self.column(lambda layout: layout.count and len(getattr(layout.detail, name)) > 1)
        return self.layouts.words, self.column(f"detail.{name}"), steps

    def sample_sizes(self, layout: FileLayout) -> Ints:
        sizes: Ints = layout.detail.sizes
        return sizes

    def locate(self, samples: Ints) -> Ints:
        pieces = super().locate(samples)
        files = samples[:, FILE]
        rows = samples[:, ROW]
        for target, (values, firsts, steps) in ((pieces[:, LEAD], self._leads), (samples[:, LENGTH], self._sizes)):
            target[:] = values[firsts[files] + steps[files] * rows]
        return pieces

    def decode(self, job: DecodeTask) -> None:
        if self.verify:
            check_tar_headers(job.raw, job.pieces)
        job.samples[:, AT] = job.pieces[:, AT] + job.pieces[:, LEAD]

    def _first_difference(self, job: DecodeTask, recipe: Recipe) -> tuple[int, int, int, int] | None:
        pieces = job.pieces.copy()
        pieces[:, LENGTH] = pieces[:, LEAD] + job.samples[:, LENGTH]
        return super()._first_difference(job._replace(pieces=pieces), recipe)


def _headers(ids: Ints, extension: str, size: int) -> Bytes:
    """Return a header for each sample. They differ only in the digits of their names, and so in their checksums."""
    member = tarfile.TarInfo(f"{0:0{_DIGITS}}.{extension}")
    member.size = size
    template = member.tobuf(tarfile.GNU_FORMAT)  # GNU headers allow sizes beyond 8 GiB
    headers = np.tile(np.frombuffer(template, np.uint8), (len(ids), 1))
    digits = ids[:, None] // 10 ** np.arange(_DIGITS - 1, -1, -1) % 10
    checksums = int(template[148:154], 8) + digits.sum(axis=1, keepdims=True)
    headers[:, :_DIGITS] = digits + ord("0")
    headers[:, 148:154] = (checksums >> np.arange(15, -1, -3)) % 8 + ord("0")
    return headers


class _Writer(Writer):
    """Writes each sample as `<id>.bin`, with a label of 0 in `<id>.cls`."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.suffix = ".tar" if recipe.compression == "none" else ".tar.gz"

    def file_bytes(self, record_bytes: float) -> float:
        size = round(record_bytes)
        return self.recipe.num_samples_per_file * (size + 64 if self.stream_compressed else _stride(size)) + 2 * _BLOCK

    def blocks(self, file: int, rows: range) -> Iterator[Bytes]:
        size = self.recipe.size_in(file)
        first = file * self.recipe.num_samples_per_file
        large = size > BLOCK_BYTES
        step = max(1, BLOCK_BYTES // _stride(size))
        for start in range(rows.start, rows.stop, step):
            part = range(start, min(start + step, rows.stop))
            ids = np.arange(first + part.start, first + part.stop)
            # A large sample is yielded in blocks of its own, between the headers that this block holds.
            block = np.zeros((len(part), _stride(size) - size if large else _stride(size)), np.uint8)
            block[:, :_BLOCK] = _headers(ids, _DATA, size)
            block[:, -2 * _BLOCK : -_BLOCK] = _headers(ids, _LABEL, 1)
            block[:, -_BLOCK] = ord("0")
            data = super().blocks(file, part)
            if large:
                yield from chain((block[0, :_BLOCK],), data, (block[0, _BLOCK:],))
            else:
                block[:, _BLOCK : _BLOCK + size] = next(data).reshape(len(part), size)
                yield block.reshape(-1)
        if rows.stop == self.recipe.num_samples_per_file:
            yield np.zeros(2 * _BLOCK, np.uint8)

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        recipe = self.recipe
        if self.stream_compressed:
            codecs.write_compressed(sink, self.blocks(file, rows), recipe.compression, recipe.compression_level, pool)
            return 0
        sink.seek(rows.start * _stride(recipe.size_in(file)))
        for block in self.blocks(file, rows):
            sink.write(block)
        return 0


FORMAT = Format("WebDataset", "stream", ("gzip",), _scan, _Index, _Writer, _describe, keys_share_pieces=True)
