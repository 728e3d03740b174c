"""Several ranks under MPI.

Every collective call starts with `sync`, an allreduce that also carries a flag for "this rank has failed". A rank that
fails joins the next allreduce with the flag set, so all ranks leave at the same one, and none waits for a call that
will never come.

Three kinds of message go over a second communicator:

- In a guarded run, a rank that fails sends every rank a failure notice, which interrupts their long work.
- In a guarded run, each rank sends heartbeats to the next, so that a frozen rank is noticed.
- A rank whose program exits after a failure of its own sends an exit notice, so that the others stop waiting for it.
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
from dlio.cluster.single_process import Cluster, FatalHandler
from dlio.errors import DlioError, PeerRankError, UsageError

T = TypeVar("T")

# A blocking MPI wait spins on a core that a reader could use, and a sleep overshoots a short wait. So a wait polls and
# yields the core for this long, and after that sleeps between polls.
YIELD_SECONDS = 200e-6
_LONGEST_POLL_INTERVAL_SECONDS = 1e-3
_NEXT_REPORTER_SECONDS = 3
_FAILURE_TAG = 1
_HEARTBEAT_TAG = 2
_EXIT_TAG = 3
_LONGEST_NOTICE_CHARACTERS = 1000  # MPI sends a message this short without waiting for the receiver.


def poll_interval_seconds(waited: float) -> float:
    """Return how long to sleep between polls, so that a wait grows by at most 3%."""
    return min(waited / 32, _LONGEST_POLL_INTERVAL_SECONDS)


class _Cause(NamedTuple):
    """An exception in a form that can be sent to other ranks and compared."""

    kind: type[BaseException]
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "_Cause":
        for kind in (PeerRankError, UsageError, DlioError, KeyboardInterrupt):
            if isinstance(error, kind):
                return cls(kind, str(error))
        return cls(DlioError, f"{type(error).__name__}: {error}")

    def on(self, rank: int) -> BaseException:
        """Return the exception to raise for a failure on `rank`."""
        if self.kind in (KeyboardInterrupt, PeerRankError):
            return self.kind(self.message)
        return self.kind(f"rank {rank}: {self.message}")


class _ExitNotice(NamedTuple):
    """What a rank sends as it exits: the number of allreduces that it took part in, and its failure."""

    allreduces: int
    error: DlioError


class _PeerFailed(BaseException):
    """Unwinds a healthy rank to `together`. Its argument is the other rank's error, if a notice brought that."""


