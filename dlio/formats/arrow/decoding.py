"""Builds pyarrow's arrays from a group's buffers. pyarrow trusts what it is given, so each one is validated."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from dlio._native.columns import Bytes
from dlio.formats.arrow.batches import StoredArray, StoredBatch
from dlio.formats.arrow.buffers import decompressed
from dlio.formats.arrow.schema import Node, NodePath
from dlio.formats.tables.leaves import arrow
from dlio.formats.tables.values import NO_BYTES


class _Dictionary(NamedTuple):
    values: Any
    lengths: Any  # of the values in bytes, where they vary


def _type_of(node: Node, child: Any) -> Any:
    """Return a type with the node's layout. Strings are taken as bytes, so nothing checks their encoding."""
    pa = arrow()
    match node.kind:
        case "null":
            return pa.null()
        case "bool":
            return pa.bool_()
        case "fixed":
            return pa.binary(node.size)
        case "binary":
            return pa.large_binary() if node.size == 8 else pa.binary()
        case "view":
            return pa.binary_view()
        case "dictionary":
            return pa.type_for_alias(f"uint{8 * node.size}")
        case "struct":
            return pa.struct([("member", child.type)])
        case "list":
            return (pa.large_list if node.size == 8 else pa.list_)(child.type)
    return pa.list_(child.type, node.size)


class GroupDecoder:
    """Decodes the batches of one group."""

    def __init__(self, bytes_at: Callable[[int, int], Bytes], check_size: Callable[[int], None]) -> None:
        """`bytes_at` gives a range of the file. `check_size` refuses a count of decoded bytes that is too large."""
        self._bytes_at = bytes_at
        self._check_size = check_size
        self._decoded_bytes = 0
        self._dictionaries: dict[int, _Dictionary] = {}

    def _reserve(self, size: int) -> None:
        self._decoded_bytes += size
        self._check_size(self._decoded_bytes)

    def _buffer(self, offset: int, length: int, codec: int) -> Any:
        return decompressed(self._bytes_at(offset, length) if length else NO_BYTES, codec, self._reserve)

    def _array(self, node: Node, stored: StoredArray, codec: int, child: Any = None) -> Any:
        pa = arrow()
        kind = _type_of(node, child)
        if node.kind == "null":
            return pa.nulls(stored.length)
        buffers = [self._buffer(*buffer, codec) for buffer in stored.buffers]
        if not stored.null_count:
            buffers[0] = None
        children = None if child is None else [child]
        array = pa.Array.from_buffers(kind, stored.length, buffers, stored.null_count, children=children)
        array.validate(full=True)
        if node.kind == "view":
            self._reserve(int(np.frombuffer(buffers[1], np.uint32, 4 * stored.length)[::4].sum(dtype=np.int64)))
            return array.cast(pa.large_binary())
        return self._looked_up(node, array) if node.values else array

    def _looked_up(self, node: Node, indices: Any) -> Any:
        assert node.values
        if node.dictionary not in self._dictionaries:
            raise ValueError("a batch comes before its dictionary")
        values, lengths = self._dictionaries[node.dictionary]
        if lengths is None:
            self._reserve(len(indices) * node.values.size)
        else:
            self._reserve(lengths.take(indices).sum().as_py() or 0)
        return values.take(indices)

    def _load_dictionary(self, batch: StoredBatch, node: Node) -> None:
        import pyarrow.compute

        pa = arrow()
        assert node.values
        values = self._array(node.values, batch.arrays[0], batch.codec)
        varies = node.values.kind in ("binary", "view")
        if varies:
            values = values.cast(pa.large_binary())  # The rows may take more than 2 GiB once they are looked up.
        if batch.is_delta:
            values = pa.concat_arrays([self._dictionaries[node.dictionary].values, values])
        lengths = pyarrow.compute.binary_length(values) if varies else None
        self._dictionaries[node.dictionary] = _Dictionary(values, lengths)

    def _leaf_array(self, batch: StoredBatch, path: NodePath) -> Any:
        array = None
        for node in reversed(path):
            array = self._array(node, batch.arrays[node.number], batch.codec, array)
        return array

    def arrays(self, batches: Iterable[StoredBatch], paths: tuple[NodePath, ...]) -> list[Any]:
        """Return an array for each path, with the rows of all batches."""
        encoded = {path[-1].dictionary: path[-1] for path in paths if path[-1].values}
        parts = []
        for batch in batches:
            if batch.dictionary is None:
                parts.append([self._leaf_array(batch, path) for path in paths])
            else:
                self._load_dictionary(batch, encoded[batch.dictionary])
        return parts[0] if len(parts) == 1 else [arrow().concat_arrays(column) for column in zip(*parts, strict=True)]
