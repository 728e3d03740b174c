"""`dlio init`."""

import argparse
import glob
import json
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dlio.api import load_workload
from dlio.cli.arguments import Parser, count, split_overrides
from dlio.cli.template import commented, in_sections
from dlio.cli.terminal import Terminal
from dlio.cli.workload_writer import check_new, write_new
from dlio.compat.dlio_benchmark.workloads import DIALECT
from dlio.compat.sweeps import SWEEP_TRANSLATORS
from dlio.dataset.writing import writer_for
from dlio.errors import UsageError
from dlio.formats.recipe import Recipe
from dlio.meters.progress import log
from dlio.report.record import dig
from dlio.study.launch.keys import launch_from
from dlio.study.sweep.config import load_sweep
from dlio.study.sweep.json_schema import sweep_schema
from dlio.study.sweep.planning import SweepPlan, plan
from dlio.units import plural
from dlio.workload import Parameters, Workload
from dlio.workload.json_schema import workload_schema
from dlio.workload.keys.dataset import FORMATS, IMAGES
from dlio.workload.loading import value_from_text
from dlio.workload.lookup import preset_names

_SCHEMAS = {"workload": partial(workload_schema, DIALECT), "sweep": partial(sweep_schema, SWEEP_TRANSLATORS)}
# For each key: its flag, its question and the usual answer.
_QUESTIONS = {
    "dataset.data_folder": ("--data-folder", "Which folder, on the storage to test, holds the dataset", "data"),
    "workflow.generate_data": ("--generate", "Generate a dataset there (yes), or read the files that it has", "yes"),
    "dataset.format": ("--format", f"Which format ({', '.join(FORMATS)})", "tfrecord"),
    "dataset.num_files_train": ("--files", "How many files", "16"),
    "dataset.num_samples_per_file": ("--samples-per-file", "How many samples in each", "128"),
    "dataset.record_length_bytes": ("--sample-size", "How large is a sample", "128KiB"),
    "reader.batch_size": ("--batch-size", "How many samples does a step take", "32"),
    "train.computation_time": ("--step-seconds", "How many seconds does a step compute", "0.01"),
    "reader.read_threads": ("--read-threads", "How many threads read", "4"),
    "train.epochs": ("--epochs", "How many epochs", "3"),
}
_USUAL_VARIABLE = "reader.read_threads=1,2,4,8"


@dataclass(frozen=True, kw_only=True)
class _Written:
    """What `dlio init --json` prints."""

    schema: int = 1
    output: str
    json_schema: str
    command: str
    warnings: list[str]


def _options(words: Sequence[str], terminal: Terminal) -> argparse.Namespace:
    description = "Write a commented workload or sweep. On a terminal, it asks what the flags leave open."
    parser = Parser("dlio init", description, terminal, keys=False)
    add = parser.add_argument
    add("words", nargs="*", metavar="[FILE] KEY=VALUE", help="a new file (workload.yaml or sweep.yaml); other keys")
    add("-o", "--output", metavar="FILE", help="another way to name the file")
    add("-y", "--yes", action="store_true", help="ask nothing, and take the usual answers")
    add("--preset", choices=preset_names(), metavar="NAME", help="start from one of `dlio workloads`")
    for key, (flag, _, usual) in _QUESTIONS.items():
        add(flag, dest=key, metavar="VALUE", help=f"{key} ({usual})")
    add("--sweep", action="store_true", help="write a sweep; so do --vary and --repeats")
    add("--vary", action="append", default=[], metavar="KEY=A,B", help=f"may be repeated ({_USUAL_VARIABLE})")
    add("--repeats", type=count, help="runs of each experiment (3)")
    add("--schema", choices=_SCHEMAS, help="only print the JSON Schema of such a file")
    options = parser.parse_intermixed_args(words)
    if options.schema and set(words) - {"--json", "--schema", options.schema, f"--schema={options.schema}"}:
        parser.error("--schema goes alone")
    if options.words and "=" not in options.words[0] and not options.output:
        options.output = options.words.pop(0)
    return options


def main(words: Sequence[str], terminal: Terminal) -> None:
    options = _options(words, terminal)
    log.setLevel((options.log_level or "info").upper())
    if options.schema:
        terminal.answer(_SCHEMAS[options.schema](), partial(json.dumps, indent=2))
        return
    with terminal.cluster.together():
        found = terminal.cluster.first(lambda: _init(options))
    terminal.answer(found, lambda found: f"Wrote {found.output}. Next: {found.command}")


class _Interview:
    """Asks questions on standard input. Once that ends, or without `asks`, it takes the usual answers."""

    def __init__(self, *, asks: bool) -> None:
        self._asks = asks

    def ask(self, question: str, usual: str, read: Callable[[str], Any]) -> Any:
        """Return what `read` makes of the answer. On a terminal, one that it refuses is asked for again."""
        while True:
            line = ""
            if self._asks:
                print(f"{question}? [{usual}] ", end="", file=sys.stderr, flush=True)
                try:
                    self._asks = bool(line := sys.stdin.readline())
                except UnicodeDecodeError:
                    raise UsageError(f"the answers are not {sys.stdin.encoding} text.") from None
                if not self._asks or not sys.stdin.isatty():
                    print(file=sys.stderr)
            try:
                return read(line.strip() or usual)
            except UsageError as error:
                if not self._asks or not sys.stdin.isatty():
                    raise
                print(error, file=sys.stderr)


def _is_workload_key(key: str) -> bool:
    """The others are a sweep's: `launch.*`, DLBS's, and labels."""
    return key.partition(".")[0] in (*Workload.model_fields, *DIALECT.section_aliases)


