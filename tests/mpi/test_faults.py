"""Each fault ends every rank with one message and a result. Unharmed, each of these runs would take hours."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from dlio.cluster.groups import draw_readers
from tests.support import BIN, error_of, flip, generate, launcher, program

pytestmark = pytest.mark.timeout(60)

LONG = ["train.epochs=1000000", "train.computation_time=0.01"]
CHECKPOINTS = ["workflow.checkpoint=true", "checkpoint.epochs_between_checkpoints=500000"]
WAYS = {
    "alone": [],
    "collective": ["reader.file_access=collective", "reader.queue_bytes=1"],
    "mpiio": ["storage.engine=mpiio", "reader.queue_bytes=1"],
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
(READER,) = draw_readers([[0, 1, 2]], 123, 0)


def result():
    return json.loads(Path("output/result.json").read_text())


def message_of(done):
    assert done.returncode != 0
    assert done.stderr.count("dlio: error: ") == 1, done.stderr
    return done.stderr.split("dlio: error: ")[1].splitlines()[0]


def started(*words, ranks=3):
    """Return a run that has finished its first epoch."""
    line = [*launcher(ranks), BIN / "dlio", "run", *LONG, *words]
    process = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    assert process.stderr.readline().startswith("Epoch 1/")
    return process


def ended(process):
    with process:
        stderr = process.stderr.read()
    return subprocess.CompletedProcess(process.args, process.returncode, "", stderr)


@each_way
def test_a_corrupt_file(way, running_ranks):
    (path,) = generate("tfrecord", 1, 30)
    flip(path, path.stat().st_size * 22 // 30 + 100)
    message = error_of(
        "run", "train.computation_time=0.01", "train.epochs=1000000", *way, status=1, ranks=3, via=running_ranks
    )
    assert message.startswith(f"rank 2: {path} is truncated or corrupt at offset")
    assert (result()["status"], result()["error"]) == ("failed", message.splitlines()[0])


def test_a_fault_does_not_wait_for_a_long_step_or_a_full_queue():
    flip(generate("tfrecord", 3, 2, 3_000_000)[2], 4_000_000)
    assert error_of("run", "train.computation_time=1000", status=1, ranks=3).startswith("rank 2: ")


@each_way
def test_a_file_that_is_cut_short_during_the_run(way):
    (path,) = generate("hdf5", 1, 30, 10_000)
    process = started(*way)
    os.truncate(path, 250_000)
    assert f"{path} is truncated or corrupt at offset" in message_of(ended(process))
    assert result()["status"] == "failed"


@each_way
@pytest.mark.parametrize("rank", [READER, (READER + 1) % 3])
def test_an_exception(rank, way, running_ranks):
    generate("hdf5", 1, 60)
    done = program("faulty.py", f"exception:{rank}", "run", *LONG, *way, ranks=3, via=running_ranks)
    assert "Traceback" not in done.stderr
    assert message_of(done) == result()["error"] == f"rank {rank}: ZeroDivisionError: division by zero"
    assert result()["status"] == "failed"


@pytest.mark.parametrize(
    ("keys", "file"),
    [
        (CHECKPOINTS, "checkpoints/global_epoch1_step4/model_2.bin"),
        (["dataset.record_length_bytes=1MiB", "dataset.keep_files=false"], "data/train/img_"),
    ],
)
def test_a_write_that_fails(keys, file):
    sizes = ["workflow.generate_data=true", "dataset.num_files_train=12", "dataset.record_length_bytes=9"]
    done = program("faulty.py", "full", "run", *LONG, *sizes, *keys, ranks=3)
    assert message_of(done).startswith(f"rank 2: cannot write {file}")
    assert result()["status"] == "failed"
    assert Path("data").exists() == ("checkpoints" in file)


@each_way
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_rank_as_a_scheduler_sends_it(number, way):
    generate("hdf5", 1, 30)
    process = started(*way)
    for child in psutil.Process(process.pid).children(recursive=True):
        if str(BIN / "dlio") in child.cmdline()[:2]:
            child.send_signal(number)
    done = ended(process)
    assert (done.returncode, done.stderr.count("dlio: interrupted")) == (130, 1)
    assert result()["status"] == "interrupted"
    assert result()["train"]["samples"] >= 30


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_launcher(number):
    generate("hdf5", 1, 30)
    process = started()
    process.send_signal(number)
    ended(process)
    assert result()["status"] == "interrupted"
    assert result()["train"]["samples"] >= 30


def test_a_signal_to_one_rank():
    generate("hdf5", 1, 30)
    assert program("faulty.py", "signalled", "run", *LONG, ranks=3).returncode == 130
    assert result()["status"] == "interrupted"


@pytest.mark.parametrize("engine", ["pread", "aiofiles"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_an_open_that_never_returns(ranks, engine):
    path = generate("tfrecord", 3, 3)[2]
    process = started("storage.stall_timeout=2", f"storage.engine={engine}", ranks=ranks)
    os.mkfifo("pipe")
    os.replace("pipe", path)
    done = ended(process)
    assert f"warning: Rank {ranks - 1} has been reading {path} for 1 s." in done.stderr
    assert message_of(done).startswith(f"{'rank 2: ' * (ranks > 1)}stalled: reading {path} has not returned for 2 s")
    assert result()["status"] == "failed"
    assert result()["train"]["samples"] >= 9


@pytest.mark.parametrize(("fault", "cause"), [("no-memory", "out of memory"), ("broken-round", "ZeroDivisionError")])
@pytest.mark.parametrize("samples", [1, 30])
def test_a_groups_reader_that_cannot_start_a_round(fault, cause, samples, running_ranks):
    """With one sample, which is rank 0's, a reader that is another rank has no read of its own to fail."""
    generate("hdf5", 1, samples)
    seed = next(seed for seed in range(99) if draw_readers([[0, 1, 2]], seed, 0) == [2])
    done = program(
        "faulty.py", fault, "run", "reader.file_access=collective", f"train.seed={seed}", ranks=3, via=running_ranks
    )
    assert message_of(done).startswith(f"rank 2: {cause}")


