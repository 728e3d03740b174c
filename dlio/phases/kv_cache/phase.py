"""The phase that serves requests from a KV cache. Each rank stands for a server with a cache of its own."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from dlio.errors import DlioError, NoRoomError, UsageError
from dlio.meters.kv_cache import KvStats
from dlio.meters.mounts import is_remote
from dlio.meters.network import counting_network
from dlio.meters.stats import device_bytes_read, peak_rss_bytes
from dlio.phases.base import Phase, RunContext
from dlio.phases.kv_cache.cache import NO_LIMIT
from dlio.phases.kv_cache.demand import Demand, demand_of
from dlio.phases.kv_cache.folder import BlockFolder, remove_leftovers
from dlio.phases.kv_cache.options import transfer_options
from dlio.phases.kv_cache.planning import check_space, planned_cache
from dlio.phases.kv_cache.serving import Room, Serving
from dlio.phases.kv_cache.transfers import TransferOptions
from dlio.resources import usable_memory_bytes
from dlio.results.kv_cache import kv_cache_section, kv_cache_warnings
from dlio.results.models.kv_cache import PlannedKvCache
from dlio.results.models.run import RunResult
from dlio.results.verdict.kv_cache import judge_kv_cache
from dlio.storage import open_backend
from dlio.units import format_bytes, plural
from dlio.workload.keys import completed
from dlio.workload.keys.storage import scheme_of

_HASTY_SECONDS = 2
_USABLE_SHARE = 0.95  # of the free space, for a cache with no capacity


class KvCachePhase(Phase[KvStats | None]):
    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._backend = open_backend(run.workload.kv_cache.folder, run.workload.storage)
        self._demand: Demand | None = None
        self._stats: KvStats | None = None

    def _demand_and_plan(self) -> tuple[Demand, PlannedKvCache]:
        run = self.run
        demand = demand_of(run.workload, run.cluster.size, run.cluster.check)
        return demand, planned_cache(run.workload, demand, self._backend)

    def _ranks_sharing_space(self, demand: Demand) -> int:
        cluster = self.run.cluster
        if is_remote(self._backend.kind(self._backend.place)):
            return demand.serving_ranks
        return max(1, sum(rank < demand.serving_ranks for rank in cluster.neighbours))

    def _check_memory(self, planned: PlannedKvCache) -> None:
        ranks = len(self.run.cluster.neighbours)
        if (needed := ranks * planned.memory_bytes_per_rank) > usable_memory_bytes():
            raise NoRoomError(
                f"the memory tiers and buffers of {plural(ranks, 'rank')} need {format_bytes(needed)}, and this host "
                f"has {format_bytes(usable_memory_bytes())}. Lower kv_cache.memory_bytes or reader.transfer_size."
            )

    def _insists_on_direct(self) -> bool:
        workload = self.run.workload
        return workload.reader.odirect if workload.kv_cache.odirect is None else workload.kv_cache.odirect

    def check(self) -> None:
        run = self.run
        backend = self._backend
        demand, planned = run.cluster.first(self._demand_and_plan)
        self._demand = demand
        run.warnings += demand.warnings
        reading = transfer_options(run.workload, demand, backend, direct=self._insists_on_direct()).reading
        backend.check_reading(reading)
        backend.read_engine_class(reading).check(reading)
        backend.check_writable(backend.place, "kv_cache.folder")
        if run.cluster.rank == 0 or (run.cluster.is_host_leader and not backend.same_on_every_host):
            remove_leftovers(backend, run.cluster, run.progress)  # They may take the very space that is needed.
        run.cluster.sync()
        refusal = None
        try:
            self._check_memory(planned)
            check_space(backend, planned, self._ranks_sharing_space(demand) / demand.serving_ranks)
        except NoRoomError as error:
            refusal = str(error)
        if refusal := next(filter(None, run.cluster.gather(refusal)), None):  # `dlio capacity` goes on after this.
            raise NoRoomError(refusal)

    def _room(self, demand: Demand) -> Room:
        keys = demand.keys
        if keys.capacity_bytes:
            return Room(keys.capacity_bytes // demand.serving_ranks, NO_LIMIT)
        if not (free_bytes := self._backend.free_bytes(keys.folder)):
            return Room(NO_LIMIT, NO_LIMIT)
        usable_bytes = max(int(_USABLE_SHARE * free_bytes) // self._ranks_sharing_space(demand), demand.block_bytes)
        return Room(usable_bytes if keys.pattern == "mlperf" else NO_LIMIT, usable_bytes)

    def _options(self, demand: Demand, folder: BlockFolder) -> TransferOptions:
        """Settle whether to use O_DIRECT, which can be tried only once the folder has a file."""
        workload = self.run.workload
        keys = demand.keys
        insists = self._insists_on_direct()
        if insists or (keys.odirect is None and keys.pattern == "blocks" and workload.reader.cache == "evict"):
            options = transfer_options(workload, demand, self._backend, direct=True)
            try:
                probing = replace(options.reading, transfer_size=options.piece_bytes, section="reader")
                if block := self._backend.direct_block(folder.lock_path, probing):
                    return replace(options, direct_block=block, piece_bytes=options.piece_bytes & -block)
            except UsageError:
                if insists:
                    raise
        return transfer_options(workload, demand, self._backend, direct=False)

    def _tidy_up(self, folder: BlockFolder, stats: KvStats, check: Callable[[], None]) -> None:
        run = self.run
        if run.workload.kv_cache.keep_files:
            folder.keep()
            return
        blocks = max(stats.blocks_written - stats.blocks_evicted, 1)
        with run.progress.task("Removing the blocks", blocks, "blocks") as show:

            def tick(removed: int) -> None:
                check()
                show(removed)

            try:
                folder.remove(run.cluster, tick)
            except BaseException:
                run.warnings.append(f"Blocks may be left in {folder.path}. The next run in that folder removes them.")
                raise

    def _tidy_up_in_haste(self, folder: BlockFolder, stats: KvStats) -> None:
        """After a failure, a rank that goes on for long is taken to be stuck, and the figures so far would be lost."""
        deadline = time.monotonic() + _HASTY_SECONDS

        def check() -> None:
            if time.monotonic() > deadline:
                raise DlioError("there is no time left")

        with suppress(DlioError):  # The first failure is the one to raise.
            self._tidy_up(folder, stats, check)

    @contextmanager
    def _own_folder(self, stats: KvStats) -> Iterator[BlockFolder]:
        folder = BlockFolder(self._backend)
        try:
            folder.create()
            yield folder
        except BaseException:
            self._tidy_up_in_haste(folder, stats)
            raise
        self._tidy_up(folder, stats, self.run.cluster.check)

    def _warm_up(self, serving: Serving, users: int) -> None:
        with self.run.progress.task("Writing the users' histories", users, "users") as show:

            def tick() -> None:
                self.run.cluster.check()
                show(serving.warmed_users)

            serving.warm_up(tick)

    def _serve(self, serving: Serving, demand: Demand, stats: KvStats) -> None:
        run = self.run
        cluster = run.cluster
        trace = run.trace()
        mount = self._backend.mount(self._backend.place)
        duration = demand.keys.duration
        total = round(duration) if duration else len(demand.trace_requests(cluster.rank))
        with (
            run.progress.task("Serving", max(total, 1), "seconds" if duration else "requests") as show,
            counting_network(mount if mount and is_remote(mount.kind) else None, cluster) as stats.network,
        ):

            def tick() -> None:
                cluster.check()
                show(int(stats.seconds) if duration else stats.requests)

            run.timer.start()
            self._stats = stats
            before = device_bytes_read()
            serving.serve(stats, trace, run.timer, run.tally, tick)
            after = device_bytes_read()
            stats.device_bytes_read = None if before is None or after is None else after - before
            cluster.sync()  # No rank removes its blocks while another is still being timed.

    def work(self) -> None:
        run = self.run
        demand = self._demand
        assert demand
        keys = demand.keys
        run.resolved = completed(run.resolved, {"kv_cache": keys})
        room = self._room(demand)
        run.cluster.sync()  # Each rank has now seen the same free space.
        stats = KvStats(host=run.cluster.hosts[run.cluster.rank])
        if room.capacity_bytes < NO_LIMIT and run.cluster.rank < demand.serving_ranks:
            stats.capacity_bytes = room.capacity_bytes
        with closing(self._backend), self._own_folder(stats) as folder:
            options = self._options(demand, folder)
            if options.direct_block:
                stats.page_cache = "bypassed"
            elif not scheme_of(keys.folder):
                stats.page_cache = "evicted" if options.writing.drop_behind else "kept"
            with closing(Serving(demand, folder, options, room, run.workload.train.seed, run.cluster)) as serving:
                if keys.warm_start and keys.pattern == "blocks" and not keys.trace:
                    self._warm_up(serving, -(-(keys.users or 1) // demand.serving_ranks))
                self._serve(serving, demand, stats)

    def stats(self) -> KvStats | None:
        if self._stats:
            self._stats.peak_rss_bytes = peak_rss_bytes()
        return self._stats

    def report(self, result: RunResult, ranks: Sequence[KvStats | None] | None) -> None:
        measured = [stats for stats in ranks or () if stats]
        if not measured or not self._demand:
            return
        keys = self._demand.keys
        result.kv_cache = kv_cache_section(keys, measured, self._backend.kind(keys.folder))
        if result.status == "ok":
            result.warnings += kv_cache_warnings(keys, self.run.workload.storage, result.kv_cache)
            result.verdict.add(judge_kv_cache(keys, result.kv_cache))
