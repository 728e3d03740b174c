"""Ranks, and how they fail together. This is the one place that loads MPI, and only under a launcher.

Every collective call starts with `sync`, which also carries "has anyone failed?". A rank that fails joins the next
`sync` with a yes, so all ranks leave at the same one and none waits for a call that will never come.
"""

import functools
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from dlio.errors import DlioError, UsageError

T = TypeVar("T")

_LAUNCHER_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_LAUNCHER_RANKS = ("PMIX_RANK", "PMI_RANK", "PALS_RANKID", "ALPS_APP_PE")

# A blocking MPI wait spins a core that a reader could use, and a sleep overshoots a short wait: yield, then sleep.
_YIELD_SECONDS = 200e-6
_LONGEST_NAP_SECONDS = 2e-3


class _PeerFailed(BaseException):
    """Unwinds a healthy rank to `together`, which learns the cause."""


class Cluster:
    """One process alone."""

    rank = 0
    size = 1
    hosts: tuple[str, ...] = (socket.gethostname(),)  # of each rank

    @property
    def neighbours(self) -> list[int]:
        """The ranks on this host, this one among them."""
        return [rank for rank, host in enumerate(self.hosts) if host == self.hosts[self.rank]]

    def sync(self) -> None:
        """Wait for every rank."""

    def check(self) -> None:
        """Raise if another rank has failed. Long local work calls this now and then."""

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        return [value]

    def first(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 alone, and return its value on every rank."""
        return work()

    def reduce(self, values: NDArray[Any], operation: Literal["SUM", "BXOR"]) -> None:
        """Combine `values` over all ranks, in place."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make an exception on any rank an exception on all, with one message."""
        yield


class _MpiCluster(Cluster):
    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._comm = mpi.COMM_WORLD.Dup()
        self.rank, self.size = self._comm.Get_rank(), self._comm.Get_size()
        self.hosts = tuple(self._comm.allgather(socket.gethostname()))
        self._failures = np.zeros(1, np.int32)
        self._pending: Any = None
        self._agreed: BaseException | None = None

    def sync(self) -> None:
        if self._vote(failed=False):
            raise _PeerFailed

    def _vote(self, *, failed: bool) -> bool:
        self._failures[0] = failed
        self._pending = self._comm.Iallreduce(self._mpi.IN_PLACE, self._failures)
        return self._await_vote()

    def _await_vote(self) -> bool:
        start = time.perf_counter()
        while not self._pending.Test():
            waited = time.perf_counter() - start
            if waited < _YIELD_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(waited / 32, _LONGEST_NAP_SECONDS))
        return bool(self._failures[0])

    def check(self) -> None:
        if self._comm.Iprobe():
            raise _PeerFailed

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

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
            self.sync()
        except BaseException as error:
            if error is self._agreed:
                raise
            self._agreed = self._agree(error)
            if self._agreed is error:
                raise
            raise self._agreed from (None if isinstance(error, _PeerFailed) else error)

    def _agree(self, error: BaseException) -> BaseException:
        """Bring every rank here, and return what this one should raise."""
        mine = None if isinstance(error, _PeerFailed) else _describe(error)
        notices = []
        if self._pending is None or not self._await_vote():  # an interrupt may have cut the last vote short
            if mine:
                notices = [self._comm.isend(None, rank) for rank in range(self.size) if rank != self.rank]
            self._vote(failed=True)
        self._pending = None
        reports = self._comm.allgather((mine, bool(notices)))
        for rank, (_, notified) in enumerate(reports):
            if notified and rank != self.rank:
                self._comm.recv(source=rank)
        self._mpi.Request.waitall(notices)

        causes = [cause for cause, _ in reports]
        rank, (kind, message) = next((rank, cause) for rank, cause in enumerate(causes) if cause)
        if mine and (causes.count(mine) == self.size or not isinstance(error, DlioError)):
            return error
        agreed: BaseException = kind(message if kind is KeyboardInterrupt else f"rank {rank}: {message}")
        return agreed


def _describe(error: BaseException) -> tuple[type[BaseException], str]:
    for kind in (UsageError, DlioError, KeyboardInterrupt):
        if isinstance(error, kind):
            return kind, str(error)
    return DlioError, f"{type(error).__name__}: {error}"


@functools.cache
def connect() -> Cluster:
    """Return the ranks that were launched with this process. MPI starts once, so every call gives the same."""
    sizes = [int(os.environ[name]) for name in _LAUNCHER_SIZES if os.environ.get(name, "").isdigit()]
    launched = sizes[0] > 1 if sizes else any(name in os.environ for name in _LAUNCHER_RANKS)
    loaded = sys.modules.get("mpi4py.MPI")
    if not launched and not (loaded and loaded.Is_initialized()):
        return Cluster()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UsageError(
            f"this process was started by an MPI launcher, but no MPI library loads ({str(error).splitlines()[0]}). "
            "Load your site's MPI module, or run `pip install mpich` and use its mpiexec."
        ) from error
    size = MPI.COMM_WORLD.Get_size()
    if size == 1 and sizes and sizes[0] > 1:
        library = " ".join(MPI.Get_library_version().split("\n")[0].split(",")[0].strip("\0").split())
        raise UsageError(
            f"the launcher started {sizes[0]} processes, but the MPI library ({library}) sees this one alone. "
            "Use the mpiexec that belongs to that library, or point MPI4PY_LIBMPI at the launcher's library."
        )
    return _MpiCluster(MPI) if size > 1 else Cluster()
