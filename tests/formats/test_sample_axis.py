"""Which array is the data, and whether a file is a shard or one sample."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

from dlio.errors import UsageError
from dlio.formats.choosing import ArraySize, choose_array
from dlio.formats.sample_axis import FileArray, judge
from tests.support import assert_read, assert_samples, load, run

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("bytes_each", "chosen"),
    [
        ({"x": 1, "y": 8}, "x"),
        ({"records": 4, "labels": 8}, "records"),
        ({"features": 4, "labels": 8}, "features"),
        ({"input_ids": 512, "length": 8}, "input_ids"),
        ({"x": 8, "temperature": 4000}, "temperature"),
        ({"pixels": 784, "label": 80, "weight": 4}, "pixels"),
        ({"kspace": 10**6, "reconstruction": 10**4}, "kspace"),
        ({"image": 4096, "depth": 4096}, None),
        ({"image": 3072, "label": 1024}, None),
        ({"x": 4096, "y": 4096}, None),
        ({"position": 16} | dict.fromkeys("abcdefgh", 8), None),
    ],
)
def test_the_array_is_chosen_only_if_little_else_is_left(bytes_each, chosen):
    sizes = {name: ArraySize(100, 100 * each) for name, each in bytes_each.items()}
    if chosen:
        assert choose_array("a", sizes, None) == chosen
    else:
        with pytest.raises(UsageError, match=r"dataset\.key"):
            choose_array("a", sizes, None)


@pytest.mark.parametrize(
    ("name", "shapes", "dtype", "verdict"),
    [
        ("{}.npy", [(1000, 128)] * 19 + [(312, 128)], "f4", "rows"),
        ("{}.npy", [(1000 + number, 16) for number in range(20)], "f4", "rows"),
        ("{}.npy", [(64, 32, 32, 3)] * 20, "u1", "rows"),
        ("{}.npy", [(5000, 28, 28)] * 20, "u1", "rows"),
        ("{}.npy", [(100, 1024, 3)] * 20, "f4", "rows"),
        ("shard_{}.npy", [(512, 768)] * 20, "f4", "rows"),
        ("img_{}_of_20.npy", [(64, 64, 3)] * 20, "u1", "rows"),
        ("{}.npy", [(100, 128)] * 8, "f4", "rows"),
        ("{}.npy", [(500, 768)] * 7 + [(31, 768)], "f2", "rows"),
        ("{}.npy", [(85 + 5 * number, 128) for number in range(8)], "i4", "rows"),
        ("{}.npy", [(100, 128)] * 200, "f4", "asks"),
        ("{}.npy", [(100, 128)] * 8, "u1", "asks"),
        ("{}.npy", [(101, 128)] * 8, "f4", "asks"),
        ("{}.npy", [(192, 256)] * 8, "f4", "asks"),
        ("{}.npy", [(300, 400)] * 8, "f4", "asks"),
        ("{}.npy", [(height, 512) for height in (341, 384, 288, 341, 384, 342, 384, 360)], "f4", "asks"),
        ("{}.npy", [(100 + 37 * number, 128) for number in range(8)], "f4", "asks"),
        ("class_{}/a.npy", [(100, 128)] * 8, "f4", "asks"),
        ("{}.npy", [(480, 640, 3)], "u1", "files"),
        ("{}.npy", [(3, 224, 224)] * 20, "f4", "files"),
        ("class_{}/a.npy", [(224, 224, 3)] * 20, "f4", "files"),
        ("case_0000{}_x.npy", [(1, 190 + number, 392, 392) for number in range(5)], "f4", "files"),
        ("{}.npy", [(2048, 2048, 3)] * 5, "f4", "asks"),
        ("{}.npy", [(4, 64, 64)] * 20, "f2", "asks"),
        ("{}.npy", [(4, 240, 240, 155)] * 20, "f4", "asks"),
        ("{}.npy", [(256, 256)] * 20, "u2", "asks"),
        ("{}.npy", [(128, 128, 128)] * 2, "f4", "asks"),
        ("{}.npy", [(100 + 37 * number, 80) for number in range(20)], "f4", "asks"),
        ("{}.npy", [(768,)] * 20, "f4", "asks"),
        ("class_{}/a.npy", [(80, 3000)] * 4, "f4", "asks"),
    ],
)
def test_shards_are_told_from_samples(name, shapes, dtype, verdict):
    arrays = [FileArray(f"data/{name.format(number)}", shape, np.dtype(dtype)) for number, shape in enumerate(shapes)]
    if verdict == "asks":
        with pytest.raises(UsageError, match=r"dataset\.sample_axis"):
            judge(arrays)
    else:
        assert judge(arrays).whole == (verdict == "files")


def save_hdf5(userblock_size=None, **options):
    def save(stem, array, label):
        with h5py.File(f"{stem}.h5", "w", userblock_size=userblock_size) as file:
            file.create_dataset("x", data=array, **options)
            file["y"] = label

    return save


SAVERS = {
    "npy": lambda stem, array, label: np.save(stem, array),
    "fortran": lambda stem, array, label: np.save(stem, np.asfortranarray(array)),
    "npz": lambda stem, array, label: np.savez(stem, x=array, y=label),
    "deflated": lambda stem, array, label: np.savez_compressed(stem, x=array, y=label),
    "fortran npz": lambda stem, array, label: np.savez(stem, x=np.asfortranarray(array), y=label),
    "safetensors": lambda stem, array, label: save_file({"x": array, "y": label}, f"{stem}.safetensors"),
    "hdf5": save_hdf5(),
    "gzip": save_hdf5(compression="gzip", chunks=(5, 7, 2)),
    "h5py": save_hdf5(userblock_size=512, chunks=True),
}
each_saver = pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)


@each_saver
def test_pictures_are_taken_whole(save):
    pictures = [RANDOM.integers(0, 256, (20 + number, 24, 3), np.uint8) for number in range(3)]
    for number, picture in enumerate(pictures):
        save(str(number), picture, np.array([number]))
    assert_read(".", pictures)
    assert_samples(load(".", dataset={"sample_axis": 0}), np.concatenate(pictures))


@each_saver
def test_volumes_need_the_key(save):
    volumes = RANDOM.random((2, 16, 16, 16))
    for number, volume in enumerate(volumes):
        save(str(number), volume, np.array(number))
    with pytest.raises(UsageError, match=r"dataset\.sample_axis"):
        load(".")
    assert_read(".", volumes, sample_axis="file")


@pytest.mark.parametrize("name", ["npz", "safetensors", "hdf5"])
def test_a_label_for_each_row_makes_a_shard(name):
    shards = RANDOM.random((6, 16, 16, 20))
    Path("data").mkdir()
    for number, shard in enumerate(shards):
        SAVERS[name](f"data/{number}", shard, np.arange(16))
    assert_samples(load(), np.concatenate(shards))


@pytest.mark.parametrize("name", ["npy", "npz", "safetensors", "hdf5"])
def test_small_shards_are_rows_and_the_run_says_so(name):
    shards = [RANDOM.random((52 + number, 64)) for number in range(8)]
    Path("data").mkdir()
    for number, shard in enumerate(shards):
        SAVERS[name](f"data/{number}", shard, np.array(number))
    assert_samples(load(), np.concatenate(shards))
    assert any("dataset.sample_axis=file" in warning for warning in run()["warnings"])
