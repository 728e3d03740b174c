"""The phase that serves requests from a KV cache. Each rank stands for a server with a cache of its own."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from dlio.errors import DlioError, NoRoomError
from dlio.meters.kv_cache import KvStats
from dlio.meters.mounts import is_remote
from dlio.meters.network import counting_network
from dlio.meters.stats import device_bytes_read, peak_rss_bytes
from dlio.phases.base import Phase, RunContext
from dlio.phases.kv_cache.cache import NO_LIMIT
from dlio.phases.kv_cache.demand import Demand, demand_of
from dlio.phases.kv_cache.folder import BlockFolder, remove_leftovers
from dlio.phases.kv_cache.limits import check_memory, check_space, limits_of, ranks_sharing_space
from dlio.phases.kv_cache.options import insists_on_direct, settled_options, transfer_options
from dlio.phases.kv_cache.planning import planned_cache
from dlio.phases.kv_cache.serving import Serving
from dlio.resources import usable_memory_bytes
from dlio.results.kv_cache import kv_cache_section, kv_cache_warnings
from dlio.results.models.kv_cache import PlannedKvCache
from dlio.results.models.run import RunResult
from dlio.results.verdict.kv_cache import judge_kv_cache
from dlio.storage import open_backend
from dlio.workload.keys import completed
from dlio.workload.keys.storage import scheme_of

_HASTY_SECONDS = 2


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

    def check(self) -> None:
        run = self.run
        backend = self._backend
        demand, planned = run.cluster.first(self._demand_and_plan)
        self._demand = demand
        run.warnings += demand.warnings
        reading = transfer_options(run.workload, demand, backend, direct=insists_on_direct(run.workload)).reading
        backend.check_reading(reading)
        backend.read_engine_class(reading).check(reading)
        backend.check_writable(backend.place, "kv_cache.folder")
        if run.cluster.rank == 0 or (run.cluster.is_host_leader and not backend.same_on_every_host):
            remove_leftovers(backend, run.cluster, run.progress)  # They may take the very space that is needed.
        run.cluster.sync()
        refusal = None
        try:
            check_memory(planned, len(run.cluster.neighbours), usable_memory_bytes())
            check_space(
                backend, demand, planned, ranks_sharing_space(demand, backend, run.cluster) / demand.serving_ranks
            )
        except NoRoomError as error:
            refusal = str(error)
        # Every rank raises any rank's refusal, since `dlio capacity` catches it and goes on with fewer users.
        if refusal := next(filter(None, run.cluster.gather(refusal)), None):
            raise NoRoomError(refusal)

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
        limits = limits_of(demand, self._backend, run.cluster)
        run.cluster.sync()  # Each rank has now seen the same free space.
        stats = KvStats(host=run.cluster.hosts[run.cluster.rank])
        if limits.capacity_bytes < NO_LIMIT and run.cluster.rank < demand.serving_ranks:
            stats.capacity_bytes = limits.capacity_bytes
        with closing(self._backend), self._own_folder(stats) as folder:
            options = settled_options(run.workload, demand, folder)
            if options.direct_block:
                stats.page_cache = "bypassed"
            elif not scheme_of(keys.folder):
                stats.page_cache = "evicted" if options.writing.drop_behind else "kept"
            with closing(Serving(demand, folder, options, limits, run.workload.train.seed, run.cluster)) as serving:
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
            storage = self.run.workload.storage
            result.warnings += kv_cache_warnings(keys, storage, result.kv_cache)
            result.verdict.add(judge_kv_cache(keys, result.kv_cache, storage, self._demand.serving_ranks))
