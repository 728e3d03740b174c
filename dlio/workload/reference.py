"""The keys in words, for `--help` and docs/keys.md."""

import json
from collections.abc import Iterable, Iterator
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from dlio.workload.schema import declared_keys
from dlio.workload.section import Key

_KINDS = {bool: "true, false", int: "whole number", float: "number", str: "text", tuple: "list", dict: "mapping"}


def _values(annotation: Any) -> str:
    origin = get_origin(annotation)
    if origin is Literal:
        return ", ".join(f'"{word}"' if len(word) == 1 else word for word in get_args(annotation))
    if origin in (Union, UnionType) and len(kinds := [one for one in get_args(annotation) if one is not NoneType]) > 1:
        return ", ".join(dict.fromkeys(map(_values, kinds)))
    if not origin and annotation not in _KINDS:
        return "text"
    return _KINDS.get(origin or annotation) or _values(get_args(annotation)[0])


def key_rows() -> Iterator[tuple[str, str, str, str]]:
    """Yield each key with its values, its default and its meaning."""
    return describe_fields(declared_keys())


def describe_fields(fields: Iterable[tuple[str, Key]]) -> Iterator[tuple[str, str, str, str]]:
    """Yield such a row for each of any keys that were made with `declare`."""
    for key, field in fields:
        is_size = key.endswith(
            ("bytes", "bytes_stdev", "bytes_resize", "chunk_size", "transfer_size", "bandwidth_limit")
        )
        default = field.default if isinstance(field.default, str) else json.dumps(field.default)
        yield key, "size" if is_size else _values(field.annotation), default, field.description or ""
