"""A GPU's memory and streams, through NVIDIA's bindings of the CUDA runtime."""

import ctypes
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio.errors import UsageError
from dlio.extras import need
from dlio.units import plural


class Gpu:
    """One GPU. All that it allocates lasts until `close`, since freeing memory waits for the whole device."""

    def __init__(self, device: str) -> None:
        self._cuda = need("cuda.bindings.runtime", "framework=tensorrt")
        self._number = int(device.partition(":")[2] or 0)
        self._allocated = ExitStack()
        status, count = self._cuda.cudaGetDeviceCount()
        if status or self._number >= count:
            seen = f"reports {status.name}" if status else f"sees {plural(count, 'GPU')}"
            raise UsageError(f"there is no {device}: CUDA {seen}. Check the driver and CUDA_VISIBLE_DEVICES.")
        self.select()
        properties = self._call("cudaGetDeviceProperties", self._number)
        self.name: str = properties.name.decode()
        self.capability = (properties.major, properties.minor)

    def _call(self, function: str, *arguments: Any) -> Any:
        """Call a function of the runtime. Each returns a status, and then its result if it has one."""
        status, *results = getattr(self._cuda, function)(*arguments)
        if status == self._cuda.cudaError_t.cudaErrorMemoryAllocation:
            raise MemoryError(function)
        if status:
            raise RuntimeError(f"{function} reports {status.name}")
        return results[0] if results else None

    def select(self) -> None:
        """Make this the calling thread's GPU. Each new thread starts with GPU 0."""
        self._call("cudaSetDevice", self._number)

    def new_stream(self) -> int:
        stream = self._call("cudaStreamCreateWithFlags", self._cuda.cudaStreamNonBlocking)
        self._allocated.callback(self._cuda.cudaStreamDestroy, stream)
        return int(stream)

    def allocate(self, size: int) -> int:
        address = int(self._call("cudaMalloc", max(1, size)))
        self._allocated.callback(self._cuda.cudaFree, address)
        return address

    def pinned_array(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        address = int(self._call("cudaMallocHost", size))
        self._allocated.callback(self._cuda.cudaFreeHost, address)
        return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)

    def upload(self, values: NDArray[Any], address: int, stream: int) -> None:
        kind = self._cuda.cudaMemcpyKind.cudaMemcpyHostToDevice
        self._call("cudaMemcpyAsync", address, values.ctypes.data, values.nbytes, kind, stream)
        self.wait(stream)

    def download(self, address: int, values: NDArray[Any], stream: int) -> None:
        kind = self._cuda.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self._call("cudaMemcpyAsync", values.ctypes.data, address, values.nbytes, kind, stream)
        self.wait(stream)

    def wait(self, stream: int) -> None:
        self._call("cudaStreamSynchronize", stream)

    def close(self) -> None:
        self._allocated.close()
