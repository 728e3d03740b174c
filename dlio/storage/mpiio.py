"""The MPI-IO engine: an independent read for each request, or collective reads of a file that all ranks share."""

import threading
import time
from collections.abc import Callable
from typing import Any

from dlio._native.columns import Bytes, Ints
from dlio._native.paths import Paths
from dlio.cluster.files import LARGEST_READ_BYTES, MpiFile, load_mpi_io
from dlio.errors import DlioError
from dlio.storage.engine import Engine
from dlio.storage.handles import Handles
from dlio.workload import Workload

_MOST_OPEN = 256  # each open file takes one of the library's few thousand communicators


class MpiioEngine(Engine):
    @staticmethod
    def check(workload: Workload) -> None:
        load_mpi_io()

    def __init__(self, paths: Paths, workload: Workload, block: int) -> None:
        super().__init__(paths, workload, block)
        self._wanted_hints = workload.storage.mpiio_hints
        self._transfer_size = min(workload.reader.transfer_size or LARGEST_READ_BYTES, LARGEST_READ_BYTES)
        self._opening = threading.Lock()  # an open is a collective call, even on COMM_SELF
        self._handles = Handles[MpiFile](MpiFile.close, _MOST_OPEN)
        self._shared: MpiFile | None = None

    def _open(self, file: int, communicator: Any = None) -> MpiFile:
        meter = self._meter()
        meter.begin(file)
        try:
            with self._opening:
                began = time.monotonic()
                handle = MpiFile(self._paths[file], self._wanted_hints, communicator)
        finally:
            meter.end()
        meter.opens.add(time.monotonic() - began)
        if self.hints is None:
            self.hints = handle.hints()
        return handle

    def _counted(self, file: int, read: Callable[[], int]) -> int:
        meter, began = self._meter(), time.monotonic()
        meter.begin(file)
        try:
            got = read()
            self._slow_down(began, got)
        finally:
            meter.end()
        meter.reads.add(time.monotonic() - began)
        meter.bytes_read += got
        return got

    def _read(self, requests: Ints, buffer: Bytes) -> None:
        for file, at, length, offset, _, once in requests.tolist():
            handle = self._handles.borrow(file) or self._open(file)
            try:
                self._fill(handle, file, offset, buffer[at : at + length])
            finally:
                self._handles.give_back(file, handle, keep=not once)

    def _fill(self, handle: MpiFile, file: int, offset: int, out: Bytes) -> None:
        done = 0
        while done < len(out):
            if self._stopped.is_set():
                raise DlioError("reading was stopped")
            got = self._counted(file, lambda: handle.read_at(offset + done, out[done:][: self._transfer_size]))  # noqa: B023
            if not got:
                raise self._too_short(file, offset + done, len(out) - done)
            done += got

    def read_shared(self, communicator: Any, offsets: Ints, lengths: Ints, out: Bytes) -> None:
        """Read ranges of the dataset's one file, with every rank of `communicator`."""
        handle = self._shared = self._shared or self._open(0, communicator)
        if not len(out):
            handle.read_all(offsets, lengths, out)
            return

        def read() -> int:
            handle.read_all(offsets, lengths, out)
            return len(out)

        self._counted(0, read)
        end, size = int(offsets[-1] + lengths[-1]), handle.size()  # a collective read does not say if it came up short
        if size < end:
            raise self._too_short(0, size, end - size)

    def close_shared(self) -> None:
        """Every rank calls this."""
        if self._shared:
            self._shared.close()

    def close_files(self, files: Ints | None) -> None:
        super().close_files(files)
        self._handles.close(files)
