import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from dlio.study.images import ImageTransform
from tests.compute import graphs
from tests.support import answer


def changed(path, new_path, change):
    model = onnx.load(path)
    tensor = max(model.graph.initializer, key=lambda one: len(one.raw_data))
    tensor.CopyFrom(onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), tensor.name))
    onnx.save(model, new_path)
    return new_path


def test_a_network_agrees_everywhere_and_a_damaged_copy_fails(cli):
    found = cli("validate", "text_cnn")
    assert [run["framework"] for run in found["runs"]] == ["pytorch", "tensorflow", "onnxruntime", "openvino"]
    assert all(0 < run["difference"] < 1e-5 for run in found["runs"][1:])

    cli("convert", "text_cnn", "-o", "whole.onnx", "--batch-size", 3)
    cli("convert", "text_cnn", "-o", "damaged.xml")
    weights = np.fromfile("damaged.bin", np.uint8)
    weights[len(weights) // 2 :][:4096] = 0
    weights.tofile("damaged.bin")
    found = cli("validate", "text_cnn", "whole.onnx", "damaged.xml", status=3)
    assert ([run["holds"] for run in found["runs"]], found["holds"]) == ([True, True, True, False], False)
    text = cli("validate", "text_cnn", "damaged.xml", status=3, as_json=False)
    assert "FAILS" in text
    assert "dlio: error: damaged.xml fails in openvino: it differs by" in text
    assert not cli("validate", "text_cnn", "whole.onnx", "--seed", 5, status=3)["holds"]


def test_what_is_not_installed_is_named(cli, monkeypatch):
    for package in ("torch", "tensorflow"):
        monkeypatch.setitem(sys.modules, package, None)
    for module in ("pytorch", "tensorflow"):
        monkeypatch.delitem(sys.modules, f"dlio.compute.{module}", raising=False)
    found = cli("validate", "text_cnn")
    assert [run["framework"] for run in found["runs"]] == ["onnxruntime", "openvino"]
    assert ["pip install" in one["reason"] for one in found["skipped"]] == [True, True, False, False, False, False]
    assert "`dlio env create caffe2`" in found["skipped"][-1]["reason"]
    assert "dlio[torch]" in cli("validate", "text_cnn", "--framework", "pytorch", status=2)["error"]


def test_the_difference_is_a_share_of_the_largest_output_and_the_process_ends_with_3(cli):
    graphs.linear()
    words = ("validate", "linear.onnx", changed("linear.onnx", "more.onnx", lambda weight: weight * np.float32(1.01)))
    runs = answer(*words, status=3)["runs"][1:]
    assert [run["difference"] for run in runs] == pytest.approx([0.01, 0.01], rel=1e-3)
    assert cli(*words, "--tolerance", 0.011)["holds"]


@pytest.mark.parametrize("pair", [("linear", "nan"), ("nan", "linear"), ("nan", "nan")])
def test_nan_never_passes(cli, pair):
    graphs.linear()
    changed("linear.onnx", "nan.onnx", lambda weight: np.where(weight == weight.max(), np.nan, weight))
    runs = cli("validate", *(f"{name}.onnx" for name in pair), "--tolerance", 1e30, status=3)["runs"][1:]
    assert ["not finite" in run["fault"] for run in runs] == [True, True]


def test_files_that_do_not_load_or_fit_fail(cli):
    graphs.linear()
    Path("cut.onnx").write_bytes(Path("linear.onnx").read_bytes()[:500])
    graphs.linear("wide.onnx", np.ones((48, 11), "f4"))
    graphs.linear("flat.onnx", shape=(48,))
    cli("convert", "linear.onnx", "-o", "bare.xml")
    os.remove("bare.bin")
    faults = {"cut.onnx": "not a whole", "wide.onnx": "shapes", "flat.onnx": "samples of [48]", "bare.xml": "bare.bin"}
    runs = cli("validate", "linear.onnx", *faults, status=3)["runs"][1:]
    assert {run["model"] for run in runs if faults[run["model"]] in run["fault"]} == set(faults)


@pytest.mark.parametrize("name", ["text_cnn", "sensor_net"])  # the second's sums overflow first
def test_a_precision_is_compared_with_float32(cli, name):
    found = cli("validate", name, "--precision", "int8")
    assert [(run["framework"], run["precision"]) for run in found["runs"]] == [
        ("pytorch", "float32"),
        ("onnxruntime", "int8"),
        ("openvino", "int8"),
    ]
    assert all(run["difference"] > 1e-3 for run in found["runs"][1:])


def labelled_images(classes=10, each=5):
    """Images of 8 x 8, whose classes a noisy linear model gets right about half of the time."""
    random = np.random.default_rng(4)
    patterns = random.uniform(-1, 1, (classes, 8, 8, 3))
    labels = np.repeat(np.arange(classes), each)
    pixels = np.clip(128 + 8 * patterns[labels] + random.normal(0, 50, (len(labels), 8, 8, 3)), 0, 255).astype("u1")
    names = [f"class{label}/{number}.png" for number, label in enumerate(labels)]
    for name, image in zip(names, pixels, strict=True):
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path("images", name))
    return names, pixels, labels, patterns


