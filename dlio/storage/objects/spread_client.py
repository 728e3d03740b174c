"""A client of one bucket that several servers give access to, as the nodes of a scale-out store do."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count

from dlio._native.columns import Bytes
from dlio.errors import UsageError
from dlio.storage.entries import Entry, SmallFile
from dlio.storage.objects.client import AttemptError, Check, ObjectClient
from dlio.storage.objects.upload import Upload, UploadHooks
from dlio.workload.keys.storage import StorageKeys

# Each epoch has a new client, and all take their turns from here. Ranks begin at different servers.
# Each kind of request has its own turns, or a cache that removes a block for each one written would use every second.
_reads = count(os.getpid())
_uploads = count(os.getpid())
_removals = count(os.getpid())


class SpreadClient(ObjectClient):
    """Gives each read, each removal, and each upload with all its parts to the next server in turn.

    Listings and small files such as locks go to the first server, so that they follow each other in order.
    A server that fails is not passed over, since the figures would then be those of fewer servers.
    """

    def __init__(self, kind: type[ObjectClient], place: str, keys: StorageKeys, *, checkpoints: bool) -> None:
        self._clients: Sequence[ObjectClient] = [
            kind(place, keys.with_endpoint(url, checkpoints=checkpoints), checkpoints=checkpoints)
            for url in keys.options(checkpoints=checkpoints).endpoints
        ]
        self._first = self._clients[0]
        self._has_compared = False
        super().__init__(place, keys, checkpoints=checkpoints)
        self.unused_options = self._first.unused_options
        self.least_part_bytes = self._first.least_part_bytes
        self.most_parts = self._first.most_parts

    def _next(self, turns: Iterator[int]) -> ObjectClient:
        return self._clients[next(turns) % len(self._clients)]

    def _check_shared(self, path: str) -> None:
        """Refuse, as the first small file is written, servers over which a dataset or a checkpoint would scatter."""
        if self._has_compared:
            return
        self._has_compared = True
        for client in self._clients[1:]:
            if not client.entry(path):
                self._first.delete([path])
                raise UsageError(
                    f"{client.endpoint()} does not show {path}, which was written through {self.endpoint()}. "
                    f"All servers of {self.section}.endpoint_url must belong to one store."
                )

    @property
    def retries(self) -> int:
        return sum(client.retries for client in self._clients)

    def explain(self, error: AttemptError, action: str, attempts: int) -> str:
        return self._first.explain(error, action, attempts)

    def endpoint(self) -> str | None:
        return self._first.endpoint()

    def connect(self) -> None:
        for client in self._clients:
            client.connect()

    def read_into(
        self,
        path: str,
        offset: int,
        out: Bytes,
        progress: Callable[[], None] = lambda: None,
        check: Check | None = None,
    ) -> None:
        self._next(_reads).read_into(path, offset, out, progress, check)

    def upload(self, path: str, part_bytes: int, hooks: UploadHooks) -> Upload:
        return self._next(_uploads).upload(path, part_bytes, hooks)

    def entry(self, path: str, *, optional: bool = False) -> Entry | None:
        return self._first.entry(path, optional=optional)

    def age_seconds(self, path: str) -> float:
        return self._first.age_seconds(path)

    def starting_with(self, start: str) -> Iterator[Entry]:
        return self._first.starting_with(start)

    def entries(self, folder: str) -> Iterator[Entry]:
        return self._first.entries(folder)

    def read_whole(self, path: str, *, optional: bool = False) -> SmallFile | None:
        return self._first.read_whole(path, optional=optional)

    def put(self, path: str, data: bytes) -> None:
        self._first.put(path, data)

    def create(self, path: str, data: bytes) -> bool:
        if is_made := self._first.create(path, data):
            self._check_shared(path)
        return is_made

    def delete(self, paths: Iterable[str]) -> None:
        self._next(_removals).delete(paths)

    def abandon(self, paths: Iterable[str]) -> None:
        self._first.abandon(paths)

    @contextmanager
    def hurried(self) -> Iterator[None]:
        with ExitStack() as stack:
            for client in self._clients:
                stack.enter_context(client.hurried())
            yield

    def interrupt(self) -> None:
        for client in self._clients:
            client.interrupt()

    def stop(self) -> None:
        self.stopped.set()
        for client in self._clients:
            client.stop()

    def close(self) -> None:
        self.stopped.set()
        for client in self._clients:
            client.close()
