"""The client of a store that is written as a `dlio.plugins.Backend`."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from dlio import plugins
from dlio._native.columns import Bytes
from dlio.errors import DlioError, damaged, gist
from dlio.storage.entries import Entry, SmallFile
from dlio.storage.objects.client import AttemptError, Check, ObjectClient, RefusedError
from dlio.storage.objects.sequential_upload import SequentialUpload
from dlio.storage.objects.upload import Upload, UploadHooks
from dlio.storage.objects.versions import tag_number
from dlio.threads import ThreadPool
from dlio.workload.entry_points import instance
from dlio.workload.keys.storage import CREDENTIALS

T = TypeVar("T")

_DELETES_AT_ONCE = 16


class _PluginError(AttemptError):
    """An OSError of a plug-in's."""

    def __init__(self, error: OSError) -> None:
        super().__init__(error.strerror or gist(error))
        self.passing = isinstance(error, ConnectionError | TimeoutError)
        self.missing = isinstance(error, FileNotFoundError)
        self.denied = isinstance(error, PermissionError)


def _attempt(call: Callable[[], T]) -> T:
    try:
        return call()
    except OSError as error:
        raise _PluginError(error) from None


class PluginClient(ObjectClient):
    """Adds retries, messages and the checks of sizes and versions to a plug-in's few calls."""

    unused_options = ("region", "s3_force_path_style", *CREDENTIALS)

    def _load(self, bucket: plugins.Bucket) -> plugins.Backend:
        plugin: plugins.Backend = instance("backends", self.scheme, plugins.Backend, bucket)
        return plugin

    @cached_property
    def _plugin(self) -> plugins.Backend:
        options = self.options
        in_flight = options.parts_in_flight or 4
        timeout = self.stall_seconds or None
        return self._load(
            plugins.Bucket(self.bucket, options.endpoint_url, bool(options.anonymous), in_flight, timeout)
        )

    def _request(self, action: str, path: str, call: Callable[[], T]) -> T:
        return self.retrying(action, path, partial(_attempt, call))

    def explain(self, error: AttemptError, action: str, attempts: int) -> str:
        if error.missing:
            return "there is no such object or bucket."
        if error.passing:
            remedy = f"Check the server, or raise {self.section}.s3_max_attempts."
            return f"{error}, at attempt {attempts} of {attempts}. {remedy}"
        return f"{error}."

    def endpoint(self) -> str | None:
        return self.options.endpoint_url

    def connect(self) -> None:
        assert self._plugin

    def _stat(self, path: str, *, optional: bool) -> plugins.Stat | None:
        try:
            return self._request("find", path, partial(self._plugin.stat, self.key(path))) if self.key(path) else None
        except RefusedError as error:
            if error.missing or (optional and error.denied):
                return None
            raise

    def entry(self, path: str, *, optional: bool = False) -> Entry | None:
        stat = self._stat(path, optional=optional)
        return stat and Entry(path, stat.size, stat.tag)

    def age_seconds(self, path: str) -> float:
        stat = self._stat(path, optional=False)
        return time.time() - stat.modified if stat and stat.modified else 0

    def starting_with(self, start: str) -> Iterator[Entry]:
        """A listing that breaks after its first object is not begun again, since its objects have been passed on."""

        def begin() -> tuple[tuple[str, plugins.Stat] | None, Iterator[tuple[str, plugins.Stat]]]:
            objects = iter(self._plugin.list(self.key(start)))
            return next(objects, None), objects

        found, rest = self._request("list", start, begin)
        while found:
            key, stat = found
            if not key.endswith("/"):
                yield Entry(self.root + key, stat.size, stat.tag)
            try:
                found = next(rest, None)
            except OSError as error:
                raise DlioError(f"cannot list {start}: {gist(error)}.") from None

    def read_whole(self, path: str, *, optional: bool = False) -> SmallFile | None:
        stat = self._stat(path, optional=optional)
        while stat:
            data = np.empty(stat.size, np.uint8)
            try:
                read = self._read(path, 0, data) if stat.size else stat
            except RefusedError as error:
                if error.missing:
                    return None
                raise
            if read.size == stat.size:
                return SmallFile(data.tobytes(), tag_number(read.tag))
            stat = read  # It was replaced between the two requests.
        return None

    def _read(self, path: str, offset: int, out: Bytes) -> plugins.Stat:
        return self._request("read", path, partial(self._plugin.read, self.key(path), offset, out.data))

    def read_into(
        self,
        path: str,
        offset: int,
        out: Bytes,
        progress: Callable[[], None] = lambda: None,
        check: Check | None = None,
    ) -> None:
        if not len(out):
            return
        if self.stopped.is_set():
            raise DlioError("reading was stopped")
        progress()
        stat = self._read(path, offset, out)
        if check:
            check(*stat)
        if (missing := offset + len(out) - stat.size) > 0:
            raise damaged(path, stat.size, f"the object ends {missing} or more bytes too soon")

    def put(self, path: str, data: bytes | memoryview) -> None:
        self._request("write", path, partial(self._plugin.put, self.key(path), memoryview(data)))

    def create(self, path: str, data: bytes) -> bool:
        def attempt() -> bool:
            with suppress(FileExistsError):
                self._plugin.create(self.key(path), memoryview(data))
                return True
            return False

        try:
            return self._request("write", path, attempt) or self.get(path) == data  # An answer may have been lost.
        except NotImplementedError:
            return super().create(path, data)

    def upload(self, path: str, part_bytes: int, hooks: UploadHooks) -> Upload:
        begin = partial(self._plugin.upload, self.key(path))
        return SequentialUpload(path, part_bytes, hooks, partial(self.put, path), begin)

    def _delete(self, path: str) -> None:
        try:
            self._request("remove", path, partial(self._plugin.delete, self.key(path)))
        except RefusedError as error:
            if not error.missing:
                raise

    def delete(self, paths: Iterable[str]) -> None:
        self.connect()
        threads = min(len(paths), _DELETES_AT_ONCE) if isinstance(paths, list) else _DELETES_AT_ONCE
        with ThreadPool(threads, "delete") as pool:
            pool.for_each(self._delete, paths, lambda: None)

    def close(self) -> None:
        super().close()
        if "_plugin" in vars(self):
            self._plugin.close()
