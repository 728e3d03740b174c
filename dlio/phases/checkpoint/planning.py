"""What a run's checkpoints will take, and whether they can work, before any is written."""

from contextlib import closing

from dlio.cluster import Cluster, load_mpi
from dlio.documents import Model, means
from dlio.errors import UsageError
from dlio.extras import need
from dlio.meters.mounts import IN_MEMORY
from dlio.phases.checkpoint.dcp_layout import layout_of
from dlio.phases.checkpoint.layout import MLPERF, CheckpointLayout
from dlio.phases.checkpoint.restore import find_stored
from dlio.phases.checkpoint.schedule import all_due, moment_of
from dlio.phases.checkpoint.store import CheckpointStore, read_options, write_options
from dlio.phases.locations import checkpoint_backend
from dlio.resources import available_memory_bytes
from dlio.units import format_bytes, plural
from dlio.workload import Workload
from dlio.workload.keys.checkpoint import TORCH_WRITERS, runs_alone

# Each host has its own space on these, so only its ranks' files count against it.
_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "overlay", *IN_MEMORY)
_MLPERF_TIMES = 10
_MLPERF_PAUSE_SECONDS = 5
_MLPERF_BYTES_A_PARAMETER = 14


def _check_keys(workload: Workload) -> None:
    keys = workload.checkpoint
    writes = keys.num_checkpoints_write
    reads = keys.num_checkpoints_read
    if keys.writer in TORCH_WRITERS and not workload.model.sized:
        raise UsageError(
            f"checkpoint.writer={keys.writer} needs a model to save. Set model.model_size_bytes, or model.num_layers."
        )
    if keys.writer == "dcp" and keys.mode == "subset":
        raise UsageError(
            "checkpoint.writer=dcp saves whole tensors over all ranks, so it has no checkpoint.mode=subset. "
            "Shrink the model, or use another writer."
        )
    if keys.writer == "dcp" and keys.recovery_rank_shift and reads:
        raise UsageError(
            "with checkpoint.writer=dcp, PyTorch decides which files a rank reads. Set "
            "checkpoint.recovery_rank_shift=false, and restore in a second run with other hosts or ranks."
        )
    if runs_alone(workload) and not writes and not reads:
        raise UsageError(
            "there is nothing to do: workflow.train is false, so set checkpoint.num_checkpoints_write, "
            "checkpoint.num_checkpoints_read, or both."
        )
    if runs_alone(workload) and 0 < writes < reads:
        raise UsageError(
            f"checkpoint.num_checkpoints_read is {reads}, but checkpoint.num_checkpoints_write is only {writes}. "
            "Restore no more than are written."
        )


def _count(workload: Workload, steps: int) -> int:
    epochs, each = all_due(workload, steps)
    return len(epochs) * len(each)


def _most_at_once(workload: Workload, count: int) -> int:
    """An old checkpoint goes only when the next is whole."""
    limit = workload.checkpoint.keep_last
    return min(count, limit + 1) if limit else count


def _unlike_mlperf(workload: Workload, layout: CheckpointLayout) -> list[str]:
    model = workload.model
    keys = workload.checkpoint
    if not (full := MLPERF.get(model.name or "")) or not model.sized:
        return []
    spread = model.parallelism
    ranks = full.tensor * full.pipeline * full.data
    size = layout.whole_bytes()
    full_size = _MLPERF_BYTES_A_PARAMETER * full.parameters
    degrees = spread.tensor, spread.pipeline, spread.zero_stage
    differences = {
        f"its model takes {format_bytes(size)}, not {format_bytes(full_size)}": size != full_size,
        f"it has {plural(layout.ranks, 'rank')}, not {ranks:,}": layout.ranks != ranks,
        "its parallelism differs": degrees != (full.tensor, full.pipeline, full.zero_stage),
        f"it is not {_MLPERF_TIMES} writes and {_MLPERF_TIMES} reads, {_MLPERF_PAUSE_SECONDS} s apart": (
            (keys.num_checkpoints_write, keys.num_checkpoints_read, keys.time_between_checkpoints)
            != (_MLPERF_TIMES, _MLPERF_TIMES, _MLPERF_PAUSE_SECONDS)
            or workload.workflow.train
            or workload.train.duration
        ),
        "it has no fsync": not keys.fsync,
    }
    found = "; ".join(words for words, differs in differences.items() if differs)
    return [f"This is a scaled-down or altered trial of MLPerf Storage's {model.name}: {found}."] if found else []


