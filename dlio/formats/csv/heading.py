"""Finds where the data of a CSV table begins, below any title and header."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dlio._native import csvtext
from dlio._native.columns import Bytes
from dlio.errors import UsageError
from dlio.units import plural

_QUOTED = re.compile(rb'(?<![^,])(?:"[^"]*")+')
_FIELD = re.compile(rb'((?:"[^"]*")*[^,]*),')
_YEAR = re.compile(rb"(19|20)\d\d")
_NUMBER = 1
_TEXT = 2


class Heading(NamedTuple):
    """The rows above a table's data, and the table's width."""

    rows: int
    named: bool  # whether the last of those rows names the columns
    columns: int
    notes: tuple[str, ...] = ()


def _field_kinds(row: Bytes) -> Bytes:
    """Return the kind of each field of a row: `_TEXT`, `_NUMBER`, or 0 for a missing value."""
    text = row.tobytes()
    columns = (_QUOTED.sub(b"", text) if b'"' in text else text).count(b",") + 1
    words, numbers = np.zeros((2, columns), np.int64)
    csvtext.count_kinds(row, np.array([0, len(row)]), words, numbers)
    kinds: Bytes = (_TEXT * words + _NUMBER * numbers).astype(np.uint8)
    return kinds


def _fields(row: bytes) -> Iterator[bytes]:
    return (match[1].strip(b'" ') for match in _FIELD.finditer(row + b","))


def _advice(what: str, header: bool) -> str:
    taken = "a header" if header else "data"
    other = "false" if header else "true"
    return f"A CSV file begins with {what}, taken for {taken}. If that is wrong, set dataset.csv_header={other}."


def _has_numbers_as_names(rows: Sequence[bytes]) -> tuple[bool, tuple[str, ...]]:
    """Return whether the first of two rows is a header made of numbers, and a warning if that is in doubt.

    pandas writes 0, 1, 2, ... for a frame without column names, and many tables have a column for each year.
    """
    if len(rows) < 2:
        return False, ()
    pairs = []
    for above, below in zip(*map(_fields, rows), strict=False):
        if above and csvtext.is_number(above):
            if not above.isdigit() or len(above) >= 10:
                return False, ()
            pairs.append((above, below))
    if not pairs:
        return False, ()
    labels = [int(above) for above, _ in pairs]
    if labels == list(range(len(labels))):
        if not next(_fields(rows[0])) or any(b"." in below for _, below in pairs):
            return True, ()
        header = len(labels) > 1 and pairs[0][1] != b"%d" % len(labels)
        return header, (_advice("the row 0,1,2,...", header),)
    years = len(labels) > 1 and labels == sorted(set(labels)) and all(_YEAR.fullmatch(above) for above, _ in pairs)
    if years and not any(_YEAR.fullmatch(below) for _, below in pairs):
        return True, (_advice("a row of years", True),)
    return False, ()


def detect_heading(path: str, rows: Sequence[Bytes], stated: bool | None) -> Heading:
    """Find the title and header among a file's first `rows`, given without line ends.

    `stated` is the value of `dataset.csv_header`.
    """
    kinds = list(map(_field_kinds, rows))
    columns = Counter(map(len, reversed(kinds))).most_common(1)[0][0]
    body = np.array([row for row in kinds if len(row) == columns])
    # Judge which columns are numeric from the rows below the probable header.
    below = body[int(np.argmax((body == _NUMBER).any(axis=1))) or min(1, len(body) - 1) :]
    numeric = (below == _NUMBER).sum(axis=0) >= np.maximum((below == _TEXT).sum(axis=0), 1)
    if not numeric.any():
        header = len(rows) == 1 and not (kinds[0] == _NUMBER).any() if stated is None else stated
        if (body == _NUMBER).any() and not header:
            return Heading(0, False, columns)
        doubts = (_advice("a row of text", header),) if stated is None else ()
        return Heading(int(header), header, columns, doubts)

    above = 0  # the count of rows above the data
    named = 0  # the number, from 1, of the row that names the columns; 0 if none does
    for number, row in enumerate(kinds[:-1], 1):
        if len(row) != columns and (row == _TEXT).any():
            above = number
        elif len(row) != columns or stated is False:
            break
        elif (row[numeric] == _NUMBER).any():
            # A row with a number is data, unless it has a word too and no header came yet: "Report,2024" is a title.
            if named or not (row[numeric] == _TEXT).any():
                break
        elif (row[numeric] == _TEXT).any():
            above = number
            named = above
    notes: tuple[str, ...] = ()
    text = [row.tobytes() for row in rows[above : above + 2]]
    if stated is None and len(kinds[above]) == columns:
        rest = np.array([row for row in kinds[above + 1 :] if len(row) == columns]).reshape(-1, columns)
        word_above_numbers = (kinds[above] == _TEXT) & (rest == _NUMBER).any(axis=0) & ~(rest == _TEXT).any(axis=0)
        header, notes = _has_numbers_as_names(text)
        if word_above_numbers.any() and not named and not header:
            header = True
            notes = (_advice("a row of words and numbers", True),) if (kinds[above] == _NUMBER).any() else ()
        if named and notes:  # The row above names the columns, so this doubtful one is data.
            notes = ()
        elif header:
            above += 1
            named = above
    elif stated and not named:
        above += 1
        named = above
    if (
        above == 1
        and not named
        and columns == 2
        and all(re.fullmatch(rb"-?\d+(,\d+)?", row.tobytes()) for row in rows[1:])
        and stated is None
    ):
        raise UsageError(
            f"{path} may be one column with decimal commas, or two columns below a title. "
            "Set dataset.csv_decimal=, for the first, or dataset.csv_header=false for the second."
        )
    titles = above - 1 if named else above
    if titles:
        notes += (f"Passed over {plural(titles, 'row')} of text above the numbers of a CSV table, beside any header.",)
    return Heading(above, named == above > 0, columns, notes)
