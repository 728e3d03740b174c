"""The requests that write and restore a checkpoint: their size, O_DIRECT, slowing on purpose, and traces."""

import json
import mmap
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

import dlio
from dlio.meters.mounts import IN_MEMORY, file_system_type
from dlio.storage.engines.writing import Target
from dlio.storage.file_system import direct, sink
from dlio.storage.file_system.write_engine import FileWriteEngine
from dlio.storage.options import WriteOptions
from tests.phases.checkpoint.support import MIB, alone, keys_for, plain, step
from tests.support import flip, tree

FILE = Path(step(1), "model_states-0.pt")
ONE_FILE = "checkpoints" / FILE


class Case(NamedTuple):
    """A checkpoint of one file, whose size is no multiple of a block."""

    writer: str
    size: int
    transfer_size: int | None = None
    odirect: bool = False

    def __str__(self):
        return "-".join(map(str, self))

    @property
    def request_bytes(self):
        return self.transfer_size - self.transfer_size % mmap.PAGESIZE if self.odirect else self.transfer_size


# All but the first are shared by several threads.
SIZES = {4096: MIB + 5, 1_000_000: 17 * MIB + 5, 4 * MIB: 17 * MIB + 5, 32 * MIB: 33 * MIB + 5}
STREAM = [Case("stream", size, transfer, odirect) for transfer, size in SIZES.items() for odirect in (False, True)]
TORCH = [
    Case("torch", 9 * MIB + 5, transfer, odirect)
    for transfer, odirect in ((1_000_000, False), (1_000_000, True), (4 * MIB, True))
]
PLAIN = {"stream": Case("stream", max(SIZES.values())), "torch": Case("torch", TORCH[0].size)}

_RUN_EACH = """
import json, sys
import dlio
for keys in json.loads(sys.argv[1]):
    dlio.run(dlio.load_workload(None, keys))
"""


class Traced(NamedTuple):
    """The checkpoints of all cases, and the system calls that wrote and restored them."""

    folder: Path
    calls: list[str]

    def calls_on(self, case, name):
        return [call for call in self.calls if call.startswith(name) and f"/{case}/" in call and FILE.name in call]

    def sizes(self, case, name):
        return [int(re.search(r", (\d+), \d+\) += ", call)[1]) for call in self.calls_on(case, name)]


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """One process runs all cases, because it takes longer to start than any of them."""
    folder = tmp_path_factory.mktemp("traced")
    if not shutil.which("strace") or file_system_type(str(folder)) in IN_MEMORY:
        pytest.skip("needs strace, and a folder on a disk")
    workloads = [
        keys_for(1, 1, plain(case.size), checkpoint_folder=str(case), writer=case.writer, odirect=case.odirect)
        | {"checkpoint.transfer_size": case.transfer_size}
        for case in (*STREAM, *TORCH, *PLAIN.values())
    ]
    strace = ["strace", "-ff", "--seccomp-bpf", "-y", "-s0", "-e", "trace=openat,pread64,pwrite64", "-o", "calls"]
    subprocess.run([*strace, sys.executable, "-c", _RUN_EACH, json.dumps(workloads)], cwd=folder, check=True)
    yield Traced(folder, [call for path in folder.glob("calls.*") for call in path.read_text().splitlines()])
    shutil.rmtree(folder)


@pytest.mark.parametrize("case", STREAM + TORCH, ids=str)
def test_o_direct_is_on_every_open_or_on_none(traced, case):
    opens = traced.calls_on(case, "openat")
    assert {"O_RDWR" in call for call in opens} == {True, False}
    assert {"O_DIRECT" in call for call in opens} == {case.odirect}


