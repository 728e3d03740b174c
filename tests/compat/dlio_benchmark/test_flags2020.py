import json
from pathlib import Path

import pytest

from dlio.compat.dlio_benchmark.flags2020 import FLAGS
from tests.support import FORMATS, command, data_files, tree


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", FORMATS)
def test_the_three_command_lines_of_the_2020_manual(cli, running_ranks, name, ranks):
    def printed(folder, rest):
        words = f"-f {name} -fa multi -nf 4 -sf 3 -df {folder} -rl 262144 {rest}".split()
        if ranks > 1:
            return command(*words, ranks=ranks, via=running_ranks).stdout
        return cli(*words, "--log-level=error", as_json=False)

    assert "12 samples" in printed("a", "-gd 1 -k 1")
    assert json.loads(printed("b", "-gd 1 -go 1 -k 1 --json"))["train"]["samples"] == 0
    result = json.loads(printed("b", "-gd 0 -k 1 --json"))
    assert (result["ranks"], result["train"]["samples"]) == (ranks, 12)
    assert [rank["samples"] for rank in result["per_rank"]] == ([12] if ranks == 1 else [6, 3, 3])
    assert not [warning for warning in result["warnings"] if "no effect" in warning]
    assert tree("a") == tree("b")
    assert len(data_files("a")) == 4


def test_the_2020_defaults(cli):
    result = cli("-rl", 100)
    keys = result["workload"]
    assert (result["train"]["samples"], keys["dataset"]["format"]) == (8192, "tfrecord")
    assert (keys["train"]["seed_change_epoch"], keys["reader"]["file_access"]) == (False, "multi")
    assert not Path("data").exists()


@pytest.mark.parametrize("spelling", ["short", "long"])
def test_every_flag_takes_effect(cli, spelling):
    given = {
        "-f": "hdf5_opt", "-fa": "shared", "-nf": 1, "-sf": 12, "-rl": 1000, "-bs": 2, "-e": 2, "-r": "seed",
        "-m": "random", "-ms": 5000, "-rt": "memory", "-gd": "Yes", "-go": "n", "-df": "d", "-of": "o", "-fp": "p",
        "-k": "T", "-p": "y", "-l": "l", "-s": 7, "-se": "true", "-c": 1, "-sc": 3, "-ts": 100, "-tr": 2, "-tc": 3,
        "-ct": 0.001, "-rp": 1, "-ps": 9, "-ec": 1, "-cs": 500, "-co": "gzip", "-cl": 2, "-d": 1,
    }  # fmt: skip
    result = cli(
        *(word for flag in FLAGS if flag.short in given for word in (getattr(flag, spelling), given[flag.short]))
    )
    expected = {
        "dataset": {"format": "hdf5", "chunk_size": 500, "compression": "gzip", "compression_level": 2},
        "reader": {"file_access": "shared", "file_shuffle": "seed", "sample_shuffle": "random", "shuffle_size": 5}
        | {"read_threads": 2, "computation_threads": 3, "prefetch_size": 9},
        "train": {"seed": 7, "seed_change_epoch": True, "computation_time": 0.001},
        "workflow": {"debug": True},
    }
    assert {name: {key: result["workload"][name][key] for key in keys} for name, keys in expected.items()} == expected
    assert (result["train"]["steps"], result["train"]["sample_bytes"], result["io"]["reads"]) == (12, 24_000, 24 * 6)
    assert Path("d/train/p_0_of_1.hdf5").exists()
    assert len(list(Path("o").glob("global_epoch[12]_step[36]/*"))) == 16
    assert len(list(Path("l").rglob("*.json"))) == 1


def test_generate_only_keeps_and_a_later_run_finds_the_counts_and_removes_nothing(cli):
    cli("-f", "npz", "-nf", 2, "-sf", 3, "-go", 1)
    before = tree("data")
    assert cli("-gd", 0, "-k", 0, "train.epochs=2")["train"]["samples"] == 12
    assert tree("data") == before


def test_a_prefetch_size_without_prefetch_gets_a_warning(cli):
    assert "-ps has no effect without -rp 1." in cli("-sf", 1, "-ps", 4)["warnings"]


def test_shared_counts_the_files_that_it_finds(cli):
    cli("-nf", 1, "-sf", 4, "-go", 1, "-df", "one")
    assert cli("-gd", 0, "-fa", "shared", "-df", "one")["train"]["samples"] == 4
    warnings = cli("-nf", 2, "-sf", 4, "-go", 1, "-df", "two", "-bs", 2, "-c", 1)["warnings"]
    assert "have no effect: workflow.checkpoint, reader.batch_size" in warnings[0]
    assert "there are 2" in cli("-gd", 0, "-fa", "shared", "-df", "two", status=2)["error"]
