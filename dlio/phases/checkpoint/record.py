"""The small file beside a checkpoint's shards, which says that dlio wrote them, and what they should hold."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass

from dlio.errors import DlioError

RECORD = ".dlio-checkpoint.json"
VERSION = 1
SIMPLE = "2020"  # stands for the writer of the four small files


@dataclass(frozen=True)
class CheckpointRecord:
    name: str
    writer: str
    key: int  # from which every byte follows
    randomized: bool
    written: float  # by the wall clock
    files: dict[str, int]  # the bytes of each one's tensors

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
            if all(type(fields[name]) is kind for name, kind in kinds.items()) and all(
                "/" not in file and type(size) is int and size > 0 for file, size in fields["files"].items()
            ):
                return cls(**{name: fields[name] for name in kinds})
        raise DlioError(f"{path} is damaged. Remove that checkpoint, or choose another checkpoint.checkpoint_folder.")
