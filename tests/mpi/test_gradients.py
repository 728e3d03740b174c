import os
from pathlib import Path

import pytest

import dlio
from tests.support import answer, error_of, generate, program

REAL = {"train.compute": "model", "model.name": "sensor_net", "train.warmup_steps": 0, "model.learning_rate": 0.01}


def words(keys):
    return [f"{key}={value}" for key, value in (REAL | keys).items()]


@pytest.mark.parametrize("framework", ["pytorch", "tensorflow"])
def test_two_ranks_on_their_own_data_learn_what_one_would_from_both(framework, running_ranks):
    generate("npy", files=2, samples=4, size=784)
    keys = {"framework": framework, "train.epochs": 4, "reader.file_access": "multi"}
    via = running_ranks if framework == "pytorch" else None  # TensorFlow joins other ranks only once in a process.
    model = answer("run", *words(keys | {"reader.batch_size": 4}), ranks=2, via=via)["model"]
    first, second = model["per_rank"]
    assert first["last_loss"] != second["last_loss"]
    assert first["weights_crc32"] == second["weights_crc32"]
    assert (model["weights_equal"], model["dlbs"]["effective_batch"]) == (True, 8)
    alone = dlio.run(dlio.load_workload(None, REAL | {"train.epochs": 4, "reader.batch_size": 8})).to_dict()["model"]
    assert alone["first_loss"] > model["last_loss"] == pytest.approx(alone["last_loss"], rel=1e-3)


def test_a_rank_that_runs_out_still_reduces_and_waits_are_not_computing(running_ranks):
    generate("npy", files=3, samples=4, size=784)
    keys = {
        "reader.file_access": "multi",
        "reader.batch_size": 2,
        "storage.added_latency": 0.15,
        "train.overlap": False,
    }
    result = answer("run", *words(keys), ranks=2, via=running_ranks)
    assert (result["train"]["samples"], result["train"]["empty_steps"]) == (12, 2)
    assert result["model"]["weights_equal"]
    assert result["per_rank"][1]["sync_seconds"] >= 0.5


def test_tensorflows_ranks_overflow_together_heed_sigterm_and_keep_stdout_for_the_answer():
    keys = {"model.name": "tests.compute.networks:keras_unruly", "framework": "tensorflow"}
    keys |= {"model.precision": "float16", "reader.data_loader": "synthetic"}
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    assert answer("run", *words(keys), ranks=2, status=130, env=environment)["status"] == "interrupted"


def test_a_failure_inside_one_ranks_step_ends_both():
    keys = {"model.name": "tests.compute.networks:torch_failing_on_rank_1", "model.input_shape": 48}
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    message = error_of("run", *words(keys), "reader.data_loader=synthetic", ranks=2, status=1, env=environment)
    assert message.startswith("rank 1: running tests.compute")
    assert "division by zero" in message


def test_a_tensorflow_rank_waits_for_its_own_device_and_not_for_the_others():
    done = program("waiting.py", ranks=2)
    assert done.stdout.split() == ["4", "True"], done.stderr
