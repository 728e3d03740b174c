"""Reads the YAML of workload files. Only a run that has one imports this."""

import os
import re
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from dlio.encoding import decode_text
from dlio.errors import UsageError, failed
from dlio.workload.lookup import find

_LARGEST_FILE_BYTES = 1 << 20
_MOST_DEPTH = 32
_MOST_VALUES = 20_000
_MOST_FILES = 64


def _keep_labels_as_text(key: str, node: yaml.Node) -> None:
    """YAML would read the label `1.10` as 1.1, `007` as 7 and `no` as false."""
    if isinstance(node, yaml.ScalarNode):
        if key.startswith("output.labels.") and node.tag != "tag:yaml.org,2002:null":
            node.tag = "tag:yaml.org,2002:str"
    elif key.partition(".")[0] == "output" and isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            _keep_labels_as_text(f"{key}.{name.value}", value)
    elif key.startswith("output.labels."):  # the values that a sweep gives it
        for value in node.value:
            _keep_labels_as_text(key, value)


class _Loader(yaml.SafeLoader):
    """Refuses duplicate keys, deep nesting, and aliases that would unfold into a huge tree."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._sizes = dict[int, int]()

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        self._depth += 1
        if self._depth > _MOST_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"it nests more than {_MOST_DEPTH} deep", problem_mark=self.get_mark())
        alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        assert node
        if not alias:
            inside = [] if isinstance(node, yaml.ScalarNode) else node.value
            parts = [part for entry in inside for part in (entry if isinstance(entry, tuple) else (entry,))]
            self._sizes[id(node)] = 1 + sum(self._sizes[id(part)] for part in parts)
        if self._sizes.get(id(node), _MOST_VALUES + 1) > _MOST_VALUES:  # no size yet: the alias is inside itself
            raise yaml.MarkedYAMLError(
                problem=f"it has more than {_MOST_VALUES:,} values", problem_mark=node.start_mark
            )
        self._depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for name, value in node.value:
            if isinstance(name, yaml.ScalarNode):
                _keep_labels_as_text(name.value, value)
                if name.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{name.value} is set twice", problem_mark=name.start_mark)
                seen.add(name.value)
        return super().construct_mapping(node, deep)


class _SweepLoader(_Loader):
    """Reads `1:2`, such as a pair of GPUs, as text. YAML 1.1 would read it as 62, a number in base 60."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and re.fullmatch(r"\d+(:\d+)+", value):
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)


def _problem(error: yaml.MarkedYAMLError) -> str | None:
    """Return PyYAML's complaint. For a value that begins with * or !, PyYAML's own would quote it, even a secret."""
    if re.search("undefined (alias|tag)|for the tag", error.problem or ""):
        return "it names an alias or a tag that does not exist. Put quotes around a value that begins with * or !"
    if "character '\\t'" in (error.problem or ""):
        return "it has a tab, which YAML does not allow there. Indent with spaces"
    return error.problem


def parse_yaml(data: bytes, place: object, kind: str) -> Any:
    """Return the content of a YAML file. For messages, `place` names the file, and `kind` is "workload" or "sweep"."""
    if len(data) > _LARGEST_FILE_BYTES:
        raise UsageError(f"{place} is not a {kind}: it exceeds the limit of 1 MiB.")
    try:
        return yaml.load(decode_text(data), _SweepLoader if kind == "sweep" else _Loader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{place} is not a valid {kind}{line}: {_problem(error)}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{place} is not YAML text: {str(error).splitlines()[0]}.") from None


def is_empty(tree: Any) -> bool:
    """Return whether a file holds nothing, or only the headings of sections. `{}` is not written by accident."""
    if isinstance(tree, Mapping):
        return bool(tree) and all(section is None for section in tree.values())
    return tree is None


def _read(path: Path) -> Mapping[Any, Any]:
    try:
        with path.open("rb") as file:
            tree = parse_yaml(file.read(_LARGEST_FILE_BYTES + 1), path, "workload")
    except OSError as error:
        raise UsageError(str(failed("read", path, error))) from None
    if is_empty(tree):
        raise UsageError(f"{path} is empty: it sets no key. Restore it, or write a workload with `dlio init`.")
    if not isinstance(tree, Mapping):
        raise UsageError(f"{path} is not a workload: it should hold sections, such as `dataset:` and `reader:`.")
    inner = tree.get("workload")  # a plan, a result or another saved configuration holds its workload there
    return inner if isinstance(inner, Mapping) else tree


def default_names(value: Any, place: Path) -> list[str]:
    """Return the names in the `defaults` of the file at `place`."""
    names = value or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"`defaults` in {place} should list presets, or files beside it, such as [unet3d_h100].")
    return names


def file_beside(place: Path, name: str) -> Path | None:
    """Return the file that a name in `defaults` stands for, if it is beside `place`. That comes before a preset."""
    beside = place.parent / f"{name.removesuffix('.yaml')}.yaml"
    return beside if beside != place and os.path.isfile(beside) else None


def layers(path: Path) -> Iterator[tuple[Path, Mapping[Any, Any]]]:
    """Yield a file's sections, and those of the files that its `defaults` list names. Later ones override."""
    pending: list[tuple[Path, Mapping[Any, Any] | None]] = [(path, None)]
    files = 0
    while pending:
        place, tree = pending.pop()
        if tree is not None:
            yield place, tree
            continue
        if (files := files + 1) > _MOST_FILES:
            raise UsageError(f"the `defaults` of {path} go round in a circle, or name over {_MOST_FILES} files.")
        tree = dict(_read(place))
        names = default_names(tree.pop("defaults", None), place)
        for name in reversed(names if "_self_" in names else [*names, "_self_"]):
            if name == "_self_":
                pending.append((place, tree))
            else:
                pending.append((file_beside(place, name) or find(name), None))


def parse_brackets(key: str, text: str) -> Any:
    """Read a command line's list or mapping. Unlike in YAML, a colon needs no space after it."""
    try:
        return yaml.load(re.sub(r"([{,]\s*\w+:)", r"\1 ", text), _Loader)
    except (yaml.YAMLError, ValueError):
        raise UsageError(f"bad value for {key}: its brackets should look like {{name: value, other: 2}}.") from None


def parse_words(key: str, text: str) -> Any:
    """Read a command line's list as JSON or YAML has it. Each entry stays text, for the key's type to convert."""
    try:
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        raise UsageError(f'bad value for {key}: a list should look like [one, two] or ["one", "two"].') from None
