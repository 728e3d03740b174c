"""From a preset or a YAML file, and overrides, to a workload or one clear message."""

import difflib
import os
import re
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from itertools import accumulate
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from dlio.errors import UsageError, failed
from dlio.units import parse_bytes
from dlio.workload.keys import checkpoint, dataset, storage
from dlio.workload.schema import Workload, declared_keys

_KEYS = dict(declared_keys())
_OTHER_NAMES = dataset.OTHER_NAMES | checkpoint.OTHER_NAMES | storage.OTHER_NAMES
_SECTIONS = {key[:dot] for key in (*_KEYS, *_OTHER_NAMES) for dot, mark in enumerate(key) if mark == "."}
_HINTS = "storage.mpiio_hints"
_LARGEST_FILE_BYTES, _MOST_DEPTH, _MOST_VALUES = 1 << 20, 32, 20_000


def load_workload(source: str | os.PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None) -> Workload:
    """Load a preset by name, a YAML file by path, or the defaults for None, and apply `overrides`.

    Overrides map dotted keys to values, as in `{"reader.batch_size": 8}`; nested mappings work too.
    """
    if not isinstance(source, str | os.PathLike | None):
        raise UsageError(f"a workload's source is a preset's name, a path or None, not {type(source).__name__}.")
    if not isinstance(overrides, Mapping | None):
        raise UsageError(f"overrides are a mapping from keys to values, not {type(overrides).__name__}.")
    values: dict[str, Any] = {}
    for key, value in () if source is None else _flatten(_read(_find(source)), f" in {os.fspath(source)}"):
        if key in values:
            raise UsageError(f"{key} is set twice in {source}, under two spellings. Remove one.")
        values[key] = value
    values.update(_flatten(overrides or {}, ""))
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
    shown = "" if key in storage.SECRET_KEYS else f" {values[key]!r}"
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
        key = f"{prefix}{name}"
        if key == _HINTS and not isinstance(value, Mapping | None):
            raise UsageError(f"{key}{where} holds names and values. Set each as {key}.NAME=VALUE.")
        if key.startswith(f"{_HINTS}."):
            yield key, value
            continue
        if key in {*_SECTIONS, _HINTS} and (value is None or isinstance(value, Mapping)):
            yield from _flatten(value or {}, where, f"{key}.")
            continue
        key = _OTHER_NAMES.get(key, key)
        if key in _SECTIONS:
            example = next(known for known in (*_KEYS, *_OTHER_NAMES) if known.startswith(f"{key}."))
            raise UsageError(f"{key}{where} is a section, not a key. Set one of its keys, such as {example}.")
        if key not in _KEYS:
            if isinstance(value, Mapping) and value:
                key = f"{key}.{next(iter(value))}"
            raise UsageError(f"unknown key {key}{where}. The nearest is {_nearest(key)}.")
        yield key, value


def _nearest(key: str) -> str:
    def likeness(known: str) -> float:
        pairs = (key, known), (key.rpartition(".")[2], known.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return max(_KEYS, key=likeness)


class _Loader(yaml.SafeLoader):
    """Refuses duplicate keys, deep nesting, and aliases that would unfold into a huge tree."""

    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self._depth, self._sizes = 0, dict[int, int]()

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        self._depth += 1
        if self._depth > _MOST_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"it nests more than {_MOST_DEPTH} deep", problem_mark=self.get_mark())
        alias, node = self.check_event(yaml.AliasEvent), super().compose_node(parent, index)
        assert node
        if not alias:
            inside = [] if isinstance(node, yaml.ScalarNode) else node.value
            parts = [part for entry in inside for part in (entry if isinstance(entry, tuple) else (entry,))]
            self._sizes[id(node)] = 1 + sum(self._sizes[id(part)] for part in parts)
        if self._sizes.get(id(node), _MOST_VALUES + 1) > _MOST_VALUES:  # an alias of its own ancestor has no size
            raise yaml.MarkedYAMLError(
                problem=f"it has more than {_MOST_VALUES:,} values", problem_mark=node.start_mark
            )
        self._depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for name, _ in node.value:
            if isinstance(name, yaml.ScalarNode):
                if name.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{name.value} is set twice", problem_mark=name.start_mark)
                seen.add(name.value)
        return super().construct_mapping(node, deep)


def _read(path: Path) -> Mapping[Any, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(_LARGEST_FILE_BYTES + 1)
        if len(text) > _LARGEST_FILE_BYTES:
            raise UsageError(f"{path} is not a workload: it exceeds the limit of 1 MiB.")
        if not text.startswith((b"\xff\xfe", b"\xfe\xff")):
            try:
                text.decode()
            except UnicodeDecodeError:
                text = text.decode("cp1252").encode()
        tree = yaml.load(text, _Loader)
    except OSError as error:
        raise UsageError(str(failed("read", path, error))) from None
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path} is not a valid workload{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not YAML text: {str(error).splitlines()[0]}.") from None
    if not isinstance(tree, Mapping | None):
        raise UsageError(f"{path} is not a workload: it should hold sections, such as `dataset:` and `reader:`.")
    return tree or {}


def _presets() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    installed = package / "presets"
    folder = installed if installed.is_dir() else package.parent / "workloads"  # the latter in a checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def preset_names() -> list[str]:
    """Return the names of the presets."""
    return list(_presets())


def preset_summary(name: str) -> str:
    """Return the comment that opens a preset."""
    return _presets()[name].read_text().splitlines()[0].removeprefix("# ")


def _find(source: str | os.PathLike[str]) -> Path:
    presets = _presets()
    if isinstance(source, str) and source in presets:
        return presets[source]
    path = Path(os.path.expanduser(source))
    if os.path.exists(path):
        return path
    nearest = difflib.get_close_matches(path.stem, presets, 1)
    hint = f"The nearest preset is {nearest[0]}." if nearest else "`dlio workloads` lists the presets."
    raise UsageError(f"there is no preset or file named {os.fspath(source)}. {hint}")


def value_from_text(key: str, text: str) -> Any:
    """Read a value of a command line. It is text, for the key's type to read, but for `null`, lists and mappings."""
    field = _KEYS.get(_OTHER_NAMES.get(key, key))
    is_list = field is not None and isinstance(field.default, tuple)
    if text.lower() == "null":
        return None
    if "{" in text and (is_list or key in _SECTIONS):
        try:
            return yaml.load(re.sub(r"([{,]\s*\w+:)", r"\1 ", text).encode(), _Loader)  # Hydra needs no space there
        except (yaml.YAMLError, ValueError):
            raise UsageError(f"bad value for {key}: its brackets should look like {{name: value, other: 2}}.") from None
    return text.strip("[]() ").replace(",", " ").split() if is_list else text
