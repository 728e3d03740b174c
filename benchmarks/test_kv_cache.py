"""The KV cache beside fio and MLPerf Storage's tool, its memory, and `dlio capacity` under a known limit."""

import bisect
import heapq
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest

from benchmarks.test_hardware import HUGE_PAGES
from dlio.phases.kv_cache.conversations import requests_of
from dlio.workload.keys.kv_cache import KvCacheKeys
from tests.support import answer

MIB = 2**20
BLOCK_TOKENS = 512
DEPTH = 16
ROUNDS = 3


def write_trace(prompts):
    with open("trace.jsonl", "w") as file:
        for ids in prompts:
            request = {"timestamp": 0, "input_length": BLOCK_TOKENS * len(ids), "output_length": 1}
            print(json.dumps(request | {"hash_ids": list(ids)}), file=file)


def served(*words, command="run", **keys):
    words = (*words, *(f"kv_cache.{key}={value}" for key, value in keys.items()))
    result = answer(command, "workflow.kv_cache=true", *words, timeout=900)
    return result.get("kv_cache", result)


def fio(kind, paths, size, engine, *, huge_pages, loops=1):
    """Return the bytes a second of `DEPTH` threads that each move whole files in turn, with dlio's requests."""
    lines = ["[global]", f"rw={kind}", f"bs={min(size, 2 * MIB)}", f"filesize={size}", f"loops={loops}", "direct=1"]
    lines += ["thread", "group_reporting", "file_service_type=sequential", "openfiles=1", "invalidate=0"]
    lines += [f"ioengine={'psync' if engine == 'pread' else engine}", "fallocate=none", "create_on_open=1"]
    lines += [f"iomem_align={4 * MIB}"] if huge_pages else []
    for job in range(DEPTH):
        lines += [f"[job{job}]", *(f"filename={path}" for path in paths[job::DEPTH])]
    Path("job.fio").write_text("\n".join(lines))
    environment = os.environ | ({"GLIBC_TUNABLES": HUGE_PAGES} if huge_pages else {})
    output = subprocess.check_output(["fio", "--output-format=json", "job.fio"], env=environment)
    figures = json.loads(output)["jobs"][0][kind]
    assert figures["io_bytes"] == loops * size * len(paths)
    return figures["bw_bytes"]


