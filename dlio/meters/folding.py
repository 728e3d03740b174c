"""Keeps a list with an entry for each epoch, or each checkpoint, from growing with a long run."""

from collections.abc import Callable
from typing import Protocol, TypeVar

MOST_LISTED = 1000  # A run that is known to have no more than this lists each one.
MOST_ENTRIES = 128  # in the list of any other run


class Entry(Protocol):
    @property
    def merged(self) -> int:
        """How many consecutive ones it stands for."""


E = TypeVar("E", bound=Entry)


def fold(entries: list[E], merge: Callable[[E, E], E]) -> None:
    """Merge neighbours as needed, after an entry has been added. Another thread sees the list before or after.

    The first entry, which is often the cold one, stays by itself. The others but the last stand for equally many.
    """
    if len(entries) > 3 and entries[-2].merged < entries[1].merged:
        entries[-2:] = [merge(entries[-2], entries[-1])]
    elif len(entries) > MOST_ENTRIES:
        paired = len(entries) - 1 + len(entries) % 2
        entries[1:paired] = list(map(merge, entries[1:paired:2], entries[2:paired:2]))
