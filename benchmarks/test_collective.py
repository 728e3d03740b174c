"""Where collective reading wins and where it loses: 4 ranks, over the number of groups and the storage's latency."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

import dlio

BIN = Path(sys.executable).parent
RANKS = 4
REPEATS = 3
# samples, bytes a sample, batch, shuffle; all in one HDF5 file, read from the page cache
CASES = {
    "4KiB-in-order": (16_384, 4096, 64, "off"),
    "4KiB-shuffled": (16_384, 4096, 64, "seed"),
    "1MiB-shuffled": (512, 1 << 20, 4, "seed"),
}


@pytest.mark.parametrize("latency", [0, 0.0001, 0.001])
@pytest.mark.parametrize("case", CASES)
def test_collective(benchmark, note, case, latency):
    samples, size, batch, shuffle = CASES[case]
    dataset = {"format": "hdf5", "num_files_train": 1, "num_samples_per_file": samples, "record_length_bytes": size}
    dlio.generate(dlio.load_workload(None, {"dataset": dataset}))
    keys = (
        f"reader.file_access=collective reader.batch_size={batch} reader.sample_shuffle={shuffle} reader.cache=keep "
        f"reader.read_threads=2 storage.added_latency={latency} train.epochs={REPEATS} --json"
    )

    def rate(groups):
        line = [BIN / "mpiexec", "-n", str(RANKS), BIN / "dlio", "run", f"reader.collective_groups={groups}"]
        result = json.loads(subprocess.run([*line, *keys.split()], capture_output=True, check=True).stdout)
        return statistics.median(epoch["samples_per_second"] for epoch in result["train"]["epochs"])

    apart = rate(RANKS)
    pairs = rate(2)
    together = benchmark.pedantic(rate, (1,))
    text = f"{apart:12,.0f} samples/s at g=4; g=2 {pairs / apart:5.2f}x; g=1 {together / apart:5.2f}x"
    note(text, apart=apart, pairs=pairs, samples_per_chunk=together)
