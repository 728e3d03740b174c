"""Finds what an epoch reads of an imitation. A small one is generated whole, and of a large one a small file."""

import numpy as np

from dlio.dataset.writing import writer_for
from dlio.formats.recipe import Recipe
from dlio.pipeline.group_loading import LARGEST_JOB_BYTES
from dlio.study.dataset_imitation.chunks import rereading
from dlio.study.dataset_imitation.epoch_cost import Cost, epoch_costs, read_bytes
from dlio.study.dataset_imitation.keys import Imitation, Subject
from dlio.study.dataset_imitation.streamed_requests import stored_chunks, streamed_requests
from dlio.study.dataset_imitation.trials import one_file, recipe_of, trial, trial_rows, whole_trials
from dlio.workload import Parameters
from dlio.workload.keys.dataset import TABLES


def whole_trials_of(imitation: Imitation) -> float:
    """Return how often an imitation can be generated in the time that one trial may take."""
    return whole_trials(imitation.keys, sum(stored_chunks(recipe_of(part)) for part in imitation.parts))


def _tried_whole(subject: Subject, imitation: Imitation) -> list[Cost]:
    with trial(imitation.keys, subject.dataset.settings.reader) as dataset:
        return subject.by_part(epoch_costs(dataset))


def _in_one_file(subject: Subject, keys: Parameters) -> Cost | None:
    """Return a small file's bytes over those without its gaps, and its requests for a sample."""
    whole: Parameters = keys | {"absent_chunks": 0, "chunk_dims_by_file": keys.get("chunk_dims_by_file", [])[:1]}
    rows = trial_rows(recipe_of(whole))
    if not rows:
        return None
    with trial(one_file(whole, rows), subject.dataset.settings.reader) as dataset:
        cost = Cost.total(epoch_costs(dataset))
        return cost.over(Cost(rows * sum(map(read_bytes, dataset.index.read_apart())), rows))


def _estimated(subject: Subject, imitation: Imitation, part: int) -> Cost:
    keys = imitation.parts[part]
    recipe = recipe_of(keys)
    size = imitation.fitted_bytes[part] * recipe.samples
    transfer_size = subject.dataset.settings.reader.transfer_size
    if imitation.is_free:
        return Cost(size, _transfers(stored_chunks(recipe), size, transfer_size))
    wanted = subject.costs[part]
    if by_counts := subject.requests_by_counts(part):
        if subject.format in TABLES and wanted.bytes > by_counts.original * LARGEST_JOB_BYTES / 2:
            return Cost(size, _of_large_groups(recipe, size, transfer_size))
        requests = by_counts.imitated(*map(np.atleast_1d, imitation.counts))[0]
        # The original's own requests, as the counts foresee them, show what `transfer_size` and further keys add.
        more = 1 if subject.format == "hdf5" and not transfer_size else wanted.requests / by_counts.original
        return Cost(size, requests * more)
    each = _in_one_file(subject, keys) or Cost(1, wanted.requests / subject.index.samples)
    if subject.joins_pieces(part):
        requests = streamed_requests(subject.dataset, keys, sum(imitation.fitted_bytes), each.bytes)
        return Cost(size * each.bytes, requests)
    return Cost(size, each.requests * recipe.samples * (1 - recipe.absent_chunks))


def _of_large_groups(recipe: Recipe, size: float, transfer_size: int | None) -> float:
    """Return the requests for a table whose groups may each be read by several jobs. A gap ends a request too."""
    groups = recipe.num_files_train * -(-recipe.num_samples_per_file // (recipe.parquet_row_group_size or 1))
    runs = 1 + sum(column.name.startswith("gap") for column in recipe.parquet_columns)
    return _transfers(groups * runs, size, transfer_size or LARGEST_JOB_BYTES)


def _transfers(requests: float, size: float, transfer_size: int | None) -> float:
    """Return how many requests so many of equal size become, where none may exceed `transfer_size`."""
    return requests * (-(-size / requests // transfer_size) if transfer_size else 1)


def costs_of(subject: Subject, imitation: Imitation) -> list[Cost]:
    """Return the cost of each part under the subject's settings. Refuse an imitation that is beyond dlio's limits."""
    writer_for(recipe_of(imitation.keys)).check_limits()
    if whole_trials_of(imitation) >= 1:
        return _tried_whole(subject, imitation)
    return [_estimated(subject, imitation, part) for part in range(len(imitation.parts))]


def shuffled_cost(shuffled: Subject, imitation: Imitation, in_order: list[Cost]) -> Cost:
    """Return the cost of an imitation of HDF5 under shuffled `indexed` access."""
    if whole_trials_of(imitation) >= 1:
        return Cost.total(_tried_whole(shuffled, imitation))
    factors = (rereading(recipe_of(part)) for part in imitation.parts)
    return Cost.total([Cost(*np.multiply(cost, factor)) for cost, factor in zip(in_order, factors, strict=True)])
