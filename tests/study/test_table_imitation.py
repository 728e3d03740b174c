"""An imitation of Parquet or Arrow reads as many bytes as its original, in as many requests."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dlio
from dlio.errors import UsageError
from tests.support import command, generate, load, run, this_process

ROWS = 3000


def columns_of(kind, rows):
    random = np.random.default_rng(rows)
    sizes = random.integers(0, 40, rows)
    words = [f"word{number}" for number in range(50)]
    return {
        "small-integers": lambda: {name: random.integers(0, 5, rows) for name in "abc"},
        "sorted": lambda: {"a": np.arange(rows) // 100},
        "floats": lambda: {"a": random.random(rows)},
        "dictionary": lambda: {"a": pa.array(random.choice(words, rows)).dictionary_encode(), "b": sizes},
        "strings": lambda: {"a": pa.array([" ".join(words[:size]) for size in sizes], pa.large_string()), "b": sizes},
        "nested": lambda: {"a": [random.integers(0, 999, (size, 2)).tolist() for size in sizes]},
        "boxes": lambda: {
            "a": [random.integers(0, 999, (size, 2)).tolist() for size in sizes],
            "b": [" ".join(words[: size % 3 * 9]) for size in sizes],
        },
        "media": lambda: {"a": [{"bytes": random.bytes(9 * size + 1), "path": "x" * 9} for size in sizes], "b": sizes},
    }[kind]()


def write(name, compression, kind):
    """Two shards, of unequal sizes."""
    Path("data").mkdir()
    for shard, rows in enumerate((ROWS, 2 * ROWS // 3)):
        table = pa.table(columns_of(kind, rows))
        path = f"data/{shard}.{name}"
        if name == "parquet":
            pq.write_table(table, path, row_group_size=ROWS // 6, compression=compression)
        else:
            with pa.ipc.new_stream(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as out:
                out.write_table(table, ROWS // 6)


@pytest.mark.parametrize("kind", ["small-integers", "sorted", "floats", "dictionary", "strings", "nested", "media"])
@pytest.mark.parametrize(
    ("name", "compression"), [("parquet", "snappy"), ("parquet", None), ("arrow", None), ("arrow", "lz4")]
)
def test_bytes_and_requests(name, compression, kind):
    write(name, compression, kind)
    command("inspect", "data", "--write-workload", "like.yaml", via=this_process)
    original = run(reader={"batch_size": 250})
    imitation = dlio.run(dlio.load_workload("like.yaml", {"reader.batch_size": 250})).to_dict()
    assert imitation["train"]["samples"] == pytest.approx(original["train"]["samples"], rel=0.03)
    assert imitation["io"]["bytes_read"] == pytest.approx(original["io"]["bytes_read"], rel=0.05)
    assert imitation["io"]["reads"] == pytest.approx(original["io"]["reads"], rel=0.05)


@pytest.mark.parametrize("kind", ["strings", "nested", "boxes"])
def test_shuffled_arrow_reads_neither_offsets_nor_empty_rows(kind):
    write("arrow", None, kind)
    command("inspect", "data", "--write-workload", "like.yaml", via=this_process)
    for shuffle in ("off", "seed"):
        reader = {"batch_size": 250, "sample_shuffle": shuffle}
        original = run(reader=reader)["io"]
        imitation = dlio.run(dlio.load_workload("like.yaml", {"reader": reader})).to_dict()["io"]
        for figure in ("bytes_read", "reads"):
            assert imitation[figure] == pytest.approx(original[figure], rel=0.05), (figure, shuffle)


def test_rows_in_pieces_and_empty_rows():
    columns = [
        {"name": "a", "dtype": "string", "size": 9, "pieces": 3},
        {"name": "b", "dtype": "string", "size": 4, "empty": 0.5},
    ]
    paths = generate("arrow", 2, 4, None, parquet={"columns": columns})
    rows = [row for path in paths for row in pa.ipc.open_file(path).read_all().to_pylist()]
    assert [(list(map(len, row["a"])), len(row["b"])) for row in rows] == [([3, 3, 3], 8), ([3, 3, 3], 0)] * 4
    for shuffle in ("off", "seed"):
        loaded = load(reader={"sample_shuffle": shuffle})
        assert [loaded[at].tobytes().decode() for at in range(8)] == ["".join(row["a"]) + row["b"] for row in rows]
    with pytest.raises(UsageError, match="rearranged"):
        load(reader={"verify": "content"})
    with pytest.raises(UsageError, match="only strings in Arrow"):
        generate("parquet", 2, 4, None, "other", parquet={"columns": columns})


@pytest.mark.parametrize("name", ["parquet", "arrow"])
def test_a_share_of_each_group_is_random(name):
    parquet = {"columns": [{"name": "a", "dtype": "binary", "size": 100, "random": 0.25}], "row_group_size": 8}
    generate(name, 1, 12, None, parquet=parquet, compression="zstd")
    rows = load(reader={"verify": "content", "batch_size": 5, "sample_shuffle": "seed"})
    assert [number for number in range(12) if rows[number].any()] == [0, 1, 8]
