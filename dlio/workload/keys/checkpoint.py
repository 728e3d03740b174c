"""The `checkpoint` keys, and the `model` keys, which size a checkpoint."""

import functools
from typing import TYPE_CHECKING, Annotated, Any, Literal

from dlio.workload.keys import UnusedKeyRule, completed
from dlio.workload.keys.real_model import RealModelKeys
from dlio.workload.keys.storage import Place
from dlio.workload.section import Section, declare
from dlio.workload.validation import After, Before, Limits
from dlio.workload.values import Count, Limit, Seconds, Size, SizeOrZero, Threads, Whole, Word

if TYPE_CHECKING:
    from dlio.workload.schema import Workload

TORCH_WRITERS = ("torch", "dcp")  # They hold real tensors.


def _zero_if_unset(value: Any) -> Any:
    return 0 if str(value).strip() in ("-1", "-1.0") else value  # DLIO writes "none" as -1


def _at_most_a_million(value: int | None) -> int | None:
    if value and value > 10**6:
        raise ValueError("should be at most 1,000,000")
    return value


def _at_most_a_gibibyte(value: int) -> int:
    if value > 1 << 30:
        raise ValueError("should be at most 1GiB, since each thread holds one request in memory")
    return value


def _no_class(value: str) -> str:
    raise ValueError("names a subclass of DLIO's own code, which cannot run here. Choose a checkpoint.writer instead")


ELEMENT_BYTES = {"fp16": 2, "bf16": 2, "fp32": 4, "fp64": 8, "int8": 1, "uint8": 1}
Datatype = Annotated[Literal["fp16", "bf16", "fp32", "fp64", "int8", "uint8"], Word]
Times = Annotated[Whole, Before(_zero_if_unset), After(_at_most_a_million)]
DegreeOrUnset = Annotated[Limit, After(_at_most_a_million)]
Degree = Annotated[Count, After(_at_most_a_million)]
RequestSize = Annotated[Size, After(_at_most_a_gibibyte)]
_KSM = "No effect: it tunes how DLIO shares the memory of its tensors."


class Ksm(Section):
    """DLIO's `checkpoint.ksm` keys, which are accepted and have no effect."""

    madv_mergeable_id: int | None = declare(None, _KSM)
    high_ram_trigger: float | None = declare(None, _KSM)
    low_ram_exit: float | None = declare(None, _KSM)
    await_time: float | None = declare(None, _KSM)


class CheckpointKeys(Section):
    """When checkpoints are written and restored, and how."""

    checkpoint_folder: Place = declare("checkpoints", "Where checkpoints go.")
    steps_between_checkpoints: Limit = declare(None, "Write one every so many steps of an epoch. Unset: after epochs.")
    checkpoint_after_epoch: Count = declare(1, "The first epoch, counted from 1, that writes checkpoints.")
    epochs_between_checkpoints: Count = declare(1, "From then on, write one every so many epochs.")
    num_checkpoints_write: Times = declare(0, "How many a run without training writes.")
    num_checkpoints_read: Times = declare(0, "How many are restored and verified at the end of the run.")
    time_between_checkpoints: Annotated[Seconds, Before(_zero_if_unset)] = declare(
        0.0, "Seconds between those writes and restores."
    )
    fsync: bool = declare(
        True, "Wait until a checkpoint is on the storage. Without it, figures are marked as not durable."
    )
    mode: Annotated[Literal["default", "subset"], Word] = declare(
        "default", "`subset`: the ranks write their shares of a larger run, which `model.parallelism` describes."
    )
    recovery_rank_shift: bool = declare(False, "Each rank restores what a rank on the next host wrote.")
    cache: Annotated[Literal["evict", "keep"], Word] = declare(
        "evict", "Whether to drop a checkpoint from the page cache before it is restored."
    )
    keep_last: Limit = declare(
        None,
        "Remove this run's older checkpoints, so that this many stay. Unset: all, but 2 with `train.duration`.",
    )
    asynchronous: bool = declare(False, "Write in the background while training goes on.")
    writer: Annotated[Literal["stream", "torch", "dcp"], Word] = declare(
        "stream",
        "`stream` makes the bytes as it writes them. `torch` holds real tensors and calls `torch.save`. `dcp` shards "
        "them over all ranks and calls `torch.distributed.checkpoint`.",
    )
    write_threads: Threads = declare(2, "Threads of each rank that make bytes and write them to a file system.")
    read_threads: Threads = declare(4, "Threads of each rank that read a checkpoint and verify it.")
    transfer_size: RequestSize | None = declare(
        None,
        "No write or read of a checkpoint is larger. Unset: 1 MiB; 16 MiB with PyTorch; in a bucket, `part_bytes`.",
    )
    odirect: bool = declare(False, "Write and restore checkpoints with O_DIRECT, past the page cache.")
    randomize_tensor: bool = declare(True, "False: every byte is the same, so the storage may compress it away.")
    rank_sync: bool = declare(False, "No effect: a checkpoint's time is always the slowest rank's.")
    type: Annotated[Literal["rank_zero", "all_ranks"], Word] | None = declare(
        None, "No effect, as in DLIO: `model.parallelism` decides which ranks write."
    )
    checkpoint_mechanism_classname: Annotated[str, After(_no_class)] | None = declare(
        None, "Refused: such a class builds on DLIO's own code."
    )
    ksm: Ksm = Ksm()


