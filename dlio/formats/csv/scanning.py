"""Finds a CSV file's rows, and which of its columns are numbers."""

import csv
import io
import re
import sys
from contextlib import suppress
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np

from dlio._native import csv_content, csvtext, lines
from dlio._native.columns import Ints
from dlio.errors import UsageError, damaged
from dlio.formats import codecs, zips
from dlio.formats.base import BLOCK_BYTES, FileLayout
from dlio.formats.csv.dialect import Dialect, detect_dialect
from dlio.formats.csv.encoding import UTF_8, is_single_byte
from dlio.formats.csv.heading import detect_heading
from dlio.formats.csv.writing import SHORTEST_ROW_BYTES
from dlio.formats.format import Description
from dlio.formats.limits import LARGEST_ROW_BYTES
from dlio.formats.recipe import Recipe
from dlio.storage.metered_file import MeteredFile
from dlio.units import format_bytes, plural
from dlio.workload.keys.dataset import DatasetKeys

_HEAD_BYTES = 32 << 10
_MIN_HEADING_ROWS = 12  # searched for a header even if they exceed the head
_MAX_HEADING_ROWS = 64
_PROSE_BYTES = 48  # in the mean field of a column. Names, dates and hashes are shorter.
_FORMATTED_NUMBER = re.compile(r"[-+(\u2212$€£¥ ]*\d[\d.,' \u00a0\u202f]*[-)]?\s?([%$€£¥]|[A-Za-z°]{1,3})?")
_FORMATTED_NOTE = (
    "Some CSV numbers have thousands separators, units, or a minus written otherwise than as a leading -. "
    "Their columns count as text. Save them as plain numbers."
)
_Readable = MeteredFile | codecs.Inflated


class Table(NamedTuple):
    """What the scan learns about a CSV file besides its rows. It is the `detail` of the file's layout."""

    dialect: Dialect = Dialect()
    is_text: bytes = b""  # a flag for each column; empty if no column is text
    names: tuple[str, ...] = ()
    has_heading: bool = False  # whether a title or a header lies above the data
    row_encoding: int = 0  # of all of the file, as a place in `lines.ENCODINGS`. The dialect's is that of the head.
    is_prose: bool = False  # whether most of the first rows' bytes are running text, so that the numbers are labels


class _Rows(NamedTuple):
    """What one pass over a file finds."""

    bounds: Ints
    words_end: int  # the end of the last block that may hold text
    empty_rows: int
    encoding: str


def _stream_of(source: MeteredFile) -> codecs.CompressedRange | None:
    head = source.read_at(0, 10).tobytes()
    if not head and source.path.lower().endswith((".gz", ".bz2", ".zip", ".xz")):
        raise damaged(source.path, 0, "it is empty, which no compressed file is")
    if not head.startswith(b"PK\3\4"):
        return codecs.sniff(head)
    members = [info for name, info in zips.read_directory(source).items() if not name.startswith("__MACOSX/")]
    if len(members) != 1:
        raise UsageError(f"{source.path} holds {len(members)} files, where a zipped CSV holds one. Unpack it.")
    return zips.open_member(source, members[0])[0]


