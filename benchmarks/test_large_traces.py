"""The memory and the time in which `dlio imitate` gets through ten million events, for each kind of trace."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from isal import igzip

from tests.support import BIN, command

EVENTS = 10_000_000
FILES = 1_250_000  # Each is opened, read twice and closed, in each of two epochs.
READER = f"""
import os, random
files = [os.open(f"{{number}}.npy", os.O_RDONLY) for number in range(100)]
for _ in range({EVENTS}):
    place = random.getrandbits(30)
    os.pread(files[place % 100], 100, place // 100 % 10_000 * 100)
"""


def _visits():
    """Yield the worker, the time in microseconds, the file's number and its path."""
    for visit in range(EVENTS // 4):
        file = visit * (7919 if visit < FILES else 104_729) % FILES
        yield 100 + visit % 4, 1_700_000_000_000_000 + 200 * visit, file, f"/data/train/n{file % 1000:08}/{file}.JPEG"


def _strace():
    with igzip.open("trace", "wt", compresslevel=1) as out:
        for worker, now, _, path in _visits():
            start = f"{worker} {now // 10**6}.{now % 10**6:06}"
            out.write(
                f'{start} openat(AT_FDCWD</>, "{path}", O_RDONLY) = 3<{path}> <0.000010>\n'
                f'{start} read(3<{path}>, ""..., 4096) = 4096 <0.000010>\n'
                f'{start} read(3<{path}>, ""..., 61440) = 50000 <0.000010>\n'
                f"{start} close(3<{path}>) = 0 <0.000010>\n"
            )


def _dftracer():
    with igzip.open("trace", "wt", compresslevel=1) as out:
        for visit, (worker, now, file, path) in enumerate(_visits()):
            key = f'"{file:016x}"'
            if visit < FILES:
                out.write(f'{{"name":"FH","cat":"dftracer","ph":"M","args":{{"name":"{path}","value":{key}}}}}\n')
            common = f'"cat":"POSIX","pid":{worker},"tid":{worker},"ts":{now},"dur":10,"ph":"X","args":{{"fhash":{key}'
            for name, result in (("open", 3), ("read", 4096), ("read", 50000), ("close", 0)):
                out.write(f'{{"name":"{name}",{common},"ret":{result}}}}}\n')


def _reader():
    for number in range(100):
        Path(f"{number}.npy").write_bytes(bytes(10**6))
    return [sys.executable, "-c", READER]


def _darshan():
    if "DLIO_DARSHAN" not in os.environ:
        pytest.skip("needs Darshan's library in DLIO_DARSHAN")
    Path("settings").write_text("MOD_ENABLE DXT_POSIX\nMAX_RECORDS 700000 DXT_POSIX\nMODMEM 2000\n")
    variables = {"DARSHAN_ENABLE_NONMPI": "1", "DARSHAN_LOGFILE": "trace", "DARSHAN_CONFIG_PATH": "settings"}
    subprocess.run(_reader(), env=os.environ | variables | {"LD_PRELOAD": os.environ["DLIO_DARSHAN"]}, check=True)


def _recorded():
    command("record", "--output", "trace", "--", *_reader(), timeout=600)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("make", [_recorded, _darshan, _dftracer, _strace], ids=lambda make: make.__name__[1:])
def test_ten_million_events(make, benchmark, note):
    make()

    def imitate():
        # A new process would inherit this one's peak of memory, so a small one stands between.
        measuring = (
            "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
            "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(used.ru_maxrss, used.ru_utime + used.ru_stime)"
        )
        line = [sys.executable, "-c", measuring, BIN / "dlio", "imitate", "trace", "--json"]
        return subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout.strip().rpartition("\n")

    document, _, used = benchmark.pedantic(imitate)
    peak_kib, seconds = map(float, used.split())
    note(f"{peak_kib / 1024:,.0f} MiB, {seconds:.0f} s of CPU", peak_bytes=1024 * peak_kib, cpu_seconds=seconds)
    observed = json.loads(document)["observed"]
    assert observed["requests"] in (EVENTS, EVENTS // 2)
    assert observed["sequential_percent"] is not None
    assert peak_kib < 1 << 20
