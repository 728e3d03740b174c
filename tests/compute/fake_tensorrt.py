"""Stand-ins for TensorRT and the CUDA runtime: the GPU's memory is the host's, and ONNX Runtime computes.

They have only the calls that dlio makes, with the real ones' signatures and ways of failing. Work on a stream happens
when the stream is waited for, so a result that is read too early is wrong.
"""

import ctypes
import enum
import threading
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from dlio.extras import need


class cudaError_t(enum.IntEnum):
    cudaSuccess = 0
    cudaErrorMemoryAllocation = 2
    cudaErrorInsufficientDriver = 35


_OK = cudaError_t.cudaSuccess


class Cuda:
    """`cuda.bindings.runtime`."""

    cudaError_t = cudaError_t
    cudaStreamNonBlocking = 1
    cudaMemcpyKind = enum.Enum("cudaMemcpyKind", "cudaMemcpyHostToDevice cudaMemcpyDeviceToHost")

    def __init__(self):
        self.gpus = 2
        self.free_bytes = 2**30
        self.on_device = {}
        self.pinned = {}
        self.streams = {}
        self.allocations = 0
        self.copied_from_pinned = set()
        self.devices = defaultdict(int)  # by thread

    def cudaGetDeviceCount(self):
        return (_OK, self.gpus) if self.gpus else (cudaError_t.cudaErrorInsufficientDriver, None)

    def cudaSetDevice(self, device):
        self.devices[threading.current_thread()] = device
        return (_OK,)

    def cudaGetDeviceProperties(self, device):
        return _OK, SimpleNamespace(name=b"Fake %d" % device, major=9, minor=0)

    def _allocate(self, kind, size):
        if size > self.free_bytes:
            return cudaError_t.cudaErrorMemoryAllocation, None
        memory = np.full(size, 255, np.uint8)
        kind[memory.ctypes.data] = memory
        self.allocations += 1
        return _OK, memory.ctypes.data

    def cudaMalloc(self, size):
        return self._allocate(self.on_device, size)

    def cudaMallocHost(self, size):
        return self._allocate(self.pinned, size)

    def cudaFree(self, address):
        del self.on_device[address]

    def cudaFreeHost(self, address):
        del self.pinned[address]

    def cudaStreamCreateWithFlags(self, flags):
        stream = max(self.streams, default=0) + 1
        self.streams[stream] = []
        return _OK, stream

    def cudaStreamDestroy(self, stream):
        assert not self.streams.pop(stream)

    def cudaMemcpyAsync(self, destination, source, count, kind, stream):
        is_upload = kind is self.cudaMemcpyKind.cudaMemcpyHostToDevice
        assert len(self.on_device[destination if is_upload else source]) == count
        if is_upload:
            self.copied_from_pinned.add(source in self.pinned)
        self.streams[stream].append(lambda: ctypes.memmove(destination, source, count))
        return (_OK,)

    def cudaStreamSynchronize(self, stream):
        while self.streams[stream]:
            self.streams[stream].pop(0)()
        return (_OK,)


class _Type(enum.Enum):
    FLOAT = 4
    HALF = 2
    UINT8 = 1

    @property
    def itemsize(self):
        return self.value


class ILogger:
    Severity = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)

    def __init__(self):
        pass


def _axes(value):
    return tuple(axis.dim_value or -1 for axis in value.type.tensor_type.shape.dim)


def plan(model, least, most):
    """Return an engine's file: the least and the most samples of its profile, and an ONNX model."""
    return b"plan%4d%4d" % (least, most) + model.SerializeToString()


