"""`dlio export`, with fio as the oracle of its iolog."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from dlio.traces.model import Op, Thread
from tests.support import answer, error_of, this_process, tree
from tests.traces.recordings import made_up, save


@pytest.fixture(autouse=True)
def _job(_own_folder_and_no_leaks):
    """Two threads read three files at once, of which one is gone, and then one is written."""
    Path("data").mkdir()
    for name in ("a", 'b "c"', "model"):
        Path("data", name).write_bytes(os.urandom(9000))
    calls = [
        (op, thread, name)
        for name in ("a", 'b "c"', "gone")
        for op in (Op.OPEN, Op.READ, Op.CLOSE)
        for thread in (0, 1)
    ]
    calls += [(Op.WRITE, 0, "model"), (Op.SYNC, 0, "model"), (Op.READ, 0, "module.py")]
    rows = [
        (1000 * place, 500, op, thread, os.path.abspath(f"data/{name}"), 4000 * thread, 8192, 4000 * (op != Op.SYNC))
        for place, (op, thread, name) in enumerate(calls)
    ]
    rows.append((0, 2500, Op.WAIT, 0, None, 0, 8, 0))
    save(made_up(rows, [Thread("node7", 0, 10, 10), Thread("node8", 1, 10, 10)]))


@pytest.mark.skipif(not shutil.which("fio"), reason="needs fio")
@pytest.mark.parametrize("flags", [[], ["--folder", "elsewhere"], ["--anonymous"]], ids=str)
def test_fio_runs_the_iolog_and_spares_the_jobs_files(flags):
    before = tree("data")
    export = answer("export", "job.trace", "--fio", "job.iolog", *flags, via=this_process)
    assert (os.path.abspath("data/a") in Path("job.iolog").read_text()) == (not flags)
    assert ("/" in Path("job.iolog").read_text()) == (flags != ["--anonymous"])
    line = [*shlex.split(export["fio_command"]), "--output-format=json"]
    (job,) = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)["jobs"]
    assert [job[way][key] for way in ("read", "write") for key in ("total_ios", "io_bytes")] == [6, 24000, 1, 4000]
    assert tree("data") == before


def test_perfetto_gets_each_event_on_data():
    answer("export", "job.trace", "--perfetto", "job.json", via=this_process)
    events = json.loads(Path("job.json").read_text())
    spans = [event for event in events if event["ph"] == "X"]
    assert len(spans) == 21
    assert {event["args"]["name"] for event in events if event["name"] == "process_name"} == {
        "rank 0, pid 10 on node7",
        "rank 1, pid 10 on node8",
    }
    read = [span for span in spans if span["name"] == "read"][3]
    assert (read["ts"], read["dur"]) == (9, 0.5)
    assert read["args"] == {"file": os.path.abspath('data/b "c"'), "offset": 4000, "size": 8192, "result": 4000}
    answer("export", "job.trace", "--perfetto", "all.json", "--all-files", via=this_process)
    assert "module.py" in Path("all.json").read_text()


@pytest.mark.parametrize("flag", ["--perfetto", "--fio", "--output"])
def test_nothing_is_overwritten(flag):
    before = tree()
    assert "data/a exists" in error_of("export", "job.trace", flag, "data/a", status=2, via=this_process)
    assert tree() == before
