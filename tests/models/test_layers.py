"""Every kind of layer gives the same outputs in PyTorch, Keras, ONNX Runtime and OpenVINO."""

import copy
import pickle
import sys
import typing

import numpy as np
import pytest

from dlio.errors import UsageError
from dlio.models import in_keras, in_onnx, in_torch, layers
from dlio.models.graph import Graph, concatenate, sample
from tests.models import runtimes
from tests.models.runtimes import RUNTIMES, SEED, assert_close, batch_for, in_pytorch, in_tensorflow
from tests.models.small_graphs import GRAPHS


def test_the_graphs_have_every_kind_of_layer():
    kinds = {type(node.layer) for graph in GRAPHS.values() for node in graph.nodes}
    assert kinds == set(typing.get_args(layers.Layer))


@pytest.mark.parametrize("runtime", [name for name in RUNTIMES if name != "pytorch"])
@pytest.mark.parametrize("case", GRAPHS)
def test_outputs_equal_those_of_pytorch(case, runtime):
    graph = GRAPHS[case]
    inputs = batch_for(graph, 3)
    expected = in_pytorch(graph, inputs)
    assert expected.shape == (3, *graph.output_shape)
    assert np.ptp(expected) > 0.1
    assert_close(RUNTIMES[runtime](graph, inputs), expected, 1e-5)


def _every_kind():
    """Return one graph with all that trains, and no dropout, whose masks differ between the frameworks."""
    x = sample(3, 16, 12).conv(6, 3, 2).batch_norm().relu().response_norm()
    x = (x.depthwise(3).batch_norm() + x).activation("relu6").max_pool(3, 2, same=True)
    x = concatenate(x.average_pool(3, same=True), x.scale(0.5)).upsample(4, 2).instance_norm().activation("leaky_relu")
    x = x.steps().positions().recurrence(4)
    return Graph((x + x.attention(2)).layer_norm().dense(5), "ctc")


EVERY_KIND = _every_kind()
VOLUME = Graph(sample(2, 4, 4, 4).conv(3, 3, 2).instance_norm().relu().upsample(3, 2).mean().dense(3))


@pytest.fixture
def keras():
    import keras

    yield keras
    keras.config.set_dtype_policy("float32")
    keras.config.set_image_data_format("channels_last")


def test_a_step_changes_the_weights_alike_in_both_frameworks():
    graph = EVERY_KIND
    inputs = batch_for(EVERY_KIND, 16)
    module = in_torch.build(graph, SEED)
    model = in_keras.build(graph, SEED)
    assert runtimes.trainable_in_pytorch(module) == runtimes.trainable_in_tensorflow(model) == graph.parameters
    before = in_pytorch(graph, inputs, module)
    loss = runtimes.step_in_pytorch(graph, module, inputs, 0.05)
    assert runtimes.step_in_tensorflow(graph, model, inputs, 0.05) == pytest.approx(loss, rel=1e-5)
    after = in_pytorch(graph, inputs, module)
    assert np.abs(after - before).max() > 0.1 * np.abs(after).max()
    # PyTorch stores a batch's variance with Bessel's correction, and Keras without.
    assert_close(in_tensorflow(graph, inputs, model), after, 2e-3)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("graph", [EVERY_KIND, VOLUME], ids=["every kind", "volume"])
def test_pytorch_trains_under_autocast(graph, precision):
    import torch

    inputs = batch_for(graph, 4)
    module = in_torch.build(graph, SEED)
    exact = runtimes.step_in_pytorch(graph, copy.deepcopy(module), inputs, 0.01)
    with torch.autocast("cpu", getattr(torch, precision)):
        assert module(torch.tensor(inputs)).dtype == getattr(torch, precision)
        assert runtimes.step_in_pytorch(graph, module, inputs, 0.01) == pytest.approx(exact, rel=0.03)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("graph", [EVERY_KIND, VOLUME], ids=["every kind", "volume"])
