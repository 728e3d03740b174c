"""The phase that makes a job's files, and repeats its calls on them."""

from collections.abc import Sequence
from contextlib import closing
from time import perf_counter

from dlio.meters.cache_residency import CacheResidency
from dlio.meters.mounts import is_remote
from dlio.meters.network import NetworkCount, counting_network
from dlio.meters.replay import ReplayStats
from dlio.phases.base import Phase, RunContext
from dlio.phases.replay.checks import allow_open_files, check_folder, check_memory, check_ranks, load_script
from dlio.phases.replay.folder import earlier_folders, flush_writes, make_files, own_folder
from dlio.phases.replay.player import Player
from dlio.phases.replay.script import Script
from dlio.results.models.run import RunResult
from dlio.results.replay import ReplaySetup, replay_section, replay_warnings
from dlio.results.verdict.replay import judge_replay
from dlio.storage import open_backend
from dlio.units import named


class ReplayPhase(Phase[ReplayStats | None]):
    """Only a run that asks for this phase makes one."""

    _script: Script

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._setup: ReplaySetup | None = None
        self._player: Player | None = None
        self._residency = CacheResidency()
        self._network = NetworkCount()
        self._flush_seconds = 0.0

    def check(self) -> None:
        run = self.run
        cluster = run.cluster
        self._script = cluster.first(lambda: load_script(run.workload))  # Only rank 0 need see the trace.
        check_ranks(self._script, cluster.size)
        cluster.first(lambda: check_folder(run.workload, self._script))
        check_memory(self._script, cluster.size, cluster.neighbours)
        allow_open_files(self._script, cluster.rank, cluster.size)
        run.warnings += self._script.warnings
        if earlier := cluster.first(lambda: earlier_folders(run.workload.replay.folder)):
            run.warnings.append(f"Other replays have files here, which this one leaves alone: {named(earlier)}.")

    def work(self) -> None:
        run = self.run
        cluster = run.cluster
        keys = run.workload.replay
        script = self._script
        with (
            closing(open_backend(keys.folder, run.workload.storage)) as backend,
            own_folder(backend, script, cluster, run.progress, keep=keys.keep_files) as folder,
        ):
            began = perf_counter()
            self._residency = make_files(backend, folder, script, run.workload.train.seed, cluster, run.progress)
            self._setup = ReplaySetup(
                job=script.describe(),
                folder=folder,
                file_system=backend.kind(folder),
                make_seconds=perf_counter() - began,
                speed=keys.speed,
            )
            self._player = Player(run, script, folder)
            mount = backend.mount(folder)
            remote = mount if mount and is_remote(mount.kind) else None
            with counting_network(remote, cluster, ranks_talk=len(set(cluster.hosts)) > 1) as self._network:
                self._player.play()
            if self._setup.job.bytes_written:
                self._flush_seconds = flush_writes(backend, folder, cluster)

    def stats(self) -> ReplayStats | None:
        if stats := self._player.stats() if self._player else None:
            stats.residency = self._residency
            stats.network = self._network
            stats.flush_seconds = self._flush_seconds
        return stats

    def report(self, result: RunResult, ranks: Sequence[ReplayStats | None] | None) -> None:
        began = [rank for rank in ranks or () if rank]
        if not self._setup or len(began) < result.ranks:
            return
        result.replay = replay_section(self._setup, began, self.run.cluster.hosts, is_whole=result.status == "ok")
        result.warnings += replay_warnings(result.replay, began, evicts=self.run.workload.replay.cache == "evict")
        if result.status == "ok":
            result.verdict.add(judge_replay(result.replay))
