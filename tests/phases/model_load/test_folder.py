"""Generated models, users' models, and what is wrong with either."""

import json
import os
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import dlio
from dlio.errors import DamagedError, DlioError, UsageError
from dlio.phases.checkpoint.layout import count_parameters
from dlio.phases.model_load import generation
from dlio.phases.model_load.folder import LOCK, ModelFolder
from dlio.storage import open_backend
from dlio.workload.keys.storage import StorageKeys
from tests.phases.model_load.support import (
    INDEX,
    PATTERNS,
    SMALL,
    keys_for,
    load,
    save_sharded,
    shards,
    snapshot,
    tensors_of,
    words,
)
from tests.support import answer, this_process, tree

OTHER = SMALL | {"model.num_layers": 1}


def test_safetensors_loads_a_generated_model():
    section = load()["model_load"]
    tensors = tensors_of()
    index = json.loads(Path("model", INDEX).read_text())
    assert section["tensors"] == len(tensors) == 3 + 3 * 9
    assert section["files"] == len(shards()) > 2
    assert sum(tensor.size for tensor in tensors.values()) == count_parameters(dlio.load_workload(None, SMALL).model)
    assert section["model_bytes"] == index["metadata"]["total_size"] == sum(one.nbytes for one in tensors.values())
    assert index["weight_map"] == {name: path.name for path in shards() for name in safe_open(path, "np").keys()}  # noqa: SIM118
    assert max(path.stat().st_size for path in shards()) < 305_000
    content = b"".join(tensor.tobytes() for tensor in tensors.values())
    assert len(zlib.compress(content, 1)) > 0.99 * len(content)
    assert sorted(os.listdir("model")) == sorted(["config.json", INDEX, *(path.name for path in shards())])


@pytest.mark.parametrize(
    ("preset", "parameters", "tensors", "files", "ranks"),
    [("load_llama3_8b", 8_030_261_248, 291, 4, 1), ("load_llama3_70b", 70_553_706_496, 723, 30, 8)],
)
def test_a_preset_is_the_published_model(preset, parameters, tensors, files, ranks):
    from dlio.planner import Hosts, plan

    planned = plan(dlio.load_workload(preset), None, Hosts(1, 1 << 40))
    section = planned.model_load
    assert (section.model_bytes, section.tensors, section.files) == (2 * parameters, tensors, files)
    assert planned.ranks == ranks
    assert not [warning for warning in planned.warnings if "no effect" in warning]
    assert not os.listdir()


def test_a_generated_model_is_reused_until_its_keys_change():
    assert load()["model_load"]["generate_seconds"] > 0
    first = tree("model")
    for model in (SMALL, {}):
        again = load(model)
        assert (again["model_load"]["generated"], again["model_load"]["generate_seconds"]) == (True, None)
        assert not again["warnings"]
    assert load(OTHER)["model_load"]["tensors"] == len(tensors_of()) == 12
    load()
    assert tree("model") == first


def test_the_generate_command_makes_the_model_and_no_dataset():
    made = answer("generate", *words(tensor=8), via=this_process)["generate"]
    assert made["bytes"] == sum(path.stat().st_size for path in shards())
    assert os.listdir() == ["model"]
    assert load()["model_load"]["generate_seconds"] is None


def test_a_model_that_another_run_reads_is_not_replaced():
    load()
    before = tree("model")
    leases = ModelFolder(open_backend("model", StorageKeys()), "model").leases()
    leases.take()
    with pytest.raises(UsageError, match="cannot replace the model in model: process"):
        load(OTHER)
    leases.release()
    assert tree("model") == before


def test_a_model_that_was_left_unfinished_is_made_again(monkeypatch):
    def fail(*_):
        raise DlioError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(generation, "_fill", fail)
        with pytest.raises(DlioError, match="the disk is full"):
            load()
    assert shards()
    with pytest.raises(UsageError, match="not whole"):
        load({})
    load(OTHER)
    assert len(tensors_of()) == 12
    assert not Path("model", LOCK).exists()


def test_two_runs_do_not_generate_in_one_folder():
    os.mkdir("model")
    lock = open_backend("model", StorageKeys()).lock(f"model/{LOCK}")
    lock.hold("{}")
    with pytest.raises(UsageError, match="another run is generating"):
        load()
    lock.release()
    assert os.listdir("model") == [LOCK]


