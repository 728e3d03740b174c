"""Puts together the workload that imitates a job."""

import functools
import hashlib
import math
from typing import NamedTuple

from dlio.study.job_imitation.dataset_keys import Counts, counts_of, dataset_keys
from dlio.study.job_imitation.models import Value, Values, inferred, measured, unknown
from dlio.study.job_imitation.observation import Observation
from dlio.study.job_imitation.request_keys import (
    SmallReads,
    opens_for_each_sample,
    request_keys,
    sample_bytes,
    small_reads_of,
)
from dlio.study.job_imitation.schedule_keys import checkpoint_keys, evaluation_keys
from dlio.study.job_imitation.shape import Shape, shape_of
from dlio.study.job_imitation.step_keys import files_at_once, reader_keys, step_keys
from dlio.workload import Parameters

_SECTIONS = ("workflow", "dataset", "reader", "train", "evaluation", "checkpoint", "model")
_ACCESS = {
    "whole": inferred("indexed", "each sample is a file of its own"),
    "scattered": measured("indexed", "samples are read one by one, all over the files"),
    "in_order": measured("indexed", "samples are read one by one, in their order"),
    "stream": measured("stream", "files are read from front to back"),
    "mapped": unknown("indexed", "maps hide the reads"),
}


class Draft(NamedTuple):
    values: Values
    scale: float  # the imitation's dataset, as a share of the job's
    opens_scale: float  # the same for its opens, of which shorter files need no fewer
    warnings: list[str]


def _order_keys(job: Observation, shape: Shape) -> Values:
    values = {"reader.access": _ACCESS[shape.kind]}
    if shape.kind == "mapped":
        return values | {"reader.sample_shuffle": unknown("seed", "maps hide the order")}
    if shape.kind == "scattered":
        values["reader.sample_shuffle"] = measured("seed", "the reads within a file are in no order")
        if job.ranks > 1 and not job.order.ranks_share_files and job.amounts.files >= job.ranks:
            values["reader.file_access"] = measured("multi", "each rank has files of its own")
        return values
    if job.order.files_are_shuffled is None:
        shuffle = unknown("off", "too few files were read to tell")
    elif job.order.files_are_shuffled:
        shuffle = inferred("seed", "the files are read in no order")
    else:
        shuffle = inferred("off", "the files are read by name, or in the same order each time")
    values["reader.file_shuffle"] = shuffle
    if shape.kind == "whole":
        values["reader.sample_shuffle"] = shuffle
    elif shape.kind == "in_order":
        values["reader.sample_shuffle"] = measured("off", "a file's samples are read in their order")
    return values


def _epoch_keys(job: Observation, shape: Shape, counts: Counts, batch: int) -> tuple[Values, int]:
    """Return the keys, and the steps of an epoch."""
    values = {"train.epochs": shape.epochs}
    steps = counts.samples / job.ranks / batch
    if shape.is_kept_in_memory:
        values["reader.read_type"] = inferred("memory", "only the first epoch reads")
    elif shape.passes < shape.epoch_count:
        share = shape.passes / shape.epoch_count
        steps = max(1, round(share * steps))
        values["train.total_training_steps"] = inferred(steps, f"the mean epoch read {share:.0%} of the dataset")
    values["reader.cache"] = unknown("evict", "each epoch reads from the storage; `keep` lets the page cache help")
    return values, math.ceil(steps)


def placed(values: Values) -> Values:
    """Add the folders, and order the keys. Each dataset gets its own, since generation refuses one with another."""
    recipe = repr([(key, one.value) for key, one in values.items() if key.startswith("dataset.")])
    folder = f"imitation-{hashlib.sha256(recipe.encode()).hexdigest()[:6]}"
    places = {
        "workflow.generate_data": Value(True, "chosen", "the imitation makes its own files"),
        "dataset.data_folder": Value(folder, "chosen", "put it on the storage to measure"),
    }
    if values["workflow.checkpoint"].value:
        places["checkpoint.checkpoint_folder"] = Value(f"{folder}-checkpoints", "chosen", "put it there too")
    values = places | values
    sections = list(dict.fromkeys([*_SECTIONS, *(key.partition(".")[0] for key in values)]))
    return dict(sorted(values.items(), key=lambda item: sections.index(item[0].partition(".")[0])))


def nested(values: Values) -> Parameters:
    """Return the keys by section."""
    keys: Parameters = {}
    for key, one in values.items():
        *sections, name = key.split(".")
        functools.reduce(lambda parent, section: parent.setdefault(section, {}), sections, keys)[name] = one.value
    return keys


def draft_of(job: Observation, scale: float) -> Draft:
    """Return the keys of the imitation, with a dataset of about so large a share of the job's."""
    warnings: list[str] = []
    shape = shape_of(job)
    is_mapped = shape.kind == "mapped"
    small = SmallReads([], []) if is_mapped else small_reads_of(job, shape)
    size = int(job.extents.sum()) * shape.passes / shape.samples if is_mapped else sample_bytes(job, shape, small)
    values = step_keys(job, shape, size)
    batch = values["reader.batch_size"].value
    step_seconds = values["train.computation_time"].value
    assert isinstance(batch, int)
    assert isinstance(step_seconds, float)
    counts = counts_of(job, shape, scale, files_at_once(job, shape))
    if counts.scale > 1.5 * scale:
        warnings.append(f"The dataset shrinks only to {counts.scale:.2g}, since samples keep their size.")
    epoch_keys, steps = _epoch_keys(job, shape, counts, batch)
    if steps < 2 and scale < 1:
        warnings.append("An epoch of the scaled dataset has only one step, which gives no AU. Use a larger --scale.")
    values |= dataset_keys(job, shape, counts, size)
    values |= _order_keys(job, shape)
    values |= reader_keys(job, shape, size, batch, step_seconds)
    values |= {} if is_mapped else request_keys(job, shape, small, counts.samples_per_file)
    values |= epoch_keys
    values |= evaluation_keys(job, shape, counts, batch, warnings)
    values |= checkpoint_keys(job, shape, steps, warnings)
    opens_scale = counts.scale if opens_for_each_sample(job, shape) else counts.files / job.amounts.files
    return Draft(values, counts.scale, opens_scale, warnings)
