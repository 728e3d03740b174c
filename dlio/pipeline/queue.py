"""The bounded queue between the event loop's thread and the thread that takes batches."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from dlio._native.columns import LENGTH, WIDTH, Bytes, Ints
from dlio._native.row_views import ViewTable
from dlio.futures import settle_from_thread

CHECK_SECONDS = 0.05


class ReadyBatches(NamedTuple):
    """Whole batches, and the room in the queue that taking the last of them frees."""

    table: Ints
    buffers: dict[int, Bytes]
    held_bytes: int
    held_batches: int
    sample_bytes: int

    @classmethod
    def of(cls, table: Ints, buffers: dict[int, Bytes], held_bytes: int = 0, held_batches: int = 0) -> "ReadyBatches":
        size = table.sample_bytes if isinstance(table, ViewTable) else int(table[:, LENGTH::WIDTH].sum())
        return cls(table, buffers, held_bytes, held_batches, size)


# The fields of `ReadyBatches`, which a kernel gives as a plain tuple.
ReadyFields = tuple[Ints, dict[int, Bytes], int, int, int]


class Room(Protocol):
    """What bounds the data that is queued or being read."""

    peak_bytes: int

    @property
    def full_seconds(self) -> float: ...
    def release(self, size: int, batches: int) -> None: ...
    def clear(self) -> None: ...


class BatchQueue(Protocol):
    """The consumer's side of a queue. `BoundedQueue` says what these do."""

    ready_batches: int
    failure: BaseException | None

    def get(self, check: Callable[[], None]) -> tuple[ReadyFields, float] | None: ...
    async def ready(self, check: Callable[[], None]) -> None: ...
    def end(self, failure: BaseException | None = None) -> None: ...
    def clear(self) -> None: ...


class BoundedQueue:
    """A queue that is bounded in bytes and in batches, with producers on an event loop and one consumer.

    Room is reserved before a read begins and released when its batches are taken, so the bound covers data that is
    still being read. With `in_turn`, room is given only while nothing is held and the consumer is waiting.
    """

    def __init__(self, most_bytes: int, most_batches: int | None, batch_size: int, *, in_turn: bool) -> None:
        self._batch_size = batch_size
        self._most_bytes = most_bytes
        self._most_batches = most_batches or float("inf")
        self._in_turn = in_turn
        self._bytes = 0
        self._batches = 0
        self.peak_bytes = 0
        self._items: deque[tuple[ReadyBatches, float]] = deque()
        self.ready_batches = 0
        self.full_seconds = 0.0  # The time that producers have waited for room.
        self.failure: BaseException | None = None
        self._ended = False
        self._consumer_waits = False
        self._changed = threading.Condition(threading.Lock())
        self._producers: list[tuple[Callable[[], bool], asyncio.Future[None]]] = []
        self._consumer: asyncio.Future[None] | None = None

    async def _until(self, ready: Callable[[], bool]) -> None:
        while True:
            with self._changed:
                if ready():
                    return
                waiter = asyncio.get_running_loop().create_future()
                self._producers.append((ready, waiter))
            await waiter

    def _wake_producers(self) -> None:
        for entry in [entry for entry in self._producers if entry[0]()]:
            self._producers.remove(entry)
            settle_from_thread(entry[1])

    async def reserve(self, size: int, batches: int) -> None:
        """Wait for room. An empty queue has room for anything."""

        def has_room() -> bool:
            if self._in_turn:
                return not self._batches and self._consumer_waits
            if not self._batches:
                return True
            return self._bytes + size <= self._most_bytes and self._batches + batches <= self._most_batches

        began = time.perf_counter()
        await self._until(has_room)
        self.full_seconds += time.perf_counter() - began
        with self._changed:
            self._bytes += size
            self._batches += batches
            self.peak_bytes = max(self.peak_bytes, self._bytes)

    async def turn(self) -> None:
        """With `in_turn`, wait until the consumer is waiting."""
        await self._until(lambda: self._consumer_waits or not self._in_turn)

    def release(self, size: int, batches: int) -> None:
        with self._changed:
            self._bytes -= size
            self._batches -= batches
            if self._producers:
                self._wake_producers()

    def _batches_in(self, item: ReadyBatches) -> int:
        return -(-len(item.table) // self._batch_size)

    def put(self, item: ReadyBatches) -> None:
        with self._changed:
            self.ready_batches += self._batches_in(item)
            self._items.append((item, time.perf_counter()))
            self._wake_consumer()

    def end(self, failure: BaseException | None = None) -> None:
        """Let the consumer take what is queued, and then get None, or `failure`."""
        with self._changed:
            self._ended = True
            self.failure = self.failure or failure
            self._wake_consumer()

    def clear(self) -> None:
        with self._changed:
            self._items.clear()
            self.ready_batches = 0

    def _wake_consumer(self) -> None:
        self._consumer_waits = False
        self._changed.notify()
        if self._consumer:
            settle_from_thread(self._consumer)
        self._consumer = None

    def _is_ready(self) -> bool:
        if self._items or self._ended:
            return True
        if self._in_turn and not self._consumer_waits:
            self._consumer_waits = True
            self._wake_producers()
        return False

    def get(self, check: Callable[[], None]) -> tuple[ReadyBatches, float] | None:
        """Take the next item, and when it was put. A long wait calls `check` now and then, which may raise."""
        while True:
            with self._changed:
                if self._is_ready() or (self._changed.wait(CHECK_SECONDS) and self._is_ready()):
                    if self._items:
                        self.ready_batches -= self._batches_in(self._items[0][0])
                        return self._items.popleft()
                    if self.failure:
                        raise self.failure
                    return None
            check()

    async def ready(self, check: Callable[[], None]) -> None:
        """Wait, in any event loop, until `get` would not block."""
        while True:
            with self._changed:
                if self._is_ready():
                    return
                waiter = asyncio.get_running_loop().create_future()
                self._consumer = waiter
            await asyncio.wait((waiter,), timeout=CHECK_SECONDS)
            check()
