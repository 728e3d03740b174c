"""What a network is trained towards. Datasets have no labels here, so a sample's own first bytes stand for one."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Bytes
from dlio.compute.executor import Floats, as_inputs
from dlio.errors import UsageError
from dlio.models.graph import Graph

_FRAMES_A_LABEL = 4  # CTC needs more frames than labels
LEAST_PROBABILITY = 1e-7  # added before a logarithm


class Objective(NamedTuple):
    loss: str
    shape: tuple[int, ...]  # of one sample's targets
    classes: int = 0
    probabilities: bool = False  # the network ends in a softmax, which the loss must not take again

    @classmethod
    def of(cls, graph: Graph | None, output_shape: tuple[int, ...], *, classes_last: bool) -> "Objective":
        """`output_shape` is one sample's. A user's network is a classifier if it has more than one output a place."""
        if graph and graph.loss == "ctc":
            return cls("ctc", (max(1, output_shape[0] // _FRAMES_A_LABEL),), output_shape[1])
        classes = output_shape[-classes_last] if output_shape else 1
        if graph.loss == "regression" if graph else classes == 1:
            return cls("regression", output_shape)
        return cls("classes", output_shape[:-1] if classes_last else output_shape[1:], classes)

    @classmethod
    def seen(cls, name: str, output: Floats | None, samples: int, *, classes_last: bool) -> "Objective":
        """`output` is what a user's network gave for that many samples."""
        if output is not None and samples == 1 and output.shape[:1] != (1,):  # it was squeezed
            output = output[np.newaxis]
        if output is None or output.shape[:1] != (samples,):
            raise UsageError(
                f"{name} returns no tensor of floats with a row for each sample, so there is no loss to take. "
                "Return one, alone or in a tuple, list, dict or dataclass, or set train.phase=inference."
            )
        task = cls.of(None, output.shape[1:], classes_last=classes_last)
        if task.loss != "classes" or output.min() < 0:
            return task
        return task._replace(probabilities=np.allclose(output.sum(-1 if classes_last else 1), 1, atol=0.02))

    def targets(self, data: Bytes) -> NDArray[Any]:
        wanted = math.prod(self.shape) * (1 if self.loss == "regression" else 2)
        first = data[:, :wanted] if wanted <= data.shape[1] else data[:, np.arange(wanted) % data.shape[1]]
        if self.loss == "regression":
            return as_inputs(first).reshape(len(data), *self.shape)
        numbers = np.ascontiguousarray(first).view("<u2").astype(np.int64)
        blanks = self.loss == "ctc"
        labels: NDArray[np.int64] = numbers % (self.classes - blanks) + blanks
        return labels.reshape(len(data), *self.shape)