def _warnings(workload: Workload, layout: CheckpointLayout, steps: int) -> list[str]:
    keys = workload.checkpoint
    count = _count(workload, steps)
    sized = workload.model.sized
    reads = keys.num_checkpoints_read
    left = min(count, keys.keep_last or count)
    warnings = _unlike_mlperf(workload, layout)
    if layout.subset:
        warnings.append(
            f"The checkpoints are a subset: the shares of {layout.ranks:,} of {layout.whole_ranks:,} ranks, "
            f"{format_bytes(layout.written_bytes())} of {format_bytes(layout.whole_bytes())}."
        )
    if steps and not count:
        length = f"{plural(workload.train.epochs, 'epoch')} of {plural(steps, 'step')}"
        warnings.append(f"No checkpoint is due in {length}{', so none is restored' * bool(reads)}.")
    if 0 < left < reads:
        warnings.append(f"The run leaves {plural(left, 'checkpoint')}, so its {reads} restores read some again.")
    if count and sized and not keys.randomize_tensor:
        warnings.append("checkpoint.randomize_tensor is false: storage that compresses or deduplicates writes little.")
    return warnings


def _host_memory(workload: Workload, layout: CheckpointLayout, ranks: list[int]) -> int:
    if workload.checkpoint.writer not in TORCH_WRITERS:
        return 0
    if workload.workflow.train or workload.checkpoint.num_checkpoints_write:
        return sum(layout.files(ranks).values())
    return sum(max(layout.files([rank]).values(), default=0) for rank in ranks)


def check_place(workload: Workload, cluster: Cluster) -> None:
    """Refuse, before any work, checkpoints that cannot be written. Every rank calls this."""
    keys = workload.checkpoint
    layout = layout_of(workload, cluster.size)
    _check_keys(workload)
    if layout.misfit:
        raise UsageError(layout.misfit)
    if keys.asynchronous and workload.workflow.train and cluster.size > 1:
        load_mpi("checkpoint.asynchronous", threads=True)
    if keys.writer in TORCH_WRITERS:
        needed = _host_memory(workload, layout, cluster.neighbours)
        available = available_memory_bytes()
        if needed > available:
            smaller = "checkpoint.mode=subset" if keys.writer == "torch" else "a smaller model"
            raise UsageError(
                f"checkpoint.writer={keys.writer} holds {format_bytes(needed)} of tensors on "
                f"{cluster.hosts[cluster.rank]}, which has {format_bytes(available)} of memory available. "
                f"Use checkpoint.writer=stream, more hosts, or {smaller}."
            )
        need("torch", f"checkpoint.writer={keys.writer}")
    backend = checkpoint_backend(workload)
    if workload.workflow.train or keys.num_checkpoints_write:
        where = f"on rank {cluster.rank} ({cluster.hosts[cluster.rank]}), " if cluster.rank else ""
        backend.check_writable(keys.checkpoint_folder, f"{where}checkpoint.checkpoint_folder")
        backend.check_writing(write_options(workload), max(layout.files([cluster.rank]).values(), default=0))
    if keys.num_checkpoints_read:
        backend.check_reading(read_options(workload))


def _check_store(store: CheckpointStore, layout: CheckpointLayout, cluster: Cluster, steps: int) -> None:
    workload = store.workload
    epochs, each = all_due(store.workload, steps)
    due = (name for name in store.publisher.names() if moment_of(name)[0] in epochs and moment_of(name)[1] in each)
    replaced = []
    for name in due:
        with store.publisher.watched(cluster, f"looking at {store.path(name)}"):
            replaced.append(sum(stamp.size for stamp in store.survey(name)[1].values()))
    is_local = store.backend.kind(store.place) in _LOCAL
    files = layout.files(cluster.neighbours if is_local else range(cluster.size))
    count = _most_at_once(workload, len(epochs) * len(each))
    # One that is replaced stays until its successor is whole, and with keep_last until the run comes to its name.
    freed = 0 if workload.checkpoint.keep_last else sum(replaced) - max(replaced, default=0)
    freed += store.publisher.leftover_bytes()
    what = f"checkpointing ({count:,} at once; checkpoint.keep_last bounds that)" if count > 2 else "checkpointing"
    store.backend.check_space(store.place, what, count * sum(files.values()), count * len(files), freed)


