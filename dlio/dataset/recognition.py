"""Sorts the files of a listing into series, and tells the kind of each series from a few of its files."""

import functools
import os
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio import plugins
from dlio._native.columns import Ints
from dlio._native.names import grouped
from dlio._native.paths import ListedPaths, PathPacker
from dlio.dataset.account import Role
from dlio.dataset.file_names import (
    CONTAINER,
    DOCUMENT,
    HUB_BLOBS,
    LABEL_FOLDER,
    LEFTOVER_FOLDER,
    MEDIA,
    ZARR_MARKERS,
    FileName,
    parse_name,
    stem_of,
)
from dlio.errors import UsageError
from dlio.storage.catalog import IRREGULAR, Catalog, FoundFiles
from dlio.workload import entry_points
from dlio.workload.entry_points import instance
from dlio.workload.keys.dataset import FORMATS, IMAGES, INDEXED_BINARY

TEXT_FORMATS = ("csv", "jsonl", "text")
_FILES_TRIED = 16  # of a series
_TEXTS_TRIED = 4
# With these limits, a million files of unlike names are still a few series, and few of them are opened.
_MOST_PATTERNS = 64  # for each suffix
_MOST_SERIES = 1024
_NUMBER = re.compile(r"\d+")
_SHORT_SUFFIX = re.compile(r"[A-Za-z]+\d?[A-Za-z]?|7z")
_OFFSETS = ".off.idx"
_MARKING_ENDS = (*ZARR_MARKERS, ".idx")  # Such a file tells what the files beside it are.
# Indexed binary may hold any bytes. Collections of images have some under the wrong suffix, and one reader takes both.
_KNOWN_BY_NAME = (*INDEXED_BINARY, *IMAGES, "mds", "zarr", CONTAINER)


class NameGroup(NamedTuple):
    """Files of one suffix, or of names that differ only in their numbers. So a damaged shard stays with its kin."""

    name: FileName
    kind: str | None  # a format, `DOCUMENT`, `CONTAINER` or `CLASSIC_NETCDF`. None: unknown bytes.

    @property
    def family(self) -> str:
        """Groups of one family are read as one dataset."""
        if self.kind in IMAGES:
            return "image"
        if self.kind in (None, "files", DOCUMENT, CONTAINER):
            return MEDIA.get(self.name.suffix) or self.name.suffix or "unnamed"
        return self.kind

    @property
    def is_textual(self) -> bool:
        return self.kind in (*TEXT_FORMATS, DOCUMENT)

    @property
    def is_one_sample(self) -> bool:
        """Whether each file is a sample."""
        return self.kind in (None, "files", *IMAGES)


@dataclass(frozen=True, eq=False)
class Survey:
    """What is known of each file of a listing before the data is chosen. No array holds Python objects."""

    found: FoundFiles
    series: list[NameGroup]
    series_of: NDArray[np.int16]  # for each file
    folders: ListedPaths  # below the root, each with a final slash. A Zarr store counts as one folder.
    folder_of: NDArray[np.int32]  # for each file
    # Files of one folder and one series, whose names differ only in their digits, are alike. One stands for them all.
    examples: Ints
    example_of: NDArray[np.int32]  # for each file, a place in `examples`

    @functools.cached_property
    def stems(self) -> Ints:
        """A hash of each file's `stem_of`."""
        return np.fromiter((hash(stem_of(path.rpartition("/")[2])) for path in self.found.paths), np.int64)

    def each_file(self, trait: Callable[[NameGroup], Any], dtype: type = bool) -> NDArray[Any]:
        """Return a trait of each file's series."""
        return np.array([trait(series) for series in self.series], dtype)[self.series_of]

    def families(self) -> NDArray[np.int16]:
        """Return a number for each file's family, or -1 where its name says that it is no data."""
        numbers = {series.family: number for number, series in enumerate(self.series)}
        return self.each_file(lambda series: -1 if series.name.role else numbers[series.family], np.int16)

    def set_role(self, files: Ints, role: Role) -> None:
        """Note that some files are no data."""
        if len(files):
            self.series_of[files] = len(self.series)
            self.series.append(NameGroup(FileName(None, "", role), None))

    def series_at(self, file: int) -> NameGroup:
        return self.series[int(self.series_of[file])]


