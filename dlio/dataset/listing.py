"""Finds the files of a dataset that has no manifest."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

from dlio import plugins
from dlio._native.columns import Ints
from dlio.cluster import Cluster
from dlio.dataset.manifest import MANIFEST, MARKER
from dlio.dataset.trees import Tree
from dlio.errors import UsageError
from dlio.formats import NAME_PATTERNS
from dlio.units import natural, plural
from dlio.workload import Workload, entries
from dlio.workload.entries import instance
from dlio.workload.keys.storage import on_s3
from dlio.workload.schema import completed

_STRAY = re.compile(
    r"^\.|^~\$|\.(idx|index|json|md|ya?ml|log|crc|md5|sha\d+|py|sh|ini|html?|xml|ipynb|lock)$", re.IGNORECASE
)
_STRAY_WITHOUT_A_SUFFIX = re.compile(r"_|readme|licen[cs]e|(md5|sha\d+)sums|thumbs\.db$", re.IGNORECASE)
_FILES_TRIED = 64
_INDEXED = ("indexed_binary", "mmap_indexed_binary")  # the same files, read in two ways
_OFFSETS, _SIZES = ".off.idx", ".sz.idx"  # which lie beside each of those
# Indexed binary may hold any bytes. Collections of images have some under the wrong suffix, and one reader takes both.
_KNOWN_BY_NAME = (*_INDEXED, "jpeg", "png")
_OFTEN_BESIDE = ("jpeg", "png", "webdataset")  # a few of these among other data are previews, or its download


class Listing(NamedTuple):
    format: str
    paths: list[str]
    sizes: Ints
    warnings: list[str]
    passed_over: int


def absolute(place: str) -> str:
    """Return a data folder, file or glob as it is from any working directory."""
    if on_s3(place):
        return place
    here = os.getcwd()
    return os.path.join(glob.escape(here) if glob.has_magic(place) and not os.path.exists(place) else here, place)


def anchored(workload: Workload, cluster: Cluster) -> Workload:
    """Where ranks have different working directories, make a relative data folder mean rank 0's."""
    place = workload.dataset.data_folder
    places = [place] if os.path.isabs(place) or on_s3(place) else cluster.gather(absolute(place))
    return workload if len(set(places)) == 1 else completed(workload, {"dataset.data_folder": places[0]})


def format_by_name(path: str) -> str | None:
    """Return the format that a file's name stands for."""
    name = os.path.basename(path)
    return None if _STRAY.search(name) else next((f for f, names in NAME_PATTERNS.items() if names.search(name)), None)


def _put_in_order(paths: list[str]) -> None:
    """Files that were generated as one series, and dealt into subfolders, keep the order of their numbers."""
    names = set(map(os.path.basename, paths))
    dealt = len(names) == len(paths) and len({re.sub(r"_\d+_of_(?=\d)", "/", name) for name in names}) == 1
    paths.sort(key=lambda path: natural(os.path.basename(path) if dealt else path))


def _candidates(tree: Tree, place: str, split: str) -> list[str]:
    if (found := tree.below(part := os.path.join(place, split))) is not None:
        return found
    if split == "valid":
        raise UsageError(
            f"workflow.evaluation reads {part}, which is not a folder. "
            "Generate it with dataset.num_files_eval, or set workflow.evaluation=false."
        )
    if (found := tree.below(place)) is not None:
        return found
    if (found := [place] if tree.exists(place) else tree.matching(place)) is not None:
        return found
    what = "matches nothing" if glob.has_magic(place) else "does not exist"
    raise UsageError(
        f"the data folder {place} {what}. "
        "Correct dataset.data_folder (-df), or make the dataset with workflow.generate_data=true (-gd 1)."
    )


def _refuse_unfinished(tree: Tree, place: str, paths: list[str], split: str) -> None:
    for folder in {place, *tree.homes(paths, split)}:
        if tree.exists(os.path.join(folder, MARKER[split])) and not tree.exists(os.path.join(folder, MANIFEST[split])):
            raise UsageError(
                f"the dataset in {folder} is incomplete: its generation is under way or did not finish. "
                "Generate it again."
            )


def _is_stray(path: str) -> bool:
    name = os.path.basename(path)
    return bool(_STRAY.search(name) or (_STRAY_WITHOUT_A_SUFFIX.match(name) and not format_by_name(path)))


