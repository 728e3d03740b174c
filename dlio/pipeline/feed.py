"""A dataset's epochs, and what outlives one: the buffer pool, and the samples that `read_type=memory` keeps."""

import os
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from dlio._native.buffers import Pool
from dlio._native.columns import FILE, Bytes, table
from dlio._native.order import permute
from dlio._native.seeded import derive
from dlio.cluster import Cluster, load_mpi
from dlio.cluster.files import load_mpi_io
from dlio.cluster.groups import draw_readers, split_ranks
from dlio.dataset.discovery import Dataset
from dlio.dataset.manifest import FILES_AT_ONCE
from dlio.dataset.order import Keys, Share
from dlio.pipeline.batch import Samples
from dlio.pipeline.collective import Member, Server
from dlio.pipeline.epoch import Epoch
from dlio.pipeline.rounds import Rounds
from dlio.pipeline.shared_file import SharedFile
from dlio.pipeline.sizing import Shape, for_all_accelerators, memory_share, size_pipeline
from dlio.pipeline.stages import Setting, Stages
from dlio.pipeline.supply import Supply
from dlio.workload import Workload


def collective_groups(workload: Workload, hosts: Sequence[str]) -> list[list[int]]:
    """Return the groups of ranks; none unless the workload reads collectively. `hosts` has each rank's."""
    if workload.reader.file_access != "collective":
        return []
    return split_ranks(hosts, workload.reader.collective_groups or len(set(hosts)))


def check_mpi(workload: Workload, hosts: Sequence[str]) -> None:
    """Refuse a workload that needs more of MPI than there is."""
    if workload.storage.engine == "mpiio":
        load_mpi_io()
    if 0 < len(collective_groups(workload, hosts)) < len(hosts):
        load_mpi("reader.file_access=collective", threads=True)


class Feed:
    """Every rank makes one, and asks it for the same epochs. `remember` is False where there will be only one."""

    def __init__(self, dataset: Dataset, cluster: Cluster, *, remember: bool = True) -> None:
        self._index, self._workload, self._cluster = dataset.index, for_all_accelerators(dataset.workload), cluster
        index, reader = self._index, self._workload.reader
        self.random_seed = None
        if "random" in (reader.file_shuffle, reader.sample_shuffle):
            self.random_seed = cluster.first(lambda: int.from_bytes(os.urandom(6)))
        self.eviction_failures = 0
        self._pool = Pool()
        self._kept: list[Samples] | None = [] if remember and reader.read_type == "memory" else None
        self._first: tuple[Keys, Share] | None = None

        self.groups = collective_groups(self._workload, cluster.hosts)
        self.readers: list[list[int]] = []  # of each group, in each epoch that read
        check_mpi(self._workload, cluster.hosts)
        self.shares_a_file = (
            self._workload.storage.engine == "mpiio"
            and not self.groups
            and len(index.paths) == 1 < cluster.size
            and not (index.solid or index.by_library)
        )
        in_rounds = self.shares_a_file or 0 < len(self.groups) < cluster.size
        memory = memory_share(len(cluster.neighbours))
        self._communicator = cluster.private_communicator() if in_rounds else None
        memory = min(cluster.gather(memory)) if in_rounds else memory  # for windows of one size on every rank
        self.sizing = size_pipeline(self._workload, Shape.of(index, cluster.size), memory, in_rounds=in_rounds)

    def epoch(self, number: int) -> Epoch:
        """Evict the dataset if that is asked for, and return an epoch that is ready to start."""
        cluster, keys = self._cluster, Keys.of(self._workload, number, self.random_seed or 0)
        self._index.begin_epoch()
        if self._first and self._kept is not None:
            share, join = self._first[1], None
            produce = partial(Stages.replay, samples=self._reordered(self._kept, self._first[0], keys))
        else:
            share, join = Share(self._index, self._workload, keys, cluster.rank, cluster.size), self._joiner(number)
            produce = partial(Stages.read, keep=None if self._kept is None else self._kept.append)
            self._first = keys, share
            if self._workload.reader.cache == "evict":
                self._evict()
        if self._communicator:
            cluster.sync()  # either every rank takes part in the rounds, or none does
        return Epoch(Setting(self._index, self._workload, share, self.sizing, self._pool, join), produce)

    def _joiner(self, number: int) -> Callable[[Supply], Rounds] | None:
        """Return how this rank takes part in an epoch's rounds."""
        workload, communicator, pool, rank = self._workload, self._communicator, self._pool, self._cluster.rank
        if self.shares_a_file:
            return lambda supply: SharedFile(communicator, supply, workload, pool)
        if not self.groups:
            return None
        self.readers.append(draw_readers(self.groups, workload.train.seed, number))
        group, reader = next(pair for pair in zip(self.groups, self.readers[-1], strict=True) if rank in pair[0])
        if len(group) == 1:
            return None
        if rank != reader:
            return lambda supply: Member(communicator, supply, reader)
        return lambda supply: Server(communicator, supply, rank, group, workload, pool, self._index.solid)

    def _evict(self) -> None:
        """Each host has its own page cache, so the ranks of each share out all of the files."""
        cluster, paths = self._cluster, self._index.paths
        neighbours = cluster.neighbours
        for first in range(neighbours.index(cluster.rank), len(paths), len(neighbours) * FILES_AT_ONCE):
            end = min(first + len(neighbours) * FILES_AT_ONCE, len(paths))
            with cluster.watchdog.doing(f"evicting the files from {paths[first]} on"):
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
        if self._communicator:
            self._communicator.Free()
