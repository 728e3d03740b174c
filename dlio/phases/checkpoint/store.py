"""The place that holds checkpoints: which of them are dlio's, and how their files are written and read."""

import mmap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from dlio._native.paths import ListedPaths
from dlio.cluster import Cluster
from dlio.errors import DlioError, PeerRankError
from dlio.phases.checkpoint import no_model
from dlio.phases.checkpoint.record import NO_MODEL, RECORD, CheckpointRecord
from dlio.phases.checkpoint.schedule import NAME, NAME_PREFIX
from dlio.phases.locations import checkpoint_backend
from dlio.storage.engines.pread import Engine
from dlio.storage.engines.writing import Target, WriteEngine, Wrote
from dlio.storage.options import ReadOptions, WriteOptions
from dlio.storage.publisher import FolderRules, Listing
from dlio.storage.sink import Sink
from dlio.workload import Workload
from dlio.workload.keys.checkpoint import TORCH_WRITERS, CheckpointKeys

if TYPE_CHECKING:
    from dlio.meters.trace import Trace


def transfer_bytes(keys: CheckpointKeys) -> int | None:
    """Return the size of a request. For O_DIRECT it is rounded down to whole pages, which suit any device's blocks."""
    size = keys.transfer_size
    if size and keys.odirect and size > mmap.PAGESIZE:
        return size - size % mmap.PAGESIZE
    return size


def write_options(workload: Workload) -> WriteOptions:
    """Return how checkpoints are written."""
    keys = workload.checkpoint
    return WriteOptions(
        bandwidth_limit=workload.storage.write_bandwidth_limit or 0,
        transfer_size=transfer_bytes(keys),
        direct=keys.odirect,
        fsync=keys.fsync,
        write_behind=keys.fsync and keys.writer not in TORCH_WRITERS,  # `torch.save` leaves it to the kernel.
        drop_behind=keys.cache == "evict",
    )


def read_options(workload: Workload) -> ReadOptions:
    """Return how checkpoints are restored."""
    return ReadOptions(
        transfer_size=transfer_bytes(workload.checkpoint),
        added_latency=workload.storage.added_latency or 0,
        bandwidth_limit=workload.storage.bandwidth_limit or 0,
        direct=workload.checkpoint.odirect,
        section="checkpoint",
    )


class CheckpointStore:
    """The checkpoints in one place. Each is a folder, which the backend's `publisher` makes appear whole."""

    def __init__(self, workload: Workload, trace: "Trace | None" = None) -> None:
        self.workload = workload
        self.backend = checkpoint_backend(workload)
        rules = FolderRules(
            what="checkpoints",
            key="checkpoint.checkpoint_folder",
            prefix=NAME_PREFIX,
            names=NAME,
            record=RECORD,
            decode=CheckpointRecord.decode,
            durable=workload.checkpoint.fsync,
        )
        self.publisher = self.backend.publisher(rules)
        self.place = self.publisher.place
        self.path = self.publisher.path
        self._trace = trace
        self.write_engine: WriteEngine | None = None  # There is one after `claim`.

    @property
    def retries(self) -> int:
        """The requests that failed and were made again, but for those of restores."""
        return self.backend.retries + self.publisher.retries + (self.write_engine.retries if self.write_engine else 0)

    def record(self, name: str) -> CheckpointRecord | None:
        """Return the record of a whole checkpoint of dlio's. For the four small files, one is made up."""
        path = self.path(name, RECORD)
        if (text := self.backend.get(path)) is not None:
            return CheckpointRecord.decode(text, path)
        written = self.publisher.modified_at(name)
        if written is None or not self.backend.is_folder(self.path(name)):
            return None
        names = (entry.path.removeprefix(self.path(name, "")) for entry in self.backend.entries(self.path(name)))
        matches = filter(None, map(no_model.FILE_NAME.fullmatch, names))
        files = {match[0]: no_model.FILE_BYTES[match[1]] for match in matches}
        return CheckpointRecord(name, NO_MODEL, self.workload.train.seed, True, written, files) if files else None

    def survey(self, name: str) -> tuple[CheckpointRecord | None, Listing]:
        """Return the checkpoint that has this name, and its files. Refuse one with any file of someone else's."""
        publisher = self.publisher
        listing = publisher.listing(name)
        if not listing or publisher.is_leftover(name, listing):
            return None, {}
        record = self.record(name)
        for file, version in sorted(listing.items()):
            if file != RECORD and not (record and publisher.is_ours(record, name, file, version.size)):
                raise publisher.in_the_way(name, file)
        return record, listing

    def claim(self, cluster: Cluster) -> None:
        """Get ready to write. Every rank calls this."""
        self.publisher.claim(cluster)
        if probe := self.publisher.probe():  # O_DIRECT is refused now, and not after the first epoch.
            self.backend.direct_block(probe, read_options(self.workload))
        self.write_engine = self.backend.write_engine(write_options(self.workload), self._trace)

    def target(self, name: str, file: str) -> Target:
        """Return a file of a checkpoint that has begun."""
        return Target.of(self.publisher.staged(name, file), self.path(name, file))

    def write_file(self, name: str, target: Target, size: int, fill: Callable[[Sink], None], wrote: Wrote) -> None:
        """Make a file of the checkpoint `name`."""
        assert self.write_engine
        try:
            self.write_engine.write_file(target, size, fill, wrote)
        except DlioError as error:
            if not self.publisher.leader and not self.publisher.has_begun(name):
                raise PeerRankError(f"{error} The rank that keeps its folder may have failed.") from None
            raise

    def read_engine(self, paths: Sequence[str]) -> Engine:
        """Start an engine for a restore."""
        options = read_options(self.workload)
        block = self.backend.direct_block(paths[0], options) if paths else 0
        engine = self.backend.read_engine(ListedPaths(paths), options, block)
        if self._trace and paths:
            engine.trace_to(self._trace)
        return engine

    def close(self) -> None:
        """Let go of everything, and remove a checkpoint that is not whole."""
        if self.write_engine:
            self.write_engine.close()
        self.backend.close()
        self.publisher.close()
