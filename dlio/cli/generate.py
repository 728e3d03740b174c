"""`dlio generate`."""

from collections.abc import Sequence

from dlio.cli.arguments import Parser, workload_from
from dlio.cli.terminal import Terminal
from dlio.results.models.run import GenerateResult
from dlio.runner import generate


def main(words: Sequence[str], terminal: Terminal) -> None:
    parser = Parser("dlio generate", "Generate a dataset or a model, or reuse a whole one that matches.", terminal)
    parser.add_workload()
    workload = workload_from(parser.parse_intermixed_args(words), terminal)
    result = generate(workload, terminal.cluster, terminal, terminal.explain)
    terminal.answer(result, _describe)


def _describe(result: GenerateResult) -> str:
    """The log has said what was made."""
    return f"The trace is {result.profile.trace}, for ui.perfetto.dev." if result.profile else ""
