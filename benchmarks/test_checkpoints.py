"""Checkpoints beside fio on the same disk. fio writes one buffer over and over, and does not verify what it reads."""

import shutil
from pathlib import Path

import pytest

import dlio
from benchmarks.test_hardware import by_turns, fio  # noqa: F401
from tests.phases.checkpoint.support import keys_for, plain, words
from tests.support import answer

needs_fio = pytest.mark.skipif(not shutil.which("fio"), reason="needs fio")

GIB = 1 << 30
SIZE = 2 * GIB
DIRECT = ["--direct=1", "--ioengine=libaio", "--iodepth=16"]


def checkpoints(writes, reads, writer):
    keys = keys_for(writes, reads, plain(SIZE), fsync=True, writer=writer)
    return dlio.run(dlio.load_workload(None, keys)).to_dict()["checkpoint"]


@needs_fio
@pytest.mark.parametrize(
    ("writer", "options"), [("stream", []), ("stream", DIRECT), ("torch", [])], ids=["stream", "direct-fio", "torch"]
)
def test_checkpoint_write(by_turns, writer, options):  # noqa: F811
    def ours():
        rate = checkpoints(1, 0, writer)["write_bytes_per_second"]
        shutil.rmtree("checkpoints")
        return rate

    def peer():
        line = ["--filename=fio", f"--size={SIZE}", "--unlink=1", "--rw=write", "--bs=1M", "--end_fsync=1"]
        return fio("write", *line, *options)

    by_turns(ours, peer, "O_DIRECT at depth 16, with fsync" if options else "with fsync")


@needs_fio
@pytest.mark.parametrize("writer", ["stream", "torch"])
def test_checkpoint_restore(by_turns, writer):  # noqa: F811
    checkpoints(1, 0, writer)
    (path,) = Path("checkpoints").glob("*/*.pt")
    options = [f"--filename={path}", "--readonly", "--rw=read", "--bs=1M", "--invalidate=1", "--numjobs=4"]
    options += [f"--size={SIZE // 4}", f"--offset_increment={SIZE // 4}"]

    def ours():
        restored = checkpoints(0, 1, writer)
        assert restored["cached_percent"] < 1
        return restored["read_bytes_per_second"]

    by_turns(ours, lambda: fio("read", *options), "cold, 4 threads")


@pytest.mark.parametrize(("writer", "gib"), [("stream", 2), ("stream", 20), ("torch", 2)])
def test_checkpoint_memory(benchmark, note, writer, gib):
    line = words(keys_for(1, 1, plain(gib * GIB), fsync=True, writer=writer))
    peak = benchmark.pedantic(lambda: answer("run", *line))["per_rank"][0]["peak_rss_bytes"]
    note(f"{peak / 2**20:12,.0f} MiB at most, to write and restore {gib} GiB", peak_rss_bytes=peak)
