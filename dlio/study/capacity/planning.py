"""How long a trial is, which part of the dataset it reads, and how many accelerators one can have."""

import math
from typing import NamedTuple

from dlio.dataset.order import Sampler, ShuffleSeeds
from dlio.errors import UsageError
from dlio.formats.base import Index
from dlio.phases.places import data_backend
from dlio.pipeline.read_ahead import loader_queue_steps, samples_in_open_groups, samples_read_ahead
from dlio.pipeline.sizing import SizingInputs, for_all_accelerators, held_bytes, size_pipeline
from dlio.units import plural
from dlio.workload import Workload
from dlio.workload.keys import completed

QUEUES = 10  # that a trial consumes
LONGER = 5  # a confirming trial, in times
_LEAST_SECONDS = 1.0
_MOST_EPOCHS = 20  # that are taken to fill those seconds
_QUEUE_SECONDS = 0.5
_MOST_ACCELERATORS = 1024
_MOST_THREADS = 4096  # of a rank


class Ceiling(NamedTuple):
    """The most accelerators that a rank's trials can have, and why."""

    each: int
    bound: str
    text: str


class TrialPlan(NamedTuple):
    """Samples are those of one rank."""

    workload: Workload
    queue_samples: int
    samples_read: int  # in an epoch, with those that are read ahead and never taken
    cramped: bool  # whether the queue's bound in bytes may hold the readers back
    fresh: bool  # whether nothing that it reads was read before


class Planner:
    """Plans trials, each to begin in the dataset where the last one ended."""

    def __init__(self, index: Index, workload: Workload, ranks: int, memory_bytes: int) -> None:
        self._index = index
        self._workload = workload
        self._memory_bytes = memory_bytes
        self._used = 0
        self._shape = SizingInputs.of(index, ranks)
        self._share = int(
            Sampler(
                index, workload.loader_settings, ShuffleSeeds.of(workload.loader_settings, 0, 0), 0, ranks
            ).sizes.min()
        )
        self._batch_bytes = held_bytes(workload.loader_settings, self._shape) * workload.reader.batch_size
        self._uncounted = workload.metric.exclude_start_steps + workload.metric.exclude_end_steps

    def ceiling(self) -> Ceiling:
        reader = self._workload.reader
        steps = self._uncounted + 1
        if not (by_samples := self._share // reader.batch_size // steps):
            raise UsageError(
                f"AU needs {plural(steps, 'step')} in an epoch, but a rank has only {plural(self._share, 'sample')} "
                f"for batches of {reader.batch_size:,}. Use more samples or fewer ranks."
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
        """Return the workload with any bound that a trial puts on its queue, the batches in that, and `cramped`."""
        reader = workload.reader
        each = workload.train.accelerators_per_rank
        if reader.use_framework_loader:
            return workload, loader_queue_steps(workload.loader_settings) * each, False
        if not workload.train.overlap:
            return workload, each, False
        sizing = size_pipeline(
            data_backend(workload),
            for_all_accelerators(workload.loader_settings),
            self._shape,
            self._memory_bytes,
            in_rounds=False,
        )
        room = max(1, math.floor(sizing.queue_bytes / self._batch_bytes))
        batches = min(sizing.queue_batches or room, room)
        cramped = sizing.cramped or room < 2 * each
        # Small batches are queued by the megabyte, and ten such queues may last for hours. A smaller one hides less.
        threads = max(reader.read_threads, reader.computation_threads or 0, reader.interleave_files or 0)
        enough = each * max(reader.prefetch_size, 2 * threads, 3, int(_QUEUE_SECONDS / workload.train.computation_time))
        if batches > enough and not reader.queue_bytes and self._index.together == 1:
            return completed(workload, {"reader.queue_bytes": math.ceil(enough * self._batch_bytes)}), enough, cramped
        return workload, batches, cramped

    def plan(self, workload: Workload, *, long: bool) -> TrialPlan:
        """`workload` has the trial's accelerators and settings."""
        index = self._index
        reader = workload.reader
        share = self._share
        each = workload.train.accelerators_per_rank
        stream = reader.access == "stream"
        workload, batches, cramped = self._queue(workload)
        streams = each * (reader.interleave_files or 1) if stream else 1
        step = each * reader.batch_size
        largest = int(index.counts.max())
        of_the_rank = for_all_accelerators(workload.loader_settings)
        queued = min(max(batches * reader.batch_size, samples_in_open_groups(index, of_the_rank)), share)

        counted = share // step - self._uncounted
        lasting = min(math.ceil(_LEAST_SECONDS / workload.train.computation_time), _MOST_EPOCHS * counted)
        wanted = max(math.ceil(QUEUES * queued / step), lasting)
        epochs = math.ceil(wanted / counted)
        steps = min(wanted, counted)
        if long and steps * LONGER <= counted:
            steps *= LONGER
        elif long:
            epochs = math.ceil(epochs * steps * LONGER / counted)
            steps = counted
        steps += self._uncounted

        read = steps * step + samples_read_ahead(index, of_the_rank)
        touched = read
        if stream or reader.sample_shuffle == "off":  # the next trial passes over the files that this one began
            span = streams * largest
            touched = (math.ceil(read / span) + (not index.count_each or share % largest > 0)) * span
        keys = {"train.epochs": epochs, "train.total_training_steps": steps, "train.skipped_samples": self._used}
        fresh = epochs == 1 and (not self._used or self._used + touched <= share)
        self._used += touched
        return TrialPlan(
            completed(workload, keys | {"reader.drop_last": True}), queued, min(read, share), cramped, fresh
        )
