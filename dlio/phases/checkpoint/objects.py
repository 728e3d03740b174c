"""Checkpoints in an object store, which cannot rename. One is whole once its record is there, which is put last.

Until then a marker beside it names its objects, so that the next run can tell a killed run's from anyone else's.
"""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import numpy as np

from dlio._native.columns import Bytes
from dlio.cluster import Cluster
from dlio.errors import DlioError
from dlio.meters.progress import log
from dlio.phases.checkpoint.heartbeat import Heartbeat
from dlio.phases.checkpoint.payload import BLOCK_BYTES, Payload
from dlio.phases.checkpoint.record import RECORD, CheckpointRecord
from dlio.phases.checkpoint.schedule import NAME
from dlio.phases.checkpoint.store import PARTIAL, SPAN_BYTES, CheckpointStore, Listing, Reading, Stamp
from dlio.storage.s3.bucket import Bucket
from dlio.storage.sink import Sink
from dlio.workload import Workload

_CLEARING_SECONDS = 2  # after a failure, which may be that the store does not answer


class _ObjectReading(Reading):
    request_bytes = SPAN_BYTES

    def __init__(self, bucket: Bucket, path: str, heartbeat: Heartbeat) -> None:
        self._bucket = bucket
        self._path = path
        self._heartbeat = heartbeat

    def read(self, offset: int, out: Bytes) -> None:
        self._bucket.read_into(self._path, offset, out, self._heartbeat.moved)


class Objects(CheckpointStore):
    store: Bucket

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._begun: CheckpointRecord | None = None
        self._alone = True

    def _marker(self, name: str) -> str:
        return self.path(f".{name}{PARTIAL}")

    def _starting_with(self, start: str) -> Iterator[str]:
        return (entry.path.removeprefix(self.path("")) for entry in self.store.starting_with(self.path(start)))

    def names(self) -> list[str]:
        return sorted(filter(NAME.fullmatch, {path.partition("/")[0] for path in self._starting_with("global_epoch")}))

    def listing(self, name: str) -> Listing:
        folder = self.path(name, "")
        return {one.path.removeprefix(folder): Stamp(one.size, one.tag) for one in self.store.entries(folder)}

    def _unfinished(self, name: str) -> CheckpointRecord | None:
        text = self.store.get(self._marker(name))
        return None if text is None else CheckpointRecord.decode(text, self._marker(name))

    def _own(self, marked: CheckpointRecord, listing: Listing) -> list[str]:
        return [file for file, (size, _) in listing.items() if self.is_ours(marked, marked.name, file, size)]

    def survey(self, name: str) -> tuple[CheckpointRecord | None, Listing]:
        marked = self._unfinished(name)
        listing = self.listing(name)
        if marked and RECORD not in listing and len(self._own(marked, listing)) == len(listing):
            return None, {}  # as it will be after `claim`
        return super().survey(name)

    def _clear(self, marked: CheckpointRecord, *, unmark: bool = True) -> None:
        name = marked.name
        listing = self.listing(marked.name)
        if RECORD not in listing:
            self.store.delete([self.path(name, file) for file in self._own(marked, listing)])
            self.store.abandon([self.path(name, file) for file in marked.files])
        if unmark:
            self.store.delete([self._marker(name)])

    def claim(self, cluster: Cluster) -> None:
        self.leader = cluster.rank == 0
        self._alone = cluster.size == 1
        for path in list(self._starting_with(".global_epoch")) if self.leader else ():
            name = path[1:].removesuffix(PARTIAL)
            if path.endswith(PARTIAL) and NAME.fullmatch(name) and (marked := self._unfinished(name)):
                log.info("Clearing %s, which an earlier run left unfinished.", self.path(name))
                self._clear(marked)

    def begin(self, record: CheckpointRecord, earlier: CheckpointRecord | None) -> None:
        if earlier:
            self.remove(earlier)
        self.store.put(self._marker(record.name), record.encode())
        self._begun = record

    @contextmanager
    def writing(self, name: str, file: str, size: int, heartbeat: Heartbeat) -> Iterator[Sink]:
        with self.store.writing(self.path(name, file), size, heartbeat.moved) as sink:
            yield sink

    def write(self, name: str, file: str, payload: Payload, size: int, heartbeat: Heartbeat) -> None:
        def work(_: int) -> None:
            buffer = np.empty(BLOCK_BYTES, np.uint8)
            with self.writing(name, file, size, heartbeat) as sink:
                for offset in range(0, size, BLOCK_BYTES):
                    payload.fill(piece := buffer[: size - offset], offset)
                    sink.write(piece)

        heartbeat.share(work, [0], 1, self.abort)  # this thread stays free to end a request that hangs

    def commit(self, record: CheckpointRecord) -> None:
        if gone := sorted(record.files.keys() - self.listing(record.name).keys()):
            raise DlioError(
                f"{self.path(record.name, gone[0])} has gone since it was written. "
                "If another run uses this checkpoint.checkpoint_folder, give each its own."
            )
        self.store.put(self.path(record.name, RECORD), record.encode())
        self._begun = None
        self.store.delete([self._marker(record.name)])

    def remove(self, record: CheckpointRecord) -> None:
        self.store.put(self._marker(record.name), record.encode())
        self.store.delete([self.path(record.name, RECORD)])
        self.store.delete([self.path(record.name, file) for file in record.files])
        self.store.delete([self._marker(record.name)])

    def reading(self, path: str, heartbeat: Heartbeat) -> Reading:
        return _ObjectReading(self.store, path, heartbeat)

    def close(self) -> None:
        super().close()
        if not (begun := self._begun):
            return
        self._begun = None
        with closing(Objects(self.workload)) as fresh:  # this one's store has been stopped

            def clear() -> None:
                with suppress(DlioError):  # the marker stays for the next run, as it does while others may yet write
                    fresh._clear(begun, unmark=self._alone)

            thread = threading.Thread(target=clear, name="dlio-checkpoint-clear", daemon=True)
            thread.start()
            thread.join(_CLEARING_SECONDS)
        thread.join(_CLEARING_SECONDS / 4)
