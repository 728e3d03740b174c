"""Chooses, from its footer, whether dlio's kernel or pyarrow decodes a file, and describes its leaves to the kernel."""

from typing import Any

import numpy as np

from dlio._native.columns import Bytes, Ints
from dlio.formats.parquet.footer import CODECS, TYPES, list_levels
from dlio.formats.tables.leaves import Leaf
from dlio.formats.tables.values import nulls

# PLAIN, PLAIN_DICTIONARY, RLE, BIT_PACKED, RLE_DICTIONARY and BYTE_STREAM_SPLIT. Many writers list BIT_PACKED for
# levels that a column does not have.
_ENCODINGS = sum(1 << number for number in (0, 2, 3, 4, 8, 9))
# pyarrow's codec for Brotli does not say how many bytes it gave, so a damaged page could go unnoticed.
_CODECS = [CODECS[name] for name in ("none", "snappy", "gzip", "zstd", "lz4")]
_STORED_BYTES = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "FLOAT": 4, "DOUBLE": 8, "BYTE_ARRAY": 1}
_VARYING = -1
_MOST_LEVELS = 255
_MOST_ROWS = 2**31 - 1
_MOST_ROW_BYTES = 2**30 - 1


def _described(column: Any, leaf: Leaf, list_level: int) -> tuple[int, ...] | None:
    """Return a row of the kernel's table of leaves, or None if the leaf's values need converting."""
    kind = column.physical_type
    stored = column.length if kind == "FIXED_LEN_BYTE_ARRAY" else _STORED_BYTES.get(kind, 0)
    delivered = stored if kind == "FIXED_LEN_BYTE_ARRAY" else leaf.dtype.itemsize
    row_bytes = _VARYING if leaf.row_bytes is None else leaf.row_bytes
    most_level = column.max_definition_level
    if column.logical_type.type == "DECIMAL" or leaf.permutation or most_level > _MOST_LEVELS:
        return None
    if not 0 < delivered <= stored or max(stored, row_bytes) > _MOST_ROW_BYTES:
        return None
    slot_level = most_level if kind == "BYTE_ARRAY" else list_level
    null = int(nulls(8, leaf.dtype).view(np.int64)[0])
    return TYPES.index(kind), stored, delivered, row_bytes, column.max_repetition_level, most_level, slot_level, null


def kernel_leaves(
    footer: Bytes, columns: dict[int, Any], leaves: list[Leaf], counts: Ints, codecs: Ints, encodings: Ints
) -> Ints | None:
    """Return the table of leaves for `Pages`, or None if the file is for pyarrow.

    `columns` has pyarrow's description of each of the `leaves`, by its number in the file.
    """
    if (encodings & ~_ENCODINGS).any() or not np.isin(codecs, _CODECS).all() or counts.max() > _MOST_ROWS:
        return None
    has_lists = any(column.max_repetition_level for column in columns.values())
    levels = list_levels(footer) if has_lists else None
    rows = [
        _described(column, leaf, levels[number] if levels else 0)
        for (number, column), leaf in zip(columns.items(), leaves, strict=True)
    ]
    return None if None in rows else np.array(rows, np.int64)
