"""Touches the buffers' memory off the clock. A first touch costs as much as a read, and in a guest far more."""

import math
import mmap
from contextlib import suppress

from dlio._native.buffers import Pool
from dlio.pipeline.sizing import Sizing, SizingInputs, files_in_turn
from dlio.workload.loader_settings import LoaderSettings, resized_bytes


def _samples_in_windows(settings: LoaderSettings, sizing: Sizing) -> int:
    """Two steps, and what the threads read, are sure to be in memory. From the page cache, the queue fills too."""
    reader = settings.reader
    reading_batches = reader.read_threads // reader.batch_size
    batches = 2 * settings.train.accelerators_per_rank + max(sizing.window_batches, reading_batches)
    if reader.cache != "keep" or not settings.train.computation_time:
        return batches * reader.batch_size
    shuffled = reader.shuffle_size if reader.access == "stream" and reader.sample_shuffle != "off" else 0
    with_full_queue = settings.train.accelerators_per_rank + (sizing.queue_batches or 0)
    return max(batches, with_full_queue) * reader.batch_size + shuffled


def _samples_in_groups(settings: LoaderSettings, shape: SizingInputs, sizing: Sizing, files: int) -> int:
    """Views lie in the buffers of the row groups that the queue reaches into, in each open file."""
    reader = settings.reader
    rows = max(shape.row_group_samples, sizing.window_batches * reader.batch_size // reader.read_threads)
    open_files = min(files_in_turn(settings), files)
    queued = (sizing.queue_batches or sizing.window_batches) * reader.batch_size
    return open_files * (1 + math.ceil(queued / rows / open_files)) * rows


def touch_buffers(
    pool: Pool, settings: LoaderSettings, shape: SizingInputs, sizing: Sizing, *, files: int, delivers_views: bool
) -> None:
    """Leave `pool` with the memory that the first epoch is sure to take, as one block."""
    if delivers_views:
        samples = _samples_in_groups(settings, shape, sizing, files)
    else:
        samples = _samples_in_windows(settings, sizing)
    steps = settings.train.total_training_steps or shape.samples
    samples = min(samples, shape.samples, steps * settings.reader.batch_size * settings.train.accelerators_per_rank)
    each = resized_bytes(settings) or shape.decoded_bytes or shape.stored_bytes
    with suppress(MemoryError):  # The epoch will report it, and say what to lower.
        pool.take(int(min(samples * each, sizing.queue_bytes)))[:: mmap.PAGESIZE] = 0
