"""Notices a rank that its launcher has bound to fewer cores than it has readers."""

import os

from dlio.cluster import Cluster
from dlio.units import plural
from dlio.workload.loader_settings import LoaderSettings


def binding_warnings(settings: LoaderSettings, cluster: Cluster) -> list[str]:
    """Every rank calls this. More readers than the whole host has cores is no accident, so that passes."""
    reader = settings.reader
    readers = reader.read_threads * settings.train.accelerators_per_rank
    cores = len(os.sched_getaffinity(0))
    too_few = cores < min(readers, os.cpu_count() or 1) and reader.data_loader != "synthetic"
    bound = [(rank, count) for rank, count in enumerate(cluster.gather(cores if too_few else 0)) if count]
    if not bound:
        return []
    rank, count = bound[0]
    return [
        f"Rank {rank} has {plural(readers, 'reader')}, and its affinity mask binds it to {plural(count, 'core')}. "
        "They may hold each other up. To unbind it, use `mpiexec --bind-to none`, or give srun more --cpus-per-task."
    ]
