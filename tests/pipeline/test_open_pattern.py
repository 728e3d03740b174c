"""The keys that repeat a real loader's opens and small reads."""

import os

import pytest

from tests.support import data_files, generate, run


def _io(epochs=2, **reader):
    keys = {"access": "indexed", "sample_shuffle": "seed", "read_threads": 3, "verify": "content"} | reader
    return run(reader=keys, train={"epochs": epochs})["io"]


@pytest.mark.parametrize(("each", "opens"), [(1, 8), (3, 24), (1.125, 9), (20, 160), (99, 160)])
def test_a_file_of_many_samples_is_opened_as_often_as_asked(each, opens):
    generate("npy", files=4, samples=20, size=1000)
    io = _io(opens_per_file=each, header_reads=[8, 100])
    assert io["opens"] == opens
    assert io["reads"] == 160 + 2 * opens
    assert io["bytes_read"] == 160 * 1000 + 108 * opens


@pytest.mark.parametrize("preprocess_time", [0, 1e-5])
def test_a_file_that_is_read_whole_keeps_its_bytes(preprocess_time):
    generate("npy", files=5, samples=1, size=40_000)
    size = sum(map(os.path.getsize, data_files()))
    io = _io(opens_per_file=2, header_reads=[64], leading_reads=[4096, 0, 100], preprocess_time=preprocess_time)
    assert io["opens"] == 20
    assert io["reads"] == 20 + 10 * 4
    assert io["bytes_read"] == 2 * size + 20 * 64


def test_a_stream_makes_its_further_opens_even_with_one_request_a_file():
    generate("parquet", files=4, samples=20, size=1000)
    assert _io(access="stream", opens_per_file=2.25)["opens"] == 18


def test_small_reads_may_be_longer_than_the_file():
    generate("files", files=3, samples=1, size=50)
    assert _io(1, header_reads=[4096], leading_reads=[4096, 4096])["bytes_read"] == 2 * 150


@pytest.mark.parametrize(("samples", "access"), [(1, "indexed"), (20, "indexed"), (20, "stream")])
def test_files_that_are_kept_open_are_closed_when_the_run_ends(samples, access):
    generate("npy", files=4, samples=samples, size=1000)
    assert _io(3, keep_open=True, access=access)["opens"] == 4
    held = {os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")}
    assert not held & set(map(os.path.realpath, data_files()))


def test_another_engine_says_that_it_follows_no_pattern():
    generate("npy")
    result = run(reader={"opens_per_file": 2}, storage={"engine": "aiofiles"})
    assert any("reader.opens_per_file" in warning and "not pread" in warning for warning in result["warnings"])
