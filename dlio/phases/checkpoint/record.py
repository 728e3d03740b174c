"""The small file beside a checkpoint's shards, which says that dlio wrote them, and what they should hold."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass

import numpy as np

from dlio.errors import DlioError
from dlio.phases.checkpoint import no_model
from dlio.phases.checkpoint.payload import Payload
from dlio.workload.keys.checkpoint import TORCH_WRITERS

RECORD = ".dlio-checkpoint.json"
VERSION = 1
NO_MODEL = "2020"  # It stands for the writer of the four small files of a workload with no model.
TENSOR_PREFIX = "dlio_tensor_"


@dataclass(frozen=True)
class CheckpointRecord:
    """All that is needed to make, verify and recognise a checkpoint's files."""

    name: str
    writer: str
    key: int  # from which every byte follows
    randomized: bool
    written: float  # by the wall clock
    files: dict[str, int]  # the bytes of each one's tensors

    @property
    def needs_record(self) -> bool:
        """The four small files need none, since their names and their first line say what they are."""
        return self.writer != NO_MODEL

    def payload(self, file: str, tensor: int = 0) -> Payload:
        if self.writer == NO_MODEL:
            return Payload.without_model(self.key, self.name, file)
        return Payload(self.key, file, tensor, randomized=self.randomized)

    def begins_as_written(self, file: str, head: bytes) -> bool:
        """Return whether a file with these first bytes is the one that this record names, and no one else's."""
        if self.writer == NO_MODEL:
            return not head or head.startswith(no_model.SIGNATURE)
        if self.writer in TORCH_WRITERS:
            return not head or TENSOR_PREFIX.encode() in head
        return self.payload(file).first_wrong(np.frombuffer(head, np.uint8), 0) is None

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, **asdict(self)}, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, text: bytes, path: str) -> "CheckpointRecord":
        kinds = {"name": str, "writer": str, "key": int, "randomized": bool, "written": float, "files": dict}
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            fields = json.loads(text)
            if fields["version"] != VERSION:
                raise DlioError(
                    f"{path} has version {fields['version']!r}, and this dlio reads version {VERSION}. "
                    "Upgrade dlio, or choose another checkpoint.checkpoint_folder."
                )
            least_bytes = 0 if fields["writer"] == "dcp" else 1  # Its metadata holds no tensor.
            if all(type(fields[name]) is kind for name, kind in kinds.items()) and all(
                "/" not in file and type(size) is int and size >= least_bytes for file, size in fields["files"].items()
            ):
                return cls(**{name: fields[name] for name in kinds})
        raise DlioError(f"{path} is damaged. Remove that checkpoint, or choose another checkpoint.checkpoint_folder.")
