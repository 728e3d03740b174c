"""Every workload key, declared once. docs/workloads.md lists them from here."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo

from dlio.workload.values import (
    Axis,
    Count,
    Delimiter,
    ElementType,
    EngineName,
    FileName,
    Folder,
    FormatName,
    Hint,
    HintName,
    Limit,
    Rate,
    Ratio,
    Seconds,
    Seed,
    Shuffle,
    Size,
    SizeOrZero,
    Threads,
    Whole,
    Word,
)


def _key(default: Any, meaning: str, **limits: Any) -> Any:
    return Field(default, description=meaning, **limits)


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)


class Workflow(_Section):
    generate_data: bool = _key(False, "Generate the dataset first, or reuse a whole one that matches.")
    train: bool = _key(True, "Run the training loop.")
    checkpoint: bool = _key(False, "Write checkpoints while training.")
    profiling: bool = _key(False, "Write each rank's trace of waits, steps, syncs and checkpoints.")
    debug: bool = _key(False, "Log at the debug level on the command line.")


class Dataset(_Section):
    data_folder: Folder = _key("data", "A folder, with or without `train/`; for reading, also one file or a glob.")
    format: FormatName | None = _key(
        None,
        "`tfrecord`, `hdf5`, `npz`, `npy`, `csv` or a plug-in's. Unset: from the files; `tfrecord` to generate.",
    )
    num_files_train: Count | None = _key(None, "Files. Unset: all that are found; 8 when generating.")
    num_samples_per_file: Count | None = _key(None, "Unset: found from the files; 1 when generating.")
    num_subfolders_train: Whole = _key(0, "Deal generated files into this many subfolders.", le=10**6)
    file_prefix: FileName = _key("img", "How the names of generated files begin.")
    record_length_bytes: Size | None = _key(
        None, "Bytes a sample. Unset: found from the files; 64 KiB when generating."
    )
    record_length_bytes_stdev: SizeOrZero = _key(
        0, "Standard deviation of that: by sample in TFRecord, by file in the formats that hold a rectangle."
    )
    record_dims: tuple[Count, ...] = _key((), "The shape of a generated sample, in place of its length.", max_length=31)
    record_element_type: ElementType = _key("uint8", "The NumPy type of a generated sample.")
    compression: Annotated[Literal["none", "gzip", "zlib", "lzf", "zip", "bz2", "xz"], Word] = _key(
        "none", "For generating. Reading finds it from the files."
    )
    compression_level: Whole = _key(4, "From 0 to 9.", le=9)
    enable_chunking: bool = _key(False, "Generate chunked HDF5. Compression and `chunk_dims` imply it.")
    chunk_size: SizeOrZero = _key(0, "Bytes a chunk. 0: one sample, up to 4 MiB.")
    chunk_dims: tuple[Count, ...] = _key((), "The shape of a chunk, with or without the samples' axis first.")
    compress_ratio: Ratio = _key(
        1.0, "How many times smaller a compressor can make generated samples, up to 20.", le=20
    )
    dedup_ratio: Ratio = _key(1.0, "How many times smaller deduplication can make them.")
    keep_files: bool = _key(True, "False: after training, remove the files that this same run generated.")
    key: str | None = _key(
        None,
        "The feature or array that holds the samples. Unset: `image`, `records`, `records_0` or `x`; "
        "else the whole TFRecord record, or the file's only array.",
    )
    csv_header: bool | None = _key(None, "Whether a CSV file's first row names its columns. Unset: judged from it.")
    csv_delimiter: Delimiter | None = _key(None, "One mark, or `tab` or `space`. Unset: judged from each file.")
    csv_decimal: Literal[".", ","] | None = _key(None, "The decimal mark. Unset: judged from each file.")
    sample_axis: Axis | None = _key(
        None, "The axis of an NPZ or NPY array that counts samples. Unset: the first, or the last where DLIO wrote it."
    )
    index_cache: bool = _key(True, "Keep the index of a dataset in the user's cache folder, for later runs.")


class Reader(_Section):
    batch_size: Count = _key(1, "Samples a step, for each accelerator.")
    access: Annotated[Literal["stream", "indexed"], Word] | None = _key(
        None,
        "`stream` reads files front to back; `indexed` reads each sample on its own. "
        "Unset: from `data_loader`; else `stream` for TFRecord and CSV, `indexed` for the rest.",
    )
    data_loader: Annotated[Literal["tensorflow", "pytorch", "synthetic"], Word] | None = _key(
        None,
        "Whose access pattern to emulate: `stream` for `tensorflow`, `indexed` for `pytorch`. "
        "`synthetic` reads nothing.",
    )
    use_framework_loader: bool = _key(
        False, "Read with the real `tf.data` (for `stream`) or PyTorch `DataLoader` (for `indexed`)."
    )
    file_access: Annotated[Literal["multi", "shared", "collective"], Word] | None = _key(
        None,
        "`multi` deals whole files to ranks, `shared` deals samples. "
        "Unset: `shared` for `indexed` or with fewer files than ranks, else `multi`. "
        "`collective` deals as unset does, and one rank reads for each group.",
    )
    collective_groups: Count | None = _key(None, "Groups of ranks for `collective`. Unset: one for each host.")
    collective_gap_bytes: SizeOrZero | None = _key(
        None, "The widest gap that a collective read crosses. Unset: what takes as long to read as a request takes."
    )
    read_threads: Threads = _key(1, "Requests in flight at once, for each accelerator.")
    computation_threads: Threads | None = _key(
        None, "Threads that decode and preprocess. Unset: the thread that read a sample does it."
    )
    interleave_files: Threads | None = _key(None, "Files that `stream` reads at once. Unset: `read_threads`.")
    transfer_size: Size | None = _key(None, "No request is larger.")
    odirect: bool = _key(False, "Read with O_DIRECT, past the page cache.")
    prefetch_size: Whole = _key(2, "The queue has room for at least this many batches.")
    queue_bytes: Size | None = _key(
        None, "Bound on queued and in-flight data, in place of `prefetch_size`. One batch is always admitted."
    )
    file_shuffle: Shuffle = _key("off", "Shuffle the order of files: by `train.seed`, or anew for each run.")
    sample_shuffle: Shuffle = _key("off", "Shuffle samples: all of them for `indexed`, in a buffer for `stream`.")
    shuffle_size: Count = _key(1024, "Samples in the shuffle buffer of `stream`.")
    shuffle_bytes: Size | None = _key(None, "The size of that buffer in bytes, in place of `shuffle_size`.")
    drop_last: bool = _key(False, "Stop all ranks at the shortest rank's last full batch.")
    read_type: Annotated[Literal["on_demand", "memory"], Word] = _key(
        "on_demand", "`memory`: each rank keeps what it read in the first epoch, and later epochs read nothing."
    )
    preprocess_time: Seconds = _key(0.0, "Seconds that a thread sleeps for each sample.")
    preprocess_time_stdev: Seconds = _key(0.0, "Standard deviation of that.")
    cache: Annotated[Literal["evict", "keep"], Word] = _key(
        "evict", "Whether to drop the dataset from the page cache before each epoch."
    )
    verify: Annotated[Literal["checksum", "content", "none"], Word] = _key(
        "checksum",
        "`checksum` checks those of TFRecord and stored NPZ. "
        "`content` also compares each byte of a generated dataset's samples with the seed.",
    )


class Storage(_Section):
    engine: EngineName = _key("pread", "How bytes move: `pread`, `aiofiles`, `io_uring`, `mpiio` or a plug-in's.")
    added_latency: Seconds | None = _key(None, "Seconds added to each read request.")
    bandwidth_limit: Rate | None = _key(None, "Bytes a second that each rank may read.")
    mpiio_hints: dict[HintName, Hint] = _key({}, "Hints for `mpiio`, each set as `storage.mpiio_hints.NAME=VALUE`.")
    stall_timeout: Seconds = _key(
        300.0, "End the run if an open, a read or a write, or a rank, does not answer for so many seconds. 0: never."
    )


class Train(_Section):
    epochs: Count = _key(1, "Passes over the dataset.")
    computation_time: Seconds = _key(0.0, "Seconds a step.")
    computation_time_stdev: Seconds = _key(0.0, "Standard deviation of that.")
    compute: Annotated[Literal["sleep", "busy"], Word] = _key("sleep", "Whether a step sleeps or keeps a core busy.")
    accelerators_per_rank: Threads = _key(1, "Each step takes this many batches, and a rank's readers scale with it.")
    overlap: bool = _key(True, "False: read, then compute, in turn.")
    total_training_steps: Limit = _key(None, "End each epoch after this many steps.")
    seed: Seed = _key(123, "Decides the generated bytes, the shuffles and the varying times.")
    seed_change_epoch: bool = _key(True, "Shuffle anew for each epoch.")


class Checkpoint(_Section):
    checkpoint_folder: Folder = _key("checkpoints", "Where checkpoints go.")
    steps_between_checkpoints: Limit = _key(None, "Write one every so many steps of an epoch. Unset: after epochs.")
    checkpoint_after_epoch: Count = _key(1, "The first epoch, counted from 1, that writes checkpoints.")
    epochs_between_checkpoints: Count = _key(1, "From then on, write one every so many epochs.")
    fsync: bool = _key(False, "Wait until each checkpoint file is on the storage.")


class Model(_Section):
    name: str | None = _key(None, "A label, kept in the result.")
    type: str | None = _key(None, "A label, kept in the result.")


class Metric(_Section):
    au: float = _key(0.9, "The accelerator utilisation, from 0 to 1, at which a run counts as well fed.", gt=0, le=1)


class Output(_Section):
    folder: Folder = _key("output", "Where `result.json` goes.")


class Profiling(_Section):
    logdir: Folder = _key("logdir", "Where traces go.")


class Workload(_Section):
    """What to generate, read and emulate. It is frozen; make one with `load_workload`."""

    workflow: Workflow = Workflow.model_construct()
    dataset: Dataset = Dataset.model_construct()
    reader: Reader = Reader.model_construct()
    storage: Storage = Storage.model_construct()
    train: Train = Train.model_construct()
    checkpoint: Checkpoint = Checkpoint.model_construct()
    metric: Metric = Metric.model_construct()
    output: Output = Output.model_construct()
    profiling: Profiling = Profiling.model_construct()
    model: Model = Model.model_construct()
    framework: Annotated[Literal["tensorflow", "pytorch"], Word] | None = _key(None, "A label, kept in the result.")


def declared_keys() -> Iterator[tuple[str, FieldInfo]]:
    """Yield each dotted key with its declaration."""
    for name, field in Workload.model_fields.items():
        if isinstance(field.default, _Section):
            for key, inner in type(field.default).model_fields.items():
                yield f"{name}.{key}", inner
        else:
            yield name, field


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
    for key, value in values.items():
        section, name = key.split(".")
        workload = workload.model_copy(update={section: getattr(workload, section).model_copy(update={name: value})})
    return workload
