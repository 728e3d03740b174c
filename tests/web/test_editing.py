"""Forms change what they are asked to, and nothing else. PyYAML and ElementTree are the oracles."""

import json
import random
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

import dlio
from dlio.cli.arguments import split_overrides
from dlio.compat.dli.hosts_xml import read_computers
from dlio.web.key_forms import catalogue
from dlio.web.yaml_editing import leaves, with_value
from dlio.workload.lookup import find, preset_names
from tests.report.support import write
from tests.support import command, generate
from tests.web.support import Api

SAMPLES = Path("/work/shared/samples")
COMMENTED = """\
# About the file.
defaults: [demo]

data_reader:
    batch_size: 4      # so few
    # read_threads: 8
    file_shuffle: off
dataset: {record_length: 1KiB, format: "npz"}
checkpoint:   # none yet
# The end.
"""
TESTS = """\
<?xml version="1.0" encoding="utf-8"?>
<!-- before -->
<Tests owner="me">
\t<Test>
\t\t<Model>
\t\t\t<Name>sensor_net</Name> <!-- Имя -->
\t\t\t<Odd kind="x">a &amp; b</Odd>
\t\t</Model>
\t\t<FrameworkIndependent>
\t\t\t<InferenceFramework>PyTorch</InferenceFramework>
\t\t\t<BatchSize>1</BatchSize>
\t\t\t<Device></Device>
\t\t\t<IterationCount>2</IterationCount>
\t\t</FrameworkIndependent>
\t</Test>
</Tests>
"""


def canonical(path):
    return ElementTree.canonicalize(from_file=path, with_comments=True)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_an_edit_leaves_comments_spellings_and_line_ends(api, ending):
    draft = api.written("w.yaml", "\ufeff" + COMMENTED.replace("\n", ending))
    assert api.call(draft)["form"]["values"]["reader.file_shuffle"] == "off"
    api.set(draft, {"reader.batch_size": "16", "dataset.record_length_bytes": "2KiB", "dataset.format": ""})
    api.set(draft, {"checkpoint.keep_last": "2", "reader.sample_shuffle": "off", "output.labels.firmware": "4.10"})
    api.call(f"{draft}/save", name="w.yaml")
    expected = COMMENTED.replace(": 4 ", ": 16 ").replace('1KiB, format: "npz"', "2KiB")
    expected = expected.replace("off\n", "off\n    sample_shuffle: 'off'\n").replace("yet\n", "yet\n  keep_last: 2\n")
    assert Path("w.yaml").read_bytes().decode() == f"\ufeff{expected}output:\n  labels.firmware: '4.10'\n".replace(
        "\n", ending
    )
    assert dlio.load_workload("w.yaml").output.labels == {"firmware": "4.10"}


@pytest.mark.parametrize("encoding", ["utf-16", "cp1251"])
def test_letters_survive_whatever_the_encoding(api, encoding):
    draft = api.written("w.yaml", "# Имя\ntrain: {epochs: 2}\n".encode(encoding))
    api.set(draft, {"train.epochs": "3"})
    api.call(f"{draft}/save", name="w.yaml")
    assert Path("w.yaml").read_text(encoding) == "# Имя\ntrain: {epochs: 3}\n"
    draft = api.written("t.xml", TESTS.replace("utf-8", encoding).encode(encoding))
    api.set(draft, {"Model/Name": "alexnet"})
    api.call(f"{draft}/save", name="t.xml")
    assert Path("t.xml").read_text("utf-8") == TESTS.replace("sensor_net", "alexnet")


def test_random_edits_of_every_preset_change_one_key_and_keep_each_comment():
    draw = random.Random(0)
    keys = [field["key"] for field in catalogue()["workload"] if field["type"] != "mapping"]
    for name in preset_names():
        text = find(name).read_text()
        comments = text.count("#")
        text = json.dumps(yaml.safe_load(text), indent=draw.choice([None, 2, "\t"])) if draw.random() < 0.3 else text
        expected = leaves(yaml.safe_load(text.replace("\t", " ")), str)
        for _ in range(4):
            key = draw.choice(draw.choice([keys, list(expected) or keys]))
            value = draw.choice([None, None, 7, 1e-3, True, "a: b", "no", "é\n", [1, 2], "1:2"])
            if any(other.startswith(f"{key}.") for other in expected):
                continue
            text = with_value(text, key, value, "workload", str)
            expected = {name: old for name, old in (expected | {key: value}).items() if old is not None}
            assert leaves(yaml.safe_load(text.replace("\t", " ")) or {}, str) == expected
        assert text.startswith("{") or text.count("#") == comments


