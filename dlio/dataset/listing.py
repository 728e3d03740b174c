"""Finds the files of a dataset that has no manifest."""

import functools
import glob
import os
import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, groupby, islice, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio import plugins
from dlio._native.columns import Ints
from dlio._native.paths import ListedPaths
from dlio._native.sorting import sorted_order
from dlio.cluster import Cluster
from dlio.cluster.shared_arrays import from_first_rank
from dlio.dataset.manifest import MANIFEST, MARKER
from dlio.errors import UsageError
from dlio.formats import NAME_PATTERNS
from dlio.storage import open_backend
from dlio.storage.backend import Backend
from dlio.storage.catalog import IRREGULAR, LINKED, Catalog, FileStats, FoundFiles
from dlio.units import plural
from dlio.workload import entry_points
from dlio.workload.entry_points import instance
from dlio.workload.loader_settings import LoaderSettings

_STRAY = re.compile(
    r"^\.|^~\$|\.(idx|index|json|md|ya?ml|log|crc|md5|sha\d+|py|sh|ini|html?|xml|ipynb|lock)$", re.IGNORECASE
)
_STRAY_WITHOUT_A_SUFFIX = re.compile(r"_|readme|licen[cs]e|(md5|sha\d+)sums|thumbs\.db$", re.IGNORECASE)
_FILES_TRIED = 64
_INDEXED = ("indexed_binary", "mmap_indexed_binary")  # the same files, read in two ways
# Two files with these suffixes lie beside each of those.
_OFFSETS = ".off.idx"
_SIZES = ".sz.idx"
# Indexed binary may hold any bytes. Collections of images have some under the wrong suffix, and one reader takes both.
_KNOWN_BY_NAME = (*_INDEXED, "jpeg", "png", "mds")
_OFTEN_BESIDE = ("jpeg", "png", "webdataset")  # A few of these among other data are previews, or an archive of it.


_NAMES = (None, *NAME_PATTERNS)
_IS_STRAY = -1  # It stands for a position in `_NAMES` where a file holds no data, as a README does not.


class Listing(NamedTuple):
    """The data files of a dataset that has no manifest."""

    format: str
    paths: ListedPaths
    stats: FileStats
    warnings: list[str]
    passed_over: int


def shared_place(settings: LoaderSettings, cluster: Cluster) -> str:
    """Return the data folder. Where ranks have different working directories, a relative one means rank 0's."""
    place = settings.dataset.data_folder
    places = cluster.gather(open_backend(place, settings.storage).absolute(place))
    return place if len(set(places)) == 1 else places[0]


def format_by_name(path: str) -> str | None:
    """Return the format that a file's name stands for."""
    name = os.path.basename(path)
    return None if _STRAY.search(name) else next((f for f, names in NAME_PATTERNS.items() if names.search(name)), None)


def _hashes(texts: Iterable[str]) -> Ints:
    """Return the hash of each text. They stand for a set of strings, which would take ten times the memory."""
    return np.fromiter(map(hash, texts), np.int64)


def _is_among(text: str, sorted_hashes: Ints) -> bool:
    count = len(sorted_hashes)
    return bool(count and sorted_hashes[sorted_hashes.searchsorted(hash(text)) % count] == hash(text))


def _is_one_series(paths: ListedPaths) -> bool:
    series = (re.sub(r"_\d+_of_(?=\d)", "/", os.path.basename(path)) for path in paths)
    first = next(series)
    if any(name != first for name in series):
        return False
    return bool(np.diff(np.sort(_hashes(map(os.path.basename, paths)))).all())


def _in_order(found: FoundFiles, files: Ints) -> Ints:
    """Sort files naturally by path, or by name if they were generated as one series and dealt into subfolders."""
    paths = found.paths.chosen(files)
    return files[sorted_order(paths, naturally=True, by_name=_is_one_series(paths))]


def _once_each(catalog: Catalog, found: FoundFiles, files: Ints) -> Ints:
    """Leave out each link to a file that is there under its own name, or by an earlier link."""
    linked = found.flags[files] & LINKED != 0
    if not linked.any():
        return files
    identities = catalog.identities(found, files)
    order = np.lexsort((linked, identities))
    repeated = np.zeros(len(files), bool)
    repeated[order[1:]] = np.diff(identities[order]) == 0
    kept: Ints = files[~(repeated & linked)]
    return kept


def _candidates(catalog: Catalog, place: str, split: str) -> FoundFiles:
    if (found := catalog.below(part := os.path.join(place, split))) is not None:
        return found
    if split == "valid":
        raise UsageError(
            f"workflow.evaluation reads {part}, which is not a folder. "
            "Generate it with dataset.num_files_eval, or set workflow.evaluation=false."
        )
    if (found := catalog.below(place)) is not None:
        return found
    if found := catalog.single(place):
        return found
    if glob.has_magic(place) and (found := catalog.matching(place)):
        return found
    what = "matches nothing" if glob.has_magic(place) else "does not exist"
    raise UsageError(
        f"the data folder {place} {what}. "
        "Correct dataset.data_folder (-df), or make the dataset with workflow.generate_data=true (-gd 1)."
    )


