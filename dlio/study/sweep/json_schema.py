"""The JSON Schema of a sweep's file, for editors."""

import re
from collections.abc import Mapping

from dlio.study.launch.keys import Launch
from dlio.study.sweep.config import Sweep
from dlio.workload.json_schema import Lenient, Schema, definitions, document, nested, reference, workload_definitions
from dlio.workload.lookup import preset_names

_LONG_FORM = {"type": "object", "required": ["val"]}  # DLBS's


def _parameters(leaves: Mapping[str, Schema]) -> Schema:
    """Dotted keys are the usual spelling here. Any name outside our own sections is DLBS's, or a label."""
    ours = {key.partition(".")[0] for key in leaves if "." in key} - {"monitor"}
    others = rf"^(?!({'|'.join(map(re.escape, sorted(ours)))})\.)|^storage\.mpiio_hints\."
    tree = nested(leaves)
    return tree | {"properties": tree["properties"] | leaves, "patternProperties": {others: True}}


def sweep_schema() -> Schema:
    defined, keys = workload_definitions()
    launch = {f"launch.{name}": field for name, field in Launch.model_fields.items()}
    defined |= definitions(launch.items())
    one = {key: reference(key) for key in (*keys, *launch)}

    def either(key: str, *others: Schema) -> Schema:
        return {"description": defined[key].get("description", ""), "anyOf": [one[key], _LONG_FORM, *others]}

    root = Sweep.model_json_schema(schema_generator=Lenient)
    defined |= root.pop("$defs") | {"parameters": _parameters({key: either(key) for key in one})}
    defined["variables"] = _parameters({key: either(key, {"type": "array", "items": one[key]}) for key in one})
    own = root["properties"]
    extension = defined["Extension"]["properties"]
    for properties, name in ((own, "parameters"), (own, "variables"), (extension, "parameters")):
        properties[name] = {"description": properties[name]["description"], **reference(name)}
    own["experiments"]["items"] = reference("parameters")
    extension["cases"]["items"] = reference("parameters")
    own["workload"]["examples"] = preset_names()
    return document("A dlio sweep", root, defined)
