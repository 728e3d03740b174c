"""How long work tells of its progress. The library shows nothing; the command line supplies a display."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

log = logging.getLogger("dlio")
log.addHandler(logging.NullHandler())


class Progress:
    def warn(self, warnings: Iterable[str]) -> None:
        """Be told the warnings so far, before long work that the user may want to stop. The result has them too."""

    def tell(self, text: str) -> None:
        """Be told that a part of the work has ended."""
        log.info("%s", text)

    def show_rates(self, describe: Callable[[], str]) -> None:
        """Be given what puts the current rates in words, to show beside any task. Any thread may call that."""

    @contextmanager
    def task(self, title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        """Yield a function that is told how many of `total` are done, up to ten times a second."""
        yield lambda done: None


SILENT = Progress()
