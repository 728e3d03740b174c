"""Under a real mpiexec."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support import BIN, FORMATS, answer, error_of, flip, generate, launcher, program


@pytest.mark.parametrize("name", FORMATS)
def test_the_ranks_loaders_give_each_sample_once(name, running_ranks):
    generate(name, 5, 7)
    cases = json.loads(program("every_access.py", ranks=3, via=running_ranks).stdout)
    assert len(cases) == 36
    for shards in cases:
        assert sorted(number for shard in shards for number in shard) == list(range(35))
        assert list(map(len, shards)) in ([14, 14, 7], [12, 12, 11])


def test_ranks_that_run_out_keep_in_step(running_ranks):
    generate("tfrecord", 4, 5)
    train = answer("run", "train.computation_time=0.02", ranks=3, via=running_ranks)["train"]
    assert (train["samples"], train["steps"], train["empty_steps"]) == (20, 10, 10)
    assert train["sync_seconds"] >= 0.05  # two of three ranks wait out five steps
    dropped = answer("run", "reader.drop_last=true", "reader.batch_size=2", ranks=3, via=running_ranks)["train"]
    assert (dropped["samples"], dropped["samples_dropped"], dropped["steps"]) == (12, 8, 2)


def test_more_ranks_than_samples():
    generate("hdf5", 1, 3)
    assert [rank["samples"] for rank in answer("run", "train.epochs=2", ranks=4)["per_rank"]] == [2, 2, 2, 0]


@pytest.mark.parametrize("name", FORMATS)
def test_ranks_share_one_file_without_reading_it_twice(name, running_ranks):
    result = answer("-f", name, "-fa", "shared", "-nf", 1, "-sf", 100, "-rl", 10_000, ranks=3, via=running_ranks)
    assert [rank["samples"] for rank in result["per_rank"]] == [34, 33, 33]
    assert result["io"]["bytes_read"] == pytest.approx(1_000_000, rel=0.01)
    assert not Path("data").exists()


def test_bad_input_gets_one_message_from_all_ranks(running_ranks):
    assert error_of("-nf", 2, status=2, ranks=3, via=running_ranks).startswith("multi file access")
    assert "unknown key" in error_of("run", "a.b=1", status=2, ranks=3, via=running_ranks)
    assert "does not exist" in error_of("run", status=2, ranks=3, via=running_ranks)
    assert "unrecognized" in error_of("run", "--x", status=2, ranks=3)
    assert not list(Path().iterdir())


def test_an_npz_checksum_is_completed_across_ranks(running_ranks):
    flip(generate("npz", 1, 30)[0], 5000)
    assert "CRC-32" in error_of("run", status=1, ranks=3, via=running_ranks)


def test_ranks_with_their_own_working_directories():
    for name in "ab":
        Path(name).mkdir()
    Path("a/w.yaml").write_text("workflow: {generate_data: true, checkpoint: true}\ndataset: {keep_files: false}\n")
    each = [["-n", "1", "-wdir", Path(name).absolute(), BIN / "dlio", "run", "w.yaml"] for name in "ab"]
    subprocess.run([launcher(2)[0], *each[0], ":", *each[1]], check=True, timeout=120)
    result = json.loads(Path("a/output/result.json").read_text())
    assert [rank["samples"] for rank in result["per_rank"]] == [4, 4]
    assert sorted(str(path) for path in Path().glob("*/*")) == [
        "a/checkpoints",
        "a/output",
        "a/w.yaml",
        "b/checkpoints",
    ]
