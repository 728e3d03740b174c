"""Notices a call to the storage that does not return."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from dlio.errors import DlioError

# Gives the calls that are under way: how long each has taken, and a function that says what it is.
Probe = Callable[[], Iterable[tuple[float, Callable[[], str]]]]

_WARNING_SECONDS = 20


class Watchdog:
    """Any thread may say what it is waiting for. Another calls `inspect` now and then."""

    def __init__(self, rank: int) -> None:
        self.timeout = 0.0  # 0 is no watching
        self._rank, self._warned = rank, ""
        self._probes: set[Probe] = set()

    @contextmanager
    def watching(self, probe: Probe) -> Iterator[None]:
        """Consult `probe`, which may also raise a failure of its own."""
        self._probes.add(probe)
        try:
            yield
        finally:
            self._probes.discard(probe)

    @contextmanager
    def doing(self, what: str) -> Iterator[Callable[[], None]]:
        """Watch work such as "writing PATH". Yield a function to call whenever it has made progress."""
        since = time.monotonic()

        def progress() -> None:
            nonlocal since
            since = time.monotonic()

        with self.watching(lambda: [(time.monotonic() - since, lambda: what)]):
            yield progress

    def inspect(self) -> None:
        """Warn of a long wait, and raise for one beyond the timeout."""
        calls = [call for probe in list(self._probes) for call in probe()]
        seconds, describe = max(calls, key=lambda call: call[0], default=(0, str))
        if not self.timeout or seconds < min(_WARNING_SECONDS, self.timeout / 2):
            return
        what = describe()
        if seconds >= self.timeout:
            raise DlioError(
                f"stalled: {what} has not returned for {seconds:.0f} s. "
                "Check the storage, or raise storage.stall_timeout if it is meant to be so slow."
            )
        if what != self._warned:
            self._warned = what
            logging.getLogger("dlio").warning("Rank %d has been %s for %.0f s.", self._rank, what, seconds)
