"""A GET that moves a body from the socket straight into the caller's buffer.

CPU time on loopback for 16 KiB: 0.54 ms here, 0.79 ms with obstore, 3.5 ms with botocore. For 16 MiB: 5.5 ms here, and
12 ms with obstore, which hands over bytes of its own that must then be copied.
"""

import functools
import hashlib
import hmac
import re
import time
from collections.abc import Callable
from urllib.parse import quote

from dlio._native.columns import Bytes
from dlio.storage.objects.client import Check
from dlio.storage.objects.versions import seconds_of
from dlio.storage.s3.connections import Answer, Connections, read_answer
from dlio.storage.s3.profiles import Keys
from dlio.storage.s3.receiving import receiver_for

_UNUSUAL = re.compile(rb"\r\n(transfer-encoding:|connection: *close)")


@functools.lru_cache(4)
def _signing_key(secret: str, scope: str) -> hmac.HMAC:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")


def signed(path: str, headers: dict[str, str], keys: Keys, region: str) -> dict[str, str]:
    """Return the headers of a GET with AWS's Signature Version 4 added.

    This takes 10 us, and botocore's signer 100 us, all with the GIL held. That would add a sixth to a small read, and
    bound a process to 10,000 of them a second. A test compares the two signatures.
    """
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    headers = headers | {"x-amz-date": now, "x-amz-content-sha256": "UNSIGNED-PAYLOAD"}
    if keys.token:
        headers["x-amz-security-token"] = keys.token
    names = sorted(headers)
    scope = f"{now[:8]}/{region}/s3/aws4_request"
    lines = (f"{name}:{headers[name]}" for name in names)
    request = "\n".join(("GET", path, "", *lines, "", ";".join(names), "UNSIGNED-PAYLOAD"))
    signature = _signing_key(keys.secret, scope).copy()
    signature.update(f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}".encode())
    fields = f"Credential={keys.id}/{scope}, SignedHeaders={';'.join(names)}, Signature={signature.hexdigest()}"
    headers["authorization"] = f"AWS4-HMAC-SHA256 {fields}"
    return headers


def _request(connections: Connections, key: str, headers: dict[str, str]) -> tuple[str, dict[str, str]]:
    """Return the path and all the headers of a GET."""
    access = connections.access
    path = f"{connections.url.path}/{quote(key)}"
    headers["host"] = connections.url.netloc
    return path, signed(path, headers, access.keys(), access.region) if access.keys else headers


def get_whole(connections: Connections, key: str) -> Answer:
    """Make one attempt to read a small object."""
    return connections.exchange("GET", *_request(connections, key, {}))


def get_range(
    connections: Connections, key: str, offset: int, out: Bytes, progress: Callable[[], None], check: Check | None
) -> int:
    """Make one attempt to fill `out`, and return how many of its bytes the object has."""
    span = f"{offset}-{offset + len(out) - 1}"
    path, headers = _request(connections, key, {"range": f"bytes={span}"})
    if not connections.is_direct:
        return _checked(connections.exchange("GET", path, headers, out=out), check)
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    with connections.lend() as connection:
        receiver = receiver_for(connection.sock, connections.stall_seconds)
        connection.sock.sendall(f"GET {path} HTTP/1.1\r\n{lines}\r\n".encode())
        head, ended, _ = receiver.peek(len(out)).partition(b"\r\n\r\n")
        lowered = head.lower() + b"\r\n"
        if ended and _is_as_asked(lowered, span, len(out)):
            if check:
                _report(head, lowered, check)
            receiver.receive(len(head + ended), out, progress)
            return len(out)
        with receiver.response() as response:  # Any other answer is for the standard library to parse.
            response.begin()
            answer = read_answer(response, out)
        if response.will_close:
            connection.close()
    return _checked(answer, check)


def _checked(answer: Answer, check: Check | None) -> int:
    if check:
        size = answer.headers.get("content-range", "").rpartition("/")[2]
        modified = seconds_of(answer.headers.get("last-modified", ""))
        check(int(size) if size.isdigit() else None, answer.headers.get("etag", ""), modified)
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
