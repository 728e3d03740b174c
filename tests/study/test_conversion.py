import errno
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import dlio
from dlio.models import in_onnx
from dlio.models.graph import Graph, concatenate, sample
from dlio.models.ir import shared_core
from tests.compute import graphs, networks
from tests.support import tree

OWN = "tests.compute.networks:"
both = pytest.mark.parametrize("form", ["onnx", "openvino"])


def paths(found):
    return [file["path"] for file in found["files"]]


def in_openvino(path, inputs):
    compiled = shared_core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return compiled(inputs)[0]


@both
@pytest.mark.parametrize(("precision", "error"), [("fp32", 2e-5), ("fp16", 2e-3), ("bf16", 2e-2), ("int8", 0.1)])
def test_each_precision_at_two_sizes_of_batch(cli, form, precision, error):
    weight = graphs.linear(shape=(3, 48, 48))
    found = cli("convert", "linear.onnx", "--to", form, "--precision", precision, "--batch-size", "1,3", "-o", "a/b")
    assert [file["batch_size"] for file in found["files"]] == [1, 3]
    assert found["calibration"] == ({"input": "random", "folder": None, "samples": 32} if precision == "int8" else None)
    assert sum(map(len, tree("a").values())) == sum(file["bytes"] for file in found["files"])
    share = {"fp32": 1, "int8": 0.25}.get(precision, 0.5)
    assert share <= found["files"][1]["bytes"] / weight.nbytes < share + 0.1
    samples = np.random.default_rng(0).uniform(-1, 1, (3, 3, 48, 48)).astype("f4")
    right = samples.reshape(3, -1) @ weight
    assert abs(in_openvino(paths(found)[1], samples) - right).max() < error * abs(right).max()
    if form == "onnx":
        onnx.checker.check_model(paths(found)[1], full_check=True)
    runs = cli("validate", "linear.onnx", *paths(found))["runs"]
    assert {run["stored_precision"] for run in runs[1:]} == {found["precision"]}


@pytest.mark.parametrize("options", [("bfloat16",), ("int8",), ("int8", "--symmetric")])
def test_an_old_graph_with_free_axes(cli, options):
    name = graphs.convolution(opset=11)
    shape = ("--input-shape", "3,9,7")
    (file,) = cli("convert", name, *shape, "--precision", *options)["files"]
    assert (file["batch_size"], file["input_shape"]) == (None, [3, 9, 7])
    onnx.checker.check_model(file["path"], full_check=True)
    assert cli("validate", name, file["path"], *shape)["holds"]
    graph = onnx.load(file["path"]).graph
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    if "int8" in options:
        assert any(values.any() for name, values in weights.items() if "zero_point" in name) == (len(options) == 1)


def test_a_dense_block_in_int8_does_not_crash_openvino(cli):
    x = sample(3, 8, 8).conv(16, 3).relu()
    for _ in range(3):
        x = concatenate(x, x.batch_norm().relu().conv(16, 1).batch_norm().relu().conv(16, 3))
    model = in_onnx.build(Graph(x.batch_norm().relu().mean().logits(10)), 0, None)
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, "dense.onnx")
    assert len(cli("validate", "dense.onnx", "--precision", "int8")["runs"]) == 3


def test_int8_takes_its_scales_from_the_images(cli):
    graphs.linear(batch=2)
    os.mkdir("images")
    for number, level in enumerate((10, 51, 20)):
        Image.new("RGB", (6, 5), (level,) * 3).save(f"images/{number}.png")
    found = cli("convert", "linear.onnx", "--precision", "int8", "--images", "images", "--mean", 0, "--scale", 2)
    assert found["calibration"] == {"input": "images", "folder": "images", "samples": 3}
    (scale,) = (one for one in onnx.load(paths(found)[0]).graph.initializer if one.name == "flat_scale")
    assert onnx.numpy_helper.to_array(scale) == pytest.approx(51 / 2 / 255)


