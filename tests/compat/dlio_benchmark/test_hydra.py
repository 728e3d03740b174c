import json
import shlex
import statistics
from pathlib import Path

import pytest

import dlio
from tests.support import answer, command, error_of, generate, run, this_process

BENCHMARK = {"program": "dlio_benchmark", "via": this_process}
QUICK = ["++workload.train.epochs=2", "workload.train.computation_time=0.002", "+workload.evaluation.eval_time=0.001"]


def test_the_default_workload_runs_where_dlio_would_put_it():
    result = answer(*QUICK, "++workload.workflow.generate_data=True", program="dlio_benchmark")  # the installed script
    (folder,) = Path("hydra_log/default").iterdir()
    assert sorted(path.name for path in folder.iterdir()) == ["dlio.log", "result.json", "summary.json"]
    assert "Evaluation 2/2 took" in (folder / "dlio.log").read_text()
    assert result["verdict"]["text"] in (folder / "dlio.log").read_text()
    assert (result["train"]["steps"], result["evaluation"]["steps"]) == (32, 16)
    summary = json.loads((folder / "summary.json").read_text())
    train = result["train"]
    metric = summary["metric"]
    rates = [epoch["samples_per_second"] for epoch in train["epochs"]]
    assert metric["train_au_mean_percentage"] == train["au_percent"]
    assert metric["train_au_percentage"] == [epoch["au_percent"] for epoch in train["epochs"]]
    assert metric["train_au_meet_expectation"] == ("success" if train["au_percent"] >= 90 else "fail")
    assert metric["train_io_mean_MB_per_second"] == pytest.approx(statistics.mean(rates) * 4096 / 2**20)
    assert (summary["num_files_train"], summary["num_files_eval"], summary["epochs"]) == (64, 8, 2)
    assert summary["start"] < summary["end"]


def test_what_is_known_before_training_is_said_before_it_and_once():
    generate()
    words = ["workload.dataset.data_folder=data", "workload.reader.pin_memory=false", "hydra.run.dir=o", "hydra.x=1"]
    Path("mine.yaml").write_text("{}")
    said = command("workload=mine.yaml", *words, **BENCHMARK).stderr
    for warning in ("hydra.x has no effect", "reader.pin_memory has no effect"):
        assert said.index(warning) < said.index("Epoch 1/1 took")
        assert said.count(warning) == Path("o/dlio.log").read_text().count(warning) == 1


def test_the_summary_has_every_key_of_dlios_with_its_type(samples_folder):
    generate()
    run(train={"computation_time": 0.001})
    ours, theirs = (
        json.loads(path.read_text())
        for path in (Path("output/summary.json"), samples_folder / "dlio-made/summary.json")
    )
    for mine, sample in ((ours, theirs), (ours["metric"], theirs["metric"])):
        assert {key: type(mine.get(key)) for key in sample} == {key: type(value) for key, value in sample.items()}


def test_a_failed_run_has_a_summary_with_no_metric():
    generate()[1].write_bytes(b"")
    with pytest.raises(dlio.DlioError):
        run()
    summary = json.loads(Path("output/summary.json").read_text())
    assert (summary["status"], summary["metric"]) == ("failed", {})


def test_a_configuration_folder_comes_first_and_hydras_words_work():
    Path("conf/workload").mkdir(parents=True)
    Path("conf/workload/demo.yaml").write_text(
        "model: mine\nworkflow: {generate_data: True}\nreader: {batch_size: 3}\ndataset: {format: npy}\n"
    )
    words = [
        "workload=demo",
        "--config-dir=conf",
        "++hydra.run.dir=runs/${workload.model.name}",
        "++hydra.output_subdir=kept",
        "~workload.reader.batch_size",
        "++workload.dataset.data_folder='a b'",
        "++workload.dataset.record_dims=[2,3]",
        "++workload.train.computation_time={type:uniform,min:0,max:0.002}",
    ]
    command(*words, **BENCHMARK)
    result = json.loads(Path("runs/mine/result.json").read_text())
    assert (result["train"]["steps"], result["train"]["sample_bytes"]) == (8, 48)
    assert result["workload"]["train"]["computation_time"] == 0.001
    assert Path("runs/mine/kept/config.yaml").is_file()
    assert len(list(Path("a b/train").iterdir())) == 8


def test_it_takes_the_flags_of_2020():
    result = answer(
        "-f", "npz", "-nf", 2, "-sf", 3, "-rl", 64, "++workload.train.epochs=2", "hydra.run.dir=o", **BENCHMARK
    )
    assert result["train"]["samples"] == 12
    assert Path("o/summary.json").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["workload=unet3d"], "The nearest preset is unet3d_"),
        (["reader.batch_size=2"], "Write ++workload.reader.batch_size=VALUE"),
        (["++workload.reader.batchsize=2"], "The nearest is reader.batch_size"),
        (["workload=x", "--config-dir", "."], "there is no ./workload/x.yaml"),
        (["workload=demo", "-nf", "2"], "cannot be mixed"),
        (["workload=demo", "-m"], "there is no --multirun"),
        (["++workload.train.epochs"], "Write ++workload.train.epochs=VALUE"),
    ],
)
def test_mistakes(words, message):
    assert message in error_of(*words, status=2, **BENCHMARK)
    assert not list(Path().iterdir())


def test_the_size_rule_takes_the_larger_of_memory_and_steps(cli):
    by_memory = cli("plan", "resnet50_h100", "--ranks", 16, "--hosts", 2, "--host-memory", "256GiB")
    rule = by_memory["size_rule"]
    assert (rule["least_samples"], rule["least_files"]) == (-(-5 * 2**39 // 114660), 19164)
    assert (rule["set_by"], rule["too_small"], by_memory["dataset"]["files"]) == ("memory", False, 19168)
    assert by_memory["command"].startswith("mpiexec -n 16 dlio run resnet50_h100 dataset.num_files_train=19168")
    words = [
        "unet3d_h100",
        "train.accelerators_per_rank=4",
        "dataset.num_files_train=100",
        "--ranks",
        2,
        "--host-memory",
        "64GiB",
    ]
    rule = cli("plan", *words)["size_rule"]
    assert (rule["least_files"], rule["set_by"], rule["too_small"], rule["official"]) == (
        500 * 7 * 8,
        "steps",
        True,
        False,
    )


def test_a_plan_runs_as_it_stands_and_a_small_run_is_labelled(cli):
    words = [
        "resnet50_h100",
        "reader.batch_size=2",
        "dataset.num_samples_per_file=30",
        "dataset.record_length_bytes=9000",
    ]
    words += ["train.computation_time=0", "train.epochs=1", "--hosts", 1, "--host-memory", "1MiB"]
    line = cli("plan", *words, "--log-level=error", as_json=False).splitlines()[-1]
    planned = cli("plan", *words)
    Path("plan.json").write_text(json.dumps(planned))
    assert line == planned["command"]
    for result in (cli(*shlex.split(line)[1:]), cli("run", "plan.json")):
        assert result["train"]["steps"] == planned["train"]["steps"] == 510
        assert result["size_rule"]["too_small"]  # for this host, which has more memory than was planned for
        assert json.loads(Path("output/summary.json").read_text())["size_rule"] == result["size_rule"]
        assert any(warning.startswith("This is a trial, too small for MLPerf") for warning in result["warnings"])
