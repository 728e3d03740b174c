"""The loss and the targets of training. Datasets have no labels, so a sample's first bytes serve as its label."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dlio.compute.executor import Floats, as_inputs
from dlio.errors import UsageError
from dlio.models.graph import Graph, size_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from dlio._native.columns import Bytes

_FRAMES_A_LABEL = 4  # CTC needs more frames than labels
SGD_MOMENTUM = 0.9
LEAST_PROBABILITY = 1e-7  # added before a logarithm


class Objective(NamedTuple):
    """Which loss a network is trained with, and the shape of its targets."""

    loss: str
    shape: tuple[int, ...]  # of one sample's targets
    classes: int = 0
    probabilities: bool = False  # the network ends in a softmax, which the loss must not take again

    @classmethod
    def of(cls, graph: Graph | None, output_shape: tuple[int, ...], *, classes_last: bool) -> Objective:
        """Return the objective for one sample's `output_shape`.

        A user's network, which has no `graph`, counts as a classifier if its class axis is longer than 1.
        """
        if graph and graph.loss == "ctc":
            return cls("ctc", (max(1, output_shape[0] // _FRAMES_A_LABEL),), output_shape[1])
        class_axis = -1 if classes_last else 0
        classes = output_shape[class_axis] if output_shape else 1
        is_regression = graph.loss == "regression" if graph else classes == 1
        if is_regression:
            return cls("regression", output_shape)
        return cls("classes", output_shape[:-1] if classes_last else output_shape[1:], classes)

    @classmethod
    def from_output(cls, name: str, output: Floats | None, samples: int, *, classes_last: bool) -> Objective:
        """Infer the objective from the `output` that a user's network gave for a batch of `samples`."""
        if output is not None and samples == 1 and output.shape[:1] != (1,):  # the network squeezed the batch axis away
            output = output[np.newaxis]
        if output is None or output.shape[:1] != (samples,):
            raise UsageError(
                f"{name} returns no tensor of floats with a row for each sample, so there is no loss to take. "
                "Return one, alone or in a tuple, list, dict or dataclass, or set train.phase=inference."
            )
        objective = cls.of(None, output.shape[1:], classes_last=classes_last)
        if objective.loss != "classes" or output.min() < 0:
            return objective
        return objective._replace(probabilities=np.allclose(output.sum(-1 if classes_last else 1), 1, atol=0.02))

    def targets(self, data: Bytes) -> NDArray[Any]:
        wanted = size_of(self.shape) * (1 if self.loss == "regression" else 2)
        first = data[:, :wanted] if wanted <= data.shape[1] else data[:, np.arange(wanted) % data.shape[1]]
        if self.loss == "regression":
            return as_inputs(first).reshape(len(data), *self.shape)
        numbers = np.ascontiguousarray(first).view("<u2").astype(np.int64)
        blanks = 1 if self.loss == "ctc" else 0  # CTC reserves class 0
        labels: NDArray[np.int64] = numbers % (self.classes - blanks) + blanks
        return labels.reshape(len(data), *self.shape)
