"""The trace's file, its anonymous form, and the roles of paths."""

import os
import random
import re
from pathlib import Path

import numpy as np
import pytest

from dlio.errors import DlioError
from dlio.formats.split_names import SPLIT_WORDS
from dlio.traces import stored
from dlio.traces.anonymous import anonymous_paths
from dlio.traces.model import UNKNOWN, Op, Role
from dlio.traces.opening import open_trace
from dlio.traces.roles import find_installed_dataset, roles_of
from dlio.workload.keys.dataset import FORMAT_TRAITS
from tests.support import error_of, flip, this_process
from tests.traces.recordings import made_up, save

_RELEASED = Path(__file__).with_name("version-1.trace")


def _random_trace(count=3000):
    chance = random.Random(1)
    rows = []
    for _ in range(count):
        op = chance.choice([op for op in Op if op != Op.RENAME])
        path = None if op >= Op.EPOCH else f"/data/{chance.randrange(500)}\udce9.jpg"
        numbers = (chance.randrange(-1, 1 << 50), chance.randrange(1 << 40), chance.randrange(-100, 1 << 20))
        rows.append((chance.randrange(1 << 45), chance.randrange(1 << 35), op, 0, path, *numbers))
    return made_up([*rows, (1 << 45, 1, Op.RENAME, 0, "/data/draft", 7, 0, 0)])


def _spelt(trace):
    """Return the events with their paths, since a stored trace numbers its files afresh."""

    def path(file):
        return None if file == UNKNOWN else trace.files.paths[file]

    rows = trace.events.rows()
    return [(*row[:4], path(row[4]), path(row[5]) if row[2] == Op.RENAME else row[5], *row[6:]) for row in rows]


def test_a_trace_is_read_as_it_was_written():
    trace = _random_trace()
    again = open_trace(save(trace))
    assert _spelt(again) == _spelt(trace)
    assert (again.threads, again.account, again.is_cut) == (trace.threads, trace.account, False)


def test_version_1_still_opens():
    assert _spelt(open_trace(_RELEASED)) == _spelt(_random_trace(20))


def test_flags_keep_their_meaning_between_architectures(monkeypatch):
    aarch64 = {0o200000: 0o40000, 0o40000: 0o200000, 0o100000: 0o400000}
    with monkeypatch.context() as patch:
        patch.setattr(stored, "_STORED_FLAGS", aarch64)
        save(made_up([(0, 1, Op.OPEN, 0, "/a", 0, 0o200000 | os.O_RDWR, 3)]))
    assert open_trace("job.trace").events.requested.tolist() == [os.O_DIRECT | os.O_RDWR]


@pytest.mark.parametrize("damage", [os.truncate, flip])
def test_a_cut_or_damaged_trace_is_used_as_far_as_it_goes(damage):
    trace = _random_trace()
    whole = _spelt(trace)
    size = save(trace).stat().st_size
    counts = []
    for offset in np.linspace(1000, size - 15, 12, dtype=int).tolist():
        damage(save(trace), offset)
        cut = open_trace("job.trace")
        assert cut.is_cut
        assert "job.trace is cut or damaged" in cut.notes[-1]
        assert _spelt(cut) == whole[: len(cut.events)]
        counts.append(len(cut.events))
    assert counts == sorted(counts)
    assert len(set(counts)) > 4
    assert counts[-1] == len(whole)


def test_a_block_with_any_bytes_is_read_or_refused():
    trace = _random_trace(50)
    block = stored._block(trace.events, trace.files, stored._Numbering(len(trace.files)))
    chance = random.Random(2)
    refused = 0
    for _ in range(500):
        changed = bytearray(block[: chance.choice([len(block), chance.randrange(1, len(block))])])
        changed[chance.randrange(len(changed))] = chance.randrange(256)
        reading = stored._Reading(100, 1)
        try:
            reading.add(bytes(changed))
        except ValueError:
            refused += 1
        assert reading.events().file.max(initial=-1) < len(reading.files())
    assert 100 < refused < 500


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no trace"),
        (b"dlio trace 2\n", "Upgrade dlio"),
        (b"dlio trace 1\n\x05", "before its first event"),
        (b"dlio trace 1 unfinished\n", "job.trace.parts no longer holds it"),
    ],
)
def test_a_file_that_cannot_be_used_gets_a_message(content, message):
    Path("job.trace").write_bytes(content)
    with pytest.raises(DlioError, match=message):
        open_trace("job.trace")
    assert "job.trace" in error_of("report", "job.trace", status=2, via=this_process)


def test_anonymous_paths_keep_the_shape_the_order_and_the_endings():
    paths = {
        "/": "/",
        "/home/jane.doe": "/0/0",
        "/home/jane.doe/train/cat/b.JPEG": "/0/0/train/0/1.JPEG",
        "/home/jane.doe/train/cat/a.JPEG": "/0/0/train/0/0.JPEG",
        "/home/jane.doe/train/dog/a.JPEG": "/0/0/train/1/0.JPEG",
        "/home/jane.doe/acme-val-01.tar.gz": "/0/0/0-val.tar.gz",
        "/home/jane.doe/contest.v2": "/0/0/1",
    }
    assert anonymous_paths(list(paths)) == list(paths.values())


def test_roles():
    roles = {
        Role.DATA: [
            "/usr/share/datasets/a.tfrecord",
            "/usr/share/datasets/a.png",
            "/run/nfs/train/a.png",
            "/dev/shm/set/a",
            "/opt/conda/data/a",
            "/home/a/.keras/datasets/b",
        ],
        Role.CODE: ["/opt/conda/lib/python3.11/os.py", "/opt/conda/ssl/cert.pem", "/w/train.py", "/usr/lib/locale/C"],
        Role.SYSTEM: [
            "/run/systemd/resolve/stub",
            "/proc",
            "/etc/hosts",
            "/dev/shm/torch_1_2",
            "/tmp/pymp-abc/listener-1",
        ],
    }
    paths = [path for some in roles.values() for path in some]
    assert roles_of(paths).tolist() == [role for role, some in roles.items() for _ in some]


@pytest.mark.parametrize(("count", "role"), [(3, Role.CODE), (100, Role.DATA)])
def test_much_reading_shows_a_dataset_among_what_is_installed(count, role):
    paths = [f"{folder}/{n}.png" for folder in ("/usr/lib/scans", "/env/site-packages/icons") for n in range(count)]
    files = made_up([(0, 1, Op.READ, 0, path, 0, 9, 9) for path in paths]).files
    find_installed_dataset(files, np.full(len(paths), 9))
    assert files.role.tolist() == [role] * count + [Role.CODE] * count


def test_anonymous_names_keep_their_format_and_their_split():
    endings = [
        "tfrec-0001",
        "he5",
        "nc4",
        "tsv.gz",
        "mmap_indexed_binary",
        "pq",
        "tar.zst",
        "ldjson",
        "text",
        "arrows",
        "ipc",
        "bin",
        "mds.zstd",
    ]
    names = [*(f"jane.{ending}" for ending in endings), "zarr.json", ".zarray"]
    for name, new_path in zip(names, anonymous_paths([f"/jane/{name}" for name in names]), strict=True):
        patterns = [traits.names for traits in FORMAT_TRAITS.values() if traits.names]
        new_name = new_path.rpartition("/")[2]
        assert [bool(re.search(one, new_name)) for one in patterns] == [bool(re.search(one, name)) for one in patterns]
    paths = [f"/{word}/jane_model_weights.pt" for word in SPLIT_WORDS]
    assert anonymous_paths(paths) == [f"/{word}/0-model-weights.pt" for word in SPLIT_WORDS]
