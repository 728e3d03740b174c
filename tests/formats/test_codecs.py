"""Zstandard in files that are compressed whole, against the zstandard package."""

import io
import struct
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import zstandard

from dlio.errors import DlioError
from dlio.formats import codecs

SKIPPABLE = struct.pack("<II", 0x184D2A53, 7) + b"comment"


def inflate(packed, feed_bytes=1 << 20, take_bytes=1 << 20):
    inflater = codecs.Inflater("data.zst", codecs.sniff(packed[:10]), len(packed))
    out = np.empty(take_bytes, np.uint8)
    while not inflater.finished:
        if written := inflater.take_into(out):
            yield out[:written].tobytes()
        elif not inflater.finished:
            inflater.feed(np.frombuffer(packed[inflater.offset : inflater.offset + feed_bytes], np.uint8))


@pytest.mark.parametrize("seed", range(20))
def test_frames_of_every_kind_are_read_however_the_input_is_cut(seed):
    rng = np.random.default_rng(seed)
    largest = 300 if seed % 2 else 1_500_000
    parts = [rng.integers(0, rng.choice([1, 4, 256]), rng.integers(largest), np.uint8).tobytes() for _ in range(4)]
    packed = b""
    for part in [*parts, b""]:
        checksum, size, skippable = rng.random(3) < 0.5
        packed += SKIPPABLE * int(skippable)
        packed += zstandard.ZstdCompressor(1, write_checksum=checksum, write_content_size=size).compress(part)
    steps = rng.integers(1, 8 if seed % 2 else largest, 2).tolist()
    assert b"".join(inflate(packed, *steps)) == b"".join(parts)


def test_a_cut_or_changed_frame_is_damage():
    packed = zstandard.ZstdCompressor(write_checksum=True).compress(bytes(range(100)) * 3)
    for damaged in [*(packed[:end] for end in range(4, len(packed))), packed[:-1] + b"?", packed + b"and more"]:
        with pytest.raises(DlioError, match=r"data\.zst is truncated or corrupt at offset"):
            list(inflate(damaged))


def test_a_bomb_is_refused_in_little_memory():
    block = (128 << 13 | 1 << 1).to_bytes(3, "little") + b"a"  # 128 KiB of one byte
    tracemalloc.start()
    try:
        with pytest.raises(DlioError, match="expands to"):
            sum(map(len, inflate(zstandard.FRAME_HEADER + b"\0\x50" + block * 10_000)))
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_the_library_reads_what_is_written():
    blocks = [bytes([i]) * 1000 + np.random.default_rng(i).bytes(1000) for i in range(3)]
    file = io.BytesIO()
    codecs.write_compressed(SimpleNamespace(write=file.write), blocks, "zstd", 4, None)
    with zstandard.open(io.BytesIO(file.getvalue())) as reader:
        assert reader.read() == b"".join(blocks)
