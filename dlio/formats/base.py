"""The layout of one file, and the index that finds any sample from the layouts of all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dlio._native.columns import AT, FILE, ID, LEAD, LENGTH, OFFSET, ROW, SAMPLE, Bytes, Ints, table
from dlio._native.decoding import PieceDecoder
from dlio._native.delta_encoding import DeltaEncoder
from dlio._native.paths import Paths
from dlio._native.ranges import even_pieces, samples_of
from dlio._native.rows import Rows
from dlio.cluster import Cluster
from dlio.errors import CorruptDataError, DlioError, damaged
from dlio.formats.codecs import CompressedRange
from dlio.formats.packed import DeltaBuffers, DeltaEncodedList
from dlio.formats.pairing import SeriesMember
from dlio.formats.recipe import Recipe
from dlio.storage.metered_file import MeteredFile
from dlio.workload.loader_settings import LoaderSettings

T = TypeVar("T")

BLOCK_BYTES = 1 << 20  # how much a scan reads, or a writer writes, at a time
WIDEST_GAP_BYTES = 8 << 10  # `stream` reads through a gap between samples, such as a node of HDF5's index.


@dataclass(slots=True)
class FileLayout:
    """Where the samples of one file lie. In a file that is compressed whole, offsets are into the decompressed data."""

    count: int
    # Samples of one size are given by `start` and `stride`: sample i lies at start + i * stride.
    start: int = 0
    stride: int = 0
    bounds: Ints | None = None  # for samples of varying size: sample i lies from bounds[i] to bounds[i + 1]
    record_bytes: float = 0  # a sample's mean size, as dataset.record_length_bytes means it
    decoded_bytes: int = 0  # a sample's size where decoding copies it to another buffer
    dtype: np.dtype[Any] = field(default_factory=lambda: np.dtype(np.uint8))
    shape: tuple[int, ...] = (-1,)
    stream: CompressedRange | None = None
    # Whether all files generated from this recipe share this layout, if their samples have one size.
    repeats: bool = True
    scattered: bool = False  # whether the samples are not the rows of a C-order array, so that it is read whole
    last_axis: bool = False  # whether the samples lie on the array's last axis, as DLIO writes them
    # Phrases that say what the samples are, such as "the array x". Files that disagree in one get a warning.
    # An empty phrase agrees with any other.
    holds: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # warnings for the user about this file
    key: str | None = None  # the array, column or member that the samples are in, where the format names them
    linked_files: tuple[str, ...] = ()  # other files that hold this one's data. They follow the listed ones in `paths`.
    damage: str = ""  # why the file could not be indexed, if `reader.on_error=skip` has passed over all of it
    has_splits: bool = False  # whether the file itself marks splits, of which the samples are one. A note says so.
    passed_over_bytes: int = 0  # of the arrays, columns or members that no epoch reads
    detail: Any = None  # whatever else the format's own index needs

    @property
    def traits(self) -> tuple[bool, bool, bool, tuple[str, ...]]:
        """Layouts that differ in these are different `kinds` in a list, so a look at the kinds finds every note."""
        return self.count > 0, bool(self.linked_files), bool(self.damage), self.notes

    def place(self, bounds: Ints) -> None:
        """Set the count and the positions of the samples from their bounds. Evenly spaced bounds become a stride."""
        lengths = np.diff(bounds)
        self.count = len(lengths)
        self.start = int(bounds[0])
        if self.count and lengths.min() != lengths.max():
            self.bounds = bounds
        elif self.count:
            self.stride = int(lengths[0])

    @property
    def stored_bytes(self) -> int:
        return self.count * self.stride if self.bounds is None else int(self.bounds[-1]) - self.start

    def lengths(self) -> Ints:
        """Return the bytes that each sample takes, or one number for all."""
        return np.array([self.stride]) if self.bounds is None else np.diff(self.bounds)


Layouts = DeltaEncodedList[FileLayout]


def packed(layouts: Iterable[FileLayout]) -> Layouts:
    """Return the layouts as a delta-encoded list."""
    encoder = DeltaEncoder()
    for layout in layouts:
        encoder.add(layout, layout.traits)
    return DeltaEncodedList(DeltaBuffers.of(encoder))


class DecodeTask(NamedTuple):
    """Samples whose pieces have been read into `raw`. Decoding leaves them in `out`, which may be the same."""

    samples: Ints
    pieces: Ints
    raw: Bytes
    out: Bytes


@dataclass(frozen=True)
class Field:
    """A further key of each sample."""

    name: str
    index: "Index"
    shares_pieces: bool  # whether its bytes come with those of the first key, and need no request of their own


class Index:
    """Finds any sample of a dataset. This base class suits formats whose sample is one range that needs no decoding.

    `layouts` has one entry for each file, or a single entry that applies to all files. Every rank must construct the
    index, because the ranks of a host share its columns through collective calls.
    """

    copies = False  # whether `decode` writes to a second buffer; `locate` must then set each sample's LENGTH
    # Whether `read_by_library` does the reading. Offsets then count through the samples as if they lay end to end.
    by_library = False
    decodes_images = False  # whether the index itself does what `dataset.decode_images` asks for
    samples_per_chunk = 1  # neighbouring samples that are stored as one, as in a compressed chunk or a row group
    one_a_file = False  # whether a file is one sample, whatever dataset.num_samples_per_file says
    read_share = 1.0  # the fraction of the files' bytes that an epoch reads
    shapes_vary = False  # whether one file's samples may have several shapes, which `shape_of` then gives
    one_range = True  # whether the layout's start and stride, or its bounds, give a sample's place in the file
    has_gaps = False  # whether other bytes may lie among the pieces of samples, as an index of chunks does
    piece_decoder = PieceDecoder()  # what `decode` does, unless a subclass replaces that

    def __init__(
        self, paths: Paths, file_bytes: Ints, layouts: Layouts | list[FileLayout], settings: LoaderSettings
    ) -> None:
        self.paths = paths
        self.file_bytes = file_bytes
        self.listed_files = len(paths)  # Any later ones are the `linked_files` of these.
        self.layouts = packed(layouts) if isinstance(layouts, list) else layouts
        self.class_names: Sequence[str] = ()  # the folders of classes in the training split, if it has any
        self.fields: tuple[Field, ...] = ()  # where `dataset.key` is a list, of which this index has the first
        self.verify = settings.reader.verify != "none"
        # In a file that is compressed whole, requests are ranges of the decompressed data.
        self.stream_compressed = any(layout.stream for layout in self.layouts.kinds)
        counts = self.layouts.column("count")
        self.counts = np.broadcast_to(counts, len(paths))
        self.count_each = int(counts[0]) if len(counts) == 1 else None
        self.samples = int(counts[0]) * len(paths)
        if self.count_each is None:
            self._first_ids: Ints = self.layouts.derived(lambda: running_total(counts))
            self.samples = int(self._first_ids[-1])
        uneven = {layout.bounds is not None for layout in self.layouts.kinds if layout.count and self.one_range}
        self._first_bounds = self.column("bounds", -1) if True in uneven else None
        self._all_uneven = uneven == {True}
        if False in uneven:
            self._starts = self.column("start")
            self._strides = self.column("stride")

    def key_indexes(self) -> list["Index"]:
        """Return the index of every key."""
        return [self, *(field.index for field in self.fields)]

    def read_apart(self) -> list["Index"]:
        """Return the index of every key that makes requests of its own."""
        return [self, *(field.index for field in self.fields if not field.shares_pieces)]

    def own_bytes_of_all_keys(self) -> float:
        """Return the bytes that the mean sample takes on the storage, with its further keys."""
        apart = [field.index for field in self.fields if not field.shares_pieces or self.count_each == 1]
        own = self.own_bytes() + sum(index.own_bytes() for index in apart)
        return min(own, int(self.file_bytes.sum()) / self.samples) if apart else own

    def skipped_files(self) -> list[str]:
        """Return what is wrong with each file that could not be indexed."""
        has_any = any(layout.damage for layout in self.layouts.kinds)
        return [layout.damage for layout in self.layouts if layout.damage] if has_any else []

    def column(self, value: str | Callable[[FileLayout], int], missing: int = 0) -> Ints:
        """Return `layouts.column` with one number for each file. Equal numbers are broadcast, and take no memory."""
        return np.broadcast_to(self.layouts.column(value, missing), len(self.paths))

    def total(self, value: Callable[[FileLayout], float]) -> float:
        """Return the sum of a value over all files."""
        return sum(map(value, self.layouts)) * (len(self.paths) // len(self.layouts))

    def layout(self, file: int) -> FileLayout:
        return self.layouts[file % len(self.layouts)]

    def shape_of(self, file: int, row: int) -> tuple[int, ...]:
        """Return the shape of one sample. An axis of -1 follows from its length."""
        return self.layout(file).shape

    def series(self) -> Iterator[tuple[str, list[SeriesMember]]]:
        """Yield each place in which the samples come from a series of arrays, with those arrays in their order."""
        return iter(())

    def stored_bytes(self) -> float:
        """Return the bytes that are read, or decompressed, for the mean sample."""
        if self.count_each == 1 and not self.stream_compressed and not self.by_library:
            return float(self.file_bytes.mean())
        return self.total(lambda layout: layout.stored_bytes) / self.samples

    def own_bytes(self) -> float:
        """Return the bytes that the mean sample takes on the storage."""
        if self.stream_compressed:
            return int(self.file_bytes.sum()) / self.samples
        return self.total(lambda layout: layout.stored_bytes) / self.samples

    def decoded_bytes(self) -> float:
        """Return the bytes that the mean sample takes in the second buffer."""
        return self.total(lambda layout: layout.count * layout.decoded_bytes) / self.samples if self.copies else 0

    def sample_sizes(self, layout: FileLayout) -> Ints:
        """Return the size of each sample of a layout without the format's framing, or one size if all are equal."""
        deviations = layout.lengths() - layout.stored_bytes / layout.count
        sizes: Ints = np.rint(deviations + layout.record_bytes).astype(np.int64)
        return sizes.clip(0)

    def first_ids(self, files: Ints) -> Ints:
        """Return the id of the first sample of each file."""
        return self._first_ids[files] if self.count_each is None else files * self.count_each

    def find(self, ids: Ints) -> Ints:
        """Return the table of these samples, with the file and row of each."""
        if self.count_each is not None:
            return samples_of(ids, self.count_each)
        samples = table(len(ids))
        samples[:, ID] = ids
        files = np.searchsorted(self._first_ids, ids, "right") - 1
        samples[:, FILE] = files
        samples[:, ROW] = ids - self._first_ids[files]
        return samples

    def locate(self, samples: Ints) -> Ints:
        """Return the table of pieces that these samples need, in their order."""
        if self._first_bounds is None:
            return even_pieces(samples, self._starts, self._strides)
        places = self._first_bounds[samples[:, FILE]]
        uneven: Any = slice(None)
        if self._all_uneven:
            pieces = table(len(samples))
            pieces[:, FILE] = samples[:, FILE]
            pieces[:, SAMPLE] = np.arange(len(samples))
        else:
            pieces = even_pieces(samples, self._starts, self._strides)
            uneven = np.flatnonzero(places >= 0)
        places = (places + samples[:, ROW])[uneven]
        offsets = self.layouts.words[places]
        pieces[uneven, OFFSET] = offsets
        pieces[uneven, LENGTH] = self.layouts.words[places + 1] - offsets
        return pieces

    def read_by_library(self, requests: Ints, buffer: Bytes, source: Callable[[int, int], MeteredFile]) -> None:
        """Fill `buffer` with the whole samples that `requests` ask for. `source` opens a file by number and size."""
        raise NotImplementedError

    def decode(self, job: DecodeTask) -> None:
        """Check the samples, and leave their AT and LENGTH pointing at their data. Many threads call this at once."""
        self.piece_decoder.decode(*job)

    def native_decoder(self) -> PieceDecoder | None:
        """Return a kernel that does all the work of `decode` for sound samples, or None if the format has none."""
        return self.piece_decoder if type(self).decode is Index.decode else None

    def decode_generated(self, job: DecodeTask, recipe: Recipe) -> None:
        """Compare the samples with the generated bytes, and then decode them.

        The comparison comes first because it can name the wrong byte, which a failed checksum cannot.
        """
        if found := self._first_difference(job, recipe):
            piece, within, *values = found
            sample = job.samples[piece]
            offset = int(job.pieces[piece, OFFSET]) + within
            reason = f"the byte there, in its sample {sample[ROW]}, {differs(*values)}"
            raise CorruptDataError(offset, reason, piece)
        self.decode(job)

    def _first_difference(self, job: DecodeTask, recipe: Recipe) -> tuple[int, int, int, int] | None:
        """Return the first wrong byte as (piece, offset in the piece, value found, value generated), or None."""
        data = job.samples.copy()
        leads = job.pieces[:, LEAD]
        data[:, AT] = job.pieces[:, AT] + leads
        data[:, LENGTH] = job.pieces[:, LENGTH] - leads
        found = recipe.content.compare(job.raw, data)
        return found and (found[0], found[1] + int(leads[found[0]]), found[2], found[3])

    def begin_epoch(self) -> None:
        """Forget the checks that an earlier epoch left unfinished."""

    def end_epoch(self, cluster: Cluster) -> None:
        """Finish the checks that need what other ranks read. Every rank calls this."""

    def blame(self, job: DecodeTask, damage: CorruptDataError) -> DlioError:
        """Return the error that names the file in which `decode` found damage."""
        file = int(job.pieces[damage.piece, FILE])
        return damaged(self.paths[file], damage.offset, damage.reason, decompressed=bool(self.layout(file).stream))


