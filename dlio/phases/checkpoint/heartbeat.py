"""What a rank's threads do between requests: show progress, feed the watchdog, and stop when the run does."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from dlio.cluster import Cluster
from dlio.errors import PeerRankError
from dlio.threads import ThreadPool

_SHOW_SECONDS = 0.1


class Heartbeat:
    """Tracks the progress of one write or restore.

    The thread that makes it is the only one to call `show`, and `check`, which raises once the run has failed.
    """

    def __init__(self, cluster: Cluster, check: Callable[[], None], show: Callable[[int], None]) -> None:
        self._watchdog = cluster.watchdog
        self._check = check
        self._show = show
        self._leader = threading.get_ident()
        self._lock = threading.Lock()
        self._bytes = 0
        self._shown_at = 0.0
        self._stopped = False
        self._alive: Callable[[], None] = lambda: None
        self.has_running_threads = False  # It stays true after `in_threads` if one of them is stuck in a request.

    @contextmanager
    def doing(self, what: str) -> Iterator[None]:
        """Have the watchdog expect calls to `moved`."""
        with self._watchdog.doing(what) as self._alive:
            yield

    def moved(self, length: int = 0) -> None:
        """Count the bytes of a request, and raise if the work has been stopped. Any thread may call this."""
        with self._lock:
            self._bytes += length
        self._alive()
        if self._stopped:
            raise PeerRankError("the checkpoint was stopped.")
        if threading.get_ident() == self._leader:
            self._tick()

    def _tick(self) -> None:
        self._check()
        if monotonic() - self._shown_at > _SHOW_SECONDS:
            self._shown_at = monotonic()
            self._show(self._bytes)

    def in_threads(self, name: str, work: Callable[[int], object], threads: int, abort: Callable[[], None]) -> None:
        """Call `work` with each thread's number, on that many threads. `abort` cuts their requests short."""

        def stop() -> None:
            self._stopped = True
            abort()

        pool = ThreadPool(threads, f"checkpoint-{name}")
        self.has_running_threads = True
        try:
            pool.for_each(work, range(threads), self._tick, stop)
        finally:
            self.has_running_threads = not pool.close()
