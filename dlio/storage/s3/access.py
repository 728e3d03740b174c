"""Where a bucket is and whose keys open it: from the workload, or else from botocore."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from dlio.storage.s3.profiles import Keys, Profile, checked_keys, profile_for
from dlio.workload.keys.storage import ObjectStoreKeys


@dataclass(frozen=True)
class Access:
    """All that a request to one bucket needs."""

    bucket: str
    server: str  # as messages name it
    url: str  # which a slash and an object's key follow
    virtual: bool  # whether the bucket is in the host's name
    region: str
    ca_bundle: str | None
    keys: Callable[[], Keys] | None = field(repr=False)  # a role's change with time
    keys_from: str
    api: Any = field(repr=False)  # botocore's S3 client

    def without_secrets(self, text: str) -> str:
        """Return a server's words, which may repeat the request, fit to be shown."""
        keys = self.keys and self.keys()
        for secret in filter(None, (keys.token, keys.secret, keys.id) if keys else ()):
            for spelling in (secret, quote(secret, safe="")):
                text = re.sub(re.escape(spelling) if len(secret) > 7 else rf"\b{re.escape(spelling)}\b", "***", text)
        return re.sub(r"(?i)(signature=)\w+|(?<=://)[^/\s]*@", "***", text)


def _keys(
    bucket: str, options: ObjectStoreKeys, profile: Profile, section: str
) -> tuple[Callable[[], Keys] | None, str]:
    if options.anonymous:
        return None, f"{section}.anonymous"
    if not options.access_key_id or not options.secret_access_key:
        return profile.keys(bucket, section)
    key_id = options.access_key_id.text
    token = options.session_token.text if options.session_token else None
    keys = checked_keys(key_id, options.secret_access_key.text, token, "the workload")
    return lambda: keys, "the workload"


def access_to(bucket: str, options: ObjectStoreKeys, section: str) -> Access:
    """`section` names the options in messages."""
    profile = profile_for(options)
    address = profile.address(bucket)
    keys, keys_from = _keys(bucket, options, profile, section)
    return Access(bucket, *address, profile.region, profile.ca_bundle, keys, keys_from, profile.api)