@pytest.mark.parametrize("call", ["pwrite64", "pread64"])
@pytest.mark.parametrize("case", STREAM + TORCH, ids=str)
def test_requests_have_the_transfer_size(traced, case, call):
    sizes = traced.sizes(case, call)
    assert max(sizes) == case.request_bytes <= case.transfer_size
    assert sum(sizes) >= case.size
    # PyTorch's framing shifts the tensor, which can cost one full request.
    assert sizes.count(case.request_bytes) >= case.size // case.request_bytes - (1 if case.writer == "torch" else 0)


def test_requests_are_a_mebibyte_by_default(traced):
    for call in ("pwrite64", "pread64"):
        assert sorted(traced.sizes(PLAIN["stream"], call)) == [5] + [MIB] * 33


@pytest.mark.parametrize("case", STREAM + TORCH, ids=str)
def test_the_requests_do_not_change_the_file(traced, case):
    expected = (traced.folder / str(PLAIN[case.writer]) / FILE).read_bytes()
    if case.writer == "stream":  # A smaller file is the start of a larger one.
        expected = expected[: case.size]
    is_same = (traced.folder / str(case) / FILE).read_bytes() == expected
    assert is_same


@pytest.mark.usefixtures("direct_reads")
@pytest.mark.parametrize("model", [{}, plain(1), plain(4097), plain(16 * MIB + 1)], ids=["none", "1", "4097", "span"])
def test_small_files_and_short_tails_are_the_same_too(model):
    alone(1, model=model, checkpoint_folder="plain", fsync=False)
    expected = {name: data for name, data in tree("plain").items() if not name.endswith(".json")}
    for number, keys in enumerate(
        [{"odirect": True}, {"odirect": True, "transfer_size": 50_000}, {"transfer_size": 9999}]
    ):
        section = alone(1, 1, model=model, checkpoint_folder=f"c{number}", write_threads=3, fsync=False, **keys)[
            "checkpoint"
        ]
        is_same = expected.items() <= tree(f"c{number}").items()
        assert is_same, keys
        assert section["bytes_read"] == sum(map(len, expected.values()))


@pytest.mark.usefixtures("direct_reads")
@pytest.mark.parametrize("odirect", [False, True])
def test_a_flipped_byte_is_found_at_its_offset(odirect):
    size = 3 * MIB + 5
    alone(1, model=plain(size), fsync=False)
    for offset in (0, 1_000_000, 2 * MIB + 1, size - 1):
        flip(ONE_FILE, offset)
        with pytest.raises(dlio.DlioError, match=f"corrupt at offset {offset}:"):
            alone(0, 1, model=plain(size), transfer_size=1_000_000, odirect=odirect)
        flip(ONE_FILE, offset)


def test_a_restore_that_fails_closes_its_files_at_once():
    alone(1, model=plain(1000))
    flip(ONE_FILE, 0)
    with pytest.raises(dlio.DlioError) as failure:
        alone(0, 1, model=plain(1000))
    assert failure.traceback  # It keeps the engine from being collected.
    assert str(ONE_FILE.resolve()) not in map(os.path.realpath, Path("/proc/self/fd").iterdir())


def refusal(**keys):
    """Return why a run that would generate, train and write checkpoints is refused. It must have made no data."""
    sections = {"workflow": {"generate_data": True, "checkpoint": True}, "checkpoint": {"odirect": True} | keys}
    with pytest.raises(dlio.DlioError) as failure:
        dlio.run(dlio.load_workload(None, sections))
    assert set(os.listdir()) <= {"output", "probe"}
    return str(failure.value)


def test_o_direct_in_memory_is_refused_before_any_work():
    if file_system_type("/dev/shm") not in IN_MEMORY:
        pytest.skip("there is no tmpfs")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert re.search("checkpoint.odirect=true cannot work.*memory", refusal(checkpoint_folder=folder))
        assert not os.listdir(folder)
        alone(1, model=plain(1000), checkpoint_folder=folder)
        with pytest.raises(dlio.DlioError, match=r"checkpoint\.odirect=true cannot work"):
            alone(0, 1, model=plain(1000), checkpoint_folder=folder, odirect=True)


