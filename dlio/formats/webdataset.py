"""WebDataset: tar files in which the neighbouring members `NAME.*` are one sample.

All of a sample's members are read with their headers, as WebDataset's own loaders do. One member is delivered.
"""

import tarfile
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from dlio._native.columns import AT, FILE, LEAD, LENGTH, OFFSET, ROW, Bytes, Ints
from dlio._native.containers import TarChecker
from dlio._native.paths import Paths
from dlio.errors import AmbiguousArrayError, CorruptDataError, UsageError
from dlio.formats import codecs, tar_samples
from dlio.formats.base import BLOCK_BYTES, DecodeTask, FileLayout, Index, Layouts, examples
from dlio.formats.format import Description, Format
from dlio.formats.recipe import Recipe
from dlio.formats.tar_members import BLOCK, members_of, padded
from dlio.formats.tar_samples import MOST_LISTED, Group
from dlio.formats.tar_splits import of_wanted_split
from dlio.formats.writer import Writer
from dlio.storage.metered_file import MeteredFile
from dlio.storage.sink import Sink
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.loader_settings import LoaderSettings

_DATA = "bin"
_LABEL = "cls"
_ARCHIVES = ("tar", "tgz", "tar.gz", "zip")
_INTEGERS = {"cls", "cls2", "class", "count", "index", "inx", "id"}  # WebDataset's own decoder makes integers of these.
_DIGITS = 16  # in the name of a generated member
_INTEGER = np.dtype(np.int64)
_ABSENT = 0  # the lead of a member that a sample lacks


class _Lacking(NamedTuple):
    """The samples of a file that lack the chosen member, or have a link in its place."""

    samples: int
    name: str  # of the first
    extensions: tuple[str, ...]  # that the first has
    is_link: bool


class _DeliveredMember(NamedTuple):
    """The member of each sample that is delivered. It is the `detail` of a file's layout.

    `leads` says how far into each sample the member's data lies. It and `sizes` have one entry if all are equal.
    """

    keys: tuple[str, ...]  # all extensions in the file
    leads: Ints
    sizes: Ints
    lacking: _Lacking | None = None
    are_integers: bool = False  # whether each is a class or the like, as the text of an integer


def _collapsed(values: Ints) -> Ints:
    """Return a copy of the values, or only the first if all are equal."""
    return values[:1].copy() if values.min() == values.max() else values.copy()


def _stride(recipe: Recipe, size: int) -> int:
    return BLOCK + padded(size) + (2 * BLOCK if recipe.tar_labels else 0)


def _place_samples(layout: FileLayout, samples: list[Group], chosen: tuple[str, ...]) -> None:
    """Set where the samples lie, and the chosen member within each."""
    rows = []
    for sample in samples:
        start = next(iter(sample.members.values())).start
        member = sample.member(chosen)
        rows.append((start, member.data - start, member.size) if member and not member.is_link else (start, _ABSENT, 0))
    starts, leads, sizes = np.array(rows, np.int64).T
    layout.place(np.append(starts, max(member.end for member in samples[-1].members.values())))
    layout.record_bytes = float(sizes.mean())
    members = filter(None, (sample.member(chosen) for sample in samples))
    are_integers = _INTEGERS.issuperset(chosen) and all(member.is_integer for member in members)
    lacking = None
    if len(absent := np.flatnonzero(leads == _ABSENT)):
        first = samples[absent[0]]
        lacking = _Lacking(len(absent), first.name, tuple(first.members)[:MOST_LISTED], bool(first.member(chosen)))
    extensions = tar_samples.extensions_in(samples)[: 10 * MOST_LISTED]
    layout.detail = _DeliveredMember(extensions, _collapsed(leads), _collapsed(sizes), lacking, are_integers)


