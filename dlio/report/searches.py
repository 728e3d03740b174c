"""Reads a `capacity.json`, of a search for accelerators or for users."""

from pathlib import Path
from typing import NamedTuple

from dlio.errors import UsageError
from dlio.redaction import remember
from dlio.report.record import RunRecord, flatten
from dlio.report.results import settings_of, system_keys
from dlio.results.loading import parse_model, redacted
from dlio.results.models.capacity import CapacityResult
from dlio.results.models.run import SCHEMA
from dlio.results.models.users import UsersResult


class Search(NamedTuple):
    """What `dlio capacity` found. Its `record` has no figures, and serves to select it and to tell it from others."""

    result: CapacityResult | UsersResult
    record: RunRecord


def is_search(document: object) -> bool:
    """Return whether parsed JSON is meant as the result of `dlio capacity`, be it damaged or of another version."""
    return isinstance(document, dict) and {"schema", "trials", "bound"} <= document.keys()


def from_search(path: Path, document: object) -> Search:
    """Return the search, with its secrets masked."""
    assert isinstance(document, dict)
    if document["schema"] != SCHEMA:
        raise UsageError(f"{path} has schema {document['schema']!r}, and this dlio reads {SCHEMA}. Upgrade dlio.")
    remember(document)
    result: CapacityResult | UsersResult
    if "users" in document:
        result = redacted(parse_model(UsersResult, document, path))
    else:
        result = redacted(parse_model(CapacityResult, document, path))
    settings, labels = settings_of(path, result.workload)
    settings |= {"ranks": result.ranks, "hosts": result.hosts, "tool": "dlio"}
    labels |= flatten({"started": result.started, "error": result.error})
    return Search(
        result, RunRecord(str(path), result.status, settings, labels=labels, system=system_keys(result.system))
    )