class _Context:
    def __init__(self, trt, engine):
        self._trt = trt
        self._engine = engine
        self._addresses = {}
        self._busy = False

    def set_input_shape(self, name, shape):
        self._shape = shape
        return self._engine.least <= shape[0] <= self._engine.most

    def get_tensor_shape(self, name):
        is_input = name == self._engine.get_tensor_name(0)
        return self._shape if is_input else (self._shape[0], *self._engine.get_tensor_shape(name)[1:])

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        assert not self._busy
        self._busy = True
        cuda = self._trt.cuda
        self._trt.launches.append((stream_handle, cuda.devices[threading.current_thread()]))
        cuda.streams[stream_handle].append(self._compute)
        return True

    def _compute(self):
        engine = self._engine
        inputs, *outputs = (self._trt.cuda.on_device[self._addresses[name]] for name in engine.tensors)
        inputs = inputs.view("u1" if engine.takes_bytes else "f4").reshape(self._shape)
        self._trt.on_input(inputs)
        results = engine.session.run(None, {engine.get_tensor_name(0): inputs})
        for output, result in zip(outputs, results, strict=True):
            output.view("f4")[:] = result.ravel()
        self._busy = False


class _Engine:
    def __init__(self, trt, data):
        self._trt = trt
        self.least = int(data[4:8])
        self.most = int(data[8:12])
        self.session = need("onnxruntime", "this test").InferenceSession(data[12:])
        graph = onnx.load_from_string(data[12:]).graph
        self.tensors = {value.name: _axes(value) for value in (*graph.input, *graph.output)}
        self.takes_bytes = graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
        self.num_io_tensors = len(self.tensors)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        return self._trt.TensorIOMode.INPUT if name == self.get_tensor_name(0) else self._trt.TensorIOMode.OUTPUT

    def get_tensor_shape(self, name):
        return self.tensors[name]

    def get_tensor_dtype(self, name):
        return _Type.UINT8 if self.takes_bytes and name == self.get_tensor_name(0) else _Type.FLOAT

    def get_tensor_format(self, name):
        return self._trt.TensorFormat.LINEAR

    def get_tensor_location(self, name):
        return self._trt.TensorLocation.DEVICE

    def get_tensor_profile_shape(self, name, profile_index):
        return [(batch, *self.tensors[name][1:]) for batch in (self.least, self.most, self.most)]

    def create_execution_context(self):
        return _Context(self._trt, self)


class TensorRt:
    """`tensorrt`. It notes the models that were built, and each launch's stream and GPU."""

    __version__ = "10.0.0"
    ILogger = ILogger
    float32 = _Type.FLOAT
    float16 = _Type.HALF
    TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
    TensorFormat = enum.Enum("TensorFormat", "LINEAR")
    TensorLocation = enum.Enum("TensorLocation", "DEVICE")
    BuilderFlag = enum.Enum("BuilderFlag", "TF32")
    NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")

    def __init__(self, cuda):
        self.cuda = cuda
        self.built = []
        self.launches = []
        self.on_input = lambda inputs: None

    def nptype(self, trt_type):
        return {_Type.FLOAT: np.float32, _Type.HALF: np.float16}[trt_type]

    def init_libnvinfer_plugins(self, logger, namespace):
        return True

    def Runtime(self, logger):
        def deserialize_cuda_engine(serialized_engine):
            if serialized_engine.startswith(b"plan"):
                return _Engine(self, serialized_engine)
            return logger.log(ILogger.Severity.ERROR, "Magic tag does not match")

        return SimpleNamespace(deserialize_cuda_engine=deserialize_cuda_engine)

    def OnnxParser(self, network, logger):
        def parse(model, path=None):
            network.model = onnx.load_from_string(model)
            if path:
                onnx.load_external_data_for_model(network.model, str(Path(path).parent))
            (value,) = network.model.graph.input
            network.get_input = lambda index: SimpleNamespace(name=value.name, shape=_axes(value))
            return True

        return SimpleNamespace(parse=parse)

    def Builder(self, logger):
        profile = []
        cleared = []

        def build_serialized_network(network, config):
            least, _, most = profile or [network.get_input(0).shape] * 3
            self.built.append(SimpleNamespace(model=network.model, shape=most, cleared=cleared, flags=network.flags))
            return memoryview(plan(network.model, least[0], most[0]))

        return SimpleNamespace(
            create_network=lambda flags: SimpleNamespace(flags=flags),
            create_builder_config=lambda: SimpleNamespace(clear_flag=cleared.append, add_optimization_profile=id),
            create_optimization_profile=lambda: SimpleNamespace(set_shape=lambda _, *shapes: profile.extend(shapes)),
            build_serialized_network=build_serialized_network,
        )
