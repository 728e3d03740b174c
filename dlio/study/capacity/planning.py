"""How long a trial is, which part of the dataset it reads, and how many accelerators one can have."""

import math
from typing import NamedTuple

from dlio.dataset.order import Sampler, ShuffleSeeds
from dlio.errors import UsageError
from dlio.formats.base import Index
from dlio.phases.locations import data_backend
from dlio.pipeline.read_ahead import loader_queue_steps, samples_in_open_groups, samples_read_ahead
from dlio.pipeline.sizing import SizingInputs, for_all_accelerators, held_bytes, size_pipeline
from dlio.results.models.capacity import CapacityBound
from dlio.units import plural
from dlio.workload import Workload
from dlio.workload.keys import completed

QUEUES_PER_TRIAL = 10  # A trial consumes this many times what its queue holds, so that the queue hides little.
LONG_TRIAL_FACTOR = 5  # A trial that confirms an answer is this many times as long.
_LEAST_SECONDS = 1.0
_MOST_EPOCHS = 20  # A trial takes no more epochs than this just to last for _LEAST_SECONDS.
_QUEUE_SECONDS = 0.5
_MOST_ACCELERATORS = 1024
_MOST_THREADS = 4096  # of a rank


class Ceiling(NamedTuple):
    """The most accelerators that a rank's trials can have, and why."""

    per_rank: int
    bound: CapacityBound
    text: str


class TrialPlan(NamedTuple):
    """One trial's workload, and what it will read. Samples are those of one rank."""

    workload: Workload
    queue_samples: int
    samples_read: int  # in an epoch, with those that are read ahead and never taken
    queue_limits_readers: bool  # whether the queue's bound in bytes may hold the readers back
    fresh: bool  # whether nothing that it reads was read before


