"""Runs the short commands that the page waits for: plan, inspect, imitate, report and a sweep's dry run.

Each has a process of its own, because it may load a framework, fill memory or hang on a mount.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from dlio.documents import Json
from dlio.errors import DlioError, UsageError

# -P keeps the served folder off Python's path, where a file of the user's could take the place of a module.
PYTHON_OPTIONS = ("-P",)
_POLL_SECONDS = 0.1


def as_operand(name: str) -> str:
    """Return a file's name in such a form that no command takes it for an option."""
    return f"./{name}" if name.startswith("-") else name


class Commands(NamedTuple):
    """Runs commands in `root`, and ends one as soon as nobody waits for its answer."""

    root: Path
    is_abandoned: Callable[[], bool]
    job_is_running: Callable[[], bool]  # A command should then take little from it.

    def answer(self, command: str, options: Sequence[str], operands: Sequence[str] = ()) -> Json:
        """Return what the command prints with `--json`, or raise its error."""
        safe = list(map(as_operand, operands))
        if any("\0" in word for word in safe):
            raise UsageError("that is no file's name.")
        line = [
            *(["nice"] if self.job_is_running() else []),
            sys.executable,
            *PYTHON_OPTIONS,
            "-m",
            "dlio",
            command,
            "--json",
            *options,
            *safe,
        ]
        pipe = subprocess.PIPE
        with subprocess.Popen(line, cwd=self.root, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe) as process:
            printed, told = self._wait(process)
        try:
            document: Json = json.loads(printed)
        except ValueError:
            last_line = told.decode(errors="replace").strip().rpartition("\n")[2]
            raise DlioError(f"dlio {command} ended with status {process.returncode}. {last_line}") from None
        if process.returncode:
            raise UsageError(document.get("error") or f"dlio {command} ended with status {process.returncode}.")
        return document

    def _wait(self, process: "subprocess.Popen[bytes]") -> tuple[bytes, bytes]:
        while True:
            try:
                return process.communicate(timeout=_POLL_SECONDS)
            except subprocess.TimeoutExpired:
                if self.is_abandoned():
                    process.terminate()
