import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dlio.cli import terminal
from dlio.cluster import Cluster
from tests.support import BIN, answer, command, error_of, generate, this_process, tree

APPLICATIONS = {
    "imagenet": ("tfrecord", "multi", 1024, 1024, 262_144),
    "cosmoflow": ("tfrecord", "multi", 1024, 512, 131_072),
    "cosmic_tagger": ("hdf5", "shared", 1, 43_000, 40_960),
    "ffn": ("hdf5", "shared", 1, 43_008, 32_768),
    "frnn": ("npz", "multi", 28_000, 1024, 2048),
    "candle": ("csv", "shared", 1, 1120, 262_144),
}
COUNTS = ("num_files_train", "num_samples_per_file", "record_length_bytes")


def test_the_demo_prints_a_summary_and_cleans_up():
    done = command("run", "demo", "train.epochs=1")
    assert "256.1 MiB" in done.stdout
    assert "Utilisation (AU)" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    assert sorted(map(str, Path().rglob("*"))) == ["output", "output/result.json", "output/summary.json"]


def test_the_version_is_printed_before_any_command_is_imported():
    code = "import sys, dlio.cli; dlio.cli.main(['--version']); print(*(x for x in sys.modules if x[:5] == 'dlio.'))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert set(done.stdout.splitlines()[1].split()) == {"dlio.cli", "dlio.importing"}


def test_workloads_lists_the_presets():
    assert {entry["name"] for entry in answer("workloads", via=this_process)["workloads"]} > {
        "demo",
        "llama3_8b",
        *APPLICATIONS,
    }
    assert "cosmic_tagger" in command("workloads", via=this_process).stdout


@pytest.mark.parametrize("name", APPLICATIONS)
def test_the_2020_applications_plan_at_full_size_and_run_scaled_down(name):
    planned = answer("plan", name, via=this_process)
    keys = planned["workload"]
    found = (keys["dataset"]["format"], keys["reader"]["file_access"], *(keys["dataset"][key] for key in COUNTS))
    assert found == APPLICATIONS[name]
    assert planned["train"]["steps"] == found[2] * found[3]
    assert not list(Path().iterdir())
    result = answer("run", name, "dataset.num_files_train=1", "dataset.num_samples_per_file=6", via=this_process)
    assert result["train"]["samples"] == 6


@pytest.mark.parametrize("name", ["tfrecord", "hdf5", "npz", "csv"])
def test_a_plan_foretells_the_run(name, running_ranks):
    sizes = f"dataset.format={name} dataset.num_files_train=5 dataset.num_samples_per_file=9".split()
    keys = ["reader.batch_size=4", "train.epochs=2", "workflow.checkpoint=true"]
    from_keys = answer("plan", *sizes, *keys, "--ranks", 2, via=this_process)
    result = answer("run", *sizes, *keys, "workflow.generate_data=true", ranks=2, via=running_ranks)
    before = tree()
    for planned in (from_keys, answer("plan", *keys, "--ranks", 2, via=this_process)):
        assert planned["train"]["steps"] == result["train"]["steps"]
        assert planned["train"]["samples"] == result["train"]["samples"]
        assert planned["checkpoint"]["bytes_written"] == result["checkpoint"]["bytes_written"]
        assert planned["io"]["bytes_read"] == pytest.approx(result["io"]["bytes_read"], rel=0.01)
        assert planned["memory"]["queue_bytes"] >= 0.95 * result["io"]["queue_peak_bytes"]
    assert "Memory a rank" in command("plan", *keys, via=this_process).stdout
    assert tree() == before


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("rnu", 2, "The nearest is run"),
        ("run demo reader.bach_size=1", 2, "The nearest is reader.batch_size"),
        ("run demo reader.batch_size=-1", 2, "bad value '-1' for reader.batch_size"),
        ("run demo extra", 2, "expected KEY=VALUE"),
        ("run demo --jsn", 2, "unrecognized arguments: --jsn"),
        ("run dataset.data_folder=absent", 2, "absent does not exist"),
        ("run demo dataset.compression=lzf", 2, "TFRecord has no lzf compression"),
        ("plan dataset.format=npz dataset.compression=xz", 2, "NPZ has no xz compression"),
        ("plan demo reader.file_access=multi --ranks 17", 2, "17 ranks for 16 files"),
        ("generate dataset.record_length_bytes=3GiB", 2, "less than 2 GiB"),
        ("generate dataset.record_length_bytes=7 dataset.record_element_type=float32", 2, "multiple of 4"),
        ("generate demo dataset.num_samples_per_file=1000000000", 1, "not enough space"),
        ("-fa shared -nf 2", 2, "-fa shared has all ranks read one file"),
        ("-k perhaps", 2, "expected yes or no"),
        ("-nf 0", 2, "for -nf (dataset.num_files_train)"),
        ("-f hdf5 -co zip", 2, "HDF5 has no zip compression"),
        ("-gd 0", 2, "does not exist"),
    ],
)
def test_bad_input_gets_one_message_before_any_work(line, status, message):
    assert message in error_of(*line.split(), status=status, via=this_process)
    assert not list(Path().iterdir())


