"""JSONL and text, with Python's own line iteration and json module as the oracles."""

import bz2
import gzip
import json
import lzma
import random
import re
from pathlib import Path

import numpy as np
import pytest
import zstandard

import dlio
from dlio._native import jsontext
from dlio._native import lines as line_kernel
from dlio._native.columns import LENGTH, table
from dlio.errors import CorruptDataError, UsageError
from dlio.formats.lines import scanning
from tests.support import answer, assert_read, assert_samples, flip, generate, load, run, this_process, workload

OPENERS = {"none": open, "gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open, "zstd": zstandard.open}
PACKERS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstandard.compress}
ROWS = [{"text": "déjà vu, 5 €", "größe": 1}, {"text": 'a 5" nail\n', "größe": 2}, {"text": "", "größe": 3}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def put(name, content):
    Path("data").mkdir(exist_ok=True)
    Path("data", name).write_bytes(content.encode() if isinstance(content, str) else content)


def put_values(name, values):
    put(name, "".join(json.dumps({"id": "a", "v": value}) + "\n" for value in values))


def as_bytes(texts):
    return [np.frombuffer(text.encode(), np.uint8) for text in texts]


@pytest.mark.parametrize("compression", OPENERS)
@pytest.mark.parametrize("name", ["jsonl", "text"])
def test_python_reads_generated_files(name, compression):
    paths = generate(name, 2, 40, 300, compression=compression)
    expected = []
    for path in paths:
        with OPENERS[compression](path, "rt") as file:
            expected += [line.removesuffix("\n") for line in file]
    assert len(set(expected)) == 80
    assert set(map(len, expected)) == {300}
    assert_samples(load(reader={"verify": "content"}), as_bytes(expected))
    assert_samples(load("data/train"), as_bytes(expected))
    if name == "jsonl":
        assert_samples(load(dataset={"key": "text"}), as_bytes(json.loads(line)["text"] for line in expected))


@pytest.mark.parametrize(("size", "spread"), [(1, 0), (50, 40), ((3 << 20) + 1, 0)])
def test_generated_lines_of_any_size_are_found_again(size, spread):
    paths = generate("jsonl", 3, 2, size, record_length_bytes_stdev=spread)
    expected = as_bytes(line for path in paths for line in path.read_text().splitlines())
    assert_samples(load(reader={"verify": "content"}), expected)
    assert_samples(load("data/train"), expected)


@pytest.mark.parametrize("name", ["jsonl", "text"])
def test_a_changed_letter_is_named(name):
    path = generate(name)[1]
    flip(path, 700)
    with pytest.raises(dlio.DlioError, match=re.escape(f"{path} is truncated or corrupt at offset 700")):
        load(reader={"verify": "content"})


def test_generated_text_compresses_as_asked():
    (path,) = generate("text", 1, 100, 8192, compression="gzip", compress_ratio=3)
    assert 100 * 8192 / path.stat().st_size == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files_of_several_parts(suffix):
    text = "\n".join(LINES).encode()
    put(f"a.jsonl{suffix}", PACKERS[suffix](text[:20]) + PACKERS[suffix](text[20:]))
    put("b.jsonl", text)
    assert_read("data", as_bytes(2 * LINES))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf_8", "utf_8_sig", "utf_16", "utf_16_le", "utf_16_be", "cp1252"])
def test_the_samples_are_the_same_however_they_were_saved(encoding, end):
    put("a", end.join(LINES).encode(encoding))
    put("b", (end + (end + " \t" + end).join(LINES) + 3 * end).encode(encoding))
    put("c", 2 * (end.join(LINES) + end).encode(encoding))
    put("d", "\n".join(LINES))
    for name in ("jsonl", "text"):
        for path in Path("data").iterdir():
            path.rename(path.with_suffix(".txt" if name == "text" else ".jsonl"))
        assert_samples(load(), as_bytes(5 * LINES))
        if name == "jsonl":
            assert_samples(load(dataset={"key": "text"}), as_bytes(row["text"] for row in 5 * ROWS))
            assert_samples(load(dataset={"key": "größe"}), 5 * [1, 2, 3])


def test_the_encoding_is_judged_from_the_whole_file():
    lines = [*["plain " * 50] * 4000, "café"]
    put("a.txt", "\n".join(lines).encode("cp1252"))
    put("b.txt", "é é\n".encode() + b"stray \xff")
    put("c.txt", ("語😀" * 2000).encode("utf_16"))
    stray = np.frombuffer(b"stray \xff", np.uint8)
    assert_samples(load(reader={"batch_size": 500}), [*as_bytes([*lines, "é é"]), stray, *as_bytes(["語😀" * 2000])])
    assert sum("not UTF-8" in warning for warning in run(reader={"batch_size": 500})["warnings"]) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [("a\nb\n".encode("utf_32"), "Save it as UTF-8"), ("ab\ncd".encode("utf_16") * 999 + b"e", "inside a UTF-16")],
    ids=["utf_32", "cut"],
)
def test_what_is_no_text_is_named(content, message):
    put("a.txt", content)
    with pytest.raises(dlio.DlioError, match=rf"a\.txt .*{message}"):
        load(dataset={"format": "text"})


