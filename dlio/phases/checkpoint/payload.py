"""The bytes of a checkpoint's files. Stored checkpoints depend on every constant here."""

import numpy as np

from dlio._native import columns, prng
from dlio._native.columns import Bytes
from dlio._native.content import Content
from dlio.phases.checkpoint import no_model
from dlio.phases.checkpoint.schedule import moment_of

BLOCK_BYTES = 1 << 20  # Each block is generated as one sample, so it can be made or checked without the others.


class Payload:
    """One file's bytes, or one tensor's where `torch.save` frames them."""

    def __init__(self, key: int, file: str, tensor: int = 0, *, randomized: bool) -> None:
        self._randomized = randomized
        self._small: tuple[int, int] | None = None  # the number and the size of a file of a checkpoint with no model
        self._content = Content(prng.derive(key, file, tensor))

    @classmethod
    def without_model(cls, key: int, checkpoint: str, file: str) -> "Payload":
        """Return the bytes of one of the four small files."""
        payload = cls(key, file, randomized=True)
        if match := no_model.FILE_NAME.fullmatch(file):
            payload._small = list(no_model.FILE_BYTES).index(match[1]), no_model.FILE_BYTES[match[1]]
            payload._content = Content(prng.derive(key, "checkpoint", *moment_of(checkpoint), int(match[2])))
        return payload

    def fill(self, out: Bytes, offset: int) -> None:
        """Put the bytes from `offset` on into `out`."""
        if self._small:
            number, size = self._small
            self._content.fill(out, number, offset, size)
            if not offset:
                out[: len(no_model.SIGNATURE)] = list(no_model.SIGNATURE)
        elif self._randomized:
            self._content.fill(out, 0, offset, BLOCK_BYTES)
        else:
            out.fill(1)

    def _first_difference(self, data: Bytes, offset: int) -> int | None:
        wanted = np.empty(min(len(data), BLOCK_BYTES), np.uint8)
        for at in range(0, len(data), BLOCK_BYTES):
            found = data[at : at + BLOCK_BYTES]
            self.fill(wanted[: len(found)], offset + at)
            if (differs := found != wanted[: len(found)]).any():
                return offset + at + int(differs.argmax())
        return None

    def first_wrong(self, data: Bytes, offset: int) -> int | None:
        """Return the offset of the first wrong byte of `data`, which lay at `offset`."""
        if self._small or not self._randomized:
            return self._first_difference(data, offset)
        if head := -offset % BLOCK_BYTES:  # The native comparison begins only where a block does.
            wrong_in_head = self._first_difference(data[:head], offset)
            if wrong_in_head is not None or len(data) <= head:
                return wrong_in_head
            data = data[head:]
            offset += head
        starts = np.arange(0, len(data), BLOCK_BYTES)
        blocks = columns.table(len(starts))
        blocks[:, columns.AT] = starts
        blocks[:, columns.ID] = (offset + starts) // BLOCK_BYTES
        blocks[:, columns.LENGTH] = np.minimum(len(data) - starts, BLOCK_BYTES)
        wrong = self._content.compare(data, blocks)
        if wrong is None:
            return None
        block, offset_in_block = wrong[:2]
        return offset + block * BLOCK_BYTES + offset_in_block
