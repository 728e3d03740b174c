"""This host's caches before an epoch: emptied if that is asked for, and measured."""

import threading

import numpy as np

from dlio._native import page_cache
from dlio.cluster import Cluster
from dlio.dataset.manifest import FILES_AT_ONCE
from dlio.formats.base import Index
from dlio.meters.cache_residency import CacheResidency
from dlio.meters.mounts import SMALL_FILE_BYTES, Mount, most_small_bytes, remote_mount_of
from dlio.threads import in_threads
from dlio.workload import Workload
from dlio.workload.keys.storage import on_s3

_FILES_SAMPLED = 256  # by each rank, where it does not have to open them all to evict them
_REMOTE_FILES_AT_ONCE = 64  # each takes some round trips, and the watchdog times them together


def _has_small_files(index: Index) -> bool:
    return int(index.file_bytes.min()) <= SMALL_FILE_BYTES


def evicted_at_open(index: Index, workload: Workload) -> int:
    """Return the size up to which `prepare_cache` leaves it to the reader to evict a file, or 0."""
    if workload.reader.cache != "evict" or not _has_small_files(index):
        return 0
    return most_small_bytes(index.paths[0])


def _forget_small_files(remote: Mount | None, index: Index, cluster: Cluster) -> None:
    """A FUSE client keeps small files in its own memory for as long as the kernel remembers their names.

    Only root can make the kernel forget. For other users, the count of fetched bytes shows what the client kept.
    """
    if remote and remote.is_fuse and _has_small_files(index):
        with cluster.watchdog.doing(f"evicting the small files of {remote.point}"):
            page_cache.forget_files(remote.point)


def prepare_cache(index: Index, workload: Workload, cluster: Cluster) -> CacheResidency:
    """Each host has its own page cache, so the ranks of each share out all of the files."""
    if on_s3(workload.dataset.data_folder):
        return CacheResidency()
    paths = index.paths
    evicts = workload.reader.cache == "evict"
    remote = remote_mount_of(paths[0])
    # A framework's loader does not evict the files that it opens, so they have to be evicted here.
    spares_small_files = remote and not (evicts and workload.reader.use_framework_loader)
    mine = range(cluster.neighbours.index(cluster.rank), len(paths), len(cluster.neighbours))
    if not evicts:
        mine = mine[:: 1 + len(mine) // _FILES_SAMPLED]
    at_once = _REMOTE_FILES_AT_ONCE if remote else FILES_AT_ONCE
    residency = CacheResidency(remote=remote)
    lock = threading.Lock()

    def visit(first: int) -> None:
        run = mine[first : first + at_once]
        files = np.arange(run.start, run.stop, run.step)
        seen_bytes = int(index.file_bytes[files].sum())
        if spares_small_files:
            files = files[index.file_bytes[files] > SMALL_FILE_BYTES]
        with cluster.watchdog.doing(f"{'evicting' if evicts else 'looking at'} the files from {paths[run[0]]} on"):
            resident, unwritten = page_cache.survey(paths, files, evicts=evicts, local=not remote)
        sizes = index.file_bytes[files]
        with lock:
            residency.refusals += int((resident == page_cache.REFUSED).sum())
            residency.seen_bytes += seen_bytes
            residency.known_bytes += int(sizes[resident >= 0].sum())
            residency.resident_bytes += float((sizes * resident)[resident >= 0].sum())
            residency.mapped_bytes += int(sizes[unwritten >= 0].sum())
            residency.unwritten_bytes += float((sizes * unwritten)[unwritten >= 0].sum())

    runs = range(0, len(mine), at_once)
    in_threads(visit, runs, min(workload.reader.read_threads, len(runs)), cluster.check, lambda: None)
    if evicts:
        _forget_small_files(remote, index, cluster)
    return residency
