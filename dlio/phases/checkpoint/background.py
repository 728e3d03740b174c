"""Writes one checkpoint at a time on a thread of its own, beside the training."""

import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from dlio.cluster import Cluster, load_mpi
from dlio.errors import PeerRankError
from dlio.meters.checkpoints import StepTotals
from dlio.meters.stats import RankStats
from dlio.threads import STUCK_SECONDS, start_thread

_POLL_SECONDS = 0.002
_TICK_SECONDS = 0.05


class BackgroundWriter:
    """The main thread makes this and calls `start`, `wait` and `close`. The work calls `agree` and `check`."""

    def __init__(self, cluster: Cluster, stats: RankStats) -> None:
        self._cluster = cluster
        self._stats = stats
        self._thread: threading.Thread | None = None
        self._closing = False
        self._communicator: Any = None
        self._request: Any = None
        if cluster.size > 1:
            self._mpi = load_mpi("checkpoint.asynchronous", threads=True)
            self._communicator = cluster.private_communicator()

    def check(self) -> None:
        """Raise if the run has failed."""
        self._cluster.check()
        if self._closing:
            raise PeerRankError("the checkpoint was stopped.")

    def agree(self, value: int) -> int:
        """Wait for every rank's background thread, and return the largest value that any gave."""
        if self._communicator is None:
            return value
        values = np.array([value], np.uint64)
        self._request = self._communicator.Iallreduce(self._mpi.IN_PLACE, values, self._mpi.MAX)
        while not self._request.Test():  # a blocking wait would spin a core, and never see a failure
            self.check()
            time.sleep(_POLL_SECONDS)
        self._request = None
        return int(values[0])

    def start(self, work: Callable[[], None]) -> None:
        """Begin `work`, and count the steps that are taken until it ends."""
        epochs = self._stats.epochs
        counts = self._stats.checkpointing
        before = StepTotals.of(epochs)

        def serve() -> None:
            try:
                work()
            except BaseException as error:
                self._cluster.fail(error)
            finally:
                counts.overlapped = counts.overlapped.plus(StepTotals.of(list(epochs)).minus(before))

        self._thread = start_thread("checkpoint", serve)

    def wait(self) -> None:
        """Wait for the work that is under way, and raise its failure."""
        while self._thread and self._thread.is_alive():
            self._thread.join(_TICK_SECONDS)
            self._cluster.check()
        self._cluster.check()

    def close(self) -> None:
        self._closing = True
        if self._thread:
            self._thread.join(2 * STUCK_SECONDS)
        stuck = self._thread and self._thread.is_alive()
        if self._communicator is not None and self._request is None and not stuck:
            self._communicator.Free()
            self._communicator = None
