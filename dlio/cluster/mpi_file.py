"""A file opened for reading through MPI-IO."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dlio._native.columns import Bytes, Ints
from dlio.cluster import load_mpi
from dlio.errors import DlioError

LARGEST_READ_BYTES = 1 << 30  # MPI before 4.0 counts in 32 bits.


def load_mpi_io() -> Any:
    return load_mpi("storage.engine=mpiio", threads=True)


class MpiFile:
    """A file that this process opens alone, or with all ranks of `communicator`. One thread uses it at a time."""

    def __init__(self, path: str, hints: Mapping[str, str], communicator: Any = None) -> None:
        self._path = path
        self._mpi = load_mpi_io()
        mpi = self._mpi
        self._info = mpi.Info.Create(dict(hints))
        with self._failing_to("open"):
            self._file = mpi.File.Open(communicator or mpi.COMM_SELF, path, mpi.MODE_RDONLY, self._info)

    @contextmanager
    def _failing_to(self, action: str) -> Iterator[None]:
        try:
            yield
        except self._mpi.Exception as error:
            cause = self._mpi.Get_error_string(error.Get_error_class())
            raise DlioError(f"cannot {action} {self._path} through MPI-IO: {cause}.") from None

    def hints(self) -> dict[str, str]:
        """Return the hints that the library says are in effect."""
        info = self._file.Get_info()
        try:
            return dict(info.items())
        finally:
            info.Free()

    def size(self) -> int:
        with self._failing_to("read"):
            return int(self._file.Get_size())

    def read_at(self, offset: int, out: Bytes) -> int:
        """Read independently of the other ranks, and return the number of bytes read."""
        status = self._mpi.Status()
        with self._failing_to("read"):
            self._file.Read_at(offset, out, status)
        return int(status.Get_count(self._mpi.BYTE))

    def read_all(self, offsets: Ints, lengths: Ints, out: Bytes) -> None:
        """Read ascending ranges, which may be none, end to end into `out`. Every rank calls this."""
        byte = self._mpi.BYTE
        view = byte.Create_hindexed(lengths.tolist(), offsets.tolist()).Commit() if len(offsets) else byte
        try:
            with self._failing_to("read"):
                self._file.Set_view(0, byte, view, "native", self._info)
                self._file.Read_all(out)
        finally:
            if view is not byte:
                view.Free()

    def close(self) -> None:
        self._info.Free()
        with self._failing_to("close"):
            self._file.Close()
