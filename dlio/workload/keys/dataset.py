"""The `dataset` keys."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic_core import ValidationError

from dlio.workload.keys import UnusedKeyRule
from dlio.workload.keys.parquet import Parquet
from dlio.workload.keys.storage import Place
from dlio.workload.section import REQUIRED, Section, declare, internal
from dlio.workload.validation import After, Around, Before, Limits
from dlio.workload.values import (
    Axis,
    Count,
    Delimiter,
    ElementType,
    FileName,
    Ratio,
    Seconds,
    Size,
    SizeOrZero,
    Threads,
    Whole,
    Word,
    own_or_added,
)

if TYPE_CHECKING:
    from dlio.workload.schema import Workload


class FormatTraits(NamedTuple):
    """What must be known of a built-in format before its module is imported."""

    names: str | None  # A regular expression for its files' names, in any case. None: a file may have any name.
    has_keys: bool = False  # Whether `dataset.key` chooses among arrays, columns or members.
    holds_arrays: bool = False  # Whether `dataset.sample_axis` applies.
    holds_images: bool = False  # Whether `dataset.decode_images` applies.
    extra: str | None = None  # The extra of dlio's that brings the packages which it needs.


# A format is implemented by `FORMAT` in the module `dlio.formats.<name>`. The table lies here because the keys are
# checked below that package.
FORMAT_TRAITS = {
    "tfrecord": FormatTraits(r"[.-]tfrec(ords?)?([.-].*)?$", has_keys=True, holds_images=True),
    "hdf5": FormatTraits(r"\.(h5|hdf5|hdf|he5|nc4?)$", has_keys=True, holds_arrays=True),
    "npz": FormatTraits(r"\.npz$", has_keys=True, holds_arrays=True),
    "npy": FormatTraits(r"\.npy$", holds_arrays=True),
    "csv": FormatTraits(r"\.[ct]sv(\.(gz|bz2|zip|xz))?$", has_keys=True),
    "jpeg": FormatTraits(r"\.jpe?g$", holds_images=True),
    "png": FormatTraits(r"\.png$", holds_images=True),
    "indexed_binary": FormatTraits(r"\.indexed_binary$"),
    "mmap_indexed_binary": FormatTraits(r"\.mmap_indexed_binary$"),
    "parquet": FormatTraits(r"\.(parquet|parq|pq)$", has_keys=True, holds_images=True, extra="parquet"),
    "webdataset": FormatTraits(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz)$", has_keys=True, holds_images=True),
    "files": FormatTraits(None, holds_images=True),
    "jsonl": FormatTraits(r"\.((jsonl|ndjson|ldjson)(\.(gz|bz2|xz|zstd?))?|json\.(gz|bz2|xz|zstd?))$", has_keys=True),
    "text": FormatTraits(r"\.(txt|text)(\.(gz|bz2|xz|zstd?))?$"),
    "arrow": FormatTraits(r"\.(arrows?|feather|ipc)$", has_keys=True, holds_images=True, extra="parquet"),
    "megatron": FormatTraits(r"\.bin$"),
    "zarr": FormatTraits(r"^(zarr\.json|\.zarray)$", has_keys=True, holds_arrays=True, extra="zarr"),
    "safetensors": FormatTraits(r"\.safetensors$", has_keys=True, holds_arrays=True),
    "mds": FormatTraits(r"\.mds(\.\w+)?$", has_keys=True, holds_images=True),
}
FORMATS = tuple(FORMAT_TRAITS)
IMAGES = ("jpeg", "png")
WHOLE_FILES = (*IMAGES, "files")  # In these formats a file is one sample.
TABLES = ("parquet", "arrow")  # The `dataset.parquet` keys apply to both.
NUMPY_FORMATS = ("npy", "npz")
NAMED_ARRAYS = tuple(name for name, traits in FORMAT_TRAITS.items() if traits.has_keys and traits.holds_arrays)
INDEXED_BINARY = ("indexed_binary", "mmap_indexed_binary")
Compression = Literal["none", "gzip", "zlib", "lzf", "zip", "bz2", "xz", "snappy", "lz4", "zstd"]
WITHOUT_LEVELS = ("none", "lzf", "snappy", "lz4")
FormatName = Annotated[str, Word, own_or_added("formats", FORMATS)]
# The keys that affect only how files are generated.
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
    "dataset.chunk_dims_by_file",
    "dataset.absent_chunks",
    "dataset.chunk_run_length",
    "dataset.shard_samples",
    "dataset.compress_ratio",
    "dataset.dedup_ratio",
    "dataset.max_shape",
    "dataset.fortran_order",
    "dataset.tar_labels",
    "dataset.extra_arrays",
    "dataset.parquet.row_group_size",
)


def _unlimited(value: Any) -> Any:
    return None if str(value).lower() in ("null", "none", "-1") else value


def _one_or_several(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return str(value) if isinstance(value, int) else value
    names = tuple(map(str, value))
    if not names or len(set(names)) < len(names):
        raise ValueError("should be a name, or a list of different names")
    return names


def _axis_or_file(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value.strip().lower() if isinstance(value, str) else value)
    except ValidationError:
        raise ValueError("should be an axis from -32 to 31, or the word file") from None


def traits_of(name: str | None) -> FormatTraits:
    """Return the traits of a format. A plug-in's has none of them."""
    return FORMAT_TRAITS.get(name or "", FormatTraits(None))


