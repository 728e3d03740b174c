"""HDF5 and NetCDF as people have them: coordinates, series, virtual datasets and links. h5py is the oracle."""

import time
import uuid
from pathlib import Path

import h5py
import numpy as np
import pytest

import dlio
from dlio.errors import UsageError
from tests.support import answer, assert_read, assert_samples, command, generate, load, run, this_process, workload

RANDOM = np.random.default_rng(0)
STORAGE = {
    "contiguous": {},
    "chunked": {"chunks": (2, 3)},
    "gzip": {"chunks": (2, 3), "compression": "gzip", "shuffle": True},
    "fletcher32": {"fletcher32": True},
    "scaleoffset": {"scaleoffset": 2},
    "h5py": {"scaleoffset": 2, "fillvalue": 999},
}
each_storage = pytest.mark.parametrize("options", STORAGE.values(), ids=STORAGE)


def noise(*shape, dtype=np.float32):
    return RANDOM.integers(0, 200, shape).astype(dtype)


def save(path, arrays, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "a") as file:
        for name, array in arrays.items():
            is_plain = np.ndim(array) < 2 or not np.size(array)
            file.create_dataset(name, data=array, **{} if is_plain else options)


def save_virtual(path, shape, mappings, dtype=np.float32):
    """`mappings` are (place in the virtual dataset, file, place in its dataset `data`). Return what h5py reads."""
    layout = h5py.VirtualLayout(shape, dtype)
    for target, name, origin in mappings:
        with h5py.File(Path(path).parent / name) as file:
            source = h5py.VirtualSource(name, "data", file["data"].shape, file["data"].dtype)
        layout[target] = source if origin is None else source[origin]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("frames", layout, fillvalue=7)
    with h5py.File(path) as file:
        return file["frames"][...]


def uses_h5py(place, **dataset):
    return any("h5py reads it" in warning for warning in run(place, dataset=dataset)["warnings"])


def test_netcdf_coordinates_and_their_bounds_are_not_the_data():
    import xarray

    fields = noise(3, 4, 5)
    coordinates = {"time": np.arange(3.0), "x": np.arange(5.0), "lat": (("y", "x"), noise(4, 5, dtype="f8"))}
    data = xarray.Dataset(
        {"t2m": (("time", "y", "x"), fields), "time_bnds": (("time", "nv"), noise(3, 2))}, coordinates
    )
    data.time.attrs["bounds"] = "time_bnds"
    data.to_netcdf("a.nc")
    assert_read("a.nc", fields)
    assert_read("a.nc", np.arange(5.0), key="x")
    data.assign(**{f"u{level}": data.t2m for level in (10, 100, 200, 500)}).to_netcdf("b.nc")
    with pytest.raises(UsageError, match=r"dataset\.key.*u100"):
        load("b.nc")


def test_netcdf_with_unlimited_and_compressed_variables_is_read_natively_by_time():
    import netCDF4

    fields = noise(6, 16, 16, 16)
    for number, field in enumerate(fields):
        with netCDF4.Dataset(f"{number}.nc", "w") as file:
            for name, length in {"t": None, "y": 16, "x": 16}.items():
                file.createDimension(name, length)
            file.createVariable("rain", "f4", ("t", "y", "x"), zlib=True, chunksizes=(3, 16, 5))[:] = field
    assert_read(".", np.concatenate(fields))
    assert not uses_h5py("*.nc")


def test_a_usual_name_does_not_settle_several_large_arrays():
    arrays = {"image": noise(6, 8, 8), "depth": noise(6, 8, 8), "label": np.arange(6)}
    save("a.h5", arrays)
    with pytest.raises(UsageError, match=r"dataset\.key"):
        load("a.h5")
    assert_read("a.h5", arrays["depth"], key="depth")
    assert answer("inspect", "a.h5", via=this_process)["keys"] == sorted(arrays)


def test_encoded_images_of_variable_length_outweigh_their_boxes():
    blobs = [noise(500 + number, dtype="u1") for number in range(5)]
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("jpeg", 5, h5py.vlen_dtype("u1"))[:] = blobs
        file["box"] = noise(5, 4)
    assert_read("a.h5", blobs)


