"""How a run says that it is reading something, so that another run does not remove it.

A reader does two things, of which either is enough. It takes a shared flock, which needs no right to write. And it
leaves a small file, for buckets, and for file systems whose locks are missing or do not reach other hosts.
"""

import json
import os
from collections.abc import Callable
from contextlib import suppress

from dlio.errors import DlioError
from dlio.storage.backend import Backend
from dlio.storage.processes import has_ended, process_in, this_process

FOLDER = ".dlio-readers"


class Leases:
    """The readers of `subject`, which is a dataset's split or a checkpoint in `place`. They lock the file `lock`."""

    def __init__(self, backend: Backend, place: str, subject: str, lock: str) -> None:
        self._backend = backend
        self._folder = f"{place}/{FOLDER}"
        self._start = f"{self._folder}/{subject}."
        self._lock = backend.lock(lock)
        self._unlock: Callable[[], None] | None = None
        self._own: str | None = None
        self._process = os.getpid()

    def _write(self, process: dict[str, object]) -> str:
        path = self._start + os.urandom(8).hex()
        self._backend.put(path, json.dumps(process | {"version": 1}).encode())
        return path

    def take(self) -> None:
        """Become a reader until `release`. Raise a DlioError if no other run could tell."""
        self._unlock = self._lock.share()
        try:
            self._own = self._write(this_process())
        except DlioError:
            if self._unlock is None:
                raise

    def take_for_good(self) -> None:
        """Leave a lease that outlives this process."""
        self._write({"keeps": True})

    def release(self) -> None:
        if os.getpid() != self._process:  # A forked worker must not end its parent's lease.
            return
        if self._unlock:
            self._unlock()
            self._unlock = None
        if self._own:
            self._delete([self._own])
            self._own = None

    def _delete(self, paths: list[str]) -> None:
        with suppress(DlioError):  # A lease that stays can only keep data, and a message then names it.
            self._backend.delete(paths)
        self._backend.remove_empty_folders([self._folder])

    def _all(self) -> list[str]:
        return [entry.path for entry in self._backend.entries(self._folder) if entry.path.startswith(self._start)]

    def reader(self) -> str | None:
        """Describe a run that is reading, if there is one. The leases of dead processes are removed."""
        for path in self._all():
            if (data := self._backend.get(path)) is None:
                continue
            process = process_in(data)
            if process.get("keeps"):
                return "another run has reused it, with dataset.keep_files=true"
            if not has_ended(process):
                return f"process {process.get('pid')} on {process.get('host')} is reading it, according to {path}"
            self._delete([path])
        return "another process is reading it" if self._lock.is_shared() else None

    def clear(self) -> None:
        """Remove all leases, once nothing is left that would heed them."""
        self._delete(self._all())