@pytest.mark.parametrize("text", ["a" * 200, "a" + "\n" * 200 + "b"], ids=["long", "blank"])
def test_a_line_has_a_limit(monkeypatch, text):
    monkeypatch.setattr(scanning, "LARGEST_LINE_BYTES", 100)
    put("a.txt", "first\n" + text)
    with pytest.raises(dlio.DlioError, match=r"offset 6: the line there.* exceeds"):
        load()


@pytest.mark.parametrize("seed", range(12))
def test_lines_are_pythons_wherever_the_blocks_end(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(scanning, "BLOCK_BYTES", rng.randint(8, 30))
    encoding = ("utf_8", "utf_16", "cp1252")[seed % 3]
    pieces = [*"ab é€\t\r\n\n\f", "\r\n", "long" * 20, *("😀\u2028" if seed % 3 < 2 else "")]
    put("a.txt", ("head" + "".join(rng.choices(pieces, k=400))).encode(encoding))
    with Path("data/a.txt").open(encoding=encoding) as file:
        expected = [line.removesuffix("\n") for line in file if line.strip(" \t\n")]
    assert_samples(load(dataset={"format": "text"}, reader={"batch_size": 16}), as_bytes(expected))


def floats(values):
    return np.array(values, np.float64)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, -(2**63), 2**63 - 1], [1, -(2**63), 2**63 - 1]),
        ([1, 2, 0.5], floats([1, 2, 0.5])),
        ([1, 2, None], floats([1, 2, np.nan])),
        ([[1, 2], [3], [], None], [[1, 2], [3], np.empty(0, int), np.empty(0, int)]),
        ([[1, 2], [3, 4], [None, 1e300]], floats([[1, 2], [3, 4], [np.nan, 1e300]])),
        ([[[1, 2]], [[3, 4], [5, 6]], []], [[[1, 2]], [[3, 4], [5, 6]], np.empty((0, 2), int)]),
        ([[[1], [2]], [[1, 2], [3, 4]], [[5], [6]]], [[[1], [2]], [[1, 2], [3, 4]], [[5], [6]]]),
        ([[[1, 2]], [[3], [4]], [[5, 6, 7]]], [[[1, 2]], [[3], [4]], [[5, 6, 7]]]),
        ([[[1, 2]], [], [[3], [4]], None], [[[1, 2]], np.empty((0, 2), int), [[3], [4]], np.empty((0, 1), int)]),
        (["é😀\\", None, "\ud800"], as_bytes(["é😀\\", "", "\ufffd"])),
        ([True, {"a": [1]}, ["x"]], as_bytes(["true", '{"a": [1]}', '["x"]'])),
        ([1, 2, "three"], as_bytes(["1", "2", "three"])),
        ([1, 2, [3]], as_bytes(["1", "2", "[3]"])),
        ([1, 2, 2**63], as_bytes(["1", "2", str(2**63)])),
        ([2**53 + 1, 2, 0.5], as_bytes([str(2**53 + 1), "2", "0.5"])),
        ([[[1]], [[2]], [[1], [2, 3]]], as_bytes(["[[1]]", "[[2]]", "[[1], [2, 3]]"])),
    ],
)
def test_a_fields_type_is_decided_over_all_files(values, expected):
    put_values("a.jsonl", values[:2])
    put_values("b.jsonl", values[2:])
    put("c.jsonl", "")
    assert_read("data", expected, key="v")


def test_numbers_that_become_text_get_a_warning():
    put_values("a.jsonl", [1, "two"])
    assert any("field v are delivered as JSON text" in warning for warning in run(dataset={"key": "v"})["warnings"])


def test_paths_and_names_with_dots():
    lines = [
        '{"a": {"x": {"b": 0}, "b": 1}, "b": 0}',
        '{"a.b": 2, "a": {"b": 0}}',
        '{"a": {"b": 0}, "a.b": 3}',
        '{"\\u0061": {"b": 0, "b": 4}, "c": [{"a": {"b": 0}}], "ab": 0}',
    ]
    put("a.jsonl", "\n".join(lines))
    assert_samples(load(dataset={"key": "a.b"}), [1, 2, 3, 4])


