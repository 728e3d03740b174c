"""Expands braces, and matches a glob one name at a time, so that a walk can tell which folders are worth listing."""

import glob
import re
from collections.abc import Container, Sequence
from fnmatch import fnmatchcase

from dlio.errors import UsageError

MOST_EXPANSIONS = 1_000_000
MOST_WILDCARD_EXPANSIONS = 1000  # Each of these is a listing of its own.

_RANGE = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}")
_BRACES = re.compile(rf"{_RANGE.pattern}|\{{([^{{}},]*,[^{{}}]*)\}}")  # a range, or a list with no braces in it

# The parts of a pattern that may come next. The number after the last part stands for "every file below".
Positions = frozenset[int]


def is_pattern(place: str) -> bool:
    """Return whether a place has a wildcard or braces."""
    return glob.has_magic(place) or bool(_BRACES.search(place))


def fixed_folder(pattern: str) -> str:
    """Return the folder that all of a pattern's matches lie below, with its final slash."""
    fixed = re.split(r"[*?[{]", pattern, maxsplit=1)[0]
    return fixed[: fixed.rfind("/") + 1]


def expand_braces(pattern: str) -> list[str]:
    """Return the patterns that `{a,b}` and `{000..127}` stand for, as in a shell, but each only once."""
    limit = MOST_WILDCARD_EXPANSIONS if glob.has_magic(pattern) else MOST_EXPANSIONS
    expanded = []
    pending = [pattern]
    while pending:
        text = pending.pop()
        match = _BRACES.search(text)
        if match is None:
            expanded.append(text)
            continue
        first, last, listed = match.groups()
        if listed:
            choices: Sequence[str | int] = listed.split(",")
            width = 0
        else:
            step = 1 if int(first) <= int(last) else -1
            choices = range(int(first), int(last) + step, step)
            width = max(len(end) if end.startswith("0") else 0 for end in (first, last))
        if len(expanded) + len(pending) + len(choices) > limit:
            raise UsageError(
                f"the braces in {pattern} stand for more than {limit:,} names. Use a wildcard in dataset.data_folder."
            )
        pending += (text[: match.start()] + str(one).zfill(width) + text[match.end() :] for one in reversed(choices))
    return list(dict.fromkeys(expanded))


def refuse_unmatched(pattern: str, expanded: Sequence[str], matched: Container[str]) -> None:
    """Raise for a name that the braces spell out and that is missing. `*.{jpg,png}` spells none out."""
    has_range = _RANGE.search(pattern)
    for name in expanded:
        if name not in matched and (has_range or not glob.has_magic(name)):
            raise UsageError(f"{name} is missing, and dataset.data_folder names it. Restore it, or correct {pattern}.")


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
