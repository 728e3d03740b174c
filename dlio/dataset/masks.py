"""Finds the labels that are stored as the samples are: masks, label volumes and other targets.

A word such as mask may as well name a class. So it marks labels only where what lies beside it is named as their
inputs are, or where nothing else is called so.
"""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from dlio._native.columns import Ints
from dlio.dataset.file_names import stem_of, words_of
from dlio.dataset.recognition import NameGroup, Survey
from dlio.dataset.splits import split_of_folder
from dlio.errors import UsageError
from dlio.units import format_bytes, plural
from dlio.workload.keys.dataset import traits_of

_MASK = "masks?|labels?|targets?|segs?|segmentations?|annotations?|annot|trimaps?|gts?|(ground ?)?truths?"
_INPUT = "images?|imgs?|imaging|rgb|frames?|photos?|volumes?|scans?|inputs?|raw|originals?|data"
_MASK_WORD = re.compile(rf"\b(train|val|test)?({_MASK})\b")
_INPUT_WORD = re.compile(rf"\b({_INPUT})\b")
_SELDOM_A_CLASS = re.compile(r"masks|labels|targets|segmentations?|annotations?|trimaps|gt|ground ?truths?")
_HINT = re.compile("mask|label|target|seg|annot|trimap|gt|truth")  # It spares most paths the parting into words.
_PATHS_TRIED = 256  # Masks are a good part of the files, so they are looked for only if one of so many may be one.
_PAIRS_TRIED = 5

_Parts = tuple[str, ...]  # of a folder's path


def _may_be_mask(series: NameGroup) -> bool:
    is_like_a_picture = series.family in ("image", "scan", "tensor") or traits_of(series.kind).holds_arrays
    return is_like_a_picture and not series.name.role


def _some(files: Ints, count: int) -> Ints:
    """Draw files. Even steps could miss those that take turns with others."""
    return files if len(files) <= count else files[np.arange(count) * 2_654_435_761 % len(files)]


def _names_masks(name: str) -> bool:
    return bool(_HINT.search(name.lower()) and _MASK_WORD.search(words_of(name)))


def _names_inputs(name: str) -> bool:
    return bool(_INPUT_WORD.search(words_of(name))) and not _names_masks(name)


def _lies_by_inputs(name: str, folders: set[str]) -> bool:
    """Return whether the folders beside one of masks are named as their inputs are, or as the splits of those."""
    splits = set(map(split_of_folder, folders))
    if splits and None not in splits:
        return split_of_folder(name) in (None, *splits)
    inputs = sum(map(_names_inputs, folders))
    return 2 * inputs > len(folders) or bool(inputs and _MASK_WORD.fullmatch(words_of(name)))


def _subject(name: str) -> str:
    """Return what a file's name shares with that of its mask: all that it says but which of them it is."""
    return " ".join(_INPUT_WORD.sub("", _MASK_WORD.sub("", words_of(stem_of(name)))).split())


def _has_its_input(mask: str, names: list[str]) -> bool:
    """Return whether a mask's input is among some names, as 7.png is that of 7_mask.png, or a_t1.nii of a_seg.nii."""
    subject = _subject(mask)
    longest = max(subject.split(), key=len, default="")
    return any(f"{_subject(name)} ".startswith(f"{subject} ") for name in names if longest in name.lower())


