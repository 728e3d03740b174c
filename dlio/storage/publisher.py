"""Folders that appear whole or not at all, though many ranks write their files. A checkpoint is such a folder."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from dlio.cluster import Cluster
from dlio.errors import DlioError

PARTIAL = ".dlio-partial"  # The name of an unfinished folder, or of its marker, ends with this.
HEAD_BYTES = 512  # So much of a file tells whether it is one of ours.


class Contents(Protocol):
    """What a folder holds. It is stored in the folder's record."""

    @property
    def name(self) -> str: ...

    @property
    def files(self) -> Mapping[str, int]: ...

    @property
    def needs_record(self) -> bool:
        """False if the files alone say what they are. A folder that is renamed into place then gets no record."""

    def encode(self) -> bytes: ...

    def begins_as_written(self, file: str, head: bytes) -> bool:
        """Return whether a file that has this name and these first bytes is ours, and no one else's."""


@dataclass(frozen=True)
class FolderRules:
    """How the folders of one kind are named and described."""

    what: str  # as messages call them, such as `checkpoints`
    key: str  # that sets their place
    prefix: str  # of every name
    names: re.Pattern[str]
    record: str  # the name of the small file that holds a folder's `Contents`
    decode: Callable[[bytes, str], Contents]  # takes a record's bytes and its path
    durable: bool  # whether to flush the record and the folders' names


class FileVersion(NamedTuple):
    """A file as it was when its folder was listed."""

    size: int  # It is -1 for what is not a plain file.
    tag: str  # It changes when the file is written.


Listing = dict[str, FileVersion]


class Publisher(ABC):
    """Adds and removes the folders of one place, each as a whole.

    Of the ranks that see the same place, one is its `leader`, and only that one does so.
    """

    renames: bool  # Whether a folder is renamed into place. If not, an earlier one of its name goes when it begins.

    def __init__(self, place: str, rules: FolderRules) -> None:
        self.place = place.rstrip("/") or "/"
        self.rules = rules
        self.leader = False
        self.shared = True  # whether all ranks see the same place
        self._progress: Callable[[], None] = lambda: None

    @property
    def retries(self) -> int:
        """The requests that failed and were made again."""
        return 0

    @contextmanager
    def watched(self, cluster: Cluster, what: str) -> Iterator[None]:
        """Have the watchdog time each file's part of some work, since a folder may have thousands."""
        with cluster.watchdog.doing(what) as self._progress:
            yield

    def path(self, *names: str) -> str:
        return "/".join((self.place, *names))

    def in_the_way(self, *names: str) -> DlioError:
        return DlioError(f"{self.path(*names)} is in the way: dlio did not write it. Choose another {self.rules.key}.")

    def is_ours(self, contents: Contents, name: str, file: str, size: int) -> bool:
        """Return whether a file in the folder `name` is one that `contents` stands for."""
        if size < 0 or file not in contents.files:
            return False
        head = self._head(self.path(name, file), min(size, HEAD_BYTES))
        self._progress()
        return contents.begins_as_written(file, head)

    def intruder(self, name: str, known: Listing) -> str | None:
        """Return a file of a folder that is not as it was when it was `known`."""
        return next((file for file, now in sorted(self.listing(name).items()) if known.get(file) != now), None)

    @abstractmethod
    def _head(self, path: str, length: int) -> bytes:
        """Return the first bytes of a file."""

    @abstractmethod
    def names(self) -> list[str]:
        """Return all folders whose names fit the rules, whoever wrote them."""

    @abstractmethod
    def listing(self, name: str) -> Listing:
        """Return what a folder holds."""

    def modified_at(self, name: str) -> float | None:
        """Return when a folder that has no record became whole, or None if only a record can say that it is."""
        return None

    def is_leftover(self, name: str, listing: Listing) -> bool:
        """Return whether a folder holds only what a killed run left, which `claim` will remove."""
        return False

    def leftover_bytes(self) -> int:
        """Return the space that `claim` will free, for a check of the free space."""
        return 0

    @abstractmethod
    def claim(self, cluster: Cluster) -> None:
        """Choose the leaders, and clear what a killed run left. Every rank calls this before any writes."""

    def probe(self) -> str | None:
        """Return a file that `claim` has made in the place, on which a way of opening can be tried."""
        return None

    @abstractmethod
    def begin(self, contents: Contents, earlier: Contents | None) -> None:
        """Make room for a folder's files, which replace the `earlier` ones of that name."""

    def staged(self, name: str, file: str) -> str:
        """Return where to write a file of a folder that has begun."""
        return self.path(name, file)

    def has_begun(self, name: str) -> bool:
        """Return False if a folder's files have nowhere to go, which means that its leader has failed."""
        return True

    @abstractmethod
    def commit(self, contents: Contents) -> None:
        """Make a folder visible, once every rank has written its files."""

    @abstractmethod
    def remove(self, contents: Contents) -> None:
        """Remove a folder, which stops being visible before any of its files goes."""

    def sweep(self) -> None:
        """Remove the earlier folders that `commit` has put aside."""
        return

    @abstractmethod
    def close(self) -> None:
        """Let go of everything, and remove a folder that is not whole."""
