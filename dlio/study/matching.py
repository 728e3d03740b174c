"""Pairs the like experiments of two sets of runs, and finds what else differs between them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from dlio.report.factors import Factors
from dlio.report.record import RunRecord, Value, number

_CHANCE = ("host", "train.seed")  # where these differ, runs are repeats all the same


_T = TypeVar("_T")


@dataclass(frozen=True)
class Sides(Generic[_T]):
    """One value for the baseline, A, and one for the runs that are held against it, B."""

    a: _T
    b: _T

    def items(self) -> list[tuple[str, _T]]:
        return [("A", self.a), ("B", self.b)]


@dataclass(frozen=True)
class Differences:
    """The keys that differ between A and B, each with the values that each side has."""

    workload: dict[str, Sides[list[Value]]]
    system: dict[str, Sides[list[Value]]]


class Pair(NamedTuple):
    """An experiment, by the keys that tell it from the others, with its repeats on each side."""

    keys: dict[str, Value]
    a: list[RunRecord]
    b: list[RunRecord]


def match(a: Sequence[RunRecord], b: Sequence[RunRecord], ignored: Collection[str]) -> list[Pair]:
    """Return every experiment. One that a side lacks has no runs there.

    A key that has one value in A and one in B is the change under test, and so plays no part.
    """
    sides = [Factors(side, (*_CHANCE, *ignored)) for side in (a, b)]
    keys = list(dict.fromkeys(key for side in sides for key in side.varied))
    for side in sides:
        keys += side.beyond(keys)
    pairs: dict[tuple[Value, ...], Pair] = {}
    for name, records in (("a", a), ("b", b)):
        for record in records:
            values = {key: record.flat.get(key) for key in keys}
            getattr(pairs.setdefault(tuple(values.values()), Pair(values, [], [])), name).append(record)
    return list(pairs.values())


def _values(records: Sequence[RunRecord], part: str) -> dict[str, list[Value]]:
    tables = [getattr(record, part) for record in records]
    keys = dict.fromkeys(key for table in tables for key in table if key != "path")
    return {key: list(dict.fromkeys(table.get(key) for table in tables)) for key in keys}


def _alike(key: str, first: list[Value], second: list[Value]) -> bool:
    sizes = [size for size in map(number, first + second) if size]
    if key.startswith("system.") and "memory" in key and len(sizes) == len(first + second):
        return math.isclose(min(sizes), max(sizes), rel_tol=0.005)  # it changes a little with each boot
    return set(first) == set(second)


def differences(pairs: Sequence[Pair]) -> Differences:
    """Return the keys that differ within some pair, each with its values in those pairs."""
    found = Differences({}, {})
    for pair in pairs:
        one_tool = len({record.settings.get("tool") for record in pair.a + pair.b}) == 1
        for part in ("settings", "system"):
            a = _values(pair.a, part)
            b = _values(pair.b, part)
            # What one side's tool does not record is unknown, and not unset.
            for key in a | b if one_tool and a and b else [key for key in a if key in b]:
                in_a = a.get(key, [None])
                in_b = b.get(key, [None])
                if not _alike(key, in_a, in_b):
                    section = found.system if part == "system" or key == "host" else found.workload
                    seen = section.setdefault(key, Sides([], []))
                    seen.a.extend(value for value in in_a if value not in seen.a)
                    seen.b.extend(value for value in in_b if value not in seen.b)
    return found