def test_several_fields_are_read_at_once():
    put("a.jsonl", "\n".join(LINES))
    keys = {"key": ["text", "größe"]}
    with dlio.Loader(workload(dataset=keys, reader={"batch_size": 3})) as loader:
        (batch,) = loader
    assert [sample.tobytes().decode() for sample in batch] == [row["text"] for row in ROWS]
    assert batch.field("größe").array().tolist() == [1, 2, 3]
    assert run(dataset=keys)["io"]["bytes_read"] == Path("data/a.jsonl").stat().st_size


@pytest.mark.parametrize(
    ("line", "key", "reason"),
    [
        ('{"v": [1, ', None, "is not whole JSON"),
        ('{"v": [1, ', "v", "is not whole JSON"),
        ("{'v': 1}", None, "is not JSON"),
        ('{"v": 1}{"v": 2}', None, "is not one JSON value"),
        ("[" * 10_000, None, "nests JSON beyond the limit"),
        ('{"w": 1}', "v", "has no field v"),
    ],
    ids=range(6),
)
def test_a_damaged_line_is_named_or_skipped(line, key, reason):
    put("a.jsonl", '\n{"v": 1}\r\n\r\n{"v": 2}\n' + line)
    with pytest.raises(dlio.DlioError, match=rf"a\.jsonl .* offset 22: line 5 starts there, and {reason}"):
        load(dataset={"key": key})
    assert sorted(load(dataset={"key": key}, reader={"on_error": "skip", "batch_size": 3})) == [0, 1]
    if not key:
        assert len(load(reader={"verify": "none"})) == 3


@pytest.mark.parametrize("text", [json.dumps(ROWS, indent=2), json.dumps(ROWS[0], indent=2), '[{"a": 1},\n{"a": 2}]'])
def test_a_pretty_printed_document_is_refused(text):
    put("a.jsonl", text)
    with pytest.raises(UsageError, match=r"a\.jsonl is not JSON Lines.*pretty-printed"):
        load(dataset={"format": "jsonl"})


def test_a_key_that_no_line_has_lists_the_fields():
    put("a.jsonl", '{"text": "a", "meta": {"url": "b"}}\n')
    with pytest.raises(UsageError, match=r"Set dataset\.key to one of: text, meta, meta\.url"):
        load(dataset={"key": "txt"})


def assert_lists_are_read(reader, **storage):
    values = [list(range(row % 50)) for row in range(300)]
    put_values("a.jsonl", values)
    found = load(dataset={"key": "v"}, reader=reader | {"batch_size": 16}, storage=storage)
    assert_samples(found, [np.array(value, np.int64) for value in values])


def test_every_engine_reads_them(engine):
    assert_lists_are_read({"transfer_size": 4096, "computation_threads": 2}, engine=engine)


@pytest.mark.usefixtures("direct_reads")
def test_direct_reads():
    assert_lists_are_read({"odirect": True})


@pytest.mark.parametrize(("name", "key"), [("a.jsonl", None), ("a.jsonl", "v"), ("a.jsonl.zst", None), ("a.txt", None)])
def test_an_imitation_reads_as_much(name, key):
    rng = np.random.default_rng(0)
    rows = [{"v": rng.integers(0, 9999, 8).tolist(), "text": rng.bytes(rng.integers(2000)).hex()} for _ in range(300)]
    put(name, PACKERS.get(Path(name).suffix, bytes)("".join(json.dumps(row) + "\r\n" for row in rows).encode()))
    imitation = answer("inspect", "data", *([f"dataset.key={key}"] if key else []), via=this_process)["imitation"]
    dlio.generate(workload("like", dataset=imitation))
    assert run("like")["io"]["bytes_read"] == pytest.approx(run()["io"]["bytes_read"], rel=0.05)


@pytest.mark.parametrize("suffix", ["", ".zst"])
def test_ranks_read_together(running_ranks, suffix):
    for number in range(2):
        text = "".join(json.dumps({"v": list(range(row))}) + "\n" for row in range(40))
        put(f"{number}.jsonl{suffix}", PACKERS.get(suffix, bytes)(text.encode("utf_16" if number else "utf_8")))
    train = answer("run", "dataset.key=v", "reader.file_access=collective", ranks=2, via=running_ranks)["train"]
    assert (train["samples"], train["sample_bytes"]) == (80, 2 * 8 * sum(range(40)))


