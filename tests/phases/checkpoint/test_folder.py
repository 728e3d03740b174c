import json
import os
import subprocess
import threading
import time
import zlib
from pathlib import Path

import numpy as np
import pytest

import dlio
from dlio.meters.mounts import IN_MEMORY, file_system_type
from dlio.phases.checkpoint.checkpointer import Checkpointer
from dlio.phases.checkpoint.serializers import RawSerializer
from tests.phases.checkpoint.support import (
    MIB,
    PARAMETERS,
    RECORD,
    SMALL,
    alone,
    contents,
    keys_for,
    plain,
    shards,
    step,
    words,
)
from tests.support import BIN, answer, flip, generate, tree, workload

ONE_FILE = Path("checkpoints", step(1), "model_states-0.pt")
LARGE = plain(40 * MIB + 5)  # several threads share it


def after_each_write(monkeypatch, action):
    """Call `action` with the checkpoint's name whenever one of its files has been written."""
    write = RawSerializer.write

    def write_and_act(serializer, record, *rest):
        write(serializer, record, *rest)
        action(record.name)

    monkeypatch.setattr(RawSerializer, "write", write_and_act)


def train(**checkpoint):
    sections = {"workflow": {"checkpoint": True}, "model": {"model_size_bytes": MIB}, "checkpoint": checkpoint}
    return dlio.run(workload(train={"computation_time": 0.002}, **sections)).to_dict()


def test_a_run_without_training_adds_up():
    result = alone(3, 2, fsync=True)
    section = result["checkpoint"]
    size = 14 * PARAMETERS
    assert (result["status"], result["train"]["samples"]) == ("ok", 0)
    assert contents() == [step(1), step(2), step(3)]
    prefix = "zero_pp_rank_0_mp_rank_0"
    assert shards(3) == {f"{prefix}_model_states.pt": 2 * PARAMETERS, f"{prefix}_optim_states.pt": 12 * PARAMETERS}
    assert (section["bytes_written"], section["bytes_read"]) == (3 * size, 2 * size)
    assert [entry["name"] for entry in section["reads"]] == [step(2), step(3)]
    metric = json.loads(Path("output/summary.json").read_text())["metric"]
    wanted = {"checkpoint_size_GB": size / 2**30}
    for theirs, ours in (("save", "write"), ("load", "read")):
        seconds = np.array([entry["seconds"] for entry in section[f"{ours}s"]])
        assert section[f"{ours}_seconds"] == pytest.approx(seconds.sum())
        for key, values in (("duration_%s_seconds", seconds), ("io_%s_GB_per_second", size / 2**30 / seconds)):
            wanted[f"{theirs}_checkpoint_{key % 'mean'}"] = values.mean()
            wanted[f"{theirs}_checkpoint_{key % 'stdev'}"] = values.std()
    assert metric == pytest.approx(wanted)


def test_pauses_lie_between_the_checkpoints_and_off_their_clock(monkeypatch):
    events = []
    monkeypatch.setattr(Checkpointer, "_tell", lambda _, verb, *rest: events.append(verb))
    monkeypatch.setattr("dlio.phases.checkpoint.checkpointer.Waiter", lambda *_: type("", (), {"wait": events.append}))
    alone(2, 2, time_between_checkpoints=5)
    assert events == ["Wrote", 5, "Wrote", 5, "Restored", 5, "Restored"]


def test_no_block_repeats_even_in_a_checkpoint_that_replaces_another():
    alone(2)
    first = [data for name, data in tree("checkpoints").items() if RECORD not in name]
    alone(2, 2)
    files = first + [data for name, data in tree("checkpoints").items() if RECORD not in name]
    blocks = [data[at : at + 512] for data in files for at in range(0, len(data) - 511, 512)]
    assert len(files) == 8
    assert len(set(blocks)) == len(blocks)
    assert len(zlib.compress(files[0], 1)) >= len(files[0])


def test_the_bytes_do_not_depend_on_the_threads_or_the_release():
    for threads in (1, 3):
        alone(1, 1, model=LARGE, write_threads=threads, read_threads=4 - threads, checkpoint_folder=f"by{threads}")
        data = Path(f"by{threads}", step(1), ONE_FILE.name).read_bytes()
        assert (len(data), zlib.crc32(data)) == (40 * MIB + 5, 2601418245)  # stored checkpoints must keep restoring


