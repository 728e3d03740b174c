"""The cluster of one process, which is also the base of `MpiCluster`, and the guard thread of a run.

The guard ends a run that has failed or been interrupted and does not stop by itself. `deadline.py` says how it works
with the two mechanisms that notice a signal which Python cannot handle.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from dlio.cluster.signals import StuckSignals
from dlio.cluster.watchdog import Watchdog, alert
from dlio.errors import exit_status
from dlio.threads import start_thread

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")
FatalHandler = Callable[[BaseException], None]

TICK_SECONDS = 0.05
_SIGNAL_SECONDS = 0.5  # A signal that stays pending for longer cannot reach the main thread.
_ON_FATAL_SECONDS = 4.0


def _call_with_timeout(on_fatal: FatalHandler, failure: BaseException) -> None:
    """Call `on_fatal` on a thread of its own, because it may write a result to the very mount that does not answer."""
    thread = start_thread("on-fatal", lambda: on_fatal(failure))
    thread.join(_ON_FATAL_SECONDS)
    if thread.is_alive():
        alert(f"No result could be written in time. The run ends: {str(failure) or 'interrupted.'}")


class Cluster:
    """One process alone. Every rank must make the same calls to `sync`, `gather`, `first` and `reduce`."""

    rank = 0
    size = 1
    hosts: tuple[str, ...] = (socket.gethostname(),)  # The host of each rank.
    grace_seconds = 6.0  # A rank that has not stopped so long after a failure counts as stuck.

    def __init__(self) -> None:
        self.watchdog = Watchdog(self.rank)
        self._failure: BaseException | None = None  # Any thread sets it, and `check` raises it.
        self._failed_at = 0.0
        self._outcome_decided = False  # Once true, later failures and signals change nothing.
        self._lock = threading.RLock()

    @property
    def neighbours(self) -> list[int]:
        """The ranks on this host, this one among them."""
        return [rank for rank, host in enumerate(self.hosts) if host == self.hosts[self.rank]]

    @property
    def is_host_leader(self) -> bool:
        """Whether this is the lowest rank on its host, which does what is done once a host."""
        return self.hosts.index(self.hosts[self.rank]) == self.rank

    def check(self) -> None:
        """Raise if the run has failed, here or on another rank. Long work and long waits call this now and then."""
        if self._failure:
            raise self._failure

    def sync(self, value: float = 0) -> float:
        """Wait for every rank, and return the largest `value` that any gave."""
        self.check()
        return value

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        return [value]

    def gather_to_first(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and nothing on the others."""
        values = self.gather(value)
        return [] if self.rank else values

    def first(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 alone, and return its value on every rank."""
        return work()

    def reduce(self, values: "NDArray[Any]", operation: Literal["SUM", "BXOR"]) -> None:
        """Combine `values` over all ranks, in place."""

    def private_communicator(self) -> Any:
        """Return a communicator of all ranks, for another thread's use. Every rank calls this."""
        raise NotImplementedError("one process has no communicator")

    def fail(self, error: BaseException) -> None:
        """Make `check` raise, soon on every rank. Any thread may call this, and so may a signal handler."""
        with self._lock:
            if not self._outcome_decided and not self._failure:
                self._failed_at = time.monotonic()
                self._failure = error

    def give_up(self, error: BaseException) -> None:
        """Like `fail`, but with no grace period, because the main thread is known to be stuck."""
        self.fail(error)
        self._failed_at -= self.grace_seconds

    def note_lone_failure(self, error: BaseException) -> None:
        """Note a failure outside `together`, so that the other ranks can be told of it if this process now exits."""

    def _decide_outcome(self) -> None:
        with self._lock:
            self._outcome_decided = True
            self._failure = None

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make an exception on any rank an exception on all, with one message."""
        try:
            yield
        except BaseException:
            self._decide_outcome()
            raise

    @contextmanager
    def guarded(self, stall_timeout: float, on_fatal: FatalHandler | None) -> Iterator[None]:
        """Like `together`, with a thread that watches for stalls and carries failures between ranks at once.

        If some rank is stuck after a failure, that thread calls `on_fatal` and aborts the job. Without an `on_fatal`,
        as in the library, the process is never ended and the stuck rank is waited for.
        """
        self.watchdog.timeout = stall_timeout
        self._outcome_decided = False
        ended = threading.Event()

        def guard() -> None:
            signals = StuckSignals(_SIGNAL_SECONDS)
            while not ended.wait(TICK_SECONDS):
                if on_fatal and signals.take():
                    self.fail(KeyboardInterrupt())
                self._tick()
                failure = self._failure
                if on_fatal and failure and time.monotonic() - self._failed_at > self._abort_after_seconds():
                    error = self._error_to_report(failure)
                    try:
                        _call_with_timeout(on_fatal, error)
                    finally:
                        self._abort(exit_status(error))

        thread = start_thread("guard", guard)
        try:
            with self.together():
                yield
                with self._lock:  # A failure before this is raised below, and one after it is ignored.
                    self._outcome_decided = True
                self.check()
        finally:
            ended.set()
            thread.join()

    def _tick(self) -> None:
        """Do the guard thread's periodic work."""
        try:
            self.watchdog.inspect()
        except Exception as error:
            self.fail(error)

    def _abort_after_seconds(self) -> float:
        return self.grace_seconds

    def _error_to_report(self, failure: BaseException) -> BaseException:
        return failure

    def _abort(self, status: int) -> None:
        os._exit(status)
