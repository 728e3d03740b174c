"""The keys for batches and the time of steps, and for the readers that feed them."""

import numpy as np

from dlio.study.job_imitation.models import Value, Values, inferred, measured, rounded, unknown
from dlio.study.job_imitation.observation import Observation
from dlio.study.job_imitation.queue_keys import queue_keys
from dlio.study.job_imitation.readers import Readers
from dlio.study.job_imitation.shape import Shape
from dlio.units import plural
from dlio.workload.values import MOST_THREADS_AN_ACCELERATOR

_UNEVEN = 0.25  # Times that vary by more than this share of their mean are not drawn from a normal distribution.
_SHAPE_POINTS = 32
_STARVED_AU = 50  # Below this, readers never wait for room in the queue.
_LEAST_PREPROCESSING = 0.02  # of a step's time


def time_keys(key: str, seconds: np.ndarray, factor: float) -> Values:
    """Return the keys of a time that was measured. `factor` is the imitation's batch over the job's."""
    mean = float(seconds.mean())
    stdev = float(seconds.std())
    reason = f"the mean of {plural(len(seconds), 'step')}" + (", for this size of batch" if factor != 1 else "")
    values = {
        key: measured(rounded(mean * factor), reason),
        f"{key}_stdev": measured(rounded(stdev * factor), "of the same steps"),
    }
    if stdev > _UNEVEN * mean and key == "train.computation_time":
        points = np.quantile(seconds, (np.arange(_SHAPE_POINTS) + 0.5) / _SHAPE_POINTS)
        if points.std() > stdev / 2:
            return values | {f"{key}_shape": measured([rounded(point) for point in points], "their quantiles")}
    if stdev > _UNEVEN * mean:
        values[f"{key}_distribution"] = inferred("gamma", "a few steps take much longer")
    return values


def samples_a_job_sample(job: Observation, shape: Shape) -> float | None:
    """Return how many of the imitation's samples stand for one of the job's, if the trace counts those."""
    if not job.loop or not job.loop.samples:
        return None
    epochs = shape.epoch_count if shape.is_kept_in_memory else 1
    return 1 if shape.samples_are.value else shape.samples * epochs / job.loop.samples


def step_keys(job: Observation, shape: Shape, sample_bytes: float) -> Values:
    batch_key = "reader.batch_size"
    time_key = "train.computation_time"
    readers = job.readers
    if loop := job.loop:
        ratio = samples_a_job_sample(job, shape)
        told = loop.training.batch_size
        epochs = shape.epoch_count if shape.is_kept_in_memory else 1
        exact = told * ratio if told and ratio else shape.samples * epochs / loop.steps
        batch = max(1, round(exact))
        if ratio == 1:
            value = measured(batch, "the samples of a step")
        else:
            value = inferred(batch, "what was read for a step" + (f", whose batch has {told:,}" if told else ""))
        factor = batch / exact if abs(batch / exact - 1) > 0.05 else 1
        return {batch_key: value} | time_keys(time_key, loop.training.seconds(*loop.pauses), factor)
    if readers and (bursts := readers.bursts):
        exact = bursts.bytes * shape.samples / job.amounts.bytes_read
        batch = max(1, round(exact))
        seconds = bursts.pause_seconds if readers.is_serial else bursts.period_seconds
        factor = batch / exact if abs(batch / exact - 1) > 0.05 else 1
        return {
            batch_key: inferred(batch, "what is read between two pauses"),
            time_key: inferred(rounded(seconds * factor), "the time from one burst of reads to the next"),
        }
    values = {batch_key: unknown(1, "it has no steps, and the reads show none")}
    if readers and readers.seconds_a_byte:
        seconds = readers.seconds_a_byte * sample_bytes * (readers.idle_share if readers.is_serial else 1)
        return values | {time_key: inferred(rounded(seconds), "it keeps the job's pace, in which storage often idled")}
    return values | {time_key: unknown(0.0, "it has no steps, and the readers show no pace of the job's own")}


