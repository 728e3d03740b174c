"""A step in a worker, with the tests' own Python as the other one."""

import gc
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import dlio
from dlio.compute.worker.channel import Channel
from dlio.compute.worker.interpreter import interpreter_for
from dlio.compute.worker.process import WorkerProcess
from dlio.importing import ONE_BLAS_THREAD
from tests.support import BIN, answer, error_of, generate, this_process

WORKER = {"train.compute": "model", "model.python": sys.executable, "model.threads": 1}
UNRULY = WORKER | {"model.name": "unruly:network", "model.input_shape": 8, "reader.data_loader": "synthetic"}
slow = pytest.mark.slow


def run(keys):
    return dlio.run(dlio.load_workload(None, keys)).to_dict()


def words(keys):
    return [f"{key}={value}" for key, value in keys.items()]


def failure_of(keys):
    """Return the message of a run that fails, which its result must hold too."""
    before = psutil.Process().children()
    done = this_process(BIN / "dlio", ["run", *words(keys), "output.folder=out"], 1)
    result = json.loads(Path("out/result.json").read_text())
    assert (done.returncode, result["status"]) == (1, "failed")
    assert done.stderr.endswith(f"dlio: error: {result['error']}\n")
    assert psutil.Process().children() == before
    gc.collect()  # the error's traceback may hold a batch
    assert not _shared_memory(os.getpid())
    return result["error"]


def _shared_memory(pid):
    links = [os.path.realpath(entry) for entry in Path(f"/proc/{pid}/fd").iterdir()]
    return [link for link in links if "memfd:dlio-worker" in link]


@pytest.fixture
def unruly(monkeypatch):
    shutil.copy(Path(__file__).with_name("unruly.py"), ".")
    return lambda fault: monkeypatch.setenv("UNRULY", fault)


def script(text):
    """Write a shell script that stands in for a Python."""
    Path("python").write_text(f"#!/bin/sh\n{text}\n")
    Path("python").chmod(0o755)
    return UNRULY | {"model.python": "./python"}


def test_arrays_cross_a_channel_and_its_own_one_is_not_copied():
    near, far = socket.socketpair()
    memory = os.memfd_create("test")
    with closing(Channel(near.detach(), memory)) as one, closing(Channel(far.detach(), os.dup(memory))) as other:
        arrays = [np.arange(3, dtype=np.uint8), np.ones((700, 90)).T, np.zeros((0, 4), "f2"), np.array(5, np.float32)]
        one.send("text", arrays)
        text, received = other.receive()
        assert text == "text"
        for ours, theirs in zip(arrays, received, strict=True):
            np.testing.assert_array_equal(theirs, ours, strict=True)
        own = one.array((4, 2**20), np.uint8)
        one.send(own[:3])
        (rows,) = other.receive()
        rows[-1, -1] = 9
        assert (rows.shape, own[2, -1]) == ((3, 2**20), 9)


@pytest.mark.parametrize("framework", ["pytorch", pytest.param("tensorflow", marks=slow)])
def test_a_worker_learns_exactly_what_this_process_does(framework):
    """The epochs end in a short batch, evaluations come between them, and the framework's profiler runs."""
    generate("npy", size=900, num_files_eval=1)
    keys = {"framework": framework, "model.name": "sensor_net", "reader.batch_size": 4, "train.epochs": 2}
    keys |= {"workflow.evaluation": True, "reader.batch_size_eval": 3, "reader.cache": "keep"}
    profiled = {"workflow.profiling": True, "profiling.profiler": "tensorboard", "profiling.logdir": "profile"}
    there = run(keys | WORKER | profiled)
    threads = {"model.threads": None} if framework == "tensorflow" else {}  # which may have started already
    here = run(keys | WORKER | {"model.python": None} | threads)
    assert there["model"]["python"] == f"{sys.executable} ({sys.version.split()[0]})"
    assert here["model"]["python"] is None
    for field in ("parameters", "first_loss", "last_loss"):
        assert there["model"][field] == pytest.approx(here["model"][field], rel=1e-5)
    if framework == "pytorch":
        assert there["model"]["per_rank"] == here["model"]["per_rank"]
    assert there["evaluation"]["samples"] == here["evaluation"]["samples"] == 10
    assert [path for path in Path("profile").rglob("*") if path.is_file() and framework in path.parts]
    assert not _shared_memory(os.getpid())


