"""Small ONNX models whose outputs NumPy can work out."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def save(path, nodes, inputs, output, weights, kind=TensorProto.FLOAT, opset=17, **options):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, kind, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info("y", kind, output)],
        [numpy_helper.from_array(values, name) for name, values in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), path, **options)
    return path


def linear(path="linear.onnx", weight=None, shape=(3, 4, 4), batch="n", *, tied=False, **options):
    """y = flatten(x) @ weight. A `tied` graph holds its size of batch in a constant."""
    if weight is None:
        weight = np.random.default_rng(1).normal(size=(int(np.prod(shape)), 10)).astype("f4")
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("MatMul", ["flat", "w"], ["scores"]),
        helper.make_node("Reshape", ["scores", "rows"], ["y"]),
    ]
    weights = {"w": weight, "rows": np.array([batch if tied else 0, -1])}
    save(path, nodes, {"x": [batch, *shape]}, [batch, weight.shape[1]], weights, **options)
    return weight


def convolution(path="convolution.onnx", axes=("n", 3, "height", "width"), opset=17):
    random = np.random.default_rng(2)
    weights = {"w": random.normal(size=(8, 3, 3, 3)), "gain": random.uniform(1, 2, 8), "shift": random.normal(size=8)}
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["a"], kernel_shape=[3, 3]),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("BatchNormalization", ["b", "gain", "shift", "shift", "gain"], ["c"]),
        helper.make_node("GlobalMaxPool", ["c"], ["y"]),
    ]
    weights = {name: values.astype("f4") for name, values in weights.items()}
    return save(path, nodes, {"x": list(axes)}, [axes[0], 8, 1, 1], weights, opset=opset)


def failing(path="failing.onnx"):
    """Loads, and fails as it runs: it takes the shape of its output from its input's values."""
    nodes = [
        helper.make_node("ReduceMax", ["x"], ["largest"], axes=[0], keepdims=0),
        helper.make_node("Add", ["largest", "more"], ["sizes"]),
        helper.make_node("Cast", ["sizes"], ["shape"], to=TensorProto.INT64),
        helper.make_node("Reshape", ["x", "shape"], ["y"]),
    ]
    return save(path, nodes, {"x": ["n", 2]}, [None, None], {"more": np.array([70, 70], "f4")})
