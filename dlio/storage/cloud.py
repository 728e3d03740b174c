"""Google Cloud Storage and Azure Blob Storage, through obstore. Each is written as any plug-in's store would be."""

import os
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from itertools import chain
from typing import Any
from urllib.parse import urlsplit

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, InvalidPathError, PreconditionError
from obstore.store import AzureStore, GCSStore

from dlio.plugins import Backend, Stat
from dlio.storage.objects import forks

_PIECE_BYTES = 1 << 20
_NEVER = timedelta(days=365)
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class _PastTheEndError(OSError):
    """A range begins after the end of its object."""


def _stat(meta: Any) -> Stat:
    return Stat(meta["size"], (meta["e_tag"] or "").strip('"'), meta["last_modified"].timestamp())


def _variable(*names: str) -> str | None:
    """Return the first of these variables of the environment that is set."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def _without_folders(objects: Iterable[Any]) -> Iterator[Any]:
    """Leave out the empty objects that stand for folders. obstore drops the slash that ends their names."""
    empty = None
    for meta in objects:
        if empty and not meta["path"].startswith(empty["path"] + "/"):
            yield empty
        empty = None if meta["size"] else meta
        if not empty:
            yield meta
    if empty:
        yield empty


class _Obstore(Backend):
    """What the two stores share. A subclass says where the server is, and makes obstore's client of it."""

    domains: tuple[str, ...]  # The ends of the host names of the provider's own servers.
    credential_variables: tuple[str, ...]  # Those of the environment from which obstore takes credentials.
    credential_advice: str

    @abstractmethod
    def endpoint(self) -> str: ...

    @abstractmethod
    def _new_store(self, **options: Any) -> Any:
        """Return obstore's client, which also reads the provider's variables. Making one sends no request."""

    def _configured(self, attempts: int) -> Any:
        stall = timedelta(seconds=self.bucket.timeout_seconds) if self.bucket.timeout_seconds else _NEVER
        client = {"allow_http": self.endpoint().startswith("http:"), "timeout": _NEVER, "read_timeout": stall}
        backoff = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=10), "base": 2}
        retries = {"max_retries": attempts - 1, "retry_timeout": _NEVER, "backoff": backoff}
        for name in self.credential_variables:  # obstore panics on a token that cannot stand in a header.
            if name.endswith("TOKEN") and not (_variable(name) or "").isprintable():
                raise OSError(f"{name} holds a line break or another control character. Set it to the token alone")
        if urlsplit(self.endpoint()).scheme not in ("http", "https"):
            raise OSError("the endpoint in the environment should look like http://HOST:PORT or https://HOST")
        try:
            store = self._new_store(client_options=client, retry_config=retries)
        except (BaseError, ValueError):  # The message may quote a key.
            raise OSError(f"its credentials or settings are malformed. {self.credential_advice}") from None
        # With no credentials, obstore would fetch this instance's token and send it to whatever server was named.
        at_provider = (urlsplit(self.endpoint()).hostname or "").endswith(self.domains)
        has_credentials = _variable(*self.credential_variables) or store.config.keys() & {"account_key", "sas_key"}
        if not (at_provider or self.bucket.anonymous or has_credentials):
            raise OSError(f"there are no credentials for {self.endpoint()}. {self.credential_advice}")
        return store

    @cached_property
    def _store(self) -> Any:
        """The client that makes one attempt at a request, so that dlio can count the others."""
        return self._configured(1)

    @cached_property
    def _retrying_store(self) -> Any:
        """The client for uploads and listings, whose single requests only obstore can make again."""
        return self._configured(self.bucket.attempts)

    def _failure(self, error: Exception) -> OSError:
        """Translate an error of obstore's. Little of its text is kept, since the URL in it may hold a token."""
        text, _, causes = str(error).partition("Debug source:")
        server = self.endpoint()
        if found := re.search(r"status code: (\d{3})", text):
            status = int(found[1])
            code = re.search(r"<Code>([A-Za-z]{1,50})</Code>", text)
            answer = f"{server} answered {status} {code[1] if code else ''}".rstrip()
            if status in _TRANSIENT_STATUSES:
                return ConnectionError(answer)
            if status in (401, 403):
                return PermissionError(f"{answer}. Check the credentials, and what they may do")
            if code and code[1] in ("NoSuchBucket", "ContainerNotFound"):
                return OSError(f"{server} has no bucket named {self.bucket.name}. Create it, or correct its name")
            kinds: dict[int, type[OSError]] = {404: FileNotFoundError, 416: _PastTheEndError}
            return kinds.get(status, OSError)(answer)
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError()
        if isinstance(error, InvalidPathError | ValueError):
            return OSError("obstore does not take a name with control characters, or with an empty part")
        if "Token" in causes or "Credential" in causes:
            return OSError(f"no token could be had for {server}. {self.credential_advice}")
        if "InvalidCertificate" in causes:
            return OSError(f"the certificate of {server} is not trusted. Name its authority in SSL_CERT_FILE")
        if "TimedOut" in causes and "Connect" not in causes:
            seconds = self.bucket.timeout_seconds or 0
            return OSError(f"{server} stalled: nothing came for {seconds:g} s, which is storage.stall_timeout")
        return ConnectionError(f"the connection to {server} failed, or its answer was cut short")

    @contextmanager
    def _request(self) -> Iterator[None]:
        if forks.obstore_is_lost:
            raise OSError(
                "this process was forked after obstore was loaded, and obstore's threads do not survive that. "
                "Start workers with `spawn` or `forkserver`"
            )
        assert self._store
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            raise self._failure(error) from None

    def stat(self, key: str) -> Stat:
        with self._request():
            return _stat(obstore.head(self._store, key))

    def _below(self, folder: str) -> Iterator[Any]:
        return chain.from_iterable(obstore.list(self._retrying_store, folder or None, chunk_size=1000))

    def list(self, prefix: str) -> Iterator[tuple[str, Stat]]:
        """obstore lists only whole folders. So the start of a name is looked for in one level of its folder."""
        folder, _, name = prefix.rpartition("/")
        with self._request():
            if name:
                level = obstore.list_with_delimiter(self._retrying_store, folder or None)
                inner = [path for path in level["common_prefixes"] if path.startswith(prefix)]
                below = (meta for path in inner for meta in self._below(path) if meta["path"] != path)
                objects = chain(level["objects"], _without_folders(below))
            else:
                objects = chain(_without_folders(self._below(folder)))
            for meta in objects:
                if meta["path"].startswith(prefix):
                    yield meta["path"], _stat(meta)

    def read(self, key: str, offset: int, out: memoryview) -> Stat:
        try:
            with self._request():
                answer = obstore.get(self._store, key, options={"range": (offset, offset + len(out))})
                stat = _stat(answer.meta)
                pieces: Any = answer.stream(_PIECE_BYTES) if len(out) > _PIECE_BYTES else [answer.bytes()]
                filled = 0
                for piece in pieces:
                    out[filled : filled + len(piece)] = memoryview(piece)
                    filled += len(piece)
        except _PastTheEndError:
            return self.stat(key)
        if filled < min(len(out), stat.size - offset):
            raise ConnectionError(f"the answer of {self.endpoint()} was cut short")
        return stat

    def put(self, key: str, data: memoryview) -> None:
        with self._request():
            obstore.put(self._store, key, data, use_multipart=False)

    def create(self, key: str, data: memoryview) -> None:
        with self._request():
            try:
                obstore.put(self._store, key, data, mode="create", use_multipart=False)
                return
            except (AlreadyExistsError, PreconditionError):
                pass
        raise FileExistsError

    def upload(self, key: str, parts: Iterator[memoryview]) -> None:
        first = next(parts)
        with self._request():
            obstore.put(
                self._retrying_store,
                key,
                chain([first], parts),
                use_multipart=True,
                chunk_size=len(first),
                max_concurrency=self.bucket.parts_in_flight,
            )

    def delete(self, key: str) -> None:
        with self._request():
            obstore.delete(self._store, key)