def _scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    head = source.read_at(0, BLOCK).tobytes()
    key = keys.first_key
    stream = None if head[257:262] == b"ustar" else codecs.sniff(head)
    if recipe and key in (None, _DATA):
        size = recipe.size_in(source.file)
        layout = FileLayout(
            recipe.num_samples_per_file, 0, _stride(recipe, size), record_bytes=size, stream=stream, key=_DATA
        )
        layout.dtype = recipe.dtype
        layout.shape = recipe.record_dims or (-1,)
        layout.detail = _DeliveredMember(
            (_DATA, _LABEL) if recipe.tar_labels else (_DATA,), np.array([BLOCK]), np.array([size])
        )
        return layout
    members = list(members_of(source, stream))
    wanted = tar_samples.alternatives(key) if key else ()
    groups = tar_samples.group_members(source.path, members, wanted)
    if not groups:
        return FileLayout(0, passed_over_bytes=source.size if members else 0)
    chosen = wanted or tar_samples.choose_extensions(source.path, groups)
    samples = tar_samples.without_strays(groups, chosen, by_user=bool(wanted))
    if not wanted and chosen[0] in _ARCHIVES:
        raise AmbiguousArrayError(
            f"{source.path} holds archives, such as {samples[0].name}.{chosen[0]}. Unpack it, or set "
            f"dataset.key={chosen[0]} to read each archive as one sample.",
            chosen,
        )
    layout = FileLayout(0, stream=stream, key=";".join(chosen))
    layout.holds = () if wanted else (f"its samples in {tar_samples.kind_of(chosen[0])}",)
    if len(samples) < len(groups):
        layout.notes = ("Some tar members, such as lists or labels, lie beside no sample, and are left out.",)
    if of_split := of_wanted_split(source.path, samples, keys):
        split, samples = of_split
        layout.has_splits = True
        layout.notes += (f"Folders within the tar files mark splits, and only {split} is read.",)
    _place_samples(layout, samples, chosen)
    # What lies between samples is read with them, and so is all of a compressed file or of a file with one sample.
    if not stream and layout.count > 1:
        read = range(layout.start, layout.start + layout.stored_bytes)
        layout.passed_over_bytes = sum(member.size for member in members if member.start not in read)
    return layout


def _describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    codec = layout.stream.codec if layout.stream else "none"
    return Description("tar members; a sample is those of one name", codec, layout.key, layout.detail.keys)


def _listed(extensions: tuple[str, ...]) -> str:
    return ", ".join(extension or "one without an extension" for extension in extensions[:MOST_LISTED])


def _check_members(paths: Paths, layouts: Layouts, *, skips: bool) -> None:
    """Refuse files whose samples are of different kinds or, unless such are to be skipped, lack the chosen member."""
    kinds = examples(layouts, lambda layout: layout.holds or None)
    if len(kinds) > 1:
        first, second = kinds.values()
        raise UsageError(
            f"{paths[first]} has its samples in .{layouts[first].key}, and {paths[second]} in .{layouts[second].key}. "
            f"Set dataset.key to what all samples have, or to alternatives, as in "
            f"'{layouts[first].key};{layouts[second].key}'."
        )
    if not any(layout.count and layout.detail.lacking for layout in layouts.kinds):
        return
    file, layout = next((file, layout) for file, layout in enumerate(layouts) if layout.count and layout.detail.lacking)
    lacking: _Lacking = layout.detail.lacking
    names = layout.detail.keys
    never_found = all(x.detail.lacking and x.detail.lacking.samples == x.count for x in layouts if x.count)
    if lacking.is_link and (never_found or not skips):
        raise UsageError(
            f"{paths[file]} holds a link in place of the data of {lacking.name}. Pack it with --dereference "
            "--hard-dereference, or set reader.on_error=skip to pass over such samples."
        )
    if never_found:
        raise AmbiguousArrayError(
            f"the samples of {paths[file]} have no member .{layout.key}. Set dataset.key to one of: {_listed(names)}.",
            names,
        )
    if not skips:
        either = f"{layout.key};{min(lacking.extensions, key=tar_samples.is_annotation)}"
        raise AmbiguousArrayError(
            f"{paths[file]} has no member .{layout.key} in {lacking.samples:,} of its {layout.count:,} samples, "
            f"such as {lacking.name}, which has {_listed(lacking.extensions)}. Set dataset.key to what all samples "
            f"have, or to alternatives, as in '{either}'; or set reader.on_error=skip to pass over those samples.",
            (either, *names),
        )


