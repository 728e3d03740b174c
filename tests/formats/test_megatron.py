"""Megatron's pairs of .bin and .idx."""

import struct
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import dlio
from dlio.errors import UsageError
from dlio.formats import megatron
from tests.formats.native_reading import (
    assert_imitated,
    assert_read_directly,
    damaged_copies,
    generate_and_remove,
    in_order,
    let_times_settle,
    noise,
    refusal,
)
from tests.oracles import megatron_datasets
from tests.support import assert_read, assert_samples, flip, generate, load, run, tree

CODES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float64", 7: "float32", 8: "uint16"}
library_warns = pytest.mark.filterwarnings("ignore")


def sequences_of(dtype="uint16", lengths=(5, 300, 0, 1, 64)):
    return [noise(seed, length, dtype) for seed, length in enumerate(lengths)]


def write_index(path, code, lengths, starts, *, documents=True, modes=False):
    count = len(lengths)
    head = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, count) + struct.pack("<Q", 2) * documents
    tables = np.asarray(lengths, "<i4").tobytes() + np.asarray(starts, "<i8").tobytes()
    path.with_suffix(".idx").write_bytes(
        head + tables + struct.pack("<qq", 0, count) * documents + bytes(count * modes)
    )


def write(sequences, code=8, name="corpus.v1_text_document.bin", **options):
    path = Path("data", name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"".join(tokens.tobytes() for tokens in sequences))
    sizes = np.array([tokens.nbytes for tokens in sequences])
    write_index(path, code, list(map(len, sequences)), np.cumsum(sizes) - sizes, **options)
    return path


def by_specification(path):
    index = path.with_suffix(".idx").read_bytes()
    code, count = struct.unpack_from("<BQ", index, 17)
    lengths = np.frombuffer(index, "<i4", count, 34)
    starts = np.frombuffer(index, "<i8", count, 34 + 4 * count)
    return [np.fromfile(path, CODES[code], length, offset=start) for length, start in zip(lengths, starts, strict=True)]


@pytest.mark.parametrize(
    ("code", "dtype", "options"),
    [
        *((code, dtype, {}) for code, dtype in CODES.items()),
        (4, "int32", {"modes": True}),
        (9, "uint32", {"documents": False}),
        (6, "float32", {}),
        (7, "float64", {"documents": False}),
    ],
)
def test_a_sequence_is_its_tokens_in_every_variant(code, dtype, options):
    sequences = sequences_of(dtype)
    path = write(sequences, code, **options)
    assert_samples(load(), sequences)
    assert_samples(load(str(path)), sequences)


def test_pairs_with_even_uneven_and_scattered_sequences(monkeypatch):
    monkeypatch.setattr(megatron, "_ENTRIES_AT_ONCE", 2)
    even = sequences_of(lengths=[7] * 5)
    later = sequences_of(lengths=[4, 4, 4, 4, 9, 2])
    write(even, name="a.bin")
    write(later, name="b.bin")
    tokens = noise(0, 100, "uint16")
    places = [(0, 3), (3, 3), (6, 3), (50, 10), (20, 1)]
    write_index(write([tokens], name="c.bin"), 8, [size for _, size in places], [2 * start for start, _ in places])
    assert_read("data", even + later + [tokens[start : start + size] for start, size in places])


def test_o_direct(direct_reads, io_uring):
    write(sequences_of())
    assert_read_directly("data", sequences_of())


def test_a_changed_index_is_read_again():
    tokens = noise(0, 12, "uint16")
    path = write(np.split(tokens, [2]))
    let_times_settle()
    assert run()["index"]["bytes_read"] > 0
    assert run()["index"]["bytes_read"] == 0
    write_index(path, 8, [7, 5], [0, 14])
    let_times_settle()
    assert_samples(load(), np.split(tokens, [7]))