class TrialPlanner:
    """Plans trials, each to begin in the dataset where the last one ended."""

    def __init__(self, index: Index, workload: Workload, ranks: int, memory_bytes: int) -> None:
        self._index = index
        self._workload = workload
        self._memory_bytes = memory_bytes
        self._samples_used = 0
        self._shape = SizingInputs.of(index, ranks)
        settings = workload.loader_settings
        sampler = Sampler(index, settings, ShuffleSeeds.of(settings, 0, 0), 0, ranks)
        self._rank_samples = int(sampler.sizes.min())
        self._batch_bytes = held_bytes(workload.loader_settings, self._shape) * workload.reader.batch_size
        self._excluded_steps = workload.metric.exclude_start_steps + workload.metric.exclude_end_steps

    def ceiling(self) -> Ceiling:
        reader = self._workload.reader
        steps = self._excluded_steps + 1
        if not (by_samples := self._rank_samples // reader.batch_size // steps):
            raise UsageError(
                f"AU needs {plural(steps, 'step')} in an epoch, but a rank has only "
                f"{plural(self._rank_samples, 'sample')} for batches of {reader.batch_size:,}. "
                "Use more samples or fewer ranks."
            )
        threads = reader.read_threads + (reader.computation_threads or 0)
        # The queue may take half of the memory, and a step's batches are outside it.
        by_memory = max(1, int(self._memory_bytes / 4 / self._batch_bytes))
        by_threads = min(_MOST_ACCELERATORS, _MOST_THREADS // threads)
        return min(
            Ceiling(by_samples, "dataset", f"The dataset is too small to give more of them {plural(steps, 'step')}."),
            Ceiling(by_memory, "client", "This host's memory cannot hold the batches of more. Use more hosts."),
            Ceiling(by_threads, "client", "A rank cannot run the readers of more. Use more ranks."),
        )

    def _queue(self, workload: Workload) -> tuple[Workload, int, bool]:
        """Return the workload with any bound that a trial puts on its queue, its batches, and whether it may bind."""
        reader = workload.reader
        per_rank = workload.train.accelerators_per_rank
        if reader.use_framework_loader:
            return workload, loader_queue_steps(workload.loader_settings) * per_rank, False
        if not workload.train.overlap:
            return workload, per_rank, False
        sizing = size_pipeline(
            data_backend(workload),
            for_all_accelerators(workload.loader_settings),
            self._shape,
            self._memory_bytes,
            in_rounds=False,
        )
        room = max(1, math.floor(sizing.queue_bytes / self._batch_bytes))
        batches = min(sizing.queue_batches or room, room)
        queue_limits_readers = sizing.queue_limits_readers or room < 2 * per_rank
        # The pool queues small batches by the megabyte, and consuming ten such queues may take hours. So a trial
        # shortens the queue, which can only make the storage's job harder.
        threads = max(reader.read_threads, reader.computation_threads or 0, reader.interleave_files or 0)
        for_time = int(_QUEUE_SECONDS / workload.train.computation_time)
        enough = per_rank * max(reader.prefetch_size, 2 * threads, 3, for_time)
        if batches > enough and not reader.queue_bytes and self._index.samples_per_chunk == 1:
            return (
                completed(workload, {"reader.queue_bytes": math.ceil(enough * self._batch_bytes)}),
                enough,
                queue_limits_readers,
            )
        return workload, batches, queue_limits_readers

    def _length(self, workload: Workload, queue_samples: int, *, long: bool) -> tuple[int, int]:
        """Return a trial's epochs, and the steps of each."""
        step_samples = workload.train.accelerators_per_rank * workload.reader.batch_size
        available = self._rank_samples // step_samples - self._excluded_steps
        for_time = min(math.ceil(_LEAST_SECONDS / workload.train.computation_time), _MOST_EPOCHS * available)
        for_queues = math.ceil(QUEUES_PER_TRIAL * queue_samples / step_samples)
        wanted = max(for_queues, for_time)
        epochs = math.ceil(wanted / available)
        steps = min(wanted, available)
        if long and steps * LONG_TRIAL_FACTOR <= available:
            steps *= LONG_TRIAL_FACTOR
        elif long:
            epochs = math.ceil(epochs * steps * LONG_TRIAL_FACTOR / available)
            steps = available
        return epochs, steps + self._excluded_steps

    def _samples_to_skip(self, workload: Workload, samples_read: int) -> int:
        """Return how far the next trial must move on. Where files are read in order, it skips all that were begun."""
        reader = workload.reader
        if reader.access == "stream":
            open_files = workload.train.accelerators_per_rank * (reader.interleave_files or 1)
        elif reader.sample_shuffle == "off":
            open_files = 1
        else:
            return samples_read
        file_samples = int(self._index.counts.max())
        round_samples = open_files * file_samples
        rounds = math.ceil(samples_read / round_samples)
        if not self._index.count_each or self._rank_samples % file_samples:  # A trial may begin inside a file.
            rounds += 1
        return rounds * round_samples

    def plan(self, workload: Workload, *, long: bool) -> TrialPlan:
        """Plan the next trial. `workload` has its accelerators and settings."""
        workload, queue_batches, queue_limits_readers = self._queue(workload)
        batch_size = workload.reader.batch_size
        settings = for_all_accelerators(workload.loader_settings)
        queue_samples = max(queue_batches * batch_size, samples_in_open_groups(self._index, settings))
        queue_samples = min(queue_samples, self._rank_samples)
        epochs, steps = self._length(workload, queue_samples, long=long)
        samples_read = steps * workload.train.accelerators_per_rank * batch_size
        samples_read += samples_read_ahead(self._index, settings)
        start = self._samples_used
        self._samples_used += self._samples_to_skip(workload, samples_read)
        keys = {
            "train.epochs": epochs,
            "train.total_training_steps": steps,
            "train.skipped_samples": start,
            "reader.drop_last": True,
        }
        return TrialPlan(
            workload=completed(workload, keys),
            queue_samples=queue_samples,
            samples_read=min(samples_read, self._rank_samples),
            queue_limits_readers=queue_limits_readers,
            fresh=epochs == 1 and (not start or self._samples_used <= self._rank_samples),
        )
