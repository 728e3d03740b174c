"""The time of a serving run, in which every wait ends early once no more requests are to come."""

import asyncio
import math
from time import monotonic


class ServingClock:
    """Only an event loop calls it. Times are by `time.monotonic`."""

    def __init__(self, seconds: float | None) -> None:
        self.began = monotonic()
        self.ends = self.began + (seconds or math.inf)  # No request is due from then on.
        self.has_ended = False
        self._sleepers: set[asyncio.Future[None]] = set()
        if seconds:
            asyncio.get_running_loop().call_at(self.ends, self.end)

    def _wake(self, sleeper: asyncio.Future[None]) -> None:
        if not sleeper.done():
            sleeper.set_result(None)

    async def sleep_until(self, moment: float) -> None:
        if self.has_ended or moment <= monotonic():
            await asyncio.sleep(0)  # A user whose requests need no I/O must not keep the loop to itself.
            return
        loop = asyncio.get_running_loop()
        sleeper = loop.create_future()
        alarm = loop.call_at(moment, self._wake, sleeper)
        self._sleepers.add(sleeper)
        try:
            await sleeper
        finally:
            alarm.cancel()
            self._sleepers.discard(sleeper)

    async def admits(self, due: float) -> bool:
        """Wait until a request is due, or until the end. Return whether the request came first."""
        await self.sleep_until(due)
        return due < self.ends

    def end(self) -> None:
        self.ends = min(self.ends, monotonic())
        self.has_ended = True
        for sleeper in self._sleepers:
            self._wake(sleeper)
