import os
import re
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest

import dlio
from dlio.cluster import Cluster
from dlio.compute.selection import open_executor
from dlio.errors import DlioError, UsageError
from dlio.extras import need
from dlio.phases.train.real_step import executor_options
from tests.compute import graphs
from tests.support import answer, generate

RUNTIMES = ["onnxruntime", "openvino"]
SYNTHETIC = {"reader.data_loader": "synthetic", "train.total_training_steps": 6}
both = pytest.mark.parametrize("framework", RUNTIMES)


def real(name, framework, **keys):
    usual = {"train.compute": "model", "model.name": name, "framework": framework, "reader.batch_size": 4}
    return dlio.load_workload(None, usual | {"reader.cache": "keep"} | keys)


def step(name, framework, **keys):
    return dlio.run(real(name, framework, **keys)).to_dict()


def backend(name, framework, **keys):
    return closing(open_executor(executor_options(real(name, framework, **keys), Cluster())))


def inputs(*shape):
    return np.random.default_rng(3).uniform(-1, 1, shape).astype("f4")


@both
@pytest.mark.parametrize("requests", [None, 3])
def test_a_run_times_every_batch(framework, requests):
    graphs.linear()
    generate(samples=9, size=48)  # four full batches, and one of two samples
    result = step("linear.onnx", framework, **{"model.requests": requests, "model.threads": 1})
    model = result["model"]
    assert (result["train"]["steps"], result["train"]["samples"], len(model["latency_profile"])) == (5, 18, 4)
    assert (model["phase"], model["parameters"], model["input_shape"]) == ("inference", 480, [3, 4, 4])
    assert need(framework, "").__version__.startswith(model["framework_version"])
    assert (model["dli"]["fps"] == result["train"]["samples_per_second"]) == bool(requests)
    assert not [warning for warning in result["warnings"] if "has no effect" in warning]


@both
@pytest.mark.parametrize("options", [{}, {"save_as_external_data": True, "size_threshold": 100}])
def test_outputs_are_numpys(framework, options):
    os.mkdir("elsewhere")
    weight = graphs.linear("elsewhere/linear.onnx", **options)
    samples = inputs(4, 3, 4, 4)
    with backend("elsewhere/linear.onnx", framework) as network:
        np.testing.assert_allclose(network.outputs(samples)[0], samples.reshape(4, -1) @ weight, atol=1e-5)


def test_a_step_computes_on_the_staged_bytes():
    weight = graphs.linear()
    data = np.arange(3 * 48, dtype=np.uint8).reshape(3, 48)
    expected = (data.astype("f4") - 128) / 128
    with backend("linear.onnx", "onnxruntime") as network:
        np.testing.assert_array_equal(network.stage(data)["x"].reshape(3, 48), expected)
    with backend("linear.onnx", "openvino") as network:
        staged = network.stage(data)  # a short batch is padded, and nothing is compiled on the clock
        data[:] = 0
        network.infer(staged)
        output = staged.compiled.request.get_output_tensor().data
        np.testing.assert_allclose(output, np.resize(expected, (4, 48)) @ weight, atol=1e-5)


def test_requests_are_in_flight_together_and_no_more_than_asked(monkeypatch):
    graphs.linear()
    meeting = threading.Barrier(3, timeout=20)
    session = need("onnxruntime", "").InferenceSession
    seen = set()
    run = session.run

    def meet(*arguments):
        seen.add(threading.get_ident())
        meeting.wait()
        return run(*arguments)

    monkeypatch.setattr(session, "run", meet)
    assert step("linear.onnx", "onnxruntime", **SYNTHETIC, **{"model.requests": 3, "train.warmup_steps": 3})
    assert len(seen) == 3


@both
@pytest.mark.parametrize("requests", [None, 2])
def test_a_failing_inference_ends_the_run(framework, requests):
    with pytest.raises(DlioError, match=f"running failing.onnx in {framework} on cpu failed"):
        step(graphs.failing(), framework, **SYNTHETIC, **{"model.requests": requests, "train.warmup_steps": 0})


@both
def test_free_axes_take_the_input_shape(framework):
    name = graphs.convolution()
    with pytest.raises(UsageError, match=r"Set model\.input_shape"):
        step(name, framework, **SYNTHETIC)
    with pytest.raises(UsageError, match=r"takes samples of \[3, any, any\]"):
        step(name, framework, **SYNTHETIC, **{"model.input_shape": [4, 6, 5]})
    assert step(name, framework, **SYNTHETIC, **{"model.input_shape": [3, 6, 5]})["model"]["input_shape"] == [3, 6, 5]


