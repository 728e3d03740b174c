"""`dlio workloads`."""

from collections.abc import Sequence

from dlio.cli.arguments import Parser
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.documents import Model, means
from dlio.workload import preset_names, preset_summary


class _Preset(Model):
    """A workload that comes with dlio."""

    name: str = means("For `dlio run`.")
    summary: str = means("What it stands for.")


class _Presets(Model):
    """What `dlio workloads --json` prints."""

    schema: int = means("The version of this format.", default=1)
    workloads: list[_Preset] = means("Each preset.")


def main(words: Sequence[str], terminal: Terminal) -> None:
    parser = Parser("dlio workloads", "List the presets. `dlio plan NAME` shows one's size.", terminal, keys=False)
    parser.parse_args(words)
    presets = [_Preset(name=name, summary=preset_summary(name)) for name in preset_names()]
    terminal.answer(_Presets(workloads=presets), _describe)


def _describe(presets: _Presets) -> str:
    return columns([(preset.name, preset.summary) for preset in presets.workloads])
