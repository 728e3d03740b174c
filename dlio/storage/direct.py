"""Whether a dataset can be read with O_DIRECT, and in which blocks."""

import errno
import os

from dlio._native.page_cache import direct_alignment
from dlio.errors import UsageError, failed
from dlio.meters.mounts import IN_MEMORY
from dlio.storage.folders import file_system_type
from dlio.workload import Workload
from dlio.workload.keys.storage import on_s3

_USUAL_BLOCK_BYTES = 4096  # where the kernel does not say; devices need this or less


def _refusal(reason: str) -> UsageError:
    return UsageError(f"reader.odirect=true cannot work: {reason}. Set it to false, or read from other storage.")


def check_direct(workload: Workload, place: str) -> None:
    """Refuse O_DIRECT where that can be known with no file at hand."""
    if not workload.reader.odirect:
        return
    if on_s3(place):
        raise _refusal(f"{place} is in an object store, whose reads never pass through the page cache")
    if workload.storage.engine not in ("pread", "io_uring"):
        raise UsageError(
            f"storage.engine={workload.storage.engine} cannot read with reader.odirect=true. Use pread or io_uring."
        )
    if (kind := file_system_type(place)) in IN_MEMORY:  # which accept the flag, and ignore it
        raise _refusal(f"{place} is on {kind}, which is memory")


def direct_block(workload: Workload, path: str) -> int:
    """Return the multiple of bytes in which `path` must be read: 0 unless the workload asks for O_DIRECT."""
    check_direct(workload, path)
    if not workload.reader.odirect:
        return 0
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise failed("open", path, error) from None
        block: int | None = 0
    else:
        block = direct_alignment(descriptor)
        os.close(descriptor)
    if block == 0:
        raise _refusal(f"the file system of {path} ({file_system_type(path)}) has no direct reads")
    block = block or _USUAL_BLOCK_BYTES
    transfer = workload.reader.transfer_size
    if transfer and transfer < block:
        raise UsageError(
            f"reader.transfer_size is {transfer}, but O_DIRECT reads {path} in blocks of {block}. Raise it."
        )
    return block
