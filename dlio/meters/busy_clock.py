"""A clock that runs while at least one piece of work is under way."""

from typing import Protocol


class BusyTime(Protocol):
    def seconds_at(self, now: float) -> float:
        """Return the time up to `now` in which work was under way. With 0, a stretch that has not ended is left out."""


class BusyClock:
    """One thread calls `begin` and `end`. Any thread may call `seconds_at`."""

    def __init__(self, seconds: float = 0) -> None:
        self._under_way = 0
        # The seconds of the ended stretches, and when the current one began. One tuple, so that it is read whole.
        self._state: tuple[float, float | None] = (seconds, None)

    def begin(self, now: float) -> None:
        self._under_way += 1
        if self._under_way == 1:
            self._state = (self._state[0], now)

    def end(self, now: float) -> None:
        self._under_way -= 1
        if not self._under_way:
            self._state = (self.seconds_at(now), None)

    def seconds_at(self, now: float) -> float:
        seconds, since = self._state
        return seconds if since is None else seconds + max(0, now - since)
