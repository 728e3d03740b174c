"""Zarr, in versions 2 and 3: an array is a folder with a file of metadata, and a file for each chunk or shard."""

from dlio.errors import UsageError
from dlio.formats.base import FileLayout
from dlio.formats.format import Format
from dlio.formats.recipe import Recipe
from dlio.formats.zarr.reading import describe, make_index
from dlio.formats.zarr.scanning import arrange
from dlio.formats.zarr.writing import make_writer
from dlio.storage.metered_file import MeteredFile
from dlio.workload.keys.dataset import DatasetKeys


def _scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    raise UsageError(f"{source.path} is only a part of a Zarr store. Set dataset.data_folder to the store's folder.")


FORMAT = Format("Zarr", "indexed", ("zstd", "gzip"), _scan, make_index, make_writer, describe, arrange=arrange)
