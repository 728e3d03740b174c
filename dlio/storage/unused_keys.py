"""The keys that have no effect because of where a run keeps its files."""

from dlio.storage import open_backend
from dlio.workload.keys import UnusedKeyRule
from dlio.workload.keys.storage import OPTION_SECTIONS, ObjectStoreKeys, StorageKeys, root_of, scheme_of


def _client_rules(keys: StorageKeys, data: str | None, checkpoints: str | None) -> list[UnusedKeyRule]:
    """A shared option is unused only if no store's client heeds it."""
    from dlio.storage.objects.backend import ObjectStore

    rules: list[UnusedKeyRule] = []
    for section, places in zip(OPTION_SECTIONS, ((data, checkpoints), (checkpoints,)), strict=True):
        backends = [open_backend(place, keys) for place in places if place]
        clients = [backend.client for backend in backends if isinstance(backend, ObjectStore)]
        for name in clients[0].unused_options if clients else ():
            unused = all(name in client.unused_options for client in clients)
            rules.append((unused, (f"{section}.{name}",), f"the client of {clients[0].scheme}:// does not use it"))
    return rules


def unused_in_stores(
    keys: StorageKeys, data: str | None, checkpoints: str | None, *, generates: bool
) -> list[UnusedKeyRule]:
    """Return the rules for a run that has its dataset and its checkpoints in these places, or has none."""
    data_in_bucket = bool(data and scheme_of(data))
    checkpoints_in_bucket = bool(checkpoints and scheme_of(checkpoints))
    root = root_of(keys, []) or ""
    below_root = [data, checkpoints] if scheme_of(root) else [data]
    shared, own = (tuple(f"{section}.{name}" for name in ObjectStoreKeys.declared) for section in OPTION_SECTIONS)
    part_keys = tuple(key for key in shared if ".part" in key)
    storage_type = ("storage.storage_type",) if keys.storage_type == "s3" else ()
    rules: list[UnusedKeyRule] = [
        (not data_in_bucket and not checkpoints_in_bucket, (*storage_type, *shared), "nothing is in an object store"),
        (not checkpoints_in_bucket, own, "no checkpoint is in an object store"),
        (not (data_in_bucket and generates) and not checkpoints_in_bucket, part_keys, "no object is written"),
        (
            not any(place and place.startswith(root) for place in below_root),
            ("storage.storage_root",),
            "no folder lies below it",
        ),
    ]
    if data_in_bucket or checkpoints_in_bucket:
        rules += _client_rules(keys, data, checkpoints)
    if data:
        rules += open_backend(data, keys).unused_keys(checkpoints=False)
    if checkpoints:
        rules += open_backend(checkpoints, keys, checkpoints=True).unused_keys(checkpoints=True)
    return rules