class _Finder:
    """Tells masks from samples, among the files that may be either."""

    def __init__(self, survey: Survey, files: Ints, place: str) -> None:
        self._survey = survey
        self._place = place
        self._files = files[np.argsort(survey.folder_of[files], kind="stable")]
        folders, starts = np.unique(survey.folder_of[self._files], return_index=True)
        self._starts = [*starts.tolist(), len(files)]  # of each folder's files
        self._folders_below = defaultdict[_Parts, list[int]](list)
        self._children = defaultdict[_Parts, set[str]](set)  # An empty name stands for a folder's own files.
        for at, folder in enumerate(survey.folders.chosen(folders.astype(np.int64))):
            parts = tuple(folder.split("/"))
            for depth, name in enumerate(parts):
                self._children[parts[:depth]].add(name)
                self._folders_below[parts[: depth + 1]].append(at)

    def _names(self, files: Ints) -> Iterable[str]:
        return (path.rpartition("/")[2] for path in self._survey.found.paths.chosen(files))

    def _below(self, tops: Iterable[_Parts]) -> Ints:
        folders = [at for top in tops for at in self._folders_below[top]]
        runs = [self._files[self._starts[at] : self._starts[at + 1]] for at in folders]
        return np.concatenate([self._files[:0], *runs])

    def _is_no_class(self, parent: _Parts, name: str) -> bool:
        """Return whether a folder is named as only labels are. A class may be masks too, but then of photographs."""
        if not _SELDOM_A_CLASS.fullmatch(words_of(name)):
            return False
        return self._survey.series_at(self._below({(*parent, name)})[0]).kind != "jpeg"

    def _refuse_twins(self, parent: _Parts, name: str, other: str) -> None:
        """Raise if two folders have files of the same names. They may be two classes, or samples and their masks."""
        stems = (set(map(stem_of, self._names(self._below({(*parent, one)})))) for one in (name, other))
        if next(stems) == next(stems):
            raise UsageError(
                f"{os.path.join(self._place, *parent, name)} may hold a class, or the masks of the files of the same "
                f"names in {other}. Set dataset.data_folder to {os.path.join(self._place, *parent, other)} to read "
                f"only those, or to the pattern {os.path.join(self._place, '*')} to read both."
            )

    def by_folders(self) -> Ints:
        """Return the files in folders of masks."""
        children = {parent: names for parent, names in self._children.items() if any(map(_names_masks, names))}
        above_inputs = set[_Parts]()
        for parent, names in children.items():
            if any(map(_names_inputs, names)):  # It holds both, so it is a dataset, whatever its name.
                above_inputs.update(parent[: depth + 1] for depth in range(len(parent)))
        tops = set[_Parts]()
        for parent, names in children.items():
            named = set(filter(_names_masks, names))
            beside = names - named
            for name in (name for name in named if (*parent, name) not in above_inputs):
                if _lies_by_inputs(name, beside - {""}) or (beside and self._is_no_class(parent, name)):
                    tops.add((*parent, name))
                elif len(names) == 2 and len(beside - {""}) == 1:
                    self._refuse_twins(parent, name, *beside)
        return self._below(tops)

    def by_names(self, files: Ints) -> Ints:
        """Return those of `files` that are named as the masks of others in their folders."""
        survey = self._survey
        if not any(map(_names_masks, self._names(_some(files, _PATHS_TRIED)))):
            return files[:0]
        named = np.fromiter(map(_names_masks, self._names(survey.examples)), bool)[survey.example_of[files]]
        masks: Ints = files[named]
        others = files[~named]

        @functools.cache
        def names_in(folder: int) -> list[str]:
            return list(self._names(others[survey.folder_of[others] == folder]))

        tried = _some(masks, _PAIRS_TRIED)
        pairs = map(_has_its_input, self._names(tried), map(names_in, survey.folder_of[tried].tolist()))
        return masks if 2 * sum(pairs) > len(tried) else masks[:0]


def masks_in(survey: Survey, sizes: Ints, root: str) -> Ints:
    """Return the masks below a folder. Refuse to pass over what outweighs the samples."""
    paths = survey.found.paths
    files = np.flatnonzero(survey.each_file(_may_be_mask))
    if not any(_names_masks(path[len(root) :]) for path in paths.chosen(_some(files, _PATHS_TRIED))):
        return files[:0]
    finder = _Finder(survey, files, root)
    in_folders = finder.by_folders()
    masks = np.concatenate([in_folders, finder.by_names(files[~np.isin(files, in_folders)])])
    mask_bytes = int(sizes[masks].clip(0).sum())
    if 2 * mask_bytes > sizes[files].clip(0).sum():
        raise UsageError(
            f"{plural(len(masks), 'file')} of {format_bytes(mask_bytes)}, such as {paths[masks[0]]}, are named as "
            "labels, and outweigh the samples. Name the files to read with a folder or a pattern in "
            f"dataset.data_folder, such as {os.path.join(root, '*')} for all."
        )
    return masks
