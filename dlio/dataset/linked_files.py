"""Adds the files that hold other files' data, as the sources of a virtual HDF5 dataset do."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from dlio._native.columns import Ints
from dlio._native.paths import ListedPaths
from dlio.cluster import Cluster
from dlio.errors import DlioError, UsageError
from dlio.formats.base import FileLayout, Layouts, packed
from dlio.formats.choosing import LARGE_SHARE
from dlio.storage.catalog import Catalog, FileStats, FoundFiles
from dlio.units import format_bytes


class _Linked(NamedTuple):
    """The number of the file that each link leads to, and the files that were not listed."""

    numbers: dict[str, int]
    paths: list[str]
    stats: list[FileStats]


def _find(catalog: Catalog, paths: ListedPaths, links: list[str]) -> _Linked:
    """Find the linked files. One that is listed too, or linked twice, is known again by any of its paths."""
    every = ListedPaths(chain(paths, links))
    found = {}
    for path in links:
        if (single := catalog.single(path)) is None:
            raise DlioError(f"{path} is missing, and holds data of this dataset. Restore it.")
        found[path] = single
    identities = catalog.identities(FoundFiles(every, np.zeros(len(every), np.uint8)), np.arange(len(every))).tolist()
    by_path = {path: file for file, path in enumerate(paths) if path in found}
    wanted = set(identities[len(paths) :])
    by_identity = {identity: file for file, identity in enumerate(identities[: len(paths)]) if identity in wanted}
    linked = _Linked({}, [], [])
    for path, identity in zip(links, identities[len(paths) :], strict=True):
        if path not in by_path and identity not in by_identity:
            by_identity[identity] = len(paths) + len(linked.paths)
            linked.paths.append(path)
            linked.stats.append(catalog.stats(found[path], np.arange(1)))
        linked.numbers[path] = by_path[path] if path in by_path else by_identity[identity]
    return linked


def _check_covered(paths: ListedPaths, layouts: Layouts, sources: set[int]) -> None:
    """Refuse listed sources of which the files that link to them take only a part."""

    def sample_bytes(layout: FileLayout) -> int:
        return round(layout.count * layout.record_bytes)

    views = [file for file, layout in enumerate(layouts) if layout.linked_files and file not in sources]
    taken = sum(sample_bytes(layouts[file]) for file in views)
    held = sum(sample_bytes(layouts[file]) for file in sources if not layouts[file].linked_files)
    if not views or taken < (1 - LARGE_SHARE) * held:
        view = next(file for file, layout in enumerate(layouts) if layout.linked_files)
        raise UsageError(
            f"files such as {paths[view]} link to {format_bytes(taken)} of the {format_bytes(held)} in others beside "
            f"them, such as {paths[min(sources)]}. Set dataset.data_folder to the one kind or the other, with a glob."
        )


def with_linked_files(
    catalog: Catalog,
    paths: ListedPaths,
    stats: FileStats,
    layouts: Layouts,
    cluster: Cluster,
    other_keys: Sequence[Layouts] = (),
) -> tuple[ListedPaths, Ints, Layouts]:
    """Return the paths, their sizes and their layouts, with the linked files that were not listed last.

    A linked file holds no samples of its own, even if it was listed, so that nothing is read twice. Each layout's
    `linked_files` are spelled as in the paths. Given the layouts of `other_keys`, all keys get the same paths.
    """
    linking = [one for one in (layouts, *other_keys) if any(layout.linked_files for layout in one.kinds)]
    if not linking:
        return paths, stats.sizes, layouts
    links = sorted({path for one in linking for layout in one for path in layout.linked_files})
    linked = cluster.first(lambda: _find(catalog, paths, links))
    sources = {
        number
        for one in linking
        for file, layout in enumerate(one)
        for path in layout.linked_files
        if file != (number := linked.numbers[path]) < len(paths)
    }
    if sources and linking[0] is layouts:
        _check_covered(paths, layouts, sources)
    all_paths = ListedPaths(chain(paths, linked.paths))
    every = [stats, *linked.stats]
    sizes = np.concatenate([one.sizes for one in every])
    catalog.expect_listed(all_paths, sizes, np.concatenate([one.fingerprints for one in every]), cluster)

    def all_layouts() -> Iterator[FileLayout]:
        for file, layout in enumerate(layouts):
            if file in sources:
                yield FileLayout(0, passed_over_bytes=layout.passed_over_bytes)
            else:
                yield replace(layout, linked_files=tuple(all_paths[linked.numbers[x]] for x in layout.linked_files))
        yield from (FileLayout(0) for _ in linked.paths)

    return all_paths, sizes, packed(all_layouts())
