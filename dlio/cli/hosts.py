"""The options of `dlio sweep` that take it to other hosts."""

import argparse
import shlex
from dataclasses import fields
from pathlib import Path

from dlio.cli.arguments import Parser
from dlio.study.launch.package import EXTRAS
from dlio.study.remote_sweep import Deployment


def add_host_options(parser: Parser) -> None:
    add = parser.add_argument_group("other hosts, each of which runs the whole sweep").add_argument
    add("--hosts", metavar="LIST", help="[USER@]HOST[:PORT],... or a file of them, or DLI's Computers XML")
    add("--ssh", type=shlex.split, default=["ssh"], metavar="COMMAND", help="the client, with your options (ssh)")
    add("--host-python", default="python3", metavar="PATH", help="3.11 or later, to install dlio for (%(default)s)")
    add("--host-folder", default="~/dlio-hosts", metavar="DIR", help="where to install and work (%(default)s)")
    add("--extra", action="append", default=[], choices=EXTRAS, help="to install with dlio; may be repeated")
    add("--send", action="append", default=[], type=Path, metavar="PATH", help="to copy there, such as a model")
    add("--image", type=Path, metavar="FILE", help="a .sif, or what `docker save` wrote, to deploy and run in")


def deployment_from(parser: Parser, options: argparse.Namespace) -> Deployment | None:
    """Return None for a sweep on this host."""
    chosen = {field.name: getattr(options, field.name) for field in fields(Deployment)}
    if options.hosts is not None:
        return Deployment(**chosen)
    if unused := [name for name, value in chosen.items() if value != parser.get_default(name)]:
        parser.error(f"--{unused[0].replace('_', '-')} needs --hosts")
    return None
