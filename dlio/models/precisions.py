"""Converts a float32 ONNX model to a smaller precision. Its inputs and outputs stay float32."""

import logging
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio.errors import UsageError
from dlio.extras import need
from dlio.models import onnx_graphs
from dlio.models.sources import ModelSource

_PER_CHANNEL_OPSET = 13
_BFLOAT16_OPSET = 22
_IR_VERSIONS = {_PER_CHANNEL_OPSET: 7, _BFLOAT16_OPSET: 10}


@contextmanager
def silenced() -> Iterator[None]:
    """Silence the converters, which print, log and warn freely, and would spoil the output of `--json`."""
    root = logging.getLogger()
    sink = logging.NullHandler()
    level = logging.root.manager.disable
    root.addHandler(sink)  # without a handler, their first logging call would install a permanent one
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()):
            yield
    finally:
        logging.disable(level)
        root.removeHandler(sink)


def _with_opset(model: Any, opset: int) -> Any:
    if max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")) < opset:
        model = need("onnx.version_converter", "a smaller precision").convert_version(model, opset)
        model.ir_version = max(model.ir_version, _IR_VERSIONS[opset])
    return model


def _tensors(model: Any) -> Iterator[tuple[str, Any]]:
    for graph in onnx_graphs.graphs(model.graph):
        yield from ((tensor.name, tensor) for tensor in graph.initializer)
        for node in graph.node:
            yield from ((node.output[0], attribute.t) for attribute in node.attribute if attribute.HasField("t"))


def _float16(model: Any) -> Any:
    converter = need("onnxruntime.transformers.float16", "float16 in ONNX")
    model = converter.convert_float_to_float16(model, keep_io_types=True)
    # The converter appends its casts at the end, but ONNX requires each node to follow its inputs.
    need("onnxruntime.transformers.onnx_model", "float16 in ONNX").OnnxModel.graph_topological_sort(model.graph)
    return model


def _bfloat16(model: Any) -> Any:
    """Convert to bfloat16. No library does, so convert to float16 and then retype whatever that changed."""
    onnx = need("onnx", "bfloat16 in ONNX")
    model = _with_opset(model, _BFLOAT16_OPSET)
    float16 = onnx.TensorProto.FLOAT16
    bfloat16 = onnx.TensorProto.BFLOAT16
    exact = {name: onnx.numpy_helper.to_array(tensor) for name, tensor in _tensors(model)}
    model = _float16(model)
    for name, tensor in _tensors(model):
        if tensor.data_type == float16:
            values = exact[name] if name in exact else onnx.numpy_helper.to_array(tensor)
            values = values.astype(onnx.helper.tensor_dtype_to_np_dtype(bfloat16))
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    for graph in onnx_graphs.graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == float16:
                value.type.tensor_type.elem_type = bfloat16
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.name in ("to", "dtype") and attribute.i == float16:
                attribute.i = bfloat16
    return model


def _with_node_names(model: Any) -> Any:
    for number, node in enumerate(model.graph.node):
        node.name = node.name or f"unnamed_{number}"
    return model


def _left_in_floats(model: Any) -> list[str]:
    """Return the nodes that must not be quantised: the norms, and the concatenations that feed them.

    Neither runtime normalises in integers, and OpenVINO crashes on DenseNet if these nodes are quantised.
    """
    norms = [node for node in model.graph.node if node.op_type.endswith("Normalization")]
    normed = {node.input[0] for node in norms}
    concatenations = [node for node in model.graph.node if node.op_type == "Concat" and node.output[0] in normed]
    return [node.name for node in (*norms, *concatenations)]


def _int8(source: ModelSource, model: Any, batches: Iterable[NDArray[np.float32]], *, symmetric: bool) -> Any:
    onnx = need("onnx", "int8")
    tools = need("onnxruntime.quantization", "int8")
    name = onnx_graphs.input_of(source, model).name
    feeds = ({name: batch} for batch in batches)
    with tempfile.TemporaryDirectory(prefix="dlio-int8-") as folder:
        plain, folded, quantised = (os.path.join(folder, f"{step}.onnx") for step in ("plain", "folded", "quantised"))
        onnx.save(_with_opset(model, _PER_CHANNEL_OPSET), plain)
        # Fold batch norms into their convolutions first. Otherwise both would stay in floats.
        tools.quant_pre_process(plain, folded, skip_symbolic_shape=True)
        onnx.save(model := _with_node_names(onnx.load(folded)), folded)
        tools.quantize_static(
            folded,
            quantised,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            nodes_to_exclude=_left_in_floats(model),
            per_channel=True,
            reduce_range=True,  # without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights overflow
            activation_type=tools.QuantType.QInt8 if symmetric else tools.QuantType.QUInt8,
            extra_options={"ActivationSymmetric": symmetric, "QuantizeBias": not symmetric},
        )
        model = onnx.load(quantised)
    if onnx_graphs.precision_of(model) != "int8":
        raise UsageError(f"{source.name} has no operator that can be quantised. Leave its precision at float32.")
    return model


def random_batches(shape: tuple[int, ...], samples: int, batch: int, seed: int) -> Iterator[NDArray[np.float32]]:
    """Yield seeded samples, spread evenly over the range that a run's inputs have."""
    random = np.random.default_rng(seed)
    for start in range(0, samples, batch):
        yield random.random((min(batch, samples - start), *shape), np.float32) * 2 - 1


def in_precision(
    source: ModelSource,
    model: Any,
    precision: str,
    calibration: Iterable[NDArray[np.float32]],
    *,
    symmetric: bool = False,
) -> Any:
    """Return `model` in that precision; the argument may be modified. TensorRT needs `symmetric` int8."""
    if (stored := onnx_graphs.precision_of(model)) == precision:
        return model
    if stored != "float32":
        raise UsageError(f"{source.name} is stored in {stored}. Ask for {stored}, or start from a model in float32.")
    with silenced():
        if precision != "int8":
            return _float16(model) if precision == "float16" else _bfloat16(model)
        batch = onnx_graphs.fixed_batch(source, model)
        full = (np.resize(samples, (batch or len(samples), *samples.shape[1:])) for samples in calibration)
        return _int8(source, model, full, symmetric=symmetric)
