"""Numbers the classes of a dataset whose files lie in a folder for each."""

import os
from collections.abc import Iterable
from itertools import groupby, islice, takewhile
from typing import NamedTuple

import numpy as np

from dlio._native.columns import Ints
from dlio.dataset.splits import split_of_folder
from dlio.formats.base import Index


class Classes(NamedTuple):
    """The classes' names in sorted order, which numbers them as torchvision's ImageFolder does."""

    names: list[str]
    of_files: Ints


def _class_depth(folders: list[list[str]]) -> int:
    """Return how deep in these paths the classes' folders would lie: where the paths part, or below their splits."""
    depth = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False)))
    of_splits = all(len(folder) > depth + 1 and split_of_folder(folder[depth]) for folder in folders)
    return depth + of_splits


def _names_at(folders: list[list[str]], depth: int) -> set[str]:
    """Return the names at one depth, or none unless every path is so deep."""
    return {folder[depth] for folder in folders} if all(len(folder) > depth for folder in folders) else set()


def class_names(folders: Iterable[str]) -> list[str]:
    """Return the classes that files in these folders would have."""
    parts = [folder.rstrip("/").split("/") for folder in folders]
    return sorted(_names_at(parts, _class_depth(parts)))


def classes_of(index: Index) -> Classes | None:
    """Return the classes of a dataset's files, if each lies below one of several folders.

    They are numbered among those of the whole training split, so that a label does not depend on what is read.
    """
    paths = islice(index.paths, index.listed_files)
    runs = [(folder, sum(1 for _ in files)) for folder, files in groupby(map(os.path.dirname, paths))]
    folders = [folder.split("/") for folder, _ in runs]
    own_depth = _class_depth(folders)
    known = set(index.class_names)
    # Where all files are of one class, their paths part only below its folder.
    depth = next((at for at in range(own_depth, -1, -1) if set() < _names_at(folders, at) <= known), None)
    names = sorted(_names_at(folders, own_depth) if depth is None else known)
    if not names:
        return None
    numbers = {name: number for number, name in enumerate(names)}
    of_runs = np.array([numbers[folder[own_depth if depth is None else depth]] for folder in folders], np.int64)
    return Classes(names, np.repeat(of_runs, [files for _, files in runs]))
