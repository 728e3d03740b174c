"""JSON Lines. A sample is a line, or with `dataset.key` that field of the line's object."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from dlio._native import jsontext
from dlio._native.columns import AT, FILE, LENGTH, ROW, Bytes, Ints
from dlio._native.decoding import PieceDecoder
from dlio._native.jsontext import Delivery, Holds
from dlio._native.paths import Paths
from dlio.errors import AmbiguousArrayError, CorruptDataError, DlioError, UsageError
from dlio.formats.base import DecodeTask, FileLayout, Index, Layouts
from dlio.formats.format import Description, Format
from dlio.formats.lines.json_fields import FieldSurvey, FieldType, FieldValues
from dlio.formats.lines.reading import LineIndex
from dlio.formats.lines.scanning import WINDOWS_1252, LineBlock, describe_lines, line_blocks, scan_lines
from dlio.formats.lines.writing import COMPRESSIONS, LineStyle, LineWriter
from dlio.formats.recipe import Recipe
from dlio.storage.metered_file import MeteredFile
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.loader_settings import LoaderSettings

_GENERATED_KEY = "text"
_STYLE = LineStyle(".jsonl", b'{"text":"', b'"}\n')
_MOST_NAMES = 40
_NUMBER_BYTES = 8


def _first_lines(block: LineBlock) -> list[bytes]:
    text, lines = block._replace(table=block.table[:2]).in_utf8()
    return [text[at : at + length].tobytes() for at, length in lines[:, [AT, LENGTH]].tolist()]


def _field_names(source: MeteredFile, layout: FileLayout) -> tuple[str, ...]:
    """Return the fields of a file's first line, and then those one level down."""
    block = next(block for block in line_blocks(source, layout.stream, layout.detail.encoding) if len(block.table))
    first = None
    with suppress(ValueError, RecursionError):
        first = json.loads(_first_lines(block)[0])
    if not isinstance(first, dict):
        return ()
    inner = (f"{name}.{part}" for name, value in first.items() if isinstance(value, dict) for part in value)
    return (*first, *islice(inner, _MOST_NAMES))[:_MOST_NAMES]


def _refuse_document(path: str, lines: list[bytes]) -> None:
    """Refuse a file whose first line opens a value that the next goes on with. One line that was cut is only damage."""
    first, second = (line.strip() for line in lines)
    opens = first.startswith((b"[", b"{")) and jsontext.is_unfinished(first)
    if opens and (first in (b"[", b"{") or first.startswith(b"[{") or not second.startswith((b"[", b"{"))):
        raise UsageError(
            f"{path} is not JSON Lines: its line 1, at offset 0, is not whole JSON, as in a document that is "
            "pretty-printed. Write one value on each line, as `jq -c` does, or set dataset.format=files."
        )


def _scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    key = keys.first_key
    if recipe and key in (None, _GENERATED_KEY):
        layout = _STYLE.layout(source, recipe)
        layout.key = key
        layout.detail = layout.detail._replace(field=FieldValues(int(Holds.STRING)) if key else None)
        return layout
    survey = FieldSurvey(key or "")
    first_lines: list[bytes] = []

    def visit(block: LineBlock) -> None:
        if len(first_lines) < 2:
            first_lines.extend(_first_lines(block))
            if len(first_lines) >= 2:
                _refuse_document(source.path, first_lines[:2])
        if key:
            survey.add(block)

    layout = scan_lines(source, visit, numbered=True)
    if not key:
        return layout
    if layout.detail.encoding == WINDOWS_1252:  # The first survey took the lines for UTF-8.
        survey = FieldSurvey(key)
        for block in line_blocks(source, layout.stream, WINDOWS_1252):
            survey.add(block)
    values = survey.finish()
    if values.holds == Holds.NOTHING:
        values = values._replace(names=_field_names(source, layout))
    layout.key = key
    layout.detail = layout.detail._replace(field=values)
    return layout


