"""`dlio sweep`."""

import argparse
import json
import os
import re
from collections.abc import Sequence
from typing import Any

from dlio.cli.arguments import Parser, count, load
from dlio.cli.hosts import add_host_options, deployment_from
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.compat.sweeps import SWEEP_TRANSLATORS
from dlio.errors import DlioError, UsageError
from dlio.study.multi_host import MultiHostResult, MultiHostSweep
from dlio.study.sweep.config import SweepOptions, load_sweep
from dlio.study.sweep.documents import SweepResult
from dlio.study.sweep.experiment import Experiment
from dlio.study.sweep.running import SweepRunner
from dlio.units import format_seconds, plural
from dlio.workload import Parameters
from dlio.workload.lookup import preset_names

_DESCRIPTION = """Run many workloads, each in a process of its own. Call it again to resume. For example:

  dlio sweep --workload demo -Vreader.read_threads='[1,4]' -Vlaunch.ranks='[1,2]'

A KEY is a workload's (see `dlio run --help`), a launch key, a parameter of DLBS's, or a label."""


def _json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise UsageError(
            f"""the value of {where} is not JSON. Write text as '"npz"', a list as '[1,2]', and False as false."""
        ) from None


def _pairs(words: Sequence[str], flag: str) -> Parameters:
    pairs = [word.partition("=") for word in words]
    if not all(key and equals for key, equals, _ in pairs):
        raise UsageError(f"{flag} takes KEY=JSON, as in {flag}reader.batch_size=8.")
    keys = [key for key, _, _ in pairs]
    if flag == "-V" and (twice := [key for key in keys if keys.count(key) > 1]):
        raise UsageError(f"-V{twice[0]} is given twice. Put all its values in one list.")
    return {key: _json(text, flag + key) for key, _, text in pairs}


def _parser(terminal: Terminal) -> Parser:
    parser = Parser("dlio sweep", _DESCRIPTION, terminal, keys=False)
    parser.add_argument("files", nargs="*", metavar="FILE", help="the same as --config")
    parser.add_argument("--config", metavar="FILE", help="YAML, DLBS's JSON or DLI's XML, at a path or an ftp:// URL")
    parser.add_argument("--workload", help="the preset or YAML file that each experiment starts from")
    parser.add_argument("-P", action="append", default=[], metavar="KEY=JSON", help="a value for all experiments")
    parser.add_argument("-V", action="append", default=[], metavar="KEY=JSON", help="a list of values to try")
    parser.add_argument("-E", action="append", default=[], metavar="JSON", help="an extension")
    parser.add_argument("--repeats", type=count, metavar="N", help="runs of each experiment (default: 1)")
    parser.add_argument("--time-limit", metavar="SECONDS", help="for each run; 0 is none (default: a day)")
    parser.add_argument("--output", "-o", metavar="DIR", help="the sweep's folder (default: sweep)")
    parser.add_argument("--table", metavar="FILE", help="also write DLI's table to this path or ftp:// URL")
    parser.add_argument("--live", action="store_const", const=True, help="give each run a live file, live.csv")
    parser.add_argument("--dry-run", action="store_true", help="list the experiments, and touch nothing")
    add_host_options(parser)
    return parser


def _config_file(parser: Parser, options: argparse.Namespace) -> str | None:
    """Return the sweep's file, if the command line names one. A leading `run` is DLBS's action, and is ignored."""
    files: list[str] = options.files[1:] if options.files[:1] == ["run"] else list(options.files)
    if options.config:
        files.append(options.config)
    for word in (word for word in options.files if not os.path.exists(word)):
        if word in ("build", "validate"):
            parser.error(f"use --dry-run in place of DLBS's {word}")
        if word in preset_names():
            parser.error(f"{word} is a preset, and no sweep's file. Write --workload {word}")
        if re.match(r"[\w.+]+=", word):
            parser.error(f"{word.partition('=')[0]} needs -P before it for one value, or -V for a list of them")
    if files[1:]:
        parser.error("a sweep has one file. Give a value as -PKEY=JSON, and values to try as -VKEY=JSON")
    if not (files or options.workload or options.P or options.V or options.E or options.hosts):
        parser.error("name a file, or give values with -P and -V")
    return files[0] if files else None


def _runner(parser: Parser, options: argparse.Namespace) -> SweepRunner | MultiHostSweep:
    config = _config_file(parser, options)
    sections = SweepOptions(
        workload=options.workload,
        repeats=options.repeats,
        time_limit=options.time_limit,
        output=options.output,
        table=options.table,
        live=options.live,
        parameters=_pairs(options.P, "-P"),
        variables=_pairs(options.V, "-V"),
        extensions=[_json(text, "-E") for text in options.E],
    )
    if deployment := deployment_from(parser, options):
        return MultiHostSweep(config, sections, deployment, SWEEP_TRANSLATORS)
    sweep, warnings = load_sweep(config or {}, SWEEP_TRANSLATORS, sections)
    return SweepRunner(sweep, SWEEP_TRANSLATORS, warnings)


def main(words: Sequence[str], terminal: Terminal) -> None:
    parser = _parser(terminal)
    options = parser.parse_intermixed_args(words)
    load(None, {}, options, terminal)  # sets the log level
    runner = _runner(parser, options)
    terminal.warn(runner.warnings)
    if options.dry_run:
        terminal.answer(runner.dry_run(), lambda _: _listing(runner.experiments))
        return
    try:
        runner.execute()
    except KeyboardInterrupt:
        terminal.answer(runner.result(), _summary)
        raise
    result = runner.result()
    terminal.answer(result, _summary)
    _raise_if_failed(result)


def _raise_if_failed(result: SweepResult | MultiHostResult) -> None:
    if isinstance(result, MultiHostResult) and (lost := [host for host in result.hosts if host.error]):
        raise DlioError(" ".join(f"On {host.name}: {host.error}" for host in lost))
    if failures := [run for run in result.runs if run.status == "failed"]:
        first = failures[0]
        message = (
            f"{plural(len(failures), 'run')} failed. The first is {result.folder}/runs/{first.id}: {first.message}"
        )
        if result.counts.existing_failed:
            message += " To try again those that failed earlier, add -Pexp.rerun='\"onfail\"'."
        raise DlioError(message)


def _listing(experiments: Sequence[Experiment]) -> str:
    lines = []
    for experiment in experiments:
        if experiment.status == "inactive":
            continue
        line = experiment.title
        if experiment.log:
            line += f" > {experiment.log}"
        if experiment.status:
            line += f" ({experiment.status}: {experiment.message})"
        lines.append(line)
    return "\n".join([*lines, f"{plural(len(experiments), 'experiment')}, of which {len(lines):,} active."])


def _summary(result: SweepResult | MultiHostResult) -> str:
    rows = {name.title(): f"{number:,}" for name, number in vars(result.counts).items() if name != "existing_failed"}
    if result.counts.existing_failed:
        rows["Existing"] += f", of which {result.counts.existing_failed:,} failed"
    if isinstance(result, MultiHostResult):
        rows |= {f"Host {host.name}": host.status for host in result.hosts}
    rows["Time"] = format_seconds(result.seconds)
    rows["Folder"] = result.folder
    if result.table:
        rows["Table"] = result.table
    return columns(list(rows.items()))
