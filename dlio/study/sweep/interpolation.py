"""An experiment's parameters, with `${name}` and `$(expression)$` filled in."""

import difflib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from pydantic_core import ValidationError

from dlio.errors import UsageError, gist
from dlio.redaction import remember
from dlio.study.sweep.expressions import evaluate
from dlio.workload.validation import requirement, validator_of

_MOST_CHARACTERS = 1 << 16
_MOST_DEPTH = 50
_EXPRESSION = re.compile(r"\$\((.*?)(\)\$|\Z)", re.DOTALL)


@cache
def _reference_patterns(deferred: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return the patterns of the start of a reference, and of a whole one that has no other inside."""
    opening = r"\$\{" + "".join(f"(?!{re.escape(prefix)})" for prefix in deferred)
    return re.compile(opening), re.compile(opening + r"([^${}]*)\}")


def as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(as_text, value))
    return json.dumps(value) if isinstance(value, dict) else str(value)


class ParameterResolver:
    """Resolves a name when it is first asked for: from `written`, then `default`, then the environment.

    `default` raises KeyError for a name that it lacks. `types` holds the types of the names that have one, and `keys`
    are further names to suggest for a mistyped one. A reference that begins with one of `deferred` is left as it is,
    for the workload's loader.
    """

    def __init__(
        self,
        written: Mapping[str, Any],
        types: Mapping[str, Any],
        default: Callable[["ParameterResolver", str], Any],
        keys: Sequence[str],
        deferred: tuple[str, ...],
    ) -> None:
        self._opening, self._reference = _reference_patterns(deferred)
        self._written = written
        self._types = types
        self._default = default
        self._keys = keys
        self._values: dict[str, Any] = {}
        self._stack: list[str] = []  # the names being resolved, outermost first
        self.referred: set[str] = set()  # the names that some `${...}` used
        self.random: set[str] = set()  # the names that have another value in each plan

    def __getitem__(self, name: str) -> Any:
        if name in self._stack:
            circle = " -> ".join((*self._stack[self._stack.index(name) :], name))
            raise UsageError(f"parameters refer to each other in a cycle: {circle}. Give one of them a plain value.")
        if len(self._stack) > _MOST_DEPTH:
            raise UsageError(f"{self._stack[0]} begins a chain of more than {_MOST_DEPTH} references. Shorten it.")
        if name not in self._values:
            self._stack.append(name)
            try:
                found = self._written[name] if name in self._written else self._default(self, name)
                self._values[name] = self._typed(name, self._filled(found))
            finally:
                self._stack.pop()
        if name in self.random:
            self.random.update(self._stack)
        return self._values[name]

    def _typed(self, name: str, value: Any) -> Any:
        if name not in self._types:
            return value
        if self._types[name] is str:
            return "" if value is None else as_text(value)
        try:
            return validator_of(self._types[name]).validate_python(value)
        except ValidationError as error:
            wanted = requirement(error.errors()[-1])
            raise UsageError(f"bad value {value!r} for {name}: it {wanted}.") from None

    def _referred(self, name: str) -> Any:
        self.referred.add(name)
        value = os.environ.get(name)
        with suppress(KeyError):
            value = self[name]
        if value is not None or name in self._values:
            remember({name: value}, everywhere=True)  # a secret now becomes part of a value that has another name
            return value
        known = [key for key in (*self._written, *self._types, *self._keys) if key not in self._stack]
        nearest = "".join(f" The nearest is {key}." for key in difflib.get_close_matches(name, known, 1))
        raise UsageError(
            f"{self._stack[-1]} refers to ${{{name}}}, which is undefined. "
            f"Set it as a parameter or in the environment.{nearest}"
        )

    def _evaluated(self, match: re.Match[str]) -> Any:
        try:
            if not match[2]:
                raise ValueError("it does not end in )$")
            if "uuid4" in match[1]:
                self.random.update(self._stack)
            return evaluate(match[1])
        except ValueError as error:
            shown = gist(ValueError(match[0]))
            raise UsageError(f"cannot evaluate {shown} in {self._stack[-1]}: {gist(error)}.") from None

    def _spliced(self, pattern: re.Pattern[str], meaning: Callable[[re.Match[str]], str], text: str) -> str:
        size = len(text)

        def piece(match: re.Match[str]) -> str:
            nonlocal size
            if (size := size + len(found := meaning(match))) > _MOST_CHARACTERS:
                raise UsageError(f"{self._stack[-1]} grows past {_MOST_CHARACTERS:,} characters. Shorten it.")
            return found

        return pattern.sub(piece, text)

    def _filled(self, value: Any) -> Any:
        """A value that is one reference or one expression keeps its type."""
        if isinstance(value, list):
            filled = []
            for item in value:
                filled.append(self._filled(item))
                if item != filled[-1] and len(str(filled)) > _MOST_CHARACTERS:
                    raise UsageError(f"{self._stack[-1]} grows past {_MOST_CHARACTERS:,} characters. Shorten it.")
            return filled
        if not isinstance(value, str) or "$" not in value:
            return value
        for _ in range(_MOST_DEPTH):
            if not (first := self._reference.search(value)):
                break
            if first[0] == value:
                return self._referred(first[1])
            value = self._spliced(self._reference, lambda match: as_text(self._referred(match[1])), value)
        if self._opening.search(value):
            raise UsageError(f"{self._stack[-1]} has a ${{ that does not end. Write a reference as ${{name}}.")
        if (first := _EXPRESSION.match(value)) and first[0] == value:
            return self._evaluated(first)
        return self._spliced(_EXPRESSION, lambda match: str(self._evaluated(match)), value)
