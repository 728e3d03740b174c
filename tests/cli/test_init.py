import io
import json
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

import dlio
from dlio import cli
from dlio.compat.sweeps import SWEEP_TRANSLATORS
from dlio.study.sweep.json_schema import sweep_schema
from tests.support import answer, generate, run, this_process, tree


@pytest.fixture
def init(monkeypatch, capsys):
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def call(*words, typed="", terminal=False, status=0):
        monkeypatch.setattr("sys.stdin", type("Input", (io.StringIO,), {"isatty": lambda _: terminal})(typed))
        assert cli.main(["init", *words]) == status
        return capsys.readouterr()

    return call


def checked(path):
    """Return a file's keys, once they are valid by the schema that it points editors to."""
    text = Path(path).read_text()
    schema = Path(path).with_name(re.match(r"# yaml-language-server: \$schema=(\S+)\n", text)[1])
    Draft202012Validator(json.loads(schema.read_text())).validate(yaml.safe_load(text))
    return yaml.safe_load(text)


def test_flags_give_a_commented_workload_that_runs(init):
    Path("in").mkdir()
    folder = 'a: #b,\n"é'
    flags = ("--format", "NPZ", "--files", "2", "--sample-size", "1KiB", "--step-seconds", "1e-3", "--epochs", "1")
    init("in/my.yaml", *flags, "--data-folder", folder, "reader.file_shuffle=off", "train.computation_time.stdev=1e-4")
    keys = checked("in/my.yaml")
    assert (keys["dataset"]["data_folder"], keys["dataset"]["record_length_bytes"]) == (folder, "1KiB")
    assert "  # Passes over the dataset.\n  epochs: 1\n" in Path("in/my.yaml").read_text()
    result = dlio.run(dlio.load_workload("in/my.yaml")).to_dict()
    assert (result["train"]["sample_bytes"], result["warnings"][1:]) == (2 * 128 * 1024, [])


def test_a_terminal_asks_again_after_a_bad_answer_and_not_for_what_a_flag_says(init):
    asked = init("--batch-size", "7", typed="\n\ntiff\npng\n5\n", terminal=True).err
    assert asked.count("Which format") == 2
    assert "bad value 'tiff'" in asked
    assert "step take" not in asked
    keys = checked("workload.yaml")
    assert keys["dataset"] == {
        "data_folder": "data",
        "format": "png",
        "num_files_train": 5,
        "record_length_bytes": "128KiB",
    }
    assert keys["reader"] == {"batch_size": 7, "read_threads": 4}


def test_files_that_exist_are_read_and_not_described(init):
    generate(folder="mine")
    init(typed="mine\n")
    keys = checked("workload.yaml")
    assert (keys["dataset"], keys["workflow"]) == ({"data_folder": "mine"}, {"generate_data": False})


def test_a_sweep_from_a_preset_plans(init):
    init("--preset", "demo", "--vary", "dataset.format=npz,hdf5", "--vary", "launch.ranks=1,2", "launch.prefix=nice")
    assert checked("sweep.yaml")["variables"] == {"dataset.format": ["npz", "hdf5"], "launch.ranks": [1, 2]}
    assert len(answer("sweep", "--config", "sweep.yaml", "--dry-run", via=this_process)["experiments"]) == 2 * 2 * 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["taken.yaml"], "taken.yaml exists"),
        (["absent/new.yaml"], "folder is missing"),
        (["--files", "0"], "bad value '0' for dataset.num_files_train"),
        (["reader.batchsize=1"], "The nearest is reader.batch_size"),
        (["--vary", "reader.batch_size=1,0"], "bad value '0' for reader.batch_size"),
        (["--vary", "launch.ranks=1,0"], "bad value 0 for launch.ranks"),
        (["launch.ranks=2"], "Add --sweep"),
        (["--vary", "raeder.batch_size=1,2"], "The nearest is reader.batch_size"),
        (["--vary", "train.epochs=1,2", "--epochs", "1"], "both set and varied"),
        (["--files", "2", "dataset.num_files_train=3"], "set twice"),
        (["--format", "npy", "dataset.compression=gzip"], "compression"),
        (["--schema", "sweep", "new.yaml"], "--schema goes alone"),
    ],
)
def test_nothing_is_written_after_a_mistake(init, words, message):
    Path("taken.yaml").write_text("mine")
    assert message in init(*words, status=2).err
    assert tree() == {"taken.yaml": b"mine"}


def test_a_schema_that_is_there_is_kept(init):
    init("one.yaml")
    assert json.loads(init("--schema", "workload").out) == json.loads(Path("dlio-workload.schema.json").read_text())
    assert not init("two.yaml", "-y").err
    Path("dlio-workload.schema.json").write_text("{}")
    assert "is kept" in init("three.yaml", "-y").err
    assert Path("dlio-workload.schema.json").read_text() == "{}"


def test_a_result_is_valid_by_the_schema_that_is_printed(init):
    validator = Draft202012Validator(json.loads(init("--schema", "result").out))
    assert not tree()
    generate()
    result = run()
    validator.validate(result)
    assert not validator.is_valid(result | {"ranks": "one"})


@pytest.fixture(scope="module")
def sweeps():
    return Draft202012Validator(json.loads(json.dumps(sweep_schema(SWEEP_TRANSLATORS))))


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("{variables: {reader: {batch_size: [1, 2]}, exp.model: [a], size: 3}, repeats: 2}", True),
        ("parameters: {reader.batch_size: '${size}', launch.prefix: nice -n 5, monitor.pid_folder: /x}", True),
        ("extensions: [{condition: {dataset.format: 'np.'}, cases: [{reader.odirect: true}]}]", True),
        ("variables: {reader.batch_size: [1, 0]}", False),
        ("variables: {reader.batchsize: [1]}", False),
        ("parameters: {reader.batch_size: [1, 2]}", False),
        ("experiments: [{launch.launcher: telnet}]", False),
        ("repeat: 2", False),
    ],
)
def test_the_schema_of_a_sweep(sweeps, text, valid):
    assert sweeps.is_valid(yaml.safe_load(text)) == valid


def test_dlbss_files_are_valid_sweeps(sweeps, samples_folder):
    Draft202012Validator.check_schema(sweeps.schema)
    for name in ("advanced", "scaling", "mlbox"):
        sweeps.validate(json.loads((samples_folder / "dlbs" / f"{name}.json").read_text()))


def test_a_mistyped_key_to_vary_is_asked_for_again(init):
    asked = init("--sweep", "--preset=demo", typed="\n\nbatch_size=1,2\nreader.batch_size=1,2\n", terminal=True).err
    assert "The nearest is reader.batch_size" in asked
    assert checked("sweep.yaml")["variables"] == {"reader.batch_size": [1, 2]}
