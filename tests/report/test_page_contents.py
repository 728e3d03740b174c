"""What pages say, as far as that needs no browser: sizes, each checkpoint, the answers, and the commands."""

import html
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlio
from dlio.cli.arguments import split_overrides
from dlio.compat.records import RECORD_TRANSLATOR
from dlio.errors import UsageError
from dlio.report.amounts import amount, distinct_settings, setting
from dlio.report.checkpoint_tables import checkpoint_tables, waits_for_writes
from dlio.report.commands import repeat_of
from dlio.report.discovery import read_records
from dlio.report.many_runs import many_runs
from dlio.results.loading import parse_result
from dlio.units import exact_bytes, parse_bytes
from dlio.workload import preset_names
from tests.report.support import changed, mix, report, reported, search, write
from tests.support import answer, this_process


def text_of(*words):
    """Return the words of the page, without its scripts."""
    report(*words, "--html", "page.html")
    body = Path("page.html").read_text().partition("<main>")[2].partition("</main>")[0]
    return html.unescape(re.sub(r"<script.*?</script>|<[^>]+>", "", body, flags=re.DOTALL))


def commands_of(*words):
    report(*words, "--html", "page.html")
    return list(
        map(html.unescape, re.findall(r'<pre class="command">(.*?)</pre>', Path("page.html").read_text(), re.S))
    )


def words_of(command):
    """Return what a shell passes to dlio."""
    script = f'export TMPDIR="$PWD"; dlio() {{ printf "%s\\0" "$@"; }}; {command}'
    shell = subprocess.run(["sh", "-c", script], capture_output=True, check=True)
    return shell.stdout.decode().split("\0")[:-1]


@given(st.integers(0, 5000), st.sampled_from([1, 1000, 1024]), st.integers(0, 4))
def test_an_exact_size_reads_back(count, base, power):
    assert parse_bytes(exact_bytes(count * base**power)) == count * base**power


def test_sizes_are_written_in_units():
    assert setting("reader.transfer_size", 10485760) == "10 MiB"
    assert setting("model_load.shard_bytes", 5_000_000_000) == "5 GB"
    assert setting("storage.bandwidth_limit", 400 << 20) == "400 MiB/s"
    assert setting("dataset.num_files_train", 1024) == "1024"
    assert setting("output.labels.cache_bytes", "1024") == "1024"
    assert amount("system.memory_bytes", f"{2 << 40} / {1 << 40}") == "2.0 TiB / 1.0 TiB"
    assert list(distinct_settings("dataset.record_length_bytes", [146600628, 146600629, 114660]).values()) == [
        *("139.8 MiB (146,600,628)", "139.8 MiB (146,600,629)", "112.0 KiB")
    ]


def test_a_size_is_one_value_however_a_sweep_spelt_it(result):
    spellings = {"a": "10MiB", "b": 10485760, "c": "10240 KiB", "d": "2MiB"}
    write("sweep/sweep.json", {"version": 1, "runs": list(spellings), "variables": ["reader.transfer_size", "piece"]})
    for name, size in spellings.items():
        parameters = {"reader.transfer_size": size, "piece": size}
        run = {"version": 1, "id": name, "parameters": parameters, "status": "ok" if name == "b" else "failed"}
        write(f"sweep/runs/{name}/run.json", run)
    write("sweep/runs/b/result.json", changed(result, {"workload.reader.transfer_size": 10 << 20}))
    records, _ = read_records(["sweep"], RECORD_TRANSLATOR)
    order = many_runs(records, ())["data"]["order"]
    assert order["reader.transfer_size"] == ["2 MiB", "10 MiB"]
    assert order["piece"] == ["2MiB", "10MiB"]
    assert len(reported("sweep", "--where", "transfer_size=10MiB")["runs"]) == 3
    assert len(reported("sweep", "--where", "piece=10485760")["runs"]) == 3


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_waits_for_each_checkpoint_add_up_to_the_whole(asynchronous):
    keys = {"workflow.checkpoint": True, "model.model_size_bytes": "1MiB", "storage.write_bandwidth_limit": "10MiB"}
    keys |= {"dataset.num_files_train": 1, "dataset.num_samples_per_file": 32, "train.epochs": 3}
    stored = dlio.run(dlio.load_workload("demo", keys | {"checkpoint.asynchronous": asynchronous})).to_dict()
    result = parse_result(stored, Path("result.json"))
    waits = waits_for_writes(result, result.checkpoint)
    assert len(waits) == 3
    assert sum(waits) == pytest.approx(stored["train"]["checkpoint_seconds"], abs=1e-3)


