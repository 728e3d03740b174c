"""safetensors, with its own library as the oracle."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save, save_file

import dlio
from dlio.errors import CorruptDataError, UsageError
from dlio.formats.safetensors import parse_header
from tests.support import answer, assert_read, assert_samples, command, flip, generate, load, run, this_process

RANDOM = np.random.default_rng(0)


def with_header(header, data):
    text = json.dumps(header).encode()
    Path("a.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8"])
def test_numpys_types(dtype):
    shards = [RANDOM.integers(0, 99, (count, 5, 7)).astype(dtype) for count in (6, 1, 0, 3)]
    for number, shard in enumerate(shards):
        save_file({"latents": shard, "labels": np.arange(len(shard))}, f"{number}.safetensors", {"by": "a test"})
    assert_samples(load(".", reader={"batch_size": 4}), np.concatenate(shards))


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_a_type_that_numpy_lacks_is_delivered_as_its_bits(name):
    import torch
    from safetensors.torch import save_file

    tensor = torch.linspace(-3, 3, 24).reshape(4, 6).to(getattr(torch, name))
    save_file({"x": tensor}, "a.safetensors")
    bits = tensor.view(torch.uint16 if name == "bfloat16" else torch.uint8).numpy()
    assert_read("a.safetensors", bits)
    assert any(f"delivered as {bits.dtype}" in warning for warning in run("a.safetensors")["warnings"])


def test_four_bit_values_stay_packed():
    with_header({"x": {"dtype": "F4", "shape": [3, 4], "data_offsets": [0, 6]}}, bytes(range(6)))
    assert safetensors.deserialize(Path("a.safetensors").read_bytes())[0][1]["shape"] == [3, 4]
    assert_read("a.safetensors", np.arange(6, dtype="u1").reshape(3, 2))
    with_header({"x": {"dtype": "F4", "shape": [4, 3], "data_offsets": [0, 6]}}, bytes(range(6)))
    with pytest.raises(UsageError, match="not whole bytes"):
        load("a.safetensors")


def test_several_tensors_need_a_key():
    tensors = {"a": RANDOM.random((4, 6)), "b": RANDOM.random((4, 6))}
    save_file(tensors, "a.safetensors")
    with pytest.raises(UsageError, match=r"dataset\.key"):
        load("a.safetensors")
    assert_read("a.safetensors", tensors["b"], key="b")


@pytest.mark.parametrize("keys", [{"size": 4096}, {"record_dims": [3, 5], "record_element_type": "float16"}])
def test_the_library_reads_what_is_generated(keys):
    paths = generate("safetensors", **keys)
    assert_samples(load(reader={"verify": "content"}), np.concatenate([load_file(path)["records"] for path in paths]))
    flip(paths[1], -1)
    with pytest.raises(dlio.DlioError, match=paths[1].name):
        load(reader={"verify": "content"})


def test_an_imitation_reads_as_its_original_does():
    save_file({"x": RANDOM.random((40, 8, 8)).astype("f2"), "y": np.arange(40)}, "a.safetensors")
    command("inspect", "a.safetensors", "--write-workload", "like.yaml", via=this_process)
    original = run("a.safetensors")["io"]
    imitation = answer("run", "like.yaml", "dataset.data_folder=like", via=this_process)["io"]
    assert (imitation["bytes_read"], imitation["reads"]) == (original["bytes_read"], original["reads"])


def test_ranks_generate_and_read_one_file_together():
    keys = ("dataset.format=safetensors", "dataset.num_files_train=1", "dataset.num_samples_per_file=8")
    more = ("workflow.generate_data=true", "reader.verify=content", "reader.file_access=collective")
    assert answer("run", *keys, *more, ranks=2)["train"]["samples"] == 8


@pytest.mark.parametrize(
    "change",
    [
        {"data_offsets": [0, 4]},
        {"data_offsets": [1, 7]},
        {"data_offsets": [-6, 0]},
        {"shape": [2, 2**62], "data_offsets": [0, 2**63]},
        {"shape": [2, 4], "data_offsets": [0, 8]},
        {"shape": [2, 2], "data_offsets": [0, 4]},
        {"shape": "23"},
        {"dtype": ["U8"]},
    ],
)
def test_a_header_that_does_not_fit_the_file(change):
    with_header({"x": {"dtype": "U8", "shape": [2, 3], "data_offsets": [0, 6]} | change}, bytes(6))
    with pytest.raises(safetensors.SafetensorError):
        load_file("a.safetensors")
    with pytest.raises(dlio.DlioError, match=r"a\.safetensors is .*offset"):
        load("a.safetensors", dataset={"format": "safetensors"})


def test_changed_headers_are_parsed_as_the_library_does_or_refused():
    sound = save({"a": np.ones((2, 3), "f4"), "b": np.ones(2, "u1")})
    end = 8 + int.from_bytes(sound[:8], "little")
    for _ in range(2000):
        data = bytearray(sound)
        data[RANDOM.integers(8, end)] = RANDOM.choice(list(b'0123456789[]{},:" -.eF\xff'))
        ours = None
        theirs = None
        with suppress(CorruptDataError):
            ours = {name: list(one.shape) for name, one in parse_header(bytes(data[8:end]), len(data)).items()}
        with suppress(safetensors.SafetensorError):
            theirs = {name: one["shape"] for name, one in safetensors.deserialize(bytes(data))}
        assert ours == theirs, data
