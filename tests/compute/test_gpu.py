"""Each run is a process of its own, since TensorFlow chooses its GPU only once."""

from importlib.util import find_spec

import pytest

from dlio.models import zoo
from tests.compute.test_real import FIXED_BATCH, step
from tests.support import answer, error_of, generate

pytestmark = pytest.mark.gpu
both = pytest.mark.parametrize(
    "framework",
    [
        pytest.param(name, marks=pytest.mark.skipif(not find_spec(package), reason=f"{package} is not installed"))
        for name, package in {"pytorch": "torch", "tensorflow": "tensorflow"}.items()
    ],
)
REAL = ("run", "train.compute=model", "model.name=sensor_net", "reader.batch_size=4", "train.epochs=3")


@both
@pytest.mark.parametrize("keys", [(), ("reader.pin_memory=false", "train.overlap=false")])
def test_a_gpu_takes_the_cpus_steps(framework, keys):
    generate(samples=20, size=900)
    cpu = answer(*REAL, f"framework={framework}")["model"]
    gpu = answer(*REAL, f"framework={framework}", "model.device=cuda", "model.tensor_cores=false", *keys)["model"]
    assert gpu["device"] == "cuda:0"
    assert gpu["device_name"]
    assert gpu["last_loss"] == pytest.approx(cpu["last_loss"], rel=1e-3)


@both
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_the_loss_falls_in_each_precision(framework, precision):
    keys = ("reader.data_loader=synthetic", "train.total_training_steps=10", f"model.precision={precision}")
    model = answer(*REAL, f"framework={framework}", "model.device=cuda", *keys)["model"]
    assert model["last_loss"] < model["first_loss"]


@both
def test_two_ranks_take_two_gpus(framework, gpus):
    if gpus < 2:
        pytest.skip("there is one GPU")
    generate(samples=9, size=900)
    model = answer(*REAL, f"framework={framework}", "model.device=cuda", ranks=2)["model"]
    assert [rank["device"] for rank in model["per_rank"]] == ["cuda:0", "cuda:1"]
    assert model["weights_equal"]


@both
def test_a_batch_too_large_for_the_gpu(framework):
    keys = ("model.name=vgg16", "reader.batch_size=8192", "reader.data_loader=synthetic", "model.device=cuda")
    assert "out of memory" in error_of(*REAL, f"framework={framework}", *keys, status=1)


def test_more_ranks_than_gpus_are_refused(gpus):
    keys = ("reader.data_loader=synthetic", "model.device=cuda")
    assert f"there is no cuda:{gpus}" in error_of(*REAL, *keys, ranks=gpus + 1, status=2)


def test_batches_that_are_copied_ahead_are_those_that_are_copied_in_turn():
    """The pinned buffer is used again for each batch, so a copy that was not waited for would change the weights."""
    generate(samples=3000, size=784)
    keys = {"model.device": "cuda", "reader.batch_size": 64, "train.epochs": 2}
    ahead, in_turn = (step("sensor_net", **keys, **{"train.overlap": on})["model"] for on in (True, False))
    assert ahead["per_rank"] == in_turn["per_rank"]


def test_a_short_last_batch_is_rehearsed_once_before_the_clock_starts(monkeypatch):
    sizes = []
    monkeypatch.setattr("dlio.compute.pytorch.PyTorch.rehearse", lambda _, staged: sizes.append(len(staged.inputs)))
    generate(samples=5, size=784)
    assert step("sensor_net", **{"model.device": "cuda", "train.epochs": 2})["train"]["samples"] == 20
    assert sizes == [2]


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", zoo.names())
def test_every_network_trains_in_pytorch(name, precision):
    keys = {"model.device": "cuda", "model.precision": precision, "reader.batch_size": 2}
    assert step(name, **keys | FIXED_BATCH | {"train.total_training_steps": 1})["model"]["last_loss"] > 0


def test_pytorch_gives_the_same_outputs_on_a_gpu():
    runs = answer("validate", "resnet18", "--device", "cuda", "--framework", "pytorch")["runs"]
    assert [run["device"] for run in runs] == ["cpu", "cuda:0"]


def test_bandwidth_has_both_directions_and_both_kinds_of_memory():
    (device,) = answer("bandwidth", "--size", "16MiB")["devices"]
    assert len({(copy["direction"], copy["memory"]) for copy in device["copies"] if copy["seconds"] > 0}) == 4
