"""The allreduce that ends every step. It finds whether any rank has failed, and the maximum of one number."""

import os
import time
from array import array
from typing import Any

import numpy as np

from dlio._native.shm_allreduce import SLOT_BYTES, ShmAllreduce


class MpiAllreduce:
    """The interface of `ShmAllreduce` over MPI_Iallreduce, for ranks that share no memory."""

    def __init__(self, mpi: Any, communicator: Any) -> None:
        self._mpi = mpi
        self._comm = communicator
        self._values = array("d", (0, 0))
        self._request = mpi.REQUEST_NULL
        self.votes = 0
        self.failed = 0.0
        self.figure = 0.0

    def cast(self, failed: float, figure: float) -> None:
        """Start an allreduce with this rank's two numbers."""
        self.votes += 1
        self._values[0] = failed
        self._values[1] = figure
        self._request = self._comm.Iallreduce(self._mpi.IN_PLACE, self._values, self._mpi.MAX)

    def count(self, seconds: float) -> bool:
        """Poll for up to `seconds`, and return whether it has ended. `failed` and `figure` are then the maxima."""
        deadline = time.perf_counter() + seconds
        while not self._request.Test():
            if time.perf_counter() >= deadline:
                return False
            os.sched_yield()
        self.failed, self.figure = self._values
        return True


_windows: list[Any] = []  # Freeing an MPI window is a collective call, so these last as long as the process.


def open_allreduce(mpi: Any, communicator: Any) -> ShmAllreduce | MpiAllreduce:
    """Return the allreduce through shared memory if all ranks can use it, or else MPI's. Every rank calls this."""
    rank = communicator.Get_rank()
    size = communicator.Get_size()
    host = communicator.Split_type(mpi.COMM_TYPE_SHARED)
    memory = None
    on_one_host = host.Get_size() == size
    host.Free()
    if not on_one_host:
        return MpiAllreduce(mpi, communicator)
    try:
        _windows.append(mpi.Win.Allocate_shared(0 if rank else SLOT_BYTES * size, comm=communicator))
        memory = np.frombuffer(_windows[-1].Shared_query(0)[0], np.uint8)
        memory[SLOT_BYTES * rank : SLOT_BYTES * (rank + 1)] = 0
    except mpi.Exception:  # The library is built or set up without shared windows.
        pass
    everyone = all(communicator.allgather(memory is not None))
    return ShmAllreduce(memory, rank, size) if everyone else MpiAllreduce(mpi, communicator)
