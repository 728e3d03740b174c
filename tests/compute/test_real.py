import random
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import dlio
from dlio.cluster import Cluster
from dlio.compute.real import ModelSession
from dlio.compute.selection import device_of
from dlio.models.loading import for_torch
from dlio.models.sources import source_of
from dlio.phases.train.real_step import executor_options
from dlio.planner import Hosts, plan
from tests.compute import networks
from tests.support import answer, error_of, generate, load

OWN = "tests.compute.networks:"
SMALL = {"pytorch": OWN + "torch_classifier", "tensorflow": OWN + "keras_classifier"}
FIXED_BATCH = {"reader.data_loader": "synthetic", "train.total_training_steps": 12}
both = pytest.mark.parametrize("framework", SMALL)


def real(name, framework=None, **keys):
    shape = {"model.input_shape": [4, 12]} if name.startswith(OWN + "torch") else {}
    usual = {"train.compute": "model", "model.name": name, "framework": framework, "reader.batch_size": 4}
    return dlio.load_workload(None, usual | shape | {"reader.cache": "keep"} | keys)


def step(name, framework=None, **keys):
    return dlio.run(real(name, framework, **keys)).to_dict()


@both
def test_the_loss_falls_on_a_fixed_batch_and_the_figures_follow_their_definitions(framework):
    result = step("sensor_net", framework, **FIXED_BATCH)
    model = result["model"]
    train = result["train"]
    assert model["last_loss"] < 0.95 * model["first_loss"]
    assert model["parameters"] == 785 * 1024 + 2 * 1025 * 1024 + 1025 * 16
    assert model["framework_version"] == sys.modules["torch" if framework == "pytorch" else framework].__version__
    assert [model[key] for key in ("name", "device", "precision", "phase")] == [
        "sensor_net",
        "cpu",
        "float32",
        "training",
    ]
    assert (train["steps"], train["samples"]) == (12, 48)  # without the warm-up
    assert model["latency_seconds"]["mean"] * 12 == pytest.approx(train["compute_seconds"])
    assert model["dlbs"]["batch_seconds"] == pytest.approx(train["seconds"] / 12)
    assert model["dlbs"]["throughput"] == pytest.approx(4 / model["dlbs"]["batch_seconds"])
    times = np.array(model["latency_profile"])
    assert model["dli"]["fps"] == pytest.approx(4 / np.median(times[abs(times - times.mean()) <= 3 * times.std()]))
    assert not [warning for warning in result["warnings"] if "has no effect" in warning]


def test_both_frameworks_take_the_same_steps():
    generate(size=900)
    losses = [step("sensor_net", framework, **{"train.epochs": 2})["model"] for framework in SMALL]
    for name in ("first_loss", "last_loss"):
        assert losses[0][name] == pytest.approx(losses[1][name], rel=1e-3)


@both
def test_the_files_decide_the_loss(framework):
    generate("npy")
    first, again = (step(SMALL[framework], framework)["model"]["last_loss"] for _ in range(2))
    path = next(Path("data/train").iterdir())
    rows = np.load(path, mmap_mode="r+")
    rows[:, 2:40] = 255
    rows.flush()
    del rows
    assert first == again != step(SMALL[framework], framework)["model"]["last_loss"]


@pytest.mark.parametrize(
    ("name", "size", "keys"),
    [
        ("tfrecord", 300, {"reader.sample_shuffle": "seed", "reader.shuffle_size": 3}),
        ("hdf5", 20, {"train.overlap": False}),
        ("tfrecord", 20, {"reader.use_framework_loader": True}),
        ("npz", 300, {"reader.use_framework_loader": True}),
    ],
)
def test_the_network_gets_each_samples_bytes_cut_or_repeated(name, size, keys):
    generate(name, size=size)
    networks.SEEN.clear()
    result = step(OWN + "torch_spy", **{"train.phase": "inference", "train.warmup_steps": 3} | keys)
    assert [len(inputs) for _, inputs in networks.SEEN] == [4, 4, 4, 4, 4, 2]
    seen = [(row * 128 + 128).astype(np.uint8).tobytes() for _, inputs in networks.SEEN[3:] for row in inputs.numpy()]
    assert sorted(seen) == sorted(np.resize(sample, 48).tobytes() for sample in load().values())
    assert (result["model"]["last_loss"], len(result["model"]["latency_profile"])) == (None, 2)


@both
def test_a_rehearsal_leaves_the_steps_as_they_were(framework):
    def losses(*sizes):
        with closing(ModelSession(executor_options(real("sensor_net", framework), Cluster()))) as model:
            for size in sizes:
                model.executor.rehearse(model.synthetic(size))
            return [model.executor.train(model.synthetic(4)) for _ in range(2)]

    assert losses(3) == losses()