def test_an_edit_that_would_change_another_key_is_refused(api):
    draft = api.written("w.yaml", "reader:\n  batch_size: &size 4\n  batch_size_eval: *size\n")
    view = api.call(draft, action="set", values={"reader.batch_size": "8"})
    assert "Change it in the text" in view["refusal"]
    assert not view["is_edited"]


def test_a_long_line_of_secrets_is_masked_in_one_pass(api):
    view = api.call(api.written("w.yaml", f"train: {{epochs: 2}}\n# {'password: ' * 20_000}"))
    assert view["text"].count("***") == 1


def test_each_wrong_key_has_its_own_error(api):
    draft = api.written("w.yaml", "reader: {batch_sise: 2}\n")
    errors = api.set(draft, {"train.epochs": "many", "reader.transfer_size": "1 pint", "train.seed": "1"})["form"][
        "errors"
    ]
    assert errors.keys() == {"reader.batch_sise", "train.epochs", "reader.transfer_size"}
    assert "The nearest is reader.batch_size" in errors["reader.batch_sise"]


def test_typed_values_mean_what_they_do_on_the_command_line(api):
    typed = {"dataset.record_dims": "3, 8, 8", "dataset.file_prefix": "007", "train.computation_time": "1e-3"}
    typed |= {"train.duration": "10m", "dataset.key": "a, b", "reader.odirect": "true", "dataset.csv_decimal": ","}
    typed |= {"dataset.parquet.columns": "[{name: a, size: 2}]", "dataset.data_folder": "a #1: [x]"}
    draft = api.draft("demo", "preset")
    shown = api.set(draft, typed)["form"]["values"]
    api.set(draft, shown)
    api.call(f"{draft}/save", name="sub/w.yaml")
    from_line = split_overrides([f"{key}={text}" for key, text in typed.items()])
    assert dlio.load_workload("sub/w.yaml") == dlio.load_workload("demo", from_line)


def test_an_edit_outlives_the_server_and_a_file_with_none_is_read_anew(api):
    draft = api.written("w.yaml", "train: {epochs: 2}\n")
    assert api.written("w.yaml", "train: {epochs: 3}\n") == draft
    assert api.set(draft, {"train.seed": "5"})["text"] == "train: {epochs: 3, seed: 5}\n"
    again = Api()
    assert again.call(again.draft("w.yaml"))["form"]["values"]["train.seed"] == "5"
    assert [one["name"] for one in again.call("files")["drafts"]] == ["w.yaml"]


def test_a_dataset_and_a_trace_give_workloads_that_generate_their_like(api):
    generate("npy", files=3, samples=4, size=5000, folder="../scans")
    job = "import glob\nfor name in sorted(glob.glob('../scans/train/*')) * 2:\n    open(name, 'rb').read()"
    command("record", "--output", "../job.trace", "--", sys.executable, "-c", job)
    for source, path in (("imitation", "../scans"), ("trace", "../job.trace")):
        api.call(f"{api.draft(path, source)}/save", name=f"{source}.yaml")
        workload = dlio.load_workload(f"{source}.yaml")
        assert (workload.workflow.generate_data, workload.dataset.num_files_train) == (True, 3)
    assert "absent" in api.refusal("drafts", source="trace", name="absent")


def test_a_sweep_from_the_form_is_the_one_that_the_terminal_plans(api):
    workload = api.draft("demo", "preset")
    api.set(workload, {"train.epochs": "1"})
    draft = api.draft(workload.removeprefix("drafts/"), "workload")
    api.set(draft, {"variables.dataset.format": "npz, hdf5", "variables.dataset.record_dims": "[2, 2], [4]"})
    api.call(f"{draft}/save", name="s.yaml")
    planned = dlio.sweep("s.yaml", dry_run=True)["experiments"]
    assert len(planned) == api.call(f"{draft}/preview")["count"] == 8
    assert planned[-1].items() >= {"dataset.format": "hdf5", "reader.read_threads": 4, "train.epochs": 1}.items()
    assert planned[0]["dataset.record_dims"] == [2, 2]