class _Index(Index):
    """The index of tar files. A piece covers all members of a sample, and decoding points at the delivered one."""

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        _check_members(paths, layouts, skips=settings.reader.on_error == "skip")
        super().__init__(paths, file_bytes, layouts, settings)
        lacked = next((layout.key for layout in layouts.kinds if layout.count and layout.detail.lacking), None)
        self.piece_decoder = TarChecker(f"the sample there has no member .{lacked}", self.verify)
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

    def _first_difference(self, job: DecodeTask, recipe: Recipe) -> tuple[int, int, int, int] | None:
        pieces = job.pieces.copy()
        pieces[:, LENGTH] = pieces[:, LEAD] + job.samples[:, LENGTH]
        return super()._first_difference(job._replace(pieces=pieces), recipe)


class _IntegerIndex(_Index):
    """Delivers the text of an integer as one int64."""

    copies = True

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        def typed(layout: FileLayout) -> FileLayout:
            return replace(layout, dtype=_INTEGER, shape=(), decoded_bytes=_INTEGER.itemsize)

        unchanged = ("count", "start", "stride", "bounds", "detail.leads", "detail.sizes")
        super().__init__(paths, file_bytes, layouts.mapped(typed, unchanged), settings)

    def locate(self, samples: Ints) -> Ints:
        pieces = super().locate(samples)
        samples[:, LENGTH] = _INTEGER.itemsize
        return pieces

    def decode(self, job: DecodeTask) -> None:
        texts = job.samples.copy()
        super().locate(texts)
        self.piece_decoder.decode(texts, job.pieces, job.raw, job.raw)
        raw = job.raw.data
        values: list[int] = []
        try:
            values.extend(int(raw[at : at + length]) for at, length in texts[:, [AT, LENGTH]].tolist())
            data = np.array(values, _INTEGER).view(np.uint8).reshape(len(values), -1)
        except (ValueError, OverflowError):
            piece = min(len(values), len(texts) - 1)
            raise CorruptDataError(int(job.pieces[piece, OFFSET]), "the sample there has no integer", piece) from None
        job.out[job.samples[:, AT, None] + np.arange(_INTEGER.itemsize)] = data


def _index(paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> Index:
    are_integers = examples(layouts, lambda layout: layout.detail.are_integers).keys() == {True}
    return (_IntegerIndex if are_integers else _Index)(paths, file_bytes, layouts, settings)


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
    """Writes each sample as `<id>.bin`, with a label of 0 in `<id>.cls` if the recipe has labels."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.suffix = ".tar" + codecs.SUFFIXES[recipe.compression]

    def file_bytes(self, record_bytes: float) -> float:
        size = round(record_bytes)
        each = size + 64 if self.stream_compressed else _stride(self.recipe, size)
        return self.recipe.num_samples_per_file * each + 2 * BLOCK

    def blocks(self, file: int, rows: range) -> Iterator[Bytes]:
        size = self.recipe.size_in(file)
        first = file * self.recipe.num_samples_per_file
        large = size > BLOCK_BYTES
        stride = _stride(self.recipe, size)
        step = max(1, BLOCK_BYTES // stride)
        for start in range(rows.start, rows.stop, step):
            part = range(start, min(start + step, rows.stop))
            ids = np.arange(first + part.start, first + part.stop)
            # A large sample is yielded in blocks of its own, between the headers that this block holds.
            block = np.zeros((len(part), stride - size if large else stride), np.uint8)
            block[:, :BLOCK] = _headers(ids, _DATA, size)
            if self.recipe.tar_labels:
                block[:, -2 * BLOCK : -BLOCK] = _headers(ids, _LABEL, 1)
                block[:, -BLOCK] = ord("0")
            data = super().blocks(file, part)
            if large:
                yield from chain((block[0, :BLOCK],), data, (block[0, BLOCK:],))
            else:
                block[:, BLOCK : BLOCK + size] = next(data).reshape(len(part), size)
                yield block.reshape(-1)
        if rows.stop == self.recipe.num_samples_per_file:
            yield np.zeros(2 * BLOCK, np.uint8)

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        recipe = self.recipe
        if self.stream_compressed:
            codecs.write_compressed(sink, self.blocks(file, rows), recipe.compression, recipe.compression_level, pool)
            return 0
        sink.seek(rows.start * _stride(recipe, recipe.size_in(file)))
        for block in self.blocks(file, rows):
            sink.write(block)
        return 0


FORMAT = Format("WebDataset", "stream", ("gzip", "zstd"), _scan, _index, _Writer, _describe, keys_share_pieces=True)
