"""The requests that obstore cannot make for us, over the standard library's HTTP client.

obstore has no call for one part of an upload, so a part that fails could not be retried and counted, nor the first part
sent last. It lists no unfinished uploads, its calls do not yield to Ctrl-C, and it hangs in a forked process.
"""

import base64
import functools
import hashlib
import hmac
import http.client
import os
import select
import socket
import ssl
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit
from xml.etree import ElementTree

from dlio._native.columns import Bytes
from dlio.errors import UsageError
from dlio.storage.objects.client import Check
from dlio.storage.objects.versions import seconds_of
from dlio.storage.s3.access import Access
from dlio.storage.s3.faults import FaultError, UntrustedError

CONNECT_SECONDS = 3.1  # just past the time at which Linux sends its third SYN
HURRIED_SECONDS = 3  # the wait for an answer, in tidying up after a failure
_SEND_BYTES = 4 << 20  # a socket's timeout bounds one whole call
_LARGEST_ERROR_BYTES = 1 << 16


class Answer(NamedTuple):
    headers: http.client.HTTPMessage
    body: bytes
    filled: int  # bytes of the caller's buffer

    def report(self, check: Check) -> None:
        size = self.headers.get("content-range", "").rpartition("/")[2]
        check(
            int(size) if size.isdigit() else None,
            self.headers.get("etag", ""),
            seconds_of(self.headers.get("last-modified", "")),
        )

    def document(self, name: str) -> ElementTree.Element:
        """Return the body's XML, without namespaces. A server may send an error, or half of it, after its 200."""
        try:
            root = ElementTree.fromstring(self.body.strip())
        except ElementTree.ParseError:
            raise FaultError("its answer is cut short, or is not S3's") from None
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
        if root.tag == "Error":
            raise FaultError.answered(500, self.body.decode(errors="replace"))
        if root.tag != name:
            raise FaultError("its answer is not S3's", lasting=True)
        return root


@functools.lru_cache(4)
def _context(bundle: str | None, _modified: float) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # on since Python 3.13; curl and botocore do without it
    if bundle:
        context.load_verify_locations(bundle)
    return context


def _trusting(bundle: str | None) -> ssl.SSLContext:
    """Return a context that trusts the system's certificates, and those of a file."""
    try:
        return _context(bundle, os.path.getmtime(bundle) if bundle else 0)
    except OSError as error:
        raise UsageError(
            f"{bundle} gives no certificates: {error.strerror}. Correct AWS_CA_BUNDLE, or the profile's ca_bundle."
        ) from None


@functools.lru_cache(4)
def _signer(secret: str, scope: tuple[str, ...]) -> hmac.HMAC:
    key = f"AWS4{secret}".encode()
    for part in scope:
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")