def test_dli_tests_are_copied_split_and_removed_with_nothing_else_changed(api):
    draft = api.written("t.xml", TESTS)
    api.call(draft, action="copy", entry=0)
    api.set(draft, {"FrameworkIndependent/BatchSize": "2; 4", "FrameworkDependent/IntraOpThreads": "1;2"}, entry=1)
    api.call(draft, action="split", entry=1)
    api.call(f"{draft}/save", name="t.xml")
    planned = dlio.sweep("t.xml", dry_run=True)["experiments"]
    assert [(one["reader.batch_size"], one.get("model.threads")) for one in planned] == [
        (1, None),
        (2, 1),
        (2, 2),
        (4, 1),
        (4, 2),
    ]
    for _ in range(4):
        view = api.call(draft, action="remove", entry=1)
    assert view["text"] == TESTS
    assert "no tag's path" in api.call(draft, action="set", values={"a><b": "1"})["refusal"]
    api.call(draft, action="text", text=TESTS[TESTS.index("<Test>") : TESTS.index("</Tests>")])
    assert len(ElementTree.fromstring(api.call(draft, action="copy", entry=0)["text"])) == 2
    assert "deep" in api.call(draft, action="text", text=f"<Tests>{'<a>' * 3000}{'</a>' * 3000}</Tests>")["error"]
    assert "DOCTYPE" in api.call(draft, action="text", text="<!DOCTYPE a><Tests/>")["error"]


def test_new_dli_files_have_the_tags_that_dli_and_dlio_read(api):
    values = {
        "models": {"Name": "<net> & co", "ModelPath": "m.onnx"},
        "datasets": {"Name": "set", "Path": "/data"},
        "deploy": {"IP": "node1", "Login": "ann", "DownloadFolder": "/work"},
        "remote": {"IP": "node2", "Benchmark/Config": "tests.xml"},
        "tests": {"FrameworkIndependent/BatchSize": "8"},
    }
    for kind, own in values.items():
        draft = api.draft(kind, "nothing")
        api.set(draft, own)
        api.call(f"{draft}/save", name=f"{kind}.xml")
        (entry,) = ElementTree.parse(f"{kind}.xml").getroot()
        assert {path: entry.findtext(path) for path in own} == own
    assert {file["name"]: file["kind"] for file in api.call("files")["files"]} == {
        f"{kind}.xml": kind for kind in values
    }
    assert api.call("dli-lists")["models"][0]["values"]["Name"] == "<net> & co"
    assert read_computers(Path("deploy.xml").read_text(), "", [])[0].folder == "/work"
    assert read_computers(Path("remote.xml").read_text(), "", [])[0].config == "tests.xml"
    assert dlio.sweep("tests.xml", dry_run=True)["experiments"][0]["reader.batch_size"] == 8


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="there are no samples")
def test_the_samples_of_dli_lose_nothing(api):
    samples = sorted(SAMPLES.glob("dli/*.xml"))
    assert samples
    for sample in samples:
        draft = api.written(sample.name, sample.read_bytes())
        api.call(f"{draft}/save", name=f"copy-{sample.name}")
        assert Path(f"copy-{sample.name}").read_bytes() == sample.read_bytes()
        name = api.call(draft)["form"]["entries"][0]["Model/Name"]
        api.set(draft, {"Model/Name": "other"})
        api.set(draft, {"Model/Name": name})
        api.call(f"{draft}/save", name=f"edited-{sample.name}")
        assert canonical(f"edited-{sample.name}") == canonical(sample)


def test_an_emptied_workload_is_not_planned_run_or_saved(api):
    draft = api.written("w.yaml", "train:\n  epochs: 2\n")
    api.set(draft, {"train.epochs": ""})
    assert "is empty" in api.call(f"{draft}/preview")["error"]
    assert "is empty" in api.refusal(f"{draft}/run", now=True)
    assert "is empty" in api.refusal(f"{draft}/save", name="w.yaml")


