"""`reader.on_error=skip`."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dlio
from dlio.workload.keys.dataset import FORMATS, IMAGES
from tests.pipeline.test_decoding_images import picture
from tests.support import answer, assert_samples, flip, generate, load, run, workload

SKIP = {"on_error": "skip"}
DAMAGED = [0, 5, 6, 17, 29]


@pytest.fixture
def images():
    Path("data").mkdir()
    for number in range(30):
        image = picture(number % 8)
        Path(f"data/{number}.jpg").write_bytes(image[: 20 * number] if number in DAMAGED else image)
    return [number for number in range(30) if number not in DAMAGED]


@pytest.mark.parametrize("decodes", [False, True])
@pytest.mark.parametrize(
    "reader",
    [
        {"batch_size": 1},
        {"batch_size": 4, "sample_shuffle": "seed", "read_threads": 3},
        {"batch_size": 4, "access": "stream", "sample_shuffle": "seed", "shuffle_size": 6},
        {"batch_size": 7, "preprocess_time": 1e-4},
    ],
)
def test_the_sound_samples_come_in_full_batches(images, reader, decodes, caplog):
    with dlio.Loader(workload(dataset={"decode_images": decodes}, reader=reader | SKIP)) as loader:
        batches = [batch.ids.tolist() for batch in loader]
    assert sorted(number for batch in batches for number in batch) == images
    assert {len(batch) for batch in batches[:-1]} == {reader["batch_size"]}
    assert loader.samples_skipped == len(DAMAGED)
    assert "17.jpg" in caplog.text


@pytest.mark.parametrize(
    ("ranks", "words"),
    [(1, []), (1, ["train.overlap=false"]), (1, ["reader.read_type=memory"]), (2, ["reader.file_access=collective"])],
)
def test_a_run_counts_them_and_lists_the_first(images, ranks, words):
    result = answer("run", "reader.on_error=skip", "reader.batch_size=2", "train.epochs=2", *words, ranks=ranks)
    train = result["train"]
    assert train["samples"] == 2 * len(images)
    assert train["samples_skipped"] == len(DAMAGED) * (1 if "reader.read_type=memory" in words else 2)
    assert sorted(sample["id"] for sample in train["first_skipped"]) == DAMAGED
    assert all(f"{sample['id']}.jpg" in sample["reason"] for sample in train["first_skipped"])
    assert not any("uneven" in text for text in result["warnings"])


def test_the_default_stops(images):
    with pytest.raises(dlio.DlioError, match=r"\d\.jpg is truncated or corrupt"):
        load()


def test_a_real_step_takes_what_is_left(images):
    keys = {"reader": SKIP | {"batch_size": 2}, "train": {"compute": "model"}, "model": {"name": "sensor_net"}}
    keys["train"]["phase"] = "inference"
    assert run(**keys)["train"]["samples"] == len(images)


@pytest.mark.parametrize(
    ("name", "keys", "lost"),
    [("tfrecord", {}, 1), ("hdf5", {"compression": "gzip", "chunk_size": 2000}, 2), ("npz", {"samples": 1}, 1)],
)
def test_only_what_is_damaged_is_lost(name, keys, lost, engine):
    paths = generate(name, **{"files": 4, "samples": 10, "size": 1000} | keys)
    whole = load()
    flip(paths[1], paths[1].read_bytes().index(whole[len(whole) // 4][100:120].tobytes()))
    left = load(reader=SKIP | {"batch_size": 8}, storage={"engine": engine})
    assert len(whole) - len(left) == lost
    assert_samples(dict(enumerate(left.values())), [whole[number] for number in left])


def test_a_file_that_cannot_be_indexed_is_skipped_whole_and_not_remembered():
    Path("data").mkdir()
    for number in range(5):
        np.save(f"data/{number}.npy", np.full((4, 6), number))
    os.truncate("data/3.npy", 150)
    os.utime("data/3.npy", (1, 1))
    keys = {"dataset": {"sample_axis": "file"}, "train": {"epochs": 2}}
    result = run(reader=SKIP, **keys)
    assert (result["train"]["samples"], result["train"]["samples_skipped"]) == (8, 2)
    assert result["dataset"]["passed_over"] == {"files": 1, "bytes": 150}
    assert "3.npy" in result["train"]["first_skipped"][0]["reason"]
    with pytest.raises(dlio.DlioError, match=r"3\.npy is truncated"):
        run(**keys)


@pytest.mark.parametrize("access", ["stream", "indexed"])
def test_a_damaged_row_group_loses_only_its_rows(access):
    values = np.arange(40) + 0x1122334400
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    pq.write_table(pa.table({"value": values}), "table.parquet", row_group_size=10, **options)
    flip(Path("table.parquet"), Path("table.parquet").read_bytes().index(values[15].tobytes()))
    left = load("table.parquet", reader=SKIP | {"access": access, "batch_size": 7, "sample_shuffle": "seed"})
    assert {number: sample.item() for number, sample in left.items()} == {
        number: values[number] for number in range(40) if not 10 <= number < 20
    }


def test_two_kinds_of_damage_in_files_of_one_sample():
    Path("data").mkdir()
    for number in range(6):
        np.savez(f"data/{number}.npz", x=np.full((4, 60), number))
    flip(Path("data/2.npz"), 500)
    os.truncate("data/4.npz", 100)
    assert [sample[0, 0] for sample in load(dataset={"sample_axis": "file"}, reader=SKIP).values()] == [0, 1, 3, 5]


def test_a_shortened_stream_fills_its_steps_from_the_shuffle_buffer(images):
    reader = SKIP | {"access": "stream", "sample_shuffle": "seed", "shuffle_size": 8, "batch_size": 1}
    with dlio.Loader(workload(reader=reader, train={"total_training_steps": 4})) as loader:
        first = [next(loader) for _ in range(3)]
        assert len(first) + len(list(loader)) == 4


@pytest.mark.parametrize("name", sorted(set(FORMATS) - {"files", "text", "zarr"}))
def test_a_cut_file_leaves_the_others_whole(name):
    each = 1 if name in IMAGES else 4
    generate(name, files=3, samples=each, size=2000, **({"compression": "gzip"} if name == "csv" else {}))
    Path("data/dlio-manifest.json").unlink()
    keys = {"dataset": {"format": name}}
    whole = [sample.tobytes() for sample in load(reader={"access": "indexed"}, **keys).values()]
    path = max(Path("data/train").glob("img_1_*"), key=lambda path: path.stat().st_size)
    os.truncate(path, path.stat().st_size // 2 + 7)
    with dlio.Loader(workload(reader=SKIP | {"access": "indexed"}, **keys)) as loader:
        left = [sample.tobytes() for batch in loader for sample in batch]
    assert left[:each] + left[-each:] == whole[:each] + whole[-each:]
    assert set(left) < set(whole)
    assert loader.samples_skipped == 1


@pytest.mark.parametrize("cut", [False, True], ids=["flipped", "cut"])
@pytest.mark.parametrize(("name", "compression"), [("mds", "zstd"), ("mds", "gzip"), ("npz", "zip")])
def test_damage_late_in_a_compressed_stream_leaves_the_other_files_whole(name, compression, cut):
    paths = generate(name, files=3, samples=30, size=100_000, compression=compression)
    Path("data/dlio-manifest.json").unlink()
    place = paths[1].stat().st_size - 200_000
    if cut:
        os.truncate(paths[1], place)
    else:
        flip(paths[1], place)
    for path in paths:
        os.utime(path, (1, 1))  # so that the index is cached
    with pytest.raises(dlio.DlioError, match=paths[1].name):
        load()
    result = run(reader=SKIP)
    assert (result["train"]["samples"], result["train"]["samples_skipped"]) == (60, 1)


def test_a_run_in_which_every_sample_is_damaged_fails():
    Path("data").mkdir()
    for number in range(3):
        Path(f"data/{number}.jpg").write_bytes(picture(0)[:100])
    with pytest.raises(dlio.DlioError, match="every sample is damaged"):
        run(reader=SKIP)
