"""The sections of a workload, and the functions that take dotted keys."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any, TypeVar

from dlio.workload.section import Section

# A case in which keys have no effect: whether it applies, the keys, and the reason.
UnusedKeyRule = tuple[bool, tuple[str, ...], str]


S = TypeVar("S", bound=Section)


def value_of(settings: Section, key: str) -> Any:
    """Return the value of a dotted key."""
    return attrgetter(key)(settings)


def changed(settings: Section, *keys: str) -> list[str]:
    """Return those of `keys` that are not at their defaults."""
    defaults = type(settings)()
    if not keys or attrgetter(*keys)(settings) == attrgetter(*keys)(defaults):
        return []
    return [key for key in keys if value_of(settings, key) != value_of(defaults, key)]


def completed(settings: S, values: Mapping[str, object]) -> S:
    """Return a copy with `values`, which the program itself worked out and so are not checked again."""

    def put(section: Any, names: list[str], value: object) -> Any:
        inner = put(getattr(section, names[0]), names[1:], value) if names[1:] else value
        return section.replaced(**{names[0]: inner})

    for key, value in values.items():
        settings = put(settings, key.split("."), value)
    return settings


def with_defaults(settings: S, *keys: str) -> S:
    """Return a copy with `keys` at their defaults."""
    defaults = type(settings)()
    return completed(settings, {key: value_of(defaults, key) for key in keys})


def warnings_of_rules(settings: Section, rules: Iterable[UnusedKeyRule]) -> list[str]:
    """Return a warning for each key that is set although a rule says that it has no effect."""
    reasons: dict[str, str] = {}
    for applies, keys, reason in rules:
        if applies:
            for key in changed(settings, *keys):
                reasons.setdefault(key, reason)
    return [f"{key} has no effect: {reason}." for key, reason in reasons.items()]
