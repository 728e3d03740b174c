"""Changes one key of a YAML or JSON file, and leaves every other character as it is.

A library that loads and dumps the file would indent it anew, and drop the comments after a key that is removed.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import yaml

from dlio.errors import UsageError
from dlio.workload import Parameters
from dlio.workload.files import is_empty, parse_yaml

# Returns the one spelling of a key or a section that has several.
Spelling = Callable[[str], str]


class _Entry(NamedTuple):
    """A key in a mapping of the file."""

    key: str  # dotted, from the top
    name: yaml.Node
    value: yaml.Node
    mapping: yaml.MappingNode


def leaves(tree: Mapping[Any, Any], spelling: Spelling, prefix: str = "") -> Parameters:
    """Return the values that are set, by dotted key."""
    found: Parameters = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            found |= leaves(value, spelling, f"{prefix}{name}.")
        elif value is not None:
            found[spelling(f"{prefix}{name}")] = value
    return found


def _json_text(value: Any) -> str:
    """Return JSON that YAML reads alike. To YAML, 1e-05 is text and 1.0e-05 a number."""
    text = json.dumps(value, default=str)
    string_or_short_float = r'"(?:\\.|[^"\\])*"|(?<![\d.])(\d+)(?=e)'
    return re.sub(string_or_short_float, lambda match: f"{match[1]}.0" if match[1] else match[0], text)


def on_one_line(value: Any, *, as_json: bool = False) -> str:
    text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=2**30, sort_keys=False)
    text = text.strip()[1:-1]
    if isinstance(value, str) and re.fullmatch(r"\d+(:\d+)+", value):
        return json.dumps(value)
    return text if text.isprintable() and not as_json else _json_text(value)


def _entries(mapping: yaml.MappingNode, prefix: str = "") -> Iterator[_Entry]:
    for name, value in mapping.value:
        yield _Entry(f"{prefix}{name.value}", name, value, mapping)
        if isinstance(value, yaml.MappingNode):
            yield from _entries(value, f"{prefix}{name.value}.")


class _File:
    """The text of a file, and where its keys lie. Each method returns the text after one change."""

    def __init__(self, text: str, spelling: Spelling) -> None:
        self._text = text
        self._spelling = spelling
        self._as_json = text.lstrip().startswith("{")
        root = yaml.compose(text, yaml.SafeLoader)
        self._root = root if isinstance(root, yaml.MappingNode) else None
        self._entries = list(_entries(self._root)) if self._root else []

    def _end(self, node: yaml.Node) -> int:
        """Return where a value's last character is. The parser counts in the comments after a block."""
        if isinstance(node, yaml.CollectionNode) and not node.flow_style:
            last = node.value[-1]
            return self._end(last[1] if isinstance(last, tuple) else last)
        return len(self._text[: node.end_mark.index].rstrip())

    def _line_end(self, index: int) -> int:
        return index + len(self._text[index:].partition("\n")[0])

    def _spliced(self, start: int, end: int, new: str) -> str:
        return self._text[:start] + new + self._text[end:]

    def _find(self, key: str) -> _Entry | None:
        return next((entry for entry in self._entries if self._spelling(entry.key) == key), None)

    def _pair(self, key: str, value: Any) -> str:
        return f"{on_one_line(key, as_json=self._as_json)}: {on_one_line(value, as_json=self._as_json)}"

    def _added(self, mapping: yaml.MappingNode, key: str, value: Any) -> str:
        if mapping.flow_style and not mapping.value:
            return self._spliced(mapping.start_mark.index, mapping.end_mark.index, f"{{{self._pair(key, value)}}}")
        name, last = mapping.value[-1]
        new_line = "\n" + " " * name.start_mark.column
        end = self._end(last)
        if mapping.flow_style:
            separator = new_line if name.start_mark.line > mapping.start_mark.line else " "
            return self._spliced(end, end, f",{separator}{self._pair(key, value)}")
        end = self._line_end(end)
        return self._spliced(end, end, new_line + self._pair(key, value))

    def _in_new_section(self, key: str, value: Any) -> str:
        section, dot, name = key.partition(".")
        if self._root and (self._root.flow_style or not dot):
            return self._added(self._root, *((section, {name: value}) if dot else (key, value)))
        lines = f"{on_one_line(section)}:\n  {self._pair(name, value)}" if dot else self._pair(key, value)
        before = self._text.rstrip("\n")
        return f"{before}\n{lines}\n" if before else f"{lines}\n"

    def with_value(self, key: str, value: Any) -> str:
        if entry := self._find(key):
            colon = self._text.index(":", entry.name.end_mark.index) + 1
            return self._spliced(colon, self._end(entry.value), " " + on_one_line(value, as_json=self._as_json))
        for length in range(key.count("."), 0, -1):
            parts = key.split(".")
            section = self._find(".".join(parts[:length]))
            rest = ".".join(parts[length:])
            if section and isinstance(section.value, yaml.MappingNode):
                return self._added(section.value, rest, value)
            if section and section.value.tag.endswith(":null"):  # a heading with nothing below it
                if section.value.value or section.mapping.flow_style:
                    return self.with_value(self._spelling(section.key), {rest: value})
                end = self._line_end(section.name.end_mark.index)
                return self._spliced(
                    end, end, f"\n{' ' * (section.name.start_mark.column + 2)}{self._pair(rest, value)}"
                )
            if section and self._root:  # It has a plain value, as in `model: unet3d`.
                return self._added(self._root, key, value)
        return self._in_new_section(key, value)

    def without(self, key: str) -> str:
        """Remove a key, and a section that has no other. Comments stay."""
        entry = self._find(key)
        return self._removed(entry) if entry else self._text

    def _removed(self, entry: _Entry) -> str:
        start = entry.name.start_mark.index
        end = self._end(entry.value)
        if entry.mapping.flow_style:
            comma = re.compile(r"\s*,\s*").match(self._text, end)
            if comma:
                return self._spliced(start, comma.end(), "")
            return re.sub(r",\s*\Z", "", self._text[:start]) + self._text[end:]
        line_start = self._text.rfind("\n", 0, start) + 1
        if comment := self._text[end : self._line_end(end)].strip():
            return self._spliced(start, self._line_end(end), comment)
        parent = next((one for one in self._entries if one.value is entry.mapping), None)
        is_bare = parent and "#" not in self._text[parent.name.end_mark.index : start]
        if parent and is_bare and len(entry.mapping.value) == 1:
            return self._removed(parent)
        return self._spliced(line_start, self._line_end(end) + 1, "")


