"""Whole runs: how the bytes move, what the latencies count, and the verdict."""

import csv
import json
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

import dlio
from dlio.errors import UsageError
from dlio.meters.kv_cache import KvStats
from dlio.meters.mounts import file_system_type
from dlio.redaction import MASK, is_secret_name
from dlio.results.kv_cache import kv_cache_section
from dlio.results.verdict.kv_cache import judge_kv_cache
from dlio.workload.keys.kv_cache import KvCacheKeys
from dlio.workload.keys.storage import StorageKeys
from tests.phases.kv_cache.support import PROMPTS, counts_of, files, keys_of, modelled, serve, words_of, write_trace
from tests.report.browser import chromium, opened
from tests.support import BIN, answer, command, summary_of, this_process

TALK = {"trace": None, "speed": 1, "users": 4, "duration": 0.4, "think_time": 0.02, "bytes_per_token": 16}
TALK |= {"prefill_tokens_per_second": 1e6, "decode_tokens_per_second": 1e5}


@pytest.fixture(autouse=True)
def _trace(_own_folder_and_no_leaks):
    write_trace()


@pytest.mark.usefixtures("direct_reads")
@pytest.mark.parametrize("engine", ["pread", "io_uring"], indirect=True)
@pytest.mark.parametrize(("odirect", "page_cache"), [(None, "bypassed"), (False, "evicted")])
@pytest.mark.parametrize(("bytes_per_token", "transfer_size"), [(33, None), (129, "16KiB")])
def test_every_read_comes_from_the_storage(engine, odirect, page_cache, bytes_per_token, transfer_size):
    write_trace([[0, 1, 2]] * 5)
    size = 511 * bytes_per_token
    others = {"storage.engine": engine, "reader.transfer_size": transfer_size}
    section = serve(others, odirect=odirect, bytes_per_token=bytes_per_token, block_tokens=511, keep_files=True)[
        "kv_cache"
    ]
    assert (section["bytes_read"], section["bytes_written"]) == (12 * size, 3 * size)
    assert [path.stat().st_size for path in files()] == [size] * 3
    assert (section["page_cache"], section["opens"]) == (page_cache, 15)
    if file_system_type(".") in ("ext4", "xfs"):
        assert section["device_bytes_read"] >= section["bytes_read"]
        assert section["cached_percent"] == 0


def test_blocks_that_are_kept_in_the_page_cache_get_a_warning():
    result = serve({"reader.cache": "keep"}, bytes_per_token=1024)
    assert result["kv_cache"]["page_cache"] == "kept"
    if file_system_type(".") in ("ext4", "xfs", "tmpfs"):
        assert result["kv_cache"]["cached_percent"] > 90
        assert any("came from this host's memory" in text for text in result["warnings"])


@pytest.mark.parametrize("phase", ["kv_cache", "model_load"])
def test_a_written_refusal_of_o_direct_holds_and_a_stored_default_is_none(phase):
    def odirect(source, keys):
        return getattr(dlio.load_workload(source, keys), phase).odirect

    asked = {f"workflow.{phase}": True}
    refusal = {"reader.odirect": "false"}
    Path("stored.json").write_text(json.dumps(dlio.load_workload(None, asked).to_json()))
    assert odirect(None, asked) is odirect("stored.json", {}) is None
    assert odirect(None, asked | refusal) is odirect("stored.json", refusal) is False
    assert odirect(None, asked | refusal | {f"{phase}.odirect": True}) is True


def test_the_memory_tier_spares_reads_and_changes_no_count():
    write_trace([[0, 1], [2, 3], [0, 1], [0, 1]])
    result = serve(memory_bytes="16KiB")
    assert counts_of(result) == (8, 4, 4, 0)
    assert (result["kv_cache"]["blocks_hit_in_memory"], result["kv_cache"]["bytes_read"]) == (2, 2 * 8192)


def system_calls(**keys):
    if not shutil.which("strace"):
        pytest.skip("there is no strace")
    line = ["strace", "-f", "--seccomp-bpf", "-y", "-o", "calls", "-e", "trace=/^(openat|rename.*|f.*sync|fadvise64)$"]
    done = subprocess.run([*line, BIN / "dlio", "run", "--json", *words_of(**keys)], capture_output=True, check=True)
    calls = re.findall(r"^\d+ +(\w+?)(?:at2?)?\(.*?[0-9a-f]{32}\.(\w+)", Path("calls").read_text(), re.MULTILINE)
    return json.loads(done.stdout)["kv_cache"], Counter(calls)


