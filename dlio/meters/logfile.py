"""A log on disk. It holds no secret, and a write that fails ends the log and not the work."""

import errno
import os
from contextlib import suppress
from pathlib import Path

from dlio.errors import failed
from dlio.redaction import redact_text

FULL = (errno.ENOSPC, errno.EDQUOT)


def log_warning(path: Path, error: OSError) -> str:
    return f"The log is incomplete: {failed('write', path, error)}"


class LogFile:
    """Appends each piece in one write, so several processes can share the file. `failure` says why it ended early.

    A path that cannot be a log is an error at once, before any work is lost by it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self.failure: str | None = None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            if error.errno not in FULL:
                raise failed("write", path, error) from None
            self.failure = log_warning(path, error)

    def write(self, text: str) -> None:
        if self._descriptor is None:
            return
        data = redact_text(text).encode(errors="replace")
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            self.failure = log_warning(self._path, error)
            with suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None

    def close(self) -> None:
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            try:
                os.close(descriptor)
            except OSError as error:  # NFS tells of a full disk only now
                self.failure = log_warning(self._path, error)
