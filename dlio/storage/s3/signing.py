"""AWS's Signature Version 4, for GETs without a query.

botocore's signer takes 100 us, all with the GIL held. That would add a sixth to a small read, and bound a process to
10,000 of them a second. This takes a twentieth of that. A test compares the two signatures.
"""

import functools
import hashlib
import hmac
import time

from dlio.storage.s3.profiles import Keys

_PAYLOAD = "UNSIGNED-PAYLOAD"


class _Signer:
    """What the requests of one second have in common."""

    def __init__(self, second: int, keys: Keys, region: str) -> None:
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
        scope = f"{now[:8]}/{region}/s3/aws4_request"
        self.headers = {"x-amz-content-sha256": _PAYLOAD, "x-amz-date": now}
        if keys.token:
            self.headers["x-amz-security-token"] = keys.token
        self.lines = "".join(f"{name}:{value}\n" for name, value in self.headers.items())
        self.names = ";".join(self.headers)
        self.credential = f"{keys.id}/{scope}"
        key = f"AWS4{keys.secret}".encode()
        for part in scope.split("/"):
            key = hmac.digest(key, part.encode(), "sha256")
        self.start = hmac.new(key, f"AWS4-HMAC-SHA256\n{now}\n{scope}\n".encode(), "sha256")


_signer_for = functools.lru_cache(8)(_Signer)


def signed(path: str, headers: dict[str, str], keys: Keys, region: str) -> dict[str, str]:
    """Return the headers of a GET with the signature added. They must be `host`, and then perhaps `range`."""
    signer = _signer_for(int(time.time()), keys, region)
    lines = "".join([f"{name}:{value}\n" for name, value in headers.items()])
    names = f"{';'.join(headers)};{signer.names}"
    request = f"GET\n{path}\n\n{lines}{signer.lines}\n{names}\n{_PAYLOAD}"
    signature = signer.start.copy()
    signature.update(hashlib.sha256(request.encode()).hexdigest().encode())
    fields = f"Credential={signer.credential}, SignedHeaders={names}, Signature={signature.hexdigest()}"
    return {**headers, **signer.headers, "authorization": f"AWS4-HMAC-SHA256 {fields}"}