@both
@pytest.mark.parametrize("tied", [False, True])
def test_a_fixed_batch_is_reshaped_where_that_can_be_done(framework, tied):
    graphs.linear(batch=2, tied=tied)
    generate(files=1, samples=5, size=48)
    assert step("linear.onnx", framework, **{"reader.batch_size": 2})["train"]["samples"] == 5
    if framework == "openvino" and not tied:
        assert step("linear.onnx", framework)["train"]["steps"] == 2
    else:
        with pytest.raises(UsageError, match=r"Set reader\.batch_size=2"):
            step("linear.onnx", framework)


@both
def test_an_evaluation_has_its_own_size_of_batch(framework):
    graphs.linear()
    generate(samples=6, size=48, num_files_eval=2)
    keys = {"workflow.evaluation": True, "reader.batch_size_eval": 6}
    assert step("linear.onnx", framework, **keys)["evaluation"]["steps"] == 2


@both
def test_int8_is_computed_in_integers(framework):
    graphs.linear()
    samples = inputs(4, 3, 4, 4)
    with (
        backend("linear.onnx", framework) as exact,
        backend("linear.onnx", framework, **{"model.precision": "int8"}) as rough,
    ):
        right = exact.outputs(samples)[0]
        near = rough.outputs(samples)[0]
        many = rough.outputs(inputs(400, 3, 4, 4))[0]
    assert 0 < np.median(abs(near - right)) < 0.03 * abs(right).max()
    assert len(np.unique(many)) <= 256


@both
def test_a_graph_that_only_rounds_to_int8_is_refused(framework):
    nodes = [
        onnx.helper.make_node("QuantizeLinear", ["x", "scale"], ["whole"]),
        onnx.helper.make_node("DequantizeLinear", ["whole", "scale"], ["rounded"]),
        onnx.helper.make_node("Sin", ["rounded"], ["waves"]),
        onnx.helper.make_node("MatMul", ["waves", "w"], ["y"]),
    ]
    graphs.save("rounds.onnx", nodes, {"x": ["n", 8]}, ["n", 8], {"scale": np.array(0.1, "f4"), "w": inputs(8, 8)})
    with pytest.raises(UsageError, match=r"is quantised. Set model\.precision=int8"):
        step("rounds.onnx", framework, **SYNTHETIC)
    with pytest.raises(UsageError, match=r"would compute rounds\.onnx in float32"):
        step("rounds.onnx", framework, **SYNTHETIC, **{"model.precision": "int8"})


@both
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_16_bits_are_real_or_refused(framework, precision):
    """Which of the two depends on the CPU. Weights of 16 bits alone would leave the outputs with 24."""
    graphs.linear()
    try:
        with backend("linear.onnx", framework, **{"model.precision": precision}) as network:
            output = network.outputs(np.full((4, 3, 4, 4), 1 + 2**-13, "f4"))[0]
            assert (output == network.outputs(np.ones((4, 3, 4, 4), "f4"))[0]).all()
    except UsageError as error:
        refusal = str(error)
    else:
        return
    assert re.search(r"Set model.precision=(float32|bfloat16)", refusal)
    assert f"Set model.precision={precision}" not in refusal


def test_threads_and_streams_reach_the_runtimes():
    graphs.linear()
    with backend("linear.onnx", "onnxruntime", **{"model.threads": 3, "model.streams": 2}) as network:
        options = network._session.get_session_options()
        assert (options.intra_op_num_threads, options.inter_op_num_threads) == (3, 2)
        assert options.execution_mode.name == "ORT_PARALLEL"
    for key in ("model.threads", "model.streams"):
        with pytest.raises(UsageError, match=f"{key} is 1000, and OpenVINO would use"):
            backend("linear.onnx", "openvino", **{key: 1000})


