"""Whether files can be read or written with O_DIRECT, and in which blocks.

`section` is the one whose keys a message names: `reader` or `checkpoint`.
"""

import errno
import os

from dlio._native.page_cache import direct_alignment
from dlio.errors import UsageError, failed
from dlio.meters.mounts import IN_MEMORY, file_system_type
from dlio.storage.file_system.folders import nearest_existing
from dlio.storage.options import direct_refusal

_USUAL_BLOCK_BYTES = 4096  # Devices need this or less, so it serves where the kernel does not say.


def _unsupported(path: str, section: str) -> UsageError:
    return direct_refusal(section, f"the file system of {path} ({file_system_type(path)}) has no direct I/O")


def check_not_in_memory(place: str, section: str) -> None:
    """Refuse the file systems that accept O_DIRECT and ignore it."""
    if (kind := file_system_type(place)) in IN_MEMORY:
        raise direct_refusal(section, f"{place} is on {kind}, which is memory")


def block_of(descriptor: int, path: str, section: str) -> int:
    """Return the block of a file that is open with O_DIRECT."""
    block = direct_alignment(descriptor)
    if block == 0:
        raise _unsupported(path, section)
    return block or _USUAL_BLOCK_BYTES


def check_transfer_size(transfer_size: int | None, block: int, path: str, section: str) -> None:
    """Refuse requests that are smaller than a block."""
    if transfer_size and transfer_size < block:
        raise UsageError(
            f"{section}.transfer_size is {transfer_size}, but O_DIRECT moves {path} in blocks of {block}. Raise it."
        )


def direct_block(path: str, transfer_size: int | None, section: str) -> int:
    """Return the block of a file that exists, or refuse O_DIRECT for it."""
    check_not_in_memory(path, section)
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    except OSError as error:
        if error.errno == errno.EINVAL:
            raise _unsupported(path, section) from None
        raise failed("open", path, error) from None
    try:
        block = block_of(descriptor, path, section)
    finally:
        os.close(descriptor)
    check_transfer_size(transfer_size, block, path, section)
    return block


def check_new_files(folder: str, transfer_size: int | None) -> None:
    """Refuse O_DIRECT for the checkpoints of a folder that need not exist yet.

    It is tried on a file with no name, which leaves nothing behind. Some file systems have no such files. There the
    refusal comes later, when the run makes its first file in the folder.
    """
    check_not_in_memory(folder, "checkpoint")
    try:
        descriptor = os.open(nearest_existing(folder), os.O_TMPFILE | os.O_RDWR | os.O_DIRECT, 0o600)
    except OSError:
        return
    try:
        check_transfer_size(transfer_size, block_of(descriptor, folder, "checkpoint"), folder, "checkpoint")
    finally:
        os.close(descriptor)