@pytest.mark.gpu
def test_on_a_gpu_a_worker_copies_from_pinned_memory_and_learns_the_same():
    generate("npy", size=900)
    keys = WORKER | {"model.name": "sensor_net", "reader.batch_size": 4, "model.tensor_cores": False}
    on_gpu, on_cpu = (run(keys | {"model.device": device})["model"] for device in ("cuda", "cpu"))
    assert on_gpu["device"] == "cuda:0"
    assert on_gpu["last_loss"] == pytest.approx(on_cpu["last_loss"], rel=1e-3)


def test_two_ranks_reduce_through_their_workers(running_ranks):
    generate("npy", files=3, samples=2, size=784)
    keys = WORKER | {"model.name": "sensor_net", "reader.file_access": "multi", "reader.batch_size": 2}
    result = answer("run", *words(keys), ranks=2, via=running_ranks)
    first, second = result["model"]["per_rank"]
    assert first["last_loss"] != second["last_loss"]
    assert (result["model"]["weights_equal"], result["train"]["empty_steps"]) == (True, 1)


def test_a_python_that_is_not_there():
    assert "(./none) cannot start: No such file or directory" in failure_of(UNRULY | {"model.python": "./none"})


def test_a_python_without_the_framework():
    message = failure_of(WORKER | {"model.name": "sensor_net", "framework": "caffe", "reader.data_loader": "synthetic"})
    assert "cannot start: it raised ModuleNotFoundError: No module named 'caffe'" in message
    assert "with NumPy and caffe" in message


def test_a_python_without_numpy():
    message = failure_of(script(f'exec {sys.executable} -I -S "$@"'))
    assert "cannot start: it exited with status 1" in message
    assert message.endswith("No module named 'numpy'")


def test_a_program_that_is_no_python_and_prints_without_end():
    message = failure_of(script("yes | head -n 500; head -c 100000 /dev/zero; printf '\\n\\377 the end'; exit 3"))
    assert "exited with status 3" in message
    assert message.endswith("the end")
    assert len(message) < 10_000


def test_a_worker_that_hangs_as_it_starts():
    message = failure_of(script("echo waiting for a licence; sleep 600") | {"storage.stall_timeout": 0.3})
    assert "has not answered for 0.3 s" in message
    assert "waiting for a licence" in message


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("segfault", ["crashed (Segmentation fault)", "my last words", "in misbehave"]),
        pytest.param("exit", ["exited with status 7", "my last words"], marks=slow),
        pytest.param("killed", ["was killed", "memory", "my last words"], marks=slow),
        pytest.param("raise", ["running unruly:network in pytorch on cpu failed: division by zero."], marks=slow),
        pytest.param("hang", ["has not answered for 20 s", "my last words", "in misbehave"], marks=slow),
    ],
)
def test_a_step_that_fails_ends_the_run(unruly, fault, expected):
    unruly(fault)
    message = failure_of(UNRULY | {"storage.stall_timeout": 20 if fault == "hang" else 300})
    assert [text for text in expected if text not in message] == []


@slow
def test_a_worker_that_holds_the_gil_is_reported_as_hung_whichever_thread_notices(unruly):
    """The thread that makes batches waits for it too."""
    unruly("stay")
    generate(samples=20)
    message = failure_of(UNRULY | {"reader.data_loader": "null", "storage.stall_timeout": 20})
    assert "has not answered for 20 s, while running the model" in message
    assert "in hold_the_gil" in message


@slow
def test_the_rank_whose_worker_crashed_is_named(unruly):
    unruly("segfault")
    message = error_of("run", *words(UNRULY), ranks=2, status=1)
    assert message.startswith("rank 1: the pytorch worker")
    assert "crashed" in message


def _wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    raise TimeoutError


def _is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=slow)])
def test_nothing_outlives_dlio(unruly, number):
    """The worker is the child of a script, holds the GIL, and has a child of its own."""
    unruly("stay")
    keys = script(f'{sys.executable} "$@"; true') | {"output.folder": "out"}
    with subprocess.Popen([BIN / "dlio", "run", *words(keys)], stderr=subprocess.DEVNULL) as process:
        try:
            _wait_until(lambda: Path("pids").exists() or process.poll() is not None)
            worker, child = map(int, Path("pids").read_text().split())
            assert len(set(_shared_memory(worker))) == 1
            assert not [one.path for one in psutil.Process(worker).memory_maps() if one.path.startswith("/dev/shm")]
        finally:
            process.send_signal(number)
    _wait_until(lambda: not _is_alive(worker) and not _is_alive(child))
    if number == signal.SIGINT:
        assert json.loads(Path("out/result.json").read_text())["status"] == "interrupted"


