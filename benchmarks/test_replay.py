"""A replay beside fio's replay of the same requests from an iolog. Each is timed by its own clock, after its set-up."""

import json
import statistics
import subprocess
from operator import truediv
from pathlib import Path

import numpy as np
import pytest

import dlio
from dlio.phases.replay import checks
from dlio.traces.model import Events, Files, JobTrace, Op, Thread

ROUNDS = 5
MIB = 1 << 20


def write_both(monkeypatch, op, offsets, size, pause_us):
    """Give dlio a trace and fio an iolog, each of one thread's requests on one file."""
    count = len(offsets)
    file_bytes = int(offsets.max()) + size
    starts_us = np.arange(count) * pause_us
    events = Events.of(count, start_ns=1000 * starts_us, op=op, offset=offsets, requested=size, result=size)
    files = Files(["/file"], np.array([file_bytes]), np.zeros(1, np.int32), np.zeros(1, np.uint8))
    trace = JobTrace("dlio", events, files, [Thread("host", 0, 1, 1)])
    monkeypatch.setattr(checks, "open_trace", lambda paths: trace)
    if op == Op.READ:
        Path("file").write_bytes(np.random.default_rng(0).bytes(file_bytes))
    requests = [f"{at} file {op.name.lower()} {offset} {size}" for at, offset in zip(starts_us, offsets, strict=True)]
    lines = ["fio version 3 iolog", "0 file add", "0 file open", *requests, f"{starts_us[-1]} file close"]
    Path("iolog").write_text("\n".join(lines) + "\n")


def ours(speed):
    keys = {"workflow.replay": True, "replay.trace": "trace", "replay.speed": speed}
    return dlio.run(dlio.load_workload(None, keys)).to_dict()["replay"]


def fio_seconds(op, *options):
    """fio, too, evicts the file as it opens it. `refill_buffers` gives each write new bytes, as dlio does."""
    if op == Op.WRITE:
        Path("file").write_bytes(b"")
    subprocess.run(["sync", "file"], check=True)
    words = ["fio", "--name=replay", "--read_iolog=iolog", "--ioengine=psync", "--refill_buffers", *options]
    output = subprocess.run([*words, "--output-format=json"], capture_output=True, text=True, check=True).stdout
    return json.loads(output[output.index("{") :])["jobs"][0][op.name.lower()]["runtime"] / 1000


@pytest.mark.parametrize(
    ("op", "size", "count", "file_bytes"),
    [
        pytest.param(Op.READ, 4096, 200_000, 2 * MIB, id="cached 4 KiB reads"),
        pytest.param(Op.READ, MIB, 256, 256 * MIB, id="cold 1 MiB reads"),
        pytest.param(Op.WRITE, MIB, 256, 256 * MIB, id="1 MiB writes"),
    ],
)
def test_without_think_time(monkeypatch, note, benchmark, op, size, count, file_bytes):
    write_both(monkeypatch, op, np.arange(count) * size % file_bytes, size, 0)
    seconds = []
    peer_seconds = []

    def both():
        peer_seconds.append(fio_seconds(op, "--replay_no_stall=1"))
        seconds.append(ours(0)["seconds"])

    benchmark.pedantic(both, rounds=ROUNDS)
    ratio = statistics.median(map(truediv, peer_seconds, seconds))
    rate = count / statistics.median(seconds)
    note(f"{rate:12,.0f} calls/s {ratio:6.1f}x fio", rate=rate, peer_rate=rate / ratio)


def test_think_time(monkeypatch, note, benchmark):
    """5,000 cached reads, 200 us apart, should take a second. Ours also adds the reads' own time."""
    write_both(monkeypatch, Op.READ, np.zeros(5001, np.int64), 4096, 200)
    section = benchmark.pedantic(ours, (1,), rounds=1)
    error = section["behind_seconds"] - section["call_seconds"]
    note(f"off by {1000 * error:.2f} ms in a second; fio by {1000 * (fio_seconds(Op.READ) - 1):.0f} ms", error=error)