@pytest.mark.parametrize(
    ("framework", "keys", "message"),
    [
        ("onnxruntime", {"model.provider": "abacus"}, "no provider abacus here, only .*cpu"),
        ("onnxruntime", {"model.provider": "CPUExecutionProvider", "model.device": "cuda"}, "not run on cuda:0"),
        ("onnxruntime", {"model.device": "cuda:99"}, "no provider cuda|does not start on cuda:99"),
        ("onnxruntime", {"model.device": "npu"}, "has no device npu"),
        ("openvino", {"model.device": "gpu:99"}, "there is no gpu:99: OpenVINO sees only CPU"),
        ("openvino", {"model.provider": "cpu"}, "is ONNX Runtime's"),
        ("openvino", {"train.phase": "training"}, "can only infer"),
    ],
)
def test_what_is_missing_is_an_error(framework, keys, message):
    with pytest.raises(UsageError, match=message):
        step("sensor_net", framework, **SYNTHETIC, **keys)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_does_not_start_is_not_replaced_by_the_cpu(monkeypatch, gpus):
    """As with onnxruntime-gpu on a host without a driver, which lists the provider and then leaves it out."""
    if gpus:
        pytest.skip("the provider may start")
    graphs.linear()
    monkeypatch.setattr(need("onnxruntime", ""), "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(UsageError, match="provider cuda does not start on cuda:0"):
        backend("linear.onnx", "onnxruntime", **{"model.device": "cuda"})


def test_a_provider_that_takes_no_operator_is_refused():
    if "AzureExecutionProvider" not in need("onnxruntime", "").get_available_providers():
        pytest.skip("this build has no provider without kernels")
    graphs.linear()
    with pytest.raises(UsageError, match="would leave MatMul"):
        backend("linear.onnx", "onnxruntime", **{"model.provider": "azure"})


@both
def test_files_that_cannot_run(framework):
    graphs.linear()
    Path("cut.onnx").write_bytes(Path("linear.onnx").read_bytes()[:500])
    Path("empty.onnx").touch()
    add = [onnx.helper.make_node("Add", ["a", "b"], ["y"])]
    graphs.save("two.onnx", add, {"a": ["n", 2], "b": ["n", 2]}, ["n", 2], {})
    graphs.save("words.onnx", add, {"a": ["n", 2]}, ["n", 2], {"b": np.array([1])}, onnx.TensorProto.INT64)
    for name, message in {"cut": "not a whole", "empty": "not a whole", "two": "2 inputs", "words": "int64"}.items():
        with pytest.raises(DlioError, match=message):
            step(f"{name}.onnx", framework, **SYNTHETIC)


def test_a_runtime_imports_no_framework_and_has_its_telemetry_off():
    program = f"""
import os, sys, dlio
sys.addaudithook(lambda event, words: event.startswith(("socket.conn", "socket.getaddr", "urllib")) and os._exit(9))
for framework in {RUNTIMES}:
    keys = {{"framework": framework, "train.compute": "model", "model.name": "text_cnn", "model.precision": "int8"}}
    assert dlio.run(dlio.load_workload(None, keys | {SYNTHETIC})).to_dict()["train"]["steps"] == 6
assert not {{"torch", "tensorflow", "keras"}} & set(sys.modules)
assert os.environ["ORT_DISABLE_TELEMETRY"] == os.environ["OPENVINO_TELEMETRY_OPTOUT"] == "1"
"""
    os.mkdir("home")
    environment = {"PATH": os.environ["PATH"], "HOME": os.path.abspath("home")}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert not os.listdir("home")  # where each would keep an id for this machine


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("provider", "precision"),
    [("cuda", "float32"), ("cuda", "float16"), ("cuda", "bfloat16"), ("tensorrt", "float16"), ("tensorrt", "int8")],
)
def test_a_gpu_gives_the_cpus_outputs(provider, precision):
    if provider not in [name.lower()[: len(provider)] for name in need("onnxruntime", "").get_available_providers()]:
        pytest.skip("onnxruntime-gpu is not installed")
    means = ("--device", "cuda", "--provider", provider, "--precision", precision, "--framework", "onnxruntime")
    assert answer("validate", "sensor_net", *means)["runs"][1]["device"] == "cuda:0"
    keys = {"model": {"device": "cuda", "provider": provider, "precision": precision, "requests": 2}}
    assert step("sensor_net", "onnxruntime", **SYNTHETIC, **keys)["model"]["device_name"].lower().startswith(provider)


def test_a_signal_is_handled_after_openvino_backends_end_out_of_turn():
    program = """
import gc, os, signal
import dlio
from dlio.cluster import Cluster
from dlio.phases.train.real_step import executor_options
from dlio.compute.selection import open_executor
keys = {"train.compute": "model", "model.name": "text_cnn", "framework": "openvino"}
backends = [open_executor(executor_options(dlio.load_workload(None, keys), Cluster())) for _ in range(2)]
while backends:
    backends.pop(0).close()
    gc.collect()
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
os.kill(os.getpid(), signal.SIGUSR1)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "handled\n"
