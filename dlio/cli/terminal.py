"""Where the command line's words go: answers to standard output, from rank 0; all else to standard error."""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, TextIO, TypeVar

from dlio.atomic import json_text
from dlio.cluster import Cluster
from dlio.documents import Json, Model
from dlio.meters.progress import Progress, log
from dlio.redaction import redact_text
from dlio.units import format_bytes

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_Answer = TypeVar("_Answer", bound="Model | DataclassInstance | Json")

_FIRST_LINE_SECONDS = 2
_LINE_SECONDS = 10


def tell(text: str) -> None:
    """Write to standard error in one piece, so that ranks' lines do not interleave. A closed stream is no error."""
    with suppress(OSError):
        if sys.stderr:
            sys.stderr.write(redact_text(text))
            sys.stderr.flush()


def _as_json(outcome: "Model | DataclassInstance | Json") -> Json:
    if isinstance(outcome, Model):
        return outcome.to_json()
    return outcome if isinstance(outcome, dict) else asdict(outcome)


class _LogHandler(logging.Handler):
    """Writes the log to standard error, and each warning only once."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self._prefix = f"rank {cluster.rank}: " if cluster.size > 1 else ""
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.levelno == logging.WARNING:
            if text in self._warned:
                return
            self._warned.add(text)
        prefix = {logging.DEBUG: f"debug: {self._prefix}", logging.WARNING: "warning: "}.get(record.levelno, "")
        tell(f"{prefix}{text}\n")


class Terminal(Progress):
    """A command's output: its answer, its warnings, its progress and its error. Only rank 0 `speaks`."""

    def __init__(self, cluster: Cluster, *, as_json: bool, out: TextIO | None = None) -> None:
        self.out = out or sys.stdout
        self.cluster = cluster
        self.speaks = cluster.rank == 0
        self._answered = False
        self._prints_json = as_json
        self._rates: Callable[[], str] = str
        self._handler = _LogHandler(cluster)
        log.handlers[:] = [self._handler]
        log.setLevel(logging.INFO)

    def warn(self, warnings: Iterable[str]) -> None:
        """Print the warnings that are new. They bypass `output.log_file`, which gets them all from the result."""
        if not self.speaks or not log.isEnabledFor(logging.WARNING):
            return
        for text in warnings:
            self._handler.handle(logging.makeLogRecord({"levelno": logging.WARNING, "msg": text}))

    def answer(self, outcome: _Answer, describe: Callable[[_Answer], str]) -> None:
        """Print a command's outcome, as JSON or in the words that `describe` gives, and its warnings."""
        if not self.speaks:
            return
        document = _as_json(outcome)
        self.warn(document.get("warnings", ()))
        self._answered = True
        if self._prints_json:
            self._print(json_text(document))
        elif text := describe(outcome):
            self._print(redact_text(text) + "\n")

    def _print(self, text: str) -> None:
        with suppress(BrokenPipeError):
            try:
                print(text, end="", file=self.out, flush=True)
            except UnicodeEncodeError:  # The locale lacks some letters of a user's text.
                print(text.encode("ascii", "backslashreplace").decode(), end="", file=self.out, flush=True)

    def execute(self, work: Callable[[Callable[[BaseException], None]], object], answer: Callable[[], None]) -> None:
        """Call `answer` however `work` ends. `work` gets a callback for when a stuck rank forces it to abort."""

        def on_fatal(error: BaseException) -> None:
            answer()
            self.explain(error)

        try:
            work(on_fatal)
        finally:
            answer()

    def explain(self, error: BaseException) -> None:
        """Print why a command ended early."""
        interrupted = isinstance(error, KeyboardInterrupt)
        status = "interrupted" if interrupted else "failed"
        message = redact_text(str(error))
        tell("dlio: interrupted\n" if interrupted else f"dlio: error: {message}\n")
        if self._prints_json and not self._answered:
            self._print(json.dumps({"schema": 1, "status": status, "error": message or status}) + "\n")

    def show_rates(self, describe: Callable[[], str]) -> None:
        self._rates = describe

    def _with_rates(self, text: str) -> str:
        return "; ".join(filter(None, (text, self._rates())))

    @contextmanager
    def task(self, title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        if not self.speaks or not log.isEnabledFor(logging.INFO):
            yield lambda done: None
            return
        with (_bar if sys.stderr.isatty() else _plain_lines)(title, total, unit, self._with_rates) as show:
            yield lambda done: show(min(done, total))


def _amount(done: int, total: int, unit: str) -> str:
    return f"{format_bytes(done)} of {format_bytes(total)}" if unit == "bytes" else f"{done:,} of {total:,} {unit}"


@contextmanager
def _plain_lines(
    title: str, total: int, unit: str, with_rates: Callable[[str], str]
) -> Iterator[Callable[[int], None]]:
    due = time.monotonic() + _FIRST_LINE_SECONDS

    def show(done: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _LINE_SECONDS
            log.info("%s", with_rates(f"{title}: {_amount(done, total, unit)} ({100 * done // total}%)"))

    yield show


@contextmanager
def _bar(title: str, total: int, unit: str, with_rates: Callable[[str], str]) -> Iterator[Callable[[int], None]]:
    from rich import progress
    from rich.console import Console

    columns = (title, progress.BarColumn(), "{task.description}", progress.TimeRemainingColumn())
    # rich draws on a thread of its own, so the thread that steps only updates a number.
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bars:
        task = bars.add_task(_amount(0, total, unit), total=total)
        yield lambda done: bars.update(task, completed=done, description=with_rates(_amount(done, total, unit)))
