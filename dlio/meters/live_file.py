"""`output.live`: a CSV file that gains a row each second."""

import os
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from dlio.errors import UsageError, failed
from dlio.meters.intervals import Interval
from dlio.meters.progress import log

# It marks a file as a live one. A later version of the format may add columns, and only at the end.
_OPENING = b"time,elapsed_seconds,seconds,samples,evaluation_samples,"
_HEADER = ",".join(("time", *Interval._fields)) + "\n"


def _is_live_file(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_OPENING)) == _OPENING


def check_replaceable(path: Path) -> None:
    """Refuse a path at which there is anything but an earlier run's live file."""
    if path.suffix == ".json":  # Results have such names, and reports take such files for results.
        raise UsageError(f"output.live is {path}, but it is a CSV file. Give it a name such as live.csv.")
    try:
        if os.path.lexists(path) and not _is_live_file(path):
            raise UsageError(f"output.live is {path}, which is there and is not a live file of dlio's. Name another.")
    except OSError as error:
        raise UsageError(f"output.live: {failed('read', path, error)}") from None


def _set_aside(path: Path) -> None:
    """Give an earlier file the first free number, as in `live.1.csv`."""
    for number in count(1):
        earlier = path.with_name(f"{path.stem}.{number}{path.suffix}")
        with suppress(FileExistsError):
            earlier.touch(exist_ok=False)  # This claims the name, since a rename would replace what has it.
            path.replace(earlier)
            return


def _cell(value: float | None) -> str:
    if value is None:
        return ""
    if isinstance(value, int):
        return str(value)
    return f"{value:.{9 if value < 1 else 4}f}".rstrip("0").rstrip(".")


class LiveFile:
    """Each row is one write. A write that fails ends the file and not the run, and leaves a warning in `failure`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.failure: str | None = None
        check_replaceable(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists():
                _set_aside(path)
            self._file = path.open("x", encoding="ascii")
        except OSError as error:
            raise UsageError(f"output.live: {failed('create', path, error)}") from None
        self._write(_HEADER)

    def _note(self, error: OSError) -> None:
        if not self.failure:
            self.failure = f"The live file is incomplete: {failed('write', self.path, error)}"
            log.warning("%s", self.failure)

    def _write(self, line: str) -> None:
        try:
            if not self.failure:
                self._file.write(line)
                self._file.flush()
        except OSError as error:
            self._note(error)

    def add(self, interval: Interval) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        self._write(",".join((now, *map(_cell, interval))) + "\n")

    def close(self) -> None:
        try:
            self._file.close()
        except OSError as error:  # NFS tells of a full disk only now.
            self._note(error)
