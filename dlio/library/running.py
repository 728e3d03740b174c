"""Generate and run, from Python."""

from dlio import runner
from dlio.cluster import connect
from dlio.errors import UsageError
from dlio.library.result import Result
from dlio.meters.progress import SILENT, log
from dlio.results.output import Companions
from dlio.workload import Workload


def checked(workload: object) -> Workload:
    if not isinstance(workload, Workload):
        raise UsageError(f"expected a workload, not {type(workload).__name__}. Make one with dlio.load_workload.")
    return workload


def generate(workload: Workload) -> None:
    """Generate the workload's dataset and keep it, or reuse a whole one that matches. Every rank calls this."""
    for warning in runner.generate(checked(workload), connect(), SILENT).warnings:
        log.warning("%s", warning)


def run_workload(workload: Workload, companions: Companions) -> Result:
    """Do what `dlio.run` does, and write the `companions` beside the result."""
    return Result(runner.Runner(checked(workload), connect(), SILENT, companions=companions).execute())