def test_json_is_the_only_output_even_of_a_failure():
    assert answer("run", "reader.x=1", status=2)["status"] == "failed"
    assert answer("generate", "dataset.record_dims=[2,3]", via=this_process)["generate"]["reused"] is False
    assert answer("generate", "dataset.record_dims=[2,3]", via=this_process)["generate"]["reused"] is True
    assert answer("run", "--log-level", "debug") == json.loads(Path("output/result.json").read_text())


def test_log_levels():
    generate()
    words = ["run", "reader.cache=keep", "reader.shuffle_size=2", "--log-level"]
    texts = [command(*words, level, via=this_process).stderr for level in ("debug", "info", "warning", "error")]
    assert [[word in text for word in ("debug:", "Epoch 1/1", "warning:")] for text in texts] == [
        [True, True, True],
        [False, True, True],
        [False, False, True],
        [False, False, False],
    ]


def test_help_and_version():
    assert "--num-files" in command("-h", via=this_process).stdout
    assert "reader.batch_size" in command("run", "--help", via=this_process).stdout
    version = subprocess.run([sys.executable, "-m", "dlio", "--version"], capture_output=True, text=True, check=True)
    assert version.stdout.startswith("dlio 0.")


def test_a_terminal_gets_a_bar():
    generate()
    ours, theirs = pty.openpty()
    line = [BIN / "dlio", "run", "train.computation_time=0.06"]
    text = b""
    with subprocess.Popen(
        line, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm", "TTY_COMPATIBLE": "1"}
    ):
        os.close(theirs)
        while b"result.json" not in text:
            text += os.read(ours, 4096)
    os.close(ours)
    assert b"of 10 steps" in text
    assert b"\x1b[" in text


def test_a_batch_log_gets_plain_lines(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "_FIRST_LINE_SECONDS", 0)
    monkeypatch.setattr(terminal.log, "handlers", [])
    with terminal.Terminal(Cluster(), as_json=False).task("Generating", 4096, "bytes") as show:
        show(1024)
    assert capsys.readouterr().err == "Generating: 1.0 KiB of 4.0 KiB (25%)\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_what_was_measured(number):
    generate()
    line = [BIN / "dlio", "run", "train.epochs=100000", "train.computation_time=0.01"]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline().startswith("Epoch 1/")
        process.send_signal(number)
        assert process.stderr.read().endswith("dlio: interrupted\n")
    assert process.returncode == 130
    result = json.loads(Path("output/result.json").read_text())
    assert result["status"] == "interrupted"
    assert result["train"]["samples"] >= 10


def test_a_full_standard_output_gets_a_message():
    with open("/dev/full", "w") as full:
        done = subprocess.run([BIN / "dlio", "workloads"], stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, "dlio: error: [Errno 28] No space left on device.\n")


def test_sigterm_ends_a_rank_that_is_stuck_while_mpi_starts():
    program = """if True:
        import ctypes, dlio.cli, dlio.cluster

        def connect():
            lock = ctypes.create_string_buffer(64)
            print(flush=True)
            for _ in range(2):
                ctypes.CDLL(None).pthread_mutex_lock(lock)

        dlio.cluster.connect = connect
        dlio.cli.main()
    """
    with subprocess.Popen([BIN / "python", "-c", program, "run"], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            process.terminate()
            assert process.wait(60) == 130
        finally:
            process.kill()


@pytest.mark.parametrize("other_code", ["", "import a_plugin"])
def test_the_process_ends_at_once_unless_other_code_was_loaded(other_code):
    """Either way, the exit handlers run and the answer arrives."""
    Path("a_plugin.py").write_text("unflushed = open('left', 'w'); unflushed.write('kept')")
    code = f"""
import atexit, sys, dlio.cli
atexit.register(print, "handled", end="")
main = dlio.cli.main
dlio.cli.main = lambda: exec({other_code!r}) or main()
status = dlio.cli.script()
print("orderly", end=" ")
sys.exit(status)
"""
    words = ["run", "workflow.generate_data=true"]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("result.json\n" + ("orderly handled" if other_code else "handled"))
    assert not other_code or Path("left").read_text() == "kept"
