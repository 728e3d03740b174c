"""The display of a run with too many epochs or checkpoints to show each one."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dlio.meters.progress import Progress, log
from dlio.phases.timer import Timer


class _OneTask(Progress):
    """Turns the news of every round but the first into a look at how far the whole run is."""

    def __init__(self, timer: Timer, update: Callable[[], None]) -> None:
        self._timer = timer
        self._update = update

    def tell(self, text: str) -> None:
        log.log(logging.DEBUG if self._timer.rounds_done else logging.INFO, "%s", text)

    @contextmanager
    def task(self, title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        self._update()
        yield lambda _done: self._update()


@contextmanager
def progress_of_rounds(progress: Progress, timer: Timer, title: str, count: int, unit: str) -> Iterator[Progress]:
    """Yield what the timer's rounds report to. A long run shows its seconds, or how many of `count` rounds are done."""
    if not timer.is_long(count):
        yield progress
        return
    total = math.ceil(timer.seconds) if timer.seconds else count
    with progress.task(title, total, "seconds" if timer.seconds else unit) as show:

        def update() -> None:
            if timer.elapsed_seconds:
                show(int(timer.elapsed_seconds) if timer.seconds else timer.rounds_done)

        yield _OneTask(timer, update)
