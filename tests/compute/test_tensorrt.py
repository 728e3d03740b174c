"""TensorRT by its own API. Without a GPU, dlio's part is tested against stand-ins for the two libraries."""

import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import dlio
from dlio.errors import DlioError, UsageError
from dlio.extras import need
from dlio.models import onnx_graphs
from dlio.resources import cache_folder
from tests.compute import fake_tensorrt, graphs
from tests.support import answer, generate, this_process

SYNTHETIC = {"reader.data_loader": "synthetic", "train.total_training_steps": 6}
_OURS = ("dlio.compute.tensor_rt", "dlio.compute.tensor_rt_engines")


@pytest.fixture
def trt(monkeypatch):
    fake = fake_tensorrt.TensorRt(fake_tensorrt.Cuda())
    monkeypatch.setitem(sys.modules, "tensorrt", fake)
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", fake.cuda)
    graphs.linear()
    for name in _OURS:
        sys.modules.pop(name, None)
    yield fake
    for name in _OURS:
        sys.modules.pop(name, None)
    assert not fake.cuda.on_device | fake.cuda.pinned | fake.cuda.streams


def run(name="linear.onnx", **keys):
    usual = {"train.compute": "model", "framework": "tensorrt", "model.name": name, "reader.batch_size": 4}
    return dlio.run(dlio.load_workload(None, usual | keys)).to_dict()


@pytest.mark.parametrize("requests", [None, 3])
def test_each_sample_reaches_the_engine_from_pinned_memory_in_buffers_that_are_used_again(trt, requests):
    (path,) = generate("npy", files=1, samples=202, size=48)
    seen = []
    allocations = []

    def note(inputs):
        seen.extend(inputs.reshape(4, 48).copy())
        allocations.append(trt.cuda.allocations)

    trt.on_input = note
    result = run(**{"model.requests": requests, "model.device": "cuda:1", "train.warmup_steps": 0})
    assert {row.tobytes() for row in seen} == {row.tobytes() for row in np.load(path)}
    assert (result["model"]["device_name"], result["train"]["samples"]) == ("Fake 1", 202)
    assert {gpu for _, gpu in trt.launches} == {1}
    assert trt.cuda.copied_from_pinned == {True}
    assert allocations[0] == trt.cuda.allocations < 20
    assert [engine.shape for engine in trt.built] == [(4, 3, 4, 4)]


def test_bytes_become_the_same_floats_in_an_engine_of_ours_and_for_a_users(trt):
    (path,) = generate("npy", files=1, samples=4, size=48)
    data = np.load(path).reshape(4, 3, 4, 4).view(np.uint8)
    floats = (data.astype("f4") - 128) / 128
    run()
    ours = need("onnxruntime", "this test").InferenceSession(trt.built[0].model.SerializeToString())
    plain = need("onnxruntime", "this test").InferenceSession("linear.onnx")
    (expected,) = plain.run(None, {plain.get_inputs()[0].name: floats})
    assert ours.run(None, {ours.get_inputs()[0].name: data})[0] == pytest.approx(expected, abs=1e-5)
    Path("net.engine").write_bytes(fake_tensorrt.plan(onnx.load("linear.onnx"), 2, 8))
    seen = []
    trt.on_input = lambda inputs: seen.extend(row.tobytes() for row in inputs)
    run("net.engine", **{"train.warmup_steps": 0})
    assert set(seen) == {row.tobytes() for row in floats}


def test_requests_are_in_flight_together_each_on_its_own_stream(trt):
    meeting = threading.Barrier(3)
    trt.on_input = lambda _: meeting.wait(60)
    result = run(**SYNTHETIC, **{"model.requests": 3, "train.warmup_steps": 3})
    assert len({stream for stream, _ in trt.launches}) == 3
    assert (result["model"]["device"], len(result["model"]["dlbs"]["step_seconds"])) == ("cuda:0", 6)


