"""DLBS's `exp.sys_info`: what programs such as lscpu say of this host, under DLBS's `hw.*` names."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dlio.errors import UsageError, gist
from dlio.meters.sysfs import fields_of, proc_fields
from dlio.workload import Parameters

_TIMEOUT_SECONDS = 60
_DMI_FIELDS = ("board_name", "board_vendor", "product_name", "sys_vendor")


def _lines_of(*command: str) -> list[str]:
    english = os.environ | {"LC_ALL": "C"}
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS, env=english, check=True
    )
    return done.stdout.decode(errors="replace").splitlines()


def _tree(lines: list[str]) -> dict[str, Any]:
    """Read `name : value` lines below indented headings."""
    parents: list[tuple[int, dict[str, Any]]] = [(-1, {})]
    for line in lines:
        if line.strip() and not line.startswith("="):
            depth = len(line) - len(line.lstrip())
            name, colon, value = line.partition(" : ")
            parents = [parent for parent in parents if parent[0] < depth]
            entry = value.strip() if colon else dict[str, Any]()
            parents[-1][1][name.strip()] = entry
            if isinstance(entry, dict):
                parents.append((depth, entry))
    return parents[0][1]


def _processors() -> list[dict[str, str]]:
    blocks = Path("/proc/cpuinfo").read_text(errors="replace").strip().split("\n\n")
    return [fields_of(block.splitlines()) for block in blocks]


SOURCES: dict[str, Callable[[], Any]] = {
    "inxi": lambda: _lines_of("inxi", "-Fbfrlpz", "-c0"),  # -z hides addresses and serial numbers
    "cpuinfo": _processors,
    "meminfo": lambda: proc_fields("meminfo"),
    "lscpu": lambda: fields_of(_lines_of("lscpu")),
    "nvidiasmi": lambda: _tree(_lines_of("nvidia-smi", "-q")),
    "dmi": lambda: {name: Path("/sys/class/dmi/id", name).read_text().strip() for name in _DMI_FIELDS},
}


def inventory(sources: str) -> tuple[Parameters, list[str]]:
    """Return `hw.NAME` for each name in a list with commas, and a warning for each that is None."""
    names = sources.replace(",", " ").split()
    if unknown := [name for name in names if name not in SOURCES]:
        raise UsageError(f"{unknown[0]!r} is no source of system information. They are {', '.join(SOURCES)}.")
    found = dict.fromkeys(f"hw.{name}" for name in names)
    warnings = []
    for name in names:
        try:
            found[f"hw.{name}"] = SOURCES[name]()
        except (OSError, subprocess.SubprocessError) as error:
            warnings.append(f"hw.{name} is null: {gist(error)}.")
    return found, warnings