def test_a_wait_belongs_to_the_write_that_was_waited_for(result):
    def table(fields):
        return checkpoint_tables(parse_result(changed(result, fields), Path("result.json")))[0]["rows"]

    def spans(*lengths):
        return [{"name": "checkpoint", "start_seconds": 10, "end_seconds": 10 + length} for length in lengths]

    one = {"name": "a", "bytes": 1 << 30, "seconds": 2, "bytes_per_second": 1 << 29}
    fields = {"train.seconds": 90, "train.checkpoint_seconds": 10}
    long_run = {"checkpoint.writes": [one, one | {"merged": 2}, one], "timeline.spans": spans(2, 1, 3)}
    assert table(fields | long_run) == [
        ["a", "1.0 GiB", "2.00 s", "512.0 MiB/s", "2.00 s", "2.00%"],
        ["a, mean of 2", "512.0 MiB", "1.00 s", "512.0 MiB/s", "2.00 s", "2.00%"],
        ["a", "1.0 GiB", "2.00 s", "512.0 MiB/s", "-", "-"],
    ]
    steps = {"steps": 9, "seconds": 1, "samples_per_second": 1, "stall_seconds_per_step": 0, "au_percent": 90}
    cost = {"during_writes": steps, "between_writes": steps, "slowdown_percent": 0, "drain_seconds": 7}
    background = {"checkpoint.writes": [one, one], "checkpoint.asynchronous": cost, "timeline.spans": spans(0, 3)}
    assert [row[4] for row in table(fields | background)] == ["3.00 s", "7.00 s"]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"bound": "client", "lower_bound": True}, "At least 24 accelerators"),
        ({"accelerators": 0, "bound": "client", "lower_bound": True}, "\n0 accelerators"),
        ({"accelerators": None, "status": "interrupted"}, "No answer\nThe search was interrupted."),
        ({"accelerators": None, "status": "failed", "error": "no room", "trials": []}, "The search failed: no room"),
        ({"confirmed": False}, "No long trial confirmed this."),
        ({"workload.storage.added_latency": 0.1}, "slowed on purpose, by storage.added_latency"),
        ({"system": []}, "did not record its system"),
        ({"tuning": {"settings": None, "trials": []}}, "dlio capacity --tune "),
    ],
)
def test_an_answer_comes_with_what_qualifies_it(result, fields, said):
    assert said in text_of(write("capacity.json", changed(search(result, "net", accelerators=24), fields)))


def test_searches_of_one_workload_are_told_apart_and_selected(result):
    for place, firmware in enumerate(("4.1", "4.10", "4.10")):
        fields = {"workload.output.labels": {"firmware": firmware}}
        write(f"offer/capacity.{place}.json", changed(search(result, "net", accelerators=8 + place), fields))
    text = text_of("offer")
    assert "net (firmware 4.1)\n8 accelerators" in text
    assert "net (firmware 4.10), search 2\n10 accelerators" in text
    assert "9 accelerators" not in text_of("offer", "--where", "firmware=4.1")
    with pytest.raises(UsageError, match="only answers of `dlio capacity`"):
        text_of("offer", "--csv", "runs.csv")


@pytest.mark.parametrize(
    ("fields", "message"), [({"schema": 2}, "Upgrade dlio"), ({"trials": [{}]}, "damaged: trials.0.accelerators")]
)
def test_a_search_that_cannot_be_read_is_named(result, fields, message):
    with pytest.raises(UsageError, match=f"capacity.json .*{message}"):
        text_of(write("capacity.json", search(result, "net", accelerators=1) | fields))


