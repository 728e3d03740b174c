"""Reads FlatBuffers tables, in which Arrow keeps its metadata. pyarrow does not say where a batch's buffers lie."""

import struct
from typing import Any


class Table:
    """A table, whose fields are known by number. An offset that leads outside `data` raises ValueError."""

    def __init__(self, data: bytes, reference: int = 0) -> None:
        """`reference` is where the offset of the table is stored. The root's is at 0."""
        self._data = data
        self._start = self._follow(reference)
        self._slots = self._start - self._number("<i", self._start)
        self._slot_bytes = self._number("<H", self._slots)

    def _number(self, code: str, at: int) -> int:
        if not 0 <= at <= len(self._data) - struct.calcsize(code):
            raise ValueError("an offset leads outside the metadata")
        value: int = struct.unpack_from(code, self._data, at)[0]
        return value

    def _follow(self, at: int) -> int:
        return at + self._number("<I", at)

    def _place(self, field: int) -> int:
        """Return where a field lies, or 0 if it is absent."""
        slot = 4 + 2 * field
        offset = self._number("<H", self._slots + slot) if slot < self._slot_bytes else 0
        return offset and self._start + offset

    def _vector(self, field: int, item_bytes: int) -> range:
        at = self._place(field)
        if not at:
            return range(0)
        start = self._follow(at) + 4
        end = start + item_bytes * self._number("<I", start - 4)
        if end > len(self._data):
            raise ValueError("a list is longer than the metadata")
        return range(start, end, item_bytes)

    def integer(self, field: int, code: str) -> int:
        """Return a field of the `struct` type `code`, or 0 if it is absent."""
        at = self._place(field)
        return at and self._number(code, at)

    def table(self, field: int) -> "Table | None":
        at = self._place(field)
        return Table(self._data, at) if at else None

    def tables(self, field: int) -> list["Table"]:
        return [Table(self._data, at) for at in self._vector(field, 4)]

    def structs(self, field: int, code: str) -> list[Any]:
        """Return a list of structs, as a tuple for each."""
        places = self._vector(field, struct.calcsize(code))
        return list(struct.iter_unpack(code, self._data[places.start : places.stop]))