def accuracy(scores, labels):
    better = (scores > scores[np.arange(len(labels)), labels][:, None]).sum(axis=1)
    return [(better < 1).mean(), (better < 5).mean()]


@pytest.mark.parametrize("channels_first", [True, False])
def test_accuracy_is_numpys(cli, channels_first):
    names, pixels, labels, patterns = labelled_images()
    order = (0, 3, 1, 2) if channels_first else (0, 1, 2, 3)
    templates = patterns[:, 1:7, 1:7, ::-1]
    stored = templates.transpose(order)
    graphs.linear(weight=stored.reshape(10, -1).T.astype("f4"), shape=stored.shape[1:], batch=3)
    samples = (pixels[:, 1:7, 1:7, ::-1] - np.array([120, 128, 136])) / np.array([50, 60, 70])
    scores = np.einsum("nhwc,khwc->nk", samples, templates)
    expected = accuracy(scores, labels)
    assert 0.1 < expected[0] < expected[1] < 1
    words = ("validate", "linear.onnx", "--images", "images", "--mean", "120,128,136", "--scale", "50,60,70", "--bgr")
    for sizing in (("--resize", 8), ("--crop", 0.75)):
        assert [[run["top1"], run["top5"]] for run in cli(*words, *sizing)["runs"]] == [expected, expected]

    words += ("--resize", 8)
    Path("labels.txt").write_text("".join(f"{name} {9 - label}\n" for name, label in zip(names, labels, strict=True)))
    run = cli(*words, "--labels", "labels.txt", "--samples", 25)["runs"][0]
    assert [run["top1"], run["top5"]] == accuracy(scores[::2], 9 - labels[::2])
    assert cli(*words, "--min-top1", expected[0])["holds"]
    assert "top-5 accuracy" in cli(*words, "--min-top5", expected[1] + 0.01, status=3)["runs"][0]["fault"]


def test_an_image_is_resized_as_pytorch_resizes_it():
    import torch

    pixels = np.random.default_rng(5).integers(0, 256, (30, 45, 3), np.uint8)
    Image.fromarray(pixels).save("wide.png")
    tensor = torch.tensor(pixels).permute(2, 0, 1)[None].float()
    for transform, size, left in (
        (ImageTransform(12, None, (0,), (1,)), (12, 18), 3),
        (ImageTransform(None, None, (0,), (1,)), (12, 12), 0),
    ):
        expected = torch.nn.functional.interpolate(tensor, size, mode="bilinear", antialias=True)[
            0, :, :, left : left + 12
        ]
        np.testing.assert_allclose(transform.sample(Path("wide.png"), (3, 12, 12)), expected, atol=1.01)


@pytest.mark.parametrize(
    ("words", "labels", "message"),
    [
        ("--framework onnxruntime", "", "nothing to compare"),
        ("--framework pytorch", "", "pytorch cannot run linear.onnx"),
        ("--device cuda:99", "", "openvino has no device cuda"),
        ("--min-top1 0.5", "", "needs labelled images"),
        ("--tolerance nan", "", "0 or more"),
        ("--images nowhere", "", "is not a folder"),
        ("--images images --resize 2", "", "less than the model's 4 x 4"),
        ("--images images --mean 1,2", "", "--mean has 2 numbers"),
        ("--images images --scale 0", "", "not 0"),
        ("--labels labels.txt", "", "is for --images"),
        ("--images images --labels labels.txt", "", "names no image"),
        ("--images images --labels labels.txt", "class0/0.png cat", "line 1 of labels.txt"),
        ("--images images --labels labels.txt", "\nother.png 1", "line 2 of labels.txt names images/other.png"),
        ("--images images --labels labels.txt", "class0/0.png 10", "has only 0 to 9"),
    ],
)
def test_bad_options(cli, words, labels, message):
    graphs.linear()
    labelled_images(1, 1)
    Path("labels.txt").write_text(labels)
    assert message in cli("validate", "linear.onnx", *words.split(), status=2)["error"]


def test_a_damaged_image_is_named(cli):
    graphs.linear()
    labelled_images(1, 1)
    Path("images/class0/cut.png").write_bytes(Path("images/class0/0.png").read_bytes()[:60])
    assert "images/class0/cut.png" in cli("validate", "linear.onnx", "--images", "images", status=1)["error"]
