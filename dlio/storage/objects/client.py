"""The few kinds of request from which the backend for object stores is built."""

import random
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from dlio._native.columns import Bytes
from dlio.errors import DlioError
from dlio.storage.entries import Entry, SmallFile
from dlio.storage.objects.upload import Upload, UploadHooks
from dlio.workload.keys.storage import CheckpointStoreKeys, StorageKeys

T = TypeVar("T")

# Is told an object's whole size, its tag and when it was written, as far as an answer gives them. It may raise.
Check = Callable[[int | None, str, float], None]

HURRIED_SECONDS = 3  # The wait for an answer, in tidying up after a failure.
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10
_SETTLING_SECONDS = 1  # Within this, the write of a rival that saw no object either has arrived.


class AttemptError(Exception):
    """One attempt at a request failed. Its words may hold secrets, so only what `explain` returns is shown."""

    status = 0  # HTTP's, or 0 where no whole answer came
    transient = False  # whether another attempt may succeed
    missing = False  # whether there is no such object
    denied = False  # whether the keys are good, and may not do this


class RefusedError(DlioError):
    """A request failed for good."""

    def __init__(self, message: str, status: int = 0, missing: bool = False, denied: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.missing = missing
        self.denied = denied


class ObjectClient(ABC):
    """Makes requests to the bucket that holds `place`, for any number of threads. Making one sends no request.

    A request that fails for a transient reason is counted and made again, up to a bound.
    """

    unused_options: tuple[str, ...] = ()  # the keys of `storage.storage_options` that this client does not heed
    least_part_bytes = 5 << 20
    most_parts = 10_000

    def __init__(self, place: str, keys: StorageKeys, *, checkpoints: bool) -> None:
        self.scheme, _, self.bucket = place.split("/")[:3]
        self.scheme = self.scheme.removesuffix(":")
        self.root = f"{self.scheme}://{self.bucket}/"
        self.options = keys.options(checkpoints=checkpoints)
        own_options = checkpoints and keys.checkpoint_options != CheckpointStoreKeys()
        self.section = "storage.checkpoint_options" if own_options else "storage.storage_options"
        self.stall_seconds = keys.stall_timeout
        self.most_attempts = self.options.s3_max_attempts or 5
        self.parts_in_flight = self.options.parts_in_flight or 4
        self._retries = 0
        self.stopped = threading.Event()
        self._lock = threading.Lock()

    @property
    def retries(self) -> int:
        """The requests that failed and were made again."""
        return self._retries

    def key(self, path: str) -> str:
        """Return an object's name within the bucket."""
        assert f"{path}/".startswith(self.root)
        return path[len(self.root) :]

    @abstractmethod
    def explain(self, error: AttemptError, action: str, attempts: int) -> str:
        """Return the cause of a failure and its remedy, with no secret in them."""

    def retrying(self, action: str, path: str, attempt: Callable[[], T], stopped: threading.Event | None = None) -> T:
        """Return what `attempt` returns, or raise "cannot ACTION PATH". No attempt follows once `stopped` is set."""
        made = 0
        while True:
            try:
                return attempt()
            except AttemptError as error:
                failure = error
                made += 1
            if not failure.transient or made == self.most_attempts:
                message = f"cannot {action} {path}: {self.explain(failure, action, made)}"
                raise RefusedError(message, failure.status, failure.missing, failure.denied)
            pause = min(_FIRST_PAUSE_SECONDS * 2 ** (made - 1), _LONGEST_PAUSE_SECONDS)
            if (stopped or self.stopped).wait(pause * random.uniform(0.5, 1)):  # The jitter keeps ranks apart.
                raise DlioError(f"cannot {action} {path}: the run was stopped.")
            with self._lock:
                self._retries += 1

    def unless_absent(self, action: str, path: str, attempt: Callable[[], T], *, optional: bool) -> T | None:
        """As `retrying`, but return None if there is no such object. `optional` is as for `entry`."""
        try:
            return self.retrying(action, path, attempt)
        except RefusedError as error:
            if error.missing or (optional and error.denied):
                return None
            raise

    @abstractmethod
    def endpoint(self) -> str | None:
        """Return the URL of the server. This needs no credentials."""

    @abstractmethod
    def connect(self) -> None:
        """Load libraries and find credentials now, so that the first request on the clock does not have to."""

    @abstractmethod
    def entry(self, path: str, *, optional: bool = False) -> Entry | None:
        """Describe an object, or return None if there is none.

        Some stores do not tell keys that may not list a bucket what it lacks. Such a refusal counts as absence
        for an `optional` object, which is one that a dataset can do without.
        """

    @abstractmethod
    def age_seconds(self, path: str) -> float:
        """Return how long ago an object was written, by the server's clock if that is known."""

    @abstractmethod
    def starting_with(self, start: str) -> Iterator[Entry]:
        """Yield the objects whose paths begin with `start`, but for the empty ones that stand for folders."""

    def entries(self, folder: str) -> Iterator[Entry]:
        """Yield the objects below a folder, at any depth."""
        return self.starting_with(folder.rstrip("/") + "/")

    @abstractmethod
    def read_whole(self, path: str, *, optional: bool = False) -> SmallFile | None:
        """Return a small object, or None if there is none. `optional` is as for `entry`."""

    def get(self, path: str) -> bytes | None:
        found = self.read_whole(path)
        return found.data if found else None

    @abstractmethod
    def read_into(
        self, path: str, offset: int, out: Bytes, progress: Callable[[], None] = ..., check: Check | None = None
    ) -> None:
        """Fill `out` with one ranged request. `progress` is called as a long body arrives, and may raise."""

    @abstractmethod
    def put(self, path: str, data: bytes) -> None:
        """Write a small object."""

    def create(self, path: str, data: bytes) -> bool:
        """Write a small object unless there is one, and return whether this call made it.

        This is for a store that has no conditional write. Of several rivals, the last to write wins.
        """
        if self.entry(path):
            return False
        self.put(path, data)
        self.stopped.wait(_SETTLING_SECONDS)
        return self.get(path) == data

    @abstractmethod
    def upload(self, path: str, part_bytes: int, hooks: UploadHooks) -> Upload:
        """Begin an object of any size."""

    @abstractmethod
    def delete(self, paths: Iterable[str]) -> None:
        """Remove those of `paths` that are there."""

    def abandon(self, paths: Iterable[str]) -> None:
        """Drop the parts that a killed process sent for `paths`, if the store lets us find them."""
        return

    def hurried(self) -> AbstractContextManager[None]:
        """Wait little for the server, to tidy up after a failure. No other thread may be making requests."""
        return nullcontext()

    def interrupt(self) -> None:
        """Break the requests that are under way, as far as that can be done. Any thread may call this."""
        return

    def stop(self) -> None:
        """The same, and make no further attempt at any."""
        self.stopped.set()
        self.interrupt()

    def close(self) -> None:
        self.stop()
