"""The public functions that join the core to the translators of `dlio.compat`. Each imports only what it needs."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from dlio.importing import collector_paused
from dlio.workload import Workload, loading

if TYPE_CHECKING:
    from dlio.library.result import Result


def load_workload(source: str | os.PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None) -> Workload:
    """Load a preset by name, a YAML file by path, or the defaults for None, and apply `overrides`.

    Overrides map dotted keys to values, as in `{"reader.batch_size": 8}`; nested mappings work too.
    """
    with collector_paused():
        from dlio.compat.dlio_benchmark.workloads import DIALECT

        return loading.load_workload(source, overrides, DIALECT)


def run(workload: Workload) -> "Result":
    """Run the workload, write `result.json` to its `output.folder`, and return the result. Every rank calls this."""
    with collector_paused():
        from dlio.compat.dlio_benchmark.result_summary import companions
        from dlio.library.running import run_workload

    return run_workload(workload, companions)


def sweep(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    output: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Run or resume a sweep, from a file or from a mapping of its sections. Return what `dlio sweep --json` prints.

    A run that fails is counted, and raises nothing.
    """
    from dlio.compat.sweeps import SWEEP_TRANSLATORS
    from dlio.study.sweep.config import SweepOptions, load_sweep
    from dlio.study.sweep.running import SweepRunner

    loaded, warnings = load_sweep(config, SWEEP_TRANSLATORS, SweepOptions(output=output))
    runner = SweepRunner(loaded, SWEEP_TRANSLATORS, warnings)
    if dry_run:
        return asdict(runner.dry_run())
    runner.execute()
    return asdict(runner.result())
