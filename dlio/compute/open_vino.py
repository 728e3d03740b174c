"""Inference in OpenVINO."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from dlio._native.columns import Bytes
from dlio.compute.executor import ExecutorOptions, Floats, Runtime, as_inputs, padded
from dlio.compute.onnx_source import as_onnx, check_quantised, fitting
from dlio.errors import UsageError
from dlio.extras import need
from dlio.meters.progress import log
from dlio.models import ir, onnx_graphs
from dlio.units import plural

ov = need("openvino", "framework=openvino")

_HINTS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_HEAVY = ("conv", "fullyconnected", "matmul", "gemm")


class _Compiled(NamedTuple):
    """For one size of batch."""

    request: Any
    queue: Any  # None unless requests are asynchronous


class _Staged(NamedTuple):
    compiled: _Compiled
    tensor: Any


def _device(core: Any, name: str) -> str:
    kind, _, number = name.upper().partition(":")
    if kind == "CPU":  # to list the devices would load every driver
        return kind
    present = core.available_devices
    for device in (f"{kind}.{int(number or 0)}", *[kind] * (not int(number or 0))):
        if device in present:
            return device
    raise UsageError(f"there is no {name}: OpenVINO sees only {', '.join(present)}. Check the device's driver.")


def _ended(request: Any, job: tuple[Callable[[float], None], Any]) -> None:
    job[0](request.latency / 1000)


class OpenVino(Runtime):
    def __init__(self, options: ExecutorOptions) -> None:
        self._options = options
        self._core = ir.shared_core()
        self.version = ov.__version__.partition("-")[0]
        self._device = _device(self._core, options.device)
        self.device_name = self._core.get_property(self._device, "FULL_DEVICE_NAME").strip()
        self._settings = self._configuration()
        self._model = self._load()
        self._compiled: dict[int, _Compiled] = {}
        self._last: _Staged | None = None
        try:
            self.prepare(options.batch_size)
        except ir.TiedBatchError:
            self.fixed_batch = ir.fixed_batch(options.source, self._model)
            assert self.fixed_batch
            self._compile(self.fixed_batch)

    def _configuration(self) -> dict[str, Any]:
        options = self._options
        keys = self._options.keys
        settings: dict[str, Any] = {"PERFORMANCE_HINT": "THROUGHPUT" if (keys.requests or 1) > 1 else "LATENCY"}
        # Unless told, OpenVINO picks 16 bits wherever the hardware has them. Off a CPU, int8 needs that for the rest.
        if hint := _HINTS.get(keys.precision, "f32" if self._device == "CPU" else None):
            settings["INFERENCE_PRECISION_HINT"] = hint
        if keys.requests:
            settings["PERFORMANCE_HINT_NUM_REQUESTS"] = str(keys.requests)
        if keys.streams:
            settings["NUM_STREAMS"] = str(keys.streams)
            if keys.streams > (keys.requests or 1) and options.cluster.rank == 0:
                log.warning("Some of the %d model.streams stay idle: each needs one of model.requests.", keys.streams)
        if self._device != "CPU":
            if keys.threads:
                raise UsageError(f"OpenVINO has no threads to set on {options.device}. Leave model.threads unset.")
            return settings
        settings["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"  # or activations beside compressed weights become int8
        if options.threads:
            settings["INFERENCE_NUM_THREADS"] = options.threads
        if options.cluster.size > 1:  # every rank would pin its threads to the same first cores
            settings["ENABLE_CPU_PINNING"] = False
        return settings

    def _load(self) -> Any:
        options = self._options
        source = self._options.source
        int8 = self._options.keys.precision == "int8"
        if source.kind == "ir":
            model = ir.read(source)
            self.parameters = ir.parameters_of(model)
            stored = ir.precision_of(model)
            self.input_shape = ir.input_shape(source, model, options.keys.input_shape)
            check_quantised(options, stored)
            if int8 and stored != "int8":
                raise UsageError(
                    f"{source.name} is not quantised. Run `dlio convert --precision int8` on its original."
                )
        else:
            found = as_onnx(options, "int8" if int8 else None)
            self.parameters = found.parameters
            self.input_shape = found.input_shape
            model = ir.read(source, None if found.is_the_file else found.model)
        self._type = onnx_graphs.checked_type(source, ir.type_name(model.input().get_element_type()))
        steps = ov.preprocess.PrePostProcessor(model)
        for index, output in enumerate(model.outputs):
            if output.get_element_type() == ov.Type.bf16:  # which NumPy would take for float16
                steps.output(index).tensor().set_element_type(ov.Type.f32)
        return steps.build()

    def prepare(self, batch: int) -> None:
        if not self.fixed_batch and batch not in self._compiled:
            self._compile(batch)

    def _compile(self, batch: int) -> None:
        """Fixed shapes get the fastest kernels, and an NPU takes no others."""
        model = ir.reshaped(self._options.source, self._model, batch, self.input_shape)
        compiled = self._core.compile_model(model, self._device, self._settings)
        queue = None
        self._check_precision(compiled)
        self._check_counts(compiled)
        if self._options.keys.requests:
            queue = ov.AsyncInferQueue(compiled, self._options.keys.requests)
            queue.set_callback(_ended)
        self._compiled[batch] = _Compiled(compiled.create_infer_request(), queue)

    def _check_precision(self, compiled: Any) -> None:
        """A precision is only a hint to OpenVINO."""
        options = self._options
        used = ir.type_name(compiled.get_property("INFERENCE_PRECISION_HINT"))
        if options.keys.precision == "int8":
            if self._device.startswith("NPU"):  # whose compiler shows no layers
                return
            layers = (node.get_rt_info() for node in compiled.get_runtime_model().get_ops())
            heavy = (
                layer for layer in layers if any(word in layer["layerType"].astype(str).lower() for word in _HEAVY)
            )
            if any(layer["runtimePrecision"].astype(str).lower() in ("i8", "u8") for layer in heavy):
                return
        if used != options.keys.precision:
            raise UsageError(
                f"OpenVINO would compute {options.source.name} in {used} on {self.device_name}, and not in "
                f"{options.keys.precision}. Set model.precision={used}, or use another device."
            )

    def _check_counts(self, compiled: Any) -> None:
        keys = self._options.keys
        for noun, wanted, name in (
            ("thread", keys.threads, "INFERENCE_NUM_THREADS"),
            ("stream", keys.streams, "NUM_STREAMS"),
        ):
            if wanted and (used := int(compiled.get_property(name))) != wanted:
                raise UsageError(
                    f"model.{noun}s is {wanted}, and OpenVINO would use {plural(used, noun)} on {self.device_name}. "
                    "Set that many: a thread needs a core, and the streams share the threads evenly."
                )

    def _staged(self, inputs: Floats) -> _Staged:
        inputs = np.require(inputs, self._type, ("C", "W"))
        return _Staged(self._compiled[len(inputs)], ov.Tensor(inputs, shared_memory=True))

    def stage(self, data: Bytes) -> _Staged:
        size = fitting(self._compiled, len(data))
        self.prepare(size)
        return self._staged(as_inputs(padded(data, size)).reshape(size, *self.input_shape))

    def infer(self, staged: _Staged) -> None:
        request = staged.compiled.request
        if staged is not self._last:
            request.set_input_tensor(staged.tensor)
            self._last = staged
        request.infer(share_outputs=True)

    def submit(self, staged: _Staged, done: Callable[[float], None]) -> None:
        staged.compiled.queue.start_async(staged.tensor, (done, staged.tensor))  # which keeps the memory alive

    def drain(self) -> None:
        for compiled in self._compiled.values():
            if compiled.queue is not None:
                compiled.queue.wait_all()

    def outputs(self, inputs: Floats) -> list[Floats]:
        self.prepare(len(inputs))
        self.infer(staged := self._staged(inputs))
        return [np.array(tensor.data, np.float32) for tensor in staged.compiled.request.output_tensors]

    def close(self) -> None:
        with suppress(RuntimeError):  # a failure was raised already, or is not why the run ends
            self.drain()
        self._compiled.clear()
        self._last = None
