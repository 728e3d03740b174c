"""A plain loop in a framework's own environment: `python bare_loop.py FRAMEWORK PHASE BATCH`.

It takes its network from `graph.pickle`. For each number on its input it takes so many steps, and prints the time.
"""

import os
import pickle
import runpy
import sys
import time

import numpy as np

SEED = 123
RATE = 0.001
MOMENTUM = 0.9


def pytorch(graph, trains, inputs, labels):
    import torch

    from dlio.models import in_torch

    network = in_torch.build(graph, SEED).train(trains)
    optimizer = torch.optim.SGD(network.parameters(), RATE, momentum=MOMENTUM)
    inputs = torch.tensor(inputs)
    labels = torch.tensor(labels)

    def train():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(network(inputs), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return train if trains else torch.inference_mode()(lambda: network(inputs))


def mxnet(graph, trains, inputs, labels):
    import mxnet as mx

    from dlio.models import in_mxnet

    symbol, arrays = in_mxnet.build(graph, SEED)
    batch = mx.io.DataBatch([mx.nd.array(inputs)], [mx.nd.array(labels)] if trains else None)
    if trains:
        module = mx.mod.Module(mx.sym.SoftmaxOutput(symbol, name="softmax", normalization="batch"))
    else:
        module = mx.mod.Module(symbol, label_names=None)
    module.bind([("data", inputs.shape)], [("softmax_label", labels.shape)] if trains else None, for_training=trains)
    values = {name: mx.nd.array(array) for name, array in arrays.items()}
    module.set_params(values, values, allow_extra=True)
    if trains:
        module.init_optimizer(None, "sgd", {"learning_rate": RATE, "momentum": MOMENTUM, "rescale_grad": 1})

    def step():
        module.forward(batch)
        if trains:
            module.backward()
            module.update()
        mx.nd.waitall()

    return step


def caffe(graph, trains, inputs, labels):
    import caffe

    from dlio.models import in_caffe

    definition = in_caffe.Definition(graph, SEED, len(inputs))
    with open("net.prototxt", "w") as file:
        file.write(str(definition.with_loss(()) if trains else definition.net))
    with open("solver.prototxt", "w") as file:
        file.write(f'train_net: "net.prototxt" base_lr: {RATE} momentum: {MOMENTUM} lr_policy: "fixed"')
    solver = caffe.get_solver("solver.prototxt") if trains else None
    net = solver.net if trains else caffe.Net("net.prototxt", caffe.TEST)
    for name, arrays in definition.blobs.items():
        for index, array in enumerate(arrays):
            net.params[name][index].data[...] = array
    net.blobs["data"].data[...] = inputs
    if not trains:
        return net.forward
    net.blobs["targets"].data[...] = labels
    return lambda: solver.step(1)


def caffe2(graph, trains, inputs, labels):
    from caffe2.python import workspace

    from dlio.models import in_caffe2

    definition = in_caffe2.Definition(graph, SEED, training=trains)
    net = definition.net
    blobs = dict(definition.arrays, data=inputs, labels=labels.astype("i4"), rate=np.array([RATE], "f4"))
    if trains:
        _, loss = net.SoftmaxWithLoss([definition.output, "labels"], ["probabilities", "loss"])
        gradients = net.AddGradientOperators([loss])
        for name in definition.trainable:
            blobs[f"{name}_speed"] = np.zeros_like(blobs[name])
            state = [gradients[name], f"{name}_speed"]
            net.MomentumSGDUpdate([*state, "rate", name], [*state, name], momentum=MOMENTUM)
    for name, values in blobs.items():
        workspace.FeedBlob(name, values)
    workspace.CreateNet(net)
    return lambda: workspace.RunNet(net)


def main(framework, phase, batch):
    runpy.run_path(os.path.join(os.path.dirname(__file__), "../dlio/compute/worker/main.py"))["mount_dlio"]()
    with open("graph.pickle", "rb") as file:
        graph = pickle.load(file)
    random = np.random.default_rng(0)
    inputs = random.uniform(-1, 1, (int(batch), *graph.input_shape)).astype("f4")
    step = globals()[framework](graph, phase == "training", inputs, random.integers(0, 1000, int(batch)))
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line)):
            step()
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
