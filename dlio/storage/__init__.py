"""Backends, which hold datasets and checkpoints, and the engines that move their bytes."""

from functools import partial

from dlio.storage.backend import Backend
from dlio.storage.objects import forks  # noqa: F401 (its hook must be registered before any fork)
from dlio.workload.keys.storage import StorageKeys, scheme_of


def open_backend(place: str, keys: StorageKeys, *, checkpoints: bool = False) -> Backend:
    """Return the backend that holds a folder, a file or a glob. It makes no request until it is used.

    This is the one place that chooses between kinds of store. With `checkpoints`, it takes their options.
    """
    scheme = scheme_of(place)
    if scheme is None:
        from dlio.storage.file_system.backend import FileSystem

        return FileSystem(place)
    from dlio.storage.objects.backend import ObjectStore

    if scheme == "s3":
        from dlio.storage.s3.client import S3Client

        return ObjectStore(place, partial(S3Client, place, keys, checkpoints=checkpoints))
    from dlio.storage.objects.plugin_client import PluginClient

    return ObjectStore(place, partial(PluginClient, place, keys, checkpoints=checkpoints))
