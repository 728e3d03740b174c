"""Keeps what the selected leaves need of each batch, and gathers the batches into groups."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from numpy.typing import NDArray

from dlio.errors import damaged
from dlio.formats.arrow.messages import Batch, IpcFile
from dlio.formats.arrow.schema import Node, NodePath
from dlio.formats.limits import check_expansion

# Small batches are read together, until a group has either of these.
_GROUP_ROWS = 512
_GROUP_BYTES = 1 << 20
# Each group reads its dictionaries again, so it also grows until it is this many times as large as they are.
_TIMES_THE_DICTIONARIES = 25


class StoredArray(NamedTuple):
    """One node of one batch."""

    length: int
    null_count: int
    buffers: list[tuple[int, int]]  # the offset and the length of each


class StoredBatch(NamedTuple):
    """The selected nodes of a batch, by number."""

    offset: int
    dictionary: int | None
    is_delta: bool
    codec: int
    rows: int
    arrays: dict[int, StoredArray]

    def ranges(self) -> list[tuple[int, int]]:
        return [buffer for stored in self.arrays.values() for buffer in stored.buffers if buffer[1]]

    def words(self) -> list[int]:
        """Return it as unsigned integers, which `unpacked` reads."""
        dictionary = 0 if self.dictionary is None else self.dictionary + 1
        words = [self.offset, dictionary, self.is_delta, self.codec, self.rows, len(self.arrays)]
        for number, (length, null_count, buffers) in self.arrays.items():
            words += (number, length, null_count, len(buffers))
            words += (word for buffer in buffers for word in buffer)
        return words


def unpacked(packed: NDArray[Any]) -> Iterator[StoredBatch]:
    words = iter(packed.tolist())
    for offset in words:
        dictionary, is_delta, codec, rows, count = islice(words, 5)
        arrays = {}
        for _ in range(count):
            number, length, null_count, buffers = islice(words, 4)
            arrays[number] = StoredArray(length, null_count, [(next(words), next(words)) for _ in range(buffers)])
        yield StoredBatch(offset, dictionary - 1 if dictionary else None, bool(is_delta), codec, rows, arrays)


def _arrays(batch: Batch, nodes: list[Node], wanted: set[int]) -> dict[int, StoredArray]:
    if len(batch.nodes) != len(nodes):
        raise ValueError("its arrays are not those of the schema")
    variadic_counts = iter(batch.variadic_counts)
    arrays = {}
    end = 0
    for node, (length, null_count) in zip(nodes, batch.nodes, strict=True):
        start = end
        end += node.buffers + (next(variadic_counts, 0) if node.kind == "view" else 0)
        if node.number in wanted:
            buffers = batch.buffers[start:end]
            if buffers and not null_count:
                buffers[0] = (0, 0)  # The bitmap of valid values is not needed.
            arrays[node.number] = StoredArray(length, null_count, buffers)
    if end != len(batch.buffers):
        raise ValueError("its buffers are not those of the schema")
    return arrays


class SelectedBatches:
    """Iterates over the batches of a file that the leaves at the ends of `paths` need."""

    def __init__(self, file: IpcFile, nodes: list[Node], paths: tuple[NodePath, ...]) -> None:
        self._file = file
        self._nodes = nodes
        self._columns = {path[0].number for path in paths}
        self._wanted = {node.number for path in paths for node in path}
        self._dictionaries = {path[-1].dictionary: path[-1].values for path in paths if path[-1].values}
        self.passed_over_bytes = 0

    def _selected(self, batch: Batch) -> dict[int, StoredArray]:
        if batch.dictionary is None:
            arrays = _arrays(batch, self._nodes, self._wanted)
            if any(arrays[column].length != batch.rows for column in self._columns):
                raise ValueError("a column has another count of rows than the batch")
            return arrays if batch.rows else {}
        values = self._dictionaries.get(batch.dictionary)
        if values and batch.dictionary < 0:
            raise ValueError("a dictionary has a negative id")
        return _arrays(batch, [values], {0}) if values else {}

    def __iter__(self) -> Iterator[StoredBatch]:
        source = self._file.source
        loaded = set()
        values = 0
        for batch in self._file.batches():
            with self._file.parsing(batch.offset):
                arrays = self._selected(batch)
            stored = StoredBatch(batch.offset, batch.dictionary, batch.is_delta, batch.codec, batch.rows, arrays)
            self.passed_over_bytes += sum(size for _, size in batch.buffers) - sum(size for _, size in stored.ranges())
            if arrays:
                values += max(one.length for one in arrays.values())
                check_expansion(source.path, values, source.size)
                if batch.is_delta and batch.dictionary not in loaded:
                    raise damaged(source.path, batch.offset, "it adds to a dictionary that it does not have")
                loaded.add(batch.dictionary)
                yield stored


def _stored_bytes(batch: StoredBatch) -> int:
    return sum(length for _, length in batch.ranges())


def grouped(batches: Iterable[StoredBatch]) -> Iterator[list[StoredBatch]]:
    """Yield runs of batches. Each begins with the dictionaries that are in force there."""
    dictionaries: dict[int, list[StoredBatch]] = {}
    group: list[StoredBatch] = []
    rows = size = least_bytes = 0
    for batch in batches:
        if batch.dictionary is not None:
            if not batch.is_delta:
                dictionaries[batch.dictionary] = []
            dictionaries[batch.dictionary].append(batch)
            if not group:
                continue
        elif not group:
            group = [part for parts in dictionaries.values() for part in parts]
            rows = size = 0
            least_bytes = _TIMES_THE_DICTIONARIES * sum(map(_stored_bytes, group))
        group.append(batch)
        size += _stored_bytes(batch)
        rows += batch.rows if batch.dictionary is None else 0
        if (rows >= _GROUP_ROWS or size >= _GROUP_BYTES) and size >= least_bytes:
            yield group
            group = []
    if group:
        yield group
