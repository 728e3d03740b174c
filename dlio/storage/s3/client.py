"""One bucket. A request that fails for a transient reason is counted and made again, up to a bound."""

import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

from dlio._native.columns import Bytes
from dlio.errors import DlioError, damaged
from dlio.storage.entries import Entry, SmallFile
from dlio.storage.objects import forks
from dlio.storage.objects.client import HURRIED_SECONDS, AttemptError, Check, ObjectClient, RefusedError
from dlio.storage.objects.upload import Upload, UploadHooks
from dlio.storage.objects.versions import seconds_of, tag_number
from dlio.storage.s3 import api
from dlio.storage.s3.access import Access, access_to
from dlio.storage.s3.connections import Connections
from dlio.storage.s3.faults import FaultError, UntrustedError
from dlio.storage.s3.get import get_range, get_whole
from dlio.storage.s3.profiles import profile_for
from dlio.storage.s3.upload import MultipartUpload

if TYPE_CHECKING:
    from dlio.storage.s3.obstore_client import ObstoreClient

T = TypeVar("T")

_KEYS_A_DELETE = 1000
_ODD_KEY = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")  # which obstore refuses, or takes for another
_closed_to_obstore: set[str] = set()  # servers whose certificates it has refused


class S3Client(ObjectClient):
    """The client of one S3 bucket. It looks for its server and its keys when it is first used."""

    _transfers: "ObstoreClient | None" = None

    @cached_property
    def access(self) -> Access:
        return access_to(self.bucket, self.options, self.section)

    @cached_property
    def connections(self) -> Connections:
        return Connections(self.access, self.stall_seconds)

    def call(self, operation: str, **parameters: Any) -> Any:
        """Make one attempt at a method of botocore's S3 client."""
        return api.call(self.connections, operation, **parameters)

    def endpoint(self) -> str | None:
        return profile_for(self.options).address(self.bucket).server

    def connect(self) -> None:
        if not self.connections.is_direct:
            self.transfers()

    def explain(self, error: AttemptError, action: str, attempts: int) -> str:
        assert isinstance(error, FaultError)
        reason = error.explain(self.access, self.section, attempts)
        if error.denied and action in ("read", "find"):
            reason += " Keys that may not list a bucket get this answer for an absent object too."
        return reason

    def transfers(self, key: str = "-") -> "ObstoreClient | None":
        """Return obstore, where it can be used for `key`. In the main thread it would hold up a Ctrl-C."""
        if forks.obstore_is_lost or threading.current_thread() is threading.main_thread() or _ODD_KEY.search(key):
            return None
        if self.access.server in _closed_to_obstore:
            return None
        if self._transfers is None:
            from dlio.storage.s3.obstore_client import ObstoreClient

            with self._lock:
                self._transfers = self._transfers or ObstoreClient(self.access, self.stall_seconds)
        return self._transfers

    def transfer(self, key: str, by_obstore: "Callable[[ObstoreClient], T]", otherwise: Callable[[], T]) -> T:
        """Make one attempt to move an object's bytes, with obstore where it can be used.

        obstore's TLS library refuses some certificates that OpenSSL, and so curl and the AWS command line, accept:
        above all a self-signed one with CA:TRUE. `otherwise` has OpenSSL, whose verdict is then the final one.
        """
        if transfers := self.transfers(key):
            try:
                return by_obstore(transfers)
            except UntrustedError:
                with self._lock:
                    known = self.access.server in _closed_to_obstore
                    _closed_to_obstore.add(self.access.server)
                if not known:
                    logging.getLogger("dlio").info(
                        "obstore does not accept the certificate of %s, so Python's own TLS moves the bytes.",
                        self.access.server,
                    )
        return otherwise()

    def _reads_by_socket(self) -> bool:
        return self.connections.is_direct

    def read_into(
        self,
        path: str,
        offset: int,
        out: Bytes,
        progress: Callable[[], None] = lambda: None,
        check: Check | None = None,
    ) -> None:
        """`progress` is called as a long body arrives, and may raise to end the request."""
        if not len(out):
            return
        key = self.key(path)

        def arriving() -> None:
            if self.stopped.is_set():
                raise DlioError("reading was stopped")
            progress()

        by_socket = partial(get_range, self.connections, key, offset, out, arriving, check)

        def attempt() -> int:
            arriving()
            if self._reads_by_socket():
                return by_socket()
            return self.transfer(key, lambda transfers: transfers.read(key, offset, out, arriving, check), by_socket)

        try:
            got = self.retrying("read", path, attempt)
        except RefusedError as error:
            if error.status != 416:  # the range begins past the end
                raise
            got = 0
        if got < len(out):
            raise damaged(path, offset + got, f"the object ends {len(out) - got} or more bytes too soon")

    def upload(self, path: str, part_bytes: int, hooks: UploadHooks) -> Upload:
        return MultipartUpload(self, path, part_bytes, hooks)

    def put(self, path: str, data: bytes) -> None:
        self.retrying("write", path, partial(self.call, "put_object", Key=self.key(path), Body=memoryview(data)))

    def create(self, path: str, data: bytes) -> bool:
        attempts = 0

        def attempt() -> None:
            nonlocal attempts
            attempts += 1
            self.call("put_object", Key=self.key(path), Body=memoryview(data), IfNoneMatch="*")

        try:
            self.retrying("write", path, attempt)
        except RefusedError as error:
            if error.status == 501:
                return super().create(path, data)
            if error.status != 412:
                raise
            return attempts > 1 and self.get(path) == data  # an attempt whose answer was lost may have made it
        return True

    def read_whole(self, path: str, *, optional: bool = False) -> SmallFile | None:
        request = partial(get_whole, self.connections, self.key(path))
        if not (answer := self.unless_absent("read", path, request, optional=optional)):
            return None
        etag = answer.headers.get("etag", "")
        modified = answer.headers.get("last-modified", "")
        now = seconds_of(answer.headers.get("date", ""))
        return SmallFile(answer.body, tag_number(etag + modified), now and max(now, seconds_of(modified)))

    def _head(self, path: str) -> Any:
        return self.call("head_object", Key=self.key(path))["ResponseMetadata"]["HTTPHeaders"]

    def entry(self, path: str, *, optional: bool = False) -> Entry | None:
        if not self.key(path):
            return None
        headers = self.unless_absent("find", path, partial(self._head, path), optional=optional)
        if headers is None:
            return None
        return Entry(path, int(headers.get("content-length", 0)), headers.get("etag", "").strip('"'))

    def age_seconds(self, path: str) -> float:
        headers = self.retrying("find", path, partial(self._head, path))
        now = seconds_of(headers.get("date", ""))
        modified = seconds_of(headers.get("last-modified", ""))
        return now - modified if now and modified else 0

    def _pages(self, operation: str, path: str, markers: tuple[str, ...]) -> Iterator[Any]:
        """Yield the pages of a listing. botocore's paginator cannot ask again for a page that failed."""
        position: dict[str, str] = {}
        while True:
            page = self.retrying("list", path, partial(self.call, operation, Prefix=self.key(path), **position))
            yield page
            if not page.get("IsTruncated"):
                return
            following = {name: page[f"Next{name}"] for name in markers if page.get(f"Next{name}")}
            if not following or following == position:
                raise DlioError(f"cannot list {path}: {self.access.server} says that there is more, but not where.")
            position = following

    def starting_with(self, start: str) -> Iterator[Entry]:
        for page in self._pages("list_objects_v2", start, ("ContinuationToken",)):
            for found in page.get("Contents", ()):
                if not found["Key"].endswith("/"):
                    yield Entry(self.root + found["Key"], found.get("Size", 0), found.get("ETag", "").strip('"'))

    def _delete(self, paths: list[str]) -> None:
        objects = [{"Key": self.key(path)} for path in paths]
        for error in self.call("delete_objects", Delete={"Objects": objects, "Quiet": True}).get("Errors", ()):
            if (code := error.get("Code", "")) != "NoSuchKey":
                raise FaultError(f"for {error.get('Key')}", 403 if code == "AccessDenied" else 500, code)

    def delete(self, paths: Iterable[str]) -> None:
        left = iter(paths)
        while some := list(islice(left, _KEYS_A_DELETE)):
            named = f"{some[0]} and others" if len(some) > 1 else some[0]
            self.retrying("remove", named, partial(self._delete, some))

    def abort(self, path: str, upload: str, connections: Connections) -> None:
        """End an upload, even after `close`."""
        request = partial(api.call, connections, "abort_multipart_upload", Key=self.key(path), UploadId=upload)
        try:
            self.retrying("drop the unfinished upload of", path, request, threading.Event())
        except RefusedError as error:
            if error.status != 404:
                raise

    def abandon(self, paths: Iterable[str]) -> None:
        for path in paths:  # One at a time, because MinIO finds uploads only by their whole keys.
            pages = self._pages("list_multipart_uploads", path, ("KeyMarker", "UploadIdMarker"))
            for upload in [upload for page in pages for upload in page.get("Uploads", ())]:
                if upload["Key"] == self.key(path):
                    self.abort(path, upload["UploadId"], self.connections)

    @contextmanager
    def hurried(self) -> Iterator[None]:
        usual = self.connections
        self.connections = Connections(self.access, HURRIED_SECONDS)
        try:
            yield
        finally:
            self.connections.close()
            self.connections = usual

    def interrupt(self) -> None:
        if "connections" in vars(self):
            self.connections.interrupt()

    def close(self) -> None:
        self.stop()
        if "connections" in vars(self):
            self.connections.close()
        self._transfers = None
