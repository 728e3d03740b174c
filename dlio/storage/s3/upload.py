"""One object being written to S3. botocore makes the requests, and this decides when each part is sent.

The uploaders of s3transfer and obstore take a stream in order, but the writers of several formats go back to their
headers, so their files would have to pass through a temporary file. CPU time for 16 MiB on loopback: 7 ms for a part
that is sent from here, 12 ms more for a temporary file, and 45 ms with s3transfer.
"""

import logging
import threading
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from dlio._native.columns import Bytes
from dlio.errors import DlioError
from dlio.storage.objects.client import HURRIED_SECONDS
from dlio.storage.objects.upload import RewoundError, Upload, UploadHooks
from dlio.storage.s3 import api
from dlio.storage.s3.connections import Connections
from dlio.storage.s3.faults import FaultError
from dlio.threads import TICK_SECONDS, ThreadPool

if TYPE_CHECKING:
    from dlio.storage.s3.client import S3Client

_OPEN_PARTS = 3  # the first, and the two that were begun last


class _Part:
    """The buffer of one part, of which the first `filled` bytes are set."""

    def __init__(self, data: Bytes) -> None:
        self.data = data
        self.filled = 0

    def through(self, end: int) -> Bytes:
        """Return the bytes before `end`. Those that were never written are zeros, as in a file."""
        self.data[self.filled : end] = 0
        self.filled = max(self.filled, end)
        return self.data[:end]


