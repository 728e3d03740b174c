"""Matches a glob one name at a time, so that a walk can tell which folders are worth listing."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

# The parts of a pattern that may come next. The number after the last part stands for "every file below".
Positions = frozenset[int]


class GlobPattern:
    """A pattern that is split at its slashes. As in a shell, no wildcard matches a leading dot."""

    def __init__(self, parts: Sequence[str]) -> None:
        self.parts = parts
        self.end = len(parts)
        self.start = self._with_empty_matches({0})

    def _with_empty_matches(self, positions: set[int]) -> Positions:
        """Add the position after each `**`, which may stand for no folder at all."""
        for position, part in enumerate(self.parts):
            if part == "**" and position in positions:
                positions.add(position + 1)
        return frozenset(positions)

    def _after(self, positions: Positions, name: str, *, is_folder: bool) -> set[int]:
        following = set()
        for position in positions:
            part = self.parts[position] if position < self.end else "**"
            if name.startswith(".") and not part.startswith("."):
                continue
            if part != "**":
                if fnmatchcase(name, part) and (name == part or name not in (".", "..")):
                    following.add(position + 1)
            elif is_folder:
                following.add(position)
        return following

    def inside(self, positions: Positions, folder: str) -> Positions:
        """Return the positions inside a folder of that name. There are none if nothing in it can match."""
        return self._with_empty_matches(self._after(positions, folder, is_folder=True))

    def takes_file(self, positions: Positions, name: str) -> bool:
        """Return whether the pattern matches a file of that name, or a folder above it."""
        return self.end in positions or self.end in self._after(positions, name, is_folder=False)

    def takes_path(self, names: Sequence[str]) -> bool:
        """Return whether the pattern matches the file whose path has these names, or a folder above it."""
        positions = self.start
        for folder in names[:-1]:
            positions = self.inside(positions, folder)
        return self.takes_file(positions, names[-1])
