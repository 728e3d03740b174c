"""What DLIO's files may say in other words than our keys: older names, `${...}`, and values with special meanings."""

import os
import re
from datetime import datetime
from typing import Any

from dlio.errors import UsageError
from dlio.workload.keys import checkpoint, dataset, storage, value_of
from dlio.workload.schema import Workload, declared_keys

OTHER_NAMES = {
    **dataset.OTHER_NAMES,
    **checkpoint.OTHER_NAMES,
    **storage.OTHER_NAMES,
    "output.metric.exclude_start_steps": "metric.exclude_start_steps",
    "output.metric.exclude_end_steps": "metric.exclude_end_steps",
}
OTHER_SECTIONS = {"data_reader": "reader"}
_OWN_CLASSES = (
    "DLIO's classes do not load here. Add a format or an engine as a plug-in, or time a loader by dlio.stress"
)
REFUSED = dict.fromkeys(
    ("reader.reader_classname", "reader.data_loader_classname", "reader.data_loader_sampler"), _OWN_CLASSES
)
_REFERENCE = re.compile(r"\$\{(workload\.|now:|oc\.env:)([^{}]*)\}")


def interpolate(values: dict[str, Any]) -> None:
    """Fill in Hydra's `${workload.KEY}`, `${now:FORMAT}` and `${oc.env:NAME,DEFAULT}`."""
    now = datetime.now()

    def resolved(key: str, users: tuple[str, ...]) -> Any:
        if key in users:
            raise UsageError(f"{key} refers to itself, through ${{workload.{key}}} in {users[-1]}.")
        value = values.get(key)
        if not isinstance(value, str):
            return value_of(Workload.model_construct(), key) if value is None else value
        if whole := _REFERENCE.fullmatch(value):
            return meaning(whole, (*users, key))
        return _REFERENCE.sub(lambda match: str(meaning(match, (*users, key))), value)

    def meaning(match: re.Match[str], users: tuple[str, ...]) -> Any:
        kind, text = match.groups()
        if kind == "now:":
            return now.strftime(text)
        if kind == "oc.env:":
            name, comma, default = text.partition(",")
            value = os.environ.get(name.strip(), default.strip(" '\"") if comma else None)
        else:
            key = OTHER_NAMES.get(text, text)
            value = resolved(key, users) if key in dict(declared_keys()) and key not in storage.SECRET_KEYS else None
        if value is None:
            raise UsageError(f"{users[-1]} refers to {match[0]}, which is not set.")
        return value

    values |= {key: resolved(key, ()) for key, value in values.items() if isinstance(value, str) and "${" in value}


def translate(values: dict[str, Any]) -> None:
    """Replace the values that stand for other keys."""
    said = {key: str(value).strip().lower() for key, value in values.items() if isinstance(value, str | int)}
    if said.get("dataset.format") == "synthetic":
        values |= {"dataset.format": None, "reader.data_loader": "synthetic"}
    if said.get("reader.computation_threads") == "0":
        values["reader.computation_threads"] = None
    if said.get("reader.read_threads") == "0" and "reader.data_loader" in said:
        values["reader.read_threads"] = 1
        if said["reader.data_loader"] == "pytorch":  # a DataLoader with no workers reads between the steps
            values.setdefault("train.overlap", False)
