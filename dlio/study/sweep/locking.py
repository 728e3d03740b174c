"""Keeps two sweeps from working in one folder."""

import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from dlio.errors import UsageError
from dlio.meters.progress import log
from dlio.study.sweep.documents import SweepIndex
from dlio.study.sweep.folder import read_stored


def _try_lock(descriptor: int, flags: int) -> bool | None:
    """Return whether the lock was acquired, or None on a mount that has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return None
    return True


@contextmanager
def _marker_file(folder: Path) -> Iterator[None]:
    """Stand in for a lock with a file that names this process. Of two sweeps that start together, at most one stays."""
    host = socket.gethostname()
    own = folder / f".sweep-{os.getpid()}@{host}"
    own.touch()
    try:
        for other in set(folder.glob(".sweep-*@*")) - {own}:
            process, _, where = other.name.removeprefix(".sweep-").partition("@")
            if where != host or os.path.exists(f"/proc/{process}"):
                raise UsageError(
                    f"another sweep is at work in {folder}, on {where}. Wait for it, or name another with --output. "
                    f"If it was killed, remove {other}."
                )
            other.unlink(missing_ok=True)
        yield
    finally:
        own.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Lock the folder. Yield a second lock for each run to inherit, which a killed sweep's last run goes on holding."""
    index = folder / "sweep.json"
    if os.path.lexists(index) and not read_stored(index, SweepIndex):
        raise UsageError(f"{index} is not one that this release of dlio wrote. Name another folder with --output.")
    (folder / "runs").mkdir(parents=True, exist_ok=True)
    with (folder / ".sweep.lock").open("a") as own, (folder / ".run.lock").open("a") as inherited:
        is_locked = _try_lock(own.fileno(), fcntl.LOCK_NB)
        if is_locked is False:
            raise UsageError(f"another sweep is at work in {folder}. Wait for it, or name another with --output.")
        if _try_lock(inherited.fileno(), fcntl.LOCK_NB) is False:
            log.info("Waiting for the last run of an interrupted sweep to end.")
            _try_lock(inherited.fileno(), 0)
        with nullcontext() if is_locked else _marker_file(folder):
            yield inherited.fileno()