def loaded_by(command):
    _, *overrides = words_of(command)
    return dlio.load_workload(None, split_overrides(overrides)).to_json()


def test_a_command_gives_back_every_preset_and_odd_values():
    odd = {"output.labels.note": 'it\'s $(touch x) `a` "b" {c}, d', "dataset.key": ["a b", "c,d"]}
    odd |= {"storage.mpiio_hints.cb_buffer_size": "4MiB", "dataset.record_dims": [3, 4], "dataset.format": "hdf5"}
    odd |= {"dataset.csv_delimiter": "tab", "dataset.data_folder": "a folder/*", "reader.file_shuffle": "off"}
    for workload in (*map(dlio.load_workload, preset_names()), dlio.load_workload(None, odd)):
        keys = workload.to_json()
        assert loaded_by(repeat_of("run", keys, 1, 1).command) == changed(keys, {"output.folder": "output"})


def test_a_command_takes_its_secrets_from_the_environment(result):
    secret = "alice:Tr0ub4dor-and-3"
    store = {"endpoint_url": f"https://{secret}@store.example", "secret_access_key": "wJalrXUtnFEMI7K7MDENG"}
    fields = {"workload.storage.storage_options": store, "workload.output.labels": {"api_key": "k3y-0f-the-Vendor"}}
    write("offer/capacity.json", changed(search(result, "net", accelerators=1), fields | {"ranks": 1}))
    write("offer/result.json", changed(result, fields))
    commands = commands_of("offer")
    assert not re.search("Tr0ub4dor|wJalrXUtn|k3y-0f", Path("page.html").read_text())
    assert len(commands) == 2
    for command in commands:
        assert "storage.storage_options.endpoint_url=https://${oc.env:DLIO_SECRET_1}@store.example" in words_of(command)
    with pytest.raises(UsageError, match=r"DLIO_SECRET_1.*not set"):
        loaded_by(commands[0])


def test_a_mix_has_one_command_with_every_tenant(result):
    write("offer/capacity.json", search(result, "net", accelerators=1))
    write("offer/mix.json", mix(result))
    _, command = commands_of("offer")
    subcommand, *files, _, ranks = (word for word in words_of(command) if "=" not in word)
    assert (subcommand, [Path(file).stem for file in files], ranks) == ("mix", ["serve", "save"], "1,1")
    second = split_overrides([word.removeprefix("2:") for word in words_of(command) if word.startswith("2:")])
    left_to_the_run = {"output.folder": "output", "reader.interleave_files": None}
    assert dlio.load_workload(files[1], second).to_json() == changed(result["workload"], left_to_the_run)


def test_the_commands_repeat_the_work():
    small = ["dataset.num_files_train=2", "dataset.num_samples_per_file=4", "dataset.record_length_bytes=4KiB"]
    small += ["reader.batch_size=2", "train.computation_time=0.002", "output.folder=offer", "metric.au=0.999999"]
    small += [f"output.live={Path('live.csv').absolute()}", "output.log_file=log.txt"]
    found = answer("capacity", "demo", *small, "storage.added_latency=0.01", "reader.read_threads=1", via=this_process)
    ran = answer("run", "demo", *small, "workflow.checkpoint=true", "model.model_size_bytes=1MB", via=this_process)
    assert found["system"][0]["data"] == ran["system"][0]["data"] | {
        "size_bytes": found["system"][0]["data"]["size_bytes"]
    }
    search_again, run_again = (answer(*words_of(command), via=this_process) for command in commands_of("offer"))
    usual = {"output.folder": "output", "output.log_file": None, "output.live": None}
    for before, again in ((found, search_again), (ran, run_again)):
        assert again["workload"] == changed(before["workload"], usual)
    assert search_again["accelerators"] == found["accelerators"] == 0
    assert run_again["io"]["bytes_read"] == ran["io"]["bytes_read"]
    assert run_again["checkpoint"]["bytes_written"] == ran["checkpoint"]["bytes_written"]
    assert not [text for text in run_again["warnings"] if "no effect" in text]
