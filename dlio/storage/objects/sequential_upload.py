"""An upload to a store that takes an object's parts only in order."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from time import perf_counter
from typing import Any

from dlio.errors import DlioError, gist
from dlio.storage.objects.upload import RewoundError, Upload, UploadHooks


class SequentialUpload(Upload):
    """Holds the last two parts, in which the writer may go back. An object of one part takes one request."""

    def __init__(
        self,
        path: str,
        part_bytes: int,
        hooks: UploadHooks,
        put: Callable[[memoryview], None],
        begin: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        """`put` writes a whole object. `begin` gives what takes the parts, as `dlio.plugins.Backend.upload` does."""
        super().__init__()
        self.path = path
        self._part_bytes = part_bytes
        self._hooks = hooks
        self._put = put
        self._begin = begin
        self._stack = ExitStack()
        self._parts: Any = None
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

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DlioError(f"cannot write {self.path}: {gist(error)}.") from None

    def _send_down_to(self, most_held: int) -> None:
        while len(self._held) > most_held:
            part = self._held[: self._part_bytes]
            del self._held[: self._part_bytes]
            began = perf_counter()
            with self._explained():
                if self._parts is None:
                    self._parts = self._stack.enter_context(self._begin())
                self._parts.write(memoryview(part))
                if not self._held:  # A store may send parts in the background. The last one's time includes the wait.
                    self._stack.close()
            self._hooks.sent(began, self._sent, len(part))
            self._hooks.wrote(0)
            self._sent += len(part)

    def write(self, data: Any) -> int:
        view = memoryview(data)
        start = self._place(self._position)
        self._held[start : start + view.nbytes] = view
        self._position += view.nbytes
        self._send_down_to(2 * self._part_bytes)
        self._hooks.wrote(view.nbytes)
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
        del self._held[self._place(size) :]
        return size

    def complete(self) -> None:
        if self._parts is None and len(self._held) <= self._part_bytes:
            began = perf_counter()
            self._put(memoryview(self._held))
            self._hooks.sent(began, 0, len(self._held))
        elif self._held:
            self._send_down_to(0)
        else:
            with self._explained():
                self._stack.close()

    def drop(self) -> None:
        self._held = bytearray()
        dropped = DlioError(f"the upload of {self.path} was dropped.")
        with suppress(DlioError, OSError):  # The failure that led here is the one to raise.
            self._stack.__exit__(DlioError, dropped, None)
