"""The one interface to a place that holds files: a mounted file system, or an object store."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from dlio._native.columns import Ints
from dlio._native.paths import Paths
from dlio.cluster import Cluster
from dlio.meters.cache_residency import CacheResidency
from dlio.meters.mounts import Mount
from dlio.storage.catalog import Catalog
from dlio.storage.engines.pread import Engine
from dlio.storage.entries import Entry, SmallFile
from dlio.storage.lock import Lock
from dlio.storage.metered_file import FileOpener
from dlio.storage.options import ReadOptions, WriteOptions
from dlio.workload.keys import UnusedKeyRule

if TYPE_CHECKING:
    from dlio.meters.trace import Trace
    from dlio.storage.engines.writing import WriteEngine
    from dlio.storage.publisher import FolderRules, Publisher


class Backend(ABC):
    """The store that holds `place`. Paths are whole, as in `f"{place}/name"`, and a failure is a DlioError.

    Any thread may call any method. A method that is not abstract gives the right answer for a store without that
    feature, such as one with no page cache.
    """

    noun: str  # What messages call one of its files.
    sharing_advice: str  # What to do when ranks do not see the same files.
    same_on_every_host: bool  # Whether a path is sure to mean one file to all hosts.
    request_bytes: int  # The size of read at which a large file comes fastest.

    def __init__(self, place: str) -> None:
        self.place = place

    # The store itself.

    @abstractmethod
    def kind(self, path: str) -> str | None:
        """Return the type of the file system that holds `path`, such as `ext4`, or an object store's scheme."""

    def mount(self, path: str) -> Mount | None:
        """Return the mount that holds `path`, which need not exist."""
        return None

    def endpoint(self) -> str | None:
        """Return the URL of the server, for the result to record."""
        return None

    def is_durable(self, path: str, *, synced: bool) -> bool:
        """Return whether a file that has been written, with or without fsync, would outlast this host."""
        return True

    def unused_keys(self, *, checkpoints: bool) -> list[UnusedKeyRule]:
        """Return the keys of the dataset, or of the checkpoints, that have no effect in this kind of store."""
        return []

    @property
    def retries(self) -> int:
        """The requests that failed and were made again. An engine counts its own retries apart."""
        return 0

    def close(self) -> None:
        """Let go of connections, and cut short the calls that are waiting to try again."""
        return

    # Names.

    def absolute(self, place: str) -> str:
        """Return a folder, a file or a glob as it is named from any working directory."""
        return place

    def normalised(self, path: str) -> str:
        """Return a path with no `.` and no doubled or final slash."""
        return path

    def resolved(self, path: str) -> str:
        """Return an absolute path that passes through no link."""
        return path

    @abstractmethod
    def holds(self, path: str) -> bool:
        """Return whether a path lies in this store at all."""

    def may_exist(self, path: str) -> bool:
        """Return False if there is no such file or folder, and that is known without a request to a server."""
        return True

    # Listing.

    @abstractmethod
    def size(self, path: str) -> int | None:
        """Return a file's size, or None if there is no such file."""

    @abstractmethod
    def is_folder(self, path: str) -> bool:
        """Return whether there is such a folder. In an object store, there is for as long as it holds an object."""

    @abstractmethod
    def entries(self, folder: str) -> Iterator[Entry]:
        """Yield all that lies below a folder, at any depth."""

    @abstractmethod
    def paths_below(self, folder: str, enters: Callable[[str], bool] | None = None) -> Iterator[str]:
        """Yield the files below a folder, but not in hidden folders, nor in those that `enters` turns down."""

    @abstractmethod
    def catalog(self, check: Callable[[], None]) -> Catalog:
        """Return what lists a dataset's files by the million. Long work calls `check`, which may raise."""

    # Small files.

    @abstractmethod
    def get(self, path: str) -> bytes | None:
        """Return a small file, or None if it is not there."""

    @abstractmethod
    def find(self, path: str) -> SmallFile | None:
        """Like `get`, for an optional file. It also gives None if the store denies access, as S3 does to hide a key."""

    @abstractmethod
    def put(self, path: str, data: bytes) -> None:
        """Write a small file, which appears whole and is durable."""

    @abstractmethod
    def delete(self, paths: Iterable[str]) -> None:
        """Remove those of `paths` that are there."""

    # Reading.

    @abstractmethod
    def check_reading(self, options: ReadOptions) -> None:
        """Refuse a way of reading that this store, or this host, does not have."""

    @abstractmethod
    def check_mounted(self, setting: str, remedy: str) -> None:
        """Refuse a `setting` that needs the files to be on a mounted file system, if they are not."""

    @abstractmethod
    def read_engine_class(self, options: ReadOptions) -> type[Engine]:
        """Return the kind of engine that `read_engine` starts."""

    def direct_block(self, path: str, options: ReadOptions) -> int:
        """Return the multiple of bytes in which `path` must be read: 0 unless the options ask for O_DIRECT."""
        return 0

    @abstractmethod
    def read_engine(self, paths: Paths, options: ReadOptions, block: int) -> Engine:
        """Start an engine for one epoch or one restore. `block` is from `direct_block`."""

    @abstractmethod
    def file_opener(self, paths: Paths, transfer_size: int | None) -> FileOpener:
        """Return what opens these files off the clock, to index or inspect them."""

    # The page cache.

    def prepare_cache(
        self, paths: Paths, sizes: Ints, cluster: Cluster, *, evicts: bool, threads: int, engine_evicts: bool
    ) -> CacheResidency:
        """Measure how much of a dataset this host has cached, after evicting it if that is asked for.

        Every rank calls this. With `engine_evicts`, the files that `evicted_at_open` names are left to the engine.
        """
        return CacheResidency()

    def evicted_at_open(self, paths: Paths, sizes: Ints) -> int:
        """Return the size up to which a file is best evicted by the engine that opens it, or 0."""
        return 0

    def evict(self, path: str) -> None:
        """Drop one file from this host's page cache."""
        return

    def cached_bytes(self, sizes: dict[str, int]) -> float | None:
        """Return how much of these files this host has cached, if that can be known."""
        return None

    # Writing.

    def check_writable(self, folder: str, key: str) -> None:
        """Refuse a folder that cannot be made or written to, as far as that is known without trying."""
        return

    @abstractmethod
    def check_writing(self, options: WriteOptions, largest_bytes: int) -> None:
        """Refuse a way of writing that cannot work here for files of up to that size."""

    def free_bytes(self, folder: str) -> int | None:
        """Return the space that this user may still fill, if the store says."""
        return None

    def check_space(self, folder: str, what: str, size: int, files: int, reclaimed: int = 0) -> None:
        """Refuse to write `size` bytes in `files` files where they cannot fit, once `reclaimed` bytes are freed."""
        return

    def allocated_bytes(self, paths: Iterable[str]) -> int:
        """Return the space that removing these files would free, for `check_space`."""
        return 0

    def make_folder(self, folder: str) -> list[str]:
        """Make a folder and its ancestors. Return those that are new, the innermost first."""
        return []

    def remove_empty_folders(self, folders: Iterable[str]) -> None:
        """Remove those of `folders` that hold nothing."""
        return

    @abstractmethod
    def write_engine(self, options: WriteOptions, trace: "Trace | None") -> "WriteEngine":
        """Start an engine that writes. The caller closes it."""

    def uploads_in_parts(self, size: float) -> bool:
        """Return whether a killed writer of a file of this size could leave parts that no listing shows."""
        return False

    def abandon_uploads(self, paths: Iterable[str]) -> None:
        """Remove the parts that killed writers of these files left."""
        return

    @abstractmethod
    def publisher(self, rules: "FolderRules") -> "Publisher":
        """Return what makes folders below `place` appear whole or not at all."""

    # Keeping runs apart.

    @abstractmethod
    def lock(self, path: str) -> Lock:
        """Return the lock that the small file at `path` stands for. It is not yet taken."""
