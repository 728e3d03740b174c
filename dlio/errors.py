"""The errors that dlio expects. Each message says what happened, where, and what to do."""

from __future__ import annotations

import os
import re

from dlio.redaction import redact_text

REMAKE_IT = "Restore the file or make it again."


class DlioError(Exception):
    """A run cannot start or go on. The message is complete without a traceback, and holds no secret."""

    def __str__(self) -> str:
        return redact_text(super().__str__())


class UsageError(DlioError):
    """The command line or the workload is wrong."""


class UnknownKeyError(UsageError):
    """A key is mistyped, which is wrong on any machine and with any value."""


class AmbiguousArrayError(UsageError):
    """A file holds several arrays, and `dataset.key` names none of them."""

    def __init__(self, message: str, choices: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.choices = choices


class DamagedError(DlioError):
    """A file is truncated or corrupt."""


class NoRoomError(DlioError):
    """A cache does not fit the storage or the memory."""


class CheckFailedError(DlioError):
    """All ran, and what was checked does not hold."""


class PeerRankError(DlioError):
    """This rank cannot go on because of another, which the message names."""


class CorruptDataError(Exception):
    """Bytes that break their format, found by code that does not know which file they are from.

    `piece` is the row of the pieces table that holds them, where there is such a table.
    """

    def __init__(self, offset: int, reason: str, piece: int = 0) -> None:
        super().__init__(offset, reason, piece)
        self.offset = offset
        self.reason = reason
        self.piece = piece


def damaged(path: str, offset: int, reason: str, *, decompressed: bool = False) -> DlioError:
    """Return the error for a truncated or corrupt file."""
    where = f"offset {offset} of its decompressed data" if decompressed else f"offset {offset}"
    return DamagedError(f"{path} is truncated or corrupt at {where}: {reason}. {REMAKE_IT}")


def without_remedy(damage: DlioError) -> str:
    """Return what is wrong with a file, for a list of several."""
    return re.sub(f"{re.escape(REMAKE_IT)}$", "", str(damage)).strip()


def failed(action: str, path: str | os.PathLike[str], error: OSError) -> DlioError:
    """Return the error for a system call that failed, as in "cannot read PATH: Permission denied"."""
    return DlioError(f"cannot {action} {os.fspath(path)}: {error.strerror or error}.")


def exit_status(error: BaseException) -> int:
    """Return the status that the command line ends with."""
    if isinstance(error, CheckFailedError):
        return 3
    return 130 if isinstance(error, KeyboardInterrupt) else 2 if isinstance(error, UsageError) else 1


def gist(error: BaseException) -> str:
    """Return a library's message, which may fill pages, as one short line."""
    words = " ".join(re.sub(r"\x1b\[[\d;]*m", "", str(error)).split()).rstrip(".") or type(error).__name__
    return words if len(words) <= 400 else f"{words[:200]} ... {words[-200:]}"


def resized(path: str, size: int, generated: int) -> DlioError:
    """Return the error for a generated file that has another size than its manifest says."""
    return damaged(path, min(size, generated), f"it has {size} bytes, and was generated with {generated}")
