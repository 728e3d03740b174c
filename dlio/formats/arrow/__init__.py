"""Arrow IPC, which Feather and Hugging Face's datasets use. A sample is a row, by the same rules as in Parquet."""

from dlio.formats.arrow.reading import index_of
from dlio.formats.arrow.scanning import describe, scan
from dlio.formats.arrow.writing import ArrowWriter
from dlio.formats.format import Format

FORMAT = Format("Arrow", "indexed", ("lz4", "zstd"), scan, index_of, ArrowWriter, describe)