def test_a_workload_is_not_saved_where_its_defaults_mean_other_files(api):
    write("base.yaml", "reader.batch_size: 7\n")
    write("sub/base.yaml", "reader.batch_size: 99\n")
    draft = api.written("m.yaml", "defaults: [base]\n")
    for name in ("sub/m.yaml", "base.yaml"):
        assert "would not find the same" in api.refusal(f"{draft}/save", name=name, replace=True)
    assert api.call(f"{draft}/save", name="copy.yaml")["is_saved"]


def test_a_letter_that_the_encoding_lacks_does_not_change_the_encoding(api):
    draft = api.written("w.yaml", "# Größe\ntrain: {epochs: 2}\n".encode("cp1252"))
    api.set(draft, {"output.labels.site": "東京"})
    assert "cp1252" in api.refusal(f"{draft}/save", name="w.yaml")
    for _ in range(2):
        assert api.call(f"{draft}/save", name="copy.yaml")["is_saved"]
    assert Path("copy.yaml").read_text("utf-8").startswith("# Größe")


def test_a_small_number_can_be_typed_into_json(api):
    draft = api.written("w.json", '{"train": {"epochs": 2}}')
    text = api.set(draft, {"train.computation_time": "0.00001", "dataset.file_prefix": "1e-05"})["text"]
    expected = {"train": {"epochs": 2, "computation_time": 1e-5}, "dataset": {"file_prefix": "1e-05"}}
    assert json.loads(text) == yaml.safe_load(text) == expected


def test_a_text_that_is_out_of_date_undoes_no_edit(api):
    draft = api.written("w.yaml", "train: {epochs: 2}\n")
    write("w.yaml", "train: {epochs: 3}\n")
    view = api.call(draft)
    assert (view["text"], view["is_saved"]) == ("train: {epochs: 3}\n", True)
    typed = {"action": "text", "base": view["revision"], "revision": "mine"}
    for epochs in (4, 5):
        assert not api.call(draft, text=f"train: {{epochs: {epochs}}}", **typed)["refusal"]
    api.set(draft, {"train.seed": "1"})
    view = api.call(draft, text="train: {epochs: 6}", **typed)
    assert "another tab" in view["refusal"]
    assert view["text"] == "train: {epochs: 5, seed: 1}"


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_sweep_of_a_workload_keeps_its_ranks_and_its_threads(api, is_saved):
    workload = api.draft("demo", "preset")
    api.set(workload, {"reader.read_threads": "16"})
    api.call(workload, action="options", values={"launch.ranks": "2", "launch.launcher_args": "-hosts a,b"})
    if is_saved:
        api.call(f"{workload}/save", name="w.yaml")
    sweep = yaml.safe_load(api.call(api.draft(workload.removeprefix("drafts/"), "workload"))["text"])
    assert sweep["parameters"] == {"launch.ranks": 2, "launch.launcher_args": ["-hosts", "a,b"]}
    assert sweep["variables"] == {"reader.read_threads": [1, 4, 16]}


def test_no_two_sweeps_share_a_folder(api):
    drafts = [api.draft("sweep", "nothing"), api.draft("sweep", "nothing")]
    drafts += [api.written(name, '{"variables": {}}') for name in ("s.yaml", "s.json")]
    assert len({api.call(draft)["command"].partition("--output=")[2] for draft in drafts}) == 4


def test_adding_a_tag_and_taking_a_model_lose_no_value(api):
    path = "ftp://ann:Sesame-0pen@nas/m.xml"
    write("models.xml", f"<Models><Model><ModelPath>{path}</ModelPath></Model></Models>")
    draft = api.written("t.xml", TESTS)
    assert "already" in api.call(draft, action="add_tag", values={"Model/Name": ""})["refusal"]
    api.call(draft, action="add_tag", values={"Model/New": ""})
    api.call(draft, action="take", listed={"group": "Model", "file": "models.xml", "number": 0})
    api.call(f"{draft}/save", name="t.xml")
    model = ElementTree.parse("t.xml").find("Test/Model")
    assert [model.findtext(tag) for tag in ("Name", "New", "ModelPath")] == ["sensor_net", "", path]
    assert "Sesame" not in api.heard
