"""A rank's own folder of blocks, and the removal of those that this run or a killed one wrote.

`dlio-kv-KEY/` holds the blocks. Its lock, `dlio-kv-KEY.lock`, lies beside it and outlives a run that is killed.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from dlio._native.blocks import seal_of
from dlio.cluster import Cluster
from dlio.errors import DlioError
from dlio.meters.progress import Progress
from dlio.storage.backend import Backend
from dlio.storage.lock import LockedError
from dlio.storage.processes import process_in
from dlio.threads import ThreadPool

_NOTE = {"holds": "dlio's KV-cache blocks", "version": 1}
_LOCK_NAME = re.compile(r"dlio-kv-([0-9a-f]{16})\.lock")
_BLOCK_NAME = re.compile(r"([0-9a-f]{16})([0-9a-f]{16})\.(bin|tmp)")
_REMOVING_THREADS = 8
_REMOVED_AT_ONCE = 64


class BlockFolder:
    """The folder with this key, or a new one. Nothing is made until `create`."""

    def __init__(self, backend: Backend, key: int | None = None) -> None:
        self.backend = backend
        self.key = int.from_bytes(os.urandom(8)) if key is None else key
        self.path = os.path.join(backend.place, f"dlio-kv-{self.key:016x}")
        self.lock_path = f"{self.path}.lock"
        self._lock = backend.lock(self.lock_path)

    def create(self) -> None:
        self.backend.make_folder(self.backend.place)
        self._lock.hold(json.dumps(_NOTE))
        self.backend.make_folder(self.path)

    def take_over(self) -> bool:
        """Return whether a run that has ended left this folder. If so, it is now this run's to remove."""
        # An empty lock is one that another run is making this very moment.
        with suppress(LockedError, DlioError):  # It is in use, or another user's.
            if self.backend.size(self.lock_path) and _NOTE.items() <= process_in(self._lock.take_over() or b"").items():
                return True
        self._lock.release()
        return False

    def _own_blocks(self) -> Iterator[str]:
        for path in self.backend.paths_below(self.path, lambda inner: os.path.dirname(inner) == self.path):
            name = _BLOCK_NAME.fullmatch(os.path.basename(path))
            if name and seal_of(self.key, int(name[1], 16)) == int(name[2], 16):
                yield path

    def remove(self, cluster: Cluster, tick: Callable[[int], None]) -> None:
        """Remove the blocks, the folders that are then empty, and the lock. `tick` is told how many blocks are gone."""
        blocks = self._own_blocks()
        subfolders = {os.path.join(self.path, f"{number:02x}") for number in range(256)}
        removed = 0

        def remove_some(paths: list[str]) -> None:
            nonlocal removed
            self.backend.delete(paths)
            removed += len(paths)
            progress()

        try:
            with (
                cluster.watchdog.doing(f"removing the blocks in {self.path}") as progress,
                ThreadPool(_REMOVING_THREADS, "remove") as pool,
            ):
                batches = iter(lambda: list(islice(blocks, _REMOVED_AT_ONCE)), [])
                pool.for_each(remove_some, batches, lambda: tick(removed))
                self.backend.remove_empty_folders([*subfolders, self.path])
            self._lock.remove()
        finally:
            self._lock.release()

    def keep(self) -> None:
        """Leave the blocks to the user. Without a lock, no later run removes them."""
        self._lock.remove()


def remove_leftovers(backend: Backend, cluster: Cluster, progress: Progress) -> None:
    """Remove the blocks of runs that were killed."""
    for path in list(backend.paths_below(backend.place, lambda _: False)):
        name = _LOCK_NAME.fullmatch(os.path.basename(path))
        if name and (folder := BlockFolder(backend, int(name[1], 16))).take_over():
            progress.tell(f"Removing the blocks that an earlier run left in {folder.path}.")
            folder.remove(cluster, lambda _: cluster.check())