def test_an_evaluation_runs_the_trained_network_forward():
    generate(samples=4, num_files_eval=1)
    networks.SEEN.clear()
    keys = {"workflow.evaluation": True, "reader.batch_size_eval": 2, "train.warmup_steps": 0, "train.epochs": 2}
    result = step(OWN + "torch_spy", **keys)
    assert [(training, len(inputs)) for training, inputs in networks.SEEN[1:]] == 2 * (
        2 * [(True, 4)] + 2 * [(False, 2)]
    )
    assert result["evaluation"]["compute_seconds"] > 0
    assert len(result["model"]["latency_profile"]) == 4


@both
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_sixteen_bits_give_nearly_the_same_loss(framework, precision):
    keys = FIXED_BATCH | {"model.learning_rate": 0.01}
    wide = step(SMALL[framework], framework, **keys)["model"]
    narrow = step(SMALL[framework], framework, **keys, **{"model.precision": precision})["model"]
    assert narrow["first_loss"] != wide["first_loss"]
    assert narrow["last_loss"] < narrow["first_loss"] == pytest.approx(wide["first_loss"], rel=0.2)
    keys = FIXED_BATCH | {"model.precision": precision, "train.phase": "inference"}
    assert step(SMALL[framework], framework, **keys)["train"]["samples"] == 48


@both
def test_adam_is_another_optimiser_and_a_rate_of_zero_learns_nothing(framework):
    sgd, adam, still = (
        step(SMALL[framework], framework, **FIXED_BATCH, **keys)["model"]
        for keys in ({}, {"model.optimizer": "adam"}, {"model.learning_rate": 0})
    )
    assert sgd["last_loss"] != adam["last_loss"] < still["last_loss"] == still["first_loss"]


def test_a_loss_that_overflows_is_null_with_a_warning():
    result = step(OWN + "torch_regressor", **{"reader.data_loader": "synthetic", "model.learning_rate": 1000})
    assert (result["model"]["last_loss"], result["train"]["steps"]) == (None, 100)
    assert any("loss is not finite" in warning for warning in result["warnings"])


@pytest.mark.filterwarnings("ignore")
def test_stored_pytorch_models():
    import torch

    network = networks.torch_classifier().eval()
    torch.export.save(torch.export.export(network, (torch.zeros(4, 4, 12),)), "fixed.pt2")
    torch.jit.script(network).save("scripted.pt")
    torch.save(network.state_dict(), "weights.pth")
    Path("cut.pt2").write_bytes(Path("fixed.pt2").read_bytes()[:1000])
    generate()
    exported = step("fixed.pt2")  # whose last batch is short
    assert (exported["model"]["phase"], exported["model"]["input_shape"]) == ("inference", [4, 12])
    assert (exported["model"]["parameters"], exported["train"]["samples"]) == (49 * 32 + 64 + 33 * 5, 10)
    assert step("scripted.pt", **{"model.input_shape": [48]})["model"]["last_loss"] > 0
    for name, keys, message in [
        ("fixed.pt2", {"reader.batch_size": 5}, "only batches of 4"),
        ("fixed.pt2", {"model.precision": "float16"}, "stored in float32"),
        ("fixed.pt2", {"train.phase": "training"}, "can only infer"),
        ("cut.pt2", {}, "not a whole exported program"),
        ("scripted.pt", {}, "Set model.input_shape"),
        ("scripted.pt", {"model.input_shape": [7]}, "scripted.pt in pytorch on cpu failed"),
        ("weights.pth", {}, "Weights alone are not a model"),
    ]:
        with pytest.raises(dlio.DlioError, match=message):
            step(name, **keys)


@pytest.mark.filterwarnings("ignore")
def test_stored_and_named_tensorflow_models():
    network = networks.keras_classifier()
    network.save("one.keras")
    network.export("saved", verbose=False)
    for name, phase in [("one.keras", "training"), ("saved", "inference"), ("saved/saved_model.pb", "inference")]:
        model = step(name, **FIXED_BATCH)["model"]
        assert (model["framework"], model["phase"], model["parameters"]) == (
            "tensorflow",
            phase,
            network.count_params(),
        )
    for name in ("one.keras", "saved"):
        with pytest.raises(dlio.DlioError, match=r"Set model\.precision=float32"):
            step(name, **FIXED_BATCH, **{"model.precision": "bfloat16"})
    keys = {"train.phase": "inference", "model.input_shape": [32, 32, 3]}
    assert step("keras:mobilenet", **FIXED_BATCH, **keys)["model"]["parameters"] == 4_231_976


