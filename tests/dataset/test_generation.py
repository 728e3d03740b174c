import errno
import fcntl
import json
import logging
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import dlio
from dlio.cluster import Cluster
from dlio.dataset import manifest
from dlio.dataset.generation import generated
from dlio.dataset.generation_folder import GenerationFolder
from dlio.meters.progress import SILENT
from dlio.storage.file_system.backend import FileSystem
from tests.support import (
    BIN,
    COMPRESSIONS,
    FORMATS,
    answer,
    command,
    data_files,
    error_of,
    generate,
    launcher,
    load,
    run,
    tree,
    workload,
)

MANIFEST = Path("data/dlio-manifest.json")
MARKER = Path("data/dlio-in-progress.json")


def test_files_are_named_as_dlio_names_them():
    assert [str(path) for path in generate("hdf5", 10, folder="a")][::9] == [
        "a/train/img_00_of_10.hdf5",
        "a/train/img_09_of_10.hdf5",
    ]
    paths = generate("csv", 3, folder="b", file_prefix="part", num_subfolders_train=2, compression="gzip")
    assert [str(path) for path in paths] == [f"b/train/{i % 2}/part_{i}_of_3.csv.gz" for i in range(3)]


def one_large_file(name, compression):
    """Return the keys of a file that is large enough to be written in parts, or compressed by several threads."""
    keys = {"format": name, "compression": compression, "compression_level": 0, "num_files_train": 1}
    keys |= {"num_samples_per_file": 61 if compression == "none" else 9, "record_length_bytes": 300_007}
    return keys | {"record_length_bytes_stdev": 9000}


_GENERATE_EACH = """
import json, sys
import dlio
for keys in json.loads(sys.argv[1]):
    dlio.generate(dlio.load_workload(None, keys))
"""


@pytest.fixture(scope="module")
def by_three_ranks(tmp_path_factory):
    """A folder of datasets. One launch makes them all, because starting MPI takes longer than writing one."""
    folder = tmp_path_factory.mktemp("three-ranks")
    datasets = {"-".join(case): one_large_file(*case) for case in COMPRESSIONS} | {"many": {"num_files_train": 7}}
    workloads = [
        {"dataset": keys | {"data_folder": name}, "reader": {"read_threads": 3}} for name, keys in datasets.items()
    ]
    line = [*launcher(3), sys.executable, "-c", _GENERATE_EACH, json.dumps(workloads)]
    subprocess.run(line, cwd=folder, check=True, timeout=120)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize(("name", "compression"), COMPRESSIONS)
def test_any_number_of_ranks_and_threads_gives_the_same_bytes(by_three_ranks, name, compression):
    keys = one_large_file(name, compression)
    three = by_three_ranks / f"{name}-{compression}"
    dlio.generate(workload("one", dataset=keys))
    assert tree("one") == tree(three)
    assert len(load(three)) == keys["num_samples_per_file"]


def test_many_files_are_shared_out_over_ranks(by_three_ranks):
    command("generate", "dataset.num_files_train=7", "dataset.data_folder=one")
    assert tree("one") == tree(by_three_ranks / "many")


@pytest.mark.parametrize("name", FORMATS)
def test_memory_does_not_grow_with_a_sample(name):
    keys = f"dataset.format={name} dataset.num_files_train=1 dataset.record_length_bytes=160MiB".split()
    result = answer("run", *keys, "workflow.generate_data=true", "workflow.train=false")
    shutil.rmtree("data")
    assert result["per_rank"][0]["peak_rss_bytes"] < 150 << 20


def test_a_matching_dataset_is_reused(caplog):
    paths = generate()
    times = [path.stat().st_mtime_ns for path in paths]
    with caplog.at_level(logging.INFO, "dlio"):
        generate()
    assert "Reusing" in caplog.text
    assert [path.stat().st_mtime_ns for path in paths] == times
    assert not MARKER.exists()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"size": 301}, "dataset.record_length_bytes is 300 there and 301 here"),
        ({"files": 3}, "dataset.num_files_train is 2 there and 3 here"),
        ({"name": "npz"}, "dataset.format is tfrecord there and npz here"),
        ({"compression": "gzip"}, "dataset.compression is none there and gzip here"),
    ],
)
def test_a_different_dataset_is_refused_and_untouched(change, named):
    generate()
    before = tree()
    with pytest.raises(dlio.DlioError, match=named):
        generate(**change)
    assert tree() == before


