"""Finds the files below a folder, or those of a glob. It follows links, and a cycle of links cannot trap it."""

import glob
import os
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from dlio._native.folders import FOLDER, FolderReader
from dlio._native.paths import PathPacker
from dlio._native.sorting import sorted_order
from dlio.errors import failed
from dlio.storage.catalog import IRREGULAR, LINKED, FolderFiles
from dlio.storage.glob_pattern import GlobPattern, Positions


def flags_of(path: str) -> int:
    """Return the flags that a listing of its folder would give a path. The folder need not be readable."""
    kind = FOLDER if os.path.isdir(path) else 0 if os.path.isfile(path) else IRREGULAR
    return kind | (LINKED if os.path.islink(path) else 0)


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

    def _listed(self, folder: str, positions: Positions) -> Iterator[tuple[bytes, bytes]]:
        try:
            with closing(FolderReader(folder or ".")) as reader:
                yield from reader
        except OSError as error:
            is_wanted = len(self._parts) in positions and os.path.basename(folder) != "lost+found"
            if is_wanted or not isinstance(error, PermissionError):
                raise failed("list", folder, error) from None

    def _visit(self, folder: str, positions: Positions, inner: PathPacker) -> Iterator[FolderFiles]:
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

        def sort_out(entries: Iterable[tuple[str, int]]) -> Iterator[FolderFiles]:
            files = []
            for name, flags in entries:
                if flags & FOLDER and self._pattern.inside(positions, name):
                    inner.add(name)
                    if flags & LINKED or name in (".", ".."):
                        self._through_links = True
                        self._visits.expect_repeats()
                elif not flags & FOLDER and self._pattern.takes_file(positions, name):
                    files.append((name, flags | linked))
            if files:
                yield FolderFiles.of(prefix, files)

        wanted = [self._parts[position] if position < len(self._parts) else "*" for position in positions]
        spelled = {part for part in wanted if not glob.has_magic(part)}
        yield from sort_out((name, flags_of(prefix + name)) for name in spelled if os.path.lexists(prefix + name))
        if spelled.issuperset(wanted):
            return
        takes_all = self._pattern.end in positions and not spelled and not linked
        for names, flags in self._listed(folder, positions):
            listed = FolderFiles(prefix, names, flags)
            if takes_all and FOLDER not in flags and FOLDER | LINKED not in flags:
                yield listed
            else:
                yield from sort_out(entry for entry in listed.entries() if entry[0] not in spelled)

    def _inner(self, folder: str, positions: Positions, packer: PathPacker) -> Iterator[tuple[str, Positions]]:
        names = packer.finish()
        for name in names.chosen(sorted_order(names, naturally=False)):
            yield os.path.join(folder, name), self._pattern.inside(positions, name)

    def files(self, top: str) -> Iterator[FolderFiles]:
        pending = [iter([(top, self._pattern.start)])]
        while pending:
            if (place := next(pending[-1], None)) is None:
                pending.pop()
                continue
            inner = PathPacker()
            yield from self._visit(*place, inner)
            if len(inner):
                pending.append(self._inner(*place, inner))


def walk_folder(folder: str | Path) -> Iterator[FolderFiles]:
    """Yield every file below a folder, but not in hidden folders."""
    return _Walk([]).files(os.fspath(folder))


def walk_glob(pattern: str) -> Iterator[FolderFiles]:
    """Yield the files that a pattern with wildcards matches, and those below the folders that it does."""
    parts = pattern.split("/")
    fixed = next(number for number, part in enumerate(parts) if glob.has_magic(part))
    top = "".join(f"{part}/" for part in parts[:fixed])
    rest = [part for part in parts[fixed:] if part]
    if pattern.endswith("/"):
        rest.append("**")
    return _Walk(rest).files(top) if os.path.isdir(top or ".") else iter(())
