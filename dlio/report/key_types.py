"""What a setting means, whichever way a file spelt it: `10MiB` and `10485760` are one value."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from dlio.report.record import RunRecord, Value, number
from dlio.units import exact_bytes, parse_bytes
from dlio.workload.schema import declared_keys
from dlio.workload.validation import validator_of

_DECLARED = dict(declared_keys())


@cache
def _number_meant(key: str, text: str) -> float | None:
    """Return the number that a workload's key would take the text for."""
    with suppress(ValueError):
        return number(validator_of(_DECLARED[key].checked_type).validate_python(text))
    return None


def size_suffix(key: str) -> str | None:
    """Return `/s` for a workload's key that is a rate, empty text for a size, and None for any other key."""
    if key not in _DECLARED:
        return None
    return next((suffix for suffix in ("/s", "") if _number_meant(key, f"1KiB{suffix}") == 1024), None)


def size_meant(value: Value) -> int | None:
    """Return the bytes that a value stands for, if it can be read as a size."""
    with suppress(ValueError):
        return parse_bytes(str(value))
    return None


def has_size_unit(value: Value) -> bool:
    """Return whether text is a size with its unit. A bare B is as likely to count a model's parameters, as in 70B."""
    return str(value).endswith(("iB", "kB", "KB", "MB", "GB", "TB")) and size_meant(value) is not None


def _spellings_of_sizes(values: set[Value]) -> dict[Value, Value]:
    """Return one spelling for each of a sweep's own values, if all are sizes and one of them has its unit."""
    sizes = {value: size for value in values if (size := size_meant(value)) is not None}
    if len(sizes) < len(values) or not any(map(has_size_unit, values)):
        return {}
    return {value: exact_bytes(size) for value, size in sizes.items()}


def unify_spellings(records: Sequence[RunRecord]) -> None:
    """Give equal settings one spelling. A result has that already, but not another tool's file or a failed run."""
    own_variables: dict[str, set[Value]] = defaultdict(set)
    for record in records:
        for key in record.varied:
            if key not in _DECLARED and not key.startswith("output.") and key in record.settings:
                own_variables[key].add(record.settings[key])
        as_typed = {} if record.result else record.settings
        for key, value in as_typed.items():
            if key in _DECLARED and isinstance(value, str) and (meant := _number_meant(key, value)) is not None:
                record.settings[key] = meant
    for key, values in own_variables.items():
        spellings = _spellings_of_sizes(values)
        for record in records:
            if record.settings.get(key) in spellings:
                record.settings[key] = spellings[record.settings[key]]