_ChunkShape = Annotated[tuple[Count, ...], Limits(min_length=1)]
_Share = Annotated[float, Limits(ge=0, lt=1)]
_RunLength = Annotated[float, Limits(ge=0, allow_inf_nan=False)]


class ExtraArray(Section):
    """An entry of `dataset.extra_arrays`. The keys mean what those of `dataset` do."""

    name: str = declare(REQUIRED, pattern=r"^[A-Za-z][A-Za-z0-9_]{0,63}$")  # It may become a folder's.
    record_length_bytes: Size | None = None
    record_dims: tuple[Count, ...] = declare((), max_length=31)
    record_element_type: ElementType = "uint8"
    compression: Annotated[Compression, Word] = "none"
    compress_ratio: Ratio = declare(1.0, le=20)
    enable_chunking: bool = False
    chunk_size: SizeOrZero = 0
    chunk_dims: tuple[Count, ...] = ()
    chunk_dims_by_file: tuple[_ChunkShape, ...] = ()
    absent_chunks: _Share = 0.0
    chunk_run_length: _RunLength = 0.0
    shard_samples: Whole = 0


def _named_apart(arrays: tuple[ExtraArray, ...]) -> tuple[ExtraArray, ...]:
    names = {array.name.lower() for array in arrays}
    if len(names) < len(arrays) or any(re.fullmatch(r"x|y|labels|records(_\d+)?", name) for name in names):
        raise ValueError("should have different names, and not x, y, labels or records, which generated files have")
    return arrays


