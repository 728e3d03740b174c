"""Several ranks under MPI.

Every collective call starts with `sync`, which also carries "has anyone failed?". A rank that fails joins the next
`sync` with a yes, so all ranks leave at the same one and none waits for a call that will never come. In a guarded run
it also sends every rank a notice, to call them away from long work, and each rank tells the next that it is alive.
"""

import atexit
import logging
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, TypeVar

from numpy.typing import NDArray

from dlio.cluster.allreduce import open_allreduce
from dlio.cluster.single_process import GRACE_SECONDS, Cluster, FatalHandler
from dlio.errors import DlioError, PeerRankError, UsageError

T = TypeVar("T")

# A blocking MPI wait spins a core that a reader could use, and a sleep overshoots a short wait: yield, then sleep.
YIELD_SECONDS = 200e-6
_LONGEST_NAP_SECONDS = 1e-3
_NOTICE = 1
_HEARTBEAT = 2
_FAREWELL = 3
_LONGEST_NOTICE = 1000  # short enough for MPI to send without waiting for the receiver


def nap_seconds(waited: float) -> float:
    """Return how long to sleep between polls, so that a wait grows by at most 3%."""
    return min(waited / 32, _LONGEST_NAP_SECONDS)


class _Cause(NamedTuple):
    kind: type[BaseException]
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "_Cause":
        for kind in (PeerRankError, UsageError, DlioError, KeyboardInterrupt):
            if isinstance(error, kind):
                return cls(kind, str(error))
        return cls(DlioError, f"{type(error).__name__}: {error}")

    def on(self, rank: int) -> BaseException:
        return self.kind(
            self.message if self.kind in (KeyboardInterrupt, PeerRankError) else f"rank {rank}: {self.message}"
        )


class _PeerFailed(BaseException):
    """Unwinds a healthy rank to `together`. It holds the other rank's error, where a notice has brought that."""


