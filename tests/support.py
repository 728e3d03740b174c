"""What the tests share: workloads, the command line, mpiexec, and other libraries' readers."""

import io
import json
import logging
import os
import runpy
import signal
import subprocess
import sys
import tomllib
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np

import dlio
from dlio import cli
from dlio.cli.run_summary import summary
from dlio.results.models.run import RunResult

BIN = Path(sys.executable).parent
FORMATS = ("tfrecord", "hdf5", "npz", "csv")
COMPRESSIONS = [
    (name, compression)
    for name, compressions in {
        "tfrecord": ("none", "gzip", "zlib"),
        "hdf5": ("none", "gzip", "lzf"),
        "npz": ("none", "zip"),
        "npy": ("none",),
        "csv": ("none", "gzip", "bz2", "zip", "xz"),
    }.items()
    for compression in compressions
]


def workload(folder="data", **sections):
    """`workload(dataset={"format": "npz"})`, in `folder`. Tests run in a folder of their own."""
    keys = {f"{section}.{key}": value for section, values in sections.items() for key, value in values.items()}
    return dlio.load_workload(None, {"dataset.data_folder": folder, "reader.cache": "keep"} | keys)


def generate(name="tfrecord", files=2, samples=5, size=300, folder="data", **keys):
    """Generate a dataset, and return its files."""
    counts = {"format": name, "num_files_train": files, "num_samples_per_file": samples, "record_length_bytes": size}
    dlio.generate(workload(folder, dataset=counts | keys))
    return data_files(folder)


def data_files(folder="data"):
    return sorted((path for path in Path(folder, "train").rglob("*") if path.is_file()), key=lambda path: path.name)


def tree(folder="."):
    """Every file below a folder, with its bytes."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def load(folder="data", epoch=0, **sections):
    """Return an epoch's samples by id, in the order of delivery. None may come twice."""
    with dlio.Loader(workload(folder, **sections), epoch=epoch) as loader:
        pairs = [pair for batch in loader for pair in zip(batch.ids.tolist(), batch, strict=True)]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def run(folder="data", **sections):
    return dlio.run(workload(folder, **sections)).to_dict()


def summary_of(result):
    """What `dlio run` prints of a result."""
    return summary(RunResult.from_json(result), dlio.Workload.validated(result["workload"]), None)


def assert_samples(loaded, expected):
    assert sorted(loaded) == list(range(len(expected)))
    for number, sample in loaded.items():
        wanted = np.asarray(expected[number])
        assert (sample.dtype, sample.shape) == (wanted.dtype, wanted.shape), number
        assert sample.tobytes() == wanted.tobytes(), number


def assert_read(place, expected, **dataset):
    """Under each access."""
    for reader in (
        {"access": "stream", "batch_size": 3, "read_threads": 2},
        {"access": "indexed", "batch_size": 5},
        {"access": "indexed", "batch_size": 4, "read_threads": 3, "sample_shuffle": "seed"},
    ):
        assert_samples(load(place, dataset=dataset, reader=reader), expected)


def read_with_library(name, paths, compression="none"):
    """Return the samples of generated files, as TensorFlow, h5py, NumPy or pandas reads them."""
    if name == "tfrecord":
        import tensorflow as tf

        kind = "" if compression == "none" else compression.upper()
        records = tf.data.TFRecordDataset(list(map(str, paths)), kind).as_numpy_iterator()
        features = [tf.train.Example.FromString(record).features.feature for record in records]
        assert all(one["size"].int64_list.value == [len(one["image"].bytes_list.value[0])] for one in features)
        return [np.frombuffer(one["image"].bytes_list.value[0], np.uint8) for one in features]
    samples = []
    for path in paths:
        if name == "hdf5":
            import h5py

            with h5py.File(path) as file:
                rows = file["records"][...]
                labels = file["labels"][...]
        elif name == "npy":
            rows = np.load(path)
            labels = np.zeros(len(rows))
        elif name == "npz":
            with np.load(path) as file:
                rows = file["x"]
                labels = file["y"]
        else:
            import pandas

            rows = pandas.read_csv(path, header=None).to_numpy()
            labels = np.zeros(len(rows))
        assert labels.tolist() == [0] * len(rows)
        samples += list(rows)
    return samples


def launcher(ranks):
    return [os.environ.get("MPIEXEC", str(BIN / "mpiexec")), "-n", str(ranks)] if ranks > 1 else []


def this_process(path, words, ranks=1):
    """Run `dlio` or a Python script as a function call, which saves the half second that a process takes to start.

    Give it to `command`, `answer` or `error_of` as `via`, unless the test is about signals, streams or imports.
    """
    assert ranks == 1
    stdout = io.StringIO()
    stderr = io.StringIO()
    log = logging.getLogger("dlio")
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.callback(log.setLevel, log.level)
        stack.enter_context(mock.patch.object(log, "handlers", list(log.handlers)))
        stack.enter_context(mock.patch.object(sys, "argv", [str(path), *words]))
        stack.enter_context(redirect_stdout(stdout))
        stack.enter_context(redirect_stderr(stderr))
        status = 0
        try:
            if path.suffix == ".py":
                runpy.run_path(str(path), run_name="__main__")
            else:
                status = cli.main(words, as_dlio_benchmark=path.name == "dlio_benchmark")
        except SystemExit as ending:
            status = ending.code or 0
    return subprocess.CompletedProcess(words, status, stdout.getvalue(), stderr.getvalue())


def program(name, *words, ranks, before=(), via=None):
    """Run one of tests/mpi/programs on every rank, and return its process."""
    path = Path(__file__).parent / "mpi" / "programs" / name
    if via:
        return via(path, list(map(str, words)), ranks)
    line = [*before, *launcher(ranks), sys.executable, path, *words]
    return subprocess.run(list(map(str, line)), capture_output=True, text=True, timeout=200, check=False)


def command(*words, ranks=1, status=0, program="dlio", timeout=120, via=None, **options):
    """Run `dlio`, or another of its programs, and check its exit status.

    It gets new processes, unless `via` is `this_process` or the fixture `running_ranks`.
    """
    if via:
        done = via(BIN / program, list(map(str, words)), ranks, **options)
    else:
        line = [*launcher(ranks), str(BIN / program), *map(str, words)]
        done = subprocess.run(line, capture_output=True, text=True, timeout=timeout, check=False, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def answer(*words, **options):
    return json.loads(command(*words, "--json", **options).stdout)


def error_of(*words, status, **options):
    """Return the one message of a command that fails."""
    stderr = command(*words, status=status, **options).stderr
    assert stderr.count("dlio: error: ") == 1, stderr
    return stderr.split("dlio: error: ")[1]


def install_example(name, site, monkeypatch):
    """Make a plug-in of examples/ known as pip would, to this process and to those that it starts."""
    example = Path(__file__).parents[1] / "examples" / name
    project = tomllib.loads((example / "pyproject.toml").read_text())["project"]
    info = site / f"{name}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *(f"{key} = {value}" for key, value in entries.items()), sep="\n", file=file)
    for folder in (example, site):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)
