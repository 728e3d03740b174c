"""Reads through a proxy, and objects written whole, by obstore. Each call is one attempt.

A PUT of 16 KiB takes 0.6 ms of CPU time with obstore, and 3.2 ms with botocore.
"""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from dlio._native.columns import Bytes
from dlio.errors import UsageError
from dlio.storage.objects.client import Check
from dlio.storage.s3.access import Access
from dlio.storage.s3.connections import CONNECT_SECONDS
from dlio.storage.s3.faults import FaultError, UntrustedError

_PIECE_BYTES = 1 << 20
_NEVER = timedelta(days=365)


class ObstoreClient:
    """obstore's client of one bucket."""

    def __init__(self, access: Access, stall_seconds: float) -> None:
        def credentials() -> Any:
            assert access.keys
            keys = access.keys()
            soon = datetime.now(UTC) + timedelta(minutes=6)  # it asks again 5 minutes before
            return {"access_key_id": keys.id, "secret_access_key": keys.secret, "token": keys.token, "expires_at": soon}

        # obstore also reads the AWS variables, so all that they could set is stated.
        url = access.url if access.virtual else access.server
        config: Any = {"endpoint": url, "aws_endpoint_url_s3": url, "virtual_hosted_style_request": access.virtual}
        config |= {"region": access.region, "skip_signature": not access.keys, "unsigned_payload": True}
        client: Any = {"allow_http": True, "connect_timeout": timedelta(seconds=CONNECT_SECONDS), "timeout": _NEVER}
        client["read_timeout"] = timedelta(seconds=stall_seconds) or _NEVER
        if url.startswith("https") and access.ca_bundle:
            client["root_certificate"] = Path(access.ca_bundle).read_bytes()
        self._stall_seconds = stall_seconds
        try:
            self._store = S3Store(
                access.bucket,
                config=config,
                client_options=client,
                retry_config={"max_retries": 0},
                credential_provider=credentials if access.keys else None,
            )
        except (BaseError, ValueError) as error:
            reason = access.without_secrets(str(error).splitlines()[0])
            raise UsageError(f"obstore refuses s3://{access.bucket}: {reason}. Check the AWS variables.") from None

    def _fault(self, error: Exception) -> FaultError:
        text, _, causes = str(error).partition("Debug source:")
        if status := re.search(r"non-2xx status code: (\d+)", text):
            body = re.search(r"(?s)<Error\b.*</Error>", text)
            return FaultError.answered(int(status[1]), body[0].encode() if body else b"")
        if "InvalidCertificate" in causes:
            return UntrustedError("obstore does not accept its certificate")
        if "redirect" in text.lower():
            return FaultError("", 301)
        if "Received non-partial response" in text:
            return FaultError("it does not serve ranges of an object", lasting=True)
        if "TimedOut" in causes and "Connect" not in causes:
            return FaultError.stalled(self._stall_seconds)
        cause = re.findall(r'message: "([^"]+)"', causes)
        return FaultError(f"the connection broke ({cause[-1]})" if cause else "the answer was cut short")

    def read(self, key: str, offset: int, out: Bytes, progress: Callable[[], None], check: Check | None) -> int:
        """Return how many bytes of `out` the object has."""
        try:
            answer = obstore.get(self._store, key, options={"range": (offset, offset + len(out))})
            if check:
                meta = answer.meta
                check(meta["size"], meta["e_tag"] or "", meta["last_modified"].timestamp())
            pieces: Any = answer.stream(_PIECE_BYTES) if len(out) > _PIECE_BYTES else [answer.bytes()]
            filled = 0
            for data in pieces:
                out[filled : filled + len(data)] = np.frombuffer(data, np.uint8)
                filled += len(data)
                progress()
        except (BaseError, OSError) as error:
            raise self._fault(error) from None
        return filled

    def put(self, key: str, data: Bytes) -> None:
        try:
            obstore.put(self._store, key, data.data, use_multipart=False)
        except (BaseError, OSError) as error:
            raise self._fault(error) from None
