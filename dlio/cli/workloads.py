"""`dlio workloads`."""

from collections.abc import Sequence

from dlio.cli.arguments import Parser
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.workload import preset_names, preset_summary


def main(words: Sequence[str], terminal: Terminal) -> None:
    Parser("dlio workloads", "List the presets. `dlio plan NAME` shows one's size.", terminal, keys=False).parse_args(
        words
    )
    rows = [(name, preset_summary(name)) for name in preset_names()]
    document = {"schema": 1, "workloads": [{"name": name, "summary": summary} for name, summary in rows]}
    terminal.answer(document, lambda _: columns(rows))
