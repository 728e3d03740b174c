import signal
import subprocess
import sys
from pathlib import Path

import h5py
import pytest

import dlio
from dlio.errors import UsageError
from tests.support import answer, error_of, generate, launcher, load, this_process, workload

HUGE = {"format": "npy", "num_files_train": 1000, "num_samples_per_file": 10**9}
TOO_MANY = [
    ({"dataset": {"num_files_train": 10**9 + 1}}, "limit of 1,000,000,000"),
    ({"train": {"epochs": 10**7}}, "train.epochs is 10,000,000"),
    ({"reader": {"read_threads": 1000}, "train": {"accelerators_per_rank": 1000}}, "limit of 16,384"),
    (
        {"dataset": {"format": "hdf5", "record_length_bytes": "8MiB", "enable_chunking": True, "chunk_size": 2}},
        "chunks",
    ),
    ({"dataset": {"format": "hdf5", "record_dims": [1, 10**10], "chunk_dims": [1, 10**6]}}, "a row of chunks"),
    (
        {
            "dataset": {
                "format": "parquet",
                "num_samples_per_file": 10**6,
                "record_length_bytes": 8,
                "parquet.row_group_size": 1,
            }
        },
        "column chunks",
    ),
]
TOO_LARGE = [
    ({"batch_size": 10**12}, "a batch needs"),
    ({"access": "stream", "sample_shuffle": "seed", "shuffle_size": 10**12}, "the shuffle buffer needs"),
    ({"read_type": "memory"}, "read_type=memory needs"),
]
GENERATING = {"generate_data": True}


def plan_line(**sections):
    keys = [f"{section}.{key}={value}" for section, values in sections.items() for key, value in values.items()]
    return ["plan", "workflow.generate_data=true", *keys]


@pytest.mark.parametrize(("sections", "words"), TOO_MANY)
def test_a_count_beyond_a_limit_is_refused_before_anything_is_generated(sections, words):
    absurd = workload(workflow=GENERATING, **sections)
    with pytest.raises(UsageError, match=words):
        dlio.run(absurd)
    assert words in error_of(*plan_line(**sections), status=2, via=this_process)
    assert not Path("data").exists()


def test_too_many_synthetic_files_are_refused():
    with pytest.raises(UsageError, match="limit of 100,000,000"):
        dlio.run(workload(dataset={"num_files_train": 10**9}, reader={"data_loader": "synthetic"}))


@pytest.mark.parametrize(("reader", "words"), TOO_LARGE)
def test_what_cannot_fit_in_memory_is_refused_by_a_run_and_foretold_by_a_plan(reader, words):
    absurd = workload(workflow=GENERATING, dataset=HUGE, reader=reader)
    with pytest.raises(UsageError, match=words):
        dlio.run(absurd)
    planned = answer(*plan_line(dataset=HUGE, reader=reader), via=this_process)
    assert any(words in warning for warning in planned["warnings"])


def test_a_loader_refuses_a_batch_beyond_memory_but_not_one_that_the_dataset_bounds():
    generate("npy")
    assert len(load(reader={"batch_size": 10**12})) == 10
    with pytest.raises(UsageError, match="a batch needs"):
        load(dataset={"record_length_bytes_resize": 10**15})


@pytest.mark.parametrize(("dims", "compression"), [([9001], "none"), ([2, 3, 4501], "gzip")])
def test_thousands_of_tiny_chunks_are_written_in_parts_and_hold_the_same_samples(dims, compression):
    (plain,) = generate("hdf5", 1, 1, folder="plain", record_dims=dims)
    (chunked,) = generate("hdf5", 1, 1, record_dims=dims, chunk_dims=[1] * len(dims), compression=compression)
    with h5py.File(plain) as one, h5py.File(chunked) as other:
        assert one["records"][...].tolist() == other["records"][...].tolist()


# Runs dlio, with a call that does not end in place of the first step on the last rank.
STUCK = """
import hashlib, itertools, os, sys
import dlio.cli
from dlio.phases.train import epoch_runner

def stuck(batches):
    os.write(1, b"stuck\\n")
    {call}

epoch_runner.emulated_step = lambda settings, rank, check: stuck if rank == {last_rank} else lambda batches: 0.0
sys.exit(dlio.cli.main())
"""
WITH_THE_GIL = "sum(itertools.repeat(1))"
WITHOUT_THE_GIL = "hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1, 1024)"


@pytest.mark.parametrize(("call", "ranks"), [(WITH_THE_GIL, 1), (WITHOUT_THE_GIL, 1), (WITH_THE_GIL, 2)])
def test_sigterm_ends_a_run_that_is_inside_a_native_call(call, ranks):
    script = STUCK.format(call=call, last_rank=ranks - 1)
    line = [*launcher(ranks), sys.executable, "-c", script, "run", "reader.data_loader=synthetic"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "stuck\n"
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.3)
            process.send_signal(signal.SIGTERM)
            _, said = process.communicate(timeout=60)
        finally:
            process.kill()
    assert "interrupted" in said
    assert process.returncode == 130 or ranks > 1
    assert Path("output/result.json").exists() == (call == WITHOUT_THE_GIL)
