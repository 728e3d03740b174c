"""Counts the bytes and requests of an epoch by planning it as the pipeline does. Only what h5py reads is read.

A large dataset is planned at places spread evenly through it, which then stand for all of it.
"""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dlio._native.buffers import Pool
from dlio._native.columns import LENGTH, Ints
from dlio._native.meter import Meter
from dlio.dataset.discovery import Dataset
from dlio.formats.base import GroupedIndex, Index
from dlio.formats.codecs import CompressedRange
from dlio.meters.cache_residency import CacheResidency
from dlio.pipeline.epoch_context import EpochContext, FirstWindow
from dlio.pipeline.group_loading import LARGEST_JOB_BYTES
from dlio.pipeline.requests import request_rules
from dlio.pipeline.shard_spec import ShardSpec
from dlio.pipeline.sizing import SizingInputs, for_all_accelerators, memory_share, size_pipeline
from dlio.pipeline.stream_compressed import INPUT_BYTES
from dlio.pipeline.window_order import WindowOrder
from dlio.storage.options import ReadOptions
from dlio.workload.keys import completed

_PLACES = 128
_MOST_WINDOWS = 1024  # that are planned
_MOST_SAMPLES = 1 << 19
_MOST_LIBRARY_WINDOWS = 48  # that are read
_MOST_LIBRARY_SAMPLES = 1 << 14
_MOST_GROUPED_FILES = 256
_GROUPS_AT_ONCE = 16
_WHOLE_EPOCH = {"reader.file_access": "shared", "reader.drop_last": False, "train.total_training_steps": None}


class Cost(NamedTuple):
    """What an epoch reads."""

    bytes: float
    requests: float

    @classmethod
    def total(cls, costs: "list[Cost]") -> "Cost":
        return cls(sum(cost.bytes for cost in costs), sum(cost.requests for cost in costs))

    def times(self, factor: float) -> "Cost":
        return Cost(self.bytes * factor, self.requests * factor)

    def over(self, other: "Cost") -> "Cost":
        """Return each figure as a share of the other's."""
        return Cost(self.bytes / max(other.bytes, 1), self.requests / max(other.requests, 1))


def sizes_read_whole(index: Index) -> Ints | None:
    """Return what is read of each file, if that is one stream or one array from its start to its end."""
    scattered = any(layout.scattered for layout in index.layouts.kinds)
    if isinstance(index, GroupedIndex) or not (index.stream_compressed or scattered):
        return None

    def size(file: int) -> int:
        layout = index.layout(file)
        stream = (layout.detail.stream if scattered else layout.stream) or CompressedRange("stored")
        return (stream.end or int(index.file_bytes[file])) - stream.start

    return np.fromiter(map(size, np.flatnonzero(index.counts).tolist()), np.int64)


def read_bytes(index: Index) -> float:
    """Return the bytes that an epoch in order reads for the mean sample of one key, without gaps or metadata.

    A file of one sample is read whole.
    """
    if (sizes := sizes_read_whole(index)) is not None:
        return int(sizes.sum()) / index.samples
    return index.stored_bytes() if index.count_each == 1 and not index.stream_compressed else index.own_bytes()


def block_bytes(index: Index) -> float:
    """Return the longest request to a file or an array that is read from its start to its end."""
    streams = (layout.detail.stream if layout.scattered else layout.stream for layout in index.layouts.kinds)
    is_plain = all(stream is None or stream.codec == "stored" for stream in streams)
    return math.inf if is_plain and not index.stream_compressed else INPUT_BYTES


