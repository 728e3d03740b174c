"""Layouts that resemble labels, splits or shards, and are none."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dlio
from tests.pipeline.test_decoding_images import picture
from tests.support import load


def put(name, content):
    Path("data", name).parent.mkdir(parents=True, exist_ok=True)
    Path("data", name).write_bytes(content)


def table(name, rows):
    Path("data", name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"value": np.arange(rows)}), f"data/{name}-00000-of-00001.parquet")


@pytest.mark.parametrize(("suffix", "line"), [("csv", b"1.5,2.5,3.5\n"), ("jsonl", b'{"a": 1}\n'), ("txt", b"words\n")])
def test_a_table_is_no_label_of_its_plot(suffix, line):
    for run in range(2):
        put(f"run{run}.{suffix}", line * 5000)
        put(f"run{run}.png", picture(run, "PNG"))
    assert len(load(reader={"batch_size": 1000})) == 10_000


def test_a_large_shard_of_an_unknown_name_is_asked_about():
    table("train", 10)
    table("pretrain", 500)
    with pytest.raises(dlio.DlioError, match=r"dataset\.split"):
        load()
    assert [len(load(dataset={"split": split})) for split in ("train", "pretrain", "all")] == [10, 500, 510]


def test_a_folder_with_splits_of_its_own_gives_its_training_split():
    for name, rows in {"sst2/train": 5, "sst2/test": 3, "cola/train": 7}.items():
        table(name, rows)
    assert len(load(dataset={"split": "sst2"})) == 5


@pytest.mark.parametrize(("folders", "read"), [(("bullet_train", "test_tube"), 2), (("seg_train", "seg_test"), 1)])
def test_classes_with_the_words_of_splits(folders, read):
    for folder in folders:
        put(f"{folder}/0.jpg", picture(0))
    assert len(load()) == read


def test_a_log_of_numbers_and_many_hashes_is_a_table():
    put("day_0", (b"\t".join([b"1", b"", *[b"25"] * 9, b"", b"", b"", *[b"68fd1e6z"] * 26]) + b"\n") * 50)
    assert {sample.dtype for sample in load().values()} == {np.dtype(np.float64)}


@pytest.mark.parametrize("shapes", [[(80, 300 + 50 * n) for n in range(4)], [(24, 24, 12)] * 3, [(512, 3)] * 6])
def test_spectrograms_bands_and_point_clouds_are_not_cut_into_rows(shapes):
    Path("data").mkdir()
    for number, shape in enumerate(shapes):
        np.save(f"data/{number}.npy", np.zeros(shape, np.float32))
    with pytest.raises(dlio.DlioError, match=r"dataset\.sample_axis"):
        load()
