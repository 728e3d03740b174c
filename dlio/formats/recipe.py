"""Everything that decides the bytes of a generated dataset. The manifest stores it."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from dlio._native import csv_content, prng
from dlio._native.columns import Ints
from dlio._native.content import Content
from dlio.errors import UsageError
from dlio.formats.dedup import choose_pattern
from dlio.formats.limits import MOST_FILES
from dlio.workload.keys.dataset import (
    IMAGES,
    NAMED_ARRAYS,
    NUMPY_FORMATS,
    TABLES,
    WHOLE_FILES,
    WITHOUT_LEVELS,
    DatasetKeys,
    ExtraArray,
)
from dlio.workload.keys.parquet import expand_columns

SMALLEST_IMAGE_BYTES = 256
# Fields that came after version 1, with their defaults. At those, they are left out of a manifest, which earlier
# releases would refuse, and out of `identity`.
LATER_DEFAULTS = (
    ("random", 1),
    ("pieces", 0),
    ("empty", 0),
    ("fortran_order", False),
    ("extra_arrays", ()),
    ("chunk_dims_by_file", ()),
    ("absent_chunks", 0),
    ("chunk_run_length", 0),
    ("shard_samples", 0),
    ("tar_labels", True),
)


@dataclass(frozen=True)
class Column:
    """A column of a generated Parquet or Arrow file, with `size` values in each row."""

    name: str
    dtype: str
    size: int
    random: float = 1.0  # the share of its bytes in each group. The rest are zeros.
    pieces: int = 0  # If not 0, a row is a list of so many strings.
    empty: float = 0.0  # the share of rows whose bytes lie in the row before

    @property
    def element(self) -> np.dtype[np.generic]:
        return np.dtype({"string": "uint8", "binary": "uint8", "list": "float32"}.get(self.dtype, self.dtype))

    @property
    def row_bytes(self) -> int:
        return self.size * self.element.itemsize


@dataclass(frozen=True)
class Recipe:
    """The settings that decide a generated dataset: the `dataset.*` keys of the same names, and `train.seed`.

    A key that has no effect on the format is reset to its default, so that equal datasets have equal recipes.
    """

    format: str
    num_files_train: int
    num_samples_per_file: int
    num_subfolders_train: int
    file_prefix: str
    record_length_bytes: int
    record_length_bytes_stdev: int
    record_dims: tuple[int, ...]
    record_element_type: str
    compression: str
    compression_level: int
    enable_chunking: bool
    chunk_size: int
    chunk_dims: tuple[int, ...]
    compress_ratio: float
    dedup_ratio: float
    seed: int
    split: str = "train"  # the folder that the files lie in
    max_shape: tuple[int | None, ...] = ()
    num_dset_per_record: int = 1
    parquet_columns: tuple[Column, ...] = ()
    parquet_row_group_size: int | None = None
    fortran_order: bool = False
    extra_arrays: tuple[ExtraArray, ...] = ()
    chunk_dims_by_file: tuple[tuple[int, ...], ...] = ()
    absent_chunks: float = 0.0
    chunk_run_length: float = 0.0
    shard_samples: int = 0
    tar_labels: bool = True

    @classmethod
    def of(cls, keys: DatasetKeys, seed: int) -> "Recipe":
        """Return the recipe that the `dataset` keys and `train.seed` ask for."""
        name = keys.format or "tfrecord"
        by_file = keys.chunk_dims_by_file if name == "hdf5" else ()
        has_chunks = name in ("hdf5", "zarr")
        chunked = has_chunks and (
            keys.enable_chunking or bool(keys.chunk_dims or by_file or keys.max_shape) or keys.compression != "none"
        )
        chunked = chunked or (name == "hdf5" and bool(keys.absent_chunks or keys.chunk_run_length))
        shard_samples = keys.shard_samples if name == "zarr" else 0
        recipe = cls(
            format=name,
            num_files_train=keys.num_files_train or 8,
            num_samples_per_file=1 if name in WHOLE_FILES else keys.num_samples_per_file or 1,
            num_subfolders_train=keys.num_subfolders_train if keys.num_subfolders_train > 1 else 0,
            file_prefix=keys.file_prefix,
            record_length_bytes=keys.record_length_bytes or 65536,
            record_length_bytes_stdev=0 if keys.record_dims else keys.record_length_bytes_stdev,
            record_dims=keys.record_dims,
            record_element_type="uint8" if name in ("csv", *IMAGES) else keys.record_element_type,
            compression=keys.compression,
            compression_level=4 if keys.compression in WITHOUT_LEVELS else keys.compression_level,
            enable_chunking=chunked,
            chunk_size=keys.chunk_size if chunked and not (keys.chunk_dims or by_file) else 0,
            chunk_dims=keys.chunk_dims if chunked and not by_file else (),
            compress_ratio=1.0 if name == "csv" else keys.compress_ratio,
            dedup_ratio=1.0 if name == "csv" else keys.dedup_ratio,
            seed=seed,
            split=keys.role,
            max_shape=keys.max_shape if name == "hdf5" else (),
            num_dset_per_record=keys.num_dset_per_record if name == "hdf5" else 1,
            parquet_row_group_size=keys.parquet.row_group_size if name in TABLES else None,
            fortran_order=keys.fortran_order and name in NUMPY_FORMATS,
            extra_arrays=keys.extra_arrays if name in NAMED_ARRAYS else (),
            chunk_dims_by_file=by_file,
            absent_chunks=keys.absent_chunks if has_chunks else 0.0,
            chunk_run_length=keys.chunk_run_length if name == "hdf5" or shard_samples else 0.0,
            shard_samples=shard_samples,
            tar_labels=keys.tar_labels or name != "webdataset",
        )
        if name in TABLES and keys.parquet.columns:
            columns = tuple(
                Column(column.name, column.dtype, column.size, column.random, column.pieces, column.empty)
                for column in expand_columns(keys.parquet.columns)
            )
            recipe = replace(
                recipe,
                parquet_columns=columns,
                record_length_bytes=sum(column.row_bytes for column in columns),
                record_length_bytes_stdev=0,
                record_dims=(),
                record_element_type="uint8",
            )
        elif keys.record_dims:
            element = csv_content.FIELD_BYTES if name == "csv" else recipe.dtype.itemsize
            recipe = replace(recipe, record_length_bytes=math.prod(keys.record_dims) * element)
        if recipe.record_length_bytes % recipe.dtype.itemsize:
            raise UsageError(
                f"dataset.record_length_bytes is {recipe.record_length_bytes}, which is no whole number of "
                f"{recipe.record_element_type} values. Make it a multiple of {recipe.dtype.itemsize}."
            )
        if recipe.num_files_train > MOST_FILES:
            raise UsageError(
                f"{workload_key('num_files_train', recipe.split)} is {recipe.num_files_train:,}, beyond the limit of "
                f"{MOST_FILES:,}. Ask for fewer files, with a larger dataset.num_samples_per_file."
            )
        if recipe.samples * recipe.record_length_bytes >= 2**61:
            raise UsageError("the dataset would exceed 2 EiB, which no disk has space for. Ask for less.")
        if recipe.compress_ratio > 1 and recipe.record_length_bytes < 32 * recipe.compress_ratio:
            raise UsageError(
                f"samples of {recipe.record_length_bytes} bytes cannot both differ and shrink "
                f"{recipe.compress_ratio:g} times. Lower dataset.compress_ratio, or make them larger."
            )
        _content_of(recipe)  # raises if dedup_ratio is out of reach
        return recipe

    @property
    def samples(self) -> int:
        return self.num_files_train * self.num_samples_per_file

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype(self.record_element_type)

    def identity(self) -> dict[str, object]:
        """Return the values that a sweep names a dataset's folder after. They must not change between releases."""

        def stated(owner: object) -> dict[str, object]:
            return dict(item for item in vars(owner).items() if item not in LATER_DEFAULTS)

        columns = [
            ", ".join(f"{name}={value!r}" for name, value in stated(one).items()) for one in self.parquet_columns
        ]
        return stated(self) | {"parquet_columns": [f"Column({column})" for column in columns]}

    @property
    def rearranges_samples(self) -> bool:
        """Whether a sample that is read is not the bytes that were generated for its id."""
        return self.fortran_order or self.absent_chunks > 0 or any(column.empty for column in self.parquet_columns)

    def of_extra_array(self, array: ExtraArray) -> "Recipe":
        """Return the recipe whose samples are those of one of `extra_arrays`."""
        shared = ("format", "num_files_train", "num_samples_per_file", "compression_level", "fortran_order")
        values = {name: getattr(self, name) for name in shared} | array.by_name()
        del values["name"]
        keys = DatasetKeys.validated(values | {"role": self.split})
        try:
            return Recipe.of(keys, prng.derive(self.seed, f"array {array.name}"))
        except UsageError as error:
            raise UsageError(f"in {array.name} of dataset.extra_arrays, {error}") from None

    def _key_for(self, use: str) -> int:
        return prng.derive(self.seed, use if self.split == "train" else f"{self.split} {use}")

    @property
    def key(self) -> int:
        """The key of the random generator that gives the samples' bytes."""
        return self._key_for("bytes")

    @property
    def content(self) -> Content:
        return _content_of(self)

    @property
    def draws_each_sample(self) -> bool:
        """Whether a size is drawn for each sample. Otherwise one is drawn for each file."""
        return self.format in ("tfrecord", "megatron", "mds")

    def sizes(self, numbers: Ints) -> Ints:
        """Return the sample size for each of `numbers`: sample ids if `draws_each_sample`, and else file numbers."""
        mean = self.record_length_bytes
        element = self.dtype.itemsize * self.num_dset_per_record
        if not self.record_length_bytes_stdev:
            return np.broadcast_to(np.int64(mean), len(numbers))
        deviates = np.empty(len(numbers))
        each = 1 if self.draws_each_sample else self.num_samples_per_file
        prng.normals(deviates, self._key_for("sizes"), self.content.origins(numbers * each) // each)
        # Cut both tails alike, so that no sample is empty and the mean holds.
        reach = max(0, mean // element - (SMALLEST_IMAGE_BYTES if self.format in IMAGES else 1))
        steps = np.clip(np.rint(deviates * (self.record_length_bytes_stdev / element)), -reach, reach)
        sizes: Ints = mean + element * steps.astype(np.int64)
        return sizes

    def size_in(self, file: int) -> int:
        """Return the size of each sample of a file, in a format that draws one size for each file."""
        return int(self.sizes(np.array([file]))[0]) if self.record_length_bytes_stdev else self.record_length_bytes

    def chunk_dims_in(self, file: int) -> tuple[int, ...]:
        """Return the shape of a file's chunks, if the keys give one."""
        shapes = self.chunk_dims_by_file or (self.chunk_dims,)
        return shapes[file * len(shapes) // self.num_files_train]

    def shape_in(self, file: int) -> tuple[int, ...]:
        """Return the shape of each sample of a file, in a format that draws one size for each file."""
        return self.record_dims or (self.size_in(file) // self.dtype.itemsize,)


def workload_key(field: str, split: str = "train") -> str:
    """Return the key that sets a field of a recipe."""
    field = field.replace("_train", "_eval") if split == "valid" else field
    return "train.seed" if field == "seed" else f"dataset.{field.replace('parquet_', 'parquet.')}"


@functools.lru_cache(16)
def _content_of(recipe: Recipe) -> Content:
    varies_by = ("sample" if recipe.draws_each_sample else "file") if recipe.record_length_bytes_stdev else None
    counts = recipe.num_files_train, recipe.num_samples_per_file, recipe.record_length_bytes
    return Content(recipe.key, recipe.compress_ratio, *choose_pattern(recipe.dedup_ratio, *counts, varies_by))