@pytest.mark.skipif(not shutil.which("fio"), reason="there is no fio")
@pytest.mark.parametrize(("block_mib", "engine"), [(32, "pread"), (32, "io_uring"), (1, "pread")])
def test_blocks_beside_fio(benchmark, note, block_mib, engine):
    """One prompt of 1 GiB is stored, and then loaded and verified three times. fio then takes the very same files."""
    size = block_mib * MIB
    write_trace([range(1024 // block_mib)] * 4)
    rates = []

    def both():
        keys = {"trace": "trace.jsonl", "speed": 0, "bytes_per_token": size // BLOCK_TOKENS, "keep_files": True}
        ours = served(f"storage.engine={engine}", **keys)
        assert ours["page_cache"] == "bypassed"
        paths = sorted(Path("kv_cache").rglob("*.bin"))
        reads = ours["bytes_read"] / ours["loading_seconds"]
        writes = ours["bytes_written"] / ours["store_seconds"]["max"]
        read_ratios = [reads / fio("read", paths, size, engine, huge_pages=huge, loops=3) for huge in (False, True)]
        write_ratios = []
        for huge in (False, True):
            for path in paths:
                path.unlink()
            os.sync()
            write_ratios.append(writes / fio("write", paths, size, "pread", huge_pages=huge))
        shutil.rmtree("kv_cache")
        os.sync()
        rates.append((reads / MIB, *read_ratios, writes / MIB, *write_ratios))

    benchmark.pedantic(both, rounds=ROUNDS)
    medians = list(map(statistics.median, zip(*rates, strict=True)))
    text = "{:12,.0f} MiB/s read, {:.2f}x fio, {:.2f}x on huge pages; {:,.0f} written, {:.2f}x and {:.2f}x"
    note(text.format(*medians), read_ratio=medians[1], write_ratio=medians[4])


def cpu_seconds_of(work):
    """Return what `work` returns, and the CPU time of the processes that it started."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    value = work()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return value, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def mlperf_bytes(tool, seconds, users):
    options = f"--model tiny-1b --num-users {users} --duration {seconds} --gpu-mem-gb 0 --cpu-mem-gb 0 --seed 42"
    options += " --generation-mode none --storage-capacity-gb 1.5 --output mlperf.json"
    with tempfile.TemporaryDirectory(dir=".") as folder:
        line = [sys.executable, tool / "kv-cache.py", "--config", tool / "config.yaml", "--cache-dir", folder]
        subprocess.run([*line, *options.split()], check=True, capture_output=True)
    if not (summary := json.loads(Path("mlperf.json").read_text()).get("summary")):  # No request was finished.
        assert users == 1
        return 0
    stats = summary["cache_stats"]
    return (stats["tier_storage_kv_bytes_read_gb"] + stats["tier_storage_kv_bytes_written_gb"]) * 2**30


@pytest.mark.skipif("MLPERF_KV_CACHE" not in os.environ, reason="MLPERF_KV_CACHE names no kv_cache_benchmark folder")
def test_for_each_core_beside_mlperf(benchmark, note):
    """Bytes moved for each second of CPU. One user's single second is subtracted, which leaves out a tool's start."""
    tool = Path(os.environ["MLPERF_KV_CACHE"])

    def rate(run):
        first_bytes, first_cpu = cpu_seconds_of(lambda: run(seconds=1, users=1))
        moved, cpu = cpu_seconds_of(lambda: run(seconds=6, users=8))
        return (moved - first_bytes) / (cpu - first_cpu)

    def ours(seconds, users, **keys):
        section = served(users=users, duration=seconds, bytes_per_token=24576, capacity_bytes="1.5GiB", **keys)
        return section["bytes_read"] + section["bytes_written"]

    peer = rate(partial(mlperf_bytes, tool))
    blocks = benchmark.pedantic(rate, (partial(ours, speed=0),))
    alike = rate(partial(ours, pattern="mlperf"))
    text = f"{blocks / MIB:12,.0f} MiB a CPU second {blocks / peer:.1f}x MLPerf's {peer / MIB:,.0f}"
    note(f"{text}; with its pattern {alike / MIB:,.0f}, {alike / peer:.1f}x", ratio=blocks / peer, alike=alike / peer)


def test_memory_for_a_million_blocks(benchmark, note):
    """The blocks are files of 512 bytes, in memory where /dev/shm has the inodes, so that this takes under a minute."""
    million = 1_000_000
    write_trace([range(start, start + 500) for start in (*range(0, million, 500), 0)])
    has_room = os.statvfs("/dev/shm").f_favail > 2 * million
    with tempfile.TemporaryDirectory(dir="/dev/shm" if has_room else ".") as folder:
        keys = {"trace": "trace.jsonl", "speed": 0, "bytes_per_token": 1, "folder": folder}
        section = benchmark.pedantic(served, kwargs=keys)
    assert (section["blocks_written"], section["blocks_hit"]) == (million, 500)
    note(f"{section['peak_rss_bytes'] / MIB:12,.0f} MiB at the peak", peak_rss_bytes=section["peak_rss_bytes"])
    assert section["peak_rss_bytes"] < 200 * MIB


def find_users(benchmark, note, known, limit, **keys):
    found = benchmark.pedantic(served, (f"storage.bandwidth_limit={limit}",), keys | {"command": "capacity"})
    note(f"{found['users']:12} of {known} users, in {len(found['trials'])} trials", users=found["users"])
    assert found["users"] == pytest.approx(known, rel=0.1)
    assert (found["bound"], found["confirmed"]) == ("storage", True)


def test_like_users_under_a_bandwidth_limit(benchmark, note):
    """Each request loads one system prompt and nothing else, so a busy link serves `limit / prefix` of them a second.

    By Little's law the wait is `users / rate - cycle`, which reaches the target at `rate * (cycle + target)` users.
    """
    known = 100
    prefix_bytes = 1024 * 256
    cycle_seconds = 1.0
    target_seconds = 0.25
    limit = round(known / (cycle_seconds + target_seconds) * prefix_bytes)
    sizes = {"bytes_per_token": 256, "system_prompt_tokens": 1024, "message_tokens": 1, "output_tokens": 1}
    times = {"think_time": 0, "decode_tokens_per_second": 1 / cycle_seconds, "first_token_target": target_seconds}
    find_users(benchmark, note, known, limit, **sizes, **times, duration=3, users=64)


def simulated_p99(users, keys, limit, seconds=300):
    """Return the p99 to the first token where one link serves whole requests in turn, and nothing else takes time."""
    streams = [requests_of(user, keys, 0, keys.block_tokens) for user in range(users)]
    arrivals = sorted((next(stream).think_seconds, user) for user, stream in enumerate(streams))
    link_free = 0
    waits = []
    while link_free < seconds:
        due, user = heapq.heappop(arrivals)
        request = next(streams[user])
        cached_tokens = request.seen_blocks * keys.block_tokens
        link_free = max(link_free, due) + cached_tokens * keys.bytes_per_token / limit
        first_token = link_free + (request.input_tokens - cached_tokens) / keys.prefill_tokens_per_second
        waits.append(first_token - due)
        answered = first_token + request.output_tokens / keys.decode_tokens_per_second
        heapq.heappush(arrivals, (answered + request.think_seconds, user))
    return statistics.quantiles(waits, n=100)[98]


def test_conversations_under_a_bandwidth_limit(benchmark, note):
    """The usual conversations, with less time between turns. A simulation of the queue gives the answer."""
    limit = 48 * MIB
    keys = {"bytes_per_token": 64, "block_tokens": 1024, "think_time": 0.8, "first_token_target": 0.5}
    keys |= {"prefill_tokens_per_second": 100_000, "decode_tokens_per_second": 1000, "duration": 3}
    known = bisect.bisect(range(1, 500), 0.5, key=lambda users: simulated_p99(users, KvCacheKeys(**keys), limit))
    find_users(benchmark, note, known, limit, **keys, users=64)
