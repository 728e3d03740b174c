"""Builds Parquet footers that describe the selected columns of one row group, as they lie in a buffer.

pyarrow decodes only with a footer, and a file's real footer can take a hundred megabytes once parsed. A kernel
therefore indexes the real one, and pyarrow is given each row group as a small file. The byte strings below are
Parquet's metadata in Thrift's compact protocol.
"""

from collections.abc import Iterable, Iterator, Sequence

from dlio._native.columns import Bytes
from dlio._native.parquet_footer import schema_elements

MAGIC = b"PAR1"
TYPES = ("BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE", "BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY")
CODECS = {"none": 0, "snappy": 1, "gzip": 2, "brotli": 4, "lz4_hadoop": 5, "zstd": 6, "lz4": 7}
_REQUIRED = 0
_REPEATED = 2


def _varint(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def _integer(value: int) -> bytes:
    return _varint(2 * value)


def _structs(items: Sequence[bytes]) -> bytes:
    return b"\xfc" + _varint(len(items)) + b"".join(items)


def pruned_schema(footer: Bytes, wanted: Iterable[bool]) -> bytes:
    """Return the schema of a footer with only those of its leaves that are `wanted`."""
    elements = iter(schema_elements(footer))
    flags = iter(wanted)

    def subtree() -> Iterator[bytes]:
        before, children, after, _ = next(elements)
        if not children:
            if next(flags):
                yield before + (b"" if children is None else _integer(0)) + after
        elif kept := [found for _ in range(children) if (found := list(subtree()))]:
            yield before + _integer(len(kept)) + after
            for child in kept:
                yield from child

    return _structs(list(subtree()))


def list_levels(footer: Bytes) -> list[int]:
    """Return for each leaf the definition level from which its innermost list has an element, or 0 outside lists."""
    elements = iter(schema_elements(footer))

    def subtree(level: int, list_level: int) -> Iterator[int]:
        _, children, _, repetition = next(elements)
        level += repetition != _REQUIRED
        list_level = level if repetition == _REPEATED else list_level
        if not children:
            yield list_level
        for _ in range(children or 0):
            yield from subtree(level, list_level)

    _, columns, *_ = next(elements)
    return [found for _ in range(columns or 0) for found in subtree(0, 0)]


def chunk_entry(kind: int, codec: int, values: int, at: int, size: int) -> bytes:
    """Return the metadata of a column chunk. It needs no dictionary offset: pyarrow finds that in the first page."""
    sized = _integer(size)
    # The type, no encodings, no path, the codec, the count of values, both sizes, and the first page's offset.
    return b"\x26\0\x1c\x15%c\x19\x05\x19\x08\x15%c\x16%b\x16%b\x16%b\x26%b\0\0" % (
        2 * kind, 2 * codec, _integer(values), sized, sized, _integer(at)
    )  # fmt: skip


def small_file(schema: bytes, rows: int = 0, chunks: Sequence[bytes] = ()) -> bytes:
    """Return a file of nothing but its footer, with one row group if there are `chunks`."""
    counted = b"\x16" + _integer(rows)
    groups = [b"\x19" + _structs(chunks) + b"\x16\0" + counted + b"\0"] if chunks else []
    return as_file(b"\x15\x02\x19" + schema + counted + b"\x19" + _structs(groups) + b"\0")


def as_file(footer: bytes) -> bytes:
    return MAGIC + footer + len(footer).to_bytes(4, "little") + MAGIC
