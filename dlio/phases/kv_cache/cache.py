"""The cache: which blocks it holds, and the order in which their files may be read, written and removed."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from typing import Protocol

from dlio._native.columns import Bytes
from dlio._native.lru import LruIndex
from dlio.errors import NoRoomError
from dlio.meters.kv_cache import KvStats
from dlio.phases.kv_cache.memory_tier import MemoryTier
from dlio.units import format_bytes

NO_LIMIT = 2**62


class Transfers(Protocol):
    """What moves the blocks' files."""

    async def read(self, hashes: list[int], size: int, copies: dict[int, Bytes]) -> None: ...

    async def write(self, hashes: list[int], size: int) -> None: ...

    async def remove(self, hashes: list[int], usual_size: int) -> None: ...


@dataclass(frozen=True)
class _Change:
    """The files to remove and then to write, for some blocks that have been put in the index."""

    evicted: list[int]
    added: list[int]
    size: int
    earlier: set[asyncio.Event]  # the ends of the earlier changes to the same blocks
    earlier_removed: asyncio.Event  # set once all earlier changes have removed their files
    removed: asyncio.Event  # set once this one has too
    ended: asyncio.Event  # set once its files are written


class BlockCache:
    """Only an event loop calls it.

    The index changes at once, and the files follow. A change waits only for reads and for earlier changes, so nothing
    waits in a circle. The files never take more than the capacity.
    """

    def __init__(
        self, index: LruIndex, memory: MemoryTier, transfers: Transfers, stats: KvStats, space_bytes: int
    ) -> None:
        self._index = index
        self._memory = memory
        self._transfers = transfers
        self._stats = stats
        self._space_bytes = space_bytes  # what a cache with no capacity may take of the free space
        self._changing: dict[int, asyncio.Event] = {}  # the end of the last change to each block that has one under way
        self._unwritten_bytes = 0  # of the blocks that are in the index and not yet on the storage
        self._readers = Counter[int]()
        self._read_ended = asyncio.Event()
        self._all_removed = asyncio.Event()  # the `removed` of the latest change
        self._all_removed.set()

    def _is_pending(self, block: int) -> bool:
        """Whether a block of the index is still being written, and is not in the memory tier either."""
        return block in self._changing and block not in self._memory

    async def wait_for_prefix(self, hashes: list[int]) -> None:
        """Wait until no block of the longest prefix in the index is pending."""
        while self._changing:
            pending = next(filter(self._is_pending, hashes[: self._index.prefix(hashes)]), None)
            if pending is None:
                return
            await self._changing[pending].wait()

    def look_up(self, hashes: list[int]) -> list[int]:
        """Return the longest prefix that can be loaded now, and count it as used. Call `load` before any other wait."""
        found = hashes[: self._index.prefix(hashes)]
        for place, block in enumerate(found if self._changing else ()):
            if self._is_pending(block):
                self._stats.blocks_late += len(found) - place
                found = found[:place]
                break
        self._index.use(found)
        return found

    async def _read(self, hashes: list[int], size: int, *, promotes: bool) -> None:
        copies = self._memory.admit(hashes, size) if promotes else {}
        await self._transfers.read(hashes, size, copies)
        self._memory.release(copies)
        for block in hashes:
            self._readers[block] -= 1
            if not self._readers[block]:
                del self._readers[block]
        self._read_ended.set()

    async def load(self, hashes: list[int], size: int, *, promotes: bool) -> int:
        """Read blocks that `look_up` has just found, and return how many came from memory.

        If it `promotes`, those from the storage are kept in memory.
        """
        borrowed = self._memory.borrow(hashes)
        stored = [block for block in hashes if block not in borrowed] if borrowed else hashes
        self._readers.update(stored)
        reading = self._read(stored, size, promotes=promotes)
        await (asyncio.gather(reading, self._memory.verify(borrowed)) if borrowed else reading)
        return len(hashes) - len(stored)

    def _insert(self, hashes: list[int], size: int) -> _Change:
        added, evicted = self._index.insert(hashes, size)
        if self._index.held_bytes > self._space_bytes:
            raise NoRoomError(
                f"the cache has no limit, and has grown to {format_bytes(self._space_bytes)}. Its files take nearly "
                "all the free space that this rank had. Set kv_cache.capacity_bytes."
            )
        self._stats.blocks_added += len(added)
        self._unwritten_bytes += len(added) * size
        earlier = {self._changing[block] for block in added + evicted if block in self._changing}
        change = _Change(evicted, added, size, earlier, self._all_removed, asyncio.Event(), asyncio.Event())
        self._changing.update(dict.fromkeys(added + evicted, change.ended))
        self._all_removed = change.removed
        return change

    async def _apply(self, change: _Change) -> None:
        for ended in change.earlier:
            await ended.wait()
        while not self._readers.keys().isdisjoint(change.evicted):
            self._read_ended.clear()
            await self._read_ended.wait()
        if change.evicted:
            await self._transfers.remove(change.evicted, change.size)
        await change.earlier_removed.wait()  # A large block that an earlier change evicted may have made the room.
        change.removed.set()
        writing = self._transfers.write(change.added, change.size)
        copies = self._memory.admit(change.added, change.size)
        await (asyncio.gather(writing, self._memory.fill(copies)) if copies else writing)
        self._unwritten_bytes -= len(change.added) * change.size
        stored_bytes = self._index.held_bytes - self._unwritten_bytes
        self._stats.peak_stored_bytes = max(self._stats.peak_stored_bytes, stored_bytes)
        for block in change.added + change.evicted:
            if self._changing.get(block) is change.ended:
                del self._changing[block]
        change.ended.set()

    async def store(self, hashes: list[int], size: int) -> int:
        """Write those blocks that the cache lacks, use the others, and return how many were written."""
        # A batch is no larger than the cache, so it evicts none of the blocks that it adds.
        batch = self._index.capacity_bytes // size
        written = 0
        for start in range(0, len(hashes), batch):
            change = self._insert(hashes[start : start + batch], size)
            await self._apply(change)
            written += len(change.added)
        return written
