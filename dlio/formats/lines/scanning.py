"""Finds the lines of a file, and its encoding."""

from codecs import BOM_UTF16_BE, BOM_UTF16_LE, BOM_UTF32_LE
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from dlio._native import lines as kernel
from dlio._native.columns import AT, LENGTH, ROW, Bytes, Ints
from dlio.errors import damaged
from dlio.formats import codecs
from dlio.formats.base import BLOCK_BYTES, FileLayout
from dlio.formats.csv.encoding import WINDOWS_1252_NOTE, detect_encoding, is_single_byte, not_text
from dlio.formats.format import Description
from dlio.formats.limits import LARGEST_ROW_BYTES
from dlio.storage.metered_file import MeteredFile
from dlio.units import format_bytes

UTF_8 = kernel.ENCODINGS.index("utf_8")
WINDOWS_1252 = kernel.ENCODINGS.index("cp1252")
LARGEST_LINE_BYTES = 4 * LARGEST_ROW_BYTES  # A line may hold a whole book, or a file of source code.
_ENCODING_TITLES = ("UTF-8", "Windows-1252", "UTF-16", "UTF-16")
_UTF_16_MARKS = {BOM_UTF16_LE: "utf_16_le", BOM_UTF16_BE: "utf_16_be"}
_HEAD_BYTES = 4 << 10
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_NO_NUMBERS = np.empty(0, np.int64)


class LineFile(NamedTuple):
    """What the scan learns about a file besides where its lines lie. It is the `detail` of the file's layout."""

    encoding: int = UTF_8
    # Each row that follows blank lines, and how many of those lie before it in all. They give the lines' numbers.
    rows_after_blanks: Ints = _NO_NUMBERS
    blanks_before: Ints = _NO_NUMBERS
    field: Any = None  # in JSONL with a key, what that field holds

    def line_number(self, row: int) -> int:
        """Return the number that an editor shows for the line of a sample."""
        gaps = int(np.searchsorted(self.rows_after_blanks, row, "right"))
        return row + 1 + (int(self.blanks_before[gaps - 1]) if gaps else 0)


class LineBlock(NamedTuple):
    """Some whole lines of a file. The table has those that are not blank, with the number of each, from 0, as ROW."""

    offset: int
    data: Bytes
    table: Ints
    encoding: int

    def in_utf8(self) -> tuple[Bytes, Ints]:
        if self.encoding == UTF_8:
            return self.data, self.table
        return kernel.as_utf8(self.data, self.table, np.broadcast_to(self.encoding, len(self.table)))


def stream_of(source: MeteredFile) -> codecs.CompressedRange | None:
    """Return the compressed range of a file, or None if the file is plain."""
    head = source.read_at(0, 10).tobytes()
    stream = codecs.sniff(head)
    if not stream and len(head) < 10 and source.path.lower().endswith(_COMPRESSED_SUFFIXES):
        raise damaged(source.path, len(head), "it is shorter than any compressed file")
    return stream


def _encoding_by_head(path: str, head: bytes, *, decompressed: bool) -> int:
    """Tell UTF-16 from the rest. Windows-1252 may show itself only in a later line, so the head counts as UTF-8."""
    if head[:2] in _UTF_16_MARKS and not head.startswith(BOM_UTF32_LE):
        return kernel.ENCODINGS.index(_UTF_16_MARKS[head[:2]])
    if 0 not in head:
        return UTF_8
    if detected := detect_encoding(head, whole=len(head) < _HEAD_BYTES):
        return kernel.ENCODINGS.index(detected.encoding)
    if 0 in head.splitlines()[0]:
        raise not_text(path, head, decompressed=decompressed)
    return UTF_8


def line_blocks(
    source: MeteredFile, stream: codecs.CompressedRange | None, encoding: int | None = None
) -> Iterator[LineBlock]:
    """Yield all of a file in blocks of whole lines. Without an `encoding`, it is judged from the file's head."""
    data = codecs.Inflated(source, stream) if stream else source
    rest = data.read_at(0, BLOCK_BYTES)
    if encoding is None:
        encoding = _encoding_by_head(source.path, rest[:_HEAD_BYTES].tobytes(), decompressed=bool(stream))
    last = len(rest) < BLOCK_BYTES
    offset = 0
    line_start = 0
    lines_before = 0
    while len(rest) or not last:
        table, used, lines_seen = kernel.find(rest, encoding, last)
        starts = np.concatenate(([line_start], offset + table[:, AT], [offset + (used or len(rest))]))
        for start in starts[:-1][np.diff(starts) > LARGEST_LINE_BYTES][:1].tolist():
            reason = f"the line there, with the blank lines after it, exceeds {format_bytes(LARGEST_LINE_BYTES)}"
            raise damaged(source.path, start, reason, decompressed=bool(stream))
        if used:
            line_start = int(starts[-2])
            table[:, ROW] += lines_before
            yield LineBlock(offset, rest[:used], table, encoding)
            lines_before += lines_seen
            offset += used
            rest = rest[used:]
        elif last:
            raise damaged(source.path, offset, "it ends inside a UTF-16 character", decompressed=bool(stream))
        if not last and (not used or len(rest) < BLOCK_BYTES):
            wanted = max(BLOCK_BYTES, len(rest) // 2)  # Growing reads keep the search of a long line linear.
            more = data.read_at(offset + len(rest), wanted)
            last = len(more) < wanted
            rest = np.concatenate((rest, more))


def _joined(parts: list[Ints]) -> Ints:
    return np.concatenate([_NO_NUMBERS, *parts])


def scan_lines(
    source: MeteredFile, visit: Callable[[LineBlock], None] | None = None, *, numbered: bool = False
) -> FileLayout:
    """Return the layout of a file's lines. It can give their numbers only if `numbered`.

    `visit` sees each block that has lines, for which a file in Windows-1252 is still taken for UTF-8.
    """
    layout = FileLayout(0, stream=stream_of(source))
    starts: list[Ints] = []
    numbers: list[Ints] = []
    encoding = UTF_8
    end = 0
    line_bytes = 0
    utf8_counts = np.zeros(2, np.int64)
    for block in line_blocks(source, layout.stream):
        encoding = block.encoding
        end = block.offset + len(block.data)
        starts.append(block.offset + block.table[:, AT])
        line_bytes += int(block.table[:, LENGTH].sum())
        if numbered:
            numbers.append(block.table[:, ROW].copy())
        if encoding == UTF_8:
            utf8_counts += kernel.count_utf8(block.data)
        if visit and len(block.table):
            visit(block)
    layout.place(_joined([*starts, np.array([end])]))
    layout.record_bytes = line_bytes / max(layout.count, 1)
    characters, strays = utf8_counts.tolist()
    if is_single_byte(characters, strays):
        encoding = WINDOWS_1252
        layout.notes = (WINDOWS_1252_NOTE,)
    elif strays and not numbered:
        layout.notes = ("Some lines have bytes that are not UTF-8, which are delivered as they are.",)
    blanks = _joined(numbers) - np.arange(layout.count if numbered else 0)
    gaps = np.flatnonzero(np.diff(blanks, prepend=0))
    layout.detail = LineFile(encoding, gaps, blanks[gaps])
    return layout


def describe_lines(layout: FileLayout, words: str) -> Description:
    codec = layout.stream.codec if layout.stream else "none"
    return Description(f"{words}, in {_ENCODING_TITLES[layout.detail.encoding]}", codec)
