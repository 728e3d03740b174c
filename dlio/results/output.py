"""The files that rank 0 leaves in `output.folder`."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from dlio.atomic import write_results
from dlio.documents import Json
from dlio.errors import DlioError, failed
from dlio.meters.logfile import LogFile
from dlio.meters.progress import log
from dlio.results.models.run import RunResult
from dlio.workload.keys.run import OutputKeys

# Gives more documents that say the same as a result, by the names of their files.
Companions = Callable[[RunResult], Mapping[str, Json]]

_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s\n")

# Why a log ended early, from when that happens until the result is written.
_failures: dict[Path, str] = {}


def _log_path(keys: OutputKeys) -> Path:
    return Path(keys.folder, keys.log_file or "")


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
def logging_to_file(keys: OutputKeys) -> Iterator[None]:
    """Copy the log to `output.log_file`."""
    _failures.pop(_log_path(keys), None)
    handler = _ToFile(_log_path(keys))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.file.close()
        handler.tell_of_failure()


def _end_log(path: Path, result: RunResult) -> None:
    ending = result.error or result.verdict.text or "The run has ended."
    lines = [*(("WARNING", text) for text in result.warnings), ("ERROR" if result.error else "INFO", ending)]
    try:
        with closing(LogFile(path)) as file:
            for level, text in lines:
                file.write(_FORMAT.format(logging.makeLogRecord({"levelname": level, "msg": text})))
    except DlioError as error:
        if str(error) != result.error:
            log.warning("The log is incomplete: %s", error)
    else:
        if file.failure:
            log.warning("%s", file.failure)


def write_result(keys: OutputKeys, result: RunResult, companions: Companions | None) -> Path:
    """Write the result and its companions beside any earlier ones, and return where the result is."""
    folder = Path(keys.folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise failed("create", folder.absolute(), error) from None
    if log_failure := _failures.pop(_log_path(keys), None):
        result.warnings.append(log_failure)
    write_results(folder, {"result": result.to_json(), **(companions(result) if companions else {})})
    if keys.log_file and not log_failure:
        _end_log(_log_path(keys), result)
    return folder / "result.json"
