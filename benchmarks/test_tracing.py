"""What a trace costs, where it costs most: 112 KiB samples from the page cache, and steps that take no time."""

import shutil
import statistics

import pytest

import dlio

SAMPLES = 4000
SAMPLE_BYTES = 112 << 10
PAIRS = 31
LAYOUTS = {"tfrecord": 1000, "hdf5": 1000, "npy": 1}  # samples a file: streamed, a read for each, an open for each


@pytest.mark.parametrize("batch", [1, 400])
@pytest.mark.parametrize("name", LAYOUTS)
def test_tracing(benchmark, note, name, batch):
    dataset = {"format": name, "num_files_train": SAMPLES // LAYOUTS[name], "num_samples_per_file": LAYOUTS[name]}
    keys = {"dataset": dataset | {"record_length_bytes": SAMPLE_BYTES}, "train.epochs": 4}
    keys |= {"reader": {"batch_size": batch, "cache": "keep", "read_threads": 2, "file_shuffle": "seed"}}
    keys |= {} if name == "tfrecord" else {"reader.sample_shuffle": "seed"}
    dlio.generate(dlio.load_workload(None, keys))

    def seconds(traced):
        shutil.rmtree("logdir", ignore_errors=True)
        return dlio.run(dlio.load_workload(None, keys | {"workflow.profiling": traced})).to_dict()["train"]["seconds"]

    def ratio(traced_first):
        times = {traced: seconds(traced) for traced in (traced_first, not traced_first)}
        return times[True] / times[False]

    cost = 100 * benchmark.pedantic(lambda: statistics.median(ratio(pair % 2 == 0) for pair in range(PAIRS))) - 100
    note(f"{cost:12.1f}% longer with a trace", cost_percent=cost)
    assert cost < 5
