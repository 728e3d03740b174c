"""JSON Schemas of files, for editors. They allow the spellings that the loader reads, and not only the types."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from dlio.workload import times
from dlio.workload.entry_points import added
from dlio.workload.keys.dataset import FORMATS
from dlio.workload.keys.storage import ENGINES
from dlio.workload.loading import WorkloadDialect
from dlio.workload.lookup import preset_names
from dlio.workload.schema import declared_keys
from dlio.workload.section import REQUIRED, Key
from dlio.workload.validation import schema_of
from dlio.workload.values import TIME_UNITS

Schema = dict[str, Any]

_NUMBER = r"^\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*"  # YAML 1.1 takes 1e-3 for text
_UNSET_OR_REFERENCE: Schema = {"type": ["null", "string"], "pattern": r"\$[{(]"}


def _sizes(ending: str) -> list[Schema]:
    with_a_unit = {"type": "string", "pattern": f"{_NUMBER}([KMGTPkmgtp][iI]?)?[bB]?{ending}$"}
    return [with_a_unit, {"type": "number", "minimum": 0, "not": {"multipleOf": 1}}]


# The further spellings that each `Before` accepts, by its function's name.
_SPELLINGS: dict[str, list[Schema]] = {
    "_number": [{"type": "string", "pattern": f"{_NUMBER}$"}],
    "_size": _sizes(""),
    "_rate": _sizes("(/s)?"),
    "_unset_if_negative": [{"const": -1}],
    "_zero_if_unset": [{"const": -1}],
    "_unlimited": [{"enum": [-1, "None", "none"]}],
    "_precision": [{"enum": ["fp32", "fp16", "bf16"]}],
    "_command": [{"type": "boolean"}],
    "in_seconds": [{"type": "string", "pattern": f"{_NUMBER}({'|'.join(TIME_UNITS)})?$"}],
    "_hint": [{"type": "boolean"}],
    "_named": [{"type": "string"}],
    "_one_or_many": [{"type": "string"}],
    "_words": [{"type": "string"}],
}


class LenientSchema(GenerateJsonSchema):
    """Generates a schema that also accepts what the validators convert, such as `4KiB` for a size."""

    def function_before_schema(self, schema: Any) -> Schema:
        plain = super().function_before_schema(schema)
        others = _SPELLINGS.get(schema["function"]["function"].__name__, [])
        if "off" in plain.get("enum", ()):
            others = [{"const": False}]
        return {"anyOf": [plain, *others]} if others else plain

    def typed_dict_field_schema(self, schema: Any) -> Schema:
        key = schema["metadata"]["key"]
        described = {"description": key.description} if key.description else {}
        default = {} if key.default is REQUIRED else {"default": self.encode_default(key.default)}
        return super().typed_dict_field_schema(schema) | described | default

    def str_schema(self, schema: Any) -> Schema:
        return super().str_schema(schema) | {"type": ["string", "number"]}


def reference(key: str) -> Schema:
    return {"$ref": f"#/$defs/{key}"}


def _or_unset(*schemas: Schema) -> Schema:
    return {"anyOf": [*schemas, reference("unset_or_later")]}


def lenient_schema(annotation: Any) -> Schema:
    return LenientSchema().generate(schema_of(annotation))


def definitions(fields: Iterable[tuple[str, Key]]) -> dict[str, Schema]:
    """Return a schema for each dotted key."""
    found = {"unset_or_later": _UNSET_OR_REFERENCE}
    for key, field in fields:
        schema = lenient_schema(field.checked_type)
        found[key] = {"description": field.description, "default": field.default, **_or_unset(schema)}
    return found


def workload_definitions(dialect: WorkloadDialect) -> tuple[dict[str, Schema], list[str]]:
    """Return the definitions, and the names among them that are a workload's keys."""
    keys = dict(declared_keys())
    found = definitions(keys.items())
    names = list(keys)
    found["dataset.format"] |= _or_unset({"enum": [*FORMATS, *added("formats")]})
    found["storage.engine"] |= _or_unset({"enum": [*ENGINES, *added("engines")]})
    for key, values in dialect.special_values.items():
        found[key]["anyOf"] += [{"const": value} for value in values]
    others = {
        alias: {**reference(key), "description": f"{dialect.name}'s name for `{key}`."}
        for alias, key in dialect.key_aliases.items()
    }
    others |= {key: {"description": f"A key of {dialect.name}'s."} for key in sorted(dialect.foreign_keys)}
    for key in sorted(times.PART_KEYS):
        time, _, part = key.rpartition(".")
        others[key] = reference(f"{time}_distribution") if part == "type" else _or_unset(*found[time]["anyOf"])
    return found | others, [*names, *others]


def nested(leaves: Mapping[str, Schema]) -> Schema:
    """Return the schema of a mapping in which dotted keys may be written whole, or as sections."""
    properties: Schema = {}
    for name in dict.fromkeys(key.partition(".")[0] for key in leaves):
        inner = {key.partition(".")[2]: leaf for key, leaf in leaves.items() if key.startswith(f"{name}.")}
        properties[name] = nested(inner) if inner else leaves[name]
        if inner and name in leaves:  # as a time is a number or a distribution
            properties[name] = {"if": {"type": "object"}, "then": properties[name], "else": leaves[name]}
    # Dotted keys are given as patterns, which an editor checks but does not offer as completions.
    dotted = {f"^{re.escape(key)}$": leaf for key, leaf in leaves.items() if "." in key}
    shape = {"properties": properties, "patternProperties": dotted, "additionalProperties": False}
    return {"type": ["object", "null"], **shape}


def document(title: str, root: Schema, defined: Mapping[str, Schema]) -> Schema:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": title, **root, "$defs": defined}


def workload_schema(dialect: WorkloadDialect) -> Schema:
    defined, keys = workload_definitions(dialect)
    root = nested({key: reference(key) for key in keys})
    properties = root["properties"]
    properties |= {old: {"$ref": f"#/properties/{new}"} for old, new in dialect.section_aliases.items()}
    properties["workload"] = {"$ref": "#"}  # as in a plan or a result
    properties["defaults"] = {
        "description": "Presets, or files beside this one, to start from.",
        "type": "array",
        "items": {"type": "string", "examples": preset_names()},
    }
    root["patternProperties"][r"^storage\.mpiio_hints\."] = True
    root["patternProperties"][r"^output\.labels\."] = True
    root["patternProperties"][r"^phases\."] = True
    return document("A dlio workload", root, defined)
