"""Comma-separated numbers: plain, gzip, bz2, zip or xz. A sample is a row's numeric columns as float64."""

import csv
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from itertools import pairwise

import numpy as np

from dlio._native import csvtext
from dlio._native.columns import FILE, LENGTH, Bytes, Ints
from dlio._native.paths import Paths
from dlio.errors import UsageError, damaged
from dlio.formats import codecs, zips
from dlio.formats.base import BLOCK_BYTES, Format, Index, Job, Layout, Writer
from dlio.formats.recipe import Recipe
from dlio.storage.sink import Sink
from dlio.storage.source import Source
from dlio.workload import Workload

_BOM = b"\xef\xbb\xbf"
_SHORTEST_ROW_BYTES = 4
_ROWS_JUDGED = 1000  # how many rows decide which columns are text
_BYTES_JUDGED = 32 << 10
_ONLY_NUMBERS = re.compile(rb"[\d.,+\r\n-]*(?:(?<=\d)[eE][+-]?\d[\d.,+\r\n-]*)*")
_QUOTED = re.compile(rb'"[^"]*"')
_SUFFIXES = {"none": "", "gzip": ".gz", "bz2": ".bz2", "zip": ".zip", "xz": ".xz"}


def _stream_of(source: Source) -> codecs.Stream | None:
    head = source.read_at(0, 10).tobytes()
    if not head and source.path.lower().endswith((".gz", ".bz2", ".zip", ".xz")):
        raise damaged(source.path, 0, "it is empty, which no compressed file is")
    if not head.startswith(b"PK\3\4"):
        return codecs.sniff(head)
    members = [info for name, info in zips.read_directory(source).items() if not name.startswith("__MACOSX/")]
    if len(members) != 1:
        raise UsageError(f"{source.path} holds {len(members)} files, where a zipped CSV holds one. Unpack it.")
    return zips.open_member(source, members[0])[0]


def _find_rows(data: Source | codecs.Inflated, path: str) -> tuple[Ints, list[bytes]]:
    """Return the bounds of all rows, and the text of the first few: at least two, where there are two."""
    at = len(_BOM) if data.read_at(0, len(_BOM)).tobytes() == _BOM else 0
    finder, starts, opening, base = csvtext.RowFinder(), [np.empty(0, np.int64)], bytearray(), at
    found = 0
    while len(block := data.read_at(at, BLOCK_BYTES)):
        if found < 3 or len(opening) < _BYTES_JUDGED:
            opening += block.data
        starts.append(finder.find(block, at))
        found, at = found + len(starts[-1]), at + len(block)
    bounds = np.concatenate([*starts, [at]])
    if finder.in_quotes:
        reason = "a quote in the row there is never closed"
        raise damaged(path, int(bounds[-2]), reason, decompressed=isinstance(data, codecs.Inflated))
    edges = (bounds[: _ROWS_JUDGED + 1] - base).tolist()
    edges = edges[:3] + [edge for edge in edges[3:] if edge <= min(len(opening), _BYTES_JUDGED)]
    return bounds, [bytes(opening[start:end]).rstrip(b"\r\n") for start, end in pairwise(edges)]


def _fields(row: bytes) -> list[bytes]:
    if b'"' not in row:
        return row.split(b",")
    return [field.encode("latin-1") for field in next(csv.reader([row.decode("latin-1")]))]


def _is_text(row: bytes) -> list[bool]:
    if _ONLY_NUMBERS.fullmatch(row) and b"-" not in row.replace(b",-", b"").replace(b"e-", b"")[1:]:  # not dates
        return [False] * (row.count(b",") + 1)
    return [not csvtext.is_number(field) for field in _fields(row)]


def _has_header(rows: Sequence[bytes], text: Sequence[list[bool]], layout: Layout) -> bool:
    """A header has words above numbers, or is the column numbers that pandas writes for a frame with no names."""
    if len(rows) == 1:
        return all(text[0])
    if any(above and not any(below) for above, *below in zip(*text, strict=False)):
        return True
    labels = rows[0].removeprefix(b",")
    columns = labels.count(b",") + 1
    if not labels.startswith(b"0") or labels != ",".join(map(str, range(columns))).encode():
        return False
    if labels != rows[0] or b"." in rows[1]:
        return True
    header = columns > 1 and not rows[1].startswith(b"%d," % columns)
    layout.notes += (
        f"A CSV file begins with the row 0,1,2,..., which was taken for {'a header' if header else 'data'}. "
        f"If that is wrong, set dataset.csv_header={str(not header).lower()}.",
    )
    return header


