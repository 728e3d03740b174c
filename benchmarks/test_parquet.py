"""Parquet as pyarrow writes it, from the page cache on two threads, beside pyarrow's reading by row group."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dlio
from benchmarks.test_arrow import lists_of
from benchmarks.test_formats import in_two_threads

FILES = 4


def wide(rng):
    return {f"c{number}": rng.random(262_144, np.float32) for number in range(40)}


def blobs(rng):
    return {"image": [rng.bytes(114_660) for _ in range(1000)]}


def clicks(rng):
    """Few distinct values, and some nulls."""
    rows = 262_144
    counts = {f"n{number}": pa.array(rng.geometric(0.1, rows), mask=rng.random(rows) < 0.2) for number in range(13)}
    return counts | {f"c{number}": (rng.zipf(1.3, rows) % 50_000).astype(np.int32) for number in range(26)}


def text(rng):
    words = np.array(["".join(map(chr, rng.integers(97, 123, length))) for length in rng.integers(2, 10, 20_000)])
    return {"text": [" ".join(words[rng.zipf(1.2, length) % len(words)]) for length in rng.integers(50, 800, 12_000)]}


def tokens(rng):
    return {"input_ids": lists_of(rng.integers(256, 768, 16_384), "int32")}


# the columns, the rows of a group and of a batch, and the writer's options
CASES = {
    "wide": (wide, 65_536, 16_384, {"use_dictionary": False}),
    "blobs": (blobs, 100, 64, {}),
    "clicks": (clicks, 65_536, 16_384, {}),
    "clicks-zstd": (clicks, 65_536, 16_384, {"compression": "zstd"}),
    "clicks-small-zstd": (clicks, 4096, 16_384, {"compression": "zstd"}),
    "text": (text, 1000, 64, {}),
    "text-zstd": (text, 1000, 64, {"compression": "zstd"}),
    "text-lz4": (text, 1000, 64, {"compression": "lz4"}),
    "text-gzip": (text, 1000, 64, {"compression": "gzip"}),
    "tokens": (tokens, 1000, 64, {}),
}


def written(case):
    """Return the workload of a case, and its count of rows."""
    columns, group, batch, options = CASES[case]
    table = pa.table(columns(np.random.default_rng(0)))
    Path("data").mkdir()
    for number in range(FILES):
        pq.write_table(table, f"data/{number}.parquet", row_group_size=group, **options)
    reader = {"access": "stream", "batch_size": batch, "read_threads": 2, "cache": "keep"}
    return dlio.load_workload(None, {"dataset.data_folder": "data", "reader": reader}), FILES * len(table)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("looks", [False, True], ids=["decoded", "looked-at"])
def test_read_parquet_of_pyarrow(beside, case, looks):
    """pyarrow stops at columns. dlio makes rows of several only for a loop that looks at them."""
    workload, rows = written(case)
    footers = {path: pq.read_metadata(path) for path in Path("data").iterdir()}
    groups = [(path, group) for path, footer in footers.items() for group in range(footer.num_row_groups)]

    def read(place):
        path, group = place
        return len(pq.ParquetFile(path, metadata=footers[path]).read_row_group(group, use_threads=False))

    def peer():
        return in_two_threads(read, groups)

    def ours():
        with dlio.Loader(workload) as loader:
            return sum(len(batch) for batch in loader if not looks or batch[0].size)

    assert ours() == peer() == rows
    beside(ours, "pyarrow by row group in two threads", peer, rows, "samples")