class _Planner:
    """Plans the first epoch of a single rank."""

    def __init__(self, dataset: Dataset) -> None:
        index = dataset.index
        settings = completed(for_all_accelerators(dataset.settings), _WHOLE_EPOCH)
        options = ReadOptions.of(settings)
        backend = dataset.backend
        self._backend = backend
        self._threads = backend.read_engine_class(options).threads_for(options)
        self._transfer_size = settings.reader.transfer_size or 2**62
        self._context = EpochContext(
            index=index,
            recipe=None,
            settings=settings,
            sampler=ShardSpec(0, 1, 1, 0).sampler(index, settings, 0),
            sizing=size_pipeline(
                backend, settings, SizingInputs.of(index, 1), memory_share(1), in_rounds=False, refuses=False
            ),
            pool=Pool(),
            job_pool=Pool(),
            start_engine=lambda: backend.read_engine(index.paths, options, 0),
            block=0,
            residency=CacheResidency(),
            reads=True,
            keep=None,
            join=None,
            trace=None,
            damaged_groups=None,
            first_window=FirstWindow(),
        )

    def _of_requests(self, lengths: Ints, longest: int = 2**62) -> Cost:
        return Cost(int(lengths.sum()), int((-(-lengths // min(self._transfer_size, longest))).sum()))

    def _windows(self, most_windows: int, most_samples: int) -> Iterator[Ints]:
        """Yield the ids of all windows, or of about so many, in the order of reading."""
        context = self._context
        index = context.index
        window_samples = context.sizing.window_batches * context.settings.reader.batch_size
        wanted = max(1, min(most_windows, most_samples // window_samples))
        is_sampled = index.samples > wanted * window_samples
        places = min(_PLACES, wanted) if is_sampled else 1
        for place in range(places):
            sampler = ShardSpec(place, places, 1, 0).sampler(index, context.settings, 0)
            order = WindowOrder(replace(context, sampler=sampler))
            end = wanted // places * window_samples
            while not order.is_done and order.position < end:
                _, ids, _, _ = order.take_several(max(1, window_samples // order.window_samples))
                yield np.sort(ids) if order.is_in_order else ids

    def _of_ranges(self, index: Index) -> Cost:
        rules = request_rules(replace(self._context, index=index), 0, self._threads)
        costs = []
        planned = 0
        piece_bytes = 0
        for ids in self._windows(_MOST_WINDOWS, _MOST_SAMPLES):
            samples = index.find(ids)
            pieces = index.locate(samples)
            costs.append(self._of_requests(rules.to_requests(samples, pieces)[0][:, LENGTH]))
            planned += len(ids)
            piece_bytes += int(pieces[:, LENGTH].sum())
        cost = Cost.total(costs).times(index.samples / planned)
        if planned == index.samples or index.samples_per_chunk > 1 or index.count_each == 1:
            return cost._replace(bytes=int(index.file_bytes.sum())) if index.count_each == 1 else cost
        # The samples' own bytes are known exactly, and may differ much from place to place.
        return cost._replace(bytes=Cost.total(costs).bytes / max(piece_bytes, 1) * index.own_bytes() * index.samples)

    def _by_library(self, index: Index) -> Cost:
        rules = request_rules(replace(self._context, index=index), 0, self._threads)
        meter = Meter()
        planned = 0
        with closing(self._backend.file_opener(index.paths, self._context.settings.reader.transfer_size)) as opener:
            for ids in self._windows(_MOST_LIBRARY_WINDOWS, _MOST_LIBRARY_SAMPLES):
                samples = index.find(ids)
                pieces = index.locate(samples)
                requests, size = rules.to_requests(samples, pieces)
                buffer = np.empty(size, np.uint8)
                firsts = [request for request, _, _ in rules.to_jobs(pieces, requests, len(samples))]
                for job in np.split(requests, firsts[1:-1]):
                    index.read_by_library(job, buffer, lambda file, file_bytes: opener.open(file, file_bytes, meter))
                planned += len(ids)
        return Cost(meter.bytes_read, meter.reads.count).times(index.samples / planned)

    def _of_groups(self, index: GroupedIndex) -> Cost:
        files = np.flatnonzero(index.counts)
        chosen = files[:: -(-len(files) // _MOST_GROUPED_FILES)]
        costs = []
        for groups in map(index.groups_of, chosen.tolist()):
            numbers = range(len(groups.first_rows) - 1)
            for first in numbers[::_GROUPS_AT_ONCE]:
                lengths = groups.requests(numbers[first : first + _GROUPS_AT_ONCE])[:, LENGTH]
                costs.append(self._of_requests(lengths, LARGEST_JOB_BYTES))
        cost = Cost.total(costs).times(index.samples / int(index.counts[chosen].sum()))
        return cost if len(chosen) == len(files) else cost._replace(bytes=index.own_bytes() * index.samples)

    def cost(self, index: Index) -> Cost:
        """Return the cost of one key."""
        if isinstance(index, GroupedIndex):
            return self._of_groups(index)
        if (sizes := sizes_read_whole(index)) is not None:
            longest = self._context.settings.reader.transfer_size or block_bytes(index)
            return Cost(int(sizes.sum()), int(np.ceil(sizes / longest).clip(1).sum()))
        return self._by_library(index) if index.by_library else self._of_ranges(index)


def epoch_costs(dataset: Dataset, indexes: list[Index] | None = None) -> list[Cost]:
    """Return the cost of each key that makes requests of its own, or of other `indexes` for those keys.

    Groups and compressed files count as read once.
    """
    return list(map(_Planner(dataset).cost, indexes or dataset.index.read_apart()))
