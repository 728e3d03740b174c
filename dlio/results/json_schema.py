"""The JSON Schema of `result.json`, made from its models."""

from dlio.documents import Json, adapter
from dlio.results.models.run import RunResult


def result_schema() -> Json:
    """Return a schema that every stored result of this version meets. A field that older ones lack is optional."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | adapter(RunResult).json_schema()