def test_ir_runs_and_converts_again(cli):
    graphs.linear()
    cli("convert", "linear.onnx", "-o", "plain.xml", "--batch-size", 2)
    cli("convert", "linear.onnx", "-o", "small.xml", "--precision", "int8")
    assert paths(cli("convert", "plain.xml", "--precision", "float16", "--batch-size", 5)) == ["plain-float16-b5.xml"]
    assert cli("validate", "linear.onnx", "plain-float16-b5.xml")["holds"]

    def run(name, precision):
        keys = {"train.compute": "model", "reader.data_loader": "synthetic", "train.total_training_steps": 2}
        return dlio.run(dlio.load_workload(None, keys | {"model": {"name": name, "precision": precision}})).to_dict()

    assert run("plain.xml", "float32")["model"]["parameters"] == 480
    assert run("small.xml", "int8")["model"]["framework"] == "openvino"
    for name, precision, message in (("plain.xml", "int8", "is not quantised"), ("small.xml", "fp32", "is quantised")):
        with pytest.raises(dlio.DlioError, match=message):
            run(name, precision)
    assert "no library" in cli("convert", "plain.xml", "--to", "onnx", status=2)["error"]
    assert "cannot become int8" in cli("convert", "plain.xml", "--precision", "int8", status=2)["error"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_pytorchs_models(cli):
    import torch

    network = networks.torch_classifier().eval()
    shape = ("--input-shape", "4,12")
    torch.jit.script(network).save("script.pt")
    torch.export.save(torch.export.export(network, (torch.zeros(3, 4, 12),)), "exported.pt2")
    for name, batch in ((OWN + "torch_classifier", None), ("script.pt", None), ("exported.pt2", 3)):
        (file,) = cli("convert", name, *shape)["files"]
        assert file["batch_size"] == batch
        assert len(cli("validate", name, file["path"], *shape, "--samples", 5)["runs"]) == 3
    assert "only batches of 3" in cli("convert", "exported.pt2", "--batch-size", 4, status=2)["error"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tensorflows_models(cli):
    network = networks.keras_classifier()
    network.save("stored.keras")
    network.export("saved", verbose=False)
    for words in (("stored.keras", "--batch-size", 2), ("saved", "--to", "openvino")):
        assert cli("validate", words[0], *paths(cli("convert", *words)))["holds"]
    found = cli("convert", OWN + "keras_classifier", "--framework", "tensorflow")
    assert cli("validate", OWN + "keras_classifier", *paths(found))["runs"][0]["framework"] == "tensorflow"


@both
def test_a_batch_that_the_graph_holds_cannot_change_and_nothing_is_left(cli, form):
    graphs.linear(batch=2, tied=True)
    graphs.linear("loose.onnx", batch=2)
    before = tree()
    words = ("--to", form, "--batch-size", "2,4", "-o", "new/folder")
    assert "its graph holds 2" in cli("convert", "linear.onnx", *words, status=2)["error"]
    assert (tree(), os.path.exists("new")) == (before, False)
    assert cli("validate", "loose.onnx", *paths(cli("convert", "loose.onnx", *words)))["holds"]


@pytest.mark.parametrize("taken", ["out-b2.xml", "out-b2.bin"])
def test_no_file_is_overwritten(cli, taken):
    graphs.linear()
    Path(taken).write_text("mine")
    before = tree()
    assert f"{taken} exists" in cli("convert", "linear.onnx", "-o", "out.xml", "--batch-size", "1,2", status=2)["error"]
    assert tree() == before


@pytest.mark.parametrize("fault", ["full", "rival", "interrupt"])
def test_a_fault_at_the_end_leaves_nothing(cli, monkeypatch, fault):
    graphs.linear()

    def sync(_):
        if fault != "rival":
            raise OSError(errno.ENOSPC, "No space left on device") if fault == "full" else KeyboardInterrupt
        Path("out-b2.onnx").write_text("theirs")

    before = tree() | ({"out-b2.onnx": b"theirs"} if fault == "rival" else {})
    monkeypatch.setattr(os, "fsync", sync)
    status = {"full": 1, "rival": 2, "interrupt": 130}[fault]
    cli("convert", "linear.onnx", "-o", "out.onnx", "--batch-size", "1,2", status=status)
    assert (tree(), sorted(os.listdir())) == (before, sorted(before))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--images .", "are for quantising"),
        ("--samples 32", "are for quantising"),
        ("--precision int8 --mean 3", "--mean is for --images"),
        ("--precision int8 --images .", "holds no images"),
        ("--precision int4", "model.precision"),
        ("--to onnx -o a.xml", "end in .onnx"),
        ("--batch-size 1,0", "whole number"),
        ("--input-shape 3,5,5", "takes samples of [3, 4, 4]"),
        ("--framework pytorch", "only for a package.module:function"),
    ],
)
def test_bad_options(cli, words, message):
    graphs.linear()
    assert message in cli("convert", "linear.onnx", *words.split(), status=2)["error"]
    assert os.listdir() == ["linear.onnx"]
