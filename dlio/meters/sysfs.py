"""Reads the small files in /proc and /sys."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def read_text(*parts: str | Path) -> str | None:
    with suppress(OSError):
        return Path(*parts).read_text(errors="replace").strip() or None
    return None


def read_number(*parts: str | Path, scale: int = 1) -> int | None:
    text = read_text(*parts) or ""
    return int(text) * scale if text.isdecimal() else None


def fields_of(lines: Iterable[str]) -> dict[str, str]:
    """Return the first block of `name: value` lines."""
    fields = {}
    for line in lines:
        name, colon, value = line.partition(":")
        if not colon:
            break
        fields[name.strip()] = value.strip()
    return fields


def proc_fields(name: str) -> dict[str, str]:
    """Return the first block of a file in /proc. Reading every core's would take long on a large host."""
    with suppress(OSError), open(f"/proc/{name}", errors="replace") as lines:
        return fields_of(lines)
    return {}


def hardware(folder: str) -> list[str]:
    """Return the disks or interfaces in a folder of /sys that are devices, and not layers such as RAID or a bond."""
    found = (link.parent for link in Path(folder).glob("*/device"))
    return sorted(device.name for device in found if not read_number(device, "hidden"))
