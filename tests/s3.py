"""An S3 server on loopback, and a proxy that puts faults between it and a client. boto3 is the oracle.

The server is MinIO where that is present, and otherwise moto, which checks no signature. DLIO_TEST_S3 may name one.
"""

import http.client
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

KEY_ID = "AKIDLIOTESTKEY"
SECRET = "dlio/test+secret0123"
_MOTO = """
import sys
from moto.server import create_backend_app
from werkzeug.serving import run_simple
run_simple("127.0.0.1", int(sys.argv[1]), create_backend_app("s3"), threaded=True, ssl_context=(*sys.argv[2:],) or None)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


def client_of(endpoint, ca_bundle=None):
    import boto3
    from botocore.config import Config

    keys = {"aws_access_key_id": KEY_ID, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
    config = Config(proxies={}, retries={"max_attempts": 8})
    return boto3.client("s3", endpoint_url=endpoint, verify=ca_bundle, config=config, **keys)


def _server_command(folder, scheme, port):
    minio = shutil.which("minio", path=f"{sys.prefix}/minio/bin{os.pathsep}{os.environ.get('PATH', '')}")
    wanted = os.environ.get("DLIO_TEST_S3")
    if wanted == "minio" and not minio:
        pytest.fail("there is no minio: `make minio` installs it")
    if minio and wanted != "moto":
        return [minio, "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder / "data")]
    certificate = [str(folder / ".minio/certs" / name) for name in ("public.crt", "private.key")]
    return [sys.executable, "-c", _MOTO, str(port), *(certificate if scheme == "https" else ())]


def certify(folder, authority="FALSE"):
    """Make the self-signed certificate for loopback that `serving` wants in `folder`, and return its file."""
    certificates = folder / ".minio/certs"
    certificates.mkdir(parents=True)
    line = "openssl req -x509 -nodes -newkey rsa:2048 -keyout private.key -out public.crt -subj /CN=test"
    line += f" -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:{authority}"
    subprocess.run(line.split(), cwd=certificates, check=True, capture_output=True)
    return certificates / "public.crt"


@contextmanager
def serving(folder, scheme="http"):
    """Run the server with its data in `folder`, and yield its URL. https wants a certificate in `.minio/certs`."""
    port = free_port()
    settings = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    settings |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    settings |= {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}  # some Pythons need it to start
    line = _server_command(folder, scheme, port)
    with (folder / "log").open("w") as log, subprocess.Popen(line, env=settings, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + 60
            while not listens(port):
                assert server.poll() is None, (folder / "log").read_text()
                assert time.monotonic() < deadline
                time.sleep(0.05)
            ca_bundle = str(folder / ".minio/certs/public.crt") if scheme == "https" else None
            client = client_of(f"{scheme}://127.0.0.1:{port}", ca_bundle)
            client.list_buckets()  # MinIO answers 503 until it is ready
            yield f"{scheme}://127.0.0.1:{port}"
        finally:
            server.kill()
    shutil.rmtree(folder / "data", ignore_errors=True)


class Bucket:
    """A new bucket. `url` is its place, and `keys()` the overrides that reach it."""

    def __init__(self, endpoint, client):
        self.endpoint = endpoint
        self.client = client
        self.name = f"test-{os.urandom(6).hex()}"
        self.url = f"s3://{self.name}"
        client.create_bucket(Bucket=self.name)

    def options(self, endpoint=None, **more):
        return {"endpoint_url": endpoint or self.endpoint, "access_key_id": KEY_ID, "secret_access_key": SECRET} | more

    def keys(self, endpoint=None, section="storage_options", **more):
        return {f"storage.{section}.{name}": value for name, value in self.options(endpoint, **more).items()}

    def words(self, endpoint=None, **more):
        """The same, for a command line."""
        return [f"{key}={value}" for key, value in self.keys(endpoint, **more).items()]

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def sizes(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return {found["Key"]: found["Size"] for page in pages for found in page.get("Contents", ())}

    def tree(self, prefix=""):
        """Every object below a prefix, with its bytes."""
        return {key.removeprefix(prefix): self.get(key) for key in self.sizes(prefix)}

    def copy(self, folder, prefix):
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(prefix + str(path.relative_to(folder)), path.read_bytes())

    def uploads(self):
        """The keys of multipart uploads that were neither completed nor aborted."""
        return [found["Key"] for found in self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", ())]


@dataclass
class _Rule:
    fault: object
    pattern: str
    times: float
    after: int


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        os.close(self.connection.detach())
        self.close_connection = True

    def _answer(self, status, headers, body, cut=False):
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body[: len(body) // 2] if cut else body)
        self.close_connection = cut

    def _relay(self):
        proxy = self.server
        length = int(self.headers.get("content-length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            return self._reset()
        condition = "if-none-match" if "if-none-match" in self.headers else ""
        with proxy.noting(f"{self.command} {self.path} {self.headers.get('range', condition)}".strip()) as fault:
            if fault == "hang":
                proxy.closing.wait()
            if fault in ("hang", "reset"):
                return self._reset()
            if fault == "deny":
                return self._answer(403, {}, b"<Error><Code>AccessDenied</Code></Error>")
            if isinstance(fault, bytes):
                return self._answer(200, {}, fault)
            if isinstance(fault, int):  # like some real servers, it repeats what it was sent
                said = (
                    f"<Error><Code>Injected</Code><Message>{self.headers['authorization']} {SECRET}</Message></Error>"
                )
                return self._answer(fault, {}, said.encode())
            time.sleep(proxy.delay_seconds)
            server = http.client.HTTPConnection(proxy.target)
            try:
                server.request(self.command, self.path, body, dict(self.headers))
                response = server.getresponse()
                data = response.read()
            finally:
                server.close()
        if fault == "lose":
            return self._reset()
        headers = {name.lower(): value for name, value in response.getheaders() if name.lower() != "transfer-encoding"}
        return self._answer(response.status, headers, data, fault == "cut")

    do_GET = _relay
    do_PUT = do_GET
    do_POST = do_GET
    do_HEAD = do_GET
    do_DELETE = do_GET


class Proxy(ThreadingHTTPServer):
    """`requests` holds a line such as `GET /bucket/key?query bytes=0-9` for each request so far."""

    request_queue_size = 128

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target = endpoint.removeprefix("http://")
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.faults = 0
        self.most_at_once = 0
        self.delay_seconds = 0
        self.closing = threading.Event()
        self._rules = []
        self._at_once = 0
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def fail(self, fault, pattern="", times=float("inf"), after=0):
        """Spoil requests whose lines match, once `after` of them have passed.

        A fault is a status; the body of a 200; `deny`, `reset` or `hang`, before the server sees the request; or
        `cut` (half of the body) or `lose` (all of the answer), after the server has done the work.
        """
        self._rules.append(_Rule(fault, pattern, times, after))

    def mend(self):
        self._rules.clear()

    def seen(self, pattern):
        return [line for line in self.requests if re.search(pattern, line)]

    @contextmanager
    def noting(self, line):
        fault = None
        with self._lock:
            self.requests.append(line)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
            for rule in self._rules:
                if fault is None and rule.times and re.search(rule.pattern, line):
                    rule.after -= 1
                    if rule.after < 0:
                        fault = rule.fault
                        rule.times -= 1
                        self.faults += 1
        try:
            yield fault
        finally:
            with self._lock:
                self._at_once -= 1

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The server's URL, and a boto3 client of it."""
    with pytest.MonkeyPatch.context() as patch:
        # No test may find the user's keys, or look for an instance's.
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            patch.setenv(name, os.devnull)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("NO_PROXY", "127.0.0.1")
        with serving(tmp_path_factory.mktemp("s3")) as endpoint:
            yield endpoint, client_of(endpoint)


@pytest.fixture
def bucket(s3_server):
    return Bucket(*s3_server)


@pytest.fixture
def proxy(s3_server):
    proxy = Proxy(s3_server[0])
    yield proxy
    proxy.close()