@pytest.mark.parametrize(
    ("framework", "ending"),
    [("pytorch", ending) for ending in networks.TORCH_ENDINGS] + [("tensorflow", "dict"), ("tensorflow", "softmax")],
)
def test_the_loss_is_of_the_logits_however_a_network_returns_them(framework, ending, monkeypatch):
    generate(samples=9, files=1)  # so that the last batch has one sample
    name = OWN + ("torch" if framework == "pytorch" else "keras") + "_two_heads"
    losses = []
    for each in ("logits", ending):
        monkeypatch.setattr(networks, "ENDING", each)
        model = step(name, framework)["model"]
        losses.append((model["first_loss"], model["last_loss"]))
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)


def test_a_keras_models_regulariser_is_in_the_loss_and_the_callers_generators_are_left_alone():
    before = random.getstate()
    model = step(OWN + "keras_regularised", "tensorflow", **FIXED_BATCH, **{"model.learning_rate": 0})["model"]
    assert 100 * 48 < model["last_loss"] < 100 * 48 + 500
    assert random.getstate() == before


def test_a_function_imports_from_the_current_folder_and_the_seed_decides_its_weights_and_masks():
    import torch

    Path("trial_layers.py").write_text("from torch.nn import Dropout, Flatten, LazyLinear, Sequential")
    Path("trial_network.py").write_text(
        "import torch\nnoise = torch.rand(1)\n"
        "def make():\n    import trial_layers as nn\n"
        "    return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.LazyLinear(5))"
    )
    before = torch.get_rng_state()
    first = step("trial_network:make", **FIXED_BATCH, **{"model.input_shape": [48]})["model"]
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(1)
    again = step("trial_network:make", **FIXED_BATCH, **{"model.input_shape": [48]})["model"]
    assert (first["last_loss"], first["parameters"]) == (again["last_loss"], 49 * 5)


@pytest.mark.parametrize(
    ("name", "framework", "keys", "message"),
    [
        (OWN + "torch_classifier", None, {}, "batch of one sample. Set reader.drop_last=true"),
        (OWN + "torch_scalar", None, {}, "no tensor of floats with a row for each sample"),
        ("sys:exit", None, {}, "exits as it loads"),
        (OWN + "keras_of_tokens", "tensorflow", {}, "takes int32"),
        (OWN + "keras_pooling", "tensorflow", {"model.precision": "float16"}, "has no MaxPool3D in float16 on cpu"),
        (OWN + "keras_of_a_known_batch", "tensorflow", {"model.input_shape": [48]}, "failed: TypeError: [^•]*$"),
    ],
)
def test_a_network_that_cannot_take_the_step_gets_the_cause(name, framework, keys, message):
    generate(samples=5, files=1)
    with pytest.raises(dlio.DlioError, match=message):
        step(name, framework, **keys)


def test_an_exported_program_makes_its_tensors_on_the_device():
    import torch

    class Shifted(torch.nn.Module):
        def forward(self, inputs):
            return inputs + torch.arange(3)

    torch.export.save(torch.export.export(Shifted(), (torch.zeros(2, 3),)), "shifted.pt2")
    network = for_torch(source_of("shifted.pt2"), 0, (), "meta").network
    assert network(torch.zeros(2, 3, device="meta")).is_meta


def test_a_torchvision_model():
    pytest.importorskip("torchvision", exc_type=ImportError)
    model = step("torchvision:resnet18", **FIXED_BATCH, **{"model.input_shape": [3, 32, 32]})["model"]
    assert model["parameters"] == 11_689_512
    assert model["last_loss"] < model["first_loss"]


