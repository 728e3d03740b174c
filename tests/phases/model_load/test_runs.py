"""Whole runs: their figures and verdicts, on several ranks, in a bucket, and in the commands around them."""

import csv
import json
import os
import tempfile
from pathlib import Path

import pytest

from dlio.errors import DlioError, UsageError
from dlio.phases.model_load.loader import Loader
from dlio.results.models.model_load import ModelLoad
from dlio.results.verdict.model_load import judge_load
from dlio.workload.keys.model_load import ModelLoadKeys
from dlio.workload.keys.storage import StorageKeys
from tests.network import network_mount
from tests.phases.model_load.support import (
    PATTERNS,
    SHAPE,
    SMALL,
    keys_for,
    load,
    save_sharded,
    shards,
    slice_of,
    tensors_of,
    words,
)
from tests.report.browser import chromium, opened
from tests.support import answer, command, error_of, program, summary_of, this_process, tree

pytestmark = pytest.mark.timeout(120)

SLOW = SMALL | {"storage.bandwidth_limit": "4MB"}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.usefixtures("direct_reads")
def test_a_load_is_cold_though_the_model_has_just_been_read(pattern):
    load()
    size = sum(map(len, map(Path.read_bytes, shards())))
    result = load(pattern=pattern)
    section = result["model_load"]
    assert section["cached_percent"] == 0
    assert section["device_bytes_read"] >= size
    assert section["bytes_per_second"] == pytest.approx(section["bytes_read"] / section["seconds"])
    assert section["read_amplification"] == pytest.approx(1, abs=0.05)
    assert section["odirect"] == result["workload"]["model_load"]["odirect"] == (pattern == "parallel")
    assert section["opens"] == section["files"]
    assert not result["warnings"]
    assert "amplification 1.0" in summary_of(result)


@pytest.mark.usefixtures("direct_reads")
def test_a_warm_load_says_so():
    load(pattern="eager")
    result = load(cache="keep")
    assert (result["model_load"]["cached_percent"], result["verdict"]["bound"]) == (100, "client")
    assert "100% of the model was in memory, as model_load.cache is keep" in result["warnings"][0]


@pytest.mark.usefixtures("direct_reads")
def test_the_devices_count_stands_in_where_the_kernel_hides_another_users_pages(monkeypatch):
    monkeypatch.setattr("dlio.results.model_load.resident_share", lambda _: None)
    assert load(pattern="mmap")["model_load"]["cached_percent"] == 0
    assert load(pattern="mmap", cache="keep")["model_load"]["cached_percent"] > 95


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a tmpfs")
def test_a_model_in_memory_is_no_storage():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        result = load(folder=folder)
        with pytest.raises(UsageError, match=r"model_load\.odirect=true cannot work"):
            load(folder=folder, odirect=True)
    assert "It came from memory, as it is on tmpfs" in result["verdict"]["text"]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.usefixtures("direct_reads")
def test_a_limit_sets_the_pace(pattern):
    result = load(SLOW, pattern=pattern)
    section = result["model_load"]
    assert section["bytes_per_second"] <= 4e6
    timeline = section["timeline"]
    assert sum(timeline["bytes_per_second"]) * timeline["seconds"][0] == pytest.approx(section["bytes_read"], 1e-3)
    assert result["warnings"] == ["The load was slowed on purpose, by storage.bandwidth_limit."]


@pytest.mark.usefixtures("direct_reads")
def test_each_of_several_loads_is_cold_and_follows_the_command():
    result = load(SMALL | {"train.between_epochs": "echo >> rounds"}, pattern="mmap", repeats=3)
    section = result["model_load"]
    assert (section["loads"], Path("rounds").read_text(), result["warnings"]) == (3, "\n\n", [])
    assert section["device_bytes_read"] >= section["weight_bytes"] == 3 * section["model_bytes"]
    assert sum(section["each_seconds"]) == pytest.approx(section["seconds"], 1e-5)


def test_a_run_for_a_time_has_live_rows_that_add_up():
    result = load(SMALL | {"train.duration": 0.5, "output.live": "live.csv"}, pattern="prefetch")
    rows = list(csv.DictReader(Path("output/live.csv").read_text().splitlines()))
    for name in ("bytes_read", "opens", "metadata_calls"):
        assert sum(int(row[name]) for row in rows) == result["model_load"][name]


def test_each_engine_loads(engine):
    section = load(SMALL | {"storage.engine": engine})["model_load"]
    assert section["bytes_read"] >= sum(path.stat().st_size for path in shards())


