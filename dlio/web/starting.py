"""The ways to begin a draft: from a preset, a dataset, a trace, a workload to vary, or nothing."""

import glob
import os
import textwrap
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from dlio.cli.init import QUESTIONS
from dlio.cli.template import in_sections
from dlio.cli.text import file_noun
from dlio.compat.dli.editing import LAYOUTS, new_file
from dlio.documents import Json
from dlio.errors import UsageError
from dlio.units import format_bytes, plural
from dlio.web import key_forms
from dlio.web.drafts import Draft, Drafts
from dlio.web.launching import launch_of
from dlio.web.subcommands import Commands
from dlio.web.yaml_editing import on_one_line
from dlio.workload import Parameters
from dlio.workload.lookup import preset_names, preset_summary

# What `dlio init` takes if it is not told. The page asks the user to put in their own.
_USUAL_STEP = {
    key: yaml.safe_load(QUESTIONS[key].default)
    for key in ("reader.batch_size", "reader.read_threads", "train.computation_time", "train.epochs")
}
_COMMENT_WIDTH = 52  # It fits beside the form.
_FIRST_VARIABLE = "reader.read_threads"


def _comment(text: str) -> str:
    return "".join(f"# {line}\n" for line in textwrap.wrap(text, _COMMENT_WIDTH))


def from_preset(drafts: Drafts, name: str) -> Draft:
    if name not in preset_names():
        raise UsageError(f"there is no preset named {name}.")
    return drafts.new("workload", f"my-{name}", f"{_comment(preset_summary(name))}defaults: [{name}]\n")


def _check_exists(root: Path, path: str) -> None:
    """The commands' own message would advise keys and flags, for which the first screen has no place."""
    if "://" not in path and not glob.has_magic(path) and not os.path.lexists(root / os.path.expanduser(path)):
        beginning = "" if path.startswith(("/", "~")) else f" A relative path begins in {root}."
        raise UsageError(f"there is no file or folder {path} on the server, {os.uname().nodename}.{beginning}")


def _written_workload(commands: Commands, command: str, path: str) -> tuple[str, Json]:
    """Run a command that writes a workload. Return the workload's text, and the command's answer."""
    _check_exists(commands.root, path)
    with TemporaryDirectory(prefix="dlio-serve-") as folder:
        file = Path(folder, "workload.yaml")
        answer = commands.answer(command, [f"--write-workload={file}"], [os.path.expanduser(path)])
        return file.read_text(), answer


def _described(found: Json) -> str:
    files = plural(found["files"], file_noun(found["format"]))
    sample = format_bytes(found["sample_bytes"]["mean"])
    samples = plural(found["samples"], "sample")
    return f"Found {files}, {format_bytes(found['bytes'])} in all: {samples} of {sample} on average."


def _stem(path: str) -> str:
    return os.path.basename(path.rstrip("/")).partition(".")[0]


def from_dataset(drafts: Drafts, commands: Commands, path: str) -> Draft:
    """Begin a workload that reads the files themselves."""
    _check_exists(commands.root, path)
    found = commands.answer("inspect", [], [path])
    keys: Parameters = {"dataset.data_folder": path}
    if any(f"dataset.key={found['key']};" in warning for warning in found["warnings"]):
        keys["dataset.key"] = found["key"]
    text = _comment("Reads a dataset that is there already.") + yaml.safe_dump(
        in_sections(keys | _USUAL_STEP), sort_keys=False
    )
    advice = "The verdict depends on how your training takes data, so put in your batch size, step time and shuffle."
    return drafts.new("workload", f"read-{_stem(path)}", text, [f"{_described(found)} {advice}", *found["warnings"]])


def from_imitation(drafts: Drafts, commands: Commands, path: str) -> Draft:
    """Begin a workload that generates the like of a dataset."""
    text, found = _written_workload(commands, "inspect", path)
    advice = "This workload generates files like them. Choose a data folder on the storage to test."
    draft = drafts.new("workload", f"like-{_stem(path)}", text, [f"{_described(found)} {advice}", *found["warnings"]])
    with drafts.editing(draft.id) as draft:
        for key, value in _USUAL_STEP.items():
            key_forms.set_value(draft, key, str(value))
        draft.original = draft.text
    return draft


def from_trace(drafts: Drafts, commands: Commands, path: str) -> Draft:
    text, answer = _written_workload(commands, "imitate", path)
    note = "This workload imitates the job in the trace. Choose a data folder on the storage to test."
    draft = drafts.new("workload", f"like-{_stem(path)}", text, [note, *answer["warnings"]])
    with drafts.editing(draft.id) as draft:
        draft.options["launch.ranks"] = str(answer["observed"]["ranks"])
    return draft


def _sweep_text(workload: str | None, parameters: Parameters, own_threads: str = "") -> str:
    lines = [f"workload: {on_one_line(workload)}"] if workload else []
    fixed = [
        f"  {on_one_line(key)}: {on_one_line(value)}" for key, value in parameters.items() if key != _FIRST_VARIABLE
    ]
    lines += ["parameters:", *fixed] if fixed else []
    threads = sorted({1, 4, int(own_threads) if own_threads.isdecimal() else 1})
    return "\n".join([*lines, "variables:", f"  {_FIRST_VARIABLE}: {threads}", ""])


def sweep_of(root: Path, drafts: Drafts, workload: Draft) -> Draft:
    """Begin a sweep over a workload: over its file if that is saved, and else over its preset with its keys."""
    stem = f"{Path(workload.name).stem}-sweep"
    form = key_forms.form(root, workload)
    threads = (form["inherited"] | form["values"]).get(_FIRST_VARIABLE, "")
    chosen = launch_of(workload.options).by_name()
    usual = launch_of({}).by_name()
    launch: Parameters = {f"launch.{name}": value for name, value in chosen.items() if value != usual[name]}
    if drafts.is_saved(workload):
        return drafts.new("sweep", stem, _sweep_text(workload.name, launch, threads))
    values = key_forms.values_of(workload)
    defaults = values.pop("defaults", None) or [None]
    if defaults[1:] or defaults[0] not in (None, *preset_names()):
        raise UsageError("this workload is built on other files. Save it, and then make a sweep of it.")
    return drafts.new("sweep", stem, _sweep_text(defaults[0], values | launch, threads))


def from_nothing(drafts: Drafts, kind: str) -> Draft:
    if kind == "sweep":
        return drafts.new("sweep", "my-sweep", _sweep_text("demo", {}))
    for dli_kind in LAYOUTS:
        if kind == dli_kind:
            return drafts.new(dli_kind, kind, new_file(dli_kind))
    raise UsageError(f"{kind} is no kind of file.")
