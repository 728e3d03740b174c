"""One bucket. A request that fails for a passing reason is counted and made again, up to a bound."""

import base64
import hashlib
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import unquote_plus
from xml.etree.ElementTree import Element
from xml.sax.saxutils import escape

from dlio._native.columns import Bytes
from dlio.errors import DlioError, damaged
from dlio.storage.entries import Entry, SmallFile
from dlio.storage.objects import forks
from dlio.storage.objects.client import AttemptError, Check, ObjectClient, RefusedError
from dlio.storage.objects.upload import Upload, UploadHooks
from dlio.storage.objects.versions import seconds_of, tag_number
from dlio.storage.s3.access import Access, access_to
from dlio.storage.s3.faults import FaultError, UntrustedError
from dlio.storage.s3.profiles import profile_for
from dlio.storage.s3.ranges import RangeClient
from dlio.storage.s3.signed import HURRIED_SECONDS, Answer, Client
from dlio.storage.s3.upload import MultipartUpload

if TYPE_CHECKING:
    from dlio.storage.s3.transfers import Transfers

T = TypeVar("T")

_KEYS_A_DELETE = 1000
_ODD_KEY = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")  # which obstore refuses, or takes for another
_closed_to_obstore: set[str] = set()  # servers whose certificates it has refused


class Bucket(ObjectClient):
    """The client of one S3 bucket. It looks for its server and its keys when it is first used."""

    _transfers: "Transfers | None" = None

    @cached_property
    def access(self) -> Access:
        return access_to(self.bucket, self.options, self.section)

    @cached_property
    def client(self) -> Client:
        return Client(self.access, self.stall_seconds)

    @cached_property
    def ranges(self) -> RangeClient:
        return RangeClient(self.access, self.stall_seconds)

    def _clients(self) -> list[Client]:
        return [vars(self)[name] for name in ("client", "ranges") if name in vars(self)]

    def endpoint(self) -> str | None:
        return profile_for(self.options).address(self.bucket).server

    def connect(self) -> None:
        assert self.client
        if not self.ranges.usable:
            self.transfers()

    def explain(self, error: AttemptError, action: str, attempts: int) -> str:
        assert isinstance(error, FaultError)
        reason = error.explain(self.access, self.section, attempts)
        if error.denied and action in ("read", "find"):
            reason += " Keys that may not list a bucket get this answer for an absent object too."
        return reason

    def transfers(self, key: str = "-") -> "Transfers | None":
        """Return obstore, where it can be used for `key`. In the main thread it would hold up a Ctrl-C."""
        if forks.obstore_is_lost or threading.current_thread() is threading.main_thread() or _ODD_KEY.search(key):
            return None
        if self.access.server in _closed_to_obstore:
            return None
        if self._transfers is None:
            from dlio.storage.s3.transfers import Transfers

            with self._lock:
                self._transfers = self._transfers or Transfers(self.access, self.stall_seconds)
        return self._transfers

    def transfer(self, key: str, by_obstore: "Callable[[Transfers], T]", by_client: Callable[[], T]) -> T:
        """Make one attempt to move an object's bytes, with obstore where it can be used.

        obstore's TLS library refuses some certificates that OpenSSL, and so curl and the AWS command line, accept:
        above all a self-signed one with CA:TRUE. Our own client has OpenSSL, whose verdict is then the final one.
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
        return by_client()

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

        def by_client() -> int:
            span = {"range": f"bytes={offset}-{offset + len(out) - 1}"}
            answer = self.client.request("GET", key, headers=span, out=out)
            if check:
                answer.report(check)
            return answer.filled

        def attempt() -> int:
            arriving()
            if self.ranges.usable:
                return self.ranges.read(key, offset, out, arriving, check)
            return self.transfer(key, lambda transfers: transfers.read(key, offset, out, arriving, check), by_client)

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
        self.retrying("write", path, partial(self.client.request, "PUT", self.key(path), body=data))

    def create(self, path: str, data: bytes) -> bool:
        attempts = 0
        headers = {"if-none-match": "*"}

        def attempt() -> None:
            nonlocal attempts
            attempts += 1
            self.client.request("PUT", self.key(path), headers=headers, body=data)

        try:
            self.retrying("write", path, attempt)
        except RefusedError as error:
            if error.status == 501:
                return super().create(path, data)
            if error.status != 412:
                raise
            return attempts > 1 and self.get(path) == data  # an attempt whose answer was lost may have made it
        return True

    def _unless_absent(self, method: str, path: str, *, optional: bool) -> Answer | None:
        """S3 tells keys that may not list a bucket nothing of what it lacks: they get 403 for an absent object.

        So that answer means the same as 404 for an `optional` object, one that a dataset can do without.
        """
        request = partial(self.client.request, method, self.key(path))
        try:
            return self.retrying("read" if method == "GET" else "find", path, request)
        except RefusedError as error:
            if error.missing or (optional and error.denied):
                return None
            raise

    def read_whole(self, path: str, *, optional: bool = False) -> SmallFile | None:
        if not (answer := self._unless_absent("GET", path, optional=optional)):
            return None
        etag = answer.headers.get("etag", "")
        modified = answer.headers.get("last-modified", "")
        now = seconds_of(answer.headers.get("date", ""))
        return SmallFile(answer.body, tag_number(etag + modified), now and max(now, seconds_of(modified)))

    def entry(self, path: str, *, optional: bool = False) -> Entry | None:
        if not self.key(path) or not (answer := self._unless_absent("HEAD", path, optional=optional)):
            return None
        return Entry(path, int(answer.headers.get("content-length", 0)), answer.headers.get("etag", "").strip('"'))

    def age_seconds(self, path: str) -> float:
        """Return how long ago an object was written, by the server's own clock."""
        headers = self.retrying("find", path, lambda: self.client.request("HEAD", self.key(path))).headers
        now = seconds_of(headers.get("date", ""))
        modified = seconds_of(headers.get("last-modified", ""))
        return now - modified if now and modified else 0

    def _pages(self, path: str, name: str, query: dict[str, str], marks: dict[str, str]) -> Iterator[Element]:
        """Yield the pages of a listing. `marks` maps what asks for the next page to the element that gives it."""
        query |= {"prefix": self.key(path)}

        def attempt() -> Element:
            return self.client.request("GET", query=query).document(name)

        while True:
            page = self.retrying("list", path, attempt)
            yield page
            if page.findtext("IsTruncated") != "true":
                return
            following = {mark: page.findtext(element) or "" for mark, element in marks.items()}
            if all(value in ("", query.get(mark)) for mark, value in following.items()):
                raise DlioError(f"cannot list {path}: {self.access.server} says that there is more, but not where.")
            query.update(following)

    def starting_with(self, start: str) -> Iterator[Entry]:
        """Yield the objects whose paths begin with `start`, but for the empty ones that stand for folders."""
        query = {"list-type": "2", "encoding-type": "url"}
        marks = {"continuation-token": "NextContinuationToken"}
        for page in self._pages(start, "ListBucketResult", query, marks):
            decode = unquote_plus if page.findtext("EncodingType") == "url" else str
            for found in page.iterfind("Contents"):
                if not (key := decode(found.findtext("Key", ""))).endswith("/"):
                    tag = found.findtext("ETag", "").strip('"')
                    yield Entry(self.root + key, int(found.findtext("Size", "0")), tag)

    def _delete(self, paths: list[str]) -> None:
        keys = "".join(f"<Object><Key>{escape(self.key(path))}</Key></Object>" for path in paths)
        body = f"<Delete><Quiet>true</Quiet>{keys}</Delete>".encode()
        digest = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
        answer = self.client.request("POST", "", {"delete": ""}, {"content-md5": digest}, body)
        for error in answer.document("DeleteResult").iterfind("Error"):
            if (code := error.findtext("Code", "")) != "NoSuchKey":
                raise FaultError(f"for {error.findtext('Key')}", 403 if code == "AccessDenied" else 500, code)

    def delete(self, paths: Iterable[str]) -> None:
        left = iter(paths)
        while some := list(islice(left, _KEYS_A_DELETE)):
            self.retrying("remove", some[0] + " and others" * (len(some) > 1), partial(self._delete, some))

    def abort(self, path: str, upload: str, client: Client | None = None) -> None:
        """End an upload, even after `close`."""
        request = partial((client or self.client).request, "DELETE", self.key(path), {"uploadId": upload})
        try:
            self.retrying("drop the unfinished upload of", path, request, threading.Event())
        except RefusedError as error:
            if error.status != 404:
                raise

    def abandon(self, paths: Iterable[str]) -> None:
        marks = {"key-marker": "NextKeyMarker", "upload-id-marker": "NextUploadIdMarker"}
        for path in paths:  # one at a time: MinIO finds uploads only by their whole keys
            pages = self._pages(path, "ListMultipartUploadsResult", {"uploads": ""}, marks)
            for upload in [upload for page in pages for upload in page.iterfind("Upload")]:
                if upload.findtext("Key") == self.key(path):
                    self.abort(path, upload.findtext("UploadId", ""))

    @contextmanager
    def hurried(self) -> Iterator[None]:
        """Wait little for the server, to tidy up after a failure. No other thread may be making requests."""
        usual = self.client
        self.client = Client(self.access, HURRIED_SECONDS)
        try:
            yield
        finally:
            self.client.close()
            self.client = usual

    def interrupt(self) -> None:
        for client in self._clients():
            client.interrupt()

    def close(self) -> None:
        self.stop()
        for client in self._clients():
            client.close()
        self._transfers = None
