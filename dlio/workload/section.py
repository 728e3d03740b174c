"""The base of a workload's sections, in which each key is declared once."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, NoReturn, Self, cast, dataclass_transform

from pydantic_core import CoreSchema, core_schema, to_jsonable_python

from dlio.documents import Json
from dlio.workload.validation import Limits, schema_of, validator_of

REQUIRED: Any = object()  # in the place of a default


class Key(NamedTuple):
    """What a section declares of one key."""

    default: Any
    description: str | None = None
    limits: Limits | None = None
    is_internal: bool = False
    annotation: Any = None

    @property
    def checked_type(self) -> Any:
        return Annotated[self.annotation, self.limits] if self.limits else self.annotation


def declare(default: Any, meaning: str | None = None, **limits: Any) -> Any:
    """Declare a key. Its meaning appears in `--help` and in the docs. `limits` are those of `Limits`."""
    return Key(default, meaning, Limits(**limits) if limits else None)


def internal(default: Any) -> Any:
    """Declare a value that lies among the keys. A workload's file cannot name it, and no document shows it."""
    return Key(default, is_internal=True)


@dataclass(frozen=True, repr=False)
class Secret:
    """A value that is never shown. A document has null in its place, so a result's workload loads again."""

    text: str

    def __repr__(self) -> str:
        return "**********"

    @classmethod
    def core_schema(cls) -> CoreSchema:
        return core_schema.no_info_after_validator_function(cls, core_schema.str_schema())


def _plain(value: Any, *, with_defaults: bool) -> Any:
    if isinstance(value, Section):
        return value.to_json(with_defaults=with_defaults)
    if isinstance(value, Secret):
        return None
    if isinstance(value, list | tuple):
        return [_plain(item, with_defaults=with_defaults) for item in value]
    if isinstance(value, dict):
        return {name: _plain(item, with_defaults=with_defaults) for name, item in value.items()}
    return to_jsonable_python(value)


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Section:
    """Some keys, frozen. Values are checked as it is made, and an unknown key is an error."""

    declared: ClassVar[dict[str, Key]] = {}
    _has_required_key: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.declared = dict(cls.declared)
        for name, annotation in inspect.get_annotations(cls).items():
            value = vars(cls).get(name, REQUIRED)
            key = value if isinstance(value, Key) else Key(value)
            cls.declared[name] = key._replace(annotation=annotation)
            setattr(cls, name, key.default)
        cls._has_required_key = any(key.default is REQUIRED for key in cls.declared.values())

    def __init__(self, **values: object) -> None:
        if values or self._has_required_key:
            vars(self).update(vars(self.validated(values)))

    @property
    def given(self) -> frozenset[str]:
        """The keys that were set, even if to their defaults. The others are attributes of the class."""
        return frozenset(vars(self))

    def by_name(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.declared}

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise ValueError(f"cannot set {name}: a workload is frozen. Load another, with that key overridden.")

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Section) and type(other) is type(self) and other.by_name() == self.by_name()

    def __hash__(self) -> int:
        return hash(tuple(self.by_name().values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.by_name().items())})"

    def checked(self) -> Self:
        """Raise a ValueError if some keys do not go together. A subclass may also return a completed copy."""
        return self

    @classmethod
    @functools.cache
    def core_schema(cls) -> CoreSchema:
        def make(values: object, validate: Callable[[object], dict[str, Any]]) -> Section:
            return values if isinstance(values, cls) else cls.__new__(cls).replaced(**validate(values)).checked()

        fields = {
            name: core_schema.typed_dict_field(
                schema_of(key.checked_type), required=key.default is REQUIRED, metadata={"key": key}
            )
            for name, key in cls.declared.items()
        }
        mapping = core_schema.typed_dict_schema(fields, extra_behavior="forbid", config={"coerce_numbers_to_str": True})
        return core_schema.no_info_wrap_validator_function(make, mapping)

    @classmethod
    def validated(cls, values: Mapping[str, object], context: object = None) -> Self:
        """Return the section that a user's values describe, or raise pydantic-core's ValidationError."""
        section: Self = validator_of(cast(Hashable, cls)).validate_python(values, context=context)
        return section

    def replaced(self, **values: object) -> Self:
        """Return a copy with `values`, which the program itself worked out and so are not checked."""
        if unknown := values.keys() - self.declared.keys():
            raise TypeError(f"{type(self).__name__} has no key {min(unknown)}")
        other = object.__new__(type(self))
        vars(other).update(vars(self), **values)
        return other

    def to_json(self, *, with_defaults: bool = True) -> Json:
        """Return a copy made of plain dictionaries and lists."""
        return {
            name: _plain(getattr(self, name), with_defaults=with_defaults)
            for name, key in self.declared.items()
            if not key.is_internal and (with_defaults or getattr(self, name) != key.default)
        }