@pytest.mark.parametrize("name", ["notes.txt", "config.json", "model-00001-of-00004.safetensors"])
def test_a_users_file_keeps_a_generated_model_from_being_replaced(name):
    load()
    save_file({"mine": np.ones(9)}, Path("model", name))
    before = snapshot()
    with pytest.raises(UsageError, match=f"dlio did not write {name}"):
        load(OTHER)
    assert snapshot() == before


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_users_model_is_read_and_never_touched(pattern):
    tensors = save_sharded()
    before = snapshot()
    result = load(pattern=pattern)
    section = result["model_load"]
    assert snapshot() == before
    assert (section["tensors"], section["files"], section["generated"]) == (9, 3, False)
    assert section["weight_bytes"] == section["model_bytes"] == sum(tensor.nbytes for tensor in tensors.values())
    assert section["bytes_read"] >= sum(path.stat().st_size for path in shards())
    assert "model holds a model already, so these do not shape it: model.num_layers" in result["warnings"][0]


def test_a_model_needs_no_index_and_may_be_links_or_one_file():
    save_sharded("blobs")
    os.mkdir("model")
    for path in shards("blobs"):
        Path("model", path.name).symlink_to(path.absolute())
    assert load({})["model_load"]["tensors"] == 9
    assert load({}, folder=shards()[1])["model_load"]["tensors"] == 3
    shards()[1].unlink()
    with pytest.raises(DlioError, match=r"model/model-00002-of-00003\.safetensors is missing"):
        load({})


@pytest.mark.parametrize(("first", "named_count"), [(1, 3), (0, 3), (0, 2)])
def test_a_missing_shard_is_noticed_however_the_shards_are_numbered(first, named_count):
    os.mkdir("model")
    paths = [Path("model", f"model-{number:05}-of-{named_count:05}.safetensors") for number in range(first, first + 3)]
    for path in paths:
        save_file({path.stem: np.zeros(4)}, path)
    assert load({})["model_load"]["files"] == 3
    paths[named_count - 1].unlink()
    with pytest.raises(DlioError, match=f"{paths[named_count - 1]} is missing"):
        load({})


def test_an_index_may_be_named_and_any_other_file_or_a_typo_is_refused():
    load()
    before = tensors_of()
    result = load(SMALL | {"model.num_layers": 1}, folder=f"model/{INDEX}")
    assert result["model_load"]["tensors"] == len(before) == len(tensors_of())
    assert "do not shape it: model.num_layers" in result["warnings"][0]
    with pytest.raises(UsageError, match="not a folder, a safetensors file or an index"):
        load(folder="model/config.json")
    with pytest.raises(UsageError, match="there is no such file"):
        load(folder=f"modle/{INDEX}")
    with pytest.raises(UsageError, match="modle does not exist"):
        load({}, folder="modle")


def test_generate_data_makes_the_model_and_no_dataset():
    result = load(SMALL | {"workflow.generate_data": True})
    assert (result["generate"], result["model_load"]["generated"], result["warnings"]) == (None, True, [])
    assert set(os.listdir()) == {"model", "output"}


def test_files_that_the_index_leaves_out_or_that_repeat_are_named():
    save_file(save_sharded(), "model/consolidated.safetensors")
    assert "does not name consolidated.safetensors" in load({})["warnings"][0]
    Path("model", INDEX).unlink()
    assert "9 tensors in them repeat" in load({})["warnings"][0]


@pytest.mark.parametrize(
    ("name", "message"),
    [("pytorch_model.bin", "is not empty"), ("unet/model.safetensors", "Did you mean model_load.folder=model/unet")],
)
def test_nothing_is_generated_among_a_users_files(name, message):
    Path("model", name).parent.mkdir(parents=True)
    Path("model", name).write_text("mine")
    before = snapshot()
    with pytest.raises(UsageError, match=message):
        load()
    assert snapshot() == before


def test_no_model_and_no_shape_is_refused():
    with pytest.raises(UsageError, match=r"model does not exist.*model\.num_layers"):
        load({})
    assert not os.listdir()


def test_a_model_that_cannot_fit_is_refused_before_it_is_written():
    with pytest.raises(DlioError, match="not enough space in model"):
        load(SMALL | {"model.transformer.vocab_size": 10**12})
    assert not Path("model").exists()


