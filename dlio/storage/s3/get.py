"""A GET that moves a body from the socket straight into the caller's buffer.

CPU time on loopback for 16 KiB: 0.54 ms here, 0.79 ms with obstore, 3.5 ms with botocore. For 16 MiB: 5.5 ms here, and
12 ms with obstore, which hands over bytes of its own that must then be copied.
"""

import re
from collections.abc import Callable
from urllib.parse import quote

from dlio._native.columns import Bytes
from dlio._native.ranged_get import parse_head
from dlio.storage.objects.client import Check
from dlio.storage.objects.versions import seconds_of
from dlio.storage.s3.connections import Answer, Connections, read_answer
from dlio.storage.s3.faults import FaultError
from dlio.storage.s3.receiving import receiver_for
from dlio.storage.s3.signing import signed

_PLAIN_KEY = re.compile(r"[\w.~/-]*", re.ASCII)  # It needs no quoting.


def _request(connections: Connections, key: str, headers: dict[str, str]) -> tuple[str, dict[str, str]]:
    """Return the path and all the headers of a GET."""
    access = connections.access
    path = f"{connections.url.path}/{key if _PLAIN_KEY.fullmatch(key) else quote(key)}"
    headers = {"host": connections.url.netloc, **headers}
    return path, signed(path, headers, access.keys(), access.region) if access.keys else headers


def get_whole(connections: Connections, key: str) -> Answer:
    """Make one attempt to read a small object."""
    return connections.exchange("GET", *_request(connections, key, {}))


def get_range(
    connections: Connections, key: str, offset: int, out: Bytes, progress: Callable[[], None], check: Check | None
) -> int:
    """Make one attempt to fill `out`, and return how many of its bytes the object has."""
    path, headers = _request(connections, key, {"range": f"bytes={offset}-{offset + len(out) - 1}"})
    if not connections.is_direct:
        return _checked(connections.exchange("GET", path, headers, out=out), offset, check)
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    with connections.lend() as connection:
        receiver = receiver_for(connection.sock, connections.stall_seconds)
        start = receiver.ask(f"GET {path} HTTP/1.1\r\n{lines}\r\n".encode(), len(out))
        if head := parse_head(start, offset, len(out)):
            head_bytes, size, etag, modified = head
            if check:
                check(size, etag, seconds_of(modified))
            receiver.receive(head_bytes, out, progress)
            return len(out)
        with receiver.response() as response:  # Any other answer is for the standard library to parse.
            response.begin()
            answer = read_answer(response, out)
        if response.will_close:
            connection.close()
    return _checked(answer, offset, check)


def _checked(answer: Answer, offset: int, check: Check | None) -> int:
    span, _, size = answer.headers.get("content-range", "").rpartition("/")
    if not re.match(rf"bytes[ =]+0*{offset}-", span, re.IGNORECASE):
        raise FaultError("it answered with another range than the one that was asked for", lasting=True)
    if check:
        modified = seconds_of(answer.headers.get("last-modified", ""))
        check(int(size) if size.isdigit() else None, answer.headers.get("etag", ""), modified)
    return answer.filled
