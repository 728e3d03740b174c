"""The command lines are shaped as mlpstorage 3.0 makes them."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest
import yaml

import dlio
from dlio.errors import UsageError
from tests.support import BIN, command, data_files, error_of, generate, run, this_process

BENCHMARK = {"program": "dlio_benchmark", "via": this_process}
DATASET = "dataset: {data_folder: data/net/, format: npz, num_files_train: 8, record_length_bytes: 9000}\n"
FILES = {
    "net_datagen": "model: {name: net}\nworkflow: {generate_data: True, train: False}\n" + DATASET,
    "net_gpu": "model: {name: net}\nreader: {batch_size: 2}\ntrain: {epochs: 2, computation_time: 0.001}\n" + DATASET,
    "llm": "model: {name: llm, model_size: 70000}\nworkflow: {train: False, checkpoint: True}\n",
}
LISTING = ["dataset.skip_listing=True", "dataset.listing_validation_interval=1"]
OPTIONS = "storage.storage_options"
UNFINISHED = "dlio_unfinished_metadata.json"


@pytest.fixture(autouse=True)
def _configuration(monkeypatch):
    for name in ("S3_ENDPOINT", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name, raising=False)
    Path("conf/workload").mkdir(parents=True)
    for name, text in FILES.items():
        Path(f"conf/workload/{name}.yaml").write_text(text)


def line(name, out, *keys):
    Path(out).mkdir()
    hydra = [f"++hydra.run.dir={out}", "++hydra.output_subdir=dlio_config"]
    return [f"workload={name}", *hydra, *(f"++workload.{key}" for key in keys), "--config-dir=conf"]


def read(path):
    return yaml.safe_load(Path(path).read_text())


def load(**keys):
    return dlio.load_workload(None, {key.replace("__", "."): value for key, value in keys.items()})


def test_datagen_and_a_run_leave_what_mlpstorage_reads():
    for split in ("train", "valid", "test"):
        Path("d/net", split).mkdir(parents=True)
    keys = [*LISTING, "dataset.data_folder=d/net"]
    command(*line("net_datagen", "made", "dataset.num_files_train=10", *keys), **BENCHMARK)
    command(*line("net_gpu", "out", *keys), program="dlio_benchmark", ranks=2)
    for folder in ("made", "out"):
        assert {path.name for path in Path(folder, "dlio_config").iterdir()} == {
            f"{name}.yaml" for name in ("config", "hydra", "overrides")
        }
        assert "not an official MLPerf result" in Path(folder, "dlio.log").read_text()
        assert not Path(folder, UNFINISHED).exists()
    workload = read("out/dlio_config/config.yaml")["workload"]
    assert (workload["model"]["name"], workload["workflow"]["train"]) == ("net", True)
    assert read("out/dlio_config/overrides.yaml") == ["workload=net_gpu", *(f"++workload.{key}" for key in keys)]
    summary = read("out/summary.json")
    result = json.loads(Path("out/result.json").read_text())
    assert (summary["official"], summary["num_accelerators"], summary["num_files_train"]) == (False, 2, 8)
    assert summary["size_rule"]["too_small"]
    assert not [text for text in result["warnings"] if "no effect" in text]
    for rank in (0, 1):
        output = json.loads(Path(f"out/{rank}_output.json").read_text())
        assert output["totals"]["samples"] == 8
        assert output["2"]["au"]["block1"] == result["train"]["epochs"][1]["au_percent"]
        assert list(read(f"out/{rank}_per_epoch_stats.json")) == ["1", "2"]


def test_checkpoints_are_written_in_one_run_and_read_in_another():
    for out, writes, reads in (("saved", 2, 0), ("loaded", 0, 2)):
        counts = [f"checkpoint.num_checkpoints_write={writes}", f"checkpoint.num_checkpoints_read={reads}"]
        command(*line("llm", out, *counts), **BENCHMARK)
    assert list(read("saved/0_per_epoch_stats.json")["1"]) == ["save_ckpt1", "save_ckpt2"]
    assert list(read("loaded/0_per_epoch_stats.json")["1"]) == ["load_ckpt1", "load_ckpt2"]
    assert json.loads(Path("loaded/summary.json").read_text())["metric"]["checkpoint_size_GB"] == 70000 / 2**30


def test_ranks_too_many_for_the_subset_share_the_whole_model():
    keys = ["checkpoint.mode=subset", "model.parallelism.data=1", "checkpoint.num_checkpoints_write=1"]
    command(*line("llm", "out", *keys), program="dlio_benchmark", ranks=2)
    assert read("out/dlio_config/config.yaml")["workload"]["model"]["parallelism"]["data"] == 2


@pytest.mark.parametrize(("key", "status"), [("reader.no_such_key=1", 2), ("reader.batch_size=2", 1)])
def test_a_failed_run_leaves_nothing_that_passes_for_a_good_one(key, status):
    command(*line("net_datagen", "made"), **BENCHMARK)
    data_files("data/net")[3].write_bytes(b"cut")
    error_of(*line("net_gpu", "out", key), status=status, **BENCHMARK)
    assert {path.name for path in Path("out").iterdir()} <= {UNFINISHED, "dlio.log", "result.json", "summary.json"}
    assert read(f"out/{UNFINISHED}")["status"] == "unfinished"


def test_hydras_files_keep_earlier_ones_and_hold_no_secret():
    Path("out/kept").mkdir(parents=True)
    Path("out/kept/config.yaml").write_text("mine")
    secret = [f"++workload.{OPTIONS}.access_key_id=AKIDkeyid77", f"++workload.{OPTIONS}.secret_access_key=Zx9hush77"]
    words = ["workload=net_datagen", "--config-dir=conf", "hydra.run.dir=out", "hydra.output_subdir=kept", *secret]
    command(*words, **BENCHMARK)
    assert Path("out/kept/config.yaml.1").read_text() == "mine"
    assert not [path for path in Path("out/kept").iterdir() if "hush77" in path.read_text()]
    assert "should be a folder's name" in error_of(*words, "hydra.output_subdir=..", status=2, **BENCHMARK)


@pytest.mark.parametrize(("root", "folder"), [("/mnt/d", "net"), ("/mnt/d/net", "")])
@pytest.mark.parametrize("kind", ["direct_fs", "s3"])
def test_the_direct_scheme_is_o_direct_below_the_root(kind, root, folder):
    keys = {"storage.storage_type": kind, "storage.storage_root": root, f"{OPTIONS}.uri_scheme": "direct"}
    workload = dlio.load_workload(None, keys | {"dataset.data_folder": folder, "workflow.checkpoint": "True"})
    assert workload.dataset.data_folder == "/mnt/d/net"
    assert (workload.reader.odirect, workload.checkpoint.odirect) == (True, True)


@pytest.mark.parametrize(
    ("folder", "removed", "place"),
    [("main/c", None, "s3://main/c"), ("other/c", "s3", "s3://other/c"), ("c/llm", None, "s3://main/c/llm")],
)
def test_a_checkpoint_folder_may_begin_with_its_bucket(monkeypatch, folder, removed, place):
    if removed:
        monkeypatch.setenv("MLPSTORAGE_CHECKPOINT_URI_SCHEME", removed)
    keys = {"storage.storage_type": "s3", "storage.storage_root": "main", f"{OPTIONS}.uri_scheme": "s3"}
    keys |= {"workflow.checkpoint": True, "checkpoint.checkpoint_folder": folder, "storage.s3_force_path_style": "true"}
    workload = dlio.load_workload(None, keys)
    assert workload.checkpoint.checkpoint_folder == place
    assert workload.storage.storage_options.s3_force_path_style


@pytest.mark.parametrize(
    ("variable", "value", "ports"),
    [
        ("S3_ENDPOINT_URIS", "http://127.0.0.1:1, http://127.0.0.1:2", [1, 2]),
        ("S3_ENDPOINT_TEMPLATE", "http://127.0.0.1:{3...5}", [3, 4, 5]),
        ("S3_ENDPOINT_FILE", "servers", [6]),
        ("S3_ENDPOINT", "http://127.0.0.1:7", [7]),
    ],
)
def test_the_forks_variables_name_the_servers_only_for_its_workloads(monkeypatch, variable, value, ports):
    Path("servers").write_bytes(b"\xef\xbb\xbf# ours\r\nhttp://127.0.0.1:6\r\n\r\n")
    monkeypatch.setenv(variable, value)
    keys = {"storage.storage_type": "s3", "storage.storage_root": "main"}
    assert dlio.load_workload(None, keys).storage.storage_options.endpoints == ()
    options = dlio.load_workload(None, keys | {f"{OPTIONS}.uri_scheme": "s3"}).storage.storage_options
    assert options.endpoints == tuple(f"http://127.0.0.1:{port}" for port in ports)


def test_keys_with_a_meaning_get_it():
    window = {"reader.read_threads": "4", "reader.batch_size": "7", f"{OPTIONS}.prefetch_window": "64"}
    assert dlio.load_workload(None, window).reader.prefetch_size == 37
    assert load(reader__write_threads="6").dataset.generation_threads == 6
    assert load(reader__write_threads=1).dataset.generation_threads is None
    assert load(reader__shuffle=True, reader__seed=9).reader.sample_shuffle == "seed"
    assert load(reader__data_loader_classname="torch.utils.data.DataLoader").reader.data_loader == "pytorch"
    assert load(reader__data_loader_root="file:///mnt/x").dataset.data_folder == "/mnt/x"
    azure = load(storage__storage_type="s3", storage__storage_root="box", storage__storage_options__uri_scheme="az")
    assert azure.dataset.data_folder == "az://box/data"
    old = load(storage__storage_type="s3dlio", storage__storage_root="s3://b/p/", dataset__data_folder="/set")
    assert old.dataset.data_folder == "s3://b/p/set"


@pytest.mark.parametrize(
    ("data_format", "storage", "options", "in_flight"),
    [
        ("npz", "local_fs", {"prefetch_window": 9}, 1),
        ("npz", "direct_fs", {"storage_library": "s3dlio"}, 64),
        ("npy", "direct_fs", {"prefetch_window": 200}, 64),
        ("png", "direct_fs", {"prefetch_window": 9}, 9),
        ("jpeg", "s3", {"storage_library": "s3dlio"}, 64),
        ("jpeg", "s3", {"storage_library": "s3dlio", "prefetch_window": 200}, 200),
        ("jpeg", "s3", {"storage_library": "s3dlio", "prefetch_window": 2000}, 256),  # 1,024 threads are the most.
        ("jpeg", "s3", {"storage_library": "minio"}, 16),
        ("jpeg", "s3", {"storage_library": "s3torchconnector"}, 1),
        ("hdf5", "s3", {"storage_library": "s3dlio"}, 1),
        ("parquet", "local_fs", {"prefetch_workers": 5}, 5),
        ("parquet", "s3", {"storage_library": "s3torchconnector", "prefetch_window": 7}, 7),
        ("parquet", "s3", {"storage_library": "minio"}, 1),
        ("parquet", "s3", {"storage_library": "s3dlio"}, 32),
        ("parquet", "s3", {"storage_library": "s3dlio", "prefetch": 50, "max_outstanding": 40}, 40),
    ],
)
def test_a_worker_has_as_many_reads_in_flight_as_the_forks(data_format, storage, options, in_flight):
    keys = {"dataset.format": data_format, "storage.storage_type": storage, "storage.storage_root": "main"}
    keys |= {"reader.read_threads": 4} | {f"{OPTIONS}.{name}": value for name, value in options.items()}
    assert dlio.load_workload(None, keys | {"reader.data_loader": "pytorch"}).reader.read_threads == 4 * in_flight
    assert dlio.load_workload(None, keys | {"reader.data_loader": "tensorflow"}).reader.read_threads == 4


def test_the_forks_threads_read_during_the_steps_of_a_loader_with_no_workers():
    keys = {"dataset.format": "parquet", "reader.data_loader": "pytorch", "reader.read_threads": 0}
    assert not dlio.load_workload(None, keys).train.overlap
    assert dlio.load_workload(None, keys | {f"{OPTIONS}.prefetch_workers": 8}).train.overlap


def test_a_run_raises_a_soft_limit_on_open_files_that_its_threads_would_pass():
    generate("npy", 400, 1)
    keys = "reader.read_threads=400 storage.added_latency=300ms reader.cache=keep"
    done = subprocess.run(f"ulimit -Sn 100; {BIN}/dlio run {keys} --json", shell=True, capture_output=True, check=True)
    assert json.loads(done.stdout)["train"]["samples"] == 400


def test_parquet_is_read_ahead_only_under_mlpstorage_and_preprocessed_by_the_workers_alone():
    keys = ["dataset.format=parquet", "reader.data_loader=pytorch", "reader.read_threads=2", "dataset.data_folder=d"]
    keys += ["reader.preprocess_time=0.001", "workflow.generate_data=true"]
    command(*line("net_gpu", "out", *keys), **BENCHMARK)
    result = read("out/result.json")
    assert (result["workload"]["reader"]["read_threads"], result["train"]["samples"]) == (128, 16)
    assert result["workload"]["reader"]["computation_threads"] == 2
    assert any("read_threads becomes 128" in warning for warning in result["warnings"])
    assert (
        dlio.load_workload("conf/workload/net_gpu.yaml", dict(key.split("=") for key in keys)).reader.read_threads == 2
    )


@pytest.mark.parametrize(("size", "batch", "threads"), [(20_000, 24, 1024), (5_000_000, 1, 65)])
def test_threads_beyond_64_add_little_to_the_queue(cli, size, batch, threads):
    def queue_bytes(threads):
        keys = ["dataset.num_files_train=1000000", f"dataset.record_length_bytes={size}", "dataset.format=jpeg"]
        keys += ["workflow.generate_data=1", f"reader.batch_size={batch}", f"reader.read_threads={threads}"]
        return cli("plan", *keys)["memory"]["queue_bytes"]

    assert queue_bytes(32) < 0.6 * queue_bytes(64)
    assert 2 * threads * size <= queue_bytes(threads) < 1.2 * queue_bytes(64)


@pytest.mark.parametrize(
    "key",
    [
        f"{OPTIONS}.prefetch_workers=8",
        "dataset.data_gen_method=dgen",
        "dataset.parquet.use_s3dlio_gen=true",
        "dataset.num_files_generated=9",
        f"{OPTIONS}.storage_library=minio",
        f"{OPTIONS}.uri_scheme=s3",
        "storage.load_balance_strategy=random",
        "storage.post_generation_settle_seconds=1",
        "dataset.generation_threads=3",
    ],
)
def test_a_key_with_no_effect_gets_a_warning(cli, key):
    warnings = cli("plan", "dataset.num_files_train=2", "dataset.num_samples_per_file=1", "workflow.train=0", key)
    assert any(text.startswith(f"{key.partition('=')[0]} has no effect") for text in warnings["warnings"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({f"{OPTIONS}.prefetch_window": "many"}, "bad value 'many' for storage.storage_options.prefetch_window"),
        ({f"{OPTIONS}.uri_scheme": "ftp"}, "bad value 'ftp'"),
        ({"storage.storage_type": "aistore"}, "its S3 gateway"),
        ({"storage.storage_type": "direct_fs", f"{OPTIONS}.uri_scheme": "s3"}, "Remove one"),
    ],
)
def test_what_cannot_be_honoured_is_refused(keys, message):
    with pytest.raises(UsageError, match=message):
        dlio.load_workload(None, keys)


def test_a_run_waits_for_the_store_to_settle_only_after_it_has_generated(monkeypatch):
    naps = []
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: (naps.append(seconds), sleep(seconds)))
    storage = {"storage_type": "parallel_fs", "post_generation_settle_seconds": 0.15}
    for waits in (True, False):
        naps.clear()
        run(workflow={"generate_data": True, "train": False}, storage=storage, reader={"write_threads": 3})
        assert (0.1 in naps) == waits


def test_files_that_have_to_be_listed_get_a_warning():
    generate("npy")
    for path in Path("data").glob("*.json"):
        path.unlink()
    warnings = run(dataset={"skip_listing": True})["warnings"]
    assert any(text.startswith("dataset.skip_listing has no effect") for text in warnings)


def test_in_a_bucket_the_validation_finds_a_missing_object_before_training(bucket):
    injected = ["storage.storage_type=s3", f"storage.storage_root={bucket.name}", f"{OPTIONS}.storage_library=s3dlio"]
    keys = [*injected, f"{OPTIONS}.uri_scheme=s3", "storage.s3_force_path_style=true", *bucket.words(), *LISTING]
    command(*line("net_datagen", "made", *keys), **BENCHMARK)
    command(*line("net_gpu", "whole", *keys), **BENCHMARK)
    bucket.client.delete_object(Bucket=bucket.name, Key=sorted(bucket.sizes("data/net/train/"))[4])
    assert "is missing" in error_of(*line("net_gpu", "out", *keys), status=1, **BENCHMARK)
    assert json.loads(Path("out/result.json").read_text())["train"]["steps"] == 0


def test_a_run_whose_mpi_does_not_start_is_marked_too():
    without_mpi = os.environ | {"MPI4PY_LIBMPI": "absent.so", "PMI_RANK": "0", "PMI_SIZE": "2"}
    words = [BIN / "dlio_benchmark", *line("llm", "out")]
    done = subprocess.run(words, env=without_mpi, capture_output=True, check=False)
    assert done.returncode
    assert os.listdir("out") == [UNFINISHED]


@pytest.mark.parametrize(
    ("variable", "value"), [("S3_ENDPOINT_TEMPLATE", "http://h:{5...3}"), ("S3_ENDPOINT_FILE", "x")]
)
def test_a_list_of_no_servers_is_refused(monkeypatch, variable, value):
    Path("x").write_text("# none yet\n")
    monkeypatch.setenv(variable, value)
    with pytest.raises(UsageError, match=variable):
        load(storage__storage_type="s3_torch", storage__storage_root="main")


def test_a_key_that_another_overrules_gets_a_warning(cli):
    keys = ["storage.storage_type=direct_fs", "reader.odirect=false", "reader.data_loader=pytorch"]
    plan = cli("plan", "dataset.num_files_train=2", "workflow.generate_data=1", f"{OPTIONS}.simulate_io=true", *keys)
    for key in ("reader.odirect", "reader.data_loader"):
        assert any(text.startswith(f"{key} has no effect") for text in plan["warnings"])
