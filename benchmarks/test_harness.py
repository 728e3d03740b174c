"""What the tool itself costs: for each step, at start-up, and as datasets grow."""

import compileall
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import dlio

BIN = Path(sys.executable).parent
STEP_SECONDS = 375e-6
# What a run would take if dlio's own code cost nothing.
ONLY_LIBRARIES = """
import gc, os
gc.disable()
os.environ.update(OPENBLAS_NUM_THREADS="1")
import argparse, asyncio, json, numpy, psutil, pydantic_core
os._exit(0)
"""


def run(*keys, ranks=1):
    launcher = [BIN / "mpiexec", "-n", str(ranks)] if ranks > 1 else []
    done = subprocess.run([*launcher, BIN / "dlio", "run", *keys, "--json"], capture_output=True, check=True)
    return json.loads(done.stdout)


@pytest.fixture
def tmpfs():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield folder


@pytest.mark.parametrize("compute", ["sleep", "busy"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_short_steps(benchmark, note, ranks, compute):
    keys = ["reader.data_loader=synthetic", f"dataset.num_samples_per_file={500 * ranks}", "train.epochs=5"]
    keys += [f"train.computation_time={STEP_SECONDS}", f"train.compute={compute}"]
    epochs = benchmark.pedantic(lambda: run(*keys, ranks=ranks))["train"]["epochs"]
    au = statistics.median(epoch["au_percent"] for epoch in epochs)
    step = statistics.median((epoch["compute_seconds"] + epoch["late_seconds"]) / epoch["steps"] for epoch in epochs)
    note(f"{au:12.1f}% AU, with a mean step of {step * 1e6:.1f} us", au_percent=au, step_seconds=step)


@pytest.mark.parametrize("frequency", [0.1, 0.01])
def test_the_monitor_beside_short_steps(benchmark, note, frequency):
    keys = [
        "reader.data_loader=synthetic",
        "dataset.num_samples_per_file=500",
        f"train.computation_time={STEP_SECONDS}",
    ]

    def ratio():
        watched, alone = (run(*keys, f"monitor.frequency={seconds}")["train"] for seconds in (frequency, 0))
        return watched["seconds"] / alone["seconds"]

    median = benchmark.pedantic(lambda: statistics.median(ratio() for _ in range(5)))
    note(f"{median:12.3f}x the time without it", ratio=median)


@pytest.mark.parametrize("name", ["tfrecord", "hdf5"])
def test_start_up(benchmark, note, name):
    run("workflow.generate_data=true", f"dataset.format={name}")
    compileall.compile_dir(Path(dlio.__file__).parent, quiet=1)  # as an installation does, and NumPy's did
    seconds = {"import numpy": [], ONLY_LIBRARIES: []}

    def peers():
        for code, times in seconds.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", code], check=True)
            times.append(time.perf_counter() - start)

    benchmark.pedantic(run, teardown=peers, rounds=11)
    numpy, libraries = map(statistics.median, seconds.values())
    ratio = benchmark.stats["median"] / numpy
    floor = libraries / numpy
    text = f"{ratio * numpy:12.2f} s {ratio:6.1f}x importing NumPy; its libraries alone take {floor:.1f}x"
    note(text, ratio=ratio, floor=floor)


@pytest.mark.parametrize(
    ("name", "small", "large"),
    [
        pytest.param("tfrecord", (10, 500_000), (100, 500_000), id="samples-stream"),
        pytest.param("hdf5", (10, 500_000), (100, 500_000), id="samples-indexed"),
        pytest.param("tfrecord", (100_000, 1), (1_000_000, 1), id="files-stream"),
        pytest.param("npz", (100_000, 2), (1_000_000, 2), id="files-indexed"),
    ],
)
@pytest.mark.timeout(900)
def test_ten_times_the_dataset(benchmark, note, tmpfs, name, small, large):
    """On tmpfs, where the kernel's own cost for a file does not grow with their number."""
    keys = [f"dataset.format={name}", "dataset.record_length_bytes=16", "reader.batch_size=256", "reader.cache=keep"]
    keys += ["reader.read_threads=2", "reader.sample_shuffle=seed", "dataset.num_subfolders_train=100"]

    def measure(files, samples, epochs):
        counts = [f"dataset.num_files_train={files}", f"dataset.num_samples_per_file={samples}"]
        place = [f"dataset.data_folder={tmpfs}/{files}", f"train.epochs={epochs}"]
        run(*keys, *counts, *place, "workflow.generate_data=true", "workflow.train=false")
        result = run(*keys, *counts, *place)
        rate = statistics.median(epoch["samples_per_second"] for epoch in result["train"]["epochs"])
        return result["per_rank"][0]["peak_rss_bytes"], rate

    (rss, rate) = measure(*small, 5)
    (large_rss, large_rate) = benchmark.pedantic(measure, (*large, 3 if large[0] > 1000 else 1))
    memory = large_rss / rss
    slower = rate / large_rate
    note(
        f"{memory:12.2f}x the memory ({large_rss >> 20} MiB), {slower:.2f}x the time a sample",
        memory=memory,
        time=slower,
    )


@pytest.mark.parametrize("stdev", [0, 60])
def test_memory_with_large_samples(benchmark, note, stdev):
    keys = ["dataset.format=npz", "dataset.num_files_train=16", "dataset.record_length_bytes=140MiB"]
    keys += [f"dataset.record_length_bytes_stdev={stdev}MiB", "reader.queue_bytes=600MiB", "reader.read_threads=4"]
    run(*keys, "workflow.generate_data=true", "workflow.train=false")
    result = benchmark.pedantic(lambda: run(*keys, "reader.batch_size=2", "train.computation_time=0.5"))
    sizes = [path.stat().st_size for path in sorted(Path("data/train").iterdir())]
    batch = max(map(sum, zip(sizes[::2], sizes[1::2], strict=True)))
    rss = result["per_rank"][0]["peak_rss_bytes"]
    allowed = (600 << 20) + batch + (150 << 20)
    note(f"{rss >> 20:12,} MiB, of {allowed >> 20:,} for the queue, the batch and 150 more", ratio=rss / allowed)
    assert rss <= allowed
