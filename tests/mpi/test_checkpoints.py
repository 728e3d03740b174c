import json
import subprocess
from pathlib import Path

import pytest

import dlio
from dlio.phases.checkpoint.restore import shift_of
from dlio.planner import Hosts, plan
from tests.phases.checkpoint.support import PARAMETERS, SMALL, contents, keys_for, plain, shards, spread, step, words
from tests.support import BIN, answer, error_of, flip, generate, launcher, program, tree

pytestmark = pytest.mark.timeout(120)


def zero(kind, replicas, places):
    return {f"zero_pp_rank_{dp}_mp_rank_{mp}_{kind}_states.pt" for dp in range(replicas) for mp in range(places)}


def planned_bytes(keys, ranks):
    return plan(dlio.load_workload(None, keys), ranks, Hosts(1, 1 << 30)).checkpoint.bytes_per_checkpoint


LAYERS = {f"layer_{layer}-model_{layer // 3}_model_states.pt" for layer in range(6)}


@pytest.mark.parametrize(
    ("degrees", "ranks", "names"),
    [
        (spread(zero_stage=0, tensor=2), 4, zero("model", 1, 2) | zero("optim", 1, 2)),
        (spread(zero_stage=1, pipeline=2), 4, LAYERS | zero("optim", 2, 2)),
        (spread(zero_stage=3), 3, zero("model", 3, 1) | zero("optim", 3, 1)),
    ],
    ids=["zero0", "zero1", "zero3"],
)
def test_the_planned_bytes_are_written_and_restored(degrees, ranks, names):
    keys = keys_for(3, 2, SMALL | degrees, fsync=True, keep_last=2, recovery_rank_shift=True)
    section = answer("run", *words(keys), ranks=ranks)["checkpoint"]
    assert (contents(), set(shards(3))) == ([step(2), step(3)], names)
    assert sum(shards(3).values()) == planned_bytes(keys, ranks) == 14 * PARAMETERS
    assert (section["bytes_written"], section["bytes_read"]) == (42 * PARAMETERS, 28 * PARAMETERS)
    heads = [data[:64] for name, data in tree("checkpoints").items() if name.endswith(".pt")]
    assert len(set(heads)) == len(heads)


def test_a_subset_writes_its_ranks_shares_and_a_shifted_rank_reads_anothers():
    model = SMALL | spread(zero_stage=3, data=8)
    keys = keys_for(1, 0, model, mode="subset")
    section = answer("run", *words(keys), ranks=2)["checkpoint"]
    assert (section["subset"], section["whole_ranks"]) == (True, 8)
    assert section["bytes_written"] == sum(shards().values()) == planned_bytes(keys, 2)
    assert section["bytes_written"] == pytest.approx(14 * PARAMETERS / 4, rel=0.001)
    flip(path := Path("checkpoints", step(1), "zero_pp_rank_0_mp_rank_0_optim_states.pt"), 999)
    message = error_of("run", *words(keys_for(0, 1, model, mode="subset", recovery_rank_shift=True)), status=1, ranks=2)
    assert message.startswith(f"rank 1: {path} is truncated or corrupt at offset 999")


@pytest.mark.parametrize("hosts", ["aabb", "abab", "aaabbbccc", "abcabcabc", "abc"])
def test_a_shift_leads_every_rank_to_another_host(hosts):
    shift = shift_of(dlio.load_workload(None, keys_for(1, 1, recovery_rank_shift=True)), hosts)
    assert all(host != hosts[(rank + shift) % len(hosts)] for rank, host in enumerate(hosts))


def test_the_slowest_rank_sets_the_time_and_the_moment_that_it_shows():
    done = program("slow_writer.py", "run", *words(keys_for(1, 1, plain(1000) | spread(zero_stage=1))), ranks=2)
    assert done.returncode == 0, done.stderr
    section = json.loads(Path("output/result.json").read_text())["checkpoint"]
    assert section["write_seconds"] >= 0.5
    assert 100 < section["read_seconds"] < 200


def test_asynchronous_checkpoints_to_an_object_store(bucket):
    generate(files=2, samples=6)
    keys = SMALL | spread(zero_stage=3) | {"workflow.checkpoint": True, "train.computation_time": 0.01}
    own = {"checkpoint_folder": f"{bucket.url}/c", "asynchronous": True, "steps_between_checkpoints": 2}
    own |= {"keep_last": 1, "num_checkpoints_read": 1, "recovery_rank_shift": True}
    keys |= {f"checkpoint.{key}": value for key, value in own.items()} | bucket.keys()
    section = answer("run", *words(keys), ranks=2)["checkpoint"]
    assert (section["count"], section["removed"], section["bytes_read"]) == (3, 2, 14 * PARAMETERS)
    assert sum(section["asynchronous"][side]["steps"] for side in ("during_writes", "between_writes")) in (5, 6, 7)
    assert {key.split("/")[1] for key in bucket.sizes()} == {step(6)}
    assert sum(size for key, size in bucket.sizes().items() if key.endswith(".pt")) == 14 * PARAMETERS


def test_a_rank_that_fails_in_the_background_ends_all_and_leaves_nothing():
    generate(files=2, samples=2)
    keys = SMALL | spread(zero_stage=3) | {"workflow.checkpoint": True, "checkpoint.asynchronous": True}
    done = program("faulty.py", "full", "run", *words(keys), "train.epochs=1000", "checkpoint.keep_last=1", ranks=2)
    assert (done.returncode, done.stderr.count("dlio: error: rank 1: cannot write checkpoints/")) == (1, 1), done.stderr
    assert contents() == []


def test_each_host_may_have_a_folder_of_its_own():
    def launch(*counts, **keys):
        line = [BIN / "dlio", "run", *words(keys_for(*counts, model=SMALL | spread(zero_stage=3), **keys))]
        each = [["-n", "1", "-wdir", Path(name).absolute(), *line] for name in "ab"]
        return subprocess.run([launcher(2)[0], *each[0], ":", *each[1]], capture_output=True, text=True, check=False)

    for name in "ab":
        Path(name).mkdir()
    assert launch(2, 1, keep_last=1).returncode == 0
    assert contents("a/checkpoints") == contents("b/checkpoints") == [step(2)]
    assert sum(sum(shards(2, f"{name}/checkpoints").values()) for name in "ab") == 14 * PARAMETERS
    assert "needs a folder that all ranks share" in launch(2, 1, recovery_rank_shift=True).stderr
