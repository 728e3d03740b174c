"""Chooses a worker's Python, and the variables that it starts with."""

import os
from typing import NamedTuple

from dlio.compute import environments
from dlio.compute.options import ExecutorOptions
from dlio.importing import ONE_BLAS_THREAD
from dlio.workload.keys.real_model import WORKER_FRAMEWORKS

# These frameworks take their threads from whichever of these libraries they were built with.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Interpreter(NamedTuple):
    """How to start a worker."""

    python: str
    environment: dict[str, str]
    remedy: str  # for a worker that cannot start


def _variables(options: ExecutorOptions) -> dict[str, str]:
    variables = {"TF_CPP_MIN_LOG_LEVEL": "2"} | dict(os.environ)
    if options.framework not in WORKER_FRAMEWORKS:
        return variables
    variables.setdefault("GLOG_minloglevel", "1")  # Caffe would print each layer
    if variables.get("OPENBLAS_NUM_THREADS") == ONE_BLAS_THREAD:
        del variables["OPENBLAS_NUM_THREADS"]
    if options.keys.threads:
        variables |= dict.fromkeys(_THREAD_VARIABLES, str(options.threads))
    elif options.threads:  # the rank's share of the cores, which a user's variable may lower
        for name in _THREAD_VARIABLES:
            stated = variables.get(name, "")
            if not (stated.isdecimal() and 0 < int(stated) < options.threads):
                variables[name] = str(options.threads)
    if not options.keys.tensor_cores:
        variables["NVIDIA_TF32_OVERRIDE"] = "0"
    return variables


def interpreter_for(options: ExecutorOptions) -> Interpreter:
    """Return `model.python`, or else the framework's own environment."""
    framework = options.framework
    variables = _variables(options)
    if options.keys.python:
        python = os.path.expanduser(options.keys.python)
        if os.path.isdir(python):
            python = os.path.join(python, "bin", "python")
        remedy = f"model.python should be Python 3.6 or later, with NumPy and {framework}."
        return Interpreter(python, variables, remedy)
    remedy = f"To make its environment again, run `dlio env remove {framework}` and `dlio env create {framework}`."
    return Interpreter(str(environments.python_of(framework)), environments.isolated(variables), remedy)