def test_a_trace_has_every_request():
    result = load(SMALL | {"workflow.profiling": True})
    events = json.loads(Path(result["profile"]["trace"]).read_text())
    sizes = {name: [event["args"]["bytes"] for event in events if event["name"] == name] for name in ("read", "write")}
    assert len(sizes["read"]) == result["model_load"]["reads"]
    assert sum(sizes["read"]) == result["model_load"]["bytes_read"]
    assert sum(sizes["write"]) == sum(path.stat().st_size for path in shards())
    assert [event["name"] for event in events].count("model load") == 1


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_file_that_shrinks_before_the_load_fails_it(pattern, monkeypatch):
    save_sharded()
    prepare = Loader._prepare_cache
    monkeypatch.setattr(Loader, "_prepare_cache", lambda self: os.truncate(shards()[1], 1000) or prepare(self))
    with pytest.raises(DlioError, match=r"00002-of-00003\.safetensors is truncated or corrupt at offset"):
        load({}, pattern=pattern)


def test_a_read_that_hangs_ends_the_run():
    with pytest.raises(DlioError, match=r"stalled: reading model/model-0000"):
        load(SMALL | {"storage.added_latency": 100, "storage.stall_timeout": 0.5})


def verdict_of(section, ranks, **keys):
    """The verdict on a load of ten seconds by ranks that differ from an idle one as given."""
    idle = section["per_rank"][0] | {"seconds": 10, "cpu_seconds": 1, "host_cores": 8, "cores_busy_percent": 20}
    idle["suspended_seconds"] = 0
    changed = {"seconds": 10, "cached_percent": 0, "per_rank": [idle | rank for rank in ranks]}
    storage = StorageKeys(bandwidth_limit=keys.pop("limit", None))
    verdict = judge_load(ModelLoad.from_json(section | changed), ModelLoadKeys(read_threads=16, **keys), storage)
    return f"{verdict.bound}: {verdict.text}"


def test_verdicts():
    section = load()["model_load"]
    for ranks, keys, bound, evidence in [
        ([{}], {}, "storage", "16 requests in flight"),
        ([{}], {"pattern": "mmap"}, "storage", "one request in flight"),
        ([{}], {"limit": section["bytes_read"] / 10}, "storage", "storage.bandwidth_limit set that pace"),
        ([{"cpu_seconds": 38}] * 2, {}, "client", "used 95% of their 8 cores"),
        ([{"cpu_seconds": 9.5}], {"pattern": "mmap"}, "client", "The one thread"),
        ([{"cores_busy_percent": 99}], {}, "client", "other processes"),
        ([{"suspended_seconds": 6}], {}, "client", "did not run for 6.00 s"),
        ([{"copy_seconds": 120}], {}, "client", "Copies to the GPU took 75%"),
        ([{"seconds": 5}, {"seconds": 5}, {"rank": 2}], {}, "sync", "Rank 2 on"),
    ]:
        verdict = verdict_of(section, ranks, **keys)
        assert verdict.startswith(bound), verdict
        assert evidence in verdict


@pytest.mark.parametrize("pattern", PATTERNS)
def test_ranks_generate_together_and_read_their_slices(pattern, running_ranks):
    planned = answer("plan", *words(pattern=pattern, tensor=2), via=this_process)["model_load"]
    section = answer("run", *words(pattern=pattern, tensor=2), ranks=2, via=running_ranks)["model_load"]
    tensors = tensors_of().items()
    shares = [sum(slice_of(name, tensor, rank, 2).nbytes for name, tensor in tensors) for rank in range(2)]
    assert [rank["weight_bytes"] for rank in section["per_rank"]] == shares
    assert section["seconds"] == pytest.approx(max(rank["seconds"] for rank in section["per_rank"]), 1e-5)
    assert section["read_amplification"] == pytest.approx(2 if pattern == "eager" else 1, abs=0.02)
    assert planned["bytes_read"] <= section["bytes_read"] <= 1.01 * planned["bytes_read"]
    assert planned["bytes_written"] == sum(path.stat().st_size for path in shards())
    row_parallel_ranges = 2 * 3 * SHAPE["hidden_size"]
    assert (section["reads"] > 2 * row_parallel_ranges) == (pattern != "eager")
    load(folder="alone")
    assert tree("model") == tree("alone")


def test_replicas_each_read_everything_and_damage_stops_all(running_ranks):
    save_sharded()
    section = answer("run", *words({}), ranks=2, via=running_ranks)["model_load"]
    assert section["weight_bytes"] == 2 * section["model_bytes"]
    os.truncate(shards()[2], 1000)
    assert "at offset 1000" in error_of("run", *words({}), ranks=2, via=running_ranks, status=1)


