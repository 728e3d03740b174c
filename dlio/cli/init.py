"""`dlio init`."""

import argparse
import glob
import json
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dlio.api import load_workload
from dlio.cli.arguments import Parser, count, split_overrides
from dlio.cli.template import commented, in_sections
from dlio.cli.terminal import Terminal
from dlio.cli.workload_writer import check_new, write_new
from dlio.compat.dlio_benchmark.workloads import DIALECT
from dlio.compat.sweeps import SWEEP_TRANSLATORS
from dlio.dataset.writing import writer_for
from dlio.documents import Json, Model, means
from dlio.errors import UsageError
from dlio.formats.recipe import Recipe
from dlio.meters.progress import log
from dlio.report.record import dig
from dlio.results.json_schema import result_schema
from dlio.storage.glob_pattern import expand_braces, is_pattern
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

_SCHEMAS: dict[str, Callable[[], Json]] = {
    "workload": partial(workload_schema, DIALECT),
    "sweep": partial(sweep_schema, SWEEP_TRANSLATORS),
    "result": result_schema,
}


class _Question(NamedTuple):
    flag: str  # that answers it
    text: str
    default: str


QUESTIONS = {
    "dataset.data_folder": _Question(
        "--data-folder", "Which folder, on the storage to test, holds the dataset", "data"
    ),
    "workflow.generate_data": _Question(
        "--generate", "Generate a dataset there (yes), or read the files that it has", "yes"
    ),
    "dataset.format": _Question("--format", f"Which format ({', '.join(FORMATS)})", "tfrecord"),
    "dataset.num_files_train": _Question("--files", "How many files", "16"),
    "dataset.num_samples_per_file": _Question("--samples-per-file", "How many samples in each", "128"),
    "dataset.record_length_bytes": _Question("--sample-size", "How large is a sample", "128KiB"),
    "reader.batch_size": _Question("--batch-size", "How many samples does a step take", "32"),
    "train.computation_time": _Question("--step-seconds", "How many seconds does a step compute", "0.01"),
    "reader.read_threads": _Question("--read-threads", "How many threads read", "4"),
    "train.epochs": _Question("--epochs", "How many epochs", "3"),
}
_QUESTIONS_WITH_A_PRESET = ("dataset.data_folder", "workflow.generate_data")
_DEFAULT_VARIABLE = "reader.read_threads=1,2,4,8"


class _Written(Model):
    """What `dlio init --json` prints."""

    schema: int = means("The version of this format.", default=1)
    output: str = means("The workload's or the sweep's file.")
    json_schema: str = means("The schema beside it, for editors.")
    command: str = means("The line that runs it.")
    warnings: list[str] = means("What planning the sweep found, and a schema that is out of date.")


def _options(words: Sequence[str], terminal: Terminal) -> argparse.Namespace:
    description = "Write a commented workload or sweep. On a terminal, it asks what the flags leave open."
    parser = Parser("dlio init", description, terminal, keys=False)
    add = parser.add_argument
    add("words", nargs="*", metavar="[FILE] KEY=VALUE", help="a new file (workload.yaml or sweep.yaml); other keys")
    add("-o", "--output", metavar="FILE", help="another way to name the file")
    add("-y", "--yes", action="store_true", help="ask nothing, and take the usual answers")
    add("--preset", choices=preset_names(), metavar="NAME", help="start from one of `dlio workloads`")
    for key, question in QUESTIONS.items():
        add(question.flag, dest=key, metavar="VALUE", help=f"{key} ({question.default})")
    add("--sweep", action="store_true", help="write a sweep; so do --vary and --repeats")
    add("--vary", action="append", default=[], metavar="KEY=A,B", help=f"may be repeated ({_DEFAULT_VARIABLE})")
    add("--repeats", type=count, help="runs of each experiment (3)")
    add("--schema", choices=_SCHEMAS, help="only print the JSON Schema of a workload, a sweep or result.json")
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
        written = terminal.cluster.first(lambda: _init(options))
    terminal.answer(written, lambda written: f"Wrote {written.output}. Next: {written.command}")


