"""What reports need in order to read other tools' files. `dlio.compat.records` provides it."""

from pathlib import Path
from typing import Protocol

from dlio.report.record import RunRecord, Value


class RecordTranslator(Protocol):
    """Makes records of the files that are not dlio's own. In each method, `head` is the file's first text."""

    kinds: str  # the files that it reads, for a message
    scale_keys: frozenset[str]  # the other tools' keys that count accelerators or ranks

    def original(self, path: Path, head: str) -> Path:
        """Return the file to read in place of `path`: dlio's result, if `path` is only a translation of it."""

    def may_hold_runs(self, path: Path, head: str) -> bool:
        """Return whether a JSON file that was found in a folder is worth parsing."""

    def from_json(self, path: Path, document: object) -> list[RunRecord]:
        """Return the runs in a JSON file's parsed content, or none if it is of no known kind."""

    def from_text(self, path: Path, head: str, *, named: bool) -> list[RunRecord]:
        """Return the runs in any other file. A `named` one was asked for, and not merely found in a folder."""

    def split_parameters(self, parameters: dict[str, Value]) -> tuple[dict[str, Value], dict[str, Value]]:
        """Return a sweep's parameters as settings, under dlio's keys, and labels."""

    def own_key(self, name: str) -> str:
        """Return dlio's key for the name of a sweep's parameter."""
