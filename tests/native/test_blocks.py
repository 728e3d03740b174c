"""The KV cache's kernels, against plain references."""

import lzma
import os
import zlib
from collections import OrderedDict
from pathlib import Path
from random import Random

import numpy as np
import pytest

from dlio._native.blocks import BlockPaths, BlockWriter, fill_block, hashes_of, seal_of, wrong_offset
from dlio._native.lru import LruIndex
from dlio.errors import DamagedError


def block(hash_, size, offset=0):
    data = np.empty(size, np.uint8)
    fill_block(data, hash_, offset)
    return data


@pytest.mark.parametrize("seed", range(20))
def test_the_index_does_what_an_ordered_dictionary_does(seed):
    random = Random(seed)
    capacity = random.choice([9, 100, 3000])
    known = [0, 2**64 - 1, *(random.getrandbits(64) for _ in range(random.choice([10, 900])))]
    index = LruIndex(capacity)
    held = OrderedDict()
    for _ in range(300):
        hashes = random.choices(known, k=random.randrange(8))
        assert index.prefix(hashes) == next((n for n, each in enumerate(hashes) if each not in held), len(hashes))
        if random.random() < 0.3:
            index.use(hashes)
            for each in filter(held.__contains__, hashes):
                held.move_to_end(each)
            continue
        size = random.randint(1, 9)
        added = []
        evicted = []
        for each in hashes:
            if each not in held:
                held[each] = size
                added.append(each)
            held.move_to_end(each)
            while sum(held.values()) > capacity:
                evicted.append(held.popitem(last=False)[0])
        assert index.insert(hashes, size) == (added, evicted)
        assert (index.count, index.held_bytes) == (len(held), sum(held.values()))
    with pytest.raises(ValueError, match="cannot be in a cache"):
        index.insert([1], capacity + 1)


def test_any_part_of_a_block_has_the_same_bytes_and_any_changed_bit_is_found():
    random = Random(1)
    whole = block(7, 20_000)
    assert wrong_offset(whole, 7) == -1
    assert wrong_offset(whole, 8) >= 0
    for _ in range(300):
        start = random.randrange(len(whole))
        length = random.randint(1, len(whole) - start)
        assert (block(7, length, start) == whole[start : start + length]).all()
        changed = whole[: start + length].copy()
        changed[start] ^= 1 << random.randrange(8)
        assert wrong_offset(changed, 7) == start


def test_blocks_neither_compress_nor_repeat():
    data = b"".join(block(each, 1 << 17).tobytes() for each in hashes_of(1, np.arange(8, dtype=np.uint64)))
    assert min(len(zlib.compress(data)), len(lzma.compress(data, preset=1))) >= len(data)
    assert len(np.unique(np.frombuffer(data, np.uint64))) == len(data) // 8


def test_a_file_has_a_temporary_name_until_it_is_whole():
    os.mkdir("folder")
    paths = BlockPaths("folder", 5, 2, subfolders=True)
    paths.assign([1], [0xAB << 56], 5000)
    final = Path(f"folder/ab/ab00000000000000{seal_of(5, 0xAB << 56):016x}.bin")
    assert paths[1] == paths.path_of(0xAB << 56) == str(final)
    writer = BlockWriter(paths, 0, renames=True, syncs=False, evicts=True)
    buffer = np.empty(4096, np.uint8)
    writer.write(np.array([[1, 0, 4096, 0, 0, 0]]), buffer)
    assert list(final.parent.iterdir()) == [final.with_suffix(".tmp")]
    writer.write(np.array([[1, 0, 904, 4096, 0, 0]]), buffer)
    assert list(final.parent.iterdir()) == [final]
    data = np.fromfile(final, np.uint8)
    assert (data == block(0xAB << 56, 5000)).all()
    data[4500] ^= 1
    with pytest.raises(DamagedError, match=f"{final} is corrupt at offset 4500"):
        paths.verify(np.array([[1, 4000, 1000, 4000, 0, 0]]), data)


@pytest.mark.parametrize("row", [[2, 0, 1, 0], [0, 0, 101, 0], [0, 0, 1, -1], [0, 0, 0, 0], [0, 0, 60, 0]])
def test_a_piece_outside_its_block_or_its_buffer_is_refused(row):
    paths = BlockPaths("folder", 5, 2, subfolders=False)
    paths.assign([0], [1], 100)
    pieces = np.array([[*row, 0, 0]])
    buffer = np.zeros(50, np.uint8)
    for call in (paths.verify, BlockWriter(paths, 0, renames=False, syncs=False, evicts=False).write):
        with pytest.raises(ValueError, match="request 0"):
            call(pieces, buffer)
