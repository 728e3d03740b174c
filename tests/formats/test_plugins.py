"""Formats and engines of other packages, found through real entry points."""

import struct
import tomllib
import zlib
from pathlib import Path

import numpy as np
import pytest

import dlio
from tests.support import answer, assert_read, assert_samples, generate, load, run

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin_format"
PACKED = """
import zlib
from dlio.plugins import Format, Samples

class Packed(Format):
    suffixes, access = (".packed",), "stream"

    def locate(self, file):
        offsets, lengths = [], []
        while head := file.read(1):
            offsets.append(file.tell())
            lengths.append(head[0])
            file.seek(head[0], 1)
        return Samples(offsets, lengths, "u1", (2, 3))

    def decode(self, data):
        return memoryview(zlib.decompress(data))
"""


@pytest.fixture(autouse=True)
def _installed(tmp_path, monkeypatch):
    groups = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    groups["dlio.formats"]["packed"] = "packed_format:Packed"
    groups["dlio.engines"] |= {"absent": "no_such_module:Engine", "wrong": "dlio_idx:Idx"}
    info = tmp_path / ".site" / "dlio_idx-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: dlio-idx\nVersion: 1.0\n")
    lines = (f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in names.items()) for group, names in groups.items())
    (info / "entry_points.txt").write_text("".join(lines))
    (info.parent / "packed_format.py").write_text(PACKED)
    for folder in (EXAMPLE, info.parent):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte", "no-suffix"])
def test_the_example_format(name):
    images = np.random.default_rng(0).integers(0, 256, (11, 4, 5), np.uint8)
    Path(name).write_bytes(struct.pack(">2xBB3I", 8, 3, *images.shape) + images.tobytes())
    assert_read(name, images)
    assert (
        answer("run", f"dataset.data_folder={name}", "reader.file_access=collective", ranks=2)["train"]["samples"] == 11
    )
    assert answer("inspect", name)["format"] == "idx"
    Path(name).write_bytes(Path(name).read_bytes()[:-1])
    with pytest.raises(dlio.DlioError, match=f"{name} is truncated or corrupt.*not that of 11 samples"):
        load(name)


def test_a_format_that_decodes():
    samples = np.arange(42, dtype=np.uint8).reshape(7, 2, 3)
    whole = b"".join(bytes([len(data)]) + data for data in map(zlib.compress, samples))
    Path("a.packed").write_bytes(whole)
    assert_read("a.packed", samples)
    Path("a.packed").write_bytes(whole[:-1] + b"x")
    with pytest.raises(dlio.DlioError, match=f"offset {len(whole) * 6 // 7 + 1}: error: "):
        load("a.packed")
    with pytest.raises(dlio.DlioError, match="does not generate"):
        generate("packed")


def test_the_example_engine_is_counted_like_any_other():
    generate("hdf5", 2, 10, 10_000)
    assert_samples(load(storage={"engine": "buffered"}, reader={"read_threads": 3}), load())
    io = run(storage={"engine": "buffered"}, reader={"transfer_size": 4096})["io"]
    assert (io["bytes_read"], io["reads"], io["opens"]) == (200_000, 60, 2)


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "does not load"), ("wrong", "not a subclass"), ("other", "one of pread.*buffered")]
)
def test_an_engine_that_cannot_be_had(name, message):
    generate()
    with pytest.raises(dlio.DlioError, match=message):
        run(storage={"engine": name})
