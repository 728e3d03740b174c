"""Chooses the array that holds the samples, in a file that has several."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from dlio.errors import AmbiguousArrayError, UsageError
from dlio.units import format_bytes

USUAL_KEYS = ("image", "records", "records_0", "x")  # the names that are tried, in order, if dataset.key is unset
# A run that would pass over more than this share of a dataset's bytes is refused, unless the user chose so.
LARGE_SHARE = 0.1

_LABEL_NAME = re.compile(
    r"(.*[/_.])?(y|labels?|targets?|class(es)?|cls|ids?|index|indices|names?|keys?)", re.IGNORECASE
)
_LABEL_BYTES = 16  # for each sample. A few numbers beside a larger sample are labels, whatever they are called.
_NAMED_LABEL_BYTES = 1024
_MOST_LISTED = 20


class ArraySize(NamedTuple):
    """An array's length on its first axis, or 1 if it has none, and its bytes before any compression."""

    rows: int
    bytes: int


def is_label(name: str, size: ArraySize, data: ArraySize) -> bool:
    """Return whether an array is a small label beside the samples in `data`."""
    each = size.bytes / max(size.rows, 1)
    if _LABEL_NAME.fullmatch(name):
        return each <= _LABEL_BYTES or (each <= _NAMED_LABEL_BYTES and 2 * size.bytes <= data.bytes)
    return size.rows == data.rows and each <= _LABEL_BYTES and 2 * size.bytes <= data.bytes


def ask_for_key(path: str, problem: str, sizes: Mapping[str, ArraySize]) -> AmbiguousArrayError:
    """Return the refusal that lists a file's arrays, the largest first."""
    names = sorted(sizes, key=lambda name: -sizes[name].bytes)
    listed = ", ".join(f"{name} ({format_bytes(sizes[name].bytes)})" for name in names[:_MOST_LISTED])
    more = ", ..." if len(names) > _MOST_LISTED else ""
    message = f"{path} holds {problem}. Set dataset.key to one, or to a list of several, of: {listed}{more}."
    return AmbiguousArrayError(message, tuple(names))


def choose_array(path: str, sizes: Mapping[str, ArraySize], wanted: str | None) -> str:
    """Return `wanted`, or else the array beside which all others are labels or small."""
    if not sizes:
        raise UsageError(f"{path} holds no array.")
    if wanted is not None:
        if wanted.strip("/") not in sizes:
            raise ask_for_key(path, f"nothing named {wanted}", sizes)
        return wanted.strip("/")
    unlabelled = [name for name in sizes if not _LABEL_NAME.fullmatch(name)] or list(sizes)
    largest = max(unlabelled, key=lambda name: sizes[name].bytes)
    for name in (*(name for name in USUAL_KEYS if name in sizes), largest):
        data = sizes[name]
        rest = sum(size.bytes for other, size in sizes.items() if other != name and not is_label(other, size, data))
        if rest <= LARGE_SHARE * (rest + data.bytes):
            return name
    raise ask_for_key(path, "several arrays", sizes)
