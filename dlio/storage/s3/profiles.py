"""What botocore makes of the AWS variables and profiles: a bucket's address, and the keys that sign for it."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, CredentialRetrievalError
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserFactory
from botocore.session import Session

from dlio.errors import DlioError, UsageError
from dlio.workload.keys.storage import ObjectStoreKeys, endpoint

_AMAZON = (".amazonaws.com", ".amazonaws.com.cn")
_SOURCES = {
    "env": "the environment (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY)",
    "shared-credentials-file": "the AWS profile",
    "config-file": "the AWS profile",
    "custom-process": "the AWS profile's credential_process",
    "assume-role": "the AWS profile's role_arn",
    "iam-role": "this instance's role",
}
_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_loader = functools.cache(create_loader)  # which keeps the megabytes of JSON that it has parsed


@dataclass(frozen=True, repr=False)
class Keys:
    """The credentials that sign a request."""

    id: str
    secret: str
    token: str | None


class Address(NamedTuple):
    """Where a bucket is."""

    server: str  # as messages and results name it
    url: str  # which a slash and an object's key follow
    virtual: bool  # whether the bucket is in the host's name


class _UnsentError(Exception):
    """Carries the URL of a request that botocore was about to send."""


def _withhold(request: Any) -> None:
    raise _UnsentError(request.url)


# Sends the requests that botocore builds in this thread. All buckets share a client, which takes 8 ms to make.
sender: ContextVar[Callable[[Any], Any]] = ContextVar("sender", default=_withhold)


def _reason(error: Exception) -> str:
    """Return why botocore failed, without the output of a helper program or the answer of a server."""
    if isinstance(error, ClientError):
        return f"{error.operation_name} was refused with {error.response.get('Error', {}).get('Code')}"
    if isinstance(error, CredentialRetrievalError):
        return f"botocore's {error.kwargs['provider']} provider failed"
    if isinstance(error, BotoCoreError):
        return re.sub(r"(?<=://)\S*@", "***@", " ".join(str(error).split())).rstrip(".")
    return f"botocore failed with {type(error).__name__}"


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # a profile may name any program, whose output may break botocore in any way
        raise UsageError(f"cannot {action}: {_reason(error)}. Check the AWS variables and profile.") from None


@functools.lru_cache(4)
def checked_keys(key_id: str, secret: str, token: str | None, source: str) -> Keys:
    """Return keys without the line ends that they often have when they come from files."""
    keys = Keys(key_id.strip(), secret.strip(), (token or "").strip() or None)
    if not keys.id or not keys.secret or not re.fullmatch(r"[ -~]*", f"{keys.id}{keys.secret}{keys.token}"):
        raise UsageError(f"{source} should give both an access key id and a secret key, each one line of text.")
    return keys


class Profile:
    """The AWS settings, overruled by a workload's. Making one sends no request."""

    def __init__(self, endpoint_url: str | None, region: str | None, path_style: bool | None) -> None:
        session = Session()
        self._session = session
        self._addresses: dict[str, Address] = {}
        with _explained("read the AWS settings"):
            session.register_component("data_loader", _loader(session.get_config_variable("data_path")))
            session.set_config_variable("defaults_mode", "legacy")  # `auto` would ask the instance metadata service
            region = region or os.environ.get("AWS_REGION")  # which the AWS command line reads, and botocore does not
            self.region: str = (region or session.get_config_variable("region") or "us-east-1").strip()
            session.set_config_variable("region", self.region)
            bundle = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
            self.ca_bundle: str | None = os.path.expanduser(os.path.expandvars(bundle)) if bundle else None
            style = None if path_style is None else {"addressing_style": "path" if path_style else "virtual"}
            self.api = self._unsigned_client(endpoint_url, style)
        self.api.meta.events.register("before-send", lambda request, **_: sender.get()(request))
        self._at_amazon = (urlsplit(self.api.meta.endpoint_url).hostname or "").endswith(_AMAZON)
        if not self._at_amazon:
            with _explained("read the AWS settings"):
                session.get_component("credential_provider").remove("iam-role")

    def _unsigned_client(self, endpoint_url: str | None, style: dict[str, str] | None) -> Any:
        config = Config(
            signature_version=UNSIGNED,
            s3=style,
            retries={"total_max_attempts": 1, "mode": "standard"},
            parameter_validation=False,  # It refuses a memoryview as a body.
            request_checksum_calculation="when_required",
        )
        parsers = ResponseParserFactory()
        parsers.set_parser_defaults(timestamp_parser=str)  # Dates, which nothing uses, are 70% of a listing's cost.
        self._session.register_component("response_parser_factory", parsers)
        try:
            client = self._session.create_client("s3", endpoint_url=endpoint_url, config=config)
            endpoint(client.meta.endpoint_url)
        except BotoCoreError:
            raise
        except ValueError:  # whose message may repeat a password
            raise UsageError(
                "the endpoint, from endpoint_url, AWS_ENDPOINT_URL_S3, AWS_ENDPOINT_URL or the profile, should look "
                "like http://HOST:PORT or https://HOST, with no user, password or query, and no _ in HOST."
            ) from None
        self._session.register_component("response_parser_factory", ResponseParserFactory())  # for the clients of roles
        return client

    def address(self, bucket: str) -> Address:
        """Return where botocore would send a request for one of a bucket's objects."""
        if bucket not in self._addresses:
            with _explained(f"find the server of s3://{bucket}"):
                try:
                    self.api.head_object(Bucket=bucket, Key="key")
                except _UnsentError as unsent:
                    url = unsent.args[0].removesuffix("/key")
            virtual = not urlsplit(url).path.endswith(f"/{bucket}")
            server = url.replace(f"://{bucket}.", "://", 1) if virtual else url.removesuffix(f"/{bucket}")
            self._addresses[bucket] = Address(server, url, virtual)
        return self._addresses[bucket]

    def keys(self, bucket: str, section: str) -> tuple[Callable[[], Keys], str]:
        """Return what gives the keys, which botocore renews before they expire, and where they come from."""
        with _explained(f"get the keys for s3://{bucket}"):
            if found := self._session.get_credentials():
                found.get_frozen_credentials()  # a role is assumed now, and not on the clock
        if found is None:
            role = "" if self._at_amazon else " An instance's role is looked for only where the server is Amazon's."
            raise UsageError(
                f"there are no credentials for s3://{bucket}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                f"AWS_PROFILE, or {section}.access_key_id and secret_access_key; "
                f"or {section}.anonymous=true for a public bucket.{role}"
            )
        source = _SOURCES.get(found.method, f"botocore ({found.method})")

        def current() -> Keys:
            try:
                frozen = found.get_frozen_credentials()
            except Exception as error:
                raise DlioError(f"cannot renew the keys for s3://{bucket} from {source}: {_reason(error)}.") from None
            return checked_keys(frozen.access_key, frozen.secret_key, frozen.token, source)

        return current, source


def _settings_state() -> Iterator[object]:
    """Yield what changes when the AWS settings do, as they may between two runs of one program."""
    yield from sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "REQUESTS_CA_BUNDLE")))
    for variable, usual in _FILES.items():
        with suppress(OSError):
            status = os.stat(os.path.expanduser(os.environ.get(variable, usual)))
            yield status.st_ino, status.st_size, status.st_mtime_ns


@functools.lru_cache(256)
def _profile(
    endpoint_url: str | None, region: str | None, path_style: bool | None, *_settings_state: object
) -> Profile:
    return Profile(endpoint_url, region, path_style)


def profile_for(options: ObjectStoreKeys) -> Profile:
    """Return the same one for every epoch, so that a helper program or a role is asked only when its keys expire."""
    return _profile(options.first_endpoint, options.region, options.s3_force_path_style, *_settings_state())
