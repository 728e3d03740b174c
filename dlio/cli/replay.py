"""`dlio replay`."""

import os
from collections.abc import Sequence

from dlio.cli.arguments import Parser, load, split_overrides
from dlio.cli.run import run
from dlio.cli.terminal import Terminal
from dlio.workload import Parameters

_DESCRIPTION = """Make files of the sizes that a job's trace records, and repeat its calls on them, thread by thread.

  dlio replay job.trace --folder /mnt/trial
  dlio replay job.trace --folder /mnt/trial --speed 2 output.folder=twice

It is `dlio run workflow.replay=true replay.trace=TRACE replay.folder=DIR`, whose keys `dlio run --help` lists."""


def main(words: Sequence[str], terminal: Terminal) -> None:
    parser = Parser("dlio replay", _DESCRIPTION, terminal, keys=False)
    add = parser.add_argument
    add("words", nargs="+", metavar="TRACE", help="the trace's files, or their folder; then any KEY=VALUE")
    add("--folder", required=True, metavar="DIR", help="on the storage to test; the files go in a new folder inside it")
    add("--speed", metavar="X", help="divide the think time between calls by this (default: 1); 0 leaves it out")
    add("--keep-files", action="store_true", help="leave the files there at the end")
    options = parser.parse_intermixed_args(words)
    traces = [word for word in options.words if "=" not in word or os.path.exists(word)]
    if not traces:
        parser.error("name a trace")
    keys: Parameters = {"workflow.replay": True, "replay.trace": traces if traces[1:] else traces[0]}
    keys |= {"replay.folder": options.folder, "replay.speed": options.speed, "replay.keep_files": options.keep_files}
    overrides = split_overrides([word for word in options.words if word not in traces])
    run(load(None, keys | overrides, options, terminal), terminal)
