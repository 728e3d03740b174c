"""Writes a generated model. Its index is written last, so a model that has one is whole."""

import json
import mmap
import os
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

from dlio._native import prng
from dlio._native.buffers import Pool
from dlio.cluster import Cluster
from dlio.errors import UsageError
from dlio.meters.progress import Progress
from dlio.phases.checkpoint.heartbeat import Heartbeat
from dlio.phases.checkpoint.payload import BLOCK_BYTES, Payload
from dlio.phases.model_load.architecture import CONFIG, INDEX, VERSION, GeneratedModel, Shard
from dlio.phases.model_load.folder import LOCK, FolderState, ModelFolder
from dlio.resources import usable_cores
from dlio.storage.engines.writing import Target
from dlio.storage.lock import Lock, LockedError
from dlio.storage.options import WriteOptions
from dlio.storage.processes import process_in
from dlio.storage.sink import Sink

if TYPE_CHECKING:
    from dlio.meters.trace import Trace


def check_room(folder: ModelFolder, model: GeneratedModel, state: FolderState) -> None:
    """Refuse a folder that the model cannot be written to."""
    backend = folder.backend
    backend.check_writable(folder.place, "model_load.folder")
    reclaimed = backend.allocated_bytes(state.stale)
    backend.check_space(folder.place, "the generated model", model.size, len(model.shards) + 2, reclaimed)


def _fill(model: GeneratedModel, shard: Shard, sink: Sink) -> None:
    payload = Payload(prng.derive(model.seed, "model"), shard.name, randomized=True)
    buffer = Pool().take(BLOCK_BYTES, mmap.PAGESIZE)
    sink.write(shard.header)
    for offset in range(0, shard.data_bytes, BLOCK_BYTES):
        piece = buffer[: shard.data_bytes - offset]
        payload.fill(piece, offset)
        sink.write(piece)


class Generation:
    """One rank's part in writing a model. Every rank makes one, and calls `run`.

    The folder may be one that all hosts share, or a different one on each. The rank that gets a folder's lock leads
    there, and the ranks that then read its note divide that folder's shards among them.
    """

    def __init__(self, folder: ModelFolder, model: GeneratedModel, cluster: Cluster, bandwidth_limit: float) -> None:
        self._folder = folder
        self._backend = folder.backend
        self._model = model
        self._cluster = cluster
        self._options = WriteOptions(bandwidth_limit=bandwidth_limit, fsync=True, write_behind=True, drop_behind=True)
        self._token = cluster.first(lambda: os.urandom(8).hex())
        self._was_unfinished = False

    def _take(self, lock: Lock) -> str | None:
        """Try to lead. Return None if that worked, or else the lock's advice."""
        self._backend.make_folder(self._folder.place)
        try:
            self._was_unfinished = lock.take_over() is not None
            lock.hold(json.dumps({"version": VERSION, "run": self._token, "leader": self._cluster.rank}))
        except LockedError as error:
            return str(error)
        return None

    def _leader(self) -> int | None:
        """Return the rank that holds the lock of the folder that this rank sees, if it is one of this run's."""
        note = process_in(self._backend.get(self._folder.path(LOCK)) or b"")
        leader = note.get("leader")
        return leader if note.get("run") == self._token and isinstance(leader, int) else None

    def _clear(self) -> None:
        """The folder is looked at again under the lock, since another run may have changed it."""
        folder = self._folder
        state = folder.survey(self._model)
        if not state.generates:
            raise UsageError(f"another run has just filled {folder.place}. Run again to load that model.")
        if reader := folder.leases().reader():
            raise UsageError(
                f"cannot replace the model in {folder.place}: {reader}. Wait, or choose another model_load.folder."
            )
        self._backend.delete(state.stale[:1])
        self._backend.delete(state.stale[1:])
        self._backend.abandon_uploads(folder.path(shard.name) for shard in self._model.shards)

    def _write(self, shards: list[Shard], progress: Progress, trace: "Trace | None") -> None:
        cluster = self._cluster
        title = "Generating the model" + " (rank 0's share)" * (cluster.size > 1)
        with (
            closing(self._backend.write_engine(self._options, trace)) as engine,
            progress.task(title, max(1, sum(shard.size for shard in shards)), "bytes") as show,
        ):
            heartbeat = Heartbeat(cluster, cluster.check, show)
            waiting = iter(shards)

            def write_shards(_thread: int) -> None:
                for shard in waiting:
                    target = Target.of(self._folder.path(shard.name))
                    engine.write_file(target, shard.size, partial(_fill, self._model, shard), heartbeat.moved)

            threads = min(len(shards), usable_cores(len(cluster.neighbours)))
            with heartbeat.doing(f"writing the model in {self._folder.place}"):
                heartbeat.in_threads("write", write_shards, threads, engine.stop)

    def run(self, *, needed_here: bool, progress: Progress, trace: "Trace | None") -> None:
        """`needed_here` is true on one rank of each host whose folder lacks the model, or on one for a bucket."""
        cluster = self._cluster
        folder = self._folder
        lock = self._backend.lock(folder.path(LOCK))
        with ExitStack() as stack:
            stack.callback(lock.release)
            with cluster.watchdog.doing(f"preparing {folder.place}"):
                advice = self._take(lock) if needed_here else ""
            cluster.sync()
            with cluster.watchdog.doing(f"preparing {folder.place}"):
                leader = self._leader()
                if needed_here and leader is None:
                    raise UsageError(f"another run is generating a model in {folder.place}. {advice or 'Wait for it.'}")
                if leader == cluster.rank:
                    try:
                        self._clear()
                    except UsageError:  # Nothing has been touched, so no later run must take the model for unfinished.
                        if not self._was_unfinished:
                            lock.remove()
                        raise
            writers = [rank for rank, other in enumerate(cluster.gather(leader)) if other == leader]
            if leader is not None:
                self._write(self._model.shards[writers.index(cluster.rank) :: len(writers)], progress, trace)
            cluster.sync()
            if leader == cluster.rank:
                with cluster.watchdog.doing(f"completing {folder.place}"):
                    self._backend.put(folder.path(CONFIG), self._model.config())
                    self._backend.put(folder.path(INDEX), self._model.index())
                    lock.remove()
            cluster.sync()