@pytest.mark.usefixtures("direct_reads")
def test_a_transfer_size_below_a_block_is_refused_before_any_work():
    assert "checkpoint.transfer_size is 100, but O_DIRECT" in refusal(transfer_size=100)


def test_a_transfer_size_that_would_fill_memory_is_refused():
    assert re.search("checkpoint.transfer_size.*at most 1GiB", refusal(transfer_size="1TiB"))


@pytest.mark.parametrize("transfer_size", [1, "1GiB"])
def test_the_smallest_and_the_largest_transfer_size_work(transfer_size):
    assert alone(1, 1, model=plain(3001), transfer_size=transfer_size)["checkpoint"]["bytes_read"] == 3001


@pytest.mark.usefixtures("direct_reads")
def test_a_read_that_o_direct_refuses_names_the_checkpoints_key(monkeypatch):
    alone(1, model=plain(1001))
    monkeypatch.setattr(direct, "block_of", lambda *_: 1)  # No device takes such blocks.
    with pytest.raises(dlio.DlioError, match=r"cannot be read with O_DIRECT.*Set checkpoint\.odirect=false"):
        alone(0, 1, model=plain(1001), odirect=True)


def test_a_short_stretch_is_sent_to_the_storage_when_its_writer_moves_on(monkeypatch):
    sent = []
    monkeypatch.setattr(sink, "_sync_file_range", lambda _file, start, length, _how: sent.append((start, length)))

    def fill(file):
        for offset in (0, 1000, 5000, 9000):
            file.write_at(offset, bytes(1000))

    engine = FileWriteEngine(WriteOptions(write_behind=True), None)
    engine.write_file(Target.of("file"), 100 * MIB, fill, lambda _: None)
    assert sent == [(0, 2000), (5000, 1000)]


@pytest.mark.parametrize(
    ("model", "keys"),
    [({}, {}), (plain(17 * MIB), {"write_threads": 2}), (plain(2 * MIB), {"writer": "torch", "transfer_size": 65536})],
    ids=["four-files", "threads", "torch"],
)
def test_no_write_or_restore_exceeds_its_bandwidth_limit(model, keys):
    size = model.get("model.model_size_bytes", 4 * MIB)
    limits = {"storage.write_bandwidth_limit": 5 * size, "storage.bandwidth_limit": 6 * size}
    section = alone(2, 1, model=model | limits, fsync=False, cache="keep", **keys)["checkpoint"]
    assert max(entry["bytes_per_second"] for entry in section["writes"]) <= 5 * size
    assert section["read_bytes_per_second"] <= 6 * size


def test_each_read_of_a_restore_has_the_added_latency():
    model = plain(10 * 4096) | {"storage.added_latency": 0.02}
    assert alone(1, 1, model=model, transfer_size=4096)["checkpoint"]["read_seconds"] >= 10 * 0.02


@pytest.mark.parametrize("writer", ["stream", "torch"])
def test_a_read_that_hangs_ends_the_restore(writer):
    model = plain(1000) | {"storage.added_latency": 1000, "storage.stall_timeout": 0.5}
    with pytest.raises(dlio.DlioError, match="stalled"):
        alone(1, 1, model=model, writer=writer, fsync=False)


def test_a_trace_has_each_request_of_a_checkpoint():
    size = 2 * MIB + 5
    alone(1, 1, model=plain(size) | {"workflow.profiling": True})
    (path,) = Path().rglob("trace-rank0.json")
    events = json.loads(path.read_text())
    for name in ("write", "read"):
        requests = [(event["args"]["offset"], event["args"]["bytes"]) for event in events if event["name"] == name]
        assert requests == [(0, MIB), (MIB, MIB), (2 * MIB, 5)]
    (fsync,) = (event for event in events if event["name"] == "fsync")
    assert fsync["args"]["path"].endswith(FILE.name)
