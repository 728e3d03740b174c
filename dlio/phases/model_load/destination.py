"""Where a rank's weights go once they have been read: nowhere, or on to a GPU."""

import mmap
from time import perf_counter

from dlio._native.buffers import Pool
from dlio._native.columns import Bytes
from dlio.errors import UsageError
from dlio.extras import need
from dlio.units import format_bytes


class Destination:
    """Staging buffers in host memory, which are used again and again. So a model of any size loads on any host.

    A lane is one such buffer, with the jobs that pass through it one after another.
    """

    def __init__(self, lanes: int, buffer_bytes: int) -> None:
        self.buffers = self._allocate(lanes, buffer_bytes)
        self.copy_seconds = [0.0] * lanes

    def _allocate(self, lanes: int, buffer_bytes: int) -> list[Bytes]:
        pool = Pool()
        buffers = [pool.take(buffer_bytes, mmap.PAGESIZE) for _ in range(lanes)]
        for buffer in buffers:
            buffer[:: mmap.PAGESIZE] = 0  # Their pages are then there before the load, as those of pinned memory are.
        return buffers

    def deliver(self, lane: int, size: int, position: int) -> None:
        """Take the first bytes of a lane's buffer, which may be filled again as soon as this returns.

        Any thread may call this, but only one at a time for each lane.
        """


class CudaDestination(Destination):
    """Pinned staging buffers, each with a stream that copies it into one tensor of all the rank's weights."""

    def __init__(self, lanes: int, buffer_bytes: int, device: str, weight_bytes: int) -> None:
        torch = need("torch", "model.device=cuda")
        from dlio.compute.pytorch import cuda_device

        self._torch = torch
        self._device = cuda_device(device)
        try:
            self.weights = torch.empty(weight_bytes, dtype=torch.uint8, device=self._device)
        except torch.cuda.OutOfMemoryError:
            raise UsageError(
                f"{device} has no room for this rank's {format_bytes(weight_bytes)} of weights. "
                "Raise model.parallelism.tensor, or set model.device=cpu."
            ) from None
        self._streams = [torch.cuda.Stream(self._device) for _ in range(lanes)]
        super().__init__(lanes, buffer_bytes)

    def _allocate(self, lanes: int, buffer_bytes: int) -> list[Bytes]:
        torch = self._torch
        with torch.cuda.device(self._device):  # Or else pinning would start a context on the first GPU.
            self._pinned = [torch.empty(buffer_bytes, dtype=torch.uint8, pin_memory=True) for _ in range(lanes)]
        return [tensor.numpy() for tensor in self._pinned]

    def deliver(self, lane: int, size: int, position: int) -> None:
        began = perf_counter()
        stream = self._streams[lane]
        with self._torch.cuda.device(self._device), self._torch.cuda.stream(stream):
            self.weights[position : position + size].copy_(self._pinned[lane][:size], non_blocking=True)
        stream.synchronize()
        self.copy_seconds[lane] += perf_counter() - began
