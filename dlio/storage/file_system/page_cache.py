"""This host's caches before an epoch: emptied if that is asked for, and measured."""

import threading

import numpy as np

from dlio._native import page_cache
from dlio._native.columns import Ints
from dlio._native.paths import ListedPaths, Paths
from dlio.cluster import Cluster
from dlio.meters.cache_residency import CacheResidency
from dlio.meters.mounts import (
    IN_MEMORY,
    OWN_CACHE,
    SMALL_FILE_BYTES,
    Mount,
    file_system_type,
    most_small_bytes,
    remote_mount_of,
)
from dlio.storage.catalog import FILES_AT_ONCE
from dlio.threads import ThreadPool

_FILES_SAMPLED = 256  # by each rank, where it does not have to open them all to evict them
_REMOTE_FILES_AT_ONCE = 64  # each takes some round trips, and the watchdog times them together


def _has_small_files(sizes: Ints) -> bool:
    return int(sizes.min()) <= SMALL_FILE_BYTES


def evicted_at_open(paths: Paths, sizes: Ints) -> int:
    """Return the size up to which `prepare_cache` leaves it to the engine to evict a file, or 0."""
    return most_small_bytes(paths[0]) if _has_small_files(sizes) else 0


def _forget_small_files(remote: Mount | None, sizes: Ints, cluster: Cluster) -> None:
    """A FUSE client keeps small files in its own memory for as long as the kernel remembers their names.

    Only root can make the kernel forget. For other users, the count of fetched bytes shows what the client kept.
    """
    if remote and remote.is_fuse and _has_small_files(sizes):
        with cluster.watchdog.doing(f"evicting the small files of {remote.point}"):
            page_cache.forget_files(remote.point)


def prepare_cache(
    paths: Paths, file_bytes: Ints, cluster: Cluster, *, evicts: bool, threads: int, engine_evicts: bool
) -> CacheResidency:
    """Measure how much of the files this host has cached, after evicting them if that is asked for.

    Each host has its own page cache, so the ranks of each host divide all of the files among them.
    """
    remote = remote_mount_of(paths[0])
    spares_small_files = remote and (engine_evicts or not evicts)
    mine = range(cluster.neighbours.index(cluster.rank), len(paths), len(cluster.neighbours))
    if not evicts:
        mine = mine[:: 1 + len(mine) // _FILES_SAMPLED]
    at_once = _REMOTE_FILES_AT_ONCE if remote else FILES_AT_ONCE
    residency = CacheResidency(remote=remote)
    lock = threading.Lock()

    def visit(first: int) -> None:
        run = mine[first : first + at_once]
        files = np.arange(run.start, run.stop, run.step)
        seen_bytes = int(file_bytes[files].sum())
        if spares_small_files:
            files = files[file_bytes[files] > SMALL_FILE_BYTES]
        with cluster.watchdog.doing(f"{'evicting' if evicts else 'looking at'} the files from {paths[run[0]]} on"):
            resident, unwritten = page_cache.survey(paths, files, evicts=evicts, local=not remote)
        sizes = file_bytes[files]
        with lock:
            residency.refusals += int((resident == page_cache.REFUSED).sum())
            residency.seen_bytes += seen_bytes
            residency.known_bytes += int(sizes[resident >= 0].sum())
            residency.resident_bytes += float((sizes * resident)[resident >= 0].sum())
            residency.mapped_bytes += int(sizes[unwritten >= 0].sum())
            residency.unwritten_bytes += float((sizes * unwritten)[unwritten >= 0].sum())

    runs = range(0, len(mine), at_once)
    with ThreadPool(min(threads, len(runs)), "cache") as pool:
        pool.for_each(visit, runs, cluster.check)
    if evicts:
        _forget_small_files(remote, file_bytes, cluster)
    return residency


def evict(path: str) -> None:
    """Drop one file from the page cache."""
    page_cache.evict(ListedPaths([path]), np.arange(1))


def cached_bytes(place: str, sizes: dict[str, int]) -> float | None:
    """Return how much of some files below `place` is in memory, or None if the kernel cannot tell."""
    kind = file_system_type(place)
    if not sizes or kind in IN_MEMORY:
        return sum(sizes.values())
    shares = page_cache.residency(ListedPaths(list(sizes)), np.arange(len(sizes)))
    return None if kind in OWN_CACHE or shares.min() < 0 else float((shares * list(sizes.values())).sum())
