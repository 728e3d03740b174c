"""`dlio_benchmark`: the command line of today's DLIO, which is Hydra's."""

import argparse
import os
import re
from collections.abc import Sequence
from typing import Any

from dlio.cli import flags2020
from dlio.cli.arguments import Parser, load, split_overrides
from dlio.cli.run import run
from dlio.cli.terminal import Terminal
from dlio.errors import UsageError
from dlio.workload import load_workload, preset_names

_DESCRIPTION = """Runs a workload, spelt as DLIO's command line spells it:

  dlio_benchmark workload=unet3d_h100 ++workload.workflow.generate_data=True hydra.run.dir=out

`dlio workloads` lists the presets. The flags of DLIO's 2020 release work too: see `dlio --help`."""
_RUN_FOLDER = "hydra_log/${workload.model.name}/${now:%Y-%m-%d-%H-%M-%S}"
_OVERRIDE = re.compile(r"(~|\+{0,2})(workload|hydra)([./][^=]*)?(?:=(.*))?", re.DOTALL)


class _Line:
    """The overrides of a command line, sorted by what they set."""

    def __init__(self, words: Sequence[str]) -> None:
        self.name: str | None = None
        self.folder: str | None = None
        self.keys: list[str] = []
        self.warnings: list[str] = []
        for word in words:
            match = _OVERRIDE.fullmatch(word)
            if not match or (match[4] is None and match[1] != "~"):
                key = word.partition("=")[0].lstrip("+~").removeprefix("workload.")
                example = f"++workload.{key}=VALUE" if "." in key else "workload=NAME or ++workload.KEY=VALUE"
                raise UsageError(f"{word.partition('=')[0]} is not an override. Write {example}.")
            self._take(match[2], (match[3] or "")[1:], "null" if match[1] == "~" else _unquoted(match[4]))

    def _take(self, group: str, key: str, value: str) -> None:
        if group == "workload" and key:
            self.keys.append(f"{key}={value}")
        elif group == "workload":
            self.name = value
        elif key == "run.dir":
            self.folder = value
        else:
            self.warnings.append(f"hydra.{key} has no effect: dlio does not use Hydra.")


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _source(name: str, folders: Sequence[str]) -> str:
    """A file in a configuration folder comes before the preset of its name."""
    for folder in folders:
        if not os.path.isdir(folder):
            raise UsageError(f"--config-dir is {folder}, which is not a folder.")
        if os.path.isfile(path := os.path.join(folder, "workload", f"{name.removesuffix('.yaml')}.yaml")):
            return path
    if name.removesuffix(".yaml") in preset_names() and not os.path.isfile(name):
        return name.removesuffix(".yaml")
    if folders and not os.path.isfile(name):
        raise UsageError(f"there is no {path}, and no preset named {name}. `dlio workloads` lists the presets.")
    return name


def _with_output(line: _Line, folders: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Return the source and the overrides, with DLIO's places for the output where the workload names none."""
    source = _source(line.name or "default", folders)
    overrides = split_overrides(line.keys)
    workload = load_workload(source, overrides)
    if "folder" not in workload.output.model_fields_set:
        folder = line.folder or _RUN_FOLDER
        overrides["output.folder"] = (
            folder if workload.model.name else folder.replace("${workload.model.name}", "default")
        )
    elif line.folder:
        line.warnings.append("hydra.run.dir has no effect: output.folder is set.")
    if "output.log_file" not in overrides and not workload.output.log_file:
        overrides["output.log_file"] = "dlio.log"
    return source, overrides


def _with_2020_flags(words: Sequence[str], terminal: Terminal) -> None:
    line = _Line([word for word in words if _OVERRIDE.fullmatch(word) and "=" in word])
    if line.name or line.warnings:
        raise UsageError(
            "the flags of 2020 start from their own defaults, and cannot be mixed with workload=NAME or Hydra's "
            "settings. Write each as ++workload.KEY=VALUE."
        )
    flags = [word for word in words if not (_OVERRIDE.fullmatch(word) and "=" in word)]
    flags2020.main([*flags, *line.keys, *([f"output.folder={line.folder}"] if line.folder else [])], terminal, "")


def main(words: Sequence[str], terminal: Terminal) -> None:
    named = any(word.lstrip("+").startswith("workload=") for word in words)
    if "--multirun" in words or ("-m" in words and named):  # alone, -m is a flag of 2020
        raise UsageError("there is no --multirun (-m). Start a run for each value.")
    older = {name for flag in flags2020.FLAGS for name in (flag.short, flag.long)}
    if any(word.partition("=")[0] in older for word in words):
        _with_2020_flags(words, terminal)
        return
    parser = Parser("dlio_benchmark", _DESCRIPTION, terminal)
    parser.add_argument(
        "words",
        nargs="*",
        metavar="OVERRIDE",
        help="workload=NAME, ++workload.KEY=VALUE, ~workload.KEY, hydra.run.dir=DIR",
    )
    spellings = ("--config-dir", "-cd", "--config-path", "-cp")
    parser.add_argument(
        *spellings, action="append", default=[], metavar="DIR", help="look for NAME.yaml in DIR/workload/"
    )
    parser.add_argument("--config-name", "-cn", choices=("config", "config.yaml"), help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args(words)
    line = _Line(options.words)
    with terminal.cluster.together():
        source, overrides = terminal.cluster.first(lambda: _with_output(line, options.config_dir))
    run(load(source, overrides, options, terminal), terminal, line.warnings)
