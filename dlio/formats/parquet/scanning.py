"""Scans a Parquet file by its footer. Rows of varying size must also be decoded, to learn their sizes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Bytes, Ints
from dlio._native.parquet_footer import row_groups, without_row_groups
from dlio.errors import AmbiguousArrayError, CorruptDataError, UsageError, damaged
from dlio.formats.base import FileLayout
from dlio.formats.format import Description
from dlio.formats.limits import check_expansion
from dlio.formats.parquet.footer import CODECS, MAGIC, TYPES, as_file, pruned_schema, small_file
from dlio.formats.parquet.groups import Groups, pyarrow_reason
from dlio.formats.parquet.leaves import Leaf, arrow, leaves_of
from dlio.formats.parquet.writing import columns_in, selected, wanted_names
from dlio.formats.recipe import Recipe
from dlio.storage.metered_file import MeteredFile
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.keys.parquet import expand_columns

_TAIL_BYTES = 8
_VALUE_BYTES = {"INT32": 4, "INT64": 8, "FLOAT": 4, "DOUBLE": 8}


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


def _select(path: str, leaves: list[Leaf], keys: DatasetKeys) -> list[bool]:
    wanted = wanted_names(keys)
    known = [leaf.name for leaf in leaves]
    for name in (name for name in wanted or () if not any(selected(each, {name}) for each in known)):
        key = "dataset.key" if keys.first_key else "dataset.parquet.columns"
        choices = ", ".join(known[:20]) + (", ..." if len(known) > 20 else "")
        raise AmbiguousArrayError(f"{path} has no column {name}. Give {key} names from: {choices}.", tuple(known))
    return [selected(name, wanted) for name in known]


def _as_decoded(stated: Leaf, decoded: Leaf, in_list: bool) -> Leaf:
    """Combine two descriptions of a leaf.

    `stated` comes from the file's footer, which alone knows the lists of fixed size. `decoded` comes from our pruned
    footer, and has the type that pyarrow will return.
    """
    if not in_list or decoded.shape == (0,):
        return decoded._replace(name=stated.name)
    return stated._replace(dtype=decoded.dtype, shape=stated.shape if stated.dtype == decoded.dtype else None)


def _plain_arguments(columns: list[Any], leaves: list[Leaf]) -> Ints | None:
    """Return each leaf's arguments for `plain_rows`, or None if some leaf's plain encoding needs converting."""
    rows = []
    for column, leaf in zip(columns, leaves, strict=True):
        stored = column.length if column.physical_type == TYPES[-1] else _VALUE_BYTES.get(column.physical_type)
        width = leaf.row_bytes
        listed = column.max_repetition_level > 0
        if not stored or not width or width >= 2**31 or column.logical_type.type == "DECIMAL":
            return None
        if listed and (width % stored or (column.physical_type != TYPES[-1] and stored != leaf.dtype.itemsize)):
            return None
        if not listed and width > stored:
            return None
        rows.append((width // stored if listed else 1, stored, listed + (column.max_definition_level > 0), width))
    return np.array(rows, np.int64)


def _chunks(source: MeteredFile, footer: Bytes, wanted: list[bool]) -> tuple[Ints, Ints]:
    """Return the rows of each group that has any, and its chunks' offsets, sizes, values, codecs and decoded sizes."""
    counts, chunks = row_groups(footer, bytes(wanted))
    found = chunks[counts > 0].transpose(2, 0, 1)
    if found.size and (found.min() < 0 or (found[1] > source.size - found[0]).any()):
        raise damaged(source.path, source.size, "its footer places data outside it")
    if found[5].any() or not np.isin(found[3], list(CODECS.values())).all():
        what = "in other files" if found[5].any() else "compressed with LZO or an unknown codec"
        raise UsageError(f"{source.path} has its data {what}, which dlio does not read.")
    check_expansion(source.path, int(found[4].sum(dtype=float)), source.size)
    return counts[counts > 0], found


def _narrowed(values: Ints) -> NDArray[Any]:
    """Return the values in the smallest type that holds them. A dataset may have tens of millions of chunks."""
    return values.astype(np.min_scalar_type(values.max()))


