"""Decides what a sample, a file and an epoch of the job were. The keys follow from that."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dlio.study.job_imitation.models import Value, inferred, measured, unknown
from dlio.study.job_imitation.observation import Observation
from dlio.workload.keys.dataset import IMAGES, TABLES

SHARDED = ("tfrecord", "webdataset", "csv", "jsonl", "text", "mds", *TABLES)  # A file holds many samples.
_WHOLE_EPOCHS = 0.04  # Passes that are so near to a whole number are taken for it.
_LEAST_GUESSED_SAMPLE_BYTES = 16 << 10
_MOST_EPOCHS = 1_000_000
_PAGE_BYTES = 4096
_FEWEST_ROWS = 8  # A file that comes in fewer requests is one sample in pieces.
_NEARLY_ALL = 0.6  # With fewer than so many of one thing for each of another, the two do not stand for each other.
_NEARLY_TWO = 1.5  # and with so many or more
_SAME_SIZE = 0.1  # A request that is so near to a sample's size is one.

# `whole`: a file is a sample. `scattered` and `in_order`: a request or a run is one. `stream`: requests ignore samples.
Kind = Literal["whole", "scattered", "in_order", "stream", "mapped"]


@dataclass
class Shape:
    kind: Kind
    epochs: Value
    passes: float  # over the imitation's dataset, in all epochs together
    samples: float  # that all ranks read in all epochs
    samples_are: Value  # The value is whether they are the job's own samples, and not some unit in their place.
    samples_per_file: int
    is_kept_in_memory: bool = False

    @property
    def epoch_count(self) -> int:
        assert isinstance(self.epochs.value, int)
        return self.epochs.value


def _is_kept_in_memory(job: Observation) -> bool:
    """Return whether the job read its dataset once, and then went through it again without reading."""
    if not job.loop or job.loop.training.whole_passes < 2 or job.order.passes > 1 + _WHOLE_EPOCHS:
        return False
    return job.progress(int(np.percentile(job.progress_ns, 99))) <= 1.05 / job.loop.training.whole_passes


def _requests_are_samples(job: Observation) -> bool:
    """A buffer has whole pages, and HDF5 uses none for large samples."""
    is_unbuffered = bool(job.amounts.requests.bulk % _PAGE_BYTES)
    return job.files.format == "hdf5" or (job.files.format not in SHARDED and is_unbuffered)


def _has_many_samples(job: Observation, file_bytes: float) -> bool:
    """Judge a file that is read from front to back, without knowing how many samples the steps took."""
    bursts = job.readers.bursts if job.readers else None
    bulk = job.amounts.requests.bulk
    if job.files.format in IMAGES:
        return False
    if job.amounts.files < job.ranks:
        return True
    if job.loop and job.files.format not in SHARDED:
        return job.amounts.bytes_read / job.loop.steps < file_bytes / 2
    has_rows = _requests_are_samples(job) and file_bytes > _FEWEST_ROWS * bulk
    return job.files.format in SHARDED or has_rows or bool(bursts and bursts.bytes < file_bytes / 2)


def _samples(job: Observation, taken: float | None) -> tuple[Kind, float, Value]:
    """Return the kind of reading, and the samples in all. `taken` is how many reached the job's steps."""
    amounts = job.amounts
    order = job.order
    visits = order.passes * amounts.files
    file_bytes = amounts.bytes_read / visits
    bulk = amounts.requests.bulk
    if order.is_scattered:
        if not taken:
            return "scattered", order.runs, inferred(True, "a sample is taken to be what is read in one place")
        if order.runs < _NEARLY_ALL * taken:
            return "scattered", order.runs, inferred(False, "neighbouring samples that are read together count as one")
        # A loader that is left early has read ahead. Samples that happen to be neighbours make one run.
        read = order.runs if taken < order.runs < _NEARLY_TWO * taken else taken
        return "scattered", read, measured(True, "the bytes read, over the samples")
    if taken and taken < _NEARLY_TWO * visits:
        return "whole", visits, measured(taken > _NEARLY_ALL * visits, "each file is read as a whole")
    if taken:
        kind: Kind = "in_order" if abs(bulk * taken / amounts.bytes_read - 1) < _SAME_SIZE else "stream"
        return kind, taken, measured(True, "the bytes read, over the samples")
    if not _has_many_samples(job, file_bytes):
        return "whole", visits, inferred(True, "each file is read as a whole")
    if _requests_are_samples(job):
        large = int(amounts.requests.counts[amounts.requests.sizes > bulk / 2].sum())
        return "in_order", large, inferred(True, "a sample is taken to be a request")
    bursts = job.readers.bursts if job.readers else None
    size = min(max(bulk, _LEAST_GUESSED_SAMPLE_BYTES), bursts.bytes if bursts else math.inf, file_bytes / 2)
    return "stream", amounts.bytes_read / size, unknown(False, "a piece of a file stands for a sample")


def _epochs(job: Observation, kind: Kind) -> tuple[Value, float]:
    """Return the epochs, and the passes over the dataset in them."""
    order = job.order
    passes = order.passes
    told = job.loop.training.whole_passes if job.loop else None
    if kind == "scattered" and told and passes > told and not order.passes_are_whole:
        return measured(told, "passes over the loader; samples that share a chunk each read it"), told
    # Where the job did not get through its files, they are still generated in their full size.
    unread_is_data = kind == "scattered" or (job.is_cut and kind != "whole")
    share = job.amounts.bytes_read / int(job.file_bytes.sum())
    if unread_is_data and passes < max(_NEARLY_TWO, 0.9 * (told or 0)) and share < 0.9 * passes:
        passes = share
    if told and passes <= told * (1 + _WHOLE_EPOCHS):
        return measured(told, "passes over the loader"), told if passes > told * (1 - _WHOLE_EPOCHS) else passes
    if abs(passes - round(passes)) <= _WHOLE_EPOCHS * passes:
        passes = round(passes)
    times = "once" if passes == 1 else f"{passes:,.0f} times" if passes >= 100 else f"{passes:.3g} times"
    reason = f"the data was read {times}" if passes >= 1 else f"{100 * passes:.3g}% of the data was read"
    return inferred(min(math.ceil(passes), _MOST_EPOCHS), reason), passes


def _mapped_shape(job: Observation) -> Shape:
    loop = job.loop
    epochs = measured(loop.training.whole_passes, "passes over the loader") if loop else unknown(1, "maps hide them")
    passes = loop.training.whole_passes if loop else 1
    if loop and loop.samples:
        samples: float = loop.samples
        samples_are = inferred(True, "the files' size, over an epoch's samples")
    else:
        samples = passes * int(job.extents.sum()) / _LEAST_GUESSED_SAMPLE_BYTES
        samples_are = unknown(False, "a piece of a file stands for a sample")
    return Shape("mapped", epochs, passes, samples, samples_are, max(1, round(samples / passes / job.amounts.files)))


def shape_of(job: Observation) -> Shape:
    if job.files.is_mapped:
        return _mapped_shape(job)
    loop = job.loop
    taken: float | None = loop.samples if loop else None
    is_kept = _is_kept_in_memory(job)
    if is_kept and loop and taken:
        taken /= loop.training.whole_passes
    kind, samples, samples_are = _samples(job, taken)
    epochs, passes = _epochs(job, kind)
    if is_kept:
        passes = 1
    each = 1 if kind == "whole" else max(2, round(samples / passes / job.amounts.files))
    return Shape(kind, epochs, passes, samples, samples_are, each, is_kept)