class OffsetIndex(Index):
    """An index for samples that may have gaps between them.

    A layout's `detail`, where it is set, holds the offset of each sample, and its bounds then give only the lengths.
    """

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self._first_offsets = self.column("detail", -1)

    def locate(self, samples: Ints) -> Ints:
        pieces = super().locate(samples)
        places = self._first_offsets[samples[:, FILE]]
        with_offsets = np.flatnonzero(places >= 0)
        pieces[with_offsets, OFFSET] = self.layouts.words[places[with_offsets] + samples[with_offsets, ROW]]
        return pieces


class GroupTask(NamedTuple):
    """Neighbouring groups, whose `requests` have been read into `raw`, perhaps with gaps between them."""

    groups: range
    requests: Ints
    raw: Bytes
    take: Callable[[int], Bytes]  # It gives a buffer of so many bytes.
    # If set, decoded columns may become rows only when those are looked at. It then gives the buffer for them.
    take_later: Callable[[int], Bytes] | None


class GroupedFile(ABC):
    """The groups of one file."""

    first_rows: Ints  # of each group, followed by the count of all rows
    bounds: Ints  # the offset at which each group begins, followed by the end of the last
    known_damage: dict[int, DlioError]  # by group, as indexing found it. Such a group is not read.

    @abstractmethod
    def requests(self, groups: range) -> Ints:
        """Return the ranges of the file that some groups need, to lie end to end in a buffer."""

    @abstractmethod
    def decode(self, task: GroupTask) -> list[Rows]:
        """Return the groups' samples, in at most one part for each. Many threads call this at once."""


