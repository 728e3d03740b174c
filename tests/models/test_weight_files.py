"""Which second file goes with a model of Caffe, Caffe2 or MXNet."""

from pathlib import Path

import pytest

from dlio.errors import UsageError
from dlio.models.sources import source_of


def files(names):
    Path("m").mkdir()
    for name in names.split():
        Path("m", name).touch()
    return f"m/{names.split()[0]}"


@pytest.mark.parametrize(
    ("names", "framework"),
    [
        ("a+b.prototxt a+b.caffemodel aab.caffemodel", "caffe"),
        ("deploy.prototxt bvlc_alexnet.caffemodel solver.prototxt", "caffe"),
        ("net-symbol.json net-0007.params net-large-0000.params", "mxnet"),
        ("predict_net.pb init_net.pb small_init_net.pb", "caffe2"),
        ("small_predict_net.pb small_init_net.pb init_net.pb", "caffe2"),
    ],
)
def test_the_weights_have_the_models_stem_or_are_the_only_ones(names, framework):
    source = source_of(files(names))
    assert (source.weights, source.frameworks, source.trains) == (f"m/{names.split()[1]}", (framework,), False)


def test_a_folder_stands_for_its_caffe2_model():
    files("predict_net.pb init_net.pb")
    assert source_of("m").target == "m/predict_net.pb"


def test_a_doubt_is_settled_by_the_key():
    model = files("net-symbol.json net-0001.params net-0002.params")
    with pytest.raises(UsageError, match=r"any of net-0001\.params, net-0002\.params\. Set model\.weights"):
        source_of(model)
    assert source_of(model, "m/net-0002.params").weights == "m/net-0002.params"
    with pytest.raises(UsageError, match="not a file"):
        source_of(model, "m/net-0003.params")


def test_a_model_without_weights_is_refused():
    with pytest.raises(UsageError, match=r"not beside it, as NAME\.caffemodel"):
        source_of(files("deploy.prototxt"))
