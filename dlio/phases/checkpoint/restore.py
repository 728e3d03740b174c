"""Which checkpoints a run restores, whose files each rank reads, and one cold read of them."""

from collections.abc import Sequence

from dlio.cluster import Cluster
from dlio.errors import DlioError, UsageError
from dlio.meters.checkpoints import TransferStats
from dlio.meters.mounts import remote_mount_of
from dlio.meters.network import counting_network
from dlio.meters.stats import device_bytes_read
from dlio.phases.checkpoint.heartbeat import Heartbeat
from dlio.phases.checkpoint.layout import CheckpointLayout
from dlio.phases.checkpoint.record import SIMPLE, CheckpointRecord
from dlio.phases.checkpoint.schedule import moment_of
from dlio.phases.checkpoint.serializers import Serializer
from dlio.phases.checkpoint.store import CheckpointStore
from dlio.units import format_bytes, plural
from dlio.workload import Workload


def writer_name(workload: Workload) -> str:
    return workload.checkpoint.writer if workload.model.sized else SIMPLE


def shift_of(workload: Workload, hosts: Sequence[str]) -> int:
    """Return how many ranks further on lies the one whose files a rank restores."""
    if not workload.checkpoint.recovery_rank_shift:
        return 0
    # Ranks may fill one host after another, or be dealt round them. Either way the first host's run is the step.
    return next((rank for rank, host in enumerate(hosts) if host != hosts[0]), 1) % len(hosts)


def _described(writer: str, files: dict[str, int]) -> str:
    how = "with no model" if writer == SIMPLE else f"by checkpoint.writer={writer}"
    return f"{plural(len(files), 'file')} of {sum(files.values()):,} bytes in all, {how}"


def find_stored(store: CheckpointStore, layout: CheckpointLayout) -> list[CheckpointRecord]:
    """Return the checkpoints that an earlier run left for this one to restore, the oldest first."""
    keys = store.workload.checkpoint
    writer = writer_name(store.workload)
    files = layout.files(range(1 if writer == SIMPLE else layout.ranks))
    records = [record for name in store.names() if (record := store.record(name)) and record.name == name]
    fitting = [
        record
        for record in records
        if record.writer == writer
        and (files.keys() <= record.files.keys() if writer == SIMPLE else files == record.files)
    ]
    if records and not fitting:
        raise UsageError(
            f"{store.path(records[0].name)} has {_described(records[0].writer, records[0].files)}, but this run would "
            f"restore {_described(writer, files)}. Use the model, the writer and the number of ranks that wrote it."
        )
    if len(fitting) < keys.num_checkpoints_read:
        size = format_bytes(layout.written_bytes())
        raise UsageError(
            f"checkpoint.num_checkpoints_read is {keys.num_checkpoints_read}, but {store.place} holds "
            f"{plural(len(fitting), 'whole checkpoint')} of {size} that dlio wrote. "
            "Restore fewer, or write them first with checkpoint.num_checkpoints_write."
        )
    return sorted(fitting, key=lambda record: (record.written, moment_of(record.name)))


def restore(
    record: CheckpointRecord, layout: CheckpointLayout, writer: Serializer, cluster: Cluster, heartbeat: Heartbeat
) -> TransferStats:
    """Read and verify this rank's part of a checkpoint. Every rank calls this."""
    store = writer.store
    source = (cluster.rank + shift_of(writer.store.workload, cluster.hosts)) % cluster.size
    shards = layout.shards(source)
    sizes = {}
    with heartbeat.doing(f"preparing to read {store.path(record.name)}"):
        for path in (store.path(record.name, shard.name) for shard in shards):
            if (size := store.store.size(path)) is None:
                where = f" Rank {source} wrote it, and a shift needs a shared folder." * (source != cluster.rank)
                raise DlioError(f"{path} is missing.{where or ' Write the checkpoint again.'}")
            sizes[path] = size
            if store.workload.checkpoint.cache == "evict":
                store.cool({path: size})
            heartbeat.moved()
        cached = store.cached_bytes(sizes)
    with counting_network(remote_mount_of(store.place), cluster) as network:  # which waits for every rank
        seconds = 0.0
        before = device_bytes_read()
        for shard, (path, size) in zip(shards, sizes.items(), strict=True):
            with heartbeat.doing(f"reading {path}"):
                seconds += writer.restore(record, shard, size, heartbeat)
        after = device_bytes_read()
    cluster.sync()
    payload = sum(shard.size for shard in shards)
    stored = sum(sizes.values())
    device = None if before is None or after is None else after - before
    cached_payload = None if cached is None else cached * payload / (stored or 1)
    return TransferStats(record.name, payload, seconds, cached_payload, device, network)
