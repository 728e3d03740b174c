"""What can be told here of a sweep that will run in a box or on another host."""

from collections.abc import Sequence

from dlio.errors import UnknownKeyError, UsageError
from dlio.study.sweep.config import Sweep
from dlio.study.sweep.planning import Experiment, plan

_RUNTIMES = {"pytorch": "torch", "tensorflow": "tensorflow", "onnxruntime": "onnx", "openvino": "openvino"}


def foresee(sweep: Sweep) -> tuple[list[Experiment], list[str]]:
    """Return the experiments that would run, and warnings.

    A mistyped key is refused. Any other fault may come from a file or a variable that exists only there.
    """
    try:
        return [one for one in plan(sweep).experiments if not one.status], []
    except UnknownKeyError:
        raise
    except UsageError as error:
        return [], [f"With this machine's files and variables, the sweep would be refused: {error}"]


def missing_extras(runs: Sequence[Experiment], chosen: Sequence[str]) -> dict[str, str]:
    """Return the extras that the runs need and that are not chosen, each with what it brings."""
    needed = {}
    for one in runs:
        if one.launch.ranks > 1 and "openmpi" not in chosen:
            needed["mpich"] = "MPI"
        if one.workload.dataset.format == "parquet":
            needed["parquet"] = "pyarrow"
        if one.workload.train.compute == "model" and one.workload.framework:
            needed[_RUNTIMES[one.workload.framework]] = one.workload.framework
    return {name: what for name, what in needed.items() if name not in chosen}
