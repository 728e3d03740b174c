"""Adjusts the keys of an imitation until an epoch reads as many bytes of it as of the original.

What framing and compression make of a sample is measured on a small file, which is generated in a temporary folder.
"""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from dlio.dataset.writing import writer_for
from dlio.errors import UsageError
from dlio.formats.recipe import Recipe
from dlio.study.dataset_imitation.epoch_cost import read_bytes
from dlio.study.dataset_imitation.trials import TRIAL_BYTES, one_file, recipe_of, trial, trial_rows
from dlio.workload import Parameters

TOLERANCE = 0.05  # of an epoch's bytes, and of its requests

_CLOSE_ENOUGH = 0.015
_STEPS = 5
_MANY_CHUNKS = 100  # Among so many, it matters little that one is not full.
_MOST_SHAPES_TRIED = 6
_MOST_DRAWS = 100_000
_MOST_RATIO = 20
_LEAST_COMPRESSED_BYTES = 32


def _file_bytes(keys: Parameters, rows: int) -> float:
    """Return the bytes that are read of one file with so many samples of the mean size."""
    with trial(one_file(keys, rows)) as dataset:
        return rows * sum(map(read_bytes, dataset.index.read_apart()))


def _trial_bytes(keys: Parameters, recipe: Recipe) -> float:
    """Return the bytes that are read for a sample of the mean size."""
    count = recipe.num_samples_per_file
    chunk = min(writer_for(recipe).samples_per_chunk, count)
    rows = trial_rows(recipe)
    if not rows:
        return recipe.record_length_bytes / recipe.compress_ratio
    each = _file_bytes(keys, rows) / rows
    if rows == count or not count % chunk or count > _MANY_CHUNKS * chunk:
        return each
    last_rows = chunk + count % chunk  # A file's last chunk is stored whole, though it is not full.
    return (each * (count - last_rows) + _file_bytes(keys, last_rows)) / count


def _mixed_epoch_bytes(keys: Parameters, recipe: Recipe) -> float:
    """Return the mean of `epoch_bytes` over the files' shapes of chunks. Of many shapes, only some are tried."""
    shapes = recipe.chunk_dims_by_file
    if len(set(shapes)) > _MOST_SHAPES_TRIED:
        shapes = tuple(shapes[int((at + 0.5) * len(shapes) / _MOST_SHAPES_TRIED)] for at in range(_MOST_SHAPES_TRIED))
    alike: Parameters = keys | {"chunk_dims_by_file": []}
    total = sum(count * epoch_bytes(alike | {"chunk_dims": list(shape)}) for shape, count in Counter(shapes).items())
    return total / len(shapes)


def epoch_bytes(keys: Parameters) -> float:
    """Return about how many bytes an epoch reads of the dataset that the keys generate."""
    recipe = recipe_of(keys)
    if recipe.chunk_dims_by_file:
        return _mixed_epoch_bytes(keys, recipe)
    writer = writer_for(recipe)
    if recipe.absent_chunks and recipe.num_samples_per_file * recipe.record_length_bytes > TRIAL_BYTES:
        # A trial of part of a file may have too few chunks to leave out just that share.
        return epoch_bytes(keys | {"absent_chunks": 0}) * (1 - recipe.absent_chunks)
    draws = recipe.samples if recipe.draws_each_sample else recipe.num_files_train
    sizes, counts = np.unique(recipe.sizes(np.arange(min(draws, _MOST_DRAWS))), return_counts=True)
    drawn = np.average([writer.file_bytes(size) for size in sizes.tolist()], weights=counts)
    return float(recipe.samples * _trial_bytes(keys, recipe) * drawn / writer.file_bytes(recipe.record_length_bytes))


