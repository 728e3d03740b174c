"""Lets reports read DLIO's summaries, DLBS's logs and DLI's tables."""

from pathlib import Path

from dlio.compat.dlbs import records as dlbs
from dlio.compat.dli import records as dli
from dlio.compat.dlio_benchmark import records as dlio_benchmark
from dlio.report.record import RunRecord, Value
from dlio.report.translator import RecordTranslator


class _Translator:
    """Hands each file to the module of the tool that wrote it."""

    kinds = "DLIO's summary.json, a DLBS log or a DLI table"
    scale_keys = dlbs.SCALE_KEYS

    def original(self, path: Path, head: str) -> Path:
        return dlio_benchmark.result_behind(path, head)

    def may_hold_runs(self, path: Path, head: str) -> bool:
        return dlio_benchmark.may_be_summary(path, head)

    def from_json(self, path: Path, document: object) -> list[RunRecord]:
        return dlio_benchmark.from_summary(path, document)

    def from_text(self, path: Path, head: str, *, named: bool) -> list[RunRecord]:
        if path.suffix != ".log" and dli.HEADING.search(head):
            return dli.from_table(path)
        return dlbs.from_log(path) if named or path.suffix == ".log" else []

    def split_parameters(self, parameters: dict[str, Value]) -> tuple[dict[str, Value], dict[str, Value]]:
        return dlbs.split_parameters(parameters)

    def own_key(self, name: str) -> str:
        return dlbs.own_key(name)


RECORD_TRANSLATOR: RecordTranslator = _Translator()
