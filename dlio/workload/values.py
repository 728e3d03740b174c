"""The types of workload values. Each accepts the spellings that people use in YAML and on a command line."""

import math
import os
from decimal import Decimal
from typing import Annotated, Any, Literal

import numpy as np

from dlio.units import parse_bytes
from dlio.workload.entry_points import added
from dlio.workload.validation import After, Before, Limits

TIME_UNITS = {"us": "1e-6", "µs": "1e-6", "ms": "1e-3", "s": "1", "m": "60", "min": "60", "h": "3600", "d": "86400"}


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _size(value: Any) -> Any:
    if isinstance(value, str) and not value.strip().startswith("-"):
        return parse_bytes(value)
    return round(value) if isinstance(value, float) and math.isfinite(value) else _number(value)


def _rate(value: Any) -> Any:
    return _size(value.removesuffix("/s") if isinstance(value, str) else value)


def _word(value: Any) -> Any:
    if value is False:  # YAML reads a bare `off` as false
        return "off"
    return value.strip().lower() if isinstance(value, str) else value


def local_path(value: str) -> str:
    try:
        os.fsencode(value)
    except UnicodeEncodeError as error:
        raise ValueError(f"should be a path in this locale's encoding, {error.encoding}. Try LC_ALL=C.UTF-8") from None
    return os.path.expanduser(value)


def _path(value: Any) -> Any:
    if isinstance(value, os.PathLike | int) and not isinstance(value, bool):
        value = str(value) if isinstance(value, int) else os.fspath(value)
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError("should be a path")
    if "://" in value:
        raise ValueError("should be a path on a mounted file system")
    return local_path(value)


def _file_name(value: str) -> str:
    if not value or value.startswith(".") or "/" in value or "\0" in value or len(os.fsencode(value)) > 200:
        raise ValueError("should be the start of a file's name: up to 200 bytes, with no slash and no leading dot")
    return value


def _element_type(value: str) -> str:
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind not in "iufc" or not dtype.isnative:
        raise ValueError("should be a NumPy number type, such as uint8 or float32")
    return dtype.name


def _hint(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _interval(value: float) -> float:
    if 0 < value < 0.01:
        raise ValueError("should be 0, or at least 0.01 seconds, which is the tick of the kernel's counters")
    return value


def in_seconds(value: Any) -> Any:
    """Return the seconds of a time, which may be text with a unit, such as `100ms`."""
    if not isinstance(value, str):
        return _number(value)
    number = value.rstrip().rstrip("".join(TIME_UNITS))
    unit = value[len(number) :].strip() or "s"
    try:
        return float(Decimal(number) * Decimal(TIME_UNITS[unit]))
    except (ArithmeticError, KeyError):
        raise ValueError("should be a number of seconds, or a time such as 250us, 100ms, 90s or 10m") from None


def _command(value: Any) -> Any:
    value = str(value).lower() if isinstance(value, bool) else value  # YAML reads the command `true` as a truth value.
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("should be a command for the shell, as one piece of text")
    return value


def _unset_if_negative(value: Any) -> Any:
    return None if str(value).strip() == "-1" else value  # DLIO writes "no limit" as -1


Word = Before(_word)
Whole = Annotated[int, Before(_number), Limits(ge=0, le=2**48)]
Count = Annotated[int, Before(_number), Limits(ge=1, le=2**48)]
MOST_THREADS_AN_ACCELERATOR = 1024
Threads = Annotated[int, Before(_number), Limits(ge=1, le=MOST_THREADS_AN_ACCELERATOR)]
Seed = Annotated[int, Before(_number), Limits(ge=0, lt=2**64)]
Limit = Annotated[Count | None, Before(_unset_if_negative)]
Size = Annotated[int, Before(_size), Limits(ge=1, le=2**56)]
SizeOrZero = Annotated[int, Before(_size), Limits(ge=0, le=2**56)]
Rate = Annotated[int, Before(_rate), Limits(ge=1, le=2**56)]
Seconds = Annotated[float, Before(in_seconds), Limits(ge=0, le=1e6, allow_inf_nan=False)]
Duration = Annotated[float, Before(in_seconds), Limits(gt=0, le=1e8, allow_inf_nan=False)]
DurationOrZero = Annotated[float, Before(in_seconds), Limits(ge=0, le=1e8, allow_inf_nan=False)]
Command = Annotated[str, Before(_command)]
Port = Annotated[int, Before(_number), Limits(ge=0, le=65535)]
Interval = Annotated[Seconds, After(_interval)]
Ratio = Annotated[float, Before(_number), Limits(ge=1, le=1e6, allow_inf_nan=False)]
Folder = Annotated[str, Before(_path)]
FileName = Annotated[str, After(_file_name)]
ElementType = Annotated[str, After(_element_type)]
HintName = Annotated[str, Limits(min_length=1, max_length=35)]  # the least that MPI libraries allow
Hint = Annotated[str, Before(_hint), Limits(min_length=1, max_length=255)]
Shuffle = Annotated[Literal["off", "seed", "random"], Word]


def own_or_added(kind: str, own: tuple[str, ...]) -> After:
    def check(value: str) -> str:
        if value not in own and value not in added(kind):
            raise ValueError(f"should be one of {', '.join((*own, *added(kind)))}")
        return value

    return After(check)


def _delimiter(value: Any) -> Any:
    value = {"tab": "\t", "\\t": "\t", "space": " "}.get(value, value) if isinstance(value, str) else value
    if not isinstance(value, str) or len(value) != 1 or not value.isascii() or value.isalnum() or value in '"\r\n\0.+-':
        raise ValueError("should be one mark, such as ; or |, or the word tab or space")
    return value


Delimiter = Annotated[str, Before(_delimiter)]
Axis = Annotated[int, Before(_number), Limits(ge=-32, lt=32)]
Distribution = Annotated[Literal["normal", "uniform", "gamma", "exponential", "poisson"], Word]
OneOrMany = Before(_one_or_many)