class GroupedIndex(Index, ABC):
    """Samples are stored in groups, each of which is read and decoded whole. Offsets are into the decoded data."""

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self.stream_compressed = True

    @abstractmethod
    def groups_of(self, file: int) -> GroupedFile:
        """Return the groups of a file that has samples."""


def examples(layouts: Layouts, trait: Callable[[FileLayout], T | None]) -> dict[T, int]:
    """Return up to two distinct values of `trait`, each with a file that has it, to tell whether the files agree.

    Files without samples, and values of None, are ignored.
    """
    found: dict[T, int] = {}
    for file, layout in enumerate(layouts):
        if layout.count and (value := trait(layout)) is not None:
            found.setdefault(value, file)
            if len(found) == 2:
                break
    return found


def running_total(counts: Ints) -> Ints:
    """Return the cumulative sums of `counts`, beginning with 0."""
    totals = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=totals[1:])
    return totals


def first_difference(found: Bytes, wanted: Bytes) -> tuple[int, int, int] | None:
    """Return the first place at which two runs of bytes differ, and the byte of each there."""
    unequal = found[: len(wanted)] != wanted[: len(found)]
    at = int(unequal.argmax())
    return (at, int(found[at]), int(wanted[at])) if unequal[at] else None


def differs(found: int, wanted: int) -> str:
    return f"is {found:#04x} and was generated as {wanted:#04x}"
