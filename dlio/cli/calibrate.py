"""`dlio calibrate`."""

from collections.abc import Sequence

from dlio.cli.arguments import Parser, count, workload_from
from dlio.cli.run_summary import model_rows
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.cli.workload_writer import check_new, write_workload
from dlio.study.calibration import Calibration, calibrate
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
    calibration = calibrate(workload, options.steps, cluster, terminal, synthetic=options.synthetic)
    heading = f"Emulates {dict(model_rows(calibration.model))['Model']}, with {plural(cluster.size, 'rank')}."
    with cluster.together():
        cluster.first(lambda: write_workload(options.output, heading, calibration.workload))
    calibration.output = options.output
    terminal.answer(calibration, _describe)


def _describe(calibration: Calibration) -> str:
    latency = calibration.model.latency_seconds
    assert latency
    rows = [(name, text) for name, text in model_rows(calibration.model) if name != "Loss"]
    times = f"mean {format_seconds(latency.mean)}, standard deviation {format_seconds(latency.stdev)}"
    source = "the dataset" if calibration.input == "files" else "synthetic input"
    path = calibration.output
    rows.append(("Step", f"{times}, in {plural(calibration.steps, 'step')} on {source}"))
    rows.append(("Wrote", f"{path}. `dlio run {path}` needs neither the framework nor the device."))
    return columns(rows)