def test_a_block_is_written_once_under_a_temporary_name_and_never_fsynced():
    _, calls = system_calls(odirect=False)
    assert 7 <= calls.pop(("open", "tmp")) <= 14  # A subfolder is made when an open misses it.
    assert calls == {
        **dict.fromkeys([("fadvise64", "tmp"), ("rename", "tmp")], 7),
        **dict.fromkeys([("open", "bin"), ("fadvise64", "bin")], 7),
    }


def test_mlperfs_pattern_fsyncs_a_file_a_turn_and_evicts_it_before_each_of_many_reads():
    section, calls = system_calls(pattern="mlperf", trace=None, users=2, duration=0.3, bytes_per_token=4)
    assert calls["fsync", "bin"] == section["blocks_written"] > 0
    assert calls["open", "bin"] == calls["fadvise64", "bin"] == section["opens"]
    assert set(calls) == {("fsync", "bin"), ("open", "bin"), ("fadvise64", "bin")}
    assert section["storage_p95_seconds"] > 0
    assert section["block_bytes"] is None


def test_latency_counts_from_when_a_request_was_due():
    """Ten requests are due within 10 ms, and one reader takes 30 ms for each."""
    write_trace([[0]])
    late = [{"timestamp": 300 + n, "input_length": 512, "output_length": 1, "hash_ids": [0]} for n in range(10)]
    with open("trace.jsonl", "a") as file:
        file.writelines(json.dumps(request) + "\n" for request in late)
    result = serve({"storage.added_latency": 0.03}, speed=1, read_threads=1, prefill_tokens_per_second=1e5)
    section = result["kv_cache"]
    assert section["first_token_seconds"]["max"] >= 0.03 * section["blocks_hit"] - 0.01
    assert section["prefill_seconds"]["max"] == pytest.approx(512 / 1e5)
    if section["blocks_hit"]:  # unless the machine is so busy that the first write took 300 ms
        assert section["speedup"] < 1
        assert result["verdict"]["text"].startswith("Loading lost to recomputing")
        assert result["verdict"]["bound"] in ("storage", "client")


@pytest.mark.parametrize("limit", ["storage.bandwidth_limit", "storage.write_bandwidth_limit"])
def test_a_stall_at_the_end_shows_and_does_not_hold_the_run(limit, monkeypatch):
    monkeypatch.setattr("dlio.phases.kv_cache.serving._LEAST_GRACE_SECONDS", 0.2)
    result = serve({limit: 1}, **TALK, warm_start=True, first_token_target=0.1)
    section = result["kv_cache"]
    assert section["requests_unfinished"] == 4
    assert section["first_token_seconds"]["p99"] > 0.19
    assert section["target_met"] is False
    assert any("still waited for blocks" in text for text in result["warnings"])
    assert not files()


@pytest.mark.parametrize("engine", ["pread", "io_uring"], indirect=True)
def test_requests_that_the_end_cuts_off_do_not_beat_a_limit(engine, monkeypatch):
    monkeypatch.setattr("dlio.phases.kv_cache.serving._LEAST_GRACE_SECONDS", 0.05)
    limits = {"storage.bandwidth_limit": 1, "storage.write_bandwidth_limit": 1, "storage.engine": engine}
    section = serve(limits, **TALK, warm_start=True)["kv_cache"]
    assert section["blocks_hit"]
    assert section["bytes_read"] == 0
    assert section["recompute_seconds"] == pytest.approx(section["blocks_hit"] * 256 / 1e6)


@pytest.mark.parametrize("in_bucket", [False, True])
def test_writes_that_never_end_are_not_counted_and_are_blamed(in_bucket, request, monkeypatch):
    monkeypatch.setattr("dlio.phases.kv_cache.serving._LEAST_GRACE_SECONDS", 0.05)
    keys = {"storage.write_bandwidth_limit": 1}
    if in_bucket:
        bucket = request.getfixturevalue("bucket")
        keys |= bucket.keys() | {"kv_cache.folder": bucket.url}
    result = serve(keys, **TALK)
    section = result["kv_cache"]
    assert (section["bytes_written"], section["blocks_written"], section["peak_stored_bytes"]) == (0, 0, 0)
    assert section["blocks_unwritten"] > 0
    assert (section["speedup"], section["load_seconds"]["max"]) == (None, None)
    assert any("still to be written" in text for text in result["warnings"])
    assert "for the writes of earlier ones" in result["verdict"]["text"]
    assert "read_threads" not in result["verdict"]["text"]


