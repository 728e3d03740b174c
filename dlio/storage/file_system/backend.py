"""The backend for a mounted file system."""

import glob
import importlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from dlio._native.columns import Ints
from dlio._native.paths import Paths
from dlio.atomic import write_atomically
from dlio.cluster import Cluster
from dlio.errors import UsageError, failed
from dlio.meters.cache_residency import CacheResidency
from dlio.meters.mounts import IN_MEMORY, Mount, file_system_type, mount_of
from dlio.storage.backend import Backend
from dlio.storage.catalog import Catalog
from dlio.storage.engines.pread import Engine
from dlio.storage.entries import Entry, SmallFile
from dlio.storage.file_system import direct, folders, lock, page_cache
from dlio.storage.file_system.catalog import FileSystemCatalog
from dlio.storage.file_system.walking import walk_folder
from dlio.storage.glob_pattern import is_pattern
from dlio.storage.lock import Lock
from dlio.storage.metered_file import FileOpener
from dlio.storage.options import ReadOptions, WriteOptions

if TYPE_CHECKING:
    from dlio.meters.trace import Trace
    from dlio.storage.engines.writing import WriteEngine
    from dlio.storage.publisher import FolderRules, Publisher

# The module and the class of each built-in engine. Any other name is a plug-in's.
_ENGINES = {
    "pread": ("pread", "Engine"),
    "aiofiles": ("aio", "AiofilesEngine"),
    "io_uring": ("uring", "UringEngine"),
    "mpiio": ("mpiio", "MpiioEngine"),
}


class FileSystem(Backend):
    """Whatever is mounted: a local disk, or the client of a network or parallel file system."""

    noun = "file"
    sharing_advice = "Generate on a file system that all hosts share, or on each host by itself."
    same_on_every_host = False
    request_bytes = 1 << 20  # This much is still in the CPU's cache when the reader looks at it.

    def kind(self, path: str) -> str | None:
        return file_system_type(path)

    def mount(self, path: str) -> Mount | None:
        return mount_of(path)

    def is_durable(self, path: str, *, synced: bool) -> bool:
        return synced and file_system_type(path) not in IN_MEMORY

    def absolute(self, place: str) -> str:
        if os.path.isabs(place):
            return place
        here = os.getcwd()
        matches = is_pattern(place) and not os.path.exists(place)
        return os.path.join(glob.escape(here) if matches else here, place)

    def normalised(self, path: str) -> str:
        return str(Path(path))

    def resolved(self, path: str) -> str:
        return os.path.realpath(path)

    def holds(self, path: str) -> bool:
        return True

    def may_exist(self, path: str) -> bool:
        return os.path.exists(path)

    def size(self, path: str) -> int | None:
        try:
            return os.stat(path).st_size
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise failed("find", path, error) from None

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def entries(self, folder: str) -> Iterator[Entry]:
        return folders.entries_below(folder)

    def paths_below(self, folder: str, enters: Callable[[str], bool] | None = None) -> Iterator[str]:
        """A search with `enters` passes over links to folders, and over folders that it may not list."""
        if enters is None:
            if os.path.isdir(folder):
                yield from (path for files in walk_folder(folder) for path in files.paths())
            return
        for place, inner, names in os.walk(folder):
            yield from (os.path.join(place, name) for name in names)
            inner[:] = [name for name in inner if not name.startswith(".") and enters(os.path.join(place, name))]

    def catalog(self, check: Callable[[], None]) -> Catalog:
        return FileSystemCatalog(check)

    def get(self, path: str) -> bytes | None:
        try:
            return Path(path).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise failed("read", path, error) from None

    def find(self, path: str) -> SmallFile | None:
        data = self.get(path)
        return None if data is None else SmallFile(data)

    def put(self, path: str, data: bytes) -> None:
        folders.make_folder(Path(path).parent)
        write_atomically(Path(path), data)

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            try:
                os.unlink(path)
            except FileNotFoundError:
                continue
            except OSError as error:
                raise failed("remove", path, error) from None

    def check_reading(self, options: ReadOptions) -> None:
        if options.direct and options.engine not in ("pread", "io_uring"):
            raise UsageError(
                f"storage.engine={options.engine} cannot read with {options.section}.odirect=true. "
                "Use pread or io_uring."
            )
        if options.direct:
            direct.check_not_in_memory(self.place, options.section)

    def check_mounted(self, setting: str, remedy: str) -> None:
        return

    def read_engine_class(self, options: ReadOptions) -> type[Engine]:
        if options.engine == "pread" and options.mapped and not options.direct:
            from dlio.storage.engines.mapped import MappedEngine

            return MappedEngine
        module, name = _ENGINES.get(options.engine, ("python_calls", "PluginEngine"))
        kind: type[Engine] = getattr(importlib.import_module(f"dlio.storage.engines.{module}"), name)
        return kind

    def direct_block(self, path: str, options: ReadOptions) -> int:
        return direct.direct_block(path, options.transfer_size, options.section) if options.direct else 0

    def read_engine(self, paths: Paths, options: ReadOptions, block: int) -> Engine:
        return self.read_engine_class(options)(paths, options, block)

    def file_opener(self, paths: Paths, transfer_size: int | None) -> FileOpener:
        return FileOpener(paths, transfer_size)

    def prepare_cache(
        self, paths: Paths, sizes: Ints, cluster: Cluster, *, evicts: bool, threads: int, engine_evicts: bool
    ) -> CacheResidency:
        return page_cache.prepare_cache(
            paths, sizes, cluster, evicts=evicts, threads=threads, engine_evicts=engine_evicts
        )

    def evicted_at_open(self, paths: Paths, sizes: Ints) -> int:
        return page_cache.evicted_at_open(paths, sizes)

    def evict(self, path: str) -> None:
        page_cache.evict(path)

    def cached_bytes(self, sizes: dict[str, int]) -> float | None:
        return page_cache.cached_bytes(self.place, sizes)

    def check_writable(self, folder: str, key: str) -> None:
        folders.check_writable(folder, key)

    def check_writing(self, options: WriteOptions, largest_bytes: int) -> None:
        if options.direct:
            direct.check_new_files(self.place, options.transfer_size)

    def free_bytes(self, folder: str) -> int | None:
        return folders.free_bytes(folder)

    def check_space(self, folder: str, what: str, size: int, files: int, reclaimed: int = 0) -> None:
        folders.check_space(folder, what, size, files, reclaimed)

    def allocated_bytes(self, paths: Iterable[str]) -> int:
        try:
            return sum(os.stat(path).st_blocks * 512 for path in paths)
        except OSError as error:
            raise failed("find", error.filename, error) from None

    def make_folder(self, folder: str) -> list[str]:
        return [str(new) for new in folders.make_folder(folder)]

    def remove_empty_folders(self, folders: Iterable[str]) -> None:
        for folder in folders:
            with suppress(OSError):
                os.rmdir(folder)

    def write_engine(self, options: WriteOptions, trace: "Trace | None") -> "WriteEngine":
        from dlio.storage.file_system.write_engine import FileWriteEngine

        return FileWriteEngine(options, trace)

    def publisher(self, rules: "FolderRules") -> "Publisher":
        from dlio.storage.file_system.publisher import RenamingPublisher

        return RenamingPublisher(self.place, rules)

    def lock(self, path: str) -> Lock:
        return lock.FileLock(path)
