"""A dataset's epochs, and what outlives one: the buffer pool, and the samples that `read_type=memory` keeps."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dlio._native.buffers import Pool, free_idle_tables
from dlio._native.columns import FILE, Bytes, table
from dlio._native.open_pattern import OpenPattern
from dlio._native.order import permute
from dlio._native.prng import derive
from dlio.cluster import Cluster, load_mpi
from dlio.cluster.groups import draw_readers, split_ranks
from dlio.dataset.discovery import Dataset
from dlio.dataset.order import Sampler, ShuffleSeeds
from dlio.meters.cache_residency import CacheResidency
from dlio.meters.folding import MOST_LISTED
from dlio.pipeline.batch import SampleTable
from dlio.pipeline.delivery import check_delivery, delivers_views
from dlio.pipeline.epoch import Epoch
from dlio.pipeline.epoch_context import EpochContext, FirstWindow
from dlio.pipeline.first_touch import touch_buffers
from dlio.pipeline.shard_spec import ShardSpec
from dlio.pipeline.sizing import SizingInputs, for_all_accelerators, memory_share, size_pipeline
from dlio.pipeline.stages import Stages
from dlio.pipeline.synthetic import SyntheticBatches
from dlio.storage.backend import Backend
from dlio.storage.engines.pread import Engine
from dlio.storage.metered_file import allow_open_files
from dlio.storage.options import ReadOptions
from dlio.workload.keys import changed
from dlio.workload.keys.reader import OPEN_PATTERN_KEYS
from dlio.workload.loader_settings import LoaderSettings

# Only ranks that read together import the code for that.
if TYPE_CHECKING:
    from dlio.meters.trace import Trace
    from dlio.pipeline.collective_rounds import CollectiveReader
    from dlio.pipeline.range_reader import RangeReader


def collective_groups(settings: LoaderSettings, hosts: Sequence[str]) -> list[list[int]]:
    """Return the groups of ranks; none unless the workload reads collectively. `hosts` has each rank's."""
    if settings.reader.file_access != "collective":
        return []
    return split_ranks(hosts, settings.reader.collective_groups or len(set(hosts)))


def check_host_support(backend: Backend, settings: LoaderSettings, hosts: Sequence[str]) -> None:
    """Refuse settings that need more of the store, of the kernel or of MPI than there is."""
    if settings.reader.data_loader == "synthetic":
        return
    options = ReadOptions.of(for_all_accelerators(settings))
    backend.check_reading(options)
    backend.read_engine_class(options).check(options)
    if 0 < len(collective_groups(settings, hosts)) < len(hosts):
        load_mpi("reader.file_access=collective", threads=True)


def prepare_cache(dataset: Dataset, cluster: Cluster) -> CacheResidency:
    """Evict a dataset from this host's page cache if that is asked for, and measure what is there."""
    reader = for_all_accelerators(dataset.settings).reader
    return dataset.backend.prepare_cache(
        dataset.index.paths,
        dataset.index.file_bytes,
        cluster,
        evicts=reader.cache == "evict",
        threads=reader.read_threads,
        engine_evicts=not reader.use_framework_loader,
    )


class _Order(NamedTuple):
    seeds: ShuffleSeeds
    sampler: Sampler


