"""`dlio_benchmark`: the command line of today's DLIO, which is Hydra's."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dlio.cli import flags2020
from dlio.cli.arguments import Parser, load, split_overrides
from dlio.cli.run import run
from dlio.cli.terminal import Terminal
from dlio.compat.dlio_benchmark import hydra, run_folder
from dlio.compat.dlio_benchmark.workloads import DIALECT, MLPSTORAGE_DIALECT
from dlio.errors import DlioError

_DESCRIPTION = """Runs a workload, spelt as DLIO's command line spells it:

  dlio_benchmark workload=unet3d_h100 ++workload.workflow.generate_data=True hydra.run.dir=out

`dlio workloads` lists the presets. The flags of DLIO's 2020 release work too: see `dlio --help`."""


def before_mpi(words: Sequence[str]) -> None:
    """Mark the run for mlpstorage, in case MPI does not start. `main` does so again, and reports what goes wrong."""
    with suppress(DlioError):
        line = hydra.HydraLine([word for word in words if word.lstrip("+").startswith("hydra.")])
        if line.is_mlpstorage:
            run_folder.mark_unfinished(Path(line.folder or ""))


def main(words: Sequence[str], terminal: Terminal) -> None:
    hydra.refuse_multirun(words)
    if flags := hydra.as_2020_line(words):
        flags2020.main(flags, terminal, "")
        return
    parser = Parser("dlio_benchmark", _DESCRIPTION, terminal)
    hydra.add_hydra_arguments(parser)
    options = parser.parse_intermixed_args(words)
    cluster = terminal.cluster
    line = hydra.HydraLine(options.words)
    if line.is_mlpstorage:
        cluster.first(lambda: run_folder.mark_unfinished(Path(line.folder or "")))
        line.warnings += run_folder.warnings_under_mlpstorage()
    with cluster.together():
        source, overrides = cluster.first(
            lambda: hydra.with_output_folder(line, split_overrides(line.keys), options.config_dir, cluster.size)
        )
    workload = load(source, overrides, options, terminal, MLPSTORAGE_DIALECT if line.is_mlpstorage else DIALECT)
    if not line.subdir:
        run(workload, terminal, line.warnings)
        return
    result = run(workload, terminal, line.warnings, run_folder.companions)
    if cluster.rank == 0:
        run_folder.write_configuration(Path(workload.output.folder, line.subdir), result, options.words)
        if line.is_mlpstorage:
            run_folder.mark_finished(Path(line.folder or ""))
