"""The JSON Schema of a sweep's file, for editors."""

import re
from collections.abc import Iterable, Mapping

from dlio.study.launch.keys import Launch
from dlio.study.sweep.config import Sweep
from dlio.study.sweep.translators import SweepTranslators
from dlio.workload.json_schema import (
    Schema,
    definitions,
    document,
    lenient_schema,
    nested,
    reference,
    workload_definitions,
)
from dlio.workload.lookup import preset_names


def _parameters(leaves: Mapping[str, Schema], translated: Iterable[str]) -> Schema:
    """Offer the keys dotted too, as sweeps usually write them. Outside dlio's own sections, any name is allowed."""
    ours = {key.partition(".")[0] for key in leaves if "." in key} - {name.partition(".")[0] for name in translated}
    others = rf"^(?!({'|'.join(map(re.escape, sorted(ours)))})\.)|^storage\.mpiio_hints\.|^output\.labels\.|^phases\."
    tree = nested(leaves)
    return tree | {"properties": tree["properties"] | leaves, "patternProperties": {others: True}}


def sweep_schema(translators: SweepTranslators) -> Schema:
    defined, keys = workload_definitions(translators.workload)
    translated = translators.parameters.types
    launch = {f"launch.{name}": field for name, field in Launch.declared.items()}
    defined |= definitions(launch.items())
    references = {key: reference(key) for key in (*keys, *launch)}

    def either(key: str, *others: Schema) -> Schema:
        return {
            "description": defined[key].get("description", ""),
            "anyOf": [references[key], translators.parameters.declaration_schema, *others],
        }

    root = lenient_schema(Sweep)
    defined |= {"parameters": _parameters({key: either(key) for key in references}, translated)}
    defined["variables"] = _parameters(
        {key: either(key, {"type": "array", "items": references[key]}) for key in references}, translated
    )
    own = root["properties"]
    extension = own["extensions"]["items"]["properties"]
    for properties, name in ((own, "parameters"), (own, "variables"), (extension, "parameters")):
        properties[name] = {"description": properties[name]["description"], **reference(name)}
    own["experiments"]["items"] = reference("parameters")
    extension["cases"]["items"] = reference("parameters")
    own["workload"]["examples"] = preset_names()
    return document("A dlio sweep", root, defined)
