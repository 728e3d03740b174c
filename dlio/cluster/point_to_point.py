"""Sends and receives buffers between ranks for an event loop. One thread makes all the MPI calls."""

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio.cluster import load_mpi
from dlio.cluster.mpi import YIELD_SECONDS, poll_interval_seconds
from dlio.futures import settle_from_thread
from dlio.threads import start_thread

MESSAGE_BYTES = 1 << 30  # MPI before 4.0 counts in 32 bits.
# MPI moves a large message only while both ends poll. So an `urgent` transfer is polled without sleeping for this long.
_URGENT_SECONDS = 0.02

_abandoned: list[Any] = []  # MPI may still touch the buffer of a transfer that never ended.


class _Transfer(NamedTuple):
    """The MPI requests of one call, and the future that completes when they all have."""

    requests: list[Any]
    future: asyncio.Future[None]
    urgent: bool
    receives: bool


class PointToPoint:
    """Nonblocking MPI calls as futures. Transfers between two ranks with one tag match in the order of the calls."""

    def __init__(self, communicator: Any) -> None:
        self._comm = communicator
        self._mpi = load_mpi("reading collectively", threads=True)
        # This is not a SimpleQueue, whose `get` can hang if a timeout of microseconds ends at the wrong moment.
        self._new: deque[Callable[[], _Transfer]] = deque()
        self._wake = threading.Event()
        self._closing = False
        self._thread = start_thread("point-to-point", self._serve)

    def send(self, data: NDArray[Any], rank: int, tag: int, *, urgent: bool = False) -> asyncio.Future[None]:
        return self._start(lambda: [self._comm.Isend(part, rank, tag) for part in _parts(data)], urgent, False)

    def receive(self, out: NDArray[Any], rank: int, tag: int, *, urgent: bool = False) -> asyncio.Future[None]:
        """Fill `out`, which has the size of what is sent."""
        return self._start(lambda: [self._comm.Irecv(part, rank, tag) for part in _parts(out)], urgent, True)

    def maximum(self, values: NDArray[np.int64]) -> asyncio.Future[None]:
        """Replace `values` by their maxima over all ranks."""
        return self._start(lambda: [self._comm.Iallreduce(self._mpi.IN_PLACE, values, self._mpi.MAX)], False, False)

    def _start(self, post: Callable[[], list[Any]], urgent: bool, receives: bool) -> asyncio.Future[None]:
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def start() -> _Transfer:
            try:
                return _Transfer(post(), future, urgent, receives)
            except Exception as error:
                settle_from_thread(future, error)
                return _Transfer([], future, urgent, receives)

        self._new.append(start)
        self._wake.set()
        return future

    def _serve(self) -> None:
        active: list[_Transfer] = []
        last_event = 0.0
        while not self._closing:
            self._wake.clear()
            while self._new:
                active.append(self._new.popleft()())
                last_event = time.perf_counter()
            waiting = [transfer for transfer in active if not self._has_ended(transfer)]
            if len(waiting) < len(active):
                active = waiting
                last_event = time.perf_counter()
            quiet = time.perf_counter() - last_event
            if active and quiet < (_URGENT_SECONDS if any(transfer.urgent for transfer in active) else YIELD_SECONDS):
                os.sched_yield()
            elif not self._closing:
                self._wake.wait(poll_interval_seconds(quiet) if active else None)
        self._cancel(active)

    def _cancel(self, transfers: list[_Transfer]) -> None:
        for transfer in transfers:
            for request in transfer.requests if transfer.receives else ():
                with suppress(self._mpi.Exception):
                    request.Cancel()
            if not self._has_ended(transfer):
                _abandoned.append(transfer.requests)

    def _has_ended(self, transfer: _Transfer) -> bool:
        failure = None
        try:
            if not self._mpi.Request.Testall(transfer.requests):
                return False
        except self._mpi.Exception as error:
            failure = error
        settle_from_thread(transfer.future, failure)
        return True

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join()


def _parts(data: NDArray[Any]) -> list[NDArray[np.uint8]]:
    flat = data.reshape(-1).view(np.uint8)
    return [flat[at : at + MESSAGE_BYTES] for at in range(0, len(flat), MESSAGE_BYTES)]
