"""Numbers the classes of a dataset whose files lie in a folder for each."""

import os
from itertools import groupby, islice, takewhile
from typing import NamedTuple

import numpy as np

from dlio._native.columns import Ints
from dlio._native.paths import Paths

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


class Classes(NamedTuple):
    """The classes' names in sorted order, which numbers them as torchvision's ImageFolder does."""

    names: list[str]
    of_files: Ints


def classes_of(paths: Paths, count: int) -> Classes | None:
    """Return the classes of the first `count` files, if each lies below one of several folders."""
    runs = [(folder, sum(1 for _ in files)) for folder, files in groupby(map(os.path.dirname, islice(paths, count)))]
    parts = [folder.split("/") for folder, _ in runs]
    depth = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, zip(*parts, strict=False)))
    if all(len(folder) > depth + 1 and folder[depth].lower() in _SPLITS for folder in parts):
        depth += 1  # Several splits are read as one.
    if any(len(folder) <= depth for folder in parts):
        return None
    names = sorted({folder[depth] for folder in parts})
    numbers = {name: number for number, name in enumerate(names)}
    of_runs = np.array([numbers[folder[depth]] for folder in parts], np.int64)
    return Classes(names, np.repeat(of_runs, [files for _, files in runs]))
