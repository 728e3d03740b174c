"""Publishes folders in an object store, which cannot rename. A folder is whole once its record is there.

Until then a marker beside it names its objects, so that the next run can tell a killed run's from anyone else's.
"""

from contextlib import suppress

import numpy as np

from dlio.cluster import Cluster
from dlio.errors import DlioError
from dlio.meters.progress import log
from dlio.storage.objects.client import ObjectClient
from dlio.storage.publisher import PARTIAL, Contents, FileVersion, FolderRules, Listing, Publisher
from dlio.threads import start_thread

_CLEARING_SECONDS = 2  # The wait to tidy up after a failure, which may be that the store does not answer.


class MarkingPublisher(Publisher):
    """Rank 0 leads. An earlier folder of the same name is removed when its successor begins."""

    renames = False

    def __init__(self, client: ObjectClient, place: str, rules: FolderRules) -> None:
        super().__init__(place, rules)
        self._client = client
        self._begun: Contents | None = None
        self._alone = True

    @property
    def retries(self) -> int:
        return self._client.retries

    def _marker(self, name: str) -> str:
        return self.path(f".{name}{PARTIAL}")

    def _starting_with(self, start: str) -> list[str]:
        return [entry.path.removeprefix(self.path("")) for entry in self._client.starting_with(self.path(start))]

    def _head(self, path: str, length: int) -> bytes:
        head = np.empty(length, np.uint8)
        self._client.read_into(path, 0, head)
        return head.tobytes()

    def names(self) -> list[str]:
        folders = {path.partition("/")[0] for path in self._starting_with(self.rules.prefix)}
        return sorted(filter(self.rules.names.fullmatch, folders))

    def listing(self, name: str) -> Listing:
        folder = self.path(name, "")
        entries = self._client.entries(folder)
        return {entry.path.removeprefix(folder): FileVersion(entry.size, entry.tag) for entry in entries}

    def _marked(self, name: str) -> Contents | None:
        marker = self._client.get(self._marker(name))
        return None if marker is None else self.rules.decode(marker, self._marker(name))

    def _own_files(self, marked: Contents, listing: Listing) -> list[str]:
        return [file for file, version in listing.items() if self.is_ours(marked, marked.name, file, version.size)]

    def is_leftover(self, name: str, listing: Listing) -> bool:
        marked = None if self.rules.record in listing else self._marked(name)
        return marked is not None and len(self._own_files(marked, listing)) == len(listing)

    def _clear(self, marked: Contents, *, unmark: bool = True) -> None:
        name = marked.name
        listing = self.listing(name)
        if self.rules.record not in listing:
            self._client.delete([self.path(name, file) for file in self._own_files(marked, listing)])
            self._client.abandon([self.path(name, file) for file in marked.files])
        if unmark:
            self._client.delete([self._marker(name)])

    def claim(self, cluster: Cluster) -> None:
        self.leader = cluster.rank == 0
        self._alone = cluster.size == 1
        for path in self._starting_with(f".{self.rules.prefix}") if self.leader else ():
            name = path[1:].removesuffix(PARTIAL)
            if path.endswith(PARTIAL) and self.rules.names.fullmatch(name) and (marked := self._marked(name)):
                log.info("Clearing %s, which an earlier run left unfinished.", self.path(name))
                self._clear(marked)

    def begin(self, contents: Contents, earlier: Contents | None) -> None:
        if earlier:
            self.remove(earlier)
        self._client.put(self._marker(contents.name), contents.encode())
        self._begun = contents

    def commit(self, contents: Contents) -> None:
        if gone := sorted(contents.files.keys() - self.listing(contents.name).keys()):
            raise DlioError(
                f"{self.path(contents.name, gone[0])} has gone since it was written. "
                f"If another run uses this {self.rules.key}, give each its own."
            )
        self._client.put(self.path(contents.name, self.rules.record), contents.encode())
        self._begun = None
        self._client.delete([self._marker(contents.name)])

    def remove(self, contents: Contents) -> None:
        self._client.put(self._marker(contents.name), contents.encode())
        self._client.delete([self.path(contents.name, self.rules.record)])
        self._client.delete([self.path(contents.name, file) for file in contents.files])
        self._client.delete([self._marker(contents.name)])

    def close(self) -> None:
        begun = self._begun
        self._begun = None

        def clear() -> None:
            assert begun
            # The marker stays for the next run if this fails, or if other ranks may still be writing.
            with suppress(DlioError):
                self._clear(begun, unmark=self._alone)

        thread = start_thread("clear", clear) if begun else None
        if thread:
            thread.join(_CLEARING_SECONDS)
        self._client.close()
        if thread:
            thread.join(_CLEARING_SECONDS / 4)
