"""The account of time: on a simulated clock, and in real runs by bounds that no load on the machine can break."""

import json
import random
from pathlib import Path

import pytest

from dlio._native.clock import Waiter
from dlio.compat.dlio_benchmark.result_summary import dlio_summary
from dlio.meters.batch_arrivals import BatchArrivals
from dlio.report.charts import of_run
from dlio.report.results import from_result
from dlio.results.models.run import RunResult
from dlio.results.time_breakdown import PARTS
from tests.results.simulation import World, simulate
from tests.support import generate, run, summary_of, workload

SAMPLE_BYTES = 1000
SLACK = 1 + 1e-9


def drawn(seed):
    """Generate a dataset, and return a workload and its world."""
    pick = random.Random(seed).choice
    name = ["tfrecord", "hdf5", "npz", "npy", "csv", "parquet", "webdataset", "indexed_binary"][seed % 8]
    generate(name, files=pick([6, 6, 7]), samples=pick([16, 40]), size=SAMPLE_BYTES)
    batch = pick([1, 4])
    accelerators = pick([1, 1, 2])
    keys = workload(
        workflow={"checkpoint": pick([False, True])},
        checkpoint={"steps_between_checkpoints": pick([1, 3, None])},
        reader={
            "access": pick(["stream", "stream", "indexed"]),
            "batch_size": batch,
            "sample_shuffle": pick(["off", "seed", "seed"]),
            "shuffle_size": pick([5, 30, 1000]),
        },
        train={
            "epochs": pick([1, 3]),
            "computation_time": 1,
            "computation_time_stdev": pick([0, 0, 0.3, 2]),
            "accelerators_per_rank": accelerators,
        },
    )
    link = pick([0.3, 0.7, 0.95, 4, 40]) * batch * accelerators * SAMPLE_BYTES
    return keys, World(pick([1, 2, 3]), link, accelerators * pick([2, 16]), pick([0.01, 5]), pick([0, 0, 0.5]))


@pytest.mark.parametrize("seed", range(64))
def test_the_parts_add_up_to_the_wall_time_and_no_rate_exceeds_the_limit(monkeypatch, seed):
    keys, world = drawn(seed)

    result, wall_seconds = simulate(monkeypatch, keys, world)

    train = result["train"]
    assert sum(train[part] for part in PARTS) == pytest.approx(wall_seconds)
    assert sum(epoch[part] for epoch in train["epochs"] for part in PARTS) == pytest.approx(wall_seconds)
    assert train["seconds"] + (result["checkpoint"]["blocked_seconds"] or 0) == pytest.approx(wall_seconds)
    assert train["goodput_percent"] == pytest.approx(100 * train["compute_seconds"] / wall_seconds)
    assert (train["late_seconds"] > 1e-9) == bool(world.most_late_seconds)

    limit = world.ranks * world.link_bytes_per_second * SLACK
    stored_bytes = result["io"]["bytes_read"] / train["samples"]
    metric = json.loads(Path("output/summary.json").read_text())["metric"]
    assert result["io"]["bytes_per_second"] <= limit
    assert train["samples_per_second"] * stored_bytes <= limit
    assert max(epoch["bytes_per_second"] for epoch in train["epochs"]) <= limit
    assert metric["train_io_mean_MB_per_second"] * 2**20 <= limit

    assert train["sustained_au_percent"] <= train["au_percent"] <= 100 * SLACK
    if world.ranks == 1:
        ceiling = 100 * train["compute_seconds"] / (result["io"]["bytes_read"] / limit)
        assert train["sustained_au_percent"] <= ceiling * SLACK
    if train["sustained_au_percent"] < 90 or train["checkpoint_seconds"] > train["compute_seconds"] / 9:
        assert result["verdict"]["bound"] != "compute"


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("steps_between_checkpoints", [None, 2])
@pytest.mark.parametrize("shuffle_size", [1, 30, 1000])
def test_sustained_au_is_the_known_answer_whatever_the_head_start(
    monkeypatch, ranks, steps_between_checkpoints, shuffle_size
):
    generate("tfrecord", files=4, samples=25, size=SAMPLE_BYTES)
    keys = workload(
        workflow={"checkpoint": bool(steps_between_checkpoints)},
        checkpoint={"steps_between_checkpoints": steps_between_checkpoints},
        reader={"sample_shuffle": "seed", "shuffle_size": shuffle_size},
        train={"computation_time": 1, "epochs": 2},
    )
    stored_bytes = Path(next(Path("data/train").iterdir())).stat().st_size / 25

    result, _ = simulate(monkeypatch, keys, World(ranks, 0.7 * stored_bytes, 8, 10, 0))

    assert result["train"]["sustained_au_percent"] == pytest.approx(70, abs=0.01)
    assert result["train"]["au_percent"] > 70
    assert result["verdict"]["bound"] != "compute"