def test_a_forked_process_does_not_keep_a_worker_alive():
    script("echo $$ > pid.part; mv pid.part pid; exec sleep 600")
    code = (
        "import os, sys; from dlio.compute.worker.process import WorkerProcess\n"
        "worker = WorkerProcess('./python', os.environ)\n"
        "sys.stdin.readline(); os.kill(os.getpid(), 9) if os.fork() else sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, bufsize=0) as process:
        _wait_until(Path("pid").exists)
        process.stdin.write(b"\n")
        _wait_until(lambda: not _is_alive(int(Path("pid").read_text())))
    assert process.returncode == -9


@pytest.mark.parametrize("ending", ["exit 0", "kill -SEGV $$"])
def test_a_workers_children_end_though_it_ended_first(ending):
    """As in Python's subprocess, the child inherits none of the worker's descriptors."""
    start = "import subprocess; print(subprocess.Popen(['sleep', '600']).pid)"
    script(f'{sys.executable} -c "{start}" > pid; {ending}')
    with closing(WorkerProcess("./python", os.environ)) as worker:
        _wait_until(lambda: not worker.is_running)
        child = int(Path("pid").read_text())
        assert _is_alive(child)
    _wait_until(lambda: not _is_alive(child))


@pytest.mark.parametrize(
    ("stated", "share", "key", "expected"),
    [
        (ONE_BLAS_THREAD, None, None, None),
        (ONE_BLAS_THREAD, 4, None, "4"),
        ("1", None, None, "1"),
        ("1", 4, None, "1"),
        ("8", 4, None, "4"),
        ("1", 2, 2, "2"),
    ],
)
def test_only_a_users_own_count_of_blas_threads_reaches_a_worker(monkeypatch, stated, share, key, expected):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", stated)
    keys = SimpleNamespace(threads=key, python="python", tensor_cores=True)
    interpreter = interpreter_for(SimpleNamespace(framework="caffe", threads=share, keys=keys))
    assert interpreter.environment.get("OPENBLAS_NUM_THREADS") == expected


def test_a_python_without_numpy_is_told_so_in_a_line():
    message = failure_of(script(f'exec {sys.executable} -S "$@"'))
    assert message.endswith("Its last words:\n    No module named 'numpy'")


@pytest.mark.parametrize(
    ("name", "definition"),
    [("a.caffemodel", ".prototxt"), ("a-0000.params", "-symbol.json"), ("init_net.pb", "predict_net.pb")],
)
def test_weights_in_place_of_the_model_are_told_apart(name, definition):
    Path(name).touch()
    message = error_of("run", "train.compute=model", f"model.name={name}", status=2, via=this_process)
    assert f"holds only weights. Name the network's {definition} file" in message


def test_a_worker_that_cannot_be_started_leaves_no_descriptor():
    before = os.listdir("/proc/self/fd")
    with pytest.raises(FileNotFoundError):
        WorkerProcess("./none", {})
    assert os.listdir("/proc/self/fd") == before


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"framework": "mxnet"}, "which is absent. Run `dlio env create mxnet`"),
        ({"framework": "caffe", "model.name": "cosmoflow"}, "lacks a layer that cosmoflow needs: 3D Pooling"),
        ({"framework": "caffe2", "model.name": "deep_speech2"}, "needs: Recurrence"),
        ({"framework": "caffe", "model.precision": "float16"}, "only in float32"),
        ({"framework": "mxnet", "model.requests": 2}, "model.requests is for the inference runtimes"),
        ({"framework": "openvino", "model.python": "python3"}, "only in dlio's own process"),
        ({"model.weights": "a.caffemodel"}, "model.weights is for the files of Caffe"),
    ],
)
def test_what_cannot_work_is_refused_before_a_worker_starts(keys, complaint):
    with pytest.raises(dlio.errors.UsageError, match=complaint):
        run({"train.compute": "model", "model.name": "sensor_net", "reader.data_loader": "synthetic"} | keys)