@pytest.mark.parametrize(
    "path", ["data/train/img_0_of_2.tfrecord", "data/train/a/notes.txt", "data/mine.npz", "data/a/b.h5"]
)
def test_other_peoples_files_are_refused_and_untouched(path):
    Path(path).parent.mkdir(parents=True)
    Path(path).write_text("precious")
    with pytest.raises(dlio.DlioError, match=f"{path} is in the way"):
        generate()
    assert tree() == {path: b"precious"}


def test_a_dataset_that_lost_a_file_is_not_reused_or_read():
    generate()[1].unlink()
    for attempt in (generate, load):
        with pytest.raises(dlio.DlioError, match=r"img_1_of_2\.tfrecord: No such file"):
            attempt()


def test_a_manifest_that_outlived_its_files_is_replaced_and_a_dataset_below_is_no_obstacle():
    generate(folder="data/other")
    generate("npz")
    shutil.rmtree("data/train")
    assert len(generate("csv")) == 2


def start_slow_generation(*keys):
    sizes = "dataset.format=csv dataset.compression=xz dataset.num_files_train=999 dataset.record_length_bytes=1MiB"
    process = subprocess.Popen([BIN / "dlio", "run", "workflow.generate_data=true", *sizes.split(), *keys])
    while len(data_files()) < 2:
        assert process.poll() is None
        time.sleep(0.01)
    return process


def test_a_killed_generation_is_never_read_and_is_redone():
    with start_slow_generation() as process:
        with pytest.raises(dlio.DlioError, match="another run is generating"):
            generate()
        process.kill()
    assert MARKER.exists()
    assert not MANIFEST.exists()
    for place in ("data", "data/train", "data/train/*"):
        with pytest.raises(dlio.DlioError, match="incomplete"):
            load(place)
    Path("data/train/mine.txt").write_text("precious")
    before = tree()
    with pytest.raises(dlio.DlioError, match=r"mine\.txt is in the way"):
        generate()
    assert tree() == before
    Path("data/train/mine.txt").unlink()
    generate()
    generate(folder="fresh")
    assert tree("data") == tree("fresh")


def test_an_interrupted_generation_that_is_not_to_be_kept_is_removed():
    with start_slow_generation("dataset.keep_files=false") as process:
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 130
    assert not Path("data").exists()


def test_a_file_system_without_locks_still_works(monkeypatch):
    def unsupported(*_):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert len(generate()) == 2


def test_space_is_checked_before_anything_is_made():
    with pytest.raises(dlio.DlioError, match=r"not enough space in data: the dataset needs 1\.0 PiB"):
        generate("npz", 1024, 1024, "1GiB")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("name", "compression"), [(name, "none") for name in FORMATS] + [("hdf5", "gzip")])
def test_a_write_that_fails_leaves_no_manifest(name, compression):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    keys = (f"dataset.format={name}", f"dataset.compression={compression}", "dataset.num_samples_per_file=4")
    assert "cannot write data/train/img_" in error_of("generate", *keys, status=1, preexec_fn=limit)
    assert MARKER.exists()
    assert not MANIFEST.exists()


def test_only_what_this_run_generated_is_removed():
    keys = {"workflow": {"generate_data": True}, "dataset": {"keep_files": False}}
    assert run("new/data", **keys)["train"]["samples"] == 8
    assert not Path("new").exists()

    Path("data").mkdir()
    Path("data/notes.txt").write_text("precious")
    run(**keys)
    assert list(Path("data").iterdir()) == [Path("data/notes.txt")]

    run(workflow={"generate_data": True})
    before = tree("data")
    for result in (run(**keys), run(dataset={"keep_files": False})):
        assert any("is kept" in warning for warning in result["warnings"])
    assert tree("data") == before


@pytest.mark.parametrize("stdev", [0, 50])
def test_the_manifest_has_the_size_of_every_file(monkeypatch, stdev):
    monkeypatch.setattr(manifest, "FILES_AT_ONCE", 2)
    sizes = [path.stat().st_size for path in generate("npz", 5, record_length_bytes_stdev=stdev)]
    assert json.loads(MANIFEST.read_text())["file_bytes"] == (sizes if stdev else sizes[0])
    assert len(load()) == 25