class MultipartUpload(Upload):
    """Sends parts, several at once, as the writer leaves them behind. An object of one part takes one request.

    The first part and the last two are held back, since that is where formats go back to write their headers.
    """

    def __init__(self, bucket: "S3Client", path: str, part_bytes: int, hooks: UploadHooks) -> None:
        super().__init__()
        self.path = path
        self._hooks = hooks
        self._bucket = bucket
        self._key = bucket.key(path)
        self._length = 0
        self._part_bytes = part_bytes
        self._most_in_flight = bucket.parts_in_flight
        self._open: dict[int, _Part] = {}
        self._tags: dict[int, str] = {}  # of every part that has left, and empty until it has arrived
        self._in_flight: set[Future[Bytes]] = set()
        self._spare: list[Bytes] = []
        self._id: str | None = None
        self._sending: tuple[ThreadPool, Connections] | None = None
        self._stopped = threading.Event()

    def _size(self) -> int:
        return self._length

    def _part(self, number: int) -> _Part:
        if number not in self._open:
            if number in self._tags:
                raise RewoundError(self.path)
            if number >= self._bucket.most_parts:
                raise DlioError(
                    f"cannot write {self.path}: it has over {self._bucket.most_parts:,} parts. "
                    "Raise storage.storage_options.part_bytes."
                )
            if len(self._open) >= _OPEN_PARTS:
                self._send(next(filter(None, self._open)), self._part_bytes)
            self._open[number] = _Part(self._spare.pop() if self._spare else np.empty(self._part_bytes, np.uint8))
        return self._open[number]

    def write(self, data: Any) -> int:
        view = memoryview(data)
        left = np.frombuffer(view.cast("B") if view.nbytes else b"", np.uint8)
        while len(left):
            number, start = divmod(self._position, self._part_bytes)
            part = self._part(number)
            piece = left[: self._part_bytes - start]
            part.through(start)
            part.data[start : start + len(piece)] = piece
            part.filled = max(part.filled, start + len(piece))
            left = left[len(piece) :]
            self._position += len(piece)
            self._length = max(self._length, self._position)
        self._hooks.alive()
        return view.nbytes

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)[: max(0, self._length - self._position)]
        done = 0
        while done < len(out):
            number, start = divmod(self._position, self._part_bytes)
            piece = self._part(number).through(min(start + len(out) - done, self._part_bytes))[start:]
            out[done : done + len(piece)] = piece
            done += len(piece)
            self._position += len(piece)
        return done

    def truncate(self, size: int | None = None) -> int:
        size = self._position if size is None else size
        if any((number + 1) * self._part_bytes > size for number in self._tags):
            raise RewoundError(self.path)
        for number, part in self._open.items():
            part.filled = max(0, min(part.filled, size - number * self._part_bytes))
        self._length = size
        return size

    def _begin(self) -> None:
        bucket = self._bucket
        attempts = 0

        def attempt() -> str:
            nonlocal attempts
            attempts += 1
            if attempts > 1:  # an attempt whose answer was lost may have begun one
                with suppress(DlioError):
                    bucket.abandon([self.path])
            return str(bucket.call("create_multipart_upload", Key=self._key)["UploadId"])

        self._id = bucket.retrying("write", self.path, attempt)
        self._sending = (
            ThreadPool(self._most_in_flight, f"{threading.current_thread().name.removeprefix('dlio-')}-part"),
            Connections(bucket.access, bucket.stall_seconds),
        )

    def _put_part(self, connections: Connections, number: int, part: _Part, length: int) -> Bytes:
        which = {"Key": self._key, "UploadId": self._id, "PartNumber": number + 1}
        request = partial(api.call, connections, "upload_part", Body=part.through(length).data, **which)
        began = perf_counter()
        self._tags[number] = self._bucket.retrying("write", self.path, request, self._stopped).get("ETag", "")
        self._hooks.sent(began, length)
        self._hooks.timed(began, number * self._part_bytes, length)
        return part.data

    def _wait(self, most: int) -> None:
        while len(self._in_flight) > most:
            done, self._in_flight = wait(self._in_flight, TICK_SECONDS, FIRST_COMPLETED)
            self._spare += [future.result() for future in done]
            if self._bucket.stopped.is_set():
                raise DlioError(f"cannot write {self.path}: the run was stopped.")
            if done:
                self._hooks.alive()

    def _send(self, number: int, length: int) -> None:
        if not self._sending:
            self._begin()
        assert self._sending
        self._wait(self._most_in_flight - 1)
        pool, connections = self._sending
        self._tags[number] = ""
        part = self._open.pop(number, None) or _Part(np.empty(length, np.uint8))
        self._in_flight.add(pool.submit(self._put_part, connections, number, part, length))

    def _put_whole(self) -> None:
        bucket = self._bucket
        data = self._part(0).through(self._length)

        by_botocore = partial(bucket.call, "put_object", Key=self._key, Body=data.data)
        attempt = partial(bucket.transfer, self._key, lambda transfers: transfers.put(self._key, data), by_botocore)
        began = perf_counter()
        bucket.retrying("write", self.path, attempt)
        self._hooks.sent(began, self._length)
        self._hooks.timed(began, 0, self._length)

    def _join_parts(self) -> None:
        parts = [{"PartNumber": number + 1, "ETag": tag} for number, tag in sorted(self._tags.items())]
        attempts = 0

        def attempt() -> None:
            nonlocal attempts
            attempts += 1
            try:
                self._bucket.call(
                    "complete_multipart_upload", Key=self._key, UploadId=self._id, MultipartUpload={"Parts": parts}
                )
            except FaultError as fault:  # an attempt whose answer was lost may have joined them
                if attempts == 1 or fault.code != "NoSuchUpload":
                    raise
                entry = self._bucket.entry(self.path)
                if not entry or entry.size != self._length:
                    raise

        self._bucket.retrying("write", self.path, attempt)
        self._id = None

    def complete(self) -> None:
        """Make the object appear."""
        if not self._sending and self._length <= self._part_bytes:
            self._put_whole()
            return
        for number, start in enumerate(range(0, self._length, self._part_bytes)):
            if number not in self._tags:
                self._send(number, min(self._part_bytes, self._length - start))
        self._wait(0)
        self._join_parts()

    def drop(self) -> None:
        """Let go of everything, and of the parts on the server unless they have become an object."""
        self._stopped.set()
        if self._sending:
            pool, connections = self._sending
            while wait(self._in_flight, 0).not_done:
                connections.interrupt()
                wait(self._in_flight, TICK_SECONDS)
            pool.shutdown()
            connections.close()
        self._open = {}
        self._spare = []
        self._in_flight = set()
        if self._id is not None:
            connections = Connections(self._bucket.access, HURRIED_SECONDS)
            try:
                self._bucket.abort(self.path, self._id, connections)
            except DlioError as error:  # the failure that led here is the one to raise
                logging.getLogger("dlio").warning("%s The next run that writes it drops the parts.", error)
            finally:
                connections.close()
