"""Real tensors, written by `torch.save` and read by `torch.load`."""

import io
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from dlio._native.columns import Bytes
from dlio.errors import DlioError
from dlio.extras import need
from dlio.phases.checkpoint.heartbeat import Heartbeat
from dlio.phases.checkpoint.layout import Shard
from dlio.phases.checkpoint.record import TENSOR_PREFIX, CheckpointRecord
from dlio.phases.checkpoint.serializers import NOT_AS_WRITTEN, SPAN_BYTES, FileSerializer, StoredShard, whole_requests
from dlio.phases.checkpoint.store import CheckpointStore, transfer_bytes
from dlio.storage.sink import Sink

_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def torch_dtype(torch: Any, datatype: str) -> Any:
    return getattr(torch, _DTYPES.get(datatype, datatype))


def piece_bytes(store: CheckpointStore) -> int:
    """Return the size into which PyTorch's requests are cut."""
    return whole_requests(transfer_bytes(store.workload.checkpoint) or SPAN_BYTES, SPAN_BYTES)


class _TorchFile(io.RawIOBase):
    """Cuts PyTorch's requests, which are whole tensors, so that a run can show progress and stop.

    It keeps a failure, since PyTorch reports one of its own in its place.
    """

    def __init__(self, piece_bytes: int) -> None:
        self._piece_bytes = piece_bytes
        self.failure: BaseException | None = None

    def _in_pieces(self, data: Bytes, move: Callable[[Bytes], object]) -> int:
        try:
            for at in range(0, len(data), self._piece_bytes):
                move(data[at : at + self._piece_bytes])
        except BaseException as error:
            self.failure = self.failure or error
            raise
        return len(data)


class SavedFile(_TorchFile):
    """The file object that `torch.save` writes to."""

    def __init__(self, sink: Sink, piece_bytes: int) -> None:
        super().__init__(piece_bytes)
        self._sink = sink

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._sink.tell()

    def write(self, data: Any) -> int:
        if self.failure:  # PyTorch goes on to write its index, and ends the process if that fails in a destructor
            return len(data)
        return self._in_pieces(np.frombuffer(data, np.uint8), self._sink.write)


class LoadedFile(_TorchFile):
    """The file object that `torch.load` reads from."""

    def __init__(self, stored: StoredShard, piece_bytes: int, heartbeat: Heartbeat) -> None:
        super().__init__(piece_bytes)
        self._stored = stored
        self._size = stored.size
        self._heartbeat = heartbeat
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _read(self, out: Bytes) -> None:
        self._stored.read(0, self._position, out)
        self._position += len(out)
        self._heartbeat.moved(len(out))

    def readinto(self, buffer: Any) -> int:
        return self._in_pieces(np.frombuffer(buffer, np.uint8)[: max(0, self._size - self._position)], self._read)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:  # A damaged archive can ask for that.
            raise ValueError("it points before its own start")
        self._position = position
        return self._position


class TorchSerializer(FileSerializer):
    """The `torch` writer. A rank holds its whole share in memory to write, and one file's tensors to restore."""

    def __init__(self, store: CheckpointStore) -> None:
        super().__init__(store)
        self._torch = need("torch", "checkpoint.writer=torch")
        self._piece_bytes = piece_bytes(store)
        self._states: dict[str, dict[str, Any]] = {}

    def prepare(self, record: CheckpointRecord, shards: Sequence[Shard], check: Callable[[], None]) -> None:
        torch = self._torch
        for shard in shards:
            state: dict[str, Any] = {}
            self._states[shard.name] = state
            for number, tensor in enumerate(shard.tensors):
                data = np.empty(tensor.size, np.uint8)
                payload = record.payload(shard.name, number)
                for at in range(0, len(data), SPAN_BYTES):
                    payload.fill(data[at : at + SPAN_BYTES], at)
                    check()
                dtype = torch_dtype(torch, tensor.datatype)
                state[f"{TENSOR_PREFIX}{number}"] = torch.frombuffer(data, dtype=dtype)

    def write(self, record: CheckpointRecord, shard: Shard, heartbeat: Heartbeat) -> None:
        def save(sink: Sink) -> None:
            with SavedFile(sink, self._piece_bytes) as file:
                try:
                    self._torch.save(self._states[shard.name], file)
                finally:
                    if file.failure:
                        raise file.failure from None

        target = self.store.target(record.name, shard.name)
        self.store.write_file(record.name, target, shard.size, save, heartbeat.moved)

    def release(self) -> None:
        self._states.clear()

    def _load(self, stored: StoredShard, heartbeat: Heartbeat) -> Any:
        with LoadedFile(stored, self._piece_bytes, heartbeat) as file:
            try:
                return self._torch.load(file, weights_only=True)
            except Exception as error:
                reason = str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
                raise file.failure or corrupt(stored.path, f"torch.load says: {reason}") from None

    def restore(self, record: CheckpointRecord, shard: Shard, stored: StoredShard, heartbeat: Heartbeat) -> float:
        path = stored.path
        began = perf_counter()
        loaded = []
        # The load has a thread, so that this one stays free to end a read that is slow or hangs.
        heartbeat.in_threads("restore", lambda _: loaded.append(self._load(stored, heartbeat)), 1, stored.engine.stop)
        seconds = perf_counter() - began
        state = loaded.pop()
        for number, tensor in enumerate(shard.tensors):
            name = f"{TENSOR_PREFIX}{number}"
            payload = record.payload(shard.name, number)
            found: Any = state.get(name) if isinstance(state, dict) else None
            if not self._torch.is_tensor(found) or found.nbytes != tensor.size or found.dim() != 1:
                raise corrupt(path, f"it has no tensor {name} of {tensor.size:,} bytes")
            data = found.contiguous().view(self._torch.uint8).numpy()
            for at in range(0, len(data), SPAN_BYTES):
                if (wrong := payload.first_wrong(data[at : at + SPAN_BYTES], at)) is not None:
                    raise corrupt(path, f"at offset {wrong} of {name}, {NOT_AS_WRITTEN}")
                heartbeat.moved()
        return seconds


def corrupt(path: str, reason: str) -> DlioError:
    """Return the error for a file of PyTorch's whose damage has no known offset."""
    return DlioError(f"{path} is truncated or corrupt: {reason}. Write the checkpoint again.")
