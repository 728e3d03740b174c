"""A sleep or a spin lasts at least as long as it was told to, so these tests bound times from below only."""

import asyncio
import itertools
import json
import mmap
import os
import time

import numpy as np
import psutil
import pytest

import dlio
from dlio.meters.cache_residency import CacheResidency
from dlio.meters.process_tree import Usage
from dlio.meters.stats import EpochStats, PipelineStats, RankStats
from dlio.meters.timeline import SILENT_SECONDS
from dlio.results.stress import BatchCounts, stress_result
from dlio.results.verdict.evidence import LoaderCpu
from tests.support import generate, run, workload

BATCH = np.zeros((4, 10), np.float32)


def slow(count, seconds):
    for _ in range(count):
        time.sleep(seconds)
        yield BATCH


async def slow_async(count, seconds):
    for _ in range(count):
        await asyncio.sleep(seconds)
        yield BATCH


@pytest.mark.parametrize("in_a_loop", [False, True])
@pytest.mark.parametrize("source", [slow, slow_async])
def test_the_figures_of_a_loader_that_sleeps(source, in_a_loop, capfd):
    async def notebook():
        return dlio.stress(source(6, 0.02), step_seconds=0.005)

    result = (asyncio.run(notebook()) if in_a_loop else dlio.stress(source(6, 0.02), step_seconds=0.005)).to_dict()
    train = result["train"]
    first = result["train"]["first_stall_seconds"]
    assert (train["steps"], train["samples"], train["sample_bytes"]) == (6, 24, 6 * 160)
    assert min(first, train["step_stall_seconds"]["p50"]) > 0.019
    assert train["step_seconds"]["p50"] > 0.0049
    assert train["stall_seconds"] == pytest.approx(first + 5 * train["step_stall_seconds"]["mean"])
    assert train["seconds"] == pytest.approx(train["stall_seconds"] + train["compute_seconds"] + train["late_seconds"])
    assert train["compute_seconds"] == pytest.approx(6 * 0.005)
    assert 0 < train["au_percent"] < 100
    assert result["io"]["bytes_read"] is None
    assert json.loads(json.dumps(result)) == result
    assert (os.listdir(), capfd.readouterr()) == ([], ("", ""))


def test_fields_have_the_names_of_a_run():
    generate()
    ran = run()
    stressed = dlio.stress(dlio.Loader(workload(reader={"batch_size": 3}))).to_dict()
    assert set(stressed) - set(ran) == {"loader"}
    assert set(stressed["train"]) - set(ran["train"]) == {"step_stall_seconds", "last_stall_seconds"}
    assert set(stressed["io"]) == set(ran["io"])
    assert [stressed["train"][name] for name in ("steps", "samples", "sample_bytes")] == [4, 10, 3000]


def test_steps_takes_no_batch_too_many_and_closes_only_its_own_iterator():
    theirs = (np.zeros(count) for count in itertools.count(1))
    assert dlio.stress(theirs, steps=3).to_dict()["train"]["samples"] == 6
    assert len(next(theirs)) == 4
    generate("tfrecord", 2, 50, 40_000)
    loader = dlio.Loader(workload(reader={"queue_bytes": "100KiB"}))
    one = dlio.stress(loader, 0.001, 1).to_dict()["train"]
    assert (one["au_percent"], one["step_stall_seconds"]["p99"]) == (None, None)
    with pytest.raises(dlio.DlioError, match="closed"):
        next(loader)


def test_tasks_of_the_callers_loop_run_during_a_step_and_it_can_be_cancelled():
    async def main():
        queue = asyncio.Queue(1)
        made = []

        async def produce():
            while True:
                made.append(await queue.put(BATCH))

        async def batches():
            while True:
                yield await queue.get()

        producer = asyncio.create_task(produce())
        assert (await dlio.stress_async(batches(), 0.002, 5)).to_dict()["train"]["samples"] == 20
        assert len(made) == 6  # the last came while the fifth step was taken
        for step_seconds in (0, 1000):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(dlio.stress_async(batches(), step_seconds), 0.05)
        producer.cancel()

    asyncio.run(main())


