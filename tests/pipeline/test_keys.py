"""Several keys a sample, with each format's own library as the writer."""

import io
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import dlio
from tests.support import answer, load, run, workload

COUNT = 24
RANDOM = np.random.default_rng(0)
ARRAYS = {
    "image": RANDOM.integers(0, 256, (COUNT, 300), np.uint8),
    "depth": RANDOM.random((COUNT, 70), np.float32),
    "label": RANDOM.integers(0, 1000, (COUNT, 1)),
}


def write_hdf5(path, arrays, **options):
    with h5py.File(f"{path}.h5", "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options)


def write_parquet(path, arrays):
    columns = {name: pa.FixedSizeListArray.from_arrays(a.reshape(-1), a.shape[1]) for name, a in arrays.items()}
    pq.write_table(pa.table(columns), f"{path}.parquet", row_group_size=5)


def write_tar(path, arrays, mode="w", suffix="tar"):
    with tarfile.open(f"{path}.{suffix}", mode) as archive:
        for row, values in enumerate(zip(*arrays.values(), strict=True)):
            for name, value in zip(arrays, values, strict=True):
                member = tarfile.TarInfo(f"{row:03}.{name}")
                member.size = len(bytes(value))
                archive.addfile(member, io.BytesIO(bytes(value)))


def write_tfrecord(path, arrays):
    import tensorflow as tf

    with tf.io.TFRecordWriter(f"{path}.tfrecord") as writer:
        for image, depth, label in zip(*arrays.values(), strict=True):
            features = {
                "image": tf.train.Feature(bytes_list={"value": [image.tobytes()]}),
                "depth": tf.train.Feature(float_list={"value": depth}),
                "label": tf.train.Feature(int64_list={"value": label}),
            }
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())


WRITERS = {
    "hdf5": write_hdf5,
    "hdf5-gzip": lambda path, arrays: write_hdf5(path, arrays, compression="gzip"),
    "npz": lambda path, arrays: np.savez(path, **arrays),
    "npz-zip": lambda path, arrays: np.savez_compressed(path, **arrays),
    "parquet": write_parquet,
    "tar": write_tar,
    "tar-gzip": lambda path, arrays: write_tar(path, arrays, "w:gz", "tar.gz"),
    "tfrecord": write_tfrecord,
}
READERS = [
    {"access": "stream", "batch_size": 5, "sample_shuffle": "seed", "shuffle_size": 7},
    {"access": "indexed", "batch_size": 4, "sample_shuffle": "seed", "computation_threads": 1},
]


def write(kind, files=3):
    Path("data").mkdir()
    for file, rows in enumerate(np.split(np.arange(COUNT), files)):
        WRITERS[kind](f"data/part-{file:02}", {name: array[rows] for name, array in ARRAYS.items()})


def assert_keys(keys, **sections):
    seen = []
    with dlio.Loader(workload(dataset={"key": keys}, **sections)) as loader:
        for batch in list(loader):
            seen += batch.ids.tolist()
            assert batch.array().tobytes() == ARRAYS[keys[0]][batch.ids].tobytes()
            for name in keys:
                assert batch.field(name).ids.tolist() == batch.ids.tolist()
                assert batch.field(name).array().tobytes() == ARRAYS[name][batch.ids].tobytes()
    assert sorted(seen) == list(range(COUNT))


@pytest.mark.parametrize("files", [3, COUNT])
@pytest.mark.parametrize("kind", WRITERS)
def test_every_key_comes_with_its_sample(kind, files):
    write(kind, files)
    for reader in READERS:
        assert_keys(["image", "depth", "label"], reader=reader)
        assert_keys(["label", "image"], reader=reader)


@pytest.mark.parametrize("kind", ["hdf5", "tar"])
def test_on_every_engine(kind, engine):
    write(kind)
    assert_keys(["depth", "image"], storage={"engine": engine})


