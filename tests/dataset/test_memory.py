import gc
import tracemalloc

import numpy as np
import pytest

from dlio.cluster import Cluster
from dlio.phases.discovery import discover
from tests.assorted import KINDS, assorted
from tests.support import load, workload


def held_by_index():
    tracemalloc.start()
    try:
        index = discover(workload(), Cluster()).index
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(index.paths)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["npz-zip", "csv", "tfrecord", "indexed_binary"])
def test_an_index_holds_under_200_bytes_for_each_further_file(kind):
    pattern = f"data/{'long' * 50}/{{}}{'name' * 40}"
    assorted(kind, range(100), pattern)
    discover(workload(), Cluster())  # which imports what it needs
    before = held_by_index()
    assorted(kind, range(100, 600), pattern)
    size, files = np.subtract(held_by_index(), before)
    assert size / files < 200


@pytest.mark.parametrize("kind", KINDS)
def test_unlike_files_give_together_the_samples_that_each_gives_alone(kind):
    assorted(kind, range(6))
    alone = [sample for number in range(6) for sample in load(f"data/{number}.{KINDS[kind][0]}").values()]
    together = load(reader={"access": "indexed", "sample_shuffle": "seed", "batch_size": 4})
    assert [together[number].tolist() for number in range(len(together))] == [sample.tolist() for sample in alone]


def test_hdf5_files_of_more_shapes_than_grids_are_kept_for():
    import h5py

    assorted("hdf5-gzip", range(520))
    loaded = load(reader={"batch_size": 64})
    with h5py.File("data/518.h5") as file:
        assert [loaded[len(loaded) - back].tolist() for back in (4, 3, 2)] == file["records"][...].tolist()