@pytest.mark.parametrize(("seconds", "bound"), [(0.1, "compute"), (1, "checkpoint"), (20, "checkpoint")])
def test_checkpoints_that_hold_training_up_are_the_verdict(monkeypatch, seconds, bound):
    generate("tfrecord", files=2, samples=10, size=SAMPLE_BYTES)
    keys = workload(
        workflow={"checkpoint": True}, checkpoint={"steps_between_checkpoints": 2}, train={"computation_time": 1}
    )

    result, _ = simulate(monkeypatch, keys, World(1, 1e12, 8, seconds, 0))

    assert result["train"]["goodput_percent"] == pytest.approx(100 * 2 / (2 + seconds))
    assert result["verdict"]["bound"] == bound


def test_the_summary_the_verdict_and_the_page_give_one_share(monkeypatch):
    generate("tfrecord", files=4, samples=10, size=SAMPLE_BYTES)
    keys = workload(workflow={"checkpoint": True}, train={"computation_time": 1})

    result, wall_seconds = simulate(monkeypatch, keys, World(2, 300, 2, 10, 0.1))

    share = f"{result['train']['stall_seconds'] / wall_seconds:.1%}"
    bars = of_run(from_result(Path("result.json"), RunResult.from_json(result)))["time"][0]["shares"]
    assert f"{share} waiting for data" in " ".join(summary_of(result).split())
    assert f"waited for data for {share}" in result["verdict"]["text"]
    assert next(bar["text"] for bar in bars if bar["name"] == "Waiting for data").startswith(share)


@pytest.mark.parametrize("stdev", [0, 0.0001])
def test_a_step_counts_only_the_time_that_it_was_asked_to_take(monkeypatch, stdev):
    """A signal handler or a busy core makes a step end late. Here it is the check that a long wait makes."""
    monkeypatch.setattr(
        "dlio.compute.emulated.Waiter", lambda busy, usual, _: Waiter(busy, usual, lambda: Waiter(False).wait(0.25))
    )
    generate(files=1, samples=3)

    result = run(train={"computation_time": 0.11, "computation_time_stdev": stdev})

    train = result["train"]
    assert train["compute_seconds"] == pytest.approx(0.33, abs=0.002)
    assert train["late_seconds"] > 0.5
    assert train["au_percent"] < 40
    assert result["verdict"]["bound"] == "client"


@pytest.mark.parametrize(
    "keys",
    [
        {"workflow": {"checkpoint": True}, "checkpoint": {"steps_between_checkpoints": 10, "keep_last": 1}},
        {"reader": {"sample_shuffle": "seed", "shuffle_size": 50}},
        {"reader": {"sample_shuffle": "seed"}, "train": {"computation_time": 0.002, "overlap": False}},
    ],
)
def test_the_real_readers_get_no_head_start(keys):
    generate(files=2, samples=30, size=10_000)

    result = run(**{"train": {"computation_time": 0.002}, "storage": {"bandwidth_limit": 2.5e6}} | keys)

    assert result["io"]["bytes_per_second"] <= 2.5e6
    assert result["train"]["samples_per_second"] <= 250
    assert result["train"]["sustained_au_percent"] <= (50 if result["workload"]["train"]["overlap"] else 100 / 3)


def test_an_epoch_that_is_cut_short_is_not_charged_for_filling_its_shuffle_buffer():
    generate(files=2, samples=100, size=1000)
    reader = {"sample_shuffle": "seed", "shuffle_size": 150}

    result = run(reader=reader, train={"computation_time": 0.001, "total_training_steps": 10})

    assert result["train"]["loading_seconds"] == pytest.approx(result["io"]["active_seconds"] / 16)


@pytest.mark.parametrize(("samples", "seconds"), [(1, 0.001), (5, 0)])
def test_an_au_that_was_not_measured_does_not_fail_in_the_summary(samples, seconds):
    generate(files=1, samples=samples)
    run(train={"computation_time": seconds})
    assert json.loads(Path("output/summary.json").read_text())["metric"]["train_au_meet_expectation"] is None


@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize(("step_seconds", "refill_seconds"), [(1, 0), (2, 2)])
def test_a_foreign_loader_refills_its_queue_in_a_pause_only_if_steps_waited(steps, step_seconds, refill_seconds):
    arrivals = BatchArrivals()
    counted = max(steps - 1, 1)
    arrivals.note(steps * step_seconds, counted * step_seconds, counted)
    assert arrivals.refill_seconds(60, steps, queue_steps=3) == refill_seconds * min(steps, 3)


def test_the_summary_gives_no_more_bytes_than_compressed_files_hold():
    generate(files=2, samples=20, size=20_000, compression="gzip", compress_ratio=10)
    result = run(storage={"bandwidth_limit": 10**6})
    for epoch in (result["train"]["epochs"][0], result["train"]["epochs"][0] | {"bytes_per_second": None}):
        result["train"]["epochs"] = [epoch]
        assert dlio_summary(RunResult.from_json(result))["metric"]["train_io_mean_MB_per_second"] * 2**20 <= 10**6
