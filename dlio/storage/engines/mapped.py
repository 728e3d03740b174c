"""The engine of `mmap_indexed_binary`, which copies from memory maps where `pread` would make calls."""

from dlio._native.mapping import MappedReader
from dlio._native.paths import Paths
from dlio.storage.engines.pread import Engine
from dlio.storage.metered_file import most_open_files
from dlio.storage.options import ReadOptions

_MOST_MAPS = 16_384  # Linux allows a process 65,530 by default, its libraries and buffers included


class MappedEngine(Engine):
    """Copies from memory maps, and counts the bytes copied. The kernel reads whole pages, and more around them."""

    maps = True
    hidden_calls = "reads from a memory map"

    def __init__(self, paths: Paths, options: ReadOptions, block: int) -> None:
        super().__init__(paths, options, block)
        most_open = min(most_open_files(), _MOST_MAPS)
        reader = MappedReader(paths, options.transfer_size or 0, self._throttle, most_open)
        reader.sequential = options.sequential
        self._reader = reader

    def _calls_for_each_open(self) -> int:
        return super()._calls_for_each_open() + 1  # An fstat gives the size to map.
