"""`dlio plan`."""

from collections.abc import Sequence
from typing import Any

from dlio.cli.arguments import Parser, workload_from
from dlio.cli.checkpoints import plan_rows
from dlio.cli.layout import columns
from dlio.cli.terminal import Terminal
from dlio.planner import plan
from dlio.units import format_bytes, format_seconds, plural

_MOST_RANKS = 10**6


def main(words: Sequence[str], terminal: Terminal) -> None:
    parser = Parser("dlio plan", "Show the bytes, steps and memory of a run. Nothing is written.", terminal)
    parser.add_workload()
    parser.add_argument("--ranks", type=int, default=terminal.cluster.size, help="default: as launched")
    options = parser.parse_intermixed_args(words)
    if not 1 <= options.ranks <= _MOST_RANKS:
        parser.error(f"--ranks should be from 1 to {_MOST_RANKS}")
    workload = workload_from(options, terminal)
    with terminal.cluster.together():
        document = terminal.cluster.first(lambda: plan(workload, options.ranks))
    terminal.answer(document, _describe)


def _describe(planned: dict[str, Any]) -> str:
    keys, dataset, train, memory = planned["workload"], planned["dataset"], planned["train"], planned["memory"]
    reader, rate = keys["reader"], planned["io"]["bytes_per_second_needed"]
    parts = {"queue": "queue", "batch in use": "batch", "shuffle buffer": "shuffle", "samples kept": "kept"}
    parts["as its group's reader"] = "collective"
    held = (f"{name} {format_bytes(size)}" for name, part in parts.items() if (size := memory[f"{part}_bytes"]))
    rows = [
        (
            "Dataset",
            f"{plural(dataset['files'], keys['dataset']['format'] + ' file')}, {plural(dataset['samples'], 'sample')}, "
            f"{format_bytes(dataset['bytes'])}, in {keys['dataset']['data_folder']}",
        ),
        ("Access", f"{reader['access']}, {reader['file_access']}, on {plural(planned['ranks'], 'rank')}"),
        (
            "Steps",
            f"{plural(train['epochs'], 'epoch')} of {plural(train['steps_per_epoch'], 'step')} of "
            f"{plural(reader['batch_size'], 'sample')} on {plural(planned['accelerators'], 'accelerator')}; "
            f"{format_seconds(train['compute_seconds'])} of compute",
        ),
        (
            "Read",
            f"at least {format_bytes(planned['io']['bytes_read'])}"
            + (f", at {format_bytes(rate)}/s to keep the accelerators busy" if rate else ""),
        ),
        ("Memory a rank", f"about {format_bytes(memory['bytes_per_rank'])}: {', '.join(held)}"),
    ]
    return columns(rows + plan_rows(planned))
