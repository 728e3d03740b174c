"""The engine of `mmap_indexed_binary`, which copies from memory maps where `pread` would make calls."""

from dlio._native.mapping import MappedReader
from dlio._native.paths import Paths
from dlio.storage.engine import Engine, most_open_files
from dlio.workload import Workload

_MOST_MAPS = 16_384  # Linux allows a process 65,530 by default, its libraries and buffers included


class MappedEngine(Engine):
    """It counts the bytes that it copies. The kernel reads whole pages, and more around them."""

    def __init__(self, paths: Paths, workload: Workload, block: int) -> None:
        super().__init__(paths, workload, block)
        most_open = min(most_open_files(), _MOST_MAPS)
        self._reader = MappedReader(paths, workload.reader.transfer_size or 0, self._throttle, most_open)
