"""Limits far above real use, so that a corrupt length or a bomb is refused before it takes the host's memory."""

from dlio.errors import DlioError
from dlio.units import format_bytes

LARGEST_HEADER_BYTES = 1 << 20  # of a NumPy array
LARGEST_ROW_BYTES = 64 << 20  # of CSV
LARGEST_SCATTERED_BYTES = 16 << 30  # an array that must be loaded whole
MOST_FILES = 10**9  # in a generated dataset
MOST_SYNTHETIC_FILES = 10**8
SMALL_CHUNK_BYTES = 1 << 10  # HDF5 and pyarrow take more memory than this to track each chunk that they write
MOST_SMALL_HDF5_CHUNKS = 1 << 20  # in a generated file
MOST_SMALL_PARQUET_CHUNKS = 1 << 17
LARGEST_WRITTEN_WHOLE_BYTES = 4 << 30  # a row group, or a row of HDF5 chunks
_MOST_EXPANSION = 2000  # deflate expands at most 1,032 times
_FREE_BYTES = 256 << 20  # what any file may expand to, however small it is


def check_expansion(path: str, decoded_bytes: int, file_bytes: int) -> None:
    """Refuse a file that claims, or gives, far more data than it can hold."""
    if decoded_bytes > _FREE_BYTES + _MOST_EXPANSION * file_bytes:
        raise DlioError(
            f"{path} has {format_bytes(file_bytes)} and expands to {format_bytes(decoded_bytes)} or more, beyond the "
            f"limit of {_MOST_EXPANSION:,} times its size plus {format_bytes(_FREE_BYTES)}. "
            "It is corrupt, or too empty to test storage with."
        )
