"""Ranged reads over plain HTTP, from the socket straight into the caller's buffer.

obstore hands over bytes of its own, and with the copy from those a run reached 0.7 of its bare rate.
"""

import http.client
import re
import socket
import struct
from collections.abc import Callable
from urllib.parse import quote

from dlio._native.columns import Bytes
from dlio.storage.objects.client import Check
from dlio.storage.objects.versions import seconds_of
from dlio.storage.s3.faults import FaultError
from dlio.storage.s3.signed import Client, whole

_HEAD_BYTES = 4096
_PIECE_BYTES = 1 << 20  # between two reports of progress
_UNUSUAL = re.compile(rb"\r\n(transfer-encoding:|connection: *close)")


class RangeClient(Client):
    """Its sockets block in the kernel, so that a whole piece arrives in one call without the GIL."""

    @property
    def usable(self) -> bool:
        return not (self._context or self._proxy)

    def read(self, key: str, offset: int, out: Bytes, progress: Callable[[], None], check: Check | None) -> int:
        """Make one attempt, and return how many bytes of `out` the object has."""
        path = f"{self._url.path}/{quote(key)}"
        span = f"{offset}-{offset + len(out) - 1}"
        headers = self._signed("GET", path, "", {"host": self._url.netloc, "range": f"bytes={span}"})
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        with self._using() as connection:
            line = connection.sock
            if line.gettimeout():
                line.settimeout(None)
                seconds = divmod(max(1, round(self._stall_seconds * 1e6)), 10**6)
                line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", *seconds))
            line.sendall(f"GET {path} HTTP/1.1\r\n{lines}\r\n".encode())
            head, ended, _ = line.recv(_HEAD_BYTES, socket.MSG_PEEK).partition(b"\r\n\r\n")
            lowered = head.lower() + b"\r\n"
            if ended and _is_as_asked(lowered, span, len(out)):
                if check:
                    _report(head, lowered, check)
                _receive(line, len(head + ended), out, progress)
                return len(out)
            line.settimeout(self._stall_seconds or None)  # any other answer is for the standard library to parse
            with http.client.HTTPResponse(line, method="GET") as response:
                response.begin()
                answer = whole(response, out)
            if response.will_close:
                connection.close()
        if check:
            answer.report(check)
        return answer.filled


def _header(head: bytes, lowered: bytes, start: bytes) -> str:
    at = lowered.find(start)
    return "" if at < 0 else head[at + len(start) : lowered.find(b"\r\n", at + 2)].strip().decode("latin-1")


def _report(head: bytes, lowered: bytes, check: Check) -> None:
    size = _header(head, lowered, b"\r\ncontent-range:").rpartition("/")[2]
    etag = _header(head, lowered, b"\r\netag:")
    check(int(size) if size.isdigit() else None, etag, seconds_of(_header(head, lowered, b"\r\nlast-modified:")))


def _is_as_asked(head: bytes, span: str, length: int) -> bool:
    return (
        head.startswith(b"http/1.1 206")
        and b"\r\ncontent-length: %d\r\n" % length in head
        and b"\r\ncontent-range: bytes %b/" % span.encode() in head
        and not _UNUSUAL.search(head)
    )


def _receive(line: socket.socket, head_bytes: int, out: Bytes, progress: Callable[[], None]) -> None:
    body = out.data
    filled = line.recvmsg_into([bytearray(head_bytes), body[:_PIECE_BYTES]], 0, socket.MSG_WAITALL)[0] - head_bytes
    while filled < len(out):
        progress()
        got = filled >= 0 and line.recv_into(body[filled : filled + _PIECE_BYTES], 0, socket.MSG_WAITALL)
        if not got:
            raise FaultError("the body was cut short")
        filled += got
