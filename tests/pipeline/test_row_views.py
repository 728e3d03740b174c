"""Samples as views of row groups, and the kernels that make the rows and find them."""

from itertools import count as counting
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dlio
from dlio._native.columns import AT, BUFFER, FILE, ID, LENGTH, OFFSET, PIECE, ROW
from dlio._native.covering import chunk_table, covering, places_of
from dlio._native.group_spans import SpanPlanner
from dlio._native.order import Interleaver
from dlio._native.row_views import ViewTable
from dlio._native.rows import copy_ranges, interleaved
from dlio.pipeline.window_order import WindowRuns
from tests.support import run, workload


def table_of(rows, first_id, end_id):
    runs, progressions, _ = Interleaver([np.array([[7, first_id, end_id + 1]])], 1).take_runs(end_id - first_id)
    return ViewTable(runs, progressions, [[(rows, 100, 7, 90, 3)]])


def take(size):
    return np.empty(size, np.uint8)


@pytest.mark.parametrize("seed", range(30))
def test_columns_become_rows(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(1, 700 if seed else 2)) + 20_000 * (seed in (2, 4))  # Many rows bypass the cache.
    columns = []
    wanted = [b""] * count
    for _ in range(rng.integers(1, 12)):
        width = int(rng.choice([0, 1, 2, 3, 4, 4, 8, 40] if seed % 3 == 1 else [4] * 6 + [8] * 4 + [1]))
        varies = seed % 2 and rng.random() < 0.3
        bounds = 5 + rng.integers(0, 9, count + 1).cumsum() if varies else np.arange(count + 1) * width
        data = rng.integers(0, 256, bounds[-1], np.uint8)
        columns.append((data, bounds if varies else width))
        wanted = [row + data[bounds[i] : bounds[i + 1]].tobytes() for i, row in enumerate(wanted)]
    offsets = np.cumsum([0, *map(len, wanted)])
    assert interleaved(count, columns, offsets[-1] + 1, 1, take) is None
    rows = interleaved(count, columns, offsets[-1], 1, take)

    ids = np.arange(count) + 100
    samples = table_of(rows, 100, 100 + count)[:]
    assert [rows.data[at : at + length].tobytes() for at, length in samples[:, [AT, LENGTH]]] == wanted
    assert samples[:, [FILE, ID, ROW, BUFFER]].tolist() == [[7, one, one - 90, 3] for one in ids]

    first, end = sorted(rng.integers(0, count + 1, 2))
    later = table_of(rows, 100 + first, 100 + end)
    assert (len(later), later.sample_bytes) == (end - first, offsets[end] - offsets[first])
    assert later[1:].tolist() == samples[first + 1 : end].tolist()
    out = take(2 + offsets[end] - offsets[first])
    assert copy_ranges([(rows, 0, 1)], np.array([[offsets[first], offsets[end], 2]]), out)
    assert out[2:].tobytes() == b"".join(wanted[first:end])
    assert not copy_ranges([(rows, 0, 1)], np.array([[offsets[first], offsets[end], 3]]), out)


@pytest.mark.parametrize("size", [1, 7, 60, 3000])
@pytest.mark.parametrize("width", [1, 2, 5, 40])
def test_views_of_interleaved_files_are_in_the_order_of_their_ids(width, size):
    rng = np.random.default_rng(width)
    firsts = rng.permutation(30) * 100
    files = np.column_stack((np.arange(30), firsts, firsts + rng.integers(1, 90, 30)))
    listing = Interleaver([files], width)
    describing = Interleaver([files], width)
    rows = interleaved(30, [(take(120), 4)], 120, 1, take)
    while len((taken := listing.take(size))[0]):
        ids, ended = taken
        runs, progressions, ended_files = describing.take_runs(size)
        assert ended_files == ended.tolist()
        assert WindowRuns(runs, progressions, ended_files, len(ids)).ids().tolist() == ids.tolist()
        parts = [[(rows, firsts[file] + row, file, firsts[file], 1) for row in (0, 30, 60)] for file, _, _ in runs]
        start, stop = sorted(rng.integers(0, len(ids) + 1, 2))
        for places in (slice(None), slice(start, stop)):
            table = ViewTable(runs, progressions, parts)[places]
            assert table[:, ID].tolist() == ids[places].tolist()
            assert table[:, AT].tolist() == (ids[places] % 100 % 30 * 4).tolist()
            assert (firsts[table[:, FILE]] + table[:, ROW]).tolist() == ids[places].tolist()
        with pytest.raises(ValueError, match="do not hold"):
            ViewTable(runs, progressions, [[]] * len(runs))[:]


