"""Real tensors, sharded over all ranks, saved and loaded by `torch.distributed.checkpoint`."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from time import perf_counter
from typing import Any

import numpy as np

from dlio._native.columns import Bytes
from dlio.cluster import Cluster
from dlio.compute.torch_group import default_group
from dlio.errors import DlioError, PeerRankError, gist
from dlio.extras import need
from dlio.phases.checkpoint.dcp_layout import METADATA, DcpLayout, chunk_of, file_of, writers_of
from dlio.phases.checkpoint.dcp_storage import StoreReader, StoreWriter, dcp, torch
from dlio.phases.checkpoint.heartbeat import Heartbeat
from dlio.phases.checkpoint.layout import Shard, Tensor
from dlio.phases.checkpoint.payload import Payload
from dlio.phases.checkpoint.record import TENSOR_PREFIX, CheckpointRecord
from dlio.phases.checkpoint.serializers import NOT_AS_WRITTEN, SPAN_BYTES, Serializer, StoredShard
from dlio.phases.checkpoint.store import CheckpointStore
from dlio.phases.checkpoint.torch_serializer import corrupt, piece_bytes, torch_dtype
from dlio.workload.keys.checkpoint import ELEMENT_BYTES

_GROUP_TIMEOUT = timedelta(days=1)  # A rank may wait long for a slower one. The watchdog ends a run that has stalled.


def _payload(record: CheckpointRecord, number: int) -> Payload:
    """Return the bytes of a whole tensor, which do not depend on the files that hold it."""
    return record.payload("dcp", number)


class DcpSerializer(Serializer):
    """The `dcp` writer. Every rank makes the same calls, and holds its share in memory to write or to restore."""

    def __init__(self, store: CheckpointStore, layout: DcpLayout, cluster: Cluster) -> None:
        super().__init__(store)
        self._layout = layout
        self._rank = cluster.rank
        self._piece_bytes = piece_bytes(store)
        self._shares: list[Bytes] = []
        self._state: dict[str, Any] = {}
        self._undo = ExitStack()
        self._group = None
        warnings.filterwarnings("ignore", r"torch\.distributed is disabled, unavailable or uninitialized")
        if cluster.size > 1:
            self._dtensor = need("torch.distributed.tensor", "checkpoint.writer=dcp")
            with ExitStack() as undo:
                undo.enter_context(default_group(cluster, "gloo"))
                # A background write must not share a group with the gradients of a real step.
                self._group = torch.distributed.new_group(backend="gloo", timeout=_GROUP_TIMEOUT)
                undo.callback(torch.distributed.destroy_process_group, self._group)
                self._mesh = self._dtensor.DeviceMesh.from_group(self._group, "cpu")
                self._undo = undo.pop_all()

    def _first_byte(self, tensor: Tensor) -> int:
        return chunk_of(tensor, self._rank, self._layout.ranks).start * ELEMENT_BYTES[tensor.datatype]

    def _allocate(self, check: Callable[[], None]) -> None:
        """Make this rank's tensors, with their pages touched as those of a running job are."""
        for number, tensor in enumerate(self._layout.tensors):
            elements = len(chunk_of(tensor, self._rank, self._layout.ranks))
            local = torch.zeros(elements, dtype=torch_dtype(torch, tensor.datatype))
            self._shares.append(local.view(torch.uint8).numpy() if elements else np.empty(0, np.uint8))
            if self._group:
                shape = torch.Size([tensor.elements])
                placements = [self._dtensor.Shard(0)]
                local = self._dtensor.DTensor.from_local(local, self._mesh, placements, shape=shape, stride=(1,))
            self._state[f"{TENSOR_PREFIX}{number}"] = local
            check()

    def prepare(self, record: CheckpointRecord, shards: Sequence[Shard], check: Callable[[], None]) -> None:
        self._allocate(check)
        for number, (tensor, share) in enumerate(zip(self._layout.tensors, self._shares, strict=True)):
            payload = _payload(record, number)
            for at in range(0, len(share), SPAN_BYTES):
                payload.fill(share[at : at + SPAN_BYTES], self._first_byte(tensor) + at)
                check()
        # PyTorch writes what is no tensor first. So each file begins with this text, and is known by it as dlio's.
        self._state[f"rank_{self._rank}"] = TENSOR_PREFIX

    def release(self) -> None:
        self._state.clear()
        self._shares.clear()

    def close(self) -> None:
        self._undo.close()

    def _together(self, work: Callable[[], None], explain: Callable[[str], DlioError]) -> None:
        """Do a collective call. PyTorch gathers the ranks' failures in one exception, which every rank raises."""
        try:
            work()
        except dcp.CheckpointException as gathered:
            rank = self._rank if self._rank in gathered.failures else min(gathered.failures)
            error = gathered.failures[rank][0]
            if rank != self._rank:
                raise PeerRankError(f"rank {rank} failed: {gist(error)}.") from None
            raise (error if isinstance(error, DlioError | KeyboardInterrupt) else explain(gist(error))) from None
        except RuntimeError as error:
            raise PeerRankError(f"the ranks of torch.distributed lost each other: {gist(error)}.") from None

    def write_share(self, record: CheckpointRecord, shards: Sequence[Shard], heartbeat: Heartbeat) -> None:
        assert self.store.write_engine
        writer = StoreWriter(self.store, record.name, shards[0], self._piece_bytes, heartbeat)

        def save() -> None:
            dcp.save(self._state, storage_writer=writer, process_group=self._group, no_dist=not self._group)

        def explain(reason: str) -> DlioError:
            return DlioError(f"cannot write {self.store.path(record.name)}: PyTorch says: {reason}.")

        heartbeat.in_threads("write", lambda _: self._together(save, explain), 1, self.store.write_engine.stop)

    def prepare_restore(self, check: Callable[[], None]) -> None:
        self._allocate(check)

    def _verify(self, record: CheckpointRecord, heartbeat: Heartbeat) -> None:
        for number, (tensor, share) in enumerate(zip(self._layout.tensors, self._shares, strict=True)):
            payload = _payload(record, number)
            for at in range(0, len(share), SPAN_BYTES):
                wrong = payload.first_wrong(share[at : at + SPAN_BYTES], self._first_byte(tensor) + at)
                if wrong is not None:
                    each = len(chunk_of(tensor, 0, writers_of(record))) * ELEMENT_BYTES[tensor.datatype]
                    path = self.store.path(record.name, file_of(wrong // each))
                    raise corrupt(path, f"at offset {wrong} of {TENSOR_PREFIX}{number}, {NOT_AS_WRITTEN}")
                heartbeat.moved()

    def restore_share(
        self, record: CheckpointRecord, files: Sequence[tuple[Shard, StoredShard]], heartbeat: Heartbeat
    ) -> float:
        stored = {shard.name: file for shard, file in files}
        metadata = stored[METADATA]
        reader = StoreReader(record.name, stored, self._piece_bytes, heartbeat)

        def load() -> None:
            reader.fetch_metadata()
            dcp.load(self._state, storage_reader=reader, process_group=self._group, no_dist=not self._group)

        def explain(reason: str) -> DlioError:
            return corrupt(metadata.path, f"PyTorch says: {reason}")

        began = perf_counter()
        heartbeat.in_threads("restore", lambda _: self._together(load, explain), 1, metadata.engine.stop)
        seconds = perf_counter() - began
        self._verify(record, heartbeat)
        self.release()
        return seconds
