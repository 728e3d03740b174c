"""How large windows, requests and the queue are."""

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

# Planning a job and handing it to a thread and back costs about 200 us with cold caches. A stream's job is one request,
# which is decoded best while it is small.
_JOB_BYTES = {"stream": 2 << 20, "indexed": 4 << 20}
_SMALLEST_JOB_BYTES = 32 << 10
_JOB_FILES = 1024  # opening so many takes longer than reading a job of the usual size
# The last window of an epoch is computed with nothing left to read, so a window must be a small part of an epoch.
_WINDOWS_AN_EPOCH = 32
_WINDOWS_QUEUED = 3  # one being used, one being read, and one for the threads to go on with
_SMALLEST_ROUND_BYTES = 1 << 20  # for each rank, where ranks read together
_FEWEST_WINDOWS_AN_EPOCH = 8  # where larger ones save requests
_MOST_EXTRA_REQUESTS = 0.05  # beside a reader whose every request is a whole transfer, as tf.data's are
_FILES_SAMPLED = 16
MOST_THREADS = 1 << 14
ROUNDS_AT_ONCE = 2  # a group's reader reads one while it sends another
SAMPLE_OVERHEAD_BYTES = 160  # a sample's rows in the tables, which matter where samples are tiny


def memory_share(ranks_on_host: int) -> int:
    return usable_memory_bytes() // ranks_on_host