class MpiCluster(Cluster):
    """All ranks of MPI_COMM_WORLD, on communicators of dlio's own."""

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._comm = mpi.COMM_WORLD.Dup()
        self._control = mpi.COMM_WORLD.Dup()
        self.rank = self._comm.Get_rank()
        self.size = self._comm.Get_size()
        super().__init__()
        self.hosts = tuple(self._comm.allgather(socket.gethostname()))
        self._threaded = mpi.Query_thread() == mpi.THREAD_MULTIPLE
        self._allreduce = open_allreduce(mpi, self._comm)
        self._has_synced = False  # Whether `sync` has run since the ranks last agreed on a failure.
        self._agreed_errors: list[BaseException] = []  # An enclosing `together` passes these on as they are.
        self._owed_call: Callable[[], Any] | None = None
        self._guarded = False
        self._notified = False  # Whether this rank has sent its failure notice.
        self._sends: list[Any] = []
        self._unread = 0  # The control messages known to be sent to this rank, less those received.
        self._heartbeats_sent = 0
        self._sent_heartbeat_at = 0.0
        self._got_heartbeat_at = 0.0
        self._process = os.getpid()
        self._lone_failure: BaseException | None = None  # Each `sync` clears it.
        self._exit_notice: _ExitNotice | None = None
        atexit.register(self._send_exit_notice)

    def note_lone_failure(self, error: BaseException) -> None:
        self._lone_failure = error

    def _send_exit_notice(self) -> None:
        """Tell the others of a failure that ends this program. It waits for them in MPI_Finalize, and never syncs."""
        error = getattr(sys, "last_value", None) or self._lone_failure
        if not error or error in self._agreed_errors or os.getpid() != self._process or self._mpi.Is_finalized():
            return
        message = f"rank {self.rank} has ended: {_Cause.of(error).message or type(error).__name__}"
        notice = _ExitNotice(self._allreduce.votes, DlioError(message[:_LONGEST_NOTICE_CHARACTERS]))
        for rank in set(range(self.size)) - {self.rank}:
            self._control.send(notice, rank, _EXIT_TAG)

    def _check_exit_notices(self) -> None:
        """Raise if a rank has exited before the allreduce that this one is waiting for."""
        if not self._exit_notice and (message := self._control.improbe(tag=_EXIT_TAG)):
            self._exit_notice = message.recv()
        notice = self._exit_notice
        if notice and notice.allreduces < self._allreduce.votes:
            self._agreed_errors.append(notice.error)  # Agreeing on it would need the rank that has gone.
            raise notice.error

    def check(self) -> None:
        if self._guarded and not self._threaded:
            self._exchange_notices()
        super().check()

    def sync(self, value: float = 0) -> float:
        if self._failure:
            raise self._failure
        allreduce = self._allreduce
        self._has_synced = True
        self._lone_failure = None
        self._owed_call = None
        allreduce.cast(0, value)
        if not allreduce.count(YIELD_SECONDS):
            self._wait_for_allreduce(self.check if self._guarded else None)
        if allreduce.failed:
            raise _PeerFailed
        return allreduce.figure

    def _wait_for_allreduce(self, check: Callable[[], None] | None) -> bool:
        """Wait for the allreduce that was last started, and return whether some rank flagged a failure in it."""
        start = time.perf_counter() - YIELD_SECONDS
        while not self._allreduce.count(0):
            time.sleep(poll_interval_seconds(time.perf_counter() - start))
            if check:
                check()
            if not self._guarded:
                self._check_exit_notices()
        return bool(self._allreduce.failed)

    def _after_sync(self, blocking_call: Callable[[], Any]) -> Any:
        """Make a blocking collective call once all ranks have come to it.

        If a failure interrupts the wait, the other ranks may still find no flag and enter the call. This rank then
        owes them that call, and makes it in `_agree`.
        """
        votes = self._allreduce.votes
        try:
            self.sync()
        except BaseException:
            if self._allreduce.votes > votes:
                self._owed_call = blocking_call
            raise
        return blocking_call()

    def gather(self, value: T) -> list[T]:
        values: list[T] = self._after_sync(lambda: self._comm.allgather(value))
        return values

    def gather_to_first(self, value: T) -> list[T]:
        return self._after_sync(lambda: self._comm.gather(value)) or []

    def first(self, work: Callable[[], T]) -> T:
        value = work() if self.rank == 0 else None
        shared: T = self._after_sync(lambda: self._comm.bcast(value))
        return shared

    def reduce(self, values: NDArray[Any], operation: Literal["SUM", "BXOR"]) -> None:
        self._after_sync(lambda: self._comm.Allreduce(self._mpi.IN_PLACE, values, getattr(self._mpi, operation)))

    def private_communicator(self) -> Any:
        return self._after_sync(self._comm.Dup)

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
            self.sync()
        except BaseException as error:
            if error in self._agreed_errors:
                raise
            agreed = self._agree(error)
            self._agreed_errors = [*self._agreed_errors[-3:], agreed]
            if agreed is error:
                raise
            raise agreed from (None if isinstance(error, _PeerFailed) else error)

    def _agree(self, error: BaseException) -> BaseException:
        """Make every rank leave its work and come here, and return the error that this rank should raise."""
        if self._guarded:
            self.fail(error)
            self._exchange_notices()
        # The failure may have interrupted the wait for an allreduce. If that one carries no flag, another must.
        if not self._has_synced or not self._wait_for_allreduce(None):
            if self._owed_call:
                self._owed_call()
            self._allreduce.cast(1, 0)
            self._wait_for_allreduce(None)
        self._owed_call = None
        self._has_synced = False
        self._lone_failure = None
        if isinstance(error, _PeerFailed):
            error = self._failure or error
        self._decide_outcome()
        mine = None if isinstance(error, _PeerFailed) else _Cause.of(error)
        everyones: list[_Cause | None] = self._comm.allgather(mine)
        causes = [(rank, cause) for rank, cause in enumerate(everyones) if cause]
        # A PeerRankError only follows from another rank's failure, so any other cause is preferred.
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
        self._heartbeats_sent = 0
        self._sent_heartbeat_at = time.monotonic()
        self._got_heartbeat_at = self._sent_heartbeat_at
        try:
            # Where only the main thread may call MPI, the guard's thread cannot abort the job.
            with super().guarded(stall_timeout, on_fatal if self._threaded else None):
                yield
        finally:
            self._guarded = False
            # Every message must be received, or a later run would take it for its own.
            sent = self._control.allgather((self._notified, self._heartbeats_sent))
            notices = sum(notified for rank, (notified, _) in enumerate(sent) if rank != self.rank)
            _, heartbeats = sent[self.rank - 1]
            self._unread += notices + heartbeats
            for _ in range(self._unread):
                self._control.recv()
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
            while message := self._control.improbe(tag=_FAILURE_TAG):
                rank, cause = message.recv()
                self._unread -= 1
                self.fail(_PeerFailed(cause.on(rank)))
            if self._failure and not isinstance(self._failure, _PeerFailed) and not self._notified:
                self._notified = True
                kind, text = _Cause.of(self._failure)
                notice = self.rank, _Cause(kind, text[:_LONGEST_NOTICE_CHARACTERS])
                others = set(range(self.size)) - {self.rank}
                self._sends += [self._control.isend(notice, other, _FAILURE_TAG) for other in others]

    def _exchange_heartbeats(self) -> None:
        timeout = self.watchdog.timeout
        now = time.monotonic()
        previous = (self.rank - 1) % self.size
        if not timeout:
            return
        with self._lock:
            # A long gap in this rank's own heartbeats means that the whole job was suspended, and no rank is to blame.
            if now - self._sent_heartbeat_at > timeout / 2:
                self._got_heartbeat_at = now
            if now - self._sent_heartbeat_at > timeout / 8:
                self._sends = [send for send in self._sends if not send.Test()]
                self._sends.append(self._control.isend(None, (self.rank + 1) % self.size, _HEARTBEAT_TAG))
                self._heartbeats_sent += 1
                self._sent_heartbeat_at = now
            while message := self._control.improbe(previous, _HEARTBEAT_TAG):
                message.recv()
                self._unread -= 1
                self._got_heartbeat_at = now
        if now - self._got_heartbeat_at > timeout:
            silent = f"rank {previous}, on {self.hosts[previous]}, has given no sign of life for {timeout:g} s"
            self._outcome_decided = False  # Even a run that is ending would wait for that rank.
            self.fail(PeerRankError(f"stalled: {silent}. Check that host, or raise storage.stall_timeout."))

    def _abort_after_seconds(self) -> float:
        # Only one rank should report. That is rank 0, which writes the result. In case it is the stuck one, the rank
        # that found the failure follows a little later, and then all others.
        if self.rank == 0:
            return self.grace_seconds
        return self.grace_seconds + (_NEXT_REPORTER_SECONDS if self._notified else 2 * _NEXT_REPORTER_SECONDS)

    def _error_to_report(self, failure: BaseException) -> BaseException:
        if not isinstance(failure, _PeerFailed):
            return _Cause.of(failure).on(self.rank)
        return failure.args[0] if failure.args else DlioError("another rank failed, and some rank is stuck.")

    def _abort(self, status: int) -> None:
        self._comm.Abort(status)
