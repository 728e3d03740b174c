"""Numbered series of files, such as train-00003-of-00008: their order, and that none is missing."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from dlio._native.columns import Ints
from dlio._native.names import dealt_names, grouped, shard_numbers
from dlio._native.paths import ListedPaths
from dlio._native.sorting import sorted_order
from dlio.errors import UsageError

_NUMBERED = re.compile(r"(?<!\d)(\d{1,18})[-_]of[-_](\d{1,18})(?!\d)", re.ASCII)  # as `shard_numbers` reads it
_COUNTED = re.compile(r"((?:.*\D)?)(\d{3,18})((?:\.[A-Za-z]\w*)*)", re.ASCII)  # The number ends the stem.
# In the other formats a file is often one sample, whose number is its id.
_SHARDED_FORMATS = ("webdataset", "tfrecord", "parquet", "arrow", "jsonl")
_MOST_SPAN = 2  # of a series' numbers, in times their count


def _is_dealt(paths: ListedPaths) -> bool:
    """Return whether files were generated as one series, and dealt into subfolders."""
    if len(grouped(paths, by_name=False)[0]) == 1:
        return False
    names = dealt_names(paths)
    return names is not None and bool(np.diff(np.sort(names)).all())


def reading_order(paths: ListedPaths) -> Ints:
    """Sort files naturally by path, or by name if they were generated as one series and dealt into subfolders."""
    return sorted_order(paths, naturally=True, by_name=_is_dealt(paths))


def _incomplete(series: Ints, numbers: Ints, totals: Ints) -> Ints:
    """Return the places of the files whose series has fewer different numbers than its total."""
    order = np.lexsort((numbers, series))
    begins = np.diff(series[order], prepend=series[order[:1]] - 1) != 0
    is_new = begins | (np.diff(numbers[order], prepend=-1) != 0)
    group = np.cumsum(begins) - 1
    places: Ints = order[np.bincount(group, is_new)[group] < totals[order]]
    return places


def _missing_name(path: str, numbers: Ints) -> str:
    """Return the first path that a series lacks. It counts from 0, unless its total is among its numbers."""
    match = _NUMBERED.search(path, path.rfind("/") + 1)
    assert match
    first = int(int(match[2]) in numbers and 0 not in numbers)
    missing = np.setdiff1d(np.arange(first, first + len(numbers) + 1), numbers)[0]
    width = len(match[1]) if match[1].startswith("0") else 1
    return f"{path[: match.start(1)]}{missing:0{width}}{path[match.end(1) :]}"


def check_numbering(paths: ListedPaths, *, only_if_one_series: bool) -> None:
    """Raise if a series lacks a number, both in its own folder and together with its like in other folders."""
    if only_if_one_series and not _NUMBERED.search(os.path.basename(paths[0])):
        return
    rows = shard_numbers(paths)
    files = np.flatnonzero(rows[2] <= rows[3])
    if only_if_one_series and len(files) < len(paths):
        return
    names, in_folder, numbers, totals = rows if len(files) == len(paths) else rows[:, files]
    if not len(files) or (only_if_one_series and (names != names[0]).any()):
        return
    short = _incomplete(in_folder, numbers, totals)
    for name in np.unique(names[short]):
        members = short[names[short] == name]
        is_dealt = len(np.unique(numbers[members])) == len(members)  # into subfolders
        if is_dealt and len(members) >= totals[members[0]]:
            continue
        if not is_dealt:
            members = members[in_folder[members] == in_folder[members[0]]]
        example = members[numbers[members].argmin()]
        raise UsageError(
            f"{_missing_name(paths[files[example]], numbers[members])} is missing from its numbered series, of which "
            f"{len(members)} of {totals[example]} are there. Restore it, or read those with a pattern in "
            f"dataset.data_folder, such as {os.path.join(os.path.dirname(paths[files[example]]), '*')}."
        )


def _counted(paths: Iterable[str]) -> dict[tuple[str, int, str], set[int]]:
    """Return the numbers of each series, by what precedes its counter in a name, the counter's width and the rest."""
    series = defaultdict(set)
    for path in paths:
        if (match := _COUNTED.fullmatch(path, path.rfind("/") + 1)) and not _NUMBERED.search(match[0]):
            series[match[1], len(match[2]), match[3]].add(int(match[2]))
    return series


def check_counting(every: ListedPaths, files: Ints, name: str) -> None:
    """Raise if shards of the format `name`, which are counted as in shard-000007.tar, lack a number between two.

    A shard that lies in another folder, or in another split, is not missing. Numbers that are mostly absent are ids.
    """
    if name not in _SHARDED_FORMATS:
        return
    everywhere = functools.cache(lambda: _counted(every))
    for (start, width, end), numbers in _counted(every.chosen(files)).items():
        span = range(min(numbers), max(numbers) + 1)
        if len(numbers) < len(span) <= _MOST_SPAN * len(numbers) and span.start <= 1:
            for missing in sorted(set(span) - everywhere()[start, width, end])[:1]:
                before = f"{start}{missing - 1:0{width}}{end}"
                folder = next(os.path.dirname(path) for path in every if os.path.basename(path) == before)
                raise UsageError(
                    f"{os.path.join(folder, f'{start}{missing:0{width}}{end}')} is missing from its numbered series, "
                    f"of which {len(numbers)} of {len(span)} are there. Restore it, or read those with a pattern in "
                    f"dataset.data_folder, such as {os.path.join(folder, '*')}."
                )
