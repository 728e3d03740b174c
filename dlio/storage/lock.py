"""A small file that one run at a time may hold. The note in it outlives a run that is killed."""

from abc import ABC, abstractmethod
from collections.abc import Callable


class LockedError(Exception):
    """Another run holds the lock. The text, if there is any, is advice to add to the message."""


class Lock(ABC):
    """The lock that one file stands for.

    A run calls `take_over`, tidies up after any earlier run, calls `hold`, and ends with `remove` or `release`.
    """

    @abstractmethod
    def take_over(self) -> bytes | None:
        """Return the note that a run left when it ended early, or None. Raise LockedError if that run is alive."""

    @abstractmethod
    def hold(self, note: str) -> None:
        """Hold the lock, with a JSON object as its note. Raise LockedError if another run was faster."""

    @abstractmethod
    def release(self) -> None:
        """Let other runs have the lock, and leave the note for them. This never fails."""

    @abstractmethod
    def remove(self) -> None:
        """Remove the file, and so release the lock."""

    def share(self) -> Callable[[], None] | None:
        """Lock a file that exists for reading, which needs no right to write.

        Return what unlocks it, or None if the store has no such locks.
        """
        return None

    def is_shared(self) -> bool:
        """Return whether some process has locked the file for reading."""
        return False
