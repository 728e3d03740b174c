"""A clock that runs while at least one piece of work is under way."""


class BusyClock:
    """One thread calls `begin` and `end`. Any thread may call `seconds_at`."""

    def __init__(self) -> None:
        self._under_way = 0
        # The seconds of the ended stretches, and when the current one began. One tuple, so that it is read whole.
        self._state: tuple[float, float | None] = (0, None)

    def begin(self, now: float) -> None:
        self._under_way += 1
        if self._under_way == 1:
            self._state = (self._state[0], now)

    def end(self, now: float) -> None:
        self._under_way -= 1
        if not self._under_way:
            self._state = (self.seconds_at(now), None)

    def stop(self, now: float) -> None:
        """End all work, as when it is cancelled."""
        self._under_way = 0
        self._state = (self.seconds_at(now), None)

    def seconds_at(self, now: float) -> float:
        seconds, since = self._state
        return seconds if since is None else seconds + max(0, now - since)
