"""The native reader pool, beside the coroutines that do the same job by job."""

import ctypes
import json
import os
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import dlio
from dlio._native.buffers import Pool
from dlio.formats.base import Index
from dlio.meters.mounts import IN_MEMORY, file_system_type
from dlio.pipeline import stages
from dlio.storage.engines.pread import Engine
from tests.support import generate, load, run, workload

DATASETS = [
    {"name": "tfrecord", "files": 5, "samples": 70, "size": 3000, "record_length_bytes_stdev": 900},
    {"name": "webdataset", "files": 3, "samples": 40, "size": 40_000},
    {"name": "npz", "files": 90, "samples": 1, "size": 5000},
    {"name": "npz", "files": 4, "samples": 30, "size": 5000},
    {"name": "hdf5", "files": 3, "samples": 90, "size": 2000, "compression": "gzip"},
    {"name": "csv", "files": 4, "samples": 50, "size": 900},
    {"name": "png", "files": 70, "samples": 1, "size": 4000},
    {"name": "mmap_indexed_binary", "files": 2, "samples": 300, "size": 700},
]
IN_GROUPS = [
    {"name": "parquet", "files": 5, "samples": 130, "size": 900, "parquet": {"row_group_size": 20}},
    {"name": "parquet", "files": 2, "samples": 300, "size": 100, "compression": "zstd"},
    {"name": "arrow", "files": 3, "samples": 90, "size": 500, "compression": "lz4", "parquet": {"row_group_size": 8}},
]


@pytest.fixture
def by_coroutines(monkeypatch):
    """Return a function that makes a call with the native pool turned off. Outside it, the pool must be used."""
    pool_reader = stages.pool_reader

    def insist(*arguments):
        reader = pool_reader(*arguments)
        assert reader
        return reader

    def call(function, **sections):
        with monkeypatch.context() as patch:
            patch.setattr(stages, "pool_reader", lambda *_: None)
            return function(**sections)

    monkeypatch.setattr(stages, "pool_reader", insist)
    return call


def traced_reads(**sections):
    result = run(**sections, workflow={"profiling": True})
    events = json.loads(Path(result["profile"]["trace"]).read_text())
    return result, [event for event in events if event["name"] == "read"]


def requests_of(**sections):
    result, reads = traced_reads(**sections)
    return Counter(json.dumps(read["args"]) for read in reads), result["io"]["opens"], result["train"]["sample_bytes"]


@pytest.mark.parametrize("number", range(len(DATASETS + IN_GROUPS)))
def test_samples_and_requests_are_those_of_the_coroutines(by_coroutines, number):
    generate(**(DATASETS + IN_GROUPS)[number])
    rng = np.random.default_rng(number)

    def any_of(*values):
        return values[rng.integers(len(values))]

    for _ in range(6):
        reader = {
            "access": any_of("stream", "indexed"),
            "batch_size": any_of(1, 7, 64),
            "read_threads": any_of(1, 2, 5),
            "file_shuffle": any_of("off", "seed"),
            "sample_shuffle": any_of("off", "seed"),
            "queue_bytes": any_of(None, 1, 300_000),
            "transfer_size": any_of(None, 8192),
            "on_error": any_of("stop", "skip"),
            "transformed_record_dims": any_of([], [], [1111]),
        }
        if number >= len(DATASETS):  # The pool reads groups only where samples are views of them.
            reader["transformed_record_dims"] = []
            reader["sample_shuffle"] = reader["sample_shuffle"] if reader["access"] == "stream" else "off"
        sections = {"reader": reader, "train": {"total_training_steps": any_of(None, None, 3)}}
        native = load(**sections)
        expected = by_coroutines(load, **sections)
        assert list(native) == list(expected), sections
        assert all(np.array_equal(native[one], expected[one]) for one in expected), sections
        assert requests_of(**sections) == by_coroutines(requests_of, **sections), sections


@pytest.mark.parametrize("shuffle", ["off", "seed"])
def test_the_batches_before_a_damaged_one_are_delivered(by_coroutines, shuffle):
    damaged = generate("tfrecord", 40, 1, 3000)[30]
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    Path("data/train").rename("files")

    def taken(**sections):
        ids = []
        with pytest.raises(dlio.DlioError, match="CRC-32C"), dlio.Loader(workload("files", **sections)) as loader:
            ids.extend(batch.ids[0] for batch in loader)
        return ids

    reader = {"read_threads": 2, "queue_bytes": 10_000, "sample_shuffle": shuffle, "shuffle_size": 4}
    assert len(ids := taken(reader=reader)) == (30 if shuffle == "off" else 26)
    assert ids == by_coroutines(taken, reader=reader)


