"""The backend for an object store of any kind."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from dlio._native.columns import Ints
from dlio._native.paths import Paths
from dlio.cluster import Cluster
from dlio.errors import UsageError
from dlio.meters.cache_residency import CacheResidency
from dlio.storage.backend import Backend
from dlio.storage.catalog import Catalog
from dlio.storage.engines.pread import Engine
from dlio.storage.engines.writing import WriteEngine
from dlio.storage.entries import Entry, SmallFile
from dlio.storage.lock import Lock
from dlio.storage.metered_file import FileOpener
from dlio.storage.objects.catalog import ObjectCatalog, is_hidden
from dlio.storage.objects.client import ObjectClient
from dlio.storage.objects.files import ObjectOpener
from dlio.storage.objects.lock import ObjectLock
from dlio.storage.objects.publisher import MarkingPublisher
from dlio.storage.objects.read_engine import ObjectEngine
from dlio.storage.objects.write_engine import ObjectWriteEngine, part_bytes
from dlio.storage.options import ReadOptions, WriteOptions, direct_refusal
from dlio.storage.publisher import FolderRules, Publisher
from dlio.units import format_bytes
from dlio.workload.keys import UnusedKeyRule
from dlio.workload.keys.reader import OPEN_PATTERN_KEYS

if TYPE_CHECKING:
    from dlio.meters.trace import Trace

_NO_PAGE_CACHE = "objects do not pass through the page cache"


class ObjectStore(Backend):
    """Each engine gets a client of its own, since a failure stops a client for good."""

    noun = "object"
    sharing_advice = "Give every rank the same endpoint, with storage.storage_options.endpoint_url."
    same_on_every_host = True
    request_bytes = 16 << 20

    def __init__(self, place: str, new_client: Callable[[], ObjectClient]) -> None:
        super().__init__(place)
        self._new_client = new_client
        self.client = new_client()

    def kind(self, path: str) -> str | None:
        return self.client.scheme

    def endpoint(self) -> str | None:
        return self.client.endpoint()

    def unused_keys(self, *, checkpoints: bool) -> list[UnusedKeyRule]:
        if not checkpoints:
            return [(True, ("reader.cache",), _NO_PAGE_CACHE), (True, OPEN_PATTERN_KEYS, "an object is not opened")]
        return [
            (True, ("checkpoint.cache",), _NO_PAGE_CACHE),
            (True, ("checkpoint.write_threads",), "an object store's parts_in_flight decides how much is sent at once"),
        ]

    @property
    def retries(self) -> int:
        return self.client.retries

    def close(self) -> None:
        self.client.close()

    def holds(self, path: str) -> bool:
        return f"{path}/".startswith(self.client.root)

    def size(self, path: str) -> int | None:
        entry = self.client.entry(path)
        return entry.size if entry else None

    def is_folder(self, path: str) -> bool:
        return any(self.paths_below(path))

    def entries(self, folder: str) -> Iterator[Entry]:
        return self.client.entries(folder)

    def paths_below(self, folder: str, enters: Callable[[str], bool] | None = None) -> Iterator[str]:
        @functools.lru_cache(256)  # A listing gives the objects of one folder together.
        def is_entered(inner: str) -> bool:
            return not enters or len(inner) <= len(folder) or (is_entered(os.path.dirname(inner)) and enters(inner))

        paths = (entry.path for entry in self.client.entries(folder))
        return (path for path in paths if not is_hidden(path, folder) and is_entered(os.path.dirname(path)))

    def catalog(self, check: Callable[[], None]) -> Catalog:
        return ObjectCatalog(self.client, self.place, check)

    def get(self, path: str) -> bytes | None:
        return self.client.get(path)

    def find(self, path: str) -> SmallFile | None:
        return self.client.read_whole(path, optional=True)

    def put(self, path: str, data: bytes) -> None:
        self.client.put(path, data)

    def delete(self, paths: Iterable[str]) -> None:
        self.client.delete(paths)

    def check_reading(self, options: ReadOptions) -> None:
        if options.engine != "pread":
            self.check_mounted(f"storage.engine={options.engine}", "Leave it unset.")
        if options.direct:
            reason = f"{self.place} is in an object store, whose reads never pass through the page cache"
            raise direct_refusal(options.section, reason)

    def check_mounted(self, setting: str, remedy: str) -> None:
        raise UsageError(f"{setting} reads files, and {self.place} is in an object store. {remedy}")

    def read_engine_class(self, options: ReadOptions) -> type[Engine]:
        return ObjectEngine

    def read_engine(self, paths: Paths, options: ReadOptions, block: int) -> Engine:
        return ObjectEngine(self._new_client(), paths, options)

    def file_opener(self, paths: Paths, transfer_size: int | None) -> FileOpener:
        return ObjectOpener(self._new_client(), paths, transfer_size)

    def prepare_cache(
        self, paths: Paths, sizes: Ints, cluster: Cluster, *, evicts: bool, threads: int, engine_evicts: bool
    ) -> CacheResidency:
        return CacheResidency(bypassed=True)

    def check_writing(self, options: WriteOptions, largest_bytes: int) -> None:
        if options.direct:
            reason = f"{self.place} is in an object store, whose writes never pass through the page cache"
            raise direct_refusal("checkpoint", reason)
        transfer = options.transfer_size
        if transfer and transfer < largest_bytes:
            least = part_bytes(self.client, self.client.least_part_bytes, largest_bytes)
            if transfer < least:
                raise UsageError(
                    f"checkpoint.transfer_size is {transfer:,}, but {self.place} takes a file of "
                    f"{format_bytes(largest_bytes)} only in parts of at least {least:,} bytes. Raise it."
                )

    def write_engine(self, options: WriteOptions, trace: "Trace | None") -> WriteEngine:
        return ObjectWriteEngine(self._new_client(), options, trace)

    def uploads_in_parts(self, size: float) -> bool:
        return size > part_bytes(self.client, None, 0)

    def abandon_uploads(self, paths: Iterable[str]) -> None:
        self.client.abandon(paths)

    def publisher(self, rules: FolderRules) -> Publisher:
        return MarkingPublisher(self._new_client(), self.place, rules)

    def lock(self, path: str) -> Lock:
        return ObjectLock(self.client, path)
