"""Notices a call to the storage that does not return."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from dlio.errors import DlioError

# A probe returns, for each call under way, the seconds that it has taken and a function that describes it.
Probe = Callable[[], Iterable[tuple[float, Callable[[], str]]]]

_SLOW_CALL_SECONDS = 5
_SLOW_WORK_SECONDS = 20  # Work is many calls, or one that may flush gigabytes.
_QUIET_SECONDS = 20  # No warning follows another sooner than this.


def alert(message: str) -> None:
    """Warn of a wait that may never end. A program that has not set up logging gets it on standard error."""
    log = logging.getLogger("dlio")
    log.warning("%s", message)
    unheard = all(isinstance(handler, logging.NullHandler) for handler in (*log.handlers, *logging.root.handlers))
    if unheard and log.isEnabledFor(logging.WARNING) and logging.lastResort:
        logging.lastResort.handle(logging.makeLogRecord({"levelno": logging.WARNING, "msg": f"dlio: {message}"}))


class Watchdog:
    """The waits of one rank. Any thread may register its own, and another calls `inspect` now and then."""

    def __init__(self, rank: int) -> None:
        self.timeout = 0.0  # 0 means no limit.
        # Each time that a mount did not answer: the folder's key, and the Unix times of the start and the end.
        self.silences: list[tuple[str, float, float]] = []
        self._rank = rank
        self._warned = ""
        self._quiet_until = 0.0
        self._probes: dict[Probe, float] = {}  # Each has the seconds after which a wait gets a warning.

    @property
    def idle(self) -> bool:
        """Whether nothing is being watched."""
        return not self._probes

    @contextmanager
    def watching(self, probe: Probe, slow_seconds: float = _SLOW_CALL_SECONDS) -> Iterator[None]:
        """Consult `probe`, which may also raise a failure of its own."""
        self._probes[probe] = slow_seconds
        try:
            yield
        finally:
            self._probes.pop(probe, None)

    @contextmanager
    def doing(self, what: str) -> Iterator[Callable[[], None]]:
        """Watch work such as "writing PATH". Yield a function to call whenever it has made progress."""
        since = time.monotonic()

        def progress() -> None:
            nonlocal since
            since = time.monotonic()

        with self.watching(lambda: [(time.monotonic() - since, lambda: what)], _SLOW_WORK_SECONDS):
            yield progress

    def inspect(self) -> None:
        """Warn of a long wait, and raise for one beyond the timeout."""
        half_timeout = self.timeout / 2 or math.inf
        slow = [
            (seconds, describe)
            for probe, slow_seconds in self._probes.copy().items()
            for seconds, describe in probe()
            if seconds >= min(slow_seconds, half_timeout)
        ]
        if not slow:
            return
        seconds, describe = max(slow, key=lambda call: call[0])
        what = describe()
        if 0 < self.timeout <= seconds:
            raise DlioError(
                f"stalled: {what} has not returned for {seconds:.0f} s. "
                "Check the storage, or raise storage.stall_timeout if it is meant to be so slow."
            )
        if what != self._warned and time.monotonic() >= self._quiet_until:
            self._warned = what
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
            alert(f"Rank {self._rank} has been {what} for {seconds:.0f} s.")
