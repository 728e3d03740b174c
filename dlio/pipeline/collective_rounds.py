"""Reading that several ranks do in step: each rank's nth window is part of one round.

All ranks use windows of the same number of batches. So a rank that waits for a round waits only for ranks that have
used up the rounds before it, and therefore have room for this one.
"""

import asyncio
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from dlio._native.columns import Bytes, Ints
from dlio.cluster.point_to_point import PointToPoint
from dlio.meters.stats import AggregatorStats
from dlio.pipeline.range_reader import RangeReader

# After a failure, the other ranks leave the rounds well within this time, unless they are stuck or gone.
_LEAVING_SECONDS = 2


class WindowRequest(NamedTuple):
    """The reads of one window. `arrival` completes once the bytes of `requests` are in `buffer`."""

    requests: Ints
    ended_files: Ints
    buffer: Bytes
    arrival: asyncio.Future[None]


class CollectiveReader(ABC):
    """This rank's part in the rounds of one epoch, on the event loop's thread.

    Every rank ends with `leave`, so that no message is left unread.
    """

    def __init__(self, communicator: Any, range_reader: RangeReader) -> None:
        self.stats = AggregatorStats()
        self._transport = PointToPoint(communicator)
        self._range_reader = range_reader
        self._own_windows: asyncio.Queue[WindowRequest | None] = asyncio.Queue()
        self._aborted = False
        self.protocol = asyncio.create_task(self._run_protocol())

    @abstractmethod
    async def _run_protocol(self) -> None:
        """Get `_own_windows` read, up to the None that ends them, and serve other ranks for as long as they need."""

    def fetch(self, requests: Ints, ended_files: Ints, buffer: Bytes) -> asyncio.Future[None]:
        """Put a window into the next round."""
        arrival: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._own_windows.put_nowait(WindowRequest(requests, ended_files, buffer, arrival))
        return arrival

    def _finish(self) -> None:
        self._own_windows.put_nowait(None)

    async def leave(self, abort: asyncio.Future[None]) -> None:
        """Ask for nothing more, and wait until the other ranks can do without this one, or `abort` completes."""
        self._finish()
        try:
            await asyncio.wait((self.protocol, abort), return_when=asyncio.FIRST_COMPLETED)
            if not self.protocol.done():
                self._aborted = True
                await self._range_reader.cancel()
                await asyncio.wait((self.protocol,), timeout=_LEAVING_SECONDS)
            if self.protocol.done():
                self.protocol.result()
        finally:
            self.protocol.cancel()
            await asyncio.wait((self.protocol,))
            self._transport.close()