class Leaky:
    """Each sample costs its worker 10 ms of CPU time, and 2 MiB that it never frees."""

    def __init__(self):
        self.kept = []

    def __len__(self):
        return 80

    def __getitem__(self, number):
        self.kept.append(np.ones(2 << 20, np.uint8))
        until = time.process_time() + 0.01
        while time.process_time() < until:
            pass
        return np.zeros(3), number


@pytest.mark.parametrize("steps", [None, 35])
def test_the_cpu_and_memory_of_workers_count(steps):
    from torch.utils.data import DataLoader

    others = psutil.Process().children(recursive=True)  # such as the S3 server, which counts whenever it stirs
    result = dlio.stress(DataLoader(Leaky(), 2, num_workers=2), 0.04, steps).to_dict()
    loader = result["loader"]
    samples = result["train"]["samples"]
    assert samples == 2 * (steps or 40)
    assert 2 <= loader["workers"] <= 2 + len(others)
    assert loader["cpu_seconds"] > 0.009 * samples
    assert loader["peak_memory_bytes"] > loader["memory_growth_bytes"] > 20 << 20


def test_a_leak_shows_though_the_loader_frees_it_as_it_ends_and_a_slow_end_is_reported():
    def leaking():
        kept = []
        for _ in range(20):
            time.sleep(0.002)
            kept.append(mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
            yield BATCH
        time.sleep(0.3)

    result = dlio.stress(leaking()).to_dict()
    assert result["loader"]["memory_growth_bytes"] == pytest.approx(19 << 20, rel=0.2)
    assert result["train"]["last_stall_seconds"] >= 0.3
    assert any("to end" in warning for warning in result["warnings"])


def test_samples_are_counted_or_null():
    import tensorflow as tf
    import torch

    def counts(batch, **options):
        train = dlio.stress([batch], **options).to_dict()["train"]
        return train["samples"], train["sample_bytes"]

    assert counts({"x": BATCH, "y": np.zeros(4, np.uint8)}) == (4, 164)
    assert counts([torch.zeros(4, 10), torch.zeros(4)]) == (4, 176)
    assert counts((tf.zeros((4, 10)), tf.constant(["a"] * 4))) == (4, None)
    assert counts([np.zeros(5, np.uint8)] * 3) == (3, 15)
    assert counts([b"ab", b"c"]) == (2, 3)
    assert counts([torch.zeros(4)] * 2) == (None, 32)  # two samples, or four pairs
    assert counts([{"a": torch.zeros(8)}, {"b": torch.zeros(8)}])[0] is counts([("a",) * 8, ("b",) * 8])[0] is None
    assert counts(object(), samples_in=lambda _: 7) == (7, None)
    unknown = dlio.stress([object()]).to_dict()
    assert unknown["train"]["samples_per_second"] is None
    assert "samples_in" in unknown["warnings"][0]


@pytest.mark.parametrize(
    ("stall", "own_cpu", "worker_cpu", "bound", "words"),
    [
        (0.05, 0.05, 0, "compute", "kept up"),
        (0.6, 0.5, 0, "client", "own thread"),
        (0.6, 0, 0.8, "client", "more workers"),
        (0.6, 0.1, 0.2, "storage", "was waiting"),
    ],
)
def test_the_verdict(stall, own_cpu, worker_cpu, bound, words):
    usage = Usage(own_cpu + worker_cpu, worker_cpu, bool(worker_cpu), None, None)
    verdict = judged([stall / 100] * 100, (1 - stall) / 100, usage=usage, stall_cpu_seconds=own_cpu)["verdict"]
    assert (verdict["bound"], words in verdict["text"]) == (bound, True)


def judged(stalls, step=0.01, late=0, usage=Usage(0, 0, 0, None, None), stall_cpu_seconds=0):  # noqa: B008
    """Return the result of steps that waited so long for their batches."""
    epoch = EpochStats(PipelineStats(CacheResidency()), 0, foreign_loader=True)
    stats = RankStats([epoch])
    silences = stats.timeline.silences.setdefault("train", [])
    for stall in stalls:
        if stall >= SILENT_SECONDS and epoch.samples:
            silences.append((epoch.began, epoch.began + stall))
        epoch.count_step(step, stall, stall + step + late)
        epoch.note_arrival()
    return stress_result(stats, BatchCounts(), LoaderCpu(usage, stall_cpu_seconds, 0, 0)).to_json()


@pytest.mark.parametrize("buffered", [0, 100, 850, 1000])
def test_a_shuffle_buffer_does_not_raise_the_sustained_au(buffered):
    """The loader needs 16 ms for a batch, and fills its buffer before it gives the first."""
    result = judged([0.016 * buffered, *[0.006] * (1000 - buffered), *[0] * buffered][:1000])
    assert result["train"]["sustained_au_percent"] == pytest.approx(62.5, abs=0.5)
    assert result["verdict"]["bound"] == "storage"


def test_a_loader_that_is_only_slow_to_start_keeps_up():
    result = judged([3, 0.2, *[0.0001] * 998])
    assert result["train"]["sustained_au_percent"] > 96
    assert result["verdict"]["bound"] == "compute"


def test_a_start_that_outlasts_the_steps_gets_both_readings():
    text = judged([1, *[0] * 59])["verdict"]["text"]
    assert (
        "filling a buffer, a long run could fall to an AU of 60.0%; if it was only starting, it would keep 100.0%"
        in text
    )


def test_a_queue_that_was_full_before_the_call_does_not_raise_the_sustained_au():
    assert judged([*[0] * 400, *[0.006] * 600])["train"]["sustained_au_percent"] == pytest.approx(62.5)


def test_late_steps_are_the_client_s():
    result = judged([0] * 100, late=0.01)
    assert (result["train"]["au_percent"], result["train"]["late_seconds"]) == pytest.approx((50, 1))
    assert result["verdict"]["bound"] == "client"


def test_a_worker_that_takes_turns_with_this_process_is_not_storage():
    usage = Usage(0.9, 0.45, 1, None, None, own_cpu_seconds=0.45)
    assert judged([0.01] * 100, step=0, usage=usage)["verdict"]["bound"] == "client"


def test_one_long_silence_is_an_outage_and_a_slow_loader_has_none():
    result = judged([*[0] * 100, 3, *[0] * 100])
    (outage,) = result["train"]["outages"]
    assert (outage["start_seconds"], outage["seconds"]) == pytest.approx((1, 3))
    assert "outage" in result["verdict"]["text"]
    assert judged([3] * 50)["train"]["outages"] == []


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_loader_that_really_hangs_has_an_outage(kind):
    def hanging():
        for number in range(40):
            time.sleep(1.6 if number == 20 else 0)
            yield BATCH

    async def hanging_async():
        for number in range(40):
            await asyncio.sleep(1.6 if number == 20 else 0)
            yield BATCH

    train = dlio.stress(hanging() if kind == "plain" else hanging_async(), 0.001).to_dict()["train"]
    (outage,) = train["outages"]
    assert 1 <= outage["seconds"] <= train["seconds"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((5,), "not int"),
        (([],), "no batch"),
        (("/data/images",), "not str"),
        (([1], -1), "step_seconds"),
        (([1], float("nan")), "step_seconds"),
        (([1], "1"), "step_seconds"),
        (([1], 0, 0), "steps must"),
        (([1], 0, 1.5), "steps must"),
    ],
)
def test_bad_input(arguments, words):
    with pytest.raises(dlio.DlioError, match=words):
        dlio.stress(*arguments)


def test_the_loaders_exception_passes_through():
    async def broken():
        yield BATCH
        raise KeyError("mine")

    for loader in (broken(), ({0: BATCH}[number] for number in range(2))):
        with pytest.raises(KeyError):
            dlio.stress(loader)
