import errno
import json
import os
import random
import resource
import zlib
from pathlib import Path

import numpy as np
import pytest

import dlio
from dlio.errors import UsageError
from dlio.phases.replay.eviction import evicting_reads
from dlio.results.models.replay import Replay
from dlio.results.verdict.replay import judge_replay
from dlio.traces.model import Lack, Op, Role
from tests.phases.replay.support import CREATE, MILLISECOND, Job, replay, sizes_below
from tests.support import tree


def reading_job(files=3, size=300_000, pause_ns=0):
    job = Job()
    for file in range(files):
        Path(f"job/{file}").write_bytes(bytes(size))
        job.get(f"{file}", size)
        job.now_ns += pause_ns
    return job


def test_the_files_have_the_recorded_sizes_and_bytes_that_neither_compress_nor_repeat(monkeypatch):
    job = reading_job()
    Path("job/small").write_bytes(bytes(5000))
    job.get("small", 10)
    job.put("new", 300_000)
    job.put("newer", 300_000)
    folder = Path(replay(job.trace(), monkeypatch, keep_files=True)["replay"]["folder"], "data")
    assert sizes_below(folder) == sizes_below("job")
    data = b"".join(tree(folder).values())
    assert len(zlib.compress(data)) > len(data)
    assert len({data[start : start + 8] for start in range(0, len(data), 8)}) == len(data) // 8


def test_the_reads_come_from_the_device_and_nothing_stays(monkeypatch, direct_reads):
    section = replay(reading_job().trace(), monkeypatch)["replay"]
    assert section["device_bytes_read"] >= section["bytes_read"] == 900_000
    assert section["cached_percent"] == 0
    assert not list(Path("replay").iterdir())


@pytest.mark.parametrize(("files", "samples"), [(120, 1), (3, 40)])
def test_each_epoch_comes_from_the_device(monkeypatch, direct_reads, files, samples):
    job = Job()
    places = [(f"{file}", sample * 65536) for file in range(files) for sample in range(samples)]
    for epoch in range(3):
        for name, offset in random.Random(epoch).sample(places, len(places)):
            job.note(Op.OPEN, name, requested=os.O_RDONLY)
            job.note(Op.READ, name, offset, 65536, 65536)
            job.note(Op.CLOSE, name)
    result = replay(job.trace(), monkeypatch)
    assert result["replay"]["cached_percent"] < 2
    assert not result["warnings"]
    assert replay(job.trace(), monkeypatch, cache="keep")["replay"]["cached_percent"] > 60


def test_a_file_is_evicted_once_an_epoch_and_not_for_what_was_only_just_read_or_written():
    job = Job()
    for _ in range(3):
        for sample in range(200):
            job.note(Op.READ, "labels", 0, 100, 100)
            job.note(Op.READ, "set", 0, 8, 8)
            job.note(Op.READ, "set", 4096 * (sample + 1), 4096, 4096)
        job.note(Op.WRITE, "scratch", 0, 50_000, 50_000)
        job.note(Op.READ, "scratch", 0, 50_000, 50_000)
    events = job.trace().events
    assert evicting_reads(events, np.ones(len(events), bool)).tolist() == [602 + 2, 2 * 602 + 2]
    assert not len(evicting_reads(events, np.zeros(len(events), bool)))


def test_writes_count_when_they_are_on_the_storage(monkeypatch):
    job = Job()
    job.put("model", 1 << 20)
    section = replay(job.trace(), monkeypatch)["replay"]
    assert section["flush_seconds"] > 0
    assert section["write_bytes_per_second"] == (1 << 20) / (section["seconds"] + section["flush_seconds"])
    text = judge_replay(Replay.from_json(section | {"speed": 1, "behind_seconds": 0, "flush_seconds": 30})).text
    assert "another 30" in text
    assert "kept up" not in text


@pytest.mark.parametrize("speed", [1, 4])
def test_the_think_time_is_kept(monkeypatch, speed):
    section = replay(reading_job(5, 10, 40 * MILLISECOND).trace(), monkeypatch, speed=speed)["replay"]
    assert section["seconds"] >= 0.16 / speed
    assert section["behind_seconds"] == pytest.approx(section["seconds"] - section["job"]["seconds"] / speed)


def test_at_speed_0_no_think_time_is_kept(monkeypatch):
    section = replay(reading_job(2, 10, 10**13).trace(), monkeypatch)["replay"]
    assert (section["calls"], section["behind_seconds"]) == (6, None)