def test_constant_bytes_are_verified_too_and_get_a_warning():
    result = alone(1, 1, model=plain(3 * MIB), randomize_tensor=False)
    assert len(set(ONE_FILE.read_bytes())) == 1
    assert any("compresses" in warning for warning in result["warnings"])
    flip(ONE_FILE, 2 * MIB + 1)
    with pytest.raises(dlio.DlioError, match=f"at offset {2 * MIB + 1}"):
        alone(0, 1, model=plain(3 * MIB))


def test_memory_does_not_grow_with_the_shard():
    result = answer("run", *words(keys_for(1, 1, plain(256 * MIB))))
    ONE_FILE.unlink()
    assert result["checkpoint"]["bytes_read"] == 256 * MIB
    assert result["per_rank"][0]["peak_rss_bytes"] < 200 * MIB


@pytest.mark.parametrize("writer", ["stream", "torch"])
def test_all_is_synced_before_a_checkpoint_is_visible(monkeypatch, writer):
    calls = []
    fsync = os.fsync

    def noting(descriptor):
        calls.append((Path(os.readlink(f"/proc/self/fd/{descriptor}")).name, Path("checkpoints", step(1)).exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    alone(1, writer=writer)
    assert {(name, False) for name in (*shards(), RECORD, f".{step(1)}.dlio-partial")} <= set(calls)
    assert ("checkpoints", True) in calls
    calls.clear()
    assert any("fsync is false" in warning for warning in alone(1, writer=writer, fsync=False)["warnings"])
    assert not [name for name, _ in calls if name.endswith(".pt")]


@pytest.mark.parametrize("fsync", [True, False])
def test_each_restore_is_cold_unless_the_cache_is_kept(fsync):
    if file_system_type(".") in IN_MEMORY:
        pytest.skip("this folder is in memory")
    for entry in alone(2, 2, model=plain(8 * MIB), fsync=fsync, keep_last=1)["checkpoint"]["reads"]:
        assert entry["cached_percent"] == 0
        assert entry["device_bytes_read"] is None or entry["device_bytes_read"] >= 8 * MIB
    warm = alone(1, 1, model=plain(8 * MIB), fsync=fsync, cache="keep")
    assert warm["checkpoint"]["cached_percent"] > 90
    assert any("not the storage's" in warning for warning in warm["warnings"])


def test_a_later_run_restores_the_newest_and_changes_nothing():
    alone(3)
    alone(1)
    before = tree("checkpoints")
    section = alone(0, 2, model=SMALL | {"train.seed": 9})["checkpoint"]
    assert [entry["name"] for entry in section["reads"]] == [step(3), step(1)]
    assert (section["bytes_written"], section["write_seconds"]) == (0, None)
    with pytest.raises(dlio.DlioError, match="holds 3 whole checkpoints"):
        alone(0, 4)
    with pytest.raises(dlio.DlioError, match="Use the model, the writer and the number of ranks that wrote it"):
        alone(0, 1, model=SMALL | {"model.num_layers": 2})
    assert tree("checkpoints") == before


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda: flip(ONE_FILE, 0), "corrupt at offset 0"),
        (lambda: flip(ONE_FILE, 40 * MIB + 4), f"corrupt at offset {40 * MIB + 4}"),
        (lambda: os.truncate(ONE_FILE, 17 * MIB), f"corrupt at offset {17 * MIB}"),
        (lambda: ONE_FILE.unlink(), "is missing"),
        (lambda: ONE_FILE.with_name(RECORD).write_text("{}"), "is damaged"),
        (lambda: ONE_FILE.with_name(RECORD).write_text('{"version": 2}'), "has version 2"),
    ],
)
def test_a_restore_finds_damage(harm, message):
    alone(1, model=LARGE, fsync=False)
    harm()
    with pytest.raises(dlio.DlioError, match=f"{ONE_FILE.parent}/.*{message}"):
        alone(0, 1, model=LARGE)
    assert json.loads(Path("output/result.json").read_text())["status"] == "failed"