class HashedSet:
    """A set of strings that is kept as their sorted hashes, in a tenth of the memory."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._hashes = np.sort(np.fromiter(map(hash, texts), np.int64))

    def __bool__(self) -> bool:
        return len(self._hashes) > 0

    def __contains__(self, text: str) -> bool:
        count = len(self._hashes)
        return bool(count and self._hashes[self._hashes.searchsorted(hash(text)) % count] == hash(text))


def companions_of(path: str, format_name: str) -> tuple[str, ...]:
    """Return the files without which a data file cannot be read."""
    if format_name in INDEXED_BINARY:
        return path + _OFFSETS, path + ".sz.idx"
    return (path.removesuffix(".bin") + ".idx",) if format_name == "megatron" else ()


class _Sorter:
    """Gives each name its series."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[FileName, str], int] = {}
        self._patterns: Counter[str] = Counter()
        self.number_of = functools.lru_cache(4096)(self._number_of)

    def add(self, name: FileName, pattern: str = "") -> int:
        key = name, pattern
        if key not in self.numbers:
            if pattern and self._patterns[name.suffix] >= _MOST_PATTERNS:
                key = name, ""
            if key not in self.numbers and len(self.numbers) >= _MOST_SERIES:
                key = name._replace(suffix=name.suffix if name.kind == "files" else ""), ""
            self._patterns[name.suffix] += 1
        return self.numbers.setdefault(key, len(self.numbers))

    def _number_of(self, pattern: str, folder_role: Role | None) -> int:
        if folder_role == Role.LEFTOVER:
            return self.add(FileName(None, "", folder_role))
        name = parse_name(pattern)
        if folder_role and name.suffix not in MEDIA:
            name = name._replace(likely_role=folder_role)
        says_little = not name.role and (name.kind in (None, "text") or (name.kind, name.suffix) == (DOCUMENT, ".json"))
        return self.add(name, pattern if says_little else "")


def _pattern_of(name: str) -> str:
    """Return a name with a 0 for each number, but for the digit of a suffix such as .h5."""
    stem, dot, suffix = name.rpartition(".")
    if dot and _SHORT_SUFFIX.fullmatch(suffix):
        return f"{_NUMBER.sub('0', stem)}.{suffix}"
    return _NUMBER.sub("0", name)


def _store_of(folder: str, root: str, stores: HashedSet) -> str | None:
    """Return the outermost Zarr store that a folder lies in."""
    ends = [len(root), *(slash.end() for slash in re.finditer("/", folder) if slash.end() > len(root))]
    return next((folder[:end] for end in ends if folder[:end] in stores), None)


def _by_names(catalog: Catalog, found: FoundFiles, root: str) -> Survey:
    """Return the survey in which each series has the kind that its names give."""
    examples, example_of = grouped(found.paths, by_name=True)
    marks = np.fromiter((path.endswith(_MARKING_ENDS) for path in found.paths.chosen(examples)), bool)
    marked = found.paths.chosen(marks[example_of])
    beside = HashedSet(path for path in marked if not path.endswith(ZARR_MARKERS))
    stores = HashedSet(path[: path.rfind("/") + 1] for path in marked if os.path.basename(path) in ZARR_MARKERS)
    if beside:  # Of two files that are named alike, only one may have an index beside it.
        examples = np.arange(len(found.paths))
        example_of = examples.astype(np.int32)
    sorter = _Sorter()
    folders = PathPacker()
    series_of = array("h")
    folder_of = array("i")
    current = None
    store = None
    for path in found.paths.chosen(examples):
        cut = path.rfind("/") + 1
        name = path[cut:]
        if path[:cut] != current:
            current = path[:cut]
            if stores and (store is None or not current.startswith(store)):  # A store may have a folder a chunk.
                store = _store_of(current, root, stores)
            below_root = (current if store is None else store)[len(root) :]
            folders.add(below_root)
            folder_role = Role.LABEL if LABEL_FOLDER.search(below_root) else None
            if LEFTOVER_FOLDER.search(below_root) or (below_root and HUB_BLOBS.search(current)):
                folder_role = Role.LEFTOVER
        if store is not None and folder_role != Role.LEFTOVER:
            number = sorter.add(FileName("zarr", ""))
        elif beside and folder_role != Role.LEFTOVER and (known := _by_neighbours(path, beside)):
            number = sorter.add(known)
        else:
            number = sorter.number_of(_pattern_of(name), folder_role)
        series_of.append(number)
        folder_of.append(len(folders) - 1)
        if len(series_of) % 4096 == 0:
            catalog.check()
    series = [NameGroup(name, name.kind) for name, _ in sorter.numbers]
    series_of_file = np.asarray(series_of)[example_of]
    folder_of_file = np.asarray(folder_of)[example_of]
    return Survey(found, series, series_of_file, folders.finish(), folder_of_file, examples, example_of)


def _by_neighbours(path: str, beside: HashedSet) -> FileName | None:
    """Return what a file is where the files beside it tell."""
    if os.path.basename(path).startswith("."):
        return None
    if path + _OFFSETS in beside and not path.endswith(INDEXED_BINARY):
        return FileName(INDEXED_BINARY[0], "")
    if path.endswith(".bin") and companions_of(path, "megatron")[0] in beside:
        return FileName("megatron", ".bin")
    return None


