"""The commented YAML that `dlio init` writes."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from dlio.study.launch.keys import Launch
from dlio.study.sweep.config import Sweep
from dlio.workload import Parameters
from dlio.workload.schema import declared_keys

_MEANINGS = {key: field.description for key, field in (*declared_keys(), *Sweep.declared.items())}
_MEANINGS |= {f"launch.{name}": field.description for name, field in Launch.declared.items()}
_MEANINGS["defaults"] = "The preset to start from. The keys below override it."
_WIDTH = 100


def _on_one_line(value: Any) -> str:
    text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=2**30).strip()[1:-1]
    return text if text.isprintable() else json.dumps(value)


def _lines(tree: Mapping[str, Any], prefix: str, indent: str) -> Iterator[str]:
    for name, value in tree.items():
        section = isinstance(value, dict) and value
        if not indent:
            yield ""
        meaning = (_MEANINGS.get(prefix + name) or "").replace("`", "")
        yield from (f"{indent}# {line}" for line in textwrap.wrap(meaning, _WIDTH - len(indent)))
        if section:
            yield f"{indent}{_on_one_line(name)}:"
            holds_whole_keys = name in ("parameters", "variables")
            yield from _lines(value, "" if holds_whole_keys else f"{prefix}{name}.", indent + "  ")
        else:
            yield f"{indent}{_on_one_line(name)}: {_on_one_line(value)}"


def in_sections(values: Mapping[str, Any]) -> Parameters:
    """Nest dotted keys one level deep."""
    tree: Parameters = {}
    for key, value in values.items():
        section, _, name = key.partition(".")
        if name and isinstance(tree.setdefault(section, {}), dict):
            tree[section][name] = value
        else:
            tree[key] = value
    return tree


def commented(tree: Mapping[str, Any], schema: str, heading: str) -> str:
    """Return YAML with each key's meaning above it, whose first line points editors to the file `schema`."""
    return "\n".join([f"# yaml-language-server: $schema={schema}", f"# {heading}", *_lines(tree, "", ""), ""])