def test_all_of_dlios_parts_are_read_with_no_key():
    generate("hdf5", files=1, samples=3, size=4, num_dset_per_record=4)
    expected = load()
    Path("data/dlio-manifest.json").unlink()
    assert_read("data", expected)


@each_storage
@pytest.mark.parametrize("name", ["scan_{:03}/image", "data/demo_{}/obs/image", "images/{}"])
def test_a_group_or_a_dataset_for_each_sample(name, options):
    images = [noise(2 + number % 5, 3 + number % 2) for number in range(12)]
    for number, image in enumerate(images):
        arrays = {name.format(number % 11): image, f"labels/{number}": np.uint8(1)}
        save(f"{number // 11}.h5", arrays, **options)  # The last file has a single sample.
    assert_read(".", images)
    assert uses_h5py("*.h5") == ("fillvalue" in options)


@each_storage
def test_a_key_names_the_array_in_each_group_and_an_axis_cuts_it(options):
    episodes = [{"obs/camera": noise(3 + number, 6), "actions": noise(3 + number, 4)} for number in range(3)]
    for number, episode in enumerate(episodes):
        save("a.h5", {f"data/demo_{number}/{name}": array for name, array in episode.items()}, **options)
    with pytest.raises(UsageError, match=r"dataset\.key"):
        load("a.h5")
    cameras = [episode["obs/camera"] for episode in episodes]
    for key in ("camera", "obs/camera", "/data/demo_*/obs/camera"):
        assert_samples(load("a.h5", dataset={"key": key}), cameras)
    assert_read("a.h5", np.concatenate(cameras), key="camera", sample_axis=0)
    with pytest.raises(UsageError, match=r"Leave dataset\.sample_axis unset"):
        load("a.h5", dataset={"key": "camera", "sample_axis": "file"})


def test_samples_of_any_rank_of_no_bytes_and_of_strings():
    values = [noise(2, 3), noise(4), np.float32(2), noise(0, 4), noise(2, 1, 2)]
    words = [b"one", b"three", b"x", b"\xff\xd8\x00\x01", b"five"]
    names = sorted(str(uuid.UUID(bytes=RANDOM.bytes(16))) for _ in range(10))
    for number, (value, word) in enumerate(zip(values, words, strict=True)):
        save("a.h5", {f"{number}/value": value, f"{number}/blob": np.void(word), f"{number}/text": f"n{word.hex()}"})
    save("b.h5", {f"{name}/x": np.full(3, number) for number, name in enumerate(names)})
    assert_read("a.h5", values, key="value")
    assert_read("a.h5", [np.frombuffer(word, "u1") for word in words], key="blob")
    assert_read("a.h5", [np.frombuffer(f"n{word.hex()}".encode(), "u1") for word in words], key="text")
    assert sorted(sample.tolist() for sample in load("b.h5").values()) == [[number] * 3 for number in range(10)]


def test_arrays_that_are_different_things_are_not_mixed():
    save("a.h5", {f"demo_{number}/{group}/camera": noise(2, 3) for number in range(4) for group in ("obs", "next")})
    with pytest.raises(UsageError, match=r"dataset\.key.*demo_\*/obs/camera"):
        load("a.h5", dataset={"key": "camera"})
    save("b.h5", {f"camera_{number}": noise(9, 30) for number in range(4)} | {"label": np.arange(9)})
    with pytest.raises(UsageError, match=r"dataset\.key.*camera_3"):
        load("b.h5")


def test_the_groups_of_splits_are_not_samples():
    save("a.h5", {"train/x": noise(6, 3), "test/x": noise(2, 3)})
    for key in (None, "x"):
        with pytest.raises(UsageError, match=r"dataset\.key.*train/x"):
            load("a.h5", dataset={"key": key})


@each_storage
def test_a_virtual_dataset_of_several_sources_is_read_once(options):
    for number in range(3):
        save(f"data/part_{number}.h5", {"data": noise(5, 6)}, **options)
    mappings = [(np.s_[5 * at : 5 * at + 5], f"part_{number}.h5", None) for at, number in enumerate((2, 0, 1))]
    frames = save_virtual("data/master.h5", (15, 6), mappings)
    assert_read("data/master.h5", frames)
    assert_read("data", frames)
    assert_read("data", frames, key="frames")
    assert uses_h5py("data") == ("fillvalue" in options)


