"""From a preset or a YAML file, and overrides, to a workload or one clear message."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, reduce
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import ValidationError

from dlio.errors import UnknownKeyError, UsageError
from dlio.redaction import redact, remember
from dlio.units import parse_bytes
from dlio.workload import times
from dlio.workload.keys import storage
from dlio.workload.keys.checkpoint import with_bounded_room
from dlio.workload.keys.inference import without_refused_odirect
from dlio.workload.lookup import find
from dlio.workload.schema import Workload, declared_keys
from dlio.workload.validation import requirement

Parameters = dict[str, Any]  # a user's own names and values, as in a file or on a command line

_KEYS = dict(declared_keys())
_HINTS = "storage.mpiio_hints"
_LABELS = "output.labels"
_LABEL_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_LONGEST_LABEL = 1000
_PHASES = "phases"  # The keys below this are checked by the phase that they belong to.


class WorkloadDialect(NamedTuple):
    """Another tool's ways to write a workload, which the loader accepts beside dlio's own."""

    name: str = ""  # the tool's
    key_aliases: Mapping[str, str] = {}  # from its key to ours
    section_aliases: Mapping[str, str] = {}
    refused_keys: Mapping[str, str] = {}  # each with the reason
    foreign_keys: frozenset[str] = frozenset()  # with no key of ours that means the same. Only `translate` sees them.
    special_values: Mapping[str, tuple[str | int, ...]] = {}  # values outside a key's type, which `translate` replaces
    reference_prefixes: tuple[str, ...] = ()  # how each `${...}` that `interpolate` fills in begins
    environment_reference: str = ""  # a format that makes such a reference from an environment variable's name
    interpolate: Callable[[Parameters], None] = lambda values: None  # both change the values by dotted key, in place
    translate: Callable[[Parameters], list[str]] = lambda values: []  # It returns warnings.

    def sections(self) -> frozenset[str]:
        """Return the dotted name of every section, ours and the other tool's."""
        return _sections((*self.key_aliases, *self.foreign_keys))


NATIVE = WorkloadDialect()


@cache
def _sections(aliases: tuple[str, ...]) -> frozenset[str]:
    keys = (*_KEYS, *aliases, *times.PART_KEYS)
    return frozenset(key[:dot] for key in keys for dot, mark in enumerate(key) if mark == ".")


def load_workload(
    source: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    dialect: WorkloadDialect = NATIVE,
) -> Workload:
    """Load a preset by name, a YAML file by path, or the defaults for None, and apply `overrides`.

    For what a user wrote, pass the dialect of `dlio.compat`, as `dlio.api.load_workload` does.
    """
    if not isinstance(source, str | os.PathLike | None):
        raise UsageError(f"a workload's source is a preset's name, a path or None, not {type(source).__name__}.")
    if not isinstance(overrides, Mapping | None):
        raise UsageError(f"overrides are a mapping from keys to values, not {type(overrides).__name__}.")
    values: Parameters = {}
    for path, tree in () if source is None else _layers(source):
        layer: Parameters = {}
        for key, value in flatten(tree, dialect, f" in {path}"):
            if key in layer:
                raise UsageError(f"{key} is set twice in {path}, under two spellings. Remove one.")
            layer[key] = value
        times.override(values, layer)
    overridden = dict(flatten(overrides or {}, dialect, ""))
    times.override(values, overridden)
    dialect.interpolate(values)
    remember(values)
    times.fold(values)
    warnings = dialect.translate(values)
    values = {key: value for key, value in values.items() if key not in dialect.foreign_keys}
    nested: Parameters = {"dialect_warnings": warnings} if warnings else {}
    for key, value in values.items():
        if value is not None and key.startswith(f"{_HINTS}."):
            hints = nested.setdefault("storage", {}).setdefault("mpiio_hints", {})
            hints[key.removeprefix(f"{_HINTS}.")] = _hint(key, value)
        elif value is not None and key.startswith(f"{_LABELS}."):
            labels = nested.setdefault("output", {}).setdefault("labels", {})
            labels[key.removeprefix(f"{_LABELS}.")] = _label(key, value)
        elif value is not None:
            *sections, name = key.split(".")
            reduce(lambda tree, section: tree.setdefault(section, {}), sections, nested).setdefault(name, value)
    try:
        workload = with_bounded_room(storage.rooted(Workload.validated(nested)))
    except ValidationError as error:
        raise UsageError(_explain(error.errors()[0], values)) from None
    return without_refused_odirect(workload, values, overridden)


