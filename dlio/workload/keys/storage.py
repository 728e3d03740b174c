"""The `storage` keys, and the places that they complete."""

import os
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from dlio.errors import UsageError
from dlio.workload.entry_points import added
from dlio.workload.keys import completed, value_of
from dlio.workload.keys.inference import inference_sections
from dlio.workload.section import Secret, Section, declare
from dlio.workload.validation import Before, Limits
from dlio.workload.values import Count, Hint, HintName, Rate, Seconds, Size, Threads, Word, local_path, own_or_added

if TYPE_CHECKING:
    from dlio.workload.schema import Workload

SCHEMES = ("s3", "gs", "az")  # of the built-in object stores
ENGINES = ("pread", "aiofiles", "io_uring", "mpiio")
CREDENTIALS = ("access_key_id", "secret_access_key", "session_token")
OPTION_SECTIONS = ("storage.storage_options", "storage.checkpoint_options")
# No message may show their values. An endpoint is refused for the very reason that it may hold a password.
STALL_SECONDS = 300.0
SECRET_KEYS = tuple(f"{section}.{name}" for section in OPTION_SECTIONS for name in (*CREDENTIALS, "endpoint_url"))
_MOST_ENDPOINTS = 128
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]*)://")
_BUCKET = re.compile(r"[A-Za-z0-9][\w.-]{0,254}", re.ASCII)


def scheme_of(place: str) -> str | None:
    """Return the scheme of a place that `rooted` has spelt out, such as `s3`, or None for a path."""
    found = _SCHEME.match(place)
    return found[1] if found else None


def _place(value: Any) -> Any:
    if isinstance(value, os.PathLike | int) and not isinstance(value, bool):
        value = str(value) if isinstance(value, int) else os.fspath(value)
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError("should be a path, or a URL such as s3://BUCKET/PREFIX")
    # `rooted` checks a URL, and does not repeat one that it refuses.
    return value if "://" in value else local_path(value)


def endpoint(value: str) -> str:
    """Return the URL of a server, or raise a ValueError that does not repeat it."""
    try:
        url = urlsplit(value.strip())
        plain = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        plain = False
    if not plain or not re.fullmatch(r"[\w.:/\[\]~-]+", value.strip(), re.ASCII):
        raise ValueError("should look like http://HOST:PORT or https://HOST, with no user, password or query")
    return url.geturl().rstrip("/")


def _endpoints(value: Any) -> Any:
    """Return one URL, or several. A command line lists them with commas, in brackets or not."""
    if isinstance(value, str):
        text = value.strip()
        listed = text[1:-1] if text.startswith("[") and text.endswith("]") else text
        value = [url.strip().strip("'\"") for url in listed.split(",")]
    if not isinstance(value, list | tuple) or not 0 < len(value) <= _MOST_ENDPOINTS:
        raise ValueError(f"should be a URL, or a list of 1 to {_MOST_ENDPOINTS}")
    urls = tuple(endpoint(url if isinstance(url, str) else "") for url in value)
    return urls if urls[1:] else urls[0]


def _secret(value: Any) -> Any:
    value = str(value) if type(value) is int else value
    if isinstance(value, str) and not re.fullmatch(r"[ -~]+", value := value.strip()):
        raise ValueError("should be one line of ASCII text")
    return value


EngineName = Annotated[str, Word, own_or_added("engines", ENGINES)]
Place = Annotated[str, Before(_place)]  # where a dataset or checkpoints lie
Credential = Annotated[Secret, Before(_secret)]


class ObjectStoreKeys(Section):
    """How to reach an object store."""

    endpoint_url: Annotated[str | tuple[str, ...], Before(_endpoints)] | None = declare(
        None,
        "The server, or a list of a store's servers, over which reads and uploads are spread. "
        "Unset: as the provider's variables or the AWS profile say, or else the provider's own.",
    )
    region: Annotated[str, Limits(pattern=r"^[A-Za-z0-9_.-]+$")] | None = declare(
        None, "S3 only. Unset: `AWS_REGION`, `AWS_DEFAULT_REGION`, the profile's, or else `us-east-1`."
    )
    access_key_id: Credential | None = declare(None, "S3 only. Unset: `AWS_ACCESS_KEY_ID`, or the profile's.")
    secret_access_key: Credential | None = declare(None, "S3 only. Unset: `AWS_SECRET_ACCESS_KEY`, or the profile's.")
    session_token: Credential | None = declare(None, "S3 only, for temporary keys. Unset: it comes from where they do.")
    anonymous: bool | None = declare(None, "True: sign no request, as for a public bucket.")
    s3_force_path_style: bool | None = declare(
        None, "S3 only: put the bucket in a URL's path. Unset: as the profile says, or true with an endpoint."
    )
    s3_max_attempts: Count | None = declare(
        None, "How often a request to any store is made before it fails. Unset: 5.", le=100
    )
    part_bytes: Size | None = declare(
        None, "A larger object is written in parts of this size. Unset: 16 MiB.", ge=5 << 20, le=5 << 30
    )
    parts_in_flight: Threads | None = declare(None, "Parts of one object that are sent at once. Unset: 4.")

    @property
    def endpoints(self) -> tuple[str, ...]:
        """The servers that are named."""
        return (self.endpoint_url,) if isinstance(self.endpoint_url, str) else self.endpoint_url or ()

    @property
    def first_endpoint(self) -> str | None:
        return next(iter(self.endpoints), None)

    def checked(self) -> Self:
        given = [getattr(self, name) is not None for name in CREDENTIALS]
        if any(given) and not all(given[:2]):
            raise ValueError("an object store's access_key_id and secret_access_key go together: set both, or neither")
        if any(given) and self.anonymous:
            raise ValueError("an object store's anonymous=true leaves its access_key_id unused: remove one of them")
        return self


