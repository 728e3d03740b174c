"""What a job has added to its log and its live files since the page last asked, and what it ended with.

The page keeps the offsets, so a look costs the same however long the run has lasted.
"""

import csv
import glob
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from itertools import product
from pathlib import Path

from dlio.compat.records import RECORD_TRANSLATOR
from dlio.documents import Json
from dlio.redaction import redact, redact_text
from dlio.report.discovery import read_records
from dlio.report.one_run import verdict_of
from dlio.report.record import dig
from dlio.results.loading import read_json
from dlio.web.folder import inside, is_inside
from dlio.web.jobs import LOG, Job, JobState
from dlio.web.results import ResultList

_MOST_LOG_BYTES = 200_000
_MOST_ROWS = 1000  # of one file in one answer; a page that opens late gets every n-th row, and the extremes
_EXTREME_STRETCHES = 200  # Each column keeps its least and its greatest value in each of so many.
_SHORTEST_ROW_SECONDS = 0.2  # The rates of a run's last moments say little.
_COLUMNS = (
    "samples_per_second",
    "requests_per_second",
    "read_bytes_per_second",
    "write_bytes_per_second",
    "compute_percent",
    "read_p99_seconds",
    "write_p99_seconds",
    "first_token_p99_seconds",
)


def log_since(root: Path, folder: Path, offset: int, *, has_ended: bool) -> tuple[str, int]:
    """Return the new whole lines of the log, and the offset after them."""
    if not is_inside(root, folder / LOG) or not (folder / LOG).is_file():
        return "", offset
    with (folder / LOG).open("rb") as file:
        start = max(offset, file.seek(0, 2) - _MOST_LOG_BYTES)
        file.seek(start)
        data = file.read(_MOST_LOG_BYTES)
    whole = data if has_ended else data[: data.rfind(b"\n") + 1]
    text = whole.decode(errors="replace")
    if start > offset:  # Half a line could be half a secret.
        text = f"[The lines before these are in {LOG}.]\n" + text.partition("\n")[2]
    return redact_text(text, foreign=True) if text else "", start + len(whole)


def _live_files(root: Path, job: Job) -> Iterator[tuple[Path, str]]:
    """Yield each file with the name of its series. Only a mix has several series: one for each tenant."""
    if job.live is None:
        yield from ((path, "") for path in (root / job.output).glob("runs/*/live.csv"))
        return
    live = root / job.live
    for path in live.parent.glob(f"{glob.escape(live.stem)}*{glob.escape(live.suffix)}"):
        yield path, path.stem.removeprefix(f"{live.stem}-").rpartition("-")[0] if job.kind == "mix" else ""


def _thinned(rows: list[Json]) -> list[Json]:
    """Return every n-th row, and those with a stall or a spike. These are marked, since they would skew a median."""
    if len(rows) <= _MOST_ROWS:
        return rows
    kept: dict[int, Json] = {}
    length = math.ceil(len(rows) / _EXTREME_STRETCHES)
    for start, name in product(range(0, len(rows), length), _COLUMNS):
        values = [(row[name], place) for place, row in enumerate(rows[start : start + length], start) if name in row]
        for _, place in (min(values), max(values)) if values else ():
            kept[place] = rows[place] | {"is_extreme": True}
    for place in range(0, len(rows), math.ceil(len(rows) / _MOST_ROWS)):
        kept[place] = rows[place]
    return [kept[place] for place in sorted(kept)]


def _rows(path: Path, offset: int, state: JobState) -> tuple[list[Json], int]:
    with path.open("rb") as file:
        header = file.readline()
        start = file.seek(max(offset, len(header)))
        data = file.read()
    if not header.endswith(b"\n"):
        return [], offset
    whole = data[: data.rfind(b"\n") + 1]
    lines = whole.decode().splitlines()
    rows = []
    for row in csv.DictReader([header.decode(), *lines]):
        seconds = datetime.fromisoformat(row["time"]).timestamp() - (state.started or 0)
        is_own = seconds >= 0 and seconds + (state.started or 0) <= (state.ended or math.inf)
        is_sliver = float(row["seconds"]) < _SHORTEST_ROW_SECONDS and float(row["elapsed_seconds"]) > 1
        if is_own and not is_sliver:
            rows.append({"seconds": seconds} | {name: float(row[name]) for name in _COLUMNS if row.get(name)})
    return _thinned(rows), start + len(whole)


def outcome(root: Path, job: Job, results: ResultList) -> Json | None:
    """Return the row of an ended job's result, with its warnings, and for a run with its report's headline."""
    if not is_inside(root, job.output) or not (root / job.output).is_dir():
        return None
    rows = results.below(inside(root, job.output), [])
    # A sweep that was stopped in its first run has only that run's row.
    row = min(rows, key=lambda row: row["kind"] != job.kind, default=None)
    if not row or job.kind == "sweep" or row["status"] == "damaged":
        return row
    path = root / row["path"]
    row = row | {"warnings": redact(dig(read_json(path), "warnings"))}
    if job.kind == "run" and row["status"] == "ok":
        row["verdict"] = verdict_of(read_records([path], RECORD_TRANSLATOR)[0][0])
    return row


def live_since(root: Path, job: Job, state: JobState, offsets: Mapping[str, int]) -> list[Json]:
    """Return the new rows of each file that has some. A file is known by its inode, since a next trial renames it."""
    found = []
    for path, series in _live_files(root, job) if state.started else ():
        with suppress(OSError, ValueError, KeyError, TypeError):  # It has just been renamed, or is no live file.
            status = path.stat()
            key = str(status.st_ino)
            if status.st_size > offsets.get(key, 0) and path.is_file() and is_inside(root, path):
                rows, offset = _rows(path, offsets.get(key, 0), state)
                found.append({"file": key, "offset": offset, "series": series, "rows": rows})
    return found