def test_a_version_1_manifest_opens():
    generate("npz", 1, 2, 10)
    MANIFEST.write_text(
        '{"version": 1, "recipe": {"format": "npz", "num_files_train": 1, "num_samples_per_file": 2, '
        '"num_subfolders_train": 0, "file_prefix": "img", "record_length_bytes": 10, "record_length_bytes_stdev": 0, '
        '"record_dims": [], "record_element_type": "uint8", "compression": "none", "compression_level": 4, '
        '"enable_chunking": false, "chunk_size": 0, "chunk_dims": [], "seed": 123}, "file_bytes": 658}'
    )
    assert len(load()) == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"version": 1', '"version": 2', "Upgrade"), ("}", "", "damaged"), ('"img"', '"../../x"', "damaged")],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(old, new, message):
    generate()
    MANIFEST.write_text(MANIFEST.read_text().replace(old, new))
    with pytest.raises(dlio.DlioError, match=message):
        load()


@pytest.mark.parametrize("name", FORMATS)
def test_small_files_that_are_written_together_have_the_same_bytes(name, monkeypatch):
    keys = {"record_length_bytes_stdev": 100, "num_subfolders_train": 3}
    generate(name, 70, 2, folder="apart", **keys)
    monkeypatch.setattr("dlio.dataset.writing._SMALL_FILES_AT_ONCE", 1)
    monkeypatch.setattr("dlio.dataset.writing.DatasetWriter._write_whole", None)
    generate(name, 70, 2, folder="together", **keys)
    assert tree("together") == tree("apart")


def test_reusing_a_dataset_leaves_it_to_the_catalog_to_look_at_its_files(monkeypatch):
    """A network client may fetch a small file whole for a stat, and the first epoch would then find it cached."""
    paths = generate()
    asked = []
    size = FileSystem.size
    monkeypatch.setattr(FileSystem, "size", lambda backend, path: asked.append(Path(path)) or size(backend, path))
    generate()
    assert not set(asked) & set(paths)


def test_a_link_that_leads_nowhere_is_refused_before_anything_is_written():
    Path("data").mkdir()
    Path("data/train").symlink_to("unmounted")
    with pytest.raises(dlio.DlioError, match="data/train is not a folder"):
        generate()
    assert os.listdir("data") == ["train"]


def test_a_generated_evaluation_set_further_down_is_no_obstacle():
    generate(folder="data/other", num_files_eval=1)
    shutil.rmtree("data/other/train")
    assert list(Path("data/other/valid").iterdir())
    assert len(generate()) == 2


def test_a_disk_with_no_room_for_the_marker_is_left_as_it_was(monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(dlio.DlioError, match="No space left"):
        generate(folder="new/data")
    assert not Path("new").exists()


@pytest.mark.parametrize("stale_manifest", [False, True])
def test_a_dataset_that_another_run_finishes_meanwhile_is_reused_and_not_removed(monkeypatch, stale_manifest):
    if stale_manifest:
        generate()
        shutil.rmtree("data/train")
    mark = GenerationFolder._mark
    made = {}

    def mark_after_another_run(folder):
        monkeypatch.setattr(GenerationFolder, "_mark", mark)
        generate()
        made.update(tree("data"))
        mark(folder)

    monkeypatch.setattr(GenerationFolder, "_mark", mark_after_another_run)
    keys = {"format": "tfrecord", "num_files_train": 2, "num_samples_per_file": 5, "record_length_bytes": 300}
    assert run(workflow={"generate_data": True}, dataset=keys | {"keep_files": False})["train"]["samples"] == 10
    assert tree("data") == made


@pytest.mark.parametrize(
    "shape",
    [("npy", 4, 1, 1 << 20), ("npy", 300, 1, 10_000), ("tfrecord", 1, 12, 1 << 20)],
    ids=["large", "small", "split"],
)
def test_generation_stays_below_the_bandwidth_limit_and_writes_the_same_bytes(shape):
    size = sum(path.stat().st_size for path in generate(*shape, folder="free"))
    keys = dict(zip(("format", "num_files_train", "num_samples_per_file", "record_length_bytes"), shape, strict=True))
    limit = 3 * size
    limited = workload("limited", dataset=keys, storage={"write_bandwidth_limit": limit})
    with generated(limited.loader_settings, Cluster(), SILENT, keep=True) as made:
        assert made.bytes / made.seconds <= limit
    assert tree("limited") == tree("free")
