"""The keys that give an imitation the job's opens, and requests of its sizes."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio.study.job_imitation.models import Values, inferred, measured, unknown
from dlio.study.job_imitation.observation import Observation
from dlio.study.job_imitation.shape import Shape
from dlio.units import format_bytes
from dlio.workload.keys.reader import MOST_SMALL_READS

_MOST_OPENS = 10**6  # that the key allows
_MOST_FILES_TRIED = 10_000
_SHORT_OF_OPENS = 0.96  # A cut trace or a dropped last batch costs a few opens, with no file kept open.
_NEARLY_ALL = 0.9  # of the samples
_CLOSE_ENOUGH = 0.1  # of the count of requests


class SmallReads(NamedTuple):
    """The small requests that come with the usual open."""

    header: list[int]  # They read what is no sample, or what is read again.
    leading: list[int]  # They are the first part of a file that is read whole.


def small_reads_of(job: Observation, shape: Shape) -> SmallReads:
    amounts = job.amounts
    sizes, counts = amounts.requests
    visits = job.order.passes * amounts.files
    opens = amounts.opens or visits
    is_whole = shape.kind == "whole"
    if is_whole:
        is_small = sizes <= amounts.requests.bulk
    else:
        is_per_sample = (counts > shape.samples / 2) & (opens < shape.samples / 2)
        is_small = np.isin(sizes, amounts.incidental_sizes) & (sizes > 0) & ~is_per_sample

    def for_each(times: float) -> list[int]:
        copies = np.rint(counts[is_small] / times).astype(np.int64).clip(max=MOST_SMALL_READS)
        listed: list[int] = np.repeat(sizes[is_small], copies)[:MOST_SMALL_READS].tolist()
        return listed

    if not is_whole:
        return SmallReads(for_each(opens), [])
    # What a visit reads beyond the file's size, it reads twice.
    spare_bytes = amounts.bytes_read / visits - float(job.extents.mean())
    is_metadata = job.files.format == "hdf5"
    header = []
    leading = for_each(visits)
    for size in reversed(for_each(opens)):
        cost = size * opens / visits
        if size and (cost <= spare_bytes + 1 or (is_metadata and size in amounts.incidental_sizes)):
            header.append(size)
            spare_bytes -= cost
            for _ in range(min(leading.count(size), round(opens / visits))):
                leading.remove(size)
    leading = [size for size in leading if size < amounts.requests.bulk]
    return SmallReads(header[::-1], sorted(leading, key=lambda size: not size))


def sample_bytes(job: Observation, shape: Shape, small: SmallReads) -> float:
    """Return what is read for the mean sample, without headers."""
    opens = job.amounts.opens or job.order.passes * job.amounts.files
    return max(job.amounts.bytes_read - opens * sum(small.header), shape.samples) / shape.samples


def _transfer_size(job: Observation, shape: Shape, small: SmallReads) -> Values:
    """Choose the size that cuts the imitation's reads into as many requests as the job made."""
    amounts = job.amounts
    sizes, counts = amounts.requests
    bulk = amounts.requests.bulk
    size = sample_bytes(job, shape, small)
    requests = int(counts[sizes > 0].sum()) - (amounts.opens or 0) * len(small.header)
    reads = shape.samples
    lengths: NDArray[np.float64] = np.array([size])
    if shape.kind == "whole":
        extents = job.extents[:: 1 + amounts.files // _MOST_FILES_TRIED]
        lengths = (np.rint(extents * size / job.extents.mean()) - sum(small.leading)).clip(1)
        requests -= round(reads * np.count_nonzero(small.leading))
    elif shape.kind == "stream":
        reads = job.order.passes * amounts.files
        lengths = np.array([size * shape.samples / reads])

    def excess(transfer: float) -> float:
        return float(np.ceil(lengths / transfer).mean()) * reads / max(requests, 1) - 1

    key = "reader.transfer_size"
    # A buffer's size is the one that brought the most bytes, or the largest, and it keeps recurring.
    buffers = [int(sizes[at]) for at in ((sizes * counts).argmax(), -1) if counts[at] > 2]
    buffer = min(buffers, key=lambda transfer: abs(excess(transfer)), default=None)
    uncut = abs(excess(lengths.max())) if shape.kind != "stream" else math.inf
    if buffer and abs(excess(buffer)) < min(uncut, _CLOSE_ENOUGH):
        return {key: measured(buffer, "the size of the job's full requests")}
    if shape.kind != "stream" and excess(lengths.max()) > -_CLOSE_ENOUGH:
        return {key: measured(None, f"a sample comes in one request, of about {format_bytes(bulk)}")}
    if shape.kind == "stream":
        return {key: inferred(max(1, round(size * shape.samples / max(requests, 1))), "the mean of requests that vary")}
    tried = np.unique(np.ceil(np.geomspace(lengths.mean() * reads / max(requests, 1), lengths.max(), 64)))
    best = min(tried.tolist(), key=lambda transfer: round(abs(excess(transfer)), 2))
    return {key: inferred(int(best), "it cuts the samples into as many requests as the job made")}


def _opens_each(opens: float) -> float:
    """Round up, since a run leaves out the last fraction of an open."""
    each = min(max(1, math.ceil(opens * 1e4 - 1e-6) / 1e4), _MOST_OPENS)
    return int(each) if each == int(each) else each


def opens_for_each_sample(job: Observation, shape: Shape) -> bool:
    return shape.kind in ("scattered", "in_order") and (job.amounts.opens or 0) > _NEARLY_ALL * shape.samples


def _open_keys(job: Observation, shape: Shape, samples_per_file: int) -> Values:
    opens = job.amounts.opens
    key = "reader.opens_per_file"
    if opens is None:
        return {key: unknown(1, "it shows no opens")}
    if opens_for_each_sample(job, shape):
        return {key: measured(min(samples_per_file, _MOST_OPENS), "a file is opened for each sample")}
    files = job.amounts.files
    passes = shape.passes
    if shape.kind == "scattered":  # Even a short epoch comes to every file.
        files *= job.ranks if job.order.ranks_share_files else 1
        passes = 1 if shape.is_kept_in_memory else shape.epoch_count
    elif files % job.ranks and (shape.kind == "in_order" or files < job.ranks):
        files += job.ranks - int(np.gcd(files, job.ranks))  # Two ranks open a file that their shares part.
    if shape.kind != "scattered" and passes < 1:
        passes = 1
    if opens < _SHORT_OF_OPENS * files * passes and passes > 1:
        return {
            "reader.keep_open": measured(True, "files stay open from epoch to epoch"),
            key: measured(_opens_each(opens / files), "in the whole run, by each rank"),
        }
    return {key: measured(_opens_each(opens / files / passes), "in an epoch, by each rank that reads the file")}


def request_keys(job: Observation, shape: Shape, small: SmallReads, samples_per_file: int) -> Values:
    """`samples_per_file` is the imitation's."""
    values = _transfer_size(job, shape, small) | _open_keys(job, shape, samples_per_file)
    describe = measured if job.amounts.has_every_request else inferred
    if small.header:
        values["reader.header_reads"] = describe(small.header, "small reads that come with each open")
    if small.leading:
        values["reader.leading_reads"] = describe(small.leading, "small reads that are part of each file")
    if job.is_direct is None:
        values["reader.odirect"] = unknown(False, "it lacks the flags of opens")
    else:
        values["reader.odirect"] = measured(job.is_direct, "the flags of the opens")
    return values
