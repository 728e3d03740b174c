import os
from pathlib import Path

import numpy as np
import pandas
import pytest

import dlio
from dlio.planner import Hosts, plan
from tests.support import COMPRESSIONS, FORMATS, assert_samples, generate, load, run


@pytest.fixture(params=["manifest", "listing"])
def found_by(request):
    def make(*arguments, **keys):
        paths = generate(*arguments, **keys)
        if request.param == "listing":
            Path("data/dlio-manifest.json").unlink()
        return paths

    return make


@pytest.mark.parametrize("name", FORMATS)
def test_format_counts_and_sizes_are_found(found_by, name):
    found_by(name, 3, 4, 900)
    keys = run()["workload"]
    found = [
        keys["dataset"][key] for key in ("format", "num_files_train", "num_samples_per_file", "record_length_bytes")
    ]
    assert found == [name, 3, 4, 900]
    stream = name in ("tfrecord", "csv")
    assert (keys["reader"]["access"], keys["reader"]["file_access"]) == (("indexed", "shared"), ("stream", "multi"))[
        stream
    ]
    assert dlio.run(dlio.load_workload(None, keys)).to_dict()["train"]["samples"] == 12


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_files_train": 4}, "is 4, but .*data holds 3 files"),
        ({"num_samples_per_file": 5}, "is 5, but .* holds 4 samples"),
        ({"format": "npz"}, "holds tfrecord files"),
    ],
)
def test_what_is_stated_must_be_there(found_by, keys, message):
    found_by("tfrecord", 3, 4)
    with pytest.raises(dlio.DlioError, match=message):
        load(dataset=keys)


def test_fewer_files_and_another_size_get_warnings(found_by):
    found_by("npz", 3, 4, 300)
    result = run(dataset={"num_files_train": 2, "record_length_bytes": 999})
    assert result["train"]["samples"] == 8
    assert "Only the first 2 of the 3 files in data are read." in result["warnings"]
    assert "dataset.record_length_bytes is 999, but the files have 300." in result["warnings"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_manifest_spares_the_scan(name):
    generate(name, 40, 50, 1000)
    assert run()["index"]["bytes_read"] < 5000


def test_a_file_a_glob_and_strays():
    paths = generate("npz", 3, 2)
    Path("data/dlio-manifest.json").unlink()
    for stray in ("_SUCCESS", ".DS_Store", "README.md", "._img.npz"):
        Path("data/train", stray).write_text("x")
    assert [len(load(place)) for place in ("data", "data/train", paths[1], "data/*/img_[01]*")] == [6, 6, 2, 4]
    result = run()
    assert result["dataset"]["passed_over"]["files"] == 4
    assert not any("Passed over" in warning for warning in result["warnings"])


@pytest.mark.parametrize(("name", "compression"), COMPRESSIONS)
@pytest.mark.parametrize("pattern", ["shard-{}", "{}.dat", "{}.h5"])
def test_formats_are_known_by_their_content(name, compression, pattern):
    if (name, pattern) == ("csv", "{}.h5"):
        pattern = "{}.txt"
    Path("bare").mkdir()
    paths = generate(name, 3, 4, compression=compression)
    expected = load()
    for number, path in enumerate(paths):
        path.rename(f"bare/{pattern.format(number)}")
    Path("bare/photo.jpg").write_bytes(b"\xff\xd8\xff\xe0\0")
    if name != "csv":
        Path("bare/labels.txt").write_text("cat\ndog\n")
    assert_samples(load("bare"), expected)


def test_a_damaged_shard_with_no_suffix_is_not_passed_over():
    for number, path in enumerate(generate("tfrecord", 3, 4)):
        path.rename(f"part-{number}")
    Path("part-0").write_bytes(b"\0rubbish" * 9)
    with pytest.raises(dlio.DlioError, match="part-0 is truncated or corrupt"):
        load("part-*")


def test_a_data_suffix_outweighs_the_name_of_a_stray():
    for name in ("_a", "license_plates", "readme_vectors"):
        np.save(name, np.ones((2, 3)))
    assert len(load(".")) == 6


def test_the_layout_of_2020():
    for number in range(2):
        np.savez(f"img_{number}_of_2.npz", x=np.ones((8, 8, 5)), y=np.zeros(5))
        pandas.DataFrame(np.ones((5, 64))).to_csv(f"img_{number}_of_2.csv")
    assert [x.shape for x in load(".", dataset={"format": "npz"}).values()] == [(8, 8)] * 10
    assert [x.shape for x in load(".", dataset={"format": "csv"}).values()] == [(65,)] * 10


def test_places_with_nothing_to_read():
    Path("empty").mkdir()
    Path("mixed").mkdir()
    for name in ("a.csv", "a.npz"):
        Path("mixed", name).touch()
    for place, message in {
        "absent": "absent does not exist",
        "a*b": "matches nothing",
        "empty": "no data files",
        "mixed": "csv and npz",
        "mixed/a.csv": "hold no samples",
    }.items():
        with pytest.raises(dlio.DlioError, match=message):
            load(place)


def test_empty_files_and_pipes_are_named():
    Path("a.csv").write_text("1,2\n")
    Path("b.csv").touch()
    assert "No samples are in 1 file, such as ./b.csv." in run(".")["warnings"]
    Path("b.csv").rename("b.csv.gz")
    with pytest.raises(dlio.DlioError, match=r"b\.csv\.gz is truncated"):
        load(".")
    os.mkfifo("c.csv")
    with pytest.raises(dlio.DlioError, match=r"c\.csv is a pipe"):
        load(".")


@pytest.mark.parametrize(
    "keys", [{"name": "npz", "compression": "zip"}, {"name": "hdf5", "compression": "lzf", "chunk_size": 900}]
)
def test_reading_bytes_many_times_gets_a_warning_from_the_run_and_the_plan(keys):
    generate(**keys)
    result = run(reader={"sample_shuffle": "seed"})
    planned = plan(dlio.load_workload(None, result["workload"]), 1, Hosts(1, 64 << 30)).to_json()
    assert all(any("shuffled indexed access" in text for text in one["warnings"]) for one in (result, planned))
