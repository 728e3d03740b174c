"""Inference in TensorRT."""

import math
import threading
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Bytes
from dlio.compute.cuda_runtime import Gpu
from dlio.compute.executor import MIDDLE_BYTE, Floats, Runtime, padded
from dlio.compute.onnx_source import as_onnx, padded_size
from dlio.compute.options import ExecutorOptions
from dlio.compute.requests import RequestThreads
from dlio.compute.tensor_rt_engines import Engines, checked, trt
from dlio.errors import UsageError
from dlio.models import onnx_graphs
from dlio.models.loading import one_input

# Input buffers beside those of the requests: for the batches that are staged ahead, the step's own, the one before it
# and the synthetic one.
_SPARE_INPUTS = 5


class _Output(NamedTuple):
    """Where a request leaves one of its outputs, on the GPU."""

    address: int
    shape: tuple[int, ...]
    dtype: Any  # TensorRT's


class _Request(NamedTuple):
    """All that one inference in flight needs for itself."""

    context: Any
    stream: int
    outputs: list[_Output]


class _Batches:
    """An engine at one size of batch, with its idle requests and its buffers for input."""

    def __init__(self, engine: Any, input_name: str, host: NDArray[Any]) -> None:
        self.engine = engine
        self.input_name = input_name
        self.host = host  # in which a batch is put together
        self.idle: SimpleQueue[_Request] = SimpleQueue()
        self.free_addresses: list[int] = []  # of the GPU's buffers that hold no batch


class _Staged:
    """A batch on the GPU. Its buffer is free again once nothing refers to it."""

    def __init__(self, batches: _Batches, address: int) -> None:
        self.batches = batches
        self.address = address
        weakref.finalize(self, batches.free_addresses.append, address)


def _tensors(engine: Any, mode: Any) -> list[str]:
    names = map(engine.get_tensor_name, range(engine.num_io_tensors))
    return [name for name in names if engine.get_tensor_mode(name) == mode]


