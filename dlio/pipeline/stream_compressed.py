"""Reads from files that are compressed whole, whose requests are ranges of the decompressed data.

A thread stays with one file for as long as that has work. Zstandard looks back through megabytes of its output, and
an epoch took a third longer when the event loop gave each step to whichever thread was free.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dlio._native.columns import FILE, Bytes, Ints
from dlio.errors import damaged
from dlio.formats.base import Index
from dlio.formats.codecs import END_OF_STREAM, CompressedRange, Inflater
from dlio.futures import settle, settle_from_thread

if TYPE_CHECKING:
    from dlio.pipeline.range_reader import RangeReader

INPUT_BYTES = 1 << 20  # of one request, unless reader.transfer_size is set


@dataclass(eq=False)
class _Turn:
    """What one job wants of one file."""

    requests: Ints
    buffer: Bytes
    done: asyncio.Future[None]
    may_start: bool = False  # A job reads one file at a time, which bounds the inflaters and the open files.
    decode: Callable[[], None] | None = None  # of the whole job, in its last turn, until some thread takes that on
    wanted: list[tuple[int, int, int]] | None = None  # what is left for `_inflate`, once the turn has started


@dataclass(eq=False)
class _Stream:
    """One rank's position in a file. The event loop adds turns, and the thread that serves the stream removes them."""

    file: int
    for_rank: int
    turns: deque[_Turn] = field(default_factory=deque)
    inflater: Inflater | None = None

    @property
    def has_work(self) -> bool:
        return bool(self.turns) and self.turns[0].may_start


class CompressedStreamReader:
    """Keeps an inflater for each file being read, and makes the jobs that use one file take turns in order."""

    def __init__(self, index: Index, range_reader: "RangeReader", transfer_size: int | None, *, in_order: bool) -> None:
        self._index = index
        self._range_reader = range_reader
        self._in_order = in_order
        transfer = transfer_size or INPUT_BYTES
        self._input_bytes = max(1, INPUT_BYTES // transfer) * transfer
        self._streams: dict[tuple[int, int], _Stream] = {}
        self._served: set[_Stream] = set()

    def read(
        self, requests: Ints, buffer: Bytes, for_rank: int, decode: Callable[[], None] | None = None
    ) -> Coroutine[Any, Any, None]:
        """Return a coroutine that fills `buffer` from `requests`, which ascend in a file, and then has it decoded.

        Its turn at each file is fixed by this call, so that the order in which tasks start does not matter.
        """
        turns = []
        for file_requests in np.split(requests, np.flatnonzero(np.diff(requests[:, FILE])) + 1):
            key = (int(file_requests[0, FILE]), for_rank)
            stream = self._streams.setdefault(key, _Stream(*key))
            turn = _Turn(file_requests, buffer, asyncio.get_running_loop().create_future())
            stream.turns.append(turn)
            turns.append((stream, turn))
        turn.decode = decode
        return self._take_turns(turns)

    async def _take_turns(self, turns: list[tuple[_Stream, _Turn]]) -> None:
        for stream, turn in turns:
            turn.may_start = True
            if stream not in self._served:
                self._served.add(stream)
                self._range_reader.spawn(self._serve(stream))
            await turn.done
        if turn.decode:
            await self._range_reader.decode(turn.decode)

    async def _serve(self, stream: _Stream) -> None:
        try:
            while stream.has_work:
                if stream.turns[0].wanted:
                    assert stream.inflater
                    request, compressed = self._next_input(stream.file, stream.inflater)
                    await self._range_reader.engine.read(request, compressed)
                    stream.inflater.feed(compressed)
                await self._range_reader.run_decoding(partial(self._advance, stream))
        except Exception as error:  # The stream counts as served from now on, so its later turns never start.
            settle(stream.turns[0].done, error)
            return
        self._served.remove(stream)
        if not stream.turns and not (self._in_order and stream.inflater):
            del self._streams[stream.file, stream.for_rank]

    def _next_input(self, file: int, inflater: Inflater) -> tuple[Ints, Bytes]:
        """Return the request for an inflater's next compressed bytes, and a buffer for them."""
        length = min(self._input_bytes, inflater.end - inflater.offset)
        return np.array([[file, 0, length, inflater.offset, 0, 0]]), np.empty(length, np.uint8)

    def _advance(self, stream: _Stream) -> None:
        """Take a stream's turns on this thread, until the event loop must read, or other streams wait for a thread."""
        range_reader = self._range_reader
        while stream.has_work and self._fill(stream, turn := stream.turns[0]):
            # Where a thread is idle, it decodes while this one inflates. Otherwise this core's cache has the bytes.
            if turn.decode and len(self._served) >= range_reader.decode_threads:
                range_reader.timed(turn.decode)
                turn.decode = None
            stream.turns.popleft()
            settle_from_thread(turn.done)
            if len(self._served) > range_reader.decode_threads:
                return

    def _fill(self, stream: _Stream, turn: _Turn) -> bool:
        """Return whether a turn's bytes are in its buffer. If they are not, the inflater needs input."""
        if turn.wanted is None:
            turn.wanted = self._start(stream, turn.requests)
        inflater = stream.inflater
        assert inflater
        while True:
            self._range_reader.timed(partial(_inflate, inflater, turn.wanted, turn.buffer))
            if not turn.wanted:
                break
            if not self._range_reader.decoders_read:
                return False
            request, compressed = self._next_input(stream.file, inflater)
            self._range_reader.engine.read_here(request, compressed)
            inflater.feed(compressed)
        if inflater.finished:
            stream.inflater = None
        return True

    def _start(self, stream: _Stream, requests: Ints) -> list[tuple[int, int, int]]:
        """Give the stream an inflater that has not passed the requests, and return those as `_inflate` takes them."""
        index = self._index
        layout = index.layout(stream.file)
        wanted = [(offset, length, at) for _, at, length, offset, *_ in reversed(requests.tolist())]
        if stream.inflater is None or stream.inflater.position > wanted[-1][0]:
            compressed = layout.stream or CompressedRange("stored")
            stream.inflater = Inflater(index.paths[stream.file], compressed, int(index.file_bytes[stream.file]))
        if wanted[0][0] + wanted[0][1] == layout.start + layout.stored_bytes:
            wanted.insert(0, (END_OF_STREAM, 0, 0))  # After the last sample, go on to the stream's checksum.
        return wanted


def _inflate(inflater: Inflater, wanted: list[tuple[int, int, int]], buffer: Bytes) -> None:
    """Serve and remove the (offset, length, at) at the end of `wanted`, until the inflater needs input."""
    while wanted:
        offset, length, at = wanted[-1]
        within = inflater.position - offset
        if within == length or (inflater.finished and offset == END_OF_STREAM):
            wanted.pop()
        elif inflater.finished:
            raise damaged(inflater.path, inflater.position, "the data ends before its last sample", decompressed=True)
        else:
            done = inflater.pass_over(-within) if within < 0 else inflater.take_into(buffer[at + within : at + length])
            if not done and not inflater.finished:
                return
