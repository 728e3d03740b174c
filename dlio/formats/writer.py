"""What writes the files of a format."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from itertools import chain
from typing import Self

import numpy as np

from dlio._native.columns import Bytes, Ints
from dlio.formats.base import BLOCK_BYTES
from dlio.formats.recipe import Recipe
from dlio.storage.sink import Sink
from dlio.workload.keys.dataset import DatasetKeys

_SIZES_AT_ONCE = 1 << 16


class Writer(ABC):
    """Writes the files of one recipe, in bounded memory. Many threads use the same writer at once."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.suffix = f".{recipe.format}"
        self.stream_compressed = recipe.compression != "none"
        self.samples_per_chunk = 1  # the value of `Index.samples_per_chunk` for the files, known before they exist
        # Whether several workers can each write a part of one file.
        self.splits = recipe.compression == "none" and not recipe.extra_arrays

    @functools.cached_property
    def extras(self) -> dict[str, Self]:
        """A writer for each of the recipe's `extra_arrays`, by its name."""
        return {array.name: type(self)(self.recipe.of_extra_array(array)) for array in self.recipe.extra_arrays}

    @abstractmethod
    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        """Write the samples `rows` at their place in a file. Unless `splits` is true, `rows` are all of its samples.

        `pool` has idle threads to compress with. Return this part's term of the file's checksum, for `finish`.
        """

    def finish(self, sink: Sink, file: int, terms: int) -> None:  # noqa: B027
        """Write what surrounds the samples. `terms` is the exclusive or of what `write` returned for the file."""

    def check_limits(self) -> None:  # noqa: B027
        """Refuse a recipe that would take too much memory to write. It is not called for a dataset that exists."""

    def companions(self, path: str, file: int) -> Iterator[str]:
        """Yield the paths of the other files that belong to one. They lie in its folder, or in its `subfolders`."""
        return iter(())

    def subfolders(self, path: str) -> list[str]:
        """Return the folders beside a file in which some of its `companions` lie."""
        return []

    def write_companion(self, sink: Sink, file: int, number: int) -> None:
        """Write one of a file's `companions`, by its place among them."""
        raise NotImplementedError

    def companion_count(self, file: int) -> int:
        """Return the number of a file's `companions`."""
        return sum(1 for _ in self.companions("", file))

    def companion_bytes(self, file: int) -> int:
        """Return about how large each of a file's `companions` is."""
        return 8 * self.recipe.num_samples_per_file

    def shard_list(self, names: Iterable[str], sizes: Ints) -> bytes:
        """Return the format's `shard_list` for the files, whose `names` are relative to its folder."""
        raise NotImplementedError

    def file_bytes(self, record_bytes: float) -> float:
        """Return about how large a file is whose mean sample has `record_bytes`."""
        return self.recipe.num_samples_per_file * (record_bytes + 8) + 2048

    def chunk_shapes(self) -> list[tuple[int, ...]]:
        """Return the shape of the chunks in each equal part of the files, with the samples' axis first."""
        return []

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

    def sample_sizes(self, file: int, rows: range) -> Iterator[Ints]:
        """Yield the sizes of some rows of a file, a run at a time, in a format that draws one for each sample."""
        first = file * self.recipe.num_samples_per_file
        for start in range(rows.start, rows.stop, _SIZES_AT_ONCE):
            yield self.recipe.sizes(first + np.arange(start, min(start + _SIZES_AT_ONCE, rows.stop)))

    def total_size(self, file: int, rows: range) -> int:
        """Return the sum of `sample_sizes`."""
        if not self.recipe.record_length_bytes_stdev:
            return len(rows) * self.recipe.record_length_bytes
        return sum(int(sizes.sum()) for sizes in self.sample_sizes(file, rows))

    def records(self, file: int, rows: range, head: Callable[[int], bytes]) -> Iterator[Bytes]:
        """Yield some rows in blocks, each row after the `head` for its size. Each block overwrites the one before."""
        content = self.recipe.content
        scratch = np.empty(BLOCK_BYTES, np.uint8)
        view = scratch.data
        used = 0
        sizes = chain.from_iterable(run.tolist() for run in self.sample_sizes(file, rows))
        for sample, size in enumerate(sizes, file * self.recipe.num_samples_per_file + rows.start):
            prefix = head(size)
            if used and used + len(prefix) + size > BLOCK_BYTES:
                yield scratch[:used]
                used = 0
            view[used : used + len(prefix)] = prefix
            used += len(prefix)
            done = 0
            while True:
                part = scratch[used : used + size - done]
                content.fill(part, sample, done, size)
                used += len(part)
                done += len(part)
                if done == size:
                    break
                yield scratch
                used = 0
        yield scratch[:used]


class ArrayWriter(Writer):
    """Writes files that hold a header and then one array, with the samples on its first axis."""

    @abstractmethod
    def header(self, file: int) -> bytes:
        """Return what precedes the array in a file."""

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        sink.seek(len(self.header(file)) + rows.start * self.recipe.size_in(file))
        for block in self.blocks(file, rows):
            sink.write(block)
        return 0

    def finish(self, sink: Sink, file: int, terms: int) -> None:
        sink.write_at(0, self.header(file))
