"""An upload to a store that takes an object's parts only in order."""

import threading
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any

from dlio.errors import DlioError
from dlio.storage.objects.client import HURRIED_SECONDS
from dlio.storage.objects.upload import RewoundError, Upload, UploadHooks
from dlio.threads import TICK_SECONDS, start_thread


class _PartPipe:
    """Hands parts from a writer to a function that iterates over them, on a thread of its own."""

    def __init__(self, consume: Callable[[Iterator[memoryview]], None], check: Callable[[], None]) -> None:
        self._check = check
        self._parts: SimpleQueue[bytearray | None] = SimpleQueue()
        self._replies: SimpleQueue[BaseException | None] = SimpleQueue()  # None says that a part has been taken.
        self._complete = False
        name = f"{threading.current_thread().name.removeprefix('dlio-')}-part"
        self._thread = start_thread(name, lambda: self._run(consume))

    def _iterate(self) -> Iterator[memoryview]:
        while part := self._parts.get():
            yield memoryview(part)
            if self._complete:
                return
            self._replies.put(None)
        raise InterruptedError("the upload was dropped")

    def _run(self, consume: Callable[[Iterator[memoryview]], None]) -> None:
        try:
            consume(self._iterate())
        except BaseException as error:
            self._replies.put(error)
        else:
            self._replies.put(None if self._complete else DlioError("a store's plug-in did not take all the parts."))

    def send(self, part: bytearray, *, last: bool) -> None:
        """Wait until the function asks for the next part, or after the `last` until it returns."""
        self._complete = last
        self._parts.put(part)
        while True:
            try:
                failure = self._replies.get(timeout=TICK_SECONDS)
            except Empty:
                self._check()
                continue
            if failure:
                raise failure
            return

    def close(self) -> None:
        """Unless the last part has been sent, make the iterator raise, so that the object does not appear."""
        self._parts.put(None)
        self._thread.join(HURRIED_SECONDS)


class SequentialUpload(Upload):
    """Holds at least a part's worth of the last bytes, in which the writer may go back.

    An object of one part takes one request. A larger one is timed as one too, since a store's library takes a part
    long before it has sent it, and does not tell when it has.
    """

    def __init__(
        self,
        path: str,
        part_bytes: int,
        hooks: UploadHooks,
        put: Callable[[memoryview], None],
        upload: Callable[[Iterator[memoryview]], None],
        check: Callable[[], None],
    ) -> None:
        """`put` writes a whole object, and `upload` one in parts. `check` raises once the run has been stopped."""
        super().__init__()
        self.path = path
        self._part_bytes = part_bytes
        self._hooks = hooks
        self._put = put
        self._upload = upload
        self._check = check
        self._pipe: _PartPipe | None = None
        self._began = 0.0  # when the first part was handed over
        self._sent = 0
        self._held = bytearray()  # the bytes after those that have been sent

    def _size(self) -> int:
        return self._sent + len(self._held)

    def _place(self, offset: int) -> int:
        """Return where an offset lies among the held bytes. Those that were never written are zeros, as in a file."""
        if offset < self._sent:
            raise RewoundError(self.path)
        while self._size() < offset:
            self._held += bytes(min(offset - self._size(), self._part_bytes))
            self._send_down_to(2 * self._part_bytes)
        return offset - self._sent

    def _send_down_to(self, most_held: int) -> None:
        while len(self._held) > most_held:
            part = self._held[: self._part_bytes]
            del self._held[: self._part_bytes]
            began = perf_counter()
            if not self._pipe:
                self._pipe = _PartPipe(self._upload, self._check)
                self._began = began
            self._pipe.send(part, last=not self._held)
            self._hooks.sent(began, len(part))
            self._hooks.alive()
            self._sent += len(part)

    def write(self, data: Any) -> int:
        view = memoryview(data)
        for done in range(0, view.nbytes, self._part_bytes):
            piece = view.cast("B")[done : done + self._part_bytes]
            start = self._place(self._position)
            self._held[start : start + len(piece)] = piece
            self._position += len(piece)
            self._send_down_to(2 * self._part_bytes)
        self._hooks.alive()
        return view.nbytes

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        start = self._place(min(self._position, self._size()))
        data = self._held[start : start + len(out)]
        out[: len(data)] = data
        self._position += len(data)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        size = self._position if size is None else size
        if self._pipe and size <= self._sent:  # The last part must still be to come.
            raise RewoundError(self.path)
        del self._held[self._place(size) :]
        return size

    def complete(self) -> None:
        if self._pipe or len(self._held) > self._part_bytes:
            self._send_down_to(0)
            self._hooks.timed(self._began, 0, self._sent)
            return
        began = perf_counter()
        self._put(memoryview(self._held))
        self._hooks.sent(began, len(self._held))
        self._hooks.timed(began, 0, len(self._held))

    def drop(self) -> None:
        self._held = bytearray()
        if self._pipe:
            self._pipe.close()