def test_a_groups_reader_that_stalls():
    (path,) = generate("hdf5", 1, 30)
    keys = ["storage.added_latency=1000", "storage.stall_timeout=2", "reader.file_access=collective"]
    assert error_of("run", *keys, status=1, ranks=3).startswith(f"rank {READER}: stalled: reading {path}")


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_write_that_never_returns(ranks):
    generate("hdf5", 1, 6)
    keys = [*CHECKPOINTS, "storage.stall_timeout=2"]
    done = program("faulty.py", "stuck-write", "run", *LONG, *keys, ranks=ranks)
    assert f"{'rank 2: ' * (ranks > 1)}stalled: writing checkpoints/" in message_of(done)
    assert (result()["status"], result()["train"]) == ("failed", None)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_freezes(rank):
    generate("hdf5", 1, 30)
    done = program("faulty.py", f"frozen:{rank}", "run", *LONG, "storage.stall_timeout=2", ranks=3)
    assert message_of(done).startswith(f"stalled: rank {rank}, on ")
    assert rank == 0 or result()["status"] == "failed"


def test_long_steps_and_long_waits_are_no_stall():
    generate("hdf5", 1, 1)
    done = program("faulty.py", "none", "run", "train.computation_time=3", "storage.stall_timeout=2", ranks=2)
    assert (done.returncode, result()["status"]) == (0, "ok")


def test_an_mpi_without_threads_runs_plain_reads_and_refuses_collective_ones():
    path = generate("tfrecord", 3, 2)[1]
    assert program("faulty.py", "funneled", "run", ranks=3).returncode == 0
    for key in ("reader.file_access=collective", "storage.engine=mpiio"):
        assert f"{key} needs MPI_THREAD_MULTIPLE" in message_of(program("faulty.py", "funneled", "run", key, ranks=3))
    flip(path, 100)
    done = program("faulty.py", "funneled", "run", "train.computation_time=1000", ranks=3)
    assert message_of(done).startswith("rank 1: ")


def test_a_launcher_that_the_library_does_not_notice_is_explained():
    assert "the library sees one" in error_of("run", "demo", status=2, env=os.environ | {"SLURM_STEP_NUM_TASKS": "4"})


@pytest.mark.skipif("MPIEXEC" not in os.environ, reason="needs the two MPIs that `make test-openmpi` has")
@pytest.mark.parametrize("dropped", ["MPIEXEC", "MPI4PY_LIBMPI"])
def test_the_launcher_of_another_mpi_is_explained(dropped, monkeypatch):
    monkeypatch.delenv(dropped)
    assert "the launcher does not match the MPI library" in error_of("run", "demo", status=2, ranks=3)
    assert not list(Path().iterdir())


def test_a_launcher_with_no_library_is_explained():
    environment = os.environ | {"PMI_SIZE": "2", "MPI4PY_LIBMPI": "/absent/libmpi.so"}
    assert "no MPI library loads" in error_of("run", "demo", status=2, env=environment)


@pytest.mark.parametrize("handling", ["raise", "catch"])
def test_ranks_do_not_wait_for_one_whose_loader_failed_and_whose_program_ended(handling):
    (path,) = generate("tfrecord", 1, 30)
    flip(path, path.stat().st_size - 100)
    lines = program("epochs.py", handling, ranks=3).stdout.splitlines()
    assert sum(f"{path} is truncated or corrupt" in line for line in lines) == 3
    assert sum(line.startswith("rank 2 has ended: ") for line in lines) == 2


def test_a_second_loader_of_a_shared_file_is_refused_by_mpiio():
    generate("hdf5", 1, 30)
    done = program("epochs.py", "two", "storage.engine=mpiio", "reader.queue_bytes=1", ranks=2)
    assert done.stdout.count("only one Loader at a time") == 2


def test_a_reader_names_its_own_damage_and_not_that_its_group_lost_it(running_ranks):
    (path,) = generate("tfrecord", 1, 600, 20_000)
    flip(path, path.stat().st_size * (4 * READER + 2) // 12 + 100)
    for _ in range(4):
        assert "corrupt" in error_of("run", "reader.file_access=collective", status=1, ranks=3, via=running_ranks)


def test_a_rank_that_fails_as_it_waits_in_a_collective_call_leaves_no_other_in_it():
    done = program("interrupted_wait.py", ranks=2)
    assert done.stdout.splitlines() == ["rank 1: gather", "rank 1: first", "rank 1: reduce"], done.stderr
