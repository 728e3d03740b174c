"""The kernels for HDF5's chunks, with zlib and NumPy as the oracles."""

import itertools
import zlib

import numpy as np
import pytest

from dlio._native import chunks, inflate, unzstd
from dlio._native.columns import AT, LENGTH, OFFSET, ROW, SAMPLE, SKIPPED, table
from dlio.errors import CorruptDataError

DEFLATE = 1
SHUFFLE = 2
GUARD_BYTES = 64


def inflated(data, room, through_python):
    """Return what `data` decompresses to, or None. Nothing may be written beyond `room`."""
    out = np.full(room + GUARD_BYTES, 0xA5, np.uint8)
    size = inflate.decompress(np.frombuffer(data, np.uint8), out[:room], through_python)
    assert (out[room:] == 0xA5).all()
    return None if size < 0 else out[:size].tobytes()


def streams(rng, count):
    for _ in range(count):
        size = int(2 ** rng.uniform(0, 17))
        plain = rng.integers(0, 2 ** rng.integers(9), size, np.uint8).repeat(rng.choice([1, 1, 7]))[:size].tobytes()
        packer = zlib.compressobj(rng.integers(10), wbits=rng.integers(9, 16), strategy=rng.integers(5))
        yield plain, packer.compress(plain) + packer.flush()


def test_the_installed_isal_is_called_without_the_gil():
    assert inflate.HAS_C_FUNCTIONS
    assert unzstd.HAS_C_FUNCTIONS


@pytest.mark.parametrize("through_python", [False, True])
def test_a_stream_is_decompressed_if_it_fits(through_python):
    for plain, packed in streams(np.random.default_rng(0), 200):
        assert inflated(packed, len(plain), through_python) == plain
        assert inflated(packed + b"padding", len(plain) + 9, through_python) == plain
        assert inflated(packed, len(plain) - 1, through_python) is None


@pytest.mark.parametrize("through_python", [False, True])
def test_damage_never_gives_other_bytes(through_python):
    rng = np.random.default_rng(1)
    for plain, packed in streams(rng, 300):
        for kept in (rng.integers(len(packed)), len(packed) - rng.integers(1, 6)):
            assert inflated(packed[:kept], len(plain), through_python) is None
        assert inflated(packed[:-1] + bytes([packed[-1] ^ 1]), len(plain), through_python) is None
        flipped = bytearray(packed)
        flipped[rng.integers(len(packed))] ^= 1 << rng.integers(8)
        found = inflated(bytes(flipped), len(plain), through_python)
        assert found in (None, plain) or found == zlib.decompress(flipped)


def shuffled(data, item_bytes):
    return np.frombuffer(data, np.uint8).reshape(-1, item_bytes).T.tobytes()


def stored(values, chunk, filters, rng):
    """Return the bytes and the pieces of an array's chunks. Some chunks skip some filters."""
    padded = np.pad(values, [(0, -length % step) for length, step in zip(values.shape, chunk, strict=True)])
    corners = list(
        itertools.product(*(range(0, length, step) for length, step in zip(values.shape, chunk, strict=True)))
    )
    pieces = table(len(corners))
    raw = b""
    for piece, corner in zip(pieces, corners, strict=True):
        data = padded[tuple(slice(at, at + step) for at, step in zip(corner, chunk, strict=True))].tobytes()
        piece[SKIPPED] = rng.choice([0, 0, 1, 2, 3])
        for step, number in enumerate(filters):
            if not piece[SKIPPED] >> step & 1:
                data = zlib.compress(data) if number == DEFLATE else shuffled(data, values.itemsize)
        piece[[AT, OFFSET, LENGTH, SAMPLE]] = len(raw), len(raw), len(data), corner[0]
        raw += data
    return np.frombuffer(raw, np.uint8).copy(), pieces


def assemble(values, chunk, filters, raw, pieces, out):
    grid = chunks.ChunkGrid(values.shape[1:], chunk, values.itemsize, filters)
    samples = table(len(values))
    samples[:, ROW] = np.arange(len(values))
    samples[:, AT] = samples[:, ROW] * grid.sample_bytes
    chunks.assemble(raw, pieces, samples, out, [grid], np.zeros(len(values), np.int64))


@pytest.mark.parametrize("filters", [(), (DEFLATE,), (SHUFFLE,), (SHUFFLE, DEFLATE)])
def test_samples_are_built_from_any_grid(filters):
    rng = np.random.default_rng(2)
    for _ in range(100):
        shape = rng.integers(1, 9, rng.integers(1, 5)).tolist()
        values = rng.integers(0, 2**16, shape).astype(rng.choice(["u1", "u2", "f4", "u8", "S3"]))
        tile = shape[1:] if rng.integers(2) else rng.integers(2, 10, len(shape) - 1).tolist()
        chunk = (int(rng.integers(1, 4)), *tile)
        out = np.zeros(values.nbytes, np.uint8)
        assemble(values, chunk, filters, *stored(values, chunk, filters, rng), out)
        assert out.tobytes() == values.tobytes()


def test_a_damaged_chunk_is_named_and_tables_are_checked():
    values = np.arange(600, dtype=np.uint16).reshape(6, 100)
    raw, pieces = stored(values, (1, 50), (DEFLATE,), np.random.default_rng(3))
    out = np.zeros(values.nbytes, np.uint8)
    for arguments in ((raw[:-1], pieces, out), (raw, pieces[:-1], out), (raw, pieces, out[:-1])):
        with pytest.raises(ValueError, match=r"not in the buffer|too few pieces|no room"):
            assemble(values, (1, 50), (DEFLATE,), *arguments)
    pieces[7, LENGTH] -= 1
    with pytest.raises(CorruptDataError) as caught:
        assemble(values, (1, 50), (DEFLATE,), raw, pieces, out)
    assert (caught.value.piece, caught.value.offset) == (7, pieces[7, OFFSET])
