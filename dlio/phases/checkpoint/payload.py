"""The bytes of a checkpoint's files. Stored checkpoints depend on every constant here."""

import numpy as np

from dlio._native import columns, prng
from dlio._native.columns import Bytes
from dlio._native.content import Content
from dlio.phases.checkpoint import no_model
from dlio.phases.checkpoint.record import SIMPLE, CheckpointRecord
from dlio.phases.checkpoint.schedule import moment_of

BLOCK_BYTES = 1 << 20  # each is one sample of the content, so any can be made or checked without the others
HEAD_BYTES = 512
TENSOR_PREFIX = "dlio_tensor_"


class Payload:
    """One file's bytes, or one tensor's where `torch.save` frames them."""

    def __init__(self, record: CheckpointRecord, file: str, tensor: int = 0) -> None:
        self._randomized = record.randomized
        self._small = None
        self._content = Content(prng.derive(record.key, file, tensor))
        if record.writer == SIMPLE and (match := no_model.FILE_NAME.fullmatch(file)):
            self._small = list(no_model.FILE_BYTES).index(match[1]), no_model.FILE_BYTES[match[1]]
            self._content = Content(prng.derive(record.key, "checkpoint", *moment_of(record.name), int(match[2])))

    def fill(self, out: Bytes, offset: int) -> None:
        if self._small:
            number, size = self._small
            self._content.fill(out, number, offset, size)
            if not offset:
                out[: len(no_model.SIGNATURE)] = list(no_model.SIGNATURE)
        elif self._randomized:
            self._content.fill(out, 0, offset, BLOCK_BYTES)
        else:
            out.fill(1)

    def first_wrong(self, data: Bytes, offset: int) -> int | None:
        """Return the offset of the first wrong byte of `data`, which lay at a multiple of BLOCK_BYTES."""
        if self._small or not self._randomized:
            wanted = np.empty(min(len(data), BLOCK_BYTES), np.uint8)
            for at in range(0, len(data), BLOCK_BYTES):
                found = data[at : at + BLOCK_BYTES]
                self.fill(wanted[: len(found)], offset + at)
                if (differs := found != wanted[: len(found)]).any():
                    return offset + at + int(differs.argmax())
            return None
        starts = np.arange(0, len(data), BLOCK_BYTES)
        blocks = columns.table(len(starts))
        blocks[:, columns.AT] = starts
        blocks[:, columns.ID] = (offset + starts) // BLOCK_BYTES
        blocks[:, columns.LENGTH] = np.minimum(len(data) - starts, BLOCK_BYTES)
        wrong = self._content.compare(data, blocks)
        return wrong and offset + wrong[0] * BLOCK_BYTES + wrong[1]


def begins_as_written(record: CheckpointRecord, file: str, head: bytes) -> bool:
    """Return whether a file whose first HEAD_BYTES are `head` is the one that `record` names, and no one else's."""
    if record.writer == SIMPLE:
        return not head or head.startswith(no_model.SIGNATURE)
    if record.writer == "torch":
        return not head or TENSOR_PREFIX.encode() in head
    return Payload(record, file).first_wrong(np.frombuffer(head, np.uint8), 0) is None
