"""Finds keys that were set but change nothing, so that none is ignored in silence."""

from dlio.workload.schema import Workload, changed, completed, declared_keys, value_of

_SHAPING = (
    "dataset.num_subfolders_train",
    "dataset.file_prefix",
    "dataset.record_length_bytes_stdev",
    "dataset.record_dims",
    "dataset.record_element_type",
    "dataset.compression",
    "dataset.compression_level",
    "dataset.enable_chunking",
    "dataset.chunk_size",
    "dataset.chunk_dims",
    "dataset.compress_ratio",
    "dataset.dedup_ratio",
)
_READING = (
    "reader.read_threads",
    "reader.interleave_files",
    "reader.transfer_size",
    "reader.odirect",
    "reader.queue_bytes",
    "reader.shuffle_size",
    "reader.shuffle_bytes",
    "reader.read_type",
    "reader.cache",
    "reader.verify",
    "reader.collective_groups",
    "reader.collective_gap_bytes",
    "storage.engine",
    "storage.added_latency",
    "storage.bandwidth_limit",
    "storage.mpiio_hints",
)
LOADER_ACCESS = {"tensorflow": "stream", "pytorch": "indexed"}


def idle_without_training(workload: Workload) -> list[str]:
    """Return a warning for the keys that only training uses, in a run that only generates."""
    used = (
        "reader.read_threads",
        "reader.file_access",
        "reader.prefetch_size",
        "train.seed",
        "train.seed_change_epoch",
    )
    sections = ("reader.", "train.", "checkpoint.", "workflow.checkpoint", "workflow.profiling")
    idle = changed(workload, *(key for key, _ in declared_keys() if key.startswith(sections) and key not in used))
    return [f"Nothing is trained, so these have no effect: {', '.join(idle)}."] if idle else []


def without_reading(workload: Workload) -> tuple[Workload, list[str]]:
    """Return a synthetic workload with the keys that only reading uses at rest, and a warning that names them."""
    reader = workload.reader
    preprocessing = ("reader.read_threads",) if reader.preprocess_time and not reader.computation_threads else ()
    idle = changed(workload, *(key for key in _READING if key not in preprocessing))
    idle += ["reader.file_access"] * (reader.file_access == "collective")
    defaults = Workload.model_construct()
    rested = completed(workload, {key: value_of(defaults, key) for key in idle})
    if reader.computation_threads and not reader.preprocess_time:
        idle.append("reader.computation_threads")
    if not workload.workflow.generate_data:
        idle += changed(workload, *(key for key in _SHAPING if "record_dims" not in key and "type" not in key))
    return rested, [f"Nothing is read, so these have no effect: {', '.join(idle)}."] if idle else []


def idle_keys(workload: Workload, *, from_manifest: bool) -> list[str]:
    """Return a warning for each such key of a workload whose format and access are known."""
    dataset, reader, train, workflow = workload.dataset, workload.reader, workload.train, workload.workflow
    chunking = ("dataset.enable_chunking", "dataset.chunk_size", "dataset.chunk_dims")
    csv = ("dataset.csv_header", "dataset.csv_delimiter", "dataset.csv_decimal")
    buffer = ("reader.shuffle_size", "reader.shuffle_bytes")
    collective = ("reader.collective_groups", "reader.collective_gap_bytes")
    checkpoint = tuple(key for key, _ in declared_keys() if key.startswith("checkpoint."))
    chunked = dataset.enable_chunking or dataset.compression != "none"
    loader_access = LOADER_ACCESS.get(reader.data_loader or "", reader.access)
    rules: list[tuple[bool, tuple[str, ...], str]] = [
        (not from_manifest, _SHAPING, "it shapes generated files, and these are read as they are"),
        (dataset.format != "hdf5", chunking, "only HDF5 has chunks"),
        (bool(dataset.chunk_dims), ("dataset.chunk_size",), "dataset.chunk_dims is set"),
        (not chunked, ("dataset.chunk_size",), "dataset.enable_chunking is false"),
        (dataset.compression in ("none", "lzf"), ("dataset.compression_level",), "this compression has no levels"),
        (bool(dataset.record_dims), ("dataset.record_length_bytes_stdev",), "dataset.record_dims is set"),
        (dataset.format == "csv", ("dataset.key", "dataset.record_element_type"), "a CSV sample is a row of float64"),
        (dataset.format == "csv", ("dataset.compress_ratio", "dataset.dedup_ratio"), "CSV is text of random digits"),
        (dataset.format != "csv", csv, "the format is not CSV"),
        (dataset.format not in ("npz", "npy", "hdf5"), ("dataset.sample_axis",), "this format holds no array"),
        (dataset.format not in ("tfrecord", "hdf5", "npz"), ("dataset.key",), "this format names no samples"),
    ]
    if workflow.train:
        rules += [
            (reader.access != loader_access, ("reader.data_loader",), "reader.access is set"),
            (reader.access == "indexed", (*buffer, "reader.interleave_files"), "reader.access is indexed"),
            (reader.sample_shuffle == "off", buffer, "reader.sample_shuffle is off"),
            (not train.overlap, ("reader.queue_bytes",), "train.overlap is false"),
            (not train.computation_time, ("train.compute", "train.computation_time_stdev"), "a step takes no time"),
            (not reader.preprocess_time, ("reader.preprocess_time_stdev",), "reader.preprocess_time is 0"),
            (not workflow.checkpoint, checkpoint, "workflow.checkpoint is false"),
            (
                workload.checkpoint.steps_between_checkpoints is not None,
                ("checkpoint.epochs_between_checkpoints",),
                "checkpoint.steps_between_checkpoints is set",
            ),
            (reader.file_access != "collective", collective, "reader.file_access is not collective"),
            (workload.storage.engine != "mpiio", ("storage.mpiio_hints",), "storage.engine is not mpiio"),
            (not workflow.profiling, ("profiling.logdir",), "workflow.profiling is false"),
        ]
        if reader.prefetch_size:
            rules += [
                (not train.overlap, ("reader.prefetch_size",), "train.overlap is false"),
                (reader.queue_bytes is not None, ("reader.prefetch_size",), "reader.queue_bytes is set"),
            ]
    reasons: dict[str, str] = {}
    for applies, keys, reason in rules:
        for key in changed(workload, *keys) if applies else ():
            reasons.setdefault(key, reason)
    return [f"{key} has no effect: {reason}." for key, reason in reasons.items()]