@pytest.mark.slow
def test_hosts_with_folders_of_their_own_each_get_the_model():
    done = program("own_hosts.py", "0,0,1", "run", *words(), "--json", ranks=3)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["hosts"] == 2
    load()
    assert tree("host0/model") == tree("host1/model") == tree("model")


def test_in_a_bucket(bucket, proxy, running_ranks):
    model = SMALL | bucket.keys(proxy.endpoint)
    folder = f"{bucket.url}/llama"
    result = load(model, folder=folder)
    load()
    assert bucket.tree("llama/") == tree("model")
    assert (result["model_load"]["file_system"], result["model_load"]["cached_percent"]) == ("s3", None)
    assert not result["warnings"]
    assert load(model, folder=folder, pattern="eager")["model_load"]["reads"] == len(shards())
    sliced = answer("run", *words(model, folder=folder, tensor=2), ranks=2, via=running_ranks)["model_load"]
    assert sliced["reads"] == 2 * 3 * len(shards())  # The length, the header, and one request across all gaps.
    with pytest.raises(UsageError, match=r"pattern=mmap reads files"):
        load(model, folder=folder, pattern="mmap")
    load(model | {"model.num_layers": 1}, folder=folder)
    assert len(bucket.sizes("llama/")) < len(tree("model"))


def test_a_users_model_in_a_bucket_is_only_read(bucket, proxy):
    save_sharded()
    bucket.copy("model", "mine/")
    assert load(SMALL | bucket.keys(proxy.endpoint), folder=f"{bucket.url}/mine")["model_load"]["tensors"] == 9
    assert proxy.seen("^GET")
    assert not proxy.seen("^(PUT|POST|DELETE)")


@pytest.mark.slow
def test_on_a_network_mount():
    with network_mount() as network:
        model = SMALL | {"model.transformer.vocab_size": 1_000_001, "model_load.shard_bytes": "200MiB"}
        load(model, folder=network.point / "model")
        before = network.served_bytes()
        section = load(model, folder=network.point / "model")["model_load"]
        assert section["network_bytes_read"] == pytest.approx(network.served_bytes() - before, 0.1)
    assert section["network_bytes_read"] == pytest.approx(section["model_bytes"], 0.25)
    assert section["cached_percent"] < 5
    assert not section["odirect"]


def test_capacity_points_to_a_sweep():
    assert "dlio sweep" in error_of("capacity", *words(), status=2, via=this_process)


def test_compare_goes_by_the_time_and_a_page_has_the_charts():
    for name, limit in (("fast", "40MB"), ("slow", "1MB")):
        command("run", *words(), f"storage.bandwidth_limit={limit}", f"output.folder={name}", via=this_process)
    compared = command("compare", "fast", "slow", via=this_process).stdout
    assert "Model load" in compared
    command("report", "slow", "--html", "page.html", via=this_process)
    with chromium() as browser, opened(browser, "page.html") as page:
        assert "The model loaded in" in page.inner_text(".verdict")
        assert page.locator("#model_load .js-plotly-plot").count() == 3
        assert not page.locator("#ranks").count()


@pytest.mark.slow
def test_a_sweep_over_patterns():
    sweep = {"parameters": keys_for(), "variables": {"model_load.pattern": ["parallel", "eager"]}}
    Path("sweep.yaml").write_text(json.dumps(sweep))
    assert command("sweep", "--config", "sweep.yaml", via=this_process).stderr.count("Model load") == 2
    table = command("report", "sweep", via=this_process).stdout
    assert all(word in table for word in ("Model load", "parallel", "eager"))


def test_a_readers_key_is_answered_with_the_loads_own():
    assert load(SMALL | {"reader.odirect": True, "reader.batch_size": 2})["warnings"] == [
        "Nothing is trained, so these have no effect: reader.batch_size, reader.odirect. "
        "Did you mean model_load.odirect?"
    ]


def test_a_root_holds_the_model_and_brings_no_warning():
    assert not load(SMALL | {"storage.storage_root": "root"})["warnings"]
    assert shards("root/model")


@pytest.mark.parametrize("phase", ["model_load", "kv_cache"])
def test_a_forgotten_switch_is_named_though_the_run_fails(phase):
    stderr = command("run", f"{phase}.folder=there", status=2, via=this_process).stderr
    assert f"{phase}.folder has no effect: workflow.{phase} is false" in stderr
