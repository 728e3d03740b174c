"""Which files each rank writes, and how large they are."""

from collections.abc import Iterable
from typing import NamedTuple

from dlio.errors import UsageError
from dlio.phases.checkpoint import no_model
from dlio.phases.checkpoint.record import CheckpointRecord
from dlio.units import plural
from dlio.workload import Workload
from dlio.workload.keys.checkpoint import ELEMENT_BYTES, ModelKeys

OPTIMISER_VALUES = 3  # for each parameter: Adam's two moments, and a copy in full precision


class MlperfCheckpoint(NamedTuple):
    """One of MLPerf Storage's checkpoint workloads, at its full size."""

    parameters: int
    tensor: int
    pipeline: int
    data: int
    zero_stage: int


MLPERF = {
    "llama3_8b": MlperfCheckpoint(8_030_261_248, 1, 1, 8, 3),
    "llama3_70b": MlperfCheckpoint(69_882_617_856, 8, 1, 8, 3),
    "llama3_405b": MlperfCheckpoint(405_853_388_800, 8, 32, 2, 1),
    "llama3_1t": MlperfCheckpoint(1_183_035_102_480, 8, 64, 2, 1),
}


class Tensor(NamedTuple):
    """One flat tensor of a checkpoint."""

    datatype: str
    elements: int

    @property
    def size(self) -> int:
        return self.elements * ELEMENT_BYTES[self.datatype]


class Shard(NamedTuple):
    """One file of a checkpoint."""

    name: str
    tensors: tuple[Tensor, ...]
    size: int


def _shard(name: str, tensors: Iterable[Tensor]) -> Shard:
    kept = tuple(tensor for tensor in tensors if tensor.elements)
    return Shard(name, kept, sum(tensor.size for tensor in kept))


def _part(count: int, parts: int, number: int) -> int:
    """Return the size of one of the `parts` of `count`. They differ by one at most, and add up to `count`."""
    return count * (number + 1) // parts - count * number // parts


def layer_shapes(model: ModelKeys, layer: int) -> list[int]:
    """Return the elements of each tensor of a layer.

    Layer 0 is the embedding. The output layer and the last norm follow the transformer's layers.
    """
    shape = model.transformer
    layers = model.num_layers or 0
    hidden = shape.hidden_size
    ffn = shape.ffn_hidden_size
    if not 1 <= layer <= layers:
        return [hidden] if layer == layers + 2 else [shape.vocab_size * hidden]
    key_width = hidden // shape.num_attention_heads * shape.num_kv_heads
    return [hidden, hidden * (hidden + 2 * key_width), hidden * hidden, hidden, 2 * hidden * ffn, hidden * ffn]


def count_parameters(model: ModelKeys) -> int:
    """Return the parameters of the transformer, or 0 if there is none."""
    if not (layers := model.num_layers):
        return 0
    ends = (size for layer in (0, layers + 1, layers + 2) for size in layer_shapes(model, layer))
    return sum(ends) + layers * sum(layer_shapes(model, 1))


def _check_model(model: ModelKeys) -> None:
    spread = model.parallelism
    shape = model.transformer
    if model.num_layers and model.num_layers < spread.pipeline:
        raise UsageError(
            f"model.num_layers is {model.num_layers}, which leaves some of the {spread.pipeline} stages of "
            "model.parallelism.pipeline without a layer. Use fewer stages."
        )
    if spread.zero_stage == 3 and spread.pipeline > 1:
        raise UsageError("ZeRO 3 has no pipeline stages. Set model.parallelism.pipeline=1, or a lower zero_stage.")
    if model.num_layers and not shape.hidden_size * shape.vocab_size * shape.ffn_hidden_size < 2**96:
        raise UsageError("the sizes in model.transformer are too large for any storage. Check them.")


