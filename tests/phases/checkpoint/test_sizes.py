import json
from itertools import product

import pytest

import dlio
from dlio import cli
from dlio.phases.checkpoint.layout import CheckpointLayout
from dlio.planner import Hosts, plan
from tests.phases.checkpoint.support import PARAMETERS, SMALL, keys_for, plain, spread

GIB = 1 << 30
HOSTS = Hosts(1, 64 * GIB)


def planned(capfd, *words):
    assert cli.main(["plan", *words, "--json"]) == 0
    return json.loads(capfd.readouterr().out)


def layout(ranks, model=SMALL, **keys):
    return CheckpointLayout(dlio.load_workload(None, keys_for(1, model=model, **keys)), ranks)


@pytest.mark.parametrize(
    ("name", "ranks", "parameters", "gib"),
    [
        ("llama3_8b", 8, 8_030_261_248, 104.7),
        ("llama3_70b", 64, 69_882_617_856, 911.2),
        ("llama3_405b", 512, 405_853_388_800, 5291.7),
        ("llama3_1t", 1024, 1_183_035_102_480, 15_425),
    ],
)
def test_mlperfs_models_have_the_published_sizes(capfd, name, ranks, parameters, gib):
    document = planned(capfd, name)
    section = document["checkpoint"]
    assert section == planned(capfd, name, "--ranks", str(ranks))["checkpoint"]
    assert section["bytes_per_checkpoint"] == 14 * parameters == pytest.approx(gib * GIB, rel=0.001)
    assert (section["parameters"], section["count"], section["read_count"]) == (parameters, 10, 10)
    assert document["command"] == f"mpiexec -n {ranks} dlio run {name}"
    assert not [warning for warning in document["warnings"] if "do not fit" not in warning]
    assert sum(CheckpointLayout(dlio.load_workload(name), ranks).files(range(ranks)).values()) == 14 * parameters
    for other in (1, 2 * ranks):
        document = planned(capfd, name, "--ranks", str(other))
        assert document["checkpoint"]["bytes_per_checkpoint"] == 14 * parameters
        assert any("altered trial" in warning for warning in document["warnings"])


@pytest.mark.parametrize(
    ("name", "keys", "hosts", "ranks"),
    [
        ("llama_70b", {}, 1, 32),
        ("llama_70b", {}, 33, 64),
        ("llama3_70b", spread(data=2), 1, 16),
        ("llama3_70b", {"checkpoint.mode": "subset"}, 2, 2),
        ("megatron_deepspeed_LLNL", {}, 1, 32),
        ("megatron_deepspeed_LLNL", {"workflow.checkpoint": False}, 3, 3),
    ],
)
def test_a_plan_is_for_the_ranks_that_the_model_needs(name, keys, hosts, ranks):
    assert plan(dlio.load_workload(name, keys), None, Hosts(hosts, 64 * GIB)).ranks == ranks


def test_a_subset_of_an_mlperf_model_is_one_hosts_share():
    document = plan(dlio.load_workload("llama3_70b", {"checkpoint.mode": "subset"}), 8, HOSTS).to_json()
    section = document["checkpoint"]
    assert (section["ranks"], section["whole_ranks"]) == (8, 64)
    assert section["bytes_per_checkpoint"] == pytest.approx(section["whole_bytes"] / 8, rel=1e-6)
    assert any("a subset" in warning for warning in document["warnings"])


def test_every_byte_of_a_model_is_written_once_however_it_is_spread():
    for tensor, pipeline, data, stage in product((1, 2, 3), (1, 2, 3), (1, 3), range(4)):
        if stage < 3 or pipeline == 1:
            ranks = tensor * pipeline * data
            made = layout(ranks, SMALL | spread(tensor=tensor, pipeline=pipeline, zero_stage=stage))
            files = made.files(range(ranks))
            shares = [sum(made.files([rank]).values()) for rank in range(ranks)]
            assert sum(size for name, size in files.items() if "optim" in name) == 12 * PARAMETERS
            assert sum(files.values()) == sum(shares) == made.written_bytes() == 14 * PARAMETERS
            assert sum(map(bool, shares)) == (ranks if stage else tensor * pipeline)
            assert made.largest_share() == pytest.approx(max(shares), rel=0.001)


