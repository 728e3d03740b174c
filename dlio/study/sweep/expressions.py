"""The part of Python that `$(...)$` may use. It is walked as a tree, and each value is bounded before it is made."""

import ast
import math
import operator
import os
import re
import uuid
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import regex

_MOST_CHARACTERS = 4096
_MOST_STEPS = 10_000
_MATCH_SECONDS = 1


def _small(number: Any) -> Any:
    if isinstance(number, int) and abs(number) > _MOST_CHARACTERS:
        raise ValueError(f"it makes a value of more than {_MOST_CHARACTERS} characters")
    return number


@lru_cache(256)
def _compiled(pattern: str) -> "regex.Pattern[str]":
    """`re` says what is valid, and `regex` matches, since it can time out. It unrolls counts such as {1000}."""
    try:
        re.compile(pattern)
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
        total = _small(total + len(piece := match.expand(replacement)))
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
            _small(len(items) * times)
    return left * right


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        _small(base.bit_length() * exponent)
    return base**exponent


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: _product,
    ast.Pow: _power,
    ast.Mod: _remainder,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Not: operator.not_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (abs, bool, float, int, len, list, max, min, sorted, str, sum)},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "log2", "sqrt")},
    **{f"os.path.{name}": getattr(os.path, name) for name in ("abspath", "basename", "dirname", "join", "splitext")},
    "range": lambda *limits: list(range(*map(_small, limits))),
    "round": lambda number, digits=None: round(number, _small(digits)),
    "re.sub": _substituted,
    "uuid.uuid4": lambda: str(uuid.uuid4()),
}
_OF_TEXT: dict[str, Callable[..., Any]] = {
    **{name: getattr(str, name) for name in ("count", "endswith", "find", "join", "lower", "lstrip", "replace")},
    **{name: getattr(str, name) for name in ("rsplit", "rstrip", "split", "startswith", "strip", "title", "upper")},
    "__str__": str,  # DLBS writes uuid.uuid4().__str__()
    "format": _formatted,
    "zfill": lambda text, width: text.zfill(_small(width)),
}


class _Walk:
    def __init__(self) -> None:
        self._steps = 0
        self._items = dict[str, Any]()

    def __call__(self, node: ast.expr) -> Any:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise ValueError(f"it takes more than {_MOST_STEPS:,} steps")
        value = self._value(node)
        _small(len(str(value)))
        if isinstance(value, complex):
            raise ValueError("it makes a complex number")
        return value

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(str() | int() | float() | None as constant):
                return constant
            case ast.Name(name) if name in self._items:
                return self._items[name]
            case ast.List(items):
                return [self(item) for item in items]
            case ast.Tuple(items):
                return tuple(self(item) for item in items)
            case ast.Dict(keys, values) if all(keys):
                return {self(key): self(value) for key, value in zip(keys, values, strict=True) if key}
            case ast.IfExp(test, body, otherwise):
                return self(body if self(test) else otherwise)
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self(operand))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self(left), self(right))
            case ast.BoolOp(op, [*others, last]):
                for value in map(self, others):
                    if bool(value) == isinstance(op, ast.Or):
                        return value
                return self(last)
            case ast.Compare(left, ops, others):
                sides = [self(side) for side in (left, *others)]
                return all(_OPERATORS[type(op)](*sides[place : place + 2]) for place, op in enumerate(ops))
            case ast.Subscript(whole, index):
                return self(whole)[self(index)]
            case ast.Slice(lower, upper, step):
                return slice(*(limit and self(limit) for limit in (lower, upper, step)))
            case ast.ListComp(item, [loop]) | ast.GeneratorExp(item, [loop]) if isinstance(loop.target, ast.Name):
                made = []
                outer = self._items
                for value in self(loop.iter):
                    self._items = outer | {loop.target.id: value}
                    made += [self(item)] if all(map(self, loop.ifs)) else []
                self._items = outer
                return made
            case ast.Call(function, arguments, []) if (called := ast.unparse(function)) in _FUNCTIONS:
                return _FUNCTIONS[called](*map(self, arguments))
            case ast.Call(ast.Attribute(owner, method), arguments, []) if method in _OF_TEXT:
                return _OF_TEXT[method](str(self(owner)), *map(self, arguments))
            case ast.Name(name):
                raise ValueError(f"{name} means nothing there. Put quotes around text, and write a name as ${{{name}}}")
        raise ValueError(f"an expression may not use {ast.unparse(node)}")


@lru_cache(1024)
def _parsed(text: str) -> ast.expr:
    _small(len(text))
    return ast.parse(text.strip(), mode="eval").body


def evaluate(text: str) -> Any:
    """Return an expression's value, or raise a ValueError that says what is wrong with it."""
    try:
        return _Walk()(_parsed(text))
    except TimeoutError:
        raise ValueError(f"its regular expression takes more than {_MATCH_SECONDS} s") from None
    except (RecursionError, MemoryError):  # the latter is the parser's word for the same
        raise ValueError("it nests too deep") from None
    except LookupError as error:
        raise ValueError(f"it has no such item ({error})") from None
    except (SyntaxError, TypeError, ArithmeticError, regex.error) as error:
        raise ValueError(str(error).removesuffix(" (<unknown>, line 1)")) from None
