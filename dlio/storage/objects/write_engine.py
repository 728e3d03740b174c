"""The engine that writes to an object store. A request is one PUT: of a small object, or of a part of a large one."""

import os
import tempfile
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from dlio.errors import failed
from dlio.storage.engines.writing import Target, WriteEngine, Wrote
from dlio.storage.file_system.sink import FileSink
from dlio.storage.file_system.write_engine import FileWriteEngine
from dlio.storage.objects.client import ObjectClient
from dlio.storage.objects.upload import PART_BYTES, RewoundError, UploadHooks
from dlio.storage.options import WriteOptions
from dlio.storage.sink import Sink

if TYPE_CHECKING:
    from dlio.meters.trace import Trace

_SMALL_OBJECT_THREADS = 16  # Each spends most of its time waiting for an answer.
_COPY_BYTES = 1 << 20


def part_bytes(client: ObjectClient, transfer_size: int | None, size: int) -> int:
    """Return the size of the parts of an object of about `size` bytes, with room for it to be a quarter larger."""
    stated = min(filter(None, (client.options.part_bytes, transfer_size)), default=PART_BYTES)
    return max(stated, -(-size * 5 // 4 // client.most_parts))


class ObjectWriteEngine(WriteEngine):
    """An object has one writer, and is durable from the moment that it appears. A request's time includes retries."""

    def __init__(self, client: ObjectClient, options: WriteOptions, trace: "Trace | None") -> None:
        super().__init__(options, trace)
        self._client = client
        self._spools = False  # Once one file's writer has gone back too far, the others' will.
        client.connect()

    @property
    def retries(self) -> int:
        return self._client.retries

    def threads_for(self, file_bytes: int, threads: int) -> int:
        return max(threads, _SMALL_OBJECT_THREADS) if file_bytes <= PART_BYTES // 4 else threads

    def _upload(self, target: Target, size: int, fill: Callable[[Sink], None], wrote: Wrote) -> int:
        unreported: deque[int] = deque()  # the sizes of parts that any thread has sent

        def alive() -> None:
            self.check()
            wrote(sum(unreported.popleft() for _ in range(len(unreported))))

        def sent(began: float, length: int) -> None:
            self.pace(began, perf_counter(), length)
            unreported.append(length)

        def timed(began: float, offset: int, length: int) -> None:
            self.count_paced_write(target, began, perf_counter(), offset, length)

        hooks = UploadHooks(alive, sent, timed)
        upload = self._client.upload(target.path, part_bytes(self._client, self.options.transfer_size, size), hooks)
        try:
            fill(upload)
            size = upload.seek(0, os.SEEK_END)
            upload.complete()
        finally:
            upload.drop()
        wrote(sum(unreported))
        return size

    def _spooled(self, target: Target, fill: Callable[[Sink], None], wrote: Wrote) -> int:
        """Put the object together in a temporary file, which has no name once it is open, and upload that."""

        def progress(_length: int) -> None:
            self.check()
            wrote(0)

        def copy(upload: Sink) -> None:
            block = np.empty(_COPY_BYTES, np.uint8)
            spool.seek(0)
            while length := spool.readinto(block):
                upload.write(block[:length])

        uncounted = FileWriteEngine(WriteOptions(), None)
        try:
            with tempfile.TemporaryDirectory(prefix="dlio-") as folder:
                local = Target.of(os.path.join(folder, os.path.basename(target.path)))
                spool = FileSink(uncounted, local, 0, progress, existing=False)
        except OSError as error:
            raise failed("create", f"a temporary file for {target.path}", error) from None
        with spool:
            fill(spool)
            return self._upload(target, spool.finish(), copy, wrote)

    def write_file(
        self, target: Target, size: int, fill: Callable[[Sink], None], wrote: Wrote, *, goes_back: bool = False
    ) -> int:
        will_rewind = goes_back and size > 2 * part_bytes(self._client, self.options.transfer_size, size)
        if not self._spools and not will_rewind:
            try:
                return self._upload(target, size, fill, wrote)
            except RewoundError:
                self._spools = True
        return self._spooled(target, fill, wrote)

    def stop(self) -> None:
        super().stop()
        self._client.stop()

    def close(self) -> None:
        self._client.close()
