"""Who is blamed for a wait: a real run's result, with the kernel's counts as other hosts would give them."""

import itertools
import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from dlio.meters import contention
from dlio.meters.timeline import RankTimeline
from dlio.results.models.io import Io
from dlio.results.models.run import Evaluation
from dlio.results.models.steps import Outage
from dlio.results.outages import find_outages
from dlio.results.verdict.judge import judge
from dlio.storage.engines.pread import Engine
from tests.support import BIN, generate, run, workload

CORES = sorted(os.sched_getaffinity(0))


@pytest.fixture
def waiting(monkeypatch):
    """The evidence of a run that waited for slow reads, on a host where nothing else ran."""
    judged = []
    monkeypatch.setattr("dlio.phases.train.phase.judge", lambda evidence: judged.append(evidence) or judge(evidence))
    generate(files=1, samples=10)
    run(reader={"access": "indexed"}, storage={"added_latency": 0.03}, train={"computation_time": 0.001})
    (evidence,) = judged
    update(evidence.io, cached_percent=0)
    update(evidence.ranks[0], cpu_seconds=0, late_seconds=0, core_wait_seconds=0, cores_busy_percent=5)
    return replace(evidence, settings=workload().loader_settings)


def update(model, **fields):
    assert fields.keys() <= vars(model).keys()
    vars(model).update(fields)


def with_times(evidence, **seconds):
    update(evidence.train, **seconds)
    return replace(evidence, time=replace(evidence.time, **seconds))


@pytest.mark.parametrize(
    ("busy_percent", "waited_share", "bound", "words"),
    [
        (5, 0, "storage", "that is the storage's limit"),
        (100, 0.05, "storage", "that is the storage's limit"),
        (100, 0.4, "client", "100% busy, other processes included"),
        (100, None, "client", "100% busy, other processes included"),
        (30, 0.8, "client", "waited for a core"),
    ],
)
def test_readers_that_wait_for_a_core_are_not_slow_storage(waiting, busy_percent, waited_share, bound, words):
    waited = waited_share and waited_share * waiting.time.seconds
    update(waiting.ranks[0], cores_busy_percent=busy_percent, core_wait_seconds=waited)
    verdict = judge(waiting)
    assert (verdict.bound, words in verdict.text) == (bound, True)


def test_a_limit_that_explains_the_wait_is_the_storage_s_on_a_busy_host_too(waiting):
    seconds = waiting.time.seconds
    update(waiting.ranks[0], cores_busy_percent=100, core_wait_seconds=seconds / 2)
    limited = workload(storage={"added_latency": 0.09 * seconds})
    assert judge(replace(waiting, settings=limited.loader_settings)).bound == "storage"


def test_an_outage_that_the_queue_absorbed_is_not_the_verdict(waiting):
    late = waiting.time.late_seconds + waiting.time.stall_seconds
    absorbed = with_times(waiting, late_seconds=late, stall_seconds=0, longest_stall_seconds=0)
    update(absorbed.train, outages=[Outage(started="then", start_seconds=0, seconds=2)])
    update(absorbed.ranks[0], late_seconds=late)
    assert judge(absorbed).bound == "client"


def test_an_evaluation_that_fell_short_is_told_apart(waiting):
    evaluation = waiting.train.extended(Evaluation, sustained_au_percent=29.4, dataset=None, index=None, io=None)
    assert "Evaluation fell short, at a sustained AU of 29.4%" in judge(replace(waiting, evaluation=evaluation)).text


def test_decoding_is_the_limit_where_reading_alone_would_keep_up(waiting):
    seconds = waiting.time.seconds
    decoding = with_times(waiting, compute_seconds=0.6 * seconds, stall_seconds=0.4 * seconds)
    update(decoding.train, sustained_au_percent=60)
    update(decoding.io, reading_seconds=0.55 * seconds, decode_seconds=0.45 * seconds)
    verdict = judge(decoding)
    assert (verdict.bound, "decoding" in verdict.text) == ("client", True)


def test_holes_are_neither_the_storage_nor_the_cache(waiting):
    update(waiting.io, unwritten_percent=100)
    verdict = judge(waiting)
    assert (verdict.bound, "sparse" in verdict.text, "memory" in verdict.text) == ("client", True, False)


def test_a_process_that_was_suspended_is_not_slow_storage(waiting):
    update(waiting.ranks[0], suspended_seconds=waiting.time.seconds)
    assert judge(waiting).bound == "client"


def test_the_kernel_counts_other_processes_and_the_wait_for_a_core():
    spin = f"import os; os.sched_setaffinity(0, [{CORES[0]}]); print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            os.sched_setaffinity(0, CORES[:1])
            before = contention.CoreUse.now()
            waited = contention.pipeline_core_wait_seconds()
            until = time.thread_time() + 0.1
            while time.thread_time() < until:
                pass
            time.sleep(0.2)
            assert contention.busy_percent([contention.CoreUse.now().since(before)]) > 95
            assert waited is None or contention.pipeline_core_wait_seconds() > waited
        finally:
            os.sched_setaffinity(0, CORES)
            other.kill()


def test_an_outage_is_named_with_its_time(monkeypatch):
    calls = itertools.count()
    read_here = Engine.read_here

    def hanging(engine, *arguments):
        if next(calls) == 2:
            engine._meter().begin(0)
            time.sleep(1.6)
        read_here(engine, *arguments)

    monkeypatch.setattr(Engine, "read_here", hanging)
    monkeypatch.setattr(Engine, "native_reader", lambda _: None)
    generate("npy", files=60, samples=1)
    result = run(train={"computation_time": 0.001})
    (outage,) = result["train"]["outages"]
    assert 1 <= outage["seconds"] <= result["train"]["seconds"]
    assert result["verdict"]["bound"] == "storage"
    assert "outage" in result["verdict"]["text"]
    assert outage["started"] in result["verdict"]["text"]
    assert "metadata" not in result["verdict"]["text"]


@pytest.mark.parametrize(
    ("histogram", "lengths"), [([[0.001, 0.002, 99], [3, 4, 2]], [4]), ([[0.001, 0.002, 9], [3, 4, 9]], [])]
)
def test_ranks_share_an_outage_and_storage_that_is_always_slow_has_none(histogram, lengths):
    timelines = [RankTimeline(0, silences={"train": [silence]}) for silence in ((1, 4), (2, 5))]
    outages = find_outages(timelines, "train", Io(read_histogram=histogram, open_histogram=[]), steps=None)
    assert [outage.seconds for outage in outages] == lengths


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
@pytest.mark.parametrize("readers", [1, 4])
def test_more_readers_than_cores_in_the_mask_are_noticed(readers):
    generate()
    line = [BIN / "dlio", "run", f"reader.read_threads={readers}", "--json"]
    done = subprocess.run(line, capture_output=True, check=True, preexec_fn=lambda: os.sched_setaffinity(0, CORES[:1]))
    result = json.loads(done.stdout)
    assert result["per_rank"][0]["host_cores"] <= 1
    assert any("--bind-to none" in warning for warning in result["warnings"]) == (readers > 1)
