"""`dlio run`."""

import gc
from collections.abc import Sequence

from dlio.cli.arguments import Parser, workload_from
from dlio.cli.run_summary import summary
from dlio.cli.terminal import Terminal
from dlio.compat.dlio_benchmark.result_summary import companions
from dlio.results.models.run import RunResult
from dlio.results.output import Companions
from dlio.runner import Runner
from dlio.workload import Workload


def main(words: Sequence[str], terminal: Terminal) -> None:
    parser = Parser("dlio run", "Generate a dataset if asked, run the training loop and report.", terminal)
    parser.add_workload()
    run(workload_from(parser.parse_intermixed_args(words), terminal), terminal)


def run(
    workload: Workload, terminal: Terminal, warnings: Sequence[str] = (), beside: Companions = companions
) -> RunResult:
    """Do a run, print its outcome, and write what `beside` gives next to its result."""
    gc.freeze()  # A full collection through all that was imported would stop the steps for 30 ms.
    runner = Runner(workload, terminal.cluster, terminal, warnings, beside)

    def answer() -> None:
        if runner.result:
            terminal.answer(runner.result, lambda result: summary(result, runner.workload, runner.written))

    terminal.execute(runner.execute, answer)
    assert runner.result
    return runner.result
