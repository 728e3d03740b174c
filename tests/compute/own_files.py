"""Writes one small classifier with the framework's own tools: `python own_files.py FRAMEWORK`, in its environment."""

import sys

import numpy as np

_random = np.random.RandomState(0)
KERNEL, KERNEL_BIAS, MATRIX, MATRIX_BIAS = (
    _random.uniform(-0.3, 0.3, shape).astype("f4") for shape in [(4, 3, 3, 3), (4,), (5, 144), (5,)]
)
PARAMETERS = KERNEL.size + KERNEL_BIAS.size + MATRIX.size + MATRIX_BIAS.size
NAMES = {"caffe": "deploy.prototxt", "caffe2": "predict_net.pb", "mxnet": "net-symbol.json"}
PROTOTXT = """name: "small"  # in the oldest way of naming an input
input: "image" input_dim: 10 input_dim: 3 input_dim: 8 input_dim: 8
layer { name: "conv" type: "Convolution" bottom: "image" top: "a" convolution_param { num_output: 4 kernel_size: 3 } }
layer { name: "relu" type: "ReLU" bottom: "a" top: "a" }
layer { name: "dense" type: "InnerProduct" bottom: "a" top: "b" inner_product_param { num_output: 5 } }
layer { name: "prob" type: "Softmax" bottom: "b" top: "prob" }
"""


def in_pytorch():
    import torch
    from torch import nn

    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5), nn.Softmax(1))
    values = map(torch.tensor, (KERNEL, KERNEL_BIAS, MATRIX, MATRIX_BIAS))
    network.load_state_dict(dict(zip(network.state_dict(), values, strict=True)))
    return network


def write_caffe():
    import caffe

    with open("deploy.prototxt", "w") as file:
        file.write(PROTOTXT)
    net = caffe.Net("deploy.prototxt", caffe.TEST)
    for name, (weight, bias) in {"conv": (KERNEL, KERNEL_BIAS), "dense": (MATRIX, MATRIX_BIAS)}.items():
        net.params[name][0].data[...] = weight
        net.params[name][1].data[...] = bias
    net.save("trained.caffemodel")


def write_caffe2():
    from caffe2.python import core, workspace
    from caffe2.python.predictor import mobile_exporter

    values = {"k": KERNEL, "kb": KERNEL_BIAS, "m": MATRIX, "mb": MATRIX_BIAS}
    for name, array in values.items():
        workspace.FeedBlob(name, array)
    net = core.Net("small")
    net.AddExternalInput("image", *values)
    net.AddExternalOutput(net.Conv(["image", "k", "kb"], kernel=3).Relu().FC(["m", "mb"]).Softmax())
    initial, predict = mobile_exporter.Export(workspace, net, list(values))
    for name, message in {"init_net.pb": initial, "predict_net.pb": predict}.items():
        with open(name, "wb") as file:
            file.write(message.SerializeToString())


def write_mxnet():
    import mxnet as mx

    x = mx.sym.relu(mx.sym.Convolution(mx.sym.var("image"), kernel=(3, 3), num_filter=4, name="conv"))
    symbol = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(x, num_hidden=5, name="dense"), name="softmax")
    values = {"conv_weight": KERNEL, "conv_bias": KERNEL_BIAS, "dense_weight": MATRIX, "dense_bias": MATRIX_BIAS}
    mx.model.save_checkpoint("net", 3, symbol, {name: mx.nd.array(array) for name, array in values.items()}, {})


if __name__ == "__main__":
    globals()["write_" + sys.argv[1]]()
