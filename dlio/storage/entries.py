"""What a backend tells of one file."""

from typing import NamedTuple


class Entry(NamedTuple):
    """A file in a listing."""

    path: str
    size: int  # It is -1 for what is not a plain file.
    tag: str  # It changes when the file is written.


class SmallFile(NamedTuple):
    """A file that was read whole. A file system gives only its `data`."""

    data: bytes
    version: int = 0  # It changes when the file is written again.
    read_at: float = 0  # By the server's clock, in seconds since 1970.