class CheckpointLayout:
    """A checkpoint of a run on `launched` ranks, which are numbered by tensor part, then stage, then replica.

    Where that number does not fit the model, `misfit` says why, and the layout is that of the nearest that does.
    """

    def __init__(self, workload: Workload, launched: int) -> None:
        model = workload.model
        self.model = model
        self.parameters = count_parameters(model)
        self.misfit = ""
        self.subset = False
        self.ranks = launched
        self.whole_ranks = self.ranks
        self.data = self.ranks
        self._replica = 1  # ranks that hold one copy of the model
        if not model.sized:
            return
        _check_model(model)
        spread = model.parallelism
        subset = workload.checkpoint.mode == "subset"
        self._replica = spread.tensor * spread.pipeline
        reference = MLPERF.get(model.name or "")
        data = spread.data or (reference.data if subset and reference else None)
        if subset and not data:
            raise UsageError(
                "checkpoint.mode=subset writes a part of a larger run, so it needs that run's number of replicas. "
                "Set model.parallelism.data."
            )
        self.data = data or -(-launched // self._replica)
        self.whole_ranks = self._replica * self.data
        self.subset = subset and launched < self.whole_ranks
        self.ranks = launched if self.subset else self.whole_ranks
        if self.ranks != launched:
            self.misfit = self._explain(launched, data)

    def _explain(self, launched: int, data: int | None) -> str:
        spread = self.model.parallelism
        degrees = f"tensor {spread.tensor} x pipeline {spread.pipeline}" + (f" x data {data}" if data else "")
        needs = plural(self.whole_ranks, "rank") if data else f"a multiple of {self._replica:,} ranks"
        if data and launched > self.whole_ranks:
            remedy = "Raise model.parallelism.data, or launch fewer ranks: checkpoint.mode=subset is for too few."
        else:
            with_data = "" if data else " with model.parallelism.data"
            remedy = f"Launch so many, or set checkpoint.mode=subset{with_data} to write only these ranks' shares."
        return f"model.parallelism ({degrees}) needs {needs}, not {launched:,}. {remedy}"

    def _stage_layers(self, stage: int) -> range:
        layers = self.model.num_layers or 0
        stages = self.model.parallelism.pipeline
        each, longer = divmod(layers, stages)
        first = 1 + stage * each + min(stage, longer)
        end = first + (each + 1 if stage < longer else each)
        if self.model.layer_parameters or not layers:
            return range(first, end)
        return range(first if stage else 0, layers + 3 if stage == stages - 1 else end)

    def _layer(self, layer: int, rank: int) -> list[Tensor]:
        model = self.model
        spread = self.model.parallelism
        if model.layer_parameters:
            return [Tensor("int8", size // spread.tensor) for size in model.layer_parameters]
        parts = self.whole_ranks if spread.zero_stage == 3 else spread.tensor
        return [Tensor(model.model_datatype, _part(size, parts, rank % parts)) for size in layer_shapes(model, layer)]

    def _model_shards(self, rank: int, prefix: str) -> list[Shard]:
        spread = self.model.parallelism
        replica, place = divmod(rank, self._replica)
        if replica and spread.zero_stage < 3:
            return []
        inner = self._layer(1, rank)
        last = self.model.num_layers or 0
        layers = {
            layer: inner if 1 <= layer <= last else self._layer(layer, rank)
            for layer in self._stage_layers(place // spread.tensor)
        }
        if spread.zero_stage in (1, 2):
            if spread.pipeline > 1:
                return [_shard(f"layer_{layer}-model_{place}_model_states.pt", layers[layer]) for layer in layers]
            prefix = f"model_{place}"
        return [_shard(f"{prefix}_model_states.pt", (tensor for tensors in layers.values() for tensor in tensors))]

    @property
    def _writers(self) -> int:
        return self.whole_ranks if self.model.parallelism.zero_stage else self._replica

    @property
    def _plain_bytes(self) -> int:
        model = self.model
        return 0 if model.type == "transformer" and model.num_layers else model.model_size_bytes

    def _optimiser(self, rank: int) -> list[Tensor]:
        if groups := self.model.optimization_groups:
            return [Tensor("int8", size) for size in (*groups, *groups, sum(groups))]
        return [Tensor(self.model.optimizer_datatype, _part(self.parameters, self._writers, rank))] * OPTIMISER_VALUES

    def shards(self, rank: int) -> list[Shard]:
        """Return the files that a rank writes."""
        if not self.model.sized:
            return [_shard(f"{name}_{rank}.bin", [Tensor("uint8", size)]) for name, size in no_model.FILE_BYTES.items()]
        if rank >= self._writers:
            return []
        prefix = "zero_pp_rank_{}_mp_rank_{}".format(*divmod(rank, self._replica))
        shards = [
            _shard(f"model_states-{rank}.pt", [Tensor("int8", self._plain_bytes)]),
            *self._model_shards(rank, prefix),
            _shard(f"{prefix}_optim_states.pt", self._optimiser(rank)),
        ]
        return [shard for shard in shards if shard.size]

    def files(self, ranks: Iterable[int]) -> dict[str, int]:
        """Return the size of each file that `ranks` write."""
        return {shard.name: shard.size for rank in ranks for shard in self.shards(rank)}

    def fits(self, record: CheckpointRecord) -> bool:
        """Return whether these ranks can restore a checkpoint of their writer's."""
        if not self.model.sized:
            return self.files([0]).keys() <= record.files.keys()
        return self.files(range(self.ranks)) == record.files

    def sources(self, record: CheckpointRecord, rank: int) -> list[Shard]:
        """Return the files that hold a rank's part of a checkpoint."""
        return self.shards(rank)

    def whole_bytes(self) -> int:
        """Return the bytes of all ranks of the whole run, without going through them."""
        model = self.model
        spread = self.model.parallelism
        if not model.sized:
            return no_model.RANK_BYTES * self.ranks
        weights = self.parameters * ELEMENT_BYTES[model.model_datatype]
        if model.layer_parameters:
            copies = spread.tensor * (self.data if spread.zero_stage == 3 else 1) * (model.num_layers or 0)
            weights = copies * sum(size // spread.tensor for size in model.layer_parameters)
        state = self._writers * sum(model.optimization_groups)
        if not model.optimization_groups:
            state = self.parameters * ELEMENT_BYTES[model.optimizer_datatype]
        return self._writers * self._plain_bytes + weights + OPTIMISER_VALUES * state

    def written_bytes(self) -> int:
        """Return the bytes of the ranks that run."""
        return sum(self.files(range(self.ranks)).values()) if self.subset else self.whole_bytes()

    def largest_share(self) -> int:
        """Return the bytes of the busiest rank, but for rounding. It is in the first stage or the last."""
        return max(sum(self.files([rank]).values()) for rank in (0, min(self._replica, self.ranks) - 1))
