"""A truncated or corrupt file gets an error with its name and an offset."""

import random
import re
from pathlib import Path

import pytest

import dlio
from tests.support import COMPRESSIONS, FORMATS, flip, generate, load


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
    ("name", "compression"), [pair for pair in COMPRESSIONS if pair not in (("hdf5", "none"), ("hdf5", "lzf"))]
)
def test_a_flipped_bit(name, compression, access, samples):
    path = generate(name, 3, samples, 20_000, compression=compression)[1]
    flip(path, path.stat().st_size * 2 // 3 + (name == "csv"))
    assert damage_at(path, reader={"access": access, "sample_shuffle": "seed", "batch_size": 2}) <= 125_000


def test_the_offset_is_that_of_the_damaged_record():
    (path,) = generate("tfrecord", 1, 6, 2000)
    record_bytes = path.stat().st_size // 6
    flip(path, 4 * record_bytes + 1000)
    assert damage_at(path) == 4 * record_bytes
    assert len(load(reader={"verify": "none"})) == 6


@pytest.mark.parametrize(("name", "compression"), COMPRESSIONS)
def test_any_damage_gives_the_right_samples_or_an_error(name, compression):
    (path,) = generate(name, 1, 4, 120, compression=compression)
    forget_manifest()
    whole, expected, draw = path.read_bytes(), load(), random.Random(0)
    checked = name in ("tfrecord", "npz") or (name == "csv" and compression != "none")
    refused = 0
    for _ in range(120):
        data, at = bytearray(whole), draw.randrange(len(whole))
        data[at] ^= 1 << draw.randrange(8)
        path.write_bytes(data if draw.random() < 0.8 else whole[:at])
        try:
            loaded = load()
        except dlio.DlioError:
            refused += 1
        else:
            assert not checked or all(loaded[i].tobytes() == expected[i].tobytes() for i in loaded)
    assert refused >= 15
