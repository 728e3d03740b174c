"""Finds the series among the names in an HDF5 file: `scan_000/image`, `scan_001/image` and so on are `scan_*/image`."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from dlio.formats.split_names import is_split_name

_NUMBER = re.compile(r"\d+")
_COUNTER = re.compile(r"^\d+$|(?<!\d)0\d")  # a bare number, or one that is padded with zeros
_LEAST_NUMBERED = 4  # Fewer may be different things, as `u10` and `u100` are.
_LEAST_IDENTIFIED = 8  # of names that all have digits and follow no pattern, as hashes do
_LEAST_UNNUMBERED = 64


def natural_order(names: Iterable[str]) -> list[str]:
    """Return the names sorted with their numbers by value."""
    return sorted(names, key=lambda name: _NUMBER.sub(lambda number: number[0].zfill(40), name))


def _patterns_of(siblings: Collection[str]) -> dict[str, str]:
    """Return the pattern of each of these names that belongs to a series."""
    alike = defaultdict(list)
    for name in siblings:
        alike[_NUMBER.sub("*", name)].append(name)
    numbered = {
        name: pattern
        for pattern, names in alike.items()
        if len(names) >= _LEAST_NUMBERED or (len(names) > 1 and any(map(_COUNTER.search, names)))
        for name in names
    }
    # Some of many hashes differ only in their digits by chance, so the patterns count only if they are few.
    with_digits = {pattern: names for pattern, names in alike.items() if "*" in pattern}
    if len(with_digits) >= _LEAST_IDENTIFIED and len(with_digits) >= 0.8 * len(alike):
        identified = siblings if len(alike) >= _LEAST_UNNUMBERED else [n for ns in with_digits.values() for n in ns]
        return dict.fromkeys(identified, "*")
    return dict.fromkeys(siblings, "*") if len(alike) >= _LEAST_UNNUMBERED else numbered


def find_series(names: Iterable[str]) -> dict[str, list[str]]:
    """Group names by their patterns. A name that belongs to no series is its own pattern."""
    steps = {name: name.split("/") for name in names}
    for depth in range(max(map(len, steps.values()), default=0)):
        # Groups and datasets are never in one series.
        siblings = defaultdict(list)
        for path in steps.values():
            if depth < len(path):
                siblings[len(path) == depth + 1, *path[:depth]].append(path)
        for paths in siblings.values():
            patterns = _patterns_of({path[depth] for path in paths})
            for path in paths:
                path[depth] = patterns.get(path[depth], path[depth])
    series = defaultdict(list)
    for name, path in steps.items():
        series["/".join(path)].append(name)
    return series


def _are_one_series(parents: list[list[str]]) -> bool:
    """Return whether these groups are samples, and not splits or different things such as `obs` and `next_obs`."""
    if len(set(map(len, parents))) > 1:
        return False
    varied = False
    for steps in map(set, zip(*parents, strict=True)):
        if len(steps) > 1 and any(map(is_split_name, steps)):
            return False
        differ_in_words = len({_NUMBER.sub("*", step) for step in steps}) > 1
        if differ_in_words and (varied or len(parents) < _LEAST_NUMBERED):
            return False
        varied = varied or len(steps) > 1
    return True


def matching(names: Iterable[str], key: str) -> list[str]:
    """Return the names that are `key`, or else those of one series that end in it. `*` stands for part of a step."""
    wanted = key.strip("/").replace("[", "[[]").split("/")
    parents = {}
    for name in names:
        path = name.split("/")
        if len(path) >= len(wanted) and all(map(fnmatchcase, path[-len(wanted) :], wanted)):
            parents[name] = path[: -len(wanted)]
    exact = [name for name, parent in parents.items() if not parent]
    return exact or (list(parents) if _are_one_series(list(parents.values())) else [])
