"""Reads from files that are compressed whole, whose requests are ranges of the decompressed data."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

import numpy as np

from dlio._native.columns import FILE, Bytes, Ints
from dlio.errors import damaged
from dlio.formats.base import Index
from dlio.formats.codecs import CompressedRange, Inflater
from dlio.storage.engines.pread import Engine

_INPUT_BYTES = 1 << 20
_END_OF_STREAM = 2**62  # An offset past the end of any stream.


class CompressedStreamReader:
    """Keeps an inflater for each file being read, and makes the jobs that use one file take turns in order."""

    def __init__(
        self,
        index: Index,
        engine: Engine,
        decode: Callable[[Callable[[], None]], Awaitable[None]],
        transfer_size: int | None,
        *,
        in_order: bool,
    ) -> None:
        self._index = index
        self._engine = engine
        self._decode = decode
        self._in_order = in_order
        transfer = transfer_size or _INPUT_BYTES
        self._input_bytes = max(1, _INPUT_BYTES // transfer) * transfer
        self._inflaters: dict[tuple[int, int], Inflater] = {}
        self._last_turns: dict[tuple[int, int], asyncio.Event] = {}

    def read(self, requests: Ints, buffer: Bytes, for_rank: int) -> Coroutine[Any, Any, None]:
        """Return a coroutine that fills `buffer` from `requests`, which ascend in a file.

        Its turn at each file is fixed by this call, so that the order in which tasks start does not matter.
        """
        turns = []
        for file_requests in np.split(requests, np.flatnonzero(np.diff(requests[:, FILE])) + 1):
            key = (int(file_requests[0, FILE]), for_rank)
            mine = asyncio.Event()
            turns.append((key, file_requests, self._last_turns.get(key), mine))
            self._last_turns[key] = mine

        async def job() -> None:
            for key, file_requests, before, mine in turns:
                if before:
                    await before.wait()
                await self._read_file(key, file_requests, buffer)
                if self._last_turns[key] is mine:
                    del self._last_turns[key]
                    if not self._in_order:
                        self._inflaters.pop(key, None)
                mine.set()

        return job()

    async def _read_file(self, key: tuple[int, int], requests: Ints, buffer: Bytes) -> None:
        file = key[0]
        layout = self._index.layout(file)
        inflater = self._inflaters.get(key)
        wanted = [(offset, length, at) for _, at, length, offset, *_ in reversed(requests.tolist())]
        if inflater is None or inflater.position > wanted[-1][0]:
            stream = layout.stream or CompressedRange("stored")
            size = int(self._index.file_bytes[file])
            inflater = Inflater(self._index.paths[file], stream, size)
            self._inflaters[key] = inflater
        if wanted[0][0] + wanted[0][1] == layout.start + layout.stored_bytes:
            wanted.insert(0, (_END_OF_STREAM, 0, 0))  # After the last sample, go on to the stream's checksum.
        while True:
            await self._decode(partial(_inflate, inflater, wanted, buffer))
            if not wanted:
                break
            compressed = np.empty(min(self._input_bytes, inflater.end - inflater.offset), np.uint8)
            await self._engine.read(np.array([[file, 0, len(compressed), inflater.offset, 0, 0]]), compressed)
            inflater.feed(compressed)
        if inflater.finished:
            del self._inflaters[key]


def _inflate(inflater: Inflater, wanted: list[tuple[int, int, int]], buffer: Bytes) -> None:
    """Serve and remove the (offset, length, at) at the end of `wanted`, until the inflater needs input."""
    while wanted:
        offset, length, at = wanted[-1]
        within = inflater.position - offset
        if within == length or (inflater.finished and offset == _END_OF_STREAM):
            wanted.pop()
        elif inflater.finished:
            raise damaged(inflater.path, inflater.position, "the data ends before its last sample", decompressed=True)
        else:
            done = inflater.pass_over(-within) if within < 0 else inflater.take_into(buffer[at + within : at + length])
            if not done and not inflater.finished:
                return
