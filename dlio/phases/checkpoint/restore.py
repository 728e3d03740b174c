"""Which checkpoints a run restores, whose files each rank reads, and one cold read of them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from dlio.cluster import Cluster
from dlio.errors import DlioError, UsageError
from dlio.meters.checkpoints import CheckpointStats, TransferStats
from dlio.meters.mounts import is_remote
from dlio.meters.network import counting_network
from dlio.meters.stats import device_bytes_read
from dlio.meters.tally import Probe, Totals
from dlio.phases.checkpoint.heartbeat import Heartbeat
from dlio.phases.checkpoint.layout import CheckpointLayout
from dlio.phases.checkpoint.record import NO_MODEL, CheckpointRecord
from dlio.phases.checkpoint.schedule import moment_of
from dlio.phases.checkpoint.serializers import Serializer, StoredShard
from dlio.phases.checkpoint.store import CheckpointStore
from dlio.units import format_bytes, plural
from dlio.workload import Workload


def writer_name(workload: Workload) -> str:
    """Return the writer as a checkpoint's record names it."""
    return workload.checkpoint.writer if workload.model.sized else NO_MODEL


def shift_of(workload: Workload, hosts: Sequence[str]) -> int:
    """Return how many ranks further on lies the one whose files a rank restores."""
    if not workload.checkpoint.recovery_rank_shift:
        return 0
    # Ranks may fill one host after another, or be dealt round them. Either way the first host's run is the step.
    return next((rank for rank, host in enumerate(hosts) if host != hosts[0]), 1) % len(hosts)


def _described(writer: str, files: dict[str, int]) -> str:
    how = "with no model" if writer == NO_MODEL else f"by checkpoint.writer={writer}"
    return f"{plural(len(files), 'file')} of {sum(files.values()):,} bytes in all, {how}"


def find_stored(store: CheckpointStore, layout: CheckpointLayout) -> list[CheckpointRecord]:
    """Return the checkpoints that an earlier run left for this one to restore, the oldest first."""
    keys = store.workload.checkpoint
    writer = writer_name(store.workload)
    files = layout.files(range(1 if writer == NO_MODEL else layout.ranks))
    records = [record for name in store.publisher.names() if (record := store.record(name)) and record.name == name]
    fitting = [record for record in records if record.writer == writer and layout.fits(record)]
    if records and not fitting:
        same = "the model and the writer" if writer == "dcp" else "the model, the writer and the number of ranks"
        raise UsageError(
            f"{store.path(records[0].name)} has {_described(records[0].writer, records[0].files)}, but this run would "
            f"restore {_described(writer, files)}. Use {same} that wrote it."
        )
    if len(fitting) < keys.num_checkpoints_read:
        size = format_bytes(layout.written_bytes())
        raise UsageError(
            f"checkpoint.num_checkpoints_read is {keys.num_checkpoints_read}, but {store.place} holds "
            f"{plural(len(fitting), 'whole checkpoint')} of {size} that dlio wrote. "
            "Restore fewer, or write them first with checkpoint.num_checkpoints_write."
        )
    return sorted(fitting, key=lambda record: (record.written, moment_of(record.name)))


def _prepare(store: CheckpointStore, paths: list[str], remedy: str, heartbeat: Heartbeat) -> dict[str, int]:
    """Return the files' sizes, after dropping them from the page cache if that is asked for."""
    keys = store.workload.checkpoint
    sizes = {}
    for path in paths:
        size = store.backend.size(path)
        if size is None:
            raise DlioError(f"{path} is missing. {remedy}")
        sizes[path] = size
        if keys.cache == "evict" and not keys.odirect:
            store.backend.evict(path)
        heartbeat.moved()
    return sizes


def restore(
    record: CheckpointRecord,
    layout: CheckpointLayout,
    serializer: Serializer,
    cluster: Cluster,
    heartbeat: Heartbeat,
    totals: CheckpointStats,
    counting: Callable[[Probe], AbstractContextManager[None]],
) -> TransferStats:
    """Read and verify this rank's part of a checkpoint. Every rank calls this.

    The reads are made in a block of `counting`, and are added to `totals`.
    """
    store = serializer.store
    source = (cluster.rank + shift_of(store.workload, cluster.hosts)) % cluster.size
    shards = layout.sources(record, source)
    paths = [store.path(record.name, shard.name) for shard in shards]
    threads = serializer.read_threads
    shifted = f"Rank {source} wrote it, and a shift needs a shared folder."
    serializer.prepare_restore(cluster.check)
    with heartbeat.doing(f"preparing to read {store.path(record.name)}"):
        sizes = _prepare(store, paths, "Write the checkpoint again." if source == cluster.rank else shifted, heartbeat)
        cached = 0 if store.workload.checkpoint.odirect else store.backend.cached_bytes(sizes)
        mount = store.backend.mount(store.place)
        engine = store.read_engine([path for path in paths for _ in range(threads)])
    remote = mount if mount and is_remote(mount.kind) else None
    engine.on_progress = heartbeat.moved
    stored = [
        StoredShard(path, sizes[path], engine, range(number * threads, (number + 1) * threads))
        for number, path in enumerate(paths)
    ]
    try:
        # Counting the network waits for all ranks.
        with counting(lambda: Totals.of(engine.meters)), counting_network(remote, cluster) as network:
            before = device_bytes_read()
            seconds = serializer.restore_share(record, list(zip(shards, stored, strict=True)), heartbeat)
            after = device_bytes_read()
    finally:
        if not heartbeat.has_running_threads:  # The files of a thread that is stuck in a read close when it returns.
            engine.shut_down()
        totals.retries += engine.retries
        for meter in engine.meters:
            totals.read_requests.merge(meter.reads)
            totals.restore_opens += meter.opens.count
    seconds = cluster.sync(seconds)
    payload = sum(shard.size for shard in shards)
    device = None if before is None or after is None else after - before
    cached_payload = None if cached is None else cached * payload / (sum(sizes.values()) or 1)
    requested = sum(meter.bytes_read for meter in engine.meters)
    return TransferStats(record.name, payload, seconds, cached_payload, device, network, requested_bytes=requested)
