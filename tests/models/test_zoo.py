"""The built-in networks: their sizes, and a step of each."""

import gc
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dlio.errors import UsageError
from dlio.models import in_keras, in_torch, layers, zoo
from tests.models import runtimes
from tests.models.runtimes import SEED, assert_close

DLBS = {
    "acoustic_model": 34_678_784,
    "alexnet": 62_378_344,
    "alexnet_owt": 61_100_840,
    "deep_mnist": 11_972_510,
    "googlenet": 6_998_552,
    "inception3": 23_869_094,
    "inception4": 42_743_133,
    "overfeat": 145_920_872,
    "resnet18": 11_703_485,
    "resnet34": 21_819_085,
    "resnet50": 25_610_269,
    "resnet101": 44_654_608,
    "resnet152": 60_344_387,
    "resnet200": 64_850_035,
    "resnet269": 102_326_456,
    "vgg11": 132_863_336,
    "vgg13": 133_047_848,
    "vgg16": 138_357_544,
    "vgg19": 143_667_240,
}
IN_KERAS = {"densenet121": "DenseNet121", "mobilenet_v2": "MobileNetV2", "inception_resnet_v2": "InceptionResNetV2"}
SMALL = {"deep_mnist", "resnet18", "sensor_net", "text_cnn", "transformer"}
EVERY_MODEL = [pytest.param(name, marks=() if name in SMALL else pytest.mark.slow) for name in zoo.names()]


@pytest.fixture(autouse=True)
def _large_models_are_freed(request):
    yield
    if request.node.get_closest_marker("slow"):
        gc.collect()  # both frameworks' models are reference cycles, which would pile up by the gigabyte


def _norms(graph):
    return [node for node in graph.nodes if isinstance(node.layer, layers.BatchNorm)]


@pytest.mark.parametrize("name", DLBS)
def test_counts_are_those_of_dlbs_less_what_does_not_train(name):
    graph = zoo.graph_named(name)
    # A batch norm in Caffe stores a mean and a variance for each channel, and one factor that scales them.
    statistics = sum(2 * norm.shape[0] + 1 for norm in _norms(graph))
    first_bias = 64 if name == "resnet50" else 0  # only that Caffe file gives its first convolution one
    assert graph.parameters + statistics + first_bias == DLBS[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_KERAS)
def test_kernels_are_those_of_keras_applications(name):
    import keras

    def kernels(model):
        return sorted(tuple(weight.shape) for weight in model.weights if len(weight.shape) > 1)

    theirs = getattr(keras.applications, IN_KERAS[name])(weights=None)
    ours = in_keras.build(zoo.graph_named(name), SEED)
    assert kernels(ours) == kernels(theirs)
    if name != "inception_resnet_v2":  # whose batch norms have no scale there
        assert runtimes.trainable_in_tensorflow(theirs) == zoo.graph_named(name).parameters


def _dlio_models(*words):
    """Run the command where no framework can be imported."""
    absent = ["torch", "tensorflow", "keras", "onnx", "onnxruntime", "openvino"]
    code = f"import sys, dlio.cli; sys.modules.update(dict.fromkeys({absent})); sys.exit(dlio.cli.main())"
    return subprocess.run(
        [sys.executable, "-c", code, "models", *words], check=True, capture_output=True, text=True
    ).stdout


def test_the_command_needs_no_framework_and_agrees_with_the_docs():
    document = json.loads(_dlio_models("--json"))
    assert document["schema"] == 1
    assert [model["name"] for model in document["models"]] == zoo.names()
    listed = {name: rest for name, *rest in map(str.split, _dlio_models().partition("\n\n")[0].splitlines()[1:])}
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| ([\d,]+) \| ([\dx]+) \| ([\dx]+) \|", page, re.MULTILINE)
    assert {name: rest for name, *rest in rows} == {name: rest[:3] for name, rest in listed.items()}
    for model in document["models"]:
        shapes = ["x".join(map(str, model[end])) for end in ("input_shape", "output_shape")]
        lacking = model["lacking_layers"]
        runs = ["no" if framework in lacking else "yes" for framework in ("mxnet", "caffe", "caffe2")]
        assert listed[model["name"]] == [f"{model['parameters']:,}", *shapes, model["loss"], *runs]
        cells = " | ".join(", ".join(lacking.get(framework, ["Nothing"])) for framework in ("caffe", "caffe2"))
        assert (f"| `{model['name']}` | {cells} |" in page) == bool(lacking)
    for name, count in DLBS.items():
        extra = count - zoo.graph_named(name).parameters
        assert (f"| `{name}` | {count:,} | {extra:,} |" in page) == bool(extra)


def test_an_unknown_name_is_answered_with_the_nearest():
    with pytest.raises(UsageError, match=r"named resnet_50\. The nearest is resnet50\. `dlio models` lists them"):
        zoo.graph_named("resnet_50")


def _batch(graph):
    return runtimes.batch_for(graph, 1 if math.prod(graph.input_shape) > 1e6 else 2)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", EVERY_MODEL)
def test_both_frameworks_agree_and_take_a_step(name):
    graph = zoo.graph_named(name)
    inputs = _batch(graph)
    module = in_torch.build(graph, SEED)
    model = in_keras.build(graph, SEED)
    assert runtimes.trainable_in_pytorch(module) == runtimes.trainable_in_tensorflow(model) == graph.parameters

    outputs = runtimes.in_pytorch(graph, inputs, module)
    assert outputs.shape == (len(inputs), *graph.output_shape)
    assert 0.05 < outputs.std() < 5
    assert_close(runtimes.in_tensorflow(graph, inputs, model), outputs, 1e-3)

    first = [next(module.parameters()).detach().numpy().copy(), model.trainable_weights[0].numpy()]
    loss = runtimes.step_in_pytorch(graph, module, inputs, 0.01)
    keras_loss = runtimes.step_in_tensorflow(graph, model, inputs, 0.01)
    assert 0 < loss < 30
    assert 0 < keras_loss < 30
    if not any(isinstance(node.layer, layers.Dropout) for node in graph.nodes):
        assert keras_loss == pytest.approx(loss, rel=1e-3)
    assert not np.array_equal(next(module.parameters()).detach(), first[0])
    assert not np.array_equal(model.trainable_weights[0], first[1])


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_inference_runtimes_agree_with_pytorch(name):
    graph = zoo.graph_named(name)
    inputs = _batch(graph)
    expected = runtimes.in_pytorch(graph, inputs)
    assert_close(runtimes.in_onnx_runtime(graph, inputs), expected, 1e-3)
    assert_close(runtimes.in_openvino(graph, inputs, len(inputs)), expected, 1e-3)
