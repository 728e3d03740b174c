"""Figures and settings as a page writes them, in readable units."""

from collections import Counter
from collections.abc import Iterable, Mapping

from dlio.report.formatting import spell
from dlio.report.key_types import size_suffix
from dlio.report.record import LABELS, Value, number
from dlio.units import exact_bytes, format_bytes, format_rate, format_seconds

_SEVERAL = " / "  # between the values of hosts that differ


def amount(key: str, value: Value) -> str:
    """Write a measured value in the unit that its key names."""
    if isinstance(value, str) and all(part.isdecimal() for part in value.split(_SEVERAL)) and _SEVERAL in value:
        return _SEVERAL.join(amount(key, int(part)) for part in value.split(_SEVERAL))
    if key.endswith(".options"):  # of a mount. With spaces, a line can break between them.
        return spell(value).replace(",", ", ")
    if (size := number(value)) is None:
        return spell(value)
    if "bytes" in key:
        return format_rate(size) if "per_second" in key else format_bytes(size)
    if key.endswith("bits_per_second"):
        return f"{size / 1e9:g} Gbit/s"
    if "seconds" in key:
        return format_seconds(size)
    if key.endswith("percent"):
        return f"{size:,.2f}%"
    if key.endswith("watts"):
        return f"{size:,g} W"
    return f"{size:,}" if isinstance(size, int) else f"{size:,.2f}"


def amounts(values: Mapping[str, Value], prefix: str = "") -> list[tuple[str, str]]:
    return [(key.removeprefix(prefix), amount(key, value)) for key, value in values.items()]


def _size(count: int) -> str:
    """Write a size as it was likely typed, as in `10 MiB` or `2 GB`, and else rounded."""
    exact = exact_bytes(count)
    digits = exact.rstrip("KMGTPiB")
    is_short = len(digits) <= 4 and digits != exact
    return f"{digits} {exact.removeprefix(digits)}" if is_short else format_bytes(count)


def setting(key: str, value: Value) -> str:
    """Write the value of a workload's key, of a key of the system, or of a label."""
    if key.startswith("system."):
        return amount(key, value)
    if key.startswith("storage.mpiio_hints.") and key.endswith(("_size", "_unit")) and str(value).isdecimal():
        return _size(int(str(value)))
    if type(value) is int and not key.startswith(LABELS) and (suffix := size_suffix(key)) is not None:
        return _size(value) + suffix
    return spell(value).removesuffix(".0") if isinstance(value, float) else spell(value)


def distinct_settings(key: str, values: Iterable[Value]) -> dict[Value, str]:
    """Write each value. Those that rounding would make alike are also given in full."""
    texts = {value: setting(key, value) for value in values}
    counts = Counter(texts.values())
    return {
        value: f"{text} ({value:,})" if counts[text] > 1 and number(value) and text.endswith(("B", "B/s")) else text
        for value, text in texts.items()
    }
