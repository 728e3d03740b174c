"""Pairs the like experiments of two sets of runs, and finds what else differs between them."""

import math
from collections.abc import Collection, Sequence
from typing import Generic, NamedTuple, TypeVar

from dlio.documents import Model, means
from dlio.report.differing_keys import DifferingKeys
from dlio.report.record import RunRecord, Value, number

_ALWAYS_IGNORED = ("host", "train.seed")  # Runs that differ only in these are repeats.


_T = TypeVar("_T")


class Sides(Generic[_T], Model):
    """One value for each side of a comparison."""

    a: _T = means("For the baseline.")
    b: _T = means("For the runs that are compared with it.")

    def items(self) -> list[tuple[str, _T]]:
        return [("A", self.a), ("B", self.b)]


class Differences(Model):
    """The keys that differ between A and B, each with the values that each side has."""

    workload: dict[str, Sides[list[Value]]] = means("The settings.", factory=dict)
    system: dict[str, Sides[list[Value]]] = means("The hosts' hardware, software and names.", factory=dict)


class Pair(NamedTuple):
    """An experiment, by the keys that tell it from the others, with its repeats on each side."""

    keys: dict[str, Value]
    a: list[RunRecord]
    b: list[RunRecord]


def match(a: Sequence[RunRecord], b: Sequence[RunRecord], ignored: Collection[str]) -> list[Pair]:
    """Return every experiment. One that a side lacks has no runs there.

    A key that has one value in A and one in B is the change under test, and so plays no part.
    """
    sides = [DifferingKeys(side, (*_ALWAYS_IGNORED, *ignored)) for side in (a, b)]
    keys = list(dict.fromkeys(key for side in sides for key in side.varied))
    for side in sides:
        keys += side.separating_keys(keys)
    pairs: dict[tuple[Value, ...], Pair] = {}

    def pair_of(record: RunRecord) -> Pair:
        values = {key: record.flat.get(key) for key in keys}
        return pairs.setdefault(tuple(values.values()), Pair(values, [], []))

    for record in a:
        pair_of(record).a.append(record)
    for record in b:
        pair_of(record).b.append(record)
    return list(pairs.values())


def _values(records: Sequence[RunRecord], part: str) -> dict[str, list[Value]]:
    tables = [getattr(record, part) for record in records]
    keys = dict.fromkeys(key for table in tables for key in table if key != "path")
    return {key: list(dict.fromkeys(table.get(key) for table in tables)) for key in keys}


def _alike(key: str, first: list[Value], second: list[Value]) -> bool:
    sizes = [size for size in map(number, first + second) if size]
    if key.startswith("system.") and "memory" in key and len(sizes) == len(first + second):
        return math.isclose(min(sizes), max(sizes), rel_tol=0.005)  # Memory changes a little with each boot.
    return set(first) == set(second)


def differences(pairs: Sequence[Pair]) -> Differences:
    """Return the keys that differ within some pair, each with its values in those pairs."""
    found = Differences()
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
                    seen = section.setdefault(key, Sides(a=[], b=[]))
                    seen.a.extend(value for value in in_a if value not in seen.a)
                    seen.b.extend(value for value in in_b if value not in seen.b)
    return found