def random_value(rng, depth=0):
    kind = rng.randrange(7 if depth < 3 else 5)
    if kind == 0:
        return "".join(rng.choices('ab /"\\\n\t\x01\x7fé語😀', k=rng.randrange(20)))
    if kind == 1:
        return rng.randint(-(10 ** rng.randrange(19)), 10 ** rng.randrange(19))
    if kind == 2:
        return rng.uniform(-1, 1) * 10.0 ** rng.randint(-40, 40)
    if kind == 3:
        return rng.choice([True, False, None, float("inf"), -float("inf"), float("nan"), -0.0])
    if kind == 4:
        return np.random.default_rng(rng.getrandbits(9)).normal(size=rng.choices([1, 2], k=rng.randrange(4))).tolist()
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return items if kind == 5 else dict(zip(rng.choices(["v", "w", "é", ""], k=len(items)), items, strict=True))


def field_of(text, lines, delivery):
    samples = table(1)
    samples[0, LENGTH] = 4 * len(text)
    out = np.empty(4 * len(text), np.uint8)
    jsontext.FieldReader(b"v", delivery, 1, True).decode(samples, lines, text, out)
    return out[: samples[0, LENGTH]]


@pytest.mark.parametrize("seed", range(4))
def test_the_parser_agrees_with_pythons_on_sound_and_changed_lines(seed):
    rng = random.Random(seed)
    for _ in range(2500):
        row = {"w": random_value(rng), "v": random_value(rng)}
        separators = rng.choice([(",", ":"), (" ,\t", " : ")])
        line = bytearray(json.dumps(row, ensure_ascii=rng.random() < 0.5, separators=separators).encode())
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(line))
            line[at : at + rng.randrange(2)] = rng.choices(b'{}[]",:\\ 019-+.eEun\x00\xc3\xff', k=rng.randrange(2))
        text = np.frombuffer(line, np.uint8)
        lines = table(1)
        lines[0, LENGTH] = len(line)
        assert (line_kernel.count_utf8(text)[1] == 0) == (line.decode(errors="ignore").encode() == line)
        (holds,), (shape,) = jsontext.survey(text, lines, b"v")
        try:
            row = json.loads(line.decode())
        except ValueError:
            assert not holds, line
            with pytest.raises(CorruptDataError):
                jsontext.LineChecker().decode(table(1), lines, text, text)
            with pytest.raises(CorruptDataError):
                field_of(text, lines, jsontext.Delivery.BYTES)
            continue
        jsontext.LineChecker().decode(table(1), lines, text, text)
        assert (holds == jsontext.Holds.NOTHING) == ("v" not in row), line
        if holds == jsontext.Holds.STRING:
            wanted = re.sub("[\ud800-\udfff]", "\ufffd", row["v"])
            assert field_of(text, lines, jsontext.Delivery.BYTES).tobytes() == wanted.encode(), line
        elif holds >= jsontext.Holds.NUMBERS:
            is_float = holds & jsontext.Holds.FRACTION
            wanted = np.array(row["v"], np.float64 if is_float else np.int64)
            found = field_of(text, lines, jsontext.Delivery.FLOATS if is_float else jsontext.Delivery.INTEGERS)
            np.testing.assert_array_equal(found.view(wanted.dtype).reshape(shape[shape > 0]), wanted, strict=True)
        elif holds in (jsontext.Holds.OTHER, jsontext.Holds.EMPTY_LIST):
            assert repr(json.loads(field_of(text, lines, jsontext.Delivery.BYTES).tobytes())) == repr(row["v"]), line


def test_a_long_string_needs_no_more_room_than_its_line():
    rng = random.Random(0)
    parts = ["a", "plain " * 7, "é", "語" * 20, "😀", r"\n", r"\"", r"\\", r"\u00e9", r"\ud83d", r"\ude00"]
    for _ in range(2000):
        first, last = ("".join(rng.choices(parts, k=rng.randrange(20))) for _ in range(2))
        line = (f'{{"v":"{first}","v":"{last}"}}' if rng.randrange(2) else f'{{"v":"{last}"}}').encode()
        lines = table(1)
        lines[0, LENGTH] = len(line)
        samples = lines.copy()
        out = np.zeros(len(line) + 64, np.uint8)
        reader = jsontext.FieldReader(b"v", jsontext.Delivery.BYTES, 1, False)
        reader.decode(samples, lines, np.frombuffer(line, np.uint8), out)
        wanted = re.sub("[\ud800-\udfff]", "\ufffd", json.loads(line)["v"])
        assert out[: samples[0, LENGTH]].tobytes() == wanted.encode(), line
        assert not out[len(line) :].any()