VIRTUAL = {
    "slices": (True, (5, 6), [(np.s_[:3], "a.h5", np.s_[1:4]), (np.s_[3:], "b.h5", np.s_[::3])]),
    "in turns": (True, (8, 6), [(np.s_[::2], "a.h5", None), (np.s_[1::2], "b.h5", None)]),
    "stacked": (True, (2, 4, 6), [(0, "a.h5", None), (1, "b.h5", None)]),
    "tiled": (False, (4, 14), [(np.s_[:, :6], "a.h5", None), (np.s_[:, 8:], "b.h5", None)]),
    "cropped": (False, (8, 2), [(np.s_[::2], "a.h5", np.s_[:, 1:3]), (np.s_[1::2], "b.h5", np.s_[:, ::3])]),
    "with a gap": (False, (6, 6), [(np.s_[1:5], "a.h5", None)]),
}


@pytest.mark.parametrize("kind", VIRTUAL)
def test_virtual_selections(kind):
    native, shape, mappings = VIRTUAL[kind]
    save("a.h5", {"data": noise(4, 6)})
    save("b.h5", {"data": noise(4, 6)}, **STORAGE["gzip"])
    frames = save_virtual("master.h5", shape, mappings)
    assert_read("master.h5", frames)
    assert uses_h5py("master.h5") != native
    assert_samples(load("master.h5", dataset={"sample_axis": "file"}), [frames])


def test_a_virtual_dataset_that_leaves_out_much_of_a_listed_source_is_refused():
    save("data/a.h5", {"data": noise(8, 6)})
    save_virtual("data/master.h5", (2, 6), [(np.s_[:], "a.h5", np.s_[:2])])
    with pytest.raises(UsageError, match=r"dataset\.data_folder"):
        load("data")


def link(kind, shape):
    if kind == "virtual":
        save_virtual("data/master.h5", shape, [(np.s_[:], "../raw/source.h5", None)])
    else:
        with h5py.File("data/master.h5", "w") as file:
            file["entry"] = h5py.ExternalLink("../raw/source.h5", "/")
            file["frames"] = h5py.SoftLink("entry/data")
            file["loop"] = file


@pytest.fixture(params=["virtual", "external"])
def linked(request):
    """A file that links to another, and whose index is in the cache."""
    frames = noise(6, 4)
    save("raw/source.h5", {"data": frames})
    Path("data").mkdir()
    link(request.param, frames.shape)
    time.sleep(0.05)  # The index of a file that has only just changed is not kept.
    assert_read("data", frames)
    assert_samples(load(dataset={"key": "frames"}), frames)


def test_a_missing_source_is_named(linked):
    Path("raw/source.h5").unlink()
    for cached in (True, False):
        with pytest.raises(dlio.DlioError, match=r"source\.h5 is missing"):
            load(dataset={"index_cache": cached})


def test_a_changed_source_is_indexed_again(linked):
    Path("raw/source.h5").unlink()
    frames = noise(6, 4)
    save("raw/source.h5", {"data": frames}, compression="gzip")
    assert_read("data", frames)


@pytest.mark.parametrize("place", ["data", "data/master.h5"])
@pytest.mark.parametrize("keys", [["frames", "label"], ["label", "frames"]])
def test_a_virtual_key_beside_a_local_one(place, keys):
    save("data/a.h5", {"data": noise(4, 6)})
    arrays = {"frames": save_virtual("data/master.h5", (4, 6), [(np.s_[:], "a.h5", None)]), "label": np.arange(4)}
    save("data/master.h5", {"label": arrays["label"]})
    with dlio.Loader(workload(place, dataset={"key": keys}, reader={"batch_size": 4})) as loader:
        (batch,) = loader
    for key in keys:
        assert_samples(dict(enumerate(batch.field(key))), arrays[key])
    assert not [warning for warning in run(place, dataset={"key": keys})["warnings"] if "No samples" in warning]


