"""`dlio calibrate`."""

from collections.abc import Sequence
from typing import Any

from dlio.cli.arguments import Parser, count, workload_from
from dlio.cli.real_step import model_rows
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.cli.workload_writer import check_new, write_workload
from dlio.study.calibration import calibrate
from dlio.units import format_seconds, plural


def main(words: Sequence[str], terminal: Terminal) -> None:
    parser = Parser("dlio calibrate", "Time a real step, and write a workload that emulates it.", terminal)
    parser.add_workload()
    parser.add_argument("-o", "--output", metavar="FILE", default="calibrated.yaml", help="a new file (%(default)s)")
    parser.add_argument("--steps", type=count, default=100, help="how many to time (%(default)s)")
    parser.add_argument("--synthetic", action="store_true", help="leave the dataset alone, even if it is here")
    options = parser.parse_intermixed_args(words)
    cluster = terminal.cluster
    workload = workload_from(options, terminal)
    with cluster.together():
        cluster.first(lambda: check_new(options.output))
    found = calibrate(workload, options.steps, cluster, terminal, synthetic=options.synthetic)
    with cluster.together():
        heading = f"Emulates {model_rows(found)[0][1]}, with {plural(cluster.size, 'rank')}."
        cluster.first(lambda: write_workload(options.output, heading, found["workload"]))
    terminal.answer(found | {"output": options.output}, _describe)


def _describe(found: dict[str, Any]) -> str:
    mean, stdev = (format_seconds(found["model"]["latency_seconds"][name]) for name in ("mean", "stdev"))
    source = "the dataset" if found["input"] == "files" else "synthetic input"
    step = f"mean {mean}, standard deviation {stdev}, in {plural(found['steps'], 'step')} on {source}"
    wrote = f"{found['output']}. `dlio run {found['output']}` needs neither the framework nor the device."
    return columns([*model_rows(found)[:2], ("Step", step), ("Wrote", wrote)])
