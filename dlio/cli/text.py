"""Plain text that reads the same on a terminal and in a batch log."""

import textwrap
from collections.abc import Sequence

_WIDTH = 100


def columns(rows: Sequence[tuple[str, str]]) -> str:
    """Lay out names beside their values."""
    indent = max(len(name) for name, _ in rows) + 2
    wrapper = textwrap.TextWrapper(_WIDTH - indent, break_long_words=False, break_on_hyphens=False)
    return "\n".join(name.ljust(indent) + ("\n" + " " * indent).join(wrapper.wrap(value)) for name, value in rows)


def file_noun(format_name: str | None) -> str:
    """Return what to call one file of a format."""
    return "file" if format_name == "files" else f"{format_name} file"