@pytest.mark.parametrize("seed", range(10))
def test_requests_cover_ranges_in_any_order(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0, 9, (3, 20))
    offsets = 50 + (sizes + rng.choice([0, 0, 0, 2, 7, -6], sizes.shape)).cumsum().reshape(sizes.shape) - sizes
    file = rng.bytes(int(offsets.max()) + 9)
    requests = covering(4, 10, offsets, sizes, 3)
    gaps = offsets[:, 1:] - (offsets + sizes)[:, :-1]
    assert np.bincount(requests[:, PIECE])[10:].tolist() == (1 + ((gaps < 0) | (gaps > 3)).sum(axis=1)).tolist()
    assert requests[:, AT].tolist() == [0, *requests[:-1, LENGTH].cumsum()]
    buffer = b"".join(file[offset : offset + length] for offset, length in requests[:, [OFFSET, LENGTH]])
    places = places_of(requests, offsets, sizes)
    for place, offset, size in zip(places.flat, offsets.flat, sizes.flat, strict=True):
        assert buffer[place : place + size] == file[offset : offset + size]
    codecs = rng.integers(0, 2**32, sizes.shape, np.uint32)
    values = rng.integers(0, 2**40, sizes.shape)
    later = requests[requests[:, PIECE] > 10]
    chunks = chunk_table(later, 1, 3, offsets.astype(np.uint16), sizes.astype(np.uint8), codecs, values)
    assert chunks == np.stack((places, sizes, codecs, values, offsets), axis=-1)[1:].tobytes()
    with pytest.raises(ValueError, match="have these groups"):
        chunk_table(requests, 1, 4, offsets, sizes, codecs, values)


def test_a_range_that_no_file_can_have_is_refused():
    for offset, size in ((0, -5), (-1, 5), (2**62, 2**62)):
        with pytest.raises(ValueError, match="no file has"):
            covering(0, 0, np.array([[offset]]), np.array([[size]]))


@pytest.mark.parametrize("seed", range(20))
def test_each_group_that_a_window_needs_gets_one_job_by_then(seed):
    rng = np.random.default_rng(seed)
    first_rows = [np.cumsum([0, *rng.integers(1, 30, rng.integers(1, 9))]) for _ in range(6)]
    first_ids = np.cumsum([0, *(rows[-1] for rows in first_rows)])
    files = [SimpleNamespace(first_rows=rows, bounds=3 * rows, known_damage={}) for rows in first_rows]
    index = SimpleNamespace(groups_of=files.__getitem__, first_ids=first_ids.__getitem__)
    # As a rank's share does, a run may begin and end within a group.
    shares = [
        [file, *np.sort(first_ids[file] + rng.choice(rows[-1] + 1, 2, False))] for file, rows in enumerate(first_rows)
    ]
    width = int(rng.integers(1, 5))
    listing = Interleaver([np.array(shares)], width)
    describing = Interleaver([np.array(shares)], width)
    loaded = []

    def make_job(file, groups, keep):
        loaded.extend((id(file), group) for group in groups)
        rows = int(file.first_rows[groups.stop] - file.first_rows[groups.start])
        with pytest.raises(ValueError, match="gave 0 rows"):
            keep([])
        keep([interleaved(rows, [(take(3 * rows), 3)], 3 * rows, 1, take)])

    planner = SpanPlanner(index, make_job, None, counting(), jobs_a_window=int(rng.integers(1, 4)), lazy=False)
    needed = set()
    while len(ids := listing.take(size := int(rng.integers(1, 70)))[0]):
        table, _, sample_bytes = planner.plan(*describing.take_runs(size)[:2]).finish()
        assert (table[:, ID].tolist(), sample_bytes) == (ids.tolist(), 3 * len(ids))
        for file, row in table[:, [FILE, ROW]].tolist():
            needed.add((id(files[file]), int(first_rows[file].searchsorted(row, "right")) - 1))
        assert sorted(loaded) == sorted(needed)


