"""A dataset's files as file objects, off the clock: for indexing and inspecting."""

from collections.abc import Callable
from typing import Protocol

from dlio._native.columns import Ints
from dlio._native.paths import Paths
from dlio._native.reads import Meter, Reader, Throttle
from dlio.storage.engine import most_open_files
from dlio.storage.metered_file import MeteredFile
from dlio.workload import Workload
from dlio.workload.keys.storage import on_s3


class Readers(Protocol):
    @property
    def retries(self) -> int: ...

    def source(self, file: int, size: int, meter: Meter, progress: Callable[[], None] = ...) -> MeteredFile: ...

    def close_files(self, files: Ints) -> None: ...

    def stop(self) -> None:
        """Cut short the reads that are under way. Any thread may call this."""

    def close(self) -> None: ...


class _FileReaders:
    retries = 0

    def __init__(self, paths: Paths, workload: Workload) -> None:
        self._paths = paths
        self._reader = Reader(paths, workload.reader.transfer_size or 0, Throttle(0, 0), most_open_files())

    def source(self, file: int, size: int, meter: Meter, progress: Callable[[], None] = lambda: None) -> MeteredFile:
        return MeteredFile(self._reader, meter, file, self._paths[file], size, progress)

    def close_files(self, files: Ints) -> None:
        self._reader.close(files)

    def stop(self) -> None:
        self._reader.stop()

    def close(self) -> None:
        self._reader.close()


def open_reader(paths: Paths, workload: Workload) -> Readers:
    if not on_s3(paths[0]):
        return _FileReaders(paths, workload)
    from dlio.storage.s3.sources import ObjectReaders

    return ObjectReaders(paths, workload)
