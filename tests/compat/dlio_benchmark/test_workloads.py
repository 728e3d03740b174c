import json
import os
from datetime import datetime
from pathlib import Path

import pytest

import dlio
from dlio.planner import Hosts, plan
from dlio.workload import preset_names
from dlio.workload.keys import value_of
from dlio.workload.schema import declared_keys

HOSTS = Hosts(1, 64 << 30)
# Where a preset says more than DLIO's file of its name, or leaves out what has no effect there.
OWN_WORDS = (
    "reader.drop_last",
    "metric.size_rule",
    "profiling.profiler",
    "model.name",
    "model.type",
    "checkpoint.type",
)
LEFT_OUT = (("dlrm", "dataset.num_files_eval"), ("resnet50", "dataset.record_length_bytes_resize"))


def load(text, **overrides):
    Path("w.yaml").write_text(text)
    return dlio.load_workload("w.yaml", overrides)


@pytest.mark.parametrize("name", preset_names())
def test_a_presets_plan_loads_as_the_same_workload_and_has_no_idle_key(name, monkeypatch):
    space = os.statvfs(".")
    monkeypatch.setattr(os, "statvfs", lambda _: space)  # a warning gives the free space, which other tests change
    planned = plan(dlio.load_workload(name), None, HOSTS).to_json()
    assert not [warning for warning in planned["warnings"] if "no effect" in warning and not name.startswith("llama_")]
    Path("plan.json").write_text(json.dumps(planned))
    assert plan(dlio.load_workload("plan.json"), None, HOSTS).to_json() == planned


def test_presets_mean_what_dlios_files_of_their_names_mean(samples_folder):
    files = [path for path in (samples_folder / "dlio-workloads").iterdir() if not path.stem.endswith("_s3")]
    assert len(files) > 10
    for path in files:
        ours = dlio.load_workload(path.stem)
        theirs = dlio.load_workload(path)
        for key, _ in declared_keys():
            if key not in OWN_WORDS and (path.stem.split("_")[0], key) not in LEFT_OUT:
                assert str(value_of(ours, key)) == str(value_of(theirs, key)).rstrip("/"), (path.stem, key)


@pytest.mark.parametrize(
    ("name", "files", "each", "size", "batch", "seconds", "threads", "epochs", "au"),
    [
        ("unet3d_a100", 168, 1, 146_600_628, 7, 0.636, 4, 5, 0.9),
        ("unet3d_b200", 7200, 1, 146_600_628, 7, 0.162, 4, 5, 0.9),
        ("resnet50_a100", 1024, 1251, 114_660, 400, 0.435, 8, 5, 0.9),
        ("cosmoflow_a100", 524_288, 1, 2_828_486, 1, 0.00551, 4, 5, 0.7),
        ("retinanet_b200", 1_170_301, 1, 322_957, 24, 0.04755, 8, 8, 0.85),
        ("retinanet_mi355", 1_170_301, 1, 322_957, 32, 0.0634, 8, 8, 0.85),
        ("flux_b200", 4296, 288, 2_164_832, 48, 1.35, 8, 1, 0.9),
        ("flux_mi355", 4296, 288, 2_164_832, 72, 2.025, 8, 1, 0.9),
        ("dlrm_b200", 1024, 4_718_592, 761, 16_384, 0.000375, 4, 1, 0.7),
        ("dlrm_mi355", 1024, 4_718_592, 761, 16_384, 0.0005625, 4, 1, 0.7),
    ],
)
def test_mlperf_presets_have_the_published_figures(name, files, each, size, batch, seconds, threads, epochs, au):
    keys = plan(dlio.load_workload(name), 1, HOSTS).workload
    dataset = keys["dataset"]
    reader = keys["reader"]
    train = keys["train"]
    assert (dataset["num_files_train"], dataset["num_samples_per_file"], dataset["record_length_bytes"]) == (
        files,
        each,
        size,
    )
    assert (reader["batch_size"], reader["read_threads"], reader["drop_last"]) == (batch, threads, True)
    assert (train["computation_time"], train["epochs"]) == (seconds, epochs)
    assert (keys["metric"]["au"], keys["metric"]["size_rule"]) == (au, "mlperf")


