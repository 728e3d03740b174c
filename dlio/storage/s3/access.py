"""Where a bucket is and whose keys open it: from the workload, the usual AWS variables, or a profile."""

import configparser
import ipaddress
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote, urlsplit

from dlio.errors import UsageError
from dlio.workload.keys.storage import CREDENTIALS, Options, endpoint

_PROFILE_NAMES = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")


@dataclass(frozen=True, repr=False)
class Keys:
    id: str
    secret: str
    token: str | None


@dataclass(frozen=True)
class Access:
    bucket: str
    server: str  # as messages name it
    url: str  # which a slash and an object's key follow
    virtual: bool  # whether the bucket is in the host's name
    region: str
    keys: Callable[[], Keys] | None = field(repr=False)  # a role's change with time
    keys_from: str

    def without_secrets(self, text: str) -> str:
        """Return a server's words, which may repeat the request, fit to be shown."""
        keys = self.keys and self.keys()
        for secret in filter(None, (keys.token, keys.secret, keys.id) if keys else ()):
            for spelling in (secret, quote(secret, safe="")):
                text = re.sub(re.escape(spelling) if len(secret) > 7 else rf"\b{re.escape(spelling)}\b", "***", text)
        return re.sub(r"(?i)(signature=)\w+|(?<=://)[^/\s]*@", "***", text)


def _variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def _profile(name: str) -> dict[str, str] | None:
    """Return what AWS's two files say of a profile, if they have it."""
    found = None
    for variable, usual, sections in (
        ("AWS_CONFIG_FILE", "~/.aws/config", (f"profile {name}", *["default"] * (name == "default"))),
        ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", (name,)),
    ):
        path, parser = os.path.expanduser(_variable(variable) or usual), configparser.RawConfigParser(strict=False)
        try:
            parser.read(path)
        except (configparser.Error, ValueError):  # whose message quotes the line
            raise UsageError(f"{path} is not a valid file of AWS profiles. Correct it.") from None
        for section in filter(parser.has_section, sections):
            found = (found or {}) | dict(parser[section])
    return found


def _fixed(values: list[str | None], source: str) -> tuple[Callable[[], Keys], str]:
    key, secret, token = values
    if not key or not secret or not all(re.fullmatch(r"[ -~]*", value or "") for value in values):
        raise UsageError(f"{source} should give both an access key id and a secret key, each one line of text.")
    keys = Keys(key, secret, token)
    return lambda: keys, source


def _of_a_role(bucket: str, section: str) -> tuple[Callable[[], Keys], str]:
    """Roles and single sign-on take many steps, which botocore knows."""
    hint = ""
    try:
        from botocore.session import Session  # type: ignore[import-untyped, import-not-found, unused-ignore]

        found = Session().get_credentials()
    except ImportError:
        found, hint = None, " For an instance's role or single sign-on, run `pip install botocore`."
    except Exception as error:  # whose message may quote a helper program's output
        found, hint = None, f" botocore looked for a role, and failed with {type(error).__name__}."
    if found is None:
        raise UsageError(
            f"there are no credentials for s3://{bucket}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            f"AWS_PROFILE, or {section}.access_key_id and secret_access_key; "
            f"or {section}.anonymous=true for a public bucket.{hint}"
        )

    def current() -> Keys:
        try:
            return Keys(*found.get_frozen_credentials()[:3])
        except Exception as error:
            raise UsageError(f"the keys for s3://{bucket} cannot be renewed: {type(error).__name__}.") from None

    return current, f"botocore ({found.method})"


def _keys(
    bucket: str, options: Options, profile: Mapping[str, str], section: str
) -> tuple[Callable[[], Keys] | None, str]:
    if options.anonymous:
        return None, f"{section}.anonymous"
    if options.access_key_id:
        secrets = (getattr(options, name) for name in CREDENTIALS)
        return _fixed([secret and secret.get_secret_value() for secret in secrets], "the workload")
    if any((values := [_variable(name.upper()) for name in _PROFILE_NAMES])[:2]):
        return _fixed(values, "the environment (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY)")
    if "aws_access_key_id" in profile and "role_arn" not in profile:
        return _fixed([profile.get(name) for name in _PROFILE_NAMES], "the AWS profile")
    return _of_a_role(bucket, section)


def _has_subdomains(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return "." in host
    return False


def access_to(bucket: str, options: Options, section: str) -> Access:
    """`section` names the options in messages."""
    name = _variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
    complete = options.endpoint_url and options.region and (options.access_key_id or options.anonymous)
    profile = {} if complete else _profile(name or "default")
    if profile is None and name:
        raise UsageError(f"AWS_PROFILE is {name}, but AWS's config and credentials files have no such profile.")
    profile = profile or {}
    region = options.region or _variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region") or "us-east-1"
    if not re.fullmatch(r"[\w.-]+", region, re.ASCII):
        raise UsageError(f"the region {region!r}, from AWS_REGION or the profile, should look like us-east-1.")
    stated = options.endpoint_url or _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL") or profile.get("endpoint_url")
    try:
        server = endpoint(stated or f"https://s3.{region}.amazonaws.com{'.cn' * region.startswith('cn-')}")
    except ValueError as error:
        raise UsageError(f"the endpoint from AWS_ENDPOINT_URL_S3, AWS_ENDPOINT_URL or the profile {error}.") from None
    in_path = bool(stated) if options.s3_force_path_style is None else options.s3_force_path_style
    fits_a_name = re.fullmatch(r"[a-z0-9-]{1,63}", bucket) and _has_subdomains(urlsplit(server).hostname or "")
    virtual = bool(fits_a_name) and not in_path
    url = server.replace("://", f"://{bucket}.", 1) if virtual else f"{server}/{bucket}"
    return Access(bucket, server, url, virtual, region, *_keys(bucket, options, profile, section))
