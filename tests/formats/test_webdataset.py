"""WebDataset shards, with the webdataset package and tarfile as the oracles."""

import io
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest

import dlio
from tests.support import assert_read, flip, generate, load, run

# The package leaves its files to the collector.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


def by_webdataset(paths, key):
    import webdataset

    samples = webdataset.WebDataset(list(map(str, paths)), shardshuffle=False)
    return [np.frombuffer(sample[key], np.uint8) for sample in samples if key in sample]


def pack(path, members, mode="w", **options):
    Path(path).parent.mkdir(exist_ok=True)
    with tarfile.open(path, mode, **options) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            if data is None:
                member.type = tarfile.DIRTYPE
                member.size = 0
            else:
                member.type = tarfile.REGTYPE
                member.size = len(data)
            archive.addfile(member, io.BytesIO(data or b""))
    return Path(path)


def noise(size):
    return np.random.default_rng(size).bytes(size)


@pytest.mark.parametrize(("rows", "size"), [(1, 512), (700, 1001), (3, (1 << 20) + 1)])
@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_the_package_reads_generated_shards(compression, rows, size):
    paths = generate("webdataset", 2, rows, size, compression=compression, record_length_bytes_stdev=rows // 10)
    expected = by_webdataset(paths, "bin")
    assert len({sample.tobytes() for sample in expected}) == 2 * rows
    assert {label.tobytes() for label in by_webdataset(paths, "cls")} == {b"0"}
    for place in ("data", "data/train"):
        assert [sample.tobytes() for _, sample in sorted(load(place).items())] == [x.tobytes() for x in expected]


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_shards_that_the_package_wrote(suffix):
    import webdataset

    Path("data").mkdir()
    paths = [f"data/shard-{number}.{suffix}" for number in range(2)]
    for number, path in enumerate(paths):
        with webdataset.TarWriter(path) as writer:
            for row in range(9):
                writer.write({"__key__": f"a/{row}", "jpg": noise(300 * row + number), "cls": row, "seg.png": noise(7)})
    assert_read("data", by_webdataset(paths, "jpg"))
    assert_read("data", by_webdataset(paths, "seg.png"), key="seg.png")


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
@pytest.mark.parametrize("mode", ["w", "w:xz"])
def test_long_names_folders_and_strays(form, mode):
    long = "./" + "folder.v1/" * 12 + "é" * 20
    members = {"README.txt": b"hello", "folder": None, "__meta__/a.json": b"{}", "plain": b"x"}
    for row in range(4):
        members |= {f"{long}{row}.json": noise(row), f"{long}{row}.WAV": noise(1000 + row)}
    pack("data/a.tar", members, mode, format=form)
    assert_read("data", [np.frombuffer(noise(1000 + row), np.uint8) for row in range(4)])
    assert any("have no member .wav" in warning for warning in run()["warnings"])


def test_every_member_is_read():
    paths = generate("webdataset", 2, 50)
    assert run()["io"]["bytes_read"] == sum(path.stat().st_size - 1024 for path in paths)


def test_the_choice_of_member():
    pack("data/a.tar", {"0.left": b"a", "0.right": b"b"})
    for key in (None, "jpg"):
        with pytest.raises(dlio.DlioError, match=r"Set dataset\.key to one of: left, right"):
            load(dataset={"key": key})
    assert load(dataset={"key": ".right"})[0].tobytes() == b"b"


@pytest.mark.parametrize("kept", [0, 100, 700, 2048, 2100, 10_240])
def test_a_cut_shard_is_named(kept):
    path = generate("webdataset")[1]
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(dlio.DlioError, match=re.escape(f"{path} is truncated or corrupt at offset")):
        load("data/train")


@pytest.mark.parametrize("place", ["data", "data/train"])
def test_a_broken_header_is_not_taken_for_the_end(place):
    path = generate("webdataset")[1]
    flip(path, 2 * 2048 + 5)
    with pytest.raises(dlio.DlioError, match=re.escape(f"{path} is truncated or corrupt at offset 4096")):
        load(place)
