"""The files that rank 0 leaves in `output.folder`."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from dlio.atomic import write_results
from dlio.errors import DlioError, failed
from dlio.meters.logfile import LogFile
from dlio.meters.progress import log
from dlio.results.builder import Document
from dlio.results.summary import dlio_summary
from dlio.workload import Workload

_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s\n")

# Why a log ended early, from when that happens until the result is written.
_failures: dict[Path, str] = {}


def _log_path(workload: Workload) -> Path:
    return Path(workload.output.folder, workload.output.log_file or "")


class _ToFile(logging.Handler):
    def __init__(self, path: Path) -> None:
        self._path = path
        self.file = LogFile(path)
        super().__init__()

    def emit(self, record: logging.LogRecord) -> None:
        self.file.write(_FORMAT.format(record))
        self.tell_of_failure()

    def tell_of_failure(self) -> None:
        if self.file.failure and self._path not in _failures:
            _failures[self._path] = self.file.failure
            log.warning("%s", self.file.failure)


@contextmanager
def logging_to_file(workload: Workload) -> Iterator[None]:
    """Copy the log to `output.log_file`."""
    _failures.pop(_log_path(workload), None)
    handler = _ToFile(_log_path(workload))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.file.close()
        handler.tell_of_failure()


def _end_log(path: Path, result: Document) -> None:
    ending = result["error"] or result["verdict"]["text"] or "The run has ended."
    lines = [*(("WARNING", text) for text in result["warnings"]), ("ERROR" if result["error"] else "INFO", ending)]
    try:
        with closing(LogFile(path)) as file:
            for level, text in lines:
                file.write(_FORMAT.format(logging.makeLogRecord({"levelname": level, "msg": text})))
    except DlioError as error:
        if str(error) != result["error"]:
            log.warning("The log is incomplete: %s", error)
    else:
        if file.failure:
            log.warning("%s", file.failure)


def write_result(workload: Workload, result: Document, hostname: str) -> Path:
    """Write the result and its summary beside any earlier ones, and return where the result is."""
    folder = Path(workload.output.folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise failed("create", folder.absolute(), error) from None
    if log_failure := _failures.pop(_log_path(workload), None):
        result["warnings"].append(log_failure)
    write_results(folder, {"result": result, "summary": dlio_summary(result, hostname)})
    if workload.output.log_file and not log_failure:
        _end_log(_log_path(workload), result)
    return folder / "result.json"
