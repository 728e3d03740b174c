"""WebDataset shards, with the webdataset package and tarfile as the oracles."""

import io
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest
import zstandard

import dlio
from dlio.cluster import Cluster
from dlio.errors import UsageError
from dlio.phases.discovery import discover
from tests.support import assert_read, assert_samples, flip, generate, load, run, workload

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
    assert any("lie beside no sample" in warning for warning in run()["warnings"])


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


def pack_names(names, path="data/a.tar"):
    """Pack members that each hold their own name."""
    return pack(path, {name: name.encode() for name in names})


def names_read(**sections):
    return [sample.tobytes().decode() for _, sample in sorted(load(**sections).items())]


@pytest.mark.parametrize(
    ("names", "key", "expected"),
    [
        ("0.jpg|0.cls|1.png|1.cls|2.JPEG|2.cls", None, "0.jpg|1.png|2.JPEG"),
        ("0.flac|0.json|1.mp3|1.json", None, "0.flac|1.mp3"),
        ("0.jpg|0.png|1.jpg|1.png", None, "0.jpg|1.jpg"),
        ("0.jpg|0.cls|1.npy|1.cls|2.npy|2.jpg", "jpg;npy", "0.jpg|1.npy|2.jpg"),
        ("a.flac|a.json|no. 2.flac|no. 2.json|no. 3.flac|no. 3.json", None, "a.flac|no. 2.flac|no. 3.flac"),
        ("a.flac|a.json|a.live.flac|a.live.json|b.flac|b.json", "json", "a.json|a.live.json|b.json"),
        ("img.1.jpg|img.1.cls|img.2.jpg|img.2.cls", None, "img.1.jpg|img.2.jpg"),
        ("1.2.840.1.dcm|1.2.840.2.dcm", None, "1.2.840.1.dcm|1.2.840.2.dcm"),
        ("a_jpg.rf.f3.jpg|b_jpg.rf.c4.jpg|b_jpg.rf.d5.jpg", None, "a_jpg.rf.f3.jpg|b_jpg.rf.c4.jpg|b_jpg.rf.d5.jpg"),
        ("0.png|0.seg.png|1.png|1.seg.png", None, "0.png|1.png"),
        ("0.jpg|0.seg.png|1.jpg|2.jpg|3.jpg", None, "0.jpg|1.jpg|2.jpg|3.jpg"),
        ("0.jpg|0.seg.png|v1.5.jpg|v1.5.seg.png", "seg.png", "0.seg.png|v1.5.seg.png"),
        ("0.left.jpg|0.right.jpg|1.left.jpg|1.right.jpg", "left.jpg", "0.left.jpg|1.left.jpg"),
        ("0.left.jpg|0.right.jpg|1.left.jpg|1.right.jpg", "jpg", "0.left.jpg|0.right.jpg|1.left.jpg|1.right.jpg"),
        ("0.nii.gz|0.cls|1.nii.gz|1.cls", None, "0.nii.gz|1.nii.gz"),
        ("n01_1.JPEG|n01_2.JPEG|._n01_3.JPEG|n01_3.JPEG", None, "n01_1.JPEG|n01_2.JPEG|n01_3.JPEG"),
        ("3fa9|77c0|e1b2", None, "3fa9|77c0|e1b2"),
        ("3fa9|3fa9.json|77c0|77c0.json", None, "3fa9|77c0"),
        ("0.jpg|a|b|c", "jpg;", "0.jpg|a|b|c"),
        ("images/0.jpg|images/1.jpg|labels/0.txt|labels/1.txt|classes.txt", None, "images/0.jpg|images/1.jpg"),
        ("1.json|0.jpg|0.json|2.jpg|1.jpg|2.json", None, "0.jpg|2.jpg|1.jpg"),
    ],
)
def test_which_members_are_the_samples(names, key, expected):
    pack_names(names.split("|"))
    assert names_read(dataset={"key": key}) == expected.split("|")


def test_numbered_pictures_of_two_classes_are_samples_each():
    names = [f"{animal}.{number}.jpg" for animal in ("cat", "dog") for number in range(12)]
    pack_names(names)
    assert names_read() == names


