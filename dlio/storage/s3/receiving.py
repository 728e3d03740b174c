"""Moves the body of an HTTP answer from a socket into the caller's buffer, with or without TLS.

A thread that wakes for each segment or TLS record spends more time on waking than on the bytes. So it sleeps until a
large piece has arrived. For ranges of 8 MiB on loopback, that halves the CPU time with TLS, and does better without.
"""

import http.client
import io
import socket
import ssl
import struct
from collections.abc import Callable
from typing import Any

from dlio._native.columns import Bytes
from dlio._native.ranged_get import HEAD_BYTES, await_bytes, send_and_peek
from dlio._native.tls import HAS_C_FUNCTIONS, TlsReader
from dlio.storage.s3.faults import FaultError

_PIECE_BYTES = 512 << 10  # between two reports of progress
_RECORD_BYTES = 17 << 10  # at least as long as any TLS record


class PlainReceiver:
    """Receives one answer. The socket blocks in the kernel, so a whole piece arrives in one call, without the GIL."""

    def __init__(self, sock: socket.socket, stall_seconds: float) -> None:
        self._sock = sock
        self._stall_seconds = stall_seconds
        if sock.gettimeout():
            sock.settimeout(None)
            seconds = divmod(max(1, round(stall_seconds * 1e6)), 10**6)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", *seconds))

    def ask(self, request: bytes, body_bytes: int) -> bytes:
        """Send a request whose answer should have a body of that length, and return how the answer begins."""
        start = send_and_peek(self._sock.fileno(), request, min(body_bytes, _PIECE_BYTES))
        return start or self._sock.recv(HEAD_BYTES, socket.MSG_PEEK)

    def receive(self, head_bytes: int, out: Bytes, progress: Callable[[], None]) -> None:
        """Pass over the head, which `ask` has shown, and fill `out` with the body."""
        sock = self._sock
        body = out.data
        filled = sock.recvmsg_into([bytearray(head_bytes), body[:_PIECE_BYTES]], 0, socket.MSG_WAITALL)[0] - head_bytes
        while filled < len(out):
            progress()
            await_bytes(sock.fileno(), min(len(out) - filled, _PIECE_BYTES))
            got = filled >= 0 and sock.recv_into(body[filled : filled + _PIECE_BYTES], 0, socket.MSG_WAITALL)
            if not got:
                raise FaultError("the body was cut short")
            filled += got

    def response(self) -> http.client.HTTPResponse:
        """Return the whole answer, unparsed, in place of `receive`."""
        self._sock.settimeout(self._stall_seconds or None)
        return http.client.HTTPResponse(self._sock, method="GET")


class _Resumed(io.RawIOBase):
    """The bytes that were taken from a socket, and then the rest of them."""

    def __init__(self, taken: bytes, sock: socket.socket) -> None:
        self._taken = io.BytesIO(taken)
        self._sock = sock

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._taken.readinto(buffer) or self._sock.recv_into(buffer)


class TlsSocket(ssl.SSLSocket):
    """A socket that can fill a buffer without the GIL."""

    _reader: TlsReader | None = None

    def do_handshake(self, block: bool = False) -> None:
        if HAS_C_FUNCTIONS:
            self._reader = TlsReader(self)
        super().do_handshake(block)

    def fill(self, out: Bytes) -> int:
        """Return how many bytes came, which is all unless the server has closed the connection."""
        if self._reader:
            return self._reader.read_into(out, self.gettimeout() or 0)
        filled = 0
        while filled < len(out) and (got := self.recv_into(out[filled:].data)):
            filled += got
        return filled


class TlsReceiver:
    """Does as `PlainReceiver`, over TLS."""

    def __init__(self, sock: TlsSocket) -> None:
        self._sock = sock
        self._taken = b""

    def ask(self, request: bytes, body_bytes: int) -> bytes:
        self._sock.sendall(request)
        await_bytes(self._sock.fileno(), min(body_bytes, _PIECE_BYTES + _RECORD_BYTES))
        self._taken = self._sock.read(HEAD_BYTES)
        return self._taken

    def receive(self, head_bytes: int, out: Bytes, progress: Callable[[], None]) -> None:
        filled = len(self._taken) - head_bytes
        if filled > len(out):
            raise FaultError("the body is longer than the server said")
        out.data[:filled] = self._taken[head_bytes:]
        for start in range(filled, len(out), _PIECE_BYTES):
            if start > filled:
                progress()
            piece = out[start : start + _PIECE_BYTES]
            if self._sock.fill(piece) < len(piece):
                raise FaultError("the body was cut short")

    def response(self) -> http.client.HTTPResponse:
        response = http.client.HTTPResponse(self._sock, method="GET")
        response.fp.close()
        response.fp = io.BufferedReader(_Resumed(self._taken, self._sock))
        return response


def receiver_for(sock: socket.socket, stall_seconds: float) -> PlainReceiver | TlsReceiver:
    return TlsReceiver(sock) if isinstance(sock, TlsSocket) else PlainReceiver(sock, stall_seconds)
