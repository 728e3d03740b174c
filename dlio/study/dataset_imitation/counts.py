"""Chooses how many files an imitation has, and how many samples each.

Generated files hold equally many samples, and real ones seldom do. A file's last chunk, row group or block takes a
request however short it is, so it may take more or fewer files to make as many requests as the original does.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Ints
from dlio.formats.base import Index

_SLACK = 0.03  # of the samples, and of the requests
_WIDEST_SLACK = 0.045
_SHARES_TRIED = (1, 0.97, 1.03)  # of the samples. A window is a whole number of batches, so a few more can change it.
_NEAREST_TRIED = 64
_OTHERS_TRIED = 2000
_HOPELESS = 0.1  # Counts that miss the requests by more are no better than the nearest.


class Requests(NamedTuple):
    """The requests of one key in an epoch, where they depend on how its samples are divided into files."""

    original: float
    imitated: Callable[[Ints, Ints], NDArray[Any]]  # for some counts of files, and of the samples in each


def usual_count(index: Index) -> int:
    """Return the count of samples of the files that together hold the most."""
    values, files = np.unique(index.counts, return_counts=True)
    return int(values[np.argmax(values * files)])


def _ends_alike(index: Index, counts: Ints, rows: Ints) -> NDArray[np.bool_]:
    """Return whether files of so many rows would end with a batch about as often as the original's do."""
    usual = usual_count(index)
    has_usual_count = 2 * (counts == usual).sum() > len(counts)
    alike: NDArray[np.bool_] = rows == usual if has_usual_count else np.gcd(rows, 10) == 1  # Batches have round sizes.
    return alike


def choose_counts(
    index: Index, requests: Sequence[Requests], others: Iterable[Requests], *, joins_samples: bool
) -> tuple[int, int]:
    """Return the files, and the samples of each, nearest to the original's that give its samples and its requests.

    `others` are more figures to come near.
    `joins_samples` says that a request holds neighbouring samples, so that one more is needed where a file ends.
    """
    counts = index.counts[index.counts > 0]
    near = len(counts) + np.arange(-_NEAREST_TRIED, _NEAREST_TRIED + 1)
    far = np.geomspace(1, index.samples, _OTHERS_TRIED).astype(np.int64)
    tried = np.unique(np.concatenate([near, far]).clip(1, index.samples))
    even = np.rint(index.samples / tried).astype(np.int64)
    depth = index.samples_per_chunk
    whole_chunks = np.rint(even / depth).astype(np.int64) * depth
    choices = [even, even + 1, even - 1, even + 2, even - 2, whole_chunks, np.full_like(even, usual_count(index))]
    rows = np.concatenate(choices).clip(1)
    files = np.tile(tried, len(choices))
    excess = sample_excess = files * rows / index.samples
    if requests:
        excess = sum(one.imitated(files, rows) for one in requests) / sum(one.original for one in requests)
    error = np.maximum(abs(sample_excess - 1), abs(excess - 1))
    for other in others:
        error = np.maximum(error, abs(other.imitated(files, rows) / other.original - 1))
    # What counts is first the samples, then the requests, and then the files.
    cost = 1e6 * (abs(sample_excess - 1) > _SLACK) + 1e3 * np.where(error > _SLACK, error.clip(0, _HOPELESS), 0)
    cost += abs(np.log(files / len(counts))) + error.clip(0, _HOPELESS) / 2
    if joins_samples:
        cost += _SLACK * ~_ends_alike(index, counts, rows)
    cost[(rows == 1) != (index.samples == len(counts))] += 1e3  # A file of one sample is read whole.
    best = cost.argmin()
    return int(files[best]), int(rows[best])


def nearby_counts(samples: int, files: int, rows: int) -> list[tuple[int, int]]:
    """Return other counts that give about so many samples, the nearest first."""
    tried = range(max(1, files - _NEAREST_TRIED), files + _NEAREST_TRIED)
    pairs = {(count, round(samples / count * share)) for count in tried for share in _SHARES_TRIED}
    fitting = [pair for pair in pairs - {(files, rows)} if abs(math.prod(pair) / samples - 1) <= _WIDEST_SLACK]
    alike = [pair for pair in fitting if (pair[1] == 1) == (rows == 1)]
    return sorted(alike, key=lambda pair: (abs(pair[0] - files), abs(math.prod(pair) - samples), pair))
