"""How long work tells of its progress. The library shows nothing; the command line supplies a display."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("dlio")
log.addHandler(logging.NullHandler())


class Progress:
    @contextmanager
    def task(self, title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        """Yield a function that is told how many of `total` are done, up to ten times a second."""
        yield lambda done: None


SILENT = Progress()
