import gzip
import json
import os
import resource
import subprocess
import time
from collections import Counter, defaultdict
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

import dlio
from dlio.cluster import Cluster
from dlio.meters.trace import Trace, offset_bounds
from tests.support import BIN, answer, flip, generate, launcher, run, this_process

ON = {"profiling": True}


def spans_of(path):
    """Return a trace's spans, each with the name of its `track`. Those of a track must nest, as Perfetto demands."""
    events = json.loads((gzip.decompress if str(path).endswith(".gz") else bytes)(Path(path).read_bytes()))
    tracks = {event["tid"]: (event["pid"], event["args"]["name"]) for event in events if event["name"] == "thread_name"}
    spans = [event for event in events if event["ph"] == "X"]
    under_way = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span["ts"], -span["dur"])):
        rank, span["track"] = tracks[span["tid"]]
        ends = under_way[span["tid"]]
        span["end"] = round(span["ts"] + span["dur"], 3)
        ends[:] = [end for end in ends if end > span["ts"]]
        assert rank == span["pid"]
        assert all(span["end"] <= end for end in ends), span
        ends.append(span["end"])
    return spans


def checked(result):
    """Return the spans, once they agree with the result's counts."""
    spans = spans_of(result["profile"]["trace"])
    io = result["io"]
    counts = Counter(span["name"] for span in spans)
    assert sum(span["args"]["bytes"] for span in spans if span["name"] == "read") == io["bytes_read"] > 0
    assert (counts["read"], counts["open"]) == (io["reads"], io["opens"])
    assert counts["step"] == counts["wait"] == result["train"]["steps"] * result["ranks"]
    assert counts["decode"]
    return spans


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        *((name, {}) for name in ("hdf5", "npz", "npy", "csv", "parquet", "webdataset", "mmap_indexed_binary")),
        ("tfrecord", {"compression": "gzip"}),
        ("hdf5", {"compression": "lzf"}),
        ("png", {"samples": 1}),
    ],
)
def test_every_format_s_reads_are_in_the_trace(name, keys):
    generate(name, **keys)
    checked(run(workflow=ON, reader={"read_threads": 2}, train={"epochs": 2}))


def test_every_engine_s_reads_cover_the_files(engine):
    files = generate(files=3, samples=20, size=3000)
    reader = {"read_threads": 3, "transfer_size": 1000, "access": "indexed", "batch_size": 10}
    result = run(workflow=ON, reader=reader, storage={"engine": engine, "added_latency": 0.0002})
    spans = checked(result)
    ends = dict.fromkeys((path.name for path in files), 0)
    reads = [span for span in spans if span["name"] == "read"]
    for read in sorted((span["args"] for span in reads), key=lambda read: read["offset"]):
        assert read["offset"] == ends[read["file"]]
        ends[read["file"]] += read["bytes"]
    assert ends == {path.name: path.stat().st_size for path in files}
    assert {span["args"]["path"] for span in spans if span["name"] == "open"} == set(map(str, files))
    assert sum(span["dur"] for span in reads) / 1e6 == pytest.approx(result["io"]["reading_seconds"])


@pytest.mark.parametrize("place", ["data", "s3"])
def test_the_writes_of_generation_cover_the_dataset(place, request):
    keys = ["dataset.num_files_train=3", "dataset.record_length_bytes=3MiB", "workflow.profiling=true"]
    if place == "s3":
        bucket = request.getfixturevalue("bucket")
        keys += [f"storage.storage_options.{key}={value}" for key, value in bucket.options().items()]
        keys += [f"dataset.data_folder={bucket.url}/data"]
    result = answer("generate", *keys, via=this_process)
    made = result["generate"]
    writes = [span for span in spans_of(result["profile"]["trace"]) if span["name"] == "write"]
    assert sum(span["args"]["bytes"] for span in writes) == made["bytes"]
    assert len({span["args"]["file"] for span in writes}) == 3
    longest = max(span["dur"] for span in writes) / 1e6
    assert made["write_request_seconds"]["max"] == pytest.approx(longest, rel=0.01)


def test_an_object_store_s_reads(bucket):
    keys = {"format": "tfrecord", "num_files_train": 2, "num_samples_per_file": 3, "record_length_bytes": 300}
    storage = {"storage_options": bucket.options()}
    checked(run(f"{bucket.url}/data", workflow=ON | {"generate_data": True}, dataset=keys, storage=storage))


@pytest.mark.parametrize("keys", [["reader.file_access=collective"], ["storage.engine=mpiio"]])
def test_ranks_share_one_file_and_one_clock(keys):
    generate("npy", files=1, samples=12)
    result = answer("run", "dataset.data_folder=data", "workflow.profiling=true", *keys, ranks=2)
    spans = checked(result)
    folder = Path(result["profile"]["folder"])
    assert spans == spans_of(folder / "trace-rank0.json") + spans_of(folder / "trace-rank1.json")
    assert result["profile"]["clock_error_seconds"] == 0
    assert_barriers_meet(spans, 0)


