"""Backends, which hold datasets and checkpoints, and the engines that move their bytes."""

from functools import partial
from typing import TYPE_CHECKING

from dlio.storage.backend import Backend
from dlio.storage.objects import forks  # noqa: F401 (its hook must be registered before any fork)
from dlio.workload.keys.storage import StorageKeys, scheme_of

if TYPE_CHECKING:
    from dlio.storage.objects.client import ObjectClient


def open_backend(place: str, keys: StorageKeys, *, checkpoints: bool = False) -> Backend:
    """Return the backend that holds a folder, a file or a glob. It makes no request until it is used.

    This is the one place that chooses between kinds of store. With `checkpoints`, it takes their options.
    """
    scheme = scheme_of(place)
    if scheme is None:
        from dlio.storage.file_system.backend import FileSystem

        return FileSystem(place)
    from dlio.storage.objects.backend import ObjectStore

    kind = _client_class(scheme)
    if len(keys.options(checkpoints=checkpoints).endpoints) > 1:
        from dlio.storage.objects.spread_client import SpreadClient

        return ObjectStore(place, partial(SpreadClient, kind, place, keys, checkpoints=checkpoints))
    return ObjectStore(place, partial(kind, place, keys, checkpoints=checkpoints))


def _client_class(scheme: str) -> "type[ObjectClient]":
    if scheme == "s3":
        from dlio.storage.s3.client import S3Client

        return S3Client
    from dlio.storage.objects.plugin_client import PluginClient

    return PluginClient
