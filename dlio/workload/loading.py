"""From a preset or a YAML file, and overrides, to a workload or one clear message."""

import difflib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from itertools import accumulate
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dlio.errors import UnknownKeyError, UsageError
from dlio.redaction import redact, remember
from dlio.units import parse_bytes
from dlio.workload import times
from dlio.workload.keys import storage
from dlio.workload.lookup import find
from dlio.workload.schema import Workload, declared_keys
from dlio.workload.spellings import OTHER_NAMES, OTHER_SECTIONS, REFUSED, interpolate, translate

_KEYS = dict(declared_keys())
_SECTIONS = {
    key[:dot] for key in (*_KEYS, *OTHER_NAMES, *times.PART_KEYS) for dot, mark in enumerate(key) if mark == "."
}
_HINTS = "storage.mpiio_hints"


def load_workload(source: str | os.PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None) -> Workload:
    """Load a preset by name, a YAML file by path, or the defaults for None, and apply `overrides`.

    Overrides map dotted keys to values, as in `{"reader.batch_size": 8}`; nested mappings work too.
    """
    if not isinstance(source, str | os.PathLike | None):
        raise UsageError(f"a workload's source is a preset's name, a path or None, not {type(source).__name__}.")
    if not isinstance(overrides, Mapping | None):
        raise UsageError(f"overrides are a mapping from keys to values, not {type(overrides).__name__}.")
    values: dict[str, Any] = {}
    for path, tree in () if source is None else _layers(source):
        layer: dict[str, Any] = {}
        for key, value in _flatten(tree, f" in {path}"):
            if key in layer:
                raise UsageError(f"{key} is set twice in {path}, under two spellings. Remove one.")
            layer[key] = value
        times.override(values, layer)
    times.override(values, dict(_flatten(overrides or {}, "")))
    interpolate(values)
    remember(values)
    times.fold(values)
    translate(values)
    nested: dict[str, Any] = {}
    for key, value in values.items():
        if value is not None and key.startswith(f"{_HINTS}."):
            hints = nested.setdefault("storage", {}).setdefault("mpiio_hints", {})
            hints[key.removeprefix(f"{_HINTS}.")] = _hint(key, value)
        elif value is not None:
            *sections, name = key.split(".")
            reduce(lambda tree, section: tree.setdefault(section, {}), sections, nested)[name] = value
    try:
        return storage.rooted(Workload.model_validate(nested))
    except ValidationError as error:
        raise UsageError(_explain(error.errors()[0], values)) from None


def _layers(source: str | os.PathLike[str]) -> Iterator[tuple[Path, Mapping[Any, Any]]]:
    from dlio.workload.files import layers

    return layers(find(source))


def _explain(problem: Mapping[str, Any], values: Mapping[str, Any]) -> str:
    path = [str(part) for part in problem["loc"]]
    key = next((key for key in accumulate(path, "{}.{}".format) if key in values), None)
    wanted = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable to")[0]
    if key is None:  # a section's own check of its keys, whose message is whole
        return f"{wanted}."
    inside = path[key.count(".") + 1 :]
    if problem["type"] == "tuple_type" and not inside:
        wanted = "should be a list, such as [3,224,224]"
    if len(inside) > 1 and inside[0].isdigit():
        return f"bad entry {int(inside[0]) + 1} of {key}: {'.'.join(inside[1:])}: {wanted}."
    shown = "" if key in storage.SECRET_KEYS else f" {redact({key: values[key]})[key]!r}"
    return f"bad value{shown} for {key}: it {wanted}."


def _hint(key: str, value: Any) -> Any:
    """MPI libraries take `4MiB` for 4 bytes, and crash on 0, so sizes go to them as plain positive numbers."""
    if value == "":
        raise UsageError(f"bad value '' for {key}: it should not be empty.")
    if not key.endswith(("buffer_size", "block_size", "striping_unit")):
        return value
    with suppress(ValueError):
        if 0 < (size := parse_bytes(str(value))) < 2**31:
            return size
    raise UsageError(f"bad value {value!r} for {key}: it should be a size from 1 byte to under 2GiB, such as 4MiB.")


def _flatten(tree: Mapping[Any, Any], where: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        section, dot, rest = f"{prefix}{name}".partition(".")
        key = OTHER_SECTIONS.get(section, section) + dot + rest
        if key in REFUSED:
            raise UsageError(f"{key}{where} cannot be honoured: {REFUSED[key]}.")
        if key in times.PART_KEYS or (key in times.TIMES and not (value and isinstance(value, Mapping))):
            yield key, None if value == {} else value
            continue
        if key == _HINTS and not isinstance(value, Mapping | None):
            raise UsageError(f"{key}{where} holds names and values. Set each as {key}.NAME=VALUE.")
        if key.startswith(f"{_HINTS}."):
            yield key, value
            continue
        if key in {*_SECTIONS, _HINTS} and (value is None or isinstance(value, Mapping)):
            yield from _flatten(value or {}, where, f"{key}.")
            continue
        key = OTHER_NAMES.get(key, key)
        if key in _SECTIONS:
            example = next(known for known in (*_KEYS, *OTHER_NAMES) if known.startswith(f"{key}."))
            raise UsageError(f"{key}{where} is a section, not a key. Set one of its keys, such as {example}.")
        if key not in _KEYS:
            if isinstance(value, Mapping) and value:
                key = f"{key}.{next(iter(value))}"
            raise UnknownKeyError(f"unknown key {key}{where}. The nearest is {_nearest(key)}.")
        yield key, value


def _nearest(key: str) -> str:
    def likeness(known: str) -> float:
        pairs = (key, known), (key.rpartition(".")[2], known.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return max((*_KEYS, *sorted(times.PART_KEYS)), key=likeness)


def value_from_text(key: str, text: str) -> Any:
    """Read a value of a command line. It is text, for the key's type to read, but for `null`, lists and mappings."""
    field = _KEYS.get(OTHER_NAMES.get(key, key))
    is_list = field is not None and isinstance(field.default, tuple)
    if text.lower() == "null":
        return None
    if "{" in text.replace("${", "") and (is_list or key in _SECTIONS):
        from dlio.workload.files import parse_brackets

        return parse_brackets(key, text)
    return text.strip("[]() ").replace(",", " ").split() if is_list else text
