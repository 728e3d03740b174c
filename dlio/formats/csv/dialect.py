"""Detects a CSV file's dialect: its delimiter, decimal mark and line ends.

The kernels parse only comma-separated text with decimal points, so other dialects are mapped onto that by a table.
"""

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
from dlio.formats.csv.encoding import UTF_8, detect_encoding, not_text
from dlio.workload.keys.dataset import DatasetKeys

_ROWS_EXAMINED = 200
_QUOTED = re.compile(r'"[^"]*"?')  # the closing quote may lie beyond the bytes that are examined
_WITH_COMMA = re.compile(r"\s*[+-]?\d*,\d+([eE][+-]?\d+)?\s*")
_WITH_POINT = re.compile(r"\s*[+-]?\d*\.\d+([eE][+-]?\d+)?\s*")
_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")


class Dialect(NamedTuple):
    """How a CSV file writes its table."""

    delimiter: str = ","
    decimal: str = "."  # the characters that may be the decimal mark
    encoding: str = UTF_8
    lone_returns: bool = False  # whether a CR alone ends a line

    @property
    def width(self) -> int:
        """The bytes that an ASCII character takes."""
        return 2 if self.encoding.startswith("utf_16") else 1

    @property
    def is_plain(self) -> bool:
        """Whether the kernels parse it as it is."""
        return self.width == 1 and self._replace(encoding=UTF_8) == Dialect()

    def normalised(self, raw: Bytes, pieces: Ints) -> tuple[Bytes, Ints]:
        """Return the pieces as comma-separated text with decimal points, a byte for each character."""
        if self.is_plain:
            return raw, pieces
        changes = {",": "?", ".": "?"} | dict.fromkeys(self.decimal, ".") | {self.delimiter: ","}
        if self.lone_returns:
            changes["\r"] = "\n"
        mapping = bytes.maketrans("".join(changes).encode(), "".join(changes.values()).encode())
        return csvtext.normalise(raw, pieces, mapping, self.width, int(self.encoding == "utf_16_be"))

    def plain(self, raw: Bytes) -> Bytes:
        """Return all of `raw`, normalised."""
        whole = table(1)
        whole[0, LENGTH] = len(raw)
        return self.normalised(raw, whole)[0]

    def describe(self) -> str:
        marks = "decimal commas" if "," in self.decimal else "decimal points"
        return f"separated by {self.delimiter!r}, with {marks}" + (", in UTF-16" if self.width == 2 else "")


def _rows(text: str, delimiter: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):  # such as a field beyond the module's limit
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        rows.extend(islice((row for row in reader if any(map(str.strip, row))), _ROWS_EXAMINED))
    return rows


def _is_number(field: str, delimiter: str) -> bool:
    plain = field.strip().encode(errors="replace")
    return bool(plain) and csvtext.is_number(plain if delimiter == "," else plain.replace(b",", b"."))


class _DelimiterFit(NamedTuple):
    """How well a delimiter splits a text into a table."""

    rectangular: bool  # whether every row has the same width
    numbers: float  # the mean count of numbers in a row


def _fit(text: str, delimiter: str) -> _DelimiterFit | None:
    """Return how well a delimiter fits, or None if it does not split half of the rows into one width above 1."""
    rows = _rows(text, delimiter) if delimiter in text else []
    width, count = Counter(map(len, reversed(rows))).most_common(1)[0] if rows else (1, 0)
    last = [row[:50] for row in rows if len(row) == width][-20:]
    fields = [field for row in last for field in row]
    numbers = sum(_is_number(field, delimiter) for field in fields)
    if width == 1 or 2 * count < len(rows) or (delimiter == " " and numbers < 0.7 * len(fields)):
        return None
    cuts_quotes = delimiter != "," and any(field.count('"') % 2 and re.search(',"|",', field) for field in fields)
    return None if cuts_quotes else _DelimiterFit(count == len(rows), numbers / len(last))


def _delimiter(text: str) -> str:
    """Return the delimiter that fits best.

    The comma is compared last, because decimal commas and lists within a field make it fit tables that it does not
    separate.
    """
    fits = {mark: fit for mark in ";\t| " if (fit := _fit(text, mark))}
    comma = _fit(text, ",")
    other = max(fits, key=lambda mark: fits[mark][::-1], default=",")
    if not comma or not fits:
        return other
    fit = fits[other]
    if comma.rectangular != fit.rectangular and (fit.rectangular or comma.numbers > fit.numbers or other == " "):
        return other if fit.rectangular else ","
    return other if fit.numbers >= comma.numbers or (other == "\t" and fit.numbers) else ","


def _decimal(path: str, text: str, delimiter: str) -> str:
    """Return the characters that may be the decimal mark, in a table whose delimiter is not the comma."""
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


def detect_dialect(
    path: str, head: bytes, keys: DatasetKeys, *, whole: bool, decompressed: bool
) -> tuple[Dialect, int]:
    """Return the dialect of a file that begins with `head`, and the offset of its first line.

    `whole` says that `head` is all of the file, and `decompressed` that the file holds it compressed.
    """
    detected = detect_encoding(head, whole=whole)
    if detected is None:
        raise not_text(path, head, decompressed=decompressed)
    encoding, start, text = detected
    lone_returns = "\r" in text[:-1] and "\n" not in _QUOTED.sub("", text)
    delimiter = keys.csv_delimiter
    if not whole:
        text = text[: max(text.rfind("\n"), text.rfind("\r")) + 1] or text
    if stated := re.match(r"sep=([ -~\t])\r?[\r\n]", text):  # Excel may name the delimiter in a first line
        delimiter = delimiter or stated[1]
        text = text[stated.end() :]
        start += len(stated[0].encode(encoding))
    if not delimiter and not csvtext.has_only_numbers(head[start:]):
        delimiter = _delimiter(text)
    delimiter = delimiter or ","
    # A table of one column has no delimiter, so take any other.
    if delimiter == keys.csv_decimal and not keys.csv_delimiter:
        delimiter = ";"
    if delimiter == keys.csv_decimal:
        raise UsageError("dataset.csv_delimiter and dataset.csv_decimal are the same. Change one.")
    decimal = keys.csv_decimal or ("." if delimiter == "," else _decimal(path, text, delimiter))
    return Dialect(delimiter, decimal, encoding, lone_returns), start
