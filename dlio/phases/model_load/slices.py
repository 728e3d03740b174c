"""Which bytes of each tensor a rank needs. A tensor's name says how inference servers split it."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dlio._native import columns
from dlio._native.columns import Ints
from dlio.errors import UsageError
from dlio.formats.safetensors import ELEMENT_BITS, Tensor
from dlio.phases.model_load.discovery import StoredModel
from dlio.units import format_bytes, named
from dlio.workload.keys.checkpoint import Parallelism


def _modules(names: str) -> re.Pattern[str]:
    """Match the tensors of modules with these names. The group is the tensor's own name, such as `weight`."""
    return re.compile(rf"(?:^|\.)(?:{'|'.join(map(re.escape, names.split()))})\.(\w+)$")


_EMBEDDING_NAMES = "embed_tokens tok_embeddings word_embeddings embed_in wte shared"
_EMBEDDINGS = _modules(f"{_EMBEDDING_NAMES} wpe position_embeddings embed_positions")
_KEYS_AND_VALUES = _modules("k_proj v_proj wk wv")
# A column-parallel layer is split by its outputs, and a row-parallel one by its inputs.
_COLUMN_PARALLEL = _modules(
    f"{_EMBEDDING_NAMES} lm_head embed_out output q_proj k_proj v_proj qkv_proj q_b_proj kv_b_proj wq wk wv "
    "query key value query_key_value c_attn gate_proj up_proj gate_up_proj w1 w3 fc1 c_fc dense_h_to_4h "
    "intermediate.dense"
)
_ROW_PARALLEL = _modules(
    "o_proj out_proj wo down_proj w2 fc2 c_proj dense_4h_to_h output.dense attention.dense self_attention.dense"
)
# A weight's axes are its outputs and then its inputs. GPT-2, GPTQ and AWQ store them the other way round.
_TRANSPOSED = re.compile(r"\.(c_attn|c_fc|c_proj)\.weight$|\.(qweight|qzeros|scales)$")
_LAYER = re.compile(r"(?:^|\.)(?:layers|layer|h|blocks|block)\.(\d{1,9})\.")
_MOST_RANGES = 1 << 22  # No layer has so many outputs. A table for such a tensor would take gigabytes.
_MOST_UNSPLIT_SHARE = 0.1


class Slice(NamedTuple):
    """A range of a file for each of some `rows`, each `stride` after the one before."""

    start: int
    length: int
    rows: int = 1
    stride: int = 0


def _split_axis(name: str, shape: tuple[int, ...]) -> int | None:
    """Return the axis along which ranks divide a tensor, or None if each takes all of it."""
    by_outputs = _COLUMN_PARALLEL.search(name)
    if len(shape) < 2:
        return 0 if shape and by_outputs and by_outputs[1] == "bias" else None
    if not by_outputs and not _ROW_PARALLEL.search(name):
        return None
    takes_rows = bool(by_outputs) != bool(_TRANSPOSED.search(name))
    return len(shape) - (2 if takes_rows else 1)


def _layer_of(name: str) -> int | None:
    match = _LAYER.search(name)
    return int(match[1]) if match else None


