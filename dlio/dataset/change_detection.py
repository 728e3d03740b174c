"""Tells a dataset's paths what their files are like now, so that a reader notices one that changes later."""

import os
import time
from contextlib import suppress

import numpy as np

from dlio._native.columns import Ints
from dlio._native.paths import Paths
from dlio.cluster import Cluster
from dlio.cluster.shared_arrays import computed
from dlio.dataset.manifest import MANIFEST, Manifest
from dlio.dataset.trees import runs_of
from dlio.storage.versions import ExpectedVersions
from dlio.workload.keys.storage import on_s3

_FILES_COMPARED = 8  # to tell whether a host sees the same files as rank 0


def expect_generated(paths: Paths, sizes: Ints, folder: str, manifest: Manifest, cluster: Cluster) -> None:
    """Expect the manifest's sizes, and no change from now on. Every rank calls this. It looks at no data file."""
    if on_s3(folder):
        paths.objects = ExpectedVersions(sizes, newest=manifest.read_at)
        return
    split = manifest.recipe.split
    newest_ns = max(cluster.gather(time.time_ns()))  # on Lustre and GPFS, the host that writes a file stamps it
    # A server's clock may be ahead of this host's. By that clock the manifest is newer than the files it lists, and
    # the folder of a copy is as new as the last file to arrive.
    for name in (MANIFEST[split], split):
        with suppress(OSError):
            newest_ns = max(newest_ns, os.stat(os.path.join(folder, name)).st_ctime_ns)
    paths.expect_sizes(sizes, newest_ns)


def expect_listed(paths: Paths, sizes: Ints, fingerprints: Ints, cluster: Cluster) -> None:
    """Expect what rank 0 found. A host with a copy of its own has other inodes and times, so it looks for itself."""
    if on_s3(paths[0]):
        paths.objects = ExpectedVersions(sizes, fingerprints)
        return

    unlike = False
    if cluster.rank and cluster.rank == cluster.neighbours[0]:
        files = np.linspace(0, len(paths) - 1, _FILES_COMPARED).astype(np.int64)
        unlike = bool((paths.stat(files)[1] != fingerprints[files]).any())
    unlike_by_rank = cluster.gather(unlike)
    has_own_copy = unlike_by_rank[cluster.neighbours[0]]

    def on_this_host() -> Ints:
        if not has_own_copy:
            return np.arange(0)
        own = np.empty(len(paths), np.int64)
        for run in runs_of(len(paths)):
            cluster.check()
            own_sizes, own[run], *_ = paths.stat(run)
            # A file that is missing or has another size here keeps rank 0's fingerprint, and is an error to read.
            own[run] = np.where(own_sizes == sizes[run], own[run], fingerprints[run])
        return own

    own = computed(cluster, on_this_host) if any(unlike_by_rank) else fingerprints
    paths.expect_fingerprints(own if has_own_copy else fingerprints)