class Pipeline:
    """Makes a dataset's epochs. Every rank has one, and asks it for the same epochs.

    A `single` pipeline serves one epoch of a `Loader`, so it keeps no samples, measures no cache, and leaves its
    buffers to the next. With a `shard_spec`, a process that cannot call MPI reads that shard, and leaves the page
    cache alone.
    """

    def __init__(
        self, dataset: Dataset, cluster: Cluster, *, single: bool = False, shard_spec: ShardSpec | None = None
    ) -> None:
        self._index = dataset.index
        self._settings = for_all_accelerators(dataset.settings)
        self._cluster = cluster
        self._single = single
        index = self._index
        reader = self._settings.reader
        self._prepares_cache = not shard_spec and (not single or reader.cache == "evict")
        shard_spec = shard_spec or ShardSpec.of(self._settings, cluster)
        self._shard_spec = shard_spec
        self._recipe = dataset.recipe
        self.random_seed = shard_spec.random_seed
        self._pool = Pool()
        self._job_pool = Pool()
        self._first_window = FirstWindow()
        self._kept: list[SampleTable] | None = [] if not single and reader.read_type == "memory" else None
        self._kept_order: _Order | None = None  # of the epoch that read the kept samples

        self.groups = collective_groups(self._settings, cluster.hosts)
        self.readers: list[list[int]] = []  # of each group, in each epoch that read
        self._dataset = dataset
        backend = dataset.backend
        check_host_support(backend, dataset.settings, cluster.hosts)
        allow_open_files(reader.read_threads)
        options = ReadOptions.of(self._settings)
        self._block = backend.direct_block(index.paths[0], options)
        self._start_engine = partial(backend.read_engine, index.paths, options, self._block)
        evicts = reader.cache == "evict" and reader.data_loader != "synthetic"
        self._evict_bytes = backend.evicted_at_open(index.paths, index.file_bytes) if evicts else 0
        self._open_pattern = None
        if changed(self._settings, *OPEN_PATTERN_KEYS) and backend.read_engine_class(options) is Engine:
            self._open_pattern = OpenPattern(
                len(index.paths),
                reader.opens_per_file,
                reader.header_reads,
                reader.leading_reads,
                keeps_open=reader.keep_open,
                streams=reader.access == "stream",
            )
        self._synthetic = SyntheticBatches(index, self._settings) if reader.data_loader == "synthetic" else None
        self.shares_a_file = (
            self._settings.storage.engine == "mpiio"
            and not self.groups
            and len(index.paths) == 1 < cluster.size
            and not (index.stream_compressed or index.by_library)
        )
        in_rounds = self.shares_a_file or 0 < len(self.groups) < cluster.size
        check_delivery(index, self._settings, generated=bool(self._recipe), in_rounds=in_rounds)
        memory = memory_share(shard_spec.ranks_on_host * shard_spec.workers)
        self._communicator = cluster.private_communicator() if in_rounds else None
        memory = min(cluster.gather(memory)) if in_rounds else memory  # for windows of one size on every rank
        shape = SizingInputs.of(index, shard_spec.ranks * shard_spec.workers)
        self.sizing = size_pipeline(backend, self._settings, shape, memory, in_rounds=in_rounds)
        if not single and not self._synthetic and self._settings.train.overlap:
            views = delivers_views(index, self._settings, in_rounds=in_rounds)
            touch_buffers(self._pool, self._settings, shape, self.sizing, files=len(index.paths), delivers_views=views)

    def epoch(self, number: int, trace: "Trace | None" = None) -> Epoch:
        """Evict the dataset if that is asked for, and return an epoch that is ready to start."""
        cluster = self._cluster
        index = self._index
        settings = self._settings
        shard_spec = self._shard_spec._replace(random_seed=self.random_seed)
        seeds = shard_spec.seeds(settings, number)
        residency = CacheResidency()
        join = None
        keep = None
        produce: Callable[[Stages], Awaitable[None]] = self._read
        sampler = self._kept_order.sampler if self._kept_order else shard_spec.sampler(index, settings, number)
        for part in index.key_indexes():
            part.begin_epoch()
        if self._synthetic:
            produce = partial(
                Stages.replay, rows=partial(self._synthetic.rows, sampler), buffers=self._synthetic.buffers
            )
        elif self._kept_order and self._kept is not None:
            rows, buffers = self._reordered(self._kept, self._kept_order.seeds, seeds)
            produce = partial(Stages.replay, rows=lambda start, stop: rows[start:stop], buffers=buffers)
        else:
            keep = None if self._kept is None else self._kept.append
            self._kept_order = None if self._kept is None else _Order(seeds, sampler)
            join = self._joiner(number)
            if self._prepares_cache:
                residency = prepare_cache(self._dataset, cluster)
        if self.shares_a_file:
            from dlio.pipeline.shared_file import wait_until_free

            wait_until_free()
        if self._communicator:
            cluster.sync()  # Either every rank takes part in the rounds, or none does.
        context = EpochContext(
            index=index,
            recipe=self._recipe,
            settings=settings,
            sampler=sampler,
            sizing=self.sizing,
            first_window=self._first_window,
            pool=self._pool,
            job_pool=self._job_pool,
            start_engine=self._start_engine,
            block=self._block,
            residency=residency,
            reads=produce == self._read,
            keep=keep,
            join=join,
            trace=trace,
            # A rank that reads for others cannot tell them of damage.
            damaged_groups={} if settings.reader.on_error == "skip" and not join else None,
        )
        return Epoch(context, produce)

    async def _read(self, stages: Stages) -> None:
        engine = stages.engine
        if self._evict_bytes:
            engine.evict_at_open(self._evict_bytes)
        if self._open_pattern:
            engine.follow(self._open_pattern)
        await stages.read()
        engine.check_open(None)

    def _joiner(self, number: int) -> Callable[["RangeReader"], "CollectiveReader"] | None:
        """Return how this rank takes part in an epoch's rounds."""
        settings = self._settings
        communicator = self._communicator
        pool = self._pool
        rank = self._cluster.rank
        if self.shares_a_file:
            from dlio.pipeline.shared_file import SharedFile

            return lambda range_reader: SharedFile(communicator, range_reader, settings, pool)
        if not self.groups:
            return None
        from dlio.pipeline.collective import Aggregator, AggregatorClient

        readers = draw_readers(self.groups, settings.train.seed, number)
        if len(self.readers) < MOST_LISTED:
            self.readers.append(readers)
        group, reader = next(pair for pair in zip(self.groups, readers, strict=True) if rank in pair[0])
        if len(group) == 1:
            return None
        if rank != reader:
            return lambda range_reader: AggregatorClient(communicator, range_reader, reader)
        return lambda range_reader: Aggregator(
            communicator, range_reader, rank, group, settings, pool, self._index.stream_compressed
        )

    def _reordered(self, kept: list[SampleTable], first: ShuffleSeeds, seeds: ShuffleSeeds) -> SampleTable:
        """Return what this rank read in its first epoch, shuffled again if this epoch's seeds differ."""
        buffers: dict[int, Bytes] = {}
        for samples in kept:
            buffers.update(samples.buffers)
        rows = np.concatenate([samples.table for samples in kept] or [table(0)])
        kept[:] = [SampleTable(rows, buffers)]
        if seeds.samples is not None and seeds != first:
            rows = rows[permute(np.arange(len(rows)), len(rows), derive(seeds.samples, self._cluster.rank))]
        elif seeds.files is not None and seeds != first:
            rows = rows[np.argsort(permute(rows[:, FILE], len(self._index.paths), seeds.files), kind="stable")]
        return SampleTable(rows, buffers)

    def close(self) -> None:
        self._kept = None
        if self._open_pattern:
            self._open_pattern.close()
        self._pool.close(leave_spare=self._single)
        self._job_pool.close(leave_spare=self._single)
        free_idle_tables(leave_spare=self._single)
        if self._communicator:
            self._communicator.Free()