def test_defaults_apply_in_order():
    Path("base.yaml").write_text("defaults: [resnet50_h100]\nreader: {batch_size: 2, read_threads: 3}\n")
    assert load("defaults: [base]\nreader: {batch_size: 5}").reader.batch_size == 5
    last = load("defaults: [_self_, base]\nreader: {batch_size: 5, prefetch_size: 9}")
    assert (last.reader.batch_size, last.reader.prefetch_size, last.train.computation_time) == (2, 9, 0.224)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: [w.yaml]", "circle"),
        ("defaults: [resnet5_h100]", "nearest preset is resnet50_h100"),
        ("defaults: [{override hydra: x}]", "should list presets"),
        ("model: {name: '${workload.model.type}', type: 'a${workload.model.name}'}", "refers to itself"),
        ("model: {name: '${oc.env:NOT_SET_ANYWHERE}'}", "which is not set"),
        ("model: {name: '${workload.no.such}'}", "which is not set"),
        ("reader: {data_loader_classname: my.Loader}", "plug-in"),
    ],
)
def test_what_cannot_be_followed_is_refused(text, message):
    with pytest.raises(dlio.DlioError, match=message):
        load(text)


def test_interpolations(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/s")
    loaded = load(
        "model: {name: m}\n"
        "dataset: {data_folder: '${oc.env:SCRATCH}/${workload.model.name}/${oc.env:NOT_SET_ANYWHERE,x}'}\n"
        "reader: {batch_size_eval: '${workload.reader.batch_size}'}\noutput: {folder: 'o${now:%Y}'}",
        **{"reader.batch_size": 6},
    )
    assert (loaded.dataset.data_folder, loaded.reader.batch_size_eval) == ("/s/m/x", 6)
    assert loaded.output.folder == f"o{datetime.now().year}"


def test_dlios_other_words():
    loaded = load(
        "data_reader: {data_loader: pytorch, read_threads: 0, computation_threads: 0}\n"
        "output: {metric: {exclude_end_steps: 2}}\ndataset: {record_length_resize: 9, hdf5: {chunk_dims: [2]}}\n"
        "profiling: {iostat_devices: sda}"
    )
    assert (loaded.reader.read_threads, loaded.reader.computation_threads, loaded.train.overlap) == (1, None, False)
    assert (loaded.metric.exclude_end_steps, loaded.dataset.record_length_bytes_resize) == (2, 9)
    assert (loaded.dataset.chunk_dims, loaded.profiling.iostat_devices) == ((2,), ("sda",))
    assert load("reader: {data_loader: tensorflow, read_threads: 0}").train.overlap
    assert load("dataset: {format: synthetic}").reader.data_loader == "synthetic"


def test_each_of_dlios_files_runs_when_scaled_down(samples_folder):
    files = [path for path in (samples_folder / "dlio-workloads").iterdir() if not path.stem.endswith("_s3")]
    trained = 0
    for path in files:
        assert plan(dlio.load_workload(path), None, HOSTS).schema == 1
        if not dlio.load_workload(path).workflow.train:
            continue  # checkpoints alone, which their own tests run
        dataset = {"num_files_train": 2, "num_files_eval": 2, "num_samples_per_file": 4, "record_length_bytes": 2048}
        dataset |= {"record_length_bytes_stdev": 0, "data_folder": f"data/{path.stem}"}
        keys = {f"dataset.{name}": value for name, value in dataset.items()}
        keys |= {"reader.batch_size": 2, "reader.batch_size_eval": 2, "train.epochs": 2, "train.computation_time": 1e-3}
        keys |= {"evaluation.eval_time": 1e-3, "workflow.generate_data": True, "workflow.checkpoint": False}
        assert dlio.run(dlio.load_workload(path, keys)).to_dict()["train"]["samples"] == 16, path.stem
        trained += 1
    assert trained >= 8