def files_at_once(job: Observation, shape: Shape) -> int:
    """Return how many files of a rank are read through side by side."""
    readers = job.readers
    if shape.kind != "stream" or not readers:
        return 1
    files = max(job.order.files_at_once or 1, readers.count if readers.are_processes else 1)
    return min(files, MOST_THREADS_AN_ACCELERATOR, max(1, job.amounts.files // job.ranks))


def _seconds_in_gaps(job: Observation, readers: Readers, samples: float, batch: int) -> float | None:
    """A reader's time between its calls is preprocessing, but for one gap a batch, in which it may wait for the steps.

    The calls that `readers` tells of read so many `samples`. Return the time for one, if it can be told.
    """
    assert readers.think_ns is not None
    waits = round(samples / batch * (1 if readers.are_processes else readers.count))
    if samples >= 2 * waits:
        others_ns = int(readers.think_ns[waits:].sum())
        hand_over_ns = readers.hand_over_ns(batch * readers.sampled_bytes / samples) if job.loop else None
        with_hand_overs = (others_ns + waits * (hand_over_ns or 0)) / samples
        return max(others_ns / (samples - waits), with_hand_overs) / 1e9
    if not job.loop:
        return None
    if readers.is_serial:
        reading = float(job.reads.duration_ns.sum()) / samples
        return (float(np.median(job.loop.training.wait_ns)) / batch - reading) / 1e9
    if (job.summary.au_percent or 100) < _STARVED_AU:
        return int(readers.think_ns[job.loop.training.whole_passes * readers.count :].sum()) / 1e9 / samples
    return None


def _preprocess_time(job: Observation, shape: Shape, threads: int, batch: int, step_seconds: float) -> Value:
    readers = job.readers
    samples_a_byte = shape.samples / job.amounts.bytes_read
    hides_samples = shape.kind == "stream" and job.amounts.requests.bulk * samples_a_byte > batch / 2
    seconds = None
    if readers and (job.loop or (readers.bursts and not readers.is_serial)) and len(job.reads) and not hides_samples:
        seconds = _seconds_in_gaps(job, readers, readers.sampled_bytes * samples_a_byte, batch)
    if seconds is None:
        return unknown(0.0, "it cannot be told from waiting for the steps")
    if job.summary.au_percent is None:  # The readers kept the pace that the steps were inferred from.
        seconds = min(seconds, 0.8 * step_seconds * threads / batch)
    if seconds * batch / threads <= _LEAST_PREPROCESSING * step_seconds:
        return inferred(0.0, "readers spend next to no time between their calls")
    return inferred(rounded(seconds), "a reader's time between its calls, for each sample")


def reader_keys(job: Observation, shape: Shape, sample_bytes: float, batch: int, step_seconds: float) -> Values:
    readers = job.readers
    if not readers:
        return {"reader.read_threads": unknown(1, "maps hide the readers")}
    threads = min(readers.count, MOST_THREADS_AN_ACCELERATOR)
    values = {}
    if shape.kind == "stream":
        files = files_at_once(job, shape)
        threads = max(min(threads, files), min(readers.in_flight, MOST_THREADS_AN_ACCELERATOR))
        describe = measured if job.order.files_at_once or readers.are_processes else unknown
        values["reader.interleave_files"] = describe(files, "the files that a rank reads side by side")
    if readers.are_processes or job.amounts.has_every_request:
        who = "worker processes" if readers.are_processes else "threads" if threads > 1 else "threads or workers"
        values["reader.read_threads"] = measured(threads, f"the {who} of a rank that read at the same time")
    else:
        values["reader.read_threads"] = unknown(threads, "it does not tell threads apart; there were at least so many")
    if not job.amounts.has_every_request:
        values["train.overlap"] = unknown(True, "it does not tell who takes the steps")
    else:
        describe = measured if job.loop else inferred
        who = "the thread that takes the steps reads too" if readers.is_serial else "others read during the steps"
        values["train.overlap"] = describe(not readers.is_serial, who)
    values["reader.preprocess_time"] = _preprocess_time(job, shape, threads, batch, step_seconds)
    return values | queue_keys(job, shape, sample_bytes, batch, threads, files_at_once(job, shape))