def _layers(source: str | os.PathLike[str]) -> Iterator[tuple[Path, Mapping[Any, Any]]]:
    from dlio.workload.files import layers

    return layers(find(source))


def _explain(problem: Mapping[str, Any], values: Mapping[str, Any]) -> str:
    path = [str(part) for part in problem["loc"]]
    key = next((key for key in accumulate(path, "{}.{}".format) if key in values), None)
    wanted = requirement(problem)
    if key is None:  # the error is from a section's check across its keys, and already names them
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


def _label(key: str, value: Any) -> str:
    if not _LABEL_NAME.fullmatch(key.removeprefix(f"{_LABELS}.")):
        raise UsageError(f"{key!r} is no label. Its name is a letter, and then up to 63 letters, digits, _ and -.")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if isinstance(value, Mapping | list | tuple) or not 0 < len(text) <= _LONGEST_LABEL or not text.isprintable():
        raise UsageError(f"bad value for {key}: it should be one line of text, of 1 to {_LONGEST_LABEL:,} characters.")
    return text


def flatten(
    tree: Mapping[Any, Any], dialect: WorkloadDialect, where: str, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield each value under its dotted key. `where` names the file in messages."""
    sections = dialect.sections()
    for name, value in tree.items():
        section, dot, rest = f"{prefix}{name}".partition(".")
        key = dialect.section_aliases.get(section, section) + dot + rest
        if key in dialect.refused_keys:
            raise UsageError(f"{key}{where} cannot be honoured: {dialect.refused_keys[key]}.")
        if key in times.PART_KEYS or (key in times.TIMES and not (value and isinstance(value, Mapping))):
            yield key, None if value == {} else value
            continue
        if key.partition(".")[0] == _PHASES:
            if isinstance(value, Mapping) and key.count(".") < 2:
                if key != _PHASES and not value:
                    yield key, {}  # A phase that is named runs, even with all its keys at their defaults.
                yield from flatten(value, dialect, where, f"{key}.")
            elif key.count(".") == 2 or value is None:
                yield key, value
            else:
                raise UsageError(f"{key}{where} is no key. Set those of an added phase as {_PHASES}.NAME.KEY=VALUE.")
            continue
        if key in (_HINTS, _LABELS) and not isinstance(value, Mapping | None):
            raise UsageError(f"{key}{where} holds names and values. Set each as {key}.NAME=VALUE.")
        if key.startswith((f"{_HINTS}.", f"{_LABELS}.")):
            yield key, value
            continue
        if (key in sections or key in (_HINTS, _LABELS)) and (value is None or isinstance(value, Mapping)):
            yield from flatten(value or {}, dialect, where, f"{key}.")
            continue
        key = dialect.key_aliases.get(key, key)
        if key in sections:
            example = next(known for known in (*_KEYS, *dialect.key_aliases) if known.startswith(f"{key}."))
            raise UsageError(f"{key}{where} is a section, not a key. Set one of its keys, such as {example}.")
        if key not in _KEYS and key not in dialect.foreign_keys:
            if isinstance(value, Mapping) and value:
                key = f"{key}.{next(iter(value))}"
            raise UnknownKeyError(f"unknown key {key}{where}. The nearest is {_nearest(key)}.")
        yield key, value


def _nearest(key: str) -> str:
    import difflib  # only an error needs it

    def likeness(known: str) -> float:
        pairs = (key, known), (key.rpartition(".")[2], known.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return max((*_KEYS, *sorted(times.PART_KEYS)), key=likeness)


def value_from_text(key: str, text: str, dialect: WorkloadDialect = NATIVE) -> Any:
    """Read a value from a command line. `null`, lists and mappings are parsed; the key's type converts the rest."""
    field = _KEYS.get(dialect.key_aliases.get(key, key))
    is_list = field is not None and isinstance(field.default, tuple)
    if text.lower() == "null":
        return None
    if key.startswith(f"{_LABELS}."):
        return text
    if "{" in text.replace("${", "") and (is_list or key in dialect.sections()):
        from dlio.workload.files import parse_brackets

        return parse_brackets(key, text)
    if key == "dataset.key":  # Only brackets make a list here, since a column's name may hold a comma or a space.
        is_list = text.strip().startswith("[")
    if is_list and text.strip().startswith("[") and (key == "dataset.key" or any(mark in text for mark in "'\"")):
        from dlio.workload.files import parse_words

        return parse_words(key, text)
    return text.strip("[]() ").replace(",", " ").split() if is_list else text
