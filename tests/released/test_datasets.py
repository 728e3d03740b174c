"""Datasets that the release generated are reused, and their recipes still give the same bytes."""

import hashlib
import json
from importlib.metadata import version

import numpy as np
import pytest

import dlio
from tests.released.stored import DATA, copy, document, state
from tests.support import flip, load, tree

DATASETS = document("datasets.json")
PYARROW = "27.0.0"
each_dataset = pytest.mark.parametrize("name", DATASETS)


def run(keys):
    return dlio.run(dlio.load_workload(None, keys)).to_dict()


@each_dataset
def test_it_is_reused_and_verified(name):
    folder = copy(f"datasets/{name}")
    before = state(folder)
    keys = DATASETS[name]["keys"]
    evaluated = "dataset.num_files_eval" in keys
    asked = {"workflow.generate_data": True, "workflow.evaluation": evaluated, "reader.verify": "content"}

    # Only the run that generated a dataset may remove it.
    result = run(keys | asked | {"dataset.keep_files": False})

    assert result["status"] == "ok"
    assert result["generate"]["reused"]
    assert result["train"]["samples"] == len(DATASETS[name]["shapes"])
    if evaluated:
        samples = keys["dataset.num_files_eval"] * keys["dataset.num_samples_per_file"]
        assert result["generate"]["valid"]["reused"]
        assert result["evaluation"]["samples"] == samples
    assert state(folder) == before


@each_dataset
def test_its_folder_alone_gives_the_same_samples(name):
    folder = copy(f"datasets/{name}")
    # The test above takes each format's default access, so this takes the other.
    access = "indexed" if name.startswith(("tfrecord", "csv")) else "stream"

    loaded = load(str(folder), reader={"access": access, "verify": "content"})

    samples = [np.asarray(loaded[number]) for number in range(len(loaded))]
    assert [list(sample.shape) for sample in samples] == DATASETS[name]["shapes"]
    assert {str(sample.dtype) for sample in samples} == {DATASETS[name]["dtype"]}
    assert hashlib.sha256(b"".join(sample.tobytes() for sample in samples)).hexdigest() == DATASETS[name]["sha256"]


@each_dataset
def test_its_recipe_gives_the_same_bytes(name):
    if name.startswith("parquet") and version("pyarrow") != PYARROW:
        pytest.skip("a Parquet file names the release of pyarrow that wrote it")

    dlio.generate(dlio.load_workload(None, DATASETS[name]["keys"]))

    today = tree(f"datasets/{name}")
    released = tree(DATA / "datasets" / name)
    assert today.keys() == released.keys()
    for path, content in released.items():
        if not path.startswith("dlio-manifest"):
            assert today[path] == content, path
            continue
        # A manifest may gain fields.
        old = json.loads(content)
        new = json.loads(today[path])
        assert new["file_bytes"] == old["file_bytes"]
        assert {key: new["recipe"][key] for key in old["recipe"]} == old["recipe"]


def test_a_wrong_byte_is_found():
    folder = copy("datasets/npy")
    damaged = max((folder / "train").iterdir())
    flip(damaged, -1)

    with pytest.raises(dlio.DlioError, match=damaged.name):
        run({"dataset.data_folder": str(folder), "reader.verify": "content"})


def test_another_recipe_does_not_replace_it():
    folder = copy("datasets/npy")
    before = state(folder)

    with pytest.raises(dlio.DlioError, match="seed"):
        dlio.generate(dlio.load_workload(None, DATASETS["npy"]["keys"] | {"train.seed": 999}))

    assert state(folder) == before