def _find_rows(data: _Readable, path: str, dialect: Dialect, start: int) -> _Rows:
    finder = csvtext.RowFinder()
    starts = [np.empty(0, np.int64)]
    at = start
    words_end = 0
    row_start = start
    utf8_counts = np.zeros(2, np.int64)
    while len(block := data.read_at(at, BLOCK_BYTES)):
        text = dialect.plain(block)
        starts.append(finder.find(text, (at - start) // dialect.width) * dialect.width + start)
        row_start = int(starts[-1][-1]) if len(starts[-1]) else row_start
        at += len(block)
        if not csvtext.has_only_numbers(text):
            words_end = at
            utf8_counts += lines.count_utf8(block)
        if at - row_start > LARGEST_ROW_BYTES:
            raise damaged(
                path, row_start, f"the row there exceeds {format_bytes(LARGEST_ROW_BYTES)}, or never closes a quote"
            )
    bounds = np.concatenate([*starts, [at]])
    decompressed = isinstance(data, codecs.Inflated)
    if finder.in_quotes:
        raise damaged(path, int(bounds[-2]), "a quote in the row there is never closed", decompressed=decompressed)
    if (at - start) % dialect.width:
        raise damaged(path, at, "it ends inside a UTF-16 character", decompressed=decompressed)
    encoding = dialect.encoding
    if dialect.width == 1:
        encoding = "cp1252" if is_single_byte(*utf8_counts.tolist()) else UTF_8
    return _Rows(bounds, words_end, finder.empty_rows, encoding)


def _text_columns(data: _Readable, dialect: Dialect, bounds: Ints, columns: int, trailing: bool) -> bytes:
    """Return a flag for each column that says whether it is text, or nothing if no column is.

    As in pandas, text anywhere makes a column text. The exception is a single word among numbers, which is taken for
    damage and reported when its row is parsed. `trailing` says that the header ends in a delimiter.
    """
    words, numbers = np.zeros((2, columns), np.int64)
    cuts = np.unique(np.searchsorted(bounds, [*range(bounds[0], bounds[-1], BLOCK_BYTES), bounds[-1]]))
    for first, end in pairwise(cuts):
        edges = bounds[first : end + 1] - bounds[first]
        text = dialect.plain(data.read_at(int(bounds[first]), int(edges[-1])))
        csvtext.count_kinds(text, np.minimum(edges // dialect.width, len(text)), words, numbers)
    is_text = (words > 1) | ((words == 1) & (numbers < 3))
    is_text[-1] |= trailing and not numbers[-1]
    if is_text.any() and not numbers[~is_text].any():  # the other columns hold no value at all
        is_text[:] = True
    return is_text.tobytes() if is_text.any() else b""


def _fields(row: bytes, dialect: Dialect) -> tuple[str, ...]:
    text = row.decode(dialect.encoding, "replace")
    with suppress(csv.Error):
        return tuple(next(csv.reader(io.StringIO(text, newline=""), delimiter=dialect.delimiter)))
    return ()


def _is_prose(columns: list[tuple[str, ...]]) -> bool:
    lengths = [sum(map(len, column)) for column in columns]
    prose = (length for length, column in zip(lengths, columns, strict=True) if length >= _PROSE_BYTES * len(column))
    return 2 * sum(prose) > sum(lengths)


def _column_notes(columns: list[tuple[str, ...]], is_text: bytes) -> tuple[str, ...]:
    """Name what a spreadsheet did to the first rows' columns, where that changes the samples."""
    notes: tuple[str, ...] = ()
    for column in compress(columns, is_text):
        values = list(filter(None, map(str.strip, column)))
        if values and all(map(_FORMATTED_NUMBER.fullmatch, values)):
            notes = (_FORMATTED_NOTE,)
    if len(columns) > 1 and not any(columns[-1]) and not any(is_text[-1:]):
        notes += ("The first CSV rows end in a delimiter, which counts as a last column of missing values.",)
    return notes


def scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    stream = _stream_of(source)
    stated = keys.csv_header
    layout = FileLayout(0, dtype=np.dtype(np.float64), stream=stream, detail=Table())
    layout.repeats = stream is None or stream.crc is None
    if recipe and not recipe.record_length_bytes_stdev and not stated:
        layout.count = recipe.num_samples_per_file
        layout.stride = max(recipe.record_length_bytes, SHORTEST_ROW_BYTES)
        layout.record_bytes = layout.stride
        layout.decoded_bytes = 8 * max(1, layout.stride // csv_content.FIELD_BYTES)
        return layout

    def opened() -> _Readable:
        return codecs.Inflated(source, stream) if stream else source

    head = opened().read_at(0, _HEAD_BYTES).tobytes()
    dialect, start = detect_dialect(source.path, head, keys, whole=len(head) < _HEAD_BYTES, decompressed=bool(stream))
    bounds, words_end, empty_rows, encoding = _find_rows(opened(), source.path, dialect, start)
    if len(bounds) == 1:
        return layout
    fitting = np.searchsorted(bounds, [_HEAD_BYTES, 8 * BLOCK_BYTES])
    edges = bounds[: max(3, min(_MIN_HEADING_ROWS, fitting[1]), min(_MAX_HEADING_ROWS, fitting[0]))].tolist()
    data = opened()
    raw_rows = [data.read_at(at, end - at) for at, end in pairwise(edges)]
    rows = [dialect.plain(row) for row in raw_rows]
    rows = [row[: csvtext.row_lengths(row, np.array([[0, 0, len(row), 0, 0, 0]]))[0]] for row in rows]
    heading = detect_heading(source.path, rows, bool(stated) if recipe else stated)
    may_be_header = stated is None and not heading.named
    if may_be_header and (key := keys.first_key) and key in map(str.strip, _fields(raw_rows[0].tobytes(), dialect)):
        heading = detect_heading(source.path, rows, True)
    layout.place(bounds[heading.rows :])
    layout.notes = heading.notes + (("CSV rows with no value at all are passed over.",) if empty_rows else ())
    if not layout.count:
        return layout
    names = _fields(raw_rows[heading.rows - 1].tobytes(), dialect) if heading.named else ()
    # A last column without a name suggests that each row ends in a delimiter.
    trailing = len(names) > 1 and not names[-1]
    # The rows after `words_end` hold only numbers, so they need not be searched for text.
    mixed_rows = bounds[
        heading.rows : None if trailing else max(int(np.searchsorted(bounds, words_end)) + 1, len(edges))
    ]
    is_text = b"" if recipe else _text_columns(opened(), dialect, mixed_rows, heading.columns, trailing)
    names = names if len(names) == heading.columns else ()
    layout.detail = Table(dialect, is_text, names, heading.rows > 0, lines.ENCODINGS.index(encoding))
    if not recipe and (is_text or all(row[-1:].tobytes() == b"," for row in rows)):
        fields = [_fields(row.tobytes(), dialect) for row in raw_rows[heading.rows :]]
        columns = list(zip(*filter(None, fields), strict=False))
        layout.detail = layout.detail._replace(is_prose=bool(is_text) and _is_prose(columns))
        layout.notes += _column_notes(columns, is_text)
    if not recipe:
        layout.holds = (plural(heading.columns, "column"), sys.intern(",".join(layout.detail.names)))
    layout.record_bytes = layout.stored_bytes / layout.count
    layout.decoded_bytes = 8 * (heading.columns - sum(is_text))
    return layout


def describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    found: Table = layout.detail
    numeric = plural(layout.decoded_bytes // 8, "numeric column")
    words = f"{numeric} and {sum(found.is_text)} of text, {found.dialect.describe()}"
    codec = "none" if layout.stream is None else "zip" if layout.stream.crc is not None else layout.stream.codec
    return Description(words, codec, None, found.names)