def _refuse_unfinished(backend: Backend, catalog: Catalog, paths: ListedPaths, split: str) -> None:
    @functools.lru_cache(256)  # A listing keeps the files of one dataset together.
    def look_in(folder: str) -> None:
        if catalog.exists(os.path.join(folder, MARKER[split])) and not catalog.exists(
            os.path.join(folder, MANIFEST[split])
        ):
            raise UsageError(
                f"the dataset in {folder} is incomplete: its generation is under way or did not finish. "
                "Generate it again."
            )

    look_in(backend.place)
    for folder, _ in groupby(path[: path.rfind("/") + 1] for path in paths):
        home, in_split, _ = f"{backend.normalised(backend.absolute(folder)).rstrip('/')}/".rpartition(f"/{split}/")
        if in_split and backend.holds(home):
            look_in(home or "/")


def _is_stray(path: str) -> bool:
    name = os.path.basename(path)
    return bool(_STRAY.search(name) or (_STRAY_WITHOUT_A_SUFFIX.match(name) and not format_by_name(path)))


def _name_pattern(path: str) -> str:
    return re.sub(r"\d+", "0", os.path.basename(path))


def _content(catalog: Catalog, found: FoundFiles, file: int, added: Mapping[str, plugins.Format]) -> str | None:
    from dlio.formats.detection import format_by_content  # a generated dataset needs none of its parsers

    catalog.check()
    with catalog.reading(found, file) as opened:
        return format_by_content(opened, added)


def _by_name(catalog: Catalog, place: str, found: FoundFiles, stated: str | None) -> tuple[NDArray[np.int16], Ints]:
    """Return the number of the format that each file's name gives, and for all but strays a hash of their series."""
    alone = len(found.paths) == 1 and found.paths[0] == place
    indexed = np.sort(_hashes(path.removesuffix(_OFFSETS) for path in found.paths if path.endswith(_OFFSETS)))
    if alone and catalog.exists(place + _OFFSETS):
        indexed = _hashes([place])
    numbers = np.full(len(found.paths), _IS_STRAY, np.int16)
    series = array("q")
    for file, (path, flags) in enumerate(zip(found.paths, found.flags.data, strict=True)):
        catalog.check()
        if not alone and _is_stray(path):
            continue
        name = format_by_name(path)
        if flags & IRREGULAR and (name or alone) and catalog.exists(path):
            raise UsageError(f"{path} is a pipe or a device, and not a file. Move it out of the dataset.")
        if name in _INDEXED or _is_among(path, indexed):
            name = next(choice for choice in (stated, name, _INDEXED[0]) if choice in _INDEXED)
        numbers[file] = _NAMES.index(name)
        series.append(hash((name, os.path.splitext(path)[1] if name else _name_pattern(path))))
    return numbers, np.frombuffer(series, np.int64)


def _by_format(catalog: Catalog, place: str, found: FoundFiles, stated: str | None) -> dict[str | None, Ints]:
    """Return the files of each format.

    Files whose names differ only in their numbers are one series, so that an empty or damaged shard is not passed over.
    The first file with a known content decides for its series. A name decides only where no content does.
    """
    numbers, series = _by_name(catalog, place, found, stated)
    unnamed = (numbers == _NAMES.index(None)).any()
    added = {
        name: instance("formats", name, plugins.Format) for name in (entry_points.added("formats") if unnamed else ())
    }
    names = [*_NAMES, *added]
    is_text = len(names)
    order = np.flatnonzero(numbers != _IS_STRAY)[np.argsort(series, kind="stable")]
    series.sort()
    for first, end in pairwise(chain([0], np.flatnonzero(series[1:] != series[:-1]) + 1, [len(order)])):
        files = order[first:end]
        if not len(files):
            continue
        path = found.paths[files[0]]
        name = names[numbers[files[0]]]
        name = name or next((key for key, plugin in added.items() if path.endswith(tuple(plugin.suffixes))), None)
        tried = () if name in added or name in _KNOWN_BY_NAME else files
        contents = (_content(catalog, found, file, added) for file in tried if not found.flags[file] & IRREGULAR)
        content = next(filter(None, islice(contents, _FILES_TRIED)), None)
        if content in ("text", "jsonl", "json") and name:
            content = None
        if content in ("json", "classic NetCDF"):
            content = None
        if content in ("csv", "text", None) and (
            (content and name is None) or (name == "text" and len(order) > len(files))
        ):
            numbers[files] = is_text
        else:
            numbers[files] = names.index(name if content in (None, "csv") else content)
    del order, series
    by_format = {name: files for at, name in enumerate(names) if len(files := np.flatnonzero(numbers == at))}
    known = {name: len(files) for name, files in by_format.items() if name}
    texts = np.flatnonzero(numbers == is_text)
    if set(known) <= set(_OFTEN_BESIDE) and len(texts) > 2 * sum(known.values()):  # else they are notes or labels
        by_format["csv"] = texts
    return by_format


