"""One rank's timed loads: it empties the page cache, starts with the other ranks, and counts what moved."""

import concurrent.futures
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

import numpy as np

from dlio._native.paths import ListedPaths
from dlio.futures import OwnedLoop
from dlio.meters.cache_residency import CacheResidency
from dlio.meters.contention import CoreUse
from dlio.meters.model_load import LoadStats
from dlio.meters.mounts import is_remote
from dlio.meters.network import counting_network
from dlio.meters.progress import Progress
from dlio.meters.stats import device_bytes_read, peak_rss_bytes
from dlio.meters.tally import Totals
from dlio.meters.timeline import MOST_INTERVALS, SILENT_SECONDS
from dlio.phases.base import RunContext
from dlio.phases.model_load.destination import Destination
from dlio.phases.model_load.discovery import StoredModel
from dlio.phases.model_load.patterns import PATTERNS, Pattern
from dlio.phases.model_load.slices import Partition
from dlio.resources import core_quota
from dlio.storage.backend import Backend
from dlio.storage.engines.pread import Engine, calls_under_way
from dlio.threads import STUCK_SECONDS, ThreadPool

_EVICTING_THREADS = 8
_SLOW_CALL_SECONDS = 5
_SLOW_FILE_SECONDS = 60  # One request of `eager` is gigabytes.

# Runs a coroutine on the pattern's event loop, and meanwhile calls its second argument now and then.
Perform = Callable[[Callable[[], Awaitable[None]], Callable[[], None]], None]


@contextmanager
def _event_loop_for(pattern: Pattern) -> Iterator[Perform]:
    """The loop has a thread of its own, so that the main thread stays free for MPI, and to end a read that hangs."""
    loop = OwnedLoop()
    pool = ThreadPool(1, "load")

    def on_loop(work: Callable[[], Awaitable[None]]) -> None:
        loop.run_until_complete(work())

    try:
        yield lambda work, tick: pool.for_each(on_loop, [work], tick, pattern.stop)
    finally:
        concurrent.futures.wait([pool.submit(on_loop, pattern.close)], 2 * STUCK_SECONDS)
        if pool.close():
            loop.close()


def _bytes_read(engine: Engine) -> int:
    return sum(meter.bytes_read for meter in list(engine.meters))


class Loader:
    """Every rank makes one, and makes the same calls. The resolved workload has its `model_load` keys filled in."""

    def __init__(self, run: RunContext, backend: Backend, model: StoredModel, destination: Destination) -> None:
        workload = run.resolved
        cluster = run.cluster
        self._workload = workload
        self._timer = run.timer
        self._tally = run.tally
        self._backend = backend
        self._model = model
        self._partition = Partition(model, workload.model.parallelism)
        self._destination = destination
        self._cluster = cluster
        self._trace = run.trace()
        self.stats = LoadStats(
            cores=frozenset(os.sched_getaffinity(0)),
            core_quota=core_quota(),
            counts_device=device_bytes_read() is not None,
            weight_bytes=self._partition.weight_bytes([cluster.rank]),
            host_bytes=self._partition.weight_bytes(cluster.neighbours) if cluster.is_host_leader else 0,
        )

    def _prepare_cache(self) -> CacheResidency:
        keys = self._workload.model_load
        return self._backend.prepare_cache(
            ListedPaths(self._model.paths),
            np.array(self._model.sizes),
            self._cluster,
            evicts=keys.cache == "evict" and not keys.odirect,
            threads=_EVICTING_THREADS,
            engine_evicts=False,
        )

    def _run(self, pattern: Pattern, perform: Perform, show: Callable[[int], None]) -> LoadStats:
        """Run a pattern that is open. Return its times and its progress."""
        load = LoadStats(progress=[(0.0, 0)])
        interval = 0.0
        ticked = 0.0

        def tick() -> None:
            nonlocal interval, ticked
            self._cluster.check()
            now = perf_counter() - began
            if now - ticked > SILENT_SECONDS:  # Ticks come twenty times a second, so the process did not run.
                load.suspended_seconds += now - ticked
            ticked = now
            if not load.seconds and now - load.progress[-1][0] >= interval:
                load.progress.append((now, _bytes_read(pattern.engines[0])))
                show(pattern.delivered_bytes)
            if len(load.progress) > 2 * MOST_INTERVALS:
                del load.progress[1::2]
                interval = now / MOST_INTERVALS

        async def timed() -> None:
            await pattern.run()
            load.seconds = perf_counter() - began
            load.cpu_seconds = time.process_time() - cpu_before

        cores_before = CoreUse.now()
        device_before = device_bytes_read() or 0
        self._cluster.sync()
        cpu_before = time.process_time()
        began = perf_counter()
        perform(timed, tick)
        load.core_use = CoreUse.now().since(cores_before)
        load.device_bytes_read = (device_bytes_read() or 0) - device_before
        load.progress.append((max(load.seconds, load.progress[-1][0]), _bytes_read(pattern.engines[0])))
        if self._trace:
            self._trace.span("model load", began, began + load.seconds)
        return load

    def load_once(self, progress: Progress) -> None:
        """Load the model on all ranks at once, and add that to `stats`."""
        cluster = self._cluster
        keys = self._workload.model_load
        residency = self._prepare_cache()
        mount = self._backend.mount(self._model.paths[0])
        pattern = PATTERNS[keys.pattern](
            self._workload,
            self._backend,
            self._model,
            self._partition,
            self._destination,
            cluster.rank,
            cluster.neighbours,
        )

        def calls() -> Iterator[tuple[float, Callable[[], str]]]:
            return calls_under_way(pattern.paths, [call for engine in pattern.engines for call in engine.waiting()])

        title = "Loading the model" + " (rank 0's share)" * (cluster.size > 1)
        with (
            _event_loop_for(pattern) as perform,
            progress.task(title, max(1, self.stats.weight_bytes), "bytes") as show,
        ):
            with cluster.watchdog.doing(f"preparing to read {keys.folder}"):
                perform(pattern.open, cluster.check)
            reader, *prefetchers = pattern.engines
            if self._trace:
                for engine in pattern.engines:
                    engine.trace_to(self._trace)
            self._timer.start()
            with (
                self._tally.counting(lambda: Totals.of(reader.meters, metadata_calls=reader.metadata_calls())),
                counting_network(mount if mount and is_remote(mount.kind) else None, cluster) as network,
                cluster.watchdog.watching(calls, _SLOW_FILE_SECONDS if keys.pattern == "eager" else _SLOW_CALL_SECONDS),
            ):
                load = self._run(pattern, perform, show)
        slowest_seconds = cluster.sync(load.seconds)
        load.load_seconds.add(slowest_seconds)
        load.each_seconds = [slowest_seconds]
        for meter in reader.meters:
            load.opens.merge(meter.opens)
            load.reads.merge(meter.reads)
        load.bytes_read = _bytes_read(reader)
        load.prefetched_bytes = sum(map(_bytes_read, prefetchers))
        load.metadata_calls = reader.metadata_calls()
        load.retries = reader.retries
        load.network = network
        load.residency = residency
        self._tally.add(Totals.of(finished_bytes=load.bytes_read, clock_seconds=slowest_seconds))
        self.stats.add(load)
        self.stats.copy_seconds = sum(self._destination.copy_seconds)
        self.stats.peak_rss_bytes = peak_rss_bytes()
