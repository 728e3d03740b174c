"""The keys for how far the readers are ahead of the steps: the queue, and any shuffle buffer."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio.study.job_imitation.models import Values, inferred, unknown
from dlio.study.job_imitation.observation import Loop, Observation
from dlio.study.job_imitation.shape import Shape
from dlio.units import plural
from dlio.workload.keys.dataset import TABLES

_FILES_OPENED_AHEAD = 3  # tf.data begins so many times the files that it interleaves.
_WINDOWS_QUEUED = 3  # A run of `stream` cuts its queue into so many windows, and a window into a run for each file.
_TRANSFERS_A_RUN = 1.75
_ROOM = 1.1  # Batches vary in size, and one that does not fit would leave the queue a batch short.


class _Stock(NamedTuple):
    """The samples that had been read and not yet taken, at some moments of the longest epoch."""

    at_steps: NDArray[np.float64]  # of its first half
    at_requests: NDArray[np.float64]  # the large ones, once it is under way


def _stock(job: Observation, loop: Loop, sample_bytes: float, batch: int) -> _Stock:
    steps = loop.training
    starts = steps.start_ns[steps.passes == np.bincount(steps.passes).argmax()]
    reads = job.reads[(job.reads.start_ns >= loop.began_ns) & (job.reads.start_ns < starts[-1])]
    samples_read = np.append(0, np.cumsum(reads.result, dtype=np.int64)) / sample_bytes
    reads_before = np.searchsorted(reads.start_ns, starts[: (len(starts) + 1) // 2])
    at_steps = samples_read[reads_before] - batch * (1 + np.arange(len(reads_before)))
    at_requests = samples_read[:-1] - batch * np.searchsorted(starts, reads.start_ns)
    is_counted = (reads.start_ns > starts[len(starts) // 8]) & (reads.result > job.amounts.requests.bulk / 2)
    return _Stock(at_steps[reads_before < len(reads)], at_requests[is_counted])


def _shuffle_buffer(
    job: Observation, first_stock: float, sample_bytes: float, batch: int, threads: int, files: int
) -> int:
    """What is read before the first step, beyond the readers' own buffers and batches, fills a shuffle buffer."""
    workers = threads if job.readers and job.readers.are_processes else 1
    # Arrow reads a whole file ahead.
    ahead_bytes = job.extents.mean() if job.files.format in TABLES else job.amounts.requests.bulk * _FILES_OPENED_AHEAD
    samples = first_stock - files * ahead_bytes / sample_bytes - batch * (workers - 1)
    return round(samples) if samples > batch * (2 * workers - 1) else 0  # Workers may start unevenly.


def queue_keys(job: Observation, shape: Shape, sample_bytes: float, batch: int, threads: int, files: int) -> Values:
    """A rank has so many `threads`, and reads so many `files` side by side."""
    stock = _stock(job, job.loop, sample_bytes, batch) if job.loop else _Stock(np.zeros(0), np.zeros(0))
    batch_bytes = batch * sample_bytes
    values = {}
    buffered = 0
    if shape.kind == "stream":
        values["reader.sample_shuffle"] = unknown("off", "nothing in the reads shows a shuffle buffer")
        if len(stock.at_steps):
            buffered = _shuffle_buffer(job, stock.at_steps[0], sample_bytes, batch, threads, files)
    if buffered:
        values["reader.sample_shuffle"] = inferred("seed", "much is read before the first step")
        values["reader.shuffle_size"] = inferred(buffered, "the samples that are read before it")
    if job.readers and job.readers.is_serial:
        return values
    if shape.kind == "stream" and job.files.format in TABLES and len(stock.at_requests):
        # A row group lasts for many steps. What matters is how late the next one is asked for.
        left = max(1, int((np.percentile(stock.at_requests, 25, method="lower") - buffered) / batch + 0.25))
        reason = f"the next row group is asked for when the rest lasts {plural(left, 'step')}"
        return values | {"reader.queue_bytes": inferred(round((left + 1.5) * batch_bytes), reason)}
    if not len(stock.at_steps):
        return values | {"reader.prefetch_size": unknown(2, "it does not show how far the readers are ahead")}
    ahead = max(1, round((float(np.median(stock.at_steps)) - buffered) / batch))
    if shape.kind != "stream":
        return values | {"reader.prefetch_size": inferred(ahead, "the batches that the readers are ahead of the steps")}
    run_bytes = min(_TRANSFERS_A_RUN * job.amounts.requests.bulk, float(job.extents.mean()))
    batches = max(ahead + 1, _WINDOWS_QUEUED * math.ceil(files * run_bytes / batch_bytes))
    reason = f"the readers are {plural(ahead, 'step')} ahead" + ", and whole requests need more" * (batches > ahead + 1)
    return values | {"reader.queue_bytes": inferred(round(_ROOM * batches * batch_bytes), reason)}
