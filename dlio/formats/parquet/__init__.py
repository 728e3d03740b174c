"""Parquet, by pyarrow. A sample is the values of a row's selected columns, end to end."""

from dlio.formats.format import Format
from dlio.formats.parquet.reading import ParquetIndex
from dlio.formats.parquet.scanning import describe, scan
from dlio.formats.parquet.writing import ParquetWriter

FORMAT = Format("Parquet", "stream", ("snappy", "gzip", "lz4", "zstd"), scan, ParquetIndex, ParquetWriter, describe)
