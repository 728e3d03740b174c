"""Backends, which hold datasets and checkpoints, and the engines that move their bytes."""

import importlib
from functools import partial

from dlio.storage.backend import Backend
from dlio.storage.objects import forks  # noqa: F401 (its hook must be registered before any fork)
from dlio.workload.keys.storage import StorageKeys, scheme_of

# The module and the class of each built-in object store's client. Any other scheme is a plug-in's.
_CLIENTS = {"s3": ("s3.bucket", "Bucket")}


def open_backend(place: str, keys: StorageKeys, *, checkpoints: bool = False) -> Backend:
    """Return the backend that holds a folder, a file or a glob. It makes no request until it is used.

    This is the one place that chooses between kinds of store. With `checkpoints`, it takes their options.
    """
    scheme = scheme_of(place)
    if scheme is None:
        from dlio.storage.file_system.backend import FileSystem

        return FileSystem(place)
    from dlio.storage.objects.backend import ObjectStore

    module, name = _CLIENTS.get(scheme, ("objects.plugin_client", "PluginClient"))
    client = getattr(importlib.import_module(f"dlio.storage.{module}"), name)
    return ObjectStore(place, partial(client, place, keys, checkpoints=checkpoints))
