"""Sizes and times as people write and read them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from decimal import Decimal

_MOST_NAMED = 8
_PREFIXES = "KMGTP"
_SIZE = re.compile(r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(?:([kmgtp])(i?)b?|b)?", re.IGNORECASE)


def parse_bytes(text: str) -> int:
    """Read `4096`, `256KiB` or `1.5 GB`. KiB and a bare K are 1024 bytes; KB is 1000."""
    text = text.strip()
    match = _SIZE.fullmatch(text)
    if not match or float(match[1]) >= 2**63:
        raise ValueError("should be a size, such as 4096 or 256KiB")
    number, prefix, binary = match.groups()
    if not prefix:
        return round(Decimal(number))
    base = 1000 if text[-1] in "bB" and not binary else 1024
    scale: int = base ** (_PREFIXES.index(prefix.upper()) + 1)
    return round(Decimal(number) * scale)


def format_bytes(count: float) -> str:
    """Write a size in binary units."""
    if count < 1023.5:
        return f"{count:.0f} B"
    for prefix in _PREFIXES:
        count /= 1024
        if count < 1023.95 or prefix == _PREFIXES[-1]:
            break
    return f"{count:.1f} {prefix}iB"


def exact_bytes(count: int) -> str:
    """Write a size as `parse_bytes` reads it and without rounding: `10MiB`, `2GB`, or else `1001`."""
    spellings = [
        f"{count // base**power}{prefix}{unit}"
        for base, unit in ((1024, "iB"), (1000, "B"))
        for power, prefix in enumerate(_PREFIXES, 1)
        if count and not count % base**power
    ]
    return min(spellings, key=lambda text: len(text.rstrip(f"{_PREFIXES}iB")), default=str(count))


def format_rate(bytes_per_second: float | None) -> str:
    """Write a rate in binary units. One that was not measured is written as 0."""
    return f"{format_bytes(bytes_per_second or 0)}/s"


def format_seconds(seconds: float) -> str:
    """Write a time with three or more significant digits."""
    if seconds >= 0.9995 or seconds == 0:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} us"


def plural(count: int, noun: str) -> str:
    """Write `1 file` or `1,024 files`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def named(names: Sequence[str]) -> str:
    """Join names with commas. A long list ends in `and 12 more`."""
    return ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED:,} more" if names[_MOST_NAMED:] else "")


def natural(name: str) -> tuple[list[int | str], str]:
    """A key that sorts `run9` before `run10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))], name