def _family(path: str) -> str:
    return re.sub(r"\d+", "0", os.path.basename(path))


def _content(tree: Tree, path: str, added: Mapping[str, plugins.Format]) -> str | None:
    from dlio.formats.recognising import format_by_content  # a generated dataset needs none of its parsers

    with tree.reading(path) as file:
        return format_by_content(file, added)


def _by_format(tree: Tree, paths: list[str], everything: set[str], stated: str | None) -> dict[str | None, list[str]]:
    """Files whose names differ only in their numbers go together, so an empty or damaged shard stays among its kin.

    The first of a kind that has a known content decides for them all. A name decides only where no content does.
    """
    kinds = defaultdict(list)
    for path in paths:
        name = format_by_name(path)
        if name in _INDEXED or path + _OFFSETS in everything:
            name = stated if stated in _INDEXED else name if name in _INDEXED else _INDEXED[0]
        kinds[name, os.path.splitext(path)[1] if name else _family(path)].append(path)
    unnamed = any(name is None for name, _ in kinds)
    added = {name: instance("formats", name, plugins.Format) for name in (entries.added("formats") if unnamed else ())}
    by_format: dict[str | None, list[str]] = defaultdict(list)
    texts = []
    for (name, _), kin in kinds.items():
        name = name or next((key for key, plugin in added.items() if kin[0].endswith(tuple(plugin.suffixes))), None)
        tried = () if name in added or name in _KNOWN_BY_NAME else filter(tree.is_file, kin)
        contents = (_content(tree, path, added) for path in tried)
        content = next(filter(None, islice(contents, _FILES_TRIED)), None)
        if content == "csv" and name is None:
            texts += kin
        else:
            by_format[name if content in (None, "csv") else content] += kin
    known = {name: len(kin) for name, kin in by_format.items() if name}
    if set(known) <= set(_OFTEN_BESIDE) and len(texts) > 2 * sum(known.values()):  # else they are notes or labels
        by_format["csv"] = texts
    return by_format


def list_files(place: str, stated_format: str | None, split: str = "train", tree: Tree | None = None) -> Listing:
    """Return the data files of a folder, file or glob, in the natural order of their names."""
    tree = tree or Tree()
    found = _candidates(tree, place, split)
    _refuse_unfinished(tree, place, found, split)
    candidates = [path for path in found if found == [place] or not _is_stray(path)]
    for path in candidates:
        if not tree.is_file(path) and tree.exists(path) and (format_by_name(path) or found == [place]):
            raise UsageError(f"{path} is a pipe or a device, and not a file. Move it out of the dataset.")
    everything = set(found)
    if found == [place] and tree.exists(place + _OFFSETS):
        everything.add(place + _OFFSETS)
    by_format = _by_format(tree, candidates, everything, stated_format)
    unknown = by_format.pop(None, [])
    most = max((len(kin) for kind, kin in by_format.items() if kind not in _OFTEN_BESIDE), default=0)
    for kind in () if stated_format else _OFTEN_BESIDE:
        if len(by_format.get(kind, ())) <= most:
            by_format.pop(kind, None)
    seen = " and ".join(sorted(map(str, by_format)))
    if stated_format is None and len(by_format) > 1:
        raise UsageError(f"{place} holds {seen} files. Set dataset.format (-f) to the one to read.")
    name = stated_format or next(iter(by_format), None)
    if name is None and unknown:
        raise UsageError(
            f"no file in {place} is of a format that dlio knows ({', '.join(NAME_PATTERNS)}): see {min(unknown)}. "
            "If they are damaged, dataset.format (-f) will show where."
        )
    paths = by_format.get(name, []) if by_format else unknown
    if name is None or not paths:
        if by_format:
            raise UsageError(f"{place} holds {seen} files, and no {name} files. Correct dataset.format (-f).")
        raise UsageError(f"there are no data files in {place}. Make them with workflow.generate_data=true (-gd 1).")
    _put_in_order(paths)
    warnings = []
    companions = (path + suffix for path in paths for suffix in (_OFFSETS, _SIZES)) if name in _INDEXED else ()
    if others := set(found).difference(paths, companions):
        warnings.append(f"Passed over {plural(len(others), 'file')} of no {name} data, such as {min(others)}.")
    return Listing(name, paths, tree.sizes(paths), warnings, len(others))
