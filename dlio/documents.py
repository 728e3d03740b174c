"""The base of the typed models from which dlio's JSON documents, their schemas and their reference tables come.

They are dataclasses, which cost a run next to nothing at start-up. pydantic is asked only to load one, or for a schema.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, TypeVar, cast, dataclass_transform

if TYPE_CHECKING:
    from pydantic import TypeAdapter

# A document as `json` gives or takes it. Only what reads or writes a file, or answers a user's program, handles one.
Json: TypeAlias = dict[str, Any]


def means(text: str, *, default: Any = dataclasses.MISSING, factory: Any = dataclasses.MISSING) -> Any:
    """Declare a field of a model. A field that stored documents may lack needs a `default` or a `factory`."""
    return dataclasses.field(default=default, default_factory=factory, metadata={"description": text})


def _plain(value: Any) -> Any:
    if isinstance(value, Model):
        return value.to_json()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return value


@functools.cache
def adapter(model: Any) -> "TypeAdapter[Any]":
    """Return pydantic's view of a model."""
    from pydantic import TypeAdapter

    return TypeAdapter(model)


M = TypeVar("M", bound="Model")


@dataclass_transform(kw_only_default=True, field_specifiers=(means,))
class Model:
    """A JSON object. A subclass declares its fields with `means`, in the order in which they are written."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        # Methods that `dataclass` generates are compiled for each class, at every start. So all share those below.
        dataclasses.dataclass(kw_only=True, init=False, eq=False, repr=False, match_args=False)(cls)

    def __init__(self, **values: object) -> None:
        for name, field in self.__dataclass_fields__.items():
            if name in values:
                value = values.pop(name)
            elif field.default_factory is not dataclasses.MISSING:
                value = field.default_factory()
            elif (value := field.default) is dataclasses.MISSING:
                raise TypeError(f"{type(self).__name__} needs a value for {name}")
            setattr(self, name, value)
        if values:
            raise TypeError(f"{type(self).__name__} has no field {', '.join(values)}")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.to_json()})"

    def to_json(self) -> Json:
        """Return a copy made of plain dictionaries and lists."""
        return {name: _plain(getattr(self, name)) for name in self.__dataclass_fields__}

    @classmethod
    def from_json(cls, document: object) -> Self:
        """Check a stored document and return its model. Raise pydantic's ValidationError, which is a ValueError."""
        loaded: Self = adapter(cast(Hashable, cls)).validate_python(document)
        return loaded

    def extended(self, model: type[M], **more: object) -> M:
        """Return another model with the fields that it shares with this one, and with `more`."""
        names = model.__dataclass_fields__
        return model(**{name: value for name, value in vars(self).items() if name in names} | more)
