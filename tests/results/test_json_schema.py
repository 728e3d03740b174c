import json
from pathlib import Path

import jsonschema
import pytest

from dlio.results.json_schema import result_schema
from dlio.results.models.run import RunResult
from tests.support import run

PUBLISHED = json.loads((Path(__file__).parents[2] / "docs" / "result.schema.json").read_text())


def described_fields(schema):
    objects = {"": schema} | schema["$defs"]
    return {
        (name, field): one["properties"][field]["description"]
        for name, one in objects.items()
        for field in one["properties"]
    }


def test_the_published_schema_describes_every_field():
    """Versions of pydantic spell a schema differently, so its whole text is not compared."""
    assert described_fields(PUBLISHED) == described_fields(result_schema()), "run `make docs`"


@pytest.mark.parametrize("schema", [PUBLISHED, result_schema()], ids=["published", "made"])
def test_a_result_meets_the_schema_and_loads_whole(schema):
    run(
        workflow={"generate_data": True, "evaluation": True, "checkpoint": True, "profiling": True},
        dataset={"num_files_train": 2, "num_files_eval": 1, "record_length_bytes": 1000},
        checkpoint={"num_checkpoints_read": 1, "asynchronous": True},
        train={"computation_time": 0.001},
        metric={"size_rule": "mlperf"},
        monitor={"frequency": 0.1},
    )
    stored = json.loads(Path("output/result.json").read_text())

    jsonschema.validate(stored, schema)
    assert RunResult.from_json(stored).to_json() == stored

    stored["train"]["samples"] = "many"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(stored, schema)
