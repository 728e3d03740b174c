"""The requests of an imitation under `stream` access, which joins the pieces that lie end to end.

A request ends where a window or a file does. Where the original's chunks lie in another order, or among other data,
it also ends at each *break* between them. An imitation of HDF5, Zarr or Arrow is given as many breaks.
"""

from dataclasses import replace

import numpy as np

from dlio._native.paths import ListedPaths
from dlio.dataset.discovery import Dataset
from dlio.dataset.writing import writer_for
from dlio.formats.base import WIDEST_GAP_BYTES, FileLayout, Index
from dlio.formats.generated_chunks import GeneratedChunks
from dlio.formats.recipe import Recipe
from dlio.study.dataset_imitation.epoch_cost import epoch_costs
from dlio.study.dataset_imitation.trials import recipe_of
from dlio.workload import Parameters

_MOST_FILES = 4096  # that are laid out. Any others have just as many requests each.
_FEWEST_BREAKS = 0.015  # of the requests
_CHUNKS_OF_TWO_LEVELS = 3700  # HDF5's B-tree then writes four nodes at once, which is too wide a gap to read through.
_GAP = "gap"  # the column that makes the breaks in Arrow


class _PlainIndex(Index):
    """Stands for an imitation. Its strides include the gaps that `stream` reads, and `stored_bytes` does not."""

    spread = 1.0

    def stored_bytes(self) -> float:
        return super().stored_bytes() / self.spread


def _chunks_by_file(recipe: Recipe) -> list[tuple[int, GeneratedChunks]]:
    """Return the depth and the chunks of each equal part of the files. A contiguous sample counts as a chunk."""
    if recipe.format not in ("hdf5", "zarr"):
        return []
    shape = (recipe.num_samples_per_file, *recipe.shape_in(0))
    shapes = writer_for(replace(recipe, enable_chunking=True)).chunk_shapes()
    return [(chunk[0], GeneratedChunks(recipe, 0, shape, chunk)) for chunk in shapes]


def stored_chunks(recipe: Recipe) -> float:
    """Return the chunks that HDF5 or Zarr stores in all files, or 0 for another format."""
    counts = [chunks.count for _, chunks in _chunks_by_file(recipe)]
    return recipe.num_files_train * sum(counts) / max(1, len(counts))


def _layer_groups(recipe: Recipe) -> float:
    """Return the groups in which HDF5 is read, or 0 if no samples share whole chunks."""
    from dlio.formats.hdf5.layers import layers_a_group  # It imports h5py.

    is_filtered = recipe.compression != "none"
    depths = [depth if is_filtered or chunks.tiles > 1 else 1 for depth, chunks in _chunks_by_file(recipe)]
    size = recipe.record_length_bytes
    rows = [depth * layers_a_group(depth * size, recipe.samples * size) for depth in depths]
    groups = np.mean(-(-recipe.num_samples_per_file // np.array(rows)))
    return float(recipe.num_files_train * groups) if max(depths) > 1 else 0


def _own_breaks(recipe: Recipe) -> int:
    """Return the breaks that a file has in any case: between its shards, or where HDF5's index gains a level."""
    if recipe.shard_samples:
        return (recipe.num_samples_per_file - 1) // recipe.shard_samples
    is_chunked = recipe.format == "hdf5" and recipe.enable_chunking
    return int(is_chunked and stored_chunks(recipe) > _CHUNKS_OF_TWO_LEVELS * recipe.num_files_train)


def _unbroken(original: Dataset, recipe: Recipe, sample_bytes: float, spread: float = 1) -> float:
    """Return the requests for one key that has no breaks.

    A sample has `sample_bytes` in all keys, and `spread` times that with the gaps.
    """
    if recipe.format == "hdf5" and (groups := _layer_groups(recipe)):
        return groups
    files = min(recipe.num_files_train, _MOST_FILES)
    rows = recipe.num_samples_per_file
    sizes = np.ones(1) if recipe.draws_each_sample else recipe.sizes(np.arange(files))
    strides = np.rint(sizes * (sample_bytes * spread / sizes.mean())).astype(np.int64).clip(1)
    layouts = [FileLayout(rows, 0, stride) for stride in (strides if np.ptp(strides) else strides[:1]).tolist()]
    index = _PlainIndex(ListedPaths(["file"] * files), np.resize(rows * strides, files), layouts, original.settings)
    index.spread = spread
    index.has_gaps = recipe.enable_chunking or recipe.format == "zarr"
    (cost,) = epoch_costs(replace(original, index=index))
    requests = cost.requests * recipe.num_files_train / files
    return requests + recipe.num_files_train * _own_breaks(recipe) * max(0, 1 - requests / recipe.samples)


def _ranges_a_row(recipe: Recipe) -> int:
    return max(1, sum(column.name != _GAP for column in recipe.parquet_columns))


def with_breaks(original: Dataset, keys: Parameters, requests: float, sample_bytes: float) -> Parameters:
    """Return the keys of one part, with the breaks that give it so many requests under the original's settings."""
    recipe = recipe_of(keys)
    if recipe.format not in ("hdf5", "zarr", "arrow"):
        return keys
    pieces = stored_chunks(recipe) or recipe.samples
    unbroken = _unbroken(original, recipe, sample_bytes)
    more = requests / _ranges_a_row(recipe) - unbroken
    if more <= _FEWEST_BREAKS * unbroken:
        return keys
    length = max(1, (pieces - unbroken) / more)  # Some breaks come where a request ends anyway.
    if recipe.format != "arrow":
        return keys | {"chunk_run_length": float(f"{length:.4g}")}
    rows = round(length)
    gap = {"name": _GAP, "dtype": "binary", "size": WIDEST_GAP_BYTES // rows + 1, "read": False}
    return keys | {"parquet": {"row_group_size": rows, "columns": [*keys["parquet"]["columns"], gap]}}


def streamed_requests(original: Dataset, keys: Parameters, sample_bytes: float, spread: float) -> float:
    """Return the requests for one part under the original's settings. Gaps make its bytes `spread` times as many."""
    recipe = recipe_of(keys)
    unbroken = _unbroken(original, recipe, sample_bytes, spread)
    has_gap = any(column.name == _GAP for column in recipe.parquet_columns)
    length = recipe.parquet_row_group_size if has_gap else recipe.chunk_run_length
    breaks = max(0, (stored_chunks(recipe) or recipe.samples) - unbroken) / length if length else 0
    return _ranges_a_row(recipe) * (unbroken + breaks)
