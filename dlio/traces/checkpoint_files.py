"""Tells a job's checkpoints from the logs, pictures and other things that it writes while it trains."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

WEIGHTS = (".pt", ".pth", ".ckpt", ".safetensors", ".distcp", ".gguf", ".onnx", ".keras", ".msgpack")
_NAME = re.compile(r"(ckpt|checkpoint|model|weights)[^/]*(/[^/]*)?$", re.I)  # of the file or of its folder
_OTHER_OUTPUT = re.compile(
    r"\.(log|txt|out|err|csv|jsonl?|ya?ml|pfw(\.gz)?|wandb|db|png|jpe?g|gif|svg|pdf|html|wav|mp4)$|tfevents", re.I
)
_LEAST_NAMED_BYTES = 16 << 10
_LEAST_BYTES = 256 << 10  # of a file with no telling name
_LEAST_MEAN_WRITE = 1 << 10  # A log is written line by line.
_LEAST_SHARE = 0.02  # Weights without their optimiser's state are still a far larger share of a whole checkpoint.


def checkpoint_files(paths: Sequence[str], written: NDArray[np.int64], writes: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return which files may belong to checkpoints. Each was given so many bytes in so many calls."""
    chosen = np.zeros(len(paths), np.bool_)
    for file in np.flatnonzero(written).tolist():
        path = paths[file]
        least_bytes = max(_LEAST_NAMED_BYTES if _NAME.search(path) else _LEAST_BYTES, _LEAST_MEAN_WRITE * writes[file])
        is_large = written[file] >= least_bytes
        chosen[file] = path.lower().endswith(WEIGHTS) or (is_large and not _OTHER_OUTPUT.search(path))
    return chosen


def are_checkpoints(sizes: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return which of a job's saves to such files are checkpoints. Far smaller ones hold metrics or predictions."""
    return sizes > _LEAST_SHARE * int(sizes.max(initial=0))
