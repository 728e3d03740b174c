"""Writes the pages and the schema that follow from the code. `make docs` runs it, and a test checks its output."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints

from dlio.documents import Model
from dlio.results.json_schema import result_schema
from dlio.results.models.run import RunResult
from dlio.workload.reference import key_rows

GENERATED = "<!-- `make docs` writes this page from {}. -->"
TYPE_NAMES = {bool: "true, false", int: "whole number", float: "number", str: "text"}


def keys_page() -> Iterator[str]:
    yield GENERATED.format("dlio/workload/keys/")
    yield "# Keys\n\nEvery key of a [workload](workloads.md), by section."
    yield "A number of seconds may have a unit, as in `100ms`."
    section = None
    for key, values, default, meaning in sorted(key_rows(), key=lambda row: "." in row[0]):
        if section != (name := key.partition(".")[0] if "." in key else ""):
            section = name
            yield f"\n## `{section}`\n" if section else ""
            yield "| Key | Values | Default | Meaning |\n|---|---|---|---|"
        yield f"| `{key}` | {values} | `{default}` | {meaning} |"


def model_in(annotation: object) -> type[Model] | None:
    """Return the model that a field holds, alone or in a list."""
    if isinstance(annotation, type) and issubclass(annotation, Model):
        return annotation
    return next(filter(None, map(model_in, get_args(annotation))), None)


def type_name(annotation: object) -> str:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, UnionType):
        return type_name(float if float in arguments else next(one for one in arguments if one is not NoneType))
    if origin is Literal:
        return ", ".join(f"`{word}`" for word in arguments)
    if origin is dict:
        return "mapping"
    if model := model_in(annotation):
        return "list of " * bool(origin) + link(model)
    return "list" if origin else TYPE_NAMES[annotation]


def link(model: type[Model]) -> str:
    return f"[{model.__name__}](#{model.__name__.lower()})"


def models_below(model: type[Model]) -> Iterator[type[Model]]:
    yield model
    for annotation in get_type_hints(model).values():
        if inner := model_in(annotation):
            yield from models_below(inner)


def model_section(model: type[Model], shown: dict[dataclasses.Field, type[Model]]) -> Iterator[str]:
    """`shown` has the fields that earlier sections list, so that an inherited one is listed once."""
    fields = dataclasses.fields(model)
    yield f"\n## {model.__name__}\n\n{model.__doc__}"
    if inherited := [field for field in fields if field in shown]:
        kin = shown[inherited[0]]
        names = {field.name for field in fields}
        lacks = ", ".join(f"`{field.name}`" for field in dataclasses.fields(kin) if field.name not in names)
        yield f"It has the fields of {link(kin)}{lacks and f' except {lacks}'}."
    own = [field for field in fields if field not in shown]
    if own:
        yield "\n| Field | Type | Meaning |\n|---|---|---|"
    for field in own:
        shown[field] = model
        yield f"| `{field.name}` | {type_name(get_type_hints(model)[field.name])} | {field.metadata['description']} |"


def result_page() -> Iterator[str]:
    yield GENERATED.format("dlio/results/models/")
    yield "# Result fields\n"
    yield "Every field of [`result.json`](results.md). A figure that could not be measured is `null`."
    yield "[`result.schema.json`](result.schema.json) is the JSON Schema, which `dlio init --schema result` prints too."
    shown: dict[dataclasses.Field, type[Model]] = {}
    for model in dict.fromkeys(models_below(RunResult)):
        yield from model_section(model, shown)


def generated_files() -> dict[str, str]:
    """Return each file's text, by its name."""
    return {
        "keys.md": "\n".join(keys_page()) + "\n",
        "result-fields.md": "\n".join(result_page()) + "\n",
        "result.schema.json": json.dumps(result_schema(), indent=1) + "\n",
    }


if __name__ == "__main__":
    for name, text in generated_files().items():
        Path(__file__).with_name(name).write_text(text)