class _Interview:
    """Asks questions on standard input. Once that ends, or without `asks`, it takes the usual answers."""

    def __init__(self, *, asks: bool) -> None:
        self._asks = asks

    def _read_line(self, prompt: str) -> str:
        print(prompt, end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError:
            raise UsageError(f"the answers are not {sys.stdin.encoding} text.") from None
        self._asks = bool(line)
        if not line or not sys.stdin.isatty():  # No terminal has echoed the end of the line.
            print(file=sys.stderr)
        return line.strip()

    def ask(self, question: str, default: str, parse: Callable[[str], Any]) -> Any:
        """Return what `parse` makes of the answer. On a terminal, one that it refuses is asked for again."""
        while True:
            answer = self._read_line(f"{question}? [{default}] ") if self._asks else ""
            try:
                return parse(answer or default)
            except UsageError as error:
                if not self._asks or not sys.stdin.isatty():
                    raise
                print(error, file=sys.stderr)


def _is_workload_key(key: str) -> bool:
    """Return False for a sweep's own keys: `launch.*`, DLBS's, and labels."""
    return key.partition(".")[0] in (*Workload.declared, *DIALECT.section_aliases)


def _checked_value(key: str, value: Any, context: Parameters) -> Any:
    """Check a value, and return it as its own type, unless that would lose a spelling such as `128KiB` or `~`."""
    if not _is_workload_key(key):
        value = int(value) if str(value).isdecimal() else {"true": True, "false": False}.get(value, value)
        launch_from(context | {key: value})
        return value
    others = {name: other for name, other in context.items() if _is_workload_key(name)}
    loaded = dig(load_workload(None, others | {key: value}).to_json(), key)
    with suppress(TypeError, ValueError):
        if isinstance(loaded, bool | list) or loaded == str(value).lower() or loaded == float(value):
            return loaded
    return value


def _has_files(place: str) -> bool:
    place = os.path.expanduser(place)
    patterns = expand_braces(place)[:1] if is_pattern(place) else [f"{place}/*", f"{place}.bin"]
    return os.path.isfile(place) or any(any(glob.iglob(pattern)) for pattern in patterns)


def _needs_no_answer(key: str, values: Parameters) -> bool:
    if key.startswith("dataset.") and not values.get("workflow.generate_data", True):  # The files will say.
        return True
    if key == "dataset.num_samples_per_file":
        return values.get("dataset.format") in IMAGES
    return key == "dataset.record_length_bytes" and "dataset.record_dims" in values


def _answered_keys(given: Parameters, preset: str | None, interview: _Interview) -> Parameters:
    """Check the given keys and ask for the rest. Return them in the order of the questions, and then the others."""
    values = dict(given)
    for key in _QUESTIONS_WITH_A_PRESET if preset else QUESTIONS:
        if key in given:
            values[key] = _checked_value(key, values.pop(key), given)
        elif not _needs_no_answer(key, values):
            default = QUESTIONS[key].default
            if key == "workflow.generate_data" and _has_files(str(values["dataset.data_folder"])):
                default = "no"
            values[key] = interview.ask(QUESTIONS[key].text, default, partial(_checked_value, key, context=values))
    for key in given:
        if key not in QUESTIONS:
            values[key] = _checked_value(key, values.pop(key), given)
    return values


def _variables(words: Sequence[str], context: Parameters) -> Parameters:
    variables = {}
    for word in words:
        key, equals, texts = word.partition("=")
        if not equals or not all(texts.split(",")):
            raise UsageError(f"what to vary should look like {_DEFAULT_VARIABLE}, not {word}.")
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
    _plan(tree)  # Planning finds a mistyped key while the question can still be asked again.
    return tree


def _repeats(text: str) -> int:
    try:
        return count(text)
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"{error}.") from None


def _given_keys(options: argparse.Namespace) -> Parameters:
    flagged = {key: text for key, text in vars(options).items() if key in QUESTIONS and text is not None}
    others = split_overrides(options.words)
    if twice := [key for key in others if key in flagged]:
        raise UsageError(f"{twice[0]} is set twice, by a flag and by its name. Leave one out.")
    return flagged | others


def _workload_tree(preset: str | None, values: Parameters) -> Parameters:
    if launching := [key for key in values if key.startswith("launch.")]:
        raise UsageError(f"{launching[0]} is a sweep's key. Add --sweep, or start the workload under mpiexec.")
    workload = load_workload(preset, values)
    if workload.workflow.generate_data:
        writer_for(Recipe.of(workload.dataset, workload.train.seed))  # It refuses what the format cannot hold.
    defaults: Parameters = {"defaults": [preset]} if preset else {}
    return defaults | in_sections(values)


def _sweep_tree(
    options: argparse.Namespace, values: Parameters, variables: Parameters, interview: _Interview
) -> Parameters:
    if variables:
        tree = _sweep(options.preset, values, variables)
    else:
        parse = partial(_sweep_that_varies, preset=options.preset, values=values)
        tree = interview.ask("Which keys vary, with spaces between them", _DEFAULT_VARIABLE, parse)
    tree["repeats"] = options.repeats or interview.ask("How many repeats", "3", _repeats)
    return tree


def _write(kind: str, path: str, tree: Parameters, heading: str, warnings: list[str]) -> _Written:
    """Write the file, and its schema unless one is there."""
    schema = Path(path).with_name(f"dlio-{kind}.schema.json")
    schema_text = json.dumps(_SCHEMAS[kind]()) + "\n"
    write_new(path, commented(tree, schema.name, heading), tree)
    if not os.path.lexists(schema):
        write_new(str(schema), schema_text)
    elif not schema.is_file() or schema.read_bytes() != schema_text.encode():
        warnings.append(f"{schema} is kept, though it is not this version's. `dlio init --schema {kind}` prints that.")
    ambiguous = path in preset_names() or path.startswith("-")
    name = shlex.quote(os.path.join(".", path) if ambiguous else path)
    command = f"dlio run {name}" if kind == "workload" else f"dlio sweep --config {name}"
    return _Written(output=path, json_schema=str(schema), command=command, warnings=warnings)


def _init(options: argparse.Namespace) -> _Written:
    kind = "sweep" if options.sweep or options.vary or options.repeats else "workload"
    path = options.output or f"{kind}.yaml"
    check_new(path)
    given = _given_keys(options)
    variables = _variables(options.vary, given)
    if twice := [key for key in variables if key in given]:
        raise UsageError(f"{twice[0]} is both set and varied. Leave one out.")
    # A script that gives flags must not wait for a pipe, so with flags only a terminal is asked.
    has_flags = given or options.preset or variables or options.repeats
    interview = _Interview(asks=not options.yes and sys.stdin is not None and (not has_flags or sys.stdin.isatty()))
    first_values = {key: choices[0] for key, choices in variables.items()}
    values = _answered_keys(given | first_values, options.preset, interview)
    if kind == "workload":
        tree = _workload_tree(options.preset, values)
        return _write(kind, path, tree, "A workload. `dlio run --help` lists every key.", [])
    tree = _sweep_tree(options, values, variables, interview)
    planned = _plan(tree)
    heading = f"A sweep, which began as {plural(len(planned.experiments), 'run')}."
    return _write(kind, path, tree, heading, planned.warnings)
