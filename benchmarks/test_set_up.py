"""One epoch of `dlio.Loader`, with its set-up and its closing, beside the epochs of a run on the same files."""

import statistics
import time
from pathlib import Path

import pytest

import dlio
from benchmarks.conftest import ROUNDS

# format, files, samples a file, bytes a sample, batch size
CASES = {
    "jpeg-8k": ("jpeg", 40_000, 1, 8_000, 256),
    "jpeg-315k": ("jpeg", 3_000, 1, 322_957, 24),
    "tfrecord-2k": ("tfrecord", 8, 24_000, 2_500, 48),
    "tfrecord-3m": ("tfrecord", 256, 1, 2_828_486, 1),
    "hdf5-4k": ("hdf5", 1, 65_536, 4_096, 64),
    "csv": ("csv", 8, 2_048, 4_096, 64),
}


@pytest.mark.parametrize("case", CASES)
def test_a_loader_with_its_set_up(benchmark, note, monkeypatch, tmp_path, case):
    """The data folder has no manifest, so each loader lists it, as it would anyone's files."""
    name, files, samples, size, batch = CASES[case]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    dataset = {"format": name, "num_files_train": files, "num_samples_per_file": samples, "record_length_bytes": size}
    dlio.generate(dlio.load_workload(None, {"dataset": dataset}))
    Path("data/train").rename("files")
    reader = {"batch_size": batch, "read_threads": 2, "cache": "keep"}
    keys = {"dataset": {"data_folder": "files", "format": name}, "reader": reader}
    rounds = []

    def alternate():
        epochs = dlio.run(dlio.load_workload(None, keys | {"train.epochs": 3})).to_dict()["train"]["epochs"]
        running_rate = statistics.median(epoch["samples_per_second"] for epoch in epochs)
        start = time.perf_counter()
        loader = dlio.Loader(dlio.load_workload(None, keys))
        set_up_seconds = time.perf_counter() - start
        with loader:
            assert sum(map(len, loader)) == files * samples
        rounds.append((files * samples / (time.perf_counter() - start) / running_rate, set_up_seconds))

    benchmark.pedantic(alternate, rounds=ROUNDS)
    ratio, seconds = map(statistics.median, zip(*rounds, strict=True))
    note(f"{ratio:12.2f} of the running rate; set-up takes {seconds * 1e3:.1f} ms", ratio=ratio, seconds=seconds)
