"""The form of a workload or a sweep: its fields from the schema, their values from the text, and their errors."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from dlio.api import load_workload
from dlio.compat.dlio_benchmark.workloads import DIALECT
from dlio.documents import Json
from dlio.errors import UsageError
from dlio.redaction import is_secret_name, redact
from dlio.study.launch.keys import Launch, launch_from
from dlio.study.sweep.config import Sweep
from dlio.web import documents, yaml_editing
from dlio.web.drafts import Draft
from dlio.workload import Parameters, Workload
from dlio.workload.files import layers, parse_words, parse_yaml
from dlio.workload.keys.dataset import FORMATS
from dlio.workload.keys.run import WorkflowKeys
from dlio.workload.keys.storage import ENGINES
from dlio.workload.loading import value_from_text
from dlio.workload.lookup import find
from dlio.workload.reference import describe_fields, key_rows

_SWEEP_SECTIONS = ("parameters.", "variables.")
_SWEEP_OPTIONS = ("workload", "repeats", "time_limit", "output", "table", "live")
_KINDS = ("whole number", "number", "size", "text", "list", "mapping")
_SUGGESTED = {"dataset.format": FORMATS, "storage.engine": ENGINES}
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?")
_KEY = re.compile(r"[^\s.]+(\.[^\s.]+)*")
_MISTAKES = ("bad value", "bad entry", "unknown key")

# The keys that a form begins with, by the switch of `workflow` that makes them matter.
_FIRST_KEYS = {
    "train": {
        "dataset.data_folder": "Data folder",
        "workflow.generate_data": "Generate the data",
        "reader.batch_size": "Batch size",
        "train.computation_time": "Step time",
        "train.accelerators_per_rank": "Accelerators a rank",
        "reader.read_threads": "Read threads",
        "train.epochs": "Epochs",
        "reader.sample_shuffle": "Shuffle",
    },
    "generate_data": {
        "dataset.format": "Format",
        "dataset.num_files_train": "Files",
        "dataset.num_samples_per_file": "Samples a file",
        "dataset.record_length_bytes": "Size of a sample",
    },
    "checkpoint": {
        "checkpoint.checkpoint_folder": "Checkpoint folder",
        "checkpoint.num_checkpoints_write": "Checkpoints to write",
        "checkpoint.num_checkpoints_read": "Checkpoints to restore",
    },
    "kv_cache": {
        "kv_cache.folder": "Cache folder",
        "kv_cache.capacity_bytes": "Size of the cache",
        "kv_cache.users": "Users",
        "kv_cache.duration": "Seconds of requests",
        "kv_cache.first_token_target": "Target for the first token",
    },
    "model_load": {
        "model_load.folder": "Model folder",
        "model_load.pattern": "Loader",
        "model_load.repeats": "Loads",
    },
    "replay": {
        "replay.trace": "Trace",
        "replay.folder": "Folder",
        "replay.speed": "Speed",
    },
}
_TITLES = {key: title for keys in _FIRST_KEYS.values() for key, title in keys.items()}


def _field(key: str, values: str, default: str, meaning: str) -> Json:
    words = [word.strip('"') for word in values.split(", ")]
    is_choice = not set(words) & set(_KINDS)
    return {
        "key": key,
        "title": _TITLES.get(key),
        "help": re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", meaning),
        "type": values,
        "default": "" if default in ("null", "[]", "{}") else default,
        "choices": words if is_choice else None,
        "suggestions": list(_SUGGESTED.get(key, ())),
        "secret": is_secret_name(key),
    }


@cache
def catalogue() -> dict[str, list[Json]]:
    """Return the fields of a workload, of the launch keys, and of a sweep's own options."""
    launch = ((f"launch.{name}", field) for name, field in Launch.declared.items())
    sweep = ((name, Sweep.declared[name]) for name in _SWEEP_OPTIONS)
    rows = {"workload": key_rows(), "launch": describe_fields(launch), "sweep": describe_fields(sweep)}
    return {group: [_field(*row) for row in of_group] for group, of_group in rows.items()}


@cache
def _types() -> dict[str, str]:
    return {field["key"]: field["type"] for fields in catalogue().values() for field in fields}


def _own_spelling(key: str) -> str:
    """Return dlio's name for a key or a section that DLIO spells otherwise."""
    section, dot, rest = key.partition(".")
    key = DIALECT.section_aliases.get(section, section) + dot + rest
    return DIALECT.key_aliases.get(key, key) if dot else key


def _bare(key: str) -> str:
    """Return the workload's key that a field of a sweep stands for."""
    return key.partition(".")[2] if key.startswith(_SWEEP_SECTIONS) else key


def _scalar(text: Any) -> Any:
    if isinstance(text, list):
        return list(map(_scalar, text))
    if isinstance(text, str) and (_NUMBER.fullmatch(text) or text in ("true", "false")):
        return json.loads(text)
    return text


def _typed(key: str, text: Any) -> Any:
    """Return the value that a person would have written in the file for what they typed."""
    if not isinstance(text, str):
        return _scalar(text)
    if _types().get(key) == "text" or key.startswith("output.labels.") or is_secret_name(key):
        return text
    if key.startswith("launch.") and _types().get(key) == "list":
        return parse_words(key, text) if text.startswith("[") else text
    if key not in _types() and text.startswith("["):
        return _scalar(parse_words(key, text))
    return text if "$" in text else _scalar(value_from_text(key, text, DIALECT))


