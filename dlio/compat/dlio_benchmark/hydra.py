"""The command line of today's DLIO, which is Hydra's, as a workload's source and its keys."""

import argparse
import os
import re
from collections.abc import Sequence

from dlio.compat.dlio_benchmark.flags2020 import FLAGS
from dlio.compat.dlio_benchmark.workloads import DIALECT
from dlio.errors import UsageError
from dlio.workload import Parameters, Workload, load_workload, preset_names
from dlio.workload.keys import value_of

_RUN_FOLDER = "hydra_log/${workload.model.name}/${now:%Y-%m-%d-%H-%M-%S}"
_OVERRIDE = re.compile(r"(~|\+{0,2})(workload|hydra)([./][^=]*)?(?:=(.*))?", re.DOTALL)


class HydraLine:
    """The overrides of a command line, sorted by what they set."""

    def __init__(self, words: Sequence[str]) -> None:
        self.name: str | None = None  # of the workload
        self.folder: str | None = None
        self.subdir: str | None = None  # the folder in it for Hydra's own files
        self.keys: list[str] = []  # as KEY=VALUE
        self.warnings: list[str] = []
        for word in words:
            match = _OVERRIDE.fullmatch(word)
            if not match or (match[4] is None and match[1] != "~"):
                key = word.partition("=")[0].lstrip("+~").removeprefix("workload.")
                example = f"++workload.{key}=VALUE" if "." in key else "workload=NAME or ++workload.KEY=VALUE"
                raise UsageError(f"{word.partition('=')[0]} is not an override. Write {example}.")
            self._take(match[2], (match[3] or "")[1:], "null" if match[1] == "~" else _unquoted(match[4]))

    @property
    def is_mlpstorage(self) -> bool:
        """Whether the line has the two settings of Hydra's with which `mlpstorage` starts every run."""
        return self.subdir == "dlio_config" and bool(self.folder)

    def _take(self, group: str, key: str, value: str) -> None:
        if group == "workload" and key:
            self.keys.append(f"{key}={value}")
        elif group == "workload":
            self.name = value
        elif key == "run.dir":
            self.folder = value
        elif key == "output_subdir":
            if value in ("", ".", "..") or "/" in value:
                raise UsageError(f"hydra.output_subdir should be a folder's name or null, not {value!r}.")
            self.subdir = None if value == "null" else value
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


def _keys_under_mlpstorage(workload: Workload, ranks: int, warnings: list[str]) -> Parameters:
    keys: Parameters = {}
    if workload.workflow.train and not workload.metric.size_rule:
        keys["metric.size_rule"] = "mlperf"
    # For llama3-8b on 2 to 7 ranks, mlpstorage asks for a subset of one rank, and reckons with the whole model.
    spread = workload.model.parallelism
    if workload.checkpoint.mode == "subset" and spread.data == 1 and spread.replica_ranks == 1 < ranks:
        keys["model.parallelism.data"] = ranks
        warnings.append(f"model.parallelism.data is 1, too few for {ranks} ranks. They share the whole model.")
    return keys


def with_output_folder(
    line: HydraLine, overrides: Parameters, config_dirs: Sequence[str], ranks: int
) -> tuple[str, Parameters]:
    """Return the source and the overrides, with DLIO's places for the output where the workload names none."""
    source = _source(line.name or "default", config_dirs)
    workload = load_workload(source, overrides, DIALECT)
    for key in ("storage.storage_root", "dataset.data_folder", "checkpoint.checkpoint_folder"):
        if "BUCKET_PLACEHOLDER" in str(value_of(workload, key)):
            raise UsageError(f"{key} is a placeholder in {source}. Set it with ++workload.{key}=VALUE.")
    output = _keys_under_mlpstorage(workload, ranks, line.warnings) if line.is_mlpstorage else {}
    if "folder" not in workload.output.given:
        folder = line.folder or _RUN_FOLDER
        output["output.folder"] = folder if workload.model.name else folder.replace("${workload.model.name}", "default")
    elif line.folder:
        line.warnings.append("hydra.run.dir has no effect: output.folder is set.")
    if "output.log_file" not in overrides and not workload.output.log_file:
        output["output.log_file"] = "dlio.log"
    return source, overrides | output


def refuse_multirun(words: Sequence[str]) -> None:
    names_a_workload = any(word.lstrip("+").startswith("workload=") for word in words)
    if "--multirun" in words or ("-m" in words and names_a_workload):  # otherwise -m is a flag of 2020
        raise UsageError("there is no --multirun (-m). Start a run for each value.")


def as_2020_line(words: Sequence[str]) -> list[str] | None:
    """If the line has flags of 2020, return it with Hydra's overrides rewritten as KEY=VALUE."""
    spellings = {name for flag in FLAGS for name in (flag.short, flag.long)}
    if not any(word.partition("=")[0] in spellings for word in words):
        return None
    overrides = [word for word in words if _OVERRIDE.fullmatch(word) and "=" in word]
    line = HydraLine(overrides)
    if line.name or line.subdir or line.warnings:
        raise UsageError(
            "the flags of 2020 start from their own defaults, and cannot be mixed with workload=NAME or Hydra's "
            "settings. Write each as ++workload.KEY=VALUE."
        )
    rewritten = [word for word in words if word not in overrides] + line.keys
    if line.folder:
        rewritten.append(f"output.folder={line.folder}")
    return rewritten


def add_hydra_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare `words`, which `HydraLine` reads, and `config_dir`."""
    add = parser.add_argument
    forms = "workload=NAME, ++workload.KEY=VALUE, ~workload.KEY, hydra.run.dir=DIR"
    add("words", nargs="*", metavar="OVERRIDE", help=forms)
    spellings = ("--config-dir", "-cd", "--config-path", "-cp")
    add(*spellings, action="append", default=[], metavar="DIR", help="look for NAME.yaml in DIR/workload/")
    add("--config-name", "-cn", choices=("config", "config.yaml"), help=argparse.SUPPRESS)
