"""Pages, CSV and comparisons of the folder's results, as `dlio report` and `dlio compare` make them."""

import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from dlio.cli.compare import VERDICT_SENTENCES, experiment_name, figure_row, verdict_detail
from dlio.documents import Json
from dlio.errors import UsageError
from dlio.report.formatting import spell
from dlio.study.comparison import Comparison
from dlio.units import named
from dlio.web.folder import inside
from dlio.web.subcommands import Commands

_MOST_PAGES_KEPT = 8


def _checked(root: Path, names: Sequence[str]) -> list[str]:
    """Return the names, once it is certain that no link in them leads a report out of the folder."""
    if not names:
        raise UsageError("choose a result.")
    for name in names:
        path = inside(root, name)
        for folder, folders, files in os.walk(path):
            for entry in (os.path.join(folder, entry) for entry in (*folders, *files)):
                if os.path.islink(entry):
                    inside(root, entry)
    return list(names)


def report(commands: Commands, names: Sequence[str], form: Literal["html", "csv"]) -> bytes:
    with TemporaryDirectory(prefix="dlio-serve-") as folder:
        file = Path(folder, f"report.{form}")
        commands.answer("report", [f"--{form}={file}"], _checked(commands.root, names))
        return file.read_bytes()


class Reports:
    """Holds the latest pages, each under a random key. A page is shown at that key, and so never learns the token."""

    def __init__(self) -> None:
        self._pages: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def add(self, page: bytes) -> str:
        key = secrets.token_hex(24)
        with self._lock:
            self._pages = dict([*self._pages.items(), (key, page)][-_MOST_PAGES_KEPT:])
        return key

    def page_of(self, key: str) -> bytes | None:
        return self._pages.get(key)


def _figure_rows(comparison: Comparison) -> Iterator[Json]:
    first, *others = comparison.experiments
    if not others:
        for key, change in first.figures.items():
            yield {"cells": figure_row(key, change), "verdict": change.verdict}
        return
    for keys, key, change in comparison.rates():
        heading, *cells = figure_row(key, change)
        yield {"cells": [f"{heading}, {experiment_name(keys)}", *cells], "verdict": change.verdict}


def compare(commands: Commands, a: str, b: str) -> Json:
    comparison = Comparison.from_json(commands.answer("compare", [], _checked(commands.root, [a, b])))
    differences = [
        [key, *(named(list(map(spell, values))) for _, values in sides.items())]
        for keys in vars(comparison.differences).values()
        for key, sides in keys.items()
    ]
    lone = [
        f"Only in {side}: {named(list(map(experiment_name, experiments)))}."
        for side, experiments in comparison.only_in.items()
        if experiments
    ]
    return {
        "verdict": comparison.verdict,
        "headline": VERDICT_SENTENCES[comparison.verdict],
        "detail": verdict_detail(comparison),
        "figures": list(_figure_rows(comparison)),
        "differences": differences,
        "warnings": [*lone, *comparison.warnings],
    }