class Client:
    """Makes one attempt at a request, signed with AWS's Signature Version 4. Threads share its connections."""

    def __init__(self, access: Access, stall_seconds: float) -> None:
        self._access = access
        self._url = urlsplit(access.url)
        self._stall_seconds = stall_seconds
        self._idle: list[http.client.HTTPConnection] = []
        self._busy: set[http.client.HTTPConnection] = set()
        self._context = _trusting(access.ca_bundle) if self._url.scheme == "https" else None
        proxies = {} if urllib.request.proxy_bypass(self._url.netloc) else urllib.request.getproxies()
        proxy = proxies.get(self._url.scheme) or proxies.get("all")
        self._proxy = urlsplit(proxy if "://" in proxy else f"http://{proxy}") if proxy else None
        self._for_proxy = {}
        if self._proxy and self._proxy.username:
            login = unquote(f"{self._proxy.username}:{self._proxy.password or ''}").encode()
            self._for_proxy["Proxy-Authorization"] = f"Basic {base64.b64encode(login).decode()}"

    def _signed(self, method: str, path: str, query: str, headers: dict[str, str]) -> dict[str, str]:
        if not self._access.keys:
            return headers
        keys = self._access.keys()
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        headers |= {"x-amz-date": now, "x-amz-content-sha256": "UNSIGNED-PAYLOAD"}
        headers |= {"x-amz-security-token": keys.token} if keys.token else {}
        names = sorted(headers)
        scope = (now[:8], self._access.region, "s3", "aws4_request")
        lines = (f"{name}:{headers[name]}" for name in names)
        request = "\n".join((method, path, query, *lines, "", ";".join(names), "UNSIGNED-PAYLOAD"))
        text = "\n".join(("AWS4-HMAC-SHA256", now, "/".join(scope), hashlib.sha256(request.encode()).hexdigest()))
        signer = _signer(keys.secret, scope).copy()
        signer.update(text.encode())
        signature = signer.digest()
        fields = f"Credential={keys.id}/{'/'.join(scope)}, SignedHeaders={';'.join(names)}, Signature={signature.hex()}"
        return headers | {"authorization": f"AWS4-HMAC-SHA256 {fields}"}

    def _connection(self) -> http.client.HTTPConnection:
        with suppress(IndexError):
            while connection := self._idle.pop():
                poll = select.poll()
                poll.register(connection.sock, select.POLLIN)
                if not poll.poll(0):  # or else the server has closed it meanwhile, which is no fault
                    return connection
                connection.close()
        address = (self._proxy or self._url).netloc.rpartition("@")[2]
        if self._context:
            connection = http.client.HTTPSConnection(address, timeout=CONNECT_SECONDS, context=self._context)
            if self._proxy:
                connection.set_tunnel(self._url.netloc, headers=self._for_proxy)
        else:
            connection = http.client.HTTPConnection(address, timeout=CONNECT_SECONDS)
        try:
            connection.connect()
        except OSError as error:
            connection.close()
            lasting = isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError)
            if isinstance(error, ssl.SSLCertVerificationError):
                raise UntrustedError(f"its certificate is not trusted ({error.verify_message})") from None
            raise FaultError(f"cannot connect: {error.strerror or error}", lasting=lasting) from None
        connection.sock.settimeout(self._stall_seconds or None)
        return connection

    def request(
        self,
        method: str,
        key: str = "",
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        body: Any = b"",
        out: Bytes | None = None,
    ) -> Answer:
        """Return a whole answer of success, with its body in `out` if that is given, or raise a FaultError."""
        path = f"{self._url.path}/{quote(key)}" if key else self._url.path or "/"
        asked = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted((query or {}).items()))
        sent = self._signed(method, path, asked, {"host": self._url.netloc, **(headers or {})})
        target = path + f"?{asked}" * bool(asked)
        view = memoryview(body)
        if method in ("PUT", "POST"):
            sent["content-length"] = str(len(view))
        if self._proxy and not self._context:
            target = f"http://{self._url.netloc}{target}"
            sent = sent | self._for_proxy
        with self._using() as connection:
            connection.request(method, target, None, sent)
            with suppress(ConnectionError):  # a server may refuse, and say why, before it has read the body
                for start in range(0, len(view), _SEND_BYTES):
                    connection.send(view[start : start + _SEND_BYTES])
            with connection.getresponse() as response:
                return whole(response, out)

    @contextmanager
    def _using(self) -> Iterator[http.client.HTTPConnection]:
        """Lend a connection for one request, and turn its failure into a FaultError."""
        connection = self._connection()
        self._busy.add(connection)
        try:
            yield connection
        except BaseException as error:
            connection.close()
            if isinstance(error, BlockingIOError) or (isinstance(error, TimeoutError) and not error.errno):
                raise FaultError.stalled(self._stall_seconds) from None
            if isinstance(error, OSError | http.client.HTTPException):
                cause = getattr(error, "strerror", None) or type(error).__name__
                raise FaultError(f"the connection broke ({cause})") from None
            raise
        finally:
            self._busy.discard(connection)
        if connection.sock:
            self._idle.append(connection)

    def interrupt(self) -> None:
        """Break the requests that are under way."""
        for connection in list(self._busy):
            with suppress(OSError, AttributeError):
                connection.sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


def whole(response: http.client.HTTPResponse, out: Bytes | None) -> Answer:
    if response.status >= 300:
        raise FaultError.answered(response.status, response.read(_LARGEST_ERROR_BYTES).decode(errors="replace"))
    if out is None:
        return Answer(response.headers, response.read(), 0)
    if response.status != 206:
        raise FaultError("it does not serve ranges of an object", lasting=True)
    filled = response.readinto(out.data)
    if response.length or response.read(1):
        raise FaultError("the body was cut short")
    return Answer(response.headers, b"", filled)
