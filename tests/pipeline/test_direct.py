"""O_DIRECT and io_uring give the samples that plain reads give."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlio
from tests.support import BIN, COMPRESSIONS, FORMATS, answer, assert_samples, error_of, generate, load, run

ENGINES = pytest.mark.parametrize("engine", ["pread", "io_uring"])
pytestmark = pytest.mark.usefixtures("direct_reads", "io_uring")


@ENGINES
@pytest.mark.parametrize(("name", "compression"), COMPRESSIONS)
def test_every_format_at_an_unaligned_size(name, compression, engine):
    generate(name, 3, 7, 5003, compression=compression)
    plain = load()
    for access in ("stream", "indexed"):
        reader = {"odirect": True, "access": access, "read_threads": 3, "batch_size": 4, "verify": "content"}
        assert_samples(load(reader=reader, storage={"engine": engine}), plain)


@settings(max_examples=60)
@given(
    st.sampled_from(FORMATS),
    st.integers(1, 9),
    st.sampled_from([1, 2, 37]),
    st.sampled_from([9, 511, 512, 4096, 4097, 140_001]),
    st.fixed_dictionaries(
        {
            "odirect": st.booleans(),
            "access": st.sampled_from(["stream", "indexed"]),
            "read_threads": st.sampled_from([1, 3, 64]),
            "interleave_files": st.just(2),
            "transfer_size": st.sampled_from([None, 4096, 10_000]),
            "sample_shuffle": st.sampled_from(["off", "seed"]),
            "computation_threads": st.sampled_from([None, 2]),
        }
    ),
    st.sampled_from(["pread", "io_uring"]),
)
def test_the_same_samples_come_in_the_same_order(name, files, samples, size, reader, engine):
    folder = f"{name}-{files}-{samples}-{size}"
    generate(name, files, samples, size, folder, record_length_bytes_stdev=size // 3)
    ours = load(folder, reader=reader, storage={"engine": engine})
    plain = load(folder, reader=reader | {"odirect": 0})
    assert list(ours) == list(plain)
    assert_samples(ours, plain)


@ENGINES
@pytest.mark.parametrize("compression", ["none", "snappy"])
@pytest.mark.parametrize("job_bytes", [5000, 1 << 20])
def test_columns_of_parquet_that_lie_apart(monkeypatch, engine, compression, job_bytes):
    monkeypatch.setattr("dlio.pipeline.group_loading.LARGEST_JOB_BYTES", job_bytes)
    columns = [{"name": f"c{n}", "dtype": "int32", "size": 3**n, "read": n % 3 != 1} for n in range(6)]
    dataset = {"format": "parquet", "compression": compression, "num_files_train": 2, "num_samples_per_file": 70}
    dataset["parquet"] = {"columns": columns, "row_group_size": 31}
    reader = {"odirect": True, "read_threads": 3, "verify": "content"}
    workload = dlio.load_workload(None, {"dataset": dataset, "reader": reader, "storage.engine": engine})
    dlio.generate(workload)
    assert dlio.run(workload).to_dict()["train"]["sample_bytes"] == 140 * 4 * (1 + 9 + 27 + 243)


@ENGINES
def test_direct_reads_pass_a_warm_cache_and_count_their_padding(engine):
    generate("hdf5", 1, 200, 5003)
    assert run()["io"]["bytes_read"] == 200 * 5003
    io = run(reader={"odirect": True}, storage={"engine": engine})["io"]
    assert io["reads"] == 200
    assert 200 * 5003 < io["bytes_read"] < 200 * (5003 + 2 * 4096)
    assert io["device_bytes_read"] in (None, pytest.approx(io["bytes_read"], rel=0.01))


@ENGINES
def test_collective_reads(engine, running_ranks):
    generate("npz", 2, 50, 5003)
    keys = ("reader.odirect=true", "reader.verify=content", "reader.file_access=collective", f"storage.engine={engine}")
    assert answer("run", *keys, "reader.sample_shuffle=seed", ranks=2, via=running_ranks)["train"]["samples"] == 100


@ENGINES
@pytest.mark.parametrize("odirect", [False, True])
def test_a_file_that_shrinks_or_goes_is_named(engine, odirect):
    paths = generate("hdf5", 2, 10, 5003)
    keys = {"reader.odirect": odirect, "storage.engine": engine, "reader.read_threads": 4}
    short, gone = (dlio.Loader(dlio.load_workload(None, keys)) for _ in range(2))
    os.truncate(paths[1], 20_000)
    with pytest.raises(dlio.DlioError, match=f"{paths[1]} is truncated or corrupt at offset 20000"):
        list(short)
    paths[1].unlink()
    with pytest.raises(dlio.DlioError, match=f"cannot open .*{paths[1]}: No such file"):
        list(gone)


def test_more_tables_than_the_ring_holds():
    generate("hdf5", 1, 3000, 8)
    result = run(reader={"read_threads": 1024}, storage={"engine": "io_uring", "added_latency": 0.05})
    assert result["io"]["reads"] == 3000
    assert result["train"]["seconds"] >= 0.15


def test_the_watchdog_sees_into_the_ring():
    (path,) = generate("hdf5", 1, 3)
    keys = ("storage.engine=io_uring", "storage.added_latency=1000", "storage.stall_timeout=0.5")
    assert error_of("run", *keys, status=1).startswith(f"stalled: reading {path}")


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"storage": {"engine": "aiofiles"}}, "Use pread or io_uring"),
        ({"storage": {"engine": "mpiio"}}, "Use pread or io_uring"),
        ({"reader": {"odirect": True, "transfer_size": 100}}, "in blocks of"),
    ],
)
def test_what_cannot_be_read_directly_is_refused(sections, message):
    generate()
    with pytest.raises(dlio.DlioError, match=message):
        run(**{"reader": {"odirect": True}} | sections)


def test_memory_is_refused_before_anything_is_generated():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        with pytest.raises(dlio.DlioError, match="tmpfs, which is memory"):
            run(f"{folder}/data", workflow={"generate_data": True}, reader={"odirect": True})
        assert not list(Path(folder).iterdir())


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_kernel_that_forbids_io_uring_stops_the_run():
    forbid = ["strace", "--seccomp-bpf", "-f", "-o", os.devnull, "-e", "inject=io_uring_setup:error=EPERM"]
    line = [*forbid, BIN / "dlio", "run", "workflow.generate_data=true", "storage.engine=io_uring"]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert "io_uring is not available here" in done.stderr
    assert not Path("data").exists()
