"""Emulators of Azure's and Google's stores on loopback. `make test-slow` installs them beside the tests' Python."""

import base64
import http.client
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from hmac import digest
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit
from xml.etree.ElementTree import fromstring
from xml.sax.saxutils import escape

import pytest

from tests.s3 import free_port, listens

ACCOUNT = "dliotest"
ACCOUNT_KEY = base64.b64encode(b"a key for the tests of dlio only").decode()


def request(server, method, target, body=b"", headers=None):
    """Return the status, the headers and the body of an answer."""
    with closing(http.client.HTTPConnection(urlsplit(server).netloc)) as connection:
        connection.request(method, target, body, headers or {})
        response = connection.getresponse()
        return response.status, dict(response.getheaders()), response.read()


@contextmanager
def _running(program, options, folder, **variables):
    """Yield the URL of a program, whose last option takes its port."""
    program = Path(sys.prefix, program)
    if not program.exists():
        pytest.fail(f"there is no {program.name}: `make emulators` installs it")
    port = free_port()
    settings = {name: os.environ.get(name, "") for name in ("PATH", "LD_LIBRARY_PATH")} | variables
    line = [program, *options.split(), str(port)]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(line, cwd=folder, env=settings, stdout=log, stderr=log) as server,
    ):
        try:
            while not listens(port):
                assert server.poll() is None, (folder / "log").read_text()
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def azurite(folder):
    options = "--silent --inMemoryPersistence --disableTelemetry --skipApiVersionCheck --blobHost 127.0.0.1 --blobPort"
    return _running(
        "azurite/node_modules/.bin/azurite-blob", options, folder, AZURITE_ACCOUNTS=f"{ACCOUNT}:{ACCOUNT_KEY}"
    )


def sas_token(permissions="rwdlac"):
    """Return a shared access signature for the whole account."""
    expiry = (datetime.now(UTC) + timedelta(hours=1)).strftime("%Y-%m-%dT%H:%M:%SZ")
    text = "\n".join((ACCOUNT, permissions, "b", "sco", "", expiry, "", "", "2019-12-12", ""))
    signature = base64.b64encode(digest(base64.b64decode(ACCOUNT_KEY), text.encode(), "sha256"))
    return urlencode({"sv": "2019-12-12", "ss": "b", "srt": "sco", "sp": permissions, "se": expiry, "sig": signature})


def _xml(name, **children):
    return f"<{name}>{''.join(f'<{tag}>{escape(str(text))}</{tag}>' for tag, text in children.items())}</{name}>"


class _XmlFront(BaseHTTPRequestHandler):
    """obstore speaks Google's XML API, of which gcp-storage-emulator has only GET and PUT of an object.

    This passes those on, and makes listings, HEAD, DELETE, conditional writes and uploads in parts from its JSON API.
    """

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _ask(self, *arguments):
        return request(self.server.emulator, *arguments)

    def _listing(self, bucket, query):
        prefix = query.get("prefix", "")
        status, _, body = self._ask("GET", f"/storage/v1/b/{bucket}/o")
        if status == 404:
            return 404, {}, _xml("Error", Code="NoSuchBucket")
        rows = {}
        for item in json.loads(body).get("items", ()):
            if item["name"].startswith(prefix):
                folder, slash, _ = item["name"].removeprefix(prefix).partition("/")
                if slash and "delimiter" in query:
                    rows[f"{prefix}{folder}/"] = _xml("CommonPrefixes", Prefix=f"{prefix}{folder}/")
                else:
                    facts = {"Size": item["size"], "LastModified": item["updated"], "ETag": item["md5Hash"]}
                    rows[item["name"]] = _xml("Contents", Key=item["name"], **facts)
        return 200, {}, f"<ListBucketResult>{''.join(rows[name] for name in sorted(rows))}</ListBucketResult>"

    def _store(self, path, data):
        status, *_ = self._ask("PUT", path, data, {"Content-Type": "application/octet-stream"})
        return status, {"ETag": "written"}, _xml("CompleteMultipartUploadResult", ETag="written")

    def _multipart(self, path, query, body):
        uploads = self.server.uploads
        if "uploads" in query:
            upload = os.urandom(8).hex()
            uploads[upload] = {}
            return 200, {}, _xml("InitiateMultipartUploadResult", UploadId=upload)
        if self.command == "PUT":
            uploads[query["uploadId"]][query["partNumber"]] = body
            return 200, {"ETag": query["partNumber"]}, ""
        parts = uploads.pop(query["uploadId"])
        if self.command == "DELETE":
            return 204, {}, ""
        return self._store(path, b"".join(parts[number.text] for number in fromstring(body).iter("PartNumber")))

    def _translated(self, body):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        bucket, _, key = unquote(url.path[1:]).partition("/")
        path = f"/{bucket}/{quote(key, safe='')}"
        resource = f"/storage/v1/b/{bucket}/o/{quote(key, safe='')}"
        if not key:
            return self._listing(bucket, query)
        if query.keys() & {"uploads", "uploadId"}:
            return self._multipart(path, query, body)
        status, _, described = self._ask("GET", resource)
        if self.command == "PUT":
            exists = status == 200 and self.headers["x-goog-if-generation-match"] == "0"
            return (412, {}, "") if exists else self._store(path, body)
        if status == 404:
            return 404, {}, _xml("Error", Code="NoSuchKey")
        if self.command == "DELETE":
            self._ask("DELETE", resource)
            return 204, {}, ""
        item = json.loads(described)
        written = self.date_time_string(datetime.fromisoformat(item["updated"]).timestamp())
        facts = {"ETag": item["md5Hash"], "Last-Modified": written}
        if self.command == "HEAD":
            return 200, facts | {"Content-Length": item["size"]}, ""
        if int(self.headers["range"].removeprefix("bytes=").partition("-")[0]) >= int(item["size"]):
            return 416, {}, _xml("Error", Code="InvalidRange")
        status, headers, data = self._ask("GET", path, b"", {"range": self.headers["range"]})
        return status, facts | {"Content-Range": headers["Content-Range"]}, data

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        with self.server.lock:
            status, headers, data = self._translated(body)
        data = data.encode() if isinstance(data, str) else data
        self.send_response(status)
        for name, value in ({"Content-Length": len(data)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = _serve
    do_PUT = _serve
    do_POST = _serve
    do_HEAD = _serve
    do_DELETE = _serve


@contextmanager
def google_emulator(folder):
    """Yield the front's server. It has a `url`, its `emulator`'s, and the `uploads` that are under way."""
    options = "start --quiet --no-store-on-disk --host 127.0.0.1 --port"
    with (
        _running("gcs/bin/gcp-storage-emulator", options, folder) as emulator,
        ThreadingHTTPServer(("127.0.0.1", 0), _XmlFront) as front,
    ):
        front.socket.listen(128)
        front.emulator = emulator
        front.url = f"http://127.0.0.1:{front.server_port}"
        front.uploads = {}
        front.lock = threading.Lock()
        threading.Thread(target=front.serve_forever, args=(0.01,), daemon=True).start()
        yield front
        front.shutdown()
