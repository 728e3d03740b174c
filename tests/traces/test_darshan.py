"""Logs that Darshan wrote, with PyDarshan as the oracle."""

import os
import random
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from dlio.errors import UsageError
from dlio.traces.model import Lack, Op
from dlio.traces.opening import open_trace
from tests.oracles import pydarshan
from tests.support import answer, this_process

LOGS = [
    "examples/example_logs/example.darshan",
    "examples/example_logs/dxt.darshan",
    "examples/example_logs/ior_hdf5_example.darshan",
    "examples/example_logs/sample-badost.darshan",
    "tests/input/noposix.darshan",
    "tests/input/sample-dxt-simple.darshan",
]


def log_named(name):
    return Path(pydarshan().__file__).parent / name


@pytest.mark.parametrize("name", LOGS)
def test_totals_and_segments_are_pydarshans(name):
    trace = open_trace(log_named(name))
    wanted = Counter()
    segments = []
    with pydarshan().DarshanReport(str(log_named(name)), read_all=False) as report:
        for module in {"POSIX", "STDIO"} & set(report.modules):
            report.mod_read_all_records(module, dtype="dict")
            for record in report.records[module]:
                for field in ("reads", "writes", "bytes_read", "bytes_written"):
                    wanted[report.name_records[record["id"]], field] += record["counters"][f"{module}_{field.upper()}"]
        if "DXT_POSIX" in report.modules:
            report.mod_read_all_dxt_records("DXT_POSIX", dtype="dict")
            for record in report.records["DXT_POSIX"]:
                for op, key in ((Op.READ, "read_segments"), (Op.WRITE, "write_segments")):
                    segments += [(op, record["rank"], max(one["offset"], 0), one["length"]) for one in record[key]]
    found = Counter()
    for row in trace.totals:
        for field in ("reads", "writes", "bytes_read", "bytes_written"):
            found[trace.files.paths[row["file"]], field] += row[field]
    assert +found == +wanted
    events = trace.events
    ranks = [trace.threads[thread].rank for thread in events.thread]
    assert sorted(zip(events.op, ranks, events.offset, events.result, strict=True)) == sorted(segments)
    assert (Lack.REQUESTS in trace.lacks) == (not segments)
    assert not trace.is_cut


def test_a_cut_or_damaged_log_gives_what_it_has_or_a_message():
    data = log_named(LOGS[2]).read_bytes()
    Path("cut").write_bytes(data[: len(data) * 2 // 3])
    assert open_trace("cut").is_cut
    assert len(open_trace("cut").totals)
    Path("unknown").write_bytes(data[:16] + b"\x07" + data[17:])
    with pytest.raises(UsageError, match="unknown compression"):
        open_trace("unknown")
    generator = random.Random(0)
    for _ in range(200):
        damaged = bytearray(data[: generator.randrange(17, 2 * len(data))])
        damaged[generator.randrange(min(len(damaged), 1000))] = generator.randrange(256)
        Path("damaged").write_bytes(damaged)
        with suppress(UsageError):
            assert open_trace("damaged").kind == "darshan"


@pytest.mark.skipif("DLIO_DARSHAN" not in os.environ, reason="needs Darshan's library in DLIO_DARSHAN")
@pytest.mark.parametrize("dxt", [{}, {"DXT_ENABLE_IO_TRACE": "1"}])
def test_a_job_under_darshan_is_imitated(dxt):
    Path("data/train").mkdir(parents=True)
    for number in range(4):
        Path(f"data/train/{number}.npy").write_bytes(bytes(50 * 10_000))
    variables = {"LD_PRELOAD": os.environ["DLIO_DARSHAN"], "DARSHAN_ENABLE_NONMPI": "1", "DARSHAN_LOGFILE": "log"}
    script = Path(__file__).parents[1] / "study/traced_job.py"
    subprocess.run([sys.executable, script, '{"sample": 10000}'], env=os.environ | variables | dxt, check=True)
    imitation = answer("imitate", "log", "--check", via=this_process)
    seen = imitation["observed"]
    assert (seen["ranks"], seen["files"], seen["bytes_read"], seen["opens"]) == (1, 4, 4_000_000, 4)
    assert imitation["workload"]["dataset"]["record_length_bytes"] == 10_000
    assert imitation["workload"]["reader"]["sample_shuffle"] == "seed"