class CheckpointStoreKeys(ObjectStoreKeys):
    """The same keys, for the store that holds checkpoints."""


CheckpointStoreKeys.declared = {
    name: key._replace(description=f"For checkpoints. Unset: as `storage.storage_options.{name}`.")
    for name, key in ObjectStoreKeys.declared.items()
}


class StorageKeys(Section):
    storage_type: Annotated[Literal["local_fs", "parallel_fs", "s3"], Word] = declare(
        "local_fs", "With `s3`, relative data and checkpoint folders are in a bucket. The other two act alike."
    )
    storage_root: Place | None = declare(
        None,
        "The folder that holds a relative one of a dataset, model or KV cache. With `s3`, the bucket and any prefix.",
    )
    storage_options: ObjectStoreKeys = ObjectStoreKeys()
    checkpoint_options: CheckpointStoreKeys = CheckpointStoreKeys()
    engine: EngineName = declare(
        "pread", "How a dataset is read: `pread`, `aiofiles`, `io_uring`, `mpiio` or a plug-in's."
    )
    added_latency: Seconds | None = declare(None, "Seconds added to each read request, of a dataset or a checkpoint.")
    bandwidth_limit: Rate | None = declare(None, "Bytes a second that each rank may read.")
    write_bandwidth_limit: Rate | None = declare(
        None, "Bytes a second that each rank may write, to a dataset or a checkpoint."
    )
    mpiio_hints: dict[HintName, Hint] = declare({}, "Hints for `mpiio`, each set as `storage.mpiio_hints.NAME=VALUE`.")
    stall_timeout: Seconds = declare(
        STALL_SECONDS,
        "End the run if an open, a read or a write, a rank or a worker does not answer for so many seconds. 0: never.",
    )

    def options(self, *, checkpoints: bool) -> ObjectStoreKeys:
        """Return the options for the dataset's store, or the checkpoints'. Credentials are never mixed."""
        options = self.checkpoint_options.by_name() if checkpoints else {}
        own = {name: value for name, value in options.items() if value is not None}
        if "access_key_id" in own or own.get("anonymous"):
            own = dict.fromkeys((*CREDENTIALS, "anonymous")) | own
        return self.storage_options.replaced(**own)

    def with_endpoint(self, url: str, *, checkpoints: bool) -> "StorageKeys":
        """Return the keys with one server in place of the list that the dataset's store, or the checkpoints', has."""
        section = "checkpoint_options" if checkpoints and self.checkpoint_options.endpoint_url else "storage_options"
        return completed(self, {f"{section}.endpoint_url": url})


def _spelt_out(key: str, place: str) -> str:
    """Return a path, or `SCHEME://BUCKET[/PREFIX]` with no slash at its end."""
    scheme, is_url, rest = place.partition("://")
    if not is_url:
        return place
    if scheme.lower() == "file" and rest:
        return os.path.abspath(rest)
    scheme = "s3" if scheme.lower() == "s3a" else scheme.lower()
    if scheme not in SCHEMES and scheme not in added("backends"):
        known = " or ".join(f"{name}://BUCKET/PREFIX" for name in (*SCHEMES, *added("backends")))
        raise UsageError(f"bad value for {key}: it should be a path on a mounted file system, or {known}.")
    bucket, *parts = rest.split("/")
    if not _BUCKET.fullmatch(bucket) or ".." in parts or not rest.isprintable():
        raise UsageError(
            f"bad value for {key}: it should look like {scheme}://BUCKET/PREFIX, with no `..`. "
            "The endpoint and the keys go in storage.storage_options."
        )
    return f"{scheme}://" + "/".join([bucket, *(part for part in parts if part not in ("", "."))])


def root_of(storage: StorageKeys, places: list[str]) -> str | None:
    """Return the folder or the bucket that holds relative places, spelt out in full."""
    root = storage.storage_root
    if root is not None and os.path.normpath(root) == ".":  # DLIO's default
        root = None
    if root is None:
        buckets = ("/".join(place.split("/")[:3]) for place in places if scheme_of(place))
        return next(buckets, None) if storage.storage_type == "s3" else None
    if storage.storage_type == "s3" and "://" not in root:
        root = "s3://" + root.lstrip("/")
    root = _spelt_out("storage.storage_root", root)
    return root if scheme_of(root) else os.path.abspath(root)


def rooted(workload: "Workload") -> "Workload":
    """Return a workload that has just been loaded, with its places spelt out in full. A second call changes nothing.

    As in DLIO, a root on a file system does not hold the checkpoints, and a bucket does.
    """
    inference = [f"{name}.folder" for name in inference_sections(workload)]
    keys = ("dataset.data_folder", "checkpoint.checkpoint_folder", *inference)
    places = {key: _spelt_out(key, value_of(workload, key)) for key in keys}
    root = root_of(workload.storage, list(places.values()))
    for key, place in places.items():
        is_unused = key == keys[1] and not workload.workflow.checkpoint
        if is_unused or scheme_of(place) or os.path.isabs(place):
            continue
        if root and (scheme_of(root) or key != keys[1]):
            places[key] = _spelt_out(key, os.path.join(root, place))
        elif workload.storage.storage_type == "s3":
            raise UsageError(
                f"storage.storage_type is s3, but nothing names the bucket of {key}. "
                "Set storage.storage_root=BUCKET, or write the folder as s3://BUCKET/PREFIX."
            )
    return completed(workload, places)
