"""Which key someone means by a short name."""

import difflib
from collections.abc import Sequence

from dlio.errors import UsageError
from dlio.report.formatting import FIGURES, TITLES, printable
from dlio.report.record import RunRecord
from dlio.units import named

_KEYS_BY_TITLE = {
    title.casefold(): key for key, title in (TITLES | {key: figure.title for key, figure in FIGURES.items()}).items()
}


def full_key(name: str, records: Sequence[RunRecord], *, figure: bool = False) -> str:
    """Return the key that a user names in full, by its end, as in `read_threads`, or by its heading, as in `AU`."""
    keys = {key for record in records for key in (record.figures if figure else record.flat)}
    if name in keys:
        return name
    matches = sorted(key for key in keys if key.casefold().endswith(f".{name}".casefold()))
    if len(matches) != 1 and (titled := _KEYS_BY_TITLE.get(name.casefold().replace("_", " "))) in keys:
        return titled
    varying = [key for key in matches if len({record.flat.get(key) for record in records}) > 1]
    if len(meant := varying or matches) == 1:
        return meant[0]
    if matches:
        raise UsageError(printable(f"{name} could be {named(matches)}. Give one of them."))
    endings = {key.rpartition(".")[2]: key for key in sorted(keys)} | {key: key for key in keys}
    nearest = "".join(f"The nearest is {endings[near]}. " for near in difflib.get_close_matches(name, endings, 1))
    raise UsageError(printable(f"no run has a value for {name}. {nearest}--json shows every key."))
