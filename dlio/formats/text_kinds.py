"""Tells a table of numbers, JSON Lines, one JSON document and plain lines apart, by how a text begins."""

import json
import re
from collections import Counter

JSON_DOCUMENT = "json"  # It is no format of dlio's: such a file describes data.

_ROWS_EXAMINED = 40
_FIELDS_EXAMINED = 200  # of a row
_NUMBER = re.compile(r'"?([+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|[+-]?inf|nan?|n/a|null)"?', re.IGNORECASE)


def _is_json(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict | list)
    except (ValueError, RecursionError):
        return False


def _is_table(lines: list[str], delimiter: str | None) -> bool:
    """Return whether nearly all lines have one count of fields, of which many are numbers. None splits at blanks."""
    rows = [line.split(delimiter) for line in lines]
    width, count = Counter(map(len, rows)).most_common(1)[0]
    fields = [field for row in rows for field in map(str.strip, row[:_FIELDS_EXAMINED]) if field]
    short = [field for field in fields if len(field) < 100]
    # The plainest numbers are told without the regular expression, which takes five times as long.
    numbers = len([field for field in short if field.replace(".", "", 1).isdecimal() or _NUMBER.fullmatch(field)])
    enough = 2 * numbers > len(fields) or (delimiter is not None and width > 3 and 3 * numbers >= len(fields))
    enough |= delimiter == "\t" and width > 8 and 6 * numbers >= len(fields)  # as in Criteo's logs, with many hashes
    return numbers > 0 and enough and 4 * count >= 3 * len(rows)


def kind_of_text(text: str, *, whole: bool) -> str:
    """Return "csv", "jsonl", "text" or `JSON_DOCUMENT`. `whole` says that nothing follows `text`."""
    lines = [line.strip() for line in text.replace("\r", "\n").split("\n") if line.strip()]
    if not lines:
        return "text"
    if lines[0].startswith(("{", "[")):
        if _is_json(lines[0]):
            return "jsonl" if len(lines) > 1 else JSON_DOCUMENT
        if re.match(r'\s*(\[\s*)*(\{\s*["}]|["\]]|-?[\d.]+\s*,)', text):
            return JSON_DOCUMENT
    if not whole and len(lines) > 1:
        lines.pop()
    below_any_heading = lines[len(lines) // 2 :][-_ROWS_EXAMINED:]
    return "csv" if any(_is_table(below_any_heading, mark) for mark in (",", ";", "\t", "|", None)) else "text"
