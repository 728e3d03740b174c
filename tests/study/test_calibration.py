from pathlib import Path

import numpy as np
import pytest

import dlio
from dlio.cluster import Cluster
from dlio.meters.progress import SILENT
from dlio.study.calibration import calibrate
from dlio.workload.times import TimeDistribution
from tests.support import answer, error_of, generate, this_process, tree


def test_the_written_workload_draws_the_measured_times_and_needs_no_framework(tmp_path):
    keys = ["model.name=sensor_net", "model.threads=1", "dataset.record_length_bytes=900", "dataset.num_files_train=1"]
    keys += ["dataset.num_samples_per_file=8", "workflow.generate_data=true"]
    words = ["resnet50_h100", "framework=pytorch", "reader.batch_size=2", *keys, "--steps", 30]
    found = answer("calibrate", *words, via=this_process)
    assert (found["input"], found["steps"], list(tree())) == ("synthetic", 30, ["calibrated.yaml"])
    times = TimeDistribution.of(dlio.load_workload("calibrated.yaml"), "train.computation_time").draw(1, 30)
    assert sorted(times) == pytest.approx(found["model"]["latency_profile"], rel=1e-3)
    assert times.mean() == pytest.approx(found["model"]["latency_seconds"]["mean"], rel=1e-3)
    Path("torch.py").write_text("raise ImportError")
    result = answer("run", "calibrated.yaml", env={"PYTHONPATH": str(tmp_path)})
    assert (result["model"], result["train"]["samples"], result["workload"]["reader"]["read_threads"]) == (None, 40, 8)
    assert not [warning for warning in result["warnings"] if "no effect" in warning]
    before = tree()
    assert "calibrated.yaml exists" in error_of("calibrate", *keys, status=2, via=this_process)
    assert tree() == before


def test_a_dataset_that_is_here_is_used_and_an_evaluation_is_timed_too():
    generate(samples=4, num_files_eval=1)
    keys = {"model.name": "sensor_net", "reader.batch_size": 2, "workflow.evaluation": True}
    found = calibrate(dlio.load_workload(None, keys), 12, Cluster(), SILENT, synthetic=False)
    assert (found.input, found.steps) == ("files", 12)
    assert found.workload["evaluation"]["eval_time"] > 0
    assert found.workload["workflow"] == {"evaluation": True}


def test_a_shape_is_fitted_to_the_mean_and_the_deviation():
    keys = {"computation_time": 10, "computation_time_stdev": 2, "computation_time_shape": [1, 1, 1, 1, 6]}
    times = TimeDistribution.of(dlio.load_workload(None, {"train": keys}), "train.computation_time").draw(0, 500)
    assert np.sort(times.reshape(100, 5)).tolist() == [[9, 9, 9, 9, 14]] * 100
    assert len(set(times.reshape(100, 5).argmax(1))) == 5
