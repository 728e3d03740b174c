"""What Caffe, Caffe2 and MXNet share. They train built-in networks, and their ranks reduce gradients through MPI."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dlio.compute.executor import Floats, Trainer, as_inputs
from dlio.compute.objective import Objective
from dlio.errors import UsageError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from dlio._native.columns import Bytes
    from dlio.compute.options import ExecutorOptions


class HostBatch(NamedTuple):
    """A batch in the host's memory. `targets` is None in inference."""

    inputs: Floats
    targets: NDArray[Any] | None


class GraphTrainer(Trainer):
    """Trains a built-in network, or infers with one or with the framework's own files. It runs only in a worker."""

    def __init__(self, options: ExecutorOptions) -> None:
        self._options = options
        self._cluster: Any = options.cluster  # the worker's, which has a buffer for reductions
        self._gpu = None if options.device == "cpu" else int(options.device.partition(":")[2] or 0)
        self._graph = options.source.graph() if options.source.kind == "builtin" else None
        self._objective: Objective | None = None
        if self._graph:
            self.input_shape = self._graph.input_shape
            if options.trains:
                self._objective = Objective.of(self._graph, self._graph.output_shape, classes_last=False)
        # Each rank draws dropout masks of its own.
        self._dropout_seed = int(np.random.default_rng((options.seed, self._cluster.rank)).integers(2**31))

    def _check_gpu(self, *, has_cuda: bool, gpus: int | None = None) -> None:
        """Refuse a GPU that is not there. `gpus` is their count, if the framework can tell."""
        if self._gpu is None:
            return
        missing = f"there is no {self._options.device}: {self.build}"
        if not has_cuda:
            raise UsageError(f"{missing} is built for the CPU alone. Set model.python to a Python with a CUDA build.")
        if gpus is not None and self._gpu >= gpus:
            raise UsageError(f"{missing} sees {gpus} GPUs. Check the driver and CUDA_VISIBLE_DEVICES.")

    def stage(self, data: Bytes) -> Any:
        inputs = as_inputs(data).reshape(-1, *self.input_shape)
        return HostBatch(inputs, self._objective.targets(data) if self._objective else None)

    def _averaged(self, gradients: Sequence[Floats], weight: float) -> list[Floats]:
        """Return the mean of all ranks' gradients, to which this rank's count `weight` times. Every rank calls this."""
        ends = np.cumsum([gradient.size for gradient in gradients])
        buffer = self._cluster.reduction_buffer(int(ends[-1]))
        means = [part.reshape(gradient.shape) for part, gradient in zip(np.split(buffer, ends[:-1]), gradients)]
        for mean, gradient in zip(means, gradients):
            np.multiply(gradient, weight / self._cluster.size, out=mean)
        self._cluster.reduce(buffer, "SUM")
        return means
