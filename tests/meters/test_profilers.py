import json
import os
from pathlib import Path

import pytest

import dlio
from dlio.cli.run_summary import _profile_rows
from dlio.phases.profiling import _blind_spot
from dlio.results.models.io import Io
from dlio.results.models.timeline import DarshanCounts, ProfilerOutput
from tests.support import answer, command, generate, run, workload

ON = {"profiling": True}
LIBRARY = os.environ.pop("DLIO_DARSHAN", None)  # no other test is to preload it


def test_tensorboard_reads_the_scalars():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    generate(num_files_eval=1)
    result = run(workflow=ON | {"evaluation": True}, train={"epochs": 3, "computation_time": 0.004})
    events = EventAccumulator(result["profile"]["folder"]).Reload()
    timeline = result["timeline"]
    for section, name in (("train", "au_percent"), ("evaluation", "samples_per_second")):
        scalars = {scalar.step: scalar.value for scalar in events.Scalars(f"{section}/{name}")}
        assert scalars == pytest.approx({n: epoch[name] for n, epoch in enumerate(result[section]["epochs"], 1)})
    scalars = events.Scalars("timeline/bytes_per_second")
    assert [scalar.value for scalar in scalars] == pytest.approx(timeline["bytes_per_second"])
    assert [scalar.step for scalar in scalars] == [round(1000 * seconds) for seconds in timeline["seconds"]]
    assert scalars[0].wall_time - timeline["unix_seconds"] == pytest.approx(timeline["seconds"][0], abs=1e-5)


def test_the_2020_flags_go_on_without_darshan_or_tensorflow():
    done = command("-nf", 1, "-sf", 2, "-p", 1, "-l", "logs", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "set DLIO_DARSHAN=/path/to/libdarshan.so" in done.stderr
    assert " tensorflow" not in done.stderr.replace("dlio.compute.tensorflow", "")
    assert " tensorboard" not in done.stderr
    (folder,) = Path("logs").iterdir()
    assert sorted(path.name[:11] for path in folder.iterdir()) == ["events.out.", "trace-rank0"]
    assert f"tensorboard --logdir {folder}" in done.stdout


def test_iostat_is_the_monitor():
    generate()
    result = run(workflow=ON, profiling={"profiler": "iostat", "iostat_devices": "/dev/absent"})
    assert result["monitor"][0]["disk_read_bytes_per_second"] is None
    assert "profiling.iostat_devices names absent, which is no disk of this host." in result["warnings"]


def test_nothing_is_profiled_unasked():
    generate()
    result = run(profiling={"profiler": "all"})
    assert (result["profile"], result["monitor"], Path("logdir").exists()) == (None, None, False)
    assert "profiling.profiler has no effect: workflow.profiling is false." in result["warnings"]


def profiled_steps(framework, device):
    keys = {"workflow": ON, "profiling": {"profiler": "tensorboard", "steps": 2}, "framework": framework}
    keys |= {"train": {"compute": "model", "total_training_steps": 4}, "reader.data_loader": "synthetic"}
    keys |= {"model": {"name": "sensor_net", "device": device}}
    result = dlio.run(dlio.load_workload(None, keys)).to_dict()
    pause = next(span for span in result["timeline"]["spans"] if span["name"] == "profiler")
    assert result["train"]["steps"] == 4
    elapsed = result["train"]["seconds"] + pause["end_seconds"] - pause["start_seconds"]
    assert elapsed <= result["timeline"]["seconds"][-1] + 1e-5
    return Path(result["profile"]["folder"], framework)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_pytorch_s_profiler_records_the_first_steps(device):
    (path,) = profiled_steps("pytorch", device).glob("rank0.*.pt.trace.json")
    events = json.loads(path.read_text())["traceEvents"]
    names = {event["name"] for event in events}
    assert {name for name in names if name.startswith("ProfilerStep")} == {"ProfilerStep#1", "ProfilerStep#2"}
    assert "aten::addmm" in names
    assert any(event.get("cat") == "kernel" for event in events) == (device == "cuda")


def test_tensorflow_s_profiler_records_the_first_steps():
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    (path,) = profiled_steps("tensorflow", "cpu").glob("rank0/plugins/profile/*/*.xplane.pb")
    planes = XSpace.FromString(path.read_bytes()).planes
    names = [plane.event_metadata[e.metadata_id].name for plane in planes for line in plane.lines for e in line.events]
    assert names.count("train") == 2
    assert any("MatMul" in name for name in names)


@pytest.mark.parametrize(
    ("sections", "unseen"),
    [
        ({"folder": "s3://bucket/data"}, "object store"),
        ({"storage": {"engine": "io_uring"}}, "io_uring"),
        ({"dataset": {"format": "mmap_indexed_binary"}}, "memory map"),
        ({"reader": {"use_framework_loader": True, "access": "indexed"}}, "DataLoader"),
        ({"dataset": {"format": "mmap_indexed_binary"}, "reader": {"dont_use_mmap": True}}, None),
        ({"storage": {"engine": "mpiio"}}, None),
    ],
)
def test_what_darshan_cannot_see(sections, unseen):
    warning = _blind_spot(workload(**sections))
    assert unseen in warning if unseen else warning is None


@pytest.mark.parametrize(
    ("io", "ours"),
    [
        ({"bytes_read": 900, "reads": 1}, "counts 900 bytes in 1 read"),
        ({"reads": None}, "cannot count a framework's reads"),
    ],
)
def test_darshan_s_count_stands_beside_ours(io, ours):
    rows = list(
        _profile_rows(ProfilerOutput(folder="logs", darshan=DarshanCounts(logs=[], bytes_read=1000, reads=2)), Io(**io))
    )
    assert rows == [("Darshan", f"counts 1,000 bytes in 2 reads; dlio {ours}")]


@pytest.mark.skipif(not LIBRARY, reason="DLIO_DARSHAN does not name Darshan's library")
@pytest.mark.parametrize(("ranks", "kind"), [(1, "pread"), (1, "aiofiles"), (2, "pread"), (2, "mpiio")])
def test_darshan_counts_what_we_count(ranks, kind):
    keys = ["dataset.num_files_train=1500", "dataset.num_samples_per_file=3", "dataset.record_length_bytes=1000"]
    keys += ["workflow.generate_data=true", "train.epochs=2", "reader.read_threads=2", f"storage.engine={kind}"]
    keys += ["workflow.profiling=true", "profiling.profiler=darshan"]
    keys += ["workflow.evaluation=true", "dataset.num_files_eval=1500"] * (kind == "pread")  # these take records too
    result = answer("run", *keys, ranks=ranks, env=os.environ | {"DLIO_DARSHAN": LIBRARY})
    darshan = result["profile"]["darshan"]
    io = result["io"]
    assert (darshan["bytes_read"], darshan["reads"], darshan["partial"]) == (io["bytes_read"], io["reads"], False)
    assert all(map(os.path.exists, darshan["logs"]))
