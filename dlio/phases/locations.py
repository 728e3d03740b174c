"""Where a run keeps its files: their backends, servers and mounts."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager

from dlio.cluster import Cluster
from dlio.dataset.sharing import shared_place
from dlio.results.system import MountInfo
from dlio.storage import open_backend
from dlio.storage.backend import Backend
from dlio.storage.mount_watch import watching_mounts
from dlio.storage.unused_keys import unused_in_stores
from dlio.workload import Workload
from dlio.workload.keys import UnusedKeyRule, completed, value_of
from dlio.workload.keys.inference import inference_sections
from dlio.workload.keys.storage import ObjectStoreKeys


def data_backend(workload: Workload) -> Backend:
    return open_backend(workload.dataset.data_folder, workload.storage)


def checkpoint_backend(workload: Workload) -> Backend:
    return open_backend(workload.checkpoint.checkpoint_folder, workload.storage, checkpoints=True)


def uses_data_folder(workload: Workload) -> bool:
    """Return whether a run reads or writes the dataset's files."""
    workflow = workload.workflow
    return workflow.makes_dataset or (workflow.train and workload.reader.data_loader != "synthetic")


def with_shared_folder(workload: Workload, cluster: Cluster) -> Workload:
    """Return the workload with a data folder that means the same to every rank."""
    return completed(workload, {"dataset.data_folder": shared_place(workload.loader_settings, cluster)})


def store_rules(workload: Workload) -> list[UnusedKeyRule]:
    """Return the cases in which keys have no effect because of where the files are."""
    workflow = workload.workflow
    data = workload.dataset.data_folder if workflow.train or workflow.makes_dataset else None
    checkpoints = workload.checkpoint.checkpoint_folder if workflow.checkpoint else None
    rules = unused_in_stores(workload.storage, data, checkpoints, generates=workflow.makes_dataset)
    for section in inference_sections(workload).values():
        own = unused_in_stores(workload.storage, section.folder, checkpoints, generates=section.writes())
        if data:  # A key is unused only if neither store has a use for it.
            unused = {key for applies, keys, _ in rules if applies for key in keys}
            own = [(applies, tuple(key for key in keys if key in unused), why) for applies, keys, why in own]
        rules = own
        data = section.folder
    return rules


def _all_or(first: str, options: ObjectStoreKeys) -> str | tuple[str, ...]:
    return options.endpoints if options.endpoints[1:] else first


def with_endpoints(workload: Workload) -> Workload:
    """Return a workload as its result records it, naming the servers that the environment chose."""
    servers: dict[str, object] = {}
    places = [keys.folder for keys in inference_sections(workload).values()]
    if uses_data_folder(workload):
        places.append(workload.dataset.data_folder)
    for place in places:
        if server := open_backend(place, workload.storage).endpoint():
            servers["storage.storage_options.endpoint_url"] = _all_or(server, workload.storage.storage_options)
    if workload.workflow.checkpoint and (server := checkpoint_backend(workload).endpoint()):
        servers["storage.checkpoint_options.endpoint_url"] = _all_or(server, workload.storage.options(checkpoints=True))
    return completed(workload, servers)


def mount_info(backend: Backend, path: str) -> MountInfo:
    """Return what the description of a system needs to know of a path."""
    return MountInfo(backend.kind(path), backend.mount(path))


def used_mounts(workload: Workload) -> tuple[MountInfo | None, MountInfo | None]:
    """Return the mounts of the dataset and of the checkpoints. One that the run does not use is None."""
    data = None
    checkpoints = None
    if uses_data_folder(workload):  # The split's folder may be a mount of its own.
        data = mount_info(data_backend(workload), os.path.join(workload.dataset.data_folder, "train"))
    elif folders := [keys.folder for keys in inference_sections(workload).values()]:
        data = mount_info(open_backend(folders[0], workload.storage), folders[0])
    if workload.workflow.checkpoint:
        checkpoints = mount_info(checkpoint_backend(workload), workload.checkpoint.checkpoint_folder)
    return data, checkpoints


def watching_data(
    workload: Workload, cluster: Cluster, key: str = "dataset.data_folder"
) -> AbstractContextManager[None]:
    """Notice a data folder whose mount does not answer."""
    places = {key: value_of(workload, key)}
    return watching_mounts(places, cluster, workload.storage.stall_timeout)


def watching_all(
    workload: Workload, cluster: Cluster, other_folders: Mapping[str, str], *, ends_process: bool
) -> AbstractContextManager[None]:
    """Notice a mount that does not answer, under any folder that this rank's part of a run uses."""
    places = dict(other_folders)
    places |= {f"{name}.folder": keys.folder for name, keys in inference_sections(workload).items()}
    if uses_data_folder(workload):
        places["dataset.data_folder"] = workload.dataset.data_folder
    if workload.workflow.checkpoint:
        places["checkpoint.checkpoint_folder"] = workload.checkpoint.checkpoint_folder
    if workload.workflow.profiling:
        places["profiling.logdir"] = workload.profiling.logdir
    if cluster.rank == 0:
        places["output.folder"] = workload.output.folder
        if live := workload.output.live_path:
            places["output.live"] = str(live.parent)
    return watching_mounts(places, cluster, workload.storage.stall_timeout, ends_process=ends_process)
