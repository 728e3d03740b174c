import subprocess
import time
from pathlib import Path

import pytest

import dlio
from dlio.storage.objects.publisher import MarkingPublisher
from tests.phases.checkpoint.support import MIB, PARAMETERS, RECORD, SMALL, alone, keys_for, plain, step, words
from tests.s3 import SECRET
from tests.support import BIN, answer, tree

FILE = f"{step(1)}/model_states-0.pt"
PARTS = plain(21 * MIB + 3)


@pytest.fixture(autouse=True)
def _brief_pauses(monkeypatch):
    monkeypatch.setattr("dlio.storage.objects.client._FIRST_PAUSE_SECONDS", 0.001)


@pytest.fixture
def keys(bucket, proxy):
    place = {"checkpoint.checkpoint_folder": f"{bucket.url}/c"} | bucket.keys(proxy.endpoint, part_bytes=5 * MIB)
    return lambda *counts, **more: keys_for(*counts, **more) | place


@pytest.fixture
def there(keys):
    def run(*counts, more=(), **settings):
        return dlio.run(dlio.load_workload(None, keys(*counts, **settings) | dict(more))).to_dict()["checkpoint"]

    return run


def test_objects_hold_what_files_would_and_the_record_comes_last(bucket, proxy, there):
    section = there(1, 1, model=PARTS)
    alone(1, model=PARTS)
    assert sorted(bucket.sizes()) == [f"c/{step(1)}/{RECORD}", f"c/{FILE}"]
    assert bucket.get(f"c/{FILE}") == Path("checkpoints", FILE).read_bytes()
    assert (len(proxy.seen("PUT .*partNumber")), len(proxy.seen(r"GET .*\.pt bytes="))) == (5, 2)
    assert proxy.seen(f"(PUT|POST) .*/{step(1)}/")[-1].endswith(RECORD)
    assert (section["bytes_read"], section["cached_percent"], section["retries"]) == (21 * MIB + 3, None, 0)
    assert not [name for name, data in tree("output").items() if SECRET.encode() in data]


@pytest.mark.parametrize(("writer", "model"), [("stream", SMALL), ("torch", SMALL), ("stream", {})])
def test_objects_are_replaced_kept_and_restored_later(bucket, there, writer, model):
    bucket.put("c/notes.txt", b"precious")
    there(2, model=model, writer=writer)
    written = there(3, model=model, writer=writer, keep_last=2)
    assert {key.split("/")[1] for key in bucket.sizes()} == {"notes.txt", step(2), step(3)}
    assert there(0, 2, model=model, writer=writer)["bytes_read"] == 2 * written["bytes_per_checkpoint"]


@pytest.mark.parametrize("earlier", [True, False])
def test_someone_elses_object_is_not_replaced(bucket, there, earlier):
    if earlier:
        there(1, model=plain(1000))
    bucket.put(f"c/{FILE}", b"x" * 1000)
    before = bucket.tree()
    with pytest.raises(dlio.DlioError, match=f"{FILE} is in the way"):
        there(1, model=plain(1000))
    assert bucket.tree() == before


def test_a_changed_object_is_found(bucket, there):
    there(1, model=plain(MIB))
    data = bytearray(bucket.get(f"c/{FILE}"))
    data[777] ^= 1
    bucket.put(f"c/{FILE}", bytes(data))
    with pytest.raises(dlio.DlioError, match=f"{FILE} is truncated or corrupt at offset 777"):
        there(0, 1, model=plain(MIB))


def test_passing_faults_are_retried_and_counted(proxy, there):
    proxy.fail(503, "PUT .*partNumber", times=2)
    proxy.fail("lose", f"PUT .*{RECORD}", times=1)
    proxy.fail("cut", r"GET .*\.pt bytes=", times=1)
    section = there(1, 1, model=PARTS)
    assert (section["bytes_read"], section["retries"], proxy.faults) == (21 * MIB + 3, 4, 4)


@pytest.mark.parametrize("request_line", ["PUT .*partNumber=3", f"PUT .*{RECORD}"])
def test_a_lasting_fault_names_the_object_and_leaves_nothing(bucket, proxy, there, request_line):
    proxy.fail(503, request_line)
    with pytest.raises(dlio.DlioError, match=f"cannot write {bucket.url}/c/{step(1)}/") as caught:
        there(1, model=PARTS)
    assert SECRET not in str(caught.value)
    assert (bucket.sizes(), bucket.uploads()) == ({}, [])


