"""Messages between dlio and its worker. They go through a socket, and their arrays through shared memory."""

from __future__ import annotations

import io
import mmap
import os
import pickle
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import numpy as np

from dlio.models.graph import size_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PROTOCOL = 4  # the newest that Python 3.6 reads
_ALIGNMENT = 64


class Channel:
    """One end of a channel. The two ends take turns, so a received array is valid until the next message is sent.

    The memory is a memfd. It has no name, so the kernel frees it with the last process that holds it.
    """

    def __init__(self, socket_descriptor: int, memory_descriptor: int) -> None:
        self.connection = Connection(socket_descriptor)
        self._descriptor = memory_descriptor
        self._memory = np.empty(0, np.uint8)
        self._own_array: NDArray[Any] | None = None

    def view(self, offset: int, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        end = offset + size_of(shape) * np.dtype(dtype).itemsize
        if end > len(self._memory):  # earlier views keep their own mapping of the same pages
            size = max(end, os.fstat(self._descriptor).st_size)
            os.ftruncate(self._descriptor, size)
            self._memory = np.frombuffer(mmap.mmap(self._descriptor, size), np.uint8)
        view: NDArray[Any] = self._memory[offset:end].view(dtype).reshape(shape)
        return view

    def array(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        """Return an array that is sent without a copy, whole or cut to its first rows, as a message's only array."""
        self._own_array = self.view(0, shape, dtype)
        return self._own_array

    def holds(self, array: NDArray[Any]) -> bool:
        """Return whether an array is the last that `array` gave, or its first rows."""
        return self._own_array is not None and array.ctypes.data == self._own_array.ctypes.data

    def send(self, *message: Any) -> None:
        stream = io.BytesIO()
        _Pickler(stream, self).dump(message)
        self.connection.send_bytes(stream.getvalue())

    def receive(self) -> Any:
        """Wait for a message. Raise EOFError if the other end has closed."""
        return _Unpickler(io.BytesIO(self.connection.recv_bytes()), self).load()

    def close(self) -> None:
        self.connection.close()
        os.close(self._descriptor)
        self._memory = np.empty(0, np.uint8)
        self._own_array = None


class _Pickler(pickle.Pickler):
    """Puts arrays in the channel's memory. A pickled array would not even load in an older NumPy."""

    def __init__(self, stream: io.BytesIO, channel: Channel) -> None:
        super().__init__(stream, _PROTOCOL)
        self._channel = channel
        self._used = 0

    def persistent_id(self, value: Any) -> tuple[int, tuple[int, ...], str] | None:
        if not isinstance(value, np.ndarray):
            return None
        offset = self._used
        if not self._channel.holds(value):
            self._channel.view(offset, value.shape, value.dtype)[...] = value
        self._used += value.nbytes + -value.nbytes % _ALIGNMENT
        return offset, value.shape, value.dtype.str


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, channel: Channel) -> None:
        super().__init__(stream)
        self._channel = channel

    def persistent_load(self, place: Any) -> NDArray[Any]:
        return self._channel.view(*place)
