"""What a real step measured."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(eq=False, repr=False)
class ModelStats:
    """One rank's network and its steps, without the warm-up."""

    parameters: int | None
    input_shape: tuple[int, ...]
    version: str
    device: str
    device_name: str | None
    threads: int | None
    build: str | None = None
    python: str | None = None
    knows_precision: bool = True
    latencies: "array[float]" = field(default_factory=lambda: array("d"))  # of full batches, in order
    first_loss: float | None = None
    last_loss: float | None = None
    weights_crc: int | None = None

    def blank(self) -> "ModelStats":
        return replace(self, latencies=array("d"), first_loss=None, last_loss=None, weights_crc=None)

    def note_loss(self, loss: float) -> None:
        self.last_loss = loss
        if self.first_loss is None:
            self.first_loss = loss


def fingerprint(weights: Iterable[NDArray[Any]]) -> int:
    from isal.isal_zlib import crc32

    crc = 0
    for values in weights:
        crc = crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data, crc)
    return crc
