"""The cluster of one process, and the guard that ends a run which cannot end itself."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

from numpy.typing import NDArray

from dlio.cluster.signals import StuckSignals
from dlio.cluster.watchdog import Watchdog, alert
from dlio.errors import exit_status
from dlio.threads import start_thread

T = TypeVar("T")
FatalHandler = Callable[[BaseException], None]

TICK_SECONDS = 0.05
GRACE_SECONDS = 6.0  # from a failure until ranks that have not wound down are taken to be stuck
_SIGNAL_SECONDS = 0.5  # for the main thread to take a signal
_ON_FATAL_SECONDS = 4.0


def _say(on_fatal: FatalHandler, failure: BaseException) -> None:
    """Last words may write a result, to the very mount that does not answer."""
    thread = start_thread("on-fatal", lambda: on_fatal(failure))
    thread.join(_ON_FATAL_SECONDS)
    if thread.is_alive():
        alert(f"No result could be written in time. The run ends: {str(failure) or 'interrupted.'}")


class Cluster:
    """One process alone. Every rank must make the same calls to `sync`, `gather`, `first` and `reduce`."""

    rank = 0
    size = 1
    hosts: tuple[str, ...] = (socket.gethostname(),)  # of each rank

    def __init__(self) -> None:
        self.watchdog = Watchdog(self.rank)
        self._failure: BaseException | None = None  # known, but perhaps not yet to the main thread
        self._failed_at = 0.0
        self._over = False  # the outcome is decided, and later failures and signals change nothing
        self._lock = threading.RLock()

    @property
    def neighbours(self) -> list[int]:
        """The ranks on this host, this one among them."""
        return [rank for rank, host in enumerate(self.hosts) if host == self.hosts[self.rank]]

    def check(self) -> None:
        """Raise if the run has failed, here or on another rank. Long work and long waits call this now and then."""
        if self._failure:
            raise self._failure

    def sync(self, figure: float = 0) -> float:
        """Wait for every rank, and return the largest `figure` that any gave."""
        self.check()
        return figure

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        return [value]

    def first(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 alone, and return its value on every rank."""
        return work()

    def reduce(self, values: NDArray[Any], operation: Literal["SUM", "BXOR"]) -> None:
        """Combine `values` over all ranks, in place."""

    def private_communicator(self) -> Any:
        """Return a communicator of all ranks, for another thread's use. Every rank calls this."""
        raise NotImplementedError("one process has nobody to talk to")

    def fail(self, error: BaseException) -> None:
        """Make `check` raise, soon on every rank. Any thread may call this, and so may a signal handler."""
        with self._lock:
            if not self._over and not self._failure:
                self._failed_at = time.monotonic()
                self._failure = error

    def give_up(self, error: BaseException) -> None:
        """As `fail`, where the main thread is known to be stuck, so that the guard does not wait for it."""
        self.fail(error)
        self._failed_at -= GRACE_SECONDS

    def note_lone_failure(self, error: BaseException) -> None:
        """Note a failure that other ranks know nothing of, for them to be told if this process now ends."""

    def _settle(self) -> None:
        with self._lock:
            self._over = True
            self._failure = None

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make an exception on any rank an exception on all, with one message."""
        try:
            yield
        except BaseException:
            self._settle()
            raise

    @contextmanager
    def guarded(self, stall_timeout: float, on_fatal: FatalHandler | None) -> Iterator[None]:
        """As `together`, with a thread that watches for stalls and carries failures between ranks at once.

        If a failure leaves some rank stuck, that thread calls `on_fatal` and ends the job. Without them it cannot.
        """
        self.watchdog.timeout = stall_timeout
        self._over = False
        ended = threading.Event()

        def guard() -> None:
            signals = StuckSignals(_SIGNAL_SECONDS)
            while not ended.wait(TICK_SECONDS):
                if on_fatal and signals.take():
                    self.fail(KeyboardInterrupt())
                self._tick()
                failure = self._failure
                if on_fatal and failure and time.monotonic() - self._failed_at > self._grace_seconds():
                    try:
                        _say(on_fatal, self._worded(failure))
                    finally:
                        self._abort(exit_status(self._worded(failure)))

        thread = start_thread("guard", guard)
        try:
            with self.together():
                yield
                with self._lock:  # a failure is now either seen by the last sync, or too late
                    self._over = True
                self.check()
        finally:
            ended.set()
            thread.join()

    def _tick(self) -> None:
        try:
            self.watchdog.inspect()
        except Exception as error:
            self.fail(error)

    def _grace_seconds(self) -> float:
        return GRACE_SECONDS

    def _worded(self, failure: BaseException) -> BaseException:
        return failure

    def _abort(self, status: int) -> None:
        os._exit(status)