def _replaced(old, new):
    return lambda data: data.replace(old, new, 1)


@pytest.mark.parametrize(
    ("damage", "place", "reason"),
    [
        (lambda data: b"\xff" * 8 + data[8:], lambda data: 0, "cannot have a safetensors header"),
        (lambda data: b"", lambda data: 0, "cannot have a safetensors header"),
        (lambda data: data[:-5], len, "ends inside the tensor"),
        (lambda data: data + b"x", lambda data: len(data) - 1, "belong to no tensor"),
        (_replaced(b'"shape":', b'"shape";'), lambda data: data.index(b";"), "not a JSON object"),
        (_replaced(b"F32", b"F\xff2"), lambda data: data.index(b"F\xff2") + 1, "not UTF-8"),
        (_replaced(b"F32", b"F33"), lambda data: 8, "up_proj.weight' no known dtype"),
        (_replaced(b"[70,33]", b"[70,34]"), lambda data: 8, "up_proj.weight' do not fit"),
    ],
)
def test_a_damaged_header_is_named_with_its_place(damage, place, reason):
    save_sharded()
    path = shards()[1]
    data = damage(path.read_bytes())
    path.write_bytes(data)
    with pytest.raises(DamagedError, match=f"{path} is truncated or corrupt at offset {place(data)}: .*{reason}"):
        load()
    assert path.read_bytes() == data


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_replaced('"weight_map":', '"weight_map"'), "at line 5, column 16: it is not JSON"),
        (lambda text: "", "at line 1, column 1"),
        (lambda text: "[]", "at line 1: it is not a JSON object"),
        (_replaced("weight_map", "weights"), "at weight_map: it should map"),
        (_replaced('"model-00001', '"../model-00001'), "at weight_map['model.layers.0.mlp.up_proj.weight']: it should"),
        (_replaced("layers.1.mlp.up", "layers.1.mlp.no"), "model-00002-of-00003.safetensors has no such tensor"),
        (_replaced("00003-of", "00004-of"), "model-00004-of-00003.safetensors is missing, though"),
    ],
)
def test_a_damaged_index_is_named_with_its_place(damage, message):
    save_sharded()
    path = Path("model", INDEX)
    path.write_text(damage(path.read_text()))
    before = snapshot()
    with pytest.raises(DlioError, match=re.escape(message)) as caught:
        load()
    assert str(path) in str(caught.value)
    assert snapshot() == before


def test_an_index_as_windows_saves_it_is_read():
    save_sharded()
    path = Path("model", INDEX)
    path.write_text(path.read_text() + "\n\n", "utf-8-sig", newline="\r\n")
    assert load({})["model_load"]["tensors"] == 9


def test_a_git_lfs_pointer_is_named_as_one():
    save_sharded()
    shards()[0].write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 99\n")
    with pytest.raises(DamagedError, match="git lfs pull"):
        load({})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (keys_for(pattern="mmap", odirect=True), "need the page cache"),
        (keys_for(pattern="prefetch") | {"storage.engine": "io_uring"}, "cannot use storage.engine=io_uring"),
        (keys_for(tensor=4), "needs a multiple of 4 ranks, not 1"),
        (keys_for(tensor=10**6), "at most 4,096 parts"),
        (keys_for(data=2), "needs 2 ranks, not 1"),
        (keys_for(read_threads=1024, transfer_size="1GiB"), "of memory available"),
        (keys_for() | {"model.device": "npu"}, "cannot be loaded to npu"),
        (keys_for() | {"model.device": "cuda:99"}, "there is no cuda:99"),
    ],
)
def test_what_cannot_work_is_refused_before_a_model_is_generated(keys, message):
    with pytest.raises(UsageError, match=message):
        dlio.run(dlio.load_workload(None, keys))
    assert not Path("model").exists()


def test_a_stored_workload_runs_again_with_no_key_that_has_no_effect():
    load()
    again = dlio.run(dlio.load_workload("output/result.json")).to_dict()
    assert not [text for text in again["warnings"] if "no effect" in text]


def test_keys_that_have_no_effect_are_named():
    warnings = load(SMALL | {"reader.odirect": True}, pattern="mmap", read_threads=3)["warnings"]
    assert "model_load.read_threads has no effect: model_load.pattern is mmap." in warnings
    assert any("reader.odirect" in warning for warning in warnings)