def test_an_engine_is_built_again_only_if_something_that_it_depends_on_has_changed(trt):
    def builds(**keys):
        before = len(trt.built)
        run(**SYNTHETIC | keys)
        return len(trt.built) - before

    assert [builds(), builds(), builds(**{"model.requests": 2})] == [1, 0, 0]
    for keys in ({"reader.batch_size": 2}, {"model.device": "cuda:1"}, {"model.tensor_cores": False}):
        assert [builds(**keys), builds(**keys)] == [1, 0]
    assert [engine.cleared for engine in trt.built[-2:]] == [[], [trt.BuilderFlag.TF32]]
    trt.__version__ = "11.0.0"
    assert builds() == 1
    for path in cache_folder().glob("*.engine"):
        path.write_bytes(b"damaged")
    assert [builds(), builds()] == [1, 0]
    for value in (1, 2):  # only the file of weights differs
        Path("weights").unlink(missing_ok=True)
        graphs.linear(weight=np.full((48, 10), value, "f4"), save_as_external_data=True, location="weights")
        assert builds() == 1


@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
def test_a_built_in_network_is_typed_in_the_precision_and_cached(trt, precision):
    for _ in range(2):
        model = run("text_cnn", **SYNTHETIC, **{"model.precision": precision, "reader.batch_size": 1})["model"]
    (engine,) = trt.built
    assert onnx_graphs.precision_of(engine.model) == model["precision"] == precision
    assert engine.flags == 1 << trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED
    zero_points = [tensor for tensor in engine.model.graph.initializer if tensor.name.endswith("zero_point")]
    assert bool(zero_points) == (precision == "int8")
    assert not any(onnx.numpy_helper.to_array(tensor).any() for tensor in zero_points)  # as TensorRT needs


def test_an_engine_file_runs_within_its_profile_and_validates(trt):
    Path("net.engine").write_bytes(fake_tensorrt.plan(onnx.load("linear.onnx"), 2, 8))
    result = run("net.engine", **SYNTHETIC, framework=None)
    assert (result["model"]["framework"], result["model"]["input_shape"]) == ("tensorrt", [3, 4, 4])
    assert result["model"]["precision"] is None
    result = run("net.engine", **SYNTHETIC, **{"model.precision": "float32", "model.tensor_cores": False})
    assert result["model"]["precision"] == "float32"
    assert sum("computes as it was built to" in warning for warning in result["warnings"]) == 2
    found = answer("validate", "linear.onnx", "net.engine", "--device=cuda", "--samples=6", via=this_process)
    assert found["runs"][1]["difference"] < 1e-6
    with pytest.raises(UsageError, match=r"takes batches from \[2, 3, 4, 4\] to \[8, 3, 4, 4\], and not \[9,"):
        run("net.engine", **SYNTHETIC, **{"reader.batch_size": 9})
    assert not trt.built


def test_an_engine_of_another_version_is_explained(trt):
    Path("net.engine").write_bytes(b"other")
    with pytest.raises(DlioError, match=r"cannot load net\.engine: Magic tag does not match\. An engine runs only"):
        run("net.engine", **SYNTHETIC)


@pytest.mark.parametrize(
    ("state", "keys", "complaint"),
    [
        ({"gpus": 0}, {}, "there is no cuda:0: CUDA reports cudaErrorInsufficientDriver"),
        ({}, {"model.device": "cuda:2"}, "CUDA sees 2 GPUs"),
        ({"free_bytes": 100}, {}, "out of memory"),
        ({}, {"model.device": "cpu"}, "tensorrt has no device cpu"),
        ({}, {"model.streams": 2}, "Set model.requests"),
        ({}, {"train.phase": "training"}, "can only infer"),
    ],
)
def test_what_cannot_work_is_an_error(trt, state, keys, complaint):
    vars(trt.cuda).update(state)
    with pytest.raises(DlioError, match=complaint):
        run(**SYNTHETIC | keys)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
def test_on_a_gpu_it_agrees_with_pytorch_and_runs_from_its_own_engine(precision):
    pytest.importorskip("tensorrt")
    options = ("--framework=tensorrt", "--device=cuda", f"--precision={precision}")
    assert answer("validate", "resnet18", *options)["runs"][1]["framework"] == "tensorrt"
    (engine,) = cache_folder().glob("*.engine")
    assert run("resnet18", **SYNTHETIC, **{"model.precision": precision})["train"]["samples"] == 24
    generate(samples=21)
    for requests in (None, 3):
        result = run(str(engine), **{"model.requests": requests})
        assert (result["train"]["samples"], len(result["model"]["dlbs"]["step_seconds"])) == (42, 10)
