"""The MPI-IO engine: an independent read for each request, or collective reads of a file that all ranks share."""

import threading
from typing import Any

from dlio._native.columns import Bytes, Ints
from dlio._native.paths import Paths
from dlio.cluster.mpi_file import LARGEST_READ_BYTES, MpiFile, load_mpi_io
from dlio.storage.engines.python_calls import PythonCallEngine
from dlio.storage.options import ReadOptions

_MOST_OPEN = 256  # each open file takes one of the library's few thousand communicators


class MpiioEngine(PythonCallEngine):
    """Reads through the MPI library's file interface."""

    @staticmethod
    def check(options: ReadOptions) -> None:
        load_mpi_io()

    def __init__(self, paths: Paths, options: ReadOptions, block: int) -> None:
        super().__init__(paths, options, block, _MOST_OPEN, LARGEST_READ_BYTES)
        self._wanted_hints = options.mpiio_hints
        self._opening = threading.Lock()  # an open is a collective call, even on COMM_SELF
        self._shared: MpiFile | None = None

    def _open(self, file: int, communicator: Any = None) -> MpiFile:
        with self._opening:
            handle: MpiFile = self._opened(file, lambda: MpiFile(self._paths[file], self._wanted_hints, communicator))
        if self.hints is None:
            self.hints = handle.hints()
        return handle

    def _read_at(self, handle: MpiFile, file: int, offset: int, out: Bytes) -> int:
        return handle.read_at(offset, out)

    def _close(self, handle: MpiFile) -> None:
        handle.close()

    def read_shared(self, communicator: Any, offsets: Ints, lengths: Ints, out: Bytes) -> None:
        """Read ranges of the dataset's one file, with every rank of `communicator`."""
        handle = self._shared or self._open(0, communicator)
        self._shared = handle
        if not len(out):
            handle.read_all(offsets, lengths, out)
            return

        def read() -> int:
            handle.read_all(offsets, lengths, out)
            return len(out)

        self._counted(0, int(offsets[0]), read)
        end = int(offsets[-1] + lengths[-1])
        size = handle.size()  # a collective read does not say if it came up short
        if size < end:
            raise self._too_short(0, size, end - size)

    def check_open(self, files: Ints | None) -> None:
        super().check_open(files)
        if self._shared:
            self._paths.check(0)

    def close_shared(self) -> None:
        """Close the file of the collective reads. Every rank calls this."""
        if self._shared:
            self._shared.close()