class TensorRt(Runtime):
    """Runs an engine. Each request has an execution context, a stream and a thread that waits for it."""

    def __init__(self, options: ExecutorOptions) -> None:
        self._options = options
        self.version = trt.__version__
        self._gpu = Gpu(options.device)
        self.device_name = self._gpu.name
        self._sizes: dict[int, _Batches] = {}  # for the steps
        self._float_sizes: dict[int, _Batches] = {}  # for `outputs`
        self._threads: RequestThreads | None = None
        self._copying = threading.Lock()
        try:
            self._copy_stream = self._gpu.new_stream()
            self._engines = Engines(options, self._gpu)
            if options.source.kind == "engine":
                self._open_engine_file()
            else:
                self._open_onnx()
            if options.keys.requests:
                self._threads = RequestThreads(options.keys.requests, self.infer)
        except BaseException:
            self.close()
            raise

    def _open_onnx(self) -> None:
        options = self._options
        source = options.source
        stored = as_onnx(options, options.keys.precision, symmetric=True)
        if (used := onnx_graphs.precision_of(stored.model)) != options.keys.precision:
            raise UsageError(f"{source.name} is stored in {used}, which TensorRT keeps. Set model.precision={used}.")
        self.parameters = stored.parameters
        self.input_shape = stored.input_shape
        self.fixed_batch = onnx_graphs.fixed_batch(source, stored.model)
        self._engine_for: Callable[..., Any] = partial(self._engines.from_onnx, stored)

    def _open_engine_file(self) -> None:
        source = self._options.source
        engine = self._engines.from_file()
        name = one_input(source, _tensors(engine, trt.TensorIOMode.INPUT))
        axes = [None if size < 0 else size for size in engine.get_tensor_shape(name)]
        stated = self._options.keys.input_shape
        if None in axes[1:] and not stated:  # take the shape that the engine was tuned for
            stated = tuple(engine.get_tensor_profile_shape(name, 0)[1])[1:]
        self.parameters = None
        self.input_shape = onnx_graphs.resolve_shape(source, axes, stated)
        self.fixed_batch = axes[0]
        self._engine_for = lambda _batch, takes_bytes: engine
        self.knows_precision = False
        keys = self._options.keys
        built = f"{source.name} computes as it was built to"
        if "precision" in keys.given:
            self.warnings += (f"{built}, so model.precision is only a label.",)
        if "tensor_cores" in keys.given:
            self.warnings += (f"{built}, so model.tensor_cores has no effect.",)

    def prepare(self, batch: int) -> None:
        """An engine that dlio builds makes the floats itself. One CPU thread could not keep up with a fast GPU."""
        batch = self.fixed_batch or batch
        if batch not in self._sizes:
            batches = self._new_batches(batch, takes_bytes=self._options.source.kind != "engine")
            for _ in range((self._options.keys.requests or 1) + _SPARE_INPUTS):
                batches.free_addresses.append(self._gpu.allocate(batches.host.nbytes))
            self._sizes[batch] = batches

    def _new_batches(self, batch: int, *, takes_bytes: bool) -> _Batches:
        source = self._options.source
        engine = self._engine_for(batch, takes_bytes=takes_bytes)
        name = one_input(source, _tensors(engine, trt.TensorIOMode.INPUT))
        stored_type = engine.get_tensor_dtype(name)
        dtype = {trt.float32: "float32", trt.float16: "float16"}.get(stored_type) or stored_type.name.lower()
        if not takes_bytes:
            onnx_graphs.checked_type(source, dtype)
        shape = (batch, *self.input_shape)
        if -1 in tuple(engine.get_tensor_shape(name)):
            least, _, most = map(list, engine.get_tensor_profile_shape(name, 0))
            if not all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True)):
                raise UsageError(
                    f"{source.name} takes batches from {least} to {most}, and not {list(shape)}. "
                    "Set reader.batch_size and model.input_shape within those."
                )
        host = self._gpu.pinned_array(shape, dtype) if self._options.pins else np.empty(shape, dtype)
        batches = _Batches(engine, name, host)
        for _ in range(self._options.keys.requests or 1):
            batches.idle.put(self._new_request(batches))
        return batches

    def _new_request(self, batches: _Batches) -> _Request:
        engine = batches.engine
        context = checked(engine.create_execution_context(), "make an execution context")
        checked(context.set_input_shape(batches.input_name, batches.host.shape), "take that size of batch")
        outputs = []
        names = _tensors(engine, trt.TensorIOMode.OUTPUT)
        for name in (batches.input_name, *names):
            is_plain = engine.get_tensor_format(name) == trt.TensorFormat.LINEAR
            on_gpu = engine.get_tensor_location(name) == trt.TensorLocation.DEVICE
            if not is_plain or not on_gpu or -1 in tuple(context.get_tensor_shape(name)):
                raise UsageError(
                    f"the tensor {name} of {self._options.source.name} is packed, on the host, or of a size that "
                    "depends on the data. dlio takes only plain tensors. Use framework=onnxruntime."
                )
        for name in names:
            shape = tuple(context.get_tensor_shape(name))
            dtype = engine.get_tensor_dtype(name)
            outputs.append(_Output(self._gpu.allocate(math.prod(shape) * dtype.itemsize), shape, dtype))
            checked(context.set_tensor_address(name, outputs[-1].address), f"place {name}")
        return _Request(context, self._gpu.new_stream(), outputs)

    def _upload(self, batches: _Batches) -> _Staged:
        """Copy the batch that has been put together to the GPU."""
        self._gpu.select()
        free = batches.free_addresses
        staged = _Staged(batches, free.pop() if free else self._gpu.allocate(batches.host.nbytes))
        self._gpu.upload(batches.host, staged.address, self._copy_stream)
        return staged

    def stage(self, data: Bytes) -> _Staged:
        size = padded_size(self._sizes, len(data))
        batches = self._sizes[size]
        host = batches.host
        with self._copying:
            host[...] = padded(data, size).reshape(host.shape)
            if host.dtype != np.uint8:
                host -= MIDDLE_BYTE
                host *= 1 / MIDDLE_BYTE
            return self._upload(batches)

    def _run(self, staged: _Staged) -> _Request:
        """Infer, and return the request that holds the outputs until it is next used."""
        batches = staged.batches
        request = batches.idle.get()
        try:
            self._gpu.select()
            checked(request.context.set_tensor_address(batches.input_name, staged.address), "place the input")
            checked(request.context.execute_async_v3(request.stream), "run the engine")
            self._gpu.wait(request.stream)
        finally:
            batches.idle.put(request)
        return request

    def infer(self, staged: _Staged) -> None:
        self._run(staged)

    def submit(self, staged: _Staged, done: Callable[[float], None]) -> None:
        assert self._threads
        self._threads.submit(staged, done)

    def drain(self) -> None:
        if self._threads:
            self._threads.drain()

    def outputs(self, inputs: Floats) -> list[Floats]:
        size = self.fixed_batch or len(inputs)
        if size not in self._float_sizes:
            self._float_sizes[size] = self._new_batches(size, takes_bytes=False)
        batches = self._float_sizes[size]
        batches.host[...] = inputs.reshape(batches.host.shape)
        request = self._run(self._upload(batches))
        outputs = []
        for output in request.outputs:
            values = np.empty(output.shape, trt.nptype(output.dtype))
            self._gpu.download(output.address, values, request.stream)
            outputs.append(values.astype(np.float32, copy=False))
        return outputs

    def close(self) -> None:
        if self._threads:
            self._threads.close()
            self._threads = None
        self._sizes.clear()
        self._float_sizes.clear()
        self._gpu.close()
