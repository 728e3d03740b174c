"""The layout of `checkpoint.writer=dcp`: tensors that do not depend on the ranks, each divided over all of them."""

from collections import Counter
from collections.abc import Iterable

from dlio.phases.checkpoint.layout import (
    OPTIMISER_VALUES,
    CheckpointLayout,
    Shard,
    Tensor,
    layer_shapes,
)
from dlio.phases.checkpoint.record import CheckpointRecord
from dlio.workload import Workload
from dlio.workload.keys import with_defaults
from dlio.workload.keys.checkpoint import ELEMENT_BYTES

METADATA = ".metadata"


def file_of(rank: int) -> str:
    """Return the name that PyTorch gives the file of a rank with one writing thread."""
    return f"__{rank}_0.distcp"


def chunk_of(tensor: Tensor, rank: int, ranks: int) -> range:
    """Return a rank's elements, as `torch.chunk` deals them. The last ranks may get fewer, or none."""
    each = -(-tensor.elements // ranks)
    return range(min(rank * each, tensor.elements), min((rank + 1) * each, tensor.elements))


def writers_of(record: CheckpointRecord) -> int:
    """Return how many ranks wrote a checkpoint."""
    return len(record.files) - 1


class DcpLayout(CheckpointLayout):
    """Any number of ranks fits, as in FSDP. A file that holds no tensor, such as `.metadata`, has a size of 0."""

    def __init__(self, workload: Workload, launched: int) -> None:
        super().__init__(with_defaults(workload, "model.parallelism", "checkpoint.mode"), launched)
        self.tensors = [tensor for tensor in self._whole_tensors() if tensor.elements]

    def _whole_tensors(self) -> list[Tensor]:
        """The optimiser keeps its values beside each of the model's tensors, and not in one flat buffer."""
        model = self.model
        tensors = [Tensor("int8", self._plain_bytes)]
        tensors += [tensor for layer in self._stage_layers(0) for tensor in self._layer(layer, 0)]
        if model.optimization_groups or not model.num_layers:
            return tensors + self._optimiser(0)
        sizes = [size for layer in range(model.num_layers + 3) for size in layer_shapes(model, layer)]
        return tensors + [Tensor(model.optimizer_datatype, size) for size in sizes for _ in range(OPTIMISER_VALUES)]

    def shards(self, rank: int) -> list[Shard]:
        parts = tuple(tensor._replace(elements=len(chunk_of(tensor, rank, self.ranks))) for tensor in self.tensors)
        own = Shard(file_of(rank), parts, sum(part.size for part in parts))
        return [own] if rank else [own, Shard(METADATA, (), 0)]

    def _files_of(self, ranks: Iterable[int], writers: int) -> dict[str, int]:
        """Most layers are alike, so this goes through each size of tensor once."""
        kinds = Counter(self.tensors).items()
        files = {}
        for rank in ranks:
            sizes = (count * len(chunk_of(one, rank, writers)) * ELEMENT_BYTES[one.datatype] for one, count in kinds)
            files[file_of(rank)] = sum(sizes)
        return files | {METADATA: 0} if file_of(0) in files else files

    def files(self, ranks: Iterable[int]) -> dict[str, int]:
        return self._files_of(ranks, self.ranks)

    def fits(self, record: CheckpointRecord) -> bool:
        writers = writers_of(record)
        return writers > 0 and record.files == self._files_of(range(writers), writers)

    def sources(self, record: CheckpointRecord, rank: int) -> list[Shard]:
        """Each file's size is that of the rank's own elements in it."""
        writers = writers_of(record)
        sizes: Counter[int] = Counter()
        for tensor, count in Counter(self.tensors).items():
            own = chunk_of(tensor, rank, self.ranks)
            each = len(chunk_of(tensor, 0, writers))
            for writer in range(own.start // each, (own.stop - 1) // each + 1) if own else ():
                shared = min(own.stop, (writer + 1) * each) - max(own.start, writer * each)
                sizes[writer] += count * shared * ELEMENT_BYTES[tensor.datatype]
        return [Shard(METADATA, (), 0), *(Shard(file_of(writer), (), size) for writer, size in sorted(sizes.items()))]


def layout_of(workload: Workload, launched: int) -> CheckpointLayout:
    """Return the layout of the workload's writer."""
    is_dcp = workload.checkpoint.writer == "dcp" and workload.model.sized
    return (DcpLayout if is_dcp else CheckpointLayout)(workload, launched)
