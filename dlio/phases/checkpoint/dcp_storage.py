"""PyTorch's own writer and reader of distributed checkpoints, with their files in dlio's store.

So their requests are metered, traced and slowed like any others, and can use O_DIRECT or go to an object store.
"""

import io
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dlio.errors import DlioError, gist
from dlio.extras import need
from dlio.phases.checkpoint.dcp_layout import METADATA
from dlio.phases.checkpoint.heartbeat import Heartbeat
from dlio.phases.checkpoint.layout import Shard
from dlio.phases.checkpoint.serializers import StoredShard
from dlio.phases.checkpoint.store import CheckpointStore
from dlio.phases.checkpoint.torch_serializer import LoadedFile, SavedFile, corrupt
from dlio.storage.sink import Sink

dcp = need("torch.distributed.checkpoint", "checkpoint.writer=dcp")
torch = need("torch", "checkpoint.writer=dcp")

_OTHER_GLOBALS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
}


class _MetadataUnpickler(pickle.Unpickler):
    """Builds only what a `.metadata` is made of. Plain pickle would run any code that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        own = vars(dcp.metadata).get(name)
        is_metadata = module == dcp.metadata.__name__ and isinstance(own, type) and own.__module__ == module
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_metadata or is_dtype or (module, name) in _OTHER_GLOBALS:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of a checkpoint")


class _Files(dcp.filesystem.FileSystem):  # type: ignore[misc,name-defined]
    """Hands PyTorch the streams that dlio opens. A checkpoint appears whole as a folder, so no file is renamed."""

    def __init__(self, stream_of: Callable[[str], Any]) -> None:
        self._stream_of = stream_of

    def create_stream(self, path: str, mode: str) -> Any:
        return self._stream_of(os.path.basename(path))

    def mkdir(self, path: str) -> None:
        return

    def rename(self, path: str, new_path: str) -> None:
        return

    def exists(self, path: str) -> bool:
        return False


class StoreWriter(dcp.FileSystemWriter):  # type: ignore[misc,name-defined]
    """Writes one rank's file of the checkpoint `name`, and on rank 0 its metadata. The write engine syncs them."""

    def __init__(self, store: CheckpointStore, name: str, own: Shard, piece_bytes: int, heartbeat: Heartbeat) -> None:
        super().__init__(name, sync_files=False, per_thread_copy_ahead=0)
        self.path = name  # The metadata records this, and would hold a Path as an object.
        self._store = store
        self._own = own
        self._piece_bytes = piece_bytes
        self._heartbeat = heartbeat

    def _write(self, shard: Shard, work: Callable[[], Any]) -> Any:
        """Make a file, and do PyTorch's `work`, which writes to it through a buffer as it would to its own."""
        returned = []

        def fill(sink: Sink) -> None:
            file = SavedFile(sink, self._piece_bytes)
            self.fs = _Files(lambda _name: io.BufferedWriter(file))
            try:
                returned.append(work())
            finally:
                if file.failure:
                    raise file.failure from None

        store = self._store
        with self._heartbeat.doing(f"writing {store.path(self.path, shard.name)}"):
            store.write_file(self.path, store.target(self.path, shard.name), shard.size, fill, self._heartbeat.moved)
        return returned[-1]

    def prepare_local_plan(self, plan: Any) -> Any:
        """The store has made the folder, and has dealt with any earlier checkpoint."""
        return plan

    def write_data(self, plan: Any, planner: Any) -> Any:
        write_data = super().write_data
        return self._write(self._own, lambda: write_data(plan, planner))

    def finish(self, metadata: Any, results: Any) -> None:
        finish = super().finish
        self._write(Shard(METADATA, (), 0), lambda: finish(metadata, results))


class StoreReader(dcp.FileSystemReader):  # type: ignore[misc,name-defined]
    """Reads the files that hold one rank's elements."""

    def __init__(self, name: str, files: Mapping[str, StoredShard], piece_bytes: int, heartbeat: Heartbeat) -> None:
        super().__init__(name)
        self.fs = _Files(self._opened)
        self._files = files
        self._piece_bytes = piece_bytes
        self._heartbeat = heartbeat
        self._metadata: Any = None

    @contextmanager
    def _opened(self, name: str) -> Iterator[io.BufferedIOBase]:
        if name not in self._files:
            raise corrupt(self._files[METADATA].path, f"it puts this rank's tensors in {name!a}")
        stored = self._files[name]
        file = LoadedFile(stored, self._piece_bytes, self._heartbeat)
        try:
            with self._heartbeat.doing(f"reading {stored.path}"), io.BufferedReader(file) as stream:
                yield stream
        except DlioError:
            raise
        except Exception as error:
            reason = gist(error).partition(". ")[0]
            raise file.failure or corrupt(stored.path, f"PyTorch says: {reason}") from None

    def fetch_metadata(self) -> None:
        """Call this before `dcp.load`, which would log a failure here with a traceback and then raise another."""
        with self._opened(METADATA) as stream:
            self._metadata = _MetadataUnpickler(stream).load()

    def read_metadata(self) -> Any:
        return self._metadata

    def prepare_local_plan(self, plan: Any) -> Any:
        """Only tensors are restored. PyTorch would hand anything else to plain pickle."""
        for item in plan.items:
            if item.type != dcp.planner.LoadItemType.TENSOR:
                raise corrupt(self._files[METADATA].path, f"it says that {item.dest_index.fqn} is no tensor")
        return plan
