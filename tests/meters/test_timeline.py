import time
from types import SimpleNamespace

import numpy as np
import pytest

from dlio._native.steps import StepLoop
from dlio.meters.timeline import MOST_INTERVALS, Point, RankTimeline, ReadProgress, TimelineRecorder
from dlio.results.timeline import timeline_section
from tests.support import generate, run


def total(timeline, name):
    return sum(timeline[name]) * timeline["interval_seconds"]


def test_it_adds_up_to_the_run_and_shows_a_queue_that_slow_steps_leave_full():
    generate(files=2, samples=4, num_files_eval=1)
    result = run(
        workflow={"evaluation": True, "checkpoint": True},
        train={"computation_time": 0.02, "epochs": 2},
        reader={"prefetch_size": 8},
    )
    timeline = result["timeline"]
    evaluation = result["evaluation"]
    assert total(timeline, "samples_per_second") == pytest.approx(16 + evaluation["samples"], 1e-4)
    read = result["io"]["bytes_read"] + evaluation["io"]["bytes_read"]
    assert total(timeline, "bytes_per_second") == pytest.approx(read, 1e-4)
    assert 1 < max(timeline["queued_batches"]) <= 8
    assert [span["name"] for span in timeline["spans"]] == ["checkpoint", "epoch", "evaluation"] * 2


def test_slow_storage_leaves_the_queue_empty():
    generate(files=1, samples=8)
    timeline = run(reader={"access": "indexed"}, storage={"added_latency": 0.03})["timeline"]
    assert np.median(timeline["queued_batches"]) < 1


def test_a_long_request_is_spread_over_its_time():
    generate(files=1, samples=4, size=200_000)
    timeline = run(reader={"access": "indexed"}, storage={"bandwidth_limit": 10**6})["timeline"]
    assert np.median(timeline["bytes_per_second"]) > 0  # counted at its end, it would leave 3 in 4 intervals empty


def test_its_size_is_bounded():
    timeline = RankTimeline()
    steps = StepLoop()
    recorder = TimelineRecorder(timeline)
    epoch = SimpleNamespace(progress=lambda: ReadProgress(10), probe=list)
    for _ in range(3 * MOST_INTERVALS):
        with recorder.following(steps, epoch, "train", lambda _: None, foreign_loader=False) as begin:
            steps.began = time.perf_counter()
            begin()
    assert len(timeline.points) <= 2 * MOST_INTERVALS
    assert timeline.points[-1].bytes_read == 30 * MOST_INTERVALS


def test_ranks_are_merged():
    steady = RankTimeline(0, [Point(), Point(1000, 8000, 4000, 1000, 2000, 1000)])
    late = RankTimeline(0, [Point(), Point(500, 0, 0, 500, 0, 500), Point(1000, 1000, 1000, 1000, 500, 1000)])
    merged = timeline_section([steady, late], counted=True)
    half = MOST_INTERVALS // 2
    assert merged.samples_per_second == [2] * half + [3] * half
    assert merged.bytes_per_second == [8] * half + [10] * half
    assert merged.queued_batches == [2] * half + [3] * half
    assert merged.least_queued_batches == [0] * half + [2] * half
    assert timeline_section([steady], counted=False).bytes_per_second is None
    assert timeline_section([RankTimeline()], counted=True) is None