@pytest.mark.parametrize(
    ("name", "framework", "keys", "message"),
    [
        ("", None, {}, "needs model.name"),
        ("resnet5", None, {}, "The nearest is resnet50"),
        ("missing.onnx", None, {}, "does not exist"),
        ("no_such_module:make", None, {}, "does not load: No module named 'no_such_module'"),
        ("os:getpid", None, {}, "returned a int, and not a torch.nn.Module"),
        (OWN + "torch_regressor", "tensorflow", {}, "set framework=pytorch"),
        ("keras:nothing", None, {}, "has no model nothing"),
        ("keras:ResNet50", "pytorch", {}, "Set framework to tensorflow"),
        ("sensor_net", "openvino", {"train.phase": "training"}, "openvino can only infer"),
        ("sensor_net", None, {"model.precision": "int8"}, "int8 is for the inference runtimes"),
        ("sensor_net", None, {"model.requests": 2}, "model.requests is for the inference runtimes"),
        ("sensor_net", None, {"model.provider": "cuda"}, "model.provider is ONNX Runtime's"),
        ("sensor_net", None, {"model.device": "gpu"}, "pytorch has no device gpu"),
        ("sensor_net", None, {"model.device": "tpu"}, "should be cpu, cuda or cuda:N"),
        ("sensor_net", None, {"model.device": "cuda:99"}, "there is no cuda:99"),
        ("sensor_net", "tensorflow", {"model.device": "cuda:99"}, "there is no cuda:99"),
        ("sensor_net", None, {"model.input_shape": [3]}, r"takes only samples of \[784\]"),
        ("sensor_net", None, {"train.accelerators_per_rank": 2}, "a real step runs on one device"),
    ],
)
def test_what_cannot_run_is_refused_before_any_data_is_made(name, framework, keys, message):
    with pytest.raises(dlio.errors.UsageError, match=message):
        step(name, framework, **keys, **{"workflow.generate_data": True})
    assert not Path("data").exists()


@pytest.mark.parametrize(("name", "framework"), [("torch_greedy", "pytorch"), ("keras_greedy", "tensorflow")])
def test_running_out_of_memory_says_so(name, framework):
    with pytest.raises(dlio.DlioError, match=r"out of memory while running .* Lower reader\.batch_size"):
        step(OWN + name, framework, **FIXED_BATCH, **{"train.phase": "inference"})


def test_a_damaged_file_ends_a_real_run():
    path = generate(samples=40)[1]
    path.write_bytes(path.read_bytes()[:-20] + bytes(20))
    with pytest.raises(dlio.DlioError, match="corrupt"):
        step(SMALL["pytorch"])


def test_a_missing_framework_gives_its_install_command(tmp_path):
    Path("torch.py").write_text("raise ImportError('not here')")
    words = ("run", "train.compute=model", "model.name=sensor_net")
    assert "pip install 'dlio[torch]'" in error_of(*words, status=2, env={"PYTHONPATH": str(tmp_path)})
    planned = answer("plan", *words[1:], "train.computation_time=1", env={"PYTHONPATH": str(tmp_path)})
    assert (planned["workload"]["framework"], planned["train"]["compute_seconds"]) == ("pytorch", None)


def test_keys_with_no_effect_are_named():
    def idle(workload):
        return {text.split()[0] for text in plan(workload, 1, Hosts(1, 2**34)).warnings if " has no effect" in text}

    keys = {
        "model.tensor_cores": False,
        "reader.pin_memory": False,
        "train.computation_time": 1,
        "model.optimizer": "adam",
    }
    assert idle(real("vgg11", **keys, **{"train.phase": "inference"})) == set(keys)
    assert idle(real("vgg11", **keys, **{"model.device": "cuda"})) == {"train.computation_time"}
    assert idle(dlio.load_workload(None, keys)) == set(keys) - {"train.computation_time"}


def test_each_rank_takes_its_own_gpu():
    hosts = ("a", "b", "a", "b")

    def devices(*stated, shown=(None,) * 4):
        return [device_of(stated, hosts, list(shown), rank) for rank in range(4)]

    assert devices("cuda") == ["cuda:0", "cuda:0", "cuda:1", "cuda:1"]
    assert devices("cuda:3", "cuda:1") == ["cuda:3", "cuda:3", "cuda:1", "cuda:1"]
    assert devices("cuda", shown="0011") == devices("cuda:0", shown="0011") == ["cuda:0"] * 4
    assert devices("cpu") == ["cpu"] * 4
    for stated in (("cuda:0",), ("cuda:0", "cuda:0"), ("cuda", "cuda:1"), ("cuda:0", "cuda:1", "cuda:2")):
        with pytest.raises(dlio.DlioError, match="Each rank takes a GPU of its own"):
            devices(*stated)


def test_bandwidth_needs_a_gpu_unless_the_cpu_is_asked_for():
    from dlio.compute.bandwidth import measure

    (device,) = answer("bandwidth", "--device", "cpu", "--size", "1MiB", "--repeats", 3)["devices"]
    assert [(copy["direction"], copy["memory"]) for copy in device["copies"]] == [
        ("host_to_device", "pageable"),
        ("device_to_host", "pageable"),
    ]
    assert all(copy["bytes_per_second"] * copy["seconds"] == pytest.approx(2**20) for copy in device["copies"])
    with pytest.raises(dlio.DlioError, match="there is no cuda:99"):
        measure("cuda:99", [1], 1, Cluster())
