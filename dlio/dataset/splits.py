"""Finds the splits that folders and file names mark."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Ints
from dlio.dataset.file_names import DOCUMENT, MEDIA, stem_of, words_of
from dlio.dataset.recognition import Survey
from dlio.formats.split_names import SPLIT_WORDS, TEST, TRAIN, VALIDATION, canonical

UNMARKED = -1

HELD_OUT = {VALIDATION, TEST}  # Where only these are marked, the other files are the training data.

_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS)})(?:sets?|data)?(?![a-z])")
_HINT = re.compile("train|val|dev|test|t10k|t[rs]$")  # It spares most names the parting into words.
_ABBREVIATIONS = {"Tr": TRAIN, "Ts": TEST}  # nnU-Net ends the names of its folders so.
_RARE_SPLITS = ("extra", "holdout", "trainval", "unlabeled", "unlabelled", "unsupervised")  # as a folder's whole name
_HUGGING_FACE_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")  # Its first word is a split, or a language or a source.
_MOST_SPLITS = 100
_MOST_CLASSES_COUNTED = 1000

Mask = NDArray[np.bool_]


def _words(name: str) -> str:
    """Return the words of a name, with a split's abbreviation spelled out. MNIST calls its test split t10k."""
    if name[-3:-2].islower() and name[-2:] in _ABBREVIATIONS:
        name = f"{name[:-2]} {_ABBREVIATIONS[name[-2:]]}"
    return words_of(name.replace("t10k-", "test-"))


def _other_words(name: str) -> set[str]:
    """Return the words of a name that are neither a split nor a number."""
    return {word for word in _WORD.sub(" ", _words(name)).split() if not word.isdigit()}


@functools.lru_cache(1024)
def _split_in(name: str) -> str | None:
    """Return the split that a name has as a word, as val2017, trainA and c4-train.json do."""
    if not _HINT.search(name.lower()):
        return None
    splits = set(map(canonical, _WORD.findall(name.lower())))
    if not splits:  # Capitals part words too, but HumanEval and WebDev are no splits.
        splits = set(map(canonical, _WORD.findall(_words(name)))) & {TRAIN, *HELD_OUT}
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

    def bytes_in_and_outside(self, sizes: Ints) -> tuple[int, int]:
        """Return the bytes in the splits, and those in no split, of the families of files that are split."""
        families = self._families
        alike = np.isin(families, np.unique(families[self.marked])) & (families >= 0)
        return int(sizes[alike & self.marked].sum()), int(sizes[alike & ~self.marked].sum())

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

    def _are_held_out(self, splits: set[str], named: Mask, others: Mask) -> bool:
        """Return whether a few files are set apart from the others, as test_batch is from data_batch_1."""
        series = self._survey.series_at(int(named.argmax()))
        paths = self._survey.found.paths
        names = [os.path.basename(path) for path in paths.chosen(named)]
        if splits == {VALIDATION} and not series.is_one_sample and all(_WORD.match(name.lower()) for name in names):
            return True
        if series.kind == DOCUMENT or MEDIA.get(series.name.suffix, "tensor") != "tensor":  # test.jpg is one picture.
            return False
        shared = _other_words(os.path.basename(paths[int(others.argmax())]))
        return all(_other_words(stem_of(name)) <= shared for name in names)

    def _mark_names(self) -> None:
        """Mark the files of each family in which the names that have a split in them are no exception."""
        survey = self._survey
        paths = survey.found.paths
        open_files = ~self.marked & survey.each_file(lambda series: series.kind != "zarr") & (self._families >= 0)
        of_examples = np.full(len(survey.examples), UNMARKED, np.int8)
        shards = defaultdict[int, list[tuple[int, str]]](list)
        is_open = np.zeros(len(survey.examples), bool)
        is_open[survey.example_of[open_files]] = True
        for example in map(int, np.flatnonzero(is_open)):
            file = survey.examples[example]
            name = paths[file].rpartition("/")[2]
            if _HINT.search(name.lower()) and (split := _split_in(name)):
                of_examples[example] = self._number(split)
            elif shard := _HUGGING_FACE_SHARD.match(name):
                shards[self._families[file]].append((example, shard[1]))
        numbers = np.where(open_files, of_examples[survey.example_of], UNMARKED)
        for family in np.unique(self._families[numbers != UNMARKED]):
            members = open_files & (self._families == family)
            named = members & (numbers != UNMARKED)
            splits = {self._names[number] for number in np.unique(numbers[named])}
            has_pair = TRAIN in splits and (len(splits) > 1 or bool(shards[family]))
            one_sample = survey.series_at(int(named.argmax())).is_one_sample
            is_usual = 2 * named.sum() > members.sum() or (has_pair and not one_sample)
            if is_usual or (splits <= HELD_OUT and self._are_held_out(splits, named, members & ~named)):
                self._numbers[named] = numbers[named]
                for example, split in shards[family] if TRAIN in splits else ():
                    if split in _RARE_SPLITS:
                        self._numbers[survey.example_of == example] = self._number(split)


def _are_named_alike(names: set[str]) -> bool:
    """Return whether folders are named as seg_train and seg_test are, and not as bullet_train and test_tube."""
    words = list(map(_other_words, names))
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
