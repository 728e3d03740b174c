"""Inference in OpenVINO."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from dlio._native.columns import Bytes
from dlio.compute.executor import Floats, Runtime, as_inputs, padded
from dlio.compute.onnx_source import as_onnx, check_quantised, padded_size
from dlio.compute.options import ExecutorOptions
from dlio.errors import UsageError
from dlio.extras import need
from dlio.meters.progress import log
from dlio.models import ir, onnx_graphs
from dlio.units import plural

ov = need("openvino", "framework=openvino")

_HINTS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_HEAVY = ("conv", "fullyconnected", "matmul", "gemm")


class _Compiled(NamedTuple):
    """The model compiled for one batch size."""

    request: Any
    queue: Any  # None unless requests are asynchronous


class _Staged(NamedTuple):
    """A batch, and the compiled model that takes its size."""

    compiled: _Compiled
    tensor: Any


def _device(core: Any, name: str) -> str:
    kind, _, number = name.upper().partition(":")
    if kind == "CPU":  # listing the devices would load every driver
        return kind
    present = core.available_devices
    index = int(number or 0)
    if f"{kind}.{index}" in present:
        return f"{kind}.{index}"
    if index == 0 and kind in present:  # a device that is alone of its kind has no number
        return kind
    raise UsageError(f"there is no {name}: OpenVINO sees only {', '.join(present)}. Check the device's driver.")


def _on_request_done(request: Any, job: tuple[Callable[[float], None], Any]) -> None:
    done, _ = job
    done(request.latency / 1000)


class OpenVino(Runtime):
    """Runs inference in OpenVINO. The model is compiled once for each batch size."""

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
        except ir.FixedBatchError:
            self.fixed_batch = ir.fixed_batch(options.source, self._model)
            assert self.fixed_batch
            self._compile(self.fixed_batch)

    def _configuration(self) -> dict[str, Any]:
        options = self._options
        keys = self._options.keys
        settings: dict[str, Any] = {"PERFORMANCE_HINT": "THROUGHPUT" if (keys.requests or 1) > 1 else "LATENCY"}
        # Without a hint, OpenVINO picks 16 bits wherever the hardware has them. An int8 model gets no hint on a GPU or
        # NPU, which needs 16 bits for the layers that are not quantised.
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
        # Otherwise OpenVINO quantises the activations next to compressed weights to int8.
        settings["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"
        if options.threads:
            settings["INFERENCE_NUM_THREADS"] = options.threads
        if options.cluster.size > 1:  # with pinning, every rank would choose the same first cores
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
            if output.get_element_type() == ov.Type.bf16:  # NumPy would read bfloat16 as float16
                steps.output(index).tensor().set_element_type(ov.Type.f32)
        return steps.build()

    def prepare(self, batch: int) -> None:
        if not self.fixed_batch and batch not in self._compiled:
            self._compile(batch)

    def _compile(self, batch: int) -> None:
        """Compile the model for a fixed batch size. Fixed shapes get the fastest kernels, and an NPU needs them."""
        model = ir.reshaped(self._options.source, self._model, batch, self.input_shape)
        compiled = self._core.compile_model(model, self._device, self._settings)
        queue = None
        self._check_precision(compiled)
        self._check_counts(compiled)
        if self._options.keys.requests:
            queue = ov.AsyncInferQueue(compiled, self._options.keys.requests)
            queue.set_callback(_on_request_done)
        self._compiled[batch] = _Compiled(compiled.create_infer_request(), queue)

    def _check_precision(self, compiled: Any) -> None:
        """Refuse a model that was compiled to another precision. OpenVINO takes a precision only as a hint."""
        options = self._options
        used = ir.type_name(compiled.get_property("INFERENCE_PRECISION_HINT"))
        if options.keys.precision == "int8":
            if self._device.startswith("NPU"):  # the NPU's compiler does not show its layers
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
        size = padded_size(self._compiled, len(data))
        self.prepare(size)
        return self._staged(as_inputs(padded(data, size)).reshape(size, *self.input_shape))

    def infer(self, staged: _Staged) -> None:
        request = staged.compiled.request
        if staged is not self._last:
            request.set_input_tensor(staged.tensor)
            self._last = staged
        request.infer(share_outputs=True)

    def submit(self, staged: _Staged, done: Callable[[float], None]) -> None:
        # The tensor is passed as user data too, which keeps its memory alive until the request ends.
        staged.compiled.queue.start_async(staged.tensor, (done, staged.tensor))

    def drain(self) -> None:
        for compiled in self._compiled.values():
            if compiled.queue is not None:
                compiled.queue.wait_all()

    def outputs(self, inputs: Floats) -> list[Floats]:
        self.prepare(len(inputs))
        self.infer(staged := self._staged(inputs))
        return [np.array(tensor.data, np.float32) for tensor in staged.compiled.request.output_tensors]

    def close(self) -> None:
        with suppress(RuntimeError):  # a failed request has been reported already, or is not why the run ends
            self.drain()
        self._compiled.clear()
        self._last = None
