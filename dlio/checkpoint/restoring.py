"""Which checkpoints a run restores, whose files each rank reads, and one cold read of them."""

from collections.abc import Sequence

from dlio.checkpoint.layout import Layout
from dlio.checkpoint.pace import Pace
from dlio.checkpoint.record import SIMPLE, Record
from dlio.checkpoint.schedule import moment_of
from dlio.checkpoint.shelf import Shelf
from dlio.checkpoint.writers import Writer
from dlio.cluster import Cluster
from dlio.errors import DlioError, UsageError
from dlio.metrics.checkpoints import Moved
from dlio.metrics.mounts import remote_mount_of
from dlio.metrics.network import counting_network
from dlio.metrics.tally import device_bytes_read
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


def find_stored(shelf: Shelf, layout: Layout) -> list[Record]:
    """Return the checkpoints that an earlier run left for this one to restore, the oldest first."""
    keys = shelf.workload.checkpoint
    writer = writer_name(shelf.workload)
    files = layout.files(range(1 if writer == SIMPLE else layout.ranks))
    records = [record for name in shelf.names() if (record := shelf.record(name)) and record.name == name]
    fitting = [
        record
        for record in records
        if record.writer == writer
        and (files.keys() <= record.files.keys() if writer == SIMPLE else files == record.files)
    ]
    if records and not fitting:
        raise UsageError(
            f"{shelf.path(records[0].name)} has {_described(records[0].writer, records[0].files)}, but this run would "
            f"restore {_described(writer, files)}. Use the model, the writer and the number of ranks that wrote it."
        )
    if len(fitting) < keys.num_checkpoints_read:
        size = format_bytes(layout.written_bytes())
        raise UsageError(
            f"checkpoint.num_checkpoints_read is {keys.num_checkpoints_read}, but {shelf.place} holds "
            f"{plural(len(fitting), 'whole checkpoint')} of {size} that dlio wrote. "
            "Restore fewer, or write them first with checkpoint.num_checkpoints_write."
        )
    return sorted(fitting, key=lambda record: (record.written, moment_of(record.name)))


def restore(record: Record, layout: Layout, writer: Writer, cluster: Cluster, pace: Pace) -> Moved:
    """Read and verify this rank's part of a checkpoint. Every rank calls this."""
    shelf = writer.shelf
    source = (cluster.rank + shift_of(writer.shelf.workload, cluster.hosts)) % cluster.size
    shards = layout.shards(source)
    sizes = {}
    with pace.doing(f"preparing to read {shelf.path(record.name)}"):
        for path in (shelf.path(record.name, shard.name) for shard in shards):
            if (size := shelf.store.size(path)) is None:
                where = f" Rank {source} wrote it, and a shift needs a shared folder." * (source != cluster.rank)
                raise DlioError(f"{path} is missing.{where or ' Write the checkpoint again.'}")
            sizes[path] = size
            if shelf.workload.checkpoint.cache == "evict":
                shelf.cool({path: size})
            pace.moved()
        cached = shelf.cached_bytes(sizes)
    with counting_network(remote_mount_of(shelf.place), cluster) as network:  # which waits for every rank
        seconds = 0.0
        before = device_bytes_read()
        for shard, (path, size) in zip(shards, sizes.items(), strict=True):
            with pace.doing(f"reading {path}"):
                seconds += writer.restore(record, shard, size, pace)
        after = device_bytes_read()
    cluster.sync()
    payload = sum(shard.size for shard in shards)
    stored = sum(sizes.values())
    device = None if before is None or after is None else after - before
    cached_payload = None if cached is None else cached * payload / (stored or 1)
    return Moved(record.name, payload, seconds, cached_payload, device, network)