class DatasetKeys(Section):
    """The `dataset` section: where the files are, how to generate them and how to interpret them."""

    data_folder: Place = declare("data", "A folder, with or without `train/`; for reading, also one file or a glob.")
    format: FormatName | None = declare(
        None,
        f"{', '.join(f'`{name}`' for name in FORMATS)} or a plug-in's. Unset: from the files; `tfrecord` to generate.",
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
        0, "Standard deviation of that: by sample in TFRecord, by file in the other formats."
    )
    record_length_bytes_resize: SizeOrZero = declare(0, "Cut or repeat each sample to this many bytes once it is read.")
    record_dims: tuple[Count, ...] = declare(
        (), "The shape of a generated sample, in place of its length.", max_length=31
    )
    record_element_type: ElementType = declare("uint8", "The NumPy type of a generated sample.")
    record_element_bytes: Count | None = declare(None, "No effect: `record_element_type` decides.")
    compression: Annotated[Compression, Word] = declare("none", "For generating. Reading finds it from the files.")
    compression_level: Whole = declare(4, "From 0 to 9.", le=9)
    enable_chunking: bool = declare(False, "Generate chunked HDF5. Compression, `chunk_dims` and `max_shape` imply it.")
    chunk_size: SizeOrZero = declare(0, "Bytes a chunk. 0: one sample, up to 4 MiB.")
    chunk_dims: tuple[Count, ...] = declare((), "The shape of a chunk, with or without the samples' axis first.")
    chunk_dims_by_file: tuple[_ChunkShape, ...] = declare(
        (), "Several `chunk_dims` for generated HDF5. Each is for an equal part of the files, in order."
    )
    absent_chunks: _Share = declare(0.0, "The share of a generated HDF5 or Zarr array's chunks that are not stored.")
    chunk_run_length: _RunLength = declare(
        0.0, "Store generated chunks in [runs of so many](generating.md#chunks), with the runs in reverse. 0: in order."
    )
    shard_samples: Whole = declare(0, "Generate Zarr in shards of so many samples. 0: a file for each chunk.")
    max_shape: tuple[Annotated[Count | None, Before(_unlimited)], ...] = declare(
        (), "The shape that a generated HDF5 sample may grow to; `null` is no limit."
    )
    num_dset_per_record: Count = declare(
        1, "An HDF5 sample is cut along its first axis into this many datasets, `records_0` and so on.", le=10_000
    )
    fortran_order: bool = declare(False, "Generate NPY and NPZ in Fortran order, so that an array is read whole.")
    tar_labels: bool = declare(True, "Generate a member `.cls` for each WebDataset sample. It takes 1 KiB.")
    extra_arrays: Annotated[tuple[ExtraArray, ...], After(_named_apart)] = declare(
        (), "[Further arrays](generating.md#several-arrays) to generate in HDF5, NPZ, safetensors or Zarr."
    )
    parquet: Parquet = Parquet()
    decode_images: bool = declare(False, "Decode images to RGB. False: a sample is its encoded bytes.")
    generation_buffer_size: SizeOrZero = declare(0, "No effect: files are generated in small blocks.")
    generation_threads: Threads | None = declare(
        None, "Files that each rank generates at once. Unset: its cores, or `reader.read_threads` if that is more."
    )
    settle_seconds: Seconds = declare(0.0, "Wait so long after generating, for a store that shows new files late.")
    skip_listing: bool = declare(False, "Warn if the files have to be listed. A dataset that dlio generated never is.")
    listing_validation_interval: Whole = declare(
        0, "Before training, ask the store for the first, the last and every nth generated file. 0: for none."
    )
    compress_ratio: Ratio = declare(
        1.0, "How many times smaller a compressor can make generated samples, up to 20.", le=20
    )
    dedup_ratio: Ratio = declare(1.0, "How many times smaller deduplication can make them.")
    keep_files: bool = declare(True, "False: after training, remove the files that this same run generated.")
    key: Annotated[str | tuple[str, ...], Before(_one_or_several)] | None = declare(
        None,
        "The feature, array, column, field or member that holds the samples, or a list of "
        "[several](datasets.md#several-keys). Unset: [chosen from the files](datasets.md#which-key).",
    )
    csv_header: bool | None = declare(None, "Whether a CSV file's first row names its columns. Unset: judged from it.")
    csv_delimiter: Delimiter | None = declare(None, "One mark, or `tab` or `space`. Unset: judged from each file.")
    csv_decimal: Literal[".", ","] | None = declare(None, "The decimal mark. Unset: judged from each file.")
    sample_axis: Annotated[Axis | Literal["file"], Around(_axis_or_file)] | None = declare(
        None,
        "The axis of an array that counts samples, or `file` to make each file one sample. "
        "Unset: [judged from the files](formats.md#arrays).",
    )
    index_cache: bool = declare(True, "Keep the index of a dataset in the user's cache folder, for later runs.")
    split: Annotated[str, Limits(min_length=1)] | None = declare(
        None, "The [split](datasets.md#splits) to train on, or `all`. Unset: `train`, where the files mark splits."
    )
    # Not a user's key. An evaluation sets it to `valid`, and puts its own counts in the `*_train` fields.
    role: Literal["train", "valid"] = internal("train")

    @property
    def all_keys(self) -> tuple[str, ...]:
        """The names in `key`, which may be none, one or several."""
        return (self.key,) if isinstance(self.key, str) else self.key or ()

    @property
    def first_key(self) -> str | None:
        """The key of the samples themselves. A format needs no other, since each key gets an index of its own."""
        return next(iter(self.all_keys), None)