def _choose(catalog: Catalog, place: str, found: FoundFiles, stated_format: str | None) -> tuple[str, Ints]:
    """Return the dataset's format, and the numbers of the files that have it."""
    if any(os.path.basename(path) in ("zarr.json", ".zarray", ".zgroup") for path in found.paths):
        return "zarr", np.arange(len(found.paths))
    by_format = _by_format(catalog, place, found, stated_format)
    if list(by_format) == [None] and stated_format is None:
        return "files", by_format[None]
    unknown = by_format.pop(None, np.arange(0))
    most = max((len(files) for kind, files in by_format.items() if kind not in _OFTEN_BESIDE), default=0)
    for kind in () if stated_format else _OFTEN_BESIDE:
        if len(by_format.get(kind, ())) <= most:
            by_format.pop(kind, None)
    seen = " and ".join(sorted(map(str, by_format)))
    if stated_format is None and len(by_format) > 1:
        raise UsageError(f"{place} holds {seen} files. Set dataset.format (-f) to the one to read.")
    name = stated_format or next(iter(by_format), None)
    if name is None and len(unknown):
        raise UsageError(
            f"no file in {place} is of a format that dlio knows ({', '.join(NAME_PATTERNS)}): "
            f"see {min(found.paths.chosen(unknown))}. If they are damaged, dataset.format (-f) will show where."
        )
    if by_format and name not in by_format:
        raise UsageError(f"{place} holds {seen} files, and no {name} files. Correct dataset.format (-f).")
    files = by_format.get(name, unknown)
    if name is None or not len(files):
        raise UsageError(f"there are no data files in {place}. Make them with workflow.generate_data=true (-gd 1).")
    return name, files


def _others(found: FoundFiles, files: Ints, companions: Sequence[str]) -> ListedPaths:
    """Return the paths that are neither among `files` nor their companions."""
    left = np.ones(len(found.paths), bool)
    left[files] = False
    others = found.paths.chosen(left)
    if not companions:
        return others
    owners = np.sort(_hashes(found.paths.chosen(files)))

    def is_companion(path: str) -> bool:
        return any(path.endswith(suffix) and _is_among(path.removesuffix(suffix), owners) for suffix in companions)

    return others.chosen(~np.fromiter(map(is_companion, others), bool))


def list_files(backend: Backend, catalog: Catalog, stated_format: str | None, split: str) -> Listing:
    """Return the data files of the backend's folder, file or glob, in the natural order of their names."""
    place = backend.place
    found = _candidates(catalog, place, split)
    _refuse_unfinished(backend, catalog, found.paths, split)
    name, files = _choose(catalog, place, found, stated_format)
    companions = (_OFFSETS, _SIZES) if name in _INDEXED else ()
    warnings = []
    others = _others(found, files, companions)
    passed_over = len(others)
    if passed_over:
        warnings.append(f"Passed over {plural(passed_over, 'file')} of no {name} data, such as {min(others)}.")
    del others
    listed = len(files)
    files = _in_order(found, files)
    files = _once_each(catalog, found, files)
    if len(files) < listed:
        warnings.append(f"Passed over {plural(listed - len(files), 'link')} to files that are read by another path.")
    paths = found.paths.chosen(files)
    if 2 * len(files) <= len(found.paths):  # the other files' names are not worth keeping
        paths = ListedPaths(paths)
    return Listing(name, paths, catalog.stats(found, files, companions), warnings, passed_over)


def shared_listing(
    backend: Backend, catalog: Catalog, stated_format: str | None, split: str, cluster: Cluster
) -> Listing:
    """List on rank 0, and return that with one copy on each host. Only rank 0 has the stamps."""
    nothing = np.arange(0)
    listing = Listing("", ListedPaths([]), FileStats(nothing, nothing, nothing), [], 0)
    if cluster.rank == 0:
        listing = list_files(backend, catalog, stated_format, split)
    name, warnings, passed_over = cluster.first(lambda: (listing.format, listing.warnings, listing.passed_over))
    data, starts, sizes, fingerprints = (
        from_first_rank(cluster, values) for values in (listing.paths.data, listing.paths.starts, *listing.stats[:2])
    )
    stats = FileStats(sizes, fingerprints, listing.stats.stamps)
    return Listing(name, ListedPaths.of(data, starts), stats, warnings, passed_over)
