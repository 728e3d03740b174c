"""The kernel that decodes Parquet's pages. The oracle is the Python values that pyarrow reads from the same file."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dlio
from dlio._native.parquet import Pages
from dlio.errors import CorruptDataError
from dlio.formats.parquet import compression as codecs
from dlio.formats.parquet import kernel
from dlio.formats.parquet.footer import CODECS as CODEC_NUMBERS
from dlio.formats.tables.groups import Groups
from tests.support import flip, load, run, workload

NUMBERS = [pa.type_for_alias(name) for name in ("bool", "int8", "uint16", "int32", "uint32", "int64", "f4", "f8")]
LEAVES = [*NUMBERS, pa.float16(), pa.binary(), pa.string(), pa.binary(3), pa.binary(1500)]
CODECS = ("none", "snappy", "lz4", "zstd", "gzip")
READERS = (
    {"access": "stream", "batch_size": 70, "read_threads": 2},
    {"access": "indexed", "batch_size": 900, "read_threads": 1},
    {"access": "indexed", "batch_size": 200, "read_threads": 2, "sample_shuffle": "seed"},
)


@pytest.fixture
def by_pyarrow(monkeypatch):
    """The groups that pyarrow has decoded during epochs."""
    groups = []
    decode = Groups.rows

    def counted(self, task, file):
        groups.extend(task.groups)
        return decode(self, task, file)

    monkeypatch.setattr(Groups, "rows", counted)
    return groups


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_type(rng, depth=0):
    form = rng.integers(8) if depth < 2 else 7
    if form < 2:
        return pa.list_(random_type(rng, depth + 1))
    if form == 2:
        return pa.struct([(name, random_type(rng, depth + 1)) for name in "ab"])
    if form == 3 and not depth:
        return pa.list_(pick(rng, NUMBERS), 5)
    return pick(rng, LEAVES[: -1 if depth else None])


def random_values(rng, kind, count, nulls):
    if pa.types.is_struct(kind):
        members = [random_values(rng, member.type, count, nulls) for member in kind]
        values = [dict(zip("ab", pair, strict=True)) for pair in zip(*members, strict=True)]
    elif kind.num_fields:
        lengths = np.full(count, 5) if pa.types.is_fixed_size_list(kind) else rng.integers(0, pick(rng, (3, 12)), count)
        flat = random_values(rng, kind.value_type, int(lengths.sum()), nulls)
        values = [flat[end - length : end] for length, end in zip(lengths, lengths.cumsum(), strict=True)]
    else:
        distinct = pick(rng, (1, 5, 300, count + 1))
        if kind in (pa.binary(), pa.string()):
            pool = [rng.bytes(length).hex() for length in rng.integers(0, 20, distinct)]
        elif pa.types.is_fixed_size_binary(kind):
            pool = [rng.bytes(kind.byte_width) for _ in range(distinct)]
        else:
            pool = list(rng.integers(-500, 500, distinct).astype(kind.to_pandas_dtype()))
        numbers = rng.integers(distinct, size=count).repeat(pick(rng, (1, 20)))[:count]
        values = [pool[number] for number in numbers]
    absent = (rng.random(count) < nulls).repeat(pick(rng, (1, 30)))[:count]
    return [None if is_null else value for value, is_null in zip(values, absent, strict=True)]


def leaf_bytes(value, kind):
    """Return the bytes that each leaf of a type has in a value."""
    if pa.types.is_struct(kind):
        return [part for member in kind for part in leaf_bytes(value and value[member.name], member.type)]
    if kind.num_fields:
        absent = [None] * kind.list_size if pa.types.is_fixed_size_list(kind) else []
        elements = [leaf_bytes(element, kind.value_type) for element in value or absent]
        return list(map(b"".join, zip(*elements, strict=True))) or [b""] * len(leaf_bytes(None, kind.value_type))
    if pa.types.is_fixed_size_binary(kind):
        return [value or bytes(kind.byte_width)]
    if kind.num_buffers == 3:
        return [value.encode() if isinstance(value, str) else value or b""]
    if value is None:
        value = np.nan if pa.types.is_floating(kind) else 0
    return [np.array(value, kind.to_pandas_dtype()).tobytes()]


def assert_as_pyarrow_reads(path, reader):
    table = pq.read_table(path)
    columns = [[b"".join(leaf_bytes(value, column.type)) for value in column.to_pylist()] for column in table.columns]
    ours = [sample.tobytes() for _, sample in sorted(load(path, reader=reader).items())]
    assert ours == list(map(b"".join, zip(*columns, strict=True)))


def random_table(rng, rows, kinds):
    fields = [pa.field("id", pa.int32(), nullable=False)] if len(kinds) > 1 else []
    arrays = [pa.array(range(rows), pa.int32())] * len(fields)
    for number, kind in enumerate(kinds):
        nulls = pick(rng, (0, 0, 0.02, 0.4))
        fields.append(pa.field(f"c{number}", kind, nullable=bool(nulls or rng.integers(2))))
        arrays.append(pa.array(random_values(rng, kind, rows, nulls), kind))
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def random_options(rng):
    return {
        "compression": pick(rng, CODECS),
        "use_dictionary": bool(rng.integers(3)),
        "dictionary_pagesize_limit": pick(rng, (100, 1 << 20)),  # A full dictionary is followed by plain pages.
        "data_page_version": pick(rng, ("1.0", "2.0")),
        "data_page_size": pick(rng, (200, 5000, 1 << 20)),
        "write_batch_size": pick(rng, (37, 1024)),
        "row_group_size": pick(rng, (90, 1000)),
        "write_page_checksum": bool(rng.integers(2)),
    }


@pytest.mark.parametrize("seed", range(60))
def test_any_table_that_pyarrow_writes(seed, by_pyarrow):
    rng = np.random.default_rng(seed)
    table = random_table(rng, 700, [random_type(rng) for _ in range(pick(rng, (1, 1, 2, 4)))])
    pq.write_table(table, "a.parquet", **random_options(rng))
    assert_as_pyarrow_reads("a.parquet", READERS[seed % 3])
    assert not by_pyarrow


@pytest.mark.parametrize("compression", ["uncompressed", "snappy", "zstd", "gzip", "lz4"])
def test_a_table_that_polars_writes(compression, by_pyarrow):
    rng = np.random.default_rng(len(compression))
    kinds = [*NUMBERS, pa.string(), pa.binary(), pa.list_(pa.int32()), pa.list_(pa.string()), pa.list_(pa.float32(), 5)]
    frame = polars.from_arrow(random_table(rng, 600, kinds))
    frame.write_parquet("a.parquet", compression=compression, row_group_size=250, data_page_size=500)
    assert_as_pyarrow_reads("a.parquet", READERS[0])
    assert not by_pyarrow


def test_byte_stream_split(by_pyarrow):
    kinds = [*NUMBERS[1:], pa.float16(), pa.binary(3)]
    table = random_table(np.random.default_rng(0), 300, kinds)
    pq.write_table(table, "a.parquet", use_dictionary=False, column_encoding="BYTE_STREAM_SPLIT")
    assert_as_pyarrow_reads("a.parquet", READERS[0])
    assert not by_pyarrow


@pytest.mark.parametrize("footer_is_heeded", [True, False])
def test_other_encodings_go_to_pyarrow(footer_is_heeded, by_pyarrow, monkeypatch):
    if not footer_is_heeded:  # as if it did not list the encodings
        monkeypatch.setattr(kernel, "_ENCODINGS", -1)
    table = random_table(np.random.default_rng(0), 300, [pa.int64(), pa.string()])
    encodings = {"c0": "DELTA_BINARY_PACKED", "c1": "DELTA_BYTE_ARRAY"}
    pq.write_table(table, "a.parquet", use_dictionary=False, column_encoding=encodings, row_group_size=100)
    assert_as_pyarrow_reads("a.parquet", READERS[1])
    assert sorted(by_pyarrow) == [0, 1, 2]


def varint(number):
    return bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])


def page(kind, data, field, values, encoding, size=None):
    """Return a page. `field` is the number, in Thrift, of the header for its `kind`."""
    figures = (kind, size or len(data), len(data))
    outer, inner = (b"".join(b"\x15" + varint(2 * one) for one in part) for part in (figures, (values, encoding)))
    return outer + bytes([(field - 3) << 4 | 12]) + inner + b"\0\0" + data


def decoded(pages, leaf, codec, count):
    """Return what the kernel makes of a required column. `leaf` has its physical type and its three widths."""
    raw = np.frombuffer(bytearray(pages), np.uint8)
    chunks = np.array([[[0, len(raw), codec, count, 0]]])
    found = Pages(raw, np.array([[*leaf, 0, 0, 0, 0]]), chunks, np.array([0, count]))
    return found.rows(count * leaf[-1], 1, lambda size: np.empty(size, np.uint8), print, verify=True).data.tobytes()


def through_kernel(stream, size, codec=1):
    """Return what the kernel makes of a stream of Snappy or another codec, as a page of one value."""
    try:
        return decoded(page(0, stream, 5, 1, 0, size), [7, size, size, size], codec, 1)
    except CorruptDataError:
        return None


def by_the_library(stream, size):
    try:
        return pa.Codec("snappy").decompress(stream, size, asbytes=True)
    except OSError:
        return None


def repetitive(rng):
    words = [rng.bytes(length) for length in rng.integers(1, pick(rng, (4, 12, 200)), 40)]
    return b"".join(pick(rng, words) * pick(rng, (1, 1, 1, 30)) for _ in range(pick(rng, (1, 30, 600))))


@pytest.mark.parametrize("seed", range(20))
def test_lz4_sound_and_damaged(seed):
    """The library takes a block that gives too few bytes, so it is the oracle only for those that the kernel takes."""
    rng = np.random.default_rng(seed)
    data = repetitive(rng)
    codec = pa.Codec("lz4_raw")
    block = codec.compress(data, asbytes=True)
    assert through_kernel(block, len(data), 7) == data
    assert through_kernel(block, len(data) + 1, 7) is None
    for place in rng.integers(0, len(block), 50):
        changed = block[:place] + rng.bytes(1) + block[place + 1 :]
        if found := through_kernel(changed, len(data), 7):
            with suppress(OSError):  # It also refuses a copy in a block's last bytes.
                assert found == codec.decompress(changed, len(data), asbytes=True)
        assert through_kernel(block[:place], len(data), 7) is None


@pytest.mark.parametrize("seed", range(20))
def test_snappy_sound_and_damaged(seed):
    rng = np.random.default_rng(seed)
    data = repetitive(rng)
    stream = pa.Codec("snappy").compress(data, asbytes=True)
    assert through_kernel(stream, len(data)) == data
    for place in rng.integers(len(varint(len(data))), len(stream), 50):
        changed = stream[:place] + rng.bytes(1) + stream[place + 1 :]
        assert through_kernel(changed, len(data)) == by_the_library(changed, len(data))
        assert through_kernel(stream[:place], len(data)) is None


def test_a_snappy_copy_with_an_offset_of_four_bytes():
    literal = bytes(range(50))
    stream = varint(260) + (b"\xc4" + literal + b"\x3b\x28\0\0\0") * 4
    assert through_kernel(stream, 260) == (literal + literal[10:25]) * 4


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip", "lz4"])
def test_damage_in_any_byte_of_the_pages_is_an_error_or_other_values(compression):
    rng = np.random.default_rng(1)
    table = random_table(rng, 40, [pa.int8(), pa.list_(pa.float32(), 5), pa.bool_()])
    pq.write_table(table, "a.parquet", compression=compression, write_statistics=False)
    path = Path("a.parquet")
    sound = path.read_bytes()
    errors = []
    for offset in rng.integers(4, len(sound) - 8 - pq.read_metadata(path).serialized_size, 12):
        path.write_bytes(sound)
        flip(path, offset)
        try:
            assert len(load(path, dataset={"index_cache": False})) == 40
        except dlio.DlioError as error:
            errors.append(str(error))
    assert errors
    assert all("a.parquet is truncated or corrupt at offset" in error for error in errors)


@pytest.mark.parametrize("name", ["zstd", "gzip"])
def test_a_library_fills_a_page_exactly_or_fails(name):
    data = np.random.default_rng(0).integers(0, 9, 3000, np.uint8)
    frames = (pa.Codec(name).compress(part, asbytes=True) for part in np.split(data, 2))
    stored = np.frombuffer(b"".join(frames), np.uint8)
    out = np.zeros(3001, np.uint8)
    assert codecs.expand(CODEC_NUMBERS[name], stored, out[:3000])
    assert (out[:3000] == data).all()
    assert not codecs.expand(CODEC_NUMBERS[name], stored, out[:2999])
    assert not codecs.expand(CODEC_NUMBERS[name], stored, out)
    assert not codecs.expand(CODEC_NUMBERS[name], stored[:-20], out[:3000])


@pytest.mark.parametrize("bits", range(1, 33))
def test_indices_of_every_width(bits):
    entries = np.random.default_rng(bits).integers(0, 2**31, min(2**bits, 5000), np.int32)
    indices = np.random.default_rng(bits).integers(0, len(entries), 203)
    packed = sum(int(index) << bits * place for place, index in enumerate(indices)).to_bytes(26 * bits, "little")
    pages = page(2, entries.tobytes(), 7, len(entries), 0) + page(0, bytes([bits, 2 * 26 + 1]) + packed, 5, 203, 8)
    assert decoded(pages, [1, 4, 4, 4], 0, 203) == entries[indices].tobytes()


def test_rows_that_share_an_entry_of_a_dictionary_do_not_share_memory():
    pq.write_table(pa.table({"text": ["ab" * 900, "cd" * 900, "ab" * 900]}), "a.parquet", compression="none")
    samples = load("a.parquet")
    assert not np.shares_memory(samples[0], samples[2])
    assert all(sample.flags.writeable for sample in samples.values())


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_numbers_are_aligned_wherever_their_page_lies(version):
    for rows in range(60, 68):
        table = pa.table({"x": [[0.5] * length for length in range(rows)]})
        pq.write_table(table, f"{rows}.parquet", use_dictionary=False, compression="none", data_page_version=version)
    assert all(sample.flags.aligned for sample in load(".").values())


@pytest.mark.parametrize("reader", READERS)
def test_damage_in_strings_loses_only_its_row_group(reader):
    texts = [f"text {number}" * (number % 4 + 1) for number in range(40)]
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False, "row_group_size": 10}
    pq.write_table(pa.table({"text": texts, "number": range(40)}), "a.parquet", **options)
    path = Path("a.parquet")
    flip(path, path.read_bytes().index(b"text 15") - 1)  # in its length
    kept = [number for number in range(40) if not 10 <= number < 20]
    skip = reader | {"on_error": "skip"}
    for _ in range(2):  # The second time, the index is from the cache.
        left = load(path, reader=skip, dataset={"key": "text"})
        assert {number: sample.tobytes().decode() for number, sample in left.items()} == {n: texts[n] for n in kept}
        with pytest.raises(
            dlio.DlioError, match=r"a\.parquet is truncated or corrupt at offset \d+: its rows 10 to 19"
        ):
            dlio.Loader(workload(path, reader=reader, dataset={"key": "text"}))
    assert sorted(load(path, reader=skip, dataset={"key": ["number", "text"]})) == kept
    assert run(path, reader=skip)["train"]["samples_skipped"] == 10
