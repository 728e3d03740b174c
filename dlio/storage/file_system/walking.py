"""Finds the files below a folder, or those of a glob. It follows links, and a cycle of links cannot trap it."""

import glob
import os
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dlio._native.paths import PathPacker
from dlio._native.sorting import sorted_order
from dlio.errors import failed
from dlio.storage.catalog import IRREGULAR, LINKED
from dlio.storage.glob_pattern import GlobPattern, Positions


class _Named(NamedTuple):
    """As an `os.DirEntry`, for a name that a pattern spells out. Its folder need not be readable."""

    name: str
    path: str

    def is_dir(self) -> bool:
        return os.path.isdir(self.path)

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)


class _Visits:
    """The folders that have been listed. Until a link leads to one, none can come again, and an array is enough."""

    def __init__(self) -> None:
        self._noted = array("q")
        self._known: set[int] | None = None

    def expect_repeats(self) -> None:
        if self._known is None:
            self._known = set(self._noted)

    def is_new(self, *key: int) -> bool:
        number = hash(repr(key))
        if self._known is None:
            self._noted.append(number)
            return True
        new = number not in self._known
        self._known.add(number)
        return new


class _Walk:
    """One walk below a folder, for the parts of a pattern."""

    def __init__(self, parts: list[str]) -> None:
        self._pattern = GlobPattern(parts)
        self._parts = parts
        self._visits = _Visits()
        self._through_links = False

    def _entries(self, folder: str, positions: Positions) -> Iterator[os.DirEntry[str] | _Named]:
        wanted = [self._parts[position] if position < len(self._parts) else "*" for position in positions]
        names = {part for part in wanted if not glob.has_magic(part)}
        for name in names:
            if os.path.lexists(path := os.path.join(folder, name)):
                yield _Named(name, path)
        if names.issuperset(wanted):
            return
        try:
            with os.scandir(folder or ".") as entries:
                yield from (entry for entry in entries if entry.name not in names)
        except OSError as error:
            is_wanted = len(self._parts) in positions and os.path.basename(folder) != "lost+found"
            if is_wanted or not isinstance(error, PermissionError):
                raise failed("list", folder, error) from None

    def _visit(self, folder: str, positions: Positions, inner: PathPacker) -> Iterator[tuple[str, int]]:
        """Yield a folder's files, and add its folders' names to `inner`."""
        try:
            status = os.stat(folder or ".")
        except OSError as error:
            raise failed("list", folder, error) from None
        positions = frozenset(
            position for position in positions if self._visits.is_new(status.st_dev, status.st_ino, position)
        )
        # A pattern can meet a folder again at another of its parts, and then match the same file.
        linked = LINKED if self._parts and self._through_links else 0
        prefix = os.path.join(folder, "")
        for entry in self._entries(folder, positions):
            try:
                is_folder = entry.is_dir()
                flags = 0 if entry.is_file() else IRREGULAR
            except OSError:  # a link to itself
                is_folder = False
                flags = IRREGULAR
            if is_folder and self._pattern.inside(positions, entry.name):
                inner.add(entry.name)
                if entry.is_symlink() or entry.name in (".", ".."):
                    self._through_links = True
                    self._visits.expect_repeats()
            elif not is_folder and self._pattern.takes_file(positions, entry.name):
                yield prefix + entry.name, flags | (LINKED if entry.is_symlink() else linked)

    def _inner(self, folder: str, positions: Positions, packer: PathPacker) -> Iterator[tuple[str, Positions]]:
        names = packer.finish()
        for name in names.chosen(sorted_order(names, naturally=False)):
            yield os.path.join(folder, name), self._pattern.inside(positions, name)

    def files(self, top: str) -> Iterator[tuple[str, int]]:
        pending = [iter([(top, self._pattern.start)])]
        while pending:
            if (place := next(pending[-1], None)) is None:
                pending.pop()
                continue
            inner = PathPacker()
            yield from self._visit(*place, inner)
            if len(inner):
                pending.append(self._inner(*place, inner))


def walk_folder(folder: str | Path) -> Iterator[tuple[str, int]]:
    """Yield the path and flags of every file below a folder, but not in hidden folders."""
    return _Walk([]).files(os.fspath(folder))


def walk_glob(pattern: str) -> Iterator[tuple[str, int]]:
    """Yield the files that a pattern with wildcards matches, and those below the folders that it does."""
    parts = pattern.split("/")
    fixed = next(number for number, part in enumerate(parts) if glob.has_magic(part))
    top = "".join(f"{part}/" for part in parts[:fixed])
    rest = [part for part in parts[fixed:] if part]
    if pattern.endswith("/"):
        rest.append("**")
    return _Walk(rest).files(top) if os.path.isdir(top or ".") else iter(())
