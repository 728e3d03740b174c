"""Names a rank's shard of the samples, or a worker's slice of it, for a process that may not call MPI."""

import os
from typing import NamedTuple

from dlio._native.prng import derive
from dlio.cluster import Cluster
from dlio.dataset.order import Sampler, ShuffleSeeds
from dlio.formats.base import Index
from dlio.workload.loader_settings import LoaderSettings


class ShardSpec(NamedTuple):
    """All that a process must know of the others to find its own samples."""

    rank: int
    ranks: int
    ranks_on_host: int
    random_seed: int | None  # It seeds the shuffles that are `random`.
    worker: int = 0  # The number of this process among those that divide the rank's shard.
    workers: int = 1

    @classmethod
    def of(cls, settings: LoaderSettings, cluster: Cluster) -> "ShardSpec":
        """Return this rank's shard. Every rank calls this."""
        draws = "random" in (settings.reader.file_shuffle, settings.reader.sample_shuffle)
        random_seed = cluster.first(lambda: int.from_bytes(os.urandom(6))) if draws else None
        return cls(cluster.rank, cluster.size, len(cluster.neighbours), random_seed)

    def seeds(self, settings: LoaderSettings, epoch: int) -> ShuffleSeeds:
        return ShuffleSeeds.of(settings, epoch, self.random_seed or 0)

    def sampler(self, index: Index, settings: LoaderSettings, epoch: int) -> Sampler:
        seeds = self.seeds(settings, epoch)
        if self.workers == 1:
            return Sampler(index, settings, seeds, self.rank, self.ranks)
        return _WorkerSampler(index, settings, seeds, self)


class _WorkerSampler(Sampler):
    """A slice of a rank's shard in whole batches, so that neither its samples nor its batches vary with the workers."""

    def __init__(self, index: Index, settings: LoaderSettings, seeds: ShuffleSeeds, shard_spec: ShardSpec) -> None:
        super().__init__(index, settings, seeds, shard_spec.rank, shard_spec.ranks)
        batch = settings.reader.batch_size
        batches = -(-self.size // batch)
        start = min(batches * shard_spec.worker // shard_spec.workers * batch, self.size)
        stop = min(batches * (shard_spec.worker + 1) // shard_spec.workers * batch, self.size)
        self._first += start
        self.dealt = (self.dealt if shard_spec.worker == shard_spec.workers - 1 else stop) - start
        self.size = stop - start
        self.shuffle_key = None if self.shuffle_key is None else derive(self.shuffle_key, shard_spec.worker)
