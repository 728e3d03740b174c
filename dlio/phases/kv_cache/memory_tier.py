"""The tier in host memory. It holds copies of the blocks that were last used, with their real bytes."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from dlio._native.blocks import fill_block, wrong_offset
from dlio._native.columns import Bytes
from dlio.errors import DamagedError
from dlio.resources import usable_cores
from dlio.threads import ThreadPool

_JOB_BYTES = 4 << 20


@dataclass(slots=True)
class _Copy:
    data: Bytes
    is_whole: bool = False
    users: int = 1  # It cannot be evicted while it is being filled or read.


def _verify(blocks: list[tuple[int, Bytes]]) -> None:
    for block, data in blocks:
        if (offset := wrong_offset(data, block)) >= 0:
            raise DamagedError(
                f"the block {block:016x} is corrupt at offset {offset} of its copy in memory. Check the host."
            )


def _fill(blocks: list[tuple[int, Bytes]]) -> None:
    for block, data in blocks:
        fill_block(data, block, 0)


class MemoryTier:
    """Only an event loop calls it. It never holds more than `capacity_bytes`, counting the copies being made."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._idle_bytes = 0
        self._free_bytes = capacity_bytes
        self._copies: OrderedDict[int, _Copy] = OrderedDict()  # the least recently used first
        self._threads = ThreadPool(usable_cores() if capacity_bytes else 0, "memory")

    def __contains__(self, block: int) -> bool:
        return block in self._copies and self._copies[block].is_whole

    def _room_for(self, size: int) -> Bytes:
        """Evict idle copies until an array of this size fits, and return one."""
        while self._free_bytes < size:
            block = next(block for block, copy in self._copies.items() if not copy.users)
            data = self._copies.pop(block).data
            self._idle_bytes -= len(data)
            if len(data) == size:  # Its pages are there already.
                return data
            self._free_bytes += len(data)
        self._free_bytes -= size
        return np.empty(size, np.uint8)

    def admit(self, hashes: Iterable[int], size: int) -> dict[int, Bytes]:
        """Return an array for each block that is not here and finds room. The caller fills and releases them."""
        admitted = {}
        for block in hashes:
            if size > self._free_bytes + self._idle_bytes:
                break
            if block not in self._copies:
                admitted[block] = self._room_for(size)
                self._copies[block] = _Copy(admitted[block])
        return admitted

    def borrow(self, hashes: Iterable[int]) -> dict[int, Bytes]:
        """Return the copies of those blocks that are here. The caller releases them."""
        found = {}
        for block in hashes if self._copies else ():
            if block in self and block not in found:
                copy = self._copies[block]
                self._idle_bytes -= 0 if copy.users else len(copy.data)
                copy.users += 1
                self._copies.move_to_end(block)
                found[block] = copy.data
        return found

    def release(self, hashes: Iterable[int]) -> None:
        for block in hashes:
            copy = self._copies[block]
            copy.is_whole = True
            copy.users -= 1
            self._idle_bytes += 0 if copy.users else len(copy.data)

    def _jobs(self, copies: Mapping[int, Bytes]) -> list[list[tuple[int, Bytes]]]:
        blocks = list(copies.items())
        each = max(1, _JOB_BYTES // len(blocks[0][1]))
        return [blocks[start : start + each] for start in range(0, len(blocks), each)]

    async def verify(self, borrowed: Mapping[int, Bytes]) -> None:
        """Read copies, which stands for sending them to an accelerator, and release them."""
        await asyncio.gather(*(self._threads.run(partial(_verify, job)) for job in self._jobs(borrowed)))
        self.release(borrowed)

    async def fill(self, admitted: Mapping[int, Bytes]) -> None:
        """Make the bytes of new blocks, which stands for fetching them from an accelerator, and release them."""
        await asyncio.gather(*(self._threads.run(partial(_fill, job)) for job in self._jobs(admitted)))
        self.release(admitted)

    def close(self) -> None:
        self._threads.close()
        self._copies.clear()
