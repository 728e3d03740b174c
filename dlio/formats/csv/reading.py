"""The CSV indexes, which turn rows into samples."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from dlio._native import csv_content, csvtext, lines
from dlio._native.columns import AT, FILE, LENGTH, OFFSET, Bytes, Ints
from dlio._native.decoding import PieceDecoder
from dlio._native.paths import Paths
from dlio.errors import CorruptDataError, UsageError
from dlio.formats.base import DecodeTask, FileLayout, Index, Layouts, examples
from dlio.formats.csv.encoding import UTF_8, WINDOWS_1252_NOTE
from dlio.formats.csv.writing import SHORTEST_ROW_BYTES
from dlio.formats.recipe import Recipe
from dlio.units import named
from dlio.workload.loader_settings import LoaderSettings

_PLACES = ("count", "start", "stride", "bounds")


class _RowIndex(Index):
    """The index of a table of text. A sample is its row's bytes, without the line end."""

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self._dialects = list(dict.fromkeys(layout.detail.dialect for layout in layouts if layout.count))
        self._dialect_numbers = self.column(lambda layout: layout.count and self._dialects.index(layout.detail.dialect))

    def _runs(self, job: DecodeTask) -> Iterator[tuple[slice, Bytes, Ints, int]]:
        """Yield each run of rows that share a dialect, as (rows, normalised text, pieces in it, bytes a character)."""
        cuts = [0, len(job.samples)]
        if len(self._dialects) > 1:
            cuts[1:1] = (np.flatnonzero(np.diff(self._dialect_numbers[job.samples[:, FILE]])) + 1).tolist()
        for first, end in pairwise(cuts):
            dialect = self._dialects[self._dialect_numbers[job.samples[first, FILE]]]
            text, pieces = dialect.normalised(job.raw, job.pieces[first:end])
            yield slice(first, end), text, pieces, dialect.width

    def decode(self, job: DecodeTask) -> None:
        job.samples[:, AT] = job.pieces[:, AT]
        for rows, text, pieces, width in self._runs(job):
            job.samples[rows, LENGTH] = width * csvtext.row_lengths(text, pieces)


class _TranscodedRowIndex(_RowIndex):
    """The same, where some file is not in UTF-8. The rows are delivered in UTF-8 nonetheless."""

    copies = True

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self._encodings = self.column(lambda layout: layout.detail.row_encoding)

    def decoded_bytes(self) -> float:
        return lines.MOST_GROWTH * self.stored_bytes()

    def locate(self, samples: Ints) -> Ints:
        pieces = super().locate(samples)
        samples[:, LENGTH] = lines.MOST_GROWTH * pieces[:, LENGTH]
        return pieces

    def decode(self, job: DecodeTask) -> None:
        rows = job.samples.copy()
        super().decode(job._replace(samples=rows))
        lines.copy(*lines.as_utf8(job.raw, rows, self._encodings[rows[:, FILE]]), job.samples, job.out)


class _TextColumnIndex(_TranscodedRowIndex):
    """A sample is one column's field, in UTF-8 and without its quotes."""

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings, column: int) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self._column = column

    def decode(self, job: DecodeTask) -> None:
        fields = job.pieces.copy()
        for rows, text, pieces, width in self._runs(job):
            starts, lengths = width * csvtext.field_places(text, pieces, self._column).T
            if starts.min() < 0:
                piece = rows.start + int(starts.argmin())
                reason = f"the row there has no field {self._column + 1}"
                raise CorruptDataError(int(job.pieces[piece, OFFSET]), reason, piece)
            fields[rows, AT] += starts
            fields[rows, LENGTH] = lengths
        lines.copy(*lines.as_utf8(job.raw, fields, self._encodings[fields[:, FILE]]), job.samples, job.out)
        csvtext.unquote(job.out, job.samples)


class _NumberIndex(_RowIndex):
    """The index of a table with numeric columns, which are parsed to float64. `is_text` marks the columns to skip."""

    copies = True

    def __init__(
        self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings, is_text: bytes
    ) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self._decoded_bytes = self.column("decoded_bytes")
        self.piece_decoder = csvtext.Parser(is_text)
        self._is_plain = all(dialect.is_plain for dialect in self._dialects)

    def locate(self, samples: Ints) -> Ints:
        samples[:, LENGTH] = self._decoded_bytes[samples[:, FILE]]
        return super().locate(samples)

    def native_decoder(self) -> PieceDecoder | None:
        return self.piece_decoder if self._is_plain else None

    def decode(self, job: DecodeTask) -> None:
        for rows, text, pieces, width in self._runs(job):
            try:
                self.piece_decoder.decode(job.samples[rows], pieces, text, job.out)
            except CorruptDataError as damage:
                start = int(pieces[damage.piece, OFFSET])
                offset = start + width * (damage.offset - start)
                raise CorruptDataError(offset, damage.reason, rows.start + damage.piece) from None

    def _first_difference(self, job: DecodeTask, recipe: Recipe) -> tuple[int, int, int, int] | None:
        row_bytes = np.maximum(recipe.sizes(job.samples[:, FILE]), SHORTEST_ROW_BYTES)
        return csv_content.compare(recipe.key, job.raw, job.pieces, job.samples, row_bytes)


