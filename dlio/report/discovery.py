"""Finds the runs below any paths, whichever tool left them, and reads each once."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dlio.encoding import decode_text
from dlio.errors import DlioError, UsageError, failed
from dlio.report import results, sweep_files
from dlio.report.formatting import printable
from dlio.report.key_types import unify_spellings
from dlio.report.mixes import from_mix, is_mix
from dlio.report.record import THROUGHPUT, RunRecord
from dlio.report.redacting import without_secrets
from dlio.report.searches import Search, from_search, is_search
from dlio.report.translator import RecordTranslator
from dlio.results.loading import is_result, parse_result, read_json
from dlio.units import natural, plural

_HEAD_BYTES = 4096
_TRACE_START = "dlio trace "
_CANDIDATE = re.compile(r"(?!\.|sweep\.json$).+\.(json|log|csv|trace)", re.DOTALL)
_RESULT_NAME = re.compile(r"(result|mix|capacity)(\.\d+)?\.json")


class Found(NamedTuple):
    """What some files and folders hold."""

    records: list[RunRecord]
    searches: list[Search]
    warnings: list[str]


def read_all(paths: Iterable[str | os.PathLike[str]], translator: RecordTranslator, *, searches: bool = True) -> Found:
    """A damaged file is an error if it was named, and a warning if it was found. So is a search that is not wanted."""
    reader = _Reader(translator, takes_searches=searches)
    for path in map(Path, paths):
        try:
            reader.add(path)
        except (DlioError, OSError) as error:
            raise UsageError(printable(_explained(error, path))) from None
    records = without_secrets(reader.records())
    unify_spellings(records)
    warnings = [*reader.warnings, *dict.fromkeys(text for record in records for text in record.warnings)]
    return Found(records, list(reader.searches.values()), list(map(printable, warnings)))


def read_records(
    paths: Iterable[str | os.PathLike[str]], translator: RecordTranslator
) -> tuple[list[RunRecord], list[str]]:
    """Return only the runs, and warnings."""
    records, _, warnings = read_all(paths, translator, searches=False)
    return records, warnings


def _explained(error: Exception, path: Path) -> str:
    return str(failed("read", error.filename or path, error) if isinstance(error, OSError) else error)


def _identity(record: RunRecord) -> tuple[object, ...]:
    """Return what a sweep's run has in common with the copy of its log."""
    return record.labels.get("sweep.id"), record.figures.get(THROUGHPUT)


