"""Parquet, by pyarrow. A sample is the values of a row's selected columns, end to end."""

from dlio._native.columns import Ints
from dlio._native.paths import Paths
from dlio.formats.base import Index, Layouts
from dlio.formats.format import Format
from dlio.formats.parquet.scanning import describe, scan
from dlio.formats.parquet.writing import ParquetWriter
from dlio.formats.tables.reading import TableIndex
from dlio.formats.tables.unifying import unified
from dlio.workload.loader_settings import LoaderSettings


def _index(paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> Index:
    return TableIndex(paths, file_bytes, unified(paths, file_bytes, layouts), settings)


FORMAT = Format("Parquet", "stream", ("snappy", "gzip", "lz4", "zstd"), scan, _index, ParquetWriter, describe)