def test_kindred_extensions_in_different_shards():
    pack_names(["0.jpg", "0.cls"])
    pack_names(["1.png", "1.cls"], "data/b.tar")
    assert names_read() == ["0.jpg", "1.png"]
    assert not any("alike" in warning for warning in run()["warnings"])
    pack_names(["2.wav", "2.cls"], "data/c.tar")
    with pytest.raises(UsageError, match=r"c\.tar in \.wav\. Set dataset\.key"):
        load()
    assert names_read(dataset={"key": "jpg;png;wav"}) == ["0.jpg", "1.png", "2.wav"]
    assert names_read(dataset={"key": "png"}, reader={"on_error": "skip"}) == ["1.png"]


@pytest.mark.parametrize(
    "names",
    [
        "0.jpg|0.cls|1.cls|2.jpg|2.cls",
        "0.jpg|0.png|1.png|2.jpg|2.png",
        "0.jpg|1.wav|2.jpg",
        "0.jpg|a|b|c|2.jpg",
        "0.jpg|0.npy|1.npy|2.jpg|2.npy",
    ],
)
def test_samples_that_lack_the_member_are_refused_or_skipped(names):
    pack_names(names.split("|"))
    with pytest.raises(UsageError, match=r"a\.tar .* Set dataset\.key"):
        load()
    with pytest.raises(UsageError, match=r"a\.tar has no member \.jpg in .*dataset\.key.*reader\.on_error=skip"):
        load(dataset={"key": "jpg"})
    skipping = {"dataset": {"key": "jpg"}, "reader": {"on_error": "skip"}}
    assert names_read(**skipping) == ["0.jpg", "2.jpg"]
    assert run(**skipping)["train"]["samples_skipped"] == len({name[0] for name in names.split("|")}) - 2


def test_large_members_that_lie_apart_need_a_choice():
    pack("data/a.tar", {f"{kind}/{row}.{kind}": noise(5000) for kind in ("jpg", "npy") for row in range(3)})
    with pytest.raises(UsageError, match=r"Set dataset\.key"):
        load()
    index = discover(workload(dataset={"key": "jpg"}), Cluster()).index
    assert (index.samples, index.layout(0).passed_over_bytes) == (3, 15_000)


def test_a_link_is_not_passed_over_in_silence():
    with tarfile.open(pack_names(["0.jpg"]), "a") as archive:
        link = tarfile.TarInfo("1.jpg")
        link.type = tarfile.LNKTYPE
        link.linkname = "0.jpg"
        archive.addfile(link)
    with pytest.raises(UsageError, match="--hard-dereference"):
        load()


@pytest.mark.parametrize("compress", [bytes, zstandard.compress])
def test_joined_archives_are_read_to_the_end(compress):
    parts = [pack_names(names).read_bytes() for names in (["0.jpg", "1.jpg"], [], ["1.jpg"], ["2.png"])]
    Path("data/a.tar").write_bytes(b"".join(map(compress, parts)))
    assert names_read() == ["0.jpg", "1.jpg", "1.jpg", "2.png"]
    Path("data/a.tar").write_bytes(compress(parts[0] + parts[2][:700]))
    with pytest.raises(dlio.DlioError, match="truncated or corrupt at offset 10940"):
        load()


def test_generated_shards_in_zstd():
    (path,) = generate("webdataset", 1, 4, compression="zstd")
    with zstandard.open(path) as file, tarfile.open(fileobj=file, mode="r|") as archive:
        members = [archive.extractfile(member).read() for member in archive if member.name.endswith(".bin")]
    for place in ("data", "data/train"):
        assert_samples(load(place), [np.frombuffer(member, np.uint8) for member in members])


def test_several_members_must_lie_together():
    pack_names(["0.jpg", "1.jpg", "0.cls", "1.cls"])
    with pytest.raises(UsageError, match="do not lie beside each other"):
        load(dataset={"key": ["jpg", "cls"]})


def test_several_members_a_sample():
    pack_names(["0.jpg", "0.cls", "1.jpg", "2.cls", "2.png"])
    sections = {"dataset": {"key": ["jpg;png", "cls"]}, "reader": {"batch_size": 3, "on_error": "skip"}}
    with dlio.Loader(workload(**sections)) as loader:
        (batch,) = loader
    assert [sample.tobytes() for sample in (*batch, *batch.field("cls"))] == [b"0.jpg", b"2.png", b"0.cls", b"2.cls"]
