"""A runtime's step in dlio's loop beside a bare loop, and asynchronous requests and int8 beside plain inference."""

import statistics
import time

import numpy as np
import pytest

import dlio
from dlio.compute import real
from tests.support import command

ROUNDS = 41
CASES = {"sensor_net": (64, 50), "resnet18": (1, 8)}  # the batch, and steps a round
RUNTIMES = ["onnxruntime", "openvino"]


def run(framework, name, batch, steps, epochs, **model):
    keys = {"framework": framework, "model": {"name": name} | model}
    keys["reader"] = {"batch_size": batch, "data_loader": "synthetic"}
    keys["train"] = {"compute": "model", "total_training_steps": steps, "epochs": epochs}
    return dlio.run(dlio.load_workload(None, keys)).to_dict()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("framework", RUNTIMES)
def test_runtime_step(benchmark, note, monkeypatch, framework, name):
    """A round of the bare loop follows each epoch, on the same session: another's idle threads would spin beside it."""
    (batch, steps) = CASES[name]
    opened = []
    theirs = []
    open_executor = real.open_executor
    monkeypatch.setattr(real, "open_executor", lambda setup: opened.append(open_executor(setup)) or opened[0])

    def bare_round(*_):
        (backend,) = opened
        inputs = np.random.default_rng(0).uniform(-1, 1, (batch, *backend.input_shape)).astype("f4")
        if framework == "onnxruntime":
            session = backend._session
            feed = {"input": inputs}
            start = time.perf_counter()
            for _ in range(steps):
                session.run(["output"], feed)
        else:
            request = backend._compiled[batch].request
            start = time.perf_counter()
            for _ in range(steps):
                request.infer(inputs, share_inputs=True, share_outputs=True)
        theirs.append(time.perf_counter() - start)

    monkeypatch.setattr("dlio.formats.base.Index.end_epoch", bare_round)
    result = benchmark.pedantic(run, (framework, name, batch, steps, ROUNDS), rounds=1)
    ours = [epoch["seconds"] - epoch["first_stall_seconds"] for epoch in result["train"]["epochs"]]
    ratio = statistics.median(one / other for one, other in zip(ours, theirs, strict=True))
    note(f"{statistics.median(ours) / steps * 1e3:12,.2f} ms {ratio:6.3f}x the time of a bare loop", ratio=ratio)


@pytest.mark.parametrize("framework", RUNTIMES)
def test_modes(benchmark, note, framework):
    """ONNX Runtime's requests share one pool of threads, so each of two on two cores is given only its own."""
    requests = {"requests": 2} | ({"threads": 1} if framework == "onnxruntime" else {})
    for precision in ("float32", "int8"):
        command("convert", "resnet18", "--precision", precision, "--output", f"{precision}.onnx")
    modes = [(precision, keys) for precision in ("float32", "int8") for keys in ({}, requests)]

    def rate(precision, keys):
        epochs = run(framework, f"{precision}.onnx", 1, 20, 3, precision=precision, **keys)["train"]["epochs"]
        return statistics.median(20 / epoch["seconds"] for epoch in epochs)

    rounds = []  # the modes take turns, since this machine's speed drifts
    benchmark.pedantic(lambda: rounds.append([rate(*mode) for mode in modes]), rounds=5)
    rates = np.array(rounds)
    for (precision, keys), value, ratio in zip(modes, *np.median([rates, rates / rates[:, :1]], axis=1), strict=True):
        mode = precision + ", async" * bool(keys)
        note(f"{value:12,.1f} samples/s {ratio:5.2f}x; {mode}", **{mode: float(value)})
