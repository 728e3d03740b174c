"""Caffe, Caffe2 and MXNet in their environments, with PyTorch as the oracle."""

import math
from contextlib import closing
from functools import lru_cache

import numpy as np
import pytest

from dlio.compute.options import ExecutorOptions
from dlio.compute.selection import open_executor
from dlio.models import zoo
from dlio.models.graph import Graph, concatenate, sample
from dlio.models.sources import source_of
from dlio.models.support import lacking_layers
from dlio.workload.keys.real_model import WORKER_FRAMEWORKS, RealModelKeys
from tests.models.runtimes import SEED, assert_close, batch_for, in_pytorch
from tests.models.small_graphs import GRAPHS

pytestmark = pytest.mark.slow


@pytest.fixture(params=WORKER_FRAMEWORKS)
def framework(request, environments):
    environments(request.param)
    return request.param


@pytest.fixture
def built_in(monkeypatch):
    """Return a function that makes a graph the built-in network `small`."""
    return lambda graph: monkeypatch.setitem(zoo._NETWORKS, "small", lambda: graph)


def opened(name, framework, batch=2, *, trains=False, **keys):
    options = ExecutorOptions(source_of(name), framework, RealModelKeys(**keys), batch, "cpu", trains, SEED, threads=1)
    return closing(open_executor(options))


def supported(graphs):
    return [
        (framework, name)
        for name, graph in graphs.items()
        for framework in WORKER_FRAMEWORKS
        if not lacking_layers(framework, graph)
    ]


@pytest.mark.parametrize(("framework", "case"), supported(GRAPHS), indirect=["framework"])
def test_each_kind_of_layer_gives_pytorchs_outputs(framework, case, built_in):
    graph = GRAPHS[case]
    built_in(graph)
    inputs = batch_for(graph, 3)
    with opened("small", framework) as executor:
        (outputs,) = executor.outputs(inputs)
    assert_close(outputs, in_pytorch(graph, inputs), 1e-5)


def _images():
    x = sample(3, 16, 12).conv(6, 3, 2, bias=False).batch_norm().relu().response_norm()
    x = (x.depthwise(3).batch_norm() + x).scale(4.0).activation("relu6").max_pool(3, 2, same=True)
    return Graph(concatenate(x.average_pool(3, same=True), x.scale(0.5)).mean().dense(5))


def _attention():
    x = sample(8, 5).steps().dense(8).positions()
    return Graph((x + x.attention(2)).layer_norm().mean().dense(3))


# None has dropout, whose masks differ between the frameworks.
TRAINED = {
    "images": _images(),
    "regression": Graph(sample(9).dense(8).activation("leaky_relu").dense(4).activation("tanh"), "regression"),
    "volume": Graph(sample(2, 4, 4, 4).conv(3, 3).max_pool(2).dense(3)),
    "segmentation": Graph(sample(2, 4, 4, 4).conv(3, 3, 2, bias=False).instance_norm().relu().upsample(3, 2)),
    "attention": _attention(),
    "speech": Graph(sample(2, 8, 3).steps().recurrence(5).dense(4), "ctc"),
}


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize(("framework", "case"), supported(TRAINED), indirect=["framework"])
def test_training_takes_pytorchs_steps(framework, case, optimizer, built_in):
    """The batches have two sizes, and inferences come between them, as in a run with evaluations."""
    graph = TRAINED[case]
    built_in(graph)
    data = np.random.default_rng(0).integers(0, 256, (16, math.prod(graph.input_shape)), np.uint8)
    inputs = batch_for(graph, 3)
    losses = []
    outputs = []
    for name in (framework, "pytorch"):
        with opened("small", name, 16, trains=True, optimizer=optimizer, learning_rate=0.02) as executor:
            assert executor.parameters == sum(values.size for values in executor.weights()) == graph.parameters
            full = executor.stage(data)
            short = executor.stage(data[:11])
            (before,) = executor.outputs(inputs)
            losses.append([executor.train(batch) for batch in (full, full, short)])
            executor.infer(full)
            losses[-1] += [executor.train(batch) for batch in (full, short)]
            outputs += executor.outputs(inputs)
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert abs(outputs[1] - before).max() > 0.02 * abs(before).max()
    # The frameworks differ in whether they store a batch's variance with Bessel's correction.
    assert_close(*outputs, 2e-3)


NETWORKS = supported({name: zoo.graph_named(name) for name in zoo.names()})


@lru_cache(maxsize=1)
def _in_pytorch(name):
    graph = zoo.graph_named(name)
    return in_pytorch(graph, batch_for(graph, 1))


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("framework", "name"), NETWORKS, indirect=["framework"])
def test_every_network_gives_pytorchs_outputs(framework, name, record_property):
    graph = zoo.graph_named(name)
    with opened(name, framework, 1) as executor:
        assert executor.parameters == graph.parameters
        (outputs,) = executor.outputs(batch_for(graph, 1))
    record_property("difference", float(abs(outputs - _in_pytorch(name)).max()))
    np.testing.assert_allclose(outputs, _in_pytorch(name), rtol=0, atol=1e-3, strict=True)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("framework", "name"), NETWORKS, indirect=["framework"])
def test_every_network_takes_a_step(framework, name):
    with opened(name, framework, 1, trains=True) as executor:
        data = np.random.default_rng(0).integers(0, 256, (1, math.prod(executor.input_shape)), np.uint8)
        before = next(executor.weights())
        assert 0 < executor.train(executor.stage(data)) < 30
        after = next(executor.weights())
    assert np.isfinite(after).all()
    assert not np.array_equal(before, after)
