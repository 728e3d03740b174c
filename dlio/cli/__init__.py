"""The `dlio` command: one module for each subcommand, and one for the flags of 2020."""

import difflib
import importlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType

import dlio
from dlio.errors import DlioError, UsageError

_COMMANDS = {
    "run": "generate a dataset if asked, run the training loop and report",
    "generate": "generate a dataset and keep it",
    "plan": "show the bytes, steps and memory of a run, and touch nothing",
    "workloads": "list the presets",
}
_INTERRUPTED = 130


def _overview() -> str:
    commands = "".join(f"  {name:11}{summary}\n" for name, summary in _COMMANDS.items())
    return (
        "Emulates the I/O of deep-learning training, alone or under mpiexec. Try `dlio run demo`.\n\n"
        f"commands (each has its own --help):\n{commands}\n"
        "With no command, dlio takes the flags of DLIO's 2020 release, below, and KEY=VALUE."
    )


def _interrupt(_signal: int, _frame: FrameType | None) -> None:
    # A second signal ends the process at once. Under a launcher, which may pass one signal on twice, it does not.
    again = signal.SIG_DFL if sys.modules.get("mpi4py.MPI") is None else signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, again)
    raise KeyboardInterrupt


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return the exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words == ["--version"]:
        print(f"dlio {dlio.__version__}")
        return 0
    # No BLAS is used, and a pool of spinning threads for each rank would only take cores from the readers.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    terminal = None
    try:
        from dlio.cli.terminal import Terminal
        from dlio.cluster import connect

        terminal = Terminal(connect(), as_json="--json" in words)
        if not words or words[0].startswith("-"):
            importlib.import_module("dlio.cli.flags2020").main(words or ["--help"], terminal, _overview())
        elif words[0] in _COMMANDS:
            importlib.import_module(f"dlio.cli.{words[0]}").main(words[1:], terminal)
        else:
            nearest = difflib.get_close_matches(words[0], _COMMANDS, 1)
            hint = f"The nearest is {nearest[0]}." if nearest else f"The commands are {', '.join(_COMMANDS)}."
            raise UsageError(f"unknown command {words[0]}. {hint}")
        sys.stdout.flush()
    except BrokenPipeError:  # as in `dlio workloads | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (DlioError, KeyboardInterrupt) as error:
        known = error if isinstance(error, DlioError) else None
        if terminal is None or terminal.speaks:
            if "--json" in words and not (terminal and terminal.answered):
                status = "failed" if known else "interrupted"
                print(json.dumps({"schema": 1, "status": status, "error": str(known or status)}), flush=True)
            print(f"dlio: error: {known}" if known else "dlio: interrupted", file=sys.stderr, flush=True)
        return known.exit_status if known else _INTERRUPTED
    return 0
