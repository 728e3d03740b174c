"""The client of a store that is written as a `dlio.plugins.Backend`."""

import math
import pkgutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import islice
from typing import TypeVar

import numpy as np

from dlio import plugins
from dlio._native.columns import Bytes
from dlio.errors import DlioError, UsageError, damaged
from dlio.redaction import redact_text
from dlio.storage.entries import Entry, SmallFile
from dlio.storage.objects.client import HURRIED_SECONDS, AttemptError, Check, ObjectClient, RefusedError
from dlio.storage.objects.sequential_upload import SequentialUpload
from dlio.storage.objects.upload import Upload, UploadHooks
from dlio.storage.objects.versions import tag_number
from dlio.threads import TICK_SECONDS, ThreadPool, start_thread
from dlio.workload.entry_points import instance
from dlio.workload.keys.storage import CREDENTIALS, endpoint

T = TypeVar("T")

_Listing = Iterator[tuple[str, plugins.Stat]]

_BUILT_IN = {"gs": "dlio.storage.cloud:GoogleStorage", "az": "dlio.storage.cloud:AzureStorage"}
_DELETES_AT_ONCE = 16
_PAGE_OBJECTS = 1000


class _PluginError(AttemptError):
    """An OSError of a plug-in's."""

    def __init__(self, error: OSError) -> None:
        super().__init__(redact_text(error.strerror or str(error) or type(error).__name__, foreign=True).rstrip("."))
        self.transient = isinstance(error, ConnectionError | TimeoutError)
        self.missing = isinstance(error, FileNotFoundError)
        self.denied = isinstance(error, PermissionError)


def _attempt(call: Callable[[], T]) -> T:
    try:
        return call()
    except OSError as error:
        raise _PluginError(error) from None


class PluginClient(ObjectClient):
    """Adds retries, messages, a quick stop and the checks of sizes and versions to a plug-in's few calls."""

    unused_options = ("region", "s3_force_path_style", *CREDENTIALS)
    _interruptions = 0
    _hurried = False

    @cached_property
    def _plugin(self) -> plugins.Backend:
        options = self.options
        bucket = plugins.Bucket(
            name=self.bucket,
            endpoint_url=options.first_endpoint,
            anonymous=bool(options.anonymous),
            parts_in_flight=self.parts_in_flight,
            timeout_seconds=self.stall_seconds or None,
            attempts=self.most_attempts,
        )
        if self.scheme in _BUILT_IN:
            kind: type[plugins.Backend] = pkgutil.resolve_name(_BUILT_IN[self.scheme])
            return kind(bucket)
        plugin: plugins.Backend = instance("backends", self.scheme, plugins.Backend, bucket)
        return plugin

    def _aside(self, call: Callable[[], T]) -> T:
        """Make a call on a thread of its own, which is left behind after a Ctrl-C or `interrupt`.

        Nothing can break a call that waits inside a plug-in's library.
        """
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(_attempt(call))
            except BaseException as error:
                outcome.set_exception(error)

        interruptions = self._interruptions
        deadline = time.monotonic() + HURRIED_SECONDS if self._hurried else math.inf
        thread = start_thread("request", run)
        while thread.is_alive():
            thread.join(TICK_SECONDS)
            if not outcome.done() and (self._interruptions != interruptions or time.monotonic() > deadline):
                raise _PluginError(OSError("the run was stopped"))
        return outcome.result()

    def _request(self, action: str, path: str, call: Callable[[], T]) -> T:
        return self.retrying(action, path, partial(self._aside, call))

    def explain(self, error: AttemptError, action: str, attempts: int) -> str:
        if error.missing:
            return "there is no such object or bucket."
        if error.transient:
            remedy = f"Check the server, or raise {self.section}.s3_max_attempts."
            return f"{error}, at attempt {attempts} of {attempts}. {remedy}"
        return f"{error}."

    def endpoint(self) -> str | None:
        try:
            url = self._plugin.endpoint()
            return url and endpoint(url)
        except OSError as error:
            raise UsageError(f"cannot find the server of {self.root}: {_PluginError(error)}.") from None
        except ValueError as error:
            raise UsageError(f"the endpoint of {self.root} {error}.") from None

    def connect(self) -> None:
        self.endpoint()

    def _stat(self, path: str, *, optional: bool) -> plugins.Stat | None:
        if not self.key(path):
            return None
        attempt = partial(self._aside, partial(self._plugin.stat, self.key(path)))
        return self.unless_absent("find", path, attempt, optional=optional)

    def entry(self, path: str, *, optional: bool = False) -> Entry | None:
        stat = self._stat(path, optional=optional)
        return stat and Entry(path, stat.size, stat.tag)

    def age_seconds(self, path: str) -> float:
        stat = self._stat(path, optional=False)
        return time.time() - stat.modified if stat and stat.modified else 0

    def starting_with(self, start: str) -> Iterator[Entry]:
        """A listing that breaks after its first page is not begun again, since that page has been passed on."""

        def next_page(objects: _Listing) -> tuple[list[tuple[str, plugins.Stat]], _Listing]:
            return list(islice(objects, _PAGE_OBJECTS)), objects

        page, rest = self._request("list", start, lambda: next_page(iter(self._plugin.list(self.key(start)))))
        while True:
            yield from (Entry(self.root + key, stat.size, stat.tag) for key, stat in page if not key.endswith("/"))
            if len(page) < _PAGE_OBJECTS:
                return
            try:
                page, rest = self._aside(partial(next_page, rest))
            except _PluginError as error:
                raise DlioError(f"cannot list {start}: {error}.") from None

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
        call = partial(self._plugin.read, self.key(path), offset, out.data)
        if threading.current_thread() is threading.main_thread():
            return self._request("read", path, call)
        # A reader's thread is spared the start of another. Its pool leaves it behind if it is stuck.
        return self.retrying("read", path, partial(_attempt, call))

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

    def _upload(self, path: str, parts: Iterator[memoryview]) -> None:
        try:
            self._plugin.upload(self.key(path), parts)
        except OSError as error:
            raise DlioError(f"cannot write {path}: {_PluginError(error)}.") from None

    def upload(self, path: str, part_bytes: int, hooks: UploadHooks) -> Upload:
        def check() -> None:
            if self.stopped.is_set():
                raise DlioError(f"cannot write {path}: the run was stopped.")

        return SequentialUpload(path, part_bytes, hooks, partial(self.put, path), partial(self._upload, path), check)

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
            pool.for_each(self._delete, paths, lambda: None, self.interrupt)

    @contextmanager
    def hurried(self) -> Iterator[None]:
        self._hurried = True
        try:
            yield
        finally:
            self._hurried = False

    def interrupt(self) -> None:
        self._interruptions += 1

    def close(self) -> None:
        super().close()
        if "_plugin" in vars(self):
            self._plugin.close()