def test_sequences_of_one_length_take_no_table():
    count = 2_000_000
    write_index(write([np.zeros(count, np.uint16)]), 8, np.ones(count), 2 * np.arange(count))
    tracemalloc.start()
    result = run(train={"total_training_steps": 1})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result["dataset"]["samples"] == count
    assert peak < 8 * count


def test_damage_is_named_with_its_offset():
    path = write(sequences_of())
    index = path.with_suffix(".idx")
    sound = index.read_bytes()
    index.write_bytes(sound[:-3])
    assert f"{index} is truncated or corrupt at offset {len(sound) - 3}" in refusal()
    index.write_bytes(sound[:38] + b"\xff" * 4 + sound[42:])
    assert f"{index} is truncated or corrupt at offset 38" in refusal()
    index.write_bytes(sound)
    path.write_bytes(path.read_bytes()[:700])
    assert f"{path} is truncated or corrupt at offset 700" in refusal()
    index.unlink()
    assert f"{index} is missing" in refusal(format="megatron")


def test_a_damaged_index_gives_an_error_or_sequences_within_the_file():
    path = write(sequences_of())
    outcomes = set()
    for data in damaged_copies(path.with_suffix(".idx").read_bytes(), 0, 60):
        path.with_suffix(".idx").write_bytes(data)
        read = False
        with suppress(dlio.DlioError):
            assert all(
                tokens.tobytes() in path.read_bytes() for tokens in load(dataset={"format": "megatron"}).values()
            )
            read = True
        outcomes.add(read)
    assert outcomes == {True, False}


@pytest.mark.parametrize(("size", "stdev"), [(300, 0), (300, 100), (1_500_000, 400_000)])
def test_generated_pairs(size, stdev):
    paths = generate("megatron", 2, 7, size, record_length_bytes_stdev=stdev, record_element_type="int32")
    assert [path.name for path in paths[:2]] == ["img_0_of_2.bin", "img_0_of_2.idx"]
    expected = [tokens for path in paths[::2] for tokens in by_specification(path)]
    assert (len({len(tokens) for tokens in expected[:7]}) > 1) == bool(stdev)
    assert_samples(load(reader={"verify": "content"}), expected)
    assert_samples(load("data/train"), expected)
    flip(paths[2], 5)
    with pytest.raises(dlio.DlioError, match=r"img_1_of_2\.bin is truncated or corrupt at offset 5"):
        load(reader={"verify": "content"})


def test_a_type_that_megatron_lacks_is_refused():
    with pytest.raises(UsageError, match=r"dataset\.record_element_type"):
        generate("megatron", record_element_type="float16")


def test_indexes_go_with_their_data():
    assert generate_and_remove(format="megatron")["train"]["samples"] == 12
    assert not Path("data").exists(), tree("data")


def test_the_imitation_reads_as_much():
    write(sequences_of(lengths=np.random.default_rng(0).integers(1, 200, 2000)))
    assert_imitated("data")


@library_warns
@pytest.mark.parametrize("multimodal", [False, True])
def test_what_megatron_writes_is_read(multimodal):
    library = megatron_datasets()
    import torch

    Path("data").mkdir()
    sequences = sequences_of("int32", (5, 300, 1, 64))
    builder = library.IndexedDatasetBuilder("data/corpus.bin", np.int32, multimodal)
    for number, tokens in enumerate(sequences):
        builder.add_item(torch.from_numpy(tokens), number % 2)
        if number % 2:
            builder.end_document()
    builder.finalize("data/corpus.idx")
    assert_read("data", sequences)


@library_warns
def test_megatron_reads_what_is_generated():
    library = megatron_datasets()
    generate("megatron", 1, 9, record_length_bytes_stdev=80, record_element_type="uint16")
    dataset = library.IndexedDataset("data/train/img_0_of_1", mmap=False)
    assert dataset.document_indices.tolist() == list(range(10))
    assert_samples({number: dataset[number] for number in range(len(dataset))}, in_order(load()))
    type(dataset.index).__getitem__.cache_clear()  # That cache would keep the index mapped.