def test_a_restore_finds_another_checkpoints_file():
    alone(2, model=plain(MIB))
    Path("checkpoints", step(2), ONE_FILE.name).write_bytes(ONE_FILE.read_bytes())
    with pytest.raises(dlio.DlioError, match=f"{step(2)}/.*does not hold the bytes"):
        alone(0, 1, model=plain(MIB))


def test_a_write_that_fails_leaves_the_earlier_checkpoints_as_they_were(monkeypatch):
    alone(2)
    before = tree("checkpoints")
    after_each_write(monkeypatch, lambda name: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        alone(2, keep_last=1)
    assert (contents(), tree("checkpoints")) == ([step(1), step(2)], before)


def test_a_killed_write_is_not_visible_and_the_next_run_clears_it():
    alone(1)
    before = tree("checkpoints")
    partial = Path("checkpoints", f".{step(1)}.dlio-partial", ONE_FILE.name)
    with subprocess.Popen([BIN / "dlio", "run", *words(keys_for(1, 0, plain(2048 * MIB)))]) as process:
        try:
            while not (partial.exists() and partial.stat().st_size):
                assert process.poll() is None
                time.sleep(0.002)
        finally:
            process.kill()
    assert partial.exists()
    assert {name: data for name, data in tree("checkpoints").items() if name[0] != "."} == before
    assert alone(0, 1)["checkpoint"]["bytes_read"] == 14 * PARAMETERS
    alone(1)
    assert contents() == [step(1)]


def test_two_runs_do_not_share_a_folder(monkeypatch):
    def another(_):
        second = subprocess.run([BIN / "dlio", "run", *words(keys_for(1))], capture_output=True, text=True, check=False)
        assert (second.returncode, "another run is writing" in second.stderr) == (2, True)

    after_each_write(monkeypatch, another)
    assert alone(1, 1, model=plain(MIB))["checkpoint"]["bytes_read"] == MIB


@pytest.mark.parametrize("name", ["notes.txt", "inner/model_states-0.pt", ONE_FILE.name])
@pytest.mark.parametrize("earlier", [True, False])
def test_a_checkpoint_with_a_file_of_someone_elses_is_not_replaced(earlier, name):
    if earlier:
        alone(1, model=plain(1000))
    theirs = ONE_FILE.parent / name
    theirs.parent.mkdir(parents=True, exist_ok=True)
    theirs.write_bytes(b"x" * 1000)
    before = tree("checkpoints")
    with pytest.raises(dlio.DlioError, match="is in the way"):
        alone(1, model=plain(1000))
    assert tree("checkpoints") == before


def test_keep_last_removes_only_this_runs_and_only_once_the_next_is_whole(monkeypatch):
    alone(6)
    Path("checkpoints", step(7)).mkdir()
    Path("checkpoints", step(7), "real.pt").write_text("precious")
    seen = []
    after_each_write(monkeypatch, lambda _: seen.append([name[-1] for name in contents() if name[0] != "."]))
    section = alone(4, 2, model=plain(1000), keep_last=2)["checkpoint"]
    assert "".join(seen[-1]) == "234567"
    assert contents() == [step(number) for number in range(3, 8)]
    assert (section["removed"], [entry["name"] for entry in section["reads"]]) == (2, [step(3), step(4)])


@pytest.mark.parametrize("name", ["notes.txt", ONE_FILE.name])
def test_keep_last_spares_a_checkpoint_that_someone_has_written_to(monkeypatch, name):
    theirs = ONE_FILE.with_name(name)

    def intrude(checkpoint):
        if checkpoint == step(2):
            time.sleep(0.02)  # a file's time is no finer than the kernel's tick
            theirs.write_bytes(b"x" * 1000)

    after_each_write(monkeypatch, intrude)
    result = alone(3, model=plain(1000), keep_last=1)
    assert (contents(), theirs.read_bytes()) == ([step(1), step(3)], b"x" * 1000)
    assert any(f"did not write {name}" in warning for warning in result["warnings"])


def test_a_removal_of_many_files_is_not_a_stall(monkeypatch):
    unlink = os.unlink

    def slowly(path, **options):
        if str(path).endswith(".pt"):
            time.sleep(0.1)
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", slowly)
    Path("checkpoints", f".{step(1)}.dlio-partial").mkdir(parents=True)
    for number in range(15):
        Path("checkpoints", f".{step(1)}.dlio-partial", f"{number}.pt").touch()
    assert alone(1, model=plain(1000) | {"storage.stall_timeout": 1})["status"] == "ok"
    assert contents() == [step(1)]


def test_torch_writes_what_torch_loads():
    import torch

    section = alone(2, 2, writer="torch")["checkpoint"]
    assert section["bytes_written"] == section["bytes_read"] == 28 * PARAMETERS
    model, optimiser = sorted(Path("checkpoints", step(2)).glob("*.pt"))
    for path, dtype, count in ((model, torch.float16, PARAMETERS), (optimiser, torch.float32, 3 * PARAMETERS)):
        tensors = torch.load(path, weights_only=True).values()
        assert ({tensor.dtype for tensor in tensors}, sum(map(torch.numel, tensors))) == ({dtype}, count)
    flip(optimiser, 6 * PARAMETERS)
    with pytest.raises(dlio.DlioError, match=f"{optimiser} is truncated or corrupt"):
        alone(0, 1, writer="torch")
    os.truncate(model, 5000)
    with pytest.raises(dlio.DlioError, match=f"{model} is truncated or corrupt"):
        alone(0, 1, writer="torch")
    assert alone(2, 1)["checkpoint"]["bytes_read"] == 14 * PARAMETERS


def test_training_goes_on_while_an_asynchronous_checkpoint_is_written(monkeypatch):
    """The write ends only once 20 more steps have been taken, each of which it slows."""
    from dlio.phases.train import epoch_runner

    writing = threading.Event()
    done = threading.Event()
    count = [0]
    make_step = epoch_runner.emulated_step

    def counting(*arguments):
        def take(batches):
            count[0] += 1
            if count[0] == 32:
                assert writing.wait(30)
            if 30 < count[0] <= 50:
                time.sleep(0.03)
            if count[0] == 51:
                done.set()
                while any(thread.name == "dlio-checkpoint" for thread in threading.enumerate()):
                    time.sleep(0.001)
            return own(batches)

        own = make_step(*arguments)
        return take

    monkeypatch.setattr(epoch_runner, "emulated_step", counting)
    after_each_write(monkeypatch, lambda _: writing.set() or done.wait(30))
    generate(files=1, samples=59)
    section = train(steps_between_checkpoints=30, asynchronous=True, num_checkpoints_read=1)["checkpoint"]
    overlap = section["asynchronous"]
    assert (overlap["during_writes"]["steps"], overlap["between_writes"]["steps"]) == (20, 39)
    assert overlap["during_writes"]["seconds"] >= 0.6
    rates = [overlap[side]["samples_per_second"] for side in ("during_writes", "between_writes")]
    assert overlap["slowdown_percent"] == pytest.approx(100 * (1 - rates[0] / rates[1]))
    assert section["blocked_seconds"] < 0.5 < section["write_seconds"]
    assert section["bytes_read"] == MIB


@pytest.mark.parametrize("asynchronous", [True, False])
def test_training_waits_for_a_checkpoint_or_for_the_one_before(monkeypatch, asynchronous):
    after_each_write(monkeypatch, lambda _: time.sleep(0.1))
    generate(files=1, samples=3)
    result = train(steps_between_checkpoints=1, asynchronous=asynchronous, keep_last=2)
    section = result["checkpoint"]
    assert (section["count"], contents()) == (3, [step(2), step(3)])
    drain = section["asynchronous"]["drain_seconds"] if asynchronous else 0
    assert section["blocked_seconds"] + drain + result["train"]["seconds"] >= 0.25
    assert any("too few" in warning for warning in result["warnings"]) == asynchronous


def test_a_failure_in_the_background_ends_the_training(monkeypatch):
    def fail(_):
        raise dlio.DlioError("the disk broke")

    after_each_write(monkeypatch, fail)
    generate(files=1, samples=2)
    keys = {"workflow": {"checkpoint": True}, "checkpoint": {"asynchronous": True, "epochs_between_checkpoints": 10**6}}
    with pytest.raises(dlio.DlioError, match="the disk broke"):
        dlio.run(workload(train={"epochs": 10**6, "computation_time": 0.01}, **keys))
    assert contents() == []
