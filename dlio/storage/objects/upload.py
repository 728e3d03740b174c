"""One object being written."""

from collections.abc import Callable
from typing import NamedTuple

from dlio.errors import DlioError
from dlio.storage.sink import Sink

PART_BYTES = 16 << 20  # unless a key says otherwise


class RewoundError(DlioError):
    """A writer went back to a part that has been sent."""

    def __init__(self, path: str) -> None:
        super().__init__(f"cannot write {path}: its writer went back to a part that has been sent.")


class UploadHooks(NamedTuple):
    """How an upload reports to its engine. Each may raise to stop it. Times are by `perf_counter`."""

    alive: Callable[[], None]  # is called on the writer's thread whenever there is progress
    # It is told when a part that has just been sent began, and its size. It waits for any bandwidth limit.
    sent: Callable[[float, int], None]
    timed: Callable[[float, int, int], None]  # is told the start, offset and size of a request that has just ended


class Upload(Sink):
    """A file object that sends parts as the writer leaves them behind. Going back too far raises RewoundError."""

    def complete(self) -> None:
        """Make the object appear."""
        raise NotImplementedError

    def drop(self) -> None:
        """Let go of everything, and of the parts on the server unless they have become an object."""
        raise NotImplementedError
