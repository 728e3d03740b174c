"""The paths of a replay: a trace's own, made relative so that none leads out of the replay's folder."""

import hashlib
import os
import posixpath
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from dlio._native.columns import Ints
from dlio.errors import UsageError

ROOT = 0

_LONGEST_NAME_BYTES = 255
_LONGEST_PATH_BYTES = 3000  # The replay's own folder comes before it, and Linux takes 4,095 in all.
_MOST_DEPTH = 200
_MOST_MOVES = 5_000_000
_MOST_RENAMES_IN_A_ROW = 8


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def _is_usable(text: str, most_bytes: int) -> bool:
    try:
        return "\0" not in text and len(os.fsencode(text)) <= most_bytes
    except UnicodeError:
        return False


def relative_path(path: str) -> str:
    """Return a path with no `..` and no root. What no file system would take is replaced by its digest."""
    relative = posixpath.normpath(f"/{path}").lstrip("/")
    if not _is_usable(relative, _LONGEST_NAME_BYTES):
        names = relative.split("/")
        relative = "/".join(name if _is_usable(name, _LONGEST_NAME_BYTES) else _digest(name) for name in names)
        if len(names) > _MOST_DEPTH or not _is_usable(relative, _LONGEST_PATH_BYTES):
            return _digest(relative)
    return relative


class Names:
    """Numbers each path, after all the folders above it."""

    def __init__(self) -> None:
        self.paths = ["."]
        self.parents = [-1]
        self._numbers = {"": ROOT}

    def __len__(self) -> int:
        return len(self.paths)

    def add(self, relative: str) -> int:
        """Return the number of a path that `relative_path` gave."""
        if (number := self._numbers.get(relative)) is None:
            parent = self.add(relative.rpartition("/")[0])
            number = self._numbers[relative] = len(self.paths)
            self.paths.append(relative)
            self.parents.append(parent)
        return number

    def _ends_below(self, ordered: Sequence[str], folder: int) -> list[str]:
        """Return the rest of each path below a folder, with its leading slash."""
        path = self.paths[folder]
        inside = ordered[bisect_left(ordered, f"{path}/") : bisect_left(ordered, f"{path}0")]  # 0 follows the slash.
        return [other[len(path) :] for other in inside]

    def _add_earlier_names(self, renames: Sequence[Sequence[int]]) -> None:
        """Give each path below a renamed folder a number under the folder's old name too."""
        for _ in range(_MOST_RENAMES_IN_A_ROW):
            known = len(self)
            ordered = sorted(self.paths)
            for source, target in renames:
                for end in self._ends_below(ordered, target):
                    self.add(relative_path(self.paths[source] + end))
                _check_moves(len(self) - known)
            if len(self) == known:
                return

    def moves_of(self, renames: Sequence[Sequence[int]]) -> tuple[Ints, Ints]:
        """Return bounds for each pair of an old and a new path, and between them all the pairs that it implies."""
        bounds = [0]
        moves: list[tuple[int, int]] = []
        if renames:
            self._add_earlier_names(renames)
            ordered = sorted(self.paths)
            for source, target in renames:
                moves.append((source, target))
                for end in self._ends_below(ordered, source):
                    old = self._numbers[self.paths[source] + end]
                    moves.append((old, self._numbers.get(self.paths[target] + end, -1)))
                bounds.append(len(moves))
                _check_moves(len(moves) - len(bounds))
        return np.array(bounds, np.int64), np.array(moves, np.int64).reshape(-1, 2)


def _check_moves(count: int) -> None:
    if count > _MOST_MOVES:
        raise UsageError(f"the trace's renames of folders move over {_MOST_MOVES:,} paths. Record a part of the job.")