def _parsed(key: str, text: str) -> Any:
    """Return the value of a field. A variable's has commas between its values, and with quotes or brackets is YAML."""
    if key == "defaults":
        return [word.strip() for word in text.strip("[]").split(",") if word.strip()]
    if not key.startswith("variables."):
        return _typed(_bare(key), text)
    if re.search(r"""[][{}"']""", text):
        return parse_yaml(f"[{text}]".encode(errors="replace"), "this", "sweep")
    return [_typed(_bare(key), word.strip()) for word in text.split(",") if word.strip()] or None


def _spelled(key: str, value: Any) -> str:
    """Return a value as its field shows it."""
    if key.startswith("variables.") and isinstance(value, list):
        plain = ", ".join(_spelled(_bare(key), one) for one in value)
        with suppress(UsageError):
            if _parsed(key, plain) == value:
                return plain
        return ", ".join(yaml_editing.on_one_line(one, as_json=True) for one in value)
    if key == "defaults" and isinstance(value, list):
        return ", ".join(map(str, value))
    if value is False and _types().get(_bare(key), "").startswith("off"):  # YAML reads a bare `off` as false.
        return "off"
    return value if isinstance(value, str) else yaml_editing.on_one_line(value)


def _prefix(draft: Draft, tree: Mapping[Any, Any]) -> str:
    return "workload." if draft.kind == "workload" and documents.sections_of(tree) is not tree else ""


def set_value(draft: Draft, key: str, text: str) -> None:
    """Set a key to what was typed in its field. No text removes it."""
    if not _KEY.fullmatch(key):
        raise UsageError(f"{key!r} is no key. Write one such as reader.batch_size.")
    text = draft.masks.restore(text.strip())
    prefix = _prefix(draft, yaml_editing.read_tree(draft.text, draft.name, draft.kind))
    value = _parsed(key, text) if text else None
    if text and _bare(key) not in _types() and isinstance(values_of(draft).get(key), str) and "variables." not in key:
        value = text  # Only the file tells that a label, or a parameter of DLBS's, is text.
    draft.text = yaml_editing.with_value(draft.text, prefix + key, value, draft.kind, _own_spelling)


def values_of(draft: Draft) -> Parameters:
    """Return the keys that the file itself sets."""
    tree = yaml_editing.read_tree(draft.text, draft.name, draft.kind)
    return yaml_editing.leaves(documents.sections_of(tree) if _prefix(draft, tree) else tree, _own_spelling)


def _mistake(key: str, value: Any) -> str | None:
    """Return what is wrong with one key, whatever the others are."""
    try:
        if key.startswith("launch."):
            launch_from({key: value})
        elif key.partition(".")[0] in Workload.declared:
            load_workload(None, {key: value})
    except UsageError as error:
        return str(error) if str(error).startswith(_MISTAKES) else None
    return None


def _mistakes(values: Parameters) -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        is_varied = key.startswith("variables.") and isinstance(value, list)
        for one in value[:100] if is_varied else [value]:
            if "$" not in str(one) and key not in _SWEEP_OPTIONS and (message := _mistake(_bare(key), one)):
                yield key, message
                break


def _inherited(root: Path, draft: Draft, values: Parameters) -> Parameters:
    """Return the keys of the presets and files that the draft starts from."""
    if draft.kind == "workload":
        sources = documents.portable_workload(root, draft.name, draft.text).get("defaults") or []
    else:
        documents.check_sweep(root, draft.name, draft.text)
        named = values.get("workload")
        sources = [documents.workload_file(root, named)] if isinstance(named, str) else []
    inherited: Parameters = {}
    for source in sources:
        for _, tree in layers(find(source)) if source != "_self_" else ():
            inherited |= yaml_editing.leaves(tree, _own_spelling)
    return inherited


def _first_keys(values: Parameters) -> list[str]:
    switches = {key.removeprefix("workflow."): value for key, value in values.items() if key.startswith("workflow.")}
    workflow = WorkflowKeys()
    with suppress(ValueError):
        workflow = WorkflowKeys.validated(switches)
    wanted = workflow.by_name() | {
        "generate_data": workflow.makes_dataset,
        "train": workflow.train or workflow.makes_dataset,
    }
    return [key for switch, keys in _FIRST_KEYS.items() if wanted[switch] for key in keys]


def form(root: Path, draft: Draft) -> Json:
    """Return what the page shows in the fields. Raise UsageError if the text is not YAML."""
    values = values_of(draft)
    errors = dict(_mistakes(values))
    inherited: Parameters = {}
    try:
        inherited = _inherited(root, draft, values)
    except UsageError as error:
        errors["defaults" if draft.kind == "workload" else "workload"] = str(error)
    own = {_bare(key): value for key, value in values.items() if not key.startswith("variables.")}
    return {
        "values": {key: draft.masks.in_value(key, _spelled(key, value)) for key, value in values.items()},
        "inherited": redact({key: _spelled(key, value) for key, value in inherited.items()}),
        "first": _first_keys(inherited | own),
        "errors": errors,
    }
