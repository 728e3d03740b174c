"""What writes the files of a format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Executor

import numpy as np

from dlio._native.columns import Bytes
from dlio.formats.base import BLOCK_BYTES
from dlio.formats.recipe import Recipe
from dlio.storage.sink import Sink
from dlio.workload.keys.dataset import DatasetKeys


class Writer(ABC):
    """Writes the files of one recipe, in bounded memory. Many threads use the same writer at once."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.suffix = f".{recipe.format}"
        self.stream_compressed = recipe.compression != "none"
        self.samples_per_chunk = 1  # the value of `Index.samples_per_chunk` for the files, known before they exist
        self.splits = recipe.compression == "none"  # whether several workers can each write a part of one file

    @abstractmethod
    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        """Write the samples `rows` at their place in a file. Unless `splits` is true, `rows` are all of its samples.

        `pool` has idle threads to compress with. Return this part's term of the file's checksum, for `finish`.
        """

    def finish(self, sink: Sink, file: int, terms: int) -> None:  # noqa: B027
        """Write what surrounds the samples. `terms` is the exclusive or of what `write` returned for the file."""

    def check_limits(self) -> None:  # noqa: B027
        """Refuse a recipe that would take too much memory to write. It is not called for a dataset that exists."""

    def write_companion(self, sink: Sink, file: int, suffix: str) -> None:
        """Write one of the format's `companions`."""
        raise NotImplementedError

    def file_bytes(self, record_bytes: float) -> float:
        """Return about how large a file is whose mean sample has `record_bytes`."""
        return self.recipe.num_samples_per_file * (record_bytes + 8) + 2048

    def read_share(self, keys: DatasetKeys) -> float:
        """Return the value of `Index.read_share` for the files, before they exist."""
        return 1.0

    def blocks(self, file: int, rows: range) -> Iterator[Bytes]:
        """Yield the bytes of some rows of a file whose samples have one size. Each block overwrites the one before."""
        size = self.recipe.size_in(file)
        content = self.recipe.content
        first = file * self.recipe.num_samples_per_file + rows.start
        total = len(rows) * size
        scratch = np.empty(min(total, BLOCK_BYTES), np.uint8)
        for done in range(0, total, BLOCK_BYTES):
            block = scratch[: total - done]
            content.fill(block, first, done, size)
            yield block
