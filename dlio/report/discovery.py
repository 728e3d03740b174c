"""Finds the runs below any paths, whichever tool left them, and reads each once."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from dlio.errors import DlioError, UsageError, failed, gist
from dlio.report import dlbs, dli, results
from dlio.report.formatting import printable
from dlio.report.record import THROUGHPUT, Document, RunRecord, dig, listed
from dlio.report.redacting import without_secrets
from dlio.units import natural, plural

_KINDS = "a result or a sweep of dlio's, DLIO's summary.json, a DLBS log or a DLI table"
_SWEEP_VERSION = 1
_HEAD_BYTES = 4096
_CANDIDATE = re.compile(r"(?!\.|sweep\.json$).+\.(json|log|csv)", re.DOTALL)
_OUR_NAME = re.compile(r"(result|summary)(\.\d+)?\.json")


def read_records(paths: Iterable[str | os.PathLike[str]]) -> tuple[list[RunRecord], list[str]]:
    """Return the runs, and warnings. A damaged file is an error if it was named, and a warning if it was found."""
    reader = _Reader()
    for path in map(Path, paths):
        try:
            reader.add(path)
        except (DlioError, OSError) as error:
            raise UsageError(printable(_explained(error, path))) from None
    records = without_secrets(reader.records())
    warnings = [*reader.warnings, *(text for record in records for text in record.warnings)]
    return records, list(map(printable, warnings))


def _explained(error: Exception, path: Path) -> str:
    return str(failed("read", error.filename or path, error) if isinstance(error, OSError) else error)


def _json(path: Path) -> Document:
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not whole JSON: {gist(error)}. Restore it, or leave it out.") from None
    return document if isinstance(document, dict) else {}


def _of_a_sweep(path: Path, field: str) -> Document | None:
    """Return a `sweep.json` or a `run.json`. Other files of those names lack `field`."""
    document = _json(path) if path.is_file() else {}
    if field not in document or "version" not in document:
        return None
    if document["version"] != _SWEEP_VERSION:
        raise UsageError(f"{path} has version {document['version']!r}, and this dlio reads 1. Upgrade dlio.")
    return document


def _identity(record: RunRecord) -> tuple[object, ...]:
    return record.labels.get("sweep.id"), record.figures.get(THROUGHPUT)


class _Reader:
    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._found: dict[str, list[RunRecord]] = {}  # by real path
        self._copies: set[str] = set()  # logs and tables that tell again of a sweep's runs
        self._variables: dict[Path, list[str]] = {}

    def records(self) -> list[RunRecord]:
        kept = [record for path, some in self._found.items() if path not in self._copies for record in some]
        # A log may have been copied or moved since its sweep wrote it.
        own = {_identity(record) for record in kept if record.result and "sweep.id" in record.labels}
        return [record for record in kept if record.result or _identity(record) not in own]

    def add(self, path: Path) -> None:
        before = len(self.warnings)
        if path.is_dir():
            if not self._folder(path):
                why = "".join(f" {text}" for text in self.warnings[before:][:3])
                raise UsageError(f"{path} holds no runs. Name {_KINDS}.{why}")
        elif path.name == "sweep.json" and _of_a_sweep(path, "runs"):
            self.add(path.parent)
        elif path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a plain file. Save it as one.")
        elif not self._file(path, named=True):
            raise UsageError(f"{path} is not {_KINDS}, or it has no runs.")

    def _folder(self, folder: Path) -> int:
        """Return how many runs it has, whether or not they were seen before."""
        count = 0
        for path in self._files_below(folder):
            try:
                count += self._file(path, named=False)
            except (DlioError, OSError) as error:
                self.warnings.append(_explained(error, path))
        return count

    def _files_below(self, top: Path) -> Iterator[Path]:
        def unreadable(error: OSError) -> None:
            self.warnings.append(_explained(error, top))

        seen = set()
        for name, folders, files in os.walk(top, onerror=unreadable, followlinks=True):
            folder = Path(name)
            real = os.path.realpath(name)
            if real in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted((one for one in folders if not one.startswith(".")), key=natural)
            if "sweep.json" in files:
                planned = self._planned(folder)
                folders[:] = [one for one in folders if planned is None or one not in ("runs", "earlier")]
                yield from planned or ()
            elif folder.name == "runs" and folder.with_name("sweep.json").exists():
                folders.clear()
                yield from sorted(folder.glob("*/run.json"))
            wanted = (one for one in files if _CANDIDATE.fullmatch(one))
            yield from filter(Path.is_file, (folder / one for one in sorted(wanted, key=natural)))

    def _planned(self, folder: Path) -> list[Path] | None:
        """Return the finished runs of a sweep's last plan, or None if `folder` is no sweep's."""
        try:
            if not (sweep := _of_a_sweep(folder / "sweep.json", "runs")):
                return None
        except (DlioError, OSError) as error:
            self.warnings.append(_explained(error, folder))
            return []
        finished = {path.parent.name: path for path in folder.glob("runs/*/run.json")}
        planned = [str(name) for name in listed(sweep, "runs")]
        if missing := len(set(planned) - set(finished)):
            self.warnings.append(f"{folder} has yet to finish {missing:,} of its {plural(len(planned), 'run')}.")
        if others := len(set(finished) - set(planned)):
            self.warnings.append(
                f"{folder} also holds {plural(others, 'run')} of earlier plans. For all, name {folder / 'runs'}."
            )
        return [finished[name] for name in planned if name in finished]

    def _file(self, path: Path, *, named: bool) -> int:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES).decode("utf-8-sig", "replace")
        if path.name.startswith("summary.") and '"schema"' in head:  # ours, which says less than its result
            result = path.with_name(path.name.replace("summary", "result", 1))
            path = result if result.is_file() else path
        real = os.path.realpath(path)
        run = Path(real).with_name("run.json")
        if path.name in ("run.json", "result.json", "run.log") and (str(run) in self._found or self._run(path, run)):
            return 1
        if real not in self._found and real not in self._copies:
            self._found[real] = self._read(path, head, named=named)
        return len(self._found.get(real, ())) or real in self._copies

    def _run(self, path: Path, real: Path) -> bool:
        """Read the sweep's run that `path` is a part of, if it is one."""
        if not (run := _of_a_sweep(path.with_name("run.json"), "parameters")):
            return False
        sweep = real.parent.parent.parent
        result = path.with_name("result.json")
        if sweep not in self._variables:
            names = listed(_of_a_sweep(sweep / "sweep.json", "runs"), "variables")
            self._variables[sweep] = list(map(str, names))
        ran = self._document(result) if result.is_file() else []
        self._found[str(real)] = [results.from_sweep(path.parent, run, next(iter(ran), None), self._variables[sweep])]
        self._copies |= {os.path.realpath(str(copy)) for copy in (sweep / "table.csv", run.get("log")) if copy}
        return True

    def _read(self, path: Path, head: str, *, named: bool) -> list[RunRecord]:
        if path.suffix == ".json" or (path.suffix != ".log" and head.lstrip().startswith("{")):
            likely = _OUR_NAME.fullmatch(path.name) or '"started"' in head or '"num_accelerators"' in head
            return self._document(path) if named or likely else []  # a trace may have gigabytes
        if path.suffix != ".log" and dli.HEADING.search(head):
            return dli.from_table(path)
        found, warnings = dlbs.parameters_in(path) if named or path.suffix == ".log" else ({}, [])
        return [dlbs.from_log(path, found, warnings)] if any(key.startswith("exp.") for key in found) else []

    def _document(self, path: Path) -> list[RunRecord]:
        document = _json(path)
        if {"schema", "status", "started", "workload", "verdict"} <= document.keys():
            return [results.from_result(path, document)]
        if "num_accelerators" in document and isinstance(dig(document, "metric"), dict):
            return [results.from_summary(path, document)]
        if {"schema", "trials", "bound"} <= document.keys():
            raise UsageError(f"{path} is the answer of `dlio capacity`, whose trials are not kept as runs.")
        return []
