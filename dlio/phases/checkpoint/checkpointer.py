"""One rank's part in a run's checkpoints."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter

from dlio._native import prng
from dlio._native.clock import Waiter
from dlio.errors import DlioError, UsageError
from dlio.meters.checkpoints import TransferStats
from dlio.meters.folding import MOST_LISTED, fold
from dlio.meters.merging import merged_transfers
from dlio.meters.progress import log
from dlio.meters.tally import Totals
from dlio.phases.base import RunContext
from dlio.phases.checkpoint.background import BackgroundWriter
from dlio.phases.checkpoint.dcp_layout import DcpLayout, layout_of
from dlio.phases.checkpoint.heartbeat import Heartbeat
from dlio.phases.checkpoint.leases import check_unread, holding, reader_of
from dlio.phases.checkpoint.record import NO_MODEL, CheckpointRecord
from dlio.phases.checkpoint.restore import find_stored, restore, shift_of, writer_name
from dlio.phases.checkpoint.schedule import name_of
from dlio.phases.checkpoint.serializers import RawSerializer, Serializer
from dlio.phases.checkpoint.store import CheckpointStore
from dlio.phases.checkpoint.torch_serializer import TorchSerializer
from dlio.phases.long_progress import progress_of_rounds
from dlio.storage.publisher import Listing
from dlio.threads import TICK_SECONDS
from dlio.units import format_bytes, format_seconds

_LINE_SECONDS = 10


class Checkpointer:
    """Every rank makes one, and makes the same calls."""

    def __init__(self, run: RunContext) -> None:
        workload = run.workload
        cluster = run.cluster
        stats = run.stats
        trace = run.trace()
        self._timer = run.timer
        self._tally = run.tally
        self._span = trace.span if trace else lambda _name, _began, _ended: None
        self._workload = workload
        self._keys = workload.checkpoint
        self._cluster = cluster
        self._progress = run.progress
        self._stats = stats.checkpointing
        self._layout = layout_of(workload, cluster.size)
        self._stats.bytes_per_checkpoint = self._layout.written_bytes()
        self._stats.whole_ranks = self._layout.whole_ranks
        self._shards = self._layout.shards(cluster.rank)
        self._store = CheckpointStore(workload, trace)
        self._publisher = self._store.publisher
        self._note_place()
        self._writes = workload.workflow.train or bool(self._keys.num_checkpoints_write)
        self._files: dict[str, int] = {}  # of all ranks, which a leader needs, and any rank that restores with dcp
        self._earlier: dict[str, tuple[CheckpointRecord | None, Listing]] = {}  # what a leader found, and may replace
        self._kept: deque[tuple[CheckpointRecord, Listing]] = deque()
        self._background: BackgroundWriter | None = None
        self._serializer: Serializer = RawSerializer(self._store)
        counts = (self._keys.num_checkpoints_write, self._keys.num_checkpoints_read)
        self._is_long = run.timer.is_long(max(workload.train.epochs, *counts))
        try:
            if isinstance(self._layout, DcpLayout):
                from dlio.phases.checkpoint.dcp_serializer import DcpSerializer

                self._serializer = DcpSerializer(self._store, self._layout, cluster)
            elif writer_name(workload) == "torch":
                self._serializer = TorchSerializer(self._store)
            if self._writes:
                self._claim()
            if self._keys.asynchronous and workload.workflow.train:
                self._background = BackgroundWriter(cluster, stats)
        except BaseException:
            self.close()
            raise

    def _note_place(self) -> None:
        backend = self._store.backend
        folder = self._keys.checkpoint_folder
        with self._cluster.watchdog.doing(f"looking at {folder}"):
            self._stats.file_system = backend.kind(folder)
            self._stats.durable = backend.is_durable(folder, synced=self._keys.fsync)
        self._stats.folder = backend.normalised(backend.absolute(folder))

    def _claim(self) -> None:
        """Earlier files are looked into now, so that no read of ours counts as one of the training's."""
        store = self._store
        cluster = self._cluster
        store.claim(cluster)
        if not self._publisher.shared and self._keys.num_checkpoints_read and shift_of(self._workload, cluster.hosts):
            raise UsageError(
                f"checkpoint.recovery_rank_shift needs a folder that all ranks share, and {store.place} is not one. "
                "Choose another checkpoint.checkpoint_folder, or restore without the shift."
            )
        if not self._publisher.shared and isinstance(self._layout, DcpLayout):
            raise UsageError(
                f"checkpoint.writer=dcp needs a folder that all ranks share, and {store.place} is not one. "
                "Choose another checkpoint.checkpoint_folder, or another writer."
            )
        if self._publisher.leader or isinstance(self._layout, DcpLayout):
            self._files = self._layout.files(range(cluster.size))
        if self._publisher.leader:
            for name in self._publisher.names():
                with self._publisher.watched(cluster, f"looking at {store.path(name)}"):
                    try:
                        self._earlier[name] = store.survey(name)
                    except DlioError as error:  # it matters only if this run comes to that name
                        log.debug("%s", error)
                cluster.check()
        cluster.sync()

    @contextmanager
    def _showing(self, title: str, total: int, *, training: bool) -> Iterator[Callable[[int], None]]:
        """While training, the display is the epoch's, so a long checkpoint speaks in lines."""
        if not training:
            with self._progress.task(title, max(total, 1), "bytes") as show:
                yield show
            return
        due = time.monotonic() + _LINE_SECONDS

        def say(done: int) -> None:
            nonlocal due
            if self._cluster.rank == 0 and time.monotonic() >= due:
                due = time.monotonic() + _LINE_SECONDS
                log.info("%s: %s of %s", title, format_bytes(done), format_bytes(total))

        yield say

    def _title(self, verb: str, name: str) -> str:
        return f"{verb} {name}" + " (rank 0's share)" * (self._cluster.size > 1)

    def _tell(self, verb: str, name: str, seconds: float, remark: str = "") -> None:
        if self._cluster.rank == 0 and self._layout.model.sized:
            level = logging.DEBUG if self._is_long else logging.INFO
            log.log(level, "%s %s in %s%s.", verb, name, format_seconds(seconds), remark)

    def _note(self, transfers: list[TransferStats], transfer: TransferStats, *, beside: bool) -> None:
        """Count a write or a restore that all ranks have finished."""
        transfers.append(transfer)
        self._tally.add(Totals.of(finished_bytes=transfer.bytes, clock_seconds=transfer.seconds), beside=beside)
        self._is_long = self._is_long or len(transfers) > MOST_LISTED
        if self._is_long:
            fold(transfers, merged_transfers)

    def _writes_so_far(self) -> Totals:
        engine = self._store.write_engine
        return Totals.of(writes=engine.stats if engine else None)

    def _record(self, name: str, key: int) -> CheckpointRecord:
        writer = writer_name(self._workload)
        return CheckpointRecord(
            name, writer, key, writer == NO_MODEL or self._keys.randomize_tensor, time.time(), self._files
        )

    def _check_unchanged(self, name: str) -> None:
        if (file := self._publisher.intruder(name, self._earlier.get(name, (None, {}))[1])) is not None:
            raise self._publisher.in_the_way(name, file)
        check_unread(self._store, self._earlier.get(name, (None, {}))[0])

    def _begin(self, name: str) -> int:
        """Return the checkpoint's key. One that replaces another has new bytes, or a store could deduplicate them."""
        key = self._workload.train.seed
        earlier = self._earlier.get(name, (None, {}))[0]
        if self._layout.model.sized:
            key = prng.derive(key, "checkpoint", name, "" if earlier is None else str(earlier.key))
        with self._cluster.watchdog.doing(f"preparing {self._store.path(name)}"):
            self._check_unchanged(name)
            self._publisher.begin(self._record(name, key), earlier)
        return key

    def _save(self, name: str, agree: Callable[[int], int], check: Callable[[], None]) -> None:
        """`agree` waits for all ranks, and returns the largest number that any gave it."""
        store = self._store
        serializer = self._serializer
        cluster = self._cluster
        record = self._record(name, agree(self._begin(name) if self._publisher.leader else 0))
        size = sum(shard.size for shard in self._shards)
        training = self._workload.workflow.train
        serializer.prepare(record, self._shards, check)
        if not training:
            self._timer.start()
        counting = self._tally.counting(self._writes_so_far, beside=training)
        with self._showing(self._title("Writing", name), size, training=training) as show, counting:
            heartbeat = Heartbeat(cluster, check, show)
            agree(0)
            began = perf_counter()
            serializer.write_share(record, self._shards, heartbeat)
            agree(0)
            if self._publisher.leader:
                with heartbeat.doing(f"completing {store.path(name)}"):
                    if self._publisher.renames:
                        self._check_unchanged(name)
                    self._publisher.commit(record)
            seconds = perf_counter() - began
            slowest_seconds = agree(round(seconds * 1e9)) / 1e9
        self._span("checkpoint write", began, began + seconds)
        self._note(self._stats.writes, TransferStats(name, size, slowest_seconds), beside=training)
        self._tell("Wrote", name, slowest_seconds, "" if self._stats.durable else " (not durable)")
        serializer.release()
        self._prune(record)

    def _prune(self, record: CheckpointRecord) -> None:
        store = self._store
        limit = self._keys.keep_last
        began = perf_counter()
        self._earlier.pop(record.name, None)
        with self._publisher.watched(self._cluster, f"removing an older checkpoint from {store.place}"):
            self._publisher.sweep()
            self._kept.append(
                (record, self._publisher.listing(record.name) if limit and self._publisher.leader else {})
            )
            if not limit and len(self._kept) > self._keys.num_checkpoints_read:
                self._kept.popleft()  # It stays on the storage, and will not be restored.
            if limit and len(self._kept) > limit:
                oldest, listing = self._kept.popleft()
                if self._publisher.leader and (file := self._publisher.intruder(oldest.name, listing)) is not None:
                    self._stats.warnings.append(
                        f"{store.path(oldest.name)} is kept, despite checkpoint.keep_last: dlio did not write {file}."
                    )
                elif self._publisher.leader and (reader := reader_of(store, oldest)):
                    kept = f"{store.path(oldest.name)} is kept, despite checkpoint.keep_last: {reader}."
                    self._stats.warnings.append(kept)
                elif self._publisher.leader:
                    self._publisher.remove(oldest)
                    self._stats.removed += 1
        self._stats.remove_seconds += perf_counter() - began

    def write(self, epoch: int, step: int) -> None:
        """Write a checkpoint; or, if that is asynchronous, wait for the one before it and start it."""
        name = name_of(epoch, step)
        cluster = self._cluster
        try:
            if background := self._background:
                background.wait()
                background.start(partial(self._save, name, background.agree, background.check))
            else:
                self._save(name, lambda value: max(cluster.gather(value)), cluster.check)
        except BaseException as error:
            cluster.fail(error)  # so that the other ranks stop while this one clears up
            raise

    def _pause(self) -> None:
        if seconds := self._keys.time_between_checkpoints:
            Waiter(False, seconds, self._cluster.check).wait(seconds)

    def _pause_unless_time_is_up(self) -> None:
        if not self._timer.is_set:
            self._pause()
            return
        due = perf_counter() + self._keys.time_between_checkpoints
        while (left := due - perf_counter()) > 0 and not self._timer.is_up:
            time.sleep(min(left, TICK_SECONDS))
            self._cluster.check()

    def _restore(self) -> None:
        cluster = self._cluster
        wanted = self._keys.num_checkpoints_read
        if self._writes:
            records = [record for record, _ in self._kept]
        else:
            records = cluster.first(lambda: find_stored(self._store, self._layout))
        with holding(self._store, records[-wanted:], cluster):
            self._restore_in_turn(records[-wanted:])

    def _restore_in_turn(self, records: list[CheckpointRecord]) -> None:
        cluster = self._cluster
        wanted = self._keys.num_checkpoints_read
        source = (cluster.rank + shift_of(self._workload, cluster.hosts)) % cluster.size
        size = sum(self._layout.files([source]).values())
        if not records:
            return
        if not self._writes:  # The restores are then the run's main work.
            self._in_rounds("Restoring", wanted, lambda done: self._restore_one(records[done % len(records)], size))
            return
        for number in range(wanted):
            self._pause()
            self._restore_one(records[number % len(records)], size)

    def _restore_one(self, record: CheckpointRecord, size: int) -> None:
        cluster = self._cluster
        self._timer.start()
        with self._showing(self._title("Restoring", record.name), size, training=False) as show:
            began = perf_counter()
            heartbeat = Heartbeat(cluster, cluster.check, show)
            counting = partial(self._tally.counting, beside=self._writes)
            moved = restore(record, self._layout, self._serializer, cluster, heartbeat, self._stats, counting)
        self._span("checkpoint restore", began, perf_counter())
        self._note(self._stats.reads, moved, beside=self._writes)
        self._tell("Restored", record.name, moved.seconds)

    def _in_rounds(self, title: str, count: int, work: Callable[[int], None]) -> None:
        """Do the writes, or the restores, of a run without training. `work` is told how many are done."""
        usual = self._progress
        with progress_of_rounds(usual, self._timer, title, count, "checkpoints") as self._progress:
            for done in self._timer.rounds(count, self._pause_unless_time_is_up):
                work(done)
        self._progress = usual

    def drain(self) -> None:
        """Wait for any asynchronous write, and count that as a wait for checkpoints."""
        if self._background:
            began = perf_counter()
            self._background.wait()
            self._stats.drain_seconds = (self._stats.drain_seconds or 0) + perf_counter() - began

    def finish(self) -> None:
        """Do what follows the training, if there was any: the writes of a run without it, and then the restores."""
        self.drain()
        if not self._workload.workflow.train and self._writes:
            self._in_rounds("Writing", self._keys.num_checkpoints_write, lambda done: self.write(0, done + 1))
        self._cluster.sync()
        if self._keys.num_checkpoints_read:
            self._restore()

    def close(self) -> None:
        """Let go of everything, after a failure too."""
        if self._background:
            self._background.close()
        self._store.close()
        self._serializer.close()
        self._stats.retries += self._store.retries
        if self._store.write_engine:
            self._stats.write_requests = self._store.write_engine.stats
