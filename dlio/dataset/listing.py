"""Finds the files of a dataset that has no manifest."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dlio import plugins
from dlio._native.columns import Ints
from dlio._native.paths import ListedPaths
from dlio.cluster import Cluster
from dlio.dataset.manifest import MANIFEST, MARKER, sizes_on_disk
from dlio.errors import UsageError, failed
from dlio.formats import NAME_PATTERNS
from dlio.formats.recognising import format_by_content
from dlio.units import plural
from dlio.workload import Workload, entries
from dlio.workload.entries import instance
from dlio.workload.schema import completed

_STRAY = re.compile(
    r"^\.|^~\$|\.(idx|index|json|md|ya?ml|log|crc|md5|sha\d+|py|sh|ini|html?|xml|ipynb|lock)$", re.IGNORECASE
)
_STRAY_WITHOUT_A_SUFFIX = re.compile(r"_|readme|licen[cs]e|(md5|sha\d+)sums|thumbs\.db$", re.IGNORECASE)
_FILES_TRIED = 64


class Listing(NamedTuple):
    format: str
    paths: list[str]
    sizes: Ints
    warnings: list[str]
    passed_over: int


def absolute(place: str) -> str:
    """Return a data folder, file or glob as it is from any working directory."""
    here = os.getcwd()
    return os.path.join(glob.escape(here) if glob.has_magic(place) and not os.path.exists(place) else here, place)


def anchored(workload: Workload, cluster: Cluster) -> Workload:
    """Where ranks have different working directories, make a relative data folder mean rank 0's."""
    place = workload.dataset.data_folder
    places = [place] if os.path.isabs(place) else cluster.gather(absolute(place))
    return workload if len(set(places)) == 1 else completed(workload, {"dataset.data_folder": places[0]})


def format_by_name(path: str) -> str | None:
    """Return the format that a file's name stands for."""
    name = os.path.basename(path)
    return None if _STRAY.search(name) else next((f for f, names in NAME_PATTERNS.items() if names.search(name)), None)


def files_under(folder: str | Path) -> Iterator[str]:
    """Yield every file below a folder, through links, but not in hidden folders."""

    def refuse(error: OSError) -> None:
        raise failed("list", error.filename, error)

    visited = set()
    for place, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(place)
        folders[:] = [] if real in visited else sorted(name for name in folders if not name.startswith("."))
        if real not in visited:
            visited.add(real)
            yield from (os.path.join(place, name) for name in names)


def _natural(path: str) -> tuple[list[int | str], str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path))], path


def _candidates(place: str, split: str) -> list[str]:
    if os.path.isdir(part := os.path.join(place, split)):
        return list(files_under(part))
    if split == "valid":
        raise UsageError(
            f"workflow.evaluation reads {part}, which is not a folder. "
            "Generate it with dataset.num_files_eval, or set workflow.evaluation=false."
        )
    if os.path.isdir(place):
        return list(files_under(place))
    if os.path.exists(place):
        return [place]
    matches = glob.glob(place, recursive=True)
    if not matches:
        what = "matches nothing" if glob.has_magic(place) else "does not exist"
        raise UsageError(
            f"the data folder {place} {what}. "
            "Correct dataset.data_folder (-df), or make the dataset with workflow.generate_data=true (-gd 1)."
        )
    return list({file: None for match in matches for file in (files_under(match) if os.path.isdir(match) else [match])})


def _refuse_unfinished(place: str, paths: list[str], split: str) -> None:
    folders = {Path(place)}
    for parent in {os.path.dirname(path) for path in paths}:
        folders.update(Path(parent).absolute().parents[:2])
    for folder in folders:
        if os.path.exists(folder / MARKER[split]) and not os.path.exists(folder / MANIFEST[split]):
            raise UsageError(
                f"the dataset in {folder} is incomplete: its generation is under way or did not finish. "
                "Generate it again."
            )


def _is_stray(path: str) -> bool:
    name = os.path.basename(path)
    return bool(_STRAY.search(name) or (_STRAY_WITHOUT_A_SUFFIX.match(name) and not format_by_name(path)))


def _family(path: str) -> str:
    return re.sub(r"\d+", "0", os.path.basename(path))


def _by_format(paths: list[str]) -> dict[str | None, list[str]]:
    """Files whose names differ only in their numbers go together, so an empty or damaged shard stays among its kin.

    The first of a kind that has a known content decides for them all. A name decides only where no content does.
    """
    kinds = defaultdict(list)
    for path in paths:
        name = format_by_name(path)
        kinds[name, os.path.splitext(path)[1] if name else _family(path)].append(path)
    unnamed = any(name is None for name, _ in kinds)
    added = {name: instance("formats", name, plugins.Format) for name in (entries.added("formats") if unnamed else ())}
    by_format: dict[str | None, list[str]] = defaultdict(list)
    texts = []
    for (name, _), kin in kinds.items():
        name = name or next((key for key, plugin in added.items() if kin[0].endswith(tuple(plugin.suffixes))), None)
        contents = (format_by_content(path, added) for path in filter(os.path.isfile, kin if name not in added else ()))
        content = next(filter(None, islice(contents, _FILES_TRIED)), None)
        if content == "csv" and name is None:
            texts += kin
        else:
            by_format[name if content in (None, "csv") else content] += kin
    if texts and set(by_format) <= {None}:  # beside other data, they are notes or labels
        by_format["csv"] = texts
    return by_format


def list_files(place: str, stated_format: str | None, split: str = "train") -> Listing:
    """Return the data files of a folder, file or glob, in the natural order of their names."""
    found = _candidates(place, split)
    _refuse_unfinished(place, found, split)
    candidates = [path for path in found if found == [place] or not _is_stray(path)]
    for path in candidates:
        if os.path.exists(path) and not os.path.isfile(path) and (format_by_name(path) or found == [place]):
            raise UsageError(f"{path} is a pipe or a device, and not a file. Move it out of the dataset.")
    by_format = _by_format(candidates)
    unknown = by_format.pop(None, [])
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
    paths.sort(key=_natural)
    warnings = []
    if others := set(found).difference(paths):
        warnings.append(f"Passed over {plural(len(others), 'file')} of no {name} data, such as {min(others)}.")
    return Listing(name, paths, sizes_on_disk(ListedPaths(paths), np.arange(len(paths))), warnings, len(others))
