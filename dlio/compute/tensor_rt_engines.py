"""Builds TensorRT's engines from ONNX, keeps them in the user's cache, and loads them."""

import hashlib
import os
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from dlio.atomic import write_atomically
from dlio.compute.cuda_runtime import Gpu
from dlio.compute.executor import MIDDLE_BYTE
from dlio.compute.onnx_source import OnnxModelFile
from dlio.compute.options import ExecutorOptions
from dlio.errors import DlioError, UsageError, gist
from dlio.extras import need
from dlio.meters.progress import log
from dlio.models import onnx_graphs
from dlio.resources import cache_folder, prune_cache

trt = need("tensorrt", "framework=tensorrt")

_VERSION = 1  # of how an engine is built
_MOST_ENGINES = 1000
_MOST_BYTES = 8 << 30


class _Logger(trt.ILogger):  # type: ignore[misc,name-defined]
    """TensorRT's calls return None or False when they fail, and give the cause only to their logger."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.errors = deque[str](maxlen=4)

    def log(self, severity: Any, message: str) -> None:
        if severity <= trt.ILogger.Severity.ERROR:
            self.errors.append(message)
        if severity <= trt.ILogger.Severity.WARNING:
            log.debug("TensorRT: %s", message)


_LOGGER = _Logger()  # TensorRT keeps the first one that it is given, for the whole process


def logged_cause() -> str:
    """Return the errors that TensorRT has logged since the last call."""
    errors = [_LOGGER.errors.popleft() for _ in range(len(_LOGGER.errors))]
    return gist(Exception(" ".join(errors) or "it logged no cause"))


def checked(outcome: Any, doing: str) -> Any:
    """Return what a call of TensorRT's gave, unless that means that it failed."""
    if outcome is None or outcome is False:
        raise RuntimeError(f"TensorRT cannot {doing}: {logged_cause()}")
    return outcome


def _external_files(path: str, model: Any) -> list[Path]:
    tensors = (tensor for graph in onnx_graphs.graphs(model.graph) for tensor in graph.initializer)
    names = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [Path(path).parent / name for name in sorted(names)]


class Engines:
    """Makes the engines of one model on one GPU. It must outlive them, since it holds their runtime."""

    def __init__(self, options: ExecutorOptions, gpu: Gpu) -> None:
        if int(trt.__version__.partition(".")[0]) < 10:
            raise UsageError(f"TensorRT is {trt.__version__}, and dlio needs 10 or later.")
        self._options = options
        self._gpu = gpu
        trt.init_libnvinfer_plugins(_LOGGER, "")
        self._runtime = trt.Runtime(_LOGGER)

    def from_file(self) -> Any:
        source = self._options.source
        engine = self._runtime.deserialize_cuda_engine(Path(source.target).read_bytes())
        if engine is None:
            raise DlioError(
                f"TensorRT {trt.__version__} cannot load {source.name}: {logged_cause()}. An engine runs only with "
                "the version and on the kind of GPU that built it. Name its ONNX file, and dlio builds one."
            )
        return engine

    def from_onnx(self, stored: OnnxModelFile, batch: int, *, takes_bytes: bool) -> Any:
        """Return the engine for batches of exactly that size, from the cache if that has a whole one."""
        source = self._options.source
        model = onnx_graphs.with_byte_input(source, stored.model, MIDDLE_BYTE) if takes_bytes else stored.model
        data = model.SerializeToString()
        shape = (batch, *stored.input_shape)
        path = cache_folder() / f"{self._digest(stored, data, shape)[:32]}.engine"
        with suppress(OSError):
            if (engine := self._runtime.deserialize_cuda_engine(path.read_bytes())) is not None:
                with suppress(OSError):
                    os.utime(path)
                return engine
            log.info("The cached engine %s does not load: %s.", path, logged_cause())
        log.info("TensorRT builds an engine for batches of %d, which may take minutes.", batch)
        plan = self._build(data, source.target if stored.is_the_file else None, shape)
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(path, plan)
        except (OSError, DlioError) as error:
            log.warning("The engine is not kept, so the next run builds it again: %s.", gist(error))
        prune_cache("*.engine", _MOST_ENGINES, _MOST_BYTES)
        return checked(self._runtime.deserialize_cuda_engine(plan), "load the engine that it built")

    def _digest(self, stored: OnnxModelFile, data: bytes, shape: tuple[int, ...]) -> str:
        """Return a hash of all that an engine depends on."""
        options = self._options
        settings = (_VERSION, trt.__version__, self._gpu.name, self._gpu.capability, shape, options.keys.tensor_cores)
        digest = hashlib.sha256(repr(settings).encode())
        digest.update(data)
        for path in _external_files(options.source.target, stored.model) if stored.is_the_file else ():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _build(self, data: bytes, path: str | None, shape: tuple[int, ...]) -> bytes:
        """The network is strongly typed: each layer computes in the type that the ONNX model gives it."""
        builder = trt.Builder(_LOGGER)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, _LOGGER)
        if not parser.parse(data, path):  # it looks for external weights beside the path
            cause = parser.get_error(0).desc() if parser.num_errors else logged_cause()
            raise UsageError(f"TensorRT cannot read {self._options.source.name}: {gist(Exception(cause))}.")
        config = builder.create_builder_config()
        if not self._options.keys.tensor_cores:
            config.clear_flag(trt.BuilderFlag.TF32)
        model_input = network.get_input(0)
        if -1 in tuple(model_input.shape):
            profile = builder.create_optimization_profile()
            profile.set_shape(model_input.name, shape, shape, shape)
            config.add_optimization_profile(profile)
        return bytes(checked(builder.build_serialized_network(network, config), "build an engine"))
