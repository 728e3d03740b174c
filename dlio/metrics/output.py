"""The files that rank 0 leaves in `output.folder`."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dlio.atomic import write_atomically
from dlio.errors import failed
from dlio.metrics.progress import log
from dlio.metrics.result import Document
from dlio.metrics.summary import dlio_summary
from dlio.workload import Workload


@contextmanager
def _log_file(workload: Workload) -> Iterator[logging.Handler]:
    path = Path(workload.output.folder, workload.output.log_file or "")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(path, "a", "utf-8", errors="replace")
    except OSError as error:
        raise failed("write", path, error) from None
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    try:
        yield handler
    finally:
        with suppress(OSError):
            handler.close()


@contextmanager
def logging_to_file(workload: Workload) -> Iterator[None]:
    """Copy the log to `output.log_file`."""
    with _log_file(workload) as handler:
        log.addHandler(handler)
        try:
            yield
        finally:
            log.removeHandler(handler)


def write_result(workload: Workload, result: Document, hostname: str) -> Path:
    """Write the result and its summary beside any earlier ones, and return where the result is."""
    folder = Path(workload.output.folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise failed("create", folder.absolute(), error) from None
    for name, document in (("result", result), ("summary", dlio_summary(result, hostname))):
        write_atomically(folder / f"{name}.json", json.dumps(document, indent=2) + "\n", keep_earlier=True)
    if workload.output.log_file:
        ending = result["error"] or result["verdict"]["text"] or "The run has ended."
        lines = [*(("WARNING", text) for text in result["warnings"]), ("ERROR" if result["error"] else "INFO", ending)]
        with _log_file(workload) as handler:
            for level, text in lines:
                handler.handle(logging.makeLogRecord({"levelname": level, "msg": text}))
    return folder / "result.json"
