"""The sections of a workload, in which each key is declared once, and the functions that take dotted keys."""

import functools
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

# A case in which keys have no effect: whether it applies, the keys, and the reason.
UnusedKeyRule = tuple[bool, tuple[str, ...], str]


def declare(default: Any, meaning: str, **limits: Any) -> Any:
    """Declare a key. Its meaning appears in `--help` and in the docs."""
    return Field(default, description=meaning, **limits)


class Section(BaseModel):
    """Some keys, frozen. An unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)


S = TypeVar("S", bound=Section)


def value_of(settings: Section, key: str) -> Any:
    """Return the value of a dotted key."""
    return attrgetter(key)(settings)


@functools.cache
def _defaults(section: type[Section]) -> Section:
    """pydantic copies every default for each new instance, which would be most of a `Loader`'s set-up time."""
    return section.model_construct()


def changed(settings: Section, *keys: str) -> list[str]:
    """Return those of `keys` that are not at their defaults."""
    defaults = _defaults(type(settings))
    if not keys or attrgetter(*keys)(settings) == attrgetter(*keys)(defaults):
        return []
    return [key for key in keys if value_of(settings, key) != value_of(defaults, key)]


def completed(settings: S, values: Mapping[str, object]) -> S:
    """Return a copy with `values`, which the program itself worked out and so are not checked again."""

    def put(section: Any, names: list[str], value: object) -> Any:
        inner = put(getattr(section, names[0]), names[1:], value) if names[1:] else value
        return section.model_copy(update={names[0]: inner})

    for key, value in values.items():
        settings = put(settings, key.split("."), value)
    return settings


def with_defaults(settings: S, *keys: str) -> S:
    """Return a copy with `keys` at their defaults."""
    defaults = _defaults(type(settings))
    return completed(settings, {key: value_of(defaults, key) for key in keys})


def warnings_of_rules(settings: Section, rules: Iterable[UnusedKeyRule]) -> list[str]:
    """Return a warning for each key that is set although a rule says that it has no effect."""
    reasons: dict[str, str] = {}
    for applies, keys, reason in rules:
        if applies:
            for key in changed(settings, *keys):
                reasons.setdefault(key, reason)
    return [f"{key} has no effect: {reason}." for key, reason in reasons.items()]