@pytest.mark.parametrize("access", ["indexed", "stream"])
@pytest.mark.parametrize("keys", [["label", "image"], ["image", "label"]])
def test_one_key_in_groups_and_another_that_is_not(keys, access):
    arrays = {"label": np.arange(90), "image": np.random.default_rng(0).integers(0, 9, (90, 40), np.uint8)}
    with h5py.File("a.h5", "w") as file:
        file["label"] = arrays["label"]
        file.create_dataset("image", data=arrays["image"], chunks=(16, 40), compression="gzip")
    with dlio.Loader(workload("a.h5", dataset={"key": keys}, reader={"access": access, "batch_size": 7})) as loader:
        batches = list(loader)
    for key in keys:
        assert np.array_equal(np.concatenate([batch.field(key).array() for batch in batches]), arrays[key])


def write_files(counts, group):
    Path("data").mkdir()
    first = 0
    for number, count in enumerate(counts):
        ids = np.arange(first, first + count)
        columns = {"id": ids, "twice": (2 * ids).astype(np.int32)}
        pq.write_table(pa.table(columns), f"data/{number}.parquet", row_group_size=group)
        first += count


@pytest.mark.parametrize(
    "reader",
    [
        {"access": "indexed", "read_threads": 3, "file_shuffle": "seed"},
        {"access": "indexed", "computation_threads": 2, "queue_bytes": 1000},
        {"access": "stream", "read_threads": 3},
        {"access": "stream", "read_threads": 2, "sample_shuffle": "seed", "shuffle_size": 100},
    ],
)
@pytest.mark.parametrize(("group", "batch"), [(7, 50), (300, 16)])
def test_each_group_is_read_once_and_batches_outlast_it(reader, group, batch):
    counts = [700, 1, 0, 333, 1000, 2]
    write_files(counts, group)
    reader = reader | {"batch_size": batch}
    with dlio.Loader(workload(reader=reader)) as loader:
        batches = list(loader)
    rows = np.concatenate([one.array() for one in batches])
    assert rows["id"].tolist() == np.concatenate([one.ids for one in batches]).tolist()
    assert sorted(rows["id"]) == list(range(sum(counts)))
    assert (rows["twice"] == 2 * rows["id"]).all()
    assert run(reader=reader)["io"]["reads"] == sum(-(-count // group) for count in counts)


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_rows_are_made_at_the_first_look_and_from_then_on_by_the_readers(compression):
    values = np.random.default_rng(0).integers(0, 1000, (40_000, 7), np.int32)
    columns = {f"c{number}": column for number, column in enumerate(values.T)}
    options = {"row_group_size": 1000, "data_page_size": 1500, "write_batch_size": 100, "use_dictionary": False}
    pq.write_table(pa.table(columns), "a.parquet", compression=compression, **options)
    reader = {"batch_size": 300, "read_threads": 2}

    def is_made(batch):
        return all(isinstance(buffer, np.ndarray) for buffer in batch._buffers.values())

    with dlio.Loader(workload("a.parquet", reader=reader)) as loader:
        unseen = list(loader)
    assert not any(map(is_made, unseen))
    assert unseen[5][7].item() == tuple(values[1507])
    assert b"".join(batch.array().tobytes() for batch in unseen) == values.tobytes()

    with dlio.Loader(workload("a.parquet", reader=reader)) as loader:
        seen = [(batch.array().tobytes(), is_made(batch)) for batch in loader]
    assert b"".join(data for data, _ in seen) == values.tobytes()
    assert all(made for _, made in seen[len(seen) // 2 :])


def test_no_group_is_read_beyond_the_last_step():
    write_files([1000], 100)
    reader = {"access": "stream", "batch_size": 50, "read_threads": 2}
    assert run(reader=reader, train={"total_training_steps": 5})["io"]["reads"] == 3
