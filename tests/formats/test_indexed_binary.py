"""DLIO's indexed binary, and the engine that maps it."""

import os
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import dlio
from tests.support import assert_read, assert_samples, generate, load, run, tree, workload

NAMES = ("indexed_binary", "mmap_indexed_binary")


def by_numpy(path):
    data = np.fromfile(path, np.uint8)
    offsets, sizes = (np.fromfile(f"{path}.{kind}.idx", np.uint64).tolist() for kind in ("off", "sz"))
    return [data[offset : offset + size] for offset, size in zip(offsets, sizes, strict=True)]


def write(name, offsets, sizes, size=1000):
    Path("data").mkdir(exist_ok=True)
    path = Path("data", name)
    path.write_bytes(np.random.default_rng(size).bytes(size))
    for kind, values in {"off": offsets, "sz": sizes}.items():
        np.array(values, np.uint64).tofile(f"{path}.{kind}.idx")
    return path


def maps():
    return Path("/proc/self/maps").read_text().count(os.path.abspath("data/train"))


@pytest.mark.parametrize("stdev", [0, 100])
@pytest.mark.parametrize("name", NAMES)
def test_generated_files_follow_their_index_files(name, stdev):
    paths = generate(name, 3, 7, record_length_bytes_stdev=stdev)
    assert [path.name for path in paths[:3]] == [f"img_0_of_3.{name}{end}" for end in ("", ".off.idx", ".sz.idx")]
    expected = [sample for path in paths[::3] for sample in by_numpy(path)]
    assert len({sample.tobytes() for sample in expected}) == 21
    assert_read("data", expected)
    assert_read("data/train", expected)
    assert run()["index"]["bytes_read"] == 0


def test_index_files_go_with_their_data():
    keys = {"format": "indexed_binary", "keep_files": False}
    assert run(workflow={"generate_data": True}, dataset=keys)["train"]["samples"] == 8
    assert not tree("data")


@pytest.mark.parametrize("name", [None, *NAMES])
def test_samples_of_any_size_in_any_order(name):
    paths = [
        write("a.bin", [0, 10, 10, 400], [10, 0, 390, 600]),
        write("b.bin", [900, 5, 0, 500], [50, 100, 20, 1], 999),
        write("c.bin", [], [], 0),
        write("d.bin", [8, 18], [10, 10], 28),
    ]
    assert_read("data", [sample for path in paths for sample in by_numpy(path)], format=name)


def test_an_index_of_even_samples_takes_no_memory():
    count = 3_000_000
    write("a.indexed_binary", np.arange(count) * 2, np.full(count, 2), 2 * count)
    tracemalloc.start()
    result = run(train={"total_training_steps": 2})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result["workload"]["dataset"]["num_samples_per_file"] == count
    assert peak < 8 * count


@pytest.mark.parametrize(
    ("offsets", "sizes", "message"),
    [
        ([0, 500], [500, 501], "its sample 1 has 501 bytes from offset 500"),
        ([2**64 - 1], [5], "from offset 18446744073709551615"),
        ([0, 500], [500], "a.indexed_binary.sz.idx is truncated or corrupt at offset 8"),
        ([], [], "it is empty"),
    ],
)
def test_an_index_that_does_not_fit(offsets, sizes, message):
    write("a.indexed_binary", offsets, sizes)
    with pytest.raises(dlio.DlioError, match=re.escape(message)):
        load()


def test_a_missing_index_file():
    generate("indexed_binary")[2].unlink()
    with pytest.raises(dlio.DlioError, match=r"img_0_of_2\.indexed_binary\.sz\.idx is missing"):
        load()


@pytest.mark.parametrize("dont", [False, True])
def test_files_are_mapped_for_an_epoch(dont):
    generate("mmap_indexed_binary", 1, 4000, 4096)
    with dlio.Loader(workload(reader={"dont_use_mmap": dont, "queue_bytes": 1})) as loader:
        next(iter(loader))
        assert maps() == (not dont)
    assert maps() == 0


@pytest.mark.parametrize("rows", [1, 6])
def test_mapped_reads_are_counted_cut_and_slowed(rows):
    generate("mmap_indexed_binary", 2, rows, 3000)
    io = run(reader={"transfer_size": 1000, "read_threads": 3}, storage={"added_latency": 0.002})["io"]
    assert (io["bytes_read"], io["reads"], io["opens"]) == (6000 * rows, 6 * rows, 2)
    assert io["read_seconds"]["mean"] > 0.0019


@pytest.mark.parametrize("kept", [0, 5000])
def test_a_file_that_is_cut_after_indexing_is_an_error_and_no_signal(kept):
    path = generate("mmap_indexed_binary", 40, 50, 4096)[-3]
    loader = dlio.Loader(workload(reader={"queue_bytes": 1}))
    with loader, pytest.raises(dlio.DlioError, match=f"{path} is truncated or corrupt at offset {kept}"):  # noqa: PT012
        os.truncate(path, kept)
        list(loader)


def test_another_engine_is_used_with_a_warning():
    paths = generate("mmap_indexed_binary")
    assert_samples(load(storage={"engine": "aiofiles"}), [x for path in paths[::3] for x in by_numpy(path)])
    assert any("without mmap" in warning for warning in run(storage={"engine": "aiofiles"})["warnings"])
