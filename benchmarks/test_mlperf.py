"""How many accelerators of an MLPerf Storage workload this client can feed from memory."""

import os
import statistics

import dlio
from benchmarks.conftest import ROUNDS
from tests.support import answer

KEYS = {"dataset.num_files_train": 52, "reader.cache": "keep", "train.accelerators_per_rank": 40}


def test_resnet50_for_40_accelerators(benchmark, note):
    dlio.generate(dlio.load_workload("resnet50_h100", KEYS))
    os.sync()  # or writing the files back would share the cores
    words = [f"{key}={value}" for key, value in KEYS.items()]
    results = []
    benchmark.pedantic(lambda: results.append(answer("run", "resnet50_h100", *words)["train"]), rounds=ROUNDS)
    names = ("au_percent", "sustained_au_percent", "samples_per_second")
    au, sustained, rate = (statistics.median(result[name] for result in results) for name in names)
    text = f"{rate:12,.0f} samples/s, AU {au:.1f}%, sustained {sustained:.1f}%"
    note(text, au_percent=au, sustained_au_percent=sustained, rate=rate)
