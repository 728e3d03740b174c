"""Real jobs, recorded and replayed by the commands. strace is the witness of both."""

import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support import BIN, answer, command, error_of, launcher, this_process

JOB = """
import os, threading, time

def work(name):
    with open(f"set/{name}", "rb", buffering=0) as file:
        while file.read(70_000):
            time.sleep(0.001)

os.listdir("set")
os.path.exists("set/absent")
threads = [threading.Thread(target=work, args=(name,)) for name in "ab"]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
shared = os.open("set/c", os.O_RDONLY)
for worker in range(2):
    if not os.fork():
        for piece in range(3):
            os.pread(shared, 5000 + worker, 50_000 * piece)
        os._exit(0)
os.wait(), os.wait()
os.close(shared)
os.mkdir("set/draft")
with open("set/draft/state", "wb", buffering=0) as file:
    file.write(bytes(123_456))
    file.write(bytes(7))
    os.fsync(file.fileno())
os.rename("set/draft", "set/final")
thread = threading.Thread(target=work, args=("final/state",))
thread.start()
thread.join()
os.unlink("set/a")
"""
TWO_RANKS = """
import os, time
if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "0":
    with open("set/draft", "wb", buffering=0) as file:
        for _ in range(30):
            file.write(bytes(1 << 20))
    os.rename("set/draft", "set/final")
else:
    while not os.path.exists("set/final"):
        time.sleep(0.05)
    with open("set/final", "rb", buffering=0) as file:
        file.read(40 << 20)
"""
CALLS = "openat,read,pread64,write,pwrite64,fsync,mkdir,mkdirat,rename,renameat,renameat2,unlink,unlinkat"


def make_files():
    shutil.rmtree("set", ignore_errors=True)
    Path("set").mkdir()
    for name, size in zip("abc", (200_000, 300_001, 150_000), strict=True):
        Path("set", name).write_bytes(bytes(size))


def record(script, ranks=1):
    make_files()
    Path("job.py").write_text(script)
    command("record", "--output", "job.trace", "--", *launcher(ranks), sys.executable, "job.py")


def requests_of(prefix, *line):
    """Count a command's calls in the folder `set`, as (call, files, offset, requested, result)."""
    subprocess.run(["strace", "-ff", "-y", "-s0", "-e", CALLS, "-o", prefix, *line], check=True, capture_output=True)
    threads = []
    for log in sorted(Path().glob(f"{prefix}.*"), key=lambda path: int(path.suffix[1:])):
        calls = []
        positions = Counter()
        for call, arguments, result in re.findall(r"^(\w+)\((.*)\) += (-?\d+)", log.read_text(), re.MULTILINE):
            names = tuple(re.findall(r'(?:^|["/])(set/[\w/]+)[">]', arguments))
            numbers = [int(number) for number in re.findall(r", (\d+)\b(?!<)", arguments)]
            call = re.sub(r"^p(?=read|write)|(at2?|64)$", "", call)
            if names and call in ("read", "write"):
                calls.append((call, names, (numbers[1:] or [positions[names]])[0], numbers[0], int(result)))
                positions[names] += int(result)
            elif names:
                calls.append((call, names, int(result) >= 0))
        threads.append(calls)
    return threads


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_under_strace_the_replay_makes_the_jobs_requests():
    record(JOB)
    make_files()
    theirs = requests_of("theirs", sys.executable, "job.py")
    threads = requests_of("ours", BIN / "dlio", "replay", "job.trace", "--folder", "there", "--keep-files")
    result = json.loads(Path("output/result.json").read_text())["replay"]
    lanes = [calls for calls in threads if calls][-result["job"]["lanes"] :]  # Earlier threads made the files.
    assert Counter(call for calls in lanes for call in calls) == Counter(call for calls in theirs for call in calls)
    for calls in filter(None, theirs):  # Each thread's calls are one lane's, in their order.
        assert any(calls == lane[start : start + len(calls)] for lane in lanes for start in range(len(lane)))
    assert (result["calls_differed"], result["job"]["threads"], result["bytes_written"]) == (0, 6, 123_463)


def test_a_rank_waits_for_the_file_that_another_writes():
    record(TWO_RANKS, ranks=2)
    section = answer("replay", "job.trace", "--folder", "there", "--speed", "0", ranks=2)["replay"]
    assert [(rank["bytes_written"], rank["bytes_read"]) for rank in section["per_rank"]] == [
        (30 << 20, 0),
        (0, 30 << 20),
    ]
    assert section["calls_differed"] == 0
    assert "cannot be dealt to 3" in error_of(
        "plan", "workflow.replay=1", "replay.trace=job.trace", "--ranks", 3, status=2, via=this_process
    )


def test_dftracers_sample_is_planned_with_its_own_totals(samples_folder):
    trace = samples_folder / "traces/dftracer"
    job = answer("plan", "workflow.replay=true", f"replay.trace={trace}", via=this_process)["replay"]["job"]
    assert (job["ranks"], job["bytes_read"], job["bytes_written"]) == (2, 2 * 14_658_196_100, 11_420)


def test_it_is_planned_followed_reported_and_compared():
    record(JOB)
    here = {"via": this_process}
    planned = answer("plan", "workflow.replay=true", "replay.trace=job.trace", **here)["replay"]
    assert (planned["job"]["file_bytes"], planned["space_bytes"]) == (650_001, 650_001 + 123_463)
    assert not Path("replay").exists()
    words = ["replay", "job.trace", "--folder", "there"]
    result = answer(*words, "output.folder=one", "output.live=live.csv", "workflow.profiling=true", **here)
    assert result["replay"]["job"] == planned["job"]
    heading, *rows = (line.split(",") for line in Path("one/live.csv").read_text().splitlines())
    assert sum(int(row[heading.index("bytes_read")]) for row in rows) == result["replay"]["bytes_read"]
    (trace,) = Path("logdir").rglob("trace*.json")
    assert {"rename", "fsync", "read"} <= {event["name"] for event in json.loads(trace.read_text())}
    assert "Behind " in command(*words, "--speed", "2", "output.folder=two", **here).stdout
    assert "Replay (s)" in command("report", "one", "two", **here).stdout
    assert "Time in calls" in command("compare", "one", "two", **here).stdout
    command("report", "one", "--html", "page.html", **here)
    assert "Behind the job" in Path("page.html").read_text()
    assert "is no trace" in error_of("replay", "job.py", "--folder", "there", status=2, **here)
