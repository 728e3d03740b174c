import zlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dlio._native import prng, tfrecord
from dlio._native.content import Content

MASK = 2**64 - 1


def filled(length, key=1, sample=0, offset=0, size=2**40):
    out = np.empty(length, np.uint8)
    Content(key).fill(out, sample, offset, size)
    return out.tobytes()


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


@given(st.integers(0, MASK), st.integers(0, 2**48), st.integers(0, 2**36), st.integers(0, 40))
def test_bytes_match_a_plain_reference(key, sample, offset, length):
    start = mix(key + (sample + 1) * 0x9E3779B97F4A7C15 & MASK)
    states = (start + word * 0xA0761D6478BD642F & MASK for word in range(offset // 8, offset // 8 + 7))
    products = (state * (state ^ mix(start)) for state in states)
    words = b"".join((product >> 64 ^ product & MASK).to_bytes(8, "little") for product in products)
    assert filled(length, key, sample, offset) == words[offset % 8 :][:length]


def test_a_fill_runs_on_into_the_next_samples():
    assert filled(30, sample=4, offset=3, size=13) == b"".join(filled(13, sample=i) for i in (4, 5, 6))[3:33]


def test_bytes_are_unique_and_do_not_compress():
    data = filled(1 << 20, size=4096) + filled(1 << 20, key=2, size=4096)
    assert len(np.unique(np.frombuffer(data, np.uint64))) == len(data) // 8
    assert len(zlib.compress(data, 9)) > len(data)


def test_normals_are_standard_and_depend_only_on_their_counter():
    many = np.empty(100_000)
    few = np.empty(2)
    prng.normals(many, 5, np.arange(len(many)))
    prng.normals(few, 5, np.array([77, 3]))
    assert few.tolist() == [many[77], many[3]]
    assert abs(many.mean()) < 0.01
    assert abs(many.std() - 1) < 0.01
    assert 0.04 < (abs(many) > 2).mean() < 0.05


def test_an_empty_record_is_packed():
    out = np.empty(1024, np.uint8)
    assert tfrecord.RecordEncoder(Content(1), 0, np.zeros(1, np.int64)).pack(out) == tfrecord.record_bytes(
        np.zeros(1, np.int64)
    )
