"""Engines that make one Python call for each request: MPI-IO's, and those that other packages add."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from dlio import plugins
from dlio._native.columns import Bytes, Ints
from dlio._native.paths import Paths
from dlio.errors import DlioError, failed
from dlio.storage.engines.handles import HandleEngine, Handles
from dlio.storage.metered_file import most_open_files
from dlio.storage.options import ReadOptions
from dlio.workload.entry_points import instance


class PythonCallEngine(HandleEngine):
    """Counts, times and slows the calls of `_open`, `_read_at` and `_close`, which subclasses provide."""

    def __init__(self, paths: Paths, options: ReadOptions, block: int, most_open: int, most_bytes: int) -> None:
        super().__init__(paths, options, block)
        self._transfer_size = min(options.transfer_size or most_bytes, most_bytes)
        self._handles = Handles[tuple[Any]](lambda entry: self._close(entry[0]), most_open)
        self._evicts = False

    def evict_at_open(self, most_bytes: int) -> None:
        super().evict_at_open(most_bytes)
        self._evicts = True

    def _calls_for_each_open(self) -> int:
        """Eviction takes an open, an fstat and a close of its own. What a library calls inside is not seen."""
        return 1 + self._paths.checked + 3 * self._evicts

    def _open(self, file: int) -> Any:
        raise NotImplementedError

    def _read_at(self, handle: Any, file: int, offset: int, out: Bytes) -> int:
        raise NotImplementedError

    def _close(self, handle: Any) -> None:
        raise NotImplementedError

    def _opened(self, file: int, call: Callable[[], Any]) -> Any:
        meter = self._meter()
        began = time.monotonic()
        meter.begin(file)
        try:
            if self._evicts:  # these handles have no descriptor, so eviction and the check go by the file's name
                self._evict(file)
            handle = call()
            try:
                self._paths.check(file)
            except DlioError:
                self._close(handle)
                raise self._reader.changed_error(file) from None
        finally:
            meter.end()
        meter.count_open(file, began)
        return handle

    def _evict(self, file: int) -> None:
        with suppress(OSError):  # the engine's own open will say what is wrong
            os.close(self._open_checked(file, self._paths[file], os.O_RDONLY))

    def _counted(self, file: int, offset: int, read: Callable[[], int]) -> int:
        meter = self._meter()
        began = time.monotonic()
        meter.begin(file)
        try:
            got = read()
            self._slow_down(began, got)
        finally:
            meter.end()
        meter.count_read(file, began, offset, got)
        return got

    def read_here(self, requests: Ints, buffer: Bytes) -> None:
        for file, at, length, offset, _, once in requests.tolist():
            entry = self._handles.borrow(file) or (self._open(file),)  # a handle itself may be 0
            try:
                self._fill(entry[0], file, offset, buffer[at : at + length])
            finally:
                self._handles.give_back(file, entry, keep=not once)

    def _fill(self, handle: Any, file: int, offset: int, out: Bytes) -> None:
        done = 0
        while done < len(out):
            if self._stopped.is_set():
                raise DlioError("reading was stopped")
            part = out[done:][: self._transfer_size]
            got = self._counted(file, offset + done, partial(self._read_at, handle, file, offset + done, part))
            if not got:
                raise self._too_short(file, offset + done, len(out) - done)
            done += got


class PluginEngine(PythonCallEngine):
    """Reads through a `dlio.plugins.Engine` that another package provides."""

    @staticmethod
    def check(options: ReadOptions) -> None:
        instance("engines", options.engine, plugins.Engine)

    def __init__(self, paths: Paths, options: ReadOptions, block: int) -> None:
        self._plugin: plugins.Engine = instance("engines", options.engine, plugins.Engine)
        super().__init__(paths, options, block, most_open_files(), 2**62)

    def _open(self, file: int) -> Any:
        try:
            return self._opened(file, lambda: self._plugin.open(self._paths[file]))
        except OSError as error:
            raise failed("open", self._paths[file], error) from None

    def _read_at(self, handle: Any, file: int, offset: int, out: Bytes) -> int:
        try:
            got = self._plugin.read(handle, offset, out.data)
        except OSError as error:
            raise failed("read", f"{self._paths[file]} at offset {offset}", error) from None
        if not isinstance(got, int) or not 0 <= got <= len(out):
            raise DlioError(f"{type(self._plugin).__name__}.read returned {got!r} for a request of {len(out)} bytes.")
        return got

    def _close(self, handle: Any) -> None:
        self._plugin.close(handle)
