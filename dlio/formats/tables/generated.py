"""The columns and the values of generated tables."""

from itertools import accumulate, pairwise

import numpy as np

from dlio._native.columns import AT, FILE, ID, LENGTH, ROW, Bytes
from dlio.errors import REMAKE_IT, DlioError
from dlio.formats.base import DecodeTask, Index, differs, first_difference
from dlio.formats.recipe import Column, Recipe

_USUAL_ROWS = 1024
_USUAL_GROUP_BYTES = 32 << 20


def group_rows(recipe: Recipe) -> int:
    """Return the rows of a whole row group or record batch."""
    fitting = max(1, min(_USUAL_ROWS, _USUAL_GROUP_BYTES // recipe.record_length_bytes))
    return min(recipe.parquet_row_group_size or fitting, recipe.num_samples_per_file)


def columns_in(recipe: Recipe, file: int) -> tuple[Column, ...]:
    dtype = "binary" if recipe.dtype == np.uint8 else recipe.record_element_type
    return recipe.parquet_columns or (Column("data", dtype, recipe.size_in(file) // recipe.dtype.itemsize),)


def _keep_random_share(recipe: Recipe, rows: range, values: Bytes, share: float) -> None:
    """Zero a column's bytes beyond the first `share` of them in each group."""
    each = group_rows(recipe)
    width = values.shape[1]
    for first in range(rows.start - rows.start % each, rows.stop, each):
        count = min(each, recipe.num_samples_per_file - first)
        whole_rows, rest = divmod(round(share * count * width), width)
        row = first + whole_rows - rows.start
        if whole_rows < count and 0 <= row < len(rows):
            values[row, rest:] = 0
        values[max(0, row + 1) : first + count - rows.start] = 0


def generated_rows(recipe: Recipe, file: int, rows: range) -> list[Bytes]:
    """Return each column's bytes, in a row for each of `rows`."""
    size = recipe.size_in(file)
    columns = columns_in(recipe, file)
    data = np.empty((len(rows), size), np.uint8)
    recipe.content.fill(data.reshape(-1), file * recipe.num_samples_per_file + rows.start, 0, size)
    parts = [
        data[:, start:end] for start, end in pairwise(accumulate((column.row_bytes for column in columns), initial=0))
    ]
    for column, part in zip(columns, parts, strict=True):
        if column.random < 1:
            _keep_random_share(recipe, rows, part, column.random)
        if column.dtype == "bool":
            part &= 1
        elif column.dtype == "string":
            part[...] = (part & 63) + ord("0")
    return parts


def compare_generated(index: Index, job: DecodeTask, recipe: Recipe) -> None:
    """Compare decoded samples with the generated values, and name the first wrong byte."""
    breaks = (np.diff(job.samples[:, ID]) != 1) | (np.diff(job.samples[:, FILE]) != 0)
    breaks |= np.diff(job.samples[:, AT]) != job.samples[:-1, LENGTH]
    for run in np.split(job.samples, np.flatnonzero(breaks) + 1):
        file, at, row = run[0, [FILE, AT, ROW]].tolist()
        names = {leaf.name for leaf in index.layout(file).detail.leaves}
        generated = generated_rows(recipe, file, range(row, row + len(run)))
        kept = [
            (column, data)
            for column, data in zip(columns_in(recipe, file), generated, strict=True)
            if column.name in names
        ]
        wanted = np.concatenate([data for _, data in kept], axis=1)
        if found := first_difference(job.out[at : at + wanted.size], wanted.reshape(-1)):
            sample, within = divmod(found[0], wanted.shape[1])
            ends = np.cumsum([column.row_bytes for column, _ in kept])
            name = kept[np.searchsorted(ends, within, "right")][0].name
            raise DlioError(
                f"{index.paths[file]} is corrupt: byte {within} of its sample {row + sample}, in the column {name}, "
                f"{differs(*found[1:])}. {REMAKE_IT}"
            )
