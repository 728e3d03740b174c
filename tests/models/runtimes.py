"""A graph's outputs in inference mode, from each runtime."""

import importlib
import os

import numpy as np

from dlio.models import in_keras, in_onnx, in_torch

SEED = 7


def batch_for(graph, size):
    return np.random.default_rng(1).standard_normal((size, *graph.input_shape), np.float32)


def assert_close(actual, expected, tolerance):
    """Compare within a share of the largest value."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(), strict=True)


def without_telemetry(package):
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
    return importlib.import_module(package)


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
    session = without_telemetry("onnxruntime").InferenceSession(model, providers=["CPUExecutionProvider"])
    return session.run(["output"], {"input": inputs})[0]


def in_openvino(graph, inputs, batch=None):
    core = without_telemetry("openvino").Core()
    model = core.read_model(in_onnx.build(graph, SEED, batch).SerializeToString())
    return core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})({"input": inputs})["output"]


RUNTIMES = {"pytorch": in_pytorch, "tensorflow": in_tensorflow, "onnxruntime": in_onnx_runtime, "openvino": in_openvino}
