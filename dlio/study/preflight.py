"""Checks a sweep on this machine before it goes into a box or to another host."""

from collections.abc import Sequence

from dlio.errors import UnknownKeyError, UsageError
from dlio.study.sweep.config import Sweep
from dlio.study.sweep.experiment import Experiment
from dlio.study.sweep.planning import plan
from dlio.study.sweep.translators import SweepTranslators
from dlio.workload.keys.dataset import traits_of
from dlio.workload.keys.real_model import has_worker

_FORMAT_PACKAGES = {"parquet": "pyarrow", "arrow": "pyarrow", "zarr": "numcodecs"}
_RUNTIMES = {"pytorch": "torch", "tensorflow": "tensorflow", "onnxruntime": "onnx", "openvino": "openvino"}
_RUNTIMES |= {"tensorrt": "tensorrt"}


def preflight(sweep: Sweep, translators: SweepTranslators) -> tuple[list[Experiment], list[str]]:
    """Return the experiments that would run, and warnings.

    A mistyped key is refused. Any other fault is a warning, since the file or variable may exist where the sweep runs.
    """
    try:
        return [experiment for experiment in plan(sweep, translators).experiments if not experiment.status], []
    except UnknownKeyError:
        raise
    except UsageError as error:
        return [], [f"With this machine's files and variables, the sweep would be refused: {error}"]


def missing_extras(runs: Sequence[Experiment], chosen: Sequence[str]) -> dict[str, str]:
    """Return the extras that the runs need and that are not chosen, each with what it brings."""
    needed = {}
    for experiment in runs:
        if experiment.launch.ranks > 1 and "openmpi" not in chosen:
            needed["mpich"] = "MPI"
        if extra := traits_of(experiment.workload.dataset.format).extra:
            needed[extra] = _FORMAT_PACKAGES[extra]
        workload = experiment.workload
        if workload.train.compute == "model" and workload.framework and not has_worker(workload):
            needed[_RUNTIMES[workload.framework]] = workload.framework
    return {name: what for name, what in needed.items() if name not in chosen}
