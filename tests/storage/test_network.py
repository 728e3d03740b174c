"""Runs on a real network mount, against what its server did."""

import json
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import dlio
from dlio._native import page_cache
from dlio.phases.checkpoint.checkpointer import Checkpointer
from dlio.pipeline.epoch import Epoch
from tests.network import network_mount
from tests.phases.kv_cache.support import serve, write_trace
from tests.support import BIN, answer, generate, run

pytestmark = pytest.mark.timeout(120)

EVICT = {"cache": "evict"}
SMALL = ("npy", 100, 1, 40_000)
LARGE = ("tfrecord", 2, 8, 500_000)


@pytest.fixture(scope="module")
def mounted():
    with network_mount() as network:
        yield network


@pytest.fixture
def folder(mounted, tmp_path):
    return str(mounted.point / tmp_path.name)


@pytest.fixture
def served(mounted, monkeypatch):
    """What the server read during each epoch."""
    amounts = []
    began = {}
    start = Epoch.start
    close = Epoch.close

    def starting(epoch):
        began[epoch] = mounted.served_bytes()
        start(epoch)

    def closing(epoch, **options):
        close(epoch, **options)
        if epoch in began:
            amounts.append(mounted.served_bytes() - began.pop(epoch))

    monkeypatch.setattr(Epoch, "start", starting)
    monkeypatch.setattr(Epoch, "close", closing)
    return amounts


@pytest.fixture
def _not_root(monkeypatch):
    monkeypatch.setattr(page_cache, "forget_files", lambda _: False)


def assert_agrees(io, served):
    assert io["cached_from"] == "connections"
    assert io["network_bytes_read"] == pytest.approx(sum(served), abs=0.02 * io["bytes_read"])
    from_storage = io["bytes_read"] * (1 - io["cached_percent"] / 100)
    assert from_storage == pytest.approx(min(sum(served), io["bytes_read"]), abs=0.02 * io["bytes_read"])


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize("shape", [SMALL, LARGE], ids=["small", "large"])
def test_every_epoch_comes_from_the_server(shape, foreign, folder, served):
    generate(*shape, folder)
    if foreign:
        Path(folder, "dlio-manifest.json").unlink()
    io = run(folder, reader=EVICT, train={"epochs": 2})["io"]
    assert_agrees(io, served)
    assert min(served) > 0.95 * io["bytes_read"] / 2


@pytest.mark.usefixtures("_not_root")
def test_without_root_the_first_epoch_is_cold_and_what_the_client_keeps_is_counted(mounted, folder, served):
    keys = {"format": "npy", "num_files_train": 100, "num_samples_per_file": 1, "record_length_bytes": 40_000}
    generate(*SMALL, folder)
    mounted.mount()
    result = run(folder, workflow={"generate_data": True}, dataset=keys, reader=EVICT, train={"epochs": 3})
    assert served[0] > 0.95 * result["io"]["bytes_read"] / 3
    assert_agrees(result["io"], served)
    assert (result["io"]["cached_percent"] > 10) == any("Despite eviction" in text for text in result["warnings"])


@pytest.mark.usefixtures("_not_root")
def test_reusing_a_dataset_fetches_no_small_file_but_the_one_that_is_indexed(mounted, folder, served):
    keys = {"format": "npy", "num_files_train": 2, "num_samples_per_file": 1, "record_length_bytes": 40_000}
    generate("npy", 2, 1, 40_000, folder)
    mounted.mount()
    io = run(folder, workflow={"generate_data": True}, dataset=keys, reader=EVICT)["io"]
    # Indexing opens the first file. If its entry has just expired, that is a lookup, with which GlusterFS fetches it.
    assert served[0] >= io["bytes_read"] / 2


@pytest.mark.usefixtures("_not_root")
def test_the_reader_evicts_the_small_files_that_were_left_alone(engine, folder, served):
    generate("npy", 10, 1, 200_000, folder)
    io = run(folder, reader=EVICT, train={"epochs": 2}, storage={"engine": engine})["io"]
    assert min(served) > 0.95 * io["bytes_read"] / 2


def test_a_warm_run_is_told_as_one(folder, served):
    generate(*LARGE, folder)
    run(folder)
    served.clear()
    assert_agrees(run(folder)["io"], served)


def test_a_small_file_of_the_wrong_size_is_named_as_it_is_opened(folder):
    paths = generate("npy", 3, 1, 1000, folder)
    paths[2].write_bytes(paths[2].read_bytes()[:500])
    with pytest.raises(dlio.DlioError, match=f"{paths[2].name} is truncated or corrupt at offset 500"):
        run(folder)


def test_ranks_on_one_host_count_its_traffic_once_and_evaluation_apart(folder):
    keys = "format=npy num_files_train=60 num_files_eval=20 num_samples_per_file=1 record_length_bytes=40000"
    words = [f"dataset.{key}" for key in (f"data_folder={folder}", *keys.split())]
    result = answer("run", "workflow.generate_data=true", "workflow.evaluation=true", *words, ranks=2)
    for io in (result["io"], result["evaluation"]["io"]):
        assert io["network_bytes_read"] == pytest.approx(io["bytes_read"], rel=0.04)