@pytest.mark.parametrize("request_line", ["GET .*list-type", f"GET .*{RECORD}", r"HEAD .*\.pt", r"GET .*\.pt"])
def test_a_store_that_fails_is_not_taken_for_an_empty_one(bucket, proxy, there, request_line):
    there(1)
    proxy.fail(503, request_line)
    with pytest.raises(dlio.DlioError, match=f"cannot (list|read|find) {bucket.url}/c/.*503"):
        there(0, 1)


def test_a_killed_write_is_not_restored_and_the_next_run_clears_it(bucket, proxy, keys, there):
    model = SMALL | {"model.transformer.vocab_size": 10_000}
    proxy.fail("hang", "PUT .*partNumber=2")
    with subprocess.Popen([BIN / "dlio", "run", *words(keys(1, model=model))]) as process:
        try:
            while not proxy.faults:
                assert process.poll() is None
                time.sleep(0.01)
        finally:
            process.kill()
    proxy.mend()
    assert (len(bucket.sizes(f"c/{step(1)}/")), len(bucket.uploads())) == (1, 1)
    with pytest.raises(dlio.DlioError, match="holds 0 whole checkpoints"):
        there(0, 1, model=model)
    there(1, model=plain(1000))
    assert (sorted(bucket.sizes()), bucket.uploads()) == ([f"c/{step(1)}/{RECORD}", f"c/{FILE}"], [])


def test_a_checkpoint_that_has_lost_an_object_gets_no_record(bucket, there, monkeypatch):
    """Another run in the same place takes an unfinished checkpoint for a killed run's, and clears it."""
    commit = MarkingPublisher.commit

    def losing(store, *arguments):
        bucket.client.delete_object(Bucket=bucket.name, Key=f"c/{FILE}")
        commit(store, *arguments)

    monkeypatch.setattr(MarkingPublisher, "commit", losing)
    with pytest.raises(dlio.DlioError, match=f"{FILE} has gone"):
        there(1, model=plain(1000))
    assert bucket.sizes() == {}


@pytest.mark.parametrize(("data_there", "checkpoints_there"), [(True, False), (False, True), (True, True)])
def test_data_and_checkpoints_on_different_stores(bucket, proxy, data_there, checkpoints_there):
    """Only the checkpoints' requests pass through the proxy."""
    keys = SMALL | {"workflow.generate_data": True, "workflow.checkpoint": True, "checkpoint.asynchronous": True}
    keys |= {"checkpoint.steps_between_checkpoints": 4, "checkpoint.num_checkpoints_read": 2}
    if data_there:
        keys |= {"dataset.data_folder": f"{bucket.url}/d"} | bucket.keys()
    if checkpoints_there:
        keys |= {"checkpoint.checkpoint_folder": f"{bucket.url}/c"} | bucket.keys(proxy.endpoint, "checkpoint_options")
    result = dlio.run(dlio.load_workload(None, keys)).to_dict()
    assert (result["train"]["samples"], result["checkpoint"]["bytes_read"]) == (8, 28 * PARAMETERS)
    assert (Path("data").exists(), Path("checkpoints").exists()) == (not data_there, not checkpoints_there)
    assert (bool(proxy.seen("/c/")), proxy.seen("/d/")) == (checkpoints_there, [])


def test_a_plan_says_that_a_run_would_be_refused():
    words = ("workflow.checkpoint=true", "checkpoint.odirect=true", "checkpoint.checkpoint_folder=s3://bucket/c")
    assert any("checkpoint.odirect" in text for text in answer("plan", "demo", *words)["warnings"])


def test_the_transfer_size_bounds_parts_and_reads(proxy, there):
    unset = {"storage.storage_options.part_bytes": None}
    section = there(1, 1, model=plain(13 * MIB), transfer_size=6 * MIB, more=unset)
    spans = [line.rpartition("=")[2].split("-") for line in proxy.seen(r"GET .*\.pt bytes=")]
    assert sorted(int(last) + 1 - int(first) for first, last in spans) == [MIB, 6 * MIB, 6 * MIB]
    assert len(proxy.seen("PUT .*partNumber")) == 3
    assert 0 < section["write_request_seconds"]["p50"] <= section["write_request_seconds"]["max"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"odirect": True}, "odirect=true cannot work"), ({"transfer_size": MIB}, "transfer_size is 1,048,576, but")],
)
def test_what_a_bucket_cannot_do_is_refused_before_any_request(proxy, there, setting, message):
    with pytest.raises(dlio.DlioError, match=f"checkpoint.{message}"):
        there(1, model=PARTS, **setting)
    assert not proxy.requests


@pytest.mark.parametrize("size", [MIB, 11 * MIB])
def test_writing_is_never_faster_than_the_limit(there, size):
    section = there(1, model=plain(size), more={"storage.write_bandwidth_limit": 3 * size})
    assert section["write_seconds"] >= 1 / 3
