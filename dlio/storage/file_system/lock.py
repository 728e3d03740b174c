"""Locks on a file system, by `flock`, which the kernel releases when their process dies."""

import errno
import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dlio.errors import failed
from dlio.storage.lock import Lock, LockedError

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre that is mounted without `flock`


def open_locked(path: str, flags: int) -> int:
    """Open a file, lock it for this process alone if the mount has locks, and return the descriptor."""
    try:
        descriptor = os.open(path, os.O_RDWR | flags, 0o666)
    except FileExistsError:
        raise LockedError from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have removed the file since it was opened here, and a third run may have made another.
        if not os.path.samestat(os.fstat(descriptor), os.stat(path)):
            raise BlockingIOError
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            os.close(descriptor)
            if isinstance(error, BlockingIOError | FileNotFoundError):
                raise LockedError from None
            raise
    return descriptor


def _try_lock(path: str, mode: int, operation: int) -> int | None:
    """Return a locked descriptor, or None where there are no locks. Raise BlockingIOError if the lock is taken."""
    descriptor = None
    try:
        descriptor = os.open(path, mode)
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except OSError as error:
        if descriptor is not None:
            os.close(descriptor)
        if isinstance(error, BlockingIOError):
            raise
        return None
    return descriptor


class FileLock(Lock):
    """A lock whose file stays open, with a flock on it, for as long as the run holds it."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None

    def take_over(self) -> bytes | None:
        try:
            self._descriptor = open_locked(self._path, 0)
            return Path(self._path).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise failed("prepare", self._path, error) from None

    def hold(self, note: str) -> None:
        is_new = self._descriptor is None
        try:
            if self._descriptor is None:
                self._descriptor = open_locked(self._path, os.O_CREAT | os.O_EXCL)
            os.ftruncate(self._descriptor, 0)
            with open(self._descriptor, "wb", closefd=False) as file:
                file.seek(0)
                file.write(note.encode())
            os.fsync(self._descriptor)
        except OSError as error:
            if is_new and self._descriptor is not None:  # A note that a full disk cut short would stop later runs.
                self.remove()
            raise failed("prepare", self._path, error) from None

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def remove(self) -> None:
        try:
            Path(self._path).unlink(missing_ok=True)
        except OSError as error:
            raise failed("remove", self._path, error) from None
        finally:
            self.release()

    def share(self) -> Callable[[], None] | None:
        try:
            descriptor = _try_lock(self._path, os.O_RDONLY, fcntl.LOCK_SH)
        except BlockingIOError:  # A run that wants to remove the file is looking at it this very moment.
            return None
        if descriptor is None:
            return None

        def unlock() -> None:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing alone would leave the lock to forked workers.
            os.close(descriptor)

        return unlock

    def is_shared(self) -> bool:
        try:
            descriptor = _try_lock(self._path, os.O_RDWR, fcntl.LOCK_EX)  # NFS wants the file to be open for writing.
        except BlockingIOError:
            return True
        if descriptor is not None:
            os.close(descriptor)
        return False