class Partition:
    """A model divided among ranks, which are numbered by tensor part, then stage, then replica."""

    def __init__(self, model: StoredModel, parallelism: Parallelism) -> None:
        self._model = model
        self._parallelism = parallelism
        layers = (_layer_of(name) for header in model.headers for name in header)
        self._layers = 1 + max((layer for layer in layers if layer is not None), default=-1)
        if parallelism.pipeline > max(self._layers, 1):
            raise UsageError(
                f"model.parallelism.pipeline is {parallelism.pipeline}, but the names of the model's tensors show "
                f"{self._layers} layers. Use fewer stages."
            )

    def _stage_of(self, name: str) -> int:
        stages = self._parallelism.pipeline
        if stages == 1:
            return 0
        layer = _layer_of(name)
        if layer is None:
            return 0 if _EMBEDDINGS.search(name) else stages - 1
        return min(layer * stages // self._layers, stages - 1)

    def slice_of(self, name: str, tensor: Tensor, rank: int) -> Slice | None:
        """Return a rank's part of a tensor, or None if it has none."""
        ranks = self._parallelism.tensor
        stage, place = divmod(rank % self._parallelism.replica_ranks, ranks)
        if stage != self._stage_of(name) or tensor.start == tensor.end:
            return None
        whole = Slice(tensor.start, tensor.end - tensor.start)
        axis = _split_axis(name, tensor.shape) if ranks > 1 else None
        if axis is None:
            return whole
        # Where ranks outnumber the key and value heads, several load the same head.
        parts = min(ranks, self._model.kv_heads or ranks) if _KEYS_AND_VALUES.search(name) else ranks
        part = place * parts // ranks
        count = math.prod(tensor.shape[:axis])
        stride = whole.length // count
        step_bits = math.prod(tensor.shape[axis + 1 :]) * ELEMENT_BITS[tensor.dtype]
        first, end = (tensor.shape[axis] * number // parts * step_bits for number in (part, part + 1))
        if tensor.shape[axis] < parts or count > _MOST_RANGES or (first | end | tensor.shape[axis] * step_bits) % 8:
            return whole
        return Slice(tensor.start + first // 8, (end - first) // 8, count, stride)

    def ranges(self, file: int, tensors: Iterable[tuple[str, Tensor]], rank: int) -> Ints:
        """Return a table of the ranges that a rank needs of some tensors of a file, in their order."""
        slices = list(filter(None, (self.slice_of(name, tensor, rank) for name, tensor in tensors)))
        starts, lengths, counts, strides = np.array(slices, np.int64).reshape(-1, len(Slice._fields)).T
        table = columns.table(int(counts.sum()))
        table[:, columns.FILE] = file
        table[:, columns.LENGTH] = np.repeat(lengths, counts)
        table[:, columns.OFFSET] = np.repeat(starts, counts) + numbers_within(counts) * np.repeat(strides, counts)
        return table

    def _slices(self, rank: int) -> Iterable[tuple[int, Slice]]:
        for file, header in enumerate(self._model.headers):
            for name, tensor in header.items():
                if found := self.slice_of(name, tensor, rank):
                    yield file, found

    def weight_bytes(self, ranks: Iterable[int]) -> int:
        """Return the bytes that some ranks need between them. What several need counts once."""
        places = {rank % self._parallelism.replica_ranks for rank in ranks}
        if len(places) == self._parallelism.replica_ranks:
            return self._model.tensor_bytes
        distinct = {found for place in places for found in self._slices(place)}
        return sum(part.length * part.rows for _, part in distinct)

    def range_count(self, rank: int) -> int:
        """Return how many ranges a rank needs, before those that touch are joined."""
        return sum(part.rows for _, part in self._slices(rank))

    def warnings(self) -> list[str]:
        """Warn if much of the model has names that do not say how to split it."""
        unsplit = {
            name: tensor.end - tensor.start
            for header in self._model.headers
            for name, tensor in header.items()
            if self._parallelism.tensor > 1 and _split_axis(name, tensor.shape) is None
        }
        if sum(unsplit.values()) <= _MOST_UNSPLIT_SHARE * self._model.tensor_bytes:
            return []
        largest = [ascii(name) for name in sorted(unsplit, key=lambda name: -unsplit[name])[:3]]
        return [
            f"Every rank loads {format_bytes(sum(unsplit.values()))} of the model whole, since the names of those "
            f"tensors do not say how model.parallelism.tensor splits them: {named(largest)}, for example."
        ]


def numbers_within(counts: Ints) -> Ints:
    """Count from 0 in each group: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(int(counts.sum())) - np.repeat(np.cumsum(counts) - counts, counts)
