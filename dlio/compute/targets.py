"""What a network is trained towards. Datasets have no labels here, so a sample's own first bytes stand for one."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Bytes
from dlio.compute.backend import as_inputs
from dlio.models.graph import Graph

_FRAMES_A_LABEL = 4  # CTC needs more frames than labels


class Task(NamedTuple):
    loss: str
    shape: tuple[int, ...]  # of one sample's targets
    classes: int = 0

    @classmethod
    def of(cls, graph: Graph | None, output_shape: tuple[int, ...], *, classes_last: bool) -> "Task":
        """`output_shape` is one sample's. A user's network is a classifier if it has more than one output a place."""
        if graph and graph.loss == "ctc":
            return cls("ctc", (max(1, output_shape[0] // _FRAMES_A_LABEL),), output_shape[1])
        classes = output_shape[-classes_last] if output_shape else 1
        if graph.loss == "regression" if graph else classes == 1:
            return cls("regression", output_shape)
        return cls("classes", output_shape[:-1] if classes_last else output_shape[1:], classes)

    def targets(self, data: Bytes) -> NDArray[Any]:
        wanted = math.prod(self.shape) * (1 if self.loss == "regression" else 2)
        first = data[:, :wanted] if wanted <= data.shape[1] else data[:, np.arange(wanted) % data.shape[1]]
        if self.loss == "regression":
            return as_inputs(first).reshape(len(data), *self.shape)
        numbers, blanks = np.ascontiguousarray(first).view("<u2").astype(np.int64), self.loss == "ctc"
        labels: NDArray[np.int64] = numbers % (self.classes - blanks) + blanks
        return labels.reshape(len(data), *self.shape)