def test_the_verdict_weighs_loading_against_the_prefill_that_it_saved():
    result = serve(prefill_tokens_per_second=2, first_token_target=1000)
    section = result["kv_cache"]
    assert section["recompute_seconds"] == 7 * 512 / 2
    assert section["loading_seconds"] == pytest.approx(4 * section["load_seconds"]["mean"])
    assert section["speedup"] == section["recompute_seconds"] / section["loading_seconds"]
    assert f"Loading beat recomputing by a factor of {section['speedup']:,.1f}" in result["verdict"]["text"]
    assert "kept the target" in result["verdict"]["text"]
    assert "since no prefill was emulated" in result["verdict"]["text"]
    assert "14 requested, 7 hit (50.0%); 7 written, 0 evicted" in summary_of(result)


@pytest.mark.parametrize("users", [1, 8, 40])
def test_at_speed_0_more_users_skip_no_reads(users):
    write_trace([[0, 1, 2]] * 40)
    assert counts_of(serve(users=users)) == (120, 117, 3, 0)


@pytest.mark.parametrize(("cpu_seconds", "words"), [(0.01, "did not run for 2.00 s"), (1, "could not keep up")])
def test_a_stopped_or_overloaded_process_is_not_the_storages_fault(cpu_seconds, words):
    stats = KvStats(requests=1)
    stats.note_time(2, cpu_seconds)
    keys = KvCacheKeys(speed=0)
    verdict = judge_kv_cache(keys, kv_cache_section(keys, [stats], None), StorageKeys(), 1)
    assert verdict.bound == "client"
    assert words in verdict.text


def test_the_written_blocks_of_a_request_that_was_cut_off_count_as_held():
    keys = KvCacheKeys(block_tokens=2, bytes_per_token=5)
    section = kv_cache_section(keys, [KvStats(blocks_added=9, blocks_written=3)], None)
    assert (section.peak_stored_bytes, section.blocks_unwritten) == (30, 6)


def test_a_cache_too_small_for_any_hit_is_named():
    write_trace([[0, 1], [0, 1]])
    assert "wanted again: raise kv_cache.capacity_bytes" in serve(capacity_bytes=8192)["verdict"]["text"]


def test_a_target_that_prefill_alone_misses_is_not_the_storages_fault():
    result = serve(**TALK | {"prefill_tokens_per_second": 10, "duration": 0.1}, first_token_target=1)
    assert result["verdict"]["bound"] == "compute"
    assert "Prefill alone takes" in result["verdict"]["text"]


def test_the_timeline_adds_up_and_a_warm_start_is_not_counted():
    section = serve(**TALK, warm_start=True, keep_files=True)["kv_cache"]
    timeline = section["timeline"]
    assert sum(timeline["read_bytes_per_second"]) * timeline["seconds"][0] == pytest.approx(section["bytes_read"])
    assert sum(timeline["write_bytes_per_second"]) * timeline["seconds"][0] == pytest.approx(section["bytes_written"])
    assert section["blocks_hit"] >= 8 * section["requests"]  # Every system prompt was there.
    assert len(files()) >= section["blocks_written"] + 8 * 8


def test_a_timed_run_has_live_rows_that_add_up_to_its_result():
    result = serve({"train.duration": 0.5, "output.live": "live.csv"}, **TALK | {"duration": 1000})
    assert "kv_cache.duration has no effect: train.duration is set." in result["warnings"]
    with open("output/live.csv") as file:
        rows = list(csv.DictReader(file))
    for name in ("requests", "bytes_read", "bytes_written", "opens", "metadata_calls"):
        assert sum(int(row[name]) for row in rows) == result["kv_cache"][name] > 0


def test_no_figure_or_key_with_token_in_its_name_is_taken_for_a_secret():
    serve({"train.duration": 0.2}, **TALK, first_token_target=2.5)
    assert MASK not in Path("output/result.json").read_text()
    assert all(map(is_secret_name, ["first_token", "FIRST_TOKEN_SECRET", "per_token"]))


