"""An experiment's parameters, with `${name}` and `$(expression)$` filled in."""

import difflib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from dlio.errors import UsageError, gist
from dlio.redaction import remember
from dlio.study.sweep.expressions import evaluate

_MOST_CHARACTERS = 1 << 16
_MOST_DEPTH = 50
# The innermost reference. Hydra's kinds are left for the workload's loader.
_REFERENCE = re.compile(r"\$\{(?!workload\.|now:|oc\.env:)([^${}]*)\}")
_EXPRESSION = re.compile(r"\$\((.*?)(\)\$|\Z)", re.DOTALL)

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(as_text, value))
    return json.dumps(value) if isinstance(value, dict) else str(value)


class ParameterResolver:
    """Resolves a name when it is first asked for: from `written`, then `outside`, then the environment.

    `outside` raises KeyError for a name that it lacks. `types` holds those of the names that have one, and `keys`
    are further names to suggest for a mistyped one.
    """

    def __init__(
        self,
        written: Mapping[str, Any],
        types: Mapping[str, Any],
        outside: Callable[["ParameterResolver", str], Any],
        keys: Sequence[str],
    ) -> None:
        self._written = written
        self._types = types
        self._outside = outside
        self._keys = keys
        self._values: dict[str, Any] = {}
        self._askers: list[str] = []
        self.referred: set[str] = set()
        self.random: set[str] = set()  # the names that have another value in each plan

    def __getitem__(self, name: str) -> Any:
        if name in self._askers:
            circle = " -> ".join((*self._askers[self._askers.index(name) :], name))
            raise UsageError(f"parameters refer to each other in a cycle: {circle}. Give one of them a plain value.")
        if len(self._askers) > _MOST_DEPTH:
            raise UsageError(f"{self._askers[0]} begins a chain of more than {_MOST_DEPTH} references. Shorten it.")
        if name not in self._values:
            self._askers.append(name)
            try:
                found = self._written[name] if name in self._written else self._outside(self, name)
                self._values[name] = self._typed(name, self._filled(found))
            finally:
                self._askers.pop()
        if name in self.random:
            self.random.update(self._askers)
        return self._values[name]

    def _typed(self, name: str, value: Any) -> Any:
        if name not in self._types:
            return value
        if self._types[name] is str:
            return "" if value is None else as_text(value)
        try:
            return _adapter(self._types[name]).validate_python(value)
        except ValidationError as error:
            wanted = error.errors()[-1]["msg"].removeprefix("Value error, ").removeprefix("Input ")
            raise UsageError(f"bad value {value!r} for {name}: it {wanted.split(', unable to')[0]}.") from None

    def _referred(self, name: str) -> Any:
        self.referred.add(name)
        value = os.environ.get(name)
        with suppress(KeyError):
            value = self[name]
        if value is not None or name in self._values:
            remember({name: value}, everywhere=True)  # a secret now becomes part of a value that has another name
            return value
        known = [one for one in (*self._written, *self._types, *self._keys) if one not in self._askers]
        nearest = "".join(f" The nearest is {one}." for one in difflib.get_close_matches(name, known, 1))
        raise UsageError(
            f"{self._askers[-1]} refers to ${{{name}}}, which is undefined. "
            f"Set it as a parameter or in the environment.{nearest}"
        )

    def _evaluated(self, match: re.Match[str]) -> Any:
        try:
            if not match[2]:
                raise ValueError("it does not end in )$")
            if "uuid4" in match[1]:
                self.random.update(self._askers)
            return evaluate(match[1])
        except ValueError as error:
            shown = gist(ValueError(match[0]))
            raise UsageError(f"cannot evaluate {shown} in {self._askers[-1]}: {gist(error)}.") from None

    def _spliced(self, pattern: re.Pattern[str], meaning: Callable[[re.Match[str]], str], text: str) -> str:
        size = len(text)

        def piece(match: re.Match[str]) -> str:
            nonlocal size
            if (size := size + len(found := meaning(match))) > _MOST_CHARACTERS:
                raise UsageError(f"{self._askers[-1]} grows past {_MOST_CHARACTERS:,} characters. Shorten it.")
            return found

        return pattern.sub(piece, text)

    def _filled(self, value: Any) -> Any:
        """A value that is one reference or one expression keeps its type."""
        if isinstance(value, list):
            filled = []
            for item in value:
                filled.append(self._filled(item))
                if item != filled[-1] and len(str(filled)) > _MOST_CHARACTERS:
                    raise UsageError(f"{self._askers[-1]} grows past {_MOST_CHARACTERS:,} characters. Shorten it.")
            return filled
        if not isinstance(value, str) or "$" not in value:
            return value
        for _ in range(_MOST_DEPTH):
            if not (first := _REFERENCE.search(value)):
                break
            if first[0] == value:
                return self._referred(first[1])
            value = self._spliced(_REFERENCE, lambda match: as_text(self._referred(match[1])), value)
        if re.search(r"\$\{(?!workload\.|now:|oc\.env:)", value):
            raise UsageError(f"{self._askers[-1]} has a ${{ that does not end. Write a reference as ${{name}}.")
        if (first := _EXPRESSION.match(value)) and first[0] == value:
            return self._evaluated(first)
        return self._spliced(_EXPRESSION, lambda match: str(self._evaluated(match)), value)
