"""Evaluates `$(...)$` with simpleeval, under limits that make every expression end at once.

simpleeval's own limits are not enough for that: it allows `4000000 ** 4000000`, and `'a'.zfill(10 ** 12)` asks for a
terabyte. So operations that can make a large value check its size first.
"""

import ast
import math
import os
import re
import uuid
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import regex
import simpleeval

_MOST_CHARACTERS = 4096
_MOST_STEPS = 10_000
_MATCH_SECONDS = 1


def _check_size(number: Any) -> Any:
    if isinstance(number, int) and abs(number) > _MOST_CHARACTERS:
        raise ValueError(f"it makes a value of more than {_MOST_CHARACTERS} characters")
    return number


@lru_cache(256)
def _compiled(pattern: str) -> "regex.Pattern[str]":
    """Compile with `regex`, which can time out. It unrolls counts such as {1000}, so their product is limited."""
    try:
        re.compile(pattern)  # only the syntax of `re` is documented
        counts = re.findall(r"\{(\d+)", "".join(pattern.split()))
        if math.prod(int(count) + 1 for count in counts) > _MOST_STEPS or len(pattern) > _MOST_CHARACTERS:
            raise ValueError("its regular expression is too large")
        return regex.compile(pattern)
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern} is not a regular expression: {error}") from None


def matched(pattern: str, text: str) -> "regex.Match[str] | None":
    return _compiled(pattern).match(text, timeout=_MATCH_SECONDS)


def _substituted(pattern: str, replacement: str, text: str, count: int = 0) -> str:
    total = 0

    def expanded(match: "regex.Match[str]") -> str:
        nonlocal total
        total = _check_size(total + len(piece := match.expand(replacement)))
        return piece

    return _compiled(pattern).sub(expanded, text, count, timeout=_MATCH_SECONDS)


def _formatted(text: str, *values: Any) -> str:
    if not re.fullmatch(r"([^{}]|\{\d*(:[^{}]*)?\})*", text) or re.search(r":[^{}]*\d{4}[^{}]*\}", text):
        raise ValueError("format takes plain fields, such as {} and {0:03d}")
    return text.format(*values)


def _remainder(left: Any, right: Any) -> Any:
    if isinstance(left, str) and re.search(r"%[^a-zA-Z%]*(\*|\d{4})", left):
        raise ValueError("% takes widths of up to three digits")
    return left % right


def _product(left: Any, right: Any) -> Any:
    for items, times in ((left, right), (right, left)):
        if isinstance(items, str | list | tuple):
            _check_size(len(items) * times)
    return left * right


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        _check_size(base.bit_length() * exponent)
    return base**exponent


_BITWISE = (ast.LShift, ast.RShift, ast.BitAnd, ast.BitOr, ast.BitXor, ast.Invert)
_OPERATORS = {kind: function for kind, function in simpleeval.DEFAULT_OPERATORS.items() if kind not in _BITWISE}
_OPERATORS |= {ast.Mult: _product, ast.Pow: _power, ast.Mod: _remainder}
_REFUSED_SYNTAX = (ast.Attribute, ast.JoinedStr, ast.Set, ast.DictComp)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (abs, bool, float, int, len, list, max, min, sorted, str, sum)},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "log2", "sqrt")},
    **{f"os.path.{name}": getattr(os.path, name) for name in ("abspath", "basename", "dirname", "join", "splitext")},
    "range": lambda *limits: list(range(*map(_check_size, limits))),
    "round": lambda number, digits=None: round(number, _check_size(digits)),
    "re.sub": _substituted,
    "uuid.uuid4": lambda: str(uuid.uuid4()),
}
_TEXT_METHODS: dict[str, Callable[..., Any]] = {
    **{name: getattr(str, name) for name in ("count", "endswith", "find", "join", "lower", "lstrip", "replace")},
    **{name: getattr(str, name) for name in ("rsplit", "rstrip", "split", "startswith", "strip", "title", "upper")},
    "__str__": str,  # as in uuid.uuid4().__str__()
    "format": _formatted,
    "zfill": lambda text, width: text.zfill(_check_size(width)),
}


class _Evaluator(simpleeval.EvalWithCompoundTypes):  # type: ignore[misc]
    """Evaluates one expression. It counts steps, bounds each value, and calls only the functions listed above."""

    def __init__(self) -> None:
        super().__init__(_OPERATORS, functions={}, names={})
        self.functions.clear()  # the base class adds `set` and others, which a bare name would then stand for
        self._steps = 0

    def _eval(self, node: ast.expr) -> Any:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise ValueError(f"it takes more than {_MOST_STEPS:,} steps")
        if type(node) not in self.nodes or isinstance(node, _REFUSED_SYNTAX):
            raise _refused(node)
        try:
            value = super()._eval(node)
        except simpleeval.OperatorNotDefined:
            raise _refused(node) from None
        if isinstance(value, bytes) or value is Ellipsis:
            raise _refused(node)
        if isinstance(value, complex):
            raise ValueError("it makes a complex number")
        _check_size(len(str(value)))
        return value

    def _eval_call(self, node: ast.Call) -> Any:
        """Look up dotted names such as `os.path.join` whole, so that no attribute of any object is ever read."""
        arguments = map(self._eval, node.args)
        name = ast.unparse(node.func)
        if name in _FUNCTIONS and not node.keywords:
            return _FUNCTIONS[name](*arguments)
        if isinstance(node.func, ast.Attribute) and node.func.attr in _TEXT_METHODS and not node.keywords:
            return _TEXT_METHODS[node.func.attr](str(self._eval(node.func.value)), *arguments)
        raise _refused(node)


def _refused(node: ast.expr) -> ValueError:
    return ValueError(f"an expression may not use {ast.unparse(node)}")


@lru_cache(1024)
def _parsed(text: str) -> ast.expr:
    _check_size(len(text))
    return ast.parse(text.strip(), mode="eval").body


def evaluate(text: str) -> Any:
    """Return an expression's value, or raise a ValueError that says what is wrong with it."""
    try:
        return _Evaluator().eval(text, _parsed(text))
    except simpleeval.NameNotDefined as error:
        name = error.name
        raise ValueError(
            f"{name} means nothing there. Put quotes around text, and write a name as ${{{name}}}"
        ) from None
    except TimeoutError:
        raise ValueError(f"its regular expression takes more than {_MATCH_SECONDS} s") from None
    except (RecursionError, MemoryError):  # Python's parser raises MemoryError for deep nesting
        raise ValueError("it nests too deep") from None
    except LookupError as error:
        raise ValueError(f"it has no such item ({error})") from None
    except (
        SyntaxError,
        TypeError,
        AttributeError,
        ArithmeticError,
        regex.error,
        simpleeval.InvalidExpression,
    ) as error:
        raise ValueError(str(error).removesuffix(" (<unknown>, line 1)")) from None
