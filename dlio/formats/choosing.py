"""Chooses the array that holds the samples, in a file that has several."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from dlio.errors import AmbiguousArrayError, UsageError
from dlio.units import format_bytes

USUAL_KEYS = ("image", "records", "records_0", "x")  # the names that are tried, in order, if dataset.key is unset
# A run that would pass over more than this share of a dataset's bytes is refused, unless the user chose so.
LARGE_SHARE = 0.1

_TARGET_NAME = re.compile(r"(.*[/_.])?(y|labels?|targets?|class(es)?|cls)(_[*])?", re.IGNORECASE)
_IDENTIFIER_NAME = re.compile(r"(.*[/_.])?(ids?|index|indices|(file)?names?|keys?)", re.IGNORECASE)
_LABEL_BYTES = 16  # for each sample. A few numbers beside a larger sample are labels, whatever they are called.
_NAMED_LABEL_BYTES = 128  # enough for a one-hot vector or a name, and too little for a mask
_MOST_LISTED = 20


class ArraySize(NamedTuple):
    """An array's length on its first axis, or 1 if it has none, and its bytes before any compression."""

    rows: int
    bytes: int


def is_label_name(name: str) -> bool:
    return bool(_TARGET_NAME.fullmatch(name) or _IDENTIFIER_NAME.fullmatch(name))


def is_label(name: str, size: ArraySize, data: ArraySize) -> bool:
    """Return whether an array is a small label beside the samples in `data`."""
    each = size.bytes / max(size.rows, 1)
    # A class number may outweigh a tiny sample. DLIO puts the samples on the last axis, so the rows need not agree.
    if _TARGET_NAME.fullmatch(name) and each <= _LABEL_BYTES and size.rows <= data.bytes:
        return True
    if 2 * size.bytes > data.bytes:
        return False
    return each <= _NAMED_LABEL_BYTES if is_label_name(name) else each <= _LABEL_BYTES and size.rows in (1, data.rows)


def _leaves_little(chosen: str, sizes: Mapping[str, ArraySize]) -> bool:
    """Return whether all arrays but `chosen` are labels, or are together a small share."""
    data = sizes[chosen]
    others = {name: size for name, size in sizes.items() if name != chosen}
    labels = {name for name, size in others.items() if is_label(name, size, data)}
    rest = sum(size.bytes for name, size in others.items() if name not in labels)
    # Many narrow arrays are the columns of a table, though each alone could be a label.
    narrow = sum(others[name].bytes for name in labels if not _TARGET_NAME.fullmatch(name))
    return rest <= LARGE_SHARE * (rest + data.bytes) and 2 * narrow <= data.bytes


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
        name = wanted if wanted in sizes else wanted.strip("/")
        if name not in sizes:
            raise ask_for_key(path, f"nothing named {wanted}", sizes)
        return name
    by_size = sorted(sizes, key=lambda name: -sizes[name].bytes)
    usual = [name for name in USUAL_KEYS if name in sizes]
    unlabelled = [name for name in by_size if not is_label_name(name)]
    for name in (*usual, *unlabelled[:1], by_size[0]):
        if _leaves_little(name, sizes):
            return name
    raise ask_for_key(path, "several arrays", sizes)
