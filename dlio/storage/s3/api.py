"""Calls of S3's API. botocore builds and signs each request, and parses its answer.

The request travels over our `Connections`, because another thread cannot break one that waits in botocore's own pool.
A run that is stopped would then wait for a silent server for as long as `storage.stall_timeout`.
"""

import io
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest, AWSResponse
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError
from botocore.utils import calculate_md5
from urllib3 import HTTPResponse

from dlio.storage.s3.connections import Connections
from dlio.storage.s3.faults import FaultError
from dlio.storage.s3.profiles import sender

_UNSIGNED_BODY = Config(s3={"payload_signing_enabled": False})  # Hashing a body costs more than sending it.
_KEPT_HEADERS = ("if-none-match", "content-type")
# The root of each answer's XML. botocore does not look at it, and would take a web page for an empty listing.
_RESULTS = {
    "list_objects_v2": b"ListBucketResult",
    "list_multipart_uploads": b"ListMultipartUploadsResult",
    "delete_objects": b"DeleteResult",
    "create_multipart_upload": b"InitiateMultipartUploadResult",
    "complete_multipart_upload": b"CompleteMultipartUploadResult",
}


def _send(connections: Connections, operation: str, prepared: Any) -> AWSResponse:
    access = connections.access
    url = urlsplit(prepared.url)
    body = prepared.body or b""
    headers = {name: prepared.headers[name].decode() for name in _KEPT_HEADERS if name in prepared.headers}
    if url.query == "delete":  # botocore has changed to a CRC here, but many servers insist on the MD5.
        headers["content-md5"] = calculate_md5(body)
    request = AWSRequest(prepared.method, prepared.url, headers | {"host": url.netloc})
    if access.keys:
        keys = access.keys()
        request.context["client_config"] = _UNSIGNED_BODY
        S3SigV4Auth(Credentials(keys.id, keys.secret, keys.token), "s3", access.region).add_auth(request)
    target = f"{url.path or '/'}?{url.query}".removesuffix("?")
    answer = connections.exchange(prepared.method, target, dict(request.headers), body)
    if operation in _RESULTS and _RESULTS[operation] not in answer.body:
        if b"<Error" in answer.body:  # A server may fail after it has sent a status of 200.
            raise FaultError.answered(500, answer.body.strip())
        raise FaultError("its answer is cut short, or is not S3's")
    raw = HTTPResponse(io.BytesIO(answer.body), preload_content=False)
    return AWSResponse(prepared.url, 200, dict(answer.headers), raw)


def call(connections: Connections, operation: str, **parameters: Any) -> Any:
    """Make one attempt at a method of botocore's S3 client, and return its answer or raise a FaultError."""
    access = connections.access
    token = sender.set(partial(_send, connections, operation))
    try:
        return getattr(access.api, operation)(Bucket=access.bucket, **parameters)
    except (ClientError, ResponseParserError, ValueError):
        raise FaultError("its answer is cut short, or is not S3's") from None
    except BotoCoreError as error:
        raise FaultError(str(error), lasting=True) from None
    finally:
        sender.reset(token)
