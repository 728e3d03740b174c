"""Generates an imitation, or a small part of one, in a temporary folder, to see what an epoch reads of it."""

import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from dlio.cluster import Cluster
from dlio.dataset.discovery import Dataset
from dlio.dataset.generation import generated
from dlio.dataset.writing import expected_bytes, writer_for
from dlio.formats.recipe import Recipe
from dlio.meters.progress import SILENT, log
from dlio.phases.discovery import discover
from dlio.workload import Parameters, load_workload
from dlio.workload.keys import completed
from dlio.workload.keys.reader import ReaderKeys

TRIAL_BYTES = 1 << 20
LARGEST_TRIAL_BYTES = 64 << 20  # Beside a sample or a chunk of this size, the framing is nothing.
_TRIED_WHOLE_BYTES = 32 << 20
_BYTES_A_PIECE = 4 << 10  # Generating a file or a chunk takes about as long as so many bytes do.


def recipe_of(keys: Parameters) -> Recipe:
    """Return the recipe of a workload that has only these `dataset` keys."""
    workload = load_workload(None, {"dataset": keys})
    return Recipe.of(workload.dataset, workload.train.seed)


@contextmanager
def _unlogged() -> Iterator[None]:
    """Keep the news of a trial's files from the user."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


@contextmanager
def trial(keys: Parameters, reader: ReaderKeys | None = None) -> Iterator[Dataset]:
    """Generate the dataset of these `dataset` keys, and index it for `reader`."""
    with tempfile.TemporaryDirectory(prefix="dlio-") as folder, _unlogged():
        place = {"data_folder": folder, "num_subfolders_train": 0, "index_cache": False}
        workload = load_workload(None, {"dataset": keys | place})
        with generated(workload.loader_settings, Cluster(), SILENT, keep=True):
            yield discover(completed(workload, {"reader": reader or workload.reader}), Cluster()).dataset


def one_file(keys: Parameters, rows: int) -> Parameters:
    """Return the keys of one file with so many samples of the mean size."""
    return keys | {"num_files_train": 1, "num_samples_per_file": rows, "record_length_bytes_stdev": 0}


def trial_rows(recipe: Recipe) -> int:
    """Return the samples of a small file of whole chunks, or 0 if even one sample or chunk is too large to try."""
    count = recipe.num_samples_per_file
    chunk = min(writer_for(recipe).samples_per_chunk, count)
    chunk_bytes = chunk * recipe.record_length_bytes
    return 0 if chunk_bytes > LARGEST_TRIAL_BYTES else min(count, chunk * math.ceil(TRIAL_BYTES / chunk_bytes))


def whole_trials(keys: Parameters, pieces: float) -> float:
    """Return how often the whole dataset can be generated in the time for one trial. It has so many chunks."""
    recipe = recipe_of(keys)
    size = max(expected_bytes(writer_for(recipe)), recipe.samples * recipe.record_length_bytes)
    return _TRIED_WHOLE_BYTES / (size + _BYTES_A_PIECE * (pieces + recipe.num_files_train))
