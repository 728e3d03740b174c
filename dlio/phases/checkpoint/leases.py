"""Keeps a checkpoint that one run is restoring from being removed or replaced by another."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from dlio.cluster import Cluster
from dlio.errors import DlioError
from dlio.meters.progress import log
from dlio.phases.checkpoint.record import NO_MODEL, RECORD, CheckpointRecord
from dlio.phases.checkpoint.store import CheckpointStore
from dlio.storage.leases import Leases


def _leases(store: CheckpointStore, record: CheckpointRecord) -> Leases:
    lock = min(record.files) if record.writer == NO_MODEL else RECORD  # the four small files have no record
    return Leases(store.backend, store.place, record.name, store.path(record.name, lock))


@contextmanager
def holding(store: CheckpointStore, records: Iterable[CheckpointRecord], cluster: Cluster) -> Iterator[None]:
    """Tell other runs that these checkpoints are being restored. One rank of each host does so."""
    with ExitStack() as stack:
        for record in records if cluster.is_host_leader else ():
            leases = _leases(store, record)
            stack.callback(leases.release)
            try:
                with cluster.watchdog.doing(f"preparing to read {store.path(record.name)}"):
                    leases.take()
            except DlioError as error:  # a restore needs no right to write, and it verifies every byte
                log.info("Other runs cannot tell that %s is being restored: %s", record.name, error)
        yield


def reader_of(store: CheckpointStore, record: CheckpointRecord) -> str | None:
    """Describe another run that is restoring a checkpoint, if there is one."""
    return _leases(store, record).reader()


def check_unread(store: CheckpointStore, earlier: CheckpointRecord | None) -> None:
    """Refuse to replace a checkpoint that another run is restoring."""
    if earlier and (reader := reader_of(store, earlier)):
        raise DlioError(
            f"cannot replace {store.path(earlier.name)}: {reader}. "
            "Wait for that run, or choose another checkpoint.checkpoint_folder."
        )
