"""The layouts of files that were indexed before, kept in the user's cache folder. It is safe to delete."""

import functools
import glob
import hashlib
import os
import pickle
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dlio import formats
from dlio._native.columns import Ints
from dlio.formats.packed import DeltaBuffers
from dlio.resources import cache_folder, prune_cache
from dlio.storage.backend import Backend
from dlio.workload.keys.dataset import DatasetKeys

# The file holds this line, the SHA-256 of the rest, a pickle of the skeletons and the arrays' types and
# lengths, and the bytes of the four arrays.
_VERSION = b"dlio index 4\n"
# The cache keeps the most recently used indexes, up to this number and this total size.
_MOST_INDEXES = 64
_MOST_BYTES = 2 << 30
_SCAN_KEYS = (
    "first_key",
    "split",
    "sample_axis",
    "num_samples_per_file",
    "csv_header",
    "csv_delimiter",
    "csv_decimal",
    "parquet",
    "decode_images",
    "num_dset_per_record",
)


class Cached(NamedTuple):
    """Layouts, and the stamp that each one's file had."""

    parts: DeltaBuffers
    stamps: Ints

    def numbers_of(self, stamps: Ints) -> Ints:
        """Return the number of the layout that has each stamp, or -1."""
        order = np.argsort(self.stamps)
        numbers = order.take(np.searchsorted(self.stamps, stamps, sorter=order), mode="clip")
        numbers[(self.stamps[numbers] != stamps) | (stamps == 0)] = -1
        return numbers


@functools.cache
def _code_times() -> list[int]:
    """Return when each file of the code that makes layouts was changed. A process keeps the code that it began with."""
    package = os.path.dirname(formats.__file__)
    files = [f"{folder}/{name}" for folder, _, names in os.walk(package) for name in names if name.endswith(".py")]
    files += glob.glob(f"{glob.escape(os.path.dirname(package))}/_native/*.so")
    return [os.stat(file).st_mtime_ns for file in sorted(files)]


class IndexCache:
    """The cache file of one dataset. Only a run with the same code, keys and place finds it again."""

    def __init__(self, backend: Backend, keys: DatasetKeys, name: str, *, generated: bool, skips: bool) -> None:
        self._place = backend.resolved(backend.place)
        values = [getattr(keys, key) for key in _SCAN_KEYS]
        digest = hashlib.sha256(
            repr((self._place, keys.role, name, generated, skips, values, _code_times(), np.__version__)).encode()
        ).hexdigest()
        self._path = cache_folder() / f"{digest[:32]}.index"

    def load(self) -> Cached | None:
        """Return the stored layouts, or None if they are missing, damaged, or open to other users' changes."""
        with suppress(OSError), self._path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.getuid() or status.st_mode & 0o022:  # Loading a pickle can run any code.
                return None
            head = file.read(len(_VERSION) + 32)
            if head != _VERSION + hashlib.file_digest(file, "sha256").digest():
                return None
            with suppress(OSError):
                os.utime(self._path)
            file.seek(len(head))
            skeletons, forms = pickle.load(file)
            arrays = [np.empty(length, dtype) for dtype, length in forms]
            for values in arrays:
                file.readinto(values.data)
            data, kinds, starts, stamps = arrays
            return Cached(DeltaBuffers(data, skeletons, kinds, starts), stamps)
        return None

    def save(self, cached: Cached) -> list[str]:
        """Store the layouts, unless the cache lies inside the dataset. Return a warning if that fails."""
        if not cached.stamps.any() or Path(os.path.realpath(self._path)).is_relative_to(self._place):
            return []
        parts = cached.parts
        draft = self._path.with_suffix(f".{os.urandom(4).hex()}.index")
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with open(os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+b") as file:
                body = file.seek(len(_VERSION) + 32)
                arrays = (parts.data, parts.kinds, parts.starts, cached.stamps)
                pickle.dump((parts.skeletons, [(values.dtype.str, len(values)) for values in arrays]), file)
                for values in arrays:
                    file.write(np.ascontiguousarray(values).data)
                file.seek(body)
                digest = hashlib.file_digest(file, "sha256").digest()
                file.seek(0)
                file.write(_VERSION + digest)
            draft.replace(self._path)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            reason = error.strerror or error
            return [f"The index is not cached in {self._path.parent} ({reason}), so each run makes it again."]
        prune_cache("*.index", _MOST_INDEXES, _MOST_BYTES)
        return []
