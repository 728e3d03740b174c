"""The kernel's own answers to a job's calls are the reference: a replay must get the same, however its threads run."""

import os
import random
from pathlib import Path

import pytest

from dlio._native.replay import op_names
from dlio.phases.replay.script import script_of
from dlio.traces.model import Lack, Op
from tests.phases.replay.support import CREATE, MILLISECOND, Job, replay, sizes_below

FOLDERS = ["a", "b", "a/in", "b/in"]
FILES = [f"{folder}/{name}" for folder in FOLDERS for name in "xy"] + ["x"]


def random_job(seed):
    chance = random.Random(seed)
    job = Job(5)
    for name in chance.sample(FILES, 4):
        Path("job", name).parent.mkdir(parents=True, exist_ok=True)
        Path("job", name).write_bytes(bytes(chance.randrange(9000)))
    for _ in range(150):
        job.thread = chance.randrange(5)
        kind = chance.randrange(8)
        if kind < 2:
            job.put(chance.choice(FILES), chance.randrange(1, 9000))
        elif kind < 4:
            job.get(chance.choice(FILES), 10_000)
        elif kind < 5:
            job.rename(*chance.sample(chance.choice([FILES, FOLDERS[:2], FOLDERS[2:]]), 2))
        elif kind < 6:
            job.by_name(chance.choice([Op.STAT, Op.UNLINK]), chance.choice(FILES))
        else:
            job.by_name(chance.choice([Op.MKDIR, Op.MKDIR, Op.STAT, Op.LIST]), chance.choice(FOLDERS))
    for name in FILES:
        job.get(name, 10_000)
    return job


@pytest.mark.parametrize("seed", range(12))
def test_a_random_job_gets_the_same_answers_and_leaves_the_same_files(seed, monkeypatch):
    job = random_job(seed)
    result = replay(job.trace(), monkeypatch, keep_files=True)
    section = result["replay"]
    assert not [text for text in result["warnings"] if "did not end as" in text]
    assert (section["calls_differed"], section["calls_skipped"], section["job"]["lanes"]) == (0, 0, 5)
    assert section["bytes_read"] == section["job"]["bytes_read"]
    ours, theirs = sizes_below(f"{section['folder']}/data"), sizes_below("job")
    assert {name: ours.get(name) for name in FILES} == {name: theirs.get(name) for name in FILES}


def test_the_kernel_numbers_the_events_as_the_model_does():
    spelt = {"fsync": "sync", "fdatasync": "datasync"}
    assert [Op[spelt.get(name, name).upper()] for name in op_names()] == list(range(Op.ADVISE + 1))


def test_a_reader_waits_for_a_writer_that_is_slower_than_in_the_job(monkeypatch):
    job = Job(2)
    job.by_name(Op.MKDIR, "draft")
    descriptor = job.open("draft/part", CREATE)
    for piece in range(40):
        job.write(descriptor, piece << 20, 1 << 20)
    job.close(descriptor)
    job.thread = 1
    job.rename("draft", "final")
    job.get("final/part", 41 << 20)
    section = replay(job.trace(), monkeypatch)["replay"]
    assert (section["bytes_read"], section["calls_differed"], section["job"]["files"]) == (40 << 20, 0, 0)
    assert section["waited_seconds"] > 0


def test_workers_read_a_descriptor_that_their_parent_opened_and_closed(monkeypatch):
    job = Job(4, forked=True)
    Path("job/set").write_bytes(bytes(3000))
    descriptor = job.open("set")
    job.note(Op.CLOSE, "set")
    for job.thread in (1, 2, 3):
        job.read(descriptor, 1000 * (job.thread - 1), 1000)
        job.note(Op.CLOSE, "set")
    os.close(descriptor)
    result = replay(job.trace(), monkeypatch)
    section = result["replay"]
    assert (section["opens"], section["bytes_read"], section["metadata_calls"]) == (1, 3000, 4)
    assert not [text for text in result["warnings"] if "adds" in text]


def test_threads_that_only_read_or_only_write_do_not_wait_for_each_other():
    job = Job(4)
    Path("job/set").write_bytes(bytes(100))
    shared = job.open("out", CREATE)
    for turn in range(40):
        job.thread = turn % 4
        job.get("set", 100)
        job.write(shared, 10 * turn, 10)
    os.close(shared)
    assert set(script_of(job.trace()).waits) == {2}  # for the end of the first event, which makes the file


def test_a_later_epochs_workers_follow_the_earlier_ones():
    job = Job(12, forked=True)
    Path("job/set").write_bytes(bytes(100))
    for epoch in range(4):
        job.now_ns += 50 * MILLISECOND
        for turn in range(6):
            job.thread = 3 * epoch + turn % 3
            job.get("set", 100)
    job = script_of(job.trace()).describe()
    assert (job.threads, job.lanes) == (12, 3)


def test_a_trace_without_opens_or_offsets_is_read_from_front_to_back_with_few_files_open(monkeypatch):
    job = Job()
    for _ in range(2):
        for file in range(300):
            job.note(Op.READ, f"{file}", result=70)
            job.note(Op.READ, f"{file}", result=30)
    job.note(Op.WRITE, "log", result=5)
    result = replay(job.trace(lacks=frozenset({Lack.OPENS, Lack.OFFSETS})), monkeypatch)
    section = result["replay"]
    assert (section["bytes_read"], section["job"]["file_bytes"], section["calls_differed"]) == (60_000, 30_000, 0)
    assert "The replay adds 601 opens for calls whose own is not in the trace." in result["warnings"]


def test_a_log_that_is_appended_to_and_a_file_changed_in_place_begin_with_their_sizes():
    job = Job()
    Path("job/log").write_bytes(bytes(500))
    Path("job/table").write_bytes(bytes(9000))
    log = job.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    job.write(log, 500, 20)
    table = job.open("table", os.O_RDWR)
    job.write(table, 100, 20)
    job.close(log)
    job.close(table)
    script = script_of(job.trace())
    assert [script.initial.sizes[script.paths.index(f"data/{name}")] for name in ("log", "table")] == [500, 9000]


def test_what_appears_in_a_new_folder_or_a_second_time_is_there_when_it_is_needed(monkeypatch):
    job = Job(2)
    job.by_name(Op.MKDIR, "new")
    Path("job/new/deep").mkdir()
    for size in (5000, 7000):
        Path("job/new/deep/latest").write_bytes(bytes(size))  # as a link would be made, which no trace has
        job.get("new/deep/latest", 9000)
        job.thread = 1 - job.thread
        job.by_name(Op.UNLINK, "new/deep/latest")
    job.by_name(Op.RMDIR, "new/deep")
    job.by_name(Op.RMDIR, "new")
    section = replay(job.trace(), monkeypatch, keep_files=True)["replay"]
    assert (section["calls_differed"], section["bytes_read"], section["job"]["file_bytes"]) == (0, 12_000, 12_000)
    assert sizes_below(section["folder"]) == {"data": None}
