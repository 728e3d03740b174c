"""A real step in dlio's loop beside a bare loop, and its calibrated emulation beside the real thing."""

import shutil
import statistics
import time
from contextlib import nullcontext

import numpy as np
import pytest

import dlio
from dlio.cluster import Cluster
from dlio.meters.progress import SILENT
from dlio.models import in_keras, in_torch, zoo
from dlio.study.calibration import calibrate

ROUNDS = 41
on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no GPU")]
GPU = {"model.device": "cuda", "model.precision": "bfloat16"}


def bare_pytorch(graph, batch, phase, device="cpu", precision="float32"):
    """Like any loop that logs its loss, it waits for the device after each step."""
    import torch

    trains = phase == "training"
    dtype = getattr(torch, precision)
    network = in_torch.build(graph, 123).train(trains).to(device)
    optimizer = torch.optim.SGD(network.parameters(), 0.001, momentum=0.9)
    inputs = torch.rand(batch, *graph.input_shape, device=device, dtype=torch.float32 if trains else dtype) * 2 - 1
    labels = torch.randint(graph.output_shape[0], (batch,), device=device)
    casting = torch.autocast(device, dtype) if precision != "float32" else nullcontext()

    def train():
        optimizer.zero_grad()
        with casting:
            loss = torch.nn.functional.cross_entropy(network(inputs), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    @torch.inference_mode()
    def infer():
        network(inputs)
        if device != "cpu":
            torch.cuda.synchronize()

    return train if trains else infer


def bare_tensorflow(graph, batch, phase):
    import tensorflow as tf

    network = in_keras.build(graph, 123)
    optimizer = tf.keras.optimizers.SGD(0.001, momentum=0.9)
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
@pytest.mark.parametrize(
    ("framework", "name", "batch", "steps", "means"),  # steps a round, in training
    [
        *((framework, "sensor_net", 16, 20, {}) for framework in ("pytorch", "tensorflow")),
        *((framework, "resnet18", 2, 1, {}) for framework in ("pytorch", "tensorflow")),
        pytest.param("pytorch", "resnet18", 16, 10, GPU, marks=on_gpu),
        pytest.param("pytorch", "resnet50", 256, 1, GPU, marks=on_gpu),
    ],
    ids=lambda value: value.get("model.device", "cpu") if isinstance(value, dict) else None,
)
def test_step(benchmark, note, monkeypatch, framework, name, batch, steps, means, phase):
    """A round of the bare loop follows each epoch, since a machine's speed drifts from one run to the next."""
    steps *= 1 if phase == "training" else 5
    if framework == "pytorch":
        module = in_torch
        make = bare_pytorch
    else:
        module = in_keras
        make = bare_tensorflow
    network = module.build(zoo.graph_named(name), 123)
    monkeypatch.setattr(module, "build", lambda *_: network)  # where its weights lie in memory changes its speed
    bare = make(zoo.graph_named(name), batch, phase, *means.values())
    theirs = []

    def bare_round(*_):
        for _ in range(0 if theirs else 2):
            bare()
        start = time.perf_counter()
        for _ in range(steps):
            bare()
        theirs.append(time.perf_counter() - start)

    keys = {"framework": framework, "model.name": name, "reader": {"batch_size": batch, "data_loader": "synthetic"}}
    keys["train"] = {"compute": "model", "phase": phase, "total_training_steps": steps, "epochs": ROUNDS}
    monkeypatch.setattr("dlio.formats.base.Index.end_epoch", bare_round)
    result = benchmark.pedantic(lambda: dlio.run(dlio.load_workload(None, keys | means)).to_dict(), rounds=1)
    ours = [epoch["seconds"] - epoch["first_stall_seconds"] for epoch in result["train"]["epochs"]]
    ratio = statistics.median(one / other for one, other in zip(ours, theirs, strict=True))
    note(f"{statistics.median(ours) / steps * 1e3:12,.2f} ms {ratio:6.3f}x the time of a bare loop", ratio=ratio)


@pytest.mark.parametrize(
    ("framework", "name", "batch", "means", "rounds"),
    [
        ("pytorch", "deep_mnist", 32, {}, 13),
        ("tensorflow", "deep_mnist", 32, {}, 13),
        pytest.param("pytorch", "resnet50", 128, GPU, 3, marks=on_gpu),
    ],
    ids=["pytorch", "tensorflow", "pytorch-cuda"],
)
def test_calibration(benchmark, note, framework, name, batch, means, rounds):
    """Short rounds in one process, since a machine's speed drifts between calibrating and running.

    A CPU's step is slower after a wait for data, so it is timed on the slowed storage. A GPU's is timed with no files.
    """
    keys = {"framework": framework, "model.name": name, "reader.batch_size": batch} | means
    keys["dataset"] = {"num_files_train": 4, "num_samples_per_file": 10 * batch, "record_length_bytes": 65536}
    dlio.generate(dlio.load_workload(None, keys))

    def calibrated():
        """Return the emulation, and slow the storage to 0.7 of what the step needs now."""
        found = calibrate(dlio.load_workload(None, keys), 40, Cluster(), SILENT, synthetic=bool(means))
        limit = 0.7 * batch * 65536 / found.model.latency_seconds.mean
        keys["storage.bandwidth_limit"] = limit
        return found.workload | {"storage": {"bandwidth_limit": limit}}

    def both():
        emulation = calibrated()
        runs = (dlio.load_workload(None, one) for one in (keys | {"train.compute": "model"}, emulation))
        pairs.append([dlio.run(run).to_dict()["train"]["au_percent"] for run in runs])

    pairs = []
    benchmark.pedantic(both, warmup_rounds=1, rounds=rounds)
    del pairs[0]  # its step was timed on storage that kept up
    real, emulated = map(statistics.median, zip(*pairs, strict=True))
    low, gap, high = statistics.quantiles(other - one for one, other in pairs)
    note(
        f"{real:12.1f}% AU real, {emulated:.1f}% emulated; {gap:+.1f} a round (quartiles {low:+.1f}, {high:+.1f})",
        gap=gap,
    )


@pytest.mark.parametrize("phase", [pytest.param(phase, marks=on_gpu) for phase in ("training", "inference")])
def test_copies_overlap_the_step(benchmark, note, phase):
    """MLPerf's resnet50 from the page cache. Its 11,259 samples end in a short batch."""
    keys = {"train": {"compute": "model", "phase": phase, "epochs": 1}, "dataset.num_files_train": 9} | GPU
    keys |= {"framework": "pytorch", "reader": {"cache": "keep", "drop_last": False}}
    dlio.generate(dlio.load_workload("resnet50_h100", keys))

    def rate(more):
        return dlio.run(dlio.load_workload("resnet50_h100", keys | more)).to_dict()["train"]["samples_per_second"]

    fed = benchmark.pedantic(lambda: rate({}), rounds=1)
    synthetic = rate({"reader.data_loader": "synthetic"})
    in_turn = rate({"train.overlap": False})
    note(f"{fed:12,.0f} samples/s {fed / synthetic:5.2f}x synthetic input, {fed / in_turn:.2f}x no overlap", rate=fed)
