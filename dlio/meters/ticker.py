"""Sums the ranks' running totals at regular moments, on a thread of its own, and hands them to listeners on rank 0."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dlio._native.columns import Ints
from dlio.cluster import Cluster, load_mpi
from dlio.meters.tally import WIDTH, RunTotals, Tally, Totals
from dlio.threads import STUCK_SECONDS, TICK_SECONDS, start_thread

_POLL_SECONDS = 0.002


class Tick(NamedTuple):
    """The totals of all ranks at one moment."""

    seconds: float  # since the measured work began
    totals: RunTotals
    is_last: bool = False

    @classmethod
    def zero(cls) -> "Tick":
        return cls(0.0, RunTotals(Totals(), Totals()))


Listener = Callable[[Tick], None]


class Ticker:
    """Every rank makes one, starts it at the same moment as the others, and closes it.

    A rank that has closed goes on taking part in the sums until all have, so the last tick holds everything.
    """

    def __init__(
        self, tally: Tally, cluster: Cluster, ticks_a_second: int, listeners: Sequence[Listener], reason: str
    ) -> None:
        """`reason` names the key that asks for it, in case MPI cannot serve a second thread."""
        self._tally = tally
        self._cluster = cluster
        self._interval = 1 / ticks_a_second
        self._listeners = listeners
        self._closing = threading.Event()
        self._abandoned = False
        self._thread: threading.Thread | None = None
        self._communicator: Any = None
        self.raises_flag: Callable[[], bool] = lambda: False
        self.flag_is_raised = False  # Once `raises_flag` is true on any rank, the next tick sets this on all.
        if cluster.size > 1:
            self._mpi = load_mpi(f"{reason} on several ranks", threads=True)
            self._communicator = cluster.private_communicator()

    def start(self, began: float) -> None:
        """`began` is by time.perf_counter."""

        def serve() -> None:
            try:
                self._tick_until_closed(began)
            except BaseException as error:
                self._cluster.fail(error)

        self._thread = start_thread("ticker", serve)

    def _summed(self, values: Ints) -> bool:
        """Replace `values` by their sums over the ranks. Return False if the wait for those was given up."""
        if self._communicator is None:
            return True
        request = self._communicator.Iallreduce(self._mpi.IN_PLACE, values, self._mpi.SUM)
        while not request.Test():  # A blocking wait would spin a core.
            if self._abandoned:
                _unfinished.append((request, values))
                self._communicator = None  # It cannot be freed while a call is under way.
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _tick_until_closed(self, began: float) -> None:
        is_last = False
        while not is_last:
            elapsed = time.perf_counter() - began
            due = (math.floor(elapsed / self._interval) + 1) * self._interval
            is_closing = self._closing.wait(due - elapsed)
            seconds = time.perf_counter() - began
            main, beside = self._tally.read()
            values = np.concatenate((main.values, beside.values, [int(is_closing), int(self.raises_flag())]))
            if not self._summed(values):
                return
            closed_ranks, flags = values[-2:]
            self.flag_is_raised = self.flag_is_raised or bool(flags)
            is_last = closed_ranks == self._cluster.size
            tick = Tick(seconds, RunTotals(Totals(values[:WIDTH]), Totals(values[WIDTH : 2 * WIDTH])), is_last)
            for listener in self._listeners:
                listener(tick)

    def close(self, *, failed: bool) -> None:
        """Make the last tick. After a failure, a rank that does not come is waited for only briefly."""
        self._closing.set()
        thread = self._thread
        try:
            while thread and thread.is_alive() and not failed:
                thread.join(TICK_SECONDS)
                self._cluster.check()
        finally:
            if thread:
                thread.join(STUCK_SECONDS)
                self._abandoned = True
                thread.join(STUCK_SECONDS)
            if self._communicator is not None and not (thread and thread.is_alive()):
                self._communicator.Free()


# MPI may still write to the buffer of a sum that was given up.
_unfinished: list[tuple[Any, Ints]] = []