def read_tree(text: str, place: str, kind: str) -> Mapping[Any, Any]:
    """Return the sections of a workload or a sweep. `place` names the file in messages."""
    # JSON may be indented with tabs, which YAML does not allow.
    tree = parse_yaml(_untabbed(text).encode(errors="replace"), place, kind)
    if not isinstance(tree, Mapping | None):
        raise UsageError(f"{place} is not a {kind}: it should hold sections, each with a name and a colon.")
    return tree or {}


def is_blank(text: str, place: str) -> bool:
    """Return whether the terminal would refuse a workload as empty."""
    return is_empty(parse_yaml(_untabbed(text).encode(errors="replace"), place, "workload"))


def _untabbed(text: str) -> str:
    return text.replace("\t", "    ") if text.lstrip().startswith("{") else text


def with_value(text: str, key: str, value: Any, kind: str, spelling: Spelling) -> str:
    """Return the text in which `key` has `value`, or is removed for None. Refuse if any other key would change."""
    before = leaves(read_tree(text, "the file", kind), spelling)
    if before.get(key) == value and type(before.get(key)) is type(value):
        return text
    others = {name: old for name, old in before.items() if not f"{name}.".startswith(f"{key}.")}
    wanted = others | leaves({key: value}, spelling)
    try:
        file = _File(_untabbed(text), spelling)
        changed = file.without(key) if value is None else file.with_value(key, value)
        if str(sorted(leaves(read_tree(changed, "", kind), spelling).items())) == str(sorted(wanted.items())):
            return changed
    except (UsageError, yaml.YAMLError):
        pass
    raise UsageError(
        f"the form cannot change {key} alone, as where it has an anchor or an alias. Change it in the text."
    )