def _groups(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> Groups | None:
    pa = arrow()
    footer, metadata = _footer(source)
    try:
        stated = _leaves(metadata)
        wanted = _select(source.path, stated, keys)
        numbers = np.flatnonzero(wanted).tolist()
        counts, chunks = _chunks(source, footer, wanted)
        if not chunks.size:
            return None
        schema = pruned_schema(footer, wanted)
        columns = list(map(metadata.schema.column, numbers))
        decoded = _leaves(pa.parquet.read_metadata(pa.BufferReader(small_file(schema))))
        leaves = [
            _as_decoded(stated[number], leaf, column.max_repetition_level > 0)
            for number, leaf, column in zip(numbers, decoded, columns, strict=True)
        ]
        types = tuple(TYPES.index(column.physical_type) for column in columns)
    except (pa.ArrowException, OSError, ValueError, IndexError, RuntimeError, CorruptDataError) as error:
        offset = source.size - _TAIL_BYTES - len(footer)
        raise damaged(source.path, offset, f"its footer is unsound. {_reason(error)}") from None
    if recipe:
        sizes = {column.name: column.size for column in columns_in(recipe, source.file)}
        leaves = [
            leaf._replace(shape=(sizes[leaf.name],)) if leaf.shape is None and leaf.name in sizes else leaf
            for leaf in leaves
        ]
    plain = None if chunks[3].any() else _plain_arguments(columns, leaves)
    first_rows = np.concatenate(([0], np.cumsum(counts)))
    offsets, lengths, values, codecs = map(_narrowed, chunks[:4])
    totals = int(counts.max()), int(lengths.sum())
    return Groups(schema, tuple(leaves), types, first_rows, offsets, lengths, values, codecs, plain, *totals)


def _bounds(source: MeteredFile, groups: Groups) -> Ints:
    """Return the bounds of rows of varying size, by decoding every group."""
    bounds = [np.zeros(1, np.int64)]
    for group in range(len(groups.offsets)):
        requests = groups.requests(0, group)
        parts = [source.read_at(offset, length) for _, _, length, offset, *_ in requests.tolist()]
        rows = groups.rows(source.path, group, requests, np.concatenate(parts), verify=False)
        bounds.append(bounds[-1][-1] + rows.row_bounds()[1:])
        check_expansion(source.path, int(bounds[-1][-1]), source.size)
    return np.concatenate(bounds)


def _set_sample_type(layout: FileLayout, leaves: tuple[Leaf, ...]) -> None:
    if len(leaves) == 1:
        layout.dtype = leaves[0].dtype
        layout.shape = (-1,) if leaves[0].shape is None else leaves[0].shape
    elif all(leaf.shape is not None for leaf in leaves) and len({leaf.name for leaf in leaves}) == len(leaves):
        layout.dtype = np.dtype([(leaf.name, leaf.dtype, leaf.shape or ()) for leaf in leaves])
        layout.shape = ()


def _mismatch_warning(keys: DatasetKeys, leaves: tuple[Leaf, ...]) -> tuple[str, ...]:
    """Return a note for the first column whose stated type or size is not the file's."""
    found = {leaf.name: leaf for leaf in leaves if leaf.shape is not None}
    for entry in (entry for entry in expand_columns(keys.parquet.columns) if entry.name in found):
        leaf = found[entry.name]
        stated = entry.model_fields_set
        size = math.prod(leaf.shape or ())
        typed = "dtype" in stated and entry.dtype not in ("string", "binary", "list", leaf.dtype.name)
        if typed or ("size" in stated and entry.size != size):
            return (
                f"The files' column {leaf.name} has {size} of {leaf.dtype}, whatever dataset.parquet.columns says.",
            )
    return ()


def scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    groups = _groups(source, keys, recipe)
    if groups is None:
        return FileLayout(0)
    layout = FileLayout(int(groups.first_rows[-1]), detail=groups)
    widths = [leaf.row_bytes for leaf in groups.leaves]
    layout.stride = sum(filter(None, widths))
    check_expansion(source.path, layout.count * max(layout.stride, 1), source.size)
    if None in widths:
        layout.stride = 0
        layout.place(_bounds(source, groups))
    if not layout.stored_bytes:
        raise UsageError(f"the selected columns of {source.path} hold no values. Select others.")
    _set_sample_type(layout, groups.leaves)
    if recipe and recipe.record_dims:
        layout.shape = recipe.record_dims
    layout.record_bytes = layout.stored_bytes / layout.count
    layout.repeats = not groups.codecs.any()
    layout.holds = (f"the columns {', '.join(f'{leaf.name} ({leaf.dtype})' for leaf in groups.leaves)}",)
    layout.notes = _mismatch_warning(keys, groups.leaves)
    return layout


def describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    groups: Groups = layout.detail
    names = tuple(leaf.name for leaf in _leaves(_footer(source)[1]))
    rows = groups.most_rows
    codec = next(name for name, number in CODECS.items() if number == groups.codecs.max())
    words = f"row groups of up to {rows:,} rows; a sample is a row of {len(groups.leaves)} of the {len(names)} columns"
    generating: dict[str, Any] = {"row_group_size": rows}
    if len(groups.leaves) > 1 and all(leaf.row_bytes for leaf in groups.leaves):
        generating["columns"] = [
            {"name": f"column{number}", "dtype": "binary" if leaf.dtype == np.uint8 else leaf.dtype.name}
            | {"size": math.prod(leaf.shape or ())}
            for number, leaf in enumerate(groups.leaves)
        ]
    compression = codec.removesuffix("_hadoop")
    return Description(words, compression, keys.first_key, names, generating={"parquet": generating})