def _with_ratio(keys: Parameters, excess: float) -> Parameters:
    recipe = recipe_of(keys)
    most = min(_MOST_RATIO, recipe.record_length_bytes // _LEAST_COMPRESSED_BYTES)
    ratio = max(1, min(round(recipe.compress_ratio * excess, 2), most))
    return keys if ratio == recipe.compress_ratio else keys | {"compress_ratio": ratio}


def _with_length(keys: Parameters, excess: float) -> Parameters:
    recipe = recipe_of(keys)
    least_bytes = _LEAST_COMPRESSED_BYTES * recipe.compress_ratio if recipe.compress_ratio > 1 else 1
    element_bytes = recipe.dtype.itemsize
    elements = max(math.ceil(least_bytes / element_bytes), round(recipe.record_length_bytes / excess / element_bytes))
    return keys | {"record_length_bytes": elements * element_bytes}


def _with_flat_chunks(keys: Parameters, excess: float) -> Parameters:
    """Make a sample a row of bytes, with as many chunks across it as before. Only its stored size is then right."""
    recipe = recipe_of(keys)
    shape = recipe.shape_in(0)
    depth = writer_for(recipe).samples_per_chunk
    tiles = math.prod(-(-length // step) for length, step in zip(shape[::-1], recipe.chunk_dims[::-1], strict=False))
    tile_bytes = max(1, round(recipe.record_length_bytes / excess / tiles))
    ratio = recipe.compress_ratio
    if tile_bytes * tiles < _LEAST_COMPRESSED_BYTES * ratio:
        tile_bytes = max(1, round(tile_bytes / ratio))
        ratio = 1
    kept = {name: value for name, value in keys.items() if name not in ("record_length_bytes", "record_element_type")}
    return kept | {"record_dims": [tiles * tile_bytes], "chunk_dims": [depth, tile_bytes], "compress_ratio": ratio}


def _with_flat_mixed_chunks(keys: Parameters, excess: float) -> Parameters:
    """As `_with_flat_chunks`, for files that differ in their chunks. Each count of chunks must divide a sample."""
    recipe = recipe_of(keys)
    shapes = recipe.chunk_dims_by_file
    tiles = [math.prod(-(-np.array(recipe.shape_in(0)) // shape[1:])) for shape in shapes]
    unit = math.lcm(*map(int, tiles))
    length = round(recipe.record_length_bytes / excess / unit) * unit
    if not length:
        return keys
    kept = {name: value for name, value in keys.items() if name != "record_element_type"}
    flat = [[shape[0], length // int(count)] for shape, count in zip(shapes, tiles, strict=True)]
    return kept | {"record_dims": [length], "chunk_dims_by_file": flat}


def _fitted(
    keys: Parameters, excess: float, target: float, step: Callable[[Parameters, float], Parameters]
) -> tuple[Parameters, float]:
    """Return the best keys that some steps lead to, and their bytes over `target`. `excess` is that of `keys`."""
    tried = [(keys, excess)]
    while len(tried) <= _STEPS and abs(excess - 1) > _CLOSE_ENOUGH and (changed := step(keys, excess)) != keys:
        keys = changed
        try:
            excess = epoch_bytes(keys) / target
        except UsageError:  # The format cannot hold such samples.
            break
        tried.append((keys, excess))
    return min(tried, key=lambda one: abs(one[1] - 1))


def fit(keys: Parameters, target: float) -> tuple[Parameters, float]:
    """Return the keys whose epoch reads nearest to `target` bytes, and those bytes over `target`.

    The ratio of compression is adjusted first, and then the size of a sample. That keeps its shape if it can.
    """
    recipe = recipe_of(keys)
    excess = epoch_bytes(keys) / target
    if recipe.compression != "none" and recipe.format != "csv":
        keys, excess = _fitted(keys, excess, target, _with_ratio)
    if recipe.record_dims and not (recipe.chunk_dims or recipe.chunk_dims_by_file) and abs(excess - 1) > TOLERANCE:
        keys = {name: value for name, value in keys.items() if name != "record_dims"}
        keys["record_length_bytes"] = recipe.record_length_bytes
    if recipe.chunk_dims and abs(excess - 1) > TOLERANCE:
        keys, excess = _fitted(keys, excess, target, _with_flat_chunks)
    if recipe.chunk_dims_by_file and abs(excess - 1) > TOLERANCE:
        keys, excess = _fitted(keys, excess, target, _with_flat_mixed_chunks)
    if not keys.get("record_dims") and not recipe.parquet_columns:
        keys, excess = _fitted(keys, excess, target, _with_length)
    return keys, excess