def _scan(source: Source, workload: Workload, recipe: Recipe | None) -> Layout:
    stream = _stream_of(source)
    layout = Layout(0, dtype=np.dtype(np.float64), stream=stream, detail=b"")
    layout.repeats = stream is None or stream.crc is None
    if recipe and not recipe.record_length_bytes_stdev and not workload.dataset.csv_header:
        layout.count, layout.stride = recipe.num_samples_per_file, max(recipe.record_length_bytes, _SHORTEST_ROW_BYTES)
        layout.record_bytes, layout.decoded_bytes = layout.stride, 8 * max(1, layout.stride // csvtext.FIELD_BYTES)
        return layout
    bounds, rows = _find_rows(codecs.Inflated(source, stream) if stream else source, source.path)
    if not rows:
        return layout
    bare = _QUOTED.sub(b"", rows[0]), _QUOTED.sub(b"", rows[-1])
    if b"\0" in rows[0] or b"\r" in bare[0] or any(all(mark in row for row in bare) for mark in (b";", b"\t")):
        raise UsageError(f"{source.path} is not comma-separated UTF-8 text with LF or CRLF line ends. Save it so.")
    try:
        text = [_is_text(row) for row in rows]
    except csv.Error as error:
        raise damaged(source.path, int(bounds[0]), f"its first rows are not CSV ({error})") from None
    header = _has_header(rows, text, layout) if workload.dataset.csv_header is None else workload.dataset.csv_header
    layout.place(bounds[int(header) :])
    if not layout.count:
        return layout
    # A column is text if most of its first values are. A stray word among numbers is damage, which parsing reports.
    width = len(text[int(header)])
    body = [number for number in range(int(header), len(rows)) if len(text[number]) == width]
    is_text = np.zeros(width, bool)
    if any(any(text[number]) for number in body):
        present = [[not csvtext.is_missing(field) for field in _fields(rows[number])] for number in body]
        is_text = 2 * np.sum([text[number] for number in body], axis=0) > np.sum(present, axis=0)
    if is_text.all():
        raise UsageError(f"{source.path} has no column of numbers.")
    if is_text.any():
        names = _fields(rows[0]) if header and len(text[0]) == len(is_text) else None
        left_out = (names[i].decode(errors="replace") if names else str(i + 1) for i in np.flatnonzero(is_text))
        layout.detail = is_text.tobytes()
        layout.notes += (f"CSV columns of text are left out: {', '.join(left_out)}.",)
    layout.record_bytes, layout.decoded_bytes = layout.stored_bytes / layout.count, 8 * int((~is_text).sum())
    return layout


class _Index(Index):
    copies = True

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Sequence[Layout], workload: Workload) -> None:
        super().__init__(paths, file_bytes, layouts, workload)
        self._decoded_bytes = self.column(lambda layout: layout.decoded_bytes)
        masks = {layout.detail: file for file, layout in enumerate(layouts) if layout.count}
        if len(masks) > 1:
            one, other, *_ = masks.values()
            raise UsageError(f"{paths[one]} and {paths[other]} have text in different columns. Read them apart.")
        self._is_text: bytes = next(iter(masks), b"")

    def locate(self, samples: Ints) -> Ints:
        samples[:, LENGTH] = self._decoded_bytes[samples[:, FILE]]
        return super().locate(samples)

    def decode(self, job: Job) -> None:
        csvtext.parse(job.raw, job.pieces, job.samples, job.out, self._is_text)

    def _first_difference(self, job: Job, recipe: Recipe) -> tuple[int, int, int, int] | None:
        row_bytes = np.maximum(recipe.sizes(job.samples[:, FILE]), _SHORTEST_ROW_BYTES)
        return csvtext.compare(recipe.key, job.raw, job.pieces, job.samples, row_bytes)


class _Writer(Writer):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.suffix += _SUFFIXES[recipe.compression]

    def file_bytes(self, record_bytes: float) -> float:
        shrinks = self.recipe.compression != "none" and self.recipe.compression_level > 0
        return self.recipe.num_samples_per_file * record_bytes * (0.5 if shrinks else 1)

    def _row_bytes(self, file: int) -> int:
        return max(self.recipe.size_in(file), _SHORTEST_ROW_BYTES)

    def blocks(self, file: int, rows: range) -> Iterator[Bytes]:
        scratch, base = np.empty(BLOCK_BYTES, np.uint8), file * self.recipe.num_samples_per_file
        row, column, key, row_bytes = base + rows.start, 0, self.recipe.key, self._row_bytes(file)
        while row < base + rows.stop:
            length, row, column = csvtext.generate(scratch, key, row, column, base + rows.stop, row_bytes)
            yield scratch[:length]

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        blocks, compression, level = self.blocks(file, rows), self.recipe.compression, self.recipe.compression_level
        if compression == "zip":
            name = os.path.basename(sink.path).removesuffix(".zip")
            zips.write_directory(sink, [zips.write_deflated(sink, name, 0, blocks, level, pool)])
        elif compression != "none":
            codecs.write_compressed(sink, blocks, compression, level, pool)
        else:
            sink.seek(rows.start * self._row_bytes(file))
            for block in blocks:
                sink.write(block)
        return 0


FORMAT = Format("CSV", "stream", ("gzip", "bz2", "zip", "xz"), _scan, _Index, _Writer)
