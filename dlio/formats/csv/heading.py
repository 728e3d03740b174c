"""Where a table's data begins: below any title, and below its header."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dlio._native import csvtext
from dlio._native.columns import Bytes
from dlio.errors import UsageError
from dlio.units import plural

_QUOTED = re.compile(rb'(?<![^,])(?:"[^"]*")+')
_FIELD = re.compile(rb'((?:"[^"]*")*[^,]*),')
_YEAR = re.compile(rb"(19|20)\d\d")


class Heading(NamedTuple):
    rows: int  # above the data
    named: bool  # whether the last of them names the columns
    columns: int
    notes: tuple[str, ...] = ()


def _kinds(row: Bytes) -> Bytes:
    """Return for each field 2 if it is text, 1 if it is a number, and 0 if it is missing."""
    columns = _QUOTED.sub(b"", row.tobytes()).count(b",") + 1
    words, numbers = np.zeros((2, columns), np.int64)
    csvtext.count_kinds(row, np.array([0, len(row)]), words, numbers)
    kinds: Bytes = (2 * words + numbers).astype(np.uint8)
    return kinds


def _advice(what: str, header: bool) -> str:
    taken = "a header" if header else "data"
    other = "false" if header else "true"
    return f"A CSV file begins with {what}, taken for {taken}. If that is wrong, set dataset.csv_header={other}."


def _has_numbers_as_names(rows: Sequence[bytes]) -> tuple[bool, tuple[str, ...]]:
    """pandas writes the columns' numbers where a frame has no names, and many tables have a column for each year."""
    if len(rows) < 2:
        return False, ()
    first, second = ([x.strip(b'" ') for x in _FIELD.findall(row + b",")] for row in rows)
    pairs = [(a, b) for a, b in zip(first, second, strict=False) if a and csvtext.is_number(a)]
    if not pairs or not all(above.isdigit() and len(above) < 10 for above, _ in pairs):
        return False, ()
    labels = [int(above) for above, _ in pairs]
    if labels == list(range(len(labels))):
        if not first[0] or any(b"." in below for _, below in pairs):
            return True, ()
        header = len(labels) > 1 and pairs[0][1] != b"%d" % len(labels)
        return header, (_advice("the row 0,1,2,...", header),)
    years = len(labels) > 1 and labels == sorted(set(labels)) and all(_YEAR.fullmatch(above) for above, _ in pairs)
    if years and not any(_YEAR.fullmatch(below) for _, below in pairs):
        return True, (_advice("a row of years", True),)
    return False, ()


def judge_heading(path: str, rows: Sequence[Bytes], stated: bool | None) -> Heading:
    """`rows` are the first few, without their line ends. `stated` is `dataset.csv_header`."""
    kinds = list(map(_kinds, rows))
    columns = Counter(map(len, reversed(kinds))).most_common(1)[0][0]
    body = np.array([row for row in kinds if len(row) == columns])
    below = body[int(np.argmax((body == 1).any(axis=1))) or min(1, len(body) - 1) :]
    numeric = (below == 1).sum(axis=0) >= np.maximum((below == 2).sum(axis=0), 1)
    if not numeric.any():
        header = len(rows) == 1 and not (kinds[0] == 1).any() if stated is None else stated
        if not (body == 1).any() or header:
            return Heading(
                int(header), header, columns, () if stated is not None else (_advice("a row of text", header),)
            )
        return Heading(0, False, columns)

    above = 0
    named = 0  # each counts the rows up to the last of its kind
    for number, row in enumerate(kinds[:-1], 1):
        if len(row) != columns and (row == 2).any():
            above = number
        elif len(row) != columns or stated is False:
            break
        elif (row[numeric] == 1).any():  # a title may have a number, but then a word too, and a header below it
            if named or not (row[numeric] == 2).any():
                break
        elif (row[numeric] == 2).any():
            above = number
            named = above
    notes: tuple[str, ...] = ()
    text = [row.tobytes() for row in rows[above : above + 2]]
    if stated is None and len(kinds[above]) == columns:
        rest = np.array([row for row in kinds[above + 1 :] if len(row) == columns]).reshape(-1, columns)
        word_above_numbers = (kinds[above] == 2) & (rest == 1).any(axis=0) & ~(rest == 2).any(axis=0)
        header, notes = _has_numbers_as_names(text)
        if word_above_numbers.any() and not named and not header:
            header = True
            notes = (_advice("a row of words and numbers", True),) * bool((kinds[above] == 1).any())
        if header and not (named and notes):
            above = above + 1
            named = above
    elif stated and not named:
        above = above + 1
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
    if titles := above - bool(named):
        notes += (f"Passed over {plural(titles, 'row')} of text above the numbers of a CSV table, beside any header.",)
    return Heading(above, named == above > 0, columns, notes)