@pytest.mark.parametrize(
    ("model", "size"),
    [
        (SMALL | {"model.model_datatype": "int8", "model.optimizer_datatype": "bf16"}, 7 * PARAMETERS),
        (SMALL | plain(1000) | {"model.type": "transformer"}, 14 * PARAMETERS),
        (plain(1000), 1000),
        (plain(1000) | spread(zero_stage=1), 4000),
        (
            {"model.num_layers": 6, "model.layer_parameters": [10, 20], "model.optimization_groups": [100, 7]}
            | spread(tensor=2, pipeline=2, zero_stage=1),
            6 * 30 + 4 * 3 * 107,
        ),
    ],
)
def test_other_ways_to_give_a_size(model, size):
    made = layout(4, model)
    assert sum(made.files(range(4)).values()) == made.written_bytes() == size


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (spread(tensor=2), "needs a multiple of 2 ranks, not 1"),
        (spread(data=4), "needs 4 ranks, not 1.*checkpoint.mode=subset"),
        (spread(pipeline=4), "without a layer"),
        (spread(pipeline=2, zero_stage=3), "ZeRO 3 has no pipeline"),
        (spread(zero_stage=4), "zero_stage"),
        ({"checkpoint.mode": "subset"}, "Set model.parallelism.data"),
        ({"checkpoint.num_checkpoints_read": 2}, "no more than are written"),
        ({"checkpoint.num_checkpoints_write": 0}, "nothing to do"),
        ({"model.num_layers": 100_000, "model.transformer.hidden_size": 10**6}, "not enough space"),
        ({"model.transformer.hidden_size": 10**7, "checkpoint.writer": "torch"}, "of memory available"),
        ({"model.num_layers": None, "checkpoint.writer": "torch"}, "needs a model"),
    ],
)
def test_what_cannot_work_is_refused_before_any_write(tmp_path, keys, message):
    with pytest.raises(dlio.DlioError, match=message):
        dlio.run(dlio.load_workload(None, keys_for(1) | keys))
    assert not (tmp_path / "checkpoints").exists()


def test_dlios_llama_files_are_planned_and_run_when_scaled_down(samples_folder):
    files = sorted((samples_folder / "dlio-workloads").glob("llama*.yaml"))
    assert len(files) == 5
    for path in files:
        section = plan(dlio.load_workload(path), None, HOSTS).checkpoint.to_json()
        assert section["bytes_per_checkpoint"] == 14 * section["parameters"] > 100 * GIB
        smaller = SMALL | spread(tensor=1, pipeline=1) | {"checkpoint.time_between_checkpoints": 0}
        smaller |= {"checkpoint.num_checkpoints_write": 2, "checkpoint.num_checkpoints_read": 2}
        result = dlio.run(dlio.load_workload(path, smaller)).to_dict()["checkpoint"]
        assert (result["bytes_per_checkpoint"], result["bytes_read"]) == (14 * PARAMETERS, 28 * PARAMETERS)


def test_a_plan_for_ranks_that_do_not_fit_ends_with_a_command_that_runs(capfd):
    document = planned(capfd, "llama_70b", "--ranks", "8")
    assert document["warnings"][0].startswith("The checkpoints are planned for 32 ranks")
    assert document["command"] == "mpiexec -n 32 dlio run llama_70b"


def test_keys_for_reading_a_dataset_are_not_ignored_in_silence(capfd):
    keys = ["dataset.num_files_train", "reader.read_threads", "storage.added_latency", "storage.bandwidth_limit"]
    line = ["llama3_8b", *(f"{key}=2" for key in keys)]
    warnings = planned(capfd, *line, "checkpoint.num_checkpoints_read=0")["warnings"]
    assert f"Nothing is trained, so these have no effect: {', '.join(keys)}." in warnings
    warnings = planned(capfd, *line)["warnings"]  # The last two keys slow its restores.
    assert f"Nothing is trained, so these have no effect: {', '.join(keys[:2])}." in warnings