class GoogleStorage(_Obstore):
    """`gs://BUCKET/PREFIX`."""

    domains = (".googleapis.com",)
    credential_variables = (
        "GOOGLE_APPLICATION_CREDENTIALS",
        "GOOGLE_BEARER_TOKEN",
        "GOOGLE_SERVICE_ACCOUNT",
        "GOOGLE_SERVICE_ACCOUNT_KEY",
        "GOOGLE_SERVICE_ACCOUNT_PATH",
    )
    credential_advice = "Set GOOGLE_APPLICATION_CREDENTIALS, or storage.storage_options.anonymous=true"

    def endpoint(self) -> str:
        return self.bucket.endpoint_url or _variable("GOOGLE_BASE_URL") or "https://storage.googleapis.com"

    def _new_store(self, **options: Any) -> Any:
        config: Any = {"base_url": self.endpoint(), "skip_signature": self.bucket.anonymous}
        if self.bucket.anonymous:  # obstore would still sign writes, with the user's token or this instance's.
            options["credential_provider"] = lambda: {"token": "", "expires_at": None}
        elif token := _variable("GOOGLE_BEARER_TOKEN"):
            options["credential_provider"] = lambda: {"token": token, "expires_at": None}
        return GCSStore(self.bucket.name, config=config, **options)


class AzureStorage(_Obstore):
    """`az://CONTAINER/PREFIX`. This adds the variables of Azure's command line to those that obstore reads."""

    domains = (".windows.net", ".usgovcloudapi.net", ".chinacloudapi.cn", ".microsoft.com")
    credential_variables = (
        "AZURE_CLIENT_SECRET",
        "AZURE_STORAGE_ACCESS_KEY",
        "AZURE_STORAGE_ACCOUNT_KEY",
        "AZURE_STORAGE_CLIENT_SECRET",
        "AZURE_STORAGE_SAS_KEY",
        "AZURE_STORAGE_SAS_TOKEN",
        "AZURE_STORAGE_TOKEN",
    )
    credential_advice = (
        "Set AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN, "
        "or storage.storage_options.anonymous=true"
    )

    @cached_property
    def _connection(self) -> dict[str, str]:
        fields = (_variable("AZURE_STORAGE_CONNECTION_STRING") or "").split(";")
        return {name.strip(): value for name, _, value in (field.partition("=") for field in fields)}

    def _account(self) -> str:
        account = _variable("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT") or self._connection.get(
            "AccountName"
        )
        if not account:
            raise OSError("nothing names the storage account. Set AZURE_STORAGE_ACCOUNT")
        return account

    def endpoint(self) -> str:
        named = self.bucket.endpoint_url or _variable("AZURE_STORAGE_ENDPOINT") or self._connection.get("BlobEndpoint")
        return named or f"https://{self._account()}.blob.{self._connection.get('EndpointSuffix', 'core.windows.net')}"

    def _new_store(self, **options: Any) -> Any:
        config: Any = {"account_name": self._account(), "endpoint": self.endpoint()}
        config["skip_signature"] = self.bucket.anonymous
        if key := _variable("AZURE_STORAGE_KEY") or self._connection.get("AccountKey"):
            config["account_key"] = key
        if token := _variable("AZURE_STORAGE_TOKEN"):
            config["token"] = token
        if token := self._connection.get("SharedAccessSignature"):
            config["sas_key"] = token
        return AzureStore(self.bucket.name, config=config, **options)
