"""Finds the splits that folders and file names mark."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from dlio.dataset.recognition import Survey
from dlio.formats.split_names import SPLIT_WORDS, TRAIN, VALIDATION, canonical

UNMARKED = -1

_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS)})(?![a-z])")
_RARE_SPLITS = ("extra", "holdout", "unlabeled", "unlabelled", "unsupervised")  # as the whole name of a folder
_HUGGING_FACE_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")  # Its first word is a split, or a language or a source.
_MOST_SPLITS = 100
_MOST_CLASSES_COUNTED = 1000

Mask = NDArray[np.bool_]


@functools.lru_cache(1024)
def _split_in(name: str) -> str | None:
    """Return the split that a name has as a word, as val2017 and c4-train.json do."""
    splits = set(map(canonical, _WORD.findall(name.lower())))
    return splits.pop() if len(splits) == 1 else None


def split_of_folder(name: str) -> str | None:
    return name.lower() if name.lower() in _RARE_SPLITS else _split_in(name)


class Splits:
    """The split of each file. The outermost mark in its path decides."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._families = survey.families()
        self._names: list[str] = []
        self._numbers = np.full(len(survey.series_of), UNMARKED, np.int8)
        parts = (enumerate(folder.split("/")) for folder in survey.folders)
        for depth in sorted({depth for names in parts for depth, name in names if split_of_folder(name)}):
            self._mark_folders(depth)
        self._mark_names()

    @property
    def marked(self) -> Mask:
        marked: Mask = self._numbers != UNMARKED
        return marked

    def present(self) -> list[str]:
        """Return the splits that have files which may be data."""
        numbers = np.unique(self._numbers[self.marked & (self._families >= 0)])
        return sorted(self._names[number] for number in numbers)

    def has_unmarked_data(self) -> bool:
        """Return whether a family of files that is split also has files in no split."""
        families = self._families
        return bool(np.isin(families[~self.marked & (families >= 0)], np.unique(families[self.marked])).any())

    def files_of(self, split: str) -> Mask:
        """Return the files of a split. One with an unusual name is any folder so named, or a word in files' names."""
        if split in self._names:
            files: Mask = self._numbers == self._names.index(split)
            return files
        if split in SPLIT_WORDS:
            return np.zeros(len(self._numbers), bool)
        survey = self._survey
        word = re.compile(rf"(?<![A-Za-z0-9]){re.escape(split)}(?![A-Za-z0-9])")
        in_folder = np.fromiter((bool(word.search(folder)) for folder in survey.folders), bool)[survey.folder_of]
        named = np.fromiter((bool(word.search(os.path.basename(path))) for path in survey.found.paths), bool)
        marking: Mask = in_folder | (named & survey.each_file(lambda series: series.kind != "zarr"))
        return marking

    def clear(self) -> None:
        self._numbers[:] = UNMARKED

    def _number(self, split: str | None) -> int:
        if split and split not in self._names and len(self._names) < _MOST_SPLITS:
            self._names.append(split)
        return self._names.index(split) if split in self._names else UNMARKED

    def _names_at(self, depth: int) -> Iterator[str]:
        for folder in self._survey.folders:
            names = folder.split("/")
            yield names[depth] if depth < len(names) else ""

    def _distinct_names(self, files: Mask, depth: int) -> set[str]:
        names = set[str]()
        for folder in np.unique(self._survey.folder_of[files]):
            names.add(self._survey.folders[folder].split("/")[depth])
            if len(names) == _MOST_CLASSES_COUNTED:
                break
        return names

    def _mark_folders(self, depth: int) -> None:
        """Mark the files below the folders of one depth, unless those are classes of which one is called train."""
        survey = self._survey
        of_folders = np.fromiter((self._number(split_of_folder(name)) for name in self._names_at(depth)), np.int8)
        numbers = np.where(self.marked, UNMARKED, of_folders[survey.folder_of]).astype(np.int8)
        inside = (numbers != UNMARKED) & (self._families >= 0)
        binary = inside & ~survey.each_file(lambda series: series.is_textual)
        inside = binary if binary.any() else inside
        if not inside.any():
            return
        family = np.bincount(self._families[inside]).argmax()
        inside &= self._families == family
        depths = np.fromiter((folder.count("/") for folder in survey.folders), np.int16)[survey.folder_of]
        alike = (self._families == family) & (numbers == UNMARKED) & ~self.marked & np.isin(depths, depths[inside])
        names = self._distinct_names(inside, depth)
        one_sample = survey.series_at(int(inside.argmax())).is_one_sample
        if _are_splits(names, len(self._distinct_names(alike, depth)), one_sample=one_sample):
            np.copyto(self._numbers, numbers, where=numbers != UNMARKED)

    def _mark_names(self) -> None:
        """Mark the files of each family in which the names that have a split in them are no exception."""
        survey = self._survey
        paths = survey.found.paths
        open_files = ~self.marked & survey.each_file(lambda series: series.kind != "zarr") & (self._families >= 0)
        of_examples = np.full(len(survey.examples), UNMARKED, np.int8)
        shards = defaultdict[int, list[tuple[int, str]]](list)
        for example in map(int, np.flatnonzero(open_files[survey.examples])):
            file = survey.examples[example]
            name = paths[file].rpartition("/")[2]
            if _WORD.search(name.lower()):
                of_examples[example] = self._number(_split_in(name))
            elif shard := _HUGGING_FACE_SHARD.match(name):
                shards[self._families[file]].append((example, shard[1]))
        numbers = of_examples[survey.example_of]
        for family in np.unique(self._families[numbers != UNMARKED]):
            members = open_files & (self._families == family)
            named = members & (numbers != UNMARKED)
            splits = {self._names[number] for number in np.unique(numbers[named])}
            has_pair = TRAIN in splits and (len(splits) > 1 or bool(shards[family]))
            one_sample = survey.series_at(int(named.argmax())).is_one_sample
            names = (paths[file].rpartition("/")[2].lower() for file in map(int, np.flatnonzero(named)))
            is_held_out = splits == {VALIDATION} and all(map(_WORD.match, names))  # as validation.jsonl is
            if 2 * named.sum() > members.sum() or ((has_pair or is_held_out) and not one_sample):
                self._numbers[named] = numbers[named]
                for example, split in shards[family] if TRAIN in splits else ():
                    if split in _RARE_SPLITS:
                        self._numbers[survey.example_of == example] = self._number(split)


def _are_named_alike(names: set[str]) -> bool:
    """Return whether folders are named as seg_train and seg_test are, and not as bullet_train and test_tube."""
    words = [set(re.findall(r"[a-z]+", _WORD.sub(" ", name.lower()))) for name in names]
    return not all(words) or any(one & other for one, other in combinations(words, 2))


def _are_splits(names: set[str], others: int, *, one_sample: bool) -> bool:
    """Return whether folders are splits. `others` counts the folders beside them that hold the same kind of files.

    Where one other folder of shards lies beside train/, the run must ask, and it does so if train/ is a split.
    """
    splits = set(map(split_of_folder, names))
    if not splits - set(_RARE_SPLITS):
        return False
    if len(splits) == 1:
        return others == 0 or (others == 1 and not one_sample)
    if one_sample and not _are_named_alike(names):
        return False
    plain = {canonical(name) for name in names if name.lower() in SPLIT_WORDS}
    return len(names) >= others or (TRAIN in plain and len(plain) > 1)
