"""A truncated or corrupt file gets an error with its name and an offset."""

import bz2
import random
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

import dlio
from tests.support import COMPRESSIONS, FORMATS, assert_samples, error_of, flip, generate, load, read_with_library


def forget_manifest():
    Path("data/dlio-manifest.json").unlink()


def damage_at(path, **sections):
    with pytest.raises(dlio.DlioError, match=re.escape(path.name) + " is truncated or corrupt") as caught:
        load(**sections)
    return int(re.search(r"at offset (\d+)", str(caught.value))[1])


@pytest.mark.parametrize(("name", "compression"), COMPRESSIONS)
@pytest.mark.parametrize("manifest", [True, False])
def test_truncation(name, compression, manifest):
    path = generate(name, 3, 6, 2000, compression=compression)[1]
    kept = path.stat().st_size * 3 // 4
    path.write_bytes(path.read_bytes()[:kept])
    if not manifest:
        forget_manifest()
    offset = damage_at(path)
    assert offset == kept if manifest else kept - 2100 < offset <= kept


@pytest.mark.parametrize("engine", ["pread", "aiofiles"])
@pytest.mark.parametrize("name", FORMATS)
def test_truncation_after_indexing(name, engine):
    path = generate(name, 2, 6, 2000)[1]
    loader = dlio.Loader(dlio.load_workload(None, {"storage.engine": engine}))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(dlio.DlioError, match=f"{path.name} is truncated or corrupt at offset 5000"):
        list(loader)


@pytest.mark.parametrize("samples", [1, 6])
@pytest.mark.parametrize("access", ["stream", "indexed"])
@pytest.mark.parametrize(
    ("name", "compression"),
    [pair for pair in COMPRESSIONS if pair not in (("hdf5", "none"), ("hdf5", "lzf"), ("npy", "none"))],
)
def test_a_flipped_bit(name, compression, access, samples):
    path = generate(name, 3, samples, 20_000, compression=compression)[1]
    flip(path, path.stat().st_size * 2 // 3 + (name == "csv"))
    assert damage_at(path, reader={"access": access, "sample_shuffle": "seed", "batch_size": 2}) <= 125_000


@pytest.mark.parametrize("transfer_size", [None, 512, 5000])  # records are checked as their last bytes land
def test_the_offset_is_that_of_the_first_damaged_record(transfer_size):
    (path,) = generate("tfrecord", 1, 6, 2000)
    record_bytes = path.stat().st_size // 6
    reader = {"batch_size": 6, "transfer_size": transfer_size}
    assert_samples(load(reader=reader), read_with_library("tfrecord", [path]))
    flip(path, 4 * record_bytes + 1000)
    flip(path, 5 * record_bytes + 1000)
    assert damage_at(path, reader=reader) == 4 * record_bytes
    assert len(load(reader=reader | {"verify": "none"})) == 6


def altered(whole, draw):
    data = bytearray(whole)
    at = draw.randrange(len(whole))
    kind = draw.random()
    if kind < 0.5:
        data[at] ^= 1 << draw.randrange(8)
    elif kind < 0.7:  # as a length
        data[at : at + 4] = draw.choice([b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4)])
    elif kind < 0.8:
        del data[at : at + draw.randint(1, 9)]
    else:
        del data[at:]
    return data


def assert_right_or_refused(path, place, *, checked):
    whole = path.read_bytes()
    expected = load(place)
    draw = random.Random(0)
    refused = 0
    for _ in range(120):
        path.write_bytes(altered(whole, draw))
        try:
            loaded = load(place)
        except dlio.DlioError:
            refused += 1
        else:
            assert not checked or all(loaded[i].tobytes() == expected[i].tobytes() for i in loaded)
    assert refused >= 10


@pytest.mark.parametrize(("name", "compression"), COMPRESSIONS)
def test_any_damage_gives_the_right_samples_or_an_error(name, compression):
    (path,) = generate(name, 1, 6, 120, compression=compression)
    forget_manifest()
    assert_right_or_refused(
        path, "data", checked=name in ("tfrecord", "npz") or (name == "csv" and compression != "none")
    )


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_any_damage_to_an_array_that_is_read_whole(save):
    save("a.npz", x=np.asfortranarray(np.arange(60).reshape(5, 12)))
    assert_right_or_refused(Path("a.npz"), "a.npz", checked=True)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_any_damage_to_a_spreadsheet(encoding):
    Path("a.csv").write_text("Größen\r\n\r\nx;name;y\r\n" + '1,5;"a;\nb";2\r\n' * 6, encoding)
    assert_right_or_refused(Path("a.csv"), "a.csv", checked=False)


@pytest.mark.parametrize("words", [("inspect", "a.h5"), ("run", "dataset.data_folder=a.h5")])
def test_a_file_on_which_hdf5_loops_for_ever_ends_a_command(words):
    with h5py.File("a.h5", "w") as file:
        file["d"] = ["a", "bcd"]
    data = bytearray(Path("a.h5").read_bytes())
    data[data.index(b"GCOL") + 72] = 0
    Path("a.h5").write_bytes(data)
    assert "a.h5" in error_of(*words, "storage.stall_timeout=0.5", status=1)


def test_a_bomb_is_refused():
    Path("a.csv.bz2").write_bytes(bz2.compress(b"\n" * 2**24) * 40)
    with pytest.raises(dlio.DlioError, match=r"beyond the limit|exceeds"):
        load("a.csv.bz2")