def unused_key_rules(workload: "Workload", *, from_manifest: bool) -> list[UnusedKeyRule]:
    """Return the rules for `dataset` keys that have no effect. The dataset's format must already be known."""
    dataset = workload.dataset
    chunking = ("dataset.enable_chunking", "dataset.chunk_size", "dataset.chunk_dims", "dataset.max_shape")
    arranging = ("dataset.absent_chunks", "dataset.chunk_run_length")
    parquet = ("dataset.parquet.columns", "dataset.parquet.row_group_size")
    lengths = ("dataset.record_length_bytes_stdev", "dataset.record_dims", "dataset.record_element_type")
    unlisted = ("dataset.skip_listing", "dataset.listing_validation_interval")
    traits = traits_of(dataset.format)
    csv = ("dataset.csv_header", "dataset.csv_delimiter", "dataset.csv_decimal")
    by_file = dataset.format == "hdf5" and bool(dataset.chunk_dims_by_file)
    chunked = dataset.enable_chunking or dataset.compression != "none" or bool(dataset.max_shape)
    chunked = chunked or bool(dataset.absent_chunks or dataset.chunk_run_length)
    return [
        (not from_manifest, SHAPING, "it shapes generated files, and these are read as they are"),
        (not from_manifest, unlisted, "dlio did not generate these files, so they are all listed"),
        (dataset.format not in ("hdf5", "zarr"), chunking + arranging, "only HDF5 and Zarr have chunks"),
        (dataset.format != "hdf5", ("dataset.max_shape", "dataset.chunk_dims_by_file"), "the format is not HDF5"),
        (dataset.format != "zarr", ("dataset.shard_samples",), "the format is not Zarr"),
        (dataset.format == "zarr" and not dataset.shard_samples, ("dataset.chunk_run_length",), "each chunk is a file"),
        (by_file, ("dataset.chunk_size", "dataset.chunk_dims"), "dataset.chunk_dims_by_file is set"),
        (dataset.format not in NUMPY_FORMATS, ("dataset.fortran_order",), "the format is not NPY or NPZ"),
        (dataset.format != "webdataset", ("dataset.tar_labels",), "the format is not WebDataset"),
        (dataset.format not in NAMED_ARRAYS, ("dataset.extra_arrays",), "this format holds no named arrays"),
        (bool(dataset.chunk_dims), ("dataset.chunk_size",), "dataset.chunk_dims is set"),
        (not chunked and dataset.format != "zarr", ("dataset.chunk_size",), "dataset.enable_chunking is false"),
        (dataset.compression in WITHOUT_LEVELS, ("dataset.compression_level",), "this compression has no levels"),
        (bool(dataset.record_dims), ("dataset.record_length_bytes_stdev",), "dataset.record_dims is set"),
        (dataset.format == "csv", ("dataset.record_element_type",), "a CSV number is a float64"),
        (dataset.format == "csv", ("dataset.compress_ratio", "dataset.dedup_ratio"), "CSV is text of random digits"),
        (dataset.format != "csv", csv, "the format is not CSV"),
        (not traits.holds_arrays, ("dataset.sample_axis",), "this format holds no array"),
        (not traits.has_keys and not isinstance(dataset.key, tuple), ("dataset.key",), "this format names no samples"),
        (dataset.format != "hdf5", ("dataset.num_dset_per_record",), "the format is not HDF5"),
        (dataset.format not in TABLES, parquet, "the format is not Parquet or Arrow"),
        (dataset.format in TABLES and bool(dataset.parquet.columns), lengths, "dataset.parquet.columns is set"),
        (True, ("dataset.parquet.read_mode",), "Parquet is read by row groups"),
        (True, ("dataset.parquet.generation_batch_size",), "a row group is generated at a time"),
        (True, ("dataset.parquet.partition_by",), "generated files are not partitioned"),
        (not traits.holds_images, ("dataset.decode_images",), "this format holds no encoded images"),
        (dataset.format in IMAGES, ("dataset.record_element_type",), "an image is made of bytes"),
        (
            dataset.format in WHOLE_FILES and dataset.num_samples_per_file != 1,
            ("dataset.num_samples_per_file",),
            "each file is one sample",
        ),
        (
            dataset.record_element_bytes != np.dtype(dataset.record_element_type).itemsize,
            ("dataset.record_element_bytes",),
            "dataset.record_element_type decides the size of an element",
        ),
        (True, ("dataset.generation_buffer_size",), "files are generated in small blocks"),
        (dataset.format != "mmap_indexed_binary", ("reader.dont_use_mmap",), "this format is never mapped"),
        (bool(dataset.key) and not from_manifest, ("dataset.num_dset_per_record",), "dataset.key names one dataset"),
        (bool(dataset.key) and not from_manifest, ("dataset.parquet.columns",), "dataset.key names one column"),
    ]