class _Reader:
    """Collects the records of the files and folders that are added to it."""

    def __init__(self, translator: RecordTranslator, *, takes_searches: bool) -> None:
        self._takes_searches = takes_searches
        self.searches: dict[str, Search] = {}  # by real path
        self._translator = translator
        self._kinds = f"a result, a mix, a sweep or a recording of dlio's, {translator.kinds}"
        self.warnings: list[str] = []
        self._found: dict[str, list[RunRecord]] = {}  # by real path
        self._copies: set[str] = set()  # logs and tables that only repeat a sweep's runs
        self._variables: dict[Path, list[str]] = {}

    def records(self) -> list[RunRecord]:
        kept = [record for path, records in self._found.items() if path not in self._copies for record in records]
        # A log may have been copied or moved since its sweep wrote it.
        own = {_identity(record) for record in kept if record.result and "sweep.id" in record.labels}
        return [record for record in kept if record.result or _identity(record) not in own]

    def add(self, path: Path) -> None:
        before = len(self.warnings)
        if path.is_dir():
            if not self._add_folder(path):
                why = "".join(f" {text}" for text in self.warnings[before:][:3])
                raise UsageError(f"{path} holds no runs. Name {self._kinds}.{why}")
        elif path.name == "sweep.json" and sweep_files.read_plan(path.parent):
            self.add(path.parent)
        elif path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a plain file. Save it as one.")
        elif not self._add_file(path, named=True):
            raise UsageError(f"{path} is not {self._kinds}, or it has no runs.")

    def _add_folder(self, folder: Path) -> int:
        """Return how many runs the folder has, whether or not they were seen before."""
        count = 0
        for path in self._files_below(folder):
            try:
                count += self._add_file(path, named=False)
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
            folders[:] = sorted((entry for entry in folders if not entry.startswith(".")), key=natural)
            if "sweep.json" in files:
                planned = self._finished_runs(folder)
                folders[:] = [entry for entry in folders if planned is None or entry not in ("runs", "earlier")]
                yield from planned or ()
            elif folder.name == "runs" and folder.with_name("sweep.json").exists():
                folders.clear()
                yield from sorted(folder.glob("*/run.json"))
            wanted = (entry for entry in files if _CANDIDATE.fullmatch(entry))
            yield from filter(Path.is_file, (folder / entry for entry in sorted(wanted, key=natural)))

    def _finished_runs(self, folder: Path) -> list[Path] | None:
        """Return the finished runs of a sweep's last plan, or None if `folder` is no sweep's."""
        try:
            if not (sweep := sweep_files.read_plan(folder)):
                return None
        except (DlioError, OSError) as error:
            self.warnings.append(_explained(error, folder))
            return []
        finished = {path.parent.name: path for path in folder.glob("runs/*/run.json")}
        planned = sweep.runs
        if missing := len(set(planned) - set(finished)):
            self.warnings.append(f"{folder} has yet to finish {missing:,} of its {plural(len(planned), 'run')}.")
        if others := len(set(finished) - set(planned)):
            self.warnings.append(
                f"{folder} also holds {plural(others, 'run')} of earlier plans. For all, name {folder / 'runs'}."
            )
        return [finished[name] for name in planned if name in finished]

    def _add_file(self, path: Path, *, named: bool) -> int:
        """Return how many runs the file has. A `named` file was asked for, and not merely found in a folder."""
        with path.open("rb") as file:
            start = file.read(_HEAD_BYTES)
        head = _TRACE_START if start.startswith(_TRACE_START.encode()) else decode_text(start)
        path = self._translator.original(path, head)
        real = os.path.realpath(path)
        run = Path(real).with_name("run.json")
        may_be_of_a_sweep = path.name in ("run.json", "result.json", "run.log")
        if may_be_of_a_sweep and (str(run) in self._found or self._add_sweep_run(path, run)):
            return 1
        if real not in self._found and real not in self._copies:
            self._found[real] = self._read(path, head, named=named)
        return len(self._found.get(real, ())) or real in self._copies or real in self.searches

    def _add_sweep_run(self, path: Path, real: Path) -> bool:
        """Read the sweep's run that `path` is a part of, if it is one."""
        if not (run := sweep_files.read_run(path.parent)):
            return False
        sweep = real.parent.parent.parent
        result = path.with_name("result.json")
        if sweep not in self._variables:
            plan = sweep_files.read_plan(sweep)
            self._variables[sweep] = plan.variables if plan else []
        measured = next(iter(self._read_json_file(result)), None) if result.is_file() else None
        record = results.from_sweep(path.parent, run, measured, self._variables[sweep], self._translator)
        self._found[str(real)] = [record]
        self._copies |= {os.path.realpath(str(copy)) for copy in (sweep / "table.csv", run.log) if copy}
        return True

    def _read(self, path: Path, head: str, *, named: bool) -> list[RunRecord]:
        if head == _TRACE_START:
            from dlio.report.jobs import from_trace  # Other reports need not load the readers of traces.

            return [from_trace(path)]
        if path.suffix == ".json" or (path.suffix != ".log" and head.lstrip().startswith("{")):
            likely = (
                _RESULT_NAME.fullmatch(path.name) or '"started"' in head or self._translator.may_hold_runs(path, head)
            )
            return self._read_json_file(path) if named or likely else []  # other JSON may be a trace of gigabytes
        return self._translator.from_text(path, head, named=named)

    def _read_json_file(self, path: Path) -> list[RunRecord]:
        document = read_json(path)
        if is_result(document):
            return [results.from_result(path, parse_result(document, path))]
        if is_mix(document):
            return from_mix(path, document)
        if is_search(document):
            if not self._takes_searches:
                raise UsageError(f"{path} is the answer of `dlio capacity`, which only `dlio report --html` shows.")
            self.searches[os.path.realpath(path)] = from_search(path, document)
            return []
        return self._translator.from_json(path, document)
