"""How a file spells its table. The kernels know one spelling, and the others are mapped onto it, byte by byte."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from dlio._native import csvtext
from dlio._native.columns import LENGTH, Bytes, Ints, table
from dlio.errors import UsageError
from dlio.workload.keys.dataset import DatasetKeys

NUMERIC_BYTES = b"0123456789.,+-eE\r\n"
_MARKS = {b"\xef\xbb\xbf": "utf-8", b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}
_ROWS_JUDGED = 200
_QUOTED = re.compile(r'"[^"]*"?')  # the head may end within one
_WITH_COMMA = re.compile(r"\s*[+-]?\d*,\d+([eE][+-]?\d+)?\s*")
_WITH_POINT = re.compile(r"\s*[+-]?\d*\.\d+([eE][+-]?\d+)?\s*")
_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")


class Dialect(NamedTuple):
    delimiter: str = ","
    decimal: str = "."  # the characters that may be the decimal mark
    encoding: str = "utf-8"  # which stands for every encoding of single bytes too
    lone_returns: bool = False  # whether a CR alone ends a line

    @property
    def width(self) -> int:
        return 1 if self.encoding == "utf-8" else 2

    def normalised(self, raw: Bytes, pieces: Ints) -> tuple[Bytes, Ints]:
        """Return the pieces as comma-separated text with decimal points, a byte for each character."""
        if self == Dialect():
            return raw, pieces
        changes = {",": "?", ".": "?"} | dict.fromkeys(self.decimal, ".") | {self.delimiter: ","}
        changes |= {"\r": "\n"} if self.lone_returns else {}
        mapping = bytes.maketrans("".join(changes).encode(), "".join(changes.values()).encode())
        return csvtext.normalise(raw, pieces, mapping, self.width, int(self.encoding == "utf-16-be"))

    def plain(self, raw: Bytes) -> Bytes:
        whole = table(1)
        whole[0, LENGTH] = len(raw)
        return self.normalised(raw, whole)[0]

    def text(self, raw: bytes) -> str:
        with suppress(UnicodeDecodeError):
            return raw.decode(self.encoding)
        return raw.decode("cp1252" if self.width == 1 else self.encoding, "replace")

    def in_words(self) -> str:
        marks = "decimal commas" if "," in self.decimal else "decimal points"
        return f"separated by {self.delimiter!r}, with {marks}" + (", in UTF-16" if self.width == 2 else "")


def encoding_of(head: bytes) -> tuple[str | None, int]:
    """Return the encoding of a text that begins so, or None if it is no text; and the length of its byte-order mark."""
    mark = next(filter(head.startswith, _MARKS), b"")
    encoding = _MARKS.get(mark, "utf-8")
    even = head[0:512:2].count(0)
    odd = head[1:512:2].count(0)
    if not mark and min(even, odd) == 0 and 4 * max(even, odd) > len(head[:512]):
        encoding = "utf-16-le" if odd else "utf-16-be"
    return None if "\0" in head.decode(encoding, "replace") else encoding, len(mark)


def _rows(text: str, delimiter: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):  # such as a field beyond the module's limit
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        rows.extend(islice((row for row in reader if any(map(str.strip, row))), _ROWS_JUDGED))
    return rows


def _is_number(field: str, delimiter: str) -> bool:
    plain = field.strip().encode(errors="replace")
    return bool(plain) and csvtext.is_number(plain if delimiter == "," else plain.replace(b",", b"."))


class _Fit(NamedTuple):
    """How well a delimiter splits a text."""

    flawless: bool  # every row has one width
    numbers: float  # in a row


def _fit(text: str, delimiter: str) -> _Fit | None:
    """None unless it gives half of the rows one width above 1."""
    rows = _rows(text, delimiter) if delimiter in text else []
    width, count = Counter(map(len, reversed(rows))).most_common(1)[0] if rows else (1, 0)
    last = [row[:50] for row in rows if len(row) == width][-20:]
    fields = [field for row in last for field in row]
    numbers = sum(_is_number(field, delimiter) for field in fields)
    if width == 1 or 2 * count < len(rows) or (delimiter == " " and numbers < 0.7 * len(fields)):
        return None
    cuts_quotes = delimiter != "," and any(field.count('"') % 2 and re.search(',"|",', field) for field in fields)
    return None if cuts_quotes else _Fit(count == len(rows), numbers / len(last))


def _delimiter(text: str) -> str:
    """Decimal commas, and lists in a field, make a comma fit many tables that it does not separate."""
    fits = {mark: fit for mark in ";\t| " if (fit := _fit(text, mark))}
    comma = _fit(text, ",")
    other = max(fits, key=lambda mark: fits[mark][::-1], default=",")
    if not comma or not fits:
        return other
    fit = fits[other]
    if comma.flawless != fit.flawless and (fit.flawless or comma.numbers > fit.numbers):
        return other if fit.flawless else ","
    return other if fit.numbers >= comma.numbers or (other == "\t" and fit.numbers) else ","


def _decimal(path: str, text: str, delimiter: str) -> str:
    fields = [field for row in _rows(text, delimiter) for field in row]
    commas, points = (list(filter(pattern.fullmatch, fields)) for pattern in (_WITH_COMMA, _WITH_POINT))
    if not commas:
        return "." if points or delimiter != ";" else ".,"
    if points or (delimiter != ";" and all(map(_THOUSANDS.fullmatch, commas))):
        seen = " and ".join(repr(values[0].strip()) for values in (commas, points) if values)
        raise UsageError(
            f"{path} has numbers such as {seen}, so its decimal mark may be a comma or a point. "
            "Set dataset.csv_decimal, and save it without thousands separators."
        )
    return ","


def judge_dialect(path: str, head: bytes, whole: bool, keys: DatasetKeys) -> tuple[Dialect, int]:
    """Return the dialect of a file that begins with `head`, or is `whole` in it, and the offset of its first line."""
    (encoding, start) = encoding_of(head)
    if encoding is None:
        raise UsageError(f"{path} is not text in UTF-8, UTF-16 or an encoding of single bytes: it has NUL characters.")
    text = head[start:].decode("latin-1" if encoding == "utf-8" else encoding, "replace")
    lone_returns = "\r" in text[:-1] and "\n" not in _QUOTED.sub("", text)
    delimiter = keys.csv_delimiter
    if not whole:
        text = text[: max(text.rfind("\n"), text.rfind("\r")) + 1] or text
    if stated := re.match(r"sep=([ -~\t])\r?[\r\n]", text):  # Excel's own line
        delimiter = delimiter or stated[1]
        text = text[stated.end() :]
        start += len(stated[0].encode(encoding))
    if not delimiter and head[start:].translate(None, NUMERIC_BYTES):
        delimiter = _delimiter(text)
    delimiter = delimiter or ","
    if delimiter == keys.csv_decimal and not keys.csv_delimiter:  # one column, which has no delimiter
        delimiter = ";"
    if delimiter == keys.csv_decimal:
        raise UsageError("dataset.csv_delimiter and dataset.csv_decimal are the same. Change one.")
    decimal = keys.csv_decimal or ("." if delimiter == "," else _decimal(path, text, delimiter))
    return Dialect(delimiter, decimal, encoding, lone_returns), start