class MpiCluster(Cluster):
    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._comm = mpi.COMM_WORLD.Dup()
        self._side = mpi.COMM_WORLD.Dup()
        self.rank = self._comm.Get_rank()
        self.size = self._comm.Get_size()
        super().__init__()
        self.hosts = tuple(self._comm.allgather(socket.gethostname()))
        self._threaded = mpi.Query_thread() == mpi.THREAD_MULTIPLE
        self._allreduce = open_allreduce(mpi, self._comm)
        self._voting = False  # whether there has been a vote since the ranks last agreed on a failure
        self._agreed: list[BaseException] = []
        self._guarded = False
        self._notified = False
        self._sends: list[Any] = []
        self._unread = 0  # messages that were sent to this rank, as far as it knows, less those it has taken
        self._beats = 0
        self._beat_at = 0.0
        self._heard_at = 0.0
        self._process = os.getpid()
        self._lone_failure: BaseException | None = None  # since the last vote
        self._farewell: tuple[int, DlioError] | None = None  # the votes that a rank cast before it ended, and why
        atexit.register(self._say_farewell)

    def note_lone_failure(self, error: BaseException) -> None:
        self._lone_failure = error

    def _say_farewell(self) -> None:
        """A program that ends on one rank waits in MPI_Finalize, so the others must not wait for its vote."""
        error = getattr(sys, "last_value", None) or self._lone_failure
        if error and error not in self._agreed and os.getpid() == self._process and not self._mpi.Is_finalized():
            words = f"rank {self.rank} has ended: {_Cause.of(error).message or type(error).__name__}"
            for rank in set(range(self.size)) - {self.rank}:
                self._side.send((self._allreduce.votes, DlioError(words[:_LONGEST_NOTICE])), rank, _FAREWELL)

    def _check_farewells(self) -> None:
        if not self._farewell and (message := self._side.improbe(tag=_FAREWELL)):
            self._farewell = message.recv()
        if self._farewell and self._farewell[0] < self._allreduce.votes:
            self._agreed.append(self._farewell[1])  # there can be no agreeing without that rank
            raise self._farewell[1]

    def check(self) -> None:
        if self._guarded and not self._threaded:
            self._exchange_notices()
        super().check()

    def sync(self, figure: float = 0) -> float:
        if self._failure:
            raise self._failure
        allreduce = self._allreduce
        self._voting = True
        self._lone_failure = None
        allreduce.cast(0, figure)
        if not allreduce.count(YIELD_SECONDS):
            self._await_vote(self.check if self._guarded else None)
        if allreduce.failed:
            raise _PeerFailed
        return allreduce.figure

    def _await_vote(self, check: Callable[[], None] | None) -> bool:
        start = time.perf_counter() - YIELD_SECONDS
        while not self._allreduce.count(0):
            time.sleep(nap_seconds(time.perf_counter() - start))
            if check:
                check()
            if not self._guarded:
                self._check_farewells()
        return bool(self._allreduce.failed)

    def gather(self, value: T) -> list[T]:
        self.sync()
        values: list[T] = self._comm.allgather(value)
        return values

    def first(self, work: Callable[[], T]) -> T:
        value = work() if self.rank == 0 else None
        self.sync()
        shared: T = self._comm.bcast(value)
        return shared

    def reduce(self, values: NDArray[Any], operation: Literal["SUM", "BXOR"]) -> None:
        self.sync()
        self._comm.Allreduce(self._mpi.IN_PLACE, values, getattr(self._mpi, operation))

    def private_communicator(self) -> Any:
        self.sync()
        return self._comm.Dup()

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
            self.sync()
        except BaseException as error:
            if error in self._agreed:
                raise
            agreed = self._agree(error)
            self._agreed = [*self._agreed[-3:], agreed]
            if agreed is error:
                raise
            raise agreed from (None if isinstance(error, _PeerFailed) else error)

    def _agree(self, error: BaseException) -> BaseException:
        """Bring every rank here, and return what this one should raise."""
        if self._guarded:
            self.fail(error)
            self._exchange_notices()
        if not self._voting or not self._await_vote(None):  # the last vote may have been cut short
            self._allreduce.cast(1, 0)
            self._await_vote(None)
        self._voting = False
        self._lone_failure = None
        if isinstance(error, _PeerFailed):
            error = self._failure or error
        self._settle()
        mine = None if isinstance(error, _PeerFailed) else _Cause.of(error)
        everyones: list[_Cause | None] = self._comm.allgather(mine)
        causes = [(rank, cause) for rank, cause in enumerate(everyones) if cause]
        rank, cause = min(causes, key=lambda entry: entry[1].kind is PeerRankError)
        if isinstance(error, SystemExit):
            return error
        if isinstance(error, Exception) and not isinstance(error, DlioError):
            logging.getLogger("dlio").debug("%s", "".join(traceback.format_exception(error)))
        # A wrong workload is wrong for all ranks, whichever saw it first.
        if cause.kind is UsageError or everyones == [cause] * self.size:
            return error if mine == cause and isinstance(error, cause.kind) else cause.kind(cause.message)
        return cause.on(rank)

    @contextmanager
    def guarded(self, stall_timeout: float, on_fatal: FatalHandler | None) -> Iterator[None]:
        with self.together():
            self.sync()
        self._guarded = True
        self._notified = False
        self._beats = 0
        self._beat_at = time.monotonic()
        self._heard_at = self._beat_at
        try:
            # Where only the main thread may call MPI, the guard's thread cannot abort the job.
            with super().guarded(stall_timeout, on_fatal if self._threaded else None):
                yield
        finally:
            self._guarded = False
            sent = self._side.allgather((self._notified, self._beats))
            self._unread += sum(notified for notified, _ in sent) - self._notified + sent[self.rank - 1][1]
            for _ in range(self._unread):
                self._side.recv()
            self._mpi.Request.waitall(self._sends)
            self._sends = []
            self._unread = 0

    def _tick(self) -> None:
        super()._tick()
        if self._threaded:
            self._exchange_heartbeats()
            self._exchange_notices()

    def _exchange_notices(self) -> None:
        with self._lock:
            while message := self._side.improbe(tag=_NOTICE):
                rank, cause = message.recv()
                self._unread -= 1
                self.fail(_PeerFailed(cause.on(rank)))
            if self._failure and not isinstance(self._failure, _PeerFailed) and not self._notified:
                self._notified = True
                (kind, text) = _Cause.of(self._failure)
                notice = self.rank, _Cause(kind, text[:_LONGEST_NOTICE])
                self._sends += [self._side.isend(notice, to, _NOTICE) for to in range(self.size) if to != self.rank]

    def _exchange_heartbeats(self) -> None:
        timeout = self.watchdog.timeout
        now = time.monotonic()
        before = (self.rank - 1) % self.size
        if not timeout:
            return
        with self._lock:
            if now - self._beat_at > timeout / 2:  # this rank was stopped too, as a suspended job's ranks are
                self._heard_at = now
            if now - self._beat_at > timeout / 8:
                self._sends = [send for send in self._sends if not send.Test()]
                self._sends.append(self._side.isend(None, (self.rank + 1) % self.size, _HEARTBEAT))
                self._beats = self._beats + 1
                self._beat_at = now
            while message := self._side.improbe(before, _HEARTBEAT):
                message.recv()
                self._unread = self._unread - 1
                self._heard_at = now
        if now - self._heard_at > timeout:
            silent = f"rank {before}, on {self.hosts[before]}, has given no sign of life for {timeout:g} s"
            self._over = False  # even a run that is ending waits for that rank
            self.fail(PeerRankError(f"stalled: {silent}. Check that host, or raise storage.stall_timeout."))

    def _grace_seconds(self) -> float:
        # Rank 0 speaks, and writes the result. If it is the stuck one, the rank that found the failure speaks.
        return GRACE_SECONDS + (0 if self.rank == 0 else 3 if self._notified else 6)

    def _worded(self, failure: BaseException) -> BaseException:
        if not isinstance(failure, _PeerFailed):
            return _Cause.of(failure).on(self.rank)
        return failure.args[0] if failure.args else DlioError("another rank failed, and some rank is stuck.")

    def _abort(self, status: int) -> None:
        self._comm.Abort(status)