def test_the_trace_has_each_request_and_each_call():
    result = serve({"workflow.profiling": True}, capacity_bytes=6 * 8192, users=2)
    section = result["kv_cache"]
    events = [event for event in json.loads(Path(result["profile"]["trace"]).read_text()) if event["ph"] == "X"]
    names = Counter(event["name"] for event in events)
    assert (names["load"], names["open"], names["remove"]) == (5, section["opens"], section["blocks_evicted"])
    read, written = ([event["args"] for event in events if event["name"] == name] for name in ("read", "write"))
    assert sum(call["bytes"] for call in read) == section["bytes_read"]
    assert sum(call["bytes"] for call in written) == section["bytes_written"]
    assert {call["file"] for call in read} <= {call["file"] for call in written}


def test_an_object_store_gets_one_put_a_block_and_is_left_empty(bucket, proxy):
    bucket.put("kv/theirs.bin", b"theirs")
    result = serve(bucket.keys(proxy.endpoint), folder=f"{bucket.url}/kv", capacity_bytes=6 * 8192)
    assert counts_of(result) == (14, 7, 7, 1)
    assert (len(proxy.seen(r"^PUT .*[0-9a-f]{32}\.bin")), len(proxy.seen(r"^GET .*[0-9a-f]{32}\.bin"))) == (7, 7)
    assert (result["kv_cache"]["file_system"], result["kv_cache"]["cached_percent"]) == ("s3", None)
    assert not result["warnings"]
    assert bucket.tree() == {"kv/theirs.bin": b"theirs"}
    write_trace([[0], [0]])
    large = serve(bucket.keys(proxy.endpoint), folder=f"{bucket.url}/kv", bytes_per_token="34KiB")["kv_cache"]
    assert large["bytes_read"] == large["bytes_written"] == 17 << 20
    assert not proxy.seen("uploadId")  # A kill could leave the parts of such an upload behind.
    with pytest.raises(UsageError, match=r"reader\.odirect=true cannot work"):
        serve(bucket.keys() | {"reader.odirect": True}, folder=f"{bucket.url}/kv")


def test_ranks_divide_the_trace_the_users_and_the_room(running_ranks):
    write_trace([range(100 * user, 100 * user + 2 + turn) for turn in range(2) for user in range(4)])
    result = answer("run", *words_of(keep_files=True), ranks=2, via=running_ranks)
    assert (result["kv_cache"]["requests"], counts_of(result)) == (8, (20, 8, 12, 0))
    assert sorted(len(files(folder)) for folder in Path("cache").iterdir()) == [6, 6]
    result = answer("run", *words_of(**TALK, folder="talk", capacity_bytes=20 * 4096), ranks=2, via=running_ranks)
    assert (result["kv_cache"]["users"], result["kv_cache"]["peak_stored_bytes"]) == (4, 20 * 4096)
    result = answer("run", *words_of(users=1, folder="talk"), ranks=2, via=running_ranks)
    assert counts_of(result) == (20, 8, 12, 0)
    assert "kv_cache.users is 1 over all ranks, which leaves 1 rank idle." in result["warnings"]
    assert not files("talk")


@pytest.mark.parametrize(
    ("name", "bytes_per_token", "users"),
    [
        ("kv_llama3_8b", 131_072, 16),
        ("kv_llama3_70b", 327_680, 16),
        ("kv_deepseek_v3", 70_272, 16),
        ("kv_mlperf_1", 131_072, 200),
        ("kv_mlperf_2", 131_072, 100),
        ("kv_mlperf_3", 327_680, 70),
        ("kv_demo", 2048, 12),
    ],
)
def test_the_presets_have_their_models_sizes(name, bytes_per_token, users):
    planned = answer("plan", name, via=this_process)
    assert (planned["kv_cache"]["bytes_per_token"], planned["kv_cache"]["users"]) == (bytes_per_token, users)
    assert planned["dataset"] is None
    assert not [text for text in planned["warnings"] if "would be refused" not in text]
    assert not Path("kv_cache").exists()


def test_keys_with_no_effect_are_named():
    warnings = serve({"reader.batch_size": 2, "reader.transfer_size": 4096}, turns=2, block_tokens=16)["warnings"]
    assert warnings[:2] == [
        "kv_cache.turns has no effect: kv_cache.trace gives the requests.",
        "Nothing is trained, so these have no effect: reader.batch_size.",
    ]
    assert "not one id for each 16 tokens" in warnings[2]
    planned = answer("plan", "demo", "kv_cache.users=3", via=this_process)
    assert planned["warnings"] == ["kv_cache.users has no effect: workflow.kv_cache is false."]


