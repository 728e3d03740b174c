"""Chooses how large jobs, windows, requests and the queue are. `stages.py` explains these terms."""

import math
from typing import NamedTuple

from dlio.errors import UsageError
from dlio.formats.base import Index, examples
from dlio.resources import usable_memory_bytes
from dlio.storage.backend import Backend
from dlio.storage.options import ReadOptions
from dlio.units import format_bytes
from dlio.workload.keys import completed
from dlio.workload.loader_settings import LoaderSettings, resized_bytes

# Planning a job and handing it to a thread and back costs about 200 us with cold caches, so a job must be large.
# In `stream` access it is one request, which is decoded fastest while it fits the CPU's cache.
_JOB_BYTES = {"stream": 2 << 20, "indexed": 4 << 20}
_GROUP_JOB_BYTES = 6 << 20  # Decoding row groups takes another 100 us of Python for each job.
_GROUP_BYTES_AHEAD = 16 << 20  # for each thread. A larger group is read by several.
_MOST_VIEWS = 1 << 15  # in a window. A larger table outgrows the core's cache, and takes twice as long a row.
_SMALLEST_JOB_BYTES = 32 << 10
_JOB_FILES = 1024  # Opening so many files takes longer than reading a job of the usual size.
# The last window of an epoch is computed with nothing left to read, so a window must be a small part of an epoch.
_WINDOWS_AN_EPOCH = 32
_WINDOWS_QUEUED = 3  # The steps use one, one is being read, and the threads go on with the third.
_SMALLEST_ROUND_BYTES = 1 << 20  # for each rank, where ranks read together
_FEWEST_WINDOWS_AN_EPOCH = 8  # Windows may grow this far if that saves requests.
_MOST_EXTRA_REQUESTS = 0.05  # compared with tf.data, whose every request is a whole transfer
_FILES_SAMPLED = 16
# The queue grows with an accelerator's threads up to this number. More only hide latency, and share that memory.
_MOST_COUNTED_THREADS = 64
MOST_THREADS = 1 << 14
JOBS_A_THREAD = 4  # So many may be started and not yet collected.
ROUNDS_AT_ONCE = 2  # a group's reader reads one while it sends another
SAMPLE_OVERHEAD_BYTES = 160  # a sample's rows in the tables, which matter where samples are tiny


def memory_share(ranks_on_host: int) -> int:
    """Return the bytes that each of so many ranks may use."""
    return usable_memory_bytes() // ranks_on_host


