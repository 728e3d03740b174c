"""A graph's outputs in inference mode from each runtime, and a training step in each framework."""

import math

import numpy as np

from dlio.extras import need  # which turns the runtimes' telemetry off
from dlio.models import in_keras, in_onnx, in_torch
from dlio.models.ir import shared_core

SEED = 7


def batch_for(graph, size):
    return np.random.default_rng(1).standard_normal((size, *graph.input_shape), np.float32)


def assert_close(actual, expected, tolerance):
    """Compare within a share of the largest value."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(), strict=True)


def in_pytorch(graph, inputs, model=None):
    import torch

    model = in_torch.build(graph, SEED) if model is None else model
    with torch.inference_mode():
        return model.eval()(torch.tensor(inputs)).numpy()


def in_tensorflow(graph, inputs, model=None):
    model = in_keras.build(graph, SEED) if model is None else model
    return in_keras.from_native(graph, model(in_keras.to_native(graph, inputs), training=False).numpy())


def in_onnx_runtime(graph, inputs, batch=None):
    model = in_onnx.build(graph, SEED, batch).SerializeToString()
    session = need("onnxruntime", "this test").InferenceSession(model, providers=["CPUExecutionProvider"])
    return session.run(["output"], {"input": inputs})[0]


def in_openvino(graph, inputs, batch=None):
    core = shared_core()
    model = core.read_model(in_onnx.build(graph, SEED, batch).SerializeToString())
    return core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})({"input": inputs})["output"]


RUNTIMES = {"pytorch": in_pytorch, "tensorflow": in_tensorflow, "onnxruntime": in_onnx_runtime, "openvino": in_openvino}


def targets_for(graph, size):
    """Return what the graph's loss compares a batch's outputs to."""
    random = np.random.default_rng(2)
    shape = graph.output_shape
    if graph.loss == "regression":
        return random.uniform(-1, 1, (size, *shape)).astype(np.float32)
    if graph.loss == "ctc":
        return random.integers(1, shape[1], (size, shape[0] // 3))
    return random.integers(0, shape[0], (size, *shape[1:]))


def step_in_pytorch(graph, model, inputs, rate):
    """Take a step of plain SGD, and return the loss before it."""
    import torch
    from torch.nn import functional

    outputs = model.train()(torch.tensor(inputs)).float()
    targets = torch.tensor(targets_for(graph, len(inputs)))
    if graph.loss == "ctc":
        lengths = [[length] * len(inputs) for length in (outputs.shape[1], targets.shape[1])]
        loss = functional.ctc_loss(outputs.log_softmax(2).transpose(0, 1), targets, *lengths)
    else:
        loss = (functional.cross_entropy if graph.loss == "classes" else functional.mse_loss)(outputs, targets)
    loss.backward()
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            assert weight.grad is not None, f"{name} is unused, which DistributedDataParallel refuses"
            assert weight.grad.isfinite().all(), name
            weight.detach().sub_(weight.grad, alpha=rate)
    return loss.item()


def step_in_tensorflow(graph, model, inputs, rate):
    """Take a step of plain SGD, and return the loss before it."""
    import keras
    import tensorflow as tf

    @tf.function(autograph=False)  # an eager tape would keep 13 GB of unet3d's tensors
    def differentiate(inputs, targets):
        with tf.GradientTape() as tape:
            outputs = tf.cast(model(inputs, training=True), tf.float32)
            if graph.loss == "ctc":
                loss = keras.losses.CTC()(targets, outputs) / targets.shape[1]  # as PyTorch's mean is for each label
            elif graph.loss == "classes":
                loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(targets, outputs)
            else:
                loss = keras.losses.MeanSquaredError()(targets, outputs)
        return loss, tape.gradient(loss, model.trainable_weights)

    loss, gradients = differentiate(in_keras.to_native(graph, inputs), targets_for(graph, len(inputs)))
    for weight, gradient in zip(model.trainable_weights, gradients, strict=True):
        assert np.isfinite(gradient).all(), weight.path
        weight.assign_sub(rate * gradient)
    return float(loss)


def trainable_in_pytorch(model):
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def trainable_in_tensorflow(model):
    return sum(math.prod(weight.shape) for weight in model.trainable_weights)
