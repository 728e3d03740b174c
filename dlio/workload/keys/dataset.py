"""The `dataset` keys."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from dlio.workload.keys import Idle, Section, declare
from dlio.workload.keys.storage import Place
from dlio.workload.values import (
    Axis,
    Count,
    Delimiter,
    ElementType,
    FileName,
    Ratio,
    Size,
    SizeOrZero,
    Whole,
    Word,
    own_or_added,
)

if TYPE_CHECKING:
    from dlio.workload.schema import Workload

FORMATS = ("tfrecord", "hdf5", "npz", "npy", "csv")
FormatName = Annotated[str, Word, own_or_added("formats", FORMATS)]
OTHER_NAMES = {
    "dataset.record_length": "dataset.record_length_bytes",
    "dataset.record_length_stdev": "dataset.record_length_bytes_stdev",
    "dataset.record_length_resize": "dataset.record_length_bytes_resize",
    "dataset.hdf5.chunk_dims": "dataset.chunk_dims",
}
SHAPING = (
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


class Dataset(Section):
    data_folder: Place = declare("data", "A folder, with or without `train/`; for reading, also one file or a glob.")
    format: FormatName | None = declare(
        None,
        "`tfrecord`, `hdf5`, `npz`, `npy`, `csv` or a plug-in's. Unset: from the files; `tfrecord` to generate.",
    )
    num_files_train: Count | None = declare(None, "Files. Unset: all that are found; 8 when generating.")
    num_files_eval: Whole | None = declare(None, "Files in `valid/`. Unset: all that are found; none when generating.")
    num_samples_per_file: Count | None = declare(None, "Unset: found from the files; 1 when generating.")
    num_subfolders_train: Whole = declare(0, "Deal generated files into this many subfolders.", le=10**6)
    num_subfolders_eval: Whole = declare(0, "The same, in `valid/`.", le=10**6)
    file_prefix: FileName = declare("img", "How the names of generated files begin.")
    record_length_bytes: Size | None = declare(
        None, "Bytes a sample. Unset: found from the files; 64 KiB when generating."
    )
    record_length_bytes_stdev: SizeOrZero = declare(
        0, "Standard deviation of that: by sample in TFRecord, by file in the formats that hold a rectangle."
    )
    record_length_bytes_resize: SizeOrZero = declare(0, "Cut or repeat each sample to this many bytes once it is read.")
    record_dims: tuple[Count, ...] = declare(
        (), "The shape of a generated sample, in place of its length.", max_length=31
    )
    record_element_type: ElementType = declare("uint8", "The NumPy type of a generated sample.")
    compression: Annotated[Literal["none", "gzip", "zlib", "lzf", "zip", "bz2", "xz"], Word] = declare(
        "none", "For generating. Reading finds it from the files."
    )
    compression_level: Whole = declare(4, "From 0 to 9.", le=9)
    enable_chunking: bool = declare(False, "Generate chunked HDF5. Compression and `chunk_dims` imply it.")
    chunk_size: SizeOrZero = declare(0, "Bytes a chunk. 0: one sample, up to 4 MiB.")
    chunk_dims: tuple[Count, ...] = declare((), "The shape of a chunk, with or without the samples' axis first.")
    compress_ratio: Ratio = declare(
        1.0, "How many times smaller a compressor can make generated samples, up to 20.", le=20
    )
    dedup_ratio: Ratio = declare(1.0, "How many times smaller deduplication can make them.")
    keep_files: bool = declare(True, "False: after training, remove the files that this same run generated.")
    key: str | None = declare(
        None,
        "The feature or array that holds the samples. Unset: `image`, `records`, `records_0` or `x`; "
        "else the whole TFRecord record, or the file's only array.",
    )
    csv_header: bool | None = declare(None, "Whether a CSV file's first row names its columns. Unset: judged from it.")
    csv_delimiter: Delimiter | None = declare(None, "One mark, or `tab` or `space`. Unset: judged from each file.")
    csv_decimal: Literal[".", ","] | None = declare(None, "The decimal mark. Unset: judged from each file.")
    sample_axis: Axis | None = declare(
        None, "The axis of an NPZ or NPY array that counts samples. Unset: the first, or the last where DLIO wrote it."
    )
    index_cache: bool = declare(True, "Keep the index of a dataset in the user's cache folder, for later runs.")
    # No key. In the workload of an evaluation it is `valid`, and the keys for training hold those for evaluating.
    split: Literal["train", "valid"] = Field("train", exclude=True)


def idle(workload: "Workload", *, from_manifest: bool) -> list[Idle]:
    """The format must be known."""
    dataset = workload.dataset
    chunking = ("dataset.enable_chunking", "dataset.chunk_size", "dataset.chunk_dims")
    csv = ("dataset.csv_header", "dataset.csv_delimiter", "dataset.csv_decimal")
    chunked = dataset.enable_chunking or dataset.compression != "none"
    return [
        (not from_manifest, SHAPING, "it shapes generated files, and these are read as they are"),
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
