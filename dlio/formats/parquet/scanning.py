"""Scans a Parquet file by its footer. Rows of varying size must also be decoded, to learn their sizes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from dlio._native.columns import Bytes, Ints
from dlio._native.parquet_footer import row_groups, without_row_groups
from dlio.errors import CorruptDataError, UsageError, damaged
from dlio.formats.base import FileLayout, running_total
from dlio.formats.format import Description
from dlio.formats.limits import check_expansion
from dlio.formats.parquet.footer import CODECS, MAGIC, TYPES, as_file, pruned_schema, small_file
from dlio.formats.parquet.groups import RowGroups
from dlio.formats.parquet.kernel import kernel_leaves
from dlio.formats.recipe import Recipe
from dlio.formats.tables.groups import Groups, narrowed, pyarrow_reason
from dlio.formats.tables.layouts import description_of, layout_of
from dlio.formats.tables.leaves import Leaf, arrow, leaves_of
from dlio.formats.tables.measuring import Measured, by_decoding
from dlio.storage.metered_file import MeteredFile
from dlio.workload.keys.dataset import DatasetKeys

_TAIL_BYTES = 8


def _reason(error: Exception) -> str:
    return error.reason.capitalize() if isinstance(error, CorruptDataError) else pyarrow_reason(error)


def _footer(source: MeteredFile) -> tuple[Bytes, Any]:
    """Return the footer, and pyarrow's reading of its schema.

    pyarrow is not shown the row groups: it is slow to parse them, and a damaged one can make it abort the process.
    """
    pa = arrow()
    end = max(0, source.size - _TAIL_BYTES)
    tail = source.read_at(end, _TAIL_BYTES).tobytes()
    if tail[4:] == b"PARE":
        raise UsageError(f"{source.path} is encrypted, and dlio has no keys. Give it a plain copy.")
    length = int.from_bytes(tail[:4], "little")
    if tail[4:] != MAGIC or length > end - len(MAGIC):
        raise damaged(source.path, end, "it does not end as a Parquet file does")
    footer = source.read_at(end - length, length)
    try:
        return footer, pa.parquet.read_metadata(pa.BufferReader(as_file(without_row_groups(footer))))
    except (pa.ArrowException, OSError, ValueError, CorruptDataError) as error:
        raise damaged(source.path, end - length, f"its footer does not parse. {_reason(error)}") from None


def _leaves(metadata: Any) -> list[Leaf]:
    return [leaf for field in metadata.schema.to_arrow_schema() for leaf in leaves_of(field.name, field.type)]


def _as_decoded(stated: Leaf, decoded: Leaf) -> Leaf:
    """Combine two descriptions of a leaf.

    `stated` comes from the file's footer, which alone knows the lists of fixed size. `decoded` comes from our pruned
    footer, and has the type that pyarrow will return.
    """
    fits = stated.dtype == decoded.dtype and decoded.shape in (None, stated.shape)
    return stated if fits else decoded._replace(name=stated.name)


def _chunks(source: MeteredFile, footer: Bytes, wanted: list[bool]) -> tuple[Ints, Ints, int]:
    """Return the rows of each group that has any, the figures of its wanted chunks, and the bytes of all other chunks.

    The figures are those that `row_groups` gives.
    """
    counts, chunks = row_groups(footer, bytes([True] * len(wanted)))
    passed_over = int(chunks[:, np.logical_not(wanted), 1].clip(0, source.size).sum())
    found = chunks[counts > 0][:, wanted].transpose(2, 0, 1)
    if found.size and (found.min() < 0 or (found[1] > source.size - found[0]).any()):
        raise damaged(source.path, source.size, "its footer places data outside it")
    if found[5].any() or not np.isin(found[3], list(CODECS.values())).all():
        what = "in other files" if found[5].any() else "compressed with LZO or an unknown codec"
        raise UsageError(f"{source.path} has its data {what}, which dlio does not read.")
    check_expansion(source.path, int(found[4].sum(dtype=float)), source.size)
    check_expansion(source.path, int(counts.clip(0).sum(dtype=float)), source.size)
    return counts[counts > 0], found, passed_over


@contextmanager
def _reading_footer(source: MeteredFile, footer: Bytes) -> Iterator[None]:
    try:
        yield
    except (arrow().ArrowException, OSError, ValueError, IndexError, RuntimeError, CorruptDataError) as error:
        offset = source.size - _TAIL_BYTES - len(footer)
        raise damaged(source.path, offset, f"its footer is unsound. {_reason(error)}") from None


def _measure(
    source: MeteredFile, footer: Bytes, metadata: Any, stated: list[Leaf], wanted: list[bool]
) -> Measured | None:
    numbers = np.flatnonzero(wanted).tolist()
    with _reading_footer(source, footer):
        counts, chunks, passed_over = _chunks(source, footer, wanted)
        if not chunks.size:
            return None
        schema = pruned_schema(footer, wanted)
        columns = {number: metadata.schema.column(number) for number in numbers}
        decoded = _leaves(arrow().parquet.read_metadata(arrow().BufferReader(small_file(schema))))
        leaves = [_as_decoded(stated[number], leaf) for number, leaf in zip(numbers, decoded, strict=True)]
        types = tuple(TYPES.index(column.physical_type) for column in columns.values())
        offsets, sizes, values, codecs, *_, encodings = chunks
        for_kernel = kernel_leaves(footer, columns, leaves, counts, codecs, encodings)
    groups = RowGroups(
        leaves=tuple(leaves),
        first_rows=running_total(counts),
        read_bytes=int(sizes.sum()),
        request_count=len(counts) + int(np.count_nonzero(offsets[:, 1:] != (offsets + sizes)[:, :-1])),
        passed_over_bytes=passed_over,
        codec=next(name for name, number in CODECS.items() if number == codecs.max()).removesuffix("_hadoop"),
        damage=(),
        schema=schema,
        types=types,
        offsets=narrowed(offsets),
        sizes=narrowed(sizes),
        value_counts=narrowed(values),
        codecs=narrowed(codecs),
        kernel_leaves=for_kernel,
    )
    return by_decoding(source, groups)


def scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    footer, metadata = _footer(source)
    with _reading_footer(source, footer):
        stated = _leaves(metadata)
    return layout_of(source, keys, recipe, stated, partial(_measure, source, footer, metadata))


def describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    groups: Groups = layout.detail
    decoder = "" if isinstance(groups, RowGroups) and groups.kernel_leaves is not None else ", which pyarrow decodes"
    storage = f"row groups of up to {groups.most_rows:,} rows{decoder}"
    return description_of(layout, keys, storage, _leaves(_footer(source)[1]))
