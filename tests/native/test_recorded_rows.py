"""The kernel that goes through a recording's rows, beside plain Python."""

import random
import struct
from collections import Counter

import numpy as np
import pytest

from dlio._native.recorded_rows import ROW_BYTES, RowTally
from dlio.traces.model import UNKNOWN, Events, Op

_ROW = struct.Struct("<qqQqqiI")
_NAME_ROW = struct.Struct("<QHH32sI")
_NAME = 128
_TEXT = 129


def _name_rows(hashed, name, before=b""):
    shared = max(length for length in range(len(before) + 1) if name.startswith(before[:length]))
    starts = range(shared + 32, len(name), 44)
    parts = (name[start : start + 44].ljust(44, b"\0") + struct.pack("<I", _TEXT) for start in starts)
    return _NAME_ROW.pack(hashed, len(name), shared, name[shared:], _NAME) + b"".join(parts)


def _events(data):
    tally = RowTally()
    rows = np.frombuffer(data, np.uint8)
    events = Events.of(len(rows) // ROW_BYTES)
    tids = tally.survey(rows, len(events))[1]
    return tally, events[: tally.fill(rows, 5, {tid: tid for tid in tids}, events)]


@pytest.mark.parametrize("seed", range(3))
def test_events_get_their_files_and_those_without_a_name_are_left_out(seed):
    chance = random.Random(seed)
    # Hashes that share their low bits collide in the table.
    hashes = [chance.getrandbits(40) << 6 * seed for _ in range(700)]
    names = {hashed: b"/" * chance.randrange(90) + chance.randbytes(chance.randrange(1, 120)) for hashed in hashes}
    pieces = 2 * hashes
    for _ in range(3000):
        op = chance.choice([op for op in Op if op != Op.RENAME])
        numbers = (chance.randrange(1 << 40), chance.randrange(1 << 40), chance.randrange(-50, 1000))
        hashed = chance.choice([*names, *[7] * 50])
        pieces.append(_ROW.pack(chance.getrandbits(50), 9, hashed, *numbers, chance.randrange(3) << 8 | op))
    chance.shuffle(pieces)
    expected = []
    bytes_read = Counter()
    for start, duration, hashed, *numbers, tag in (_ROW.unpack(one) for one in pieces if one not in names):
        op = tag & 255
        name = names.get(hashed) if op < Op.EPOCH else None
        if name or op >= Op.EPOCH:
            expected.append((start + 5, duration, op, tag >> 8, name, *numbers))
            bytes_read[name] += max(0, numbers[-1]) * (op == Op.READ)
    before = b""
    for place, piece in enumerate(pieces):
        if piece in names:
            pieces[place] = _name_rows(piece, names[piece], before)
            before = names[piece]
    tally, events = _events(b"".join(pieces))
    spelt = [(*row[:4], None if row[4] == UNKNOWN else tally.names[row[4]], *row[5:]) for row in events.rows()]
    assert spelt == expected
    counted = zip(tally.names, tally.columns()["bytes_read"].tolist(), strict=True)
    assert {name: count for name, count in counted if name and count} == +bytes_read


@pytest.mark.parametrize(("length", "shared"), [(77, 0), (65535, 0), (20, 11), (5, 8)])
def test_a_name_that_reaches_past_its_rows_or_the_name_before_is_not_read(length, shared):
    rows = _name_rows(1, b"0123456789") + _NAME_ROW.pack(2, length, shared, b"", _NAME) + _ROW.pack(*[0] * 6, _TEXT)
    assert _events(rows)[0].names == [b"0123456789", None]
