"""A real step in dlio's loop beside a bare loop, and its calibrated emulation beside the real thing."""

import statistics
import time

import numpy as np
import pytest

import dlio
from dlio.cluster import Cluster
from dlio.metrics.progress import SILENT
from dlio.models import in_keras, in_torch, zoo
from dlio.study.calibration import calibrate

ROUNDS = 21
CASES = {"sensor_net": (16, 20), "resnet18": (2, 2)}  # the batch, and steps a round in training


def bare_pytorch(graph, batch, phase):
    import torch

    network = in_torch.build(graph, 123).train(phase == "training")
    optimizer = torch.optim.SGD(network.parameters(), 0.001, momentum=0.9)
    inputs, labels = torch.rand(batch, *graph.input_shape) * 2 - 1, torch.randint(graph.output_shape[0], (batch,))

    def train():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(inputs), labels).backward()
        optimizer.step()

    return train if phase == "training" else torch.inference_mode()(lambda: network(inputs))


def bare_tensorflow(graph, batch, phase):
    import tensorflow as tf

    network, optimizer = in_keras.build(graph, 123), tf.keras.optimizers.SGD(0.001, momentum=0.9)
    inputs = tf.random.uniform((batch, *in_keras.native_shape(graph)), -1, 1)
    labels = tf.constant(np.arange(batch) % graph.output_shape[0])

    def train(inputs, labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(labels, network(inputs, training=True))
            )
        weights = network.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    step = tf.function(train if phase == "training" else lambda inputs, _: network(inputs, training=False))
    return lambda: step(inputs, labels)


@pytest.mark.parametrize("phase", ["training", "inference"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("framework", ["pytorch", "tensorflow"])
def test_step(benchmark, note, monkeypatch, framework, name, phase):
    """A round of the bare loop follows each epoch, since this machine's speed drifts from one run to the next."""
    batch, steps = CASES[name]
    steps *= 1 if phase == "training" else 5
    module = in_torch if framework == "pytorch" else in_keras
    network = module.build(zoo.graph_named(name), 123)
    monkeypatch.setattr(module, "build", lambda *_: network)  # where its weights lie in memory changes its speed
    bare = {"pytorch": bare_pytorch, "tensorflow": bare_tensorflow}[framework](zoo.graph_named(name), batch, phase)
    theirs = []
    bare(), bare()

    def bare_round(*_):
        start = time.perf_counter()
        for _ in range(steps):
            bare()
        theirs.append(time.perf_counter() - start)

    keys = {"framework": framework, "model.name": name, "reader": {"batch_size": batch, "data_loader": "synthetic"}}
    keys["train"] = {"compute": "model", "phase": phase, "total_training_steps": steps, "epochs": ROUNDS}
    monkeypatch.setattr("dlio.formats.base.Index.end_epoch", bare_round)
    result = benchmark.pedantic(lambda: dlio.run(dlio.load_workload(None, keys)).to_dict(), rounds=1)
    ours = [epoch["seconds"] - epoch["first_stall_seconds"] for epoch in result["train"]["epochs"]]
    ratio = statistics.median(one / other for one, other in zip(ours, theirs, strict=True))
    note(f"{statistics.median(ours) / steps * 1e3:12,.2f} ms {ratio:6.3f}x the time of a bare loop", ratio=ratio)


@pytest.mark.parametrize("framework", ["pytorch", "tensorflow"])
def test_calibration(benchmark, note, framework):
    """Many short rounds in one process, since this machine's speed drifts between calibrating and running."""
    keys = {"framework": framework, "model.name": "deep_mnist", "reader.batch_size": 32}
    keys["dataset"] = {"num_files_train": 4, "num_samples_per_file": 320, "record_length_bytes": 65536}
    dlio.generate(workload := dlio.load_workload(None, keys))
    fed = calibrate(workload, 40, Cluster(), SILENT, synthetic=False)["model"]["latency_seconds"]["mean"]
    pairs, keys["storage.bandwidth_limit"] = [], 0.7 * 32 * 65536 / fed

    def both():
        emulation = calibrate(dlio.load_workload(None, keys), 40, Cluster(), SILENT, synthetic=False)["workload"]
        runs = (dlio.load_workload(None, one) for one in (keys | {"train.compute": "model"}, emulation))
        pairs.append([dlio.run(run).to_dict()["train"]["au_percent"] for run in runs])

    benchmark.pedantic(both, rounds=13)
    real, emulated = map(statistics.median, zip(*pairs, strict=True))
    low, gap, high = statistics.quantiles(other - one for one, other in pairs)
    note(
        f"{real:12.1f}% AU real, {emulated:.1f}% emulated; {gap:+.1f} a round (quartiles {low:+.1f}, {high:+.1f})",
        gap=gap,
    )
