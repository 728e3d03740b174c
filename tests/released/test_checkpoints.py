"""Checkpoints that the release wrote are restored and verified."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import dlio
from tests.released.stored import DATA, copy, document, state
from tests.support import answer, flip, tree

CHECKPOINTS = document("checkpoints.json")


def run(name, **checkpoint):
    keys = CHECKPOINTS[name]["keys"] | {f"checkpoint.{key}": value for key, value in checkpoint.items()}
    ranks = CHECKPOINTS[name]["ranks"]
    if ranks == 1:
        return dlio.run(dlio.load_workload(None, keys)).to_dict()
    words = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in keys.items()]
    return answer("run", *words, ranks=ranks)


def copy_of(name):
    """Copy a checkpoint. A file that is too large to keep is written anew, and must have the release's digest."""
    folder = copy(f"checkpoints/{name}")
    if left_out := CHECKPOINTS[name].get("left_out"):
        run(name, num_checkpoints_write=1, checkpoint_folder="today")
        path = Path(left_out["path"])
        shutil.move("today" / path.relative_to(folder), path)
        assert hashlib.sha256(path.read_bytes()).hexdigest() == left_out["sha256"]
    return folder


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_it_is_restored(name):
    stored = CHECKPOINTS[name]
    folder = copy_of(name)
    before = state(folder)

    result = run(name, num_checkpoints_read=len(stored["names"]))

    assert result["status"] == "ok"
    assert result["checkpoint"]["count"] == 0
    assert [read["name"] for read in result["checkpoint"]["reads"]] == stored["names"]
    assert result["checkpoint"]["bytes_read"] == stored["bytes"]
    assert state(folder) == before


def test_the_newest_is_restored():
    copy_of("transformer")

    result = run("transformer", num_checkpoints_read=1)

    assert [read["name"] for read in result["checkpoint"]["reads"]] == CHECKPOINTS["transformer"]["names"][-1:]


@pytest.mark.parametrize("name", ["sized", "constant", "no-model"])
def test_a_wrong_byte_is_found(name):
    damaged = max(copy_of(name).glob("*/[!.]*"))
    flip(damaged, -1)

    with pytest.raises(dlio.DlioError, match=damaged.name):
        run(name, num_checkpoints_read=1)


@pytest.mark.parametrize("name", ["transformer", "torch", "no-model"])
def test_it_is_known_as_ours_and_may_be_replaced(name):
    names = CHECKPOINTS[name]["names"]
    folder = copy_of(name)

    result = run(name, num_checkpoints_write=len(names), num_checkpoints_read=len(names))

    assert [write["name"] for write in result["checkpoint"]["writes"]] == names
    assert result["checkpoint"]["read_count"] == len(names)
    assert sorted(path.name for path in folder.glob("[!.]*")) == sorted(names)


@pytest.mark.parametrize("name", ["transformer", "sized", "constant"])
def test_its_keys_give_the_same_bytes(name):
    def tensors(folder):
        return {path: content for path, content in tree(folder).items() if path.endswith(".pt")}

    run(name, num_checkpoints_write=len(CHECKPOINTS[name]["names"]))

    assert tensors(f"checkpoints/{name}") == tensors(DATA / "checkpoints" / name)
