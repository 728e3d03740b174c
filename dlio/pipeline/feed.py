"""A dataset's epochs, and what outlives one: the buffer pool, and the samples that `read_type=memory` keeps."""

import os
from functools import partial

import numpy as np

from dlio._native.buffers import Pool
from dlio._native.columns import FILE, Bytes, table
from dlio._native.order import permute
from dlio._native.seeded import derive
from dlio.cluster import Cluster
from dlio.dataset.discovery import Dataset
from dlio.dataset.manifest import FILES_AT_ONCE
from dlio.dataset.order import Keys, Share
from dlio.pipeline.batch import Samples
from dlio.pipeline.epoch import Epoch
from dlio.pipeline.sizing import Shape, size_pipeline
from dlio.pipeline.stages import Stages


class Feed:
    """Every rank makes one, and asks it for the same epochs. `remember` is False where there will be only one."""

    def __init__(self, dataset: Dataset, cluster: Cluster, *, remember: bool = True) -> None:
        self._index, self._workload, self._cluster = dataset.index, dataset.workload, cluster
        reader = self._workload.reader
        self.random_seed = None
        if "random" in (reader.file_shuffle, reader.sample_shuffle):
            self.random_seed = cluster.first(lambda: int.from_bytes(os.urandom(6)))
        self.eviction_failures = 0
        self._pool = Pool()
        self.sizing = size_pipeline(self._workload, Shape.of(self._index, cluster.size), len(cluster.neighbours))
        self._kept: list[Samples] | None = [] if remember and reader.read_type == "memory" else None
        self._first: tuple[Keys, Share] | None = None

    def epoch(self, number: int) -> Epoch:
        """Evict the dataset if that is asked for, and return an epoch that is ready to start."""
        cluster, keys = self._cluster, Keys.of(self._workload, number, self.random_seed or 0)
        self._index.begin_epoch()
        if self._first and self._kept is not None:
            share = self._first[1]
            produce = partial(Stages.replay, samples=self._reordered(self._kept, self._first[0], keys))
        else:
            share = Share(self._index, self._workload, keys, cluster.rank, cluster.size)
            produce = partial(Stages.read, keep=None if self._kept is None else self._kept.append)
            self._first = keys, share
            if self._workload.reader.cache == "evict":
                self._evict()
        return Epoch(self._index, self._workload, share, self.sizing, self._pool, produce)

    def _evict(self) -> None:
        """Each host has its own page cache, so the ranks of each share out all of the files."""
        cluster, paths = self._cluster, self._index.paths
        neighbours = cluster.neighbours
        for first in range(neighbours.index(cluster.rank), len(paths), len(neighbours) * FILES_AT_ONCE):
            end = min(first + len(neighbours) * FILES_AT_ONCE, len(paths))
            self.eviction_failures += paths.evict(np.arange(first, end, len(neighbours)))
            cluster.check()

    def _reordered(self, kept: list[Samples], first: Keys, keys: Keys) -> Samples:
        """Return what this rank read in its first epoch, shuffled again if this epoch's keys differ."""
        buffers: dict[int, Bytes] = {}
        for samples in kept:
            buffers.update(samples.buffers)
        rows = np.concatenate([table(0), *(samples.table for samples in kept)])
        kept[:] = [Samples(rows, buffers)]
        if keys.samples is not None and keys != first:
            rows = rows[permute(np.arange(len(rows)), len(rows), derive(keys.samples, self._cluster.rank))]
        elif keys.files is not None and keys != first:
            rows = rows[np.argsort(permute(rows[:, FILE], len(self._index.paths), keys.files), kind="stable")]
        return Samples(rows, buffers)

    def close(self) -> None:
        self._kept = None
        self._pool.close()
