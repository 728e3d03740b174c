"""The HTTP connections to one bucket. Unlike a library's, they lend their sockets, and any thread can break them."""

import base64
import functools
import http.client
import os
import socket
import ssl
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from dlio._native.columns import Bytes
from dlio._native.ranged_get import is_quiet
from dlio.errors import UsageError
from dlio.storage.s3.access import Access
from dlio.storage.s3.faults import FaultError, UntrustedError
from dlio.storage.s3.receiving import TlsSocket

CONNECT_SECONDS = 3.1  # just past the time at which Linux sends its third SYN
_SEND_BYTES = 4 << 20  # a socket's timeout bounds one whole call
_LARGEST_ERROR_BYTES = 1 << 16


class Answer(NamedTuple):
    """What a server sent for a request that succeeded."""

    headers: http.client.HTTPMessage
    body: bytes
    filled: int  # bytes of the caller's buffer


@functools.lru_cache(4)
def _context(bundle: str | None, _modified: float) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.sslsocket_class = TlsSocket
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


class Connections:
    """A pool that threads share. It follows the proxy variables, and trusts a bundle beside the system's."""

    def __init__(self, access: Access, stall_seconds: float) -> None:
        self.access = access
        self.url = urlsplit(access.url)
        self.stall_seconds = stall_seconds
        self._idle: list[http.client.HTTPConnection] = []
        self._busy: set[http.client.HTTPConnection] = set()
        self._context = _trusting(access.ca_bundle) if self.url.scheme == "https" else None
        proxies = {} if urllib.request.proxy_bypass(self.url.netloc) else urllib.request.getproxies()
        proxy = proxies.get(self.url.scheme) or proxies.get("all")
        self._proxy = urlsplit(proxy if "://" in proxy else f"http://{proxy}") if proxy else None
        self._for_proxy = {}
        if self._proxy and self._proxy.username:
            login = unquote(f"{self._proxy.username}:{self._proxy.password or ''}").encode()
            self._for_proxy["Proxy-Authorization"] = f"Basic {base64.b64encode(login).decode()}"

    @property
    def is_direct(self) -> bool:
        """Whether the sockets lead to the server itself, and not to a proxy."""
        return not self._proxy

    def _connection(self) -> http.client.HTTPConnection:
        with suppress(IndexError):
            while connection := self._idle.pop():
                if is_quiet(connection.sock.fileno()):  # or else the server has closed it meanwhile, which is no fault
                    return connection
                connection.close()
        address = (self._proxy or self.url).netloc.rpartition("@")[2]
        if self._context:
            connection = http.client.HTTPSConnection(address, timeout=CONNECT_SECONDS, context=self._context)
            if self._proxy:
                connection.set_tunnel(self.url.netloc, headers=self._for_proxy)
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
        connection.sock.settimeout(self.stall_seconds or None)
        return connection

    def exchange(
        self, method: str, target: str, headers: dict[str, str], body: Any = b"", out: Bytes | None = None
    ) -> Answer:
        """Return a whole answer of success, with its body in `out` if that is given, or raise a FaultError."""
        view = memoryview(body)
        if method in ("PUT", "POST"):
            headers = headers | {"content-length": str(len(view))}
        if self._proxy and not self._context:
            target = f"http://{self.url.netloc}{target}"
            headers = headers | self._for_proxy
        with self.lend() as connection:
            connection.sock.settimeout(self.stall_seconds or None)
            connection.request(method, target, None, headers)
            with suppress(ConnectionError):  # a server may refuse, and say why, before it has read the body
                for start in range(0, len(view), _SEND_BYTES):
                    connection.send(view[start : start + _SEND_BYTES])
            with connection.getresponse() as response:
                return read_answer(response, out)

    @contextmanager
    def lend(self) -> Iterator[http.client.HTTPConnection]:
        """Lend a connection for one request, and turn its failure into a FaultError."""
        connection = self._connection()
        self._busy.add(connection)
        try:
            yield connection
        except BaseException as error:
            connection.close()
            if isinstance(error, BlockingIOError) or (isinstance(error, TimeoutError) and not error.errno):
                raise FaultError.stalled(self.stall_seconds) from None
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


def read_answer(response: http.client.HTTPResponse, out: Bytes | None) -> Answer:
    """Read a response to its end, into `out` if that is given."""
    if response.status >= 300:
        raise FaultError.answered(response.status, response.read(_LARGEST_ERROR_BYTES))
    if out is None:
        return Answer(response.headers, response.read(), 0)
    if response.status != 206:
        raise FaultError("it does not serve ranges of an object", lasting=True)
    filled = response.readinto(out.data)
    if response.length or response.read(1):
        raise FaultError("the body was cut short")
    return Answer(response.headers, b"", filled)
