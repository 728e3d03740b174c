"""Training and inference in PyTorch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dlio.compute.executor import (
    BFLOAT16_FROM,
    MIDDLE_BYTE,
    Floats,
    Mark,
    Trainer,
    as_inputs,
    main_output,
    padded,
    probe_batch,
)
from dlio.compute.objective import LEAST_PROBABILITY, SGD_MOMENTUM, Objective
from dlio.compute.torch_group import default_group
from dlio.errors import UsageError
from dlio.extras import need
from dlio.models.loading import for_torch
from dlio.units import plural

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from dlio._native.columns import Bytes
    from dlio.compute.options import ExecutorOptions

torch = need("torch", "framework=pytorch")


class _Staged(NamedTuple):
    """A batch on the device. `targets` is None in inference."""

    inputs: Any
    targets: Any


def cuda_device(name: str) -> Any:
    """Return the GPU of that name, or say why there is none."""
    device = torch.device(name)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) < count:
        return torch.device("cuda", device.index or 0)
    if not torch.backends.cuda.is_built():
        raise UsageError(
            f"there is no {name}: PyTorch {torch.__version__} is built for the CPU alone. Install a CUDA build."
        )
    raise UsageError(
        f"there is no {name}: PyTorch sees {plural(count, 'GPU')}. "
        "Check the driver and CUDA_VISIBLE_DEVICES, and start no more ranks on a host than it has GPUs."
    )


def _tensors(output: Any) -> list[Any]:
    if isinstance(output, torch.Tensor):
        return [output]
    if hasattr(output, "__dataclass_fields__"):
        output = [getattr(output, name) for name in output.__dataclass_fields__]
    parts = output.values() if hasattr(output, "values") else output if isinstance(output, (list, tuple)) else ()
    return [tensor for part in parts for tensor in _tensors(part)]


def _main_output(output: Any) -> Any:
    return main_output([tensor for tensor in _tensors(output) if tensor.is_floating_point()])


class PyTorch(Trainer):
    """Trains or infers with a PyTorch module."""

    has_profiler = True

    def __init__(self, options: ExecutorOptions) -> None:
        self._options = options
        self._undo = ExitStack()
        self.version = str(torch.__version__)
        try:
            self._select_device()
            self._load()
            if options.trains:
                self._prepare_training()
        except BaseException:
            self.close()
            raise

    def _set(self, owner: Any, name: str, value: Any) -> None:
        """Change a global setting until `close`. dlio may be running inside a user's program."""
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def _select_device(self) -> None:
        options = self._options
        self._copy_stream = None
        self._device = torch.device("cpu") if options.device == "cpu" else cuda_device(options.device)
        if options.threads:
            self._undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(options.threads)
        if self._device.type == "cuda":
            self._undo.enter_context(torch.cuda.device(self._device))
            if options.keys.precision == "bfloat16" and torch.cuda.get_device_capability() < BFLOAT16_FROM:
                raise UsageError(f"{torch.cuda.get_device_name()} has no bfloat16. Set model.precision=float16.")
            self._set(torch.backends.cuda.matmul, "allow_tf32", options.keys.tensor_cores)
            self._set(torch.backends.cudnn, "allow_tf32", options.keys.tensor_cores)
            self._set(torch.backends.cudnn, "benchmark", True)
            self.device_name = torch.cuda.get_device_name()
            self._copy_stream = torch.cuda.Stream()

    def _load(self) -> None:
        options = self._options
        self._precision = getattr(torch, self._options.keys.precision)
        loaded = for_torch(options.source, options.seed, options.keys.input_shape, self._device)
        self._graph = loaded.graph
        self.fixed_batch = loaded.fixed_batch
        self.input_shape = loaded.input_shape
        # Training keeps float32 weights and casts as it goes. Inference casts the weights once.
        self._input_type = torch.float32 if options.trains else self._precision
        self._network = loaded.network.to(self._device)
        if options.source.kind != "exported":
            self._network.to(self._input_type).eval()
        else:
            loaded.check_stored(options.source, options.keys.precision)
        self._weights = [value for value in self._network.parameters() if value.requires_grad]
        self.parameters = sum(value.numel() for value in self._weights)
        self._in_training = False
        self._autocast = ExitStack()  # which does nothing
        self._inferring = torch.inference_mode()
        self._objective: Objective | None = None

    def _prepare_training(self) -> None:
        keys = self._options.keys
        device = self._device
        weights = self._weights
        if not weights:
            raise UsageError(f"{self._options.source.name} has no weights to train. Set train.phase=inference.")
        self._seed_dropout()
        self._objective = (
            Objective.of(self._graph, self._graph.output_shape, classes_last=False)
            if self._graph
            else self._infer_objective()
        )
        if keys.optimizer == "adam":
            self._optimizer = torch.optim.Adam(weights, keys.learning_rate)
        else:
            self._optimizer = torch.optim.SGD(weights, keys.learning_rate, momentum=SGD_MOMENTUM)
        scales = keys.precision == "float16"
        if torch.__version__ >= "2.3":
            self._scaler = torch.amp.GradScaler(device.type, enabled=scales)
        elif scales and device.type == "cpu":
            raise UsageError(f"PyTorch {self.version} cannot train in float16 on a CPU. Set model.precision=bfloat16.")
        else:
            self._scaler = torch.cuda.amp.GradScaler(enabled=scales)
        if keys.precision != "float32":
            self._autocast = torch.autocast(device.type, dtype=self._precision)
        self._replica = self._network if self._options.cluster.size == 1 else self._distributed()

    def _seed_dropout(self) -> None:
        """Seed dropout differently on each rank. The generators are restored at `close`."""
        gpus = [self._device.index] if self._copy_stream else []
        self._undo.enter_context(torch.random.fork_rng(devices=gpus))
        seed = int(np.random.default_rng((self._options.seed, self._options.cluster.rank)).integers(2**63))
        (torch.cuda.default_generators[gpus[0]] if gpus else torch.default_generator).manual_seed(seed)

    def _probe(self) -> Any:
        return torch.from_numpy(probe_batch(self._options, self.input_shape, self.fixed_batch)).to(self._device)

    def _infer_objective(self) -> Objective:
        with torch.no_grad():
            output = _main_output(self._network(self._probe()))
        output = None if output is None else output.float().cpu().numpy()
        return Objective.from_output(self._options.source.name, output, self._options.batch_size, classes_last=False)

    def _distributed(self) -> Any:
        cluster = self._options.cluster
        self._undo.enter_context(default_group(cluster, "nccl" if self._copy_stream else "gloo"))
        cluster.sync()
        ddp_options = {
            "gradient_as_bucket_view": True,
            "find_unused_parameters": not self._graph and self._has_unused_weights(),
        }
        return torch.nn.parallel.DistributedDataParallel(self._network, **ddp_options)

    def _has_unused_weights(self) -> bool:
        """Return whether some weights get no gradient, as those of an auxiliary head in a user's network."""
        self._set_mode(training=True)
        output = _main_output(self._network(self._probe()))
        return any(gradient is None for gradient in torch.autograd.grad(output.sum(), self._weights, allow_unused=True))

    def host_buffer(self, samples: int, sample_bytes: int) -> Bytes:
        if not (self._copy_stream and self._options.pins):
            return super().host_buffer(samples, sample_bytes)
        with torch.cuda.device(self._device):
            buffer: Bytes = torch.empty((samples, sample_bytes), dtype=torch.uint8, pin_memory=True).numpy()
        return buffer

    def stage(self, data: Bytes) -> _Staged:
        data = padded(data, self.fixed_batch)
        shape = (-1, *self.input_shape)
        targets = torch.from_numpy(self._objective.targets(data)) if self._objective else None
        # Convert with NumPy, because PyTorch would start a second pool of threads beside the step's.
        if not self._copy_stream:
            return _Staged(torch.from_numpy(as_inputs(data)).view(shape).to(self._input_type), targets)
        with torch.cuda.stream(self._copy_stream):
            inputs = torch.from_numpy(data).to(self._device, non_blocking=True).to(self._input_type)
            inputs = inputs.sub_(MIDDLE_BYTE).div_(MIDDLE_BYTE).view(shape)
            staged = _Staged(inputs, None if targets is None else targets.to(self._device))
        self._copy_stream.synchronize()  # wait on the staging thread, so that the step need not
        for tensor in _tensors(staged):
            tensor.record_stream(torch.cuda.default_stream(self._device))
        return staged

    def _set_mode(self, *, training: bool) -> None:
        if training != self._in_training:
            self._network.train(training)
            self._in_training = training

    def infer(self, staged: _Staged) -> None:
        # Keep this short: a step leaves the caches cold, so each Python call adds 0.3% to a step of a millisecond.
        if self._options.trains:  # this is an evaluation during training
            self._set_mode(training=False)
            with self._inferring, self._autocast:
                self._network(staged.inputs)
        else:
            with self._inferring:
                self._network(staged.inputs)
        if self._copy_stream:
            torch.cuda.current_stream().synchronize()

    def _loss(self, output: Any, targets: Any) -> Any:
        assert self._objective
        functional = torch.nn.functional
        output = _main_output(output).float()
        if len(targets) == 1 and output.shape[:1] != (1,):  # the network squeezed the batch axis away
            output = output[None]
        if self._objective.probabilities:
            return functional.nll_loss((output + LEAST_PROBABILITY).log(), targets)
        if self._objective.loss == "classes":
            return functional.cross_entropy(output, targets)
        if self._objective.loss == "regression":
            return functional.mse_loss(output, targets)
        count = len(output)
        frames = output.shape[1]
        labels = targets.shape[1]
        return functional.ctc_loss(output.log_softmax(2).transpose(0, 1), targets, [frames] * count, [labels] * count)

    def train(self, staged: _Staged, weight: float = 1) -> float:
        self._set_mode(training=True)
        self._optimizer.zero_grad()
        with self._autocast:
            output = self._replica(staged.inputs)
        loss = self._loss(output, staged.targets)
        self._scaler.scale(loss if weight == 1 else loss * weight).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return float(loss.item())  # item() is queued behind the update, so it waits for the device

    def rehearse(self, staged: _Staged) -> None:
        self._set_mode(training=True)
        with self._autocast:
            output = self._network(staged.inputs)
        loss = self._loss(output, staged.targets)
        torch.autograd.grad(loss, self._weights, allow_unused=True)
        if self._copy_stream:
            torch.cuda.current_stream().synchronize()

    def outputs(self, inputs: Floats) -> list[Floats]:
        self._set_mode(training=False)
        with torch.no_grad():
            output = self._network(torch.tensor(inputs).to(self._device, self._input_type))
        return [tensor.float().cpu().numpy() for tensor in _tensors(output)]

    def weights(self) -> Iterator[NDArray[Any]]:
        return (value.detach().cpu().numpy() for value in self._weights)

    @contextmanager
    def profiled(self, folder: str) -> Iterator[Mark]:
        profiler = need("torch.profiler", "framework=pytorch")
        activities = [profiler.ProfilerActivity.CPU] + [profiler.ProfilerActivity.CUDA] * bool(self._copy_stream)
        save = profiler.tensorboard_trace_handler(folder, f"rank{self._options.cluster.rank}")
        keeps_events = {"acc_events": True} if torch.__version__ >= "2.5" else {}  # without it, these versions warn
        with profiler.profile(activities=activities, on_trace_ready=save, record_shapes=True, **keeps_events):
            yield lambda number: profiler.record_function(f"ProfilerStep#{number}")

    def close(self) -> None:
        self._replica = None
        self._undo.close()
