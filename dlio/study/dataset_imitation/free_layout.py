"""Imitates HDF5 by its cost alone, where its layout cannot be generated or its requests are h5py's.

Such an imitation has a chunk of plain bytes for each request. Shuffled access reads a filtered chunk once for each of
its samples, and a chunk of one sample only once. So two arrays, one of each kind, can give any cost in both orders.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dlio.study.dataset_imitation.counts import Requests, choose_counts
from dlio.study.dataset_imitation.epoch_cost import Cost
from dlio.study.dataset_imitation.fitting import fit
from dlio.study.dataset_imitation.keys import Imitation, Subject, count_keys
from dlio.study.dataset_imitation.samples import absence_keys
from dlio.workload import Parameters

_SAME_COST = 1.03
_DEPTHS_TRIED = (1.1, 1.4, 2)  # in times the factor by which shuffling raises the cost


class FreePlan(NamedTuple):
    """The counts, and for each array the samples of a chunk and its cost in order."""

    counts: Parameters
    depths: list[int]
    costs: list[Cost]


def _split(in_order: Cost, shuffled: Cost, rereads: float) -> list[Cost]:
    """Return the costs of two arrays, of which shuffled access reads the second so many times."""
    deep = ((np.array(shuffled) - in_order) / (rereads - 1)).clip(1, in_order)
    return [Cost(*np.maximum(in_order - deep, 1).tolist()), Cost(*deep.tolist())]


def _counts(subject: Subject, costs: list[Cost], depth: int) -> tuple[int, int]:
    """Return counts that give each file a whole number of each array's chunks, and whole chunks of that depth."""

    def chunks(cost: Cost) -> Requests:
        return Requests(cost.requests, lambda files, _: files * np.rint(cost.requests / files).clip(1))

    layers = Requests(subject.index.samples / depth, lambda files, rows: files * -(-rows // depth))
    files, rows = choose_counts(
        subject.index, list(map(chunks, costs)), [layers, chunks(costs[-1])], joins_samples=False
    )
    return (files, rows) if rows > 1 else (-(-files // 2), 2)  # A file of one sample is read whole, with one request.


def free_plans(subject: Subject) -> Iterator[FreePlan]:
    """Yield the plans that are worth a trial."""
    in_order = Cost.total(subject.costs)
    shuffled = Cost.total((subject.shuffled or subject).costs)
    factor = max(shuffled.over(in_order))
    if factor <= _SAME_COST:
        yield FreePlan(count_keys(subject, *_counts(subject, [in_order], 1)), [1], [in_order])
        return
    samples = subject.index.samples
    for depth in dict.fromkeys(math.ceil(factor * more) for more in _DEPTHS_TRIED):
        files, rows = _counts(subject, _split(in_order, shuffled, depth), depth)
        mean_depth = rows / -(-rows // depth)
        # A sample needs no request if the one before it lies in the same chunks.
        rereads = max(mean_depth * (1 - (mean_depth - 1) / max(samples, rows)), _SAME_COST)
        yield FreePlan(count_keys(subject, files, rows), [1, min(depth, rows)], _split(in_order, shuffled, rereads))


def _array_keys(counts: Parameters, depth: int, cost: Cost) -> Parameters:
    rows = counts["num_samples_per_file"]
    chunks = max(1, round(cost.requests / counts["num_files_train"]))  # in a file
    layers = -(-rows // depth)
    tiles = -(-chunks // layers)
    tile_bytes = max(1, round(cost.bytes / (counts["num_files_train"] * chunks) / (rows / layers)))
    # Runs of one chunk keep `stream` from joining any.
    keys: Parameters = {"record_dims": [tiles * tile_bytes], "chunk_dims": [depth, tile_bytes], "chunk_run_length": 1}
    filtered: Parameters = {"compression": "gzip"} if depth > 1 else {}
    return counts | keys | filtered | absence_keys(chunks, layers * tiles)


def free_imitation(plan: FreePlan, aims: list[Cost]) -> Imitation:
    """Return the arrays of a plan, with these costs."""
    samples = plan.counts["num_files_train"] * plan.counts["num_samples_per_file"]
    parts = []
    fitted_bytes = []
    for depth, aim in zip(plan.depths, aims, strict=True):
        target = max(1, aim.bytes)
        keys, excess = fit(_array_keys(plan.counts, depth, aim), target)
        parts.append(keys)
        fitted_bytes.append(excess * target / samples)
    return Imitation(parts, fitted_bytes, is_free=True)
