"""Open files, for engines whose handles serve one request at a time."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from dlio._native.columns import Ints
from dlio.storage.engines.pread import Engine

H = TypeVar("H")


class Handles(Generic[H]):
    """Keeps up to `most` idle handles."""

    def __init__(self, close: Callable[[H], None], most: int) -> None:
        self._close = close
        self._room = most
        self._idle: dict[int, list[H]] = {}
        self._lock = threading.Lock()

    def borrow(self, file: int) -> H | None:
        with self._lock:
            if not self._idle.get(file):
                return None
            self._room += 1
            return self._idle[file].pop()

    def give_back(self, file: int, handle: H, *, keep: bool) -> None:
        with self._lock:
            if keep and self._room:
                self._room -= 1
                self._idle.setdefault(file, []).append(handle)
                return
        self._close(handle)

    def idle_files(self, files: Ints | None) -> list[int]:
        """Return those of `files`, or of all, that have an idle handle."""
        with self._lock:
            return [file for file in (self._idle if files is None else files.tolist()) if self._idle.get(file)]

    def close(self, files: Ints | None) -> None:
        """Close the idle handles of `files`, or of all."""
        with self._lock:
            names = list(self._idle) if files is None else files.tolist()
            handles = [handle for file in names for handle in self._idle.pop(file, ())]
            self._room += len(handles)
        for handle in handles:
            self._close(handle)


class HandleEngine(Engine):
    """Checks and closes the idle handles that a subclass keeps in `_handles`."""

    _handles: Handles[Any]
    _rechecks = 0

    def metadata_calls(self) -> int:
        return super().metadata_calls() + self._rechecks

    def check_open(self, files: Ints | None) -> None:
        super().check_open(files)
        for file in self._handles.idle_files(files):
            self._paths.check(file)
            self._rechecks += self._paths.checked

    def _close_files(self, files: Ints | None) -> None:
        super()._close_files(files)
        self._handles.close(files)
