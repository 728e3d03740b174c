"""Damaged blocks, caches that do not fit, and what a run removes."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path
from unittest import mock

import pytest

from dlio.errors import DlioError, NoRoomError, UsageError
from dlio.phases.kv_cache.folder import BlockFolder
from dlio.phases.kv_cache.transfers import BlockTransfers
from dlio.storage import open_backend
from dlio.storage.file_system.backend import FileSystem
from dlio.workload.keys.storage import StorageKeys
from tests.phases.kv_cache.support import files, serve, words_of, write_trace
from tests.support import BIN, answer, flip, this_process, tree

ENDLESS = {"trace": None, "speed": 1, "duration": 1000, "users": 2, "think_time": 0.01, "capacity_bytes": "1MiB"}
DAMAGE = {
    "is corrupt at offset 5000": lambda path: flip(path, 5000),
    "corrupt at offset 100: it has 100 bytes": lambda path: os.truncate(path, 100),
    "no longer has the 8,192 bytes": lambda path: os.truncate(path, 9000),
    "No such file": os.unlink,
}


@pytest.fixture(autouse=True)
def _trace(_own_folder_and_no_leaks):
    write_trace()


def before_each_read(monkeypatch, act):
    read = BlockTransfers.read

    async def acting(*arguments):
        act()
        await read(*arguments)

    monkeypatch.setattr(BlockTransfers, "read", acting)


@pytest.mark.parametrize("engine", ["pread", "io_uring"], indirect=True)
@pytest.mark.parametrize("words", DAMAGE)
def test_a_damaged_block_is_named_with_its_place(words, engine, monkeypatch):
    write_trace([[0], [0]])
    blocks = []

    def damage():
        blocks.extend(Path("cache").rglob("*.bin"))
        DAMAGE[words](blocks[0])

    before_each_read(monkeypatch, damage)
    with pytest.raises(DlioError, match=words) as raised:
        serve({"storage.engine": engine, "reader.transfer_size": 4096})
    assert str(blocks[0]) in str(raised.value)
    assert str(raised.value).endswith(". Check the storage, and that nothing else writes to the folder.")
    assert "make it again" not in str(raised.value)
    assert json.loads(Path("output/result.json").read_text())["status"] == "failed"
    assert not os.listdir("cache")


def test_a_damaged_object_is_named(bucket, monkeypatch):
    write_trace([[0], [0]])
    before_each_read(monkeypatch, lambda: [bucket.put(key, bytes(8192)) for key in bucket.sizes() if ".bin" in key])
    with pytest.raises(DlioError, match=rf"{bucket.url}/dlio-kv-.*\.bin is corrupt at offset 0"):
        serve(bucket.keys(), folder=bucket.url)
    assert not bucket.sizes()


@pytest.mark.parametrize(
    ("keys", "error", "words"),
    [
        ({"capacity_bytes": "50PiB"}, NoRoomError, "not enough space in cache: the KV cache needs"),
        ({"trace": None, "speed": 1, "bytes_per_token": "1GiB", "users": 999}, NoRoomError, "not enough space"),
        ({"trace": "long.jsonl", "bytes_per_token": "2GiB"}, NoRoomError, "not enough space"),
        ({"memory_bytes": "50PiB"}, NoRoomError, "Lower kv_cache.memory_bytes"),
        ({"capacity_bytes": 8191}, UsageError, "but a block takes 8.0 KiB"),
        ({"bytes_per_token": None}, UsageError, "nothing gives the size"),
        ({"pattern": "mlperf"}, UsageError, "takes no kv_cache.trace"),
        ({"folder": "trace.jsonl/cache"}, UsageError, "is not a folder"),
    ],
)
def test_a_cache_that_cannot_work_is_refused_before_it_begins(keys, error, words):
    write_trace([range(9000)])
    os.rename("trace.jsonl", "long.jsonl")
    write_trace()
    with pytest.raises(error, match=words):
        serve(**keys)
    assert not Path("cache").exists()


@pytest.mark.parametrize("key", ["capacity_bytes", "memory_bytes"])
def test_a_plan_warns_of_what_would_not_fit(key):
    (warning,) = answer("plan", *words_of(**{key: "50PiB"}), via=this_process)["warnings"]
    assert warning.startswith("A run here would be refused")
    assert f"kv_cache.{key}" in warning


def test_small_blocks_count_with_the_space_that_their_files_take(monkeypatch):
    keys = {"bytes_per_token": 1, "capacity_bytes": 5 * 512, "keep_files": True}
    planned = answer("plan", *words_of(**keys), via=this_process)["kv_cache"]
    serve(**keys)
    assert planned["space_bytes"] == 4096 * len(files()) == 4096 * 5
    with pytest.raises(NoRoomError, match=r"needs 50\.0 PiB"):
        serve(bytes_per_token=8, capacity_bytes="50PiB")
    monkeypatch.setattr(FileSystem, "free_bytes", lambda *_: 5 * 4096)
    with pytest.raises(NoRoomError, match="has no limit"):
        serve(bytes_per_token=1)


def test_a_cache_of_unknown_growth_stops_short_of_filling_the_storage(monkeypatch):
    monkeypatch.setattr(FileSystem, "free_bytes", lambda *_: 400_000)
    with pytest.raises(NoRoomError, match=r"has grown to 371\.1 KiB.*Set kv_cache\.capacity_bytes"):
        serve(trace=None, duration=200)
    assert not files()
    section = serve(trace=None, duration=0.2, pattern="mlperf", bytes_per_token=8)["kv_cache"]
    assert section["peak_stored_bytes"] <= section["capacity_bytes"] == 380_000


def running(others=None, *, has_blocks=lambda: any(Path("cache").rglob("*.bin")), **keys):
    """Start a run that goes on and on, and return once it has written a block."""
    process = subprocess.Popen([BIN / "dlio", "run", *words_of(others, **ENDLESS | keys)], stderr=subprocess.DEVNULL)
    while not has_blocks():
        assert process.poll() is None
        time.sleep(0.02)
    return process


def test_a_killed_runs_blocks_are_removed_and_nothing_else():
    serve(folder="kept", keep_files=True)
    with running() as process:
        try:
            serve()  # It leaves a live run's blocks alone.
            assert list(Path("cache").rglob("*.bin"))
            assert process.poll() is None
        finally:
            process.kill()
    block = next(Path("cache").rglob("*.bin"))
    block.rename(block.with_suffix(".tmp"))
    os.rename(next(Path("kept").iterdir()), "cache/kept")
    theirs = [block.with_name("notes.txt"), block.with_name(f"{'0' * 32}.bin"), Path("cache", block.name)]
    theirs += [Path("cache/a.npy"), Path(f"cache/dlio-kv-{'1' * 16}.lock")]
    for path in theirs:
        path.write_text("theirs")
    expected = {str(path.relative_to("cache")): path.read_bytes() for path in theirs + files("cache/kept")}
    serve()
    assert tree("cache") == expected


def test_kept_blocks_outlast_later_runs():
    serve(keep_files=True)
    kept = tree("cache")
    serve()
    assert len(kept) == 7
    assert tree("cache") == kept


def test_a_killed_runs_objects_are_removed(bucket):
    with running(bucket.keys(), folder=bucket.url, has_blocks=lambda: len(bucket.sizes()) > 1) as process:
        process.kill()
    theirs = os.path.join(os.path.dirname(next(key for key in bucket.sizes() if ".bin" in key)), "notes.txt")
    bucket.put(theirs, b"theirs")
    serve(bucket.keys(), folder=bucket.url)
    assert list(bucket.sizes()) == [theirs]


def test_an_interrupt_leaves_a_result_and_no_blocks():
    with running() as process:
        process.send_signal(signal.SIGINT)
    result = json.loads(Path("output/result.json").read_text())
    assert (process.returncode, result["status"]) == (130, "interrupted")
    assert result["kv_cache"]["requests"] > 0
    assert not os.listdir("cache")


def test_after_a_failure_slow_removal_is_left_to_the_next_run(monkeypatch):
    write_trace([range(1000), [0]])
    with monkeypatch.context() as patch:
        patch.setattr("dlio.phases.kv_cache.phase._HASTY_SECONDS", 0)
        patch.setattr(FileSystem, "delete", lambda *_: time.sleep(0.2))
        before_each_read(patch, mock.Mock(side_effect=DlioError("the storage has gone")))
        with pytest.raises(DlioError, match="the storage has gone"):
            serve({"reader.cache": "keep"}, bytes_per_token=1)
    result = json.loads(Path("output/result.json").read_text())
    assert result["kv_cache"]["blocks_written"] == 1000
    assert "The next run in that folder removes them." in result["warnings"][0]
    write_trace()
    serve()
    assert not os.listdir("cache")


def test_a_lock_of_a_later_version_is_left_alone():
    folder = BlockFolder(open_backend(".", StorageKeys()), 1)
    Path(folder.lock_path).write_text(json.dumps({"holds": "dlio's KV-cache blocks", "version": 2}))
    assert not folder.take_over()
