"""Ranged GETs over dlio's own sockets, from a server that sends its answers in awkward ways."""

import http.client
import io
import os
import shutil
import socket
import ssl
import threading
from contextlib import closing, contextmanager, suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlio._native.ranged_get import parse_head
from dlio._native.tls import TlsReader
from dlio.errors import DlioError
from dlio.storage.s3 import receiving
from dlio.storage.s3.client import S3Client
from tests.s3 import KEY_ID, SECRET, certify
from tests.support import workload

BODY = np.random.default_rng(0).bytes(1_000_000)
SLOW_DOWN = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\n\r\n"
NOISE = b"\x17\x03\x03\x00\x40" + bytes(64)  # It is sent past TLS, for which it is a damaged record.
SILENCE = bytearray()

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="there is no openssl to make a certificate")


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return certify(tmp_path_factory.mktemp("tls"))


@pytest.fixture(params=["http", "https", "https, with OpenSSL hidden"])
def answering(request, certificate, monkeypatch):
    """Make a client of a server with one connection, which sends each answer as a list of writes and then closes."""
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    scheme, _, hidden = request.param.partition(",")
    if hidden:
        monkeypatch.setattr(receiving, "HAS_C_FUNCTIONS", False)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_name("private.key"))

    def serve(listener, answers):
        accepted = listener.accept()[0]
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock = context.wrap_socket(accepted, server_side=True) if scheme == "https" else accepted
        with sock, suppress(OSError):
            for writes in answers:
                sock.recv(4096)
                for data in writes:
                    if data is NOISE:
                        os.write(sock.fileno(), data)
                    else:
                        sock.sendall(data)
            if answers[-1][-1] is SILENCE:
                sock.recv(1)

    @contextmanager
    def start(*answers, attempts=1, stall_seconds=10):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            threading.Thread(target=serve, args=(listener, answers), daemon=True).start()
            options = {"endpoint_url": f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"}
            options |= {"access_key_id": KEY_ID, "secret_access_key": SECRET, "s3_max_attempts": attempts}
            keys = workload(storage={"storage_options": options, "stall_timeout": stall_seconds}).storage
            with closing(S3Client("s3://bucket", keys, checkpoints=False)) as client:
                yield client

    return start


def head(size, framing=None):
    framing = framing or f"Content-Length: {size}"
    return f"HTTP/1.1 206 Partial\r\nContent-Range: bytes 0-{size - 1}/{len(BODY)}\r\n{framing}\r\n\r\n".encode()


def read(client, size):
    out = np.zeros(size, np.uint8)
    client.read_into("s3://bucket/key", 0, out)
    return out.tobytes()


@pytest.mark.parametrize("size", [1, 4000, 20_000, (512 << 10) + 1, len(BODY)])
def test_one_connection_takes_answers_however_they_are_cut_up(answering, size):
    body = BODY[:size]
    answers = (
        [head(size) + body],
        [head(size), *(body[at : at + 1300] for at in range(0, size, 1300))],
        [head(size)[:20], head(size)[20:] + body],
        [head(size, "Transfer-Encoding: chunked"), b"%x\r\n%b\r\n0\r\n\r\n" % (size, body)],
        [head(size) + body],
    )
    with answering(*answers) as client:
        assert [read(client, size) == body for _ in answers] == [True] * len(answers)


def test_a_reader_refuses_any_socket_but_the_latest():
    context = ssl.create_default_context()
    pairs = [socket.socketpair() for _ in range(2)]
    earlier, latest = (context.wrap_socket(one, server_hostname="a", do_handshake_on_connect=False) for one, _ in pairs)
    with earlier, latest, pairs[0][1], pairs[1][1]:
        TlsReader(latest)
        with pytest.raises(ValueError, match="made last"):
            TlsReader(earlier)


def test_bytes_from_another_offset_are_refused(answering):
    answer = head(10).replace(b"bytes 0-9", b"bytes 10-19") + BODY[10:20]
    with answering([answer]) as client, pytest.raises(DlioError, match="another range"):
        read(client, 10)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ([SLOW_DOWN], "503"),
        ([head(len(BODY)), BODY[:700_000]], "cut short|broke"),
        ([head(len(BODY)), BODY[:700_000], NOISE], "cut short|broke"),
        ([head(len(BODY)), BODY[:700_000], SILENCE], "stall_timeout"),
        ([SILENCE], "stall_timeout"),
    ],
)
def test_an_answer_that_fails_names_its_cause(answering, answer, message):
    with answering(answer, stall_seconds=0.3) as client, pytest.raises(DlioError, match=message):
        read(client, len(BODY))


LINES = [
    *("Content-Length: 10", "content-length:10", "Content-Length: 11", "Content-Length: 10, 10", "Connection: close"),
    *(f"Content-Range: bytes {span}" for span in ("5-14/99", "5-14/*", "5-15/99", "6-14/99", f"5-14/{'9' * 19}")),
    *('ETag: "aB" ', "Last-Modified: Mon", "Transfer-Encoding: chunked", "Connection: keep-alive", "X-ETag: 1"),
]


@given(st.sampled_from([206, 206, 200]), st.lists(st.sampled_from(LINES), max_size=3), st.randoms())
def test_a_head_is_read_as_the_standard_library_reads_it(status, more, random):
    by_name = {line.partition(":")[0].lower(): line for line in (LINES[0], LINES[5], *more)}
    fields = "".join(f"{line}\r\n" for line in random.sample(list(by_name.values()), len(by_name))).encode() + b"\r\n"
    data = b"HTTP/1.1 %d Words\r\n%b" % (status, fields)
    oracle = http.client.parse_headers(io.BytesIO(fields))
    span, size = oracle["content-range"].split("/")
    usual = oracle["connection"] != "close" and "transfer-encoding" not in oracle
    wanted = None
    if usual and (status, oracle["content-length"], span) == (206, "10", "bytes 5-14"):
        texts = (oracle.get(name, "").strip() for name in ("etag", "last-modified"))
        wanted = (len(data), 99 if size == "99" else None, *texts)
    assert parse_head(data + b"\r\n\r\nbody", 5, 10) == wanted
    assert not any(parse_head(data[:length], 5, 10) for length in range(len(data)))
