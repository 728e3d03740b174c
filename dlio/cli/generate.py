"""`dlio generate`."""

from collections.abc import Sequence

from dlio.cli.arguments import Parser, workload_from
from dlio.cli.terminal import Terminal
from dlio.runner import generate


def main(words: Sequence[str], terminal: Terminal) -> None:
    parser = Parser("dlio generate", "Generate a dataset and keep it, or reuse a whole one that matches.", terminal)
    parser.add_workload()
    workload = workload_from(parser.parse_intermixed_args(words), terminal)
    made, warnings = generate(workload, terminal.cluster, terminal, terminal.explain)
    document = {"schema": 1, "status": "ok", "error": None, "generate": made, "warnings": warnings}
    terminal.answer(document, lambda _: "")  # the log has said what was made