def _describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    found = describe_lines(layout, f"JSON Lines; a sample is {'a field' if layout.key else 'a line'}")
    generating = {}
    if layout.key and FieldType.of([layout.detail.field]).delivery != Delivery.BYTES:
        # Generated lines hold text, so it is their length that is imitated, and not the field's type and shape.
        line_bytes = round(layout.stored_bytes / layout.count) - 1
        generating = {"record_element_type": "uint8", "record_dims": [], "record_length_bytes": line_bytes}
    return found._replace(key=layout.key, keys=_field_names(source, layout), generating=generating)


class _WholeLineIndex(LineIndex):
    """Delivers lines, once it has checked that each is JSON."""

    piece_decoder = jsontext.LineChecker()

    def native_decoder(self) -> PieceDecoder | None:
        return None if self._transcodes or not (self.verify or self.copies) else self.piece_decoder

    def decode(self, job: DecodeTask) -> None:
        if decoder := self.native_decoder():
            decoder.decode(*job)
        else:
            super().decode(job)

    def _deliver(self, job: DecodeTask, text: Bytes, lines: Ints) -> None:
        if self.verify:
            self.piece_decoder.decode(job.samples.copy(), lines, text, text)
        super()._deliver(job, text, lines)

    def blame(self, job: DecodeTask, damage: CorruptDataError) -> DlioError:
        if isinstance(damage, jsontext.BadLineError):
            file, row = job.samples[damage.piece, [FILE, ROW]].tolist()
            reason = f"line {self.layout(file).detail.line_number(row)} starts there, and {damage.reason}"
            damage = CorruptDataError(damage.offset, reason, damage.piece)
        return super().blame(job, damage)


class _FieldIndex(_WholeLineIndex):
    """Delivers one field of each line."""

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings, key: str) -> None:
        self._type = FieldType.of(layout.detail.field for layout in layouts if not layout.damage)
        self.shapes_vary = self._type.shape.count(-1) > 1
        shape = (-1,) if self.shapes_vary else self._type.shape
        dtype = self._type.dtype
        note = self._type.note
        notes = (f"The numbers in the field {key} are delivered as JSON text, since {note}.",) if note else ()

        def typed(layout: FileLayout) -> FileLayout:
            return replace(layout, dtype=dtype, shape=shape, notes=layout.notes + notes)

        unchanged = ("count", "start", "stride", "bounds", "detail.encoding")
        super().__init__(_STYLE, paths, file_bytes, layouts.mapped(typed, unchanged), settings)
        self.copies = True
        self.piece_decoder = self._type.reader(key)

    def shape_of(self, file: int, row: int) -> tuple[int, ...]:
        return self._type.shape_in(self.layout(file).detail.field, row) if self.shapes_vary else self._type.shape

    def _room(self, stored_bytes: Ints) -> Ints:
        if self._type.delivery == Delivery.BYTES:
            return super()._room(stored_bytes)
        # A number takes at least two bytes of its line: a digit, and what follows it.
        return _NUMBER_BYTES * np.minimum(stored_bytes // 2, self._type.most_numbers)

    def _deliver(self, job: DecodeTask, text: Bytes, lines: Ints) -> None:
        self.piece_decoder.decode(job.samples, lines, text, job.out)


def _index(paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> Index:
    key = settings.dataset.first_key
    if not key:
        return _WholeLineIndex(_STYLE, paths, file_bytes, layouts, settings)
    if all(layout.damage or layout.detail.field.holds <= Holds.NOTHING for layout in layouts):
        for layout in layouts:
            if not layout.damage and layout.detail.field.holds:
                names = layout.detail.field.names
                remedy = f"Set dataset.key to one of: {', '.join(names)}" if names else "Leave dataset.key unset"
                raise AmbiguousArrayError(f"no line of the files has a field {key}. {remedy}.", names)
    return _FieldIndex(paths, file_bytes, layouts, settings, key)


FORMAT = Format(
    "JSONL", "stream", COMPRESSIONS, _scan, _index, partial(LineWriter, _STYLE), _describe, keys_share_pieces=True
)
