"""Whole runs in Caffe, Caffe2 and MXNet: from datasets, on two ranks, from their own files and in sweeps."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import dlio
from dlio.errors import DlioError, UsageError
from dlio.workload.keys.real_model import WORKER_FRAMEWORKS
from tests.compute import own_files
from tests.support import answer, error_of, generate, this_process

pytestmark = pytest.mark.slow
REAL = {"train.compute": "model", "model.threads": 1, "reader.batch_size": 2}
SYNTHETIC = {"reader.data_loader": "synthetic", "train.total_training_steps": 4}
SHAPE = {"model.input_shape": [3, 8, 8]}


@pytest.fixture(params=WORKER_FRAMEWORKS)
def framework(request, environments):
    environments(request.param)
    return request.param


@pytest.fixture
def model_file(framework, environments):
    shutil.copy(own_files.__file__, ".")
    subprocess.run([environments(framework), "-I", "own_files.py", framework], check=True, capture_output=True)
    return own_files.NAMES[framework]


def _weights():
    return [path for pattern in ("*.caffemodel", "*.params", "init_net.pb") for path in Path().glob(pattern)]


def only(name):
    return pytest.mark.parametrize("framework", [name], indirect=True)


def run(name, framework=None, **keys):
    return dlio.run(dlio.load_workload(None, REAL | {"model.name": name, "framework": framework} | keys)).to_dict()


def test_resnet18s_loss_falls_on_a_fixed_batch(framework):
    model = run("resnet18", framework, **SYNTHETIC)["model"]
    assert model["last_loss"] < 0.9 * model["first_loss"]
    assert model["parameters"] == 11_693_736
    builds = {"caffe": "BVLC Caffe 1.0.0", "caffe2": "Caffe2 of PyTorch 1.10.2", "mxnet": "MXNet 1.9.1 with MKLDNN"}
    assert model["framework_build"].startswith(builds[framework])


def test_a_dataset_gives_pytorchs_losses(framework):
    generate(size=900, num_files_eval=1)
    keys = {"train.epochs": 2, "reader.batch_size": 4, "workflow.evaluation": True, "reader.batch_size_eval": 3}
    ours, theirs = (run("sensor_net", name, **keys) for name in (framework, "pytorch"))
    assert ours["model"]["last_loss"] == pytest.approx(theirs["model"]["last_loss"], rel=1e-3)
    assert (ours["train"]["samples"], ours["evaluation"]["samples"]) == (20, 10)


def test_two_ranks_learn_what_pytorchs_do_though_one_runs_out(framework):
    generate("npy", files=3, samples=4, size=784)
    keys = REAL | {"model.name": "sensor_net", "train.epochs": 3, "reader.file_access": "multi"}
    words = [f"{key}={value}" for key, value in keys.items()]
    ours, theirs = (answer("run", *words, f"framework={name}", ranks=2) for name in (framework, "pytorch"))
    assert ours["model"]["weights_equal"]
    assert ours["train"]["empty_steps"] == 6
    losses = [[rank["last_loss"] for rank in result["model"]["per_rank"]] for result in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_a_build_for_the_cpu_refuses_a_gpu(framework):
    with pytest.raises(UsageError, match=r"there is no cuda:0: .* is built for the CPU alone"):
        run("sensor_net", framework, **SYNTHETIC, **{"model.device": "cuda"})


def test_its_own_files_run_and_validate(framework, model_file):
    model = run(model_file, **SYNTHETIC, **({} if framework == "caffe" else SHAPE))["model"]
    assert (model["framework"], model["phase"], model["parameters"]) == (framework, "inference", own_files.PARAMETERS)
    found = answer("validate", "own_files:in_pytorch", model_file, "--input-shape=3,8,8", via=this_process)
    assert found["runs"][1]["framework"] == framework
    assert found["runs"][1]["difference"] < 1e-5


@pytest.mark.parametrize("damaged", ["model", "weights"])
def test_a_file_that_is_cut_short_is_named(model_file, damaged):
    (path,) = [Path(model_file)] if damaged == "model" else _weights()
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DlioError, match=path.name):
        run(model_file, **SYNTHETIC, **SHAPE)


@only("caffe")
@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('name: "dense"', 'name: "other"', "no weights for the layer other"),
        ('"ReLU"', '"Swish"', "has no layer Swish"),
        ("input: ", "# ", "has no Input layer"),
        ("num_output: 4", "num_outputs: 4", "can read: 3:"),
    ],
)
def test_a_prototxt_that_caffe_would_abort_on_or_misread_is_refused(model_file, old, new, complaint):
    Path(model_file).write_text(own_files.PROTOTXT.replace(old, new))
    with pytest.raises(UsageError, match=complaint):
        run(model_file, **SYNTHETIC)


@only("caffe")
def test_an_abort_over_weights_of_another_shape_is_one_line(model_file):
    Path(model_file).write_text(own_files.PROTOTXT.replace("num_output: 5", "num_output: 7"))
    with pytest.raises(
        DlioError, match=r"\Aloading deploy.prototxt in caffe on cpu failed: .*'dense'; shape mismatch.*\Z"
    ):
        run(model_file, **SYNTHETIC)


@only("caffe2")
def test_a_missing_weight_is_not_taken_for_the_input(model_file):
    weights = Path("init_net.pb")
    weights.write_bytes(weights.read_bytes().replace(b"\x12\x02mb", b"\x12\x02xx"))  # an operator's output
    with pytest.raises(UsageError, match="no value for the weight mb"):
        run(model_file, **SYNTHETIC, **SHAPE)


@pytest.mark.parametrize("framework", ["caffe", "mxnet"], indirect=True)
def test_a_definition_may_have_a_bom_and_crlf(model_file):
    Path(model_file).write_text("\ufeff" + Path(model_file).read_text(), newline="\r\n")
    assert run(model_file, **SYNTHETIC, **SHAPE)["model"]["parameters"] == own_files.PARAMETERS


def test_validate_takes_each_environment_that_there_is(environments):
    for name in WORKER_FRAMEWORKS:
        environments(name)
    frameworks = [word for name in WORKER_FRAMEWORKS for word in ("--framework", name)]
    found = answer("validate", "text_cnn", *frameworks, via=this_process)
    assert [one["framework"] for one in found["runs"]] == ["pytorch", *WORKER_FRAMEWORKS]
    assert "lacks layers that transformer needs" in error_of("validate", "transformer", "--framework=caffe", status=2)


@pytest.mark.parametrize("keys", [{}, {"model.precision": "bfloat16"}, {"model.name": "transformer"}])
def test_an_old_pytorch_takes_the_same_steps(environments, keys):
    """Caffe2's environment has PyTorch 1.10. The transformer's dropout differs between the versions."""
    old, new = (
        run("sensor_net", **SYNTHETIC | keys | {"model.python": python})["model"]
        for python in (environments("caffe2"), None)
    )
    assert old["framework_version"].startswith("1.10")
    assert old["last_loss"] < old["first_loss"] == pytest.approx(new["first_loss"], rel=0.3 if keys else 1e-4)


def test_two_ranks_of_an_old_pytorch_reduce(environments):
    keys = REAL | SYNTHETIC | {"model.name": "sensor_net", "model.python": environments("caffe2")}
    assert answer("run", *(f"{key}={value}" for key, value in keys.items()), ranks=2)["model"]["weights_equal"]


def test_dlbs_experiments_run_and_their_logs_name_the_build(environments):
    for name in WORKER_FRAMEWORKS:
        environments(name)
    names = ["mxnet", "caffe2", "bvlc_caffe", "nvidia_caffe", "intel_caffe"]
    given = {"model": "sensor_net", "gpus": "", "docker": False, "num_batches": 2, "log_file": "${exp.framework}.log"}
    words = [f"-Pexp.{name}={json.dumps(value)}" for name, value in given.items()]
    found = answer("sweep", "run", *words, f"-Vexp.framework={json.dumps(names)}")
    assert [one["status"] for one in found["runs"]] == ["ok"] * 5
    assert '__exp.framework_title__="BVLC Caffe 1.0.0"' in next(Path().rglob("nvidia_caffe.log")).read_text()


def _dli_test(framework, name, paths="", dependent=""):
    return f"""<Test><Model><Name>{name}</Name><Precision>FP32</Precision>{paths}</Model>
    <FrameworkIndependent><InferenceFramework>{framework}</InferenceFramework><BatchSize>2</BatchSize>
    <Device>CPU</Device><IterationCount>5</IterationCount></FrameworkIndependent>
    <FrameworkDependent>{dependent}</FrameworkDependent></Test>"""


@pytest.mark.parametrize("framework", ["caffe", "mxnet"], indirect=True)
def test_dlis_tests_run(framework, model_file):
    (weights,) = _weights()
    Path("elsewhere").mkdir()
    weights = weights.rename(f"elsewhere/{weights}")
    paths = f"<ModelPath>{model_file}</ModelPath><WeightsPath>{weights}</WeightsPath>"
    tests = [_dli_test("Caffe", "small", paths, "<ThreadCount>1</ThreadCount>")]
    if framework == "mxnet":
        tests = [
            _dli_test("MXNet", "small", paths, "<Mode>Async</Mode><InputShape>2 3 8 8</InputShape>"),
            _dli_test("MXNet", "SqueezeNet1.1", "", "<Mode>Sync</Mode><InputShape>2 3 224 224</InputShape>"),
        ]
    Path("tests.xml").write_text(f"<Tests>{''.join(tests)}</Tests>")
    found = answer("sweep", "--config", "tests.xml", "--table", "table.csv")
    assert [one["status"] for one in found["runs"]] == ["ok"] * len(tests)
    assert Path("table.csv").read_text().count("Success") == len(tests)


@only("mxnet")
def test_mxnet_keeps_requests_in_flight(framework):
    keys = SYNTHETIC | {"train.phase": "inference", "model.requests": 3, "train.total_training_steps": 30}
    keys["reader.batch_size"] = 128  # a request outlasts the delays of a busy machine
    result = run("deep_mnist", framework, **keys)
    latencies = result["model"]["dlbs"]["step_seconds"]
    assert len(latencies) == 30
    assert sum(latencies) > 1.5 * result["train"]["seconds"]


@only("mxnet")
def test_mxnet_takes_requests_from_a_dataset(framework):
    generate("npy", files=1, samples=41, size=784)
    result = run("sensor_net", framework, **{"train.phase": "inference", "model.requests": 3})
    assert (result["train"]["samples"], len(result["model"]["dlbs"]["step_seconds"])) == (41, 20)
