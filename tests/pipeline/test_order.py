"""Each sample comes exactly once an epoch, in an order that depends on the seed and the interleave alone."""

import itertools
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dlio.cluster import Cluster
from dlio.phases.discovery import discover
from dlio.pipeline.pipeline import Pipeline
from tests.support import COMPRESSIONS, generate, load, workload

SHUFFLES = st.sampled_from(["off", "seed", "random"])


class Rank(Cluster):
    """One of several ranks, played in turn. tests/mpi checks the same under mpiexec."""

    def __init__(self, rank, size):
        super().__init__()
        self.rank = rank
        self.size = size
        self.hosts = ("host",) * size


def epochs_of(folder, ranks, epochs=1, **sections):
    """Return the batches of each rank in each epoch."""
    dataset = discover(workload(folder, **sections), Cluster(), ranks=ranks).dataset
    result = [[] for _ in range(epochs)]
    for rank in range(ranks):
        with closing(Pipeline(dataset, Rank(rank, ranks))) as pipeline:
            pipeline.random_seed = 99  # which rank 0 would have sent
            for number in range(epochs):
                with closing(pipeline.epoch(number)) as epoch:
                    epoch.start()
                    result[number].append(list(iter(epoch.take, None)))
                    assert len(result[number][-1]) == epoch.batches <= epoch.steps
    return result


def ids_of(batches):
    return [number for batch in batches for number in batch.ids.tolist()]


@st.composite
def cases(draw):
    counts = draw(st.lists(st.integers(0, 12), min_size=1, max_size=7).filter(any))
    ranks = draw(st.integers(1, 5))
    reader = {
        "access": draw(st.sampled_from(["stream", "indexed"])),
        "file_access": draw(st.sampled_from([None, "shared", "multi"][: 3 if len(counts) >= ranks else 2])),
        "file_shuffle": draw(SHUFFLES),
        "sample_shuffle": draw(SHUFFLES),
        "batch_size": draw(st.integers(1, 9)),
        "shuffle_size": draw(st.sampled_from([1, 2, 5, 1024])),
        "interleave_files": draw(st.integers(1, 4)),
        "read_type": draw(st.sampled_from(["on_demand", "memory"])),
        "drop_last": draw(st.sampled_from([False, False, True])),
    }
    return counts, ranks, reader, draw(st.none() | st.sampled_from(COMPRESSIONS))


SCHEDULES = st.fixed_dictionaries(
    {
        "read_threads": st.integers(1, 5),
        "computation_threads": st.none() | st.integers(1, 3),
        "queue_bytes": st.sampled_from([None, 1, 60_000]),
        "transfer_size": st.sampled_from([None, 1000, 50_000]),
        "preprocess_time": st.sampled_from([0, 0, 1e-6]),
    }
)


def make_dataset(folder, counts, kind):
    if kind:
        generate(kind[0], len(counts), max(counts), 9000, folder, compression=kind[1], compression_level=1)
        return
    for number, count in enumerate(counts):
        np.savez(Path(folder, f"{number}.npz"), x=np.random.default_rng(number).random((count, 1100)))


@settings(max_examples=150)
@given(cases(), SCHEDULES, st.sampled_from(["pread", "pread", "aiofiles"]), st.booleans())
def test_each_sample_once_in_one_order_whatever_the_schedule(case, schedule, engine, overlap):
    counts, ranks, reader, kind = case
    with tempfile.TemporaryDirectory() as folder:
        make_dataset(folder, counts, kind)
        expected = load(folder, reader={"access": "indexed"})
        plain = epochs_of(folder, ranks, 2, reader=reader)
        varied = epochs_of(
            folder, ranks, 2, reader=reader | schedule, storage={"engine": engine}, train={"overlap": overlap}
        )
    for shards, plain_shards in zip(varied, plain, strict=True):
        assert list(map(ids_of, shards)) == list(map(ids_of, plain_shards))
        batches = list(itertools.chain(*shards))
        if reader["drop_last"]:
            assert len(set(ids_of(batches))) == len(ids_of(batches))
            assert len(set(map(len, shards))) == 1
            assert all(len(batch) == reader["batch_size"] for batch in batches)
        else:
            assert sorted(ids_of(batches)) == list(range(len(expected)))
            assert all(len(batch) == reader["batch_size"] for shard in shards for batch in shard[:-1])
        for batch in batches:
            assert batch.array().tobytes() == b"".join(expected[number].tobytes() for number in batch.ids)


@pytest.mark.parametrize("size", [1, 100, 1500])
def test_a_shuffle_buffer_over_many_windows_keeps_every_sample_whole(size):
    generate("tfrecord", 3, 2000, 3000)
    expected = load(reader={"batch_size": 64})
    reader = {"sample_shuffle": "seed", "shuffle_size": size, "batch_size": 7, "interleave_files": 1}
    shuffled = load(reader=reader | {"read_threads": 3})
    assert all(np.array_equal(sample, expected[number]) for number, sample in shuffled.items())
    assert list(shuffled) == list(load(reader=reader | {"queue_bytes": 100_000}))
    early = np.array(list(shuffled)) - np.arange(6000)
    assert size // 2 <= early.max() < size  # no sample leaves before it has come in


def test_unshuffled_orders():
    generate("tfrecord", 3, 3)
    assert list(load()) == list(load(reader={"access": "indexed", "read_threads": 3})) == list(range(9))
    assert list(load(reader={"read_threads": 2})) == [0, 3, 1, 4, 2, 5, 6, 7, 8]
    assert list(map(ids_of, epochs_of("data", 2)[0])) == [[0, 1, 2, 6, 7, 8], [3, 4, 5]]
    shared = epochs_of("data", 2, reader={"file_access": "shared"})[0]
    assert list(map(ids_of, shared)) == [[0, 1, 2, 3, 4], [5, 6, 7, 8]]


@pytest.mark.parametrize("access", ["stream", "indexed"])
def test_a_file_shuffle_moves_whole_files(access):
    generate("npz", 12, 3)
    ids = list(load(reader={"file_shuffle": "seed", "access": access}))
    assert ids != sorted(ids)
    assert ids == [3 * (first // 3) + row for first in ids[::3] for row in range(3)]


@pytest.mark.parametrize("read_type", ["on_demand", "memory"])
@pytest.mark.parametrize("access", ["stream", "indexed"])
@pytest.mark.parametrize("shuffle", ["file_shuffle", "sample_shuffle"])
def test_what_changes_a_shuffle(shuffle, access, read_type):
    generate("npz", 20, 2)
    reader = {shuffle: "seed", "access": access, "read_type": read_type}

    def orders(**train):
        return [ids_of(epoch[0]) for epoch in epochs_of("data", 1, 2, reader=reader, train=train)]

    first, second = orders()
    assert first != second
    assert orders() == [first, second]
    assert orders(seed_change_epoch=False) == [first, first]
    assert orders(seed=1)[0] != first
    assert list(load(reader=reader | {shuffle: "random"})) != list(load(reader=reader | {shuffle: "random"}))


@pytest.mark.parametrize("steps", [1, 20, 23, 30])
@pytest.mark.parametrize("name", ["tfrecord", "npz"])
def test_an_epoch_that_is_cut_short_is_the_start_of_the_whole_one(name, steps):
    generate(name, 4, 25)
    reader = {"sample_shuffle": "seed", "batch_size": 3, "shuffle_size": 31}
    assert list(load(reader=reader, train={"total_training_steps": steps})) == list(load(reader=reader))[: 3 * steps]
