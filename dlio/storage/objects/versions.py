"""What indexing knew of a dataset's objects, for the answer to each GET to be checked against."""

import functools
import hashlib
from contextlib import suppress
from email.utils import parsedate_to_datetime

import numpy as np

from dlio._native.columns import Ints
from dlio.errors import DlioError, resized


def tag_number(etag: str) -> int:
    """Return 64 bits that stand for an ETag, however it is quoted, or 0 where there is none."""
    bare = etag.removeprefix("W/").strip('"')
    return int.from_bytes(hashlib.blake2b(bare.encode(), digest_size=8).digest(), signed=True) if bare else 0


@functools.lru_cache(1024)
def seconds_of(date: str) -> float:
    """Return an HTTP date as seconds since 1970, or 0 for anything else."""
    with suppress(ValueError):
        return parsedate_to_datetime(date).timestamp()
    return 0


class ExpectedVersions:
    """A listing gives the objects' `tags`. A generated dataset is not listed, and has `newest` in their place.

    That is the server's time when the manifest was read. An object that was written later has been replaced.
    """

    def __init__(self, sizes: Ints, tags: Ints | None = None, *, newest: float = 0) -> None:
        self._sizes = sizes
        self._generated = tags is None
        self._tags = np.zeros(len(sizes), np.int64) if tags is None else tags
        self._newest = newest

    def check(self, file: int, path: str, size: int | None, etag: str, modified: float) -> None:
        """Raise unless a server's answer is from the object that was indexed. It may lack any of the three facts."""
        expected_size = int(self._sizes[file])
        expected_tag = int(self._tags[file])
        tag = tag_number(etag)
        other_size = size not in (None, expected_size)
        if size is not None and other_size and self._generated:
            raise resized(path, size, expected_size)
        has_tags = tag and expected_tag
        replaced = tag != expected_tag if has_tags else 0 < self._newest < modified
        if other_size or replaced:
            raise DlioError(
                f"{path} was replaced after it was indexed, so its samples cannot be found in it. "
                "Run again when nothing is writing to the dataset."
            )
        if self._generated and not expected_tag:
            self._tags[file] = tag  # dates have whole seconds, and this catches a change within one
