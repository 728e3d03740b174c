"""`dlio sweep`."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any

from dlio.cli.arguments import Parser, count, load
from dlio.cli.hosts import add_host_options, multi_host_sweep_from
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.errors import DlioError, UsageError
from dlio.study.sweep.config import load_sweep
from dlio.study.sweep.planning import Experiment
from dlio.study.sweep.running import SweepRunner
from dlio.units import format_seconds, plural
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


def _pairs(words: Sequence[str], flag: str) -> dict[str, Any]:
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
    parser.add_argument("--dry-run", action="store_true", help="list the experiments, and touch nothing")
    add_host_options(parser)
    return parser


def main(words: Sequence[str], terminal: Terminal) -> None:
    parser = _parser(terminal)
    options = parser.parse_intermixed_args(words)
    load(None, {}, options, terminal)
    files = [*options.files[options.files[:1] == ["run"] :], *([options.config] if options.config else [])]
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
    changes = {name: getattr(options, name) for name in ("workload", "repeats", "time_limit", "output", "table")}
    changes |= {"parameters": _pairs(options.P, "-P"), "variables": _pairs(options.V, "-V")}
    changes["extensions"] = [_json(text, "-E") for text in options.E]
    config = files[0] if files else None
    study = multi_host_sweep_from(parser, options, config, changes) or SweepRunner(*load_sweep(config or {}, **changes))
    terminal.warn(study.warnings)
    if options.dry_run:
        terminal.answer(study.dry_run(), lambda _: _listing(study.experiments))
        return
    try:
        study.execute()
    except KeyboardInterrupt:
        terminal.answer(study.document(), _summary)
        raise
    terminal.answer(document := study.document(), _summary)
    if lost := [host for host in document.get("hosts", ()) if host["error"]]:
        raise DlioError(" ".join(f"On {host['name']}: {host['error']}" for host in lost))
    if failures := [run for run in document["runs"] if run["status"] == "failed"]:
        again = " To try again those that failed earlier, add -Pexp.rerun='\"onfail\"'."
        raise DlioError(
            f"{plural(len(failures), 'run')} failed. The first is {document['folder']}/runs/{failures[0]['id']}: "
            + failures[0]["message"]
            + again * bool(document["counts"]["existing_failed"])
        )


def _listing(experiments: Sequence[Experiment]) -> str:
    active = [one for one in experiments if one.status != "inactive"]
    lines = [
        one.title + f" > {one.log}" * bool(one.log) + f" ({one.status}: {one.message})" * bool(one.status)
        for one in active
    ]
    return "\n".join([*lines, f"{plural(len(experiments), 'experiment')}, of which {len(active):,} active."])


def _summary(document: dict[str, Any]) -> str:
    counts = document["counts"]
    rows = {name.title(): f"{number:,}" for name, number in counts.items() if name != "existing_failed"}
    rows["Existing"] += f", of which {counts['existing_failed']:,} failed" * bool(counts["existing_failed"])
    rows |= {f"Host {host['name']}": host["status"] for host in document.get("hosts", ())}
    rows |= {"Time": format_seconds(document["seconds"]), "Folder": document["folder"], "Table": document["table"]}
    return columns([(name, value) for name, value in rows.items() if value])
