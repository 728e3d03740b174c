"""The I/O that is asked for is the I/O that happens."""

import asyncio
import gc
import resource
import threading
import time

import pytest

import dlio
from dlio._native.columns import table
from dlio.pipeline.queue import BoundedQueue, ReadyBatches
from dlio.storage.engines.pread import Engine
from tests.support import FORMATS, answer, generate, run, workload


def kernel_bytes_read():
    with open("/proc/self/io") as lines:
        return int(lines.readline().split()[1])


@pytest.mark.parametrize("engine", ["pread", "aiofiles"])  # this count of the kernel's leaves out io_uring
@pytest.mark.parametrize("name", FORMATS)
def test_each_epoch_reads_everything_again_as_the_kernel_confirms(name, engine):
    stored = sum(path.stat().st_size for path in generate(name, 3, 40, 50_000))
    run(storage={"engine": engine})  # so that every module is imported
    before = kernel_bytes_read()
    result = run(train={"epochs": 3}, storage={"engine": engine}, reader={"read_threads": 2})
    assert kernel_bytes_read() - before == pytest.approx(result["io"]["bytes_read"], rel=0.01)
    assert result["io"]["bytes_read"] == pytest.approx(3 * stored, rel=0.01)
    assert result["io"]["opens"] == 9 or engine == "aiofiles"


@pytest.mark.parametrize("name", FORMATS)
def test_indexed_reads_each_sample_alone_and_stream_joins_them(name, engine):
    generate(name, 2, 100, 1000)
    for access, reads in (("indexed", range(200, 201)), ("stream", range(2, 20))):
        result = run(reader={"access": access, "batch_size": 10}, storage={"engine": engine})
        assert result["io"]["reads"] in reads


@pytest.mark.parametrize("access", ["stream", "indexed"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_file_of_one_sample_is_opened_and_read_whole(name, access, engine):
    stored = sum(path.stat().st_size for path in generate(name, 9, 1, 5000))
    io = run(train={"epochs": 2}, reader={"access": access, "batch_size": 4}, storage={"engine": engine})["io"]
    assert (io["opens"], io["reads"], io["bytes_read"]) == (18, 18, 2 * stored)


def test_no_request_exceeds_the_transfer_size(engine):
    generate("hdf5", 1, 10, 10_000)
    assert run(reader={"transfer_size": "4KiB"}, storage={"engine": engine})["io"]["reads"] == 30


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_stream_fills_its_transfers(compression):
    generate("tfrecord", 2, 4000, 2500, compression=compression)
    io = run(reader={"transfer_size": "64KiB", "batch_size": 8})["io"]
    assert 1 <= io["reads"] / (io["bytes_read"] / 65536) < 1.1


@pytest.mark.parametrize("access", ["stream", "indexed"])
def test_compressed_files_are_read_once_in_order(access):
    stored = sum(path.stat().st_size for path in generate("npz", 3, 200, 20_000, compression="zip"))
    io = run(reader={"access": access, "read_threads": 3})["io"]
    assert io["bytes_read"] == pytest.approx(stored, rel=0.001)
    assert io["opens"] == 3


def test_memory_reads_in_the_first_epoch_alone():
    stored = sum(path.stat().st_size for path in generate())
    result = run(reader={"read_type": "memory", "preprocess_time": 0.001}, train={"epochs": 3})
    assert (result["train"]["samples"], result["train"]["sample_bytes"]) == (30, 9000)
    assert result["io"]["bytes_read"] == stored
    assert result["io"]["preprocess_seconds"] >= 0.03


@pytest.mark.parametrize("key", ["added_latency", "bandwidth_limit"])
def test_slowed_storage_is_never_faster_than_asked(key, engine):
    generate("hdf5", 1, 20, 10_000)
    # On a busy machine the client rightly gets the blame for a short run, so slow the storage until it dominates.
    for seconds in (0.1, 0.5, 2.5, 12.5):
        if key == "added_latency":
            result = run(storage={"engine": engine, key: seconds * 2 / 20}, reader={"read_threads": 2})
        else:
            result = run(storage={"engine": engine, key: round(200_000 / seconds)}, reader={"read_threads": 4})
        assert result["train"]["seconds"] >= seconds
        if result["train"]["seconds"] < 1.25 * seconds:
            break
    assert result["verdict"]["bound"] == "storage"


@pytest.mark.parametrize("compute", ["sleep", "busy"])
def test_in_turn_nothing_overlaps(compute):
    generate("hdf5", 1, 10)
    train = {"overlap": False, "computation_time": 0.01, "compute": compute}
    result = run(train=train, storage={"added_latency": 0.01}, reader={"preprocess_time": 0.01, "read_threads": 4})
    assert result["train"]["seconds"] >= 0.3
    assert result["train"]["compute_seconds"] >= 0.0999


@pytest.mark.parametrize(
    ("sections", "ahead"),
    [
        ({"reader": {"queue_bytes": 1}}, 1),
        ({"reader": {"queue_bytes": "13MiB"}}, 3),
        ({"reader": {"prefetch_size": 7}}, 7),
        ({"reader": {"read_threads": 2}}, 4),
        ({"train": {"overlap": False}}, 0),
    ],
)
def test_reading_runs_ahead_to_the_bound_and_no_further(sections, ahead):
    size = 4 << 20
    generate("hdf5", 1, 12, size)
    loader = dlio.Loader(workload(**sections))
    before = kernel_bytes_read()
    with loader:
        next(loader)
        while kernel_bytes_read() - before < (1 + ahead) * size:
            time.sleep(0.01)
        time.sleep(0.1)
        assert (kernel_bytes_read() - before) // size == 1 + ahead


def test_more_files_than_descriptors(engine):
    generate("npz", 150, 3)

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    keys = ("reader.sample_shuffle=seed", "reader.read_threads=3", f"storage.engine={engine}")
    assert answer("run", *keys, preexec_fn=limit)["train"]["samples"] == 450


def test_a_failure_reaches_the_consumer_after_what_was_queued():
    queue = BoundedQueue(10, None, 1, in_turn=False)

    async def produce():
        for item in range(5):
            await queue.reserve(6, 1)
            queue.put(ReadyBatches.of(table(item), {}))
        queue.end(dlio.DlioError("broken"))

    producer = threading.Thread(target=asyncio.run, args=(produce(),))
    producer.start()
    for item in range(5):
        assert len(queue.get(lambda: None)[0].table) == item
        queue.release(6, 1)
    with pytest.raises(dlio.DlioError, match="broken"):
        queue.get(lambda: None)
    producer.join()
    assert queue.peak_bytes == 6


def test_an_interrupt_while_the_event_loop_is_made_leaves_nothing_to_complain(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    generate()
    complaints = []
    monkeypatch.setattr("socket.socketpair", interrupt)
    monkeypatch.setattr("sys.unraisablehook", complaints.append)
    with pytest.raises(KeyboardInterrupt):
        run()
    gc.collect()
    assert not complaints


@pytest.mark.parametrize("engine", ["pread", "aiofiles"])
@pytest.mark.parametrize(("name", "compression"), [("npz", "none"), ("tfrecord", "gzip"), ("parquet", "none")])
def test_no_epoch_leaves_its_table_of_files_to_the_garbage_collector(name, compression, engine):
    def engines():
        return sum(issubclass(type(one), Engine) for one in gc.get_objects())

    generate(name, compression=compression)
    gc.disable()
    try:
        before = engines()
        run(train={"epochs": 3}, storage={"engine": engine})
        assert engines() == before
    finally:
        gc.enable()
