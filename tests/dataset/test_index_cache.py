import os
import time
from pathlib import Path

import pytest

import dlio
from dlio.planner import Hosts, plan
from tests.support import FORMATS, answer, assert_samples, generate, load, run, tree, workload


def cached():
    return list(Path(os.environ["XDG_CACHE_HOME"]).rglob("*.index"))


def settle():
    """A file that has only just changed is not cached."""
    time.sleep(0.03)


def foreign(name, **keys):
    paths = generate(name, 4, 5, **keys)
    Path("data/dlio-manifest.json").unlink()
    settle()
    return paths


@pytest.mark.parametrize("name", FORMATS)
def test_a_second_run_reads_no_index_and_the_dataset_is_untouched(name):
    foreign(name, record_length_bytes_stdev=50)
    before = tree("data")
    expected = load(dataset={"index_cache": False})
    plan(workload(), 1, Hosts(1, 2**34))
    assert not cached()
    assert [run()["index"]["bytes_read"] > 0 for _ in range(2)] == [True, False]
    assert_samples(load(), expected)
    assert tree("data") == before


def test_only_a_file_that_changed_is_indexed_again_even_with_its_size_and_time_restored():
    for name in "ab":
        Path(f"{name}.csv").write_text("1,2\n3,4\n")
    settle()
    whole = run("*.csv")["index"]["bytes_read"]
    status = os.stat("b.csv")
    Path("b.csv").write_text("1,23456\n")
    os.utime("b.csv", ns=(status.st_atime_ns, status.st_mtime_ns))
    result = run("*.csv")
    assert result["train"]["samples"] == 3
    assert 0 < result["index"]["bytes_read"] < whole


def test_keys_that_change_the_samples_have_their_own_index():
    foreign("npz")
    assert [load(dataset={"key": key})[0].size for key in ("x", "y", "x")] == [300, 1, 300]


def test_a_damaged_cache_is_made_again_and_one_that_others_may_write_is_not_loaded():
    foreign("tfrecord")
    run()
    (path,) = cached()
    path.write_bytes(path.read_bytes()[:-9])
    assert run()["index"]["bytes_read"] > 0
    path.chmod(0o666)
    assert [run()["index"]["bytes_read"] > 0 for _ in range(2)] == [True, False]


def test_a_cache_that_cannot_be_written_gets_a_warning(monkeypatch):
    (path, *_) = foreign("csv")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("file").absolute()))
    Path("file").touch()
    assert any("not cached" in warning for warning in run(path)["warnings"])
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("data/.cache").absolute()))
    dlio.Loader(workload()).close()
    assert not Path("data/.cache").exists()


def test_ranks_share_the_cache():
    foreign("hdf5")
    results = [answer("run", ranks=2) for _ in range(2)]
    assert [(one["train"]["samples"], one["index"]["bytes_read"] > 0) for one in results] == [(20, True), (20, False)]