def assert_barriers_meet(spans, error_seconds):
    syncs = [[span for span in spans if (span["name"], span["pid"]) == ("sync", rank)] for rank in (0, 1)]
    assert len(syncs[0]) > 1
    for pair in zip(*syncs, strict=True):
        assert max(span["ts"] for span in pair) <= min(span["end"] for span in pair) + error_seconds * 1e6


def test_a_rank_with_another_clock_and_another_disk():
    shifted = ["unshare", "--time", "--fork", "--monotonic", "1000"]
    if subprocess.run(["sh", "-c", " ".join([*shifted, "true"])], capture_output=True).returncode:
        pytest.skip("this user cannot make a time namespace")
    generate()
    Path("elsewhere").mkdir()
    line = [BIN / "dlio", "run", f"dataset.data_folder={Path('data').absolute()}", "workflow.profiling=true", "--json"]
    both = [launcher(2)[0], "-n", "1", *line, ":", "-n", "1", "env", "-C", "elsewhere", *shifted, *line]
    result = json.loads(subprocess.run(both, capture_output=True, check=True).stdout)
    assert list(Path("elsewhere").rglob("trace-rank1.json"))
    assert result["profile"]["clock_error_seconds"] > 0
    assert_barriers_meet(checked(result), result["profile"]["clock_error_seconds"])


def test_the_tightest_barriers_bound_a_clock():
    assert offset_bounds([(0, 50), (60, 64)], [(1040, 1055), (1058, 1063)]) == (994, 1003)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_checkpoints_evaluations_and_preprocessing(asynchronous):
    generate(num_files_eval=1)
    result = run(
        workflow=ON | {"checkpoint": True, "evaluation": True},
        model={"model_size_bytes": 4096},
        checkpoint={"asynchronous": asynchronous, "num_checkpoints_read": 1},
        reader={"preprocess_time": 1e-4, "computation_threads": 1},
    )
    found = {(span["name"], span["track"]) for span in spans_of(result["profile"]["trace"])}
    assert {(name, "steps") for name in ("epoch", "evaluation", "checkpoint", "checkpoint restore")} <= found
    assert {("checkpoint write", "checkpoint" if asynchronous else "steps"), ("preprocess", "decode-0")} <= found


def test_an_evaluation_s_reads_are_in_the_trace_too():
    generate(num_files_eval=1)
    result = run(workflow=ON | {"evaluation": True})
    traced = sum(span["args"]["bytes"] for span in spans_of(result["profile"]["trace"]) if span["name"] == "read")
    assert traced - result["io"]["bytes_read"] == result["evaluation"]["io"]["bytes_read"] > 0


def test_a_framework_s_loader_hides_its_reads():
    generate("npy")
    result = run(workflow=ON, reader={"use_framework_loader": True, "data_loader": "pytorch"})
    assert {span["name"] for span in spans_of(result["profile"]["trace"])} == {"epoch", "sync", "wait", "step"}
    assert [warning for warning in result["warnings"] if warning.startswith("The trace has no opens, reads")]


def test_a_run_that_only_checkpoints():
    keys = {"num_checkpoints_write": 2}
    result = run(workflow=ON | {"checkpoint": True, "train": False}, model={"model_size_bytes": 4096}, checkpoint=keys)
    names = [span["name"] for span in spans_of(result["profile"]["trace"])]
    assert names == ["open", "write", "fsync", "checkpoint write"] * 2
    assert not [warning for warning in result["warnings"] if "profiling" in warning]


def test_any_name_of_a_file_is_valid_json():
    generate(files=1)[0].rename(os.fsdecode(b'"a\\\n\xc3\xa9\xff.tfrecord'))
    spans = checked(run("*.tfrecord", workflow=ON))
    assert {span["args"]["file"] for span in spans if span["name"] == "read"} == {'"a\\\n\xe9\ufffd.tfrecord'}


def test_a_failed_run_leaves_its_trace():
    flip(generate()[1], 1000)
    with pytest.raises(dlio.DlioError, match="corrupt"):
        run(workflow=ON)
    result = json.loads(Path("output/result.json").read_text())
    spans = spans_of(result["profile"]["trace"])
    assert sum(span["args"]["bytes"] for span in spans if span["name"] == "read") == result["io"]["bytes_read"] > 0


def test_more_spans_than_the_ring_holds_reach_the_file_before_it_is_closed():
    path = Path("trace.json")
    count = 150_000
    with closing(Trace(path, Cluster())) as trace:
        for _ in range(count):
            trace.span("step", 0, 0)
        while (text := path.read_bytes()).count(b'"step"') < count or not text.endswith(b"]\n"):
            time.sleep(0.02)
    assert path.read_bytes() == text


def test_a_full_disk_ends_the_trace_and_not_the_run():
    generate(files=1, samples=2000, size=10)
    limited = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))
    result = answer("run", "dataset.data_folder=data", "workflow.profiling=true", preexec_fn=limited)
    assert result["train"]["samples"] == 2000
    assert [warning for warning in result["warnings"] if warning.startswith("The trace ends early: cannot write")]
    assert len(spans_of(result["profile"]["trace"])) < 4000
