"""The place that holds checkpoints: which of them are dlio's, and how one comes to be visible."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np

from dlio._native.columns import Bytes
from dlio.cluster import Cluster
from dlio.errors import DlioError
from dlio.phases.checkpoint.heartbeat import Heartbeat
from dlio.phases.checkpoint.payload import HEAD_BYTES, Payload, begins_as_written
from dlio.phases.checkpoint.record import RECORD, CheckpointRecord
from dlio.storage.sink import Sink
from dlio.storage.store import open_store
from dlio.workload import Workload

SPAN_BYTES = 16 << 20  # that a thread moves before it takes the next that no other has
PARTIAL = ".dlio-partial"


class Stamp(NamedTuple):
    size: int  # or -1, for what is not a plain file
    tag: str  # which changes when the file is written


Listing = dict[str, Stamp]


class Reading(ABC):
    """One thread's way into one file."""

    request_bytes: int

    @abstractmethod
    def read(self, offset: int, out: Bytes) -> None:
        """Fill `out`."""

    def close(self) -> None:  # noqa: B027
        """Let go of the file."""


class CheckpointStore(ABC):
    """Of the ranks that see the same place, one is its `leader`, and alone adds and removes checkpoints."""

    replaces_at_commit = False  # or else an earlier checkpoint of the same name goes when the new one begins

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.place = workload.checkpoint.checkpoint_folder.rstrip("/") or "/"
        self.store = open_store(self.place, workload, checkpoints=True)
        self.leader = False
        self.shared = True
        self._alive: Callable[[], None] = lambda: None

    @contextmanager
    def watched(self, cluster: Cluster, what: str) -> Iterator[None]:
        """Have the watchdog time each file's part of some work, since a checkpoint may have thousands."""
        with cluster.watchdog.doing(what) as self._alive:
            yield

    def path(self, *names: str) -> str:
        return "/".join((self.place, *names))

    def record(self, name: str) -> CheckpointRecord | None:
        """Return the record of a whole checkpoint of dlio's."""
        path = self.path(name, RECORD)
        text = self.store.get(path)
        return None if text is None else CheckpointRecord.decode(text, path)

    def is_ours(self, record: CheckpointRecord, name: str, file: str, size: int) -> bool:
        if file not in record.files:
            return False
        head = np.empty(min(size, HEAD_BYTES), np.uint8)
        self.store.read_into(self.path(name, file), 0, head)
        self._alive()
        return begins_as_written(record, file, head.tobytes())

    def in_the_way(self, *names: str) -> DlioError:
        return DlioError(
            f"{self.path(*names)} is in the way: dlio did not write it. Choose another checkpoint.checkpoint_folder."
        )

    def survey(self, name: str) -> tuple[CheckpointRecord | None, Listing]:
        """Return the checkpoint that has this name, and its files. Refuse one with any file of someone else's."""
        listing = self.listing(name)
        record = self.record(name) if listing else None
        for file, (size, _) in sorted(listing.items()):
            if file != RECORD and not (record and self.is_ours(record, name, file, size)):
                raise self.in_the_way(name, file)
        return record, listing

    def intruder(self, name: str, known: Listing) -> str | None:
        """Return a file of a checkpoint that is not as it was when it was `known`."""
        return next((file for file, now in sorted(self.listing(name).items()) if known.get(file) != now), None)

    @abstractmethod
    def names(self) -> list[str]:
        """Return all that are named like checkpoints, whoever wrote them."""

    @abstractmethod
    def listing(self, name: str) -> Listing:
        """Return what a checkpoint's folder holds."""

    @abstractmethod
    def claim(self, cluster: Cluster) -> None:
        """Choose the keepers, and clear what a killed run left. Every rank calls this before any writes."""

    @abstractmethod
    def begin(self, record: CheckpointRecord, earlier: CheckpointRecord | None) -> None:
        """Make room for a checkpoint's files, which replace the `earlier` ones of that name."""

    @abstractmethod
    def writing(self, name: str, file: str, size: int, heartbeat: Heartbeat) -> AbstractContextManager[Sink]:
        """Return a file of a checkpoint that has begun, for a library to write from front to back."""

    @abstractmethod
    def write(self, name: str, file: str, payload: Payload, size: int, heartbeat: Heartbeat) -> None:
        """Write a file of a checkpoint that has begun, as fast as the storage takes it."""

    @abstractmethod
    def commit(self, record: CheckpointRecord) -> None:
        """Make a checkpoint visible, once every rank has written its files."""

    @abstractmethod
    def remove(self, record: CheckpointRecord) -> None:
        """Remove a checkpoint, which stops being visible before any of its files goes."""

    @abstractmethod
    def reading(self, path: str, heartbeat: Heartbeat) -> Reading:
        """Open a file."""

    def sweep(self) -> None:  # noqa: B027
        """Remove what a commit has put aside."""

    def cool(self, sizes: dict[str, int]) -> None:  # noqa: B027
        """Drop files, by their paths, from this host's page cache."""

    def cached_bytes(self, sizes: dict[str, int]) -> float | None:
        """Return how much of these files this host has cached, if that can be known."""
        return None

    def abort(self) -> None:
        """Cut short the requests that are under way."""
        self.store.close()

    def close(self) -> None:
        """Let go of everything, and remove a checkpoint that is not whole."""
        self.store.close()
