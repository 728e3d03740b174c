"""Reads a stored `result.json`, of this release or an earlier one, as the models that a run writes."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from dlio.documents import Json, Model
from dlio.encoding import decode_text
from dlio.errors import UsageError, failed, gist
from dlio.meters.mounts import IN_MEMORY
from dlio.redaction import redact
from dlio.results.models.run import SCHEMA, RunResult
from dlio.results.models.steps import Times
from dlio.results.models.stress import StressResult
from dlio.results.time_breakdown import PARTS

StoredResult = RunResult | StressResult

_M = TypeVar("_M", bound=Model)

_FIELDS_OF_EVERY_RESULT = {"schema", "status", "started", "workload", "verdict"}
_REMEDY = "Restore it, or leave it out."


def read_json(path: Path) -> object:
    """Return the content of a JSON file, or raise an error that names the file."""
    try:
        return json.loads(decode_text(path.read_bytes()))
    except OSError as error:
        raise failed("read", path, error) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not whole JSON: {gist(error)}. {_REMEDY}") from None


def parse_model(model: type[_M], document: object, path: Path) -> _M:
    """Return the model of what `path` holds, or raise an error that names the first field that is wrong."""
    try:
        return model.from_json(document)
    except ValidationError as error:
        problem = error.errors()[0]
    field = ".".join(map(str, problem["loc"]))
    fault = "is missing" if problem["type"] == "missing" else f"is wrong ({problem['msg']})"
    raise UsageError(f"{path} is damaged: {field} {fault}. {_REMEDY}")


def is_result(document: object) -> bool:
    """Return whether parsed JSON is meant as a result, be it damaged or of another version."""
    return isinstance(document, dict) and document.keys() >= _FIELDS_OF_EVERY_RESULT


def parse_result(document: object, path: Path) -> StoredResult:
    """Return the result of a run or of `dlio.stress`. This may add fields to `document`, which `path` holds."""
    if not isinstance(document, dict) or not is_result(document):
        raise UsageError(f"{path} is not a result of dlio's. Name a result.json.")
    if document["schema"] != SCHEMA:
        raise UsageError(f"{path} has schema {document['schema']!r}, and this dlio reads {SCHEMA}. Upgrade dlio.")
    if "loader" in document:
        stress = parse_model(StressResult, document, path)
        _complete_times(stress.train, checkpoint_seconds=0)
        return stress
    with suppress(AttributeError, KeyError, TypeError):  # The document is damaged, and `parse_model` will say where.
        _add_required_fields(document)
    result = parse_model(RunResult, document, path)
    for host in result.system:
        host.installed_memory_bytes = host.installed_memory_bytes or host.memory_bytes
    if result.train:
        _complete_times(result.train, (result.checkpoint and result.checkpoint.blocked_seconds) or 0)
    _complete_checkpoints(result)
    return result


def load_result(path: Path) -> StoredResult:
    """Return the result that a file holds. Raise a DlioError if it is missing, damaged or of a later schema."""
    return parse_result(read_json(path), path)


def redacted(result: _M) -> _M:
    """Return a result with its secrets masked. Release 0.1.0 stored them as they were."""
    document = result.to_json()
    masked = redact(document)
    return result if masked == document else result.from_json(masked)


# The functions below give a result of release 0.1.0 the fields that came later, from what it does hold.


def _add_required_fields(document: Json) -> None:
    for split in ("train", "evaluation"):
        for epoch in (document.get(split) or {}).get("epochs", ()):
            epoch.setdefault("bytes_per_second", None)
    for host in document.get("system", ()):
        # That release did not look at affinity masks or quotas, and took the whole host to be usable.
        host["cpu"].setdefault("usable_threads", host["cpu"]["threads"])


def _complete_times(times: Times, checkpoint_seconds: float) -> None:
    """Count the time that no part accounts for as lateness, so that the parts add up to the wall time."""
    if times.seconds is None or times.late_seconds is not None:
        return
    counted = sum(getattr(times, part) or 0 for part in PARTS)
    times.late_seconds = max(0, times.seconds - counted)
    times.checkpoint_seconds = checkpoint_seconds


def _complete_checkpoints(result: RunResult) -> None:
    """Say where the checkpoints are, and whether they are durable."""
    section = result.checkpoint
    keys = result.workload.get("checkpoint")
    if not section or section.folder or not (section.count or section.read_count) or not isinstance(keys, dict):
        return
    storage = result.system[0].checkpoints if result.system else None
    section.folder = keys.get("checkpoint_folder")
    section.file_system = storage.file_system if storage else None
    if section.count:  # S3, which was that release's only object store, needs no fsync.
        section.durable = section.file_system == "s3" or (section.file_system not in IN_MEMORY and keys.get("fsync"))