def test_model_keys_that_do_not_size_the_cache_are_given_the_right_reason():
    assert serve({"model.num_layers": 2, "model.parallelism.tensor": 2})["warnings"] == [
        "model.num_layers has no effect: kv_cache.bytes_per_token is set.",
        "model.parallelism.tensor has no effect: each rank stands for a whole server, with a KV cache of its own.",
    ]


def test_its_times_take_units():
    keys = dlio.load_workload(None, keys_of(duration="5m", think_time="0s", first_token_target="1.5s")).kv_cache
    assert (keys.duration, keys.think_time, keys.first_token_target) == (300, 0, 1.5)


def test_it_follows_a_training_only_if_that_is_asked_for():
    training = {"workflow.generate_data": True, "dataset.num_files_train": 2, "dataset.format": "npy"}
    result = serve(training | {"workflow.train": True, "dataset.record_length_bytes": 64})
    assert (result["train"]["samples"], counts_of(result)) == (2, (14, 7, 7, 0))
    with pytest.raises(UsageError, match="nothing to generate"):
        dlio.generate(dlio.load_workload("kv_demo"))
    assert not dlio.load_workload(None, {"workflow.kv_cache": "true"}).workflow.train


@pytest.mark.parametrize(("limit", "hit", "late", "bound"), [(None, 2, 0, "compute"), ("16KiB", 0, 2, "storage")])
def test_writes_that_cost_a_trace_its_hits_are_the_storages_fault(limit, hit, late, bound):
    write_trace([[0, 1], [0, 1]], milliseconds=700)
    result = serve({"storage.write_bandwidth_limit": limit}, speed=1, prefill_tokens_per_second=5000)
    assert (result["kv_cache"]["blocks_hit"], result["kv_cache"]["blocks_late"]) == (hit, late)
    assert result["verdict"]["bound"] == bound
    assert ("Writes fell behind: 100%" in result["verdict"]["text"]) == bool(late)


def test_no_dataset_is_generated_where_nothing_is_trained():
    generating = {"workflow.generate_data": True}
    result = serve(generating)
    planned = answer("plan", *words_of(generating), via=this_process)
    warning = "workflow.generate_data has no effect: nothing is trained, and a KV cache writes its own blocks."
    assert result["warnings"] == planned["warnings"] == [warning]
    assert (result["generate"], planned["dataset"]) == (None, None)
    with pytest.raises(UsageError, match="nothing to generate"):
        dlio.generate(dlio.load_workload("kv_demo", generating))
    assert {path.name for path in Path().iterdir()} == {"cache", "output", "trace.jsonl"}


def test_sweeps_reports_and_comparisons_know_its_figures():
    for folder, latency in (("a", 0.001), ("b", 0.1)):
        command("run", *words_of({"output.folder": folder, "storage.added_latency": latency}), via=this_process)
    changes = answer("compare", "a", "b", via=this_process)["experiments"][0]["figures"]
    assert changes["kv_cache.load_seconds.mean"]["b"] > 0.1
    assert not [key for key in changes if not key.startswith("kv_cache.")]
    assert "First token p99 (ms)" in command("report", "a", "b", via=this_process).stdout
    fixed = [f"-P{key}={json.dumps(value)}" for key, value in keys_of().items()]
    assert "First token p99" in command("sweep", *fixed, "-Vkv_cache.capacity_bytes=[8192]").stderr
    (run,) = answer("report", "sweep", via=this_process)["runs"]
    assert (run["kv_cache.blocks_hit"], run["workflow.train"]) == (modelled(PROMPTS, 1)[0][1], False)


def test_the_page_has_the_verdict_and_its_own_charts():
    serve(prefill_tokens_per_second=1)
    command("report", "output", "--html", "page.html", via=this_process)
    with chromium() as browser, opened(browser, "page.html") as page:
        assert page.locator(".verdict h2").inner_text() == "Loading beat recomputing"
        assert page.locator("#kv_cache .js-plotly-plot").count() == 7
        assert "Ranks" not in page.locator("h2").all_inner_texts()
