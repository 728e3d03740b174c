"""`dataset.keep_files=false` removes no dataset that another run is reading."""

import errno
import gc
import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import dlio
from dlio import cli
from dlio.cluster import Cluster
from dlio.dataset.generation import generated
from dlio.errors import DlioError
from dlio.meters.progress import SILENT
from dlio.phases.train.loop import Loop
from dlio.storage.processes import this_process
from tests import support

SMALL = {"format": "npy", "num_files_train": 4, "num_samples_per_file": 2, "record_length_bytes": 500}
WHOLE = ["dlio-manifest.json", *(f"train/img_{file}_of_4.npy" for file in range(4))]


class Place:
    """`data`, in a folder or a bucket."""

    def __init__(self, bucket=None, proxy=None):
        self._bucket = bucket
        self._proxy = proxy

    def workload(self, inside="", **keys):
        keys = {f"dataset.{key}": value for key, value in keys.items()} | {"dataset.data_folder": f"data{inside}"}
        if self._bucket:
            keys |= {"storage.storage_root": self._bucket.url} | self._bucket.keys(self._proxy.endpoint)
        return dlio.load_workload(None, keys)

    def contents(self):
        return sorted(self._bucket.tree("data/") if self._bucket else support.tree("data"))

    def put(self, name, data):
        if self._bucket:
            self._bucket.put(f"data/{name}", data)
        else:
            Path("data", name).parent.mkdir(exist_ok=True)
            Path("data", name).write_bytes(data)

    @contextmanager
    def making(self):
        """Yield the maker's warnings, while it has the dataset."""
        warnings = []
        with generated(self.workload(**SMALL).loader_settings, Cluster(), SILENT, keep=False, warn=warnings.append):
            yield warnings


@pytest.fixture(params=["folder", "bucket"])
def place(request):
    return Place(*map(request.getfixturevalue, ("bucket", "proxy"))) if request.param == "bucket" else Place()


def count(loader):
    with loader:
        return sum(len(batch.ids) for batch in loader)


def refusing(error):
    def refuse(*_, **__):
        raise error

    return refuse


@pytest.mark.parametrize(
    ("inside", "samples"),
    [
        ("", 8),
        ("/train", 8),
        ("/train/img_1_of_4.npy", 2),
        ("*/*/*.npy", 8),
    ],
)
def test_a_dataset_is_kept_for_a_reader_however_that_names_it(place, inside, samples):
    with place.making() as warnings:
        loader = dlio.Loader(place.workload(inside))
    assert count(loader) == samples
    assert ["is kept, despite dataset.keep_files=false" in warning for warning in warnings] == [True]
    assert place.contents() == WHOLE


def test_a_reader_that_has_ended_or_died_keeps_nothing(place):
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        pass
    with place.making() as warnings:
        assert count(dlio.Loader(place.workload())) == 8
        place.put(".dlio-readers/train.0", json.dumps(this_process() | {"pid": dead.pid}).encode())
    assert (warnings, place.contents(), Path("data").exists()) == ([], [], False)


@pytest.mark.parametrize("where", [{"host": "elsewhere"}, {"namespace": "another container's"}])
def test_a_reader_whose_process_cannot_be_seen_is_taken_to_be_alive(place, where):
    with place.making() as warnings:
        place.put(".dlio-readers/train.0", json.dumps(this_process() | {"pid": 2**30} | where).encode())
    assert (len(warnings), place.contents()) == (1, WHOLE)


def test_a_dataset_that_another_run_has_reused_to_keep_is_kept(place):
    with place.making() as warnings:
        dlio.generate(place.workload(**SMALL))
    assert "reused it" in warnings[0]
    assert place.contents() == WHOLE


@pytest.mark.parametrize("lacking", ["locks", "the right to write"])
def test_a_lock_or_a_lease_alone_is_enough(monkeypatch, lacking):
    place = Place()
    with place.making() as warnings:
        if lacking == "locks":
            monkeypatch.setattr("fcntl.flock", refusing(OSError(errno.ENOSYS, "no locks")))
        else:  # A read-only folder would not stop root, so the write is made to fail.
            monkeypatch.setattr("dlio.storage.file_system.backend.FileSystem.put", refusing(DlioError("cannot write.")))
        loader = dlio.Loader(place.workload())
    assert (count(loader), len(warnings), place.contents()) == (8, 1, WHOLE)


def test_a_reader_that_cannot_make_itself_known_is_refused_at_the_start(bucket, proxy):
    place = Place(bucket, proxy)
    with place.making():
        proxy.fail("deny", "PUT", times=1)
        with pytest.raises(DlioError, match="will be removed by the run that made it"):
            dlio.Loader(place.workload())
    assert place.contents() == []


def test_a_reader_writes_nothing_beside_a_dataset_that_is_to_stay(place):
    dlio.generate(place.workload(**SMALL))
    with dlio.Loader(place.workload()):
        assert place.contents() == WHOLE


def test_a_frameworks_dataset_holds_the_files_for_as_long_as_it_lives():
    place = Place()
    with place.making() as warnings:
        assert len(dlio.torch_dataset(place.workload())) == 8
        gc.collect()
    assert (warnings, place.contents()) == ([], [])
    with place.making():
        dataset = dlio.torch_dataset(place.workload())
    assert len(list(dataset)) == 8
    del dataset


def before_training(monkeypatch, act):
    run = Loop.run

    def acting_first(*arguments):
        act()
        return run(*arguments)

    monkeypatch.setattr(Loop, "run", acting_first)


def test_a_run_holds_its_dataset(place, monkeypatch):
    with ExitStack() as maker:
        warnings = maker.enter_context(place.making())
        before_training(monkeypatch, maker.close)
        assert dlio.run(place.workload()).to_dict()["train"]["samples"] == 8
    assert (len(warnings), place.contents()) == (1, WHOLE)


def test_the_makers_result_says_that_the_dataset_was_kept(monkeypatch):
    loaders = []
    before_training(monkeypatch, lambda: loaders.append(dlio.Loader(support.workload())))
    result = support.run(dataset=SMALL | {"keep_files": False}, workflow={"generate_data": True})
    assert (result["status"], count(loaders[0])) == ("ok", 8)
    assert str(result["warnings"]).count("is kept, despite") == 1


def test_ranks_do_not_keep_a_dataset_from_themselves(bucket):
    words = [f"dataset.{key}={value}" for key, value in (SMALL | {"keep_files": False}).items()]
    words += ["workflow.generate_data=true", f"dataset.data_folder={bucket.url}/data", *bucket.words()]
    assert support.answer("run", *words, ranks=2)["train"]["samples"] == 8
    assert bucket.sizes() == {}


def test_a_search_holds_its_dataset(monkeypatch):
    place = Place()
    with ExitStack() as maker:
        warnings = maker.enter_context(place.making())

        def stop(*_):
            maker.close()
            raise DlioError("enough")

        monkeypatch.setattr("dlio.study.capacity.driver.search", stop)
        assert cli.main(["capacity", "train.computation_time=0.01"]) == 1
    assert (len(warnings), place.contents()) == (1, WHOLE)
