"""What the commands' command lines share."""

import argparse
import logging
import os
import textwrap
from collections.abc import Sequence
from typing import Any, NoReturn

from dlio.cli.terminal import Terminal
from dlio.compat.dlio_benchmark.workloads import DIALECT
from dlio.errors import UsageError
from dlio.importing import collector_paused
from dlio.meters.progress import log
from dlio.workload import Parameters, Workload, WorkloadDialect, load_workload
from dlio.workload.keys.storage import SECRET_KEYS
from dlio.workload.loading import value_from_text


class Parser(argparse.ArgumentParser):
    """A command's argument parser. It raises `UsageError`, so a mistake is printed once however many ranks run."""

    def __init__(self, command: str, description: str, terminal: Terminal, *, keys: bool = True) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(command, description=description, formatter_class=formatter, allow_abbrev=False)
        self._terminal = terminal
        self._lists_keys = keys
        self.add_argument("--json", action="store_true", help="print one JSON document, and nothing else, on stdout")
        self.add_argument(
            "--log-level",
            type=str.lower,
            choices=("debug", "info", "warning", "error"),
            help="what to write on stderr (default: info, which includes progress)",
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def print_help(self, file: Any = None) -> None:
        if self._lists_keys:
            from dlio.workload.reference import key_rows

            entries = (
                f"  {key}={default}  ({values})\n" + textwrap.indent(textwrap.fill(meaning, 90), " " * 6)
                for key, values, default, meaning in key_rows()
            )
            self.epilog = "keys, with their defaults:\n" + "\n".join(entries).replace("`", "")
        if self._terminal.speaks:
            super().print_help(file or self._terminal.out)
            self._terminal.out.flush()

    def add_workload(self) -> None:
        self.add_argument("words", nargs="*", metavar="[WORKLOAD] KEY=VALUE", help="a preset or a YAML file; overrides")


def count(text: str) -> int:
    """Convert an option's value to a whole number of 1 or more."""
    if not text.isdecimal() or not 0 < int(text) <= 10**9:
        raise argparse.ArgumentTypeError(f"{text!r} should be a whole number from 1 up")
    return int(text)


def split_overrides(words: Sequence[str]) -> Parameters:
    """Read KEY=VALUE words."""
    overrides: Parameters = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            secret = any(key in SECRET_KEYS for key in overrides)  # then the word may be the rest of that secret
            raise UsageError(
                f"expected KEY=VALUE, not {'a word' if secret else word}. A workload's name comes first, and only once."
            )
        overrides[key] = value_from_text(key, text, DIALECT)
    return overrides


def load(
    source: str | None,
    overrides: Parameters,
    options: argparse.Namespace,
    terminal: Terminal,
    dialect: WorkloadDialect = DIALECT,
) -> Workload:
    """Load the workload on rank 0, which alone need see its file, and set the log level."""
    with terminal.cluster.together(), collector_paused():
        workload = terminal.cluster.first(lambda: load_workload(source, overrides, dialect))
    log.setLevel((options.log_level or "").upper() or (logging.DEBUG if workload.workflow.debug else logging.INFO))
    return workload


def source_and_overrides(words: Sequence[str]) -> tuple[str | None, Parameters]:
    """Read `[WORKLOAD] KEY=VALUE ...`."""
    if words and words[0] not in SECRET_KEYS and ("=" not in words[0] or os.path.isfile(words[0])):
        return words[0], split_overrides(words[1:])
    return None, split_overrides(words)


def workload_from(options: argparse.Namespace, terminal: Terminal) -> Workload:
    """Load the workload that `[WORKLOAD] KEY=VALUE ...` describes."""
    return load(*source_and_overrides(options.words), options, terminal)
