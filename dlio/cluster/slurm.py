"""Tells a task that srun started from a command that only inherited the variables of such a task."""

import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SET_BY_MPIEXEC = ("OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_SIZE")
_SET_BY_ANY_LAUNCHER = ("PMI_SIZE", "PMI_RANK", "PMI_FD", "PMIX_NAMESPACE", "PALS_APID", "ALPS_APP_PE")
PMI_PREFIXES = ("PMI_", "PMIX_")


def _read(process: int, name: str) -> str:
    """Return a file of a process, which is empty if that process has ended or is hidden from this user."""
    with suppress(OSError):
        return os.fsdecode(Path(f"/proc/{process}/{name}").read_bytes())
    return ""


def _status(process: int, field: str) -> str:
    found = re.search(rf"(?m)^{field}:\s*(\w+)", _read(process, "status"))
    return found[1] if found else "0"


def _parent(process: int) -> int:
    return int(_status(process, "PPid"))


def _lineage(task: int) -> list[int]:
    """Return the processes from this one up to `task`, or none if this one does not descend from it."""
    processes = [os.getpid()]
    while processes[-1] != task:
        if not (parent := _parent(processes[-1])):
            return []
        processes.append(parent)
    return processes


def _is_interactive_shell(process: int) -> bool:
    """A shell with job control ignores Ctrl-Z. One that runs a script does not."""
    return bool(int(_status(process, "SigIgn"), 16) & (1 << (signal.SIGTSTP - 1)))


def _is_batch_script(task: int) -> bool:
    return "/slurm_script\0" in _read(task, "cmdline") or ".batch]" in _read(_parent(task), "cmdline")


def _has_own_launcher(task: int) -> bool:
    """Return whether something below the task, such as mpiexec, gave this process a rank."""
    if any(name in os.environ for name in _SET_BY_MPIEXEC):
        return True
    inherited = _read(task, "environ").split("\0")
    own = [f"{name}={os.environ[name]}" for name in _SET_BY_ANY_LAUNCHER if name in os.environ]
    return any(inherited) and any(entry not in inherited for entry in own)


def alone_in_step() -> bool:
    """Return whether this process has the variables of a Slurm step whose other tasks do not run it.

    That is so in the shell of `srun --pty bash`, and in a batch script that was submitted from inside a step. The
    variables alone cannot tell: every task of a step has SLURM_PTY_PORT, and so has every step started from that one.
    """
    if "SLURM_STEP_NUM_TASKS" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    stated = os.environ.get("SLURM_TASK_PID", "")
    task = int(stated) if stated.isdecimal() else 0
    if _has_own_launcher(task):
        return False
    if _is_batch_script(task):
        return True
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    lineage = _lineage(task)
    detached = not lineage  # A shell under tmux does not descend from the task.
    at_python_prompt = hasattr(sys, "ps1")
    return detached or at_python_prompt or any(map(_is_interactive_shell, lineage))


@contextmanager
def step_hidden() -> Iterator[None]:
    """Hide the step from an MPI library as it starts, or it would wait for tasks that never join."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(("SLURM_", *PMI_PREFIXES))}
    try:
        yield
    finally:
        os.environ.update(hidden)