def _checked_value(key: str, value: Any, context: Parameters) -> Any:
    """Check a value, and return it as its own type, unless that would lose a spelling such as `128KiB` or `~`."""
    if not _is_workload_key(key):
        value = int(value) if str(value).isdecimal() else {"true": True, "false": False}.get(value, value)
        launch_from(context | {key: value})
        return value
    others = {name: other for name, other in context.items() if _is_workload_key(name)}
    loaded = dig(load_workload(None, others | {key: value}).model_dump(mode="json"), key)
    with suppress(TypeError, ValueError):
        if isinstance(loaded, bool | list) or loaded == str(value).lower() or loaded == float(value):
            return loaded
    return value


def _has_files(place: str) -> bool:
    place = os.path.expanduser(place)
    return os.path.isfile(place) or any(glob.iglob(place if glob.has_magic(place) else f"{place}/*"))


def _keys(given: Parameters, preset: str | None, interview: _Interview) -> Parameters:
    """A preset answers all but where its dataset goes, and files that exist say what they hold."""
    values = dict(given)
    generates = "workflow.generate_data"
    for key, (_, question, usual) in list(_QUESTIONS.items())[: 2 if preset else None]:
        if key == generates and _has_files(str(values["dataset.data_folder"])):
            usual = "no"
        follows = {
            "dataset.num_samples_per_file": values.get("dataset.format") in IMAGES,
            "dataset.record_length_bytes": "dataset.record_dims" in values,
        }
        if key in given:
            values[key] = _checked_value(key, values.pop(key), given)
        elif not follows.get(key) and (values.get(generates, True) or not key.startswith("dataset.")):
            values[key] = interview.ask(question, usual, partial(_checked_value, key, context=values))
    return values | {key: _checked_value(key, values.pop(key), given) for key in given if key not in _QUESTIONS}


def _variables(words: Sequence[str], context: Parameters) -> Parameters:
    variables = {}
    for word in words:
        key, equals, texts = word.partition("=")
        if not equals or not all(texts.split(",")):
            raise UsageError(f"what to vary should look like {_USUAL_VARIABLE}, not {word}.")
        variables[key] = [
            _checked_value(key, value_from_text(key, text, DIALECT), context) for text in texts.split(",")
        ]
    return variables


def _sweep(preset: str | None, values: Parameters, variables: Parameters) -> Parameters:
    parameters = {key: value for key, value in values.items() if key not in variables}
    return ({"workload": preset} if preset else {}) | {"parameters": parameters, "variables": variables}


def _plan(tree: Parameters) -> SweepPlan:
    sweep, _ = load_sweep(tree, SWEEP_TRANSLATORS)
    return plan(sweep, SWEEP_TRANSLATORS)


def _sweep_that_varies(answer: str, preset: str | None, values: Parameters) -> Parameters:
    tree = _sweep(preset, values, _variables(answer.split(), values))
    _plan(tree)  # planning finds a mistyped key, while the question can still be asked again
    return tree


def _repeats(text: str) -> int:
    try:
        return count(text)
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"{error}.") from None


def _init(options: argparse.Namespace) -> _Written:
    kind = "sweep" if options.sweep or options.vary or options.repeats else "workload"
    path = options.output or f"{kind}.yaml"
    preset = options.preset
    warnings = list[str]()
    check_new(path)
    flagged = {key: text for key, text in vars(options).items() if key in _QUESTIONS and text is not None}
    others = split_overrides(options.words)
    if twice := [key for key in others if key in flagged]:
        raise UsageError(f"{twice[0]} is set twice, by a flag and by its name. Leave one out.")
    given = flagged | others
    variables = _variables(options.vary, given)
    if twice := [key for key in variables if key in given]:
        raise UsageError(f"{twice[0]} is both set and varied. Leave one out.")
    piped = not (given or preset or variables or options.repeats)  # with flags, answers are read only from a terminal
    interview = _Interview(asks=not options.yes and sys.stdin is not None and (piped or sys.stdin.isatty()))
    values = _keys(given | {key: each[0] for key, each in variables.items()}, preset, interview)
    if kind == "workload":
        if launching := [key for key in values if key.startswith("launch.")]:
            raise UsageError(f"{launching[0]} is a sweep's key. Add --sweep, or start the workload under mpiexec.")
        if (workload := load_workload(preset, values)).workflow.generate_data:
            writer_for(Recipe.of(workload.dataset, workload.train.seed))
        tree: Parameters = {"defaults": [preset]} if preset else {}
        tree = tree | in_sections(values)
        heading = "A workload. `dlio run --help` lists every key."
    else:
        question = "Which keys vary, with spaces between them"
        read = partial(_sweep_that_varies, preset=preset, values=values)
        tree = _sweep(preset, values, variables) if variables else interview.ask(question, _USUAL_VARIABLE, read)
        tree["repeats"] = options.repeats or interview.ask("How many repeats", "3", _repeats)
        planned = _plan(tree)
        warnings = planned.warnings
        heading = f"A sweep, which began as {plural(len(planned.experiments), 'run')}."
    schema = Path(path).with_name(f"dlio-{kind}.schema.json")
    text = json.dumps(_SCHEMAS[kind]()) + "\n"
    write_new(path, commented(tree, schema.name, heading), tree)
    if not os.path.lexists(schema):
        write_new(str(schema), text)
    elif not schema.is_file() or schema.read_bytes() != text.encode():
        warnings.append(f"{schema} is kept, though it is not this version's. `dlio init --schema {kind}` prints that.")
    name = os.path.join(".", path) if path in preset_names() or path.startswith("-") else path
    command = f"dlio {'run' if kind == 'workload' else 'sweep --config'} {shlex.quote(name)}"
    return _Written(output=path, json_schema=str(schema), command=command, warnings=warnings)
