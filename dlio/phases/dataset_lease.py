"""Finds a dataset for a reader, and keeps another run from removing it meanwhile."""

import re
from collections.abc import Iterable
from contextlib import ExitStack, closing

from dlio.cluster import Cluster
from dlio.dataset.manifest import MANIFEST
from dlio.dataset.temporary import TemporaryMarker
from dlio.formats import format_named
from dlio.meters.progress import SILENT, Progress
from dlio.phases.discovery import IndexedDataset, discover
from dlio.phases.locations import data_backend, with_shared_folder
from dlio.storage.backend import Backend
from dlio.storage.catalog import folders_of
from dlio.workload import Workload

_IN_A_SPLIT = re.compile(r"(.*)/(train|valid)(/\d+)?")  # a folder that generated files may lie in


def _generated_splits(backend: Backend, folders: Iterable[str]) -> set[tuple[str, str]]:
    """Return the datasets and splits to which these folders, each with its final slash, may belong."""
    places = (backend.resolved(folder[:-1]) for folder in folders)
    matches = filter(None, map(_IN_A_SPLIT.fullmatch, places))
    return {(match[1], match[2]) for match in matches if backend.holds(match[1])}


def discover_and_hold(
    workload: Workload, cluster: Cluster, stack: ExitStack, progress: Progress = SILENT, *, every_rank: bool = False
) -> IndexedDataset:
    """Index a dataset, which no other run then removes until the stack closes. Every rank calls this.

    One rank of each host holds it, or `every_rank` where they do not end together.
    """
    workload = with_shared_folder(workload, cluster)
    place = workload.dataset.data_folder
    if workload.reader.data_loader == "synthetic" or not (every_rank or cluster.is_host_leader):
        return discover(workload, cluster, progress)
    backend = stack.enter_context(closing(data_backend(workload)))

    def hold(splits: set[tuple[str, str]]) -> None:
        for folder, split in splits:
            with cluster.watchdog.doing(f"looking at {folder}"):
                TemporaryMarker(backend, folder, split).hold(stack)

    # The place may be a dataset's own folder, or lie inside one. Both are held during indexing, which can be long.
    splits = MANIFEST if workload.dataset.split else [workload.dataset.role]
    above = place[: place.rfind("/") + 1]
    named = {(place, split) for split in splits} | _generated_splits(backend, [above, f"{place}/"])
    hold(named)
    dataset = discover(workload, cluster, progress)
    # A store's folders are those of its chunks, which may be millions, and none of them is a split.
    if not dataset.recipe and not format_named(str(dataset.workload.dataset.format)).arrange:
        hold(_generated_splits(backend, folders_of(dataset.index.paths)) - named)
    return dataset