class Parallelism(Section):
    """How a model is spread over ranks, which decides the files that each one writes, and the slices that it loads."""

    tensor: Degree = declare(1, "Ranks that share each layer.")
    pipeline: Degree = declare(1, "Stages that the layers are dealt to.")
    data: DegreeOrUnset = declare(None, "Replicas of the model. Unset: as many as the ranks make.")
    zero_stage: Annotated[Whole, Limits(le=3)] = declare(
        0, "0: one replica writes all. 1 and 2: all ranks share the optimiser's state. 3: they share the model too."
    )

    @property
    def replica_ranks(self) -> int:
        """The ranks that hold one copy of the model between them."""
        return self.tensor * self.pipeline

    def ranks_that_fit(self, ranks: int) -> int:
        """Return `ranks`, or the next number that makes whole replicas, or as many as `data` asks for."""
        return self.replica_ranks * (self.data or -(-ranks // self.replica_ranks))


class Transformer(Section):
    """The shape of a transformer, from which its number of parameters follows."""

    vocab_size: Count = declare(32000, "Tokens in the vocabulary.")
    hidden_size: Count = declare(2048, "The width of the model.")
    ffn_hidden_size: Count = declare(8192, "The width of its feed-forward layers.")
    num_attention_heads: Count = declare(32, "Attention heads.")
    num_kv_heads: Count = declare(8, "Key and value heads.")


class ModelKeys(RealModelKeys):
    """The model, as far as it sets the size of a checkpoint."""

    type: str | None = declare(None, "A label. With `transformer` and `num_layers`, `model_size_bytes` is not used.")
    model_size_bytes: SizeOrZero = declare(0, "A file of this size from each rank that writes a checkpoint.")
    num_layers: DegreeOrUnset = declare(None, "Layers. A checkpoint or a generated model then holds a transformer.")
    model_datatype: Datatype = declare("fp16", "The type of a transformer's parameters.")
    optimizer_datatype: Datatype = declare("fp32", "The type of the optimiser's three values for each parameter.")
    layer_parameters: tuple[SizeOrZero, ...] = declare((), "The bytes of each tensor of a layer, in place of those.")
    optimization_groups: tuple[SizeOrZero, ...] = declare(
        (), "Groups of optimiser state, in place of a transformer's. A rank writes three times each one's bytes."
    )
    parallelism: Parallelism = Parallelism()
    transformer: Transformer = Transformer()

    @property
    def sized(self) -> bool:
        """Whether the keys give a checkpoint's size. If not, it is the four small files of 2020."""
        return bool(self.model_size_bytes or self.num_layers or any(self.optimization_groups))


@functools.cache
def _keys_of(section: type[Section], prefix: str) -> tuple[str, ...]:
    plain = (name for name, field in section.declared.items() if not isinstance(field.default, Section))
    return tuple(f"{prefix}.{name}" for name in plain)


def runs_alone(workload: "Workload") -> bool:
    """Return whether the run writes or reads checkpoints with no training."""
    workflow = workload.workflow
    keys = workload.checkpoint
    asked = keys.num_checkpoints_write or keys.num_checkpoints_read or not workflow.generate_data
    return workflow.checkpoint and not workflow.train and bool(asked)


def with_bounded_room(workload: "Workload") -> "Workload":
    """Return a workload whose checkpoints cannot fill the storage, however many `train.duration` leaves time for."""
    keys = workload.checkpoint
    writes = workload.workflow.checkpoint and (workload.workflow.train or keys.num_checkpoints_write)
    if not writes or not workload.train.duration or keys.keep_last:
        return workload
    return completed(workload, {"checkpoint.keep_last": max(2, keys.num_checkpoints_read)})


def model_rules(workload: "Workload") -> list[UnusedKeyRule]:
    """Return the cases in which `model` keys do not size a checkpoint."""
    model = workload.model
    shape = _keys_of(Transformer, "model.transformer")
    spread = _keys_of(Parallelism, "model.parallelism")
    types = ("model.model_datatype", "model.optimizer_datatype")
    sizes = ("model.model_size_bytes", "model.num_layers", "model.layer_parameters", "model.optimization_groups")
    large = ("checkpoint.mode", "checkpoint.randomize_tensor", "checkpoint.write_threads", "checkpoint.read_threads")
    no_size = "no model.num_layers, model.model_size_bytes or model.optimization_groups gives a checkpoint's size"
    return [
        (not workload.workflow.checkpoint, (*sizes, *types, *shape, *spread), "workflow.checkpoint is false"),
        (not model.sized, (*spread, *large), no_size),
        (not model.num_layers, (*shape, *types, "model.layer_parameters"), "model.num_layers is unset"),
        (model.type == "transformer" and bool(model.num_layers), sizes[:1], "model.type is transformer"),
        (bool(model.layer_parameters), types[:1], "model.layer_parameters is set"),
        (bool(model.optimization_groups), types[1:], "model.optimization_groups is set"),
        (
            bool(model.layer_parameters and model.optimization_groups),
            shape,
            "model.layer_parameters and model.optimization_groups are set",
        ),
    ]


def unused_key_rules(workload: "Workload") -> list[UnusedKeyRule]:
    """Return the cases in which `checkpoint` and `model` keys have no effect."""
    keys = workload.checkpoint
    training = workload.workflow.train
    writes = keys.num_checkpoints_write
    reads = keys.num_checkpoints_read

    def named(*names: str) -> tuple[str, ...]:
        return tuple(f"checkpoint.{name}" for name in names)

    ksm = _keys_of(Ksm, "checkpoint.ksm")
    in_training = ("steps_between_checkpoints", "checkpoint_after_epoch", "epochs_between_checkpoints", "asynchronous")
    writing = named("keep_last", "randomize_tensor", "write_threads")
    by_steps = keys.steps_between_checkpoints is not None
    return [
        (
            not workload.workflow.checkpoint,
            _keys_of(CheckpointKeys, "checkpoint") + ksm,
            "workflow.checkpoint is false",
        ),
        *model_rules(workload),
        (not training, named(*in_training), "workflow.train is false"),
        (by_steps, named("epochs_between_checkpoints"), "checkpoint.steps_between_checkpoints is set"),
        (training, named("num_checkpoints_write"), "the steps and epochs of the training decide when to write"),
        (training and not reads, named("time_between_checkpoints"), "training runs between the checkpoints"),
        (keys.odirect, named("cache"), "checkpoint.odirect is true"),
        (keys.writer in TORCH_WRITERS, named("write_threads", "read_threads"), f"checkpoint.writer is {keys.writer}"),
        (
            keys.writer == "dcp",
            _keys_of(Parallelism, "model.parallelism"),
            "checkpoint.writer=dcp divides every tensor evenly over all ranks",
        ),
        (not reads, named("recovery_rank_shift", "read_threads"), "checkpoint.num_checkpoints_read is 0"),
        (not reads and not keys.fsync, named("cache"), "checkpoint.num_checkpoints_read is 0"),
        (not training and not writes, writing, "nothing is written"),
        (True, named("rank_sync"), "a checkpoint's time is always the slowest rank's"),
        (True, named("type"), "model.parallelism decides which ranks write, as it does in DLIO"),
        (True, ksm, "it tunes how DLIO shares the memory of its tensors"),
    ]