class _Examiner:
    """Opens a few files of a series to tell its kind."""

    def __init__(self, catalog: Catalog, found: FoundFiles, stated: str | None) -> None:
        self._catalog = catalog
        self._found = found
        self._stated = stated

    @functools.cached_property
    def _added(self) -> Mapping[str, plugins.Format]:
        return {name: instance("formats", name, plugins.Format) for name in entry_points.added("formats")}

    def _has_megatron_index(self, file: int) -> bool:
        from dlio.formats.detection import MEGATRON_INDEX_MAGIC

        index = self._catalog.single(companions_of(self._found.paths[file], "megatron")[0])
        if index is None or index.flags[0] & IRREGULAR:
            return False
        with self._catalog.reading(index, 0) as opened:
            return bool(opened.read(len(MEGATRON_INDEX_MAGIC)) == MEGATRON_INDEX_MAGIC)

    def _content(self, files: list[int], added: Mapping[str, plugins.Format], *, any_text: bool = False) -> str | None:
        """Return the first signature among the files. Text counts only if most of them are text."""
        from dlio.formats.detection import TEXT_KINDS, format_by_content  # A generated dataset needs no parser.

        texts: Counter[str] = Counter()
        unknown = 0
        for file in files:
            self._catalog.check()
            with self._catalog.reading(self._found, file) as opened:
                content = format_by_content(opened, added, any_text=any_text)
            if content is None:
                unknown += 1
            elif content not in TEXT_KINDS:
                return content
            else:
                texts[content if content in TEXT_FORMATS else DOCUMENT] += 1
            if texts.total() >= _TEXTS_TRIED + unknown:
                break
        if texts.total() < max(unknown, 1):
            return None
        return "jsonl" if "jsonl" in texts else texts.most_common(1)[0][0]  # A shard of one line is a document too.

    def kind(self, name: FileName, path: str, files: list[int]) -> str | None:
        """Return the kind of the series of `path`, from those of its `files` that can be opened."""
        kind = name.kind
        if kind in INDEXED_BINARY:
            return self._stated if self._stated in INDEXED_BINARY else kind
        if kind == "megatron" and any(map(self._has_megatron_index, files)):
            return kind
        if kind == "megatron":
            kind = None
        names_little = kind in (None, "text", "files", CONTAINER)
        added = self._added if names_little or self._stated not in (None, *FORMATS) else {}
        for added_name, plugin in added.items():
            if path.endswith(tuple(plugin.suffixes)) and (names_little or added_name == self._stated):
                return added_name
        if kind in ("files", CONTAINER):
            content = self._content(files, added) if added else None
            return content if content in added else kind
        if kind in _KNOWN_BY_NAME or (kind == DOCUMENT and name.suffix != ".json"):
            return kind
        # A name such as a.csv outweighs the kind of text that the file holds.
        content = self._content(files, added, any_text=kind not in (None, "text", DOCUMENT))
        if content is None:
            return CONTAINER if kind is None and name.suffix == ".zip" else kind
        if content not in (*TEXT_FORMATS, DOCUMENT) or kind is None:
            return content
        if kind == DOCUMENT:
            return "jsonl" if content == "jsonl" else kind
        return content if kind == "text" and content != DOCUMENT else kind


def _alone(catalog: Catalog, found: FoundFiles) -> Survey:
    """Return the survey of one file that the user named, which is data whatever its name."""
    path = found.paths[0]
    wanted = [path + _OFFSETS, *(companions_of(path, "megatron") if path.endswith(".bin") else ())]
    name = _by_neighbours(path, HashedSet(filter(catalog.exists, wanted))) or parse_name(os.path.basename(path))
    series = NameGroup(FileName(name.kind, name.suffix), name.kind)
    first = np.zeros(1, np.int32)
    return Survey(found, [series], np.zeros(1, np.int16), ListedPaths([""]), first, np.arange(1), first)


def survey_files(catalog: Catalog, found: FoundFiles, sizes: Ints, root: str | None, stated: str | None) -> Survey:
    """Return the survey of the files below `root`. That is None if the user named one file."""
    survey = _alone(catalog, found) if root is None else _by_names(catalog, found, root)
    irregular = found.flags & IRREGULAR != 0
    for file in map(int, np.flatnonzero(irregular)):
        if (root is None or str(survey.series_at(file).kind) in FORMATS) and catalog.exists(path := found.paths[file]):
            raise UsageError(f"{path} is a pipe or a device, and not a file. Move it out of the dataset.")
    examiner = _Examiner(catalog, found, stated)
    can_tell = ~irregular & (sizes > 0)
    for number, series in enumerate(survey.series):
        if not series.name.role:
            members = survey.series_of == number
            tried = np.flatnonzero(members & can_tell)[:_FILES_TRIED].tolist()
            survey.series[number] = series._replace(
                kind=examiner.kind(series.name, found.paths[int(members.argmax())], tried)
            )
    return survey
