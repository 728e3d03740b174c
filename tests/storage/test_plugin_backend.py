"""A store that another package adds in one file: examples/plugin_backend."""

import sqlite3
import threading
from contextlib import closing

import pytest

import dlio
from dlio.storage import open_backend
from tests import support
from tests.phases.checkpoint.support import MIB, keys_for, plain, step

SMALL = {"format": "tfrecord", "num_files_train": 3, "num_samples_per_file": 4, "record_length_bytes": 500}
PARTS = {"storage.storage_options.part_bytes": 5 * MIB}


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch):
    """Install the example as pip would, and return its class."""
    support.install_example("plugin_backend", tmp_path / ".site", monkeypatch)
    from dlio_sqlite import Sqlite

    return Sqlite


def stored(prefix=""):
    with closing(sqlite3.connect("trials.db")) as database:
        rows = database.execute("SELECT key, data FROM objects").fetchall()
    return {key.removeprefix(prefix): data for key, data in rows if key.startswith(prefix)}


def run(keys=(), **dataset):
    usual = {"dataset": SMALL | {"data_folder": "sqlite://trials/d"} | dataset, "workflow.generate_data": True}
    return dlio.run(dlio.load_workload(None, usual | {"reader.verify": "content"} | dict(keys))).to_dict()


def test_a_run_generates_trains_and_checkpoints():
    keys = {"workflow.checkpoint": True, "checkpoint.checkpoint_folder": "sqlite://trials/c", "train.epochs": 2}
    keys |= plain(1000) | {"checkpoint.keep_last": 1, "checkpoint.num_checkpoints_read": 1}
    result = run(keys | {"storage.storage_options.region": "nowhere"})
    assert (result["train"]["samples"], result["dataset"]["file_system"]) == (24, "sqlite")
    assert (result["checkpoint"]["bytes_read"], len(stored("c/"))) == (1000, 2)
    assert "storage.storage_options.region" in str(result["warnings"])
    dlio.generate(support.workload(dataset=SMALL))
    assert stored("d/") == support.tree("data")
    assert run()["generate"]["reused"]
    assert len(support.load("sqlite://trials/d/train/img_[01]*.tfrecord")) == 8


@pytest.mark.parametrize("name", ["tfrecord", "npz"])  # The writer of the second goes back to its first part.
def test_a_large_object_goes_up_in_parts(name):
    large = {"format": name, "num_files_train": 1, "record_length_bytes": 3 * MIB}
    run(PARTS, **large)
    dlio.generate(support.workload(dataset=SMALL | large))
    assert stored("d/") == support.tree("data")


def test_an_upload_that_fails_leaves_nothing(plugin, monkeypatch):
    def upload(_self, _key, parts):
        next(parts)
        raise OSError("the store is full")

    monkeypatch.setattr(plugin, "upload", upload)
    keys = keys_for(1, model=plain(11 * MIB), checkpoint_folder="sqlite://trials/c") | PARTS
    with pytest.raises(dlio.DlioError, match=f"cannot write sqlite://trials/c/{step(1)}/.*: the store is full"):
        dlio.run(dlio.load_workload(None, keys))
    assert stored() == {}


def test_a_broken_connection_is_retried_and_counted_and_shows_no_secret(plugin, monkeypatch):
    monkeypatch.setenv("STORE_PASSWORD", "open-Sesame-123")
    read = plugin.read
    faults = [ConnectionError("lost open-Sesame-123")] * 2

    def failing(self, key, offset, out):
        if faults and threading.current_thread().name.startswith("dlio-read"):
            raise faults.pop()
        return read(self, key, offset, out)

    monkeypatch.setattr(plugin, "read", failing)
    assert run({"reader.read_threads": 1})["io"]["retries"] == 2
    faults += [ConnectionError("lost open-Sesame-123")] * 2
    with pytest.raises(dlio.DlioError, match=r"cannot read sqlite://trials/d/.*: lost \*\*\*, at attempt 2 of 2"):
        run({"reader.read_threads": 1, "storage.storage_options.s3_max_attempts": 2})


def test_a_call_that_waits_is_left_behind_when_the_run_is_stopped(plugin, monkeypatch):
    store = open_backend("sqlite://trials/d", dlio.load_workload().storage)
    released = threading.Event()
    waiting = []

    def wait(*_):
        waiting.append(threading.current_thread())
        store.close()
        released.wait()

    monkeypatch.setattr(plugin, "stat", wait)
    with pytest.raises(dlio.DlioError, match="the run was stopped"):
        store.size("sqlite://trials/d/x")
    released.set()
    waiting[0].join()