def check_room(workload: Workload, cluster: Cluster, steps: int) -> list[str]:
    """Refuse the checkpoints of epochs of so many steps, or 0 with no training, unless they fit. Return warnings."""
    keys = workload.checkpoint
    layout = layout_of(workload, cluster.size)
    with closing(CheckpointStore(workload)) as store:
        looks = cluster.rank == 0 if store.backend.same_on_every_host else cluster.is_host_leader
        if _count(workload, steps) and looks:
            _check_store(store, layout, cluster, steps)
        elif runs_alone(workload) and not keys.num_checkpoints_write and cluster.rank == 0:
            find_stored(store, layout)
    warnings = _warnings(workload, layout, steps)
    if keys.recovery_rank_shift and keys.num_checkpoints_read and len(set(cluster.hosts)) == 1:
        warnings.append("checkpoint.recovery_rank_shift avoids no cache here: all ranks are on one host.")
    return warnings


class PlannedCheckpoints(Model):
    """A plan's checkpoints. The defaults are those of a run that has none."""

    count: int = means("Checkpoints to write.", default=0)
    bytes_per_checkpoint: int | None = means("The size of one.", default=None)
    bytes_written: int = means("In all writes.", default=0)
    read_count: int = means("Restores.", default=0)
    bytes_read: int = means("In all restores.", default=0)
    space_bytes: int = means("The most that the checkpoints take at once.", default=0)
    parameters: int | None = means("Of the model, if its layers are given.", default=None)
    ranks: int | None = means("That write.", default=None)
    whole_ranks: int | None = means("The ranks of the run that they are a part of.", default=None)
    whole_bytes: int | None = means("Of one checkpoint of that run.", default=None)
    largest_rank_bytes: int | None = means("The largest part of a checkpoint that one rank writes.", default=None)
    tensor_memory_bytes: int = means("That `checkpoint.writer=torch` or `dcp` needs on that rank.", default=0)


def plan_checkpoints(workload: Workload, ranks: int, steps: int) -> tuple[PlannedCheckpoints, list[str]]:
    """Return a plan's section for epochs of so many steps, or 0 with no training; and warnings."""
    keys = workload.checkpoint
    count = _count(workload, steps)
    if not workload.workflow.checkpoint:
        return PlannedCheckpoints(), []
    _check_keys(workload)
    layout = layout_of(workload, ranks)
    each = layout.written_bytes()
    largest = layout.largest_share()
    warnings = _warnings(workload, layout, steps)
    reads = keys.num_checkpoints_read * (count > 0 or runs_alone(workload))
    space = _most_at_once(workload, count) * each
    if layout.misfit:
        warnings.insert(0, f"The checkpoints are planned for {plural(layout.ranks, 'rank')}: {layout.misfit}")
    backend = checkpoint_backend(workload)
    try:
        backend.check_writing(write_options(workload), max(layout.files([0]).values(), default=0))
    except UsageError as refusal:  # This is only a warning, since the run may be meant for another host.
        warnings.append(f"A run here would be refused: {refusal}")
    free = backend.free_bytes(keys.checkpoint_folder)
    if free is not None and space > free:
        warnings.append(f"The checkpoints do not fit: {keys.checkpoint_folder} has {format_bytes(free)} free.")
    return PlannedCheckpoints(
        count=count,
        bytes_per_checkpoint=each,
        bytes_written=count * each,
        read_count=reads,
        bytes_read=reads * each,
        space_bytes=space,
        parameters=layout.parameters or None,
        ranks=layout.ranks,
        whole_ranks=layout.whole_ranks,
        whole_bytes=layout.whole_bytes(),
        largest_rank_bytes=largest,
        tensor_memory_bytes=largest if keys.writer in TORCH_WRITERS else 0,
    ), warnings
