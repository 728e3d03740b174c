"""What reports read of a sweep's `sweep.json` and `run.json`. `dlio.study.sweep.documents` has all of their fields."""

from pathlib import Path
from typing import TypeVar

from dlio.documents import Model, means
from dlio.errors import UsageError
from dlio.results.loading import parse_model, read_json
from dlio.workload import Parameters

_VERSION = 1

_M = TypeVar("_M", bound=Model)


class PlannedRuns(Model):
    """A sweep's last plan."""

    runs: list[str] = means("The ids of the active experiments.")
    variables: list[str] = means("The parameters that it varies.", factory=list)


class SweepRun(Model):
    """One experiment of a sweep, and how its last attempt ended."""

    id: str = means("The name of its folder.")
    parameters: Parameters = means("As the user wrote them.")
    status: str = means("How it ended.")
    repeat: int | None = means("Its number among equal experiments.", default=None)
    message: str | None = means("Why it failed or was skipped.", default=None)
    log: str | None = means("The copy of its log.", default=None)


def _read(path: Path, model: type[_M], telling_field: str) -> _M | None:
    """Return None if there is no such file, or if it is another program's, which lacks `telling_field`."""
    document = read_json(path) if path.is_file() else None
    if not isinstance(document, dict) or telling_field not in document or "version" not in document:
        return None
    if document["version"] != _VERSION:
        raise UsageError(f"{path} has version {document['version']!r}, and this dlio reads {_VERSION}. Upgrade dlio.")
    return parse_model(model, document, path)


def read_plan(sweep_folder: Path) -> PlannedRuns | None:
    return _read(sweep_folder / "sweep.json", PlannedRuns, "runs")


def read_run(run_folder: Path) -> SweepRun | None:
    return _read(run_folder / "run.json", SweepRun, "parameters")