def _with_note(layouts: Layouts, note: str, dtype: np.dtype[Any], decoded_bytes: int) -> Layouts:
    def change(layout: FileLayout) -> FileLayout:
        return replace(layout, dtype=dtype, decoded_bytes=decoded_bytes, notes=(*layout.notes, note))

    return layouts.mapped(change, _PLACES)


def _column_named(paths: Paths, layouts: Layouts, key: str) -> tuple[int, int]:
    """Return the number of the column that the files' headers call `key`, and how many columns they have."""
    headers = examples(layouts, lambda layout: tuple(map(str.strip, layout.detail.names)))
    for names, file in headers.items():
        if not names:
            raise UsageError(
                f"{paths[file]} has no header in which to find {key}. "
                "Leave dataset.key unset, or set dataset.csv_header or dataset.csv_delimiter."
            )
        if names.count(key) != 1:
            fault = "several columns" if key in names else "no column"
            raise UsageError(f"{paths[file]} has {fault} named {key}. Its columns are {named(names)}.")
    if len(headers) > 1:
        first, second = headers.values()
        raise UsageError(
            f"{paths[first]} and {paths[second]} have different headers. "
            "Name one table in dataset.data_folder, or like ones with a pattern."
        )
    (names,) = headers
    return names.index(key), len(names)


def _column_index(paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings, key: str) -> Index:
    """Return the index of one column. It is text if it is so in any file."""
    column, columns = _column_named(paths, layouts, key)
    is_text = any(any(layout.detail.is_text[column : column + 1]) for layout in layouts if layout.count)
    kind = {"dtype": np.dtype(np.uint8), "decoded_bytes": 0} if is_text else {"shape": (), "decoded_bytes": 8}
    layouts = layouts.mapped(partial(replace, key=key, **kind), _PLACES)
    if is_text:
        return _TextColumnIndex(paths, file_bytes, layouts, settings, column)
    others = bytes(number != column for number in range(columns))
    return _NumberIndex(paths, file_bytes, layouts, settings, others)


def make_index(paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> Index:
    """Return the index of CSV files. A column that is text in any file is left out of all, so that samples agree."""
    if (key := settings.dataset.first_key) and any(layout.count for layout in layouts.kinds):
        return _column_index(paths, file_bytes, layouts, settings, key)
    masks = examples(layouts, lambda layout: layout.detail.is_text or None)
    if not masks:
        return _NumberIndex(paths, file_bytes, layouts, settings, b"")
    is_prose = any(layout.count and layout.detail.is_prose for layout in layouts)
    if is_prose or all(layout.detail.is_text and all(layout.detail.is_text) for layout in layouts if layout.count):
        is_text = np.ones(1, bool)
    elif len(widths := examples(layouts, lambda layout: layout.decoded_bytes // 8 + sum(layout.detail.is_text))) > 1:
        first, second = widths.values()
        raise UsageError(
            f"{paths[first]} and {paths[second]} have different columns, some of text. "
            "Name one table in dataset.data_folder, or like ones with a pattern."
        )
    else:
        is_text = np.frombuffer(next(iter(masks)), bool).copy()
        for layout in layouts if len(masks) > 1 else ():
            if layout.count and layout.detail.is_text:
                is_text |= np.frombuffer(layout.detail.is_text, bool)
    if is_text.all():
        reason = "is mostly prose" if is_prose else "has no numeric column"
        note = f"The CSV data {reason}, so a sample is its row's bytes."
        encodings = {lines.ENCODINGS[layout.detail.row_encoding] for layout in layouts}
        if "cp1252" in encodings:
            note += f" {WINDOWS_1252_NOTE}"
        row_index = _RowIndex if encodings == {UTF_8} else _TranscodedRowIndex
        return row_index(paths, file_bytes, _with_note(layouts, note, np.dtype(np.uint8), 0), settings)
    names = next(layout for layout in layouts if layout.count).detail.names
    left_out = named([(names and names[i]) or f"column {i + 1}" for i in np.flatnonzero(is_text)])
    note = f"CSV columns of text are left out: {left_out}."
    rows = _with_note(layouts, note, np.dtype(np.float64), 8 * int((~is_text).sum()))
    return _NumberIndex(paths, file_bytes, rows, settings, is_text.tobytes())
