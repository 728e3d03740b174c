"""Standard streams that never stop the work, even if they are closed, broken or full."""

import errno
import io
import os
import sys
from collections.abc import Callable
from typing import Any, TextIO

# These errors mean that the other end has closed a pipe or a socket, or that the terminal has hung up.
_DISCONNECTED = (errno.EPIPE, errno.ECONNRESET, errno.EIO, errno.EBADF)


def occupy_standard_descriptors() -> None:
    """Open /dev/null as any of 0, 1 and 2 that is closed.

    Otherwise the next file would get that number, and whatever a library prints would land in the file.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


class _LossyFile(io.FileIO):
    """A file that drops what cannot be written, and keeps the first error."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = self.failure or error
            return len(data)


class _RedactingStream(io.TextIOWrapper):
    """A line-buffered text stream over a `_LossyFile`, in the encoding of `like`."""

    def __init__(self, descriptor: int, like: TextIO | None, redact: Callable[[str], str] = str) -> None:
        buffer = io.BufferedWriter(_LossyFile(descriptor, "w", closefd=False))
        super().__init__(buffer, like.encoding if like else None, "backslashreplace", line_buffering=True)
        self._redact = redact

    def write(self, text: str) -> int:
        super().write(self._redact(text))
        return len(text)


def take_over(redact: Callable[[str], str], *, reserve_stdout: bool) -> TextIO:
    """Replace `sys.stdout` and `sys.stderr` with streams that `redact`. Return a plain one for the command's answer.

    With `reserve_stdout`, what else the process prints on standard output goes to standard error.
    """
    occupy_standard_descriptors()
    answers = _RedactingStream(os.dup(1) if reserve_stdout else 1, sys.stdout)
    if reserve_stdout:
        os.dup2(2, 1)
    sys.stdout = _RedactingStream(1, sys.stdout, redact)
    sys.stderr = _RedactingStream(2, sys.stderr, redact)
    return answers


def check_delivered(answers: TextIO) -> None:
    """Raise if the command's answer could not be written, as on a full disk. A reader that has left is no error."""
    answers.flush()
    raw = getattr(getattr(answers, "buffer", None), "raw", None)
    if isinstance(raw, _LossyFile) and raw.failure and raw.failure.errno not in _DISCONNECTED:
        raise raw.failure
