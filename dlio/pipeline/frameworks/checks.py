"""What a framework's loader cannot do with a workload."""

from dlio.errors import UsageError
from dlio.extras import need
from dlio.storage.backend import Backend
from dlio.workload.keys import changed
from dlio.workload.keys.dataset import IMAGES, INDEXED_BINARY
from dlio.workload.keys.reader import OPEN_PATTERN_KEYS
from dlio.workload.loader_settings import LoaderSettings

# Without one of these, the run would measure something other than what was asked for.
_ONLY_THE_POOL = (
    *OPEN_PATTERN_KEYS,
    "reader.odirect",
    "reader.read_type",
    "reader.on_error",
    "storage.engine",
    "storage.added_latency",
    "storage.bandwidth_limit",
    "train.overlap",
)
LIBRARIES = {"tfrecord": "tensorflow", "hdf5": "h5py", "npz": "numpy", "npy": "numpy", "csv": "pandas"}
LIBRARIES |= dict.fromkeys(IMAGES, "PIL") | dict.fromkeys(INDEXED_BINARY, "numpy")


def refusal(reason: str, remedy: str = "") -> UsageError:
    instead = f"{remedy}, or read" if remedy else "Read"
    return UsageError(f"reader.use_framework_loader: {reason}. {instead} with dlio's own pool.")


def check_keys(backend: Backend, settings: LoaderSettings) -> None:
    """Refuse what cannot work. The format and the access may be still unknown."""
    reader = settings.reader
    name = settings.dataset.format
    asked = changed(settings, *_ONLY_THE_POOL)
    asked += ["reader.file_access=collective"] * (reader.file_access == "collective")
    asked += ["reader.verify=content"] * (reader.verify == "content")
    asked += ["reader.data_loader=synthetic"] * (reader.data_loader == "synthetic")
    asked += ["a list in dataset.key"] * (len(settings.dataset.all_keys) > 1)
    asked += ["dataset.decode_images"] * (settings.dataset.decode_images and name == "tfrecord")
    if asked:
        raise refusal(f"a framework's loader cannot honour {', '.join(asked)}", "Leave that unset")
    remedy = "Leave it unset. dlio.torch_dataset and dlio.tf_dataset feed a framework from there."
    backend.check_mounted("reader.use_framework_loader=true", remedy)
    if name in ("parquet", "webdataset"):
        raise refusal(f"neither tf.data nor PyTorch's DataLoader has a reader for {name}")
    if name is not None and name not in LIBRARIES:
        raise refusal(f"no library is known for the format {name}")
    if name == "tfrecord" and (reader.access == "indexed" or (not reader.access and reader.data_loader == "pytorch")):
        raise refusal("PyTorch has no reader for TFRecord", "Use reader.access=stream")


def check_packages(settings: LoaderSettings) -> None:
    """The workload's format and access are known."""
    access = settings.reader.access
    name = str(settings.dataset.format)
    need("tensorflow" if access == "stream" else "torch", f"reader.use_framework_loader with {access} access")
    need(LIBRARIES[name], f"reader.use_framework_loader with {name} files")


def key_warnings(settings: LoaderSettings) -> list[str]:
    """The workload's format and access are known."""
    reader = settings.reader
    name = settings.dataset.format
    stream = reader.access == "stream"
    scattered = reader.access == "indexed" and reader.sample_shuffle != "off"
    rules = [
        (True, "reader.queue_bytes", "its queue is bounded in batches, by reader.prefetch_size"),
        (True, "reader.preprocess_time_stdev", "every sample takes the mean time"),
        (name != "tfrecord", "reader.transfer_size", "the format's library chooses the size of its requests"),
        (not stream, "reader.computation_threads", "a DataLoader's worker decodes what it has read"),
        (name in ("tfrecord", "npz"), "reader.verify", "the format's library always checks its checksums"),
        (name == "png", "reader.verify", "Pillow checks what it decodes, and nothing else is checked"),
    ]
    warnings = [
        f"{key} has no effect with a framework's loader: {reason}."
        for applies, key, reason in rules
        if applies and changed(settings, key)
    ]
    if stream and reader.read_threads > (reader.interleave_files or reader.read_threads):
        warnings.append("tf.data reads a file with one thread, so reader.interleave_files bounds reader.read_threads.")
    if not stream and name in ("npz", "csv") and settings.dataset.num_samples_per_file != 1:
        often = "nearly every sample" if scattered else "each worker that takes a sample from it"
        warnings.append(f"{'numpy.load' if name == 'npz' else 'pandas'} reads a whole file, and does so for {often}.")
    return warnings
