"""Reads DLI's tables as records for reports: one for each row."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from dlio.encoding import decode_text
from dlio.errors import UsageError
from dlio.report.record import THROUGHPUT, RunRecord, Value
from dlio.units import plural

_SETTINGS = {
    "topology name": "model.name",
    "inference framework": "framework",
    "framework": "dli.source_framework",
    "precision": "model.precision",
    "batch size": "reader.batch_size",
}
_FIGURES = {
    "fps": THROUGHPUT,
    "average time of single pass (s)": "batch_seconds",
    "latency": "model.dli.latency_seconds",
    "batch fps": "dli.batch_fps",
    "latency per token": "dli.latency_per_token",
    "median tokens num": "dli.median_tokens",
    "average audio length": "dli.audio_seconds",
    "latency per second": "dli.latency_per_second",
}
_NAMED = {"dli.device": "device_type", "dli.cpu": "system.cpu.model", "dli.gpu": "system.gpus.name"}
_UNSET = ("", "n/a", "none", "undefined", "nan")
_NUMBER = re.compile(r"\d{1,30}\.?\d*(e[+-]?\d\d?)?", re.IGNORECASE)
_PAIR = re.compile(r"(?:^|, *)([A-Za-z][\w ]*): ")
HEADING = re.compile(r"topology name\"? *([;,\t|])", re.IGNORECASE)


def _key(name: str) -> str:
    key = "dli." + "_".join(name.lower().split())
    return _NAMED.get(key, key)


def _value(text: str) -> Value:
    return int(whole[1]) if (whole := re.fullmatch(r"(\d{1,18})([.,]0)?", text)) else text  # pandas writes 8.0


def _pairs(column: str, text: str) -> dict[str, Value]:
    """Read `Device: CPU, Iteration count: 1000`."""
    before, *parts = _PAIR.split(text)
    pairs = [(column, before), *zip(parts[::2], parts[1::2], strict=True)]
    return {_key(name): _value(value.strip()) for name, value in pairs if value.strip()}


def _record(path: Path, line: int, cells: dict[str, str], decimal: str) -> RunRecord:
    reported = cells.pop("status", "success").lower() or "failed"
    status = "ok" if reported == "success" else reported
    settings: dict[str, Value] = {"tool": "DLI", "train.phase": "inference", "accelerators": 1}
    labels: dict[str, Value] = {}
    figures = {}
    warnings = []
    for column, text in cells.items():
        if text.lower() in _UNSET:
            continue
        if column in _FIGURES:
            if not _NUMBER.fullmatch(digits := text.replace(decimal, ".")):
                warnings.append(f"{path}, line {line}: {column} is {text!r}, which is no number, and is left out.")
            elif float(digits):  # DLI writes 0 for what it did not measure
                figures[_FIGURES[column]] = float(digits)
        elif column == "error type":
            if status != "ok":
                labels["error"] = text
        elif column in ("parameters", "infrastructure"):
            settings |= _pairs(column, text)
        else:
            settings[_SETTINGS.get(column) or _key(column)] = _value(text)
    if "device_type" in settings:
        settings["device_type"] = str(settings["device_type"]).lower()
    return RunRecord(f"{path}:{line}", status, settings, figures, labels, warnings=warnings)


def _rows(path: Path, text: str) -> Iterator[tuple[int, dict[str, str]]]:
    heading = HEADING.search(text)
    assert heading
    reader = csv.reader(text.splitlines(keepends=True), delimiter=heading[1], skipinitialspace=True, strict=True)
    names: list[str] = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if "topology name" in (lowered := [cell.lower() for cell in cells]):  # tables may have been joined
                names = lowered
            elif names and any(cells):
                if len(cells) < len(names) or any(cells[len(names) :]):
                    raise csv.Error(f"it has {plural(len(cells), 'cell')}, and the heading {len(names)}")
                if not cells[names.index("topology name")]:
                    raise csv.Error("it names no topology, so it is no run")
                yield reader.line_num, {name: cell for name, cell in zip(names, cells, strict=False) if name}
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}. Mend or remove that line.") from None


def from_table(path: Path) -> list[RunRecord]:
    rows = list(_rows(path, decode_text(path.read_bytes())))
    # Most times are below a second, so a figure that begins with `0,` shows that the comma is the decimal mark.
    comma = any(cells.get(column, "").startswith("0,") for _, cells in rows for column in _FIGURES)
    return [_record(path, line, cells, "," if comma else ".") for line, cells in rows]
