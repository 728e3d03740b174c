"""Checks that the keys of a sample lie in the same groups, where each key is a series of arrays."""

from collections.abc import Sequence
from itertools import takewhile, zip_longest
from typing import NamedTuple

from dlio.errors import UsageError
from dlio.units import plural

_DIGITS = "0123456789"


class SeriesMember(NamedTuple):
    """One array of a series, and how many samples it gives."""

    name: str
    samples: int


def _shared_length(names: Sequence[str]) -> int:
    """Return how far all names begin alike, short of a number in which they differ."""
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(min(names), max(names), strict=False))
    return len("".join(letter for letter, _ in shared).rstrip(_DIGITS))


def _marks(members: Sequence[SeriesMember]) -> list[str]:
    """Return what tells each name from the others: `7` of `scan_007/image`, and of `labels/7`."""
    names = [member.name for member in members]
    start = _shared_length(names)
    end = _shared_length([name[start:][::-1] for name in names])
    return [name[start : len(name) - end].lstrip("0") for name in names]


def check_paired(place: str, first: Sequence[SeriesMember], other: Sequence[SeriesMember]) -> None:
    """Refuse two series whose samples would be paired by their positions, and not by their groups."""
    marked = (zip(_marks(members), members, strict=True) for members in (first, other))
    for one, another in zip_longest(*marked):
        if one and another and (one[0], one[1].samples) == (another[0], another[1].samples):
            continue
        seen = [f"{member.name} ({plural(member.samples, 'sample')})" for _, member in filter(None, (one, another))]
        raise UsageError(
            f"the keys of a sample must lie in the same groups, and be equally many in each. In {place}, {seen[0]} "
            f"would go with {seen[1] if seen[1:] else 'nothing'}. Complete the groups, or name one key in dataset.key."
        )
