"""Makes the layout of one table's file."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dlio.errors import UsageError
from dlio.formats.base import FileLayout
from dlio.formats.format import Description
from dlio.formats.recipe import Recipe
from dlio.formats.tables.generated import columns_in
from dlio.formats.tables.groups import Groups
from dlio.formats.tables.leaves import Leaf
from dlio.formats.tables.measuring import Measured
from dlio.formats.tables.selection import select
from dlio.storage.metered_file import MeteredFile
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.keys.parquet import expand_columns

# Given all leaves of a file and whether each is wanted, it measures those that are. None: the file has no rows.
Measure = Callable[[list[Leaf], list[bool]], Measured | None]


def set_sample_type(layout: FileLayout, leaves: tuple[Leaf, ...]) -> None:
    """One leaf gives a plain array, and several a record, or bytes where their lengths vary."""
    fields = [(leaf.column, leaf.dtype, leaf.sample_shape) for leaf in leaves]
    if len(leaves) == 1:
        layout.dtype = leaves[0].dtype
        layout.shape = leaves[0].sample_shape
    elif all(-1 not in shape for *_, shape in fields) and len({name for name, *_ in fields}) == len(leaves):
        layout.dtype = np.dtype(fields)
        layout.shape = ()
    else:
        layout.dtype = np.dtype(np.uint8)
        layout.shape = (-1,)


def _with_generated_sizes(leaves: list[Leaf], recipe: Recipe, file: int) -> list[Leaf]:
    sizes = {column.name: column.size for column in columns_in(recipe, file) if not column.empty}
    return [
        leaf._replace(shape=(sizes[leaf.name],)) if leaf.shape is None and leaf.name in sizes else leaf
        for leaf in leaves
    ]


def _empty_rows(measured: Measured, number: int) -> NDArray[np.bool_]:
    if number in measured.sizes:
        return np.equal(measured.sizes[number].lengths(), 0)
    return np.full(measured.groups.first_rows[-1], measured.groups.leaves[number].is_null)


def _refuse_paths(path: str, leaves: list[Leaf], measured: Measured, measure: Measure) -> None:
    """Refuse an image or audio column that names other files in place of holding their bytes."""
    for number, leaf in enumerate(measured.groups.leaves):
        has_nulls = measured.sizes[number].has_nulls if number in measured.sizes else leaf.is_null
        if leaf.content != "media" or not has_nulls:
            continue
        paths = measure(leaves, [other.name == f"{leaf.column}.path" for other in leaves])
        if paths and (named := _empty_rows(measured, number) & ~_empty_rows(paths, 0)).any():
            raise UsageError(
                f"{path} has only a path, and no bytes, in row {named.argmax()} of its column {leaf.column}. Set "
                "dataset.data_folder to the files that the paths name, save the dataset with its files embedded, or "
                "set dataset.key to another column."
            )


def _mismatch_warning(keys: DatasetKeys, leaves: tuple[Leaf, ...]) -> tuple[str, ...]:
    """Return a note for the first column whose stated type or size is not the file's."""
    found = {leaf.name: leaf for leaf in leaves if leaf.shape is not None and not leaf.is_null}
    for entry in (entry for entry in expand_columns(keys.parquet.columns) if entry.name in found):
        leaf = found[entry.name]
        stated = entry.given
        size = math.prod(leaf.shape or ())
        typed = "dtype" in stated and entry.dtype not in ("string", "binary", "list", leaf.dtype.name)
        if typed or ("size" in stated and entry.size != size):
            return (
                f"The files' column {leaf.name} has {size} of {leaf.dtype}, whatever dataset.parquet.columns says.",
            )
    return ()


def _holds(leaves: tuple[Leaf, ...]) -> tuple[str, ...]:
    """Files agree whatever the order of their columns, and a column of nulls agrees with any type."""
    typed = sorted(f"{leaf.column} ({leaf.dtype})" for leaf in leaves)
    names = sorted({leaf.name.partition(".")[0] for leaf in leaves})
    has_null = any(leaf.is_null for leaf in leaves)
    return "" if has_null else f"the columns {', '.join(typed)}", f"the columns {', '.join(names)}"


def layout_of(
    source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None, stated: list[Leaf], measure: Measure
) -> FileLayout:
    """Return the layout of a file whose schema has the leaves `stated`. Offsets are into its rows, end to end."""
    if recipe:
        stated = _with_generated_sizes(stated, recipe, source.file)
    measured = measure(stated, select(source.path, stated, keys)) if stated else None
    if measured is None:
        return FileLayout(0)
    _refuse_paths(source.path, stated, measured, measure)
    groups, sizes = measured
    leaves = tuple(sizes[number].leaf() if number in sizes else leaf for number, leaf in enumerate(groups.leaves))
    layout = FileLayout(int(groups.first_rows[-1]), detail=replace(groups, leaves=leaves))
    if sizes:
        layout.place(measured.row_bounds())
    else:
        layout.stride = sum(leaf.row_bytes or 0 for leaf in leaves)
    set_sample_type(layout, leaves)
    if recipe and recipe.record_dims:
        layout.shape = recipe.record_dims
    layout.record_bytes = layout.stored_bytes / layout.count
    layout.repeats = groups.codec == "none"
    layout.holds = _holds(leaves)
    layout.notes = _mismatch_warning(keys, leaves)
    layout.key = keys.first_key or (leaves[0].column if len(leaves) == 1 else None)
    layout.passed_over_bytes = groups.passed_over_bytes
    return layout


def description_of(layout: FileLayout, keys: DatasetKeys, storage: str, stated: list[Leaf]) -> Description:
    """Describe a file whose schema has the leaves `stated`. `storage` says in words how it groups its rows."""
    groups: Groups = layout.detail
    names = tuple(leaf.column for leaf in stated)
    words = f"{storage}; a sample is a row of {len(groups.leaves)} of the {len(names)} columns"
    return Description(words, groups.codec, keys.first_key, names)