class SizingInputs(NamedTuple):
    """What sizing needs to know of a dataset and of this rank's share of it."""

    stored_bytes: float  # that are read for the mean sample
    decoded_bytes: float  # of the mean sample's decoded copy, or 0 if it has none
    samples_per_file: float
    samples: int  # in this rank's share
    samples_per_chunk: int = 1  # neighbouring samples that are stored as one
    even: bool = True  # whether samples are all of one size
    row_group_samples: int = 1  # samples in the largest row group, which is read whole
    largest: float = 1  # the largest sample, in times the mean one

    @classmethod
    def of(cls, index: Index, ranks: int) -> "SizingInputs":
        strided = all(layout.bounds is None for layout in index.layouts.kinds)
        even = strided and len(examples(index.layouts, lambda layout: layout.stride)) == 1
        stored = sum(part.stored_bytes() for part in index.read_apart())
        # A decoded row group is kept for the windows that follow, so windows need not end where row groups do.
        return cls(
            stored_bytes=stored,
            decoded_bytes=sum(part.decoded_bytes() for part in index.key_indexes()),
            samples_per_file=index.samples / len(index.paths),
            samples=-(-index.samples // ranks),
            samples_per_chunk=1 if index.stream_compressed else index.samples_per_chunk,
            even=even and not index.has_gaps,
            row_group_samples=index.samples_per_chunk if index.stream_compressed else 1,
            largest=1 if even else _largest_sample_bytes(index) / max(stored, 1),
        )


def _largest_sample_bytes(index: Index) -> int:
    """Where files hold many samples, a few files stand for all."""
    if index.count_each == 1:
        return int(index.file_bytes.max())
    files = range(0, len(index.paths), 1 + len(index.paths) // _FILES_SAMPLED)
    return max(int(index.layout(file).lengths().max(initial=0)) for file in files)


class Sizing(NamedTuple):
    """The sizes that a pipeline works with."""

    window_batches: int  # the most that a window has
    longest_request: int  # in bytes, where neighbouring samples are joined into one request
    queue_bytes: int
    queue_batches: int | None  # None where only bytes bound the queue
    queue_limits_readers: bool  # whether the bound leaves some readers nothing to do
    decode_threads: int
    sample_bytes: float  # that are read for the mean sample


def held_bytes(settings: LoaderSettings, shape: SizingInputs) -> float:
    """Return the room that the mean sample takes in the queue."""
    return shape.stored_bytes + shape.decoded_bytes + resized_bytes(settings) + SAMPLE_OVERHEAD_BYTES


def for_all_accelerators(settings: LoaderSettings) -> LoaderSettings:
    """Return the settings of a whole rank. Some of the reader's keys are given for one accelerator."""
    reader = settings.reader
    times = settings.train.accelerators_per_rank
    limited = ("read_threads", "computation_threads", "interleave_files")
    names = (*limited, "prefetch_size")
    for name in limited:
        if (total := times * (getattr(reader, name) or 0)) > MOST_THREADS:
            raise UsageError(
                f"reader.{name} times train.accelerators_per_rank is {total:,}, beyond the limit of {MOST_THREADS:,} "
                "for a rank. Lower either, or use more ranks."
            )
    return completed(settings, {f"reader.{name}": times * value for name in names if (value := getattr(reader, name))})


def beyond_memory(settings: LoaderSettings, shape: SizingInputs, memory_bytes: int) -> str | None:
    """Return what a rank must hold at once and cannot, if there is such a thing."""
    reader = settings.reader
    most_steps = settings.train.total_training_steps or shape.samples
    samples = min(shape.samples, most_steps * reader.batch_size * settings.train.accelerators_per_rank)
    each = (resized_bytes(settings) or shape.decoded_bytes or shape.stored_bytes) + SAMPLE_OVERHEAD_BYTES
    reads = reader.data_loader != "synthetic"
    buffers = reads and reader.access == "stream" and reader.sample_shuffle != "off"
    for what, count, remedy in (
        ("a batch", reader.batch_size, f"Lower {settings.batch_size_key}, or the size of a sample"),
        ("the shuffle buffer", buffers * reader.shuffle_size, "Lower reader.shuffle_size or reader.shuffle_bytes"),
        ("reader.read_type=memory", (reads and reader.read_type == "memory") * samples, "Use `on_demand`"),
    ):
        if (needed := min(count, samples) * each) > memory_bytes:
            return (
                f"{what} needs {format_bytes(needed)}, which does not fit in memory: "
                f"a rank has {format_bytes(memory_bytes)}. {remedy}."
            )
    return None


def _extra_requests(samples: float, transfers_each: float, *, even: bool) -> float:
    """A run of whole samples ends in a short request. Return the share that those add, for runs of so many samples."""
    if not even:
        return 0.5 / (samples * transfers_each)
    fewer = math.floor(samples)
    more = samples % 1
    requests = (1 - more) * math.ceil(fewer * transfers_each) + more * math.ceil((fewer + 1) * transfers_each)
    return requests / (samples * transfers_each) - 1


def _in_whole_transfers(least: int, most: int, samples_a_batch: float, transfers_each: float, *, even: bool) -> int:
    """Return the smallest window that adds few requests, or else the best. A batch has so many samples of each run."""
    best = (math.inf, least)
    window = least
    while window <= most and best[0] > _MOST_EXTRA_REQUESTS:
        best = min(best, (_extra_requests(window * samples_a_batch, transfers_each, even=even), window))
        window += 1 + window // 32
    return best[1]


def _in_whole_chunks(window: int, most: float, batch_size: int, samples_per_chunk: int) -> int:
    """A chunk that two windows share is read for both, so return a window of whole chunks if one is near enough."""
    unit = math.lcm(batch_size, samples_per_chunk) // batch_size
    whole = max(1, min(round(window / unit), int(most / _WINDOWS_QUEUED / unit))) * unit
    return whole if whole <= min(most, 4 * max(window, samples_per_chunk / batch_size)) else window


def _counted_threads(settings: LoaderSettings, threads: int) -> int:
    return min(threads, _MOST_COUNTED_THREADS * settings.train.accelerators_per_rank)


def _job_samples(settings: LoaderSettings, shape: SizingInputs, streams: int, transfer_bytes: float) -> int:
    """Return the samples of a job: enough to pay for its hand-over, and few enough that every stream has one."""
    reader = settings.reader
    stored = max(shape.stored_bytes, 1)
    job_bytes: float = _JOB_BYTES["stream" if reader.access == "stream" else "indexed"]
    if _reads_groups_in_order(settings, shape) and not resized_bytes(settings):
        job_bytes = _GROUP_JOB_BYTES * stored / (stored + SAMPLE_OVERHEAD_BYTES / 3)  # A view is one row of a table.
    elif stored < 1024 or resized_bytes(settings) > 2 * stored:  # Such a sample takes far more memory than storage.
        job_bytes = job_bytes * stored / held_bytes(settings, shape)
    job_bytes = max(job_bytes * _counted_threads(settings, streams) / streams, 4 * transfer_bytes)
    step_samples = min(reader.batch_size * settings.train.accelerators_per_rank, shape.samples)
    # A shuffled window costs some Python for each row group that it touches, and the first one reads most of those.
    shuffles_groups = shape.row_group_samples > 1 and not _reads_in_order(settings)
    windows = _FEWEST_WINDOWS_AN_EPOCH if shuffles_groups else _WINDOWS_AN_EPOCH
    window_bytes = max(shape.samples / windows, step_samples) * stored
    job_bytes = min(job_bytes, max(window_bytes / streams, _SMALLEST_JOB_BYTES))
    if transfer_bytes:
        job_bytes = max(1, job_bytes // transfer_bytes) * transfer_bytes
    samples = int(min(job_bytes / stored, max(1, _JOB_FILES * shape.samples_per_file)))
    return max(samples, 2 * shape.samples_per_chunk - 2) if _reads_in_order(settings) else samples


def _reads_in_order(settings: LoaderSettings) -> bool:
    """Return whether a sample's neighbour in the file is also the next one that is wanted."""
    return settings.reader.access == "stream" or settings.reader.sample_shuffle == "off"


def _reads_groups_in_order(settings: LoaderSettings, shape: SizingInputs) -> bool:
    return _reads_in_order(settings) and shape.row_group_samples > 1


def files_in_turn(settings: LoaderSettings) -> int:
    """Return how many files are read in turns."""
    return (settings.reader.interleave_files or 1) if settings.reader.access == "stream" else 1


def _samples_of_groups_at_once(settings: LoaderSettings, shape: SizingInputs, streams: int) -> int:
    """Interleaved files end their row groups together. Of a single file, each thread needs a group to read."""
    if not _reads_groups_in_order(settings, shape):
        return 0
    fitting = streams * _GROUP_BYTES_AHEAD // max(shape.stored_bytes * shape.row_group_samples, 1)
    return max(files_in_turn(settings), min(streams, int(fitting))) * shape.row_group_samples


def _queue_batches(settings: LoaderSettings, streams: int, window: int, piece_samples: float) -> int:
    """Return a depth that keeps every reader busy, and that lasts the steps while the largest piece is read."""
    reader = settings.reader
    return max(
        reader.prefetch_size,
        2 * _counted_threads(settings, max(streams, reader.read_threads)),
        math.ceil(2 * reader.read_threads / reader.batch_size),
        _WINDOWS_QUEUED * window,
        int(piece_samples // reader.batch_size) + 2 * window,
    )


def size_pipeline(
    backend: Backend,
    settings: LoaderSettings,
    shape: SizingInputs,
    memory_bytes: int,
    *,
    in_rounds: bool,
    refuses: bool = True,
) -> Sizing:
    """Choose the sizes. `settings` is for all of the rank's accelerators, and `memory_bytes` is the rank's share."""
    if refuses and (excess := beyond_memory(settings, shape, memory_bytes)):
        raise UsageError(excess)
    reader = settings.reader
    batch = reader.batch_size
    options = ReadOptions.of(settings)
    threads = backend.read_engine_class(options).threads_for(options)
    streams = max(threads, reader.computation_threads or 1, files_in_turn(settings))  # jobs that can run at once
    stored = max(shape.stored_bytes, 1)
    file_bytes = stored * shape.samples_per_file
    transfer_bytes = min(reader.transfer_size or 0, file_bytes) if reader.access == "stream" else 0
    batch_bytes = held_bytes(settings, shape) * min(batch, max(shape.samples, 1))
    queue_bytes = reader.queue_bytes or memory_bytes // 2

    job_samples = _job_samples(settings, shape, streams, transfer_bytes)
    window = max(1, min(streams * job_samples // batch, int(queue_bytes / _WINDOWS_QUEUED / batch_bytes)))
    if 0 < transfer_bytes < file_bytes and shape.samples_per_file > 1 and shape.samples_per_chunk == 1:
        most = min(shape.samples // _FEWEST_WINDOWS_AN_EPOCH // batch, queue_bytes / _WINDOWS_QUEUED // batch_bytes)
        even = shape.even and streams == reader.interleave_files  # Otherwise a file's run is cut for several threads.
        window = _in_whole_transfers(window, int(most), batch / streams, stored / transfer_bytes, even=even)
        enough_samples = int(1 / _MOST_EXTRA_REQUESTS * transfer_bytes / stored)
        job_samples = max(job_samples, min(window * batch // streams, enough_samples))
    if in_rounds:
        least = math.ceil(_SMALLEST_ROUND_BYTES / stored / batch)
        window = max(window, min(least, int(queue_bytes / batch_bytes)))
    if _reads_in_order(settings) and shape.samples_per_chunk > 1:
        window = _in_whole_chunks(
            window, queue_bytes / batch_bytes, batch, files_in_turn(settings) * shape.samples_per_chunk
        )
    group_samples = _samples_of_groups_at_once(settings, shape, streams)
    queue_batches = _queue_batches(settings, streams, window, max(shape.largest, group_samples))
    if group_samples and not (in_rounds or resized_bytes(settings) or settings.dataset.decode_images):
        # Windows of the same groups all wait for the same jobs, so more of them would only cost more Python.
        fitting = queue_bytes / _WINDOWS_QUEUED // batch_bytes
        window = max(window, int(min(math.ceil(group_samples / 2 / batch), _MOST_VIEWS // batch, fitting)))
        queue_batches = max(queue_batches, (math.ceil(group_samples / batch / window) + 1) * window)

    # Samples of unequal sizes may add up to more than their mean, which would leave a short request at each job's end.
    spare_samples = 1.5 if shape.even else 1.5 + 4 * math.sqrt(job_samples)
    return Sizing(
        window_batches=window,
        longest_request=int((job_samples + spare_samples) * stored) if job_samples and _reads_in_order(settings) else 0,
        queue_bytes=queue_bytes,
        queue_batches=None if reader.queue_bytes else queue_batches,
        queue_limits_readers=settings.train.overlap
        and max(1, queue_bytes // batch_bytes) * batch < reader.read_threads,
        decode_threads=reader.computation_threads or threads,
        sample_bytes=stored,
    )
