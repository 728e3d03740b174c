"""Counts against strace, and the page cache against what was done to it."""

import json
import mmap
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from dlio.meters.mounts import IN_MEMORY, file_system_type
from tests.support import BIN, FORMATS, generate, run


@pytest.fixture
def _on_storage():
    if file_system_type(".") in IN_MEMORY:
        pytest.skip("this folder is in memory")


def warned(result, words):
    return any(words in warning for warning in result["warnings"])


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize("odirect", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_strace_sees_what_is_counted(name, odirect, request):
    if odirect:
        request.getfixturevalue("direct_reads")
    generate(name, 3, 100, 30_001)
    tracing = [
        "strace",
        "--seccomp-bpf",
        "-ff",
        "-y",
        "-s0",
        "-o",
        "calls",
        "-e",
        "trace=read,pread64,readv,preadv,preadv2",
    ]
    keys = ["train.epochs=2", "reader.read_threads=2", f"reader.odirect={odirect}"]
    subprocess.run([*tracing, BIN / "dlio", "run", *keys], check=True, capture_output=True)
    calls = "".join(path.read_text() for path in Path().glob("calls.*"))
    sizes = [int(size) for size in re.findall(r"/data/train/.* = (\d+)$", calls, re.MULTILINE)]
    result = json.loads(Path("output/result.json").read_text())
    assert sum(sizes) == result["io"]["bytes_read"] + result["index"]["bytes_read"]
    assert sum(sizes) == pytest.approx(result["io"]["bytes_read"], rel=0.01)


@pytest.mark.usefixtures("_on_storage")
def test_an_evicted_run_and_a_warm_one():
    generate("tfrecord", 2, 50, 100_000)
    cold = run(reader={"cache": "evict"}, train={"epochs": 2})
    warm = run()
    assert cold["io"]["cached_percent"] < 10
    assert warm["io"]["cached_percent"] > 90
    assert not warned(cold, "memory")
    assert not warned(cold, "Eviction")
    assert warned(warm, "this host's memory")
    assert (cold["io"]["network_bytes_read"], cold["io"]["unwritten_percent"]) == (None, 0)


@pytest.mark.usefixtures("_on_storage")
def test_where_the_kernel_counts_nothing_pages_prove_a_warm_run_but_not_a_cold_one(monkeypatch):
    monkeypatch.setattr("dlio.storage.file_system.backend.file_system_type", lambda _: "overlay")
    monkeypatch.setattr("dlio.phases.train.loop.device_bytes_read", lambda: 0)
    generate("tfrecord", 2, 50, 100_000)
    cold = run(reader={"cache": "evict"})
    warm = run()
    assert cold["io"]["cached_percent"] is None
    assert warned(cold, "is unknown: the kernel does not count")
    assert (warm["io"]["cached_percent"], warm["io"]["cached_from"]) == (100, "residency")


@pytest.mark.parametrize("kind", ["nfs4", "gpfs", "zfs"])
def test_a_file_system_with_no_witness_gives_no_figure(kind, monkeypatch):
    monkeypatch.setattr("dlio.storage.file_system.backend.file_system_type", lambda _: kind)
    monkeypatch.setattr("dlio.phases.train.loop.device_bytes_read", lambda: 0)
    generate()
    io = run(reader={"cache": "evict"})["io"]
    assert (io["cached_percent"], io["network_bytes_read"]) == (None, None)


@pytest.mark.usefixtures("_on_storage")
@pytest.mark.parametrize("allocated", [False, True])
def test_bytes_that_were_never_written_are_not_taken_for_cached(allocated):
    array = np.lib.format.open_memmap("a.npy", "w+", np.uint8, (16, 1 << 20))
    del array
    with open("a.npy", "r+b") as file:
        if allocated:
            os.posix_fallocate(file.fileno(), 0, os.fstat(file.fileno()).st_size)
        file.seek(4096)
        file.write(b"\1" * (4 << 20))
    cold = run("a.npy", reader={"cache": "evict"})
    warm = run("a.npy")
    for result, cached in ((cold, 0), (warm, 25)):
        assert result["io"]["unwritten_percent"] == pytest.approx(75, abs=1)
        assert result["io"]["cached_percent"] == pytest.approx(cached, abs=2)
        assert warned(result, "sparse: 75% of their bytes are holes")


@pytest.mark.usefixtures("_on_storage")
def test_data_that_has_yet_to_reach_its_allocated_blocks_is_no_hole():
    with open("a.npy", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, 4 << 20)
        np.save(file, np.ones((4, 1 << 20), np.uint8))
    assert run("a.npy")["io"]["unwritten_percent"] == 0


@pytest.mark.usefixtures("_on_storage")
def test_files_that_were_just_written_are_evicted():
    np.savez("fresh.npz", x=np.ones((40, 200_000), np.uint8))
    assert run("fresh.npz", reader={"cache": "evict"})["io"]["cached_percent"] < 10


@pytest.mark.usefixtures("_on_storage")
def test_eviction_that_fails_is_reported():
    (path,) = generate("hdf5", 1, 10, 100_000)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ):
        assert warned(run(reader={"cache": "evict"}), "Eviction failed: 100% of the dataset stayed")


def test_tmpfs_is_all_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        generate(folder=folder)
        result = run(folder, reader={"cache": "evict"})
    assert result["io"]["cached_percent"] == 100
    assert warned(result, "Its file system is memory")


@pytest.mark.skipif(os.getuid() != 0, reason="only root can make files that are someone else's")
@pytest.mark.usefixtures("_on_storage")
def test_eviction_needs_no_root():
    code = (
        "import ctypes, os, dlio\n"
        "def run(): return dlio.run(dlio.load_workload(None, {'output.folder': str(os.getuid())})).to_dict()\n"
        "run()\n"  # which imports everything
        "os.setuid(65534)\n"
        "ctypes.CDLL(None).prctl(4, 1)\n"  # PR_SET_DUMPABLE, or the process may no longer read its own counters
        "result = run()\n"
        "assert result['io']['cached_percent'] < 10 and not result['warnings'], result\n"
    )
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        generate("hdf5", 1, 40, 100_000, f"{folder}/data")
        done = subprocess.run([BIN / "python", "-c", code], cwd=folder, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")


def test_read_amplification():
    generate("hdf5", 1, 64, 10_000, compression="gzip", chunk_size=80_000)
    shuffled = run(reader={"sample_shuffle": "seed"})
    assert 6 < shuffled["io"]["read_amplification"] <= 8.01
    assert warned(shuffled, "Read amplification")
    generate("csv", 2, 64, 10_000, "text", compression="gzip")
    whole = run("text", reader={"read_type": "memory"}, train={"epochs": 3})
    assert whole["io"]["read_amplification"] == 1
    assert not warned(whole, "Read amplification")


def test_no_advice_names_a_key_that_is_set_already():
    generate("npy", 1, 3000, 500)
    direct = run(reader={"odirect": True, "sample_shuffle": "seed"})
    assert not warned(direct, "reader.odirect=true")


def test_opens_and_reads_have_their_times(engine):
    generate("npz", 20, 1)
    io = run(storage={"engine": engine, "added_latency": 0.002}, train={"computation_time": 0.005})["io"]
    assert 0 < io["open_seconds"]["p50"] <= io["open_seconds"]["p99"] <= io["open_seconds"]["max"]
    assert io["opening_seconds"] == pytest.approx(20 * io["open_seconds"]["mean"])
    assert io["reading_seconds"] == pytest.approx(20 * io["read_seconds"]["mean"])
    assert io["reading_seconds"] >= 0.035
    assert io["queued_seconds"] > 0
