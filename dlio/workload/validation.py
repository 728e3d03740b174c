"""Turns the annotation of a key into a validator of pydantic-core's.

pydantic itself does this for its models. Importing it and building those took a third of a short run, and 9 MiB.
"""

import functools
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, cast, get_args, get_origin

from pydantic_core import CoreSchema, SchemaValidator, core_schema

_PLAIN_TYPES = {bool: "bool", int: "int", float: "float", str: "str", Any: "any"}
_CONSTRAINTS = {
    "int": ("ge", "gt", "le", "lt"),
    "float": ("ge", "gt", "le", "lt", "allow_inf_nan"),
    "str": ("min_length", "max_length", "pattern"),
    "tuple": ("min_length", "max_length"),
}


class Converter:
    """Stands in an `Annotated`. Its function returns the value that it was given or another, or raises a ValueError."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def around(self, schema: CoreSchema) -> CoreSchema:
        raise NotImplementedError


class Before(Converter):
    """Its function takes the value as the user wrote it."""

    def around(self, schema: CoreSchema) -> CoreSchema:
        return core_schema.no_info_before_validator_function(self.function, schema)


class After(Converter):
    """Its function takes the value once that has its type."""

    def around(self, schema: CoreSchema) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self.function, schema)


class AfterWithContext(Converter):
    """Its function also takes the `context` that was given to `Section.validated`."""

    def around(self, schema: CoreSchema) -> CoreSchema:
        return core_schema.with_info_after_validator_function(
            lambda value, info: self.function(value, info.context), schema
        )


class Around(Converter):
    """Its function takes the value as the user wrote it, and a function that gives that its type."""

    def around(self, schema: CoreSchema) -> CoreSchema:
        return core_schema.no_info_wrap_validator_function(self.function, schema)


class Limits:
    """Stands in an `Annotated`, with pydantic's constraints on the type inside. They replace any that it has."""

    def __init__(self, **constraints: object) -> None:
        self.constraints = constraints

    def around(self, schema: CoreSchema) -> CoreSchema:
        if inner := schema.get("schema"):
            return cast(CoreSchema, {**schema, "schema": self.around(cast(CoreSchema, inner))})
        if unknown := self.constraints.keys() - _CONSTRAINTS.get(schema["type"], ()):
            raise TypeError(f"a value of the type {schema['type']} has no limit {min(unknown)}")
        return cast(CoreSchema, {**schema, **self.constraints})


def schema_of(annotation: Any) -> CoreSchema:
    """Return the core schema of a type. A class other than the plain ones must have a method `core_schema`."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return functools.reduce(lambda schema, mark: mark.around(schema), arguments[1:], schema_of(arguments[0]))
    if origin is Literal:
        return core_schema.literal_schema(list(arguments))
    if origin in (Union, UnionType):
        choices = [schema_of(choice) for choice in arguments if choice is not NoneType]
        either = core_schema.union_schema([*choices]) if choices[1:] else choices[0]
        return core_schema.nullable_schema(either) if NoneType in arguments else either
    if origin is tuple and arguments[1:] == (...,):
        return core_schema.tuple_schema([schema_of(arguments[0])], variadic_item_index=0)
    if origin is dict:
        return core_schema.dict_schema(*map(schema_of, arguments))
    if annotation in _PLAIN_TYPES:
        return cast(CoreSchema, {"type": _PLAIN_TYPES[annotation]})
    return cast(CoreSchema, annotation.core_schema())


@functools.cache
def validator_of(annotation: Any) -> SchemaValidator:
    """Its `validate_python` raises pydantic-core's ValidationError."""
    return SchemaValidator(schema_of(annotation))


def requirement(problem: Mapping[str, Any]) -> str:
    """Return what one of a ValidationError's `errors` asks of a value, such as "should be a valid integer"."""
    message: str = problem["msg"]
    return message.removeprefix("Value error, ").removeprefix("Input ").split(", unable to")[0]
