"""A step in a worker beside a bare loop in the same environment. `dlio env create` makes those."""

import os
import pickle
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

import dlio
from dlio.compute import environments
from dlio.models import zoo

ROUNDS = 31
BATCH = 1  # the shortest step, beside which the worker's own cost is largest


@pytest.mark.parametrize("phase", ["training", "inference"])
@pytest.mark.parametrize("framework", ["pytorch", *environments.RECIPES])
def test_step_in_a_worker(benchmark, note, monkeypatch, framework, phase):
    """A round of the bare loop follows each epoch. Both have one thread, since an idle pool of threads spins."""
    if framework != "pytorch" and environments.state_of(framework) != "ready":
        pytest.skip(f"`dlio env create {framework}` has not run")
    python = sys.executable if framework == "pytorch" else str(environments.python_of(framework))
    steps = 3 if phase == "training" else 10  # With fewer, the start and the end of an epoch would weigh in.
    # Whether glibc returns a step's memory to the kernel depends on chance, and changes PyTorch's time by a seventh.
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", str(2**31))
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**25))
    Path("graph.pickle").write_bytes(pickle.dumps(zoo.graph_named("resnet18"), 4))
    variables = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GLOG_minloglevel": "2"}
    command = [python, "-I", Path(__file__).with_name("bare_loop.py"), framework, phase, str(BATCH)]
    keys = {"framework": framework, "model": {"name": "resnet18", "python": python, "threads": 1}}
    keys["reader"] = {"batch_size": BATCH, "data_loader": "synthetic"}
    keys["train"] = {"compute": "model", "phase": phase, "total_training_steps": steps, "epochs": ROUNDS}
    theirs = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables) as bare:

        def bare_round():
            print(steps, file=bare.stdin, flush=True)
            return float(bare.stdout.readline())

        bare_round()
        monkeypatch.setattr("dlio.formats.base.Index.end_epoch", lambda *_: theirs.append(bare_round()))
        result = benchmark.pedantic(lambda: dlio.run(dlio.load_workload(None, keys)).to_dict(), rounds=1)
    ours = [epoch["seconds"] - epoch["first_stall_seconds"] for epoch in result["train"]["epochs"]]
    ratio = statistics.median(one / other for one, other in zip(ours, theirs, strict=True))
    note(f"{statistics.median(ours) / steps * 1e3:12,.2f} ms {ratio:6.3f}x the time of a bare loop", ratio=ratio)
