import shutil

import numpy as np
import pytest

import dlio
from tests.support import FORMATS, answer, command, generate, load, run, this_process, tree, workload

SYNTHETIC = {"data_loader": "synthetic"}
COUNTS = {"num_files_train": 3, "num_samples_per_file": 7}


def test_nothing_is_read_and_no_dataset_is_needed():
    result = run(dataset=COUNTS, reader=SYNTHETIC | {"batch_size": 4}, train={"epochs": 2})
    assert [result["train"][name] for name in ("samples", "steps", "sample_bytes")] == [42, 12, 42 * 65536]
    assert [result["io"][name] for name in ("bytes_read", "opens", "cached_percent")] == [0, 0, None]
    assert set(tree()) == {"output/result.json", "output/summary.json"}


def test_batches_have_the_stated_shape_and_cannot_be_changed():
    dataset = COUNTS | {"record_dims": [2, 5], "record_element_type": "float32"}
    with dlio.Loader(
        workload(dataset=dataset, reader=SYNTHETIC | {"batch_size": 4, "sample_shuffle": "seed"})
    ) as loader:
        batches = list(loader)
    assert sorted(np.concatenate([batch.ids for batch in batches])) == list(range(21))
    assert [batch.array().shape for batch in batches] == [(4, 2, 5)] * 5 + [(1, 2, 5)]
    assert not batches[0].array().flags.writeable


@pytest.mark.parametrize("name", FORMATS)
def test_counts_and_shapes_that_are_not_stated_come_from_the_files(name):
    generate(name, 3, 5, 900)
    shutil.copytree("data/train", "bare")
    real = load()
    synthetic = load("bare", reader=SYNTHETIC)
    assert [(x.shape, x.dtype) for x in synthetic.values()] == [(x.shape, x.dtype) for x in real.values()]


def test_keys_of_reading_are_named_as_idle_and_ranks_share_the_samples(running_ranks):
    keys = ["reader.data_loader=synthetic", "reader.odirect=true", "storage.engine=mpiio", "reader.verify=content"]
    for name in ("run", "plan"):
        result = answer(name, *keys, "reader.file_access=collective", ranks=3, via=running_ranks)
        assert (result["train"]["samples"], result["train"]["steps"], result["io"]["bytes_read"]) == (8, 3, 0)
        idle = "reader.odirect, reader.verify, storage.engine, reader.file_access"
        assert result["warnings"][0] == f"Nothing is read, so these have no effect: {idle}."


def test_the_summary_names_no_files():
    keys = [f"dataset.{key}={value}" for key, value in COUNTS.items()]
    text = command("run", "reader.data_loader=synthetic", *keys, via=this_process).stdout
    assert "synthetic, 21 samples" in text
    assert "tfrecord" not in text
