"""Each run is a process of its own, since TensorFlow chooses its GPU only once."""

import pytest

from tests.support import answer, error_of, generate

pytestmark = pytest.mark.gpu
both = pytest.mark.parametrize("framework", ["pytorch", "tensorflow"])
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


def test_bandwidth_has_both_directions_and_both_kinds_of_memory():
    (device,) = answer("bandwidth", "--size", "16MiB")["devices"]
    assert len({(copy["direction"], copy["memory"]) for copy in device["copies"] if copy["seconds"] > 0}) == 4