@pytest.mark.parametrize(("kind", "files"), [("tar", 3), ("tfrecord", 3), ("npz", COUNT)])
def test_keys_that_lie_together_are_read_once(kind, files):
    write(kind, files)
    one = run(dataset={"key": "image"})
    several = run(dataset={"key": list(ARRAYS)}, train={"epochs": 1})
    assert several["io"]["bytes_read"] == one["io"]["bytes_read"]
    assert several["train"]["sample_bytes"] == sum(array.nbytes for array in ARRAYS.values())


def test_arrays_that_lie_apart_are_each_read_once_on_any_number_of_ranks():
    write("hdf5")
    result = answer("run", "dataset.key=[image, depth]", "reader.read_type=memory", "train.epochs=2", ranks=2)
    assert result["io"]["bytes_read"] == ARRAYS["image"].nbytes + ARRAYS["depth"].nbytes
    assert result["io"]["read_amplification"] == pytest.approx(1)
    assert result["train"]["sample_bytes"] == 2 * result["io"]["bytes_read"]
    assert result["dataset"]["passed_over"]["bytes"] == ARRAYS["label"].nbytes


def test_keys_of_unequal_lengths_and_absent_keys_are_refused():
    Path("data").mkdir()
    write_hdf5("data/one", {"image": ARRAYS["image"], "depth": ARRAYS["depth"][:5]})
    with pytest.raises(dlio.DlioError, match="24 samples of image and 5 of depth"):
        load(dataset={"key": ["image", "depth"]})
    with pytest.raises(dlio.DlioError, match="nothing named deep"):
        load(dataset={"key": ["image", "deep"]})
    with dlio.Loader(workload(dataset={"key": "image"})) as loader, pytest.raises(dlio.DlioError, match="no key depth"):
        next(loader).field("depth")


def test_the_adapters_give_dictionaries():
    import torch

    write("hdf5")
    keys = workload(dataset={"key": list(ARRAYS)}, reader={"batch_size": COUNT})
    (collated,) = torch.utils.data.DataLoader(dlio.torch_dataset(keys), batch_size=COUNT)
    (stacked,) = dlio.tf_dataset(keys, batched=True)
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(collated[name].numpy(), array, strict=True)
        np.testing.assert_array_equal(stacked[name].numpy(), array, strict=True)


def test_a_folder_of_classes_offers_the_label():
    classes = ["cat", "dog10", "dog2"]  # in the order of torchvision's ImageFolder, which is not the natural one
    for number, name in enumerate(classes):
        Path("data", name, "images").mkdir(parents=True)
        for file in range(2):
            Image.new("RGB", (4, 3), (number, 0, 0)).save(f"data/{name}/images/{file}.png")
    with dlio.Loader(workload(dataset={"decode_images": True}, reader={"batch_size": 6})) as loader:
        (batch,) = loader
    assert batch.field("label").array().tolist() == batch.array()[:, 0, 0, 0].tolist() == [0, 0, 2, 2, 1, 1]
    labelled = workload(dataset={"decode_images": True, "key": ["image", "label"]})
    for dataset in (dlio.torch_dataset(labelled), dlio.tf_dataset(labelled)):
        pairs = [(int(item["label"]), int(item["image"][0, 0, 0])) for item in dataset]
        assert sorted(pairs) == [(0, 0), (0, 0), (1, 1), (1, 1), (2, 2), (2, 2)]
    with pytest.raises(dlio.DlioError, match="folder for each class"):
        load("data/cat", dataset={"key": ["image", "label"]})


@pytest.mark.parametrize("keys", [{"split": "all"}, {"split": "val"}, {"num_files_train": 2}])
def test_a_label_does_not_depend_on_which_files_are_read(keys):
    names = ["1", "10", "2"]
    for split in ("train2017", "val2017"):
        for number, name in list(enumerate(names))[0 if split == "train2017" else 2 :]:
            Path("data", split, name).mkdir(parents=True)
            Image.new("RGB", (2, 2), (number, 0, 0)).save(f"data/{split}/{name}/0.png")
    with dlio.Loader(workload(dataset=keys | {"decode_images": True}, reader={"batch_size": 6})) as loader:
        (batch,) = loader
    assert batch.field("label").array().tolist() == batch.array()[:, 0, 0, 0].tolist()
    assert loader.classes == names
