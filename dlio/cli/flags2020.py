"""`dlio FLAG VALUE ...`: a run from the flags of DLIO's 2020 release."""

import argparse
from collections.abc import Sequence

from dlio.cli.arguments import Parser, load, split_overrides
from dlio.cli.run import run
from dlio.cli.terminal import Terminal
from dlio.compat.dlio_benchmark.flags2020 import add_flags, translate_flags


def main(words: Sequence[str], terminal: Terminal, overview: str) -> None:
    parser = Parser("dlio", overview, terminal, keys=False)
    parser.usage = "dlio COMMAND [WORKLOAD] [KEY=VALUE ...]\n       dlio FLAG VALUE ... [KEY=VALUE ...]"
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    add_flags(parser)
    options = parser.parse_intermixed_args(words)
    keys, warnings = terminal.cluster.first(lambda: translate_flags(options, split_overrides(options.words)))
    run(load(None, keys, options, terminal), terminal, warnings)
