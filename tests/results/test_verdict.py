"""Each run is built to have one bound, by a margin that a busy machine does not close."""

import json
from types import SimpleNamespace

import pytest

from dlio.results.ranks import find_straggler
from tests.support import answer, generate, program, run


def test_compute():
    generate("hdf5", 1, 10)
    verdict = run(train={"computation_time": 0.1})["verdict"]
    assert verdict["bound"] == "compute"
    assert "computed for" in verdict["text"]


@pytest.mark.parametrize("ranks", [1, 4])
def test_storage_even_where_ranks_wait_for_each_others_data(ranks):
    generate("tfrecord", 4, 100, 10_000)
    result = answer("run", "storage.bandwidth_limit=2MB/s", "train.computation_time=0.0005", ranks=ranks)
    assert (result["verdict"]["bound"], result["straggler"]) == ("storage", None)


def test_waiting_that_au_leaves_out_is_told_apart():
    generate("hdf5", 1, 8)
    result = run(storage={"added_latency": 0.05}, reader={"read_threads": 1}, train={"computation_time": 0.001})
    share = result["train"]["first_stall_seconds"] / result["train"]["seconds"]
    assert f"({share:.1%} for an epoch's first batch, which AU leaves out)" in result["verdict"]["text"]


@pytest.mark.parametrize("cache", ["keep", "evict"])
def test_client(cache):
    generate("csv", 1, 200, 20_000, compression="bz2")
    verdict = run(reader={"cache": cache}, train={"computation_time": 0.0001})["verdict"]
    assert verdict["bound"] == "client"
    assert "decoding" in verdict["text"]


def test_sync_from_steps_that_vary():
    generate("hdf5", 1, 90)
    verdict = answer("run", "train.computation_time=0.02", "train.computation_time_stdev=0.02", ranks=3)["verdict"]
    assert verdict["bound"] == "sync"
    assert "steps vary" in verdict["text"]


def test_sync_from_uneven_shares():
    generate("tfrecord", 3, 10)
    result = answer("run", "train.computation_time=0.04", ranks=2)
    assert result["verdict"]["bound"] == "sync"
    assert (result["straggler"]["rank"], result["straggler"]["cause"]) == (0, "share")


@pytest.mark.parametrize("cause", ["data", "compute"])
def test_a_straggler_is_named(cause):
    generate("hdf5", 1, 45)
    result = json.loads(program("straggling.py", cause, ranks=3).stdout)
    assert (result["straggler"]["rank"], result["straggler"]["cause"]) == (1, cause)
    assert result["verdict"]["bound"] == "sync"
    assert "Rank 1, on " in result["verdict"]["text"]
    assert any("straggled" in warning for warning in result["warnings"])


def test_of_ranks_that_read_equally_fast_the_one_that_stalls_is_no_straggler():
    alike = {"host": "a", "samples": 9, "compute_seconds": 1, "late_seconds": 0, "active_seconds": 9}
    ranks = [SimpleNamespace(**alike, rank=number, stall_seconds=9 * number) for number in range(2)]
    assert find_straggler(ranks, 10) is None


@pytest.mark.parametrize(
    ("keys", "bound", "words"),
    [
        ("storage.added_latency=0.03", "storage", "more reader.read_threads"),
        ("storage.added_latency=0.03 storage.bandwidth_limit=1TB", "storage", "slowed by storage.added_latency"),
        ("storage.bandwidth_limit=5MB reader.file_access=collective", "storage", "slowed by storage.bandwidth_limit"),
        ("reader.preprocess_time=0.03 reader.computation_threads=1", "client", "more reader.computation_threads"),
    ],
)
def test_ranks_that_are_alike(keys, bound, words):
    generate("npz", 4, 12, 100_000)
    result = answer("run", *keys.split(), "train.computation_time=0.002", ranks=2)
    assert (result["verdict"]["bound"], result["straggler"]) == (bound, None)
    assert words in result["verdict"]["text"]


def test_a_slowing_that_changes_nothing_does_not_hide_the_cache():
    generate("hdf5", 1, 20, 1_000_000)
    result = run(storage={"added_latency": 1e-7})
    assert result["verdict"]["bound"] == "client"
    assert any("from this host's memory" in warning for warning in result["warnings"])


@pytest.mark.parametrize("steps", [1, 2])
def test_one_or_two_steps_give_no_false_zero(steps):
    generate("npz", 1, steps)
    result = run(train={"computation_time": 0.01})
    train = result["train"]
    io = result["io"]
    assert train["au_percent"] is None if steps == 1 else train["au_percent"] > 0
    figures = [train["samples_per_second"], io["bytes_per_second"], result["per_rank"][0]["cpu_seconds"]]
    for spread in (train["step_seconds"], io["read_seconds"], io["open_seconds"]):
        figures += spread.values()
    assert min(figures) > 0


@pytest.mark.parametrize("shuffle", ["off", "seed"])
def test_advice_fits_the_settings(shuffle):
    generate("tfrecord", 1, 2)
    result = run(reader={"sample_shuffle": shuffle, "preprocess_time": 0.05}, train={"computation_time": 0.001})
    assert "if there are cores" not in result["verdict"]["text"]  # preprocessing sleeps
    (warning,) = (text for text in result["warnings"] if "first batch" in text)
    assert ("shuffle buffer" in warning) == (shuffle == "seed")
