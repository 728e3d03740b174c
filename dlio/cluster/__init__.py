"""Ranks, and how they fail together. This is the one place that loads MPI, and only when it is needed."""

import functools
import os
import sys
import warnings
from contextlib import nullcontext
from typing import Any

from dlio.cluster.single_process import Cluster
from dlio.cluster.slurm import alone_in_step, step_hidden
from dlio.errors import UsageError
from dlio.streams import occupy_standard_descriptors

__all__ = ["Cluster", "connect", "launched_rank", "launched_size", "load_mpi"]

_LAUNCHER_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_LAUNCHER_RANKS = ("PMIX_RANK", "PMI_RANK", "PALS_RANKID", "ALPS_APP_PE")


def _start_mpi() -> Any:
    """Load the MPI library and start it. A library of another launcher is refused first, because it may crash."""
    import mpi4py

    mpi4py.rc.initialize = False
    mpi4py.rc.finalize = True
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "suspicious MPI execution environment")
        from mpi4py import MPI
    if MPI.get_vendor()[0] == "Open MPI":
        if "MPI_LOCALNRANKS" in os.environ and "PMIX_RANK" not in os.environ:
            raise _mismatch(MPI, "is that of MPICH or Intel MPI")
    elif "OMPI_COMM_WORLD_SIZE" in os.environ and "--with-pmix" not in MPI.Get_library_version():
        raise _mismatch(MPI, "is Open MPI's")
    elif os.environ.get("SLURM_MPI_TYPE", "").startswith("pmix") and _is_mpich_without_pmix(MPI):
        raise _mismatch(MPI, "offers PMIx, and this MPICH takes --mpi=pmi2")
    # dlio's only MPI window is in shared memory. Open MPI's UCX component cannot make one, and prints "Error" if asked.
    os.environ.setdefault("OMPI_MCA_osc", "^ucx")
    MPI.Init_thread(getattr(MPI, f"THREAD_{mpi4py.rc.thread_level.upper()}"))
    return MPI


def _is_mpich_without_pmix(mpi: Any) -> bool:
    """MPICH's version text lists its build options. Its own mpiexec sets PMI_RANK, and then PMIx is not needed."""
    version = mpi.Get_library_version()
    return "MPICH configure" in version and "pmix" not in version and "PMI_RANK" not in os.environ


def _mismatch(mpi: Any, evidence: str) -> UsageError:
    return UsageError(
        f"the launcher does not match the MPI library ({_library(mpi)}): it {evidence}, so every process would run "
        "alone. Use the mpiexec that belongs to that library (with srun, a --mpi= type that it supports), "
        "or point MPI4PY_LIBMPI at the launcher's library."
    )


def load_mpi(reason: str, *, threads: bool = False) -> Any:
    """Return `mpi4py.MPI`. `reason` is what needs it, and `threads` whether that calls it from several threads."""
    try:
        if not (mpi := sys.modules.get("mpi4py.MPI")):
            with step_hidden() if alone_in_step() else nullcontext():
                mpi = _start_mpi()
    except (ImportError, RuntimeError) as error:
        raise UsageError(
            f"{reason} needs MPI, but no MPI library loads ({str(error).splitlines()[0]}). "
            "Load your site's MPI module, or run `pip install mpich` and use its mpiexec."
        ) from error
    if threads and mpi.Query_thread() < mpi.THREAD_MULTIPLE:
        raise UsageError(
            f"{reason} needs MPI_THREAD_MULTIPLE, which {_library(mpi)} did not grant. Use a build that has it; "
            "some need it switched on, as Cray's does with MPICH_MAX_THREAD_SAFETY=multiple."
        )
    return mpi


def _library(mpi: Any) -> str:
    return " ".join(mpi.Get_library_version().split("\n")[0].split(",")[0].strip("\0").split())


@functools.cache
def _world() -> Cluster:
    from dlio.cluster.mpi import MpiCluster

    return MpiCluster(load_mpi("a run on several ranks"))


def launched_rank() -> int:
    """Return this process's rank as its launcher states it, for when MPI cannot."""
    stated = (os.environ.get(name, "") for name in ("OMPI_COMM_WORLD_RANK", *_LAUNCHER_RANKS, "SLURM_PROCID"))
    return next((int(rank) for rank in stated if rank.isdigit()), 0)


def _launched_sizes() -> list[int]:
    return [int(os.environ[name]) for name in _LAUNCHER_SIZES if os.environ.get(name, "").isdigit()]


def launched_size() -> int:
    """Return how many processes a launcher started with this one, as it states, for when MPI must not be started."""
    return 1 if alone_in_step() else next(iter(_launched_sizes()), 1)


def connect() -> Cluster:
    """Return the ranks that were launched with this process."""
    occupy_standard_descriptors()  # Every command and library call comes here before it opens a file.
    loaded = sys.modules.get("mpi4py.MPI")
    started = loaded and loaded.Is_initialized()
    if loaded and started and loaded.COMM_WORLD.Get_size() > 1:
        return _world()
    if alone_in_step():
        return Cluster()
    sizes = _launched_sizes()
    launched = sizes[0] > 1 if sizes else any(name in os.environ for name in _LAUNCHER_RANKS)
    if not launched and not started:
        return Cluster()
    mpi = load_mpi("a process that an MPI launcher started")
    if mpi.COMM_WORLD.Get_size() > 1:
        return _world()
    if (sizes and sizes[0] > 1) or launched_rank():
        raise _mismatch(mpi, "started several processes, and the library sees one")
    return Cluster()
