"""Every workload key, declared once. docs/workloads.md lists them from here."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic.fields import Field, FieldInfo

from dlio.workload.keys import Section, declare
from dlio.workload.keys.checkpoint import Checkpoint, Model
from dlio.workload.keys.dataset import Dataset
from dlio.workload.keys.profiling import Profiling
from dlio.workload.keys.storage import Storage
from dlio.workload.values import (
    Count,
    Distribution,
    ElementType,
    Folder,
    Interval,
    Limit,
    Seconds,
    Seed,
    Shuffle,
    Size,
    SizeOrZero,
    Threads,
    Whole,
    Word,
)


class Workflow(Section):
    generate_data: bool = declare(False, "Generate the dataset first, or reuse a whole one that matches.")
    train: bool = declare(True, "Run the training loop.")
    evaluation: bool = declare(False, "After epochs, take steps on the files in `valid/`.")
    checkpoint: bool = declare(False, "Write checkpoints while training, or alone if `train` is false.")
    profiling: bool = declare(False, "Write a trace and TensorBoard's scalars, and run `profiling.profiler`.")
    debug: bool = declare(False, "Log at the debug level on the command line.")


class Reader(Section):
    batch_size: Count = declare(1, "Samples a step, for each accelerator.")
    batch_size_eval: Count = declare(1, "The same, in an evaluation.")
    access: Annotated[Literal["stream", "indexed"], Word] | None = declare(
        None,
        "`stream` reads files front to back; `indexed` reads each sample on its own. "
        "Unset: from `data_loader`; else `stream` for TFRecord and CSV, `indexed` for the rest.",
    )
    data_loader: Annotated[Literal["tensorflow", "pytorch", "dali", "native_dali", "synthetic"], Word] | None = declare(
        None,
        "Whose access pattern to emulate: `stream` for `tensorflow` and `native_dali`, "
        "`indexed` for `pytorch` and `dali`. `synthetic` reads nothing.",
    )
    use_framework_loader: bool = declare(
        False, "Read with the real `tf.data` (for `stream`) or PyTorch `DataLoader` (for `indexed`)."
    )
    file_access: Annotated[Literal["multi", "shared", "collective"], Word] | None = declare(
        None,
        "`multi` deals whole files to ranks, `shared` deals samples. "
        "Unset: `shared` for `indexed` or with fewer files than ranks, else `multi`. "
        "`collective` deals as unset does, and one rank reads for each group.",
    )
    collective_groups: Count | None = declare(None, "Groups of ranks for `collective`. Unset: one for each host.")
    collective_gap_bytes: SizeOrZero | None = declare(
        None, "The widest gap that a collective read crosses. Unset: what takes as long to read as a request takes."
    )
    read_threads: Threads = declare(1, "Requests in flight at once, for each accelerator.")
    computation_threads: Threads | None = declare(
        None, "Threads that decode and preprocess. Unset: the thread that read a sample does it."
    )
    interleave_files: Threads | None = declare(None, "Files that `stream` reads at once. Unset: `read_threads`.")
    transfer_size: Size | None = declare(None, "No request is larger.")
    odirect: bool = declare(False, "Read with O_DIRECT, past the page cache.")
    dont_use_mmap: bool = declare(False, "Read `mmap_indexed_binary` with the engine, as any other format.")
    prefetch_size: Whole = declare(2, "The queue has room for at least this many batches.")
    queue_bytes: Size | None = declare(
        None, "Bound on queued and in-flight data, in place of `prefetch_size`. One batch is always admitted."
    )
    file_shuffle: Shuffle = declare("off", "Shuffle the order of files: by `train.seed`, or anew for each run.")
    sample_shuffle: Shuffle = declare("off", "Shuffle samples: all of them for `indexed`, in a buffer for `stream`.")
    shuffle_size: Count = declare(1024, "Samples in the shuffle buffer of `stream`.")
    shuffle_bytes: Size | None = declare(None, "The size of that buffer in bytes, in place of `shuffle_size`.")
    drop_last: bool = declare(False, "Stop all ranks at the shortest rank's last full batch.")
    read_type: Annotated[Literal["on_demand", "memory"], Word] = declare(
        "on_demand", "`memory`: each rank keeps what it read in the first epoch, and later epochs read nothing."
    )
    preprocess_time: Seconds = declare(0.0, "Seconds that a thread sleeps for each sample.")
    preprocess_time_stdev: Seconds = declare(0.0, "Standard deviation of that.")
    preprocess_time_distribution: Distribution = declare("normal", "How it varies.")
    transformed_record_dims: tuple[Count, ...] = declare(
        (), "Cut or repeat each sample to this shape once it is read.", max_length=31
    )
    transformed_record_element_type: ElementType = declare("uint8", "The NumPy type that its bytes are then seen as.")
    pin_memory: bool = declare(True, "Copy a real step's batches to a GPU from pinned memory.")
    multiprocessing_context: Annotated[Literal["fork", "spawn", "forkserver"], Word] = declare(
        "fork", "DLIO's, with no effect."
    )
    cache: Annotated[Literal["evict", "keep"], Word] = declare(
        "evict", "Whether to drop the dataset from the page cache before each epoch."
    )
    verify: Annotated[Literal["checksum", "content", "none"], Word] = declare(
        "checksum",
        "`checksum` checks those of TFRecord and stored NPZ. "
        "`content` also compares each byte of a generated dataset's samples with the seed.",
    )


class Train(Section):
    epochs: Count = declare(1, "Passes over the dataset.")
    computation_time: Seconds = declare(0.0, "Seconds a step.")
    computation_time_stdev: Seconds = declare(0.0, "Standard deviation of that.")
    computation_time_distribution: Distribution = declare("normal", "How it varies.")
    computation_time_shape: tuple[Seconds, ...] = declare(
        (), "Measured times to draw from, in place of that distribution. They are fitted to the mean and the deviation."
    )
    compute: Annotated[Literal["sleep", "busy", "model"], Word] = declare(
        "sleep", "Whether a step sleeps, keeps a core busy, or runs the network `model.name`."
    )
    phase: Annotated[Literal["training", "inference"], Word] | None = declare(
        None, "What a real step does. Unset: training, unless the framework or the model can only infer."
    )
    warmup_steps: Whole = declare(2, "Real steps on synthetic input before the first epoch, off the clock.")
    accelerators_per_rank: Threads = declare(
        1, "Each step takes this many batches, and a rank's readers scale with it."
    )
    overlap: bool = declare(True, "False: read, then compute, in turn.")
    total_training_steps: Limit = declare(None, "End each epoch after this many steps.")
    seed: Seed = declare(123, "Decides the generated bytes, the shuffles and the varying times.")
    seed_change_epoch: bool = declare(True, "Shuffle anew for each epoch.")
    # No key. An epoch begins so far into each rank's share and goes round, so that a trial reads what others did not.
    skipped_samples: int = Field(0, exclude=True)


class Evaluation(Section):
    eval_time: Seconds = declare(0.0, "Seconds a step.")
    eval_time_stdev: Seconds = declare(0.0, "Standard deviation of that.")
    eval_time_distribution: Distribution = declare("normal", "How it varies.")
    eval_after_epoch: Count = declare(1, "The first epoch, counted from 1, that an evaluation follows.")
    epochs_between_evals: Count = declare(1, "From then on, evaluate every so many epochs.")


class Metric(Section):
    au: float = declare(0.9, "The accelerator utilisation, from 0 to 1, at which a run counts as well fed.", gt=0, le=1)
    exclude_start_steps: Whole = declare(1, "Steps at the start of each epoch that AU leaves out.")
    exclude_end_steps: Whole = declare(0, "Steps at the end of each epoch that AU leaves out.")
    size_rule: Annotated[Literal["mlperf"], Word] | None = declare(
        None, "Say whether the dataset is as large as MLPerf Storage requires."
    )


class Output(Section):
    folder: Folder = declare("output", "Where `result.json` and `summary.json` go.")
    log_file: Folder | None = declare(None, "A file there, to which rank 0 adds its log.")


class Monitor(Section):
    frequency: Interval = declare(0.0, "Seconds between samples of CPU, memory, disks, network and GPUs. 0: none.")


class Workload(Section):
    """What to generate, read and emulate. It is frozen; make one with `load_workload`."""

    workflow: Workflow = Workflow.model_construct()
    dataset: Dataset = Dataset.model_construct()
    reader: Reader = Reader.model_construct()
    storage: Storage = Storage.model_construct()
    train: Train = Train.model_construct()
    evaluation: Evaluation = Evaluation.model_construct()
    checkpoint: Checkpoint = Checkpoint.model_construct()
    metric: Metric = Metric.model_construct()
    output: Output = Output.model_construct()
    profiling: Profiling = Profiling.model_construct()
    monitor: Monitor = Monitor.model_construct()
    model: Model = Model.model_construct()
    framework: Annotated[Literal["tensorflow", "pytorch", "onnxruntime", "openvino"], Word] | None = declare(
        None, "What runs a real step. Unset: the model's own, or `pytorch`. With an emulated step, a label."
    )


def declared_keys(section: type[Section] = Workload, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield each dotted key with its declaration."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from declared_keys(type(field.default), f"{prefix}{name}.")
        elif not field.exclude:
            yield f"{prefix}{name}", field


def value_of(workload: Workload, key: str) -> Any:
    """Return the value of a dotted key."""
    value: Any = workload
    for name in key.split("."):
        value = getattr(value, name)
    return value


def changed(workload: Workload, *keys: str) -> list[str]:
    """Return those of `keys` that are not at their defaults."""
    defaults = Workload.model_construct()
    return [key for key in keys if value_of(workload, key) != value_of(defaults, key)]


def completed(workload: Workload, values: Mapping[str, Any]) -> Workload:
    """Return a copy with `values`, which the program itself worked out and so are not checked again."""

    def put(section: Any, names: list[str], value: Any) -> Any:
        inner = put(getattr(section, names[0]), names[1:], value) if names[1:] else value
        return section.model_copy(update={names[0]: inner})

    for key, value in values.items():
        workload = put(workload, key.split("."), value)
    return workload


def at_rest(workload: Workload, *keys: str) -> Workload:
    """Return a copy with `keys` at their defaults."""
    defaults = Workload.model_construct()
    return completed(workload, {key: value_of(defaults, key) for key in keys})
