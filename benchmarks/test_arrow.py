"""Shuffled rows of Arrow from the page cache, on two threads, beside pyarrow's memory-mapped table."""

import time

import numpy as np
import pyarrow as pa
import pytest

import dlio
from benchmarks.test_formats import epoch_of, in_two_threads

BATCH = 64


def lists_of(lengths, kind):
    offsets = np.concatenate(([0], np.cumsum(lengths))).astype(np.int32)
    values = np.random.default_rng(0).integers(0, 100, offsets[-1], np.uint8 if kind == "bytes" else kind)
    if kind == "bytes":
        return pa.Array.from_buffers(pa.binary(), len(lengths), [None, pa.py_buffer(offsets), pa.py_buffer(values)])
    return pa.ListArray.from_arrays(offsets, values)


def tokens(rows):
    return {"input_ids": lists_of(np.random.default_rng(0).integers(256, 768, rows), "int32")}


def labelled_images(rows):
    return {"image": lists_of(np.random.default_rng(0).integers(50_000, 150_000, rows), "bytes"), "label": range(rows)}


def write(path, columns, batch_rows, compression=None):
    table = pa.table(columns)
    with pa.ipc.new_stream(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, batch_rows)


def shuffled(path, **dataset):
    reader = {"batch_size": BATCH, "read_threads": 2, "cache": "keep", "sample_shuffle": "seed"}
    return dlio.load_workload(None, {"dataset": {"data_folder": path} | dataset, "reader": reader})


def pyarrow_rows(path):
    """As Hugging Face's `datasets` does: slice each row from its record batch. `Table.take` joins all batches first."""

    def epoch():
        with pa.memory_map(path) as file:
            batches = list(pa.ipc.open_stream(file))
            firsts = np.cumsum([0, *map(len, batches)])

            def take(ids):
                numbers = np.searchsorted(firsts, ids, "right") - 1
                places = zip(numbers.tolist(), (ids - firsts[numbers]).tolist(), strict=True)
                table = pa.Table.from_batches([batches[number].slice(row, 1) for number, row in places])
                return min(len(column.to_numpy()) for column in table.columns)

            order = np.random.default_rng(0).permutation(firsts[-1]).reshape(2, -1, BATCH)
            return in_two_threads(lambda half: sum(map(take, half)), order)

    return epoch


@pytest.mark.parametrize(
    ("columns", "rows", "batch_rows", "compression"),
    [(tokens, 65_536, 1000, None), (tokens, 65_536, 1000, "lz4"), (labelled_images, 16_384, 100, None)],
)
def test_read_arrow(beside, columns, rows, batch_rows, compression):
    write("a.arrow", columns(rows), batch_rows, compression)
    workload = shuffled("a.arrow")
    peer = pyarrow_rows("a.arrow")
    assert epoch_of(workload)() == peer() == rows
    beside(epoch_of(workload), "pyarrow's mapped rows in two threads", peer, rows, "samples")


def test_indexing_arrow_grows_linearly(note):
    seconds = []
    for batches in (1000, 1000, 10_000):  # The first run also imports.
        write("a.arrow", {"text": lists_of(np.arange(10 * batches) % 100, "bytes"), "label": range(10 * batches)}, 10)
        start = time.process_time()
        dlio.Loader(shuffled("a.arrow", index_cache=False)).close()
        seconds.append(time.process_time() - start)
    growth = seconds[2] / seconds[1]
    note(f"{10_000 / seconds[2]:12,.0f} batches/s {growth:6.1f}x the time for ten times as many", growth=growth)
    assert growth < 15