def test_a_source_that_lost_its_data_is_named():
    save("raw/source.h5", {"data": noise(6, 4)})
    Path("data").mkdir()
    link("virtual", (6, 4))
    for arrays in ({"other": noise(6, 4)}, {"data": noise(5, 4)}):
        Path("raw/source.h5").unlink()
        save("raw/source.h5", arrays)
        with pytest.raises(dlio.DlioError, match=r"source\.h5 has"):
            load()


def test_links_to_many_files_ask_whether_each_is_a_sample():
    parts = noise(20, 3, 4)
    with h5py.File("master.h5", "w") as file:
        for number, part in enumerate(parts):
            save(f"raw/{number}.h5", {"data": part})
            file[f"entry/data_{number:06}"] = h5py.ExternalLink(f"raw/{number}.h5", "data")
    with pytest.raises(UsageError, match=r"dataset\.sample_axis"):
        load("master.h5")
    assert_read(".", parts, sample_axis="file")
    assert_read("master.h5", np.concatenate(parts), sample_axis=0)


def test_links_that_go_round_are_refused():
    with h5py.File("a.h5", "w") as file:
        file["x"] = h5py.ExternalLink("a.h5", "x")
    with pytest.raises(dlio.DlioError, match="circle"):
        load("a.h5")


def series_and_virtual():
    images = [noise(64 + number, 64) for number in range(8)]
    save("series/a.h5", {f"scan_{number}/image": image for number, image in enumerate(images)})
    for number in range(2):
        save(f"virtual/{number}.h5", {"data": noise(4, 4096)}, chunks=(1, 4096), compression="gzip")
    frames = save_virtual("virtual/master.h5", (8, 4096), [(np.s_[:4], "0.h5", None), (np.s_[4:], "1.h5", None)])
    return {"series": images, "virtual": frames}


def test_runs_on_other_engines_and_ranks():
    for place, samples in series_and_virtual().items():
        assert_samples(load(place, storage={"engine": "aiofiles"}, reader={"batch_size": 3}), samples)
        words = ("run", f"dataset.data_folder={place}", "reader.file_access=collective", "reader.batch_size=2")
        train = answer(*words, ranks=2)["train"]
        assert (train["samples"], train["sample_bytes"]) == (8, sum(sample.nbytes for sample in samples))


def test_runs_are_imitated():
    for place in series_and_virtual():
        command("inspect", place, "--write-workload", f"{place}.yaml", via=this_process)
        original = run(place)["io"]
        imitation = answer("run", f"{place}.yaml", f"dataset.data_folder=like-{place}", via=this_process)["io"]
        assert imitation["bytes_read"] == pytest.approx(original["bytes_read"], rel=0.05)
        assert imitation["reads"] == original["reads"]


def test_runs_with_direct_reads(direct_reads):
    for place, samples in series_and_virtual().items():
        assert_samples(load(place, reader={"odirect": True, "batch_size": 3}), samples)


def test_a_virtual_dataset_in_a_bucket(bucket):
    frames = series_and_virtual()["virtual"]
    for path in Path("virtual").iterdir():
        bucket.put(str(path), path.read_bytes())
    for place in ("virtual", "virtual/master.h5"):
        keys = bucket.keys() | {"dataset.data_folder": f"{bucket.url}/{place}"}
        with dlio.Loader(dlio.load_workload(None, keys)) as loader:
            assert_samples({int(batch.ids[0]): batch[0] for batch in loader}, frames)


def test_a_frameworks_loader_reads_a_virtual_dataset_and_refuses_a_series():
    series_and_virtual()
    reader = {"use_framework_loader": True, "data_loader": "pytorch", "read_threads": 1}
    assert run("virtual", reader=reader)["train"]["samples"] == 8
    with pytest.raises(UsageError, match="datasets of their own"):
        run("series", reader=reader)


def test_several_keys_in_each_group():
    images = [noise(2 + number, 3) for number in range(4)]
    for number, image in enumerate(images):
        save("a.h5", {f"scan_{number}/image": image, f"scan_{number}/label": number})
    with dlio.Loader(workload("a.h5", dataset={"key": ["image", "label"]}, reader={"batch_size": 4})) as loader:
        (batch,) = loader
    assert_samples(dict(enumerate(batch)), images)
    assert list(batch.field("label")) == [0, 1, 2, 3]
