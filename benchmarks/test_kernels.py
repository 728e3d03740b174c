import asyncio
import io
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import google_crc32c
import numpy as np
import pandas
import pytest
import tensorflow as tf
from isal import isal_zlib

from dlio._native import checksum, csvtext, order, tfrecord
from dlio._native.clock import Waiter
from dlio._native.columns import AT, LENGTH, OFFSET, table
from dlio._native.content import Content
from dlio._native.meter import Meter
from dlio._native.paths import ListedPaths
from dlio._native.reads import Reader
from dlio._native.throttle import Throttle
from dlio.threads import ThreadPool

BLOCK = np.random.default_rng(0).bytes(1 << 20)


def repeated(work, times=64):
    return lambda: [work() for _ in range(times)]


def pieces_between(bounds):
    pieces = table(len(bounds) - 1)
    pieces[:, AT] = bounds[:-1]
    pieces[:, LENGTH] = np.diff(bounds)
    return pieces


@pytest.mark.parametrize("level", range(checksum.BEST_LEVEL + 1))
def test_crc32c_at_level(beside, level):
    ours = repeated(lambda: checksum.crc32c(BLOCK, 0, level))
    beside(ours, "google-crc32c", repeated(lambda: google_crc32c.value(BLOCK)), 64, "MiB")


@pytest.mark.parametrize("peer", [zlib, isal_zlib], ids=["zlib", "isal"])
def test_crc32(beside, peer):
    beside(repeated(lambda: checksum.crc32(BLOCK)), peer.__name__, repeated(lambda: peer.crc32(BLOCK)), 64, "MiB")


def test_seeded_bytes(beside):
    out = np.empty(1 << 20, np.uint8)
    peer = np.random.SFC64()
    ours = repeated(lambda: Content(1).fill(out, 0, 0, 4096))
    beside(ours, "NumPy's SFC64", repeated(lambda: peer.random_raw(1 << 17)), 64, "MiB")


def test_permutation(beside):
    size = 2**20 + 1  # the worst case: nearly half of the values must go through twice
    positions = np.arange(size)
    peer = np.random.default_rng(0)
    beside(lambda: order.permute(positions, size, 1), "NumPy's stored one", lambda: peer.permutation(size), size, "ids")


def packed_records(count):
    sizes = np.full(count, 2500)
    raw = np.empty(tfrecord.record_bytes(sizes).sum() + 1024, np.uint8)
    return lambda: raw[: tfrecord.RecordEncoder(Content(1), 0, sizes).pack(raw)]


def test_tfrecord_packing(beside):
    def peer():
        with tf.io.TFRecordWriter(os.devnull) as out:
            for _ in range(10_000):
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(BLOCK[:2500])
                example.features.feature["size"].int64_list.value.append(2500)
                out.write(example.SerializeToString())

    beside(packed_records(10_000), "TFRecordWriter", peer, 10_000, "records")


def test_tfrecord_scanning_and_parsing(beside):
    raw = packed_records(10_000)()
    pieces = pieces_between(np.concatenate(([0], tfrecord.scan(raw, 0))))
    payloads = tf.constant([raw[at + 12 : at + length - 4].tobytes() for at, length in pieces[:, (AT, LENGTH)]])

    def ours():
        tfrecord.Parser(b"image", tfrecord.BYTES, True).decode(table(len(tfrecord.scan(raw, 0))), pieces, raw, raw)

    spec = {"image": tf.io.FixedLenFeature([], tf.string)}
    beside(ours, "tf.io.parse_example", lambda: tf.io.parse_example(payloads, spec), 10_000, "records")


@pytest.mark.parametrize("style", ["%.6f", "%s", "%.18e"])
def test_csv_numbers(beside, style):
    text = io.BytesIO()
    values = np.random.default_rng(0).normal(size=(2000, 256))
    np.savetxt(text, values, style, ",")
    raw = np.frombuffer(text.getvalue(), np.uint8)
    out = np.empty(values.nbytes, np.uint8)
    samples = pieces_between(np.arange(len(values) + 1) * values[0].nbytes)

    def ours():
        pieces = pieces_between(np.append(csvtext.RowFinder().find(raw, 0), len(raw)))
        csvtext.Parser(b"").decode(samples, pieces, raw, out)

    beside(ours, "pandas", lambda: pandas.read_csv(io.BytesIO(raw), header=None), values.size, "numbers")


def test_batched_reads_of_4_kib(beside):
    Path("file").write_bytes(BLOCK * 64)
    requests = pieces_between(np.arange(257) * 4096)
    out = np.empty(1 << 20, np.uint8)
    requests[:, OFFSET] = np.random.default_rng(0).permutation(16_384)[:256] * 4096
    reader = Reader(ListedPaths(["file"]), 0, Throttle(0, 0), 1)
    meter = Meter()
    places = [([out[at : at + 4096]], offset) for at, offset in requests[:, (AT, OFFSET)].tolist()]
    with open("file", "rb") as file:
        peer = repeated(lambda: [os.preadv(file.fileno(), *place) for place in places])
        beside(repeated(lambda: reader.read(requests, out, meter)), "os.preadv", peer, 64 * 256, "reads")
    reader.close()


def test_handing_work_to_a_thread(beside):
    workers = ThreadPool(2, "bench")
    executor = ThreadPoolExecutor(2)

    async def hops(submit):
        for _ in range(500):
            for job in [submit(int) for _ in range(4)]:
                await job

    def peer():
        asyncio.run(hops(lambda work: asyncio.get_running_loop().run_in_executor(executor, work)))

    beside(lambda: asyncio.run(hops(workers.run)), "run_in_executor", peer, 2000, "jobs")
    workers.close()
    executor.shutdown()


@pytest.mark.parametrize("compute", ["sleep", "busy"])
def test_a_wait_of_375_us(benchmark, note, compute):
    wait = Waiter(compute == "busy").wait
    mean = np.mean(benchmark.pedantic(repeated(lambda: wait(375e-6), 1000), warmup_rounds=1))
    note(f"{mean * 1e6:12.1f} us on average", mean_seconds=mean)
