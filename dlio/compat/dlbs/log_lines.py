"""The `__key__=JSON` lines that DLBS's logs hold among a framework's own output."""

import json
import re
from pathlib import Path

from dlio.redaction import redact
from dlio.workload import Parameters

_LINE = re.compile(r"[ \t]*__([\w.-]+?)__[ \t]*=(.+)")


def format_lines(values: Parameters) -> str:
    """Return a line for each value, with secrets masked."""
    return "".join(f"__{name}__={json.dumps(value)}\n" for name, value in redact(values).items())


def parameters_in(path: Path) -> tuple[Parameters, list[str]]:
    """Return each key's last value, and warnings."""
    found = {}
    warnings = []
    with path.open(encoding="utf-8-sig", errors="replace") as lines:  # a framework may print any bytes
        for number, line in enumerate(lines, 1):
            if match := _LINE.match(line):
                try:
                    found[match[1]] = json.loads(match[2].strip() or "null")
                except ValueError:
                    warnings.append(f"{path}, line {number}: the value of {match[1]} is not JSON, and is left out.")
    return found, warnings
