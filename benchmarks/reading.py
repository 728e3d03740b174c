"""What the benchmarks of Megatron, MDS and Zarr share."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import dlio


def generate(folder, **dataset):
    dlio.generate(dlio.load_workload(None, {"dataset": dataset | {"data_folder": folder}}))


def shuffled_epoch(folder, batch):
    reader = {"batch_size": batch, "read_threads": 2, "cache": "keep", "sample_shuffle": "seed"}
    workload = dlio.load_workload(None, {"dataset.data_folder": folder, "reader": reader})

    def epoch():
        with dlio.Loader(workload) as loader:
            return sum(map(len, loader))

    return epoch


def shuffled_in_two_threads(get, count):
    """Return an epoch that calls `get` with each number below `count`."""

    def read(numbers):
        return sum(get(number) is not None for number in numbers.tolist())

    def epoch():
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(read, np.array_split(np.random.default_rng(0).permutation(count), 2)))

    return epoch


def check_linear_indexing(benchmark, note, small, large):
    """The folder `large` has ten times the samples of `small`."""

    def index(folder):
        start = time.process_time()
        with dlio.Loader(dlio.load_workload(None, {"dataset": {"data_folder": folder, "index_cache": False}})):
            return time.process_time() - start

    least = min(index(small) for _ in range(3))
    most = benchmark.pedantic(index, (large,), rounds=3)
    note(f"{most / least:6.1f} times the CPU time at ten times the size: {most:.2f} s", growth=most / least)
    assert most < 15 * least
