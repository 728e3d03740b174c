"""Folders on a file system: making and listing them, and what can be known of one before work begins."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dlio.errors import DlioError, UsageError, failed
from dlio.storage.entries import Entry
from dlio.units import format_bytes


def nearest_existing(path: str | Path) -> Path:
    """Return the path, or its closest ancestor that exists."""
    path = Path(path).absolute()
    return next(place for place in (path, *path.parents) if os.path.lexists(place))


def check_writable(folder: str | Path, key: str) -> None:
    """Refuse a folder that cannot be made or written to. It creates nothing."""
    place = nearest_existing(folder)
    if not place.is_dir():
        raise UsageError(f"{key} is {folder}, but {place} is not a folder. Choose another.")
    if not os.access(place, os.W_OK | os.X_OK):
        raise UsageError(f"{key} is {folder}, but {place} is not writable. Choose another.")


def make_folder(folder: str | Path) -> list[Path]:
    """Make a folder and its ancestors. Return those that are new, the innermost first."""
    folder = Path(folder).absolute()
    new = [place for place in (folder, *folder.parents) if not os.path.lexists(place)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise failed("create", folder, error) from None
    return new


def free_bytes(folder: str | Path) -> int:
    """Return the space that this user may still fill."""
    status = os.statvfs(nearest_existing(folder))
    return status.f_bavail * status.f_frsize


def check_space(folder: str | Path, what: str, size: int, files: int, reclaimed: int = 0) -> None:
    """Refuse to write `size` bytes in `files` files where they cannot fit, once `reclaimed` bytes are freed."""
    status = os.statvfs(nearest_existing(folder))
    if not status.f_blocks:  # this file system does not say
        return
    needed = size + files * min(status.f_frsize, 4096)
    free = free_bytes(folder) + reclaimed
    if needed > free:
        raise DlioError(
            f"not enough space in {folder}: {what} needs {format_bytes(needed)}, and {format_bytes(free)} is free. "
            "Free some space, choose another folder or ask for less."
        )
    if status.f_files and not reclaimed and files > status.f_favail:
        raise DlioError(
            f"not enough space in {folder}: {what} needs {files:,} files, and {status.f_favail:,} inodes are free."
        )


def entries_below(folder: str) -> Iterator[Entry]:
    """Yield every file below a folder, with no link followed."""

    def refuse(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise failed("list", error.filename, error)

    for place, _, names in os.walk(folder, onerror=refuse):
        for path in (os.path.join(place, name) for name in names):
            with suppress(FileNotFoundError):
                status = os.lstat(path)
                yield Entry(path, status.st_size, str(status.st_ctime_ns))