def test_reading_goes_on_while_another_thread_holds_the_gil():
    generate("tfrecord", 40, 1, 100_000)
    slowly = {"reader": {"queue_bytes": "1GiB"}, "storage": {"added_latency": 0.02}}
    holding = ctypes.PyDLL(None)
    interval = sys.getswitchinterval()
    with dlio.Loader(workload(**slowly)) as loader:
        next(loader)
        progress = loader._epoch.progress
        sys.setswitchinterval(1000)
        try:
            before = progress().ready_batches
            for _ in range(1000):
                holding.usleep(10_000)
                if arrived := progress().ready_batches >= before + 3:
                    break
        finally:
            sys.setswitchinterval(interval)
    assert arrived


@pytest.mark.parametrize("readers", [1, 3])
def test_decoding_overlaps_waiting_reads_without_adding_any(monkeypatch, readers):
    """Each job's decoding waits for a later read, which only its own reader could make if it were the only one."""
    generate("npy", 24, 1, 1000)
    meters = []
    init = Engine.__init__
    overlapped = []

    def keep_meters(engine, *arguments):
        init(engine, *arguments)
        meters.append(engine.meters)

    def reads():
        return sum(meter.reads.count for meter in meters[-1])

    def decode(index, job):
        before = reads()
        deadline = time.monotonic() + 0.1
        while reads() == before and time.monotonic() < deadline:
            time.sleep(0.001)
        overlapped.append(reads() > before)
        index.piece_decoder.decode(*job)

    monkeypatch.setattr(Engine, "__init__", keep_meters)
    monkeypatch.setattr(Index, "decode", decode)
    monkeypatch.setattr(Index, "native_decoder", lambda _: None)
    _, traced = traced_reads(reader={"read_threads": readers, "queue_bytes": "1MiB"}, storage={"added_latency": 0.01})
    assert any(overlapped)
    changes = sorted([(read["ts"], 1) for read in traced] + [(read["ts"] + read["dur"] - 0.01, -1) for read in traced])
    assert np.cumsum([change for _, change in changes]).max() == readers


def test_all_readers_return_once_the_cached_files_are_through():
    """While reads come from the page cache, only as many threads read as have a core."""
    if file_system_type(".") in IN_MEMORY:
        pytest.skip("needs a disk")
    generate(name="npy", files=600, samples=1, size=100_000)
    paths = sorted(Path("data/train").iterdir())
    for path in paths[:300]:
        path.read_bytes()
    for path in paths[300:]:
        with open(path) as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        _, reads = traced_reads(reader={"read_threads": 8, "batch_size": 8, "cache": "keep", "sample_shuffle": "off"})
    finally:
        os.sched_setaffinity(0, cores)
    last = sorted(reads, key=lambda read: read["ts"])[-200:]
    changes = sorted([(read["ts"], 1) for read in last] + [(read["ts"] + read["dur"] - 0.01, -1) for read in last])
    assert np.cumsum([change for _, change in changes]).max() > 1


def test_a_bound_rank_keeps_its_threads_on_its_cores():
    """The kernel puts a page on the NUMA node of the core that first touches it, and these threads are the first."""
    generate()
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        loader = dlio.Loader(workload(reader={"read_threads": 3}))
        ours = [thread for thread in threading.enumerate() if thread.name.startswith("dlio-read")]
        masks = [os.sched_getaffinity(thread.native_id) for thread in ours]
        loader.close()
    finally:
        os.sched_setaffinity(0, cores)
    assert len(masks) >= 3
    assert all(mask == {max(cores)} for mask in masks)


def test_a_forked_process_can_drop_a_buffer_of_a_pool_in_use():
    pool = Pool()
    buffers = [pool.take(1 << 20)]
    if not (child := os.fork()):
        buffers.clear()
        os._exit(len(pool.take(1 << 20)) != 1 << 20)
    assert os.waitpid(child, 0)[1] == 0
