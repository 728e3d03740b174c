"""The options of `dlio sweep` that take it to other hosts."""

import argparse
import shlex
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from dlio.cli.arguments import Parser
from dlio.study.launch.package import EXTRAS
from dlio.study.multi_host import Deployment, MultiHostSweep


def add_host_options(parser: Parser) -> None:
    add = parser.add_argument_group("other hosts, each of which runs the whole sweep").add_argument
    add("--hosts", metavar="LIST", help="[USER@]HOST[:PORT],... or a file of them, or DLI's Computers XML")
    add("--ssh", type=shlex.split, default=["ssh"], metavar="COMMAND", help="the client, with your options (ssh)")
    add("--host-python", default="python3", metavar="PATH", help="3.11 or later, to install dlio for (%(default)s)")
    add("--host-folder", default="~/dlio-hosts", metavar="DIR", help="where to install and work (%(default)s)")
    add("--extra", action="append", default=[], choices=EXTRAS, help="to install with dlio; may be repeated")
    add("--send", action="append", default=[], type=Path, metavar="PATH", help="to copy there, such as a model")
    add("--image", type=Path, metavar="FILE", help="a .sif, or what `docker save` wrote, to deploy and run in")


def multi_host_sweep_from(
    parser: Parser, options: argparse.Namespace, config: str | None, changes: Mapping[str, Any]
) -> MultiHostSweep | None:
    chosen = {field.name: getattr(options, field.name) for field in fields(Deployment)}
    if options.hosts is not None:
        return MultiHostSweep(config, changes, Deployment(**chosen))
    if idle := [name for name, value in chosen.items() if value != parser.get_default(name)]:
        parser.error(f"--{idle[0].replace('_', '-')} needs --hosts")
    return None