class SizingInputs(NamedTuple):
    """What sizing needs to know of a dataset and of this rank's share of it."""

    stored_bytes: float  # read for the mean sample
    decoded_bytes: float  # and taken by its decoded copy, if it has one
    samples_a_file: float
    samples: int  # in the share
    together: int = 1  # neighbouring samples that are stored as one
    even: bool = True  # whether samples are all of one size
    group: int = 1  # samples in the largest row group, which is read whole
    largest: float = 1  # the largest sample, in times the mean one

    @classmethod
    def of(cls, index: Index, ranks: int) -> "SizingInputs":
        a_file = index.samples / len(index.paths)
        a_rank = -(-index.samples // ranks)
        strided = all(x.bounds is None for x in index.layouts.kinds)
        even = strided and len(examples(index.layouts, lambda x: x.stride)) == 1
        together = (
            1 if index.stream_compressed else index.together
        )  # a decoded row group is kept for the windows that follow
        stored = index.stored_bytes()
        largest = 1 if even else _largest_sample_bytes(index) / max(stored, 1)
        group = index.together if index.stream_compressed else 1
        return cls(stored, index.decoded_bytes(), a_file, a_rank, together, even, group, largest)


def _largest_sample_bytes(index: Index) -> int:
    """Where files hold many samples, a few files stand for all."""
    if index.count_each == 1:
        return int(index.file_bytes.max())
    files = range(0, len(index.paths), 1 + len(index.paths) // _FILES_SAMPLED)
    return max(int(index.layout(file).lengths().max(initial=0)) for file in files)


class Sizing(NamedTuple):
    window_batches: int  # at most
    longest_request: int  # when `stream` joins samples
    queue_bytes: int
    queue_batches: int | None  # None where only bytes bound the queue
    cramped: bool  # whether the bound leaves some readers nothing to do
    decode_threads: int


def held_bytes(settings: LoaderSettings, shape: SizingInputs) -> float:
    """Return the room that the mean sample takes in the queue."""
    return shape.stored_bytes + shape.decoded_bytes + resized_bytes(settings) + SAMPLE_OVERHEAD_BYTES


def for_all_accelerators(settings: LoaderSettings) -> LoaderSettings:
    """Return the workload with the reader's keys that count for each accelerator made to count for a rank."""
    reader = settings.reader
    times = settings.train.accelerators_per_rank
    names = ("read_threads", "computation_threads", "interleave_files", "prefetch_size")
    for name in names[:3]:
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


def _in_whole_chunks(window: int, most: float, batch_size: int, together: int) -> int:
    """A chunk that two windows share is read for both, so return a window of whole chunks if one is near enough."""
    unit = math.lcm(batch_size, together) // batch_size
    whole = max(1, min(round(window / unit), int(most / _WINDOWS_QUEUED / unit))) * unit
    return whole if whole <= min(most, 4 * max(window, together / batch_size)) else window


def size_pipeline(
    backend: Backend,
    settings: LoaderSettings,
    shape: SizingInputs,
    memory_bytes: int,
    *,
    in_rounds: bool,
    refuses: bool = True,
) -> Sizing:
    """`settings` is for all of the rank's accelerators, and `memory_bytes` is the rank's share of its host's."""
    if refuses and (excess := beyond_memory(settings, shape, memory_bytes)):
        raise UsageError(excess)
    reader = settings.reader
    stream = settings.reader.access == "stream"
    options = ReadOptions.of(settings)
    threads = backend.read_engine_class(options).threads_for(options)
    streams = max(threads, reader.computation_threads or 1, (reader.interleave_files or 1) if stream else 1)
    resized = resized_bytes(settings)
    held = held_bytes(settings, shape)
    stored = max(shape.stored_bytes, 1)
    batch_bytes = held * min(reader.batch_size, max(shape.samples, 1))
    transfer = min(reader.transfer_size or 0, stored * shape.samples_a_file) if stream else 0

    usual = _JOB_BYTES["stream" if stream else "indexed"]
    job_bytes = max(usual * stored / held if stored < 1024 or resized > 2 * stored else usual, 4 * transfer)
    step_samples = min(reader.batch_size * settings.train.accelerators_per_rank, shape.samples)  # it waits for all
    window_bytes = max(shape.samples / _WINDOWS_AN_EPOCH, step_samples) * stored
    job_bytes = min(job_bytes, max(window_bytes / streams, _SMALLEST_JOB_BYTES))
    if transfer:
        job_bytes = max(1, job_bytes // transfer) * transfer
    job_samples = int(min(job_bytes / stored, max(1, _JOB_FILES * shape.samples_a_file)))
    if stream or reader.sample_shuffle == "off":
        job_samples = max(job_samples, 2 * shape.together - 2)

    bound = reader.queue_bytes or memory_bytes // 2
    window = max(1, min(streams * job_samples // reader.batch_size, int(bound / _WINDOWS_QUEUED / batch_bytes)))
    if 0 < transfer < stored * shape.samples_a_file and shape.samples_a_file > 1 and shape.together == 1:
        most = min(
            shape.samples // _FEWEST_WINDOWS_AN_EPOCH // reader.batch_size, bound / _WINDOWS_QUEUED // batch_bytes
        )
        even = shape.even and streams == reader.interleave_files  # or else a file's run is cut for several threads
        window = _in_whole_transfers(window, int(most), reader.batch_size / streams, stored / transfer, even=even)
        job_samples = max(
            job_samples, min(window * reader.batch_size // streams, int(1 / _MOST_EXTRA_REQUESTS * transfer / stored))
        )
    if in_rounds:
        least = math.ceil(_SMALLEST_ROUND_BYTES / stored / reader.batch_size)
        window = max(window, min(least, int(bound / batch_bytes)))
    in_order = stream or reader.sample_shuffle == "off"  # else what lies between two samples is not wanted
    open_files = (reader.interleave_files or 1) if stream else 1
    if in_order and shape.together > 1:
        window = _in_whole_chunks(window, bound / batch_bytes, reader.batch_size, open_files * shape.together)
    # While the largest piece is read, the steps live on the queue. Interleaved files end their row groups together.
    grouped = open_files * shape.group if in_order and shape.group > 1 else 0
    piece_batches = int(max(shape.largest, grouped) // reader.batch_size)
    batches = None
    if not reader.queue_bytes:
        batches = max(reader.prefetch_size, 2 * max(streams, reader.read_threads), _WINDOWS_QUEUED * window)
        batches = max(batches, piece_batches + 2 * window)
    cramped = settings.train.overlap and max(1, bound // batch_bytes) * reader.batch_size < reader.read_threads
    longest = int((job_samples + 1.5) * stored) if job_samples and in_order else 0
    return Sizing(window, longest, bound, batches, cramped, reader.computation_threads or threads)