def test_nothing_outside_its_own_folder_is_touched(monkeypatch):
    Path("mine").mkdir()
    Path("mine/file").write_text("mine")
    Path("replay").mkdir()
    Path("replay/file").write_text("also mine")
    for link in ("data", "tmp", "mine"):
        Path("replay", link).symlink_to(Path("mine").absolute())
    job = Job()
    absolute = str(Path("mine/file").absolute())
    odd = ["/a\0b", "/" + "n" * 300, "/d" * 2100, "/\ud800", "/caf\udce9"]
    for path in (absolute, "../file", "../../mine/file", "/../../mine/file", "/data/file", "//file", *odd):
        job.note(Op.OPEN, path, requested=CREATE)
        job.note(Op.WRITE, path, 0, 9, 9)
        job.note(Op.CLOSE, path)
        job.note(Op.UNLINK, path)
    job.note(Op.RMDIR, "/..")
    job.note(Op.RENAME, "/", 0)
    section = replay(job.trace(), monkeypatch)["replay"]
    assert (section["bytes_written"], section["calls_differed"]) == (99, 0)
    assert tree("mine") == {"file": b"mine"}
    assert sorted(os.listdir("replay")) == ["data", "file", "mine", "tmp"]
    assert Path("replay/file").read_text() == "also mine"


def test_a_listed_folder_has_as_many_entries_and_a_file_that_is_never_opened_takes_no_room(monkeypatch):
    job = Job()
    job.note(Op.LIST, "set", result=52)
    job.note(Op.STAT, "set/huge")
    job.sizes["/data/set/huge"] = 1 << 40
    job.note(Op.STAT, "set/absent", result=-errno.ENOENT)
    section = replay(job.trace(), monkeypatch, keep_files=True)["replay"]
    sizes = sizes_below(f"{section['folder']}/data/set")
    assert (sizes["huge"], len(sizes), section["calls_differed"], section["job"]["file_bytes"]) == (1 << 40, 49, 0, 0)


def test_it_checks_the_room_before_it_makes_anything(monkeypatch):
    job = reading_job(1)
    job.sizes["/data/0"] = 1 << 55
    with pytest.raises(dlio.DlioError, match=r"not enough space in replay: the replay needs 32\.0 PiB"):
        replay(job.trace(), monkeypatch)
    assert not Path("replay").exists()


def test_a_failure_of_the_storage_ends_the_replay_with_a_result(monkeypatch):
    job = Job(2)
    job.put("big", 200_000)
    job.thread = 1
    job.get("big", 10)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(dlio.DlioError, match=r"the write of .*/data/big failed: File too large"):
            replay(job.trace(), monkeypatch)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    result = json.loads(Path("output/result.json").read_text())
    assert (result["status"], result["replay"]["bytes_written"], result["replay"]["reads"]) == ("failed", 100_000, 0)
    assert not list(Path("replay").iterdir())


def test_what_the_trace_does_not_explain_is_counted_and_said(monkeypatch):
    job = Job()
    job.put("link", 10)
    job.note(Op.OPEN, "link", requested=os.O_RDONLY, result=-errno.ENOENT)  # Something else has removed it.
    job.note(Op.UNLINK, "locked", result=-errno.EACCES)
    job.note(Op.MMAP, "mapped", 0, 4096)
    result = replay(job.trace(is_cut=True), monkeypatch)
    assert (result["replay"]["calls_differed"], result["replay"]["calls_skipped"]) == (1, 0)
    for words in ('link gave "success"', "leaves out 1 call", "mapped 4.0 KiB", "as far as it goes"):
        assert any(words in text for text in result["warnings"])


def test_direct_opens_stay_direct(monkeypatch, direct_reads):
    job = Job()
    job.note(Op.OPEN, "set", requested=os.O_DIRECT)
    for _ in range(4):
        job.note(Op.READ, "set", 0, 1 << 20, 1 << 20)
    assert replay(job.trace(), monkeypatch)["replay"]["cached_percent"] == 0
    assert replay(job.trace(), monkeypatch, odirect=False, cache="keep")["replay"]["cached_percent"] > 70


def test_what_cannot_be_replayed_is_refused(monkeypatch):
    trace = reading_job(1).trace()
    with pytest.raises(UsageError, match="need a file system"):
        replay(trace, monkeypatch, folder="s3://bucket/x")
    with pytest.raises(UsageError, match=r"should be 0, or at least 0\.01"):
        replay(trace, monkeypatch, speed=1e-9)
    with pytest.raises(UsageError, match="totals and no single requests"):
        replay(reading_job(1).trace(lacks=frozenset({Lack.REQUESTS})), monkeypatch)
    trace.files.role[:] = Role.CODE
    with pytest.raises(UsageError, match="no calls on data"):
        replay(trace, monkeypatch)


@pytest.mark.parametrize(
    ("figures", "bound"),
    [
        ({"behind_seconds": 0.4}, "compute"),
        ({"behind_seconds": 4}, "storage"),
        ({"behind_seconds": 4, "late_seconds": 3}, "client"),
        ({"behind_seconds": 4, "cached_percent": 95}, "client"),
        ({"behind_seconds": None, "speed": 0}, "storage"),
    ],
)
def test_the_verdict_names_what_lost_the_time(monkeypatch, figures, bound):
    section = replay(reading_job(1).trace(), monkeypatch)["replay"]
    section["job"]["seconds"] = 10
    usual = {"seconds": 14, "speed": 1, "late_seconds": 0, "cached_percent": 0}
    assert judge_replay(Replay.from_json(section | usual | figures)).bound == bound