def test_restored_checkpoints_are_counted_too(folder):
    keys = {"checkpoint_folder": folder, "num_checkpoints_write": 1, "num_checkpoints_read": 1}
    alone = {"train": False, "checkpoint": True}
    section = run(workflow=alone, checkpoint=keys, model={"model_size_bytes": 4 << 20})["checkpoint"]
    assert section["network_bytes_read"] > 0.98 * section["bytes_read"]
    assert section["cached_percent"] < 2


def test_two_runs_on_one_mount_each_say_that_they_cannot_tell(folder):
    generate(*SMALL, folder)
    words = [BIN / "dlio", "run", f"dataset.data_folder={folder}", "train.computation_time=0.01", "train.epochs=9999"]
    with subprocess.Popen([*words, "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as other:
        try:
            assert other.stderr.readline().startswith("Epoch 1/")
            ours = run(folder, reader=EVICT, train={"computation_time": 0.01})
        finally:
            other.send_signal(signal.SIGINT)
            theirs = json.loads(other.communicate()[0])
    for io in (ours["io"], theirs["io"]):
        assert (io["cached_percent"], io["network_bytes_read"]) == (None, None)
    assert "another run" in ours["io"]["cached_unknown_because"]
    # The interrupt may end the other run's epoch before it has looked for this one.
    assert re.search("another run|ended early", theirs["io"]["cached_unknown_because"])


@contextmanager
def running(*words):
    """The server must answer again before this ends, since the kernel holds a process that waits for FUSE."""
    with subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as child:
        try:
            yield child
        finally:
            child.kill()


def line_with(words, process):
    return next((line for line in process.stderr if words in line), "")


def test_an_outage_under_the_checkpoints_is_named_with_its_time(mounted, folder, monkeypatch):
    begin = Checkpointer._begin

    def stop_for_a_while():
        with mounted.stopped():
            stopped.set()
            time.sleep(3)

    def beginning(checkpointer, name):
        pool.submit(stop_for_a_while)
        stopped.wait()
        return begin(checkpointer, name)

    stopped = threading.Event()
    monkeypatch.setattr(Checkpointer, "_begin", beginning)
    generate()
    with ThreadPoolExecutor(1) as pool:
        keys = {"workflow": {"checkpoint": True}, "checkpoint": {"checkpoint_folder": folder}}
        result = run(**keys, train={"computation_time": 0.05})
    (outage,) = result["checkpoint"]["outages"]
    assert outage["seconds"] >= 1.5
    assert result["verdict"]["bound"] == "checkpoint"
    assert outage["started"] in result["verdict"]["text"]


def test_a_mount_that_does_not_answer_is_named_by_every_command_and_a_signal_is_heard(mounted, folder):
    generate(folder=folder)
    generate()
    data = f"dataset.data_folder={folder}"
    saving = ("workflow.checkpoint=true", f"checkpoint.checkpoint_folder={folder}/saved")
    loading = f"import dlio; dlio.Loader(dlio.load_workload(None, {{'dataset.data_folder': {folder!r}}}))"
    lines = [
        ("dataset.data_folder", BIN / "dlio", "run", data),
        ("output.folder", BIN / "dlio", "run", f"output.folder={folder}/output"),
        ("checkpoint.checkpoint_folder", BIN / "dlio", "run", *saving, "output.folder=saving"),
        ("dataset.data_folder", BIN / "dlio", "generate", f"{data}/new"),
        ("dataset.data_folder", BIN / "dlio", "capacity", data, "train.computation_time=0.01", "output.folder=search"),
        ("dataset.data_folder", BIN / "dlio", "inspect", folder),
        ("dataset.data_folder", sys.executable, "-c", loading),
    ]
    mounted.mount()
    with ExitStack() as stack:
        with mounted.stopped():
            processes = [stack.enter_context(running(*words)) for _, *words in lines]
            for (key, *_), process in zip(lines, processes, strict=True):
                assert f"mount {mounted.point} (fuse.glusterfs) under {key}" in line_with("has not answered", process)
            processes[0].send_signal(signal.SIGTERM)
            assert line_with("dlio: interrupted", processes[0])
            assert json.loads(Path("output/result.json").read_text())["status"] == "interrupted"
        assert [process.wait() for process in processes[:3]] == [130, 0, 0]


@pytest.mark.parametrize("odirect", [None, False])
def test_a_kv_caches_blocks_come_from_the_server(mounted, folder, odirect):
    write_trace([[0, 1, 2]] * 4)
    before = mounted.served_bytes()
    section = serve(folder=folder, bytes_per_token=2048, odirect=odirect)["kv_cache"]
    assert mounted.served_bytes() - before >= section["bytes_read"] == 9 << 20
    assert not list(Path(folder).iterdir())
