"""Inference in ONNX Runtime."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from dlio._native.columns import Bytes
from dlio.compute.executor import Floats, Runtime, as_inputs, padded
from dlio.compute.onnx_source import as_onnx, padded_size
from dlio.compute.options import ExecutorOptions
from dlio.compute.requests import RequestThreads
from dlio.errors import UsageError, gist
from dlio.extras import need
from dlio.models import onnx_graphs
from dlio.models.precisions import silenced

ort = need("onnxruntime", "framework=onnxruntime")
ort.disable_telemetry_events()  # the environment variable comes too late if the user's program imported it first

_SUFFIX = "ExecutionProvider"
_CPU = f"CPU{_SUFFIX}"
_CUDA = f"CUDA{_SUFFIX}"
_TENSORRT = f"Tensorrt{_SUFFIX}"
_ON_A_GPU = (_CUDA, _TENSORRT, f"MIGraphX{_SUFFIX}", f"ROCM{_SUFFIX}")
_FATAL = 4  # log only fatal errors, since the others are raised as exceptions anyway


def _short(provider: str) -> str:
    return provider.lower().removesuffix(_SUFFIX.lower())


def _provider(options: ExecutorOptions) -> str:
    on_cpu = options.device == "cpu"
    present = ort.get_available_providers()
    wanted = _short(options.keys.provider or (_CPU if on_cpu else _CUDA))
    provider: str | None = {_short(name): name for name in (*ort.get_all_providers(), *present)}.get(wanted)
    if provider is None or provider not in present:
        remedy = (
            "Install onnxruntime-gpu in its place" if provider in (_CUDA, _TENSORRT) else "Set model.provider to one"
        )
        names = ", ".join(map(_short, present))
        raise UsageError(f"ONNX Runtime {ort.__version__} has no provider {wanted} here, only {names}. {remedy}.")
    if on_cpu == (provider in _ON_A_GPU):
        raise UsageError(
            f"the provider {wanted} does not run on {options.device}. Set model.device={'cuda' if on_cpu else 'cpu'}."
        )
    return provider


def _check_keys(options: ExecutorOptions, provider: str) -> None:
    keys = options.keys
    name = _short(provider)
    if keys.precision == "int8" and provider == _CUDA:
        raise UsageError("the provider cuda would compute an int8 model in floats. Set model.provider=tensorrt.")
    if keys.precision == "bfloat16" and provider == _CPU:
        raise UsageError("ONNX Runtime has no bfloat16 on a CPU. Set model.precision=float32, or framework=openvino.")
    if provider in _ON_A_GPU and keys.streams:
        raise UsageError(
            f"the provider {name} takes operators in turn, so model.streams cannot apply. Use model.requests."
        )
    if provider in _ON_A_GPU and provider != _CUDA and not keys.tensor_cores:
        raise UsageError(f"the provider {name} has no switch for tensor cores. Leave model.tensor_cores unset.")


def _providers(options: ExecutorOptions, provider: str) -> list[tuple[str, dict[str, Any]]]:
    keys = options.keys
    device = {"device_id": int(options.device.partition(":")[2] or 0)}
    cuda = (_CUDA, device | {"use_tf32": int(keys.tensor_cores)})
    if provider == _TENSORRT:
        flags = {"float16": "trt_fp16_enable", "bfloat16": "trt_bf16_enable", "int8": "trt_int8_enable"}
        flag = flags.get(keys.precision)
        return [(provider, device | ({flag: True} if flag else {})), cuda]
    return [cuda if provider == _CUDA else (provider, device if provider in _ON_A_GPU else {})]


class OnnxRuntime(Runtime):
    """Runs inference in an ONNX Runtime session, on one execution provider."""

    def __init__(self, options: ExecutorOptions) -> None:
        self._options = options
        self.version = ort.__version__
        source = options.source
        self._provider = _provider(options)
        self.device_name = self._provider
        _check_keys(options, self._provider)
        stored = as_onnx(options, options.keys.precision, symmetric=self._provider == _TENSORRT)
        self.parameters = stored.parameters
        self.input_shape = stored.input_shape
        self.fixed_batch = onnx_graphs.fixed_batch(source, stored.model)
        self._type = onnx_graphs.input_type(source, stored.model)
        self._input = onnx_graphs.input_of(source, stored.model).name
        precision = onnx_graphs.precision_of(stored.model)
        self._session = self._open(source.target if stored.is_the_file else stored.model.SerializeToString(), precision)
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._gpu = int(options.device.partition(":")[2] or 0) if self._provider in (_CUDA, _TENSORRT) else None
        self._sizes = {self.fixed_batch} if self.fixed_batch else set()
        # The session's own `run_async` takes threads from the operators' pool, and fails if that has only one.
        self._requests = RequestThreads(options.keys.requests, self.infer) if options.keys.requests else None

    def _open(self, model: str | bytes, stored: str) -> Any:
        options = self._options
        session_options = ort.SessionOptions()
        session_options.log_severity_level = _FATAL
        session_options.intra_op_num_threads = options.threads or 0
        if options.keys.streams:
            session_options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
            session_options.inter_op_num_threads = options.keys.streams
        if stored == "float64" or (stored, self._provider) == ("bfloat16", _CPU):
            raise UsageError(
                f"{options.source.name} is stored in {stored}, which ONNX Runtime does not turn into "
                f"{options.keys.precision}. Set framework=openvino, which does."
            )
        if self._provider != _CPU:
            session_options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
            self._check_precision(stored)
            return self._open_on_provider(model, session_options)
        if stored == "float32":
            return ort.InferenceSession(model, session_options, [_CPU], enable_fallback=False)
        # If a CPU lacks the kernels, ONNX Runtime silently casts to float32. Save its optimised graph to find out.
        with tempfile.TemporaryDirectory(prefix="dlio-onnx-") as folder:
            path = os.path.join(folder, "optimised.onnx")
            session_options.optimized_model_filepath = path
            session_options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", "weights"
            )
            session = ort.InferenceSession(model, session_options, [_CPU], enable_fallback=False)
            used = onnx_graphs.read(options.source._replace(target=path), weights=False)
        self._check_precision("int8" if onnx_graphs.computes_in_integers(used) else onnx_graphs.weights_precision(used))
        return session

    def _check_precision(self, used: str) -> None:
        options = self._options
        if used != options.keys.precision:
            raise UsageError(
                f"ONNX Runtime's provider {_short(self._provider)} would compute {options.source.name} in {used}, and "
                f"not in {options.keys.precision}. Set model.precision={used}, or use another device."
            )

    def _open_on_provider(self, model: str | bytes, session_options: Any) -> Any:
        """Open a session, and check that the provider does all arithmetic. ONNX Runtime would fall back to the CPU."""
        options = self._options
        provider = self._provider
        name = _short(self._provider)
        if provider in (_CUDA, _TENSORRT):
            with silenced():
                ort.preload_dlls()  # loads the CUDA libraries that pip installed
        unusable = f"ONNX Runtime's provider {name} does not start on {options.device}"
        remedy = "Check the driver, its libraries and CUDA_VISIBLE_DEVICES"
        try:
            session = ort.InferenceSession(model, session_options, _providers(options, provider), enable_fallback=False)
        except RuntimeError as error:  # errors in the model have other classes
            raise UsageError(f"{unusable}: {gist(error)}. {remedy}.") from error
        if provider not in session.get_providers():
            raise UsageError(f"{unusable}. {remedy}.")
        parts = session.get_provider_graph_assignment_info()
        elsewhere = {node.op_type for part in parts if part.ep_name != provider for node in part.get_nodes()}
        heavy = {kind for kind in elsewhere if any(word in kind for word in onnx_graphs.HEAVY)}
        if heavy or all(part.ep_name != provider for part in parts):
            raise UsageError(
                f"ONNX Runtime's provider {name} would leave {', '.join(sorted(heavy or elsewhere))} "
                f"of {options.source.name} to another. Choose another model.provider or model.precision."
            )
        return session

    def prepare(self, batch: int) -> None:
        # Pad an epoch's short last batch to this size, or TensorRT would build another engine for it.
        if self._provider == _TENSORRT and not self.fixed_batch:
            self._sizes.add(batch)

    def stage(self, data: Bytes) -> dict[str, Any]:
        inputs = as_inputs(padded(data, padded_size(self._sizes, len(data))))
        inputs = inputs.reshape(-1, *self.input_shape).astype(self._type, copy=False)
        return {
            self._input: inputs if self._gpu is None else ort.OrtValue.ortvalue_from_numpy(inputs, "cuda", self._gpu)
        }

    def infer(self, staged: dict[str, Any]) -> None:
        if self._gpu is None:
            self._session.run(self._outputs, staged)
            return
        binding = self._session.io_binding()  # one for each run, since several requests may use the same batch at once
        binding.bind_ortvalue_input(self._input, staged[self._input])
        for name in self._outputs:
            binding.bind_output(name, "cuda", self._gpu)
        self._session.run_with_iobinding(binding)  # this waits for the device

    def submit(self, staged: dict[str, Any], done: Callable[[float], None]) -> None:
        assert self._requests
        self._requests.submit(staged, done)

    def drain(self) -> None:
        if self._requests:
            self._requests.drain()

    def outputs(self, inputs: Floats) -> list[Floats]:
        outputs = self._session.run(self._outputs, {self._input: inputs.astype(self._type, copy=False)})
        return [output.astype(np.float32, copy=False) for output in outputs if isinstance(output, np.ndarray)]

    def close(self) -> None:
        if self._requests:
            self._requests.close()
            self._requests = None
