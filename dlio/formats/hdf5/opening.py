"""Opens an HDF5 file and those that it links to.

HDF5 is never left to follow a link to another file. Given a file object it would look in that same object, and for a
missing source of a virtual dataset it gives the fill value and no error.
"""

import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import h5py
from h5py._objects import phil

from dlio.errors import DlioError, damaged
from dlio.storage.metered_file import MeteredFile

_MOST_OPEN = 16  # An open file takes about half a megabyte.
_MOST_LINKS = 16  # on the way to one object, as in HDF5


class Address(NamedTuple):
    """A file's path, and the name of an object in it."""

    path: str
    name: str


def _places(parent: str, name: str) -> list[str]:
    """Return where to look for a file that `parent` names, in HDF5's order. An object is sought only in its bucket."""
    folder = os.path.dirname(parent)
    beside = os.path.basename(name) if os.path.isabs(name) else name
    if "://" in parent:
        scheme, _, bucket, *keys = folder.split("/")
        return [f"{scheme}//{bucket}{posixpath.normpath(posixpath.join('/', *keys, beside))}"]
    return [name, os.path.join(folder, beside)] if os.path.isabs(name) else [os.path.join(folder, name), name]


def _check_closed(file: Any, source: MeteredFile) -> None:
    """Refuse a file that is open for writing. HDF5 checks this when it opens a path, but not a file object."""
    version, _, _, flags = source.read_at(file.userblock_size + 8, 4).tolist()
    if version >= 3 and flags & 0b101:
        raise DlioError(
            f"{source.path} is open for writing, or its writer left it so. Close it, or run `h5clear -s` on it."
        )


class OpenFiles:
    """The files that one file leads to. An h5py object lasts only until a few more files have been opened."""

    def __init__(self, first: MeteredFile, other: Callable[[str], MeteredFile | None], *, indexed: bool) -> None:
        self.sources = {first.path: first}
        self.latest = first  # the file that an error of HDF5's is about
        self._other = other
        self._indexed = indexed
        self._open: dict[str, Any] = {}  # the least recently used first

    def _find(self, path: str) -> bool:
        if path not in self.sources and (source := self._other(path)) is not None:
            self.sources[path] = source
        return path in self.sources

    def root(self, path: str) -> Any:
        """Return the h5py file at `path`."""
        self._find(path)
        self.latest = self.sources[path]
        if path in self._open:
            self._open[path] = self._open.pop(path)
            return self._open[path]
        if len(self._open) == _MOST_OPEN:
            self._open.pop(next(iter(self._open))).close()
        self._open[path] = h5py.File(self.latest, "r")
        if not self._indexed:
            _check_closed(self._open[path], self.latest)
        return self._open[path]

    def __getitem__(self, address: Address) -> Any:
        return self.root(address.path)[address.name]

    def linked(self, parent: str, name: str) -> str:
        """Return the path of the file that `parent` calls `name`."""
        places = [parent] if name == "." else _places(parent, name)
        for path in places:
            if self._find(path):
                return path
        raise DlioError(f"{places[0]} is missing, and holds data of {parent}. Restore it.")

    def resolved(self, address: Address) -> Address | None:
        """Return the address with no soft or external link in it, or None if there is no such object."""
        path = address.path
        name = "/"
        steps = address.name.split("/")
        links = 0
        while steps:
            step = steps.pop(0)
            if step in ("", "."):
                continue
            group = self[Address(path, name)]
            link = group.get(step, getlink=True) if isinstance(group, h5py.Group) else None
            if link is None:
                return None
            if isinstance(link, h5py.HardLink):
                name = posixpath.join(name, step)
                continue
            links += 1
            if links > _MOST_LINKS:
                raise DlioError(f"the links from {address.name} in {address.path} go round in a circle.")
            if isinstance(link, h5py.ExternalLink):
                path = self.linked(path, link.filename)
            if isinstance(link, h5py.ExternalLink) or link.path.startswith("/"):
                name = "/"
            steps = link.path.split("/") + steps
        return Address(path, name)

    def target(self, parent: str, file_name: str, name: str) -> Address:
        """Return the address of what an external link or a virtual dataset in `parent` points to."""
        path = self.linked(parent, file_name)
        found = self.resolved(Address(path, name))
        if found is None:
            raise DlioError(f"{path} has no {name}, which holds data of {parent}. Restore the file.")
        return found

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


@contextmanager
def opened(source: MeteredFile, indexed: Callable[[str], MeteredFile] | None = None) -> Iterator[OpenFiles]:
    """Open a file, and report HDF5's errors as damage. Once the files are indexed, `indexed` opens the linked ones."""
    files = OpenFiles(source, indexed or source.other, indexed=bool(indexed))
    try:
        with phil:  # h5py's global lock, which not all of its low-level calls take themselves
            try:
                yield files
            finally:
                files.close()
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError, MemoryError) as error:
        latest = files.latest
        offset = latest.size if "truncated file" in str(error) else min(latest.tell(), latest.size)
        raise damaged(latest.path, offset, f"HDF5 says: {error}") from None