def test_keras_follows_its_dtype_policy(graph, precision, keras):
    inputs = batch_for(graph, 4)
    exact = runtimes.step_in_pytorch(graph, in_torch.build(graph, SEED), inputs, 0.01)
    keras.config.set_dtype_policy(f"mixed_{precision}")
    model = in_keras.build(graph, SEED)
    assert model(in_keras.to_native(graph, inputs)).dtype == precision
    assert runtimes.step_in_tensorflow(graph, model, inputs, 0.01) == pytest.approx(exact, rel=0.03)


def test_keras_builds_in_a_distribution_scope_whatever_its_default_layout(keras):
    import tensorflow as tf

    keras.config.set_image_data_format("channels_first")
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        model = in_keras.build(EVERY_KIND, SEED)
    assert all(isinstance(weight.value, tf.distribute.DistributedValues) for weight in model.weights)
    inputs = batch_for(EVERY_KIND, 2)
    assert_close(in_tensorflow(EVERY_KIND, inputs, model), in_pytorch(EVERY_KIND, inputs), 1e-4)


def test_keras_builds_a_graph_that_is_deeper_than_the_stack():
    x = sample(2)
    limit = sys.getrecursionlimit()
    for _ in range(limit):
        x = x.relu()
    assert len(in_keras.build(Graph(x), SEED).layers) == limit + 1
    assert sys.getrecursionlimit() == limit


def test_keras_on_another_backend_is_refused(keras, monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(UsageError, match="Set KERAS_BACKEND=tensorflow"):
        in_keras.build(VOLUME, SEED)


def test_models_survive_their_frameworks_own_saving(keras):
    inputs = batch_for(EVERY_KIND, 2)
    expected = in_pytorch(EVERY_KIND, inputs)
    module = pickle.loads(pickle.dumps(in_torch.build(EVERY_KIND, SEED)))
    assert_close(in_pytorch(EVERY_KIND, inputs, module), expected, 0)
    in_keras.build(EVERY_KIND, SEED).save("model.keras")
    assert_close(in_tensorflow(EVERY_KIND, inputs, keras.saving.load_model("model.keras")), expected, 1e-4)


@pytest.mark.parametrize(("batch", "axis"), [(None, "batch"), (2, 2)])
def test_onnx_models_are_valid(batch, axis):
    import onnx

    for graph in [EVERY_KIND, *GRAPHS.values()]:
        model = in_onnx.build(graph, SEED, batch)
        onnx.checker.check_model(model, full_check=True)
        ends = {
            end.name: tuple(size.dim_param or size.dim_value for size in end.type.tensor_type.shape.dim)
            for end in (*model.graph.input, *model.graph.output)
        }
        assert ends == {"input": (axis, *graph.input_shape), "output": (axis, *graph.output_shape)}
        assert [opset.version for opset in model.opset_import] == [17]


def test_the_seed_alone_decides_the_weights():
    import torch

    state = torch.get_rng_state()
    one, again, other = (
        in_torch.build(graph, seed) for graph, seed in [(EVERY_KIND, 1), (_every_kind(), 1), (EVERY_KIND, 2)]
    )
    assert torch.equal(torch.get_rng_state(), state)
    for name, weight in one.named_parameters():
        assert torch.equal(weight, again.get_parameter(name))
        assert torch.equal(weight, other.get_parameter(name)) != weight.requires_grad


@pytest.mark.parametrize(
    ("describe", "complaint"),
    [
        (lambda: sample(3, 4, 4).conv(2, 5, same=False), "does not fit"),
        (lambda: sample(3, 4).steps().max_pool(2), "does not fit"),
        (lambda: sample(3, 4) + sample(4, 3), "cannot add"),
        (lambda: concatenate(sample(3, 4), sample(3, 5)), "cannot concatenate"),
        (lambda: sample(10, 4).steps().attention(3), "do not divide"),
        (lambda: Graph(sample(10).dense(2), "ctc"), "sequence"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(describe, complaint):
    with pytest.raises(ValueError, match=complaint):
        describe()
