"""A lock in an object store, which has none of its own.

The object names its owner, who writes it again every few seconds. One that has no owner, or is stale, may be taken.
"""

import json
import os
import threading
from contextlib import suppress

from dlio.errors import DlioError
from dlio.storage.lock import Lock, LockedError
from dlio.storage.objects.client import ObjectClient
from dlio.storage.processes import has_ended, process_in, this_process
from dlio.threads import TICK_SECONDS, start_thread

_RENEWAL_SECONDS = 10
_STALE_SECONDS = 60


class ObjectLock(Lock):
    """Adds the field `owner` to its note."""

    def __init__(self, client: ObjectClient, path: str) -> None:
        self._client = client
        self._path = path
        self._owner = this_process() | {"run": os.urandom(8).hex()}
        self._note = "{}"
        self._exists = False
        self._renewing: threading.Thread | None = None
        self._released = threading.Event()

    def _content(self, *, owned: bool) -> bytes:
        return json.dumps(json.loads(self._note) | {"owner": self._owner if owned else None}).encode()

    def take_over(self) -> bytes | None:
        note = self._client.get(self._path)
        self._exists = note is not None
        owner = process_in(note or b"").get("owner")
        if isinstance(owner, dict) and not has_ended(owner) and self._client.age_seconds(self._path) < _STALE_SECONDS:
            raise LockedError(f"If it was killed, try again in {_STALE_SECONDS} s.")
        return note

    def hold(self, note: str) -> None:
        self._note = note
        if self._exists:
            self._client.put(self._path, self._content(owned=True))
        elif not self._client.create(self._path, self._content(owned=True)):
            raise LockedError
        self._exists = True
        self._renewing = self._renewing or start_thread("lock", self._renew)

    def _renew(self) -> None:
        while not self._released.wait(_RENEWAL_SECONDS):
            with suppress(DlioError):  # The writers will meet the same fault, and report it.
                self._client.put(self._path, self._content(owned=True))

    def _stop_renewing(self) -> bool:
        """Return whether the lock was held."""
        thread = self._renewing
        self._renewing = None
        self._released.set()
        if thread:
            thread.join(TICK_SECONDS)
        while thread and thread.is_alive():
            self._client.interrupt()
            thread.join(TICK_SECONDS)
        self._released.clear()
        return thread is not None

    def release(self) -> None:
        if self._stop_renewing():
            with suppress(DlioError), self._client.hurried():  # If this fails, the lock goes stale.
                self._client.put(self._path, self._content(owned=False))

    def remove(self) -> None:
        self._stop_renewing()
        self._exists = False
        self._client.delete([self._path])
